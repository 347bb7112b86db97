"""When checkpoints are written: at intervals, at a new best, at milestones, and when the job is told to stop."""

import math
import signal
import threading
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.io import CheckpointIO

from ccdd.callbacks.csv_logger import HistoryLogger
from ccdd.common.errors import UserError
from ccdd.common.storage import set_aside
from ccdd.models.checkpoint import BEST, FOLDER, LAST, write_checkpoint

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]


class Stopped(Exception):
    """Training has saved its state after a signal."""

    def __init__(self, number: int, step: int) -> None:
        super().__init__(f"Saved step {step} after {signal.Signals(number).name}. The same command resumes.")
        self.exit_code = 128 + number


class AtomicIO(CheckpointIO):
    """Runs on rank 0. It keeps a failure for `Checkpoints` to tell all ranks, which are waiting at a barrier."""

    def __init__(self, rotate: bool) -> None:
        self.rotate = rotate  # false while the last checkpoint is damaged, and must not replace the one before it
        self.copies: list[Path] = []
        self.failure: str | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        try:
            write_checkpoint(checkpoint, Path(path), self.copies, self.rotate)
            self.rotate = True
        except OSError as error:
            self.failure = error.strerror or str(error)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        return torch.load(path, map_location="cpu", weights_only=True)

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


class Checkpoints(Callback):
    """Must come after the EMA callback, so that the raw weights are back in place when it saves."""

    def __init__(
        self, folder: Path, io: AtomicIO, every: int, milestone_every: int | None, monitor: str, validation_key: str
    ) -> None:
        """`validation_key` identifies the validation set and settings: scores on another are no rivals for the best."""
        self.folder, self.io, self.every, self.milestone_every = folder / FOLDER, io, every, milestone_every
        self.monitor, self.validation_key, self.best = monitor, validation_key, math.inf
        self.new_contest = False  # the best file, if there is one, won under other rules
        self.saved_step = self.signal = 0
        self.handlers: dict[int, Any] = {}
        self.group: Any = None

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.saved_step = trainer.global_step
        if self.new_contest and trainer.is_global_zero:
            set_aside(self.folder / BEST)
        if trainer.world_size > 1:
            self.group = dist.new_group(backend="gloo")  # ranks agree to stop on the CPU, without stalling a GPU
        if threading.current_thread() is threading.main_thread():
            # These replace Lightning's, under which a rank can leave before the others have heard of the signal.
            self.handlers = {number: signal.signal(number, self._on_signal) for number in STOP_SIGNALS}

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)

    def _on_signal(self, number: int, frame: Any) -> None:
        if self.signal == number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.signal = number

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        trainer.datamodule.consumed(batch)  # type: ignore[attr-defined]
        step = trainer.global_step
        validates = step % (trainer.val_check_interval or 1) == 0 or step == trainer.max_steps
        if not validates:  # otherwise the checkpoint waits for the score
            self._finish_step(trainer, [])

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        score = pl_module.latest[f"val/{self.monitor}"] * (-1 if self.monitor == "accuracy" else 1)
        improved = score < self.best
        self.best = score if improved else self.best
        self._finish_step(trainer, [self.folder / BEST] if improved else [])

    def _finish_step(self, trainer: Trainer, copies: list[Path]) -> None:
        step, received = trainer.global_step, torch.tensor(int(self.signal))
        if self.group is not None:
            dist.all_reduce(received, dist.ReduceOp.MAX, self.group)
        if self.milestone_every and step % self.milestone_every == 0:
            copies.append(self.folder / f"step-{step:07d}.ckpt")
        for logger in trainer.loggers:
            if isinstance(logger, HistoryLogger):
                logger.flush()
        if copies or received or step % self.every == 0 or step == trainer.max_steps:
            self._save(trainer, copies)
        if received and step != trainer.max_steps:
            raise Stopped(int(received), step)

    def _save(self, trainer: Trainer, copies: list[Path]) -> None:
        self.io.copies = copies
        trainer.save_checkpoint(self.folder / LAST, weights_only=False)  # here that means: with the optimizer
        failure = trainer.strategy.broadcast(self.io.failure)
        if failure is not None:
            kept = f"The checkpoint of step {self.saved_step} is intact. " if self.saved_step else ""
            raise UserError(
                f"The checkpoint of step {trainer.global_step} could not be written to {self.folder}: {failure}.\n"
                f"{kept}Make room or fix the folder, then run the same command to resume."
            )
        self.saved_step = trainer.global_step

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "monitor": self.monitor, "yardstick": self.validation_key}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.new_contest = (state_dict["monitor"], state_dict["yardstick"]) != (self.monitor, self.validation_key)
        if not self.new_contest:
            self.best = state_dict["best"]
