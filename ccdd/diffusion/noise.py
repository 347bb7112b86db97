"""Counter-based random numbers.

Each number is a hash (SplitMix64) of a context such as (seed, step), a row's index, a name and a position. There is no
generator state to save, and a row's noise does not depend on its batch, its padding or its device.
"""

import hashlib
import itertools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64  # the constants are written as signed 64-bit integers
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def derive_seed(*context: int | str) -> int:
    """A 63-bit seed that follows from the context alone."""
    return int.from_bytes(hashlib.blake2b(repr(context).encode(), digest_size=8).digest(), "little") >> 1


def _shift_right(bits: Tensor, places: int) -> Tensor:
    return (bits >> places).bitwise_and_((1 << (64 - places)) - 1)  # torch's own shift extends the sign


def _mix(bits: Tensor) -> Tensor:
    for places, factor in _ROUNDS:
        bits = _shift_right(bits, places).bitwise_xor_(bits).mul_(factor)
    return _shift_right(bits, 31).bitwise_xor_(bits)


@dataclass(frozen=True)
class Noise:
    """The randomness of a batch of rows. Asking twice under one name gives the same numbers."""

    index: Tensor  # [B] int64
    context: tuple[int | str, ...]
    normal_index: Tensor | None = None  # [B]: in place of `index`, so that some rows share a latent's noise

    def fork(self, *context: int | str) -> "Noise":
        return replace(self, context=self.context + context)

    def uniform(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """[B, *shape], strictly between 0 and 1."""
        keys = _mix(self.index * _INCREMENT + derive_seed(*self.context, name))
        counters = torch.arange(1, math.prod(shape) + 1, device=keys.device) * _INCREMENT
        digits = 52 if dtype == torch.float64 else 23
        integers = _shift_right(_mix(keys[:, None] + counters), 64 - digits)
        return integers.to(dtype).add_(0.5).mul_(2.0**-digits).view(len(keys), *shape)

    def normal(self, name: str, *shape: int) -> Tensor:
        """[B, *shape], standard normal."""
        source = self if self.normal_index is None else Noise(self.normal_index, self.context)
        return source.uniform(name, *shape).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))

    def categorical(self, name: str, probabilities: Tensor) -> Tensor:
        """[B, L] int64, drawn from `probabilities` [B, L, V]."""
        reached = probabilities.double().cumsum(2)
        chances = self.uniform(name, reached.shape[1], dtype=torch.float64)[..., None]
        return (reached < chances * reached[..., -1:]).sum(2)

    def lattice(self, name: str, spacing: float) -> Tensor:
        """[B] float64. Each is uniform on [0, 1), and consecutive rows lie `spacing` apart, modulo 1."""
        offset = derive_seed(*self.context, name) / 2**63
        return (offset + self.index.double() * spacing) % 1

    def strata(self, name: str, count: int) -> Tensor:
        """[B] float64: rows 0 to count − 1 each fall into their own of `count` equal strata of [0, 1).

        Neighbouring rows lie far apart, so any run of them, such as one device's, covers the range too.
        """
        stride = next(k for k in itertools.count(round(GOLDEN_RATIO * count)) if math.gcd(k, count) == 1)
        return self.lattice(name, stride / count)
