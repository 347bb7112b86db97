"""How a run reports its progress: metrics.csv, the bar and the loss plot. None of them can end the run."""

import logging
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
from tqdm.auto import tqdm

from ccdd.common.errors import UserError, first_line
from ccdd.common.history import FILE, History, format_rows, read_history, write_history
from ccdd.common.storage import set_aside
from ccdd.evaluation.plots import LIKELIHOODS, plot_losses
from ccdd.evaluation.tables import with_error

log = logging.getLogger(__name__)
SECONDS_BETWEEN_PLOTS = 120
PLOT = "loss.png"


def forgiving(logger: Logger) -> Logger:
    """Its failures then cost figures and not the run. A scheduler may end wandb's service first, or a disk fill up."""
    failed = set()

    def forgive(name: str, call: Callable[..., None]) -> Callable[..., None]:
        def forgiven(*arguments: Any, **options: Any) -> None:
            try:
                call(*arguments, **options)
            except Exception as error:
                if name not in failed:
                    log.warning(f"{type(logger).__name__}.{name} has failed, and training goes on: {first_line(error)}")
                failed.add(name)

        return forgiven

    for name in {"log_metrics", "log_text", "flush", "save", "after_save_checkpoint", "finalize"} & set(dir(logger)):
        setattr(logger, name, forgive(name, getattr(logger, name)))
    return logger


class HistoryLogger(Logger):
    """A resumed run continues its file. Lightning's CSVLogger would delete the earlier rows."""

    name, version = "", 0

    def __init__(self, folder: Path, first_step: int) -> None:
        """Rows after `first_step` describe steps that were lost, and will be taken again."""
        super().__init__()
        self.folder, self.name, self.first_step = folder, folder.name, first_step
        self.columns: list[str] | None = None
        self.pending: History = {}
        self.size: int | None = None  # of the file as this logger left it

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """They are in `config.yaml`."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: Any = None) -> None:
        self.pending.setdefault(step, {}).update(metrics)

    def flush(self) -> None:
        """At the end of a step, so that its figures share a row. Rows that cannot be written wait for the next try."""
        if not self.pending:
            return
        path = self.folder / FILE
        untouched = path.exists() and path.stat().st_size == self.size  # a spreadsheet may have saved it meanwhile
        if self.columns and untouched and not any(figures.keys() - self.columns for figures in self.pending.values()):
            with path.open("a", encoding="utf-8") as file:
                file.write(format_rows(self.pending, self.columns))
        else:
            earlier = self._earlier_rows()
            merged = {step: earlier.get(step, {}) | figures for step, figures in self.pending.items()}
            self.columns = write_history(self.folder, earlier | merged)
        self.pending, self.size = {}, path.stat().st_size

    def _earlier_rows(self) -> History:
        try:
            rows = read_history(self.folder)
        except UserError as error:
            log.warning(f"{first_line(error)} It is kept as {set_aside(self.folder / FILE)}, and a new one is begun.")
            return {}
        return {step: figures for step, figures in rows.items() if self.columns or step <= self.first_step}

    def finalize(self, status: str) -> None:
        self.flush()


class Progress(Callback):
    def __init__(self, folder: Path) -> None:
        self.folder, self.plotted = folder, time.monotonic()
        self.bar = tqdm(disable=True)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.bar = tqdm(
            desc="Training",
            total=trainer.max_steps,
            initial=trainer.global_step,
            unit="step",
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else 30,  # a log file needs few updates
            maxinterval=60,
            disable=not trainer.is_global_zero,
        )

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        if "train/loss" in pl_module.latest:
            self.bar.set_postfix_str(f"loss {pl_module.latest['train/loss']:.3f}", refresh=False)
        self.bar.update()
        if time.monotonic() - self.plotted > SECONDS_BETWEEN_PLOTS:
            self._plot(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        latest = pl_module.latest
        figures = [
            f"{label} {with_error(latest[f'val/{name}'], latest[f'val/{name}_stderr'], '.2f')}"
            for name, label in LIKELIHOODS.items()
            if f"val/{name}" in latest
        ]
        figures.append(f"the unigram's {latest['val/ppl_unigram']:.2f}")
        figures += [
            f"{name} {latest[key]:.3f}" for name in ("reward", "js", "variety") if (key := f"val/{name}") in latest
        ]
        if "val/accuracy" in latest:
            figures.insert(0, f"accuracy {latest['val/accuracy']:.1%}")
        log.info(f"Step {trainer.global_step}: {', '.join(figures)}")

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.bar.close()
        self._plot(trainer)

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.bar.close()

    def _plot(self, trainer: Trainer) -> None:
        self.plotted = time.monotonic()
        if not trainer.is_global_zero:
            return
        try:
            plot_losses(read_history(self.folder), self.folder / PLOT)
        except (UserError, OSError, ValueError) as error:  # training is worth more than its plot
            log.warning(f"{self.folder / PLOT} was not drawn: {first_line(error)}")
