"""Writes checkpoints at intervals, at a new best and at milestones, and ends a run only once its step is saved."""

import io
import logging
import math
import pickle
import signal
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning_utilities import apply_to_collection
from torch import Tensor

from ccdd.callbacks.validation import scores_finitely
from ccdd.common.errors import UserError, require
from ccdd.common.storage import set_aside
from ccdd.formats.checkpoint import BEST, LAST, read_checkpoint, write_checkpoint

log = logging.getLogger(__name__)
# A rank may prepare its data for days. Once training has begun, a collective of the model that hangs is an error.
PATIENCE, STEP_PATIENCE = timedelta(days=7), timedelta(minutes=30)
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


def _stop(trainer: Trainer, error: BaseException) -> NoReturn:
    """Only the first rank reports it, since Lightning's launcher kills that one once another exits with an error."""
    raise error if trainer.is_global_zero else SystemExit(0)


def _copied(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """In the host's memory, sharing nothing with the model or with a file."""
    return apply_to_collection(checkpoint, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))


class AtomicIO(TorchCheckpointIO):
    """Writes on the first rank, in a thread. `Checkpoints` waits for it, and tells all ranks if it has failed."""

    def __init__(self, rotate: bool, background: bool) -> None:
        self.rotate = rotate  # false while the last checkpoint is damaged, and must not replace the one before it
        self.background = background  # training goes on meanwhile
        self.copies: list[Path] | None = None  # further places for the next checkpoint, unless it is a user's
        self.writer = ThreadPoolExecutor(1, "ccdd-checkpoint")
        self.writing: Future[None] | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if self.copies is None:
            write_checkpoint(checkpoint, Path(path), rotate=False)
        else:
            contents = _copied(checkpoint) if self.background else checkpoint
            self.writing = self.writer.submit(write_checkpoint, contents, Path(path), self.copies, self.rotate)
            self.rotate = True

    def has_failed(self) -> bool:
        """Does not wait for a write that is under way."""
        return self.writing is not None and self.writing.done() and self.writing.exception() is not None

    def wait(self) -> str | None:
        """Until the last checkpoint is on disk. Returns the reason if it could not be written."""
        try:
            return self.writing.result() if self.writing else None
        except OSError as error:
            return error.strerror or str(error)

    def teardown(self) -> None:
        """Also after an error, so that nothing is written once the folder's lock is released."""
        self.writer.shutdown()

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        return _copied(read_checkpoint(Path(path)))


def is_last_step(trainer: Trainer) -> bool:
    step = trainer.global_step
    return step == trainer.max_steps or (trainer.should_stop and step >= (trainer.min_steps or 0))


def _is_plain(state: Any) -> bool:
    """Whether it can be read back without importing anything."""
    buffer = io.BytesIO()
    try:
        torch.save(state, buffer)
        torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        return False
    return True


class Ending(Callback):
    """Says that `trainer.max_time` or a callback ended the run, and records it, so that the same command leaves it.

    Must come before the user's callbacks, whose mistakes it keeps from costing the run.
    """

    def __init__(self, stopping_key: str, user_callbacks: list[Callback]) -> None:
        """`stopping_key` identifies the options that may end the run."""
        self.stopping_key, self.user_callbacks = stopping_key, user_callbacks

    def has_ended(self, callback_states: dict[str, Any]) -> bool:
        return callback_states.get(self.state_key, {}).get("ended_by") == self.stopping_key

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        for stopper in trainer.early_stopping_callbacks:
            if stopper.strict and stopper.monitor not in trainer.callback_metrics and not trainer.sanity_checking:
                stopper.strict = False  # it would raise before this step is saved
                pl_module.failure = UserError(
                    f"EarlyStopping monitors {stopper.monitor}, which this run does not log.\n"
                    f"Choose from {', '.join(trainer.callback_metrics)}."
                )

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        states = checkpoint.get("callbacks", {})
        if is_last_step(trainer) and trainer.global_step < trainer.max_steps and pl_module.failure is None:
            states[self.state_key] = {"ended_by": self.stopping_key}
        for key in (callback.state_key for callback in self.user_callbacks):
            if key in states and not _is_plain(states[key]):
                log.warning(f"The state of {key} is not saved, since it holds more than tensors and plain values.")
                del states[key]

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        for stopper in trainer.early_stopping_callbacks:  # Lightning would prefer the stored patience to the command's
            stored = checkpoint["callbacks"].get(stopper.state_key, {})
            stored |= {"patience": stopper.patience, "stopping_reason_message": None}

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.global_step < trainer.max_steps:
            log.info(f"Stopped at step {trainer.global_step} of {trainer.max_steps}{self._cause(trainer)}")

    def _cause(self, trainer: Trainer) -> str:
        for stopper in trainer.early_stopping_callbacks:
            if stopper.stopping_reason_message:
                return f" by EarlyStopping. {stopper.stopping_reason_message}"
        for timer in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(timer, Timer) and (left := timer.time_remaining()) is not None and left <= 0:
                return ", since trainer.max_time is used up. It counts every start of the run, so raise it to go on."
        return ", as one of the callbacks asked."


@dataclass(eq=False)
class Checkpoints(Callback):
    """Must come last: the EMA callback has then put the raw weights back, and any other has asked to stop."""

    folder: Path
    io: AtomicIO
    every: int
    milestone_every: int | None
    monitor: str | None  # the figure that picks the best checkpoint
    validation_key: str  # identifies the validation set and settings: scores on another are no rivals for the best
    slack: float  # the share of the largest gain over the starting model that a later step may lose, and still be best

    def __post_init__(self) -> None:
        self.best = self.first = math.inf  # the lowest score, and the starting model's if that was validated
        self.new_contest = False  # the best file, if there is one, won under other rules
        self.saved_step = self.signal = 0
        self.writing_step: int | None = None  # of the checkpoint that is not yet known to be on disk
        self.handlers = ExitStack()  # which puts the earlier signal handlers back
        self.group: Any = None

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.saved_step = trainer.global_step
        if trainer.world_size > 1:
            # Ranks agree to stop on the CPU, without stalling a GPU. They also wait here while one repairs a cache.
            self.group = dist.new_group(backend="gloo", timeout=PATIENCE)
            dist.distributed_c10d._set_pg_timeout(STEP_PATIENCE)
        require(
            len(set(self._from_all_ranks(trainer.global_step))) == 1,
            f"The ranks found different checkpoints in {self.folder}. Put output_dir on a file system that all nodes "
            "see, and run the command again.",
        )
        if self.new_contest and trainer.is_global_zero:
            set_aside(self.folder / BEST)
        if trainer.global_step == 0 and self.best < math.inf:  # the starting model was validated, so it competes
            self._save(trainer, [], BEST)
        if threading.current_thread() is threading.main_thread():
            # These replace Lightning's, under which a rank can leave before the others have heard of the signal.
            for number in STOP_SIGNALS:
                self.handlers.callback(signal.signal, number, signal.signal(number, self._on_signal))

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._wait_for_write(trainer)
        if self.saved_step != trainer.global_step:  # it was stopped in a way that no step could see
            self._save(trainer, [])
        self.handlers.close()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.handlers.close()

    def _on_signal(self, number: int, frame: Any) -> None:
        if self.signal == number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.signal = number

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        validates = trainer.global_step % (trainer.val_check_interval or 1) == 0 or is_last_step(trainer)
        if not validates:  # otherwise the checkpoint waits for the score
            self._finish_step(trainer, [])

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        score = math.inf
        if pl_module.failure is None and (figure := pl_module.latest.get(f"val/{self.monitor}")) is not None:
            score = figure if self.monitor in pl_module.method.figures else -figure  # only a likelihood's should fall
        # The first rank decides, since a reward function may give each rank another score.
        score = trainer.strategy.broadcast(score)
        improved = score < self.best + (self.slack * (self.first - self.best) if self.first < math.inf else 0)
        self.best = min(self.best, score)
        if trainer.sanity_checking:
            self.first = self.best
        else:
            self._finish_step(trainer, [self.folder / BEST] if improved else [])

    def _finish_step(self, trainer: Any, copies: list[Path]) -> None:
        step, last = trainer.global_step, is_last_step(trainer)
        # A rank that cannot read its next batch must say so now, before the others wait for its gradients.
        error = trainer.lightning_module.failure or (None if last else trainer.train_dataloader.next_error())
        news = torch.tensor([int(self.signal), int(error is not None), int(self.io.has_failed())])
        if self.group is not None:
            dist.all_reduce(news, dist.ReduceOp.MAX, self.group)
        received, failed, write_failed = news.tolist()
        if self.milestone_every and step % self.milestone_every == 0:
            copies.append(self.folder / f"step-{step:07d}.ckpt")
        trainer.logger.flush()  # metrics.csv
        stops = last or received or failed or write_failed
        if stops or copies or step % self.every == 0:
            self._save(trainer, copies, waits=stops or not self.io.background)
        if received and not last:
            log.warning(f"Saved step {step} after {signal.Signals(received).name}. The same command resumes.")
            _stop(trainer, SystemExit(128 + received))
        if failed:
            told = str(error) if isinstance(error, UserError) else f"The training data cannot be read: {error!s:.300}"
            cause = next(filter(None, self._from_all_ranks(error and told)))
            if not isinstance(error, UserError | OSError | None):
                error.add_note(f"Step {step} is saved.")
                raise error  # a fault in the code, for which the traceback is wanted
            _stop(trainer, UserError(f"{cause}\nStep {step} is saved."))

    def _from_all_ranks(self, value: Any) -> list[Any]:
        if self.group is None:
            return [value]
        values = [None] * dist.get_world_size(self.group)
        dist.all_gather_object(values, value, self.group)
        return values

    def _save(self, trainer: Any, copies: list[Path], name: str = LAST, waits: bool = True) -> None:
        self._wait_for_write(trainer)  # one at a time, so that they reach the disk in order
        if not scores_finitely(trainer.lightning_module, trainer.datamodule):
            kept = f"{self.folder / LAST} holds step {self.saved_step}" if self.saved_step else "No step is saved"
            advice = trainer.lightning_module.failure or "Lower optimizer.lr (with allow_changes=true to resume)."
            cause = f"the weights of step {trainer.global_step} give no finite perplexity, so they are not saved"
            _stop(trainer, UserError(f"Training has diverged: {cause}. {kept}.\n{advice}"))
        self.io.copies = copies
        trainer.save_checkpoint(self.folder / name, weights_only=False)  # which here means: with the optimizer
        self.io.copies, self.writing_step = None, trainer.global_step
        if waits:
            self._wait_for_write(trainer)

    def _wait_for_write(self, trainer: Trainer) -> None:
        if self.writing_step is None:
            return
        step, self.writing_step = self.writing_step, None
        if (failure := trainer.strategy.broadcast(self.io.wait())) is not None:
            cause = f"The checkpoint of step {step} could not be written to {self.folder}: {failure}"
            kept = f"The checkpoint of step {self.saved_step} is intact. " if self.saved_step else ""
            advice = "Make room or fix the folder, then run the same command to resume."
            _stop(trainer, UserError(f"{cause}.\n{kept}{advice}"))
        self.saved_step = step

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "first": self.first, "monitor": self.monitor, "yardstick": self.validation_key}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.new_contest = (state_dict["monitor"], state_dict["yardstick"]) != (self.monitor, self.validation_key)
        if not self.new_contest:
            self.best, self.first = state_dict["best"], state_dict["first"]
