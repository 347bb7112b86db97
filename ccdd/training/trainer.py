"""The Lightning Trainer, with its strategy, loggers and callbacks."""

import logging
import os
import re
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy

from ccdd.callbacks.analysis import Analysis, Wrapper
from ccdd.callbacks.checkpoints import AtomicIO, Checkpoints
from ccdd.callbacks.csv_logger import HistoryLogger
from ccdd.callbacks.ema import EMA
from ccdd.callbacks.latents import CachedLatents
from ccdd.callbacks.progress import Progress
from ccdd.callbacks.puzzles import PuzzleAccuracy
from ccdd.callbacks.samples import Samples
from ccdd.callbacks.statistics import Statistics
from ccdd.common.devices import device_name, matmul_rate, uses_bf16
from ccdd.common.errors import require
from ccdd.common.storage import fingerprint
from ccdd.data.module import TextDataModule
from ccdd.encoders.cache import LatentCache
from ccdd.models.held_out import canvases_like, held_out_samples
from ccdd.modules.base import DiffusionModule
from ccdd.puzzles.source import PuzzleSource
from ccdd.training.assemble import choose_monitor
from ccdd.training.folder import RunFolder
from ccdd.training.settings import TrainerSettings, TrainSettings

log = logging.getLogger(__name__)
# Lightning's table has sparse or float32 rates for several cards.
DENSE_BF16_TFLOPS = {r"\bA100\b": 312, r"\bH100 PCIe": 756, r"\bH100 (80GB HBM3|SXM)": 989, r"\bH200$": 989}


def local_devices(settings: TrainerSettings, device: torch.device) -> int:
    """Processes on each node."""
    if isinstance(settings.devices, list):
        require(device.type == "cuda", "A list for trainer.devices picks GPUs. On the CPU, give a number.")
        return len(settings.devices)
    if settings.devices in ("auto", -1):
        return torch.cuda.device_count() if device.type == "cuda" else 1
    return int(settings.devices)


def _under_srun() -> bool:
    """A job of one task starts its own ranks, as it would outside SLURM."""
    return SLURMEnvironment.detect() and not TorchElasticEnvironment.detect() and os.environ["SLURM_NTASKS"] != "1"


def _started_processes() -> int | None:
    """How many ranks an outside launcher has started, if one has."""
    if TorchElasticEnvironment.detect():
        return int(os.environ["WORLD_SIZE"])
    return int(os.environ["SLURM_NTASKS"]) if _under_srun() else None


def world_size(settings: TrainSettings, device: torch.device) -> int:
    chosen, local = settings.trainer, local_devices(settings.trainer, device)
    count, started = local * chosen.num_nodes, _started_processes()
    if device.type == "cuda":
        needed = max(chosen.devices) + 1 if isinstance(chosen.devices, list) else local
        found = torch.cuda.device_count()
        require(
            settings.dry_run or needed <= found, f"trainer.devices is {chosen.devices}, but {found} GPUs are visible."
        )
    require(  # otherwise each process could train alone, into the same folder
        started in (None, count),
        f"The launcher started {started} processes, but trainer.devices × trainer.num_nodes is {local} × "
        f"{chosen.num_nodes}. Make them agree, and let each process see all the GPUs of its node.",
    )
    require(
        settings.batch_size >= count,
        f"batch_size={settings.batch_size} counts all devices, and there are {count}. Raise it to at least that.",
    )
    require(
        settings.trainer.strategy != "fsdp" or settings.batch_size % count == 0,
        f"Sharded devices must take the same passes. Make batch_size={settings.batch_size} a multiple of {count}.",
    )
    return count


def _peak_flops(settings: TrainerSettings, device: torch.device) -> float:
    """MFU's denominator for one device: the user's figure, else the data sheet's, else a measured matrix product."""
    bf16 = uses_bf16(settings.precision, device)
    name = device_name(device) if bf16 else ""
    known = next((rate for pattern, rate in DENSE_BF16_TFLOPS.items() if re.search(pattern, name)), None)
    tflops = settings.peak_tflops or known or matmul_rate(device, torch.bfloat16 if bf16 else torch.float32) / 1e12
    if device.type == "cuda":
        origin = "trainer.peak_tflops" if settings.peak_tflops else "the data sheet" if known else "a measured product"
        log.info(f"MFU is against {tflops:.0f} TFLOPS a device, from {origin}.")
    return tflops * 1e12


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
    analyses: list[Analysis],
) -> Trainer:
    chosen, validation, io = settings.trainer, settings.validation, AtomicIO(rotate=folder.last_is_intact)
    monitor = choose_monitor(settings, module.spec, data.source)
    validation_key = fingerprint(
        data.valid.key,
        validation.limit,
        validation.draws,
        validation.p_r,
        validation.t_min,
        settings.sampler.identity() if monitor == "accuracy" else None,
    )
    statistics = Statistics(settings.log_every, settings.optimizer.max_skips, _peak_flops(chosen, device))
    callbacks: list[Callback] = [statistics, Progress(folder.path)]
    wrappers: list[Wrapper] = [statistics.untimed]
    if cache is not None:
        callbacks.append(CachedLatents(cache, data))
    if settings.ema:
        callbacks.append(ema := EMA(settings.ema))
        wrappers.append(ema.averaged)
    for analysis in analyses:
        analysis.wrappers = wrappers
    callbacks += analyses
    if isinstance(data.source, PuzzleSource):
        prompts = [problem.prompt for problem in data.source.problems("valid")[: validation.limit]]
        callbacks.append(PuzzleAccuracy(data.source.rules, prompts, data.eval_batch_size))
    if validation.samples:
        examples = held_out_samples(data.valid, data.tokenizer, validation.samples)
        callbacks.append(Samples(folder.path, canvases_like(examples, validation.samples)))
    callbacks.append(
        Checkpoints(folder.path, io, settings.checkpoint_every, settings.milestone_every, monitor, validation_key)
    )

    plugins: list[Any] = [io]
    if _under_srun():
        plugins.append(SLURMEnvironment(auto_requeue=False))  # it would write and prefer a checkpoint of its own
    elif not TorchElasticEnvironment.detect():
        plugins.append(LightningEnvironment())
    return Trainer(
        accelerator=device.type,
        devices=chosen.devices if isinstance(chosen.devices, list) else local_devices(chosen, device),
        num_nodes=chosen.num_nodes,
        strategy=_strategy(settings, world_size(settings, device)),
        precision="bf16-mixed" if uses_bf16(chosen.precision, device) else "32-true",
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
