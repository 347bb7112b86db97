"""Muon (Jordan et al., 2024) for the blocks' matrices, with AdamW for every other weight.

It takes the step of `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, so both parts share one learning rate.
torch's class cannot serve here: it always multiplies in bfloat16, which is slow on most CPUs, takes one matrix at a
time, and cannot skip a non-finite step without waiting for the device.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from ccdd.modules.settings import MuonSettings

COEFFICIENTS = (3.4445, -4.775, 2.0315)
ITERATIONS = 5
ADAMW_RMS = 0.2  # the usual size of an entry of AdamW's update
BATCH_ELEMENTS = 2**24  # orthogonalised at once


def orthogonalise(matrices: Tensor) -> Tensor:
    """[N, rows, columns]: Newton–Schulz iterations keep the singular vectors, and bring the values near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if tall else matrices
    wide = wide / wide.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = COEFFICIENTS
    for _ in range(ITERATIONS):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return wide.mT if tall else wide


class Muon(torch.optim.AdamW):
    """One parameter group in the model's order, so that a sharded run and a plain one store the same state."""

    def __init__(
        self, weights: Iterable[nn.Parameter], matrices: Iterable[Tensor], options: MuonSettings, bf16: bool
    ) -> None:
        """`matrices` are among `weights`. `bf16` is the precision of the iterations."""
        super().__init__(weights, fused=True)
        self.options = options
        self.matrices, self.dtype = list(matrices), torch.bfloat16 if bf16 else torch.float32

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        gradients = {matrix: matrix.grad for matrix in self.matrices if matrix.grad is not None}
        by_shape = defaultdict(list)
        for matrix in gradients:
            by_shape[matrix.shape].append(matrix)
        for shape, matrices in by_shape.items():
            count = max(1, BATCH_ELEMENTS // shape.numel())
            for start in range(0, len(matrices), count):
                self._update(matrices[start : start + count])
        for matrix in gradients:
            matrix.grad = None  # so that AdamW passes over it
        super().step()
        for matrix, gradient in gradients.items():
            matrix.grad = gradient
        return loss

    @torch.no_grad()
    def _update(self, matrices: list[Any]) -> None:
        """Obeys `grad_scale` and `found_inf`, as a fused optimizer does."""
        group, scale = self.param_groups[0], getattr(self, "grad_scale", None)
        taken = 1 - getattr(self, "found_inf", torch.zeros((), device=matrices[0].device))
        directions = []
        for matrix in matrices:
            if not self.state[matrix]:  # AdamW reads a step from each state that it loads
                self.state[matrix].update(step=taken.new_zeros(()), momentum=torch.zeros_like(matrix))
            momentum, gradient = self.state[matrix]["momentum"], matrix.grad.nan_to_num(0, 0, 0)
            if scale is not None:
                _local(gradient).div_(scale.nan_to_num(1, 1))
            _local(momentum).lerp_(_local(gradient), taken * (1 - self.options.momentum))
            direction = gradient.lerp_(momentum, self.options.momentum).to(self.dtype)  # Nesterov's
            directions.append(direction.full_tensor() if isinstance(direction, DTensor) else direction)
        rate = taken * group["lr"] * self.options.lr_scale
        decay, size = 1 - rate * group["weight_decay"], -rate * ADAMW_RMS * max(matrices[0].shape) ** 0.5
        for matrix, update in zip(matrices, orthogonalise(torch.stack(directions)).nan_to_num_(0, 0, 0), strict=True):
            if isinstance(matrix, DTensor):
                update = distribute_tensor(update, matrix.device_mesh, matrix.placements, src_data_rank=None)
            _local(matrix).mul_(decay).addcmul_(_local(update), size)


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
