"""Training on passes in a row, as sampling makes them, so that a pass learns to use what the last one left it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ccdd.backbones.architecture import Architecture
from ccdd.common.errors import require
from ccdd.common.registry import register
from ccdd.diffusion.clean import CleanBatch
from ccdd.diffusion.denoiser import Inputs, Trainable
from ccdd.diffusion.latents import add_noise, ddpm_step
from ccdd.diffusion.noise import Noise
from ccdd.methods.ccdd import CCDD
from ccdd.methods.masked import Masked
from ccdd.methods.objective import TIME_MARGIN, Corrupted, Loss, Losses, Objective


@register("objective", "rollout")
@dataclass(frozen=True)
class RolloutOptions(Objective):
    passes: int = 3  # the passes in a row that a step trains
    steps: int = 3  # of the sampler that it trains for; with more than `passes`, a row starts at any of them
    through: bool = False  # the gradient also flows back through the memory and the latent

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            2 <= self.passes <= self.steps,
            f"loss.options.passes is {self.passes}. It must be from 2 to loss.options.steps ({self.steps}).",
        )

    def cost(self, loops: int) -> float:
        return self.passes


class Rollout(Masked):
    """After each pass the true tokens are revealed where the network is surest. Every pass is scored.

    The latent follows the network's own estimates from pure noise, so it never holds the answer.
    """

    objective: RolloutOptions

    def fitted(self, architecture: Architecture, table: bool) -> Architecture:
        """It trains a memory, and has the network take the latent at time 1, which is pure noise, as zeros."""
        require(not architecture.self_conditioning, "loss.name=rollout does not go with model.self_conditioning.")
        return replace(architecture, silent_start=self.has_latent)

    def levels(self, batch: CleanBatch, noise: Noise) -> tuple[Tensor, Tensor]:
        """[B, passes] each: the token clock, up to half a step from the sampler's, and the number of masks."""
        options = self.objective
        draws = noise.uniform("levels", 1 + options.passes)
        first = (
            (draws[:, :1] * options.steps - (options.passes - 1) / 2).floor().clamp(0, options.steps - options.passes)
        )
        step = first + torch.arange(options.passes, device=draws.device)
        m = 1 - (step + (draws[:, 1:] - 0.5) * (step > 0)).double() / options.steps
        return m, (m * batch.scored.sum(1, keepdim=True)).round().long()

    def count_needed(self, batch: CleanBatch, noise: Noise) -> Tensor:
        return self.levels(self.without_prompts(batch, noise), noise)[1].sum(1)

    def loss(self, network: Trainable, batch: CleanBatch, noise: Noise) -> Losses:
        batch = self.without_prompts(batch, noise)
        options, schedule, (clocks, counts) = self.objective, self.schedule, self.levels(batch, noise)
        times, masked, doubt = schedule.time_at(clocks), batch.scored, noise.uniform("order", batch.tokens.shape[1])
        latents = has_latent = memory = None
        if batch.latents is not None:
            has_latent = noise.uniform("drop") >= options.p_drop
            latents = add_noise(schedule, torch.zeros_like(batch.latents), times[:, 0], noise)

        seen, outputs = [], []
        for index, (m, t, left) in enumerate(zip(clocks.T, times.T, counts.T, strict=True)):
            order = doubt.masked_fill(~masked, -1).argsort(dim=1, descending=True, stable=True)
            masked = order.argsort(1) < left[:, None]
            tokens = batch.tokens.masked_fill(masked, self.tokens.mask_id)
            given = None if latents is None or has_latent is None else latents * has_latent[:, None, None]
            output = network(Inputs(tokens, given, m, t, batch.attention_mask, memory=memory))
            seen.append(Corrupted(t.clamp(max=1 - TIME_MARGIN), m, tokens, masked, has_latent=has_latent))
            outputs.append(output)
            if index + 1 == options.passes:
                break
            with torch.no_grad():  # rounded, so that near ties fall alike in any batch
                best = [logits.log_softmax(1).amax(1) for _, logits in network.head.logits(output.hidden.flatten(0, 1))]
            doubt, memory, estimate = -torch.cat(best).view_as(masked).round(decimals=5), output.memory, output.latents
            if not options.through:
                memory, estimate = (None if part is None else part.detach() for part in (memory, estimate))
            if latents is not None and estimate is not None:
                latents = ddpm_step(schedule, latents, estimate, t, times[:, index + 1], noise.fork(index))

        corrupted = _stacked(seen)._replace(head_rows=batch.head_rows)
        output = _stacked([output._replace(states=None, memory=None) for output in outputs])
        repeated = _stacked([CleanBatch(*batch[:4])] * options.passes)
        terms = self.score(network.head, repeated, corrupted, output) | self.balance(repeated, output)
        means: dict[str, Loss] = {
            name: term._replace(value=term.value / options.passes) for name, term in terms.items()
        }
        head_rows = corrupted.count() + corrupted.tokens.numel() // 3
        return Losses(means, head_rows, outputs[0].routing, passes=options.passes)


class RolloutCCDD(Rollout, CCDD):
    """The same loss, with CCDD's scores, reverse step and bounds."""


def _stacked(records: list[Any]) -> Any:
    """Named tuples of tensors as one, with the rows of each after those of the last."""
    if isinstance(records[0], Tensor):
        return torch.cat(records)
    if not isinstance(records[0], tuple):
        return records[0]
    return type(records[0])(*map(_stacked, map(list, zip(*records, strict=True))))
