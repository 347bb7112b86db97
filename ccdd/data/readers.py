"""The records of one file."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ccdd.data.corpus import Anchor, Record
from ccdd.data.lines import Lines, open_bytes, too_long
from ccdd.errors import UserError


@dataclass(frozen=True)
class FileOptions:
    encoding: str
    document: Literal["line", "paragraph", "file"]
    max_record_bytes: int

    def __post_init__(self) -> None:
        try:
            codecs.lookup(self.encoding)
        except LookupError as error:
            raise UserError(f"data.encoding={self.encoding} is not a known encoding.") from error


def read_file(path: Path, options: FileOptions, start: Anchor) -> Iterator[Record]:
    with open_bytes(path) as file:
        lines = Lines(file, path, options.encoding, options.max_record_bytes)
        yield from _plain(lines, options.document, start)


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
