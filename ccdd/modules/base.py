"""The LightningModule that every model shares. It works under our command's Trainer and under a stock one."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch import Callback
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, fully_shard

from ccdd.backbones.experts import choose_dispatch
from ccdd.common.devices import repays_compiling
from ccdd.common.errors import UserError, require
from ccdd.data.store import Batch, plain_batch
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.diffusion.clean import CleanBatch
from ccdd.diffusion.noise import Noise, derive_seed
from ccdd.encoders.base import Encoder, restore_encoder
from ccdd.formats.checkpoint import FORMAT, find_checkpoint, read_checkpoint
from ccdd.formats.migrate import migrated_checkpoint
from ccdd.methods.objective import Losses
from ccdd.methods.rewards import Rewards
from ccdd.models.held_out import samples_of
from ccdd.models.huggingface.backbone import TransformersBackbone
from ccdd.models.likelihood import Likelihoods, clean_batch
from ccdd.models.model import Model
from ccdd.models.networks import build_network
from ccdd.models.spec import ModelSpec
from ccdd.modules.data import TextDataModule, batches_done
from ccdd.modules.optimizing import MakeOptimizer, MakeScheduler, OptimizingModule
from ccdd.modules.settings import Recipe
from ccdd.modules.statistics import Statistics


class DiffusionModule(OptimizingModule):
    """Trains a network by its method. `ccdd.build` makes one from options, and `load_from_checkpoint` from a file.

    `training_step` splits its batch into passes itself, and divides each by the token count of the whole batch, so the
    gradient is the same however the batch is split over passes and devices.

    Args:
        spec: All that the model is besides its weights.
        encoder: Gives the latents' targets, if the method has any.
        recipe: How it is trained.
        run: Plain values that the checkpoint keeps beside the model, such as the config.

    Example:
        module, data = ccdd.build("model=mdit", "data=text", "data.train=my.txt")
        lightning.Trainer(max_epochs=1).fit(module, data)
    """

    name: ClassVar[str | None] = None  # the value of the `model` option; None takes any

    def __init__(self, spec: ModelSpec, encoder: Encoder | None, recipe: Recipe, run: dict[str, Any]) -> None:
        super().__init__(recipe)
        require(
            self.name in (None, spec.name),
            f"The run holds model={spec.name}, and {type(self).__name__} is for model={self.name}. Use its own class.",
        )
        self.spec, self.encoder, self.run = spec, encoder, run
        torch.manual_seed(derive_seed("weights", recipe.seed))
        self.denoiser = build_network(spec.architecture)
        self.method = spec.method
        self.denoiser.activation_checkpointing = recipe.trainer.activation_checkpointing
        options, ends = recipe.rewards, spec.tokenizer.ends if spec.fills_rows else ()
        self.rewards = Rewards(self.method, self.denoiser, spec.sampler, options, ends) if options.names else None
        self.failure: UserError | None = None  # which stops the run, once its step is saved
        self.compiled, self.began_uncompiled = False, False  # `compile=auto` keeps a resumed run as it began
        self.latest: dict[str, float] = {}
        self._likelihoods: dict[int, Likelihoods] = {}  # for each dataloader that is being scored
        self._rows_seen = 0  # of a plain dataloader, in this evaluation

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: torch.device | str = "cpu",
        optimizer: MakeOptimizer | None = None,
        scheduler: MakeScheduler | None = None,
        **_: Any,
    ) -> Self:
        """With the raw weights. Lightning's own method would import what a checkpoint names."""
        contents = read_checkpoint(find_checkpoint(checkpoint_path))
        run = {key: value for key, value in contents["ccdd"].items() if key not in ("format", "model", "resolved")}
        spec = ModelSpec.from_state(contents["ccdd"]["model"])
        encoder = None if spec.encoder is None else restore_encoder(spec.encoder, spec.tokenizer)
        module = cls(spec, encoder, Recipe.stored(run["config"]), run)
        module.make_optimizer, module.make_scheduler = optimizer, scheduler
        module.load_state_dict(contents["state_dict"])
        return module.to(map_location)

    def choose_kernels(self, device: torch.device, bf16: bool, steps: int) -> None:
        """Choose the kernels for a run of so many training steps."""
        chosen, length = self.recipe.trainer, self.spec.seq_len
        flops = self.denoiser.training_flops(steps * self.recipe.batch_size * length, length, 0)
        auto = chosen.compile == "auto" and not self.began_uncompiled
        if isinstance(self.denoiser, TransformersBackbone):
            self.denoiser.use_precision(bf16)
            auto = False  # not every transformers model gains from compiling, or compiles at all
        wanted = chosen.compile is True or (auto and repays_compiling(device, steps, flops))
        dispatch = choose_dispatch(chosen.experts, self.spec.architecture, device, bf16)
        for network in (self.denoiser, *(self.rewards.copies if self.rewards else ())):
            network.choose_kernels(dispatch, wanted and not self.compiled)
        self.compiled |= wanted

    def _require_tokenizer(self, other: Tokenizer, owner: str) -> None:
        require(
            other.fingerprint == self.spec.tokenizer.fingerprint,
            f"{owner} has another tokenizer than this module, so its ids mean other tokens.\n"
            "For other text, save a checkpoint and build with checkpoint=<its path>, which keeps its tokenizer.",
        )

    def setup(self, stage: str) -> None:
        if isinstance(data := self.trainer.datamodule, TextDataModule):  # type: ignore[attr-defined]
            self._require_tokenizer(data.tokenizer, "The DataModule")

    def configure_model(self) -> None:
        trainer, strategy = self.trainer, self.trainer.strategy
        require(
            trainer.precision in ("32-true", "bf16-mixed"),
            f"The Trainer's precision is {trainer.precision}. Use bf16-mixed or 32-true.",
        )
        require(
            not isinstance(strategy, FSDPStrategy | DeepSpeedStrategy),
            f"{type(strategy).__name__} is not supported. To shard, use ModelParallelStrategy(tensor_parallel_size=1).",
        )
        if self.encoder is not None:
            self.encoder.to(strategy.root_device)
        self.choose_kernels(
            strategy.root_device, self.bf16, trainer.max_steps if trainer.max_steps > 0 else self.recipe.max_steps
        )
        if isinstance(strategy, ModelParallelStrategy) and not isinstance(self.denoiser, FSDPModule):
            own = self.rewards or list(self.method.parameters())
            require(not own, "Rewards, and a method's own parameters, cannot be sharded. Use trainer.strategy=ddp.")
            mesh = strategy.device_mesh["data_parallel"]
            if isinstance(self.denoiser, TransformersBackbone):  # Lightning would look for frozen and tied weights too
                self.strict_loading = False
            for block in self.denoiser.blocks:
                fully_shard(block, mesh=mesh)
            fully_shard(self.denoiser, mesh=mesh, reshard_after_forward=False)  # the head is used after the pass

    def configure_callbacks(self) -> list[Callback]:
        trainer: Any = self.trainer
        if any(isinstance(callback, Statistics) for callback in trainer.callbacks):
            return []
        return [Statistics(trainer.log_every_n_steps, self.recipe.optimizer.max_skips)]

    def _noise(self, batch: Batch) -> Noise:
        return Noise(batch.index, ("train", self.recipe.seed, batch.step))

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Takes our batches, token ids from any dataloader, and for `predict` a list of prompts."""
        if self.trainer.predicting and not isinstance(batch, Batch):
            return batch
        if not isinstance(batch, Batch):
            batch = self._numbered(plain_batch(batch, self.spec.tokenizer, self.spec.seq_len))
        return batch.to(device, non_blocking=device.type == "cuda")

    def _numbered(self, batch: Batch) -> Batch:
        """Gives a plain batch the place from which its noise follows. Other ranks are taken to hold as many tokens."""
        ranks, rows, tokens = self.trainer.world_size, len(batch.tokens), int(batch.real.sum())
        if not self.trainer.training:
            first, self._rows_seen = self._rows_seen, self._rows_seen + rows
            return replace(batch, index=(first + batch.index) * ranks + self.global_rank)
        placed = replace(batch, index=self.global_rank * rows + batch.index, step=batches_done(self.trainer))
        return replace(placed, step_rows=ranks * rows, step_real=ranks * tokens, step_scored=ranks * tokens)

    def _clean(self, batch: Batch) -> CleanBatch:
        clean = clean_batch(batch, self.spec, self.encoder)._replace(
            step=batch.step,
            step_rows=batch.step_rows or self.recipe.batch_size,
            rows=(batch.host or batch).rows,
            backward=lambda total: self._backward(total / batch.step_scored),
        )
        if batch.host is None:
            return clean
        host = CleanBatch(batch.host.tokens, batch.host.scored, step_rows=clean.step_rows), self._noise(batch.host)
        counts = self.method.head_rows(*host)
        return clean if counts is None else clean._replace(head_rows=sum(counts), host=host)

    def losses(self, batch: Batch) -> Losses:
        """Rewards have already backpropagated their sampler's passes when this returns."""
        return (self.rewards or self.method).loss(self.denoiser, self._clean(batch), self._noise(batch))

    def _summed_over_ranks(self, loss: Tensor) -> Tensor:
        """Ranks average their gradients. The 0 · loss spreads a non-finite loss to every rank's gradient."""
        return loss * ((self.trainer.world_size if self._trainer else 1) + 0 * loss.detach())

    def _backward(self, loss: Tensor) -> None:
        """For all but a step's last backward pass. Lightning takes that one, and only then do the ranks talk."""
        with torch.autocast(self.device.type, enabled=False):
            (self._summed_over_ranks(loss) / (self.trainer.accumulate_grad_batches if self._trainer else 1)).backward()

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        """`shares` holds this rank's shares of the batch's means, which add up over the ranks."""
        self._seed_dropout(batch.step)
        self.grad_norm, parts, flops = None, batch.split(self.recipe.micro_batch_size or len(batch.tokens)), 0
        shares: dict[str, Any] = {}
        for part in parts:
            losses = self.losses(part)
            loss = losses.total(batch.step_scored, batch.step_real)
            if part is not parts[-1]:
                self._backward(loss)
            tokens = round(losses.passes * part.tokens.numel())
            flops += self.denoiser.training_flops(tokens, part.tokens.shape[1], losses.head_rows)
            for name, value in {"loss": loss.detach(), **self._figures(losses, batch)}.items():
                shares[name] = shares.get(name, 0) + value
        whole = self._summed_over_ranks(loss) + self.trainer.world_size * (shares["loss"] - loss.detach())
        return {"loss": whole, "shares": shares, "flops": flops}

    def _figures(self, losses: Losses, batch: Batch) -> dict[str, Tensor]:
        figures = {name: term.mean(batch.step_scored, batch.step_real).detach() for name, term in losses.terms.items()}
        if losses.routing is not None:
            assignments = 2 * batch.step_real * self.spec.architecture.active_experts
            figures["expert_load"] = losses.routing.load / assignments
        return figures

    def _seed_dropout(self, step: int) -> None:
        seed = derive_seed("dropout", self.recipe.seed, step, self.global_rank)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        if self.failure is not None and self.trainer.world_size == 1 and "run_id" not in self.run:
            raise self.failure  # our own command saves first
        if self.global_step == self.trainer.max_steps:
            self.trainer.should_stop = True  # which makes Lightning validate, even between two intervals

    def on_validation_epoch_start(self) -> None:
        self._likelihoods, self._rows_seen = {}, 0

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        if dataloader_idx not in self._likelihoods:
            recipe, joint = self.recipe, self.recipe.validation.monitor == "nll_joint_bound"
            likelihoods = Likelihoods(self.spec, self.encoder, recipe.validation, recipe.validation_seed, joint)
            self._likelihoods[dataloader_idx] = likelihoods.to(self.device)
        with self._uncompiled():
            self._likelihoods[dataloader_idx].update(self.denoiser, batch)

    def on_validation_epoch_end(self) -> None:
        stage = "test" if self.trainer.testing else "val"
        of_sources = getattr(self.trainer.datamodule, "figure_suffixes", ())  # type: ignore[attr-defined]
        for index, likelihoods in self._likelihoods.items():
            suffix = f"/dataloader_idx_{index}" if len(self._likelihoods) > 1 else ""
            suffix = of_sources[index] if len(of_sources) == len(self._likelihoods) else suffix
            figures = likelihoods.finish()
            figures.pop("tokens", None)
            self.record({f"{stage}/{name}{suffix}": value for name, value in figures.items()})
        self._reshard()

    on_test_epoch_start = on_predict_epoch_start = on_validation_epoch_start
    on_test_epoch_end = on_validation_epoch_end

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> list[str]:
        """A sample for each prompt: a string, a row of token ids, or the prompt of a held-out row."""
        with self.as_model() as model:
            if isinstance(batch, Batch):
                rows, first = samples_of(batch, self.spec.tokenizer, self.spec.layout), int(batch.index[0])
                canvases = [row.canvas for row, used in zip(rows, batch.scored.any(1), strict=True) if used]
            else:
                canvases = model.canvases(1, self._prompts(batch))
                first = self._rows_seen + self.global_rank * 2**40
                self._rows_seen += len(canvases)
            drawn = model.sample(canvases, self.spec.sampler, self.recipe.seed, len(canvases) or 1, first_index=first)
        return [sample.text for sample in drawn]

    def _prompts(self, batch: Any) -> list[str]:
        if isinstance(batch, list | tuple) and isinstance(batch[0], str):
            return list(batch)
        plain = plain_batch(batch, self.spec.tokenizer, self.spec.seq_len)
        rows = zip(plain.tokens, plain.real, strict=True)
        return [self.spec.tokenizer.decode(row[real].tolist()) for row, real in rows]

    @contextmanager
    def as_model(self) -> Iterator[Model]:
        """The network as a callback may use it. Every rank must make the same passes, as a sharded one needs all."""
        training = self.denoiser.training
        try:
            with self._uncompiled(), torch.no_grad():
                yield Model("this run", self.denoiser.eval(), self.spec, self.device, bool(self._trainer) and self.bf16)
        finally:
            self.denoiser.train(training)
            self._reshard()

    def _reshard(self) -> None:
        if isinstance(self.denoiser, FSDPModule):
            self.denoiser.reshard()  # or it would keep these weights for its next pass

    def _uncompiled(self) -> AbstractContextManager:
        """Validation and sampling are brief and vary in shape, so compiling for them costs more than it saves."""
        ours = self.compiled and not torch.compiler.is_compiling()  # a user may have compiled the whole module
        return torch.compiler.set_stance("force_eager") if ours else nullcontext()

    def record(self, figures: dict[str, float]) -> None:
        """Log figures that already cover all ranks.

        While fitting, loggers get them at once and under the optimizer's step. Lightning would hand them over one
        step lower, and only after that step's checkpoint.
        """
        trainer, fitting = self.trainer, self.trainer.state.fn == "fit"
        self.latest |= figures
        tensors = {
            name: torch.tensor(value, dtype=torch.float64, device=self.device) for name, value in figures.items()
        }
        self.log_dict(tensors, logger=False if fitting else None, batch_size=1, sync_dist=not trainer.training)
        for logger in self.loggers if fitting and not trainer.sanity_checking else ():
            logger.log_metrics(figures, step=self.global_step)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        resolved = {"bf16": self.bf16, "compile": self.compiled, "validation_seed": self.recipe.validation_seed}
        checkpoint["ccdd"] = {"format": FORMAT, "model": self.spec.state(), "resolved": resolved, **self.run}
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if hasattr(callback, "add_average"):  # Lightning leaves callbacks out when it saves the weights alone
                callback.add_average(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        migrated_checkpoint(checkpoint)  # a stock Trainer reads the file itself
        self._require_tokenizer(Tokenizer.from_state(checkpoint["ccdd"]["model"]["tokenizer"]), "The checkpoint")
        data = self._trainer and self.trainer.state.fn == "fit" and self.trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(data, TextDataModule) and not any(map(self.run["config"].get, ("allow_changes", "branch"))):
            changed = " and the ".join(data.changed_since(checkpoint["ccdd"]))
            require(
                not changed, f"The {changed} text is not the checkpoint's. To go on, build with allow_changes=true."
            )
