"""Work that is done once, however many processes ask for it."""

import errno
import functools
import hashlib
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ccdd.common.errors import UserError, explained, require
from ccdd.common.locks import file_lock
from ccdd.common.storage import fingerprint, read_json

FORMAT_VERSION = 2  # part of every cache key. Raise it when a file is to be read or tokenized differently
LARGE_FILE = 64 * 2**20
TIMESTAMP_SECONDS = 2  # the coarsest clock of a file system: a younger file can change again and keep its times
CHECK_THE_PATH = "Check the path and its permissions."

Version = tuple[int, int, int]  # a file's size and the times of its last changes, which tell its states apart
_watched: ContextVar[dict[Path, Version] | None] = ContextVar("watched files", default=None)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Be the only process that writes `path`. A cache that cannot be written is the user's to fix."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with file_lock(path.with_name(f".{path.name}.lock")):
            yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise UserError(
                f"The disk is full: cannot write to {path.parent}. Free some space, set cache_dir to a larger disk, "
                "or train with data.streaming=true."
            ) from error
        raise UserError(f"Cannot write to {path.parent}: {error}. Set cache_dir to a writable folder.") from error


def with_checksum(values: dict[str, Any]) -> str:
    return json.dumps({**values, "checksum": fingerprint(values)}, indent=1)


def read_checked(path: Path) -> dict[str, Any] | None:
    """What `with_checksum` was given, unless the file is missing or any part of it is damaged."""
    stored = read_json(path)
    return stored if isinstance(stored, dict) and stored.pop("checksum", None) == fingerprint(stored) else None


def remember(folder: Path, key: Any, compute: Callable[[], Any]) -> Any:
    """The JSON value that `compute` gave for this key. It is computed again if its file is damaged."""
    path = folder / f"{fingerprint(FORMAT_VERSION, key)}.json"
    if (stored := read_checked(path)) is None:
        with locked(path):
            if (stored := read_checked(path)) is None:
                stored = {"value": json.loads(json.dumps(compute()))}
                require_unchanged_files()
                path.write_text(with_checksum(stored))  # in place, so a kill leaves no temporary file behind
    return stored["value"]


def _version(path: Path) -> Version:
    with explained(f"Cannot read {path}", CHECK_THE_PATH, OSError):
        status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def watching_files() -> Iterator[None]:
    """Nothing is cached inside this block if a file has changed since `file_digest` was asked for it inside."""
    outer = _watched.get()
    files: dict[Path, Version] = {}
    token = _watched.set(files)
    try:
        yield
    finally:
        _watched.reset(token)
        if outer is not None:
            outer.update({path: version for path, version in files.items() if path not in outer})


def require_unchanged_files() -> None:
    """Call between reading files and storing the result under their hashes."""
    for path, version in (_watched.get() or {}).items():
        require(
            _version(path) == version,
            f"{path} changed while it was being read, so what was read of it is not kept.\n"
            "Wait until it has been written, then repeat the command.",
        )


def file_digest(path: Path, cache: Path, quick: bool = False) -> str:
    """A hash of a file's bytes, made once in a process. That of a large file is kept in the cache until it is modified.

    With `quick`, a large file is known by its size and its ends.
    """
    path = path.absolute()
    size, _, changed_ns = version = _version(path)
    if (watched := _watched.get()) is not None:
        watched.setdefault(path, version)
    ends_only = quick and size >= LARGE_FILE
    if abs(time.time() - changed_ns / 1e9) < TIMESTAMP_SECONDS:
        return _hash(path, ends_only)
    return _digest_of_version(path, version, cache, ends_only)


@functools.cache
def _digest_of_version(path: Path, version: Version, cache: Path, ends_only: bool) -> str:
    if ends_only or version[0] < LARGE_FILE:
        return _hash(path, ends_only)
    return str(remember(cache / "digests", [str(path), *version], lambda: _hash(path, False)))


def _hash(path: Path, ends_only: bool) -> str:
    with explained(f"Cannot read {path}", CHECK_THE_PATH, OSError), path.open("rb") as file:
        if not ends_only:
            return hashlib.file_digest(file, "sha256").hexdigest()
        head = file.read(2**20)
        size = file.seek(-(2**20), 2) + 2**20
        return f"{size}:{hashlib.sha256(head + file.read()).hexdigest()}"
