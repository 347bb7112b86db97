"""A plug-in with a new backbone and a new objective. From this folder:

ccdd train 'plugins=[my_ideas]' model=my_model --config-dir my_configs output_dir=runs/mine
ccdd sample 'plugins=[my_ideas]' checkpoint=runs/mine
pytest test_my_ideas.py
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ccdd


class GatedConvolution(nn.Module):
    """A block without attention: it maps states [B, L, D] to states."""

    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.mix = nn.Conv1d(width, width, kernel_size, padding="same", groups=width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, states: Tensor, context: Any) -> Tensor:
        normed = self.norm(states)
        if context.real is not None:  # padding must not reach the real positions
            normed = normed * context.real[..., None]
        return states + self.down(F.glu(self.up(self.mix(normed.mT).mT)))


@ccdd.register("backbone", "convolutions")
class Convolutions(ccdd.Backbone):
    def make_block(self) -> nn.Module:
        return GatedConvolution(self.architecture.width, self.architecture.options.get("kernel_size", 7))


@ccdd.register("objective", "z_loss")
@dataclass(frozen=True)
class ZLoss(ccdd.Objective):
    """The usual losses, and one that keeps the logits' normaliser near 1 at the masked positions."""

    z_weight: float = 1e-4

    def score(self, head: Any, process: Any, clean: Any, corrupted: Any, output: Any) -> dict[str, ccdd.Loss]:
        rows, columns, weights = corrupted.positions()
        penalty = head.weighted_loss(
            output.hidden[rows, columns], lambda logits, _: torch.logsumexp(logits, 1).square(), weights
        )
        return super().score(head, process, clean, corrupted, output) | {"z_loss": ccdd.Loss(penalty, self.z_weight)}
