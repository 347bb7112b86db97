"""The runs that differ only in their seed, as groups: each one's mean, and its difference from the first group."""

import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import scipy

from ccdd.common.options import flatten, within
from ccdd.evaluation.job import Job, Run, differing_keys, naming_keys, shown
from ccdd.evaluation.puzzles import plot_seeds
from ccdd.evaluation.quality import Interval, ratio
from ccdd.evaluation.sweep.task import FIGURES, passes_table, varied
from ccdd.evaluation.tables import Row, Table, between, print_table, with_error, write_csv, write_latex

log = logging.getLogger(__name__)
Figures = dict[str, float | None]
OVERLAP = ("bleu", "chrf", "rouge1", "rouge2", "rougeL")
COMPARED = {
    "replies": ("nll_bound", "nll_given_length", "bits_per_byte", "exact_match", *OVERLAP),
    "scaling": ("nll_bound",),
    "layers": ("token_loss", "latent_loss"),
    "speed": ("train_tokens_per_s", "sample_tokens_per_s"),
    "probe": ("accuracy", "accuracy_their_grader", "auc_nested", "auc_shuffled", "auc_combined", "auc_gain"),
}
ICL = ("accuracy", "recency_gap", "recency_gap_question_left", "ddr", "outside")

BySeed = dict[int | None, float]
# A run may resume with other values of these, but they change its figures.
RELEVANT = ("max_steps", "sampler", "callbacks", "validation.monitor", "trainer.precision", "trainer.max_time")


class Member(NamedTuple):
    """One evaluated checkpoint."""

    checkpoint: str
    seed: int | None  # of its training; None if that is not known, as for an outside model
    step: int | None
    settings: dict[str, Any]  # by dotted key: all that shaped it, but for the seed
    figures: dict[str, float | None]


class Group(NamedTuple):
    name: str
    settings: dict[str, Any]  # those in which the groups differ
    members: list[Member]


def _partition(members: Sequence[Member]) -> list[list[Member]]:
    """Seeds may stop at different steps. But where one seed is there at several, each step is a group."""
    alike: dict[str, dict[tuple, Member]] = defaultdict(dict)  # by the name of the first, and then by seed and step
    seeded, parts = [one for one in members if one.seed is not None], []
    for member in members:
        same = (
            one for one in seeded if member.seed is not None and not differing_keys([one.settings, member.settings])
        )
        first = alike[next(same, member).checkpoint].setdefault((member.seed, member.step), member)
        if first is not member:  # a copy of a checkpoint is no further evidence
            log.warning(f"{member.checkpoint} has the settings, seed and step of {first.checkpoint}. It counts once.")
    for part in alike.values():
        if len({seed for seed, _ in part}) == len(part):
            parts.append(list(part.values()))
        else:
            steps = dict.fromkeys(step for _, step in part)
            parts += [[member for member in part.values() if member.step == step] for step in steps]
    return parts


def _described(part: list[Member]) -> dict[str, Any]:
    steps = sorted({member.step for member in part if member.step is not None})
    if len(steps) > 1:
        listed = ", ".join(f"{member.checkpoint} at {member.step}" for member in part)
        log.warning(f"These seeds are averaged, but were saved at different steps: {listed}. Has each finished?")
        return part[0].settings | {"step": f"{steps[0]} to {steps[-1]}"}
    return part[0].settings | ({"step": steps[0]} if steps else {})


def group_by_settings(members: Sequence[Member]) -> list[Group]:
    """In the order of each group's first member."""
    parts = _partition(members)
    settings = [_described(part) for part in parts]
    trained = [one for one, part in zip(settings, parts, strict=True) if part[0].seed is not None]
    keys = differing_keys(trained)
    naming = naming_keys(trained, keys) or ["model.name"]
    groups: list[Group] = []
    for one, part in zip(settings, parts, strict=True):
        name = " ".join(f"{key.removesuffix('.name')}={shown(one.get(key))}" for key in naming)
        nameless = part[0].seed is None or name in (group.name for group in groups)
        groups.append(Group(part[0].checkpoint if nameless else name, {k: one[k] for k in keys if k in one}, part))
    return groups


def _numbers(values: dict[str, Any], prefix: str = "") -> Figures:
    """Every number at any depth of dictionaries, except standard errors."""
    found: Figures = {}
    for key, value in values.items():
        if isinstance(value, dict):
            found |= _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float | None) and not isinstance(value, bool) and "_stderr" not in str(key):
            found[f"{prefix}{key}"] = value
    return found


def _figures(task: str, run: Run) -> Figures:
    """Of a plug-in's task, every number counts."""
    match task:
        case "perplexity" if "corpora" in run:
            return _numbers({name: _figures(task, figures) for name, figures in run["corpora"].items()})
        case "perplexity":  # a run may lack these, by choice or after a warning
            others = ("bits_per_byte", "ppl_in_passes", "ppl_paper", "nll_joint_bound")
            return _numbers({"ppl_bound": run["ppl_bound"]} | {k: run[k] for k in others if run.get(k) is not None})
        case "puzzles":
            curves = {name: run[name] for name in ("accuracy", "accuracy_their_grader")}
            curves |= {f"accuracy {name}": ablated["accuracy"] for name, ablated in run.get("ablations", {}).items()}
            return {f"{name} steps={steps}": value for name, curve in curves.items() for steps, value in curve.items()}
        case "curves":
            return {f"last {name}": curve["values"][-1] for name, curve in run["curves"].items() if curve["values"]}
        case "icl":
            experiments = {name: found for name, found in run.items() if isinstance(found, dict)}
            return {f"{name}/{key}": found[key] for name, found in experiments.items() for key in ICL if key in found}
        case "lm_eval":  # which names a metric `name,filter`
            return {name.removesuffix(",none"): value for name, value in _numbers(run["tasks"]).items() if "," in name}
    return _numbers({key: run[key] for key in COMPARED.get(task, run) if key in run and key != "step"})


def figures_of(task: str, runs: Sequence[Run]) -> list[Figures]:
    """For each entry. A sweep's cells meet at equal passes, and a model that ignores an axis meets all its values."""
    if task != "sweep":
        return [_figures(task, run) for run in runs]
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


def difference(values: BySeed, baseline: BySeed) -> tuple[float, Interval | None, str | None, int]:
    """With its interval, the method of that, and the seeds that were paired. Under two of those it is Welch's."""
    shared = [seed for seed in values if seed in baseline]
    if len(shared) > 1:
        return *ratio([values[seed] - baseline[seed] for seed in shared]), "paired", len(shared)
    sides = list(values.values()), list(baseline.values())
    gap = statistics.fmean(sides[0]) - statistics.fmean(sides[1])
    if min(map(len, sides)) < 2:
        return gap, None, None, 0
    varies = any(map(statistics.variance, sides))  # or Welch's degrees of freedom would be 0 / 0
    low, high = scipy.stats.ttest_ind(*sides, equal_var=False).confidence_interval() if varies else (gap, gap)
    return gap, (float(low), float(high)), "welch", 0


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


def _figure_table(rows: Sequence[Row]) -> Table:
    """A figure's rows show four digits of its largest mean, or two of its smallest spread if that takes more."""
    lines = []
    for row in rows:
        alike = [other for other in rows if other["figure"] == row["figure"]]
        largest = max(abs(other["mean"]) for other in alike) or 1.0
        smallest = min((other["std"] for other in alike if other["std"]), default=largest)
        four = 3 - math.floor(math.log10(largest))
        digits = max(0, four, min(1 - math.floor(math.log10(smallest)), four + 3))
        gap = "" if row["baseline"] is None else f"{row['difference']:+.{digits}f}"
        interval = between(row["difference_ci"], f"+.{digits}f")
        method = {"paired": f"paired on {row['pairs']} seeds", "welch": "Welch, unpaired"}.get(row["method"], "")
        numbers = [with_error(row["mean"], row["std"], f".{digits}f"), gap or "baseline", interval]
        figure = row["figure"].replace("ppl_paper", "ppl_paper (not a bound)")
        lines.append([figure, row["group"], str(row["seeds"]), *(text.replace("-", "−") for text in numbers), method])
    header = ["figure", "group", "seeds", "mean ± standard deviation", "difference", "its 95% interval", "method"]
    return Table("Over training seeds. A difference is the group's figure minus the baseline's", header, lines)


def _cell(value: Any) -> Any:
    """For a spreadsheet: a number stays one."""
    return value if value is None or type(value) in (int, float) else shown(value)


def compare(members: Sequence[Member], job: Job, sweeps: dict[str, Run] | None = None) -> dict[str, Any]:
    """Prints and writes the comparison, and returns its entry in results.json. `sweeps` are by checkpoint."""
    groups = group_by_settings(members)
    rows = figure_rows(groups)
    figures, keys = _figure_table(rows), dict.fromkeys(key for group in groups for key in group.settings)
    lines = [[key, *(shown(group.settings.get(key, "-")) for group in groups)] for key in keys]
    settings = Table("Settings in which the groups differ", ["setting", *(group.name for group in groups)], lines)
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
    runs = [[{"checkpoint": one.checkpoint, "seed": one.seed, "step": one.step} for one in g.members] for g in groups]
    described = [{"name": g.name, "settings": g.settings, "runs": own} for g, own in zip(groups, runs, strict=True)]
    return {"groups": described, "figures": rows}


def _settings(config: dict[str, Any], ignored: tuple[str, ...]) -> dict[str, Any]:
    """Without the seed, and without what only says where and how a run was carried out."""
    start = Path(config.get("branch") or "")  # each seed branches from a folder of its own, so only a milestone counts
    settings = flatten(config | {"branch": start.name if start.match("step-*.ckpt") else None}).items()
    return {key: value for key, value in settings if within(key, RELEVANT) or not within(key, ("seed", *ignored))}


def compare_runs(job: Job, task: str, runs: list[Run], ignored: tuple[str, ...]) -> dict[str, Any] | None:
    """None unless the task gave one entry for each of several checkpoints. `ignored` settings split no group."""
    if len(runs) < 2 or [run.get("checkpoint") for run in runs] != list(job.checkpoints):
        return None
    provenances, members = [job.provenance(name) for name in job.checkpoints], []
    own_text = job.data is None and "corpora" not in runs[0]
    if task in ("perplexity", "replies") and len({one.tokenizer for one in provenances}) > 1:
        log.warning("These models have different tokenizers, so only bits_per_byte compares, and only on one text.")
    elif task in ("perplexity", "layers") and own_text and len({one.valid_key for one in provenances}) > 1:
        log.warning("These runs hold out different tokens, and each is scored on its own. Give them all one `data=`.")
    for name, trained, figures in zip(job.checkpoints, provenances, figures_of(task, runs), strict=True):
        seed = trained.config.get("seed")
        settings = {} if seed is None else _settings(trained.config, ignored) | {"weights": trained.weights}
        members.append(Member(name, seed, trained.step, settings, figures))
    known = [(member, one.data_key) for member, one in zip(members, provenances, strict=True) if one.data_key]
    for (one, key), (other, other_key) in combinations(known, 2):
        if one.settings == other.settings and key != other_key:
            log.warning(f"{one.checkpoint} and {other.checkpoint} are in one group, but their training text differs.")
            break
    comparison = compare(members, job, dict(zip(job.checkpoints, runs, strict=True)) if task == "sweep" else None)
    if task == "puzzles":
        plot_seeds(job, runs, comparison["groups"])
    return comparison
