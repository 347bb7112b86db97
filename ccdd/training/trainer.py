"""The Lightning Trainer, with its strategy, loggers and callbacks."""

from dataclasses import asdict
from typing import Any

import torch
from lightning.fabric.utilities.throughput import get_available_flops
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy

from ccdd.callbacks.checkpoints import AtomicIO, Checkpoints
from ccdd.callbacks.csv_logger import HistoryLogger
from ccdd.callbacks.ema import EMA
from ccdd.callbacks.latents import CachedLatents
from ccdd.callbacks.progress import Progress
from ccdd.callbacks.puzzles import PuzzleAccuracy
from ccdd.callbacks.samples import Samples
from ccdd.callbacks.statistics import Statistics
from ccdd.data.module import TextDataModule
from ccdd.devices import has_bf16, matmul_rate
from ccdd.encoders.cache import LatentCache
from ccdd.errors import require
from ccdd.modules.base import DiffusionModule
from ccdd.puzzles.source import PuzzleSource
from ccdd.sampling.held_out import canvases_like, held_out_samples
from ccdd.storage import fingerprint
from ccdd.training.assemble import choose_monitor
from ccdd.training.folder import RunFolder
from ccdd.training.settings import TrainerSettings, TrainSettings


def local_devices(settings: TrainerSettings, device: torch.device) -> int:
    """Processes on each node."""
    if isinstance(settings.devices, list):
        require(device.type == "cuda", "A list for trainer.devices picks GPUs. On the CPU, give a number.")
        return len(settings.devices)
    if settings.devices in ("auto", -1):
        return torch.cuda.device_count() if device.type == "cuda" else 1
    return int(settings.devices)


def world_size(settings: TrainSettings, device: torch.device) -> int:
    count = local_devices(settings.trainer, device) * settings.trainer.num_nodes
    require(
        settings.batch_size >= count,
        f"batch_size={settings.batch_size} counts all devices, and there are {count}. Raise it to at least that.",
    )
    require(
        settings.trainer.strategy != "fsdp" or settings.batch_size % count == 0,
        f"Sharded devices must take the same passes. Make batch_size={settings.batch_size} a multiple of {count}.",
    )
    return count


def uses_bf16(settings: TrainerSettings, device: torch.device) -> bool:
    return has_bf16(device) if settings.precision == "auto" else settings.precision == "bf16-mixed"


def _peak_flops(settings: TrainerSettings, device: torch.device) -> float:
    """MFU's denominator for one device: the user's figure, else the data sheet's, else a measured matrix product."""
    if settings.peak_tflops:
        return settings.peak_tflops * 1e12
    dtype = torch.bfloat16 if uses_bf16(settings, device) else torch.float32
    return get_available_flops(device, dtype) or matmul_rate(device, dtype)


def _strategy(settings: TrainSettings, count: int) -> Strategy | str:
    if settings.trainer.strategy == "fsdp":
        return ModelParallelStrategy(count, tensor_parallel_size=1, save_distributed_checkpoint=False)
    return DDPStrategy(broadcast_buffers=False) if count > 1 or settings.trainer.strategy == "ddp" else "auto"


def _loggers(settings: TrainSettings, folder: RunFolder, run: dict[str, Any]) -> list[Logger]:
    loggers: list[Logger] = [HistoryLogger(folder.path, folder.step)]
    if settings.logger.name == "wandb":
        chosen = {key: value for key, value in vars(settings.logger).items() if key != "name"}
        identity = {"name": folder.path.name, "id": run["run_id"], "resume": "allow"}
        loggers.append(WandbLogger(save_dir=folder.path, config=run["config"], **chosen, **identity))
    return loggers


def make_trainer(
    settings: TrainSettings,
    folder: RunFolder,
    module: DiffusionModule,
    data: TextDataModule,
    device: torch.device,
    cache: LatentCache | None,
) -> Trainer:
    chosen, validation, io = settings.trainer, settings.validation, AtomicIO(rotate=folder.last_is_intact)
    monitor = choose_monitor(settings, module.spec, data.source)
    yardstick = fingerprint(
        data.valid.key,
        validation.limit,
        validation.draws,
        validation.p_r,
        validation.t_min,
        asdict(settings.sampler) if monitor == "accuracy" else None,
    )
    callbacks: list[Callback] = [
        Statistics(settings.log_every, settings.optimizer.max_skips, _peak_flops(chosen, device)),
        Progress(folder.path),
    ]
    if cache is not None:
        callbacks.append(CachedLatents(cache, data))
    if settings.ema:
        callbacks.append(EMA(settings.ema))
    if isinstance(data.source, PuzzleSource):
        prompts = [problem.prompt for problem in data.source.problems("valid")[: validation.limit]]
        callbacks.append(PuzzleAccuracy(data.source.rules, prompts, data.eval_batch_size))
    if validation.samples:
        examples = held_out_samples(data.valid, data.tokenizer, validation.samples)
        callbacks.append(Samples(folder.path, canvases_like(examples, validation.samples)))
    callbacks.append(
        Checkpoints(folder.path, io, settings.checkpoint_every, settings.milestone_every, monitor, yardstick)
    )

    plugins: list[Any] = [io]
    if SLURMEnvironment.detect() and not TorchElasticEnvironment.detect():
        plugins.append(SLURMEnvironment(auto_requeue=False))  # it would write and prefer a checkpoint of its own
    return Trainer(
        accelerator=device.type,
        devices=chosen.devices if isinstance(chosen.devices, list) else local_devices(chosen, device),
        num_nodes=chosen.num_nodes,
        strategy=_strategy(settings, world_size(settings, device)),
        precision="bf16-mixed" if uses_bf16(chosen, device) else "32-true",
        max_steps=settings.max_steps,
        max_epochs=-1,
        val_check_interval=settings.validate_every,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        log_every_n_steps=settings.log_every,
        logger=_loggers(settings, folder, module.run),
        callbacks=callbacks,
        plugins=plugins,
        default_root_dir=folder.path,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_autolog_hparams=False,
        use_distributed_sampler=False,
        inference_mode=False,  # sharded weights are gathered in place, which inference tensors forbid
    )
