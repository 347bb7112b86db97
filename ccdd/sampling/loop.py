"""The denoising loop. Progress bars, the trajectory page and the evaluation tasks all consume its steps."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ccdd.diffusion.denoiser import Cache, Denoiser
from ccdd.diffusion.latents import add_noise, ddim_step, ddpm_step
from ccdd.diffusion.noise import Noise
from ccdd.diffusion.process import Process
from ccdd.sampling.draw import draw
from ccdd.sampling.rules import Correction, Move, make_rule
from ccdd.sampling.settings import Sampler


class Step(NamedTuple):
    """The state after a step."""

    time: float
    tokens: Tensor  # [B, L]
    latents: Tensor | None  # [B, L, d]
    confidence: Tensor  # [B, L]: the probability that each token had when it was written; NaN if it was not
    nfe: Tensor  # [B]: network passes spent on each sample so far


class _Latents(NamedTuple):
    noisy: Tensor  # z_t
    estimate: Tensor  # the latest ẑ_0


def _predict(
    model: Denoiser, move: Move, t: Tensor, latents: _Latents | None, guidance: float, where: Tensor, active: Tensor
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The guided head input [N, D] at `where`, ẑ_0 [B, L, d], and the passes [B] that each sample took.

    `active` samples are run with their latent. A sample is run without one only if it has a token to draw. Both kinds
    of pass share one batch.
    """
    guided = active if latents is not None else torch.zeros_like(active)
    plain = where.any(1) if latents is None or guidance != 1 else torch.zeros_like(active)
    passes, count = guided.long() + plain.long(), int(guided.sum())
    tokens = torch.cat([move.tokens[guided], move.tokens[plain]])
    if not len(tokens):
        return t.new_zeros(0, 0), None if latents is None else latents.estimate, passes
    noisy, earlier = (
        (None, None) if latents is None else (torch.cat([z[guided], torch.zeros_like(z[plain])]) for z in latents)
    )
    output = model(tokens, noisy, move.m_t.expand(len(tokens)), t.expand(len(tokens)), estimate=earlier)
    if latents is None or output.latents is None:
        return output.hidden[where[plain]], None, passes
    hidden = output.hidden[:count][where[guided]]
    if guidance != 1:  # the head is linear, so mixing its inputs mixes the logits
        hidden = guidance * hidden + (1 - guidance) * output.hidden[count:][where[plain]]
    return hidden, latents.estimate.index_put((guided,), output.latents[:count]), passes


def _continue(model: Denoiser, move: Move, causal: bool, where: Tensor, cache: Cache) -> tuple[Tensor, None, Tensor]:
    """`_predict` for a baseline, whose cache holds the whole batch: the next position, or the next loop."""
    working, clock = (where if causal else move.masked).any(1), move.m_t.new_ones(len(where))
    if not working.any():
        return clock.new_zeros(0, 0), None, working.long()
    hidden = model(move.tokens[:, : move.index + 1] if causal else move.tokens, None, clock, clock, cache=cache).hidden
    return hidden[working, -1] if causal else hidden[where], None, working.long()


@torch.no_grad()
def denoise(
    model: Denoiser,
    process: Process,
    template: Tensor,
    sampler: Sampler,
    noise: Noise,
    eos_id: int | None = None,
    stop_at_eos: bool = False,
) -> Iterator[Step]:
    """Fill the masks of `template` [B, L], yielding after every step. Its other tokens never change."""
    schedule, rule = process.schedule, make_rule(sampler, process, eos_id if stop_at_eos else None)
    causal, cache = process.decoding == "causal", Cache()
    if causal:
        sampler = replace(sampler, steps=template.shape[1])
    times = sampler.times(schedule).to(template.device)
    scheduled = schedule.token_clock(times).clone()
    scheduled[0] = 1  # whatever the start time, no token is known yet
    clocks = rule.clocks(scheduled)

    free = template == process.tokens.mask_id
    tokens = process.tokens.corrupt(template, clocks[0], noise).where(free, template)
    confidence = torch.full(tokens.shape, torch.nan, dtype=torch.float64, device=tokens.device)
    nfe, active = torch.zeros_like(tokens[:, 0]), free.any(1)
    latents = None
    if model.latent_dim and sampler.guidance != 0:
        blank = torch.zeros(*tokens.shape, model.latent_dim, device=tokens.device)
        latents = _Latents(add_noise(schedule, blank, times[0], noise), blank)

    for index in range(sampler.steps + sampler.corrections):
        step_noise, correcting = noise.fork(index), index >= sampler.steps
        if correcting:
            rule, m_t = Correction(), times.new_tensor(Correction.CLOCK)
            t, s, m_s = schedule.time_at(m_t), times[-1], clocks[-1]
            if latents is not None:
                latents = latents._replace(noisy=add_noise(schedule, latents.estimate, t, step_noise))
        else:
            (t, s), (m_t, m_s) = times[index : index + 2], clocks[index : index + 2]
        move = Move(tokens, free, process.tokens, m_t, m_s, step_noise, index)
        if rule.final:
            active = move.masked.any(1)
        where = rule.candidates(move) & active[:, None]
        if process.decoding == "diffusion":
            hidden, estimate, passes = _predict(model, move, t, latents, sampler.guidance, where, active)
        else:
            hidden, estimate, passes = _continue(model, move, causal, where, cache)
        draws = draw(model.head, hidden, where, tokens, move.uniform("draw"), sampler, eos_id, rule.score)
        updated = rule.update(move, where, draws)

        changed = updated != tokens
        written = where & (updated == draws.tokens)  # as opposed to masked again, or made a random token
        confidence = draws.confidence.where(written, torch.nan).where(changed, confidence)
        tokens, nfe = updated, nfe + passes
        if correcting:
            active = changed.any(1)
        if latents is not None and estimate is not None:
            if sampler.solver == "ddim":
                latents = _Latents(ddim_step(schedule, latents.noisy, estimate, t, s), estimate)
            else:
                latents = _Latents(ddpm_step(schedule, latents.noisy, estimate, t, s, step_noise), estimate)
        yield Step(float(s), tokens, None if latents is None else latents.noisy, confidence, nfe)
