"""How a jumping network reads its latent y = a · μ + ε: as evidence about the token, in its head and at its input.

μ has unit length. Given its token, it is taken to be that token's row of a table, plus Gaussian noise of variance
`residual` in each dimension. For lookup latents this is exact, with no residual.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ccdd.backbones.architecture import Architecture
from ccdd.backbones.head import VocabularyHead, chunks
from ccdd.backbones.layers import ClockEmbedding, zero_linear
from ccdd.diffusion.denoiser import Inputs, places_of

POINTS = 129  # of the amplitude's curve
SIMULATED_TOKENS = 2048
FULL_SHARE = 0.995  # of all that a latent can tell about its token; here the latent counts as clean
NEVER = -1e4  # a logit
CLOCK_SCALE = 30.0  # a clock's features are too slow to tell short jumps apart
JUMP_GAIN = 2.0  # at first, a whole jump reads the latent as if its amplitude were this much higher


def _evidence(latents: Tensor, amplitude: Tensor, gain: Tensor, residual: Tensor) -> Tensor:
    """[..., d + 1]. Times a token's `columns` it is log p(y | token) · gain / amplitude, up to a constant."""
    offset = -amplitude / 2 * latents.any(-1, keepdim=True)
    return torch.cat([latents, offset], -1) * (gain / (1 + amplitude**2 * residual))


def _split(rows: Tensor, columns: int) -> list[Tensor]:
    return [rows[part] for part in chunks(rows, columns)] or [rows]


def _probabilities(logits: Tensor) -> Tensor:
    """For a product, which would round them anyway."""
    return logits.softmax(1, dtype=logits.dtype)


class EvidenceHead(VocabularyHead):
    """The head of a network that jumps. Its input is the network's state and then the latent's evidence.

    So it is still linear, which guidance relies on.
    """

    table: Tensor
    residual: Tensor
    log_unigram: Tensor
    amplitudes: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture.width, architecture.vocab_size, architecture.mask_id)
        self.padding = -(architecture.latent_dim + 1) % 8  # matrix kernels want a multiple of 8
        self.register_buffer("table", torch.zeros(len(self.bias), architecture.latent_dim))
        self.register_buffer("residual", torch.zeros(()))
        self.register_buffer("log_unigram", NEVER * self.banned.float())
        self.register_buffer("amplitudes", torch.linspace(0, 8, POINTS))

    def columns(self) -> Tensor:
        return F.pad(torch.cat([self.table, self.table.square().sum(1, keepdim=True)], 1), (0, self.padding))

    def matrix(self) -> Tensor:
        return torch.cat([self.weight, self.columns()], 1)

    def evidence(self, latents: Tensor, amplitude: Tensor, gain: Tensor) -> Tensor:
        return F.pad(_evidence(latents, amplitude, gain, self.residual), (0, self.padding))

    def sharpened(self, hidden: Tensor, factor: Tensor) -> Tensor:
        """Multiplies the context's logits by each row's `factor` [B]. The bias and the latent's evidence stay."""
        width = self.weight.shape[1]
        return torch.cat([hidden[..., :width] * factor[:, None, None], hidden[..., width:]], -1)

    def amplitude(self, t: Tensor) -> Tensor:
        """a, at which a latent has given away the share 1 − t of what it can tell about its token."""
        place = (1 - t.float()) * (POINTS - 1)
        below = place.long().clamp(max=POINTS - 2)
        return self.amplitudes[below].lerp(self.amplitudes[below + 1], place - below)

    @torch.no_grad()
    def mean_latent(self, hidden: Tensor) -> Tensor:
        """[N, d]: the table's rows, weighted by the predicted probabilities."""
        matrix, offset = self.matrix(), self.offset()
        parts = (_probabilities(F.linear(part, matrix, offset)) for part in _split(hidden, len(offset)))
        return torch.cat([(part @ self.table).float() for part in parts])

    @torch.no_grad()
    def calibrate(self, tokens: Tensor, latents: Tensor, table: Tensor | None = None) -> None:
        """Fit to `tokens` [N] of training text and their standardised `latents` [N, d]. A lookup `table` is kept."""
        scale = latents.shape[1] ** -0.5
        latents, counts = latents * scale, tokens.bincount(minlength=len(self.table))
        if table is None:  # each mean is shrunk, as if it had one more latent at 0
            self.table.zero_().index_add_(0, tokens, latents).div_(counts[:, None] + 1)
            self.residual.copy_((latents - self.table[tokens]).square().mean())
        else:
            self.table[: len(table)] = table * scale
        smoothed = (counts + counts.count_nonzero() / (~self.banned).sum()) * ~self.banned
        self.log_unigram.copy_((smoothed / smoothed.sum()).log().clamp(min=NEVER))
        self.amplitudes.copy_(self._simulate_amplitudes(tokens, latents))

    def _simulate_amplitudes(self, tokens: Tensor, latents: Tensor) -> Tensor:
        """Measures a token's entropy given its own latent at many amplitudes, and inverts that curve."""
        seen, counts = tokens.unique(return_counts=True)
        prior, columns = counts.log(), self.columns()[seen, : latents.shape[1] + 1].T
        random = torch.Generator().manual_seed(0)
        clean = latents[torch.randint(len(latents), (SIMULATED_TOKENS,), generator=random)]
        noise = torch.randn(clean.shape, generator=random)
        tried = F.pad(torch.logspace(-1, math.log10(40), 48), (1, 0))
        posteriors = (_evidence(a * clean + noise, a, a, self.residual) @ columns + prior for a in tried)
        # As numbers, since a small tensor that is kept can stop the heap from reusing the large ones around it.
        entropies = tried.new_tensor([float(torch.special.entr(one.softmax(1)).sum(1).mean()) for one in posteriors])
        told = (entropies[0] - entropies).cummax(0).values
        wanted = torch.linspace(0, FULL_SHARE, POINTS) * told[-1]
        above = torch.searchsorted(told, wanted).clamp(1, len(told) - 1)
        between = (wanted - told[above - 1]) / (told[above] - told[above - 1]).clamp(min=1e-12)
        return tried[above - 1].lerp(tried[above], between)


class Reading(NamedTuple):
    condition: Tensor  # [B, C]: the latent's clocks, embedded; zero in a row without a latent
    embedded: Tensor  # [B, L, D], to be added to the tokens' embeddings
    evidence: Tensor  # [B, L, ·], to follow the head's input


class LatentReader(nn.Module):
    """A position whose latent is all zeros has none, and gets nothing from here."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.gap_clock = ClockEmbedding(architecture.cond_dim)
        self.gains = zero_linear(architecture.cond_dim, 2)
        self.expected = zero_linear(architecture.width, architecture.width)  # added to the identity

    def forward(self, inputs: Inputs, clock: ClockEmbedding, embedding: Tensor, head: EvidenceHead) -> Reading:
        latents, t = inputs.latents, inputs.latent_clock.float()
        if latents is None:
            nothing = embedding.new_zeros(())
            return Reading(nothing, nothing, nothing.expand(*inputs.tokens.shape, head.columns().shape[1]))
        gap = torch.zeros_like(t) if inputs.jump_clock is None else t - inputs.jump_clock.float()
        present = latents.any(-1, keepdim=True)
        condition = (clock(CLOCK_SCALE * t) + self.gap_clock(CLOCK_SCALE * gap)) * present.any(1)
        amplitude = head.amplitude(t)[:, None, None]
        gains = amplitude + JUMP_GAIN * (gap[:, None] * self.gains(F.silu(condition)).float().exp())[:, None]
        at_input, at_head = (head.evidence(latents, amplitude, gain) for gain in gains.split(1, -1))
        columns, prior, (places, _) = head.columns(), head.log_unigram, places_of(present[..., 0], inputs.latent_count)

        def expect(evidence: Tensor) -> Tensor:
            return _probabilities(F.linear(evidence, columns, prior)) @ embedding

        parts = _split(F.pad(at_input[places], (0, 0, 1, 0)), len(prior))  # the first has no evidence: it is the prior
        recomputed = len(parts) > 1 and torch.is_grad_enabled()  # or every chunk's probabilities would be kept
        means = torch.cat([checkpoint(expect, x, use_reentrant=False) if recomputed else expect(x) for x in parts])
        expected = means.new_zeros(*latents.shape[:2], means.shape[1]).index_put(places, means[1:] - means[0])
        return Reading(condition, (expected + self.expected(expected)) * present, at_head)
