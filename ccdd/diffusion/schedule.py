"""The two clocks. Time t runs from 0 (clean) to 1; the latents follow t, and the tokens follow m(t)."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ccdd.common.errors import require
from ccdd.diffusion.settings import LatentPath


class Coefficients(NamedTuple):
    """z_t = alpha · z_0 + sigma · ε."""

    alpha: Tensor
    sigma: Tensor


@dataclass(frozen=True)
class Schedule:
    path: LatentPath = "vp"
    lag: float = 1.0  # m(t) = 1 − (1 − t)^lag, so above 1 the tokens stay masked while the latents form
    latent_scale: float = 1.0  # z_0 is the encoder's standardised state times this
    latents_only: bool = False  # m(t) = 1 for every t > 0: the limit of an infinite lag

    def __post_init__(self) -> None:
        require(self.lag >= 1, f"schedule.lag is {self.lag}. Use 1 (one clock) or more (the latents lead).")
        require(self.latent_scale > 0, f"schedule.latent_scale is {self.latent_scale}. It must be above 0.")

    def token_clock(self, t: Tensor) -> Tensor:
        """m(t): under mask noise, the probability that a token is masked."""
        if self.latents_only:
            return (t > 0).to(t.dtype)
        return t if self.lag == 1 else -torch.expm1(self.lag * torch.log1p(-t))

    def token_speed(self, t: Tensor) -> Tensor:
        """m′(t)."""
        return torch.zeros_like(t) if self.latents_only else self.lag * (1 - t) ** (self.lag - 1)

    def time_at(self, m: Tensor) -> Tensor:
        """The t at which the token clock shows m."""
        if self.latents_only:
            return torch.zeros_like(m)
        return m if self.lag == 1 else -torch.expm1(torch.log1p(-m) / self.lag)

    def coefficients(self, t: Tensor) -> Coefficients:
        return Coefficients((1 - t).sqrt(), t.sqrt()) if self.path == "vp" else Coefficients(1 - t, t)

    def snr(self, t: Tensor) -> Tensor:
        alpha, sigma = self.coefficients(t)
        return (alpha / sigma) ** 2

    def time_at_snr(self, snr: Tensor) -> Tensor:
        return 1 / (1 + (snr if self.path == "vp" else snr.sqrt()))
