"""A run's `metrics.csv`: one row for each logged optimizer step, and one column for each figure."""

import codecs
import csv
import io
from collections.abc import Iterable
from pathlib import Path

from ccdd.common.errors import UserError, first_line
from ccdd.common.storage import write_text

FILE = "metrics.csv"
History = dict[int, dict[str, float]]  # step → figures


def read_history(folder: Path) -> History:
    """Also as a spreadsheet saves it. A last line that a killed run left unfinished is ignored."""
    path = folder / FILE
    content = path.read_bytes() if path.exists() else b""
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return _parse(content.decode("utf-16" if utf16 else "utf-8-sig"))
    except (ValueError, csv.Error) as error:
        raise UserError(
            f"{path} cannot be read: {first_line(error)}.\n"
            "Save it as UTF-8 CSV with a first column named step, and only plain numbers below the header."
        ) from error


def _parse(text: str) -> History:
    if not text:
        return {}
    _, found, rest = text[:8].replace('"', "").partition("step")
    delimiter = rest[:1]
    if not found or delimiter not in (",", ";", "\t"):
        raise ValueError("its first column is not step")
    header, *rows = csv.reader(io.StringIO(text[: text.rfind("\n") + 1] or text), delimiter=delimiter)
    history: History = {}
    for number, row in enumerate(rows, 2):
        if len(row) > len(header):
            raise ValueError(f"line {number} has more columns than the header")
        if delimiter != ",":  # a comma is then a decimal mark
            row = [cell.replace(",", ".") for cell in row]
        try:
            figures = {name: float(cell) for name, cell in zip(header, row, strict=False) if cell}
            if figures:
                history.setdefault(int(figures.pop("step")), {}).update(figures)
        except (ValueError, KeyError, OverflowError):
            raise ValueError(f"line {number} lacks its step, or holds something other than numbers") from None
    return dict(sorted(history.items()))


def _csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def format_rows(history: History, columns: list[str]) -> str:
    return _csv([step, *(figures.get(name, "") for name in columns)] for step, figures in history.items())


def write_history(folder: Path, history: History) -> list[str]:
    """Returns the columns after `step`."""
    columns = list(dict.fromkeys(name for figures in history.values() for name in figures))
    write_text(folder / FILE, _csv([["step", *columns]]) + format_rows(history, columns))
    return columns


def series(history: History, name: str) -> tuple[list[int], list[float]]:
    steps = [step for step, figures in history.items() if name in figures]
    return steps, [history[step][name] for step in steps]
