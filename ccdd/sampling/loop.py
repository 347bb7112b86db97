"""The denoising loop. Progress bars, the trajectory page and the evaluation tasks all consume its steps."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ccdd.common.errors import require
from ccdd.diffusion.denoiser import Cache, Denoiser
from ccdd.diffusion.latents import add_noise, ddim_step, ddpm_step
from ccdd.diffusion.noise import Noise
from ccdd.diffusion.process import Process
from ccdd.sampling.draw import draw
from ccdd.sampling.predictor import Clocks, Latents, Pass, Predictor
from ccdd.sampling.reveal import Move
from ccdd.sampling.rules import Correction, make_rule
from ccdd.sampling.settings import Sampler
from ccdd.sampling.times import sampling_times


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


def _measured_clocks(process: Process, tokens: Tensor, free: Tensor, start_time: Tensor) -> Clocks:
    """The share of each sample that is masked, and the time that goes with it, as on `time_grid=tokens`."""
    m = (free & (tokens == process.tokens.mask_id)).sum(1).double() / free.sum(1).clamp(min=1)
    t = process.schedule.time_at(process.schedule.token_clock(start_time) * m)
    return Clocks(m, t.where(m < 1, start_time))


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
    network = Predictor(model, real, layers, past)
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
        latents = Latents(add_noise(schedule, blank, times[0], noise), blank)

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
        now = Clocks(m_t.expand(len(tokens)), t.expand(len(tokens)))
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
            whole = Clocks(now.m, torch.ones_like(now.t), torch.zeros_like(now.t))
            predicted = network.predict(move, whole, Latents(fresh, blank), sampler.guidance, where, where.any(1))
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
            latents = Latents(noisy, estimate)
        carried = {"latent": latents or (), "memory": () if network.memory is None else (network.memory,)}
        yield Step(index, s, tokens, None if latents is None else latents.noisy, confidence, nfe, seen, carried)
        if rule.pace == "own" and rule.final and not (s > 0).any():
            break
    unfinished = (free & (tokens == process.tokens.mask_id)).any(1)
    require(
        not (unfinished if stopped is None else unfinished & ~stopped).any(),
        f"reveal={sampler.reveal} left masks after its last step. A rule must reveal them all by then.",
    )
