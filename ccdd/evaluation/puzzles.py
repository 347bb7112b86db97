"""`task=puzzles`: accuracy against steps or loops, whole or with what one pass hands to the next ablated."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from operator import or_
from typing import NamedTuple, cast

from torch import Tensor
from tqdm.auto import tqdm

from ccdd.common.errors import UserError, require
from ccdd.common.options import get
from ccdd.common.registry import register
from ccdd.data.loaders import sampled
from ccdd.data.messages import Message
from ccdd.data.sources.build import make_source
from ccdd.evaluation.job import Job, Run
from ccdd.evaluation.plots import SHARES, chart, grouped, log_axis, save
from ccdd.evaluation.quality import entries, paired_change, proportion, ratio
from ccdd.evaluation.settings import PuzzlesSettings, axis
from ccdd.evaluation.tables import Row, show
from ccdd.formats.checkpoint import lineage
from ccdd.models.generate import Observer, Sample, batches
from ccdd.models.model import Model
from ccdd.puzzles.base import Problem, Puzzle
from ccdd.puzzles.source import PuzzleSource
from ccdd.sampling.canvas import Canvas
from ccdd.sampling.settings import Sampler
from ccdd.sampling.state import State

Answer = tuple[str, int]  # its text, and the network passes that it took
log = logging.getLogger(__name__)
Graded = dict[int, list[Row]]  # the lines of predictions.jsonl, by the number of steps
SCORES = ("nfe", "accuracy", "accuracy_ci", "accuracy_their_grader", "change", "change_ci")
COLUMNS = ("checkpoint", "model", "steps", "nfe:.1f", "accuracy:.1%", "accuracy_their_grader:.1%", "problems")


class FewShotExamples(NamedTuple):
    """What an outside model is told of a puzzle."""

    instruction: str
    shots: Sequence[Problem]
    room: int  # tokens for its answer

    @classmethod
    def of(cls, source: PuzzleSource, shots: int) -> "FewShotExamples":
        """From the validation problems. At worst an answer takes a token for each character."""
        examples = source.problems("valid")
        require(shots <= len(examples), f"task.shots={shots} needs a larger data.valid_size.")
        return cls(source.rules.instruction, examples[:shots], 8 + max(len(example.answer) for example in examples))


def few_shot_opening(model: Model, few_shot: FewShotExamples, prompt: str) -> Canvas:
    """A conversation for a chat model, and lines to continue for any other."""
    examples = "".join(f"Problem: {problem}\nAnswer: {answer}\n\n" for problem, answer in few_shot.shots)
    turns = [text for shot in few_shot.shots for text in shot] + [prompt]
    turns[0] = f"{few_shot.instruction}\n\n{turns[0]}"
    messages = [Message("assistant" if number % 2 else "user", text) for number, text in enumerate(turns)]
    return model.prompt_canvas(f"{few_shot.instruction}\n\n{examples}Problem: {prompt}\nAnswer:", messages)


def puzzle_canvas(model: Model, prompt: str, few_shot: FewShotExamples | None = None) -> Canvas:
    """Our models fill the whole window after a prompt, so they are not told the answer's length either."""
    if few_shot is None or not model.spec.needs_examples:
        return model.with_room(model.prompt_canvas(prompt))
    opening = few_shot_opening(model, few_shot, prompt)
    require(
        len(opening.tokens) + few_shot.room <= model.spec.seq_len,
        f"The prompt takes {len(opening.tokens)} tokens and the answer may take {few_shot.room}, but {model.path} "
        f"reads only {model.spec.seq_len}. Lower task.shots, or choose another model.",
    )
    return model.with_room(opening, few_shot.room)


def puzzle_answer(model: Model, sample: Sample) -> str:
    """Of an outside model's reply, the first line."""
    return sample.answer.strip().partition("\n")[0].strip() if model.spec.needs_examples else sample.answer


def solve(
    model: Model, canvases: Sequence[Canvas], sampler: Sampler, seed: int, batch_size: int, *observers: Observer
) -> list[Answer]:
    """A solver never sees the references."""
    samples = model.sample(canvases, sampler, seed, batch_size, observers=observers)
    return [(puzzle_answer(model, sample), sample.nfe) for sample in samples]


def _carried(state: State, part: str) -> list[Tensor]:
    """What the next pass will read, to be changed in place."""
    parts = (state.latents, state.estimate) if part == "latent" else [state.memory]
    return [held for held in parts if held is not None]


class Forgetting(Observer):
    """Each pass gets an empty memory, as the first does."""

    def see(self, step: State) -> None:
        for state in _carried(step, "memory"):
            state.zero_()


class Swapping(Observer):
    """After each step a problem gets the `part` of its donor, which is solved beside it, undisturbed.

    Both have the same noise, so their states differ only by the problem. A donor that has finished gives its last.
    """

    def __init__(self, part: str, model: Model, donors: Sequence[str], sampler: Sampler, seed: int) -> None:
        self.part, self.model, self.donors, self.sampler, self.seed = part, model, donors, sampler, seed

    def begin(self, index: Tensor, free: Tensor) -> None:
        model, numbers = self.model, index.tolist()
        canvases = [puzzle_canvas(model, self.donors[number]) for number in numbers]
        (batch,) = batches(model.spec, canvases, len(numbers), model.device, first_index=numbers[0])
        self.steps = (_carried(step, self.part) for step in batch.steps(model.denoiser, self.sampler, self.seed))
        self.given: list[Tensor] = []

    def see(self, step: State) -> None:
        self.given = next(self.steps, self.given)
        for own, other in zip(_carried(step, self.part), self.given, strict=False):
            own.copy_(other)


def donors(rules: Puzzle, prompts: Sequence[str]) -> list[str]:
    """For each problem, the next different one."""
    distinct = {rules.identity(prompt): prompt for prompt in prompts}
    require(len(distinct) > 1, "task.ablations swaps states between problems, so it needs two different ones.")
    first, *rest = distinct.values()
    following = dict(zip(distinct, [*rest, first], strict=True))
    return [following[rules.identity(prompt)] for prompt in prompts]


def ablated_answers(
    model: Model, rules: Puzzle, prompts: Sequence[str], sampler: Sampler, seed: int, batch_size: int
) -> Iterator[tuple[str, list[Answer]]]:
    """Under each ablation that this model has the part for, by its name."""
    spec, architecture = model.spec, model.spec.architecture
    has_latent = spec.is_joint and sampler.guidance != 0
    like_rows = not spec.variable_length and spec.method.sees_later_text
    canvases = [puzzle_canvas(model, prompt) for prompt in prompts]

    def under(observer: Observer) -> list[Answer]:
        return solve(model, canvases, sampler, seed, batch_size, observer)

    if has_latent:
        yield "latent_dropped", solve(model, canvases, replace(sampler, guidance=0.0), seed, batch_size)
    if has_latent and like_rows and not architecture.jumps:  # a jump starts from fresh noise
        yield "latent_swapped", under(Swapping("latent", model, donors(rules, prompts), sampler, seed))
    if architecture.memory:
        yield "memory_dropped", under(Forgetting())
    if architecture.memory and like_rows:
        yield "memory_swapped", under(Swapping("memory", model, donors(rules, prompts), sampler, seed))


def puzzle_source(job: Job, model: Model, fix: str = "") -> PuzzleSource:
    source = job.source(model) if job.data or "data" in model.config else None
    if not isinstance(source, PuzzleSource):
        raise UserError(f"{model.path} was not trained on puzzles, and `data` names none. Add one, as data=sat5.{fix}")
    return source


def unseen(job: Job, model: Model, source: PuzzleSource, problems: list[Problem]) -> list[Problem]:
    """A source keeps its own test problems out of training, while its files are unchanged. Any others are checked."""
    seen, runs = [False] * len(problems), list(lineage(model.config, model.path))
    is_unsure = bool(runs[-1].get("branch") or runs[-1].get("checkpoint")) and not model.spec.architecture.base
    for run in (run for run in runs if (get(run, "data.kind"), get(run, "data.puzzle")) == ("puzzle", source.puzzle)):
        own, has_changed = run["data"], False
        try:
            has_changed = bool(own.get("train") or own.get("test")) and job.training_text(model, run)[1]
            if source.settings() != own:
                seen = list(map(or_, seen, cast(PuzzleSource, make_source(own)).seen(problems)))
        except UserError:
            if run is model.config and source.settings() != own:
                raise
            is_unsure = True
        require(
            not (has_changed and run is model.config),
            f"The puzzle files of {model.path} have changed since training, so it is not known which problems it has "
            "seen.\nRestore them, and give other problems under another name, as in data=sat5 data.test=FILE.",
        )
        is_unsure |= has_changed
    if is_unsure:
        model.warn(f"{model.path} may have trained on these problems: a parent or a puzzle file is gone or changed.")
    require(not all(seen), f"{model.path} was trained on every one of these problems. Give it others.")
    if any(seen):
        log.warning(f"{model.path} was trained on {sum(seen)} of these problems, so they are left out.")
    return [problem for problem, old in zip(problems, seen, strict=True) if not old]


def _rows(rules: Puzzle, problems: list[Problem], answers: list[Answer]) -> list[Row]:
    return [
        {
            "prompt": prompt,
            "prediction": text,
            "reference": reference,
            "correct": rules.grade(prompt, text),
            "their_grader": rules.their_grade(prompt, text, reference),
            "nfe": nfe,
        }
        for (prompt, reference), (text, nfe) in zip(problems, answers, strict=True)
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


def _measure(job: Job, model: Model, settings: PuzzlesSettings) -> Run:
    outside = model.spec.needs_examples
    if outside:
        require(settings.split == "test", "An outside model is shown the validation problems. Use task.split=test.")
    else:
        require(model.spec.layout == "pairs", f"{model.path} was not trained on prompts and answers. Fine-tune it.")
    options = settings.sampler | ({"temperature": settings.sampler["temperature"] or 0.0} if outside else {})
    samplers = {steps: model.sampler(**options | {"steps": steps}) for steps in axis(options["steps"], "steps")}
    source = puzzle_source(job, model)
    problems = source.problems(settings.split)
    given = [problems[row] for row in sorted(sampled(len(problems), settings.limit, job.seed))]
    if not outside:
        source.require_room(given, model.spec.tokenizer, model.spec.seq_len)
    problems = unseen(job, model, source, given)
    few_shot = FewShotExamples.of(source, settings.shots) if outside else None
    canvases = [puzzle_canvas(model, problem.prompt, few_shot) for problem in problems]
    distinct = tqdm(dict.fromkeys(samplers.values()), "Solving", leave=False, disable=None)  # a causal model has one
    answers = {sampler: solve(model, canvases, sampler, job.seed, job.batch_size) for sampler in distinct}
    graded = {steps: _rows(source.rules, problems, answers[sampler]) for steps, sampler in samplers.items()}
    job.record("predictions.jsonl", ({"steps": steps} | row for steps, rows in graded.items() for row in rows))
    run = _scores(graded) | {"problems": len(problems), "data": source.settings() | {"split": settings.split}}
    if settings.ablations:
        prompts, ablated = [problem.prompt for problem in problems], defaultdict[str, Graded](dict)
        for steps, sampler in tqdm(samplers.items(), "Ablations", leave=False, disable=None):
            for name, own in ablated_answers(model, source.rules, prompts, sampler, job.seed, job.batch_size):
                rows = ablated[name][steps] = _rows(source.rules, problems, own)
                job.record("ablations.jsonl", ({"ablation": name, "steps": steps} | row for row in rows))
        if not ablated:
            log.info(f"{model.path} uses neither a latent nor a memory, so it has no ablations.")
        elif "latent_dropped" in ablated and model.spec.never_dropped_latent:
            log.warning(f"{model.path} was trained with p_drop=0, so latent_dropped uses an untrained branch.")
        run["ablations"] = {name: _scores(own, graded) for name, own in ablated.items()}
    used = {key: value for key, value in asdict(next(iter(answers))).items() if key != "steps"}
    run |= {"left_out": len(given) - len(problems), "causal": model.spec.method.causal, "sampler": used}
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
