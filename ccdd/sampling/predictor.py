"""One step's network passes: with and without the latent, with each sample's memory, and from a cache."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ccdd.diffusion.denoiser import Cache, Denoised, Denoiser, Inputs
from ccdd.sampling.reveal import Move


class Pass(NamedTuple):
    """What the network saw and gave in a step. Under guidance, it is the pass with the latent."""

    rows: Tensor  # [n]: the samples that it ran on
    tokens: Tensor  # [n, L]
    latents: Tensor | None  # [n, L, d]: z_t
    output: Denoised  # its first n rows are these samples'


class Latents(NamedTuple):
    noisy: Tensor  # z_t
    estimate: Tensor  # the latest ẑ_0


class Clocks(NamedTuple):
    """What the network is told. Each is [B]."""

    m: Tensor
    t: Tensor
    s: Tensor | None = None  # where the latent jumps to


class Prediction(NamedTuple):
    hidden: Tensor  # [N, D]: the guided head input, where it was asked for
    estimate: Tensor | None  # [B, L, d]: ẑ_0
    passes: Tensor  # [B]
    network: Pass | None = None


@dataclass
class Predictor:
    model: Denoiser
    real: Tensor | None
    layers: Collection[int]
    past: Callable[[Tensor], Cache] | None = None
    memory: Tensor | None = None  # [2, B, L, D]: of each sample's last pass with its latent, and without

    def _run_distinct(self, inputs: Inputs, with_latent: int) -> Denoised:
        """Samples of one prompt start alike, so a row without a latent that repeats the row before it is not run."""
        rows = inputs.tokens if inputs.attention_mask is None else inputs.tokens.where(inputs.attention_mask, -1)
        distinct = torch.ones_like(rows[:, 0], dtype=torch.bool)
        distinct[with_latent + 1 :] = (rows[with_latent + 1 :] != rows[with_latent:-1]).any(1)
        if distinct.all():
            return self.model(inputs)
        output, source = self.model(inputs.rows(distinct)), distinct.cumsum(0) - 1
        latents, memory = (None if part is None else part[source] for part in (output.latents, output.memory))
        return Denoised(output.hidden[source], latents, memory=memory)

    def predict(
        self, move: Move, now: Clocks, latents: Latents | None, guidance: float, where: Tensor, active: Tensor
    ) -> Prediction:
        """`active` samples are run with their latent. A sample is run without one only if it has a token to draw.

        Both kinds of pass share one batch.
        """
        guided = active if latents is not None else torch.zeros_like(active)
        plain = where.any(1) if latents is None or guidance != 1 else torch.zeros_like(active)
        passes, count = guided.long() + plain.long(), int(guided.sum())
        rows = torch.cat([guided.nonzero(), plain.nonzero()])[:, 0]
        if not len(rows):
            return Prediction(now.t.new_zeros(0, 0), None if latents is None else latents.estimate, passes)
        noisy, earlier = (
            (None, None) if latents is None else (torch.cat([z[guided], torch.zeros_like(z[plain])]) for z in latents)
        )
        tokens, real = move.tokens[rows], None if self.real is None else self.real[rows]
        inputs = Inputs(tokens, noisy, now.m[rows], now.t[rows], real, earlier, self.layers)
        places = (torch.arange(len(rows), device=rows.device) >= count).long(), rows
        inputs = inputs._replace(
            jump_clock=None if now.s is None else now.s[rows],
            memory=None if self.memory is None else self.memory[places],
        )
        if self.past is not None:
            output = self.model(inputs._replace(cache=self.past(rows)))
        else:
            output = self._run_distinct(inputs, count) if move.index == 0 and not self.layers else self.model(inputs)
        if output.memory is not None:
            if self.memory is None:
                self.memory = output.memory.new_zeros(2, len(where), *output.memory.shape[1:])
            self.memory[places] = output.memory
        if latents is None or noisy is None or output.latents is None:
            return Prediction(output.hidden[where[plain]], None, passes, Pass(rows, tokens, None, output))
        hidden = output.hidden[:count][where[guided]]
        if guidance != 1:  # the head is linear, so mixing its inputs mixes the logits
            hidden = guidance * hidden + (1 - guidance) * output.hidden[count:][where[plain]]
        estimate = latents.estimate.index_put((guided,), output.latents[:count])
        return Prediction(hidden, estimate, passes, Pass(rows[:count], tokens[:count], noisy[:count], output))

    def advance(self, move: Move, causal: bool, where: Tensor, cache: Cache) -> Prediction:
        """`predict` for a baseline, whose cache holds the whole batch: the next position, or the next loop."""
        working, clock = (where if causal else move.masked).any(1), move.m_t.new_ones(len(where))
        if not working.any():
            return Prediction(clock.new_zeros(0, 0), None, working.long())
        tokens = move.tokens[:, : move.index + 1] if causal else move.tokens
        output = self.model(Inputs(tokens, None, clock, clock, layers=self.layers, cache=cache))
        network = Pass(torch.arange(len(tokens), device=tokens.device), tokens, None, output)
        return Prediction(output.hidden[working, -1] if causal else output.hidden[where], None, working.long(), network)
