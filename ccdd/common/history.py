"""A run's `metrics.csv`: one row for each logged optimizer step, and one column for each figure."""

import csv
import io
from pathlib import Path

from ccdd.common.storage import write_text

FILE = "metrics.csv"
History = dict[int, dict[str, float]]  # step → figures


def read_history(folder: Path) -> History:
    """A last line that a killed run left unfinished is ignored."""
    path = folder / FILE
    text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
    history: History = {}
    for row in csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1])):
        step = int(row.pop("step"))
        history.setdefault(step, {}).update({name: float(value) for name, value in row.items() if value})
    return history


def format_rows(history: History, columns: list[str]) -> str:
    rows = ([step, *(figures.get(name, "") for name in columns)] for step, figures in history.items())
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def write_history(folder: Path, history: History) -> list[str]:
    """Returns the columns after `step`."""
    columns = list(dict.fromkeys(name for figures in history.values() for name in figures))
    write_text(folder / FILE, ",".join(["step", *columns]) + "\n" + format_rows(history, columns))
    return columns


def series(history: History, name: str) -> tuple[list[int], list[float]]:
    steps = [step for step, figures in history.items() if name in figures]
    return steps, [history[step][name] for step in steps]
