"""A CSV logger that a resumed run continues. Lightning's own would delete the earlier rows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from ccdd.common.history import FILE, History, format_rows, read_history, write_history


class HistoryLogger(Logger):
    def __init__(self, folder: Path, first_step: int) -> None:
        """Rows after `first_step` describe steps that were lost, and will be taken again."""
        super().__init__()
        self.folder, self.first_step = folder, first_step
        self.columns: list[str] | None = None
        self.pending: History = {}

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def version(self) -> int:
        return 0

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """They are in `config.yaml`."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        assert step is not None
        if step not in self.pending:
            self.flush()
        self.pending.setdefault(step, {}).update(metrics)

    def flush(self) -> None:
        """Write the step that is being collected. Its training and validation figures share a row."""
        if not self.pending:
            return
        if self.columns is None or any(figures.keys() - self.columns for figures in self.pending.values()):
            earlier = read_history(self.folder)
            if self.columns is None:
                earlier = {step: figures for step, figures in earlier.items() if step <= self.first_step}
            merged = {step: earlier.get(step, {}) | figures for step, figures in self.pending.items()}
            self.columns = write_history(self.folder, earlier | merged)
        else:
            with (self.folder / FILE).open("a") as file:
                file.write(format_rows(self.pending, self.columns))
        self.pending = {}

    def finalize(self, status: str) -> None:
        if status == "success":  # after a failure the disk may be full, and a second error would hide the first
            self.flush()
