"""CSV and TSV files."""

import csv
import re
from collections.abc import Iterator
from itertools import chain

from ccdd.common.errors import UserError
from ccdd.data.corpus import Anchor, Record
from ccdd.data.sources.columns import Columns
from ccdd.data.sources.lines import Lines

DELIMITERS = ",;\t|"
ESCAPED_FIELD = re.compile(r'"[^"]*(""[^"]*)+"')
HEADER_HINT = " The first row must name the columns; if it does not, set data.header=false and count them from 1."


def _guess_delimiter(header: str, usual: str, columns: Columns) -> str:
    """The one under which the header names our columns, else the one that gives it the most."""

    def merit(delimiter: str) -> tuple[bool, int]:
        names = [name.strip().strip('"').lower() for name in header.split(delimiter)]
        return all(name.lower() in names for name in columns.names.values()), len(names)

    return max(usual + DELIMITERS, key=merit)


def read_delimited(
    lines: Lines, columns: Columns, start: Anchor, usual: str, delimiter: str | None, quotes: bool | None, header: bool
) -> Iterator[Record]:
    """`usual` is the delimiter that the file's suffix suggests. What is None is worked out from the first row."""
    first = next((line for line in lines if line.strip(DELIMITERS + " \n")), "")
    if declared := re.fullmatch(r'"?sep=(.)"?\n', first):  # Excel's way to name the delimiter
        first, delimiter = next(lines, ""), delimiter or declared[1]
    if not first.strip():
        return
    delimiter = delimiter or (_guess_delimiter(first, usual, columns) if header else usual)
    quoted = quotes if quotes is not None else usual != "\t" or delimiter != "\t" or (header and '"' in first)
    later_names = first.split(delimiter)[1:]
    size, begins = 0, lines.line

    def bounded() -> Iterator[str]:
        nonlocal size
        for line in chain([first], lines):
            size += len(line)
            if size > lines.limit + 1:
                raise UserError(
                    f"{lines.place(begins)}: the row is longer than data.max_record_bytes={lines.limit}. "
                    "Look for a quote that is never closed, or raise that limit."
                )
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), min(lines.limit, 2**31 - 1)))
    rows = csv.reader(
        bounded(),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=header and bool(later_names) and all(name.startswith(" ") for name in later_names),
        strict=True,
    )
    try:
        top = next(rows)
        names = top if header else [str(number + 1) for number in range(len(top))]
        hint = HEADER_HINT if header else f" If {delimiter!r} does not separate them, set data.delimiter."
        wanted = columns.find(names, str(lines.path), hint)
        lines.seek(start)
        number, anchor = start.number, start
        if header or start.offset:
            size, begins = 0, lines.line + 1
        for row in rows if header or start.offset else chain([top], rows):
            place = lines.place(begins)
            repeats_header = header and len(top) > 1 and row == top  # files joined end to end
            if any(cell.strip() for cell in row) and not repeats_header:
                if len(row) != len(top):
                    raise UserError(
                        f"{place} has {len(row)} fields, but the first row has {len(top)}. Put quotes around fields "
                        f"that hold {delimiter!r} or a line break, or set data.delimiter or data.quotes."
                    )
                values = [row[index] for index in wanted]
                if quotes is None and not quoted and any(map(ESCAPED_FIELD.fullmatch, values)):
                    raise UserError(
                        f'{place} has a field in quotes with "" inside, as spreadsheets write. Set data.quotes=true '
                        "if quotes enclose fields, or data.quotes=false if they are part of the text."
                    )
                if record := columns.record(values, place, number, anchor):
                    yield record
            number += 1
            anchor = lines.anchor(number)
            size, begins = 0, lines.line + 1
    except csv.Error as error:
        raise UserError(
            f"{lines.place(begins)} is not a valid row: {error}. Close its quotes and double those inside a field, "
            "or set data.quotes=false if quotes are part of the text."
        ) from error
