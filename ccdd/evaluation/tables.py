"""Tables on the terminal, and on a page."""

import base64
import html
import math
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from ccdd.common.storage import write_text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
STYLE = (
    "body{font:15px system-ui,sans-serif;margin:2em;color:#222}img{max-width:100%;display:block;margin:1em 0}"
    "h2{font-size:1.05em;margin-top:2em}table{border-collapse:collapse}"
    "td,th{text-align:left;padding:.25em 1em .25em 0;border-bottom:1px solid #ddd}"
)


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def printable(text: str) -> str:
    """Without the control characters that a terminal would obey."""
    return _CONTROL.sub("\ufffd", text)


def with_error(value: float | None, error: float | None, digits: int = 3) -> str:
    if value is None or math.isnan(value):
        return "-"
    return f"{value:.{digits}f}" + ("" if error is None or math.isnan(error) else f" ± {error:.{digits}f}")


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Cells are plain text, never markup, and are folded rather than cut."""
    table = RichTable(box=box.SIMPLE_HEAD, show_header=any(header), pad_edge=False, show_edge=False)
    for name in header:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    print(f"\n{printable(title)}")
    Console(width=shutil.get_terminal_size().columns if sys.stdout.isatty() else 240).print(table)


def write_page(path: Path, title: str, pictures: Sequence[Path], tables: Sequence[Table]) -> None:
    """Self-contained, with no script."""

    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    parts = [f'<!doctype html><meta charset="utf-8"><title>{title}</title><style>{STYLE}</style><h1>{title}</h1>']
    for picture in pictures:
        encoded = base64.b64encode(picture.read_bytes()).decode()
        parts.append(f'<img alt="{picture.stem}" src="data:image/png;base64,{encoded}">')
    for table in tables:
        rows = [row(table.header, "th"), *(row(cells, "td") for cells in table.rows)]
        parts += [f"<h2>{html.escape(table.title)}</h2>", "<table>", *rows, "</table>"]
    write_text(path, "\n".join(parts) + "\n")
