"""What is wrong with a file or a record, in words that suit whichever command reads it, and what is done then."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from ccdd.common.errors import UserError, first_line, require

logger = logging.getLogger(__name__)


class ReadError(UserError):
    """`cause` ends with a fix that needs no option. `options` maps each option that also helps to the words after it.

    The message names the options as `data=` has them. A reader yields one in place of a record that it cannot read.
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


@contextmanager
def advising(keys: Mapping[str, str]) -> Iterator[None]:
    """Word the readers' errors for a command that has these keys for their options."""
    try:
        yield
    except ReadError as error:
        raise UserError(error.worded(keys)) from error


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put the place before any error."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from error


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


class BadRecords:
    """Refuses the first, or else skips up to `limit`. Each is named and counted once, however often it is read."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self.messages: tuple[str, ...] = ()  # each names a record's place and fault

    def meet(self, error: UserError | str) -> None:
        if self.limit is None:
            what = "the rest of this file" if isinstance(error, DamagedFile) else "a few such records"
            raise UserError(f"{error}\ndata.bad_records=skip leaves out {what}. It may be added when a run is resumed.")
        require(
            len(self.messages) + (str(error) not in self.messages) <= self.limit,
            f"More than data.max_bad_records={self.limit} records are bad. The latest:\n{error}\n"
            "If the other records are read as they should be, raise data.max_bad_records.",
        )
        self.add([str(error)])

    def add(self, messages: Iterable[str]) -> None:
        """Count records that were skipped before a resume, or by another rank."""
        for message in messages:
            if message not in self.messages:
                self.messages += (message,)
                logger.warning("Skipped bad record %d (of at most %s): %s", len(self.messages), self.limit, message)
