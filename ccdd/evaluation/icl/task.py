"""`task=icl`: the experiments on in-context learning, fitted to a model's window, with their plots and tables."""

import logging
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from tqdm.auto import tqdm

from ccdd.common.devices import shared_out
from ccdd.common.errors import require
from ccdd.common.registry import register
from ccdd.common.storage import fingerprint, remembered
from ccdd.evaluation.icl.data import DataSets
from ccdd.evaluation.icl.experiments import Experiments, Figures, Outcome, summarise
from ccdd.evaluation.icl.prompts import Condition, build_prompt, greedy_tokens, window
from ccdd.evaluation.job import Job, Run
from ccdd.evaluation.plots import SHARES, chart, grouped, save
from ccdd.evaluation.settings import IclSettings, IclTaskSettings
from ccdd.evaluation.tables import Row, cell, print_table, tabulate, write_page
from ccdd.models.model import Model

FORMAT = 1
BY_SHOTS = ("shots", "abstract")
NEEDS_RIGHT = "A causal or block model cannot read the examples to the right of the question."
log = logging.getLogger(__name__)
HEADLINES = ("accuracy", "recency_gap", "recency_gap_question_left", "ddr", "deviation")
LAYOUT = ("nearest {nearest}", "question {question}")
CHARTS = {  # the label of the y axis, and the arguments of `chart`
    "shots": ("accuracy", "shots", "accuracy", "{dataset}"),
    "abstract": ("accuracy", "shots", "accuracy", "{dataset}"),
    "flip": ("accuracy on the default labels", "shots", "accuracy", "{labels[0]}/{labels[1]}", "{label}", "{order}"),
    "position": ("accuracy less that of a random order", "shots", "over_random", "{label}", *LAYOUT),
    "direction": ("share of answers in the left scheme", "expected", "{rate}", "{schemes}"),
}
UNABLE = 0.5  # with more answers than this outside the label set, a bias figure says little
FIXED = 0.9  # likewise, with more of them the same


class Study(Experiments):
    """Plans every experiment before it runs any, so that a prompt which does not fit is found at once.

    With `fit`, an experiment shrinks to the examples that fit. Without, it is refused.
    """

    def __init__(self, model: Model, settings: IclSettings, datasets: DataSets, fit: bool) -> None:
        require(
            model.spec.method.predicts_one_mask,
            f"{model.path} has never seen a mask among clean tokens, so it cannot answer these prompts.",
        )
        super().__init__(model, settings, datasets, fit)
        self.length_of = cache(lambda text: len(model.spec.tokenizer.encode(text)))
        self.refused: dict[str, str] = {}
        self.plans = {name: self._plan(name) for name in dict.fromkeys(settings.experiments)}

    def _fitting(self, condition: Condition) -> int:
        """How many of its examples fit beside its longest question. −1: not even the question does."""
        question = max(condition.questions, key=lambda one: self.length_of(one.question))
        count = len(condition.examples)

        def too_long(shots: int) -> bool:
            shorter = replace(condition, examples=condition.examples[:shots])
            return len(build_prompt(self.model, shorter, question).tokens) > window(self.model)

        return bisect_left(range(count), True, key=too_long) - 1 if too_long(count) else count

    def _allowed(self, name: str, size: int) -> list[tuple[int, Condition]]:
        """The conditions that this model can take, each after the number of its examples that fit."""
        every, sees_right = list(getattr(self, name)(size)), self.model.spec.method.sees_later_text
        conditions = [one for one in every if sees_right or one.before in (None, len(one.examples))]
        if len(conditions) < len(every):
            self.refused[name] = NEEDS_RIGHT
            self.model.warn(f"{NEEDS_RIGHT} For {self.model.path}, {'half of ' * bool(conditions)}{name} is left out.")
        return [(self._fitting(condition), condition) for condition in conditions]

    def _too_long(self, name: str, condition: Condition, count: int) -> None:
        """Refuses, or under `fit` says what is done instead."""
        by_shots, where = name in BY_SHOTS, condition.keys.get("dataset", self.datasets.binary)
        room = f"the window of {self.model.path} ({window(self.model)} tokens)"
        fitting = f"{count} shots of `{where}` fit" if count >= 0 else f"not even a question of `{where}` fits"
        hopeless = count < (0 if by_shots else 2)
        option = f"'task.shots=[{count}]'" if by_shots else f"task.examples={count}"
        fix = "The shortest data is 'task.datasets=[words]' task.binary=words" if hopeless else f"Set {option}"
        require(
            self.fit,
            f"In {name}, {fitting} {room}, and {len(condition.examples)} were asked for. Nothing is cut.\n"
            f"{fix}. With task.fit=true, each experiment takes what fits.",
        )
        self.model.warn(f"In {name}, {fitting} {room}, so {'it is left out' if hopeless else 'it uses no more'}.")

    def _plan_by_shots(self, name: str) -> list[Condition]:
        """Each data set has its own limit."""
        fitting, kept = self._allowed(name, max(self.settings.shots)), {}
        for count, condition in sorted(fitting, key=lambda pair: pair[0]):
            if count < len(condition.examples):
                self._too_long(name, condition, count)
        for count, condition in (pair for pair in fitting if pair[0] >= 0):
            keys = condition.keys | {"shots": count}
            kept[keys["dataset"], count] = replace(condition, keys=keys, examples=condition.examples[:count])
        return list(kept.values())

    def _plan(self, name: str) -> list[Condition]:
        if name in BY_SHOTS:
            return self._plan_by_shots(name)
        size = self.settings.examples
        if self.fit and name != "position":
            size = min(size, len(self.datasets.task(self.datasets.binary).examples) // 2 * 2)
        while size >= 2:
            fitting = self._allowed(name, size)
            short = [pair for pair in fitting if pair[0] < len(pair[1].examples)]
            if not short:
                return [condition for _, condition in fitting]
            count, condition = min(short, key=lambda pair: (pair[0], -len(pair[1].examples)))
            size = count // 2 * 2
            self._too_long(name, condition, size)
        return []

    def run(self, batch_size: int, folder: Path | None = None) -> tuple[Figures, list[dict[str, Any]]]:
        """Each experiment's figures, and every prediction. `folder` keeps the answers."""
        results, predictions, key = Figures(), [], folder and self.model.identity()

        def answer(condition: Condition) -> list[int]:
            prompts = [build_prompt(self.model, condition, question) for question in condition.questions]
            longest = max(len(prompt.tokens) for prompt in prompts)
            require(longest <= window(self.model), f"{self.model.path} cannot read {longest} tokens. Use fewer shots.")
            tokens = partial(greedy_tokens, self.model, prompts, batch_size)
            path = folder and folder / f"{fingerprint(FORMAT, key, prompts)}.json"
            return remembered(path, lambda: {"format": FORMAT, "tokens": tokens()})["tokens"] if path else tokens()

        for name, conditions in self.plans.items():
            progress = tqdm(conditions, name, unit="condition", leave=False, disable=None if folder else True)
            answered = zip(conditions, shared_out(answer, progress), strict=True)
            outcomes = [Outcome.of(self.model.spec.tokenizer, *pair) for pair in answered]
            for condition, labels, answers, *_ in outcomes:
                for question, text, label in zip(condition.questions, answers, labels, strict=True):
                    asked = {"text": question.question, "target": question.label or None}
                    predictions.append({"experiment": name, **condition.keys, **asked, "answer": text, "label": label})
            results[name] = summarise(name, outcomes) if outcomes else {"refused": "No prompt of it can be asked."}
            results[name] |= {"refused": self.refused[name]} if name in self.refused else {}
        return results, predictions


def _points(found: Row) -> list[Row]:
    """The rows to plot. A random order is the zero of `position`, and `direction` has a curve of all schemes first."""
    if "curve" not in found:
        return [row for row in found.get("rows", []) if row.get("nearest") != "random"]
    points = [point | {"schemes": "all schemes", "rate": "left"} for point in found["curve"]]
    for row in found["rows"]:
        schemes, expected = f"{row['left']} | {row['right']}", row["switch"] / row["shots"]
        points.append(row | {"schemes": schemes, "rate": "left_rate", "expected": expected})
    return points


def _plot(name: str, rows: list[Row]) -> Figure:
    ylabel, *arguments = CHARTS[name]
    xlabel = "share of the examples on the left" if name == "direction" else "shots"
    limits, columns = None if name == "position" else SHARES, 5 if name == "abstract" else 3
    figure = chart(rows, *arguments, columns=columns, size=(3.1, 2.8), xlabel=xlabel, ylim=limits)
    figure.supylabel(f"{ylabel},\nwith its 95% interval", fontsize="medium", ma="center")
    for panel in figure.axes:
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=xlabel == "shots"))
        if name == "flip":
            for own in grouped(rows, "{checkpoint}").values():  # under `fit`, each model flips at its own place
                panel.axvline(own[-1]["shots"] / 2, color="grey", linewidth=1)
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
        yield found | {"figure": key, "value": cell(found, key), "shots": shots, "note": _caution(found)}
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
        prompts = sum(len(condition.questions) for plan in study.plans.values() for condition in plan)
        log.info(f"{model.path}: {prompts:,} prompts. Finished conditions are kept, so the same command resumes.")
        results, predictions = study.run(job.batch_size, job.cache / "icl")
        runs.append(entry | results)
        job.record("predictions.jsonl", predictions)
    report(job.labelled(runs), list(dict.fromkeys(settings.experiments)), job)
    return runs
