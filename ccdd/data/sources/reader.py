"""The one reader. It yields a dictionary for each record of plain text, JSON, CSV, TSV, Parquet or Arrow.

A corpus is read record by record from any anchor. Prompts and the tables of the evaluation tasks are read whole.
"""

import io
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

from ccdd.common.errors import explained, first_line, require
from ccdd.data.corpus import Anchor
from ccdd.data.sources.columns import Columns, Row, column_named, listed
from ccdd.data.sources.delimited import read_delimited
from ccdd.data.sources.errors import DamagedFile, ReadError, advising, too_long, warn_once
from ccdd.data.sources.files import FileOptions, TableOptions, absolute, file_options, find_files, saved_splits
from ccdd.data.sources.lines import Lines, decompressing, open_bytes, read_head, read_plain

BATCH_BYTES = 2**20
ARROW_FILE = b"ARROW1\0\0"  # a stream follows it
# Python refuses to convert an integer of thousands of digits, and all that we do with one is write it out.
JSON = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) < 640 else digits)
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
                read = {"txt": read_plain, "jsonl": _read_json}.get(options.format, read_delimited)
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
        for file in find_files([absolute(location)], key):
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
