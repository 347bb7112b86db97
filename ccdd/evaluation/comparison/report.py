"""Each task's figures, as each group's mean over seeds and its difference from the first group, with 95% intervals."""

import logging
import math
import statistics
from collections.abc import Callable, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, Literal, NamedTuple

import scipy

from ccdd.common.options import flatten, within
from ccdd.evaluation.comparison.groups import Group, Member, group_by_settings, shown
from ccdd.evaluation.job import Job, Provenance, Run
from ccdd.evaluation.puzzles.task import plot_seeds
from ccdd.evaluation.quality import Interval, ratio
from ccdd.evaluation.sweep.task import FIGURES, passes_table, varied
from ccdd.evaluation.tables import Row, Table, between, print_table, with_error, write_csv, write_latex

Figures = dict[str, float | None]
OVERLAP = ("bleu", "chrf", "rouge1", "rouge2", "rougeL")
ICL = ("accuracy", "recency_gap", "recency_gap_question_left", "ddr", "outside")
log = logging.getLogger(__name__)
BySeed = dict[int | None, float]
# A run may resume with other values of these, but they change its figures.
RELEVANT = ("max_steps", "sampler", "callbacks", "validation.monitor", "trainer.precision", "trainer.max_time")


def _numbers(values: dict[str, Any], prefix: str = "") -> Figures:
    """Every number at any depth of dictionaries, except standard errors."""
    found: Figures = {}
    for key, value in values.items():
        if isinstance(value, dict):
            found |= _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float | None) and not isinstance(value, bool) and "_stderr" not in str(key):
            found[f"{prefix}{key}"] = value
    return found


def _picked(*keys: str) -> Callable[[Run], Figures]:
    return lambda run: _numbers({key: run[key] for key in keys if key in run})


def _perplexity(run: Run) -> Figures:
    """A run may lack all but the first, by choice or after a warning."""
    if "corpora" in run:
        return _numbers({name: _perplexity(figures) for name, figures in run["corpora"].items()})
    others = ("bits_per_byte", "ppl_in_passes", "ppl_paper", "nll_joint_bound")
    return _picked("ppl_bound", *(key for key in others if run.get(key) is not None))(run)


def _puzzles(run: Run) -> Figures:
    names = ("accuracy", "accuracy_their_grader")
    curves = {name: run[name] for name in names}
    curves |= {f"accuracy {name}": ablated["accuracy"] for name, ablated in run.get("ablations", {}).items()}
    return {f"{name} steps={steps}": value for name, curve in curves.items() for steps, value in curve.items()}


def _curves(run: Run) -> Figures:
    return {f"last {name}": curve["values"][-1] for name, curve in run["curves"].items() if curve["values"]}


def _icl(run: Run) -> Figures:
    experiments = {name: found for name, found in run.items() if isinstance(found, dict)}
    return {f"{name}/{key}": found[key] for name, found in experiments.items() for key in ICL if key in found}


def _lm_eval(run: Run) -> Figures:
    """lm-eval names a metric `name,filter`."""
    return {name.removesuffix(",none"): value for name, value in _numbers(run["tasks"]).items() if "," in name}


def _sweep(runs: Sequence[Run]) -> list[Figures]:
    """Cells meet at equal passes. A model that ignores a swept option, as MDLM does guidance, meets all its values."""
    swept = [["passes", *varied(run)] for run in runs]
    points = [{name: cell[name] for name in own} for run, own in zip(runs, swept, strict=True) for cell in run["cells"]]
    points = [point for point in points if not any(point.items() < other.items() for other in points)]
    return [
        {
            " ".join([name, *(f"{key}={value}" for key, value in point.items())]): cell[name]
            for name in (*FIGURES, "nfe")
            for point in points
            for cell in run["cells"]
            if name in cell and {key: cell[key] for key in own}.items() <= point.items()
        }
        for run, own in zip(runs, swept, strict=True)
    ]


_READERS: dict[str, Callable[[Run], Figures]] = {
    "perplexity": _perplexity,
    "replies": _picked("nll_bound", "nll_given_length", "bits_per_byte", "exact_match", *OVERLAP),
    "scaling": _picked("nll_bound"),
    "layers": _picked("token_loss", "latent_loss"),
    "speed": _picked("train_tokens_per_s", "sample_tokens_per_s"),
    "probe": _picked("accuracy", "accuracy_their_grader", "auc_nested", "auc_shuffled", "auc_combined", "auc_gain"),
    "puzzles": _puzzles,
    "curves": _curves,
    "icl": _icl,
    "lm_eval": _lm_eval,
}


def figures_of(task: str, runs: Sequence[Run]) -> list[Figures]:
    """For each entry. Of a plug-in's task, every number counts."""
    if task == "sweep":
        return _sweep(runs)
    if task in _READERS:
        return [_READERS[task](run) for run in runs]
    return [_numbers({key: value for key, value in run.items() if key != "step"}) for run in runs]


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
    low, high = scipy.stats.ttest_ind(*sides, equal_var=False).confidence_interval()
    return Difference(gap, (float(low), float(high)), "welch", 0)


def _by_seed(group: Group, figure: str) -> BySeed:
    found = {member.seed: member.figures.get(figure) for member in group.members}
    values = {seed: value for seed, value in found.items() if value is not None and math.isfinite(value)}
    if len(values) < len(found) and any(figure in member.figures for member in group.members):
        absent = ", ".join(member.checkpoint for member in group.members if member.seed not in values)
        outcome = f"The mean of {group.name} is over the others" if values else f"{group.name} has no row for it"
        log.warning(f"{figure} is missing or not finite for {absent}. {outcome}.")
    return values


def figure_rows(groups: Sequence[Group]) -> list[Row]:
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


def _decimals(rows: Sequence[Row]) -> int:
    """For all rows of one figure: four digits of its largest mean, or two of its smallest spread if that takes more."""
    largest = max(abs(row["mean"]) for row in rows) or 1.0
    smallest = min((row["std"] for row in rows if row["std"]), default=largest)
    four = 3 - math.floor(math.log10(largest))
    return max(0, four, min(1 - math.floor(math.log10(smallest)), four + 3))


def _figure_table(rows: Sequence[Row]) -> Table:
    lines = []
    for row in rows:
        digits = _decimals([other for other in rows if other["figure"] == row["figure"]])
        gap = "" if row["baseline"] is None else f"{row['difference']:+.{digits}f}"
        interval = between(row["difference_ci"], f"+.{digits}f")
        method = {"paired": f"paired on {row['pairs']} seeds", "welch": "Welch, unpaired"}.get(row["method"], "")
        numbers = [with_error(row["mean"], row["std"], f".{digits}f"), gap or "baseline", interval]
        figure = row["figure"].replace("ppl_paper", "ppl_paper (not a bound)")
        lines.append([figure, row["group"], str(row["seeds"]), *(text.replace("-", "−") for text in numbers), method])
    header = ["figure", "group", "seeds", "mean ± standard deviation", "difference", "its 95% interval", "method"]
    return Table("Over training seeds. A difference is the group's figure minus the baseline's", header, lines)


def _settings_table(groups: Sequence[Group]) -> Table:
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    lines = [[key, *(shown(group.settings.get(key, "-")) for group in groups)] for key in keys]
    return Table("Settings in which the groups differ", ["setting", *(group.name for group in groups)], lines)


def _cell(value: Any) -> Any:
    """For a spreadsheet: a number stays one."""
    return value if value is None or type(value) in (int, float) else shown(value)


def compare(members: Sequence[Member], job: Job, sweeps: dict[str, Run] | None = None) -> dict[str, Any]:
    """Prints and writes the comparison, and returns its entry in results.json. `sweeps` are by checkpoint."""
    groups = group_by_settings(members)
    rows = figure_rows(groups)
    figures, settings = _figure_table(rows), _settings_table(groups)
    if sweeps:
        figures = passes_table({group.name: [sweeps[one.checkpoint] for one in group.members] for group in groups})
    if sweeps or any(len(group.members) > 1 for group in groups):  # or the task's table has said it all
        print_table(*figures)
    if len(settings.rows) > min(group.name.count("=") for group in groups):  # or their names have
        print_table(*settings)
    if rows:
        columns = {g.name: {f"setting:{key}": _cell(value) for key, value in g.settings.items()} for g in groups}
        write_csv(job.new_file("comparison.csv"), (row | columns[row["group"]] for row in rows))
        write_latex(job.new_file("comparison.tex"), (table for table in (figures, settings) if table.rows))
    described = [
        {
            "name": group.name,
            "settings": group.settings,
            "runs": [{"checkpoint": one.checkpoint, "seed": one.seed, "step": one.step} for one in group.members],
        }
        for group in groups
    ]
    return {"groups": described, "figures": rows}


def _settings(config: dict[str, Any], ignored: tuple[str, ...]) -> dict[str, Any]:
    """Without the seed, and without what only says where and how a run was carried out."""
    start = Path(config.get("branch") or "")  # each seed branches from a folder of its own, so only a milestone counts
    settings = flatten(config | {"branch": start.name if start.match("step-*.ckpt") else None}).items()
    return {key: value for key, value in settings if within(key, RELEVANT) or not within(key, ("seed", *ignored))}


def _warn_of_unlike_scoring(own_text: bool, task: str, provenances: list[Provenance]) -> None:
    if task in ("perplexity", "replies") and len({one.tokenizer for one in provenances}) > 1:
        log.warning(
            "These models have different tokenizers, so only bits_per_byte compares, and only on the same text."
        )
    elif task in ("perplexity", "layers") and own_text and len({one.valid_key for one in provenances}) > 1:
        log.warning("These runs hold out different tokens, and each is scored on its own. Give them all one `data=`.")


def _warn_of_changed_text(members: list[Member], provenances: list[Provenance]) -> None:
    known = [(member, one.data_key) for member, one in zip(members, provenances, strict=True) if one.data_key]
    for (first, key), (second, other) in combinations(known, 2):
        if first.settings == second.settings and key != other:
            log.warning(
                f"{first.checkpoint} and {second.checkpoint} are in one group, but their training text differs."
            )
            return


def compare_runs(job: Job, task: str, runs: list[Run], ignored: tuple[str, ...]) -> dict[str, Any] | None:
    """None unless the task gave one entry for each of several checkpoints. `ignored` settings split no group."""
    if len(runs) < 2 or [run.get("checkpoint") for run in runs] != list(job.checkpoints):
        return None
    provenances, members = [job.provenance(name) for name in job.checkpoints], []
    _warn_of_unlike_scoring(job.data is None and "corpora" not in runs[0], task, provenances)
    for name, trained, figures in zip(job.checkpoints, provenances, figures_of(task, runs), strict=True):
        seed = trained.config.get("seed")
        settings = {} if seed is None else _settings(trained.config, ignored) | {"weights": trained.weights}
        members.append(Member(name, seed, trained.step, settings, figures))
    _warn_of_changed_text(members, provenances)
    comparison = compare(members, job, dict(zip(job.checkpoints, runs, strict=True)) if task == "sweep" else None)
    if task == "puzzles":
        plot_seeds(job, runs, comparison["groups"])
    return comparison
