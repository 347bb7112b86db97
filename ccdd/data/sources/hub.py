"""Data sets of the Hugging Face hub, and folders in its layout.

`datasets` says which files make up a split. They are read where they lie, so only what is needed is fetched, and the
tokens are the one copy on disk.
"""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ccdd.common.errors import UserError, explained, require
from ccdd.common.registry import register
from ccdd.common.storage import fingerprint, read_json, write_text
from ccdd.data.caching import file_digest, locked, remember
from ccdd.data.corpus import Anchor, SplitName
from ccdd.data.sources.columns import Columns, ReadError, Row
from ccdd.data.sources.files import refuse_pointer, saved_splits
from ccdd.data.sources.reader import read_binary
from ccdd.data.sources.shards import Shard
from ccdd.data.sources.text import ShardedSource

logger = logging.getLogger(__name__)
FIX = (
    "Check data.name, data.config and data.revision, and that this machine reaches the hub. "
    "data.name also takes a folder that holds a copy."
)


@register("source", "hub")
@dataclass
class HubSource(ShardedSource):
    name: str = ""  # a hub id, a folder in the hub's layout, or one from save_to_disk
    config: str | None = None  # the data set's subset
    revision: str | None = None  # a branch, tag or commit
    train_split: str = "train"  # the split to train on
    valid_split: str | None = None  # null holds out the end of the training split

    def __post_init__(self) -> None:
        super().__post_init__()
        self.has_validation = self.valid_split is not None
        self.commit: str | None = None  # what `revision` stood for when the run started, if that is known
        require(self.name, "data=hub needs a data set. Set data.name to a hub id such as namespace/name, or a folder.")
        require(
            self.valid_split != self.train_split,
            f"data.valid_split and data.train_split are both {self.train_split!r}. "
            "Name another split, or set data.valid_split=null to hold out the end of this one.",
        )
        if os.path.isdir(os.path.expanduser(self.name)):
            self.name = os.path.abspath(os.path.expanduser(self.name))

    def describe(self, split: SplitName) -> str:
        config = f" ({self.config})" if self.config else ""
        revision = f" at {self.revision}" if self.revision else ""
        return f"{self.name}{config}{revision}, split {self._split_name(split)}"

    def given_shards(self, split: SplitName, cache: Path) -> list[Shard]:
        listing, columns = self._listing(split, cache), self.columns
        files, read_part = listing["files"], partial(self._read_part, self._split_name(split))
        if listing["parts"] is None:
            return [
                Shard(file[0], partial(self._identify, [file], None, cache), partial(self._read_file, file[0]), columns)
                for file in files
            ]
        return [
            Shard(self.describe(split), partial(self._identify, files, part, cache), partial(read_part, part), columns)
            for part in range(listing["parts"])
        ]

    def column_names(self, cache: Path) -> list[str]:
        """Kept in the cache, for a node without a connection."""
        first = self.given_shards("valid", cache)[0]
        return remember(cache / "columns", first.identity(quick=True), first.column_names)

    def training_bytes(self) -> int:
        """About the size of the training split: as the data set's card states it, or else of its local files, or 0."""
        with suppress(UserError, KeyError):
            saved = saved_splits(Path(self.name)) if os.path.isabs(self.name) else {}
            stated = None if saved else (self._builder.info.splits or {}).get(self.train_split)
            files = (saved or self._builder.config.data_files)[self.train_split]
            return (stated and stated.num_bytes) or sum(map(os.path.getsize, filter(os.path.isfile, files)))
        return 0

    def _split_name(self, split: SplitName) -> str:
        return self.valid_split if split == "valid" and self.valid_split else self.train_split

    def _identify(self, files: list[list[Any]], part: int | None, cache: Path, quick: bool) -> Any:
        versions = [file if "://" in file[0] else file_digest(Path(file[0]), cache, quick) for file in files]
        return [versions, self.columns.identity(quick), None if part is None else [part, self.config]]

    @cached_property
    def _builder(self) -> Any:
        from datasets import load_dataset_builder

        with explained(f"Cannot read the data set {self.name}", FIX):
            builder = load_dataset_builder(self.name, self.config, revision=self.commit or self.revision)
            if not builder.config.data_files:
                raise FileNotFoundError("its files cannot be listed")
        return builder

    def _listing(self, split: SplitName, cache: Path) -> dict[str, Any]:
        """A split's `files`, each with its version, and how many `parts` `datasets` reads it in (None if we do).

        The hub's last answer is kept, so that a node without a connection finds text prepared earlier.
        """
        name, local = self._split_name(split), os.path.isabs(self.name)
        keys = [fingerprint(self.name, self.config, at, name) for at in (self.commit or self.revision, self.revision)]
        memos = [cache / "hub" / f"{key}.json" for key in keys]
        saved = saved_splits(Path(self.name)) if local else {}
        try:
            splits: Any = saved or self._builder.config.data_files
        except UserError:
            seen = filter(None, map(read_json, memos))
            known = [one for one in seen if not self.commit or any(self.commit in file[1] for file in one["files"])]
            if local or not known:
                raise
            logger.warning("Cannot reach %s, so the version that was last seen is used", self.name)
            return known[0]
        require(
            name in splits,
            f"{self.name} has no split {name!r}. Set data.{split}_split to one of: {', '.join(map(str, splits))}.",
        )
        files = splits[name]
        for file in filter(os.path.isfile, files):
            refuse_pointer(Path(file))
        if saved:
            return {"files": [[str(file), []] for file in files], "parts": None}
        parts = None
        if self._builder.name != "parquet" or self._builder.config.filters is not None:
            with explained(f"Cannot read {self.describe(split)}", FIX):
                parts = self._builder.as_streaming_dataset(name).num_shards
        versions = [list(version) for version in files.origin_metadata]
        listing = {"files": [[url, version] for url, version in zip(files, versions, strict=True)], "parts": parts}
        for memo in memos:
            if not local and listing != read_json(memo):
                with suppress(UserError), locked(memo):  # a read-only cache costs only the fallback
                    write_text(memo, json.dumps(listing))
        return listing

    def _read_file(self, url: str, columns: Columns, start: Anchor, every: bool) -> Iterator[Row | ReadError]:
        """Parquet is read directly, because a row group is a place to resume from."""
        from datasets.utils.file_utils import xopen  # adds the user's token, and retries

        with explained(f"Cannot read {url}", FIX), xopen(url, "rb") as file:
            yield from read_binary(file, url, "arrow" if url.endswith(".arrow") else "parquet", columns, start, every)

    def _read_part(self, split: str, part: int, columns: Columns, start: Anchor, every: bool) -> Iterator[Row]:
        """Any other format. Its only anchor is the start of the part."""
        where = f"{self.name}, split {split}, part {part + 1}"
        with explained(f"Cannot read {where}", FIX):
            rows = self._builder.as_streaming_dataset(split)
            for number, values in enumerate(rows.shard(rows.num_shards, part)):
                if number == 0:
                    columns.find(list(values), where)
                yield Row(values, f"{where}, row {number + 1}", number, start)
