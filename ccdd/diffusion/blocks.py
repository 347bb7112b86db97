"""Block diffusion: p(x) is a product over blocks, each a diffusion given the clean tokens before it.

From Arriola et al., "Block Diffusion" (2025). A row's blocks share one noise level. The bound is a sum over the
blocks, so that leaves its expectation as it is.
"""

from typing import Any, TypeVar, cast

import torch.nn.functional as F
from torch import Tensor

from ccdd.diffusion.denoiser import Denoised, Denoiser, Inputs
from ccdd.diffusion.process import Process

Network = TypeVar("Network", bound=Denoiser)


class _GivenEarlierBlocks:
    def __init__(self, model: Denoiser, tokens: Tensor) -> None:
        self.model, self.tokens = model, tokens

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def __call__(self, inputs: Inputs) -> Denoised:
        return self.model(inputs._replace(clean=self.tokens))


def given_earlier_blocks(model: Network, process: Process, tokens: Tensor) -> Network:
    """The model as a loss is to call it on noised versions of `tokens` [B, L]. Only a block model changes."""
    return cast(Network, _GivenEarlierBlocks(model, tokens)) if process.block_length else model


def in_blocks(values: Tensor, block_length: int, filler: float = 0) -> Tensor:
    """[B, L] → [B, blocks, block_length]."""
    return F.pad(values, (0, -values.shape[1] % block_length), value=filler).unflatten(1, (-1, block_length))


def block_masks(scored: Tensor, times: Tensor, m: Tensor, block_length: int) -> tuple[Tensor, Tensor]:
    """The positions [B, L] to mask at the clock `m` [B], and the weights of their cross-entropies in the bound.

    `times` [B, L, 2] are uniform. Each block masks one of its n scored tokens for certain, and the others with
    probability m. For a uniform m, n times their mean cross-entropy has the expectation of the block's bound.
    """
    length, scored = scored.shape[1], in_blocks(scored, block_length)
    choice, chance = (in_blocks(values, block_length) for values in times.unbind(-1))
    certain = F.one_hot(choice.masked_fill(~scored, -1).argmax(-1), block_length).bool()
    masked = scored & (certain | (chance < m[:, None, None]))
    weights = masked * scored.sum(-1, keepdim=True).double() / masked.sum(-1, keepdim=True).clamp(min=1)
    return masked.flatten(1)[:, :length], weights.flatten(1)[:, :length]
