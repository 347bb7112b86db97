"""A run's `metrics.csv`: one row for each logged optimizer step, and one column for each figure."""

import csv
import io
from pathlib import Path

from ccdd.common.errors import explained
from ccdd.common.storage import write_text

FILE = "metrics.csv"
History = dict[int, dict[str, float]]  # step → figures


def read_history(folder: Path) -> History:
    """A last line that a killed run left unfinished is ignored."""
    path = folder / FILE
    history: History = {}
    fix = "Save it as UTF-8 with commas, a column named step, and only plain numbers below the header."
    with explained(f"{path} is not as training wrote it", fix):
        text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
        for row in csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1])):
            figures = {name: float(cell) for name, cell in row.items() if cell}
            history.setdefault(int(figures.pop("step")), {}).update(figures)
    return dict(sorted(history.items()))


def format_rows(history: History, columns: list[str], header: bool = False) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerows([["step", *columns]] if header else [])
    writer.writerows([step, *(figures.get(name, "") for name in columns)] for step, figures in history.items())
    return text.getvalue()


def write_history(folder: Path, history: History) -> list[str]:
    """Returns the columns after `step`."""
    columns = list(dict.fromkeys(name for figures in history.values() for name in figures))
    write_text(folder / FILE, format_rows(history, columns, header=True))
    return columns


def series(history: History, name: str) -> tuple[list[int], list[float]]:
    steps = [step for step, figures in history.items() if name in figures]
    return steps, [history[step][name] for step in steps]
