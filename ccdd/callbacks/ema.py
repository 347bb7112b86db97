"""An exponential moving average of the denoiser, kept beside the raw weights and used for validation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


class EMA(Callback):
    """Each average is stored like its weight, so a sharded model has a sharded average."""

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self.weights: dict[str, Tensor] = {}
        self.averages: dict[str, Tensor] = {}
        self.restored: dict[str, Tensor] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.weights = dict(pl_module.named_parameters())
        self.averages = {name: weight.detach().clone() for name, weight in self.weights.items()}
        for name, stored in self.restored.items():
            average = self.averages[name]
            if isinstance(average, DTensor):
                stored = distribute_tensor(stored, average.device_mesh, average.placements, src_data_rank=None)
            average.copy_(stored)
        self.restored = {}

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        # The warm-up makes the average span about the last tenth of a run, until `decay` is the shorter.
        decay = min(self.decay, trainer.global_step / (trainer.global_step + 9))
        torch._foreach_lerp_(list(self.averages.values()), list(self.weights.values()), 1 - decay)

    @torch.no_grad()
    def _swap(self) -> None:
        for name, weight in self.weights.items():
            raw = weight.clone()
            weight.copy_(self.averages[name])
            self.averages[name].copy_(raw)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["ema"] = {}
        for name, average in self.averages.items():
            whole = average.full_tensor() if isinstance(average, DTensor) else average  # every rank takes part
            if trainer.is_global_zero:
                checkpoint["ema"][name] = whole.cpu()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.restored = checkpoint.get("ema", {})
