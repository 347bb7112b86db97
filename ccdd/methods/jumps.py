"""Jumps: the network learns to carry a latent from noise to a sample in one pass. docs/method.md derives this."""

from dataclasses import dataclass, replace
from math import ceil, inf
from typing import ClassVar, NamedTuple, cast

import torch
from torch import Tensor

from ccdd.backbones.architecture import Architecture
from ccdd.backbones.latent_evidence import EvidenceHead
from ccdd.common.errors import require
from ccdd.common.registry import register
from ccdd.diffusion.clean import CleanBatch
from ccdd.diffusion.denoiser import Denoised, Denoiser, Inputs, Trainable, places_of
from ccdd.diffusion.noise import Noise
from ccdd.methods.base import Mark
from ccdd.methods.ccdd import CCDD
from ccdd.methods.objective import Corrupted, Loss, Losses, Objective, stratified_times
from ccdd.methods.revealing import RevealState
from ccdd.sampling.passes import Passes
from ccdd.sampling.state import Template


class Plan(NamedTuple):
    """What each row is asked. It follows from the noise alone."""

    corrupted: Corrupted  # its needed positions are scored against the true token
    present: Tensor  # [B, L] bool: the masked positions that have a latent
    t: Tensor  # [B]: the latent's clock
    s: Tensor  # [B]: where it jumps to; t in a row that does not jump
    jumping: Tensor  # [J]: rows, of which the last may not jump after all

    @property
    def taught(self) -> Tensor:
        """[J, L] bool: the positions that jump."""
        return (self.present & (self.s < self.t)[:, None])[self.jumping]

    def other_head_rows(self) -> int:
        """The reader's, the jumps' and their teachers'. A product without a gradient counts a third."""
        return int(self.present.sum() + 8 * self.taught.sum() // 3)


def estimate(head: EvidenceHead, output: Denoised, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The clean latent μ [B, L, d], or for a jump its mean along the way, and the spread [B, 1, 1] of its posterior.

    That is Gaussian around the predicted tokens' rows of the table. The network's own output counts in spreads.
    """
    latents, amplitude = inputs.latents, head.amplitude(inputs.latent_clock)[:, None, None]
    assert latents is not None and output.latents is not None
    places, _ = places_of(latents.any(-1), inputs.latent_count)
    mean = torch.zeros_like(latents).index_put_(places, head.mean_latent(output.hidden[places]))
    variance = head.residual / (1 + amplitude**2 * head.residual)
    mean += amplitude * variance * (latents - amplitude * mean)
    return mean + variance.sqrt() * output.latents, variance.sqrt()


@register("objective", "jumps")
@dataclass(frozen=True)
class JumpOptions(Objective):
    p_jump: float = 0.35  # the share of the rows that jump
    p_whole: float = 0.25  # of the jumps, those from pure noise to the end
    p_blank: float = 0.5  # of the rows with a latent, those in which every token is masked
    p_partial: float = 0.4  # of the rows with a latent, those that have it at only some of their masks
    p_spread: float = 0.0  # of the rows that are both blank and partial, those that have it at evenly spaced masks
    halvings: int = 5  # from a whole jump down to a denoising step
    sharpen: float = 1.0  # the denoising steps that teach multiply the context's logits by this

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("p_jump", "p_whole", "p_blank", "p_partial", "p_spread"):
            value = getattr(self, name)
            require(0 <= value <= 1, f"loss.options.{name} is {value}. It is a probability, from 0 to 1.")
        require(
            self.p_jump > 0 and self.p_jump + self.p_drop < 1,
            f"loss.options.p_jump is {self.p_jump} and p_drop is {self.p_drop}. The first must be above 0, and their "
            "sum below 1: the other rows denoise, which the jumps are learned from.",
        )
        require(2 <= self.halvings <= 12, f"loss.options.halvings is {self.halvings}. Use 2 to 12.")
        require(0 < self.sharpen < inf, f"loss.options.sharpen is {self.sharpen}. It must be above 0, and 1 is off.")

    def cost(self, loops: int) -> float:
        """As measured on characters, where the head costs nothing."""
        return 1 + 0.8 * self.p_jump


class Jumps(CCDD):
    """A row is plain masked diffusion (the share `p_drop`), denoises a latent, or jumps (the share `p_jump`).

    A jump is taught by the network's own two jumps of half its length, and the shortest by two denoising steps.
    """

    needs = CCDD.needs | {"jumps"}
    figures: ClassVar[dict[str, Mark]] = {"ppl_bound": "bound"}  # its latent does not follow the schedule
    latent_options = frozenset({"guidance", "jumps", "noise_scale"})
    objective: JumpOptions

    def fitted(self, architecture: Architecture, table: bool) -> Architecture:
        require(not architecture.self_conditioning, "loss.name=jumps does not go with model.self_conditioning.")
        return super().fitted(architecture, table)

    # The loss.

    def plan(self, batch: CleanBatch, noise: Noise) -> Plan:
        options, (rows, length) = self.objective, batch.tokens.shape
        drop, blank, partial, share, whole, level, start = noise.uniform("jump", 7).unbind(1)
        # A row jumps if its `turn` is below p_jump. The turns of neighbours differ by p_jump, modulo 1, so any run of
        # rows holds its share of jumps, and their number is known without waiting for the device.
        turn = noise.lattice("jump", options.p_jump)
        jumping = turn.argsort()[: ceil(rows * options.p_jump)]
        jumps = torch.zeros_like(turn, dtype=torch.bool).index_fill(0, jumping, True) & (turn < options.p_jump)
        has_latent = jumps | (drop * (1 - options.p_jump) >= options.p_drop)

        time = stratified_times(noise, batch.step_rows).masked_fill(has_latent & (blank < options.p_blank), 1)
        masked = self.corrupt(batch._replace(latents=None), noise, time)
        chosen = noise.uniform("present", length) < share.masked_fill(partial >= options.p_partial, 1)[:, None]
        spread = (blank < options.p_blank) & (partial < options.p_partial * options.p_spread)
        stride = torch.where(share < 2 / 3, 2, 4)[:, None]  # the first of 2 or 4 passes under reveal=spread
        chosen = chosen.where(~spread[:, None], (masked.needed.cumsum(1) - 1) % stride == 0)
        present = masked.needed & chosen & has_latent[:, None]

        gap = torch.exp2(-(1 + (level * (options.halvings - 1)).floor()) * (whole >= options.p_whole))
        t = torch.where(jumps, 1 - (start / gap).floor() * gap, 1 - start)
        corrupted = masked._replace(needed=masked.needed & ~(present & jumps[:, None]), has_latent=has_latent)
        return Plan(corrupted, present, t, t - gap * jumps, jumping)

    def count_needed(self, batch: CleanBatch, noise: Noise) -> Tensor:
        return self.plan(batch, noise).corrupted.needed.sum(1)

    def other_head_rows(self, batch: CleanBatch, noise: Noise) -> int:
        return self.plan(batch, noise).other_head_rows()

    def loss(self, network: Trainable, batch: CleanBatch, noise: Noise) -> Losses:
        if batch.latents is None:  # every row is then plain masked diffusion, with other masks than those planned
            return super().loss(network, batch._replace(head_rows=None), noise)
        options, head, plan = self.objective, cast(EvidenceHead, network.head), self.plan(batch, noise)
        corrupted, unit = plan.corrupted._replace(head_rows=batch.head_rows), batch.latents * network.latent_dim**-0.5
        amplitude = head.amplitude(plan.t)[:, None, None]
        latents = (amplitude * unit + noise.normal("latent", *unit.shape[1:])) * plan.present[..., None]
        inputs = Inputs(corrupted.tokens, latents, corrupted.m, plan.t, batch.attention_mask, jump_clock=plan.s)
        ahead = plan if batch.host is None else self.plan(*batch.host)
        present_count, taught_count = int(ahead.present.sum()), int(ahead.taught.sum())
        inputs = inputs._replace(latent_count=present_count)
        output = network(inputs)
        assert output.latents is not None and corrupted.has_latent is not None

        rows, columns, used = corrupted.positions()
        weights = self.token_weights(corrupted.t, corrupted.m).float()
        weights = weights.masked_fill(corrupted.has_latent, options.gamma_cont)
        known = head.cross_entropy(output.hidden[rows, columns], batch.tokens[rows, columns], weights[rows] * used)

        jumping, jumps = plan.jumping, plan.s < plan.t
        asked = inputs.rows(jumping)._replace(latents=latents[jumping] * plan.taught[..., None])
        teachers, shares, mean = self._two_halves(network, head, asked._replace(latent_count=taught_count))
        (rows, columns), used = places_of(plan.taught, taught_count)
        own_states = output.hidden[jumping[rows], columns]
        jump = head.mixture_divergence(own_states, teachers[:, rows, columns], shares[rows], used)

        terms = {
            "token_loss": Loss(known, options.gamma_disc),
            "jump_loss": Loss(jump, options.gamma_disc * options.gamma_cont),
        }
        head_rows = corrupted.count() + ahead.other_head_rows()
        errors = (output.latents.float() - batch.latents).square().mean(-1) * ~plan.present
        terms["dropped_latent_loss"] = Loss(batch.over_real(errors).sum(), options.gamma_dropped, "real")
        if network.jumps == "contextual":
            own, spread = estimate(head, output, inputs)
            target = unit.index_copy(0, jumping, mean.where(jumps[jumping, None, None], unit[jumping]))
            errors = ((own - target) / spread.clamp(min=1e-3)).square().mean(-1)
            # Nothing follows a jump to the end, so only its tokens matter.
            terms["latent_loss"] = Loss((errors * (plan.present & (plan.s > 0)[:, None])).sum(), options.gamma_cont)
            head_rows += (present_count + taught_count) // 3
        terms |= self.balance(batch, output)
        return Losses(terms, head_rows, output.routing, passes=1 + 2 / 3 * len(jumping) / len(jumps))

    @torch.no_grad()
    def _two_halves(self, network: Trainable, head: EvidenceHead, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        """The halves' head inputs [2, J, L, D], the first one's share [J], and their mean latent [J, L, d]."""
        options, latents, t, s = self.objective, inputs.latents, inputs.latent_clock, inputs.jump_clock
        assert latents is not None and s is not None
        middle, shortest = (t + s) / 2, t - s <= 2.0 ** (1 - options.halvings)
        start, between, end = (head.amplitude(time)[:, None, None] for time in (t, middle, s))

        def half(inputs: Inputs) -> Denoised:
            output = network(inputs)
            return output._replace(hidden=head.sharpened(output.hidden, torch.where(shortest, options.sharpen, 1)))

        first = half(inputs._replace(jump_clock=t.where(shortest, middle)))
        mean = estimate(head, first, inputs)[0]
        latents = (latents + (between - start) * mean) * latents.any(-1, keepdim=True)
        inputs = inputs._replace(latents=latents, latent_clock=middle, jump_clock=middle.where(shortest, s))
        second = half(inputs)
        # A jump to the end predicts the token that the path ends at. Another predicts the mean along its way.
        share = (between - start) / (end - start).clamp(min=1e-6) * (s > 0)[:, None, None]
        if network.jumps == "contextual":
            mean = estimate(head, second, inputs)[0].lerp(mean, share)
        return torch.stack([first.hidden, second.hidden]), share.flatten(), mean

    # Sampling. No latent is carried from step to step: a pass is a whole jump, from fresh noise where it may write.

    def start(self, template: Template, noise: Noise) -> RevealState:
        return replace(super().start(template, noise), latents=None, estimate=None)

    def expected_latents(self, network: Denoiser, masks: Tensor, noise: Noise) -> Tensor:
        clock = masks.new_ones(len(masks)).double()
        hidden = network(Inputs(masks, None, clock, clock)).hidden
        mean = cast(EvidenceHead, network.head).mean_latent(hidden.flatten(0, 1))
        return mean.unflatten(0, masks.shape) * network.latent_dim**0.5

    def predict(self, network: Denoiser, state: RevealState, candidates: Tensor, noise: Noise) -> tuple[Tensor, Passes]:
        sampler = state.template.sampler
        if sampler.guidance == 0 or (sampler.jumps is not None and state.index >= sampler.jumps):
            return super().predict(network, state, candidates, noise)
        fresh = sampler.noise_scale * noise.normal("latent", candidates.shape[1], network.latent_dim)
        t, s = state.template.held(torch.ones_like(state.time)), torch.zeros_like(state.time)
        if (like := state.template.like) is not None:
            amplitude = cast(EvidenceHead, network.head).amplitude(t)[:, None, None]
            fresh = fresh + amplitude * like * network.latent_dim**-0.5
        inputs = Inputs(state.tokens, fresh * candidates[..., None], state.clock, t, jump_clock=s)
        return self.guided(network, state, inputs, candidates, candidates.any(1))
