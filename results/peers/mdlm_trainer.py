"""Times a training step of the MDLM authors' code. It runs inside their checkout."""

import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
import torch.nn.functional as F
from hydra import compose, initialize_config_dir
from torch import Tensor

from results.peers.timing import Job

# Their package imports these for its Mamba backbone and a cosine schedule. The step calls neither.
UNUSED = ("models.dimamba", "timm", "timm.scheduler")


def rotated(qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """For flash-attn's rotary kernel. `qkv` is [B, L, 3, heads, size], and the tables are [L, size / 2]."""
    query, key, value = qkv.unbind(2)
    cos, sin = torch.cat([cos, cos], 1)[:, None], torch.cat([-sin, sin], 1)[:, None]
    turned = (torch.addcmul(part * cos, torch.cat(part.chunk(2, -1)[::-1], -1), sin) for part in (query, key))
    return torch.stack([*turned, value], 2)


def attended(qkv: Tensor, starts: Tensor, length: int, dropout: float, causal: bool) -> Tensor:
    """For flash-attn's attention on [B × L, 3, heads, size]. In bf16, plain products are faster than torch's kernel."""
    query, key, value = (part.transpose(1, 2) for part in qkv.unflatten(0, (-1, length)).unbind(2))
    if qkv.dtype == torch.bfloat16:
        mixed = ((query @ key.mT).float() * query.shape[-1] ** -0.5).softmax(-1).to(value.dtype) @ value
    else:
        mixed = F.scaled_dot_product_attention(query, key, value)
    return mixed.transpose(1, 2).flatten(0, 1)


def main() -> None:
    job, flash = Job.given(), MagicMock()
    flash.layers.rotary.apply_rotary_emb_qkv_ = rotated
    flash.flash_attn_interface.flash_attn_varlen_qkvpacked_func = attended
    sys.modules |= dict.fromkeys(("flash_attn", "flash_attn.layers", "flash_attn.layers.rotary"), flash)
    sys.modules |= {name: MagicMock(CosineLRScheduler=MagicMock) for name in UNUSED}

    shape = {"hidden_size": job.width, "n_blocks": job.depth, "n_heads": job.heads, "length": job.length, "dropout": 0}
    with initialize_config_dir(str(Path("configs").resolve()), version_base=None):  # as on our side, no dropout or EMA
        config = compose("config", ["training.ema=0", *(f"model.{name}={value}" for name, value in shape.items())])
    tokenizer = SimpleNamespace(vocab_size=job.vocab_size, mask_token="[MASK]", mask_token_id=job.vocab_size - 1)
    with patch("transformers.AutoTokenizer.from_pretrained"):  # it would download the tokenizer of its judge
        module = import_module("diffusion").Diffusion(config, tokenizer)
    chosen = config.optim
    optimizer = torch.optim.AdamW(
        module.parameters(), chosen.lr, (chosen.beta1, chosen.beta2), chosen.eps, chosen.weight_decay
    )

    def step() -> None:
        batch = job.random_batch()
        with torch.autocast("cpu", torch.bfloat16, enabled=job.bf16):  # their own autocast acts only on a GPU
            loss = module._loss(batch["input_ids"], batch["attention_mask"]).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), config.trainer.gradient_clip_val)
        optimizer.step()
        optimizer.zero_grad()

    job.time(step)


if __name__ == "__main__":
    main()
