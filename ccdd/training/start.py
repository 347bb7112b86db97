"""What a run starts from: the weights and limits of a model that it fine-tunes, or the tokens' frequencies."""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ccdd.backbones.architecture import Ability, Architecture, Base, Lora
from ccdd.backbones.base import Backbone
from ccdd.backbones.latent_evidence import EvidenceHead
from ccdd.common.errors import require
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.encoders.base import Encoder, LookupEncoder
from ccdd.encoders.contextual import READ_TOKENS
from ccdd.models.huggingface.backbone import TransformersBackbone
from ccdd.models.model import Model
from ccdd.models.networks import Network
from ccdd.modules.base import DiffusionModule
from ccdd.modules.data import TextDataModule
from ccdd.training.settings import TrainSettings

log = logging.getLogger(__name__)
UNIGRAM_TOKENS = 2**18  # counted for the head's first bias
CALIBRATION_TOKENS = 2**17
OPTIONAL = ("reader.", "memory_gain", "head.table", "head.residual", "head.log_unigram", "head.amplitudes")
LORA_RATE, FULL_RATE = 3e-4, 3e-5


def _with_latent_path(joint: Backbone, tokens_only: dict[str, Tensor]) -> dict[str, Tensor]:
    """Weights under which the joint model predicts the tokens exactly as the other does, whatever its latent."""
    state, two_streams = joint.state_dict(), joint.architecture.kind == "mmdit"
    for key, value in tokens_only.items():
        if two_streams and key.startswith("blocks."):  # a stage's token stream holds two blocks
            _, number, rest = key.split(".", 2)
            key = f"blocks.{int(number) // 2}.tokens.{('joint', 'plain')[int(number) % 2]}.{rest}"
        state[key] = value
    # MMDiT's cross-attention starts behind closed gates. MDiT adds its latent, and the positions a second time.
    silenced = ("latent_clock.mlp.2.",) if two_streams else ("latent_clock.mlp.2.", "latent_in.")
    if "positions" in state and not two_streams:
        state["positions"] = state["positions"] / 2
    return {key: torch.zeros_like(value) if key.startswith(silenced) else value for key, value in state.items()}


def _start_on_base(network: TransformersBackbone, parent: Model) -> None:
    """What the parent lacks stays at zero: new adapters, or a new latent path."""
    earlier = parent.spec.architecture.base
    thawed = earlier is not None and earlier.frozen and not network.base.frozen  # a merged export, trained whole
    if parent.spec.is_outside or thawed:
        network.start()
    network.load_state_dict(network.state_dict() | parent.network.state_dict())
    network.check()
    if not parent.spec.is_joint:
        network.measure_embedding()


def start_from(module: DiffusionModule, parent: Model, path: str) -> None:
    log.info(f"Fine-tuning the {parent.weights} weights of {path}.")
    backbone = module.denoiser
    module.method.load_state_dict(parent.spec.method.state_dict(), strict=False)
    if isinstance(backbone, TransformersBackbone):
        _start_on_base(backbone, parent)
        return
    state = parent.network.state_dict()
    if backbone.latent_dim and not parent.spec.is_joint:
        state = _with_latent_path(backbone, state)
        log.info("The latent's weights are new. They start with no effect on the tokens.")
    elif parent.spec.is_joint and parent.spec.encoder is None:
        log.warning(f"The targets of {path} cannot be made again, so it will learn those of `encoder`.")
    own = backbone.state_dict()  # either may have weights for jumps or a memory, which the other lacks
    backbone.load_state_dict(
        {key: state.get(key, value) if key.startswith(OPTIONAL) else state[key] for key, value in own.items()}
    )


def start_at_unigram(backbone: Network, data: TextDataModule) -> None:
    batch = data.sample_tokens(UNIGRAM_TOKENS)
    backbone.head.start_at_unigram(batch.tokens[batch.scored])


def calibrate_jumps(head: EvidenceHead, data: TextDataModule, encoder: Encoder, device: torch.device) -> None:
    batch = data.sample_tokens(CALIBRATION_TOKENS)
    encoder.to(device)
    parts = batch.to(device).split(max(1, READ_TOKENS // data.seq_len))
    latents = torch.cat([encoder(part.tokens, part.attention_mask)[part.scored].cpu() for part in parts])
    table = encoder.table.cpu() if isinstance(encoder, LookupEncoder) else None
    head.calibrate(batch.tokens[batch.scored], latents, table)


def starting_config(shape: Architecture, name: str, lora_rank: int | None) -> dict[str, Any]:
    """The options that a run takes over from an outside model, as it would from a checkpoint."""
    require(name in ("mdlm", "mdit", "ar"), f"A transformers model cannot become model={name}. Use mdlm, mdit or ar.")
    return {
        "model": {"name": "ar" if name == "ar" else "mdlm", "dropout": 0.0, "learned_positions": False},
        "size": {"name": "pretrained", "width": shape.width, "depth": shape.depth, "heads": shape.heads},
        "tokenizer": {"name": None},
        "layers": "dit",
        "loss": {"token_weight": "bound"},
        "optimizer": {"name": "adamw", "lr": LORA_RATE if lora_rank else FULL_RATE},
    }


def base_offers(base: Base) -> set[Ability]:
    return {"causal", "no_latent"} if base.causal else {"bidirectional", "latent", "no_latent", "blocks"}


def _require_fit(settings: TrainSettings, base: Base) -> None:
    require(
        settings.seq_len <= base.window,
        f"seq_len is {settings.seq_len}, but {base.name} reads only {base.window} tokens"
        + (" before LongRoPE rescales its positions. Lower it." if "longrope" in str(base.config) else ". Lower it."),
    )
    require(
        not settings.lora.rank or settings.optimizer.name != "muon",
        "Muon trains whole matrices, which lora.rank freezes. Use optimizer=adamw.",
    )


def on_base(
    settings: TrainSettings, ours: Architecture, earlier: Architecture, tokenizer: Tokenizer, layout: str
) -> Architecture:
    """`ours` is what the settings describe, and `earlier` is the outside model, or one that was tuned from it."""
    base, chosen = earlier.base, settings.lora
    assert base is not None
    _require_fit(settings, base)
    end = tokenizer.chat.end if layout == "chat" else None
    added = (
        (base.lora.experts, base.lora.end_of_turn) if base.lora else (True, None if end == tokenizer.eos_id else end)
    )
    lora = Lora(chosen.rank, chosen.alpha or chosen.rank, chosen.targets, *added) if chosen.rank else None
    require(
        lora == base.lora or earlier.kind == "outside" or (base.frozen and base.lora is None),
        f"{settings.checkpoint} was trained with other lora options. Leave them out, or start from its export:\n"
        f"ccdd export checkpoint={settings.checkpoint}",
    )
    if settings.model.dropout and lora is None:
        log.warning("model.dropout does nothing here: it needs lora.rank. The base keeps the dropout of its config.")
    require(
        base.causal == (settings.model.name == "ar"),
        f"{settings.checkpoint} has {'causal' if base.causal else 'full'} attention. Start from {base.name}.",
    )
    framed = layout != "chat" or tokenizer.chat.is_plain
    base = replace(base, lora=lora, frozen=lora is not None, framed=framed)
    return replace(ours, kind="pretrained", base=base, cond_dim=ours.cond_dim if ours.latent_dim else 0)
