"""The records of one file: plain text, JSON lines, CSV, TSV or Parquet."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from gzip import GzipFile
from pathlib import Path
from typing import IO, Any, Literal

from ccdd.common.errors import UserError, first_line, require
from ccdd.data.corpus import Anchor, Record
from ccdd.data.sources.columns import Columns
from ccdd.data.sources.delimited import read_delimited
from ccdd.data.sources.lines import Lines, open_bytes, too_long

Format = Literal["txt", "jsonl", "csv", "tsv", "parquet"]
SUFFIXES: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
}
PARQUET_BATCH_BYTES = 2**20


@dataclass(frozen=True)
class FileOptions:
    format: Format
    columns: Columns
    encoding: str
    document: Literal["line", "paragraph", "file"]
    delimiter: str | None
    quotes: bool | None
    header: bool


def checked_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError as error:
        raise UserError(f"data.encoding={name} is unknown. Use a name such as utf-8 or cp1252.") from error
    return name


def checked_delimiter(given: str | None) -> str | None:
    delimiter = "\t" if given in ("tab", "\\t") else given
    require(
        delimiter is None or (len(delimiter) == 1 and delimiter not in '"\r\n'),
        f"data.delimiter cannot be {delimiter!r}. Give the one character between fields, or 'tab'.",
    )
    return delimiter


def format_of(name: str) -> Format:
    return SUFFIXES.get(Path(name.lower().removesuffix(".gz")).suffix, "txt")


def read_file(path: Path, options: FileOptions, start: Anchor) -> Iterator[Record]:
    """The records from `start` on. Blank ones are left out."""
    columns = options.columns
    with open_bytes(path) as file:
        if not file.read(1):
            return
        file.seek(0)
        if options.format == "parquet" and isinstance(file, GzipFile):
            with tempfile.TemporaryFile() as unzipped:  # Parquet is read from its end, and gzip cannot seek back
                shutil.copyfileobj(file, unzipped)
                yield from read_parquet(unzipped, str(path), columns, start)
        elif options.format == "parquet":
            yield from read_parquet(file, str(path), columns, start)
        else:
            lines = Lines(file, path, options.encoding, columns.max_record_bytes)
            if options.format == "txt":
                yield from _plain(lines, options.document, start)
            elif options.format == "jsonl":
                yield from _json_lines(lines, columns, start)
            else:
                usual = "\t" if options.format == "tsv" else ","
                yield from read_delimited(
                    lines, columns, start, usual, options.delimiter, options.quotes, options.header
                )


def _plain(lines: Lines, document: str, start: Anchor) -> Iterator[Record]:
    lines.seek(start)
    number, anchor = start.number, start
    held: list[str] = []
    size = first = 0
    for line in lines:
        blank = not line.strip()
        if not blank or (held and document == "file"):
            first = first if held else lines.line
            held.append(line)
            size += len(line.encode())
            if size - line.endswith("\n") > lines.limit:
                raise too_long(lines.place(first), lines.limit)
        if held and (document == "line" or (blank and document == "paragraph")):
            yield Record("".join(held).rstrip("\n"), None, lines.place(first), number, anchor)
            held, size, number = [], 0, number + 1
            anchor = lines.anchor(number)
    while held and not held[-1].strip():
        held.pop()
    if held:
        yield Record("".join(held).rstrip("\n"), None, lines.place(first), number, anchor)


def _json_lines(lines: Lines, columns: Columns, start: Anchor) -> Iterator[Record]:
    lines.seek(start)
    number, anchor = start.number, start
    for line in lines:
        if not line.strip():
            continue
        if number == 0 and line.lstrip().startswith("["):
            yield from _json_list(line, lines, columns)
            return
        if record := _json_record(_parse(line, lines, lines.line), columns, lines.place(), number, anchor):
            yield record
        number += 1
        anchor = lines.anchor(number)


def _json_list(opening: str, lines: Lines, columns: Columns) -> Iterator[Record]:
    """A file that is one JSON list. It is parsed whole, so the limit on a record applies to all of it."""
    first, parts, size = lines.line, [opening], len(opening)
    for line in lines:
        parts.append(line)
        size += len(line)
        if size > lines.limit:
            raise UserError(
                f"{lines.path} is one JSON list, longer than data.max_record_bytes={lines.limit}. "
                "Write it with an object on each line, or raise that limit."
            )
    for number, item in enumerate(_parse("".join(parts), lines, first)):
        if record := _json_record(item, columns, f"{lines.path}, item {number + 1}", number, Anchor()):
            yield record


def _parse(text: str, lines: Lines, first: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise UserError(
            f"{lines.place(first + error.lineno - 1)} is not valid JSON: {error.msg}. Put one whole object on each "
            "line, or set data.format=txt to read the file as plain text."
        ) from error


def _json_record(item: Any, columns: Columns, place: str, number: int, anchor: Anchor) -> Record | None:
    if isinstance(item, str) and len(columns.names) == 1:
        return columns.record([item], place, number, anchor)
    if not isinstance(item, dict):
        raise UserError(f'{place} is not a JSON object. Write each record like {{"text": "..."}}.')
    values = list(item.values())
    return columns.record([values[index] for index in columns.find(list(item), place)], place, number, anchor)


def read_parquet(file: IO[bytes], name: str, columns: Columns, start: Anchor) -> Iterator[Record]:
    """An anchor's offset is a row group."""
    import pyarrow
    from pyarrow import parquet

    try:
        table = parquet.ParquetFile(file, buffer_size=PARQUET_BATCH_BYTES, pre_buffer=False)
        names = table.schema_arrow.names
        wanted = [names[index] for index in columns.find(names, name)]
        number = start.number
        for group in range(start.offset, table.num_row_groups):
            anchor, layout = Anchor(group, 0, number), table.metadata.row_group(group)
            chunks = (layout.column(index) for index in range(layout.num_columns))
            size = sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema in wanted)
            mean = size // max(1, layout.num_rows)
            if mean > columns.max_record_bytes + PARQUET_BATCH_BYTES:  # known without unpacking anything
                raise too_long(f"{name}, rows {number + 1} to {number + layout.num_rows}", columns.max_record_bytes)
            rows = max(1, min(1024, PARQUET_BATCH_BYTES // max(1, mean)))
            for batch in table.iter_batches(rows, [group], list(dict.fromkeys(wanted)), use_threads=False):
                for values in zip(*(batch.column(column).to_pylist() for column in wanted), strict=True):
                    if record := columns.record(values, f"{name}, row {number + 1}", number, anchor):
                        yield record
                    number += 1
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"{name} is damaged, cut off or not Parquet: {first_line(error)}\nCopy it again.") from error
