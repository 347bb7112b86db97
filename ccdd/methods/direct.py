"""The baselines without noise, whose cross-entropy is their exact likelihood: autoregressive and looped."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from ccdd.common.errors import require
from ccdd.common.registry import register
from ccdd.diffusion.clean import CleanBatch
from ccdd.diffusion.denoiser import Cache, Denoised, Denoiser, Inputs, Trainable, TrainableHead, cross_entropy, summed
from ccdd.diffusion.noise import Noise, derive_seed
from ccdd.methods.base import Mark
from ccdd.methods.objective import Corrupted, Loss, Losses, Objective, stratified_times
from ccdd.methods.revealing import Revealing, RevealState
from ccdd.sampling.passes import Passes, true_places
from ccdd.sampling.reveal import RevealRule
from ccdd.sampling.rules import AtTheEnd, LeftToRight
from ccdd.sampling.settings import Sampler
from ccdd.sampling.state import Choice, Pass, State, Template


@dataclass(frozen=True, kw_only=True)
class CachedState(RevealState):
    cache: Cache  # of the whole batch


class Direct(Revealing):
    figures: ClassVar[dict[str, Mark]] = {"ppl_bound": "exact"}
    clean_clock = 1.0  # its clocks stand still

    @abstractmethod
    def shown(self, clean: CleanBatch) -> Tensor:
        """The tokens [B, L] from which the network predicts the scored ones."""

    def inputs(self, clean: CleanBatch) -> Inputs:
        clock = torch.ones(len(clean.tokens), device=clean.tokens.device)
        return Inputs(self.shown(clean), None, clock, clock, clean.attention_mask)

    def corrupt(self, clean: CleanBatch, noise: Noise, t: Tensor) -> Corrupted:
        tokens, _, m, t, *_ = self.inputs(clean)
        return Corrupted(t, m, tokens, needed=clean.scored)

    def score(self, head: TrainableHead, clean: CleanBatch, corrupted: Corrupted, output: Denoised) -> dict[str, Loss]:
        rows, columns, used = corrupted.positions()
        total = head.cross_entropy(output.hidden[rows, columns], clean.tokens[rows, columns], used)
        return {"token_loss": Loss(total, self.objective.gamma_disc)}

    def likelihood(self, network: Denoiser, batch: CleanBatch, noise: Noise) -> dict[str, Tensor]:
        hidden = network(self.inputs(batch)).hidden
        return {"ppl_bound": summed(network.head, hidden, batch.scored, cross_entropy, batch.tokens)}

    def decodes_to(self, network: Denoiser, batch: CleanBatch) -> Tensor:
        hidden = network(self.inputs(batch)).hidden
        return (
            summed(network.head, hidden, batch.scored, lambda logits, ids: logits.argmax(1) != ids, batch.tokens) == 0
        )

    def start(self, template: Template, noise: Noise) -> CachedState:
        return CachedState(**vars(super().start(template, noise)), cache=Cache())

    def advance(
        self, network: Denoiser, state: RevealState, tokens: Tensor, candidates: Tensor, working: Tensor
    ) -> tuple[Tensor, Passes]:
        """Runs on from the cache, unless no sample is `working` [B]. A causal pass returns only its new positions."""
        assert isinstance(state, CachedState)
        (found, running), clock = true_places(candidates, working), torch.ones_like(state.time)
        (rows, columns), hidden, seen = found.unbind(1), clock.new_zeros(0, 0), None
        if len(running):
            output = network(Inputs(tokens, None, clock, clock, layers=state.template.layers, cache=state.cache))
            hidden = output.hidden[rows, columns - tokens.shape[1]]
            seen = Pass(torch.arange(len(tokens), device=tokens.device), tokens, None, output)
        return hidden, Passes((rows, columns), working.long(), hidden[:0], hidden, network=seen)


@register("method", "ar")
class Autoregressive(Direct):
    """p(x) = Π p(x_i | x_<i). Step i writes position i."""

    backbone = "ar"
    needs = frozenset({"causal", "no_latent"})

    def shown(self, clean: CleanBatch) -> Tensor:
        return clean.tokens

    def rule(self, sampler: Sampler) -> RevealRule:
        super().rule(sampler)
        return LeftToRight(sampler)

    def sample(self, network: Denoiser, template: Template, noise: Noise) -> Iterator[State]:
        sampler = replace(template.sampler, steps=template.tokens.shape[1])
        return super().sample(network, replace(template, sampler=sampler), noise)

    def follow(self, network: Denoiser, template: Template, noise: Noise) -> Iterator[Choice]:
        """In one pass, since a cache would tie each step's graph to the last one's."""
        assert template.replay is not None and template.stopped is not None
        *_, (key, draws) = template.replay.items()
        rows, columns = (template.free & ~template.stopped[:, None]).nonzero(as_tuple=True)
        if len(rows):
            hidden = network(self.inputs(CleanBatch(draws.tokens, template.free, template.attention_mask))).hidden
            yield Choice((rows, columns), hidden[rows, columns], draws, key)

    def predict(self, network: Denoiser, state: RevealState, candidates: Tensor, noise: Noise) -> tuple[Tensor, Passes]:
        return self.advance(network, state, state.tokens[:, : state.index + 1], candidates, candidates.any(1))


@register("method", "looped")
class Looped(Direct):
    """The looped transformer. Each step is one run of its blocks, and the last writes every token."""

    backbone = "looped"
    needs = frozenset({"bidirectional", "no_latent", "loops"})

    def shown(self, clean: CleanBatch) -> Tensor:
        return clean.tokens.masked_fill(clean.scored, self.tokens.mask_id)

    def rule(self, sampler: Sampler) -> RevealRule:
        super().rule(sampler)
        return AtTheEnd(sampler)

    def predict(self, network: Denoiser, state: RevealState, candidates: Tensor, noise: Noise) -> tuple[Tensor, Passes]:
        return self.advance(network, state, state.tokens, candidates, state.active)


@register("objective", "loops")
@dataclass(frozen=True)
class LoopOptions(Objective):
    extra: int = 5  # the most loops that come first

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.extra >= 1, f"loss.options.extra is {self.extra}. It must be at least 1.")

    def cost(self, loops: int) -> float:
        return loops + (self.extra + 1) / 12


class VaryingLoops(Looped):
    """Scores the answer after each loop. In half the steps, loops without a gradient come first, so that further loops
    keep the answer.
    """

    objective: LoopOptions

    def first_loops(self, noise: Noise) -> int:
        """The same for the whole step, however that is split over passes and devices."""
        extra = self.objective.extra
        return max(0, derive_seed(*noise.context, "loops") % (2 * extra) - extra + 1)

    def loss(self, network: Trainable, batch: CleanBatch, noise: Noise) -> Losses:
        t = stratified_times(noise, batch.step_rows)
        corrupted = self.corrupt(batch, noise, t)._replace(head_rows=batch.head_rows)
        inputs, first, loops = self.inputs(batch)._replace(cache=Cache()), self.first_loops(noise), network.loops
        with torch.no_grad():
            for _ in range(first):
                network(inputs)
        torch.clear_autocast_cache()  # weights cast under no_grad would be reused, and get no gradient
        losses = [self.score(network.head, batch, corrupted, network(inputs))["token_loss"] for _ in range(loops)]
        terms = {"token_loss": Loss(torch.stack([loss.value for loss in losses]).mean(), self.objective.gamma_disc)}
        return Losses(terms, loops * corrupted.count(), passes=1 + first / (3 * loops))
