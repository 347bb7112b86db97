"""Keeps a run on the hub commits that it started with, wherever the hub's branches move afterwards."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from ccdd.common.hub import RepoType, commit_key, hub_commit, is_commit
from ccdd.common.locks import file_lock
from ccdd.common.storage import write_text
from ccdd.data.caching import read_json
from ccdd.data.corpus import Source
from ccdd.data.sources.hub import HubSource
from ccdd.training.settings import TrainSettings

FILE = "commits.json"


class Commits:
    """A run's commits, by what was asked for. `stored` are its checkpoint's, and `folder` is None in a dry run.

    The folder has them from the first start on, so that all ranks agree and a preparation that is killed goes on.
    """

    def __init__(self, folder: Path | None, stored: dict[str, str]) -> None:
        self.folder, self.pinned = folder, dict(stored)

    def pin_data(self, source: Source) -> None:
        if isinstance(source, HubSource):
            source.commit = self._commit("dataset", source.name, source.revision)

    def pin_models(self, settings: TrainSettings) -> TrainSettings:
        """For a run that has yet to load its encoder and tokenizer. A checkpoint holds what it needs of them."""
        encoder, tokenizer = settings.encoder, settings.tokenizer
        if encoder.name is not None and encoder.kind in (None, "contextual"):
            commit = self._commit("model", encoder.name, encoder.revision)
            encoder = replace(encoder, revision=commit or encoder.revision)
        name = tokenizer.name or encoder.name
        follows_encoder = name == encoder.name and tokenizer.revision is None
        if name is not None and name not in ("bpe", "chars") and not follows_encoder:
            commit = self._commit("model", name, tokenizer.revision)
            tokenizer = replace(tokenizer, revision=commit or tokenizer.revision)
        return replace(settings, encoder=encoder, tokenizer=tokenizer)

    def _commit(self, repo_type: RepoType, name: str, revision: str | None) -> str | None:
        key = commit_key(repo_type, name, revision)
        commit = self.pinned.get(key) or self._written().get(key) or hub_commit(name, revision, repo_type)
        if commit is None:
            return None
        if self.folder is not None and key not in self._written():
            self.folder.mkdir(parents=True, exist_ok=True)
            with file_lock(self.folder / f".{FILE}.lock"):
                written = {key: commit} | self._written()  # another rank may have been first
                write_text(self.folder / FILE, json.dumps(written, indent=2))
            commit = written[key]
        return self.pinned.setdefault(key, commit)

    def _written(self) -> dict[str, str]:
        """A damaged file counts as empty."""
        written: Any = None if self.folder is None else read_json(self.folder / FILE)
        return (
            {key: commit for key, commit in written.items() if is_commit(commit)} if isinstance(written, dict) else {}
        )
