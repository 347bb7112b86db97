"""A sweep's table and plot."""

import math
from dataclasses import fields
from itertools import product
from pathlib import Path
from typing import Any

from ccdd.evaluation.job import Run
from ccdd.evaluation.plots import chart, log_axis, save
from ccdd.evaluation.quality import entries, ratio
from ccdd.evaluation.tables import Table, print_note, print_table, with_error
from ccdd.sampling.rules import rule_class
from ccdd.sampling.settings import RULE_OPTIONS, Sampler

Cell = dict[str, Any]
FIGURES = (
    *("validity", "coverage", "gen_ppl", "non_words", "js_2", "js_4", "mauve"),
    *("entropy", "repetition", "distinct_3", "copied"),
)
DIGITS = {"coverage": 0, "gen_ppl": 1, "entropy": 2}  # the other figures have 3
QUALITIES = {"validity": "share of valid samples", "gen_ppl": "generative perplexity"}
ACROSS = {"nfe": "network passes used", "entropy": "token entropy of a sample (nats)"}


def varied(run: Run) -> list[str]:
    """The sampler's settings, other than steps, that differ between the cells."""
    names = [field.name for field in fields(Sampler) if field.name != "steps"]
    return [name for name in names if len({str(cell[name]) for cell in run["cells"]}) > 1]


def _reads(cell: Cell, name: str) -> bool:
    """Whether this setting acts on the cell."""
    return name not in RULE_OPTIONS or name in rule_class(cell["reveal"]).options


def _figure(cell: Cell, name: str) -> str:
    interval = cell[f"{name}_ci"]
    return with_error(cell[name], interval and (interval[1] - interval[0]) / 2, f".{DIGITS.get(name, 3)}f")


def print_sweep(runs: list[Run]) -> None:
    for run in runs:
        divergence = f"js_{run['js_order']}"
        wanted = [name for name in FIGURES if name == divergence or not name.startswith("js_")]
        axes, names = ["steps", *varied(run)], [name for name in wanted if name in run["real"]]
        rows = [
            [
                *(str(cell[axis]) if _reads(cell, axis) else "" for axis in axes),
                f"{cell['nfe']:.1f}",
                *(_figure(cell, name) for name in names),
                f"{cell['seconds']:.3g}",
                ", ".join(cell["collapse_signs"]),
            ]
            for cell in run["cells"]
        ]
        rows.append(["real text", *[""] * len(axes), *(_figure(run["real"], name) for name in names), "", ""])
        title = f"{run['checkpoint']}: {run['cells'][0]['samples']} samples a cell, ± half a 95% interval"
        flags = ["collapsed"] * any(cell["collapse_signs"] for cell in run["cells"])
        print_table(title, [*axes, "passes", *names, "s/sample", *flags], rows)
        if divergence in names:
            print_note(
                f"{divergence} is the Jensen-Shannon divergence, in bits, between the {run['js_order']}-grams of "
                f"{run['compared_samples']} texts and of held-out text. Less than real text's can mean little variety."
            )
        if "copied" in names:
            print_note(f"copied is the share of tokens in a run of {run['copy_length']} that the training text has.")
        if run["judge"] and any(math.isnan(cell["gen_ppl"]) for cell in run["cells"]):
            print_note("A cell has no gen_ppl where all its samples are empty.")
    if any(run["judge"] for run in runs):
        print("gen_ppl is an outside model's opinion of the samples, not a likelihood. Repetitive text wins it.")


def _lines(run: Run, name: str) -> dict[str, list[Cell]]:
    """The cells that differ only in their steps or, under an adaptive rule, in the setting that paces it."""
    lines: dict[str, list[Cell]] = {}
    swept = varied(run)
    for cell in sorted(run["cells"], key=lambda cell: (cell["nfe"], cell["steps"])):
        rule, names = rule_class(cell["reveal"]), [name for name in swept if _reads(cell, name)]
        if rule.adaptive and len({other["steps"] for other in run["cells"] if other["reveal"] == cell["reveal"]}) == 1:
            names = [name for name in names if name not in rule.options]
        label = ", ".join([name, *(f"{key}={cell[key]}" for key in names)])
        lines.setdefault(label, []).append(cell)
    return lines


def _qualities(runs: list[Run]) -> dict[str, str]:
    """The figures to plot, with their labels. The first is validity where it is known, else gen_ppl."""
    order = runs[0]["js_order"]
    closeness = {f"js_{order}": f"Jensen-Shannon bits, {order}-grams", "mauve": "MAUVE"}
    known = [name for name in QUALITIES | closeness if all(name in run["real"] for run in runs)]
    if "validity" in known and "gen_ppl" in known:
        known.remove("gen_ppl")
    return {name: (QUALITIES | closeness)[name] for name in known} or {"repetition": "repetition"}


def passes_table(groups: dict[str, list[Run]]) -> Table:
    """The first measure of quality, with passes across. Each group's runs are its training seeds."""
    (quality, title), *_ = _qualities([run for runs in groups.values() for run in runs]).items()
    rows: dict[str, dict[int, list[Cell]]] = {}
    for name, runs in groups.items():
        for run in runs:
            for label, cells in _lines(run, name).items():
                for passes, cell in {cell["passes"]: cell for cell in cells}.items():
                    rows.setdefault(label, {}).setdefault(passes, []).append(cell)

    def entry(cells: list[Cell]) -> str:
        over_seeds = entries(**{quality: ratio([cell[quality] for cell in cells])})
        collapsed = " (collapsed)" if any(cell["collapsed"] for cell in cells) else ""
        return _figure(cells[0] if len(cells) == 1 else over_seeds, quality) + collapsed

    across = sorted({passes for row in rows.values() for passes in row})
    lines = [[label, *(entry(row[n]) if n in row else "" for n in across)] for label, row in rows.items()]
    method = "± half a 95% interval: over training seeds if there are several, and otherwise over samples"
    return Table(f"{title} at equal network passes, {method}", ["passes", *map(str, across)], lines)


def plot_sweep(runs: list[Run], path: Path) -> None:
    """A row for each measure of quality: against the passes that were used, and against entropy."""
    qualities, real = _qualities(runs), [run["real"] for run in runs]
    views = list(product(qualities, ACROSS))
    cells = [
        run | cell | {"label": name} for run in runs for name, own in _lines(run, run["label"]).items() for cell in own
    ]
    points = [cell | {"y": y, "x": x} for y, x in views for cell in cells]
    figure = chart(points, "{x}", "{y}", "{y} by {x}", columns=2, size=(5.6, 3.6))
    for (y, x), panel in zip(views, figure.axes, strict=True):
        panel.set(title="", xlabel=ACROSS[x], ylabel=qualities[y])
        if flagged := [(cell[x], cell[y]) for cell in cells if cell["collapsed"]]:
            panel.scatter(*zip(*flagged, strict=True), marker="x", s=90, color="black", zorder=5, label="collapsed")
        for one in real:
            panel.axhline(one[y], color="black", linestyle=":", linewidth=1)
            panel.plot(one.get(x, math.nan), one[y], "k*", markersize=12, label="real text")
        if x == "nfe":
            log_axis(panel, "x", base=2)
        if y == "gen_ppl":
            log_axis(panel)
    save(figure, path)
