"""The layers that every backbone is made of. States are [B, L, D] unless said otherwise."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccdd.diffusion.denoiser import Cache

MLP_RATIO = 4


class Context(NamedTuple):
    """What the blocks of one forward pass share."""

    condition: Tensor  # [B, C]: the two clocks, embedded
    cos: Tensor  # [L, 1, head size]
    sin: Tensor  # [L, 1, head size], its first half negated
    real: Tensor | None  # [B, L] bool: false at batch padding
    causal: bool = False
    cache: Cache | None = None


def zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _frequencies(count: int, device: torch.device) -> Tensor:
    return torch.exp(torch.arange(count, device=device) * (-math.log(10_000) / count))


def rotary_tables(length: int, head_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    angles = torch.arange(length, device=device)[:, None, None] * _frequencies(head_size // 2, device)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(heads: Tensor, context: Context) -> Tensor:
    """Rotate-half rotary positions on [B, L, H, head size]."""
    swapped = heads.roll(heads.shape[-1] // 2, -1)
    return torch.addcmul(heads * context.cos.to(heads.dtype), swapped, context.sin.to(heads.dtype))


class ClockEmbedding(nn.Module):
    """A time in [0, 1], [B] → [B, C]."""

    FEATURES = 256

    def __init__(self, cond_dim: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(self.FEATURES, cond_dim), nn.SiLU(), nn.Linear(cond_dim, cond_dim))

    @classmethod
    def features(cls, time: Tensor) -> Tensor:
        angles = time.float()[:, None] * _frequencies(cls.FEATURES // 2, time.device)
        return torch.cat([angles.cos(), angles.sin()], -1)

    def forward(self, time: Tensor) -> Tensor:
        with torch.autocast(time.device.type, enabled=False):  # bfloat16 would merge neighbouring times
            return self.mlp(self.features(time))


class AdaptiveNorm(nn.Module):
    """adaLN-Zero: a weight-only norm, shifted and scaled by the clocks, and the gate of the branch that follows.

    With `streams`, states are [B, streams, L, D] and each stream has its own modulation.
    """

    def __init__(self, width: int, cond_dim: int, gated: bool = True, streams: int | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.shape = (*([streams] if streams else []), 1, 2 + gated, width)
        self.modulation = zero_linear(cond_dim, math.prod(self.shape))

    def forward(self, states: Tensor, condition: Tensor) -> tuple[Tensor, ...]:
        shift, scale, *gate = self.modulation(condition).unflatten(-1, self.shape).unbind(-2)
        normed = F.layer_norm(states, self.weight.shape)
        return torch.addcmul(shift, normed, self.weight * (1 + scale.float())), *gate


def add_branch(states: Tensor, gate: Tensor, branch: Tensor, dropout: float, training: bool) -> Tensor:
    return torch.addcmul(states, gate, F.dropout(branch, dropout, training))


class Attention(nn.Module):
    """Attention through torch's fused kernels: over `states` itself, or over `source`."""

    def __init__(self, width: int, heads: int, rotary: bool = True) -> None:
        super().__init__()
        self.heads, self.rotary = heads, rotary
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, states: Tensor, context: Context, source: Tensor | None = None) -> Tensor:
        width = states.shape[-1]
        if source is None:
            parts = self.qkv(states).chunk(3, -1)
        else:
            to_query, to_pair = self.qkv.weight.split([width, 2 * width])
            parts = (F.linear(states, to_query), *F.linear(source, to_pair).chunk(2, -1))
        query, key, value = (part.unflatten(-1, (self.heads, -1)) for part in parts)
        if self.rotary:
            query, key = rotate(query, context), rotate(key, context)
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        if context.causal:
            mixed = self._causal(query, key, value, context.cache)
        else:
            mask = None if context.real is None else context.real[:, None, None]
            mixed = F.scaled_dot_product_attention(query, key, value, mask)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def _causal(self, query: Tensor, key: Tensor, value: Tensor, cache: Cache | None) -> Tensor:
        """Batch padding comes last, so it needs no mask here."""
        if cache is not None:
            if self in cache.attended:
                key, value = (torch.cat(pair, 2) for pair in zip(cache.attended[self], (key, value), strict=True))
            cache.attended[self] = key, value
        new, total = query.shape[2], key.shape[2]
        mask = None if new == total else query.new_ones(new, total, dtype=torch.bool).tril(total - new)
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)


class MLP(nn.Module):
    def __init__(self, width: int, tanh_gelu: bool) -> None:
        super().__init__()
        self.activation = nn.GELU("tanh" if tanh_gelu else "none")
        self.up = nn.Linear(width, MLP_RATIO * width)
        self.down = nn.Linear(MLP_RATIO * width, width)

    def forward(self, states: Tensor, context: Context | None = None) -> Tensor:
        return self.down(self.activation(self.up(states)))


class Residual(nn.Module):
    """states + gate · dropout(layer(adaLN(states)))."""

    def __init__(self, layer: nn.Module, width: int, cond_dim: int, dropout: float) -> None:
        super().__init__()
        self.norm = AdaptiveNorm(width, cond_dim)
        self.layer = layer
        self.dropout = dropout

    def forward(self, states: Tensor, context: Context) -> Tensor:
        normed, gate = self.norm(states, context.condition)
        return add_branch(states, gate, self.layer(normed, context), self.dropout, self.training)
