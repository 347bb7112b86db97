"""A run from its plan to its last checkpoint: the Lightning Trainer, with its strategy, loggers and callbacks."""

import logging
import re
import sys
import warnings
from contextlib import nullcontext, suppress
from dataclasses import asdict, fields
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar, Timer
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy
from lightning.pytorch.utilities import rank_zero_only

from ccdd.backbones.kernels import fast_float32
from ccdd.callbacks.checkpoints import PATIENCE, AtomicIO, Checkpoints, Ending
from ccdd.callbacks.ema import EMA
from ccdd.callbacks.progress import HistoryLogger, Progress, forgiving
from ccdd.callbacks.rewards import RewardFigures
from ccdd.callbacks.validation import Validation
from ccdd.common.devices import GPUS, known_gpu, matmul_rate, subnormals_flushed
from ccdd.common.errors import UserError
from ccdd.common.options import PRECISIONS
from ccdd.common.storage import fingerprint
from ccdd.formats.checkpoint import FOLDER, LAST
from ccdd.models.networks import parameter_count
from ccdd.modules.base import DiffusionModule
from ccdd.modules.data import TextDataModule
from ccdd.modules.optimizing import stored_parameters
from ccdd.modules.statistics import Statistics
from ccdd.options.layers import Request
from ccdd.training.assemble import instantiated
from ccdd.training.folder import claimed
from ccdd.training.launch import check_ranks, cluster_environment, is_first_rank, local_devices
from ccdd.training.options import run_folder, without_import_paths
from ccdd.training.plan import Plan
from ccdd.training.settings import TARGET, LightningArguments

log = logging.getLogger(__name__)


def _quiet_libraries() -> None:
    """Keep Lightning's banners, and its advice about what we do on purpose, out of the output."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in (
        "You're resuming from a checkpoint that ended",
        "You have overridden `transfer_batch_to_device` in `LightningModule`",
        "Be aware that when using `ckpt_path`, callbacks",
        "The `srun` command is available",
        "`broadcast_buffers` is deprecated",  # torch 2.11 has nothing in its place
        ".*LeafSpec",
        "GPU available but not used",
    ):
        warnings.filterwarnings("ignore", message)
    if not is_first_rank():
        logging.getLogger("ccdd").setLevel(logging.ERROR)


def _peak_flops(plan: Plan) -> float:
    """MFU's denominator for one device: the user's figure, else the data sheet's, else a measured matrix product."""
    given, known = plan.settings.trainer.peak_tflops, known_gpu(plan.device) if plan.bf16 else None
    tflops = given or (known and GPUS[known].tflops)
    tflops = tflops or matmul_rate(plan.device, torch.bfloat16 if plan.bf16 else torch.float32) / 1e12
    if plan.device.type == "cuda":
        origin = "trainer.peak_tflops" if given else "the data sheet" if known else "a measured product"
        log.info(f"MFU is against {tflops:.0f} TFLOPS a device, from {origin}.")
    return tflops * 1e12


def _strategy(name: str, count: int) -> Strategy | str:
    if name == "fsdp":
        return ModelParallelStrategy(count, tensor_parallel_size=1, save_distributed_checkpoint=False, timeout=PATIENCE)
    several = count > 1 or name == "ddp"
    return DDPStrategy(broadcast_buffers=False, gradient_as_bucket_view=True, timeout=PATIENCE) if several else "auto"


def _loggers(plan: Plan) -> list[Logger]:
    """That of metrics.csv comes first, where `Checkpoints` flushes it."""
    path, step, chosen = plan.folder.path, plan.folder.step, dict(plan.settings.logger)
    kind, loggers = chosen.pop("kind", None), list[Logger]([HistoryLogger(path, step)])
    if TARGET in chosen:
        loggers.append(instantiated(chosen, "logger", Logger))  # type: ignore[type-abstract]
    elif kind == "wandb":
        options = {key: value for key, value in chosen.items() if value is not None}
        identity: dict[str, Any] = {"name": path.name, "id": plan.folder.run_id, "resume": "allow"}
        loggers.append(WandbLogger(save_dir=path, config=without_import_paths(plan.config), **identity | options))
    elif kind == "tensorboard":  # purge_step hides the steps that were lost, and will be taken again
        loggers.append(TensorBoardLogger(path, "tensorboard", "", default_hp_metric=False, purge_step=step + 1))
    return [forgiving(logger) for logger in loggers]


def _analyses(plan: Plan, rows: int) -> list[Callback]:
    from ccdd.callbacks.analysis import InContextLearning, Probing  # scikit-learn is slow to import

    analyses: list[Callback] = []
    for name, make in (("probe", partial(Probing, plan.source)), ("icl", InContextLearning)):
        options = getattr(plan.settings, name)
        try:
            analyses += [make(rows, **asdict(options))] if options.every else []
        except UserError as error:
            raise UserError(re.sub(r"\btask\.(?=\w)", f"{name}.", str(error))) from error
    return analyses


def _callbacks(plan: Plan, module: Any, data: TextDataModule, ending: Ending, io: AtomicIO) -> list[Callback]:
    """In the order in which they must run."""
    settings, validation, path = plan.settings, plan.settings.validation, plan.folder.path
    callbacks = [Statistics(settings.log_every, settings.optimizer.max_skips, _peak_flops(plan)), Progress(path)]
    if settings.ema:
        callbacks.append(EMA(settings.ema))
    if settings.probe.every or settings.icl.every:
        callbacks += _analyses(plan, data.eval_batch_size)
    callbacks.append(Validation(module, data, path))
    monitor, slack = plan.monitor, 0.0
    if module.rewards is not None:
        callbacks.append(figures := RewardFigures(module.rewards, data, path))
        slack = figures.slack(monitor)
    if settings.trainer.max_time is not None:  # Lightning would put its Timer last, after the step has been saved
        callbacks.append(Timer(settings.trainer.max_time, verbose=False))  # type: ignore[arg-type]
    validation_key = fingerprint(
        data.valid.key,
        data.valid_rows.tolist(),
        validation.draws,
        validation.p_r,
        validation.t_min,
        asdict(settings.sampler) | {"reveal": plan.config["sampler"]["reveal"]} if monitor == "accuracy" else None,
        settings.validation_seed,
        *([settings.branch] if settings.branch else []),  # its parent's best file is in another folder
    )
    intervals = settings.checkpoint_every, settings.milestone_every
    checkpoints = Checkpoints(path / FOLDER, io, *intervals, monitor, validation_key, slack)
    return [*callbacks, ending, *ending.user_callbacks, checkpoints]


def _trainer(plan: Plan, module: Any, data: TextDataModule, ending: Ending, loggers: list[Logger]) -> Trainer:
    settings, chosen, device = plan.settings, plan.settings.trainer, plan.device
    # On the CPU, a copy for the writer would raise the peak memory, and the writer would take a core from training.
    background = device.type == "cuda" if chosen.background_checkpoints == "auto" else chosen.background_checkpoints
    io = AtomicIO(rotate=plan.folder.last_is_intact, background=background)
    callbacks = _callbacks(plan, module, data, ending, io)
    # Lightning has guessed this from RANK, whoever set that.
    rank_zero_only.rank = 0 if is_first_rank() else 1  # type: ignore[attr-defined]
    return Trainer(
        accelerator=device.type,
        devices=chosen.devices if isinstance(chosen.devices, list) else local_devices(chosen, device),
        num_nodes=chosen.num_nodes,
        strategy=_strategy(chosen.strategy, local_devices(chosen, device) * chosen.num_nodes),
        precision=PRECISIONS[plan.bf16],  # type: ignore[arg-type]
        max_steps=settings.max_steps,
        max_epochs=-1,
        val_check_interval=settings.validate_every,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=-1 if settings.reward else 0,  # a whole validation of the starting model
        log_every_n_steps=settings.log_every,
        logger=loggers,
        callbacks=callbacks,
        plugins=[io, cluster_environment()],
        default_root_dir=plan.folder.path,
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
        enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
        enable_autolog_hparams=False,
        use_distributed_sampler=False,
        inference_mode=False,  # sharded weights are gathered in place, which inference tensors forbid
        **{one.name: getattr(chosen, one.name) for one in fields(LightningArguments) if one.name != "max_time"},
    )


def _announce(plan: Plan, module: DiffusionModule, changes: list[str]) -> None:
    folder, spec, count = plan.folder, module.spec, parameter_count(module.denoiser)
    if folder.stored:
        start = f"Branching {plan.settings.branch}" if folder.is_new_branch else f"Resuming {folder.path}"
        log.info(f"{start} from step {folder.step}.")
    if changes:
        log.info("\n".join(["These settings have changed:", *changes]))
    trained = sum(weight.numel() for weight in stored_parameters(module.denoiser).values())
    parameters = f"{trained:,} of {count:,}" if trained < count else f"{count:,}"
    log.info(f"Training {spec.name} ({parameters} parameters, {spec.tokenizer.vocab_size:,} tokens) in {folder.path}")
    if spec.is_joint:
        log.info(f"Its latents are {spec.latents}.")


def _fit(plan: Plan) -> None:
    settings, folder = plan.settings, plan.folder
    check_ranks(settings, plan.device)
    named = {name: options for name, options in settings.callbacks.items() if options is not None}
    callbacks = [instantiated(options, f"callbacks.{name}", Callback) for name, options in named.items()]
    ending = Ending(fingerprint(settings.callbacks, settings.trainer.max_time, settings.trainer.min_steps), callbacks)
    loggers, data = _loggers(plan), plan.make_data()
    changes = plan.check_changes(data.changed_since(folder.stored))
    if folder.last_is_intact and folder.step >= settings.max_steps:
        log.info(f"{folder.path} has already trained for {folder.step} steps. Raise max_steps to go on.")
        return
    if folder.last_is_intact and ending.has_ended(folder.callback_states):
        log.info(
            f"{folder.path} was stopped at step {folder.step} by trainer.max_time or a callback. "
            "Change that option, or leave it out, to go on."
        )
        return

    module = plan.make_module(data)
    module.run["run_id"] = folder.run_id
    _announce(plan, module, changes)
    trainer = _trainer(plan, module, data, ending, loggers)
    if is_first_rank():
        folder.prepare(plan.config)
    try:
        with fast_float32(plan.device, module.spec.architecture.width):
            trainer.fit(module, datamodule=data, ckpt_path=folder.resume_from, weights_only=True)
    finally:
        if isinstance(logger := loggers[-1], WandbLogger) and trainer.is_global_zero:
            try:
                logger.experiment.finish(exit_code=int(trainer.interrupted))  # or the next run would join it
            except Exception:  # wandb's service was killed with the job, which its hook at exit would meet again
                with suppress(Exception, SystemExit):
                    sys.modules["wandb"].teardown()
    log.info(f"Saved {folder.path / FOLDER / LAST}")


def train(request: Request) -> None:
    _quiet_libraries()
    with claimed(run_folder(request.merge(final=False))) if is_first_rank() else nullcontext(), subnormals_flushed():
        _fit(Plan(request))
