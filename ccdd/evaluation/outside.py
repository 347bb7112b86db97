"""Loads a causal language model from the hub or a folder."""

from typing import Any

import torch

from ccdd.errors import UserError, first_line, require


def load_causal(name: str, device: torch.device, dtype: torch.dtype, fix: str) -> tuple[Any, Any]:
    """Its tokenizer and the model. `fix` ends each error message."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model, report = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # the hub client, safetensors and transformers each raise their own kinds
        raise UserError(f"The model {name!r} could not be loaded: {first_line(error)}\n{fix}") from error
    require(not report["missing_keys"], f"The model {name!r} lacks weights that a language model needs. {fix}")
    model = model.to(device).eval().requires_grad_(False)
    # transformers will load BERT or RoBERTa under this class, and they would see the token being predicted.
    first, second = model(torch.tensor([[1, 2], [1, 3]], device=device)).logits[:, 0]
    require(torch.allclose(first, second, atol=1e-5, rtol=1e-5), f"The model {name!r} is not a causal model. {fix}")
    return tokenizer, model
