"""The user's own files."""

import glob
import logging
import os
import re
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from ccdd.common.errors import UserError, require
from ccdd.common.registry import register
from ccdd.data.caching import file_digest
from ccdd.data.corpus import SplitName
from ccdd.data.sources.readers import FileOptions, Format, checked_delimiter, checked_encoding, format_of, read_file
from ccdd.data.sources.shards import Shard, ShardedSource

logger = logging.getLogger(__name__)

WILDCARD = re.compile(r"[*?[]")
NOT_DATA = re.compile(r"\..*|__MACOSX|_SUCCESS|(readme|licen[cs]e)(\.(md|txt|rst))?", re.IGNORECASE)


def _absolute(pattern: str) -> str:
    pattern = os.path.expanduser(pattern)
    if WILDCARD.search(pattern) and not os.path.exists(pattern):
        return os.path.normpath(os.path.join(glob.escape(os.getcwd()), pattern))
    return os.path.abspath(pattern)


def _listed(patterns: str | list[str] | None) -> list[str]:
    return [patterns] if isinstance(patterns, str) else patterns or []


def _folder_files(folder: Path) -> list[Path]:
    files = []
    for entry in sorted(folder.iterdir()):
        if not NOT_DATA.fullmatch(entry.name):
            files += _folder_files(entry) if entry.is_dir() else [entry]
    return files


def _find_files(patterns: list[str], key: str) -> list[Path]:
    """The files behind paths, folders and globs, each once: in the order given, and by name within each."""
    files: dict[Path, Path] = {}
    for pattern in patterns:
        try:
            names = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
            require(names, f"{key}: {pattern} does not exist or matches no file. Check the path.")
            found = [file for path in map(Path, names) for file in (_folder_files(path) if path.is_dir() else [path])]
            for file in found:
                require(file.is_file(), f"{key}: {file} is not a regular file. Save its text to a file first.")
            require(any(file.stat().st_size for file in found), f"{key}: {pattern} is empty. Give files with text.")
        except OSError as error:
            raise UserError(f"{key}: cannot read {error.filename}: {error.strerror}. Check its permissions.") from error
        for file in found:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _identify(file: Path, options: FileOptions, cache: Path, quick: bool) -> Any:
    return [file_digest(file, cache, quick), asdict(options)]


@register("source", "text")
@dataclass
class TextSource(ShardedSource):
    kind = "text"

    train: str | list[str] | None = None
    valid: str | list[str] | None = None
    format: Format | None = None
    encoding: str = "utf-8"
    document: Literal["line", "paragraph", "file"] = "line"
    delimiter: str | None = None
    quotes: bool | None = None
    header: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("train", "valid"):
            given = getattr(self, key)
            require(all(_listed(given)), f"data.{key} holds an empty path. Give a file, a folder or a glob.")
            paths = [_absolute(pattern) for pattern in _listed(given)]
            setattr(self, key, paths[0] if isinstance(given, str) else paths or None)
        self.encoding, self.delimiter = checked_encoding(self.encoding), checked_delimiter(self.delimiter)

    @property
    def has_validation(self) -> bool:
        return self.valid is not None

    def describe(self, split: SplitName) -> str:
        return ", ".join(_listed(getattr(self, split)))

    def given_shards(self, split: SplitName, cache: Path) -> list[Shard]:
        patterns = _listed(getattr(self, split))
        require(patterns, "data=text has no training files. Set data.train=FILE, or data.valid=FILE to evaluate.")
        files = _find_files(patterns, f"data.{split}")
        if split == "train" and self.has_validation:
            files = self._without_validation(files)
        options = [self._options(file) for file in files]
        self._require_columns([file for file, chosen in zip(files, options, strict=True) if chosen.format == "txt"])
        return [
            Shard(partial(_identify, file, chosen, cache), partial(read_file, file, chosen))
            for file, chosen in zip(files, options, strict=True)
        ]

    def _options(self, file: Path) -> FileOptions:
        chosen = self.format or format_of(file.name)
        return FileOptions(chosen, self.columns, self.encoding, self.document, self.delimiter, self.quotes, self.header)

    def _require_columns(self, plain: list[Path]) -> None:
        """A table under an unknown suffix must not be read as plain text while its column goes unnoticed."""
        if not plain or (self.layout == "packed" and self.column is None):
            return
        named = [Path(pattern) for pattern in _listed(self.train) + _listed(self.valid)]
        names = [file.name for path in named for file in (_folder_files(path) if path.is_dir() else [path])]
        require(
            self.layout == "packed" and self.format is None and any(format_of(name) != "txt" for name in names),
            f"{plain[0]} is read as plain text, which has no columns. Set "
            f"{' and '.join(f'data.{option}' for option in self.columns.names)} to null, "
            "or name the file's format with data.format=jsonl, csv, tsv or parquet.",
        )

    def _without_validation(self, files: list[Path]) -> list[Path]:
        held = {file.resolve() for file in _find_files(_listed(self.valid), "data.valid")}
        kept = [file for file in files if file.resolve() not in held]
        if not kept:
            logger.warning("Every file of data.train is also in data.valid, so validation scores the training text")
        elif len(kept) < len(files):
            logger.info("Left out of training: %d of its files are also in data.valid", len(files) - len(kept))
        return kept or files
