"""`task=puzzles`: accuracy against steps or loops, with every prediction saved, and its tables and plots."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import cast

from tqdm.auto import tqdm

from ccdd.common.errors import UserError, require
from ccdd.common.registry import register
from ccdd.data.loaders import sampled
from ccdd.data.sources.build import make_source
from ccdd.evaluation.job import Job, Run
from ccdd.evaluation.plots import SHARES, chart, grouped, log_axis, save
from ccdd.evaluation.puzzles.solving import Answer, FewShotExamples, ablated_answers, solve
from ccdd.evaluation.quality import entries, paired_change, proportion, ratio
from ccdd.evaluation.settings import PuzzlesSettings, axis
from ccdd.evaluation.tables import Row, show
from ccdd.models.model import Model
from ccdd.puzzles.base import Problem, Puzzle
from ccdd.puzzles.source import PuzzleSource
from ccdd.sampling.settings import Sampler

log = logging.getLogger(__name__)
Graded = dict[int, list[Row]]  # the lines of predictions.jsonl, by the number of steps
Samplers = dict[int, Sampler]  # likewise
SCORES = ("nfe", "accuracy", "accuracy_ci", "accuracy_their_grader", "change", "change_ci")
COLUMNS = ("checkpoint", "model", "steps", "nfe:.1f", "accuracy:.1%", "accuracy_their_grader:.1%", "problems")


def puzzle_source(job: Job, model: Model, fix: str = "") -> PuzzleSource:
    source = job.source(model) if job.data or "data" in model.config else None
    if not isinstance(source, PuzzleSource):
        raise UserError(f"{model.path} was not trained on puzzles, and `data` names none. Add one, as data=sat5.{fix}")
    return source


def unseen(model: Model, source: PuzzleSource, problems: list[Problem]) -> list[Problem]:
    """A source keeps its own test problems out of training. Any others have to be checked."""
    own = model.config.get("data") or {}
    if own.get("kind") != source.kind or own["puzzle"] != source.puzzle or source.settings() == own:
        return problems
    seen = cast(PuzzleSource, make_source(own)).seen(problems)
    require(not all(seen), f"{model.path} was trained on every one of these problems. Give it others.")
    if any(seen):
        log.warning(f"{model.path} was trained on {sum(seen)} of these problems, so they are left out.")
    return [problem for problem, old in zip(problems, seen, strict=True) if not old]


def _rows(rules: Puzzle, problems: list[Problem], answers: list[Answer]) -> list[Row]:
    return [
        {
            "prompt": problem.prompt,
            "prediction": answer.text,
            "reference": problem.answer,
            "correct": rules.grade(problem.prompt, answer.text),
            "their_grader": rules.their_grade(problem.prompt, answer.text, problem.answer),
            "nfe": answer.nfe,
        }
        for problem, answer in zip(problems, answers, strict=True)
    ]


def _scores(graded: Graded, whole: Graded | None = None) -> Run:
    """Each figure by the number of steps. An ablation's change is from `whole`, the same problems without it."""
    run: Run = defaultdict(dict)
    for steps, rows in graded.items():
        correct, theirs, passes = (sum(row[key] for row in rows) for key in ("correct", "their_grader", "nfe"))
        key, count, has_references = str(steps), len(rows), all(row["reference"] for row in rows)
        run["accuracy"][key], run["accuracy_ci"][key] = proportion(correct, count)
        run["accuracy_their_grader"][key] = theirs / count if has_references else None
        run["nfe"][key] = passes / count
        if whole:
            gaps = [row["correct"] - other["correct"] for row, other in zip(rows, whole[steps], strict=True)]
            run["change"][key], run["change_ci"][key] = paired_change(gaps.count(1), gaps.count(-1), count)
    return dict(run)


def _ablated(job: Job, model: Model, rules: Puzzle, problems: list[Problem], samplers: Samplers) -> dict[str, Graded]:
    prompts, graded = [problem.prompt for problem in problems], defaultdict[str, Graded](dict)
    for steps, sampler in tqdm(samplers.items(), "Ablations", leave=False, disable=None):
        for name, answers in ablated_answers(model, rules, prompts, sampler, job.seed, job.batch_size):
            graded[name][steps] = _rows(rules, problems, answers)
            job.record("ablations.jsonl", ({"ablation": name, "steps": steps} | row for row in graded[name][steps]))
    if not graded:
        log.info(f"{model.path} uses neither a latent nor a memory, so it has no ablations.")
    elif "latent_dropped" in graded and model.spec.never_dropped_latent:
        log.warning(f"{model.path} was trained with p_drop=0, so latent_dropped uses an untrained branch.")
    return graded


def _measure(job: Job, model: Model, settings: PuzzlesSettings) -> Run:
    outside = model.spec.needs_examples
    require(
        outside or model.spec.layout == "pairs",
        f"{model.path} was not trained on prompts and answers. Fine-tune it on the puzzle.",
    )
    require(
        not outside or settings.split == "test",
        "An outside model's examples are the validation problems. Use task.split=test.",
    )
    options = settings.sampler | ({"temperature": settings.sampler["temperature"] or 0.0} if outside else {})
    samplers = {steps: model.sampler(**options | {"steps": steps}) for steps in axis(options["steps"], "steps")}
    source = puzzle_source(job, model)
    problems = source.problems(settings.split)
    given = [problems[row] for row in sorted(sampled(len(problems), settings.limit, job.seed))]
    if not outside:
        source.require_room(given, model.spec.tokenizer, model.spec.seq_len)
    problems = unseen(model, source, given)
    few_shot = FewShotExamples.of(source, settings.shots) if outside else None
    answers = {  # a causal model has one sampler for all step counts
        sampler: solve(model, [problem.prompt for problem in problems], sampler, job.seed, job.batch_size, few_shot)
        for sampler in tqdm(dict.fromkeys(samplers.values()), "Solving", leave=False, disable=None)
    }
    graded = {steps: _rows(source.rules, problems, answers[sampler]) for steps, sampler in samplers.items()}
    job.record("predictions.jsonl", ({"steps": steps} | row for steps, rows in graded.items() for row in rows))
    run = _scores(graded) | {"problems": len(problems), "data": source.settings() | {"split": settings.split}}
    if settings.ablations:
        ablated = _ablated(job, model, source.rules, problems, samplers)
        run["ablations"] = {name: _scores(rows, graded) for name, rows in ablated.items()}
    sampler = {key: value for key, value in asdict(next(iter(answers))).items() if key != "steps"}
    run |= {"left_out": len(given) - len(problems), "causal": model.spec.method.causal, "sampler": sampler}
    return run | ({"shots": settings.shots} if outside else {})


def _points(runs: Sequence[Run]) -> list[Row]:
    """A row for each run, ablation and number of steps. A causal model's figures are the same for all steps."""
    return [
        run
        | {"ablation": name, "steps": None if run["causal"] else steps}
        | {key: curve[key][steps] for key in SCORES if key in curve}
        for run in runs
        for name, curve in {"whole": run, **run.get("ablations", {})}.items()
        for steps in sorted(curve["accuracy"], key=int)[: 1 if run["causal"] else None]
    ]


def _plot(job: Job, points: list[Row], suffix: str, ylabel: str) -> None:
    looks: Row = {"xlabel": "network passes for each problem", "ylabel": ylabel, "ylim": SHARES}
    whole = [point for point in points if point["ablation"] == "whole"]
    figures = {"puzzles": chart(whole, "nfe", "accuracy", **looks)}
    if ablated := [point for point in points if point.get("ablations")]:
        figures["ablations"] = chart(ablated, "nfe", "accuracy", "{label}", "{ablation}", **looks)
    for name, figure in figures.items():
        for panel in figure.axes:
            log_axis(panel, "x", base=2)
        save(figure, job.new_file(f"{name}{suffix}.png"))


def plot_seeds(job: Job, runs: Sequence[Run], groups: Sequence[Row]) -> None:
    """A curve for each of a comparison's `groups`, if any has several seeds."""
    names = {one["checkpoint"]: f"{own['name']} (n = {len(own['runs'])})" for own in groups for one in own["runs"]}
    points = _points([run | {"label": names[run["checkpoint"]]} for run in runs if run["checkpoint"] in names])
    means = [
        seeds[0] | entries(**{key: ratio([seed[key] for seed in seeds]) for key in ("accuracy", "nfe")})
        for seeds in grouped(points, "{label} {ablation} {steps}").values()
    ]
    if len(names) > len(groups):
        _plot(job, means, "_seeds", "accuracy over seeds, with its 95% interval")


@register("task", "puzzles")
def evaluate(job: Job, settings: PuzzlesSettings) -> list[Run]:
    runs = [entry | _measure(job, model, settings) for model, entry in job.models()]
    points = _points(job.labelled(runs))
    title = "Accuracy by the rules with its 95% interval, and by the grader of HKUNLP/diffusion-vs-ar"
    show(title, [point for point in points if "change" not in point], *COLUMNS)
    title, ablated = "Ablations. A change is in points, paired over the problems", [p for p in points if "change" in p]
    show(title, ablated, "checkpoint", "ablation", "steps", "accuracy:.1%", "change:+.1%")
    _plot(job, points, "", "accuracy, with its 95% interval")
    return runs
