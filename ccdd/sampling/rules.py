"""Reveal rules: which positions need the head in a step, and what becomes of them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ccdd.common.errors import require
from ccdd.diffusion.noise import Noise
from ccdd.diffusion.process import Process
from ccdd.diffusion.tokens import TokenProcess
from ccdd.sampling.draw import Draws, Score
from ccdd.sampling.settings import Sampler


@dataclass(frozen=True)
class Move:
    """One step, from token clock `m_t` to `m_s` (scalars)."""

    tokens: Tensor  # [B, L]
    free: Tensor  # [B, L] bool: not given by a prompt or template
    process: TokenProcess
    m_t: Tensor
    m_s: Tensor
    noise: Noise
    index: int
    steps: int

    @property
    def masked(self) -> Tensor:
        return self.free & (self.tokens == self.process.mask_id)

    def uniform(self, name: str) -> Tensor:
        return self.noise.uniform(name, self.tokens.shape[1], dtype=torch.float64)


class Rule(ABC):
    score: Score | None = None
    final = True  # a revealed token is never changed, so a sample without masks is finished

    def clocks(self, scheduled: Tensor) -> Tensor:
        """The token clock [steps + 1] to follow, given the schedule's."""
        return scheduled

    @abstractmethod
    def candidates(self, move: Move) -> Tensor:
        """[B, L] bool: where to apply the head. Chosen before the network runs."""

    def update(self, move: Move, candidates: Tensor, draws: Draws) -> Tensor:
        """The tokens [B, L] after the step."""
        return draws.tokens


class Ancestral(Rule):
    """The reverse process of mask noise. With a `rate`, ReMDM's: tokens are masked again, and the marginals kept."""

    def __init__(self, rate: float = 0.0) -> None:
        self.rate, self.final = rate, rate == 0

    def _remask(self, move: Move) -> Tensor:
        return (move.m_s / (1 - move.m_t).clamp(min=1e-30)).clamp(max=self.rate)

    def candidates(self, move: Move) -> Tensor:
        stays_masked = (move.m_s - self._remask(move) * (1 - move.m_t)) / move.m_t
        return move.masked & (move.uniform("reveal") >= stays_masked)

    def update(self, move: Move, candidates: Tensor, draws: Draws) -> Tensor:
        again = move.free & ~move.masked & (move.uniform("remask") < self._remask(move))
        return draws.tokens.masked_fill(again, move.process.mask_id)


class Counted(Rule):
    """Leaves the share m_s of the free positions masked. The best-scored go first, and ties at random.

    With a `block_size`, the free positions are finished block by block, from the left.
    """

    def __init__(self, score: Score | None = None, block_size: int | None = None, even: bool = False) -> None:
        self.score, self.block_size, self.even = score, block_size, even

    def clocks(self, scheduled: Tensor) -> Tensor:
        return torch.linspace(1, 0, len(scheduled)).to(scheduled) if self.even else scheduled

    def _blocks(self, move: Move) -> Tensor:
        return (move.free.cumsum(1) - 1) // self.block_size if self.block_size else torch.zeros_like(move.tokens)

    def count(self, move: Move) -> Tensor:
        """[B]: how many tokens this step reveals."""
        return move.masked.sum(1) - (move.free.sum(1) * move.m_s).round().long()

    def _first(self, move: Move, scores: Tensor | None = None) -> Tensor:
        masked, count = move.masked, self.count(move)
        order = move.uniform("reveal").argsort(1)
        for key in ([] if scores is None else [-scores]) + [self._blocks(move).masked_fill(~masked, masked.shape[1])]:
            order = order.gather(1, key.gather(1, order).argsort(dim=1, stable=True))
        return order.argsort(1) < count[:, None]

    def candidates(self, move: Move) -> Tensor:
        chosen = self._first(move)
        if self.score is None:
            return chosen
        blocks = self._blocks(move)
        return move.masked & (blocks <= blocks.masked_fill(~chosen, -1).amax(1, keepdim=True))

    def update(self, move: Move, candidates: Tensor, draws: Draws) -> Tensor:
        return draws.tokens if self.score is None else draws.tokens.where(self._first(move, draws.score), move.tokens)


class LLaDA(Counted):
    """The steps are divided over the blocks, and a block's tokens over its steps, with the remainder first."""

    def count(self, move: Move) -> Tensor:
        assert self.block_size is not None
        free = move.free.sum(1)
        blocks = (-(-free // self.block_size)).clamp(min=1)
        block = ((move.index + 1) * blocks - 1) // move.steps
        first, after = block * move.steps // blocks, (block + 1) * move.steps // blocks
        size, taken = (free - block * self.block_size).clamp(max=self.block_size), move.index + 1 - first
        shown = block * self.block_size + taken * (size // (after - first)) + taken.minimum(size % (after - first))
        return move.masked.sum(1) - (free - shown)


DREAM_END = 1e-3  # where Dream's times stop


class Dream(Counted):
    """The share 1 − s/t of the remaining masks, rounded down. It is Dream's float32 that decides a close count."""

    def count(self, move: Move) -> Tensor:
        masks = move.masked.sum(1)
        t, s = torch.linspace(1, DREAM_END, move.steps + 1)[move.index : move.index + 2]
        return masks if move.index == move.steps - 1 else (masks * (1 - s / t)).long()


class DreamRandom(Ancestral):
    def clocks(self, scheduled: Tensor) -> Tensor:
        return F.pad(torch.linspace(1, DREAM_END, len(scheduled))[:-1], (0, 1)).to(scheduled)


class Posterior(Rule):
    """The reverse process of uniform and GIDD noise, in which any free token may change at any step."""

    final = False

    def candidates(self, move: Move) -> Tensor:
        return move.free

    def update(self, move: Move, candidates: Tensor, draws: Draws) -> Tensor:
        tokens = move.process.reverse(move.tokens, draws.tokens, draws.current, move.m_t, move.m_s, move.noise)
        return tokens.where(move.free, move.tokens)


class Correction(Posterior):
    """Self-correction of a finished sample: redraw the one token that is least likely beside its replacement."""

    CLOCK = 0.05  # the noise level that the network is told
    ODDS = 0.1  # a token is left alone unless it is this much less likely than the draw

    def update(self, move: Move, candidates: Tensor, draws: Draws) -> Tensor:
        wrong = move.free & (draws.tokens != move.tokens)
        odds, position = torch.where(wrong, draws.odds, torch.inf).min(1, keepdim=True)
        return draws.tokens.where(torch.zeros_like(wrong).scatter_(1, position, odds < self.ODDS), move.tokens)


class LeftToRight(Rule):
    """Step i writes position i. After one of the `stops` the rest is filled with the first, at no cost."""

    def __init__(self, stops: Sequence[int]) -> None:
        self.stops = stops

    def candidates(self, move: Move) -> Tensor:
        return move.masked & (torch.arange(move.tokens.shape[1], device=move.tokens.device) == move.index)

    def update(self, move: Move, candidates: Tensor, draws: Draws) -> Tensor:
        if not self.stops:
            return draws.tokens
        ended = (candidates & torch.isin(draws.tokens, draws.tokens.new_tensor(self.stops))).any(1, True)
        return draws.tokens.masked_fill(move.masked & ~candidates & ended, self.stops[0])


class AtTheEnd(Rule):
    """Each step is a loop of the network, and the last writes every token."""

    def candidates(self, move: Move) -> Tensor:
        return move.masked & (move.m_s == 0)


def _confidence(probabilities: Tensor, drawn: Tensor) -> Tensor:
    return drawn


def _margin(probabilities: Tensor, drawn: Tensor) -> Tensor:
    best, second = probabilities.topk(2).values.unbind(1)
    return best - second


def _certainty(probabilities: Tensor, drawn: Tensor) -> Tensor:
    return torch.special.xlogy(probabilities, probabilities).sum(1)


def make_rule(sampler: Sampler, process: Process, stops: Sequence[int] = ()) -> Rule:
    """The rule that `sampler.reveal` names, or an error if the process cannot follow it. A baseline has its own."""
    masks_only = process.tokens.masks_only
    require(
        not (masks_only and sampler.corrections),
        "corrections needs a model that has seen wrong tokens. Train with noise=gidd or noise=uniform.",
    )
    if not process.diffuses:
        return LeftToRight(stops) if process.left_to_right else AtTheEnd()
    require(
        sampler.reveal == "ancestral" or (masks_only and not process.schedule.latents_only),
        f"reveal={sampler.reveal} orders the removal of masks, which is not how this model denoises. "
        "Use reveal=ancestral.",
    )
    if not masks_only:
        return Posterior()
    rules: dict[str, Rule] = {
        "ancestral": Ancestral(),
        "remask": Ancestral(sampler.remask_rate),
        "even": Counted(even=True),
        "random": Counted(),
        "confidence": Counted(_confidence),
        "margin": Counted(_margin),
        "entropy": Counted(_certainty),
        "block": Counted(_confidence, sampler.block_size),
        "llada": LLaDA(_confidence, sampler.block_size, even=True),
        "dream": Dream(_certainty, even=True),
        "dream_confidence": Dream(_confidence, even=True),
        "dream_margin": Dream(_margin, even=True),
        "dream_random": DreamRandom(),
    }
    return rules[sampler.reveal]
