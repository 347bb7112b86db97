"""From the head's input to tokens. Draws are made in float64: float32 cuts the tail, which lowers the temperature."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ccdd.common.errors import require
from ccdd.diffusion.denoiser import Head
from ccdd.sampling.settings import Sampler

# (the model's probabilities [n, V], the probability of each drawn token [n]) → a score [n]; the highest go first
Score = Callable[[Tensor, Tensor], Tensor]
PART_ELEMENTS = {"cuda": 2**26, "cpu": 2**20}


class Draws(NamedTuple):
    """Each is [B, L], and means something only at the positions that were asked for."""

    tokens: Tensor
    confidence: Tensor  # the model's probability of the drawn token, before temperature and truncation
    current: Tensor  # the sampling probability of the token that stands there now
    odds: Tensor  # the model's probability of that token, over `confidence`
    score: Tensor


def sampling_probabilities(logits: Tensor, sampler: Sampler) -> Tensor:
    """[n, V] float64, after temperature, top-k, top-p and min-p, in that order."""
    if sampler.temperature == 0:
        return torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1.0)
    if 0 < sampler.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(sampler.top_k).values[:, -1:], -torch.inf)
    probabilities = (logits / sampler.temperature).softmax(1)
    if sampler.top_p == 1 and sampler.min_p == 0:
        return probabilities
    least = sampler.min_p * probabilities.amax(1, keepdim=True)
    if sampler.top_p < 1:
        ranked = probabilities.sort(1, descending=True).values
        last = (ranked.cumsum(1) - ranked < sampler.top_p).sum(1, keepdim=True) - 1
        least = torch.maximum(least, ranked.gather(1, last))
    probabilities = probabilities.masked_fill(probabilities < least, 0)
    return probabilities / probabilities.sum(1, keepdim=True)


def precise_logits(head: Head, hidden: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """The head's logits in float64, in parts small enough for the several copies that a draw makes."""
    for rows, logits in head.logits(hidden):
        size = max(1, PART_ELEMENTS[logits.device.type] // logits.shape[1])
        for start in range(0, len(logits), size):
            part = logits[start : start + size].double()
            yield slice(rows.start + start, rows.start + start + len(part)), part


def draw(
    head: Head,
    hidden: Tensor,
    where: Tensor,
    tokens: Tensor,
    uniforms: Tensor,
    sampler: Sampler,
    ends: Sequence[int],
    score: Score | None,
) -> Draws:
    """`hidden` [N, D] holds the positions at which `where` [B, L] is true. `tokens` and `uniforms` are [B, L]."""
    standing, chances = tokens[where][:, None], uniforms[where][:, None]
    picked = standing.new_zeros(len(standing))
    figures = chances.new_zeros(4, len(standing))
    for rows, logits in precise_logits(head, hidden):
        standing.clamp_(max=logits.shape[1] - 1)  # an outside causal model has no column for the mask
        if sampler.eos_penalty:
            logits[:, list(ends)] -= sampler.eos_penalty
        plain = logits.softmax(1)
        require(not plain[:, 0].isnan().any(), "The model's output is not finite. Try an earlier checkpoint.")
        untouched = (sampler.temperature, sampler.top_k, sampler.top_p, sampler.min_p) == (1, 0, 1, 0)
        shaped = plain if untouched else sampling_probabilities(logits, sampler)
        cumulative = shaped.cumsum(1)
        choice = torch.searchsorted(cumulative, chances[rows] * cumulative[:, -1:])
        picked[rows] = choice[:, 0]
        figures[0, rows] = plain.gather(1, choice)[:, 0]
        figures[1, rows] = shaped.gather(1, standing[rows])[:, 0]
        figures[2, rows] = plain.gather(1, standing[rows])[:, 0] / figures[0, rows]
        if score is not None and sampler.reveal.startswith("dream"):  # it scores after temperature and truncation
            ranked = shaped if sampler.temperature else sampling_probabilities(logits, replace(sampler, temperature=1))
            figures[3, rows] = score(ranked, ranked.gather(1, choice)[:, 0])
        elif score is not None:
            figures[3, rows] = score(plain, figures[0, rows])
    spread = (torch.zeros_like(uniforms).masked_scatter(where, values) for values in figures)
    return Draws(tokens.masked_scatter(where, picked), *spread)
