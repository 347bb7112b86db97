"""The joint forward process."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ccdd.diffusion.denoiser import Denoiser, Inputs
from ccdd.diffusion.latents import add_noise
from ccdd.diffusion.noise import Noise
from ccdd.diffusion.schedule import Schedule
from ccdd.diffusion.settings import Decoding
from ccdd.diffusion.tokens import TokenProcess


class Clean(NamedTuple):
    """Sequences before any noise."""

    tokens: Tensor  # [B, L]
    scored: Tensor  # [B, L] bool: neither prompt nor batch padding
    attention_mask: Tensor | None = None  # [B, L] bool: false at batch padding
    latents: Tensor | None = None  # [B, L, d]: the encoder's targets, before the schedule's scale
    reencode: Callable[[Tensor], Tensor] | None = None  # tokens → latents, under latent_masking=reencode

    def over_real(self, values: Tensor) -> Tensor:
        """Sum [B, L] to [B], leaving out batch padding."""
        return (values if self.attention_mask is None else values * self.attention_mask).sum(1)


@dataclass(frozen=True)
class Process:
    tokens: TokenProcess
    schedule: Schedule
    decoding: Decoding = "diffusion"
    block_length: int | None = field(default=None, repr=False)  # stored results are keyed by the repr

    @property
    def diffuses(self) -> bool:
        """Whether it is trained on noised text. Otherwise its likelihood is exact, and takes one pass."""
        return self.decoding == "diffusion"

    @property
    def left_to_right(self) -> bool:
        """Whether a position sees only those before it."""
        return self.decoding == "causal"

    def direct_inputs(self, clean: Clean) -> Inputs:
        """A baseline's input. The cross-entropy of its prediction at the scored positions is its exact likelihood."""
        tokens, clock = clean.tokens, clean.tokens.new_ones(len(clean.tokens)).float()
        if not self.left_to_right:
            tokens = tokens.masked_fill(clean.scored, self.tokens.mask_id)
        return Inputs(tokens, None, clock, clock, clean.attention_mask)

    def predict_directly(self, model: Denoiser, clean: Clean) -> Tensor:
        """A baseline's head input [B, L, D]."""
        return model(self.direct_inputs(clean)).hidden

    def target(self, clean: Clean) -> Tensor:
        """z_0 [B, L, d]."""
        assert clean.latents is not None
        return clean.latents * self.schedule.latent_scale

    def noisy_tokens(self, clean: Clean, m: Tensor, noise: Noise) -> Tensor:
        """x_t [B, L]. Prompts stay clean."""
        return self.tokens.corrupt(clean.tokens, m, noise).where(clean.scored, clean.tokens)

    def noisy_latents(self, clean: Clean, noisy_tokens: Tensor, t: Tensor, p_r: float | Tensor, noise: Noise) -> Tensor:
        """z_t [B, L, d], noised at prompts too. A corrupted token is first hidden with probability `p_r` [B, 1]."""
        if isinstance(p_r, Tensor) or p_r > 0:
            hidden = (noisy_tokens != clean.tokens) & (noise.uniform("hide", noisy_tokens.shape[1]) < p_r)
            if clean.reencode is not None:
                clean = clean._replace(latents=clean.reencode(noisy_tokens.where(hidden, clean.tokens)))
            else:
                return add_noise(self.schedule, self.target(clean) * ~hidden[..., None], t, noise)
        return add_noise(self.schedule, self.target(clean), t, noise)
