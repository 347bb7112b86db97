"""What is wrong with a file or a record, in words that suit whichever command reads it."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ccdd.common.errors import UserError, first_line

logger = logging.getLogger(__name__)


class ReadError(UserError):
    """`cause` ends with a fix that needs no option. `options` maps each option that also helps to the words after it.

    The message names the options as `data=` has them.
    """

    def __init__(self, cause: str, **options: str) -> None:
        self.cause, self.options = cause, options
        super().__init__(self.worded({option: f"data.{option}" for option in options}))

    def worded(self, keys: Mapping[str, str]) -> str:
        """The message of a command that has these keys for the options. Those that it lacks are left out."""
        advice = [keys[option] + words for option, words in self.options.items() if option in keys]
        return f"{self.cause} Or set {', or '.join(advice)}." if advice else self.cause


class DamagedFile(ReadError):
    """Nothing more can be read from the file."""


class BadRecord(NamedTuple):
    """What a reader yields in place of a record that it cannot read."""

    error: ReadError
    number: int  # records before it in its file


@contextmanager
def advising(keys: Mapping[str, str]) -> Iterator[None]:
    """Word the readers' errors for a command that has these keys for their options."""
    try:
        yield
    except ReadError as error:
        raise UserError(error.worded(keys)) from error


def too_long(place: str, limit: int) -> ReadError:
    return ReadError(
        f"{place}: the record is longer than {limit} bytes. Break it into shorter ones.", max_record_bytes=" higher"
    )


def unreadable(path: Path, error: Exception, line: int | None = None) -> UserError:
    """The file system's errors may pass, so only those of a decompressor count as damage."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None):
        return UserError(f"Cannot read {path}: {first_line(error)}. Check the path and its permissions.")
    where = f" at line {line}" if line else ""
    return DamagedFile(f"{path} is damaged or cut off{where} ({first_line(error)}). Copy it again.")


@cache
def warn_once(message: str) -> None:
    """A command lists and opens its files several times."""
    logger.warning(message)
