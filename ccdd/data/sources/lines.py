"""The lines of a text file, whatever its compression, encoding and line endings, and the documents of plain text.

A document is a line, a paragraph, the text between two markers, a molecule or a sequence.
"""

import codecs
import hashlib
import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, takewhile
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from ccdd.common.errors import UserError, explained, first_line, warn_once
from ccdd.common.storage import file_sha256
from ccdd.data.corpus import Anchor
from ccdd.data.sources.columns import MARKER, Columns, DamagedFile, ReadError, Row, divided, too_long
from ccdd.data.sources.files import FileOptions, refuse_pointer, suffix_of

HEAD_BYTES = 2**18
ANCHOR_CHARACTERS = 2**16
UNICODE = ("utf-32-le", "utf-32-be", "utf-8", "utf-16-le", "utf-16-be")  # UTF-32's mark starts with UTF-16's
BINARY = "holds binary data, not text. Give txt, jsonl, csv, tsv or parquet files, plain or compressed."
UNMARKED = "=utf-16-le or utf-16-be if it is UTF-16 without a byte-order mark"
# A line → what is kept of it. A document ends between any two of the parts.
Parts = Callable[[str], list[str]]

SAMPLE_CHARACTERS = 2**13  # whose lines show whether a file holds molecules or sequences
SMILES_SUFFIXES = (".smi", ".smiles", ".ism", ".can", ".usm", ".cxsmiles", ".cxsmi", ".rsmi")
SYMBOL = re.compile(r"\[[^\s\[\]]+\]|Cl|Br|%\d\d|[BCNOPSFIbcnops*=#$:/\\.()\d>~@+-]")
SMILES = re.compile(rf"(?=[A-Za-z\[*])(?:{SYMBOL.pattern})+")
FIELD = re.compile(r'(?i:(?:canonical|isomeric) smiles)|(?:[^\s,;"\[]+|\[[^\s\]]*\]?)+')
FASTA_SUFFIXES = (".fasta", ".fa", ".faa", ".fna", ".ffn", ".frn", ".fas", ".fsa", ".afa", ".pep", ".a2m", ".a3m")
RESIDUES = re.compile(r"[A-Z*.acgtun-]+")
FASTQ = re.compile(r"@.*\s[A-Za-z.]+\s+\+.*\s\S+\s*(@|$)")  # a name, a sequence, a plus and the qualities


@contextmanager
def open_bytes(path: Path) -> Iterator[tuple[IO[bytes], bool]]:
    """The file's content, and whether it is being decompressed."""
    with ExitStack() as stack:
        with explained(f"Cannot read {path}", "Check the path and its permissions.", OSError):
            refuse_pointer(path)
            # Given a file without a name, xopen goes by the content: a download is often unpacked and not renamed.
            # It does not know the frame that pzstd puts first.
            stored = stack.enter_context(open(os.open(path, os.O_RDONLY), "rb"))
            file = stack.enter_context(xopen(stored, "rb", threads=0, format="zst" if path.suffix == ".zst" else None))
        reader = getattr(getattr(getattr(file, "raw", file), "_buffer", None), "raw", None)
        if hasattr(reader, "_trailing_error"):  # bz2 and lzma would take a damaged later stream for the file's end
            vars(reader)["_trailing_error"] = ()
        yield file, file is not stored


def unreadable(path: Path, error: Exception, line: int | None = None) -> UserError:
    """The file system's errors may pass, so only those of a decompressor count as damage."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None):
        return UserError(f"Cannot read {path}: {first_line(error)}. Check the path and its permissions.")
    where = f" at line {line}" if line else ""
    return DamagedFile(f"{path} is damaged or cut off{where} ({first_line(error)}). Copy it again.")


@contextmanager
def decompressing(path: Path, errors: type[Exception] = Exception) -> Iterator[None]:
    try:
        yield
    except errors as error:  # those of the decompressors share no base class
        raise unreadable(path, error) from error


def read_head(path: Path) -> bytes:
    """The start of the content, which shows what kind of file it is."""
    with open_bytes(path) as (file, _), decompressing(path):
        head = file.read(HEAD_BYTES)
    refuse_pointer(path, head)
    return head


def content_digest(path: Path, whole: bool) -> str:
    """The same for a file and for a compressed copy of it. Without `whole`, only the start counts."""
    with suppress(DamagedFile), open_bytes(path) as (file, _), decompressing(path):
        return (hashlib.file_digest(file, "sha256") if whole else hashlib.sha256(file.read(4096))).hexdigest()  # type: ignore[call-overload]
    return file_sha256(path)


def _codec(head: bytes, named: str) -> str:
    """The byte-order mark's, else the named one. An anchor cannot hold a byte order, so the codec has to."""
    named = codecs.lookup(named).name.removesuffix("-sig")
    marked = (codec for codec in UNICODE if head.startswith("\ufeff".encode(codec)))
    return next(marked, f"{named}-le" if named in ("utf-16", "utf-32") else named)


class Lines(Iterator[str]):
    """Lines with "\\n" for any of LF, CRLF and CR. Never holds much more than `limit` bytes of one line.

    It also numbers the records that a reader makes of them, and keeps a recent anchor.
    A line that is too long or is not text is given all the same, and `take_error` then says what is wrong with it.
    """

    def __init__(self, file: IO[bytes], compressed: bool, path: Path, head: bytes, encoding: str, limit: int) -> None:
        if head.startswith(b"%PDF-"):
            raise ReadError(f"{path} {BINARY}")
        codec = _codec(head, encoding)
        self.path, self.limit = path, limit
        self.line = self.number = 0  # the lines and the records so far
        self.opening = head.decode(codec, errors="replace").lstrip("\ufeff")  # shows what kind of file it is
        self._compressed = compressed
        # Undecodable bytes become surrogates, so that the message can name their line.
        self._file = io.TextIOWrapper(file, encoding=codec, errors="surrogateescape", newline=None)
        self._anchor, self._since_anchor = Anchor(), 0
        self._error: ReadError | None = None
        self._inside_long_line = False

    def place(self, line: int | None = None) -> str:
        return f"{self.path}, line {line or self.line}"

    def take_error(self) -> ReadError | None:
        """The first fault in the lines since the last call."""
        error, self._error = self._error, None
        return error

    def seek(self, anchor: Anchor) -> None:
        """A compressed file is read up to there, so that damage ends it at the same line from any anchor."""
        if not anchor.offset:
            return
        if self._compressed:
            while self.line < anchor.line and next(self, None) is not None:
                pass
        else:
            self._file.seek(anchor.offset)
        self.line, self.number = anchor.line, anchor.number
        self._anchor, self._since_anchor, self._error = anchor, 0, None

    def record(self, found: dict[str, Any] | ReadError, line: int | None = None) -> Row | ReadError:
        """The next one, which begins on `line` or else on the last that was read."""
        self.number += 1
        return found if isinstance(found, ReadError) else Row(found, self.place(line), self.number - 1, self._anchor)

    def between_records(self) -> None:
        """Says that reading could start from here."""
        if self._since_anchor >= ANCHOR_CHARACTERS and not self._inside_long_line:
            self._anchor, self._since_anchor = Anchor(self._file.tell(), self.line, self.number), 0

    def __next__(self) -> str:
        raw = self._read()
        if not raw or raw == "\x1a":  # DOS ends a file with this character
            raise StopIteration
        self.line += 1
        self._since_anchor += (size := len(raw))
        if size <= self.limit and raw.isascii() and "\0" not in raw:  # most lines, which need no further check
            return raw
        self._inside_long_line = size == self.limit + 2 and not raw.endswith("\n")
        line = raw.lstrip("\ufeff")  # also where files were joined end to end
        try:
            size = len(line.encode()) - line.endswith("\n")
        except UnicodeEncodeError:
            self._error, size = self._error or self._not_text(self.line), len(line) - 1
        if "\0" in line:
            self._error = self._error or ReadError(f"{self.place()} {BINARY}", encoding=UNMARKED)
        if size > self.limit or self._inside_long_line:
            self._error = self._error or too_long(self.place(), self.limit)
            return "?\n"
        return line

    def _read(self) -> str:
        try:
            while self._inside_long_line:
                self._inside_long_line = self._file.readline(2**16)[-1:] not in ("", "\n")
            return self._file.readline(self.limit + 2)
        except UnicodeError as error:  # UTF-16 and UTF-32, whose decoders cannot go on
            raise self._not_text(self.line + 1) from error
        except Exception as error:  # the decompressors' errors share no base class
            raise unreadable(self.path, error, self.line + 1) from error

    def _not_text(self, line: int) -> ReadError:
        codec = self._file.encoding
        if "\0" in self.opening[:4096]:
            return ReadError(f"{self.place(line)} {BINARY}", encoding=UNMARKED)
        return ReadError(
            f"{self.place(line)} is not valid {codec.upper()}. Save the file as UTF-8.",
            encoding="=cp1252 for Windows-1252, or whichever encoding it has" if codec == "utf-8" else " to its own",
        )


def _is_fasta(sample: list[str], by_suffix: bool) -> bool:
    """A quoted message starts with ">" too, and .fa also stands for Persian."""
    lines = [line for line in sample if not line.startswith((";", "#"))]
    residues = [line for line in lines if not line.startswith(">")]
    evident = all(map(RESIDUES.fullmatch, residues)) and any(len(line) > 5 for line in residues)
    return bool(lines) and lines[0].startswith(">") and (by_suffix or evident)


def _sequence_parts(line: str) -> list[str]:
    line = "".join(line.split())
    return ["", ""] if line.startswith(">") else [""] if line.startswith((";", "#")) else [line]


def _is_heading(fields: list[str]) -> bool:
    has_molecule = any(map(SMILES.fullmatch, fields[:1] if "smiles" in "".join(fields).lower() else fields))
    return not has_molecule and re.fullmatch(r"[\w:.-]+|.*smiles.*", fields[0], re.I) is not None


def _molecule(fields: list[str], column: int) -> str:
    """A name of several words before it moves a molecule from its column."""
    if column == 0 or (fields[column:] and SMILES.fullmatch(fields[column])):
        return fields[column]
    return max(filter(SMILES.fullmatch, fields), key=len, default=fields[-1])


def _molecule_parts(sample: list[str], by_suffix: bool) -> Parts | None:
    """None unless a column of these lines holds SMILES. Under another suffix, that has to be beyond doubt."""
    rows = [fields for line in sample[:50] if not line.startswith("#") and (fields := FIELD.findall(line))]
    headings = list(takewhile(_is_heading, rows[:3]))
    rows = rows[len(headings) :]
    named = [place for fields in headings[-1:] for place, name in enumerate(fields) if "smiles" in name.lower()]
    if all(SYMBOL.fullmatch(field) for fields in rows for field in fields):  # a space after each symbol
        return None
    for column in [*named, 0, 1] if by_suffix else named or [0]:
        found = [text for fields in rows if SMILES.fullmatch(text := _molecule(fields, column))]
        organic = {molecule for molecule in found if molecule.lower().count("c") > 1}
        likely = 2 * len(found) > len(rows) and (organic or column == 0)
        certain = len(found) == len(rows) and len(organic) > max(0 if named else 2, len(set(found)) // 2)
        if likely if by_suffix else certain:
            break
    else:
        return None
    if headings or any(fields[1:] for fields in rows):
        warn_once("A SMILES file has names or a header. Only its molecules are read, unless data.document=line.")

    def parts(line: str) -> list[str]:
        fields = FIELD.findall(line)
        empty = not fields or (column == 0 and line[0] in ",;\t" and not SMILES.fullmatch(fields[0]))  # only a name
        return [] if empty or fields in headings or line[0] == "#" else [_molecule(fields, column)]

    return parts


def _division(lines: Lines, document: str | None, of_documents: bool) -> tuple[str, Parts]:
    """The unit that is one document, and what is kept of each line. Unless `document` says, the content does."""
    if document is None:
        sample = [line.strip() for line in lines.opening[:SAMPLE_CHARACTERS].splitlines() if line.strip()]
        if _is_fasta(sample, suffix_of(lines.path) in FASTA_SUFFIXES):
            return "file", _sequence_parts
        if FASTQ.match(lines.opening):
            return "line", lambda line: [line] if lines.line % 4 == 2 else []
        if parts := _molecule_parts(sample, suffix_of(lines.path) in SMILES_SUFFIXES):
            return "line", parts
        if of_documents and MARKER.search(lines.opening):
            document = "file" if any(divided(line)[1:] for line in lines.opening.rstrip().splitlines()[:-1]) else None
    return document or "line", divided if of_documents else lambda line: [line]


def read_plain(lines: Lines, options: FileOptions, columns: Columns, start: Anchor) -> Iterator[Row | ReadError]:
    """Markers divide the documents of a corpus, and stay in prompts."""
    unit, parts = _division(lines, options.document, of_documents=columns.markers and "column" in columns.names)
    lines.seek(start)
    key = columns.bare or "text"
    if unit != "line":
        yield from _gathered(lines, parts, key, unit)
        return
    for line in lines:
        fault = lines.take_error()
        for part in filter(str.strip, parts(line)):
            yield lines.record(fault or {key: part.rstrip("\n")})
        lines.between_records()


def _gathered(lines: Lines, parts: Parts, key: str, unit: str) -> Iterator[Row | ReadError]:
    """Documents of several lines. A bad one is reported at once, and the rest of it is passed over."""
    held: list[str] = []
    size, first, error = 0, 0, None
    for line in chain(lines, [None]):
        fault = lines.take_error()
        for index, part in enumerate([""] if line is None else parts(line)):
            blank = not part.strip()
            if held and (index or line is None or (blank and unit == "paragraph")):
                while not held[-1].strip():
                    held.pop()
                if not error:
                    yield lines.record({key: "".join(held).rstrip("\n")}, first)
                held, size, error = [], 0, None
            if not error and (held or not blank):
                first = first if held else lines.line
                held.append(part)
                size += 0 if fault else len(part.encode())
                error = too_long(lines.place(first), lines.limit) if size - part.endswith("\n") > lines.limit else fault
                if error:
                    yield lines.record(error)
        if not held:
            lines.between_records()
