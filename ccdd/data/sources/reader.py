"""The one reader. It yields a dictionary for each record of plain text, JSON, CSV, TSV, Parquet or Arrow.

A corpus is read record by record from any anchor. Prompts and the tables of the evaluation tasks are read whole.
"""

import csv
import io
import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

from ccdd.common.errors import UserError, explained, first_line, require, warn_once
from ccdd.data.corpus import Anchor
from ccdd.data.sources.columns import Columns, DamagedFile, ReadError, Row, column_named, listed, too_long
from ccdd.data.sources.files import AS_TYPED, FileOptions, TableOptions, file_options, find_files, saved_splits
from ccdd.data.sources.lines import Lines, decompressing, open_bytes, read_head, read_plain

BATCH_BYTES = 2**20
ARROW_FILE = b"ARROW1\0\0"  # a stream follows it
# Python refuses to convert an integer of thousands of digits, and all that we do with one is write it out.
JSON = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) < 640 else digits)
DELIMITERS = "".join(AS_TYPED)
ESCAPED_FIELD = re.compile(r'"[^"]*(""[^"]*)+"')
DELIMITER = " to the character between fields"
QUOTES = "=true if quotes enclose fields, and to false if they are part of the text"
PROMPT_NAMES = ("text", "prompt", "question")


def read_rows(
    path: Path, options: FileOptions, columns: Columns, start: Anchor, every: bool = False
) -> Iterator[Row | ReadError]:
    """The records from `start` on. What follows any damage counts as one bad record.

    Without `every`, a row of Parquet or Arrow has only the columns that are wanted.
    """
    try:
        head = read_head(path)
        with open_bytes(path) as (file, compressed), ExitStack() as stack:
            if options.format in ("txt", "jsonl", "csv", "tsv"):
                lines = Lines(file, compressed, path, head, options.encoding, columns.max_record_bytes)
                read = {"txt": read_plain, "jsonl": _read_json}.get(options.format, _read_delimited)
                yield from read(lines, options, columns, start)
            elif head:
                if compressed:  # Parquet is read from its end, and a decompressor cannot seek back
                    with decompressing(path):
                        shutil.copyfileobj(file, unpacked := stack.enter_context(tempfile.TemporaryFile()))
                    file = unpacked
                with decompressing(path, OSError):  # also how Arrow reports a damaged page
                    yield from read_binary(file, str(path), str(options.format), columns, start, every)
    except DamagedFile as error:
        yield error


def _read_json(lines: Lines, options: FileOptions, columns: Columns, start: Anchor) -> Iterator[Row | ReadError]:
    lines.seek(start)
    for line in filter(str.strip, lines):
        if lines.number == 0 and line.lstrip().startswith("["):
            yield from _json_list(line, lines, columns)
            return
        try:
            yield lines.record(_json_object(_parse(line, lines, lines.line), columns, lines.place()))
        except ReadError as error:
            yield lines.record(error)
        lines.between_records()


def _json_list(opening: str, lines: Lines, columns: Columns) -> Iterator[Row | ReadError]:
    """A file that is one JSON list. It is parsed whole, so the limit on a record applies to all of it."""
    first, text = lines.line, io.StringIO()
    for line in chain([opening], lines):
        text.write(line)
        if text.tell() > lines.limit:
            cause = f"{lines.path} is one JSON list, longer than {lines.limit} bytes. Write an object on each line."
            raise ReadError(cause, max_record_bytes=" higher")
    for number, item in enumerate(_parse(text.getvalue(), lines, first)):
        found = _json_object(item, columns, place := f"{lines.path}, item {number + 1}")
        yield Row(found, place, number) if isinstance(found, dict) else found


def _parse(text: str, lines: Lines, first: int) -> Any:
    if fault := lines.take_error():
        raise fault
    try:
        return JSON.decode(text.rstrip())
    except json.JSONDecodeError as error:
        raise ReadError(
            f"{lines.place(first + error.lineno - 1)} is not valid JSON: {error.msg.removesuffix(' at')} at column "
            f"{error.colno}. Put one whole object on each line.",
            format="=txt to read the file as plain text",
        ) from error
    except RecursionError:
        raise ReadError(f"{lines.place(first)} is nested too deeply to be read. Remove its deepest field.") from None


def _json_object(item: Any, columns: Columns, place: str) -> dict[str, Any] | ReadError:
    item = {columns.bare: item} if isinstance(item, str) and columns.bare else item
    if isinstance(item, dict):
        return item
    return ReadError(f"{place} is not a JSON object. Write each record like {columns.example}.")


def _may_be_quoted(row: list[str], wanted: list[int], first_row: bool) -> bool:
    """Whether a spreadsheet or pandas would have written this row of a file whose quotes are taken as text."""
    values = [row[index] for index in wanted]
    opened = [value.replace('""', "") for value in values if value.startswith('"')]
    spans_lines = len(row) == 1 and any(value.count('"') == 1 for value in opened)  # else the widths would differ
    all_enclosed = first_row and any(value.count('"') == 2 and value.endswith('"') for value in opened)
    return any(map(ESCAPED_FIELD.fullmatch, values)) or spans_lines or all_enclosed


def _csv_rows(lines: Lines, first: str, **dialect: Any) -> Iterator[tuple[list[str] | ReadError, range]]:
    """Each row with its first line. One that never ends also has the further lines, which may have been good rows."""
    waiting, limit, size = [first], lines.limit, 0

    def next_line() -> str:
        nonlocal size
        line = waiting.pop() if waiting else next(lines)
        if (size := size + len(line)) > limit + 1:
            raise csv.Error
        return line

    csv.field_size_limit(max(csv.field_size_limit(), min(limit, 2**31 - 1)))
    reader = csv.reader(iter(next_line, None), strict=True, **dialect)  # unlike a generator, iter outlives an error
    while True:
        begins, size = lines.line + 1 - len(waiting), 0
        try:
            if (row := next(reader, None)) is None:
                return
            yield lines.take_error() or row, range(begins, begins + 1)
        except csv.Error as error:
            cause = f"is not a valid row: {error}. Close its quotes, and double those inside a field."
            fault = ReadError(f"{lines.place(begins)} {cause}", quotes="=false if quotes are part of the text")
            if size > limit + 1:
                cause = f"the row is longer than {limit} bytes. Look for a quote that is never closed."
                fault = ReadError(f"{lines.place(begins)}: {cause}", max_record_bytes=" higher")
            yield lines.take_error() or fault, range(begins, lines.line + 1)


def _names(top: list[str], header: bool) -> list[str]:
    return top if header else [str(number + 1) for number in range(len(top))]


def _delimiter(first: str, usual: str, header: bool, columns: Columns, lines: Lines) -> str:
    """The one under which the first row has the wanted columns. `usual` is the one that the suffix suggests."""

    def fits(mark: str) -> bool:
        try:
            columns.find(_names(next(csv.reader([first], delimiter=mark, skipinitialspace=True)), header), "")
        except (ReadError, csv.Error):
            return False
        return True

    found = [mark for mark in DELIMITERS if mark in re.sub('"[^"]*"', "", first)]
    choices = found if header and found else list(dict.fromkeys([*found, usual]))
    choices = list(filter(fits, choices)) or choices
    if usual in choices and usual in found and (header or usual == "\t"):
        return usual
    if len(choices) > 1:
        one, other = (AS_TYPED[mark] for mark in sorted(choices, key=usual.__eq__)[:2])
        cause = f"The fields of {lines.path} may be separated by {one}s or by {other}s. Save it with a header."
        raise ReadError(cause, delimiter=f"={one} (or {other})")
    return choices[0]


def _read_delimited(lines: Lines, options: FileOptions, columns: Columns, start: Anchor) -> Iterator[Row | ReadError]:
    usual = "\t" if options.format == "tsv" else ","
    delimiter, quotes, header = options.delimiter, options.quotes, options.header
    first = next((line for line in lines if line.strip(DELIMITERS + " \n")), "")
    if declared := re.fullmatch(r'"?sep=(.)"?\n', first):  # Excel's way to name the delimiter
        first, delimiter = next(lines, ""), delimiter or declared[1]
    if not first.strip():
        return
    delimiter = delimiter or _delimiter(first, usual, header, columns, lines)
    quoted = quotes if quotes is not None else usual != "\t" or delimiter != "\t" or (header and '"' in first)
    later = first.split(delimiter)[1:]
    spaced = (header or quoted) and {field[:1] for field in later} == {" "}
    rows = _csv_rows(lines, first, delimiter=delimiter, quotechar='"' if quoted else None, skipinitialspace=spaced)
    top, _ = opening = next(rows)
    if isinstance(top, ReadError):
        raise top
    names = _names(top, header)
    wanted = [names.index(name) for name in _wanted(names, columns, lines, header).values()]

    lines.seek(start)
    inside_quotes = False
    for row, (begins, *swallowed) in rows if header or start.number else chain([opening], rows):
        if isinstance(row, ReadError):
            yield lines.record(row)
            yield from (ReadError(f"{lines.place(one)} is part of the bad row of line {begins}.") for one in swallowed)
        elif not "".join(row).strip() or (header and len(top) > 1 and row == top):
            lines.number += 1  # blank, or the header again where files were joined end to end
        elif len(row) != len(top):
            cause = (
                f"{lines.place(begins)} has {len(row)} fields, but the first row has {len(top)}. Put quotes around "
                f"fields that hold {delimiter!r} or a line break, and delete any title above the table."
            )
            yield lines.record(ReadError(cause, delimiter=DELIMITER, **({} if quoted else {"quotes": "=true"})))
        elif quotes is None and not quoted and (inside_quotes or _may_be_quoted(row, wanted, row is top)):
            inside_quotes ^= len(row) == 1 and row[0].count('"') % 2 == 1  # a skipped field takes all its lines
            cause = f"{lines.place(begins)} has a field in quotes, which may or may not be text. Save the table as CSV."
            yield lines.record(ReadError(cause, quotes=QUOTES))
        else:
            yield lines.record(dict(zip(names, row, strict=True)), begins)
        if not inside_quotes:
            lines.between_records()


def _wanted(names: list[str], columns: Columns, lines: Lines, header: bool) -> dict[str, str]:
    try:
        return columns.find(names, str(lines.path))
    except ReadError as error:
        cause = f"{lines.path} has no header, so its columns are named 1 to {len(names)}. Give it one."
        if header:
            cause = f"{error.cause} The first row must name the columns, so delete any title above them."
            error.options["header"] = "=false if none does, and count them from 1"
        raise ReadError(cause, **error.options, delimiter=DELIMITER) from error


def read_binary(
    file: IO[bytes], name: str, kind: str, columns: Columns, start: Anchor, every: bool
) -> Iterator[Row | ReadError]:
    """`kind` is "parquet", where an anchor's offset is a row group, or "arrow", whose only anchor is its start."""
    import pyarrow

    try:
        yield from (_parquet if kind == "parquet" else _arrow)(file, name, columns, start, every)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        cause = f"{name} is damaged, cut off or not {kind.title()}: {first_line(error)}\nCopy it again."
        raise DamagedFile(cause) from error


def _arrow(file: IO[bytes], name: str, columns: Columns, start: Anchor, every: bool) -> Iterator[Row | ReadError]:
    from pyarrow import ipc

    file.seek(0)
    file.seek(len(ARROW_FILE) if file.read(len(ARROW_FILE)) == ARROW_FILE else 0)
    stream = ipc.open_stream(file)
    wanted = list(set(columns.find(stream.schema.names, name).values()))
    rows = (values for batch in stream for values in (batch if every else batch.select(wanted)).to_pylist())
    return (Row(values, f"{name}, row {number + 1}", number) for number, values in enumerate(rows))


def _parquet(file: IO[bytes], name: str, columns: Columns, start: Anchor, every: bool) -> Iterator[Row | ReadError]:
    from pyarrow import parquet

    table = parquet.ParquetFile(file, buffer_size=BATCH_BYTES, pre_buffer=False)
    wanted, end = list(set(columns.find(table.schema_arrow.names, name).values())), start.number
    for group in range(start.offset, table.num_row_groups):
        anchor, layout = Anchor(group, 0, end), table.metadata.row_group(group)
        numbers = range(end, end := end + layout.num_rows)
        chunks = (layout.column(index) for index in range(layout.num_columns))
        size = sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema in wanted)
        if size // max(1, layout.num_rows) > columns.max_record_bytes + BATCH_BYTES:  # known without unpacking anything
            for number in numbers:
                yield too_long(f"{name}, row {number + 1} or another of its row group", columns.max_record_bytes)
            continue
        rows = BATCH_BYTES * layout.num_rows // max(1, layout.total_byte_size if every else size)
        batches = table.iter_batches(max(1, min(1024, rows)), [group], None if every else wanted, use_threads=False)
        for number, values in enumerate((values for batch in batches for values in batch.to_pylist()), anchor.number):
            yield Row(values, f"{name}, row {number + 1}", number, anchor)


@contextmanager
def advising(keys: Mapping[str, str]) -> Iterator[None]:
    """Word the readers' errors for a command that has these keys for their options."""
    try:
        yield
    except ReadError as error:
        raise UserError(error.worded(keys)) from error


def read_whole(path: Path, options: FileOptions, columns: Columns) -> Iterator[Row]:
    """Every column of a file of which no record may be missed."""
    for row in read_rows(path, options, columns, Anchor(), every=True):
        if isinstance(row, ReadError):
            raise row
        yield row


class Prompt(NamedTuple):
    text: str  # exactly as it is written
    columns: dict[str, Any]  # the others of its row, as JSON values


class _PromptColumn(Columns):
    """The first of `PROMPT_NAMES` that a table has."""

    def find(self, available: Sequence[str], place: str) -> dict[str, str]:
        present = [found for name in PROMPT_NAMES if (found := column_named([name], available, place))]
        if not present:
            raise ReadError(f"{place} has no column 'prompt'. It has: {listed(available)}. Give one of them that name.")
        if len(present) > 1:
            warn_once(f"A table has the columns {listed(present)}. Its texts are taken from {present[0]!r}.")
        return {"column": present[0]}


class _EveryColumn(Columns):
    def find(self, available: Sequence[str], place: str) -> dict[str, str]:
        super().find(available, place)
        return {name: name for name in available}


def read_prompts(location: str, encoding: str = "utf-8", key: str = "prompt_file") -> list[Prompt]:
    """From a file, a folder or a glob, which the option `key` gave. Blank prompts are left out."""
    column, prompts = _PromptColumn({}), []
    with advising({"encoding": "encoding"}):
        for file in find_files([location], key):
            for row in read_whole(file, file_options(TableOptions(encoding=encoding), file), column):
                found = column.find(list(row.values), row.place)
                if column.has_text(text := column.text(row, found, "column"), row.place):
                    others = json.dumps(row.named(without=found["column"]), default=str)
                    prompts.append(Prompt(text, json.loads(others, parse_constant=lambda _: None)))
    require(prompts, f"{key}: {location} holds no prompts or texts. Write one on each line.")
    return prompts


def file_rows(location: str | Path, needed: Sequence[str], options: TableOptions) -> list[Row]:
    """A table's header must name the `needed` columns. A line of plain text is a row with the one column `text`."""
    path, columns = Path(location).expanduser(), _EveryColumn({f"needed {name}": name for name in needed})
    require(path.is_file(), f"There is no file {path}.")
    with advising({option.name: f"task.{option.name}" for option in fields(TableOptions)}):
        rows = list(read_whole(path, file_options(options, path), columns))
    require(rows, f"{path} holds no rows.")
    return rows


def hub_rows(name: str, config: str | None, split: str, fix: str) -> list[Row]:
    """`name` is a hub id, a folder in the hub's layout, or one from `save_to_disk`."""
    if saved := saved_splits(Path(name)):
        files = saved.get(split if (Path(name) / "dataset_dict.json").exists() else "train", [])
        require(files, f"{name} has no split {split!r}. It has: {', '.join(saved)}.")
        return [row for file in files for row in file_rows(file, (), TableOptions())]
    from datasets import load_dataset

    with explained(f"Cannot read the data set {name}", fix):
        rows = load_dataset(name, config, split=split).to_list()
    return [Row(row, f"{name}, {split} row {number}") for number, row in enumerate(rows, 1)]
