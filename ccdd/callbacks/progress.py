"""The progress bar, which counts optimizer steps, and the loss plot."""

import logging
import sys
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from tqdm.auto import tqdm

from ccdd.common.errors import UserError, first_line
from ccdd.common.history import read_history
from ccdd.evaluation.plots import LIKELIHOODS, plot_losses
from ccdd.evaluation.tables import with_error

log = logging.getLogger(__name__)
SECONDS_BETWEEN_PLOTS = 120
PLOT = "loss.png"


class Progress(Callback):
    def __init__(self, folder: Path) -> None:
        self.folder, self.plotted = folder, time.monotonic()
        self.bar: Any = None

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
        if self.bar is not None:
            self.bar.close()

    def _plot(self, trainer: Trainer) -> None:
        self.plotted = time.monotonic()
        if not trainer.is_global_zero:
            return
        try:
            plot_losses(read_history(self.folder), self.folder / PLOT)
        except (UserError, OSError, ValueError) as error:  # training is worth more than its plot
            log.warning(f"{self.folder / PLOT} was not drawn: {first_line(error)}")
