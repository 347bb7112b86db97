"""`task=puzzles`: accuracy against steps or loops, with every prediction saved."""

import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from matplotlib.ticker import ScalarFormatter
from pydantic import NonNegativeInt, PositiveInt
from tqdm.auto import tqdm

from ccdd.data.sources import make_source
from ccdd.devices import uses_bf16
from ccdd.errors import UserError, require
from ccdd.evaluation.outside import load_causal
from ccdd.evaluation.plots import error_bars, panels, plain, save
from ccdd.evaluation.solving import Answer, ask, few_shot_prompt, solve
from ccdd.evaluation.tables import print_table
from ccdd.evaluation.task import Job, Run, axis
from ccdd.metrics.quality import proportion
from ccdd.pretrained import LanguageModel
from ccdd.puzzles.base import Problem
from ccdd.puzzles.source import PuzzleSource
from ccdd.storage import write_text

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    split: Literal["test", "valid"]
    limit: PositiveInt | None
    outside: str | None
    shots: NonNegativeInt
    sampler: dict[str, Any]


def _puzzle_source(settings: dict[str, Any] | None) -> PuzzleSource:
    source = None if settings is None else make_source(settings)
    if not isinstance(source, PuzzleSource):
        raise UserError(
            "task=puzzles needs puzzles: a checkpoint that was trained on some, or a choice such as data=sat5."
        )
    return source


class _Grader:
    def __init__(self, job: Job, settings: Settings) -> None:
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

    def checkpoint(self, model: LanguageModel, name: str) -> Run:
        job, spec, own = self.job, model.spec, model.config["data"]
        require(spec.layout == "pairs", f"{name} was not trained on prompts and answers. Fine-tune it on the puzzle.")
        samplers = {steps: model.sampler(**{**self.settings.sampler, "steps": steps}) for steps in self.steps}
        source = _puzzle_source(job.data or own)
        problems, left_out = source.problems(self.settings.split)[: self.settings.limit], 0
        # A source keeps its own test problems out of training. Any others have to be checked.
        if own["kind"] == source.kind and own["puzzle"] == source.puzzle and source.settings() != own:
            seen = _puzzle_source(own).seen(problems)
            problems, left_out = [problem for problem, old in zip(problems, seen, strict=True) if not old], sum(seen)
            require(problems, f"{name} was trained on every one of these problems. Give it others.")
            if left_out:
                log.warning(f"{name} was trained on {left_out} of these problems, so they are left out.")
        prompts = [problem.prompt for problem in problems]
        with model.autocast():  # model=ar has one sampler for all step counts
            answers = {
                sampler: solve(model.denoiser, spec, prompts, sampler, job.seed, job.batch_size, job.device)
                for sampler in tqdm(dict.fromkeys(samplers.values()), name, leave=False, disable=None)
            }
        run = self._grade(name, source, problems, {steps: answers[sampler] for steps, sampler in samplers.items()})
        sampler = {key: value for key, value in asdict(samplers[self.steps[0]]).items() if key != "steps"}
        return run | {"left_out": left_out, "sampler": sampler}

    def outside(self, name: str, data: dict[str, Any] | None) -> Run:
        job, settings, source = self.job, self.settings, _puzzle_source(data)
        require(
            settings.split == "test", "An outside model's examples are the validation problems. Use task.split=test."
        )
        dtype = torch.bfloat16 if uses_bf16(job.precision, job.device) else torch.float32
        tokenizer, model = load_causal(
            name, job.device, dtype, "Set task.outside to a causal model's hub id or folder."
        )
        examples, problems = source.problems("valid"), source.problems("test")[: settings.limit]
        require(settings.shots <= len(examples), f"task.shots={settings.shots} needs a larger data.valid_size.")
        room = 8 + max(len(example.answer) for example in examples)  # at worst a token for each character
        shots = examples[: settings.shots]
        texts = [few_shot_prompt(tokenizer, source.rules.instruction, shots, problem.prompt) for problem in problems]
        starts = tqdm(range(0, len(texts), job.batch_size), name, leave=False, disable=None)
        answers = [answer for i in starts for answer in ask(tokenizer, model, texts[i : i + job.batch_size], room)]
        run = self._grade(name, source, problems, dict.fromkeys(self.steps, answers))
        return {"checkpoint": name, "model": "outside", "shots": settings.shots} | run


def _report(runs: list[Run], path: Path) -> None:
    rows = []
    figure, (panel,) = panels(1, width=6.5)
    for run in runs:
        stepless = run["model"] in ("ar", "outside")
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


def evaluate(job: Job, settings: Settings) -> list[Run]:
    grader, runs = _Grader(job, settings), []
    for model, entry in job.models():
        runs.append(entry | grader.checkpoint(model, entry["checkpoint"]))
    if settings.outside is not None:
        first = {key: value for key, value in runs[0]["data"].items() if key != "split"} if runs else None
        runs.append(grader.outside(settings.outside, job.data or first))
    write_text(job.new_file("predictions.jsonl"), "".join(json.dumps(row) + "\n" for row in grader.predictions))
    _report(runs, job.new_file("puzzles.png"))
    return runs
