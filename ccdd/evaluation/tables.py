"""Tables on the terminal and in files. Every cell stays plain text, whatever a user's paths and settings hold."""

import base64
import csv
import html
import io
import math
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from ccdd.common.storage import write_text

Row = dict[str, Any]  # figures by their names in results.json
WIDTH = 100  # of the terminal's tables
UNWRAPPED = 26  # a cell of up to this width, such as a figure with its interval, stays on one line
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
LATEX = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
        **{"<": r"\textless{}", ">": r"\textgreater{}", "\n": " ", "±": r"$\pm$", "−": "$-$"},
    }
)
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


def number(value: float | None, form: str = ".3f") -> str:
    return "-" if value is None or math.isnan(value) else f"{value:{form}}"


def with_error(value: float | None, error: float | None, form: str = ".3f") -> str:
    shown = number(value, form), number(error, form)
    return shown[0] if "-" in shown else " ± ".join(shown)


def between(interval: Sequence[float] | None, form: str = ".3f") -> str:
    return " to ".join(number(end, form) for end in interval or ())


def cell(row: Row, name: str, form: str = "") -> str:
    """The row's value of that name, with any `<name>_ci` in brackets or any `<name>_stderr` after ±."""
    value, interval, error = (row.get(name + end) for end in ("", "_ci", "_stderr"))
    if isinstance(value, str):
        return value
    form = form or (".3f" if isinstance(value, float) else "")
    return f"{number(value, form)} ({between(interval, form)})" if interval else with_error(value, error, form)


def tabulate(title: str, rows: Sequence[Row], *columns: str) -> Table:
    """A column is a key of the rows with any format after it, as in "accuracy:.1%". One that no row has is left out."""
    forms = {name: form for name, _, form in (column.partition(":") for column in columns)}
    names = [name for name in forms if any(name in row for row in rows)]
    return Table(title, names, [[cell(row, name, forms[name]) for name in names] for row in rows])


def show(title: str, rows: Sequence[Row], *columns: str) -> None:
    print_table(*tabulate(title, rows, *columns))


def short_paths(paths: Sequence[str]) -> list[str]:
    """Long paths lose the parts that all of them have. A single one keeps its last part."""
    split = [path.rstrip("/").split("/") for path in paths]
    common = set.intersection(*map(set, split)) - ({split[0][-1]} if len(set(paths)) == 1 else set())
    short = [re.sub("…(/…)+", "…", "/".join("…" if part in common else part for part in parts)) for parts in split]
    helps = max(map(cell_len, paths)) > UNWRAPPED and len(set(short)) == len(set(paths)) and "…" not in short
    return short if helps else list(paths)


def print_note(text: str) -> None:
    print(textwrap.fill(printable(text), WIDTH, break_on_hyphens=False))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Long cells wrap. Columns that do not fit follow in a further part, beside those that tell the rows apart."""
    width = min(shutil.get_terminal_size().columns, WIDTH) if sys.stdout.isatty() else WIDTH
    given = zip(header, zip(*rows, strict=True), strict=False)
    shown = (map(printable, short_paths(column) if name == "checkpoint" else column) for name, column in given)
    cells, columns = list(zip(*shown, strict=True)), range(len(header))
    needs = [min(max(map(cell_len, ["", *header[i].split(), *(row[i] for row in cells)])), UNWRAPPED) for i in columns]

    def taken(part: Iterable[int]) -> int:
        return sum(needs[i] + 2 for i in part) - 2

    keys = [i for i in columns if not i or len({row[:i] for row in cells}) < len(set(cells))]
    keys = [i for i in keys if not i or taken(range(i + 1)) <= width - UNWRAPPED - 2]
    parts = [keys.copy()]
    for i in columns[len(keys) :]:
        if taken([*parts[-1], i]) > width and parts[-1] != keys:
            parts.append(keys.copy())
        parts[-1].append(i)
    for part in parts if cells else ():
        table = RichTable(
            box=box.SIMPLE_HEAD, show_header=any(header), pad_edge=False, show_edge=False, padding=(0, 1, 0, 0)
        )
        for i in part:
            table.add_column(Text(textwrap.fill(printable(header[i]), max(needs[i], 1))), overflow="fold")
        for row in cells:
            table.add_row(*(Text(row[i]) for i in part))
        print()
        if part is parts[0]:
            print_note(title)
        Console(width=width).print(table)


def write_csv(path: Path, rows: Iterable[Row]) -> None:
    """With every digit, and two columns for each `_ci`. An apostrophe goes before text that would run as a formula."""
    lines: list[Row] = []
    for row in rows:
        lines.append(line := {})
        for key, value in row.items():
            if key.endswith("_ci"):
                line[f"{key}_low"], line[f"{key}_high"] = value or (None, None)
            else:
                line[key] = re.sub(r"^(?=[-=+@\t\r])", "'", value) if isinstance(value, str) else value
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for line in lines for key in line)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(lines)
    write_text(path, text.getvalue())


def write_latex(path: Path, tables: Iterable[Table]) -> None:
    def line(cells: Sequence[str]) -> str:
        # In braces, since LaTeX would read a `[` or `*` at the start of a row as part of the line break before it.
        return " & ".join("{" + printable(cell).translate(LATEX).replace("--", "-{}-") + "}" for cell in cells) + r" \\"

    lines = [r"% Needs \usepackage{booktabs}"]
    for title, header, rows in tables:
        lines += [f"% {title}", rf"\begin{{tabular}}{{{'l' * len(header)}}}", r"\toprule", line(header), r"\midrule"]
        lines += [*map(line, rows), r"\bottomrule", r"\end{tabular}", ""]
    write_text(path, "\n".join(lines))


def write_markdown(path: Path, table: Table) -> None:
    def line(cells: Sequence[str]) -> str:
        escaped = (re.sub(r"[][\\`*_<>|&$~]", r"\\\g<0>", printable(cell)).replace("\n", " ") for cell in cells)
        return f"| {' | '.join(escaped)} |\n"

    rule = "|---" * len(table.header) + "|\n"
    write_text(path, "".join([f"{table.title}\n\n", line(table.header), rule, *map(line, table.rows)]))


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
