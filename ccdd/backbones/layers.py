"""The layers that every backbone is made of. States are [B, L, D] unless said otherwise.

Each has the paper's form under `layers=dit`, and under `layers=modern` one that learns more from a step.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccdd.backbones.architecture import Architecture
from ccdd.backbones.blocks import BlockPattern
from ccdd.backbones.kernels import attend
from ccdd.diffusion.denoiser import Cache

MLP_RATIO = 4
CONVOLUTION_WIDTH = 5
RMS_EPS = 1e-6


class Context(NamedTuple):
    """What the blocks of one forward pass share."""

    condition: Tensor  # [B, C]: the two clocks, embedded
    cos: Tensor  # [L, 1, head size]
    sin: Tensor  # [L, 1, head size], its first half negated
    real: Tensor | None  # [B, L] bool: false at batch padding
    causal: bool = False
    cache: Cache | None = None
    blocks: BlockPattern | None = None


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
    swapped = torch.cat(heads.chunk(2, -1)[::-1], -1)  # on a CPU, `roll` and `flip` take up to several times as long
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

    Modern layers take an RMS norm and have no gate, since their branches start at zero.
    With `streams`, states are [B, streams, L, D] and each stream has its own modulation.
    """

    def __init__(
        self, architecture: Architecture, gated: bool = True, streams: int | None = None, width: int | None = None
    ) -> None:
        super().__init__()
        self.modern, width = architecture.modern, width or architecture.width
        self.weight = nn.Parameter(torch.ones(width))
        self.shape = (*([streams] if streams else []), 1, 3 if gated and not self.modern else 2, width)
        self.modulation = zero_linear(architecture.cond_dim, math.prod(self.shape))

    def forward(self, states: Tensor, condition: Tensor) -> tuple[Tensor, Tensor | None]:
        shift, scale, *gate = self.modulation(condition).unflatten(-1, self.shape).unbind(-2)
        normed = rms_norm(states) if self.modern else F.layer_norm(states, self.weight.shape)
        return torch.addcmul(shift, normed, self.weight * (1 + scale.float())), gate[0] if gate else None


def rms_norm(states: Tensor) -> Tensor:
    return F.rms_norm(states, states.shape[-1:], eps=RMS_EPS)


def add_branch(states: Tensor, gate: Tensor | None, branch: Tensor, dropout: float, training: bool) -> Tensor:
    branch = F.dropout(branch, dropout, training)
    return states + branch if gate is None else torch.addcmul(states, gate, branch)


class Attention(nn.Module):
    """Attention over `states` itself, or over `source`."""

    def __init__(self, architecture: Architecture, rotary: bool = True) -> None:
        super().__init__()
        width, self.heads, self.rotary = architecture.width, architecture.heads, rotary
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        # Normed queries and keys bound a score by the root of the head size, which this gain can lift.
        self.query_gain = nn.Parameter(torch.ones(width // self.heads)) if architecture.modern else None
        if architecture.modern:
            nn.init.zeros_(self.out.weight)

    def forward(self, states: Tensor, context: Context, source: Tensor | None = None) -> Tensor:
        if source is None and not (states.is_cuda and states.requires_grad):
            parts = self.qkv(states).chunk(3, -1)
        else:  # on a GPU, joining the three gradients takes longer than three products do
            source = states if source is None else source
            parts = tuple(map(F.linear, (states, source, source), self.qkv.weight.chunk(3)))
        query, key, value = (part.unflatten(-1, (self.heads, -1)) for part in parts)
        if self.query_gain is not None:
            query, key = (rms_norm(query) * self.query_gain).to(value.dtype), rms_norm(key).to(value.dtype)
        if self.rotary:
            query, key = rotate(query, context), rotate(key, context)
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        if context.blocks is not None:
            mixed = context.blocks.attend(self, query, key, value)
        elif context.causal:
            mixed = self._causal(query, key, value, context.cache)
        else:
            mask = None if context.real is None else context.real[:, None, None]
            mixed = attend(query, key, value, mask)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def _causal(self, query: Tensor, key: Tensor, value: Tensor, cache: Cache | None) -> Tensor:
        """Batch padding comes last, so it needs no mask here."""
        if cache is not None:
            key, value = cache.extended(self, key, value)
        new, total = query.shape[2], key.shape[2]
        mask = None if new == total else query.new_ones(new, total, dtype=torch.bool).tril(total - new)
        return attend(query, key, value, mask, is_causal=mask is None)


class ShortConvolution(nn.Module):
    """Adds to each channel a learned mixture of the same channel at nearby positions. States are [B, ..., L, D]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        bound = CONVOLUTION_WIDTH**-0.5
        self.weight = nn.Parameter(torch.empty(CONVOLUTION_WIDTH, width).uniform_(-bound, bound))

    def forward(self, states: Tensor, context: Context) -> Tensor:
        length, reach, cache = states.shape[-2], CONVOLUTION_WIDTH - 1, context.cache
        if not context.causal:
            visible = states if context.real is None else states * context.real.view(*states.shape[:-1], 1)
            if context.blocks is not None:
                for near, weight in zip(context.blocks.neighbours(self, visible, reach // 2), self.weight, strict=True):
                    states = torch.addcmul(states, near, weight)
                return states
            window = F.pad(visible, (0, 0, reach // 2, reach // 2))
        elif cache is not None and self in cache.recent:
            window = torch.cat([cache.recent[self], states], -2)
        else:
            window = F.pad(states, (0, 0, reach, 0))
        if context.causal and cache is not None:
            cache.recent[self] = window[..., -reach:, :]
        for offset, weight in enumerate(self.weight):
            states = torch.addcmul(states, window[..., offset : offset + length, :], weight)
        return states


class MLP(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, self.modern = architecture.width, architecture.modern
        self.approximation = "tanh" if architecture.tanh_gelu else "none"
        self.up = nn.Linear(width, MLP_RATIO * width)
        self.down = (zero_linear if self.modern else nn.Linear)(MLP_RATIO * width, width)

    def activation(self, widened: Tensor) -> Tensor:
        if self.modern:
            positive = F.relu(widened)
            return positive * positive  # autocast would take `square` to float32
        return F.gelu(widened, approximate=self.approximation)

    def forward(self, states: Tensor, context: Context | None = None) -> Tensor:
        return self.down(self.activation(self.up(states)))


class Residual(nn.Module):
    """states + gate · dropout(layer(adaLN(states))). With `convolved`, the layer also reads the nearby positions."""

    def __init__(self, layer: nn.Module, architecture: Architecture, convolved: bool = False) -> None:
        super().__init__()
        self.norm = AdaptiveNorm(architecture)
        self.convolution = ShortConvolution(architecture.width) if convolved else None
        self.layer = layer
        self.dropout = architecture.dropout

    def forward(self, states: Tensor, context: Context) -> Tensor:
        normed, gate = self.norm(states, context.condition)
        if self.convolution is not None:
            normed = self.convolution(normed, context)
        return add_branch(states, gate, self.layer(normed, context), self.dropout, self.training)
