"""What training asks of an encoder."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def standardise(latents: Tensor) -> Tensor:
    """Mean 0 and variance 1 over the last dimension."""
    variance, mean = torch.var_mean(latents, -1, keepdim=True)
    return (latents - mean) * (variance + 1e-6).rsqrt()


def digest(tensors: Iterable[Tensor]) -> str:
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(tensor.detach().float().cpu().contiguous().numpy().data)
    return hashed.hexdigest()[:16]


class Encoder(ABC):
    """Not an nn.Module, so that no state dict, optimizer, EMA or sharding wrapper can pick up its weights."""

    dim: int

    @abstractmethod
    def __call__(self, tokens: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Tokens [B, L] → standardised targets [B, L, dim], in float32."""

    @abstractmethod
    def to(self, device: torch.device) -> None: ...

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What a checkpoint needs to give the same targets again: tensors and plain values."""


class LookupEncoder(Encoder):
    """A fixed random vector for each token. It has no context, and needs no download."""

    def __init__(self, table: Tensor) -> None:
        self.table, self.dim = table, table.shape[1]

    @classmethod
    def random(cls, vocab_size: int, dim: int) -> "LookupEncoder":
        return cls(standardise(torch.randn(vocab_size, dim, generator=torch.Generator().manual_seed(0))))

    def __call__(self, tokens: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        return self.table[tokens]

    def to(self, device: torch.device) -> None:
        self.table = self.table.to(device)

    def state(self) -> dict[str, Any]:
        return {"name": None, "table": self.table.cpu()}
