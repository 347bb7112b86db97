"""Scaled dot-product attention, by the fastest kernel for the device."""

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_PLAIN_KEYS = 512  # plain products keep every score, and gain less as rows grow


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
    """`F.scaled_dot_product_attention`, whose backward pass in bf16 on a CPU is several times slower than products."""
    slow = query.requires_grad and query.device.type == "cpu" and query.dtype == torch.bfloat16
    if not slow or key.shape[2] > MOST_PLAIN_KEYS:
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal)
    scores = (query @ key.mT).float() * query.shape[-1] ** -0.5
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:  # finite, so that a row of padding alone gives no NaN
        scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    return scores.softmax(-1).to(value.dtype) @ value
