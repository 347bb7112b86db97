"""The Directional Deviation Ratio of Piskorz et al., "In-Context Learning in Diffusion Language Models" (2025)."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric


class DirectionalDeviationRatio(Metric):
    """The share of the deviation from the expected left-response rates that lies on the left.

    1 is always left, 0 always right, and 0.5 no deviation or an even one.
    """

    full_state_update = False
    is_differentiable = False
    left: Tensor
    right: Tensor

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for name in ("left", "right"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, expected: Tensor, observed: Tensor, weights: Tensor | None = None) -> None:
        """Each holds one value for each switch point."""
        excess = (observed - expected).double() * (1 if weights is None else weights)
        excess = excess.where(excess.abs() > 1e-9, 0)  # rounding is not a bias
        self.left += excess.clamp(min=0).sum()
        self.right += (-excess).clamp(min=0).sum()

    def compute(self) -> Tensor:
        total = self.left + self.right
        return (self.left / total).where(total > 0, 0.5)
