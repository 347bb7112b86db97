"""The lines of a text file, whatever its compression, encoding and line endings."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from ccdd.common.errors import UserError, first_line
from ccdd.data.corpus import Anchor

logger = logging.getLogger(__name__)

HEAD_BYTES = 2**18
ANCHOR_CHARACTERS = 2**16
MARKS = {  # UTF-32 first: its little-endian mark starts with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
CONTROL = re.compile("[\x00-\x07\x0e-\x19\x1c-\x1f]")


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's content, unzipped if it is gzipped."""
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if zipped else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is a damaged or cut-off gzip file ({first_line(error)}). Copy it again.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Check the path and its permissions.") from error


def too_long(place: str, limit: int) -> UserError:
    return UserError(
        f"{place}: the record is longer than data.max_record_bytes={limit}. "
        "Break it into shorter documents, or raise that limit."
    )


def _binary(place: str) -> UserError:
    return UserError(
        f"{place} holds binary data, not text. Give txt, jsonl, csv, tsv or parquet files, plain or gzipped."
    )


def _detect_encoding(head: bytes, chosen: str, path: Path) -> str:
    """What the file itself shows, else the chosen encoding."""
    for mark, encoding in MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    chosen = codecs.lookup(chosen).name
    if chosen in ("utf-16", "utf-32"):
        return f"{chosen}-le"
    if chosen != "utf-8" and not head.isascii() and b"\0" not in head:
        try:
            codecs.getincrementaldecoder("utf-8")().decode(head, final=len(head) < HEAD_BYTES)
        except UnicodeDecodeError:
            return chosen
        logger.info("Reading %s as UTF-8, which it is, and not as %s", path, chosen)
        return "utf-8"
    return chosen


class Lines:
    """Lines with "\\n" for any of LF, CRLF and CR. Never reads much more than `limit` bytes of one line."""

    def __init__(self, file: IO[bytes], path: Path, encoding: str, limit: int) -> None:
        head = file.read(HEAD_BYTES)
        file.seek(0)
        self.path = path
        self.limit = limit
        self.encoding = _detect_encoding(head, encoding, path)
        sample = head.decode(self.encoding, errors="replace")
        if head.startswith(b"%PDF-") or len(CONTROL.findall(sample)) > len(sample) / 50 + 2 or "\0" in sample:
            raise _binary(str(path))
        self.line = 0
        # Undecodable bytes become surrogates, so that the message can name their line.
        self._file = io.TextIOWrapper(file, encoding=self.encoding, errors="surrogateescape", newline=None)
        self._anchor = Anchor()
        self._since_anchor = 0

    def place(self, line: int | None = None) -> str:
        return f"{self.path}, line {line or self.line}"

    def seek(self, anchor: Anchor) -> None:
        if anchor.offset:
            self._file.seek(anchor.offset)
            self.line, self._anchor, self._since_anchor = anchor.line, anchor, 0

    def anchor(self, number: int) -> Anchor:
        """A recent anchor. Call it between records, with the number of the next."""
        if self._since_anchor >= ANCHOR_CHARACTERS:
            self._anchor, self._since_anchor = Anchor(self._file.tell(), self.line, number), 0
        return self._anchor

    def __iter__(self) -> "Lines":
        return self

    def __next__(self) -> str:
        self.line += 1
        try:
            raw = self._file.readline(self.limit + 2)
            line = raw.lstrip("\ufeff")  # also where files were joined end to end
            size = len(line.encode()) - line.endswith("\n")
        except UnicodeError as error:
            raise UserError(
                f"{self.place()} is not valid {self.encoding.upper()}. Save the file as UTF-8, or set data.encoding "
                f"to its encoding{' (data.encoding=cp1252 for Windows-1252)' if self.encoding == 'utf-8' else ''}."
            ) from error
        if not raw or raw == "\x1a":  # DOS ends a file with this character
            self.line -= 1
            raise StopIteration
        if size > self.limit or (len(raw) == self.limit + 2 and not raw.endswith("\n")):
            raise too_long(self.place(), self.limit)
        if "\0" in line:
            raise _binary(self.place())
        self._since_anchor += len(raw)
        return line
