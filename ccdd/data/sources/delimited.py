"""CSV and TSV files."""

import csv
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from ccdd.data.corpus import Anchor
from ccdd.data.sources.columns import Columns, Row
from ccdd.data.sources.errors import ReadError
from ccdd.data.sources.files import AS_TYPED, FileOptions
from ccdd.data.sources.lines import Lines

DELIMITERS = "".join(AS_TYPED)
ESCAPED_FIELD = re.compile(r'"[^"]*(""[^"]*)+"')
DELIMITER = " to the character between fields"
QUOTES = "=true if quotes enclose fields, and to false if they are part of the text"


def _may_be_quoted(row: list[str], wanted: list[int], first_row: bool) -> bool:
    """Whether a spreadsheet or pandas would have written this row of a file whose quotes are taken as text."""
    values = [row[index] for index in wanted]
    opened = [value.replace('""', "") for value in values if value.startswith('"')]
    spans_lines = len(row) == 1 and any(value.count('"') == 1 for value in opened)  # else the widths would differ
    all_enclosed = first_row and any(value.count('"') == 2 and value.endswith('"') for value in opened)
    return any(map(ESCAPED_FIELD.fullmatch, values)) or spans_lines or all_enclosed


def _rows(lines: Lines, first: str, **dialect: Any) -> Iterator[tuple[list[str] | ReadError, range]]:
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


def read_delimited(lines: Lines, options: FileOptions, columns: Columns, start: Anchor) -> Iterator[Row | ReadError]:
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
    rows = _rows(lines, first, delimiter=delimiter, quotechar='"' if quoted else None, skipinitialspace=spaced)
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
