"""Block diffusion: p(x) is a product over blocks, each a diffusion given the clean tokens before it.

From Arriola et al., "Block Diffusion" (2025). A row's blocks share one noise level. The bound is a sum over the
blocks, so that leaves its expectation as it is.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ccdd.common.errors import UserError, require
from ccdd.diffusion.clean import CleanBatch, in_blocks
from ccdd.diffusion.denoiser import Cache, Denoised, Denoiser, Inputs, Trainable
from ccdd.diffusion.noise import Noise
from ccdd.methods.base import Method, Wrapper
from ccdd.methods.objective import Losses
from ccdd.sampling.state import State, Template

NO_PROBES = (
    "A probe reads the states of a whole answer in one pass, and a block model's pass covers one block. "
    "Probe a model that was trained without block_length."
)


class _GivenEarlierBlocks:
    """The network as a loss is to call it on noised versions of `tokens` [B, L]."""

    def __init__(self, network: Denoiser, tokens: Tensor) -> None:
        self.network, self.tokens = network, tokens

    def __getattr__(self, name: str) -> Any:
        return getattr(self.network, name)

    def __call__(self, inputs: Inputs) -> Denoised:
        return self.network(inputs._replace(clean=self.tokens))


def _past(network: Denoiser, tokens: Tensor, cache: Cache) -> Cache:
    """The cache, after it has been given what it lacks of the finished blocks `tokens` [B, P]."""
    if cache.length < tokens.shape[1]:
        clock = torch.zeros(len(tokens), device=tokens.device)
        network(Inputs(tokens[:, cache.length :], None, clock, clock, cache=cache))
    return cache


def _recomputed(network: Denoiser, tokens: Tensor, rows: Tensor) -> Cache:
    return _past(network, tokens[rows], Cache()).of_rows(torch.arange(len(rows), device=rows.device))


class Blocks(Wrapper):
    """Runs the method that it holds on each block."""

    block_length: int

    def __init__(self, method: Method, block_length: int) -> None:
        super().__init__(method)
        self.block_length, self.needs = block_length, method.needs | {"blocks"}
        for name, part in (*method.named_parameters(recurse=False), *method.named_children()):
            setattr(self, name, part)

    def loss(self, network: Trainable, batch: CleanBatch, noise: Noise) -> Losses:
        return self.method.loss(_GivenEarlierBlocks(network, batch.tokens), batch, noise)

    def likelihood(self, network: Denoiser, batch: CleanBatch, noise: Noise) -> dict[str, Tensor]:
        assert batch.asked is not None
        batch = batch._replace(asked=batch.asked._replace(choose_masks=self.masks_to_score))
        return self.method.likelihood(_GivenEarlierBlocks(network, batch.tokens), batch, noise)

    def predict_mask(self, network: Denoiser, tokens: Tensor, real: Tensor | None, cache: Cache | None) -> Tensor:
        return super().predict_mask(_GivenEarlierBlocks(network, tokens), tokens, real, cache)

    def require_probeable(self, name: str) -> None:
        raise UserError(NO_PROBES)

    def masks_to_score(
        self, clean: CleanBatch, level: Tensor, least: Tensor, noise: Noise
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each block masks one of its n scored tokens for certain, and the others with probability m.

        For a uniform m, n times their mean cross-entropy has the expectation of the block's bound.
        """
        size, length, m = self.block_length, clean.scored.shape[1], level.maximum(least)
        scored, times = in_blocks(clean.scored, size), noise.uniform("order", length, 2, dtype=torch.float64)
        choice, chance = (in_blocks(values, size) for values in times.unbind(-1))
        certain = F.one_hot(choice.masked_fill(~scored, -1).argmax(-1), size).bool()
        masked = scored & (certain | (chance < m[:, None, None]))
        weights = masked * scored.sum(-1, keepdim=True).double() / masked.sum(-1, keepdim=True).clamp(min=1)
        return m, masked.flatten(1)[:, :length], weights.flatten(1)[:, :length]

    def sample(self, network: Denoiser, template: Template, noise: Noise) -> Iterator[State]:
        """One block after another, in `sampler.steps` each. A state holds the whole window, but no latents."""
        size, free, ends = self.block_length, template.free, template.ends
        tokens, may_end = template.tokens, template.may_end
        if template.wanted is not None:
            needed = in_blocks(free & template.wanted, size).any(-1).repeat_interleave(size, 1)[:, : free.shape[1]]
            tokens = tokens.masked_fill(free & ~needed, ends[0])
        whole, cache = State.first(template, tokens), Cache()

        for start in range(0, free.shape[1], size):
            part = slice(start, start + size)
            working = (whole.tokens[:, part] == template.mask_id).any(1)
            working = working if template.stopped is None else working & ~template.stopped
            if not working.any():
                continue
            before, spent = whole.tokens[:, :start], whole.nfe
            if template.cached and start:  # storing the earlier blocks takes a pass
                with torch.no_grad():
                    past, spent = _past(network, before, cache).of_rows, spent + working
            else:
                past = partial(_recomputed, network, before)
            block = replace(template.of_block(whole.tokens, part), past=past)
            for state in self.method.sample(network, block, noise.fork("block", start) if start else noise):
                require(not template.layers, NO_PROBES)
                whole = whole.after(
                    whole.tokens.slice_scatter(state.tokens, 1, start, start + size),
                    spent + state.nfe - whole.nfe,
                    time=state.time,
                    confidence=whole.confidence.slice_scatter(state.confidence, 1, start, start + size),
                    choice=state.choice,
                )
                yield whole
            if template.stop_at_end:
                ended = (torch.isin(whole.tokens, tokens.new_tensor(ends)) & may_end)[:, part].any(1, keepdim=True)
                if (rest := ended & (whole.tokens == template.mask_id)).any():
                    whole = whole.after(whole.tokens.masked_fill(rest, ends[0]), 0, time=whole.time, choice=None)
                    yield whole
