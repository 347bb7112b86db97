"""The LightningModule that every model shares."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, fully_shard

from ccdd.backbones.architecture import BackboneKind, Dispatch
from ccdd.backbones.build import build_backbone
from ccdd.backbones.experts import choose_dispatch
from ccdd.data.batch import Batch
from ccdd.diffusion.noise import Noise, derive_seed
from ccdd.diffusion.objective import Losses
from ccdd.diffusion.process import Clean
from ccdd.diffusion.settings import Decoding
from ccdd.encoders.base import Encoder
from ccdd.models.checkpoint import FORMAT
from ccdd.models.likelihood import Likelihoods, clean_batch
from ccdd.models.model import Model
from ccdd.models.settings import LikelihoodSettings
from ccdd.models.spec import ModelSpec
from ccdd.modules.optimizer import OptimizerSettings


@dataclass(frozen=True)
class Recipe:
    """How a model is trained, beyond its objective."""

    optimizer: OptimizerSettings
    validation: LikelihoodSettings
    seed: int
    batch_size: int  # over all devices
    micro_batch_size: int | None = None  # rows in one pass; None is the device's whole share
    compile: bool = False
    activation_checkpointing: bool = False
    experts: Dispatch | Literal["auto"] = "auto"


class DiffusionModule(LightningModule):
    """One Lightning batch is one optimizer step, so every interval counts optimizer steps.

    Accumulation happens inside `training_step`, with each part divided by the token count of the whole step. The
    gradient is then the same however the batch is split over passes and devices.
    """

    backbone: ClassVar[BackboneKind] = "dit"
    has_latents: ClassVar[bool] = False
    latents_only: ClassVar[bool] = False
    decoding: ClassVar[Decoding] = "diffusion"

    def __init__(self, spec: ModelSpec, encoder: Encoder | None, recipe: Recipe, run: dict[str, Any]) -> None:
        """`run` holds plain values that the checkpoint keeps beside the model, such as the config."""
        super().__init__()
        self.automatic_optimization = False
        self.spec, self.encoder, self.recipe, self.run = spec, encoder, recipe, run
        torch.manual_seed(derive_seed("weights", recipe.seed))
        self.denoiser = build_backbone(spec.architecture)
        self.denoiser.activation_checkpointing = recipe.activation_checkpointing
        self.likelihoods = Likelihoods(spec, encoder, recipe.validation, recipe.seed)
        self.latest: dict[str, float] = {}

    def tune(self, device: torch.device, bf16: bool) -> None:
        self.denoiser.tune(
            choose_dispatch(self.recipe.experts, self.spec.architecture, device, bf16), self.recipe.compile
        )

    def configure_model(self) -> None:
        if self.encoder is not None:
            self.encoder.to(self.trainer.strategy.root_device)
        self.tune(self.trainer.strategy.root_device, self.trainer.precision == "bf16-mixed")
        strategy = self.trainer.strategy
        if isinstance(strategy, ModelParallelStrategy) and not isinstance(self.denoiser, FSDPModule):
            mesh = strategy.device_mesh["data_parallel"]
            for block in self.denoiser.blocks:
                fully_shard(block, mesh=mesh)
            fully_shard(self.denoiser, mesh=mesh, reshard_after_forward=False)  # the head is used after the pass

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.recipe.optimizer.build(self.denoiser.parameters())

    def _noise(self, batch: Batch) -> Noise:
        return Noise(batch.index, ("train", self.recipe.seed, batch.step))

    def with_head_rows(self, batch: Batch) -> Batch:
        """A batch on the CPU, with the counts that spare a GPU's step from waiting for its own masks."""
        inputs = (self.spec.process, Clean(batch.tokens, batch.scored), self._noise(batch), self.recipe.batch_size)
        return replace(batch, head_rows=self.spec.objective.head_rows(*inputs))

    def on_before_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        return self.with_head_rows(batch) if self.trainer.training and self.device.type == "cuda" else batch

    def losses(self, batch: Batch) -> Losses:
        clean, count = clean_batch(batch, self.spec, self.encoder), sum(batch.head_rows) if batch.head_rows else None
        inputs = (self.denoiser, self.spec.process, clean, self._noise(batch), self.recipe.batch_size)
        return self.spec.objective(*inputs, count)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        """Returns this rank's shares of the step's means, which add up over the ranks."""
        self._seed_dropout(batch.step)
        parts = batch.split(self.recipe.micro_batch_size or len(batch.tokens))
        totals: dict[str, Any] = {}
        for part in parts:
            with self._gradient_sync(part is parts[-1]):
                losses = self.losses(part)
                loss = self.spec.objective.total(losses, batch.step_scored, batch.step_real)
                # Ranks average their gradients. The 0 · loss spreads a non-finite loss to every rank's gradient.
                with torch.autocast(self.device.type, enabled=False):
                    self.manual_backward(loss * (self.trainer.world_size + 0 * loss.detach()))
            for name, value in {"loss": loss.detach(), **self.statistics(losses, part)}.items():
                totals[name] = totals.get(name, 0) + value
        optimizer = self.optimizers()
        assert isinstance(optimizer, LightningOptimizer)
        norm = self.recipe.optimizer.prepare_step(optimizer.optimizer, batch.step, self.trainer.max_steps)
        optimizer.step()
        optimizer.zero_grad()
        return {**totals, "grad_norm": norm / self.trainer.world_size}

    def statistics(self, losses: Losses, batch: Batch) -> dict[str, Tensor | float]:
        flops = self.denoiser.training_flops(batch.tokens.numel(), self.spec.seq_len, losses.head_rows)
        return {"token_loss": losses.tokens.detach() / batch.step_scored, "flops": float(flops)}

    def _seed_dropout(self, step: int) -> None:
        seed = derive_seed("dropout", self.recipe.seed, step, self.global_rank)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)

    def _gradient_sync(self, enabled: bool) -> AbstractContextManager:
        strategy = self.trainer.strategy
        return strategy.block_backward_sync() if isinstance(strategy, DDPStrategy) and not enabled else nullcontext()

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        if self.global_step == self.trainer.max_steps:
            self.trainer.should_stop = True  # which makes Lightning validate, even between two intervals

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        with self.uncompiled():
            self.likelihoods.update(self.denoiser, batch)

    @contextmanager
    def as_model(self) -> Iterator[Model]:
        """The network as a callback may use it. Every rank must make the same passes, as a sharded one needs all."""
        training = self.denoiser.training
        try:
            with self.uncompiled(), torch.no_grad():
                yield Model(
                    "this run", self.denoiser.eval(), self.spec, self.device, self.trainer.precision == "bf16-mixed"
                )
        finally:
            self.denoiser.train(training)
            if isinstance(self.denoiser, FSDPModule):
                self.denoiser.reshard()  # or it would keep these weights for its next pass

    def uncompiled(self) -> AbstractContextManager:
        """Validation and sampling are brief and vary in shape, so compiling for them costs more than it saves."""
        return torch.compiler.set_stance("force_eager") if self.recipe.compile else nullcontext()

    def on_validation_epoch_end(self) -> None:
        self.record({f"val/{name}": value for name, value in self.likelihoods.finish().items() if name != "tokens"})
        if isinstance(self.denoiser, FSDPModule):
            self.denoiser.reshard()

    def record(self, figures: dict[str, float]) -> None:
        """Log figures that already cover all ranks, at the current optimizer step."""
        self.latest |= figures
        for logger in self.loggers:
            logger.log_metrics(figures, step=self.global_step)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["ccdd"] = {"format": FORMAT, "model": self.spec.state(), **self.run}
