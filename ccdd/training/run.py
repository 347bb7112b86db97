"""A run from its config to its last checkpoint: started, resumed or fine-tuned."""

import logging
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger

from ccdd.callbacks.checkpoints import Stopped, StoppedByError
from ccdd.callbacks.ending import Ending
from ccdd.common.devices import subnormals_flushed
from ccdd.common.storage import fingerprint
from ccdd.data.sources.build import with_reading_of
from ccdd.evaluation.tables import print_table
from ccdd.models.checkpoint import FOLDER, LAST
from ccdd.models.networks import parameter_count
from ccdd.models.spec import ModelSpec
from ccdd.modules.optimizing import stored_parameters
from ccdd.training import assemble
from ccdd.training.changes import check_resume, identity, inherit, keep_former_recipe
from ccdd.training.commits import Commits
from ccdd.training.dry_run import estimate
from ccdd.training.folder import RunFolder, claimed
from ccdd.training.launch import is_first_rank, world_size
from ccdd.training.moved import with_new_places
from ccdd.training.prepare import as_begun, complete, load_parent, new_module
from ccdd.training.settings import TrainSettings
from ccdd.training.trainer import Additions, make_trainer, stopping_key

log = logging.getLogger(__name__)
Defaults = Callable[[], dict[str, Any]]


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


def _default_folder(settings: TrainSettings, config: dict[str, Any]) -> Path:
    name = f"{settings.model.name}-{settings.size.name}-{config['data']['kind']}-{fingerprint(identity(config))[:6]}"
    return Path("runs", name)


def train(config: dict[str, Any], chosen: list[str], defaults: Defaults, additions: Additions) -> None:
    """`chosen` names the options that the command line sets, and `defaults` gives the config without any."""
    _quiet_libraries()
    with ExitStack() as locks, subnormals_flushed():

        def open_folder(path: Path) -> RunFolder:
            if is_first_rank() and not config["dry_run"]:
                locks.enter_context(claimed(path))
            return RunFolder(path)

        _train(config, chosen, defaults, additions, open_folder)


def _train(
    config: dict[str, Any],
    chosen: list[str],
    defaults: Defaults,
    additions: Additions,
    open_folder: Callable[[Path], RunFolder],
) -> None:
    folder = open_folder(Path(str(config["output_dir"])).expanduser()) if config["output_dir"] else None
    parent = None
    if folder is not None and folder.stored:
        keep_former_recipe(config, folder.stored["config"], chosen)
    if config["checkpoint"] is not None and folder is not None and folder.stored:  # its parent may be gone by now
        inherit(config, folder.stored["config"], defaults(), chosen)
    elif config["checkpoint"] is not None:
        parent = load_parent(config, defaults(), chosen)
    settings, source, device = complete(config, chosen)
    world_size(settings, device)

    folder = folder or open_folder(_default_folder(settings, config))
    settings = as_begun(settings, folder.stored, device)
    if folder.stored and "data.reading" not in chosen:
        source = with_reading_of(folder.stored["config"]["data"], source)
        config["data"] = source.settings()
    before = folder.earlier_config()
    if before is not None and folder.stored:
        before = with_new_places(before, config, folder.stored["model"])
    changes = [] if before is None else check_resume(before, config, str(folder.path))
    earlier = ModelSpec.from_state(folder.stored["model"]) if folder.stored else parent.spec if parent else None
    commits = Commits(None if settings.dry_run else folder.path, folder.stored.get("commits", {}))
    commits.pin_data(source)
    if not folder.stored and (earlier is None or earlier.encoder is None):
        settings = commits.pin_models(settings)
    data = assemble.make_data(settings, source, earlier)
    if before is not None:
        check_resume(before, config, str(folder.path), folder.stored.get("data_key", data.key) == data.key)
    if folder.step >= settings.max_steps and folder.last_is_intact:
        log.info(f"{folder.path} has already trained for {folder.step} steps. Raise max_steps to go on.")
        return
    if folder.last_is_intact and Ending.has_ended(folder.callback_states, stopping_key(settings)):
        log.info(
            f"{folder.path} was stopped at step {folder.step} by trainer.max_time or a callback. "
            "Change that option, or leave it out, to go on."
        )
        return

    analyses = assemble.make_analyses(settings, source)
    module = new_module(settings, config, data, earlier, None if folder.stored else parent, device)
    module.make_optimizer, spec = additions.optimizer, module.spec
    assemble.choose_monitor(settings, spec, source)
    module.run |= {"commits": commits.pinned} if commits.pinned else {}
    del parent
    cache = assemble.plan_cache(settings, data, module.encoder, device)
    if settings.dry_run:
        print_table(
            f"Dry run of {folder.path}", ["", ""], list(estimate(settings, module, data, cache, device).items())
        )
        return

    if folder.resume_from is not None:
        log.info(f"Resuming {folder.path} from step {folder.step}.")
    if changes:
        log.info("\n".join(["These settings have changed:", *changes]))
    count = parameter_count(module)
    trained = sum(weight.numel() for weight in stored_parameters(module).values())
    share = f"{trained:,} of " if trained < count else ""
    log.info(
        f"Training {spec.name} ({share}{count:,} parameters, {spec.tokenizer.vocab_size:,} tokens) in {folder.path}"
    )
    module.run["run_id"] = folder.run_id()
    trainer = make_trainer(settings, folder, module, data, device, analyses, additions)
    if is_first_rank():
        folder.prepare(config)
    _fit(trainer, module, data, folder)


def _fit(trainer: Trainer, module: LightningModule, data: LightningDataModule, folder: RunFolder) -> None:
    """Only the first rank reports a stop, since Lightning's launcher kills it once another exits with an error."""
    try:
        trainer.fit(module, datamodule=data, ckpt_path=folder.resume_from, weights_only=True)
    except Stopped as stop:
        log.warning(str(stop))
        raise SystemExit(stop.exit_code if trainer.is_global_zero else 0) from None
    except StoppedByError:
        if trainer.is_global_zero:
            raise
        raise SystemExit(0) from None
    finally:
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger) and trainer.is_global_zero:
                logger.experiment.finish(exit_code=int(trainer.interrupted))  # or a sweep's next run would join it
    log.info(f"Saved {folder.path / FOLDER / LAST}")
