"""`data.bad_records`: stopping at a record that cannot be read, or skipping it."""

import logging
from collections.abc import Iterable
from typing import NoReturn

from ccdd.common.errors import UserError, require
from ccdd.data.sources.errors import DamagedFile, ReadError

logger = logging.getLogger(__name__)


def refuse(error: ReadError) -> NoReturn:
    what = "leaves out the rest of this file" if isinstance(error, DamagedFile) else "leaves out a few such records"
    raise UserError(f"{error}\ndata.bad_records=skip {what}. It may be added when a run is resumed.") from error


class SkippedRecords:
    """The bad records that were met. Each is named and counted once, however often its file is read."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.messages: tuple[str, ...] = ()  # each names a record's place and fault
        self._known: set[str] = set()

    def skip(self, error: ReadError | str) -> None:
        message = str(error)
        require(
            len(self._known) + (message not in self._known) <= self.limit,
            f"More than data.max_bad_records={self.limit} records are bad. The latest:\n{message}\n"
            "If the other records are read as they should be, raise data.max_bad_records.",
        )
        self.add([message])

    def add(self, messages: Iterable[str]) -> None:
        """Count records that were skipped before a resume, or by another rank."""
        for message in messages:
            if message not in self._known:
                self._known.add(message)
                self.messages += (message,)
                logger.warning("Skipped bad record %d (of at most %d): %s", len(self._known), self.limit, message)
