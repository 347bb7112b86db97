"""Attention and matrix products, by the fastest kernels for the device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_PLAIN_KEYS = 512  # plain products keep every score, and gain less as rows grow
LEAST_WIDE = 256  # a narrower network does not win back the kernel that oneDNN builds for each new shape
IS_AMD = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


@contextmanager
def fast_float32(device: torch.device, width: int) -> Iterator[None]:
    """Has oneDNN take the float32 products on an AMD CPU, where MKL does not use AVX-512 and has half the speed.

    torch calls oneDNN only for products that may be rounded to bf16. oneDNN rounds only with Intel's AMX, and a
    product that needs every bit checks that it has not.
    """
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = products.fp32_precision
    if device.type == "cpu" and width >= LEAST_WIDE and IS_AMD:
        products.fp32_precision = "bf16"
        exact = torch.full((128, 128), 1 + 2.0**-23)
        if not torch.mm(exact, torch.eye(128), out=torch.empty(128, 128)).equal(exact):
            products.fp32_precision = before
    try:
        yield
    finally:
        products.fp32_precision = before


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
    """`F.scaled_dot_product_attention`. Where oneDNN multiplies, plain products take half its time, or less.

    In bf16 they round the scores, which would change a stored model's samples, so there they serve only training.
    """
    most = MOST_PLAIN_KEYS if query.requires_grad else min(MOST_PLAIN_KEYS // 2, 4 * query.shape[2])
    wide = IS_AMD and query.dtype == torch.float32 and query.shape[1] * query.shape[3] >= LEAST_WIDE
    training = query.requires_grad and query.dtype == torch.bfloat16
    if query.device.type != "cpu" or not (wide or training) or key.shape[2] > most:
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal)
    scores = (query @ key.mT).float() * query.shape[-1] ** -0.5
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:  # finite, so that a row of padding alone gives no NaN
        scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    return scores.softmax(-1).to(value.dtype) @ value
