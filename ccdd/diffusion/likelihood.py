"""One-draw, unbiased estimates of each sequence's negative log-likelihood terms, in nats: [B] float64.

`quantile` [B] is uniform on [0, 1) and picks the noise level; the caller stratifies it.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ccdd.diffusion.blocks import block_masks, given_earlier_blocks
from ccdd.diffusion.denoiser import Denoiser, Head, Inputs
from ccdd.diffusion.noise import Noise
from ccdd.diffusion.process import Clean, Process


def token_nats(
    model: Denoiser,
    process: Process,
    clean: Clean,
    quantile: Tensor,
    noise: Noise,
    p_r: float | None = None,
    t_min: float = 0.0,
) -> Tensor:
    """The token term from `t_min` to 1, with the cost of decoding what is still corrupted at `t_min`.

    With `p_r=None` the latent is dropped, and this bounds −log p(tokens). Otherwise the network sees a latent made from
    the clean text, and this term alone bounds nothing.
    """
    schedule, noising = process.schedule, process.tokens
    model = given_earlier_blocks(model, process, clean.tokens)
    floor = torch.full_like(quantile, t_min)
    m_min = schedule.token_clock(floor)

    def score(
        noisy: Tensor,
        m: Tensor,
        where: Tensor,
        criterion: Callable[..., Tensor],
        noise: Noise,
        weights: Tensor | None = None,
    ) -> Tensor:
        t = torch.maximum(schedule.time_at(m), floor)
        latents = None if p_r is None else process.noisy_latents(clean, noisy, t, p_r, noise)
        hidden = model(Inputs(noisy, latents, m, t, clean.attention_mask)).hidden[where]
        return summed(
            model.head, hidden, where, criterion, clean.tokens, noisy, m[:, None].expand_as(where), weights=weights
        )

    if not process.diffuses:
        hidden = process.predict_directly(model, clean)[clean.scored]
        return summed(model.head, hidden, clean.scored, cross_entropy, clean.tokens)
    if noising.masks_only and process.block_length:
        m, times = quantile.maximum(m_min), noise.uniform("order", clean.scored.shape[1], 2, dtype=torch.float64)
        masked, weights = block_masks(clean.scored, times, m, process.block_length)
        return score(clean.tokens.masked_fill(masked, noising.mask_id), m, masked, cross_entropy, noise, weights)
    if noising.masks_only:
        # Give each token a uniform reveal time. The k-th smallest is the clock at which k are masked, and for k
        # uniform on 1..n, n times their mean cross-entropy has the expectation of the m′/m-weighted integral.
        count = clean.scored.sum(1)
        times = noise.uniform("order", clean.scored.shape[1], dtype=torch.float64).masked_fill(~clean.scored, 1.0)
        m = torch.maximum(times.sort(1).values.gather(1, (quantile * count).long()[:, None])[:, 0], m_min)
        masked = clean.scored & (times <= m[:, None])
        total = score(clean.tokens.masked_fill(masked, noising.mask_id), m, masked, cross_entropy, noise)
        return count * total / masked.sum(1).clamp(min=1)

    def integrand(logits: Tensor, tokens: Tensor, noisy: Tensor, m: Tensor) -> Tensor:
        weights = noising.rate(noisy, m) / noising.probability(noisy, (noisy == tokens).double(), m)
        return weights * noising.divergence(logits.double(), tokens, noisy, m)

    # m = sin²(angle) visits both ends more often, where the weights are large. Its density is divided out.
    first = m_min.sqrt().asin()
    angle = first + (math.pi / 2 - first) * quantile
    m = angle.sin().square().clamp(1e-12, 1 - 1e-12)
    total = score(process.noisy_tokens(clean, m, noise), m, clean.scored, integrand, noise)
    total = total * (math.pi / 2 - first) * (2 * angle).sin()
    if t_min > 0:
        last = noise.fork("decode")
        total += score(process.noisy_tokens(clean, m_min, last), m_min, clean.scored, noising.reconstruction, last)
    return total


def summed(
    head: Head,
    hidden: Tensor,
    where: Tensor,
    criterion: Callable[..., Tensor],
    *columns: Tensor,
    weights: Tensor | None = None,
) -> Tensor:
    """[B]: criterion(logits, *columns), summed over `where`. `hidden` holds those positions; the rest are [B, L]."""
    chosen, values = [column[where] for column in columns], hidden.new_zeros(len(hidden), dtype=torch.float64)
    for rows, logits in head.logits(hidden):
        values[rows] = criterion(logits, *(column[rows] for column in chosen)).double()
    values = values if weights is None else values * weights[where]
    return values.new_zeros(where.shape).masked_scatter(where, values).sum(1)


def cross_entropy(logits: Tensor, tokens: Tensor, *_: Tensor) -> Tensor:
    return F.cross_entropy(logits, tokens, reduction="none")


def latent_nats(
    model: Denoiser, process: Process, clean: Clean, quantile: Tensor, noise: Noise, t_min: float
) -> Tensor:
    """½ ∫ −SNR′(t) ‖z_0 − ẑ_0‖² dt from `t_min` to 1, summed over dimensions and real positions.

    The prior's KL is zero, since α(1) = 0 on both paths. log(1 + SNR) is drawn uniformly, which makes the integrand
    constant for Gaussian latents.
    """
    schedule, model = process.schedule, given_earlier_blocks(model, process, clean.tokens)
    span = schedule.snr(torch.full_like(quantile, t_min)).log1p()
    snr = torch.expm1(quantile * span)
    t = schedule.time_at_snr(snr)
    m = schedule.token_clock(t)
    tokens = process.noisy_tokens(clean, m, noise)
    estimate = model(
        Inputs(tokens, process.noisy_latents(clean, tokens, t, 0.0, noise), m, t, clean.attention_mask)
    ).latents
    assert estimate is not None
    return 0.5 * span * (1 + snr) * clean.over_real((estimate.double() - process.target(clean)).square().sum(-1))
