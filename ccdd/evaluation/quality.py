"""The quality and diversity of sets of samples, with 95% intervals. docs/evaluating.md defines each figure."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy  # which imports a part when it is first used, and scipy.stats takes half a second

from ccdd.data.corpus import Language

GROUPS = 20  # of the jackknife
Numbers = Sequence[float] | np.ndarray
Interval = tuple[float, float]


@dataclass(frozen=True)
class Scored:
    text: str
    tokens: list[int]  # those that were generated, in the model's own vocabulary
    nfe: int = 0
    judge_nats: float = 0.0
    judge_tokens: int = 0


class Estimate(NamedTuple):
    value: float
    interval: Interval | None

    def within(self, low: float, high: float) -> "Estimate":
        """With its interval cut to the values that the figure can take."""
        return Estimate(self.value, self.interval and (max(self.interval[0], low), min(self.interval[1], high)))


def entries(**figures: Estimate) -> dict[str, Any]:
    """As results.json holds them: each value under its name, and its interval under `<name>_ci`."""
    return {key: part for name, pair in figures.items() for key, part in zip((name, f"{name}_ci"), pair, strict=True)}


def student(value: float, stderr: float, count: int) -> Estimate:
    """With Student's interval, for a standard error that was taken between `count` independent parts."""
    margin = float(scipy.special.stdtrit(count - 1, 0.975) * stderr)
    return Estimate(value, (value - margin, value + margin) if math.isfinite(margin) else None)


def exponential(estimate: Estimate) -> Estimate:
    """From nats to a perplexity."""
    value, *ends = np.exp(np.minimum([estimate.value, *(estimate.interval or ())], 700)).tolist()
    return Estimate(value, (ends[0], ends[1]) if ends else None)


def ngrams(tokens: Sequence[int], n: int) -> list[tuple[int, ...]]:
    return list(zip(*(tokens[i:] for i in range(n)), strict=False))


def entropy(tokens: Sequence[int]) -> float:
    """Of one sample's token frequencies, in nats."""
    return -sum(count / len(tokens) * math.log(count / len(tokens)) for count in Counter(tokens).values())


def repetition(tokens: Sequence[int]) -> float:
    """The share of a sample's 4-grams that it has used before."""
    grams = ngrams(tokens, 4)
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def ratio(numerators: Numbers, denominators: Numbers | None = None) -> Estimate:
    """Σ numerators / Σ denominators (the mean, without any), over independent items, with a t interval."""
    top = np.asarray(numerators, dtype=float)
    bottom = np.ones_like(top) if denominators is None else np.asarray(denominators, dtype=float)
    value = float(top.sum() / bottom.sum()) if bottom.sum() else math.nan
    if len(top) < 2 or math.isnan(value):
        return Estimate(value, None)
    return student(value, (top - value * bottom).std(ddof=1) * math.sqrt(len(top)) / bottom.sum(), len(top))


def proportion(hits: int, count: int) -> Estimate:
    """With Wilson's interval, which is still right at 0% and 100%."""
    if not count:
        return Estimate(math.nan, None)
    low, high = scipy.stats.binomtest(hits, count).proportion_ci(method="wilson")
    return Estimate(hits / count, (float(low), float(high)))


def paired_change(gained: int, lost: int, count: int) -> Estimate:
    """In a proportion of the same items. Bonett and Price's interval keeps its width when few or none change."""
    up, down = (gained + 1) / (count + 2), (lost + 1) / (count + 2)
    margin = float(scipy.special.ndtri(0.975)) * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    return Estimate((gained - lost) / count, (up - down - margin, up - down + margin)).within(-1.0, 1.0)


def jackknife_groups(seeds: Sequence[Sized]) -> int:
    return min(GROUPS, *map(len, seeds))


def jackknife(values: Sequence[float], without: Sequence[Sequence[float]]) -> Estimate:
    """The mean of each seed's figure. `without` holds, for each seed, its figure with each group of samples left out.

    It suits a figure that depends on the number of samples, which rules out the bootstrap. It errs on the wide side.
    """
    groups = len(without[0])
    variance = (groups - 1) * float(np.var(without, axis=1).sum())
    return student(float(np.mean(values)), math.sqrt(variance) / len(values), groups)


def variety(seeds: Sequence[Sequence[Scored]], items: Callable[[Scored], Iterable[Hashable]], share: bool) -> Estimate:
    """How many different items one seed's samples hold (or their share of all its items), averaged over the seeds."""
    groups, values, without = jackknife_groups(seeds), [], []
    for samples in seeds:
        parts = [[item for sample in samples[group::groups] for item in items(sample)] for group in range(groups)]
        holders = Counter(item for part in parts for item in set(part))
        total = sum(map(len, parts))
        values.append(len(holders) / (max(total, 1) if share else 1))
        left = [(len(holders) - sum(holders[item] == 1 for item in set(part)), total - len(part)) for part in parts]
        without.append([different / (max(count, 1) if share else 1) for different, count in left])
    return jackknife(values, without)


def summarise(seeds: Sequence[Sequence[Scored]], language: Language | None, judged: bool) -> dict[str, Estimate]:
    """`seeds` holds the samples of each seed. They are pooled, except for the figures that count different things."""
    samples = [sample for seed in seeds for sample in seed]
    figures = {"nfe": ratio([sample.nfe for sample in samples])}
    if judged:
        nats = ratio([sample.judge_nats for sample in samples], [sample.judge_tokens for sample in samples])
        figures["gen_ppl"] = exponential(nats)
    figures["entropy"] = ratio([entropy(sample.tokens) for sample in samples])
    figures["repetition"] = ratio([repetition(sample.tokens) for sample in samples])
    for n in (1, 2, 3):
        figures[f"distinct_{n}"] = variety(seeds, lambda sample, n=n: ngrams(sample.tokens, n), share=True)  # type: ignore[misc]
    if language is not None:
        valid = {sample.text: [language.canonical(sample.text)] * language.is_valid(sample.text) for sample in samples}
        figures["validity"] = proportion(sum(len(valid[sample.text]) for sample in samples), len(samples))
        figures["coverage"] = variety(seeds, lambda sample: valid[sample.text], share=False)
    return figures


def collapse_signs(
    cell: dict[str, Estimate], real: dict[str, Estimate], language: Language | None, count: int, as_many: bool
) -> list[str]:
    """The ways in which a cell is clearly less varied than real text: its whole interval lies past a threshold.

    `count` is the samples of one seed. Distinct n-grams compare only if there are `as_many` real texts.
    """

    def bounds(name: str) -> Interval:
        return cell[name].interval or (cell[name].value, cell[name].value)

    signs = {
        "low entropy": bounds("entropy")[1] < 0.95 * real["entropy"].value,
        "repetition": bounds("repetition")[0] > real["repetition"].value + 0.05,
        "few distinct 3-grams": as_many and bounds("distinct_3")[1] < 0.8 * real["distinct_3"].value,
    }
    if language is not None:
        draws, size = cell["validity"].value * count, language.size  # of equally likely texts
        expected = draws if size > 1e15 else -size * math.expm1(draws * math.log1p(-1 / size))
        signs["low coverage"] = bounds("coverage")[1] < 0.9 * expected
    return [name for name, present in signs.items() if present]
