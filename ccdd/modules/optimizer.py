"""AdamW's settings and schedule, and a step that skips non-finite gradients without waiting for the device."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ccdd.common.errors import require

FINAL_RATE = 0.1  # where the cosine ends, as a share of the peak


@dataclass(frozen=True)
class OptimizerSettings:
    lr: float = 3e-4
    betas: tuple[float, float] = (0.9, 0.99)
    eps: float = 1e-9
    weight_decay: float = 0.02
    clip: float = 1.0  # the gradient's largest norm; 0 turns clipping off
    warmup_steps: int = 0
    decay: Literal["constant", "cosine"] = "constant"
    max_skips: int = 10  # non-finite steps in a row that stop the run

    def __post_init__(self) -> None:
        for name in ("lr", "eps", "max_skips"):
            require(getattr(self, name) > 0, f"optimizer.{name} is {getattr(self, name)}. It must be above 0.")
        for name in ("weight_decay", "clip", "warmup_steps"):
            require(getattr(self, name) >= 0, f"optimizer.{name} is {getattr(self, name)}. It cannot be negative.")
        require(all(0 <= beta < 1 for beta in self.betas), "optimizer.betas must each be at least 0 and below 1.")

    def rate(self, step: int, max_steps: int) -> float:
        """The learning rate after `step` steps. It has no state to save."""
        if step < self.warmup_steps:
            return self.lr * (step + 1) / self.warmup_steps
        if self.decay == "constant":
            return self.lr
        progress = (step - self.warmup_steps) / max(1, max_steps - self.warmup_steps)
        return self.lr * (FINAL_RATE + (1 - FINAL_RATE) * (1 + math.cos(math.pi * progress)) / 2)

    def build(self, parameters: Iterable[nn.Parameter]) -> torch.optim.AdamW:
        return torch.optim.AdamW(parameters, self.lr, self.betas, self.eps, self.weight_decay, fused=True)

    def prepare_step(self, optimizer: torch.optim.Optimizer, step: int, max_steps: int) -> Tensor:
        """Clip, set this step's hyperparameters and return the gradient's norm, which is the same on all ranks."""
        (group,) = optimizer.param_groups
        group.update(lr=self.rate(step, max_steps), betas=self.betas, eps=self.eps, weight_decay=self.weight_decay)
        norm = nn.utils.clip_grad_norm_(group["params"], self.clip or math.inf, foreach=True)
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        # GradScaler's protocol: a fused optimizer that finds this flag set leaves weights and moments alone.
        vars(optimizer).update(grad_scale=None, found_inf=(~norm.isfinite()).float())
        return norm
