"""Training a looped model at a varying number of loops, so that further loops keep its answer."""

from dataclasses import dataclass

import torch

from ccdd.common.errors import require
from ccdd.common.registry import register
from ccdd.diffusion.denoiser import Cache, Trainable
from ccdd.diffusion.noise import Noise, derive_seed
from ccdd.diffusion.objective import Loss, Losses, Objective
from ccdd.diffusion.process import Clean, Process


@register("objective", "loops")
@dataclass(frozen=True)
class VaryingLoops(Objective):
    """Scores the answer after each of the model's loops. In half the steps, loops without a gradient come first."""

    extra: int = 5  # the most loops that come first

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.extra >= 1, f"loss.options.extra is {self.extra}. It must be at least 1.")

    def first_loops(self, noise: Noise) -> int:
        """The same for the whole step, however that is split over passes and devices."""
        return max(0, derive_seed(*noise.context, "loops") % (2 * self.extra) - self.extra + 1)

    def __call__(
        self, model: Trainable, process: Process, clean: Clean, noise: Noise, batch_size: int, count: int | None = None
    ) -> Losses:
        corrupted = self.corrupt(process, clean, noise, batch_size)._replace(head_rows=count)
        inputs, first = process.direct_inputs(clean)._replace(cache=Cache()), self.first_loops(noise)
        with torch.no_grad():
            for _ in range(first):
                model(inputs)
        torch.clear_autocast_cache()  # weights cast under no_grad would be reused, and get no gradient
        losses = [
            self.token_loss(model.head, process, clean, corrupted, model(inputs).hidden) for _ in range(model.loops)
        ]
        head_rows = model.loops * (int(corrupted.needed.sum()) if count is None else count)
        terms = {"token_loss": Loss(torch.stack(losses).mean(), self.gamma_disc)}
        return Losses(terms, head_rows, passes=1 + first / (3 * model.loops))
