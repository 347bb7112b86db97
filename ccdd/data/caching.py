"""Work that is done once, however many processes ask for it."""

import errno
import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ccdd.common.errors import UserError
from ccdd.common.locks import file_lock
from ccdd.common.storage import fingerprint, write_text

FORMAT_VERSION = 1  # raise it whenever the same input would be read, packed or stored differently
LARGE_FILE = 64 * 2**20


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


def read_json(path: Path) -> Any:
    """None if the file is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def remember(folder: Path, key: Any, compute: Callable[[], Any]) -> Any:
    """The JSON value that `compute` gave for this key."""
    path = folder / f"{fingerprint(FORMAT_VERSION, key)}.json"
    if (value := read_json(path)) is None:
        with locked(path):
            if (value := read_json(path)) is None:
                text = json.dumps(compute())
                write_text(path, text)
                value = json.loads(text)
    return value


def file_digest(path: Path, cache: Path, quick: bool = False) -> str:
    """A hash of a file's bytes. Large files are hashed once for each modification, or at their ends if `quick`."""

    def compute() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    try:
        status = path.stat()
        with path.open("rb") as file:
            if status.st_size < LARGE_FILE:
                return compute()
            if quick:
                head = file.read(2**20)
                file.seek(-(2**20), 2)
                return f"{status.st_size}:{hashlib.sha256(head + file.read()).hexdigest()}"
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    version = [str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return str(remember(cache / "digests", version, compute))
