"""A run's folder: who may write to it, which checkpoint it resumes from, and the hub commits that it keeps to."""

import json
import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from ccdd.callbacks import progress, validation
from ccdd.common import history
from ccdd.common.errors import UserError, require
from ccdd.common.hub import RepoType, commit_key, hub_commit, is_commit
from ccdd.common.locks import LockHeld, file_lock
from ccdd.common.storage import read_json, remove_partial_files, set_aside, write_text
from ccdd.formats.checkpoint import BEST, FOLDER, LAST, PREVIOUS, DamagedCheckpoint, find_checkpoint, read_checkpoint
from ccdd.training.options import UNRECORDED

log = logging.getLogger(__name__)
CONFIG, COMMITS, LOCK = "config.yaml", "commits.json", ".lock"
SIDE_FILES = (history.FILE, progress.PLOT, validation.SAMPLES_FILE)  # training writes them, and never depends on them


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Keeps other commands out of a run's folder. If this makes the folder and nothing is written, it is removed."""
    require(path.is_dir() or not path.exists(), f"output_dir={path} is a file. Give a folder.")
    made = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    with ExitStack() as lock:
        try:
            lock.enter_context(file_lock(path / LOCK, wait=False))
        except LockHeld:
            raise UserError(f"Another process is training in {path}. Stop it, or choose another output_dir.") from None
        try:
            yield
        finally:
            if made and all(file.name.startswith(LOCK) for file in path.glob("*")):
                (path / LOCK).unlink(missing_ok=True)
                lock.close()
                with suppress(OSError):  # another command has written there meanwhile
                    for folder in made:
                        folder.rmdir()


class RunFolder:
    """What a folder holds. A command that will write there claims it first, so that this stays true."""

    def __init__(self, path: Path, is_used: bool = True) -> None:
        """Unless the folder `is_used`, nothing is read from it or written to it."""
        self.path, self.is_used = path, is_used
        self.resume_from: Path | None = None
        self.step = 0
        self.stored: dict[str, Any] = {}  # the `ccdd` entry of the checkpoint to resume from
        self.callback_states: dict[str, Any] = {}
        self.is_new_branch = False  # that checkpoint is another run's
        self.commits: dict[str, str] = {}  # of the hub, by what was asked for
        if is_used:
            self._find_checkpoint()
        self.run_id: str = self.stored.get("run_id") or uuid.uuid4().hex[:12]  # for wandb; a branch has its own

    def _go_on_from(self, file: Path, contents: dict[str, Any]) -> None:
        self.resume_from, self.step, self.stored = file, contents["global_step"], contents["ccdd"]
        self.callback_states, self.commits = contents.get("callbacks", {}), dict(self.stored.get("commits", {}))

    def branch_from(self, milestone: str) -> None:
        require(self.is_used, "branch is for `ccdd train`. Give a Trainer of your own the milestone as ckpt_path.")
        require("*" not in milestone or Path(milestone).exists(), f"branch={milestone} is a pattern, so it needs -m.")
        self._go_on_from(file := find_checkpoint(milestone), contents := read_checkpoint(file))
        require("optimizer_states" in contents, f"{file} holds no optimizer to go on with. Give it as checkpoint=.")
        self.is_new_branch = True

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
            if contents["global_step"] == 0:  # the starting model of post-training, which competes for the best
                continue
            self._go_on_from(file, contents)
            if damaged:
                log.warning(f"Cut off or damaged: {', '.join(damaged)}. Going back to {file.name} (step {self.step}).")
            return
        require(
            not damaged,
            f"Every checkpoint of this run is cut off or damaged: {', '.join(damaged)}.\n"
            "Restore one from a copy, or start again in another output_dir.",
        )
        config = self._written_config()  # a run starts afresh here, unless that would displace another program's files
        require(
            (isinstance(config, dict) and "checkpoint_every" in config)
            or not any((self.path / name).exists() for name in (CONFIG, history.FILE)),
            f"{self.path} holds a {CONFIG} or {history.FILE} that is not from a CCDD run. Choose another output_dir.",
        )

    @property
    def last_is_intact(self) -> bool:
        return self.resume_from == self.path / FOLDER / LAST

    def _written_config(self) -> Any:
        try:
            return yaml.safe_load((self.path / CONFIG).read_text(encoding="utf-8-sig"))
        except (yaml.YAMLError, ValueError, OSError, RecursionError):
            return None

    def prepare(self, config: dict[str, Any]) -> None:
        """Clear the way for training, and record its settings. Earlier ones are kept as config.1.yaml and so on."""
        remove_partial_files(self.path / FOLDER)
        for file in (self.path / name for name in SIDE_FILES):
            if file.exists() and not (file.is_file() and os.access(file, os.R_OK | os.W_OK)):
                log.warning(f"{file} cannot be written to. It is kept as {set_aside(file)}.")
        recorded = {key: value for key, value in config.items() if key not in UNRECORDED}
        text = yaml.safe_dump(recorded, sort_keys=False, allow_unicode=True)
        if self._written_config() != yaml.safe_load(text):
            for name in (CONFIG,) if self.stored and not self.is_new_branch else (CONFIG, *SIDE_FILES):  # another run's
                set_aside(self.path / name)
            write_text(self.path / CONFIG, text)
        if self.is_new_branch and self.resume_from is not None:  # its curves begin with its parent's
            with suppress(UserError):
                rows = history.read_history(self.resume_from.parent.parent).items()
                history.write_history(self.path, {step: figures for step, figures in rows if step <= self.step})

    def pin(self, repo_type: RepoType, name: str, revision: str | None) -> str | None:
        """The run's commit of a name on the hub, or None for a folder.

        The folder has it from the first start on, so that all ranks agree and a preparation that is killed goes on.
        """
        key = commit_key(repo_type, name, revision)
        commit = self.commits.get(key) or self._written_commits().get(key) or hub_commit(name, revision, repo_type)
        if commit is not None and self.is_used and key not in self._written_commits():
            self.path.mkdir(parents=True, exist_ok=True)
            with file_lock(self.path / f".{COMMITS}.lock"):
                written = {key: commit} | self._written_commits()  # another rank may have been first
                write_text(self.path / COMMITS, json.dumps(written, indent=2))
            commit = written[key]
        return commit and self.commits.setdefault(key, commit)

    def _written_commits(self) -> dict[str, str]:
        """A damaged file counts as empty."""
        written = self.is_used and read_json(self.path / COMMITS)
        return {key: one for key, one in written.items() if is_commit(one)} if isinstance(written, dict) else {}
