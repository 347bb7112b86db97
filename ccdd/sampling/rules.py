"""The built-in reveal rules. docs/sampling.md describes each."""

from abc import abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from ccdd.common.errors import require
from ccdd.common.registry import lookup, register
from ccdd.sampling.reveal import Draws, RankedRule, RevealRule, RevealStep
from ccdd.sampling.settings import Sampler

DREAM_END = 1e-3  # where Dream's times stop


@register("reveal", "ancestral")
class Ancestral(RevealRule):
    """The reverse process."""

    def candidates(self, move: RevealStep) -> Tensor:
        return move.masked & (move.uniform("reveal") >= move.m_s / move.m_t)


@register("reveal", "remask")
class Remask(RevealRule):
    """ReMDM's reverse process: tokens are masked again, and the marginals kept."""

    options = ("remask_rate",)

    def __init__(self, sampler: Sampler) -> None:
        super().__init__(sampler)
        self.final = sampler.remask_rate == 0

    def _rate(self, move: RevealStep) -> Tensor:
        return (move.m_s / (1 - move.m_t).clamp(min=1e-30)).clamp(max=self.sampler.remask_rate)

    def candidates(self, move: RevealStep) -> Tensor:
        stays_masked = (move.m_s - self._rate(move) * (1 - move.m_t)) / move.m_t
        return move.masked & (move.uniform("reveal") >= stays_masked)

    def update(self, move: RevealStep, candidates: Tensor, draws: Draws) -> Tensor:
        again = move.free & ~move.masked & (move.uniform("remask") < self._rate(move))
        return draws.tokens.masked_fill(again, move.process.mask_id)


@register("reveal", "random")
class Random(RankedRule):
    pass


@register("reveal", "even")
class Even(RankedRule):
    pace = "even"


@register("reveal", "spread")
class Spread(RevealRule):
    """Step k of N reveals every N-th free position from the k-th on, so neighbours are never drawn together."""

    pace = "own"
    random_order = False

    def candidates(self, move: RevealStep) -> Tensor:
        return move.masked & ((move.free.cumsum(1) - 1) % move.steps == move.index)


@register("reveal", "confidence")
class Confidence(RankedRule):
    def score(self, probabilities: Tensor, drawn: Tensor) -> Tensor:
        return drawn


@register("reveal", "margin")
class Margin(RankedRule):
    def score(self, probabilities: Tensor, drawn: Tensor) -> Tensor:
        best, second = probabilities.topk(2).values.unbind(1)
        return best - second


@register("reveal", "entropy")
class Entropy(RankedRule):
    def score(self, probabilities: Tensor, drawn: Tensor) -> Tensor:
        """The negative entropy. torch's xlogy is not vectorised on a CPU."""
        return probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log_().mul_(probabilities).sum(1)


@register("reveal", "block")
class Block(Confidence):
    options = ("block_size",)


class Adaptive(RankedRule):
    """Reveals the masks that it is sure of, and at least as many as it must to finish within `steps`."""

    pace = "own"
    adaptive = True

    @abstractmethod
    def sure(self, masked: Tensor, scores: Tensor) -> Tensor:
        """[B]: how many of the best-scored masks are safe to reveal together. Both arguments are [B, L]."""

    def candidates(self, move: RevealStep) -> Tensor:
        return move.masked

    def update(self, move: RevealStep, candidates: Tensor, draws: Draws) -> Tensor:
        least = -(-candidates.sum(1) // (move.steps - move.index))
        count = least.maximum(self.sure(candidates, draws.score))
        return draws.tokens.where(self.best(move, count, draws.score), move.tokens)


@register("reveal", "threshold")
class Threshold(Adaptive, Confidence):
    """Fast-dLLM's rule: every drawn token whose probability reaches `threshold`."""

    options = ("threshold",)

    def sure(self, masked: Tensor, scores: Tensor) -> Tensor:
        return (masked & (scores >= self.sampler.threshold)).sum(1)


@register("reveal", "entropy_bound")
class EntropyBound(Adaptive, Entropy):
    """The most positions, by rising entropy, whose entropies without the largest sum to at most `entropy_bound`."""

    options = ("entropy_bound",)

    def sure(self, masked: Tensor, scores: Tensor) -> Tensor:
        entropies = (-scores).masked_fill(~masked, torch.inf).sort(1).values
        before = F.pad(entropies[:, :-1].cumsum(1), (1, 0))
        return (entropies.isfinite() & (before <= self.sampler.entropy_bound)).sum(1)


@register("reveal", "llada")
class LLaDA(Block):
    """The steps are divided over the blocks, and a block's tokens over its steps, with the remainder first."""

    pace = "even"

    def count(self, move: RevealStep) -> Tensor:
        free, block_size = move.free.sum(1), self.sampler.block_size
        blocks = (-(-free // block_size)).clamp(min=1)
        block = ((move.index + 1) * blocks - 1) // move.steps
        first, after = block * move.steps // blocks, (block + 1) * move.steps // blocks
        size, taken = (free - block * block_size).clamp(max=block_size), move.index + 1 - first
        shown = block * block_size + taken * (size // (after - first)) + taken.minimum(size % (after - first))
        return move.masked.sum(1) - (free - shown)


@register("reveal", "dream")
class Dream(Entropy):
    """The share 1 − s/t of the remaining masks, rounded down. It is Dream's float32 that decides a close count."""

    pace = "even"
    scores_after_temperature = True

    def count(self, move: RevealStep) -> Tensor:
        masks = move.masked.sum(1)
        t, s = torch.linspace(1, DREAM_END, move.steps + 1)[move.index : move.index + 2]
        return masks if move.index == move.steps - 1 else (masks * (1 - s / t)).long()


@register("reveal", "dream_confidence")
class DreamConfidence(Confidence, Dream):
    pass


@register("reveal", "dream_margin")
class DreamMargin(Margin, Dream):
    pass


@register("reveal", "dream_random")
class DreamRandom(Ancestral):
    pace = "even"

    def clocks(self, scheduled: Tensor) -> Tensor:
        return F.pad(torch.linspace(1, DREAM_END, len(scheduled))[:-1], (0, 1)).to(scheduled)


class Posterior(RevealRule):
    """The reverse process of uniform and GIDD noise, in which any free token may change at any step."""

    final = False

    def candidates(self, move: RevealStep) -> Tensor:
        return move.free

    def update(self, move: RevealStep, candidates: Tensor, draws: Draws) -> Tensor:
        tokens = move.process.reverse(move.tokens, draws.tokens, draws.current, move.m_t, move.m_s, move.noise)
        return tokens.where(move.free, move.tokens)


class Correction(Posterior):
    """Self-correction of a finished sample: redraw the one token that is least likely beside its replacement."""

    CLOCK = 0.05  # the noise level that the network is told
    ODDS = 0.1  # a token is left alone unless it is this much less likely than the draw

    def update(self, move: RevealStep, candidates: Tensor, draws: Draws) -> Tensor:
        wrong = move.free & (draws.tokens != move.tokens)
        odds, position = torch.where(wrong, draws.odds, torch.inf).min(1, keepdim=True)
        return draws.tokens.where(torch.zeros_like(wrong).scatter_(1, position, odds < self.ODDS), move.tokens)


class LeftToRight(RevealRule):
    """Step i writes position i."""

    random_order = False

    def candidates(self, move: RevealStep) -> Tensor:
        return move.masked & (torch.arange(move.tokens.shape[1], device=move.tokens.device) == move.index)


class AtTheEnd(RevealRule):
    """Each step is a loop of the network, and the last writes every token."""

    random_order = False

    def candidates(self, move: RevealStep) -> Tensor:
        return move.masked & (move.m_s == 0)


def rule_class(name: str) -> type[RevealRule]:
    found = lookup("reveal", name, "reveal")
    require(
        isinstance(found, type) and issubclass(found, RevealRule),
        f"What is registered as reveal={name} is not a rule. Register a subclass of ccdd.RevealRule.",
    )
    return found


def require_ancestral(sampler: Sampler) -> None:
    require(
        sampler.reveal == "ancestral",
        f"reveal={sampler.reveal} orders the removal of masks, which is not how this model denoises. "
        "Use reveal=ancestral.",
    )
