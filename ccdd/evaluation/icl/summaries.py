"""From answers to each experiment's figures, with 95% intervals."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ccdd.evaluation.icl.direction import DirectionalDeviationRatio
from ccdd.evaluation.icl.experiments import ORDERS
from ccdd.evaluation.icl.prompts import Condition
from ccdd.evaluation.quality import Estimate, proportion, ratio

BOOTSTRAPS = 500
Figures = dict[str, Any]


class Outcome(NamedTuple):
    condition: Condition
    labels: list[str | None]  # the label that each question got; None is an answer outside the label set
    answers: list[str]

    @property
    def right(self) -> np.ndarray:
        return np.array([label == q.label for label, q in zip(self.labels, self.condition.questions, strict=True)])

    @property
    def inside(self) -> np.ndarray:
        return np.array([label is not None for label in self.labels])

    @property
    def left(self) -> np.ndarray:
        return np.array([label in self.condition.left_labels for label in self.labels])


def _named(name: str, estimate: Estimate) -> Figures:
    return {name: estimate.value, f"{name}_ci": estimate.interval}


def _grouped(outcomes: Sequence[Outcome], *keys: str) -> dict[tuple, list[Outcome]]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[tuple(outcome.condition.keys[key] for key in keys)].append(outcome)
    return groups


def _outside(outcomes: Sequence[Outcome]) -> Figures:
    return {"outside": float(1 - np.concatenate([outcome.inside for outcome in outcomes]).mean())}


def _row(outcome: Outcome) -> Figures:
    accuracy = _named("accuracy", proportion(int(outcome.right.sum()), len(outcome.labels)))
    return (
        outcome.condition.keys
        | accuracy
        | _outside([outcome])
        | {"questions": len(outcome.labels), "labels": list(outcome.condition.labels)}
    )


def _longest(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Those with the most shots of their data set."""
    most: dict[Any, int] = defaultdict(int)
    for keys in (outcome.condition.keys for outcome in outcomes):
        most[keys.get("dataset")] = max(most[keys.get("dataset")], keys["shots"])
    return [o for o in outcomes if o.condition.keys["shots"] == most[o.condition.keys.get("dataset")]]


def by_shots(outcomes: Sequence[Outcome]) -> Figures:
    """The headline is the mean over the data sets, each at its most shots."""
    accuracy = float(np.mean([outcome.right.mean() for outcome in _longest(outcomes)]))
    return {"accuracy": accuracy, **_outside(_longest(outcomes)), "rows": [_row(outcome) for outcome in outcomes]}


def flip(outcomes: Sequence[Outcome]) -> Figures:
    """The gap is how much better the default labels do when they come last. Its interval is over the questions."""
    orders = {
        key[0]: np.mean([o.right for o in group], axis=0)
        for key, group in _grouped(_longest(outcomes), "order").items()
    }
    gap = _named("recency_gap", ratio(orders[ORDERS[1]] - orders[ORDERS[0]]))
    before_flip = [
        o
        for o in outcomes
        if o.condition.keys["order"] == ORDERS[0]
        and 2 * o.condition.keys["shots"] == _longest(outcomes)[0].condition.keys["shots"]
    ]
    accuracy = float(np.mean([outcome.right.mean() for outcome in before_flip]))
    return {**gap, "accuracy": accuracy, **_outside(outcomes), "rows": [_row(outcome) for outcome in outcomes]}


def position(outcomes: Sequence[Outcome]) -> Figures:
    """The gap is what the nearest examples gain by standing beside the question. Intervals are over data sets."""
    accuracies = {
        key: np.array([outcome.right.mean() for outcome in group])
        for key, group in _grouped(outcomes, "shots", "question", "nearest").items()
    }
    rows = [
        {"shots": shots, "question": question, "nearest": nearest}
        | _named("accuracy", ratio(values))
        | _named("over_random", ratio(values - accuracies[shots, question, "random"]))
        for (shots, question, nearest), values in accuracies.items()
    ]
    most, other = max(key[0] for key in accuracies), {"left": "right", "right": "left"}
    sides = [side for side in ("right", "left") if (most, side, side) in accuracies]
    gaps = {side: accuracies[most, side, side] - accuracies[most, side, other[side]] for side in sides}
    found = _named("recency_gap", ratio(gaps["right"])) | {
        "accuracy": float(accuracies[most, "right", "random"].mean())
    }
    found |= _named("recency_gap_question_left", ratio(gaps["left"])) if "left" in gaps else {}
    return found | _outside(outcomes) | {"rows": rows}


def _ddr(expected: np.ndarray, left: np.ndarray, inside: np.ndarray) -> tuple[float, float]:
    """The ratio, and the mean deviation that it divides up. `left` and `inside` count answers at each switch point."""
    # Every rank of a training run holds all the answers, so there is nothing to gather.
    metric, answered = DirectionalDeviationRatio(sync_on_compute=False), inside > 0
    metric.update(torch.tensor(expected[answered]), torch.tensor(left[answered] / inside[answered]))
    return float(metric.compute()), float(metric.left + metric.right) / max(int(answered.sum()), 1)


def direction(outcomes: Sequence[Outcome]) -> Figures:
    """Rates are among the answers inside the label set. The ratio's interval is a bootstrap over the questions."""
    groups = _grouped(outcomes, "switch", "shots")
    expected = np.array([switch / shots for switch, shots in groups])
    left, inside = (
        np.array([sum(getattr(o, name) for o in group) for group in groups.values()]) for name in ("left", "inside")
    )
    found: Figures = dict.fromkeys(["ddr", "ddr_ci", "deviation"])
    if inside.any():
        found["ddr"], found["deviation"] = _ddr(expected, left.sum(1), inside.sum(1))
        draws = np.random.default_rng(0).integers(left.shape[1], size=(BOOTSTRAPS, left.shape[1]))
        again = [_ddr(expected, left[:, draw].sum(1), inside[:, draw].sum(1))[0] for draw in draws]
        found["ddr_ci"] = np.quantile(again, [0.025, 0.975]).tolist()
    curve = [
        {"expected": share, **_named("left", ratio(*counts))}
        for share, *counts in zip(expected.tolist(), left, inside, strict=True)
    ]
    rows = [
        o.condition.keys
        | _outside([o])
        | _named(
            "left_rate",
            proportion(int(o.left.sum()), int(o.inside.sum())) if o.inside.any() else Estimate(np.nan, None),
        )
        for o in outcomes
    ]
    return found | _outside(outcomes) | {"curve": curve, "rows": rows}


SUMMARIES: dict[str, Callable[[Sequence[Outcome]], Figures]] = {
    "shots": by_shots,
    "abstract": by_shots,
    "flip": flip,
    "position": position,
    "direction": direction,
}


def summarise(name: str, outcomes: Sequence[Outcome]) -> Figures:
    """With the shots behind the headline, and the share of the commonest answer: one fixed answer shows no bias."""
    answers = Counter(answer for outcome in outcomes for answer in outcome.answers)
    shots = sorted({outcome.condition.keys["shots"] for outcome in _longest(outcomes)})
    return {"shots": shots, "commonest": max(answers.values()) / answers.total(), **SUMMARIES[name](outcomes)}
