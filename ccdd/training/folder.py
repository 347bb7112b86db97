"""A run's folder: who may write to it, and which checkpoint it resumes from."""

import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from ccdd.common import history
from ccdd.common.errors import UserError, require
from ccdd.common.storage import set_aside, write_text
from ccdd.models.checkpoint import BEST, FOLDER, LAST, PREVIOUS, DamagedCheckpoint, read_checkpoint
from ccdd.training.changes import UNRECORDED, differences

log = logging.getLogger(__name__)
CONFIG = "config.yaml"


def is_first_rank() -> bool:
    """Known from the environment before any process group exists, under torchrun, SLURM and Lightning's launcher."""
    if "RANK" in os.environ:
        return os.environ["RANK"] == "0"
    return all(os.environ.get(name, "0") == "0" for name in ("SLURM_PROCID", "LOCAL_RANK", "NODE_RANK"))


class RunFolder:
    """Looks without writing, so that every rank finds the same state and a refused command leaves no trace."""

    def __init__(self, path: Path) -> None:
        require(path.is_dir() or not path.exists(), f"output_dir={path} is a file. Give a folder.")
        self.path = path
        self.resume_from: Path | None = None
        self.step = 0
        self.stored: dict[str, Any] = {}  # the `ccdd` entry of the checkpoint to resume from
        self._find_checkpoint()

    def _find_checkpoint(self) -> None:
        folder = self.path / FOLDER
        files = [folder / LAST, folder / PREVIOUS, *sorted(folder.glob("step-*.ckpt"), reverse=True), folder / BEST]
        damaged = []
        for file in filter(Path.exists, files):
            try:
                contents = read_checkpoint(file)
            except DamagedCheckpoint:
                damaged.append(str(file))
                continue
            self.resume_from, self.step, self.stored = file, contents["global_step"], contents["ccdd"]
            if damaged:
                log.warning(
                    f"Cut off or damaged: {', '.join(damaged)}. Going back to {file.name}, of step {self.step}."
                )
            return
        require(
            not damaged,
            f"Every checkpoint of this run is cut off or damaged: {', '.join(damaged)}.\n"
            "Restore one from a copy, or start again in another output_dir.",
        )

    @property
    def last_is_intact(self) -> bool:
        return self.resume_from is not None and self.resume_from.name == LAST

    def _written_config(self) -> Any:
        try:
            return yaml.safe_load((self.path / CONFIG).read_text(encoding="utf-8-sig"))
        except (yaml.YAMLError, UnicodeError):
            return None

    def earlier_config(self) -> dict[str, Any] | None:
        """The settings of the run that is here already, if there is one."""
        if self.stored:
            return self.stored["config"]
        if not (self.path / CONFIG).exists() and not (self.path / history.FILE).exists():
            return None
        config = self._written_config() if (self.path / CONFIG).exists() else None
        require(
            isinstance(config, dict) and "checkpoint_every" in config,
            f"{self.path} holds a {CONFIG} or {history.FILE} that is not from a CCDD run. Choose another output_dir.",
        )
        return config

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps a second command out. The lock ends with the process, however that ends."""
        if not is_first_rank():
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(
                f"Another process is training in {self.path}. Stop it, or choose another output_dir."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def write_config(self, config: dict[str, Any]) -> None:
        """Earlier settings are kept as config.1.yaml and so on."""
        if (self.path / CONFIG).exists():
            earlier = self._written_config()
            if not isinstance(earlier, dict) or differences(earlier, config):
                set_aside(self.path / CONFIG)
        recorded = {key: value for key, value in config.items() if key not in UNRECORDED}
        write_text(self.path / CONFIG, yaml.safe_dump(recorded, sort_keys=False, allow_unicode=True))

    def run_id(self) -> str:
        """Names the run to wandb. It is kept from the first start, before any checkpoint exists."""
        file = self.path / ".run_id"
        if self.stored:
            return self.stored["run_id"]
        if not is_first_rank():
            return ""  # only the first rank logs and saves
        if not file.exists():
            write_text(file, uuid.uuid4().hex[:12])
        return file.read_text()
