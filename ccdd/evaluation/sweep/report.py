"""A sweep's table and plot."""

import math
from dataclasses import fields
from pathlib import Path
from typing import Any

from matplotlib.ticker import ScalarFormatter

from ccdd.evaluation.job import Run
from ccdd.evaluation.plots import error_bars, log_y, panels, plain, save
from ccdd.evaluation.tables import print_table, with_error
from ccdd.sampling.settings import Sampler

Cell = dict[str, Any]
DIGITS = {"validity": 3, "coverage": 0, "gen_ppl": 1, "entropy": 2, "repetition": 3, "distinct_3": 3}
QUALITIES = {"validity": "share of valid samples", "gen_ppl": "generative perplexity"}


def _varied(run: Run) -> list[str]:
    """The sampler's settings, other than steps, that differ between the cells."""
    names = [field.name for field in fields(Sampler) if field.name != "steps"]
    return [name for name in names if len({cell[name] for cell in run["cells"]}) > 1]


def _figure(cell: Cell, name: str) -> str:
    interval = cell[f"{name}_ci"]
    return with_error(cell[name], interval and (interval[1] - interval[0]) / 2, DIGITS[name])


def print_sweep(runs: list[Run]) -> None:
    for run in runs:
        axes, names = ["steps", *_varied(run)], [name for name in DIGITS if name in run["real"]]
        rows = [
            [
                *(str(cell[axis]) for axis in axes),
                f"{cell['nfe']:.1f}",
                *(_figure(cell, name) for name in names),
                f"{cell['seconds']:.3g}",
                ", ".join(cell["collapse_signs"]),
            ]
            for cell in run["cells"]
        ]
        rows.append(["real text", *[""] * len(axes), *(_figure(run["real"], name) for name in names), "", ""])
        title = f"{run['checkpoint']}: {run['cells'][0]['samples']} samples a cell, ± half a 95% interval"
        print_table(title, [*axes, "passes", *names, "s/sample", "collapsed"], rows)
    if any(run["judge"] for run in runs):
        print("gen_ppl is an outside model's opinion of the samples, not a likelihood. Repetitive text wins it.")


def _lines(run: Run) -> dict[str, list[Cell]]:
    """The cells that differ only in their steps."""
    lines: dict[str, list[Cell]] = {}
    varied = _varied(run)
    for cell in sorted(run["cells"], key=lambda cell: cell["steps"]):
        label = ", ".join([run["checkpoint"][-40:], *(f"{name}={cell[name]}" for name in varied)])
        lines.setdefault(plain(label), []).append(cell)
    return lines


def plot_sweep(runs: list[Run], path: Path) -> None:
    """Quality against passes, and against entropy. Quality is validity where it is known, else gen_ppl."""
    quality = next((name for name in QUALITIES if all(name in run["real"] for run in runs)), "repetition")
    figure, axes = panels(2, width=5.6)
    for panel, across in zip(axes, ("nfe", "entropy"), strict=True):
        for number, run in enumerate(runs):
            for label, cells in _lines(run).items():
                points = [[cell[name] for cell in cells] for name in (across, quality)]
                style = {"marker": "osD^v"[number % 5], "linestyle": ["-", "--", "-.", ":"][number % 4]}
                errors = error_bars(points[1], [cell[f"{quality}_ci"] for cell in cells])
                panel.errorbar(*points, errors, label=label, capsize=2, markersize=4, **style)
        if flagged := [cell for run in runs for cell in run["cells"] if cell["collapsed"]]:
            points = [[cell[name] for cell in flagged] for name in (across, quality)]
            panel.scatter(*points, marker="x", s=90, color="red", zorder=5, label="collapsed")
        for run in runs:
            panel.axhline(run["real"][quality], color="black", linestyle=":", linewidth=1)
        panel.set_ylabel(QUALITIES.get(quality, quality))
    real = [[run["real"][name] for run in runs] for name in ("entropy", quality)]
    axes[1].scatter(*real, marker="*", s=160, color="black", label="real text")
    axes[1].set_xlabel("token entropy of a sample (nats)")
    axes[0].set_xscale("log", base=2)
    axes[0].xaxis.set_major_formatter(ScalarFormatter())
    axes[0].set_xlabel("network passes")
    if quality == "gen_ppl":
        for panel in axes:
            log_y(panel)
    handles, labels = axes[1].get_legend_handles_labels()
    figure.set_figheight(4 + 0.2 * math.ceil(len(labels) / 2))
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    save(figure, path)
