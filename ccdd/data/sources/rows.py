"""Whole rows of a small table, for the evaluation tasks: from a file in any form that `data=text` reads, or the hub."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ccdd.common.errors import UserError, first_line, require
from ccdd.data.corpus import Anchor, Record
from ccdd.data.sources.columns import Columns, listed
from ccdd.data.sources.errors import advising
from ccdd.data.sources.readers import FileOptions, checked_delimiter, checked_encoding, format_of, read_whole

MAX_BYTES = 2**28  # of a row, or of a file that is one JSON list


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """The options of a task that reads a table. They mean what those of `data=text` do."""

    encoding: str = "utf-8"
    delimiter: str | None = None
    quotes: bool | None = None
    header: bool = True


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    place: str

    def find(self, *names: str) -> Any:
        """The value under the first of these names that the row has, else None. Case and outer spaces do not count."""
        loose = {key.strip().lower(): value for key, value in self.values.items()}
        found = (self.values.get(name, loose.get(name.lower())) for name in names)
        return next((value for value in found if value is not None), None)

    def get(self, *names: str) -> Any:
        value, columns = self.find(*names), listed(list(self.values))
        require(value is not None, f"{self.place} has no value for {names[0]!r}. Its columns are: {columns}.")
        return value

    def written(self, *names: str) -> str:
        """The text exactly as the file has it, as a prompt must reach the model."""
        value = self.get(*names)
        require(
            isinstance(value, str | int | float),
            f"{self.place}: {names[0]!r} holds a {type(value).__name__}, not text.",
        )
        if isinstance(value, float):
            require(math.isfinite(value), f"{self.place}: {names[0]!r} is {value}. Fill it in, or drop the row.")
            value = int(value) if value.is_integer() else value
        require(str(value).strip(), f"{self.place}: {names[0]!r} is empty. Fill it in, or drop the row.")
        return str(value)

    def text(self, *names: str) -> str:
        """The text in Unicode's composed form and without outer whitespace, so that labels and answers compare."""
        return unicodedata.normalize("NFC", self.written(*names)).replace("\r\n", "\n").strip()


@dataclass(frozen=True)
class _EveryColumn(Columns):
    """`names` only helps to tell the delimiter."""

    found: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)

    def find(self, available: Sequence[str], place: str) -> list[int]:
        for name in self.names.values():
            require(list(available).count(name) < 2, f"{place} has several columns named {name!r}. Rename all but one.")
        self.found[:] = available
        return list(range(len(available)))

    def record(self, values: Sequence[Any], place: str, number: int, anchor: Anchor) -> Record | None:
        require(len(values) == len(self.found), f"{place} is not a JSON object.")
        self.rows.append(Row(dict(zip(self.found, values, strict=True)), place))
        return None


def file_rows(location: str | Path, expected: Sequence[str], options: TableOptions) -> list[Row]:
    """A line of plain text is a row with the one column `text`."""
    path, columns = Path(location).expanduser(), _EveryColumn({name: name for name in expected}, MAX_BYTES)
    require(path.is_file(), f"There is no file {path}.")
    with advising({option: f"task.{option}" for option in vars(TableOptions())}):
        encoding, delimiter = checked_encoding(options.encoding), checked_delimiter(options.delimiter)
        chosen = FileOptions(format_of(path.name), columns, encoding, "line", delimiter, options.quotes, options.header)
        lines = [Row({"text": record.text}, record.place) for record in read_whole(path, chosen)]
    require(lines or columns.rows, f"{path} holds no rows.")
    return lines or columns.rows


def hub_rows(name: str, config: str | None, split: str, fix: str) -> list[Row]:
    """`name` is a hub id, or a folder in the hub's layout."""
    from datasets import load_dataset

    try:
        rows = load_dataset(name, config, split=split).to_list()
    except Exception as error:  # the hub, HTTP and parser errors share no base class
        raise UserError(f"Cannot read the data set {name}: {first_line(error)}\n{fix}") from error
    return [Row(row, f"{name}, {split} row {number}") for number, row in enumerate(rows, 1)]
