"""A file of records, and the validation part that is cut from the end of a list of them."""

import logging
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

from ccdd.common.errors import UserError, require
from ccdd.common.storage import fingerprint
from ccdd.data.caching import remember, watching_files
from ccdd.data.corpus import Anchor, Record
from ccdd.data.sources.columns import Columns, DamagedFile, ReadError, Row
from ccdd.data.sources.lines import content_digest

logger = logging.getLogger(__name__)
RECORDS_TRIED = 100  # for the names of a file's columns, if its first records are bad
MOST_HELD_OUT = 10_000_000  # characters, when data.holdout is a share
SHORT_DOCUMENT = 1_000  # characters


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


class Cut(NamedTuple):
    """The first held-out character of a shard."""

    number: int
    character: int
    anchor: Anchor


class _TooSmall(UserError):
    """The text cannot be divided."""


def _length(record: Record) -> int:
    return len(record.text) + len(record.prompt or "")


@dataclass(frozen=True)
class Shard:
    name: Path | str  # a user's own file, or the address of a part of a hub data set
    # JSON values that follow its records: its content, then how that is read. Passed True, it may skim a large file.
    identify: Callable[[bool], Any]
    rows: Callable[[Columns, Anchor, bool], Iterator[Row | ReadError]]  # as `read_rows` gives them
    columns: Columns
    group: int = 0  # each group of shards gives held-out text, in proportion to its bytes
    nbytes: int = 1
    before: Cut | None = None  # where its training text ends
    after: Cut | None = None  # where its validation text starts
    on_bad_record: Callable[[UserError], None] = BadRecords().meet

    def identity(self, quick: bool = False) -> Any:
        return [self.identify(quick), self.before and self.before[:2], self.after and self.after[:2]]

    def content(self, whole: bool) -> str:
        """The same for the same file, however it is read, cut or compressed. Without `whole`, its start may do."""
        if isinstance(self.name, Path):
            return content_digest(self.name, whole)
        versions, _, part = self.identify(True)
        return fingerprint(versions, part)

    def overlaps(self, trained: "Shard") -> bool:
        """Whether both are the same file, and this held-out text begins before that training text ends."""
        ours, theirs = (set(shard.columns.names.values()) for shard in (self, trained))
        apart = self.after and trained.before and self.after[:2] >= trained.before[:2]
        other_columns = ours and theirs and ours.isdisjoint(theirs)
        return not (apart or other_columns or not self.nbytes) and self.content(True) == trained.content(True)

    def column_names(self) -> list[str]:
        rows = islice(self.rows(Columns({}, self.columns.max_record_bytes), Anchor(), True), RECORDS_TRIED)
        return next((list(row.values) for row in rows if isinstance(row, Row)), [])

    def read(self, start: Anchor | None = None, with_columns: bool = False) -> Iterator[Record]:
        columns, before, after = self.columns, self.before, self.after  # `after` is None once it has been reached
        names, found = None, {}
        for row in self.rows(columns, after.anchor if after else start or Anchor(), with_columns):
            try:
                if isinstance(row, ReadError):
                    raise row
                if row.values.keys() != names:
                    found, names = columns.find(list(row.values), row.place), row.values.keys()
                if (after and row.number < after.number) or (record := columns.record(row, found)) is None:
                    continue
            except UserError as error:
                if not after or isinstance(error, DamagedFile):
                    self.on_bad_record(error)
                continue
            record = record._replace(columns=row.named()) if with_columns else record
            if before and row.number >= before.number:
                if (text := record.text[: before.character]).strip():
                    yield record._replace(text=text)
                return
            yield record._replace(text=record.text[after.character :]) if after else record
            after = None

    def with_text(self) -> Iterator[Record]:
        """Without the chats whose replies are all empty, which give no row."""
        return (record for record in self.read() if record.chat is None or record.text.strip())

    @watching_files()
    def remember(self, cache: Path, key: Any, compute: Callable[[], Any]) -> Any:
        """What `compute` finds in this shard, kept for as long as its records stay the same."""
        return remember(cache / "shards", [self.identity(), key], compute)

    def survey(self, cache: Path) -> dict[str, Any]:
        """Its numbers of `documents` and `characters`, and what is wrong with each `bad` record."""
        found: dict[str, Any] = {"documents": 0, "characters": 0, "bad": []}

        def note(error: UserError) -> None:
            self.on_bad_record(error)
            found["bad"].append(str(error))

        def count() -> dict[str, Any]:
            for record in replace(self, on_bad_record=note).with_text():
                found["documents"] += 1
                found["characters"] += _length(record)
            return found

        return self.remember(cache, str(self.name), count)  # which the messages name


def _cut(shard: Shard, unit: str, kept: int, held: int, opens_corpus: bool, whole: bool) -> Cut:
    """Before the document that follows `kept` units, or inside it if giving it up whole would cost too much."""
    records = shard.with_text()
    record = next(records)
    while kept >= (size := _length(record) if unit == "characters" else 1):
        kept -= size
        record, opens_corpus = next(records), False
    if whole or unit == "documents":
        record = next(records, record) if opens_corpus else record
    elif opens_corpus or len(record.text) > max(held, SHORT_DOCUMENT):
        text = record.text
        kept = min(kept, len(text.rstrip()) - 1)
        window = max(0, kept - SHORT_DOCUMENT)
        spaces = [space.start() for space in re.finditer(r"(?<=\S)\s", text[window : kept + 1])]
        return Cut(record.number, window + spaces[-1] if spaces else kept, record.anchor)
    return Cut(record.number, 0, record.anchor)


def _cut_end(
    shards: list[Shard], amount: float, most: int, whole: bool, description: str, cache: Path
) -> tuple[list[Shard], list[Shard]]:
    """Shards are measured from the last backwards, and only as far as needed."""
    unit = "documents" if amount >= 1 else "characters"
    enough = amount + 1 if amount >= 1 else most / amount
    totals, documents = [0], 0  # the units in so many of the last shards
    while len(totals) <= len(shards) and totals[-1] < enough:
        size = shards[-len(totals)].survey(cache)
        totals.append(totals[-1] + size[unit])
        documents += size["documents"]
    if not (total := totals[-1]):
        raise _TooSmall(f"There is no text in {description}: it is empty. Give training data that holds text.")
    held = int(amount) if amount >= 1 else min(ceil(round(amount * total, 6)), most)
    if held >= total or (whole and documents == 1):
        raise _TooSmall(
            f"data.holdout={amount} would hold out all {total} {unit} of {description}. "
            "Lower data.holdout, add text, or give validation data of its own."
        )
    place = len(shards) - (back := bisect_left(totals, held, 1))
    shard, where = shards[place], (unit, totals[back] - held, held, totals[back] == total, whole)
    number, character, anchor = shard.remember(cache, where, partial(_cut, shard, *where))
    cut = Cut(number, character, Anchor(*anchor))
    return [*shards[:place], replace(shard, before=cut)], [replace(shard, after=cut), *shards[place + 1 :]]


def hold_out(
    shards: list[Shard], amount: float, whole: bool, description: str, cache: Path
) -> tuple[list[Shard], list[Shard]]:
    """Training and validation shards. The latter hold `amount` documents, or that share of the characters.

    Each group of shards that can be divided gives its end. With `whole`, no document is divided.
    """
    train, valid = [], []
    total, reached, counted = sum(shard.nbytes for shard in shards), 0, 0
    for _, members in groupby(shards, lambda shard: shard.group):
        group = kept = list(members)
        reached += (nbytes := sum(shard.nbytes for shard in group))
        count, most = max(1, round(amount * reached / total) - counted), ceil(MOST_HELD_OUT * nbytes / total)
        with suppress(_TooSmall):
            kept, held = _cut_end(group, amount if amount < 1 else count, most, whole, description, cache)
            valid += held
            counted += count
        train += kept
    return (train, valid) if valid else _cut_end(shards, amount, MOST_HELD_OUT, whole, description, cache)
