"""Figures. They are drawn without pyplot, so no display is needed and no global state changes."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from ccdd.common.history import History, series
from ccdd.common.storage import atomic_write
from ccdd.evaluation.tables import Row

DASHES = ("-", "--", ":", "-.")
SHARES = (-0.02, 1.02)  # the limits of an axis from 0 to 1
LIKELIHOODS = {
    "ppl_bound": "ppl_bound",
    "ppl_paper": "ppl_paper (not a bound)",
    "nll_joint_bound": "nll_joint_bound",
}
# The further panels of loss.png, and their columns.
WATCHED = {
    "Puzzles": "val/accuracy",
    "Rewards": "(train|val)/(reward|variety|js)",
    "Probing": "probe/(accuracy|auc_nested|auc_shuffled)",
    "In-context learning": "icl/.*(accuracy|gap|ddr|flip_outside)",
}


def panels(count: int, columns: int = 0, size: tuple[float, float] = (5.2, 4), **shared: Any) -> tuple[Figure, Any]:
    """A figure and its list of panels, in one row unless `columns` is given. `size` is a panel's, in inches."""
    columns = min(columns or count, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(max(size[0] * columns, 6.5), max(size[1] * rows, 3.5)), layout="constrained")
    figure.subplots(rows, columns, **shared)
    for panel in figure.axes[count:]:
        panel.remove()
    for panel in figure.axes:
        panel.grid(alpha=0.25, which="both")
        panel.spines[["top", "right"]].set_visible(False)
        panel.set_axisbelow(True)
    return figure, figure.axes


def plain(label: str) -> str:
    """A user's path as a label: matplotlib reads $...$ as mathematics, and hides a label that starts with _."""
    return label.replace("$", r"\$").replace("_", " _", label.startswith("_"))


def log_axis(panel: Any, name: str = "y", base: int = 10) -> None:
    """A log scale with ordinary numbers on it. A panel with no positive number to show stays linear."""
    axis = getattr(panel, f"{name}axis")
    if not math.isfinite(axis.get_minpos()):
        return
    getattr(panel, f"set_{name}scale")("log", base=base)
    low, high = axis.get_view_interval()
    if base == 10:
        subs: Any = (1,) if high > 300 * low else (1, 2, 5) if high > 8 * low else "all"
        axis.set_major_locator(LogLocator(subs=subs) if high > 4 * low else MaxNLocator(8, steps=[1, 2, 5]))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def draw(panel: Any, x: Sequence[Any], rows: Sequence[Row], name: str, **style: Any) -> None:
    """A line through the rows' figures of that name, each with its `<name>_ci`. A missing figure leaves a gap."""
    ends = np.array([[row.get(name), *(row.get(f"{name}_ci") or [row.get(name)] * 2)] for row in rows], float).T
    values, low, high = np.where(np.isfinite(ends), ends, np.nan)
    style = {"marker": "o", "markersize": 4, "capsize": 2, "elinewidth": 0.8} | style
    panel.errorbar(x, values, np.clip([values - low, high - values], 0, None), **style)


def grouped(rows: Sequence[Row], template: str) -> dict[str, list[Row]]:
    """By the text that each row makes of a template such as "{model} at {step}"."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(template.format_map(row), []).append(row)
    return groups


def chart(
    rows: Sequence[Row], x: str, y: str, title: str = "", colour: str = "{label}", dash: str = "", **looks: Any
) -> Figure:
    """Plots figure `y` against `x`, with a panel for each title, and a line for each checkpoint, colour and dash.

    All five are templates of the rows' keys. `looks` are set on every panel, but `columns` and `size` go to `panels`.
    """
    layout = {key: looks.pop(key) for key in ("columns", "size") if key in looks}
    colours, dashes, titles = (grouped(rows, template) for template in (colour, dash, title))
    figure, axes = panels(len(titles), sharey="{" not in y, **layout)
    for (name, own), panel in zip(titles.items(), axes, strict=True):
        for line in grouped(own, f"{{checkpoint}} {colour} {dash}").values():
            across, up, hue, kind = (template.format_map(line[0]) for template in (x, y, colour, dash))
            number, label = [*colours].index(hue), plain(f"{hue}, {kind}" if dash else hue)
            style = {"color": f"C{number}", "marker": "osD^"[number // 10 % 4], "ls": DASHES[[*dashes].index(kind) % 4]}
            draw(panel, [row[across] for row in line], line, up, label=label, **style)
            if len(line) == 1 and line[0].get(up) is not None:  # a level, to read the others against
                panel.axhline(line[0][up], color=style["color"], linestyle=":", linewidth=1)
        panel.set(title=plain(name), **looks)
    return figure


def _legend(owner: Any, axes: Sequence[Any], inches: float, **place: Any) -> int:
    """Names each series of these panels once, and returns the legend's number of rows."""
    entries = {label: line for panel in axes for line, label in zip(*panel.get_legend_handles_labels(), strict=True)}
    if not entries:
        return 0
    columns = max(1, int(inches * 13 / (max(map(len, entries)) + 10)))  # about 13 characters fit an inch
    owner.legend(entries.values(), entries, ncols=columns, frameon=False, fontsize="small", handlelength=3, **place)
    return math.ceil(len(entries) / columns)


def save(figure: Figure, path: Path, formats: tuple[str, ...] = ("png", "pdf"), shared_legend: bool = True) -> None:
    """Adds the legend where it covers nothing: under the figure, or under each panel if their series differ."""
    (width, height), down = figure.get_size_inches(), 1
    if shared_legend:
        rows = _legend(figure, figure.axes, width, loc="outside lower center")
    else:
        down, across = figure.axes[0].get_gridspec().get_geometry()  # type: ignore[union-attr]
        under = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 4}
        rows = max(_legend(panel, [panel], width / across - 1, **under) for panel in figure.axes)
    figure.set_figheight(height + 0.2 * rows * down)
    for name in formats:
        with atomic_write(path.with_suffix(f".{name}")) as file, rc_context({"pdf.fonttype": 42}):  # as venues ask
            figure.savefig(file, format=name, dpi=120)


def plot_losses(history: History, path: Path) -> None:
    columns = list(dict.fromkeys(name for figures in history.values() for name in figures))
    watched = {title: list(filter(re.compile(pattern).fullmatch, columns)) for title, pattern in WATCHED.items()}
    watched = {title: names for title, names in watched.items() if names}
    figure, (training, validation, *others) = panels(2 + len(watched))
    for (title, names), panel in zip(watched.items(), others, strict=True):
        for name in names:
            panel.plot(*series(history, name), marker=".", label=re.sub("^(probe|icl)/", "", name).replace("_", " "))
        low, high = panel.get_ylim()
        panel.set(title=title, ylim=(min(SHARES[0], low), max(SHARES[1], high)))
    for name in ("loss", "token_loss", "latent_loss"):
        steps, values = series(history, f"train/{name}")
        if steps and (name == "loss" or series(history, "train/latent_loss")[0]):
            training.plot(steps, values, marker="." if len(steps) < 20 else None, label=name.replace("_", " "))
    training.set(title="Training", ylabel="loss")
    shown = [name for name in LIKELIHOODS if series(history, f"val/{name}")[0]]
    perplexities = [name for name in shown if name.startswith("ppl")]
    for name in perplexities or shown:
        validation.plot(*series(history, f"val/{name}"), marker="o", label=LIKELIHOODS[name])
    validation.set(title="Validation", ylabel="perplexity" if perplexities else "nats a token")
    log_axis(validation)
    for panel in figure.axes:
        panel.set(xlabel="optimizer step", xlim=(0, None))
    save(figure, path, ("png",), shared_legend=False)
