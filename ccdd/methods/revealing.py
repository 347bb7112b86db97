"""What the built-in methods share: a loss that corrupts, denoises and scores, and a step under a reveal rule."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ccdd.common.errors import require
from ccdd.diffusion.clean import CleanBatch
from ccdd.diffusion.denoiser import Denoised, Denoiser, Trainable, TrainableHead
from ccdd.diffusion.noise import Noise
from ccdd.diffusion.schedule import Schedule
from ccdd.methods.base import Method
from ccdd.methods.objective import Corrupted, Loss, Losses, Objective, denoise, stratified_times
from ccdd.sampling.draw import draw
from ccdd.sampling.passes import Passes
from ccdd.sampling.reveal import Draws, RevealRule, RevealStep
from ccdd.sampling.rules import rule_class
from ccdd.sampling.settings import Sampler
from ccdd.sampling.state import Choice, State, Template


@dataclass(frozen=True, kw_only=True)
class RevealState(State):
    rule: RevealRule
    times: Tensor  # [steps + 1]: as planned
    clocks: Tensor  # [steps + 1]: the token clock m at those times
    clock: Tensor  # [B]: the m that the network is told, beside `time`
    active: Tensor  # [B] bool: the samples that may still change


def sampling_times(sampler: Sampler, schedule: Schedule, device: torch.device | None = None) -> Tensor:
    """[steps + 1] float64, falling from `start_time` to 0. The network runs at all but the last."""
    left = torch.linspace(1, 0, sampler.steps + 1, dtype=torch.float64, device=device)
    # Where a rule sets the token clock itself, the two clocks stay paired as in training.
    if sampler.time_grid == "tokens" or rule_class(sampler.reveal).pace != "schedule":
        start = sampler.start_time * left[:1]
        return torch.cat([start, schedule.time_at(schedule.token_clock(start) * left[1:])])
    if sampler.time_grid == "cosine":
        left = (left * math.pi / 2).sin()
    elif not isinstance(sampler.time_grid, str):
        left = left**sampler.time_grid
    return sampler.start_time * left


class Revealing(Method):
    fills_masks = True

    @abstractmethod
    def corrupt(self, clean: CleanBatch, noise: Noise, t: Tensor) -> Corrupted:
        """The forward process, at the times `t` [B]."""

    @abstractmethod
    def score(
        self, head: TrainableHead, clean: CleanBatch, corrupted: Corrupted, output: Denoised
    ) -> dict[str, Loss]: ...

    @abstractmethod
    def predict(self, network: Denoiser, state: RevealState, candidates: Tensor, noise: Noise) -> tuple[Tensor, Passes]:
        """The head's input [N, D] at the `candidates` [B, L], and the passes that gave it."""

    def loss(self, network: Trainable, batch: CleanBatch, noise: Noise) -> Losses:
        if type(plugin := self.objective) is not Objective:
            corrupted = plugin.corrupt(self, batch, noise, batch.step_rows)._replace(head_rows=batch.head_rows)
            output = plugin.predict(network, batch, corrupted, noise)
            terms = plugin.score(network.head, self, batch, corrupted, output)
        else:
            t = stratified_times(noise, batch.step_rows)
            corrupted = self.corrupt(batch, noise, t)._replace(head_rows=batch.head_rows)
            output = denoise(network, batch, corrupted, noise)
            terms = self.score(network.head, batch, corrupted, output) | self.balance(batch, output)
        return Losses(terms, corrupted.count(), output.routing)

    def balance(self, clean: CleanBatch, output: Denoised) -> dict[str, Loss]:
        """The auxiliary loss of a network with experts."""
        if output.routing is None:
            return {}
        balance = clean.over_real(output.routing.imbalance[:, None].expand(clean.tokens.shape)).sum()
        return {"balance_loss": Loss(balance, self.objective.gamma_balance, "real")}

    def head_rows(self, batch: CleanBatch, noise: Noise) -> list[int] | None:
        """`batch` is on the CPU and has no latents. It draws the same noise there, but has no learned parameters."""
        return None if list(self.parameters()) else self.count_needed(batch, noise).tolist()

    def count_needed(self, batch: CleanBatch, noise: Noise) -> Tensor:
        return self.objective.corrupt(self, batch, noise, batch.step_rows).needed.sum(1)

    def rule(self, sampler: Sampler) -> RevealRule:
        require(
            not sampler.corrections,
            "corrections needs a model that has seen wrong tokens. Train with noise=gidd or noise=uniform.",
        )
        return super().rule(sampler)

    def start(self, template: Template, noise: Noise) -> RevealState:
        rule, rows = self.rule(template.sampler), len(template.tokens)
        times = sampling_times(template.sampler, self.schedule, template.tokens.device).detach()
        scheduled = self.schedule.token_clock(times).detach().clone()
        scheduled[:1].fill_(1)  # whatever the start time, no token is known yet
        clocks = rule.clocks(scheduled)
        plan = {"rule": rule, "times": times, "clocks": clocks, "active": template.free.any(1)}
        tokens = self.tokens.corrupt(template.tokens, clocks[0], noise)
        return RevealState.first(template, tokens, time=times[0].expand(rows), clock=clocks[0].expand(rows), **plan)

    def step(self, network: Denoiser, state: RevealState, noise: Noise) -> RevealState:
        """The tokens' reverse step: the rule picks candidates, the network predicts them, and the rule keeps draws."""
        template, rule, index = state.template, state.rule, state.index
        m_t, m_s = state.clocks[index : index + 2]
        move = RevealStep(state.tokens, template.free, self.tokens, m_t, m_s, noise, index, template.sampler.steps)
        active = move.masked.any(1) if rule.final else state.active
        active = active if template.stopped is None else active & ~template.stopped
        candidates = rule.candidates(move) & template.free & active[:, None]

        hidden, passes = self.predict(network, replace(state, active=active), candidates, noise)
        if passes.network is None and rule.pace == "own" and rule.final and not active.any():
            return state
        if template.replay is not None:
            draws = template.replay[noise.context]
        elif template.target is not None:
            draws = Draws(template.target.where(candidates, state.tokens), *[candidates.double()] * 4)
        else:
            draws = draw(network.head, hidden.detach(), passes.places, move, rule, template)
        tokens = rule.update(move, candidates, draws).where(template.free, template.tokens)

        if template.stop_at_end and rule.final:  # once a text is whole up to its end token, later masks need no pass
            masked, is_end = tokens == template.mask_id, torch.stack([tokens == end for end in template.ends]).any(0)
            ended = (is_end & template.may_end & (masked.cumsum(1) == 0)).any(1, keepdim=True)
            tokens = tokens.masked_fill(masked & ended, template.ends[0])

        written = candidates & (tokens == draws.tokens)  # as opposed to masked again, or made a random token
        time, clock = state.times[index + 1].expand(len(tokens)), m_s.expand(len(tokens))
        if rule.pace == "own":  # the share that is really masked, and the time that goes with it
            clock = (tokens == template.mask_id).sum(1).double() / template.free.sum(1).clamp(min=1)
            time = self.schedule.time_at(self.schedule.token_clock(state.times[0]) * clock).detach()
            time = time.where(clock < 1, state.times[0])
        return state.after(
            tokens,
            passes.nfe,
            time=time,
            clock=clock,
            active=active,
            confidence=draws.confidence.where(written, torch.nan).where(tokens != state.tokens, state.confidence),
            finite=~draws.confidence.isnan().any() & state.finite,
            estimate=passes.estimate,
            memory=passes.memory,
            network=passes.network,
            choice=Choice(passes.places, hidden, draws, noise.context),
        )
