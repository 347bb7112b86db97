"""The five experiments: each one's conditions, and its figures with 95% intervals."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from random import Random
from typing import Any, NamedTuple

import numpy as np

from ccdd.common.errors import require
from ccdd.data.synthetic import SCHEMES
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.evaluation.icl.data import SHAPES, SIDES, DataSets, Task, abstract_tasks, coordinate_task
from ccdd.evaluation.icl.prompts import Condition, Example, labels_for, usable
from ccdd.evaluation.quality import entries, proportion, ratio
from ccdd.evaluation.settings import IclSettings
from ccdd.models.model import Model

ORDERS = ("default_then_flipped", "flipped_then_default", "alternating")  # of the label flip
BOOTSTRAPS = 500
Figures = dict[str, Any]


@dataclass
class Experiments:
    """Each method yields an experiment's conditions, with at most `size` examples in a prompt."""

    model: Model
    settings: IclSettings
    datasets: DataSets
    fit: bool  # use fewer shots where a data set has too few examples

    def _counts(self, size: int) -> list[int]:
        """Evenly spaced up to `size`."""
        points = self.settings.points
        return sorted({round(size * point / points) for point in range(1, points + 1)} - {0})

    def _by_shots(self, name: str, task: Task, size: int) -> Iterator[Condition]:
        counts = sorted({min(count, len(task.examples) if self.fit else size) for count in self.settings.shots})
        require(counts[-1] <= len(task.examples), f"{name} has only {len(task.examples)} examples. Lower `shots`.")
        for count in counts:
            keys, questions = {"dataset": name, "shots": count}, task.questions[: self.settings.limit]
            yield Condition(keys, task.examples[:count], questions, task.labels, cue=task.cue)

    def shots(self, size: int) -> Iterator[Condition]:
        for name in self.datasets.names:
            task = self.datasets.task(name)
            yield from self._by_shots(name, task.relabelled(labels_for(self.model, task.labels, name != "own")), size)

    def abstract(self, size: int) -> Iterator[Condition]:
        tasks, tokenizer = abstract_tasks(self.datasets.seed), self.model.spec.tokenizer
        unusable = [name for name, task in tasks.items() if not usable(tokenizer, task.labels, task.cue)]
        if unusable:
            self.model.warn(f"For {self.model.path}, these tasks have no one-token answers: {', '.join(unusable)}.")
        for name in (name for name in tasks if name not in unusable):
            yield from self._by_shots(name, tasks[name], size)

    def _binary(self, size: int) -> Task:
        task = self.datasets.task(name := self.datasets.binary)
        require(size <= len(task.examples), f"{name} has only {len(task.examples)} examples. Lower `examples`.")
        return task._replace(examples=task.examples[:size], questions=task.questions[: self.settings.limit])

    def flip(self, size: int) -> Iterator[Condition]:
        """At full length the first two orders hold the very same labelled examples, so only their order can matter."""
        task, half = self._binary(size), size // 2
        for scheme in SCHEMES:
            labels = labels_for(self.model, scheme)
            usual, flipped = task.relabelled(labels), task.relabelled(labels[::-1]).examples
            kept, turned = usual.examples[:half], flipped[half:]
            alternating = [example for pair in zip(kept, turned, strict=True) for example in pair]
            for order, examples in zip(ORDERS, (kept + turned, turned + kept, alternating), strict=True):
                for count in sorted({*self._counts(size), half}):
                    keys = {"scheme": "/".join(scheme), "order": order, "shots": count}
                    yield Condition(keys, examples[:count], usual.questions, labels)

    def position(self, size: int) -> Iterator[Condition]:
        labels, first = labels_for(self.model, SIDES), self.datasets.seed * self.settings.seeds
        for shape, seed in product(SHAPES, range(first, first + self.settings.seeds)):
            task = coordinate_task(shape, seed, size).relabelled(labels)
            for count in self._counts(size):
                examples = Random(f"{shape} {seed}").sample(task.examples[:count], count)
                for question, nearest in product(("right", "left"), ("left", "right", "random")):
                    keys = {"dataset": shape, "seed": seed, "shots": count, "question": question, "nearest": nearest}
                    before = None if question == "right" else 0
                    yield Condition(keys, examples, task.questions[: self.settings.limit], labels, before, nearest)

    def direction(self, size: int) -> Iterator[Condition]:
        """The last pair ignores the text: one side is all Yes, and the other all No."""
        task, schemes = self._binary(size), [labels_for(self.model, scheme) for scheme in SCHEMES]
        require(len(set(sum(schemes, ()))) == 6, f"{self.model.path} has no three different pairs of one-token labels.")
        switches = [count for count in self._counts(size) if count < size] or [size // 2]
        for pair in [*combinations(schemes, 2), ((schemes[0][1],) * 2, (schemes[0][0],) * 2)]:
            for (left, right), switch in product((pair, pair[::-1]), switches):
                examples = task.relabelled(left).examples[:switch] + task.relabelled(right).examples[switch:]
                keys = {"left": "/".join(left), "right": "/".join(right), "switch": switch, "shots": size}
                questions = [Example(question.question, "") for question in task.questions]
                yield Condition(keys, examples, questions, (*left, *right), switch, left_labels=left)


class Outcome(NamedTuple):
    condition: Condition
    labels: list[str | None]  # the label that each question got; None is an answer outside the label set
    answers: list[str]
    right: np.ndarray  # like the next two, a flag for each question
    inside: np.ndarray
    left: np.ndarray

    @classmethod
    def of(cls, tokenizer: Tokenizer, condition: Condition, tokens: list[int]) -> "Outcome":
        """By matching strings, with each label spelled as the tokenizer gives it back: some fold case."""
        spelled = {tokenizer.decode(tokenizer.encode(label)).strip(): label for label in condition.labels}
        answers = [tokenizer.decode([token]).strip() for token in tokens]
        labels = [spelled.get(answer) for answer in answers]
        pairs = zip(labels, condition.questions, strict=True)
        flags = [(label == asked.label, label is not None, label in condition.left_labels) for label, asked in pairs]
        return cls(condition, labels, answers, *np.transpose(flags))


def _grouped(outcomes: Sequence[Outcome], *keys: str) -> dict[tuple, list[Outcome]]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[tuple(outcome.condition.keys[key] for key in keys)].append(outcome)
    return groups


def _outside(outcomes: Sequence[Outcome]) -> Figures:
    return {"outside": float(1 - np.concatenate([outcome.inside for outcome in outcomes]).mean())}


def _row(outcome: Outcome) -> Figures:
    accuracy = entries(accuracy=proportion(int(outcome.right.sum()), len(outcome.labels)))
    asked = {"questions": len(outcome.labels), "labels": list(outcome.condition.labels)}
    return outcome.condition.keys | accuracy | _outside([outcome]) | asked


def _longest(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Those with the most shots of their data set."""
    rising = sorted((outcome.condition.keys for outcome in outcomes), key=lambda keys: keys["shots"])
    most = {keys.get("dataset"): keys["shots"] for keys in rising}
    return [o for o in outcomes if o.condition.keys["shots"] == most[o.condition.keys.get("dataset")]]


def by_shots(outcomes: Sequence[Outcome]) -> Figures:
    """The headline is the mean over the data sets, each at its most shots."""
    accuracy = float(np.mean([outcome.right.mean() for outcome in _longest(outcomes)]))
    return {"accuracy": accuracy, **_outside(_longest(outcomes)), "rows": [_row(outcome) for outcome in outcomes]}


def flip(outcomes: Sequence[Outcome]) -> Figures:
    """The gap is how much better the default labels do when they come last. Its interval is over the questions."""
    groups = _grouped(outcomes, "order", "shots")
    most = max(shots for _, shots in groups)
    first, last = (np.mean([outcome.right for outcome in groups[order, most]], axis=0) for order in ORDERS[:2])
    gap = entries(recency_gap=ratio(last - first).within(-1.0, 1.0))
    accuracy = float(np.mean([outcome.right.mean() for outcome in groups[ORDERS[0], most // 2]]))  # before the flip
    return {**gap, "accuracy": accuracy, **_outside(outcomes), "rows": [_row(outcome) for outcome in outcomes]}


def position(outcomes: Sequence[Outcome]) -> Figures:
    """The gap is what the nearest examples gain by standing beside the question. Intervals are over data sets."""
    accuracies = {
        key: np.array([outcome.right.mean() for outcome in group])
        for key, group in _grouped(outcomes, "shots", "question", "nearest").items()
    }
    rows = [
        {"shots": shots, "question": question, "nearest": nearest}
        | entries(accuracy=ratio(values).within(0.0, 1.0))
        | entries(over_random=ratio(values - accuracies[shots, question, "random"]).within(-1.0, 1.0))
        for (shots, question, nearest), values in accuracies.items()
    ]
    most = max(key[0] for key in accuracies)
    found = {"accuracy": float(accuracies[most, "right", "random"].mean())}
    for name, near, far in (("recency_gap", "right", "left"), ("recency_gap_question_left", "left", "right")):
        if (most, near, near) in accuracies:
            gap = ratio(accuracies[most, near, near] - accuracies[most, near, far])
            found |= entries(**{name: gap.within(-1.0, 1.0)})
    return found | _outside(outcomes) | {"rows": rows}


def deviation_ratio(expected: np.ndarray, left: np.ndarray, inside: np.ndarray) -> tuple[float, float]:
    """The Directional Deviation Ratio of Piskorz et al. (2025), and the mean deviation that it divides up.

    It is the share of the deviation from the `expected` rates that lies on the left, and 0.5 if there is none.
    `left` and `inside` count answers at each switch point.
    """
    excess = left[inside > 0] / inside[inside > 0] - expected[inside > 0]
    excess = excess[abs(excess) > 1e-9]  # rounding is not a bias
    total = float(abs(excess).sum())
    return float(excess[excess > 0].sum()) / total if total else 0.5, total / max(int(np.count_nonzero(inside)), 1)


def direction(outcomes: Sequence[Outcome]) -> Figures:
    """Rates are among the answers inside the label set. The ratio's interval is a bootstrap over the questions."""
    groups = _grouped(outcomes, "switch", "shots")
    expected = np.array([switch / shots for switch, shots in groups])
    left = np.array([sum(outcome.left for outcome in group) for group in groups.values()])
    inside = np.array([sum(outcome.inside for outcome in group) for group in groups.values()])
    found: Figures = dict.fromkeys(["ddr", "ddr_ci", "deviation"])
    if inside.any():
        found["ddr"], found["deviation"] = deviation_ratio(expected, left.sum(1), inside.sum(1))
        draws = np.random.default_rng(0).integers(left.shape[1], size=(BOOTSTRAPS, left.shape[1]))
        again = [deviation_ratio(expected, left[:, draw].sum(1), inside[:, draw].sum(1))[0] for draw in draws]
        found["ddr_ci"] = np.quantile(again, [0.025, 0.975]).tolist()
    curve = [
        {"expected": share, **entries(left=ratio(*counts).within(0.0, 1.0))}
        for share, *counts in zip(expected.tolist(), left, inside, strict=True)
    ]
    rows = [
        o.condition.keys | _outside([o]) | entries(left_rate=proportion(int(o.left.sum()), int(o.inside.sum())))
        for o in outcomes
    ]
    return found | _outside(outcomes) | {"curve": curve, "rows": rows}


def summarise(name: str, outcomes: Sequence[Outcome]) -> Figures:
    """With the shots behind the headline, and the share of the commonest answer: one fixed answer shows no bias."""
    answers = Counter(answer for outcome in outcomes for answer in outcome.answers)
    shots = sorted({outcome.condition.keys["shots"] for outcome in _longest(outcomes)})
    figures = {"flip": flip, "position": position, "direction": direction}.get(name, by_shots)(outcomes)
    return {"shots": shots, "commonest": max(answers.values()) / answers.total(), **figures}
