"""Each group's mean and spread over seeds, and its difference from the first group, with Student's 95% intervals."""

import logging
import math
import statistics
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from scipy import stats

from ccdd.evaluation.comparison.groups import Group
from ccdd.evaluation.quality import Interval, ratio

log = logging.getLogger(__name__)
BySeed = dict[int | None, float]


class Difference(NamedTuple):
    value: float
    interval: Interval | None
    method: Literal["paired", "welch"] | None  # None: there are too few seeds for an interval
    pairs: int  # the seeds that were paired


def difference(values: BySeed, baseline: BySeed) -> Difference:
    """Paired over the seeds that both have. With fewer than two of those it is Welch's, between independent runs."""
    shared = [seed for seed in values if seed in baseline]
    if len(shared) > 1:
        return Difference(*ratio([values[seed] - baseline[seed] for seed in shared]), "paired", len(shared))
    sides = list(values.values()), list(baseline.values())
    gap = statistics.fmean(sides[0]) - statistics.fmean(sides[1])
    if min(map(len, sides)) < 2:
        return Difference(gap, None, None, 0)
    if not any(map(statistics.variance, sides)):  # Welch's degrees of freedom would be 0 / 0
        return Difference(gap, (gap, gap), "welch", 0)
    low, high = stats.ttest_ind(*sides, equal_var=False).confidence_interval()
    return Difference(gap, (float(low), float(high)), "welch", 0)


def _by_seed(group: Group, figure: str) -> BySeed:
    found = {member.seed: member.figures.get(figure) for member in group.members}
    values = {seed: value for seed, value in found.items() if value is not None and math.isfinite(value)}
    if len(values) < len(found) and any(figure in member.figures for member in group.members):
        absent = ", ".join(member.checkpoint for member in group.members if member.seed not in values)
        outcome = f"The mean of {group.name} is over the others" if values else f"{group.name} has no row for it"
        log.warning(f"{figure} is missing or not finite for {absent}. {outcome}.")
    return values


def figure_rows(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """A row for each figure and each group that has it. The baseline is the first group that has the figure."""
    rows = []
    for figure in dict.fromkeys(name for group in groups for member in group.members for name in member.figures):
        having = {group.name: values for group in groups if (values := _by_seed(group, figure))}
        baseline = next(iter(having), "")
        for name, values in having.items():
            numbers = list(values.values())
            mean, interval = ratio(numbers)
            spread = statistics.stdev(numbers) if len(numbers) > 1 else None
            row = {"figure": figure, "group": name, "seeds": len(numbers), "mean": mean, "std": spread}
            found = (None,) * 5 if name == baseline else (baseline, *difference(values, having[baseline]))
            keys = ("baseline", "difference", "difference_ci", "method", "pairs")
            rows.append(row | {"mean_ci": interval} | dict(zip(keys, found, strict=True)))
    return rows
