"""From paths, folders and globs to the files that hold data, and the options with which any command reads one."""

import glob
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import filterfalse
from pathlib import Path
from typing import Literal

from ccdd.common.errors import explained, require, warn_once
from ccdd.data.sources.columns import ReadError

Format = Literal["txt", "jsonl", "csv", "tsv", "parquet", "arrow"]
Document = Literal["line", "paragraph", "file"]
SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".csv": "csv",
    ".tsv": "tsv",
    ".arrow": "arrow",
}
COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
AS_TYPED = {",": "comma", ";": "semicolon", "\t": "tab", "|": "pipe"}  # names that need no quotes in a command
WILDCARD = re.compile(r"[*?[]")
NOT_DATA = re.compile(
    r"""
    \..* | __MACOSX | _SUCCESS | (readme|licen[cs]e)(\.(md|txt|rst))?
    | .*\.(bak|backup|old|orig|swp|tmp)\d* | .*~ | \#.*\# | ~\$.* # editors' backups and lock files
    | .*\.(part|partial|crdownload|download|incomplete|lock)      # unfinished downloads
    | .*\.(crc|md5|sha1|sha256|sha512) | (md5|sha\d+)sums?(\.txt)?
    | desktop\.ini | thumbs\.db | .*:zone\.identifier | __pycache__
    | dataset_(infos?|dict)\.json | cache-\w+\.arrow | _(common_)?metadata
    """,
    re.IGNORECASE | re.VERBOSE,
)
MOST_NAMED = 10
LFS_POINTER = re.compile(rb"(\xef\xbb\xbf)?version https://\S+/spec/v1\s+(ext-.*\s+)*oid sha256:")
POINTER_BYTES = 1024  # the most that one has


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    encoding: str = "utf-8"  # of files without a byte-order mark; cp1252 is Windows-1252
    # csv and tsv: one character, or tab, comma, semicolon or pipe; null takes the one that gives the wanted columns
    delimiter: str | None = None
    quotes: bool | None = None  # whether quotes enclose fields; null is true for csv and false for tsv
    header: bool = True  # false names the columns 1, 2 and so on


@dataclass(frozen=True, kw_only=True)
class FileOptions(TableOptions):
    format: Format | None = None
    document: Document | None = None


def suffix_of(path: Path) -> str:
    """In lower case, and before that of any compression."""
    path = Path(path.name.lower())
    return Path(path.stem).suffix if path.suffix in COMPRESSED else path.suffix


def file_options(settings: object, path: Path) -> FileOptions:
    """Those that a source or a task has among its settings, checked, and with the format of this file."""
    given = FileOptions(**{one.name: getattr(settings, one.name, one.default) for one in fields(FileOptions)})  # type: ignore[arg-type]
    try:
        "a".encode(given.encoding)
    except LookupError as error:
        cause = f"The encoding {given.encoding!r} is unknown. Leave it out."
        raise ReadError(cause, encoding="=cp1252 or the like") from error
    by_name = {name: delimiter for delimiter, name in AS_TYPED.items()} | {"\\t": "\t"}
    delimiter = by_name.get(given.delimiter or "", given.delimiter)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        advice = f" to one character, or {', '.join(AS_TYPED.values())}"
        raise ReadError(f"The delimiter cannot be {given.delimiter!r}. Leave it out.", delimiter=advice)
    chosen = given.format or SUFFIXES.get(suffix_of(path), "txt")
    document = given.document or (None if chosen == "txt" and given.format is None else "line")
    return replace(given, format=chosen, delimiter=delimiter, document=document)


def absolute(pattern: str) -> str:
    pattern = os.path.expanduser(pattern)
    if WILDCARD.search(pattern) and not os.path.exists(pattern):
        return os.path.normpath(os.path.join(glob.escape(os.getcwd()), pattern))
    return os.path.abspath(pattern)


def named(files: Sequence[Path]) -> str:
    more = f" and {len(files) - MOST_NAMED} more" if len(files) > MOST_NAMED else ""
    return ", ".join(file.name for file in files[:MOST_NAMED]) + more


def _is_data(path: Path) -> bool:
    return not saved_splits(path.parent) if path.name == "state.json" else not NOT_DATA.fullmatch(path.name)


def refuse_pointer(path: Path, unpacked: bytes = b"") -> None:
    """`unpacked` is the start of its content, if that has been read: a pointer may have been compressed."""
    require(
        not LFS_POINTER.match(unpacked or (path.read_bytes() if path.stat().st_size <= POINTER_BYTES else b"")),
        f"{path} is a Git LFS pointer, which stands for a file that was not downloaded. "
        "Run `git lfs pull` in its repository, or download the file itself.",
    )


def saved_splits(folder: Path) -> dict[str, list[Path]]:
    """The files of each split, if `save_to_disk` of `datasets` wrote the folder. A lone data set is "train"."""
    with explained(f"{folder} is from save_to_disk, but is not whole", "Copy it again."):
        if (index := folder / "dataset_dict.json").is_file():
            return {name: saved_splits(folder / name)["train"] for name in json.loads(index.read_bytes())["splits"]}
        if (index := folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
            return {"train": [folder / file["filename"] for file in json.loads(index.read_bytes())["_data_files"]]}
    return {}


def files_under(path: Path, left_out: list[Path]) -> list[Path]:
    """A file itself, or those of a folder in name order. What is not data is appended to `left_out`."""
    if not path.is_dir():
        return [path]
    if splits := saved_splits(path):
        require(
            len(splits) == 1,
            f"{path} is from save_to_disk, and has the splits {', '.join(splits)}. Give the folder of one, such as "
            f"{path / next(iter(splits))}, or use data=hub data.name={path}.",
        )
        return next(iter(splits.values()))
    left_out += filterfalse(_is_data, entries := sorted(path.iterdir()))
    return [file for entry in filter(_is_data, entries) for file in files_under(entry, left_out)]


def has_tables(patterns: list[str]) -> bool:
    """By the suffix of a path or a glob, or those of a folder's files."""
    return any(suffix_of(file) in SUFFIXES for pattern in patterns for file in files_under(Path(pattern), []))


def _files_of(pattern: str, key: str) -> list[Path]:
    paths = [Path(pattern)] if os.path.exists(pattern) else list(map(Path, sorted(glob.glob(pattern, recursive=True))))
    require(paths, f"{key}: {pattern} does not exist or matches no file. Check the path.")
    left_out = list(filterfalse(_is_data, paths)) if any(map(_is_data, paths)) else []  # *.bak asks for them
    files = [file for path in paths if path not in left_out for file in files_under(path, left_out)]
    if left_out:
        warn_once(f"{key}: left out of {pattern}, as not data: {named(left_out)}. To read one, list it by its path.")
    return files


def find_files(patterns: list[str], key: str) -> dict[Path, int]:
    """Each file once, with the number of its pattern: in the order given, and by name within each pattern.

    `key` is the option that gave them.
    """
    files: dict[Path, tuple[Path, int]] = {}
    for number, pattern in enumerate(map(absolute, patterns)):
        with explained(f"{key}: cannot read {pattern}", "Check its permissions.", OSError):
            found = _files_of(pattern, key)
            for file in found:
                require(file.is_file(), f"{key}: {file} is not a regular file. Save its text to a file first.")
                refuse_pointer(file)
            require(any(file.stat().st_size for file in found), f"{key}: {pattern} is empty. Give files with text.")
        if again := [file for file in found if file.resolve() in files]:
            require(len(again) < len(found), f"{key} lists {pattern} twice, or within an earlier path. List it once.")
            warn_once(f"{key}: {pattern} also matches {named(again)}, which is read only once.")
        for file in found:
            files.setdefault(file.resolve(), (file, number))
    return dict(files.values())
