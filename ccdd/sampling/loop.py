"""The denoising loop. Progress bars, the trajectory page and the evaluation tasks all consume its steps."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ccdd.common.errors import require
from ccdd.diffusion.denoiser import Cache, Denoised, Denoiser, Inputs
from ccdd.diffusion.latents import add_noise, ddim_step, ddpm_step
from ccdd.diffusion.noise import Noise
from ccdd.diffusion.process import Process
from ccdd.sampling.draw import draw
from ccdd.sampling.reveal import Move
from ccdd.sampling.rules import Correction, make_rule
from ccdd.sampling.settings import Sampler
from ccdd.sampling.times import sampling_times


class Pass(NamedTuple):
    """What the network saw and gave in a step. Under guidance, it is the pass with the latent."""

    rows: Tensor  # [n]: the samples that it ran on
    tokens: Tensor  # [n, L]
    latents: Tensor | None  # [n, L, d]: z_t
    output: Denoised  # its first n rows are these samples'


class Step(NamedTuple):
    """The state after a step."""

    number: int  # from 0
    time: Tensor  # [B]
    tokens: Tensor  # [B, L]
    latents: Tensor | None  # [B, L, d]
    confidence: Tensor  # [B, L]: the probability that each token had when it was written; NaN if it was not
    nfe: Tensor  # [B]: network passes spent on each sample so far
    network: Pass | None  # None if the step needed no pass
    carried: Mapping[str, tuple[Tensor, ...]] = {}  # the next pass's `latent` and `memory`, to be changed in place


class _Latents(NamedTuple):
    noisy: Tensor  # z_t
    estimate: Tensor  # the latest ẑ_0


class _Clocks(NamedTuple):
    """What the network is told. Each is [B]."""

    m: Tensor
    t: Tensor
    s: Tensor | None = None  # where the latent jumps to


class _Prediction(NamedTuple):
    hidden: Tensor  # [N, D]: the guided head input, where it was asked for
    estimate: Tensor | None  # [B, L, d]: ẑ_0
    passes: Tensor  # [B]
    network: Pass | None = None


@dataclass
class _Network:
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
        self, move: Move, now: _Clocks, latents: _Latents | None, guidance: float, where: Tensor, active: Tensor
    ) -> _Prediction:
        """`active` samples are run with their latent. A sample is run without one only if it has a token to draw.

        Both kinds of pass share one batch.
        """
        guided = active if latents is not None else torch.zeros_like(active)
        plain = where.any(1) if latents is None or guidance != 1 else torch.zeros_like(active)
        passes, count = guided.long() + plain.long(), int(guided.sum())
        rows = torch.cat([guided.nonzero(), plain.nonzero()])[:, 0]
        if not len(rows):
            return _Prediction(now.t.new_zeros(0, 0), None if latents is None else latents.estimate, passes)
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
            return _Prediction(output.hidden[where[plain]], None, passes, Pass(rows, tokens, None, output))
        hidden = output.hidden[:count][where[guided]]
        if guidance != 1:  # the head is linear, so mixing its inputs mixes the logits
            hidden = guidance * hidden + (1 - guidance) * output.hidden[count:][where[plain]]
        estimate = latents.estimate.index_put((guided,), output.latents[:count])
        return _Prediction(hidden, estimate, passes, Pass(rows[:count], tokens[:count], noisy[:count], output))

    def advance(self, move: Move, causal: bool, where: Tensor, cache: Cache) -> _Prediction:
        """`predict` for a baseline, whose cache holds the whole batch: the next position, or the next loop."""
        working, clock = (where if causal else move.masked).any(1), move.m_t.new_ones(len(where))
        if not working.any():
            return _Prediction(clock.new_zeros(0, 0), None, working.long())
        tokens = move.tokens[:, : move.index + 1] if causal else move.tokens
        output = self.model(Inputs(tokens, None, clock, clock, layers=self.layers, cache=cache))
        network = Pass(torch.arange(len(tokens), device=tokens.device), tokens, None, output)
        return _Prediction(
            output.hidden[working, -1] if causal else output.hidden[where], None, working.long(), network
        )


def _measured_clocks(process: Process, tokens: Tensor, free: Tensor, start_time: Tensor) -> _Clocks:
    """The share of each sample that is masked, and the time that goes with it, as on `time_grid=tokens`."""
    m = (free & (tokens == process.tokens.mask_id)).sum(1).double() / free.sum(1).clamp(min=1)
    t = process.schedule.time_at(process.schedule.token_clock(start_time) * m)
    return _Clocks(m, t.where(m < 1, start_time))


@torch.no_grad()
def denoise(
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
    past: Callable[[Tensor], Cache] | None = None,
) -> Iterator[Step]:
    """Fill the masks of `template` [B, L], yielding after every step. Its other tokens never change.

    `real` [B, L] is false at batch padding, which comes last. Each pass returns the states of `layers`. Between two
    steps the caller may set rows of `stopped` [B], and those samples then take no further pass. For `template` as one
    block of a block model, `past` gives the cache of the earlier blocks, for some rows.
    """
    assert not process.block_length, "a block model is sampled by denoise_blocks"
    schedule, rule = process.schedule, make_rule(sampler, process, ends if stop_at_end else ())
    network = _Network(model, real, layers, past)
    causal, cache = process.left_to_right, Cache()
    if causal:
        sampler = replace(sampler, steps=template.shape[1])
    times = sampling_times(sampler, schedule).to(template.device)
    scheduled = schedule.token_clock(times).clone()
    scheduled[0] = 1  # whatever the start time, no token is known yet
    clocks = rule.clocks(scheduled)

    free = template == process.tokens.mask_id
    tokens = process.tokens.corrupt(template, clocks[0], noise).where(free, template)
    confidence = torch.full(tokens.shape, torch.nan, dtype=torch.float64, device=tokens.device)
    nfe, active = torch.zeros_like(tokens[:, 0]), free.any(1)
    latents, jumps = None, getattr(model, "jumps", None)
    blank = torch.zeros(*tokens.shape, model.latent_dim, device=tokens.device)
    if model.latent_dim and sampler.guidance != 0 and not jumps:
        latents = _Latents(add_noise(schedule, blank, times[0], noise), blank)

    for index in range(sampler.steps + sampler.corrections):
        step_noise, correcting = noise.fork(index), index >= sampler.steps
        if correcting:
            rule, m_t = Correction(sampler), times.new_tensor(Correction.CLOCK)
            t, s, m_s = schedule.time_at(m_t), times[-1], clocks[-1]
            if latents is not None:
                latents = latents._replace(noisy=add_noise(schedule, latents.estimate, t, step_noise))
        else:
            (t, s), (m_t, m_s) = times[index : index + 2], clocks[index : index + 2]
        move = Move(tokens, free, process.tokens, m_t, m_s, step_noise, index, sampler.steps)
        now = _Clocks(m_t.expand(len(tokens)), t.expand(len(tokens)))
        if rule.pace == "own":
            now = _measured_clocks(process, tokens, free, times[0])
        if rule.final:
            active = move.masked.any(1)
        if stopped is not None:
            active = active & ~stopped
        where = rule.candidates(move) & free & active[:, None]
        if jumps and sampler.guidance != 0 and (sampler.jumps is None or index < sampler.jumps):
            # Each pass is a whole jump, from fresh noise at the positions that it may write.
            fresh = sampler.noise_scale * step_noise.normal("latent", *blank.shape[1:]) * where[..., None]
            whole = _Clocks(now.m, torch.ones_like(now.t), torch.zeros_like(now.t))
            predicted = network.predict(move, whole, _Latents(fresh, blank), sampler.guidance, where, where.any(1))
            hidden, estimate, passes, seen = predicted
        elif process.diffuses:
            hidden, estimate, passes, seen = network.predict(move, now, latents, sampler.guidance, where, active)
        else:
            hidden, estimate, passes, seen = network.advance(move, causal, where, cache)
        draws = draw(model.head, hidden, where, tokens, move.uniform("draw"), sampler, ends, rule)
        updated = rule.update(move, where, draws).where(free, template)

        changed = updated != tokens
        written = where & (updated == draws.tokens)  # as opposed to masked again, or made a random token
        confidence = draws.confidence.where(written, torch.nan).where(changed, confidence)
        tokens, nfe = updated, nfe + passes
        if correcting:
            active = changed.any(1)
        s = _measured_clocks(process, tokens, free, times[0]).t if rule.pace == "own" else s.expand(len(tokens))
        if latents is not None and estimate is not None:
            if sampler.solver == "ddim":
                noisy = ddim_step(schedule, latents.noisy, estimate, now.t, s)
            else:
                noisy = ddpm_step(schedule, latents.noisy, estimate, now.t, s, step_noise)
            if rule.pace == "own":  # a finished sample stands at time 0, from which there is no step
                noisy = noisy.where(now.t[:, None, None] > 0, latents.noisy)
            latents = _Latents(noisy, estimate)
        carried = {"latent": latents or (), "memory": () if network.memory is None else (network.memory,)}
        yield Step(index, s, tokens, None if latents is None else latents.noisy, confidence, nfe, seen, carried)
        if rule.pace == "own" and rule.final and not (s > 0).any():
            break
    unfinished = (free & (tokens == process.tokens.mask_id)).any(1)
    require(
        not (unfinished if stopped is None else unfinished & ~stopped).any(),
        f"reveal={sampler.reveal} left masks after its last step. A rule must reveal them all by then.",
    )
