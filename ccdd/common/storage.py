"""Files that are whole or absent, and the keys that caches are stored under."""

import hashlib
import json
import logging
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO, Any

log = logging.getLogger(__name__)


def cache_root(chosen: str | None = None) -> Path:
    """The `cache_dir` option, else $CCDD_CACHE, else the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "ccdd"
    return Path(chosen or os.environ.get("CCDD_CACHE") or default).expanduser().absolute()


def fingerprint(*values: Any) -> str:
    """A short, stable key for JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, and replace it only once every byte is on disk. Of several writers, the last one wins."""
    partial = path.with_name(f".{path.name[:48]}.{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Delete what killed writers left in `folder`. The caller must be its only writer."""
    for file in folder.glob(".*.partial"):
        with suppress(OSError):  # it is another user's
            file.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def read_json(path: Path) -> Any:
    """None if the file is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def remembered(path: Path, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The JSON object in `path`. If it is missing or damaged, it is computed and stored first."""
    if (values := read_json(path)) is None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, json.dumps(values := compute()))
    return values


def set_aside(path: Path) -> Path | None:
    """Rename an existing `name.ext` to the first free `name.N.ext`, and return that."""
    if not path.exists():
        return None
    names = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))


def fresh_path(path: Path) -> Path:
    """`path`, ready to be written. What an earlier command left there is kept under a numbered name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if earlier := set_aside(path):
        log.info(f"Kept the earlier {path.name} as {earlier}.")
    return path


def human_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
