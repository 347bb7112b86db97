"""`task=icl`: in-context learning and its biases, with their plots and tables."""

import logging
from collections.abc import Iterator

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ccdd.common.errors import require
from ccdd.common.registry import register
from ccdd.evaluation.icl.data import DataSets
from ccdd.evaluation.icl.study import BY_SHOTS, Study
from ccdd.evaluation.job import Job, Run
from ccdd.evaluation.plots import SHARES, chart, save
from ccdd.evaluation.settings import IclTaskSettings
from ccdd.evaluation.tables import Row, print_table, tabulate, write_page

log = logging.getLogger(__name__)
HEADLINES = ("accuracy", "recency_gap", "recency_gap_question_left", "ddr", "deviation")
LAYOUT = ("nearest {nearest}", "question {question}")
CHARTS = {  # the label of the y axis, and the arguments of `chart`
    "shots": ("accuracy", "shots", "accuracy", "{dataset}"),
    "abstract": ("accuracy", "shots", "accuracy", "{dataset}"),
    "flip": ("accuracy on the default labels", "shots", "accuracy", "{scheme}", "{label}", "{order}"),
    "position": ("accuracy less that of a random order", "shots", "over_random", "{label}", *LAYOUT),
    "direction": ("share of answers in the left scheme", "expected", "{rate}", "{schemes}"),
}
UNABLE = 0.5  # with more answers than this outside the label set, a bias figure says little
FIXED = 0.9  # likewise, with more of them the same


def _points(found: Row) -> list[Row]:
    """The rows to plot. A random order is the zero of `position`, and `direction` has a curve of all schemes first."""
    if "curve" not in found:
        return [row for row in found.get("rows", []) if row.get("nearest") != "random"]
    return [point | {"schemes": "all schemes", "rate": "left"} for point in found["curve"]] + [
        row
        | {"schemes": f"{row['left']} | {row['right']}", "rate": "left_rate", "expected": row["switch"] / row["shots"]}
        for row in found["rows"]
    ]


def _plot(name: str, rows: list[Row]) -> Figure:
    ylabel, *arguments = CHARTS[name]
    xlabel = "share of the examples on the left" if name == "direction" else "shots"
    limits, columns = None if name == "position" else SHARES, 5 if name == "abstract" else 3
    figure = chart(rows, *arguments, columns=columns, size=(3.1, 2.8), xlabel=xlabel, ylim=limits)
    figure.supylabel(f"{ylabel},\nwith its 95% interval", fontsize="medium", ma="center")
    for panel in figure.axes:
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=xlabel == "shots"))
        if name == "flip":
            panel.axvline(rows[-1]["shots"] / 2, color="grey", linewidth=1)
        elif name == "position":
            panel.axhline(0, color="black", linewidth=1)
        elif name == "direction":
            panel.plot([0, 1], [0, 1], color="black", linewidth=1, label="proportional")
    return figure


def _caution(found: Row) -> str:
    if found["outside"] > UNABLE:
        return "most answers are not labels, so this says little"
    if found["commonest"] > FIXED:
        return "nearly all answers are the same, so this says little"
    balanced = found.get("ddr") is not None and abs(found["ddr"] - 0.5) < 0.15
    return "it deviates to both sides, so it is not proportional" if balanced and found["deviation"] > 0.1 else ""


def _headlines(found: Row) -> Iterator[Row]:
    for key in (key for key in HEADLINES if key in found):
        shots = "–".join(map(str, sorted({min(found["shots"]), max(found["shots"])})))
        value = {"figure": key, "value": found[key], "value_ci": found.get(f"{key}_ci")}
        yield value | {"shots": shots, "outside": found["outside"], "note": _caution(found)}
    if "refused" in found:
        yield {"figure": "refused", "note": found["refused"]}


def report(runs: list[Run], experiments: list[str], job: Job) -> None:
    rows = [
        {"experiment": name, "checkpoint": run["checkpoint"]} | row
        for name in experiments
        for run in runs
        for row in _headlines(run[name])
    ]
    columns = ("experiment", "checkpoint", "shots", "figure", "value", "outside:.1%", "note")
    tables, pictures = [tabulate("In-context learning, with 95% intervals", rows, *columns)], []
    for name in experiments:
        if rows := [run | row for run in runs for row in _points(run[name])]:
            save(_plot(name, rows), path := job.new_file(f"{name}.png"))
            pictures.append(path)
        if rows and name in BY_SHOTS:
            rows.sort(key=lambda row: row["dataset"])
            tables.append(tabulate(name, rows, "dataset", "checkpoint", "shots", "accuracy", "outside:.1%"))
    print_table(*tables[0])
    write_page(job.new_file("report.html"), "In-context learning report", pictures, tables)


@register("task", "icl")
def evaluate(job: Job, settings: IclTaskSettings) -> list[Run]:
    require(job.data is None, "task=icl has its own data. Leave out `data`, and see task.folder and task.file.")
    datasets, runs = DataSets(settings, job.seed), []
    datasets.load(settings.experiments)
    for model, entry in job.models():
        study = Study(model, settings, datasets, settings.fit)
        require(
            any(study.plans.values()) or len(job.checkpoints) > 1,
            f"{model.path} can take none of these experiments. {' '.join(set(study.refused.values()))}",
        )
        log.info(f"{model.path}: {study.prompts:,} prompts. Finished conditions are kept, so the same command resumes.")
        results, predictions = study.run(job.batch_size, job.cache / "icl")
        runs.append(entry | results)
        job.record("predictions.jsonl", predictions)
    report(job.labelled(runs), list(dict.fromkeys(settings.experiments)), job)
    return runs
