"""The training loss: L = γ_disc · L_disc + γ_cont · L_cont."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ccdd.common.errors import require
from ccdd.diffusion.denoiser import Inputs, Routing, Trainable, TrainableHead
from ccdd.diffusion.noise import Noise
from ccdd.diffusion.process import Clean, Process
from ccdd.diffusion.settings import LatentWeight, TokenWeight

TIME_MARGIN = 1e-4  # training times keep this far from 0 and 1, where weights diverge
MAX_LATENT_WEIGHT = 10.0
ROUND = 64  # rows of the head, for a GPU's matrix kernels


class Losses(NamedTuple):
    """Sums, not means: the caller divides by the tokens of the whole step, however that is split up."""

    tokens: Tensor  # weighted token loss, over the scored tokens
    latents: Tensor  # weighted squared error, over the real tokens
    latent_error: Tensor  # the same without its weight
    balance: Tensor  # the router's loss, over the real tokens
    head_rows: int  # positions that the vocabulary head was applied to
    routing: Routing | None


class _Noised(NamedTuple):
    t: Tensor  # [B]
    m: Tensor  # [B]
    tokens: Tensor  # [B, L]
    needed: Tensor  # [B, L] bool: where the head is applied


def _positions(needed: Tensor, count: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """Their rows and columns, and a weight of 1. A known count is rounded up, with others at a weight of 0."""
    flat = needed.flatten()
    places = (
        flat.nonzero()[:, 0] if count is None else (~flat).byte().argsort(stable=True)[: -(-count // ROUND) * ROUND]
    )
    return places // needed.shape[1], places % needed.shape[1], flat[places].float()


@dataclass(frozen=True)
class Objective:
    token_weight: TokenWeight = "linear"
    latent_weight: LatentWeight = "inverse_signal"
    gamma_disc: float = 1.0
    gamma_cont: float = 1.0
    gamma_balance: float = 0.01
    p_r: float | Literal["uniform"] = "uniform"
    p_drop: float = 0.15
    p_prompt: float = 0.0

    def __post_init__(self) -> None:
        for name in ("p_r", "p_drop", "p_prompt"):
            value = getattr(self, name)
            require(value == "uniform" or 0 <= value <= 1, f"{name} is {value}. It is a probability, from 0 to 1.")
        for name in ("gamma_disc", "gamma_cont", "gamma_balance"):
            require(getattr(self, name) >= 0, f"loss.{name} is {getattr(self, name)}. It cannot be negative.")

    def _noised(self, process: Process, clean: Clean, noise: Noise, batch_size: int) -> _Noised:
        t = TIME_MARGIN + (1 - 2 * TIME_MARGIN) * noise.strata("time", batch_size)
        m = process.schedule.token_clock(t)
        if not process.tokens.masks_only:
            m = m.clamp(max=1 - TIME_MARGIN)
        if self.p_prompt > 0:
            clean = clean._replace(scored=clean.scored & ~random_prompts(clean.scored, self.p_prompt, noise))
        tokens = process.noisy_tokens(clean, m, noise)
        needed = clean.scored & (tokens == process.tokens.mask_id) if process.tokens.masks_only else clean.scored
        return _Noised(t, m, tokens, needed)

    def head_rows(self, process: Process, clean: Clean, noise: Noise, batch_size: int) -> list[int]:
        """How many positions of each row will need the head. The CPU can tell, as any device draws the same noise."""
        diffuses = process.diffuses
        return (self._noised(process, clean, noise, batch_size).needed if diffuses else clean.scored).sum(1).tolist()

    def __call__(
        self, model: Trainable, process: Process, clean: Clean, noise: Noise, batch_size: int, count: int | None = None
    ) -> Losses:
        """`noise.index` holds each row's slot among the step's `batch_size`, over which times are stratified.

        With `count`, the sum of `head_rows`, nothing here waits for the device.
        """
        if not process.diffuses:
            rows, columns, weights = _positions(clean.scored, count)
            hidden = process.predict_directly(model, clean)[rows, columns]
            loss = model.head.cross_entropy(hidden, clean.tokens[rows, columns], weights)
            zero = loss.new_zeros(())
            return Losses(loss, zero, zero, zero, len(rows) if count is None else count, None)
        t, m, tokens, _ = noised = self._noised(process, clean, noise, batch_size)

        latents = estimate = None
        if model.latent_dim:
            p_r = noise.uniform("p_r", 1) if isinstance(self.p_r, str) else self.p_r
            kept = noise.uniform("drop") >= self.p_drop
            latents = process.noisy_latents(clean, tokens, t, p_r, noise) * kept[:, None, None]
            if model.self_conditioning:
                with torch.no_grad():
                    first = model(Inputs(tokens, latents, m, t, clean.attention_mask)).latents
                torch.clear_autocast_cache()  # weights cast under no_grad would be reused, and get no gradient
                assert first is not None
                estimate = first * (kept & (noise.uniform("self") < 0.5))[:, None, None]
        output = model(Inputs(tokens, latents, m, t, clean.attention_mask, estimate))

        token_loss, head_rows = self._token_loss(model.head, process, clean, noised, output.hidden, count)
        latent_loss = error = balance = token_loss.new_zeros(())
        if output.latents is not None:
            errors = clean.over_real((output.latents.float() - process.target(clean)).square().mean(-1)) * kept
            latent_loss, error = (errors * self._latent_weights(t).float()).sum(), errors.detach().sum()
        if output.routing is not None:
            balance = clean.over_real(output.routing.imbalance[:, None].expand(tokens.shape)).sum()
        return Losses(token_loss, latent_loss, error, balance, head_rows if count is None else count, output.routing)

    def total(self, losses: Losses, scored: int, real: int) -> Tensor:
        """This part's share of the mean loss of a step that has so many scored and real tokens."""
        continuous = self.gamma_cont * losses.latents + self.gamma_balance * losses.balance
        return self.gamma_disc * losses.tokens / scored + continuous / real

    def _latent_weights(self, t: Tensor) -> Tensor:
        if self.latent_weight == "constant":
            return torch.ones_like(t)
        return ((t if self.latent_weight == "inverse_snr" else 1) / (1 - t)).clamp(max=MAX_LATENT_WEIGHT)

    def _token_loss(
        self, head: TrainableHead, process: Process, clean: Clean, noised: _Noised, hidden: Tensor, count: int | None
    ) -> tuple[Tensor, int]:
        noising, (rows, columns, used) = process.tokens, _positions(noised.needed, count)
        hidden, targets, t, m = hidden[rows, columns], clean.tokens[rows, columns], noised.t[rows], noised.m[rows]
        if self.token_weight == "linear":
            weights = 2 * (1 - t)
        else:
            weights = process.schedule.token_speed(t) / m if self.token_weight == "bound" else torch.ones_like(t)
        if noising.masks_only:
            return head.cross_entropy(hidden, targets, weights.float() * used), len(rows)

        noisy = noised.tokens[rows, columns]
        if self.token_weight == "bound":
            jumps = noising.rate(noisy, m) / noising.probability(noisy, (noisy == targets).double(), m)
            weights = process.schedule.token_speed(t) * jumps
        else:
            # GIDD+: a random token counts half as much as a mask, and a clean one hardly at all. The divergence at
            # a mask is about (1 − m) times the cross-entropy, which the division undoes.
            untouched = (noising.odds or 1.0) / noising.vocab_size * (m / (1 - m)).sqrt()
            relative = torch.where(noisy == targets, untouched.clamp(max=1), 1.0 + (noisy == noising.mask_id)) / 2
            weights = weights * relative / (1 - m)

        def criterion(logits: Tensor, part: slice) -> Tensor:
            return noising.divergence(logits, targets[part], noisy[part], m[part])

        return head.weighted_loss(hidden, criterion, weights.float() * used), len(rows)


def random_prompts(scored: Tensor, probability: float, noise: Noise) -> Tensor:
    """[B, L] bool: positions to leave clean at any noise level, as sampling does with a prompt or a template.

    A chosen sequence gets a prefix, or (half the time) every other stretch between four random cuts.
    """
    place = (scored.cumsum(1) - 0.5) / scored.sum(1, keepdim=True).clamp(min=1)
    cuts = noise.uniform("cuts", 4)
    chosen, is_prefix, parity = noise.uniform("prompt", 3, 1).unbind(1)
    stretch = (place[..., None] > cuts[:, None]).sum(-1)
    given = torch.where(is_prefix < 0.5, place < cuts[:, :1], (stretch % 2 == 0) == (parity < 0.5))
    return given & (chosen < probability)
