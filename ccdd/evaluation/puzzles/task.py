"""`task=puzzles`: accuracy against steps or loops, with every prediction saved."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from matplotlib.ticker import ScalarFormatter
from tqdm.auto import tqdm

from ccdd.common.errors import UserError, require
from ccdd.common.registry import register
from ccdd.common.storage import write_text
from ccdd.data.sources.build import make_source
from ccdd.evaluation.job import Job, Run
from ccdd.evaluation.plots import error_bars, panels, plain, save
from ccdd.evaluation.puzzles.solving import Answer, FewShotExamples, solve
from ccdd.evaluation.quality import proportion
from ccdd.evaluation.settings import PuzzlesSettings, axis
from ccdd.evaluation.tables import print_table
from ccdd.models.model import LanguageModel
from ccdd.puzzles.base import Problem
from ccdd.puzzles.source import PuzzleSource

log = logging.getLogger(__name__)


def puzzle_source(settings: dict[str, Any] | None) -> PuzzleSource:
    source = None if settings is None else make_source(settings)
    if not isinstance(source, PuzzleSource):
        raise UserError(
            "This task needs puzzles: a checkpoint that was trained on some, or a choice such as data=sat5."
        )
    return source


def unseen(model: LanguageModel, source: PuzzleSource, problems: list[Problem]) -> list[Problem]:
    """A source keeps its own test problems out of training. Any others have to be checked."""
    own = model.config.get("data") or {}
    if own.get("kind") != source.kind or own["puzzle"] != source.puzzle or source.settings() == own:
        return problems
    seen = puzzle_source(own).seen(problems)
    require(not all(seen), f"{model.path} was trained on every one of these problems. Give it others.")
    if any(seen):
        log.warning(f"{model.path} was trained on {sum(seen)} of these problems, so they are left out.")
    return [problem for problem, old in zip(problems, seen, strict=True) if not old]


class _Evaluation:
    def __init__(self, job: Job, settings: PuzzlesSettings) -> None:
        self.job, self.settings = job, settings
        self.steps = axis(settings.sampler["steps"], "steps")
        self.predictions: list[dict[str, Any]] = []

    def _grade(self, name: str, source: PuzzleSource, problems: list[Problem], answers: dict[int, list[Answer]]) -> Run:
        rules, count = source.rules, len(problems)
        run: Run = {key: {} for key in ("accuracy", "accuracy_ci", "accuracy_their_grader", "nfe")}
        for steps, given in answers.items():
            rows: list[dict[str, Any]] = [
                {
                    "checkpoint": name,
                    "steps": steps,
                    "prompt": problem.prompt,
                    "prediction": answer.text,
                    "reference": problem.answer,
                    "correct": rules.grade(problem.prompt, answer.text),
                    "their_grader": rules.their_grade(problem.prompt, answer.text, problem.answer),
                    "nfe": answer.nfe,
                }
                for problem, answer in zip(problems, given, strict=True)
            ]
            self.predictions += rows
            correct, theirs, passes = (sum(row[key] for row in rows) for key in ("correct", "their_grader", "nfe"))
            key, has_references = str(steps), all(problem.answer for problem in problems)
            run["accuracy"][key], run["accuracy_ci"][key] = proportion(correct, count)
            run["accuracy_their_grader"][key] = theirs / count if has_references else None
            run["nfe"][key] = passes / count
        return run | {"problems": count, "data": source.settings() | {"split": self.settings.split}}

    def run(self, model: LanguageModel, name: str) -> Run:
        job, settings, outside = self.job, self.settings, model.spec.needs_examples
        require(
            outside or model.spec.layout == "pairs",
            f"{name} was not trained on prompts and answers. Fine-tune it on the puzzle.",
        )
        require(
            not outside or settings.split == "test",
            "An outside model's examples are the validation problems. Use task.split=test.",
        )
        options = settings.sampler | ({"temperature": settings.sampler["temperature"] or 0.0} if outside else {})
        samplers = {steps: model.sampler(**{**options, "steps": steps}) for steps in self.steps}
        source = puzzle_source(job.data or model.config.get("data"))
        given = source.problems(settings.split)[: settings.limit]
        if not outside:
            source.require_room(given, model.spec.tokenizer, model.spec.seq_len)
        problems, few_shot = (
            unseen(model, source, given),
            FewShotExamples.of(source, settings.shots) if outside else None,
        )
        prompts = [problem.prompt for problem in problems]
        answers = {  # a causal model has one sampler for all step counts
            sampler: solve(model, prompts, sampler, job.seed, job.batch_size, few_shot)
            for sampler in tqdm(dict.fromkeys(samplers.values()), name, leave=False, disable=None)
        }
        run = self._grade(name, source, problems, {steps: answers[sampler] for steps, sampler in samplers.items()})
        sampler = {key: value for key, value in asdict(samplers[self.steps[0]]).items() if key != "steps"}
        shots = {"shots": settings.shots} if outside else {}
        return run | {"left_out": len(given) - len(problems), "sampler": sampler, **shots}


def _report(runs: list[Run], path: Path) -> None:
    rows = []
    figure, (panel,) = panels(1, width=6.5)
    for run in runs:
        stepless = run["model"] in ("ar", "causal")
        for steps, accuracy in list(run["accuracy"].items())[: 1 if stepless else None]:
            (low, high), theirs = run["accuracy_ci"][steps], run["accuracy_their_grader"][steps]
            scores = [f"{accuracy:.1%}", f"{low:.1%} to {high:.1%}", "-" if theirs is None else f"{theirs:.1%}"]
            cost = ["-" if stepless else steps, f"{run['nfe'][steps]:.1f}"]
            rows.append([run["checkpoint"], run["model"], *cost, *scores, str(run["problems"])])
        keys = sorted(run["accuracy"], key=int)
        values = [run["accuracy"][key] for key in keys]
        errors = error_bars(values, [run["accuracy_ci"][key] for key in keys])
        label, style = plain(f"{run['checkpoint'][-40:]} ({run['model']})"), "--" if stepless else "o-"
        panel.errorbar([int(key) for key in keys], values, errors, fmt=style, capsize=3, label=label)
    panel.set_xscale("log", base=2)
    panel.set_xticks([int(key) for key in runs[0]["accuracy"]])
    panel.xaxis.set_major_formatter(ScalarFormatter())
    panel.set(xlabel="steps or loops", ylabel="accuracy, with its 95% interval", ylim=(-0.02, 1.02))
    panel.legend(frameon=False, fontsize="small")
    save(figure, path)
    header = ["run", "model", "steps", "passes", "accuracy", "95% interval", "their grader", "problems"]
    print_table("Accuracy by the rules, and by the grader of HKUNLP/diffusion-vs-ar", header, rows)


@register("task", "puzzles")
def evaluate(job: Job, settings: PuzzlesSettings) -> list[Run]:
    evaluation = _Evaluation(job, settings)
    runs = [entry | evaluation.run(model, entry["checkpoint"]) for model, entry in job.models()]
    write_text(job.new_file("predictions.jsonl"), "".join(json.dumps(row) + "\n" for row in evaluation.predictions))
    _report(runs, job.new_file("puzzles.png"))
    return runs
