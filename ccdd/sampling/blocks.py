"""Sampling from a block model: the denoising loop on one block after another, with the finished ones in a cache."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ccdd.common.errors import require
from ccdd.diffusion.blocks import in_blocks
from ccdd.diffusion.denoiser import Cache, Denoiser, Inputs
from ccdd.diffusion.noise import Noise
from ccdd.diffusion.process import Process
from ccdd.sampling.loop import Step, denoise
from ccdd.sampling.settings import Sampler

NO_PROBES = (
    "A probe reads the states of a whole answer in one pass, and a block model's pass covers one block. "
    "Probe a model that was trained without block_length."
)


def _stored(model: Denoiser, tokens: Tensor, cache: Cache) -> Cache:
    """The cache, after it has been given what it lacks of the finished blocks `tokens` [B, P]."""
    if cache.length < tokens.shape[1]:
        clock = torch.zeros(len(tokens), device=tokens.device)
        model(Inputs(tokens[:, cache.length :], None, clock, clock, cache=cache))
    return cache


def _recomputed(model: Denoiser, tokens: Tensor, rows: Tensor) -> Cache:
    return _stored(model, tokens[rows], Cache()).of_rows(torch.arange(len(rows), device=rows.device))


@torch.no_grad()
def denoise_blocks(
    model: Denoiser,
    process: Process,
    template: Tensor,
    sampler: Sampler,
    noise: Noise,
    ends: Sequence[int] = (),
    stop_at_end: bool = False,
    real: Tensor | None = None,
    layers: Collection[int] = (),
    stopped: Tensor | None = None,
    wanted: Tensor | None = None,
    cached: bool = True,
) -> Iterator[Step]:
    """As `denoise`, with `sampler.steps` for each block. A step holds the whole window, but no latents and no pass.

    A block without a mask in `wanted` [B, L] is filled with end tokens, as is, with `stop_at_end`, all that follows the
    block in which a text ends. Without `cached`, each pass computes the earlier blocks again.
    """
    size, length, mask_id = process.block_length, template.shape[1], process.tokens.mask_id
    assert size is not None
    tokens, free, within_block = template, template == mask_id, replace(process, block_length=None)
    given = ~free if real is None else ~free & real
    may_end = given.flip(1).cumsum(1).flip(1) == 0  # an end token in a template's gap does not end the text
    if wanted is not None:
        needed = in_blocks(free & wanted, size).any(-1).repeat_interleave(size, 1)[:, :length]
        tokens = tokens.masked_fill(free & ~needed, ends[0])
    confidence = torch.full(tokens.shape, torch.nan, dtype=torch.float64, device=tokens.device)
    nfe, cache, numbers = torch.zeros_like(tokens[:, 0]), Cache(), itertools.count()

    for start in range(0, length, size):
        part = slice(start, start + size)
        working = (tokens[:, part] == mask_id).any(1)
        if stopped is not None:
            working &= ~stopped
        if not working.any():
            continue
        before = tokens[:, :start]
        past = _stored(model, before, cache).of_rows if cached else partial(_recomputed, model, before)
        spent = nfe + working * (cached and start > 0)  # storing the earlier blocks took a pass
        for step in denoise(
            model,
            within_block,
            tokens[:, part],
            sampler,
            noise.fork("block", start) if start else noise,
            ends,
            real=None if real is None or real[:, part].all() else real[:, part],
            stopped=stopped,
            past=past,
        ):
            require(not layers, NO_PROBES)
            tokens = tokens.slice_scatter(step.tokens, 1, start, start + size)
            confidence = confidence.slice_scatter(step.confidence, 1, start, start + size)
            nfe = spent + step.nfe
            yield Step(next(numbers), step.time, tokens, None, confidence, nfe, None)
        if stop_at_end:
            ended = (torch.isin(tokens, tokens.new_tensor(ends)) & may_end & free)[:, part].any(1, keepdim=True)
            if (rest := ended & (tokens == mask_id)).any():
                tokens = tokens.masked_fill(rest, ends[0])
                yield Step(next(numbers), step.time, tokens, None, confidence, nfe, None)
