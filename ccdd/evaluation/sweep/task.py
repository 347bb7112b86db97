"""`task=sweep`: sample quality over steps, guidance, reveal rules and seeds, beside real held-out text."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import asdict, fields, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ccdd import __version__
from ccdd.common.devices import device_name, shared_out
from ccdd.common.registry import register
from ccdd.common.storage import fingerprint, remembered
from ccdd.encoders.base import digest
from ccdd.evaluation.job import Job, Run
from ccdd.evaluation.plots import chart, log_axis, save
from ccdd.evaluation.quality import Estimate, Scored, collapse_signs, entries, ratio, summarise
from ccdd.evaluation.settings import SweepSettings, axis
from ccdd.evaluation.sweep.closeness import Judge, Reference, Texts, copied_shares, non_word_shares, training_split
from ccdd.evaluation.tables import Row, Table, print_note, print_table, with_error
from ccdd.models.generate import Sample
from ccdd.models.held_out import canvases_like, held_out_samples, samples_of
from ccdd.models.model import Model
from ccdd.models.steering import direction_of, usual_options
from ccdd.sampling.rules import rule_class
from ccdd.sampling.settings import LATENT_OPTIONS, RULE_OPTIONS, Sampler

log = logging.getLogger(__name__)
CELL_FORMAT = 2
MAUVE_TEXTS = 500  # with fewer it has too few clusters to tell texts apart
FIGURES = (
    *("validity", "coverage", "gen_ppl", "non_words", "js_2", "js_4", "mauve"),
    *("entropy", "repetition", "distinct_3", "copied"),
)
DIGITS = {"coverage": 0, "gen_ppl": 1, "entropy": 2}  # the other figures have 3
QUALITIES = {"validity": "share of valid samples", "gen_ppl": "generative perplexity"}
ACROSS = {"nfe": "network passes used", "entropy": "token entropy of a sample (nats)"}


def _samplers(model: Model, options: dict[str, Any], steered: bool) -> list[Sampler]:
    if steered and options["guidance"] is None:
        options = options | usual_options(model.spec, steered)
    own = {name: axis(value, name) for name, value in (options.get("reveal_options") or {}).items()}
    axes = {name: axis(value, name) for name, value in options.items()}
    axes["reveal_options"] = [dict(zip(own, values, strict=True)) for values in product(*own.values())]
    axes |= {name: [None] for name in LATENT_OPTIONS - model.spec.method.latent_options}  # they would repeat cells
    cells = (dict(zip(axes, values, strict=True)) for values in product(*axes.values()))
    return list(dict.fromkeys(model.sampler(**cell) for cell in cells))


class _Sweep:
    """Each cell and seed is a file under `cells/`, named by all that affects it, so a repeated command resumes."""

    def __init__(self, job: Job, settings: SweepSettings) -> None:
        self.job, self.settings = job, settings
        self.seeds = axis(job.seed if settings.seeds is None else settings.seeds, "seeds")
        folder = Path(settings.judge or "")  # a judge in a folder may be replaced under the same name
        files = sorted(folder.iterdir()) if settings.judge and folder.is_dir() else []
        self.judge_key = [settings.judge, [(file.name, file.stat().st_mtime_ns) for file in files]]
        self.judge = cache(lambda: Judge(str(settings.judge), job.device))  # stored cells need none

    def _cell(self, key: list[Any], draw: Callable[[], list[Sample]], judged: bool) -> tuple[list[Scored], float]:
        """The scored samples, and the seconds that drawing one took."""
        name = fingerprint(CELL_FORMAT, __version__, key, judged and self.judge_key, self.settings.num_samples)

        def compute() -> dict[str, Any]:
            start, samples = time.perf_counter(), draw()
            seconds = (time.perf_counter() - start) / len(samples)
            prompts = ["".join(given.text for given in one.canvas.given) for one in samples]
            scores = self.judge().score([one.text for one in samples], prompts) if judged else [(0.0, 0)] * len(samples)
            scored = [
                asdict(Scored(one.text, one.tokens[one.canvas.given_end :], one.nfe, *score))
                for one, score in zip(samples, scores, strict=True)
            ]
            return {"format": CELL_FORMAT, "key": key, "seconds": seconds, "samples": scored}

        stored = remembered(self.job.cells / f"{name}.json", compute)
        return [Scored(**sample) for sample in stored["samples"]], stored["seconds"]

    def _closeness(self, reference: Reference, seeds: list[Texts], key: str) -> dict[str, Estimate]:
        """`key` names the held-out text. MAUVE takes passes of the judge, so each seed's is stored."""

        def mauve(texts: Texts) -> float:
            name = fingerprint(CELL_FORMAT, __version__, key, self.judge_key, reference.size, texts)
            path = self.job.cells / f"mauve-{name}.json"
            return remembered(path, lambda: {"format": CELL_FORMAT, "mauve": reference.mauve(texts)})["mauve"]

        figures = reference.divergences(seeds)
        return figures | {"mauve": ratio(shared_out(mauve, seeds))} if self.settings.mauve else figures

    def run(self, model: Model) -> Run:
        job, spec, count = self.job, model.spec, self.settings.num_samples
        steer, away, (source, split) = self.settings.steer, self.settings.away, job.held_out(model)
        direction = None if steer is None and away is None else direction_of(model, steer, away, "utf-8")
        options = self.settings.sampler
        if options["prompt_guidance"] is not None and split.info["layout"] not in ("pairs", "chat"):
            model.warn("prompt_guidance acts only with prompts, and this held-out text has none.")
            options = options | {"prompt_guidance": 1.0}
        samplers = _samplers(model, options, direction is not None)
        language = source.language(job.row_length(model))
        judged = self.settings.judge is not None and source.default_tokenizer != "chars"  # digits are not English
        # Real text goes first, so a judge that cannot be loaded fails before anything is sampled.
        held_out = held_out_samples(split, spec.tokenizer, count)
        ((texts, _),) = shared_out(lambda key: self._cell(key, lambda: held_out, judged), [["real", split.key]])
        real = summarise([texts], language, judged)
        del real["nfe"]
        reference = Reference(split, spec.tokenizer, count, self.judge)
        if self.settings.mauve and reference.size < MAUVE_TEXTS:
            model.warn(f"MAUVE flatters poor samples with only {reference.size} texts. Use {MAUVE_TEXTS} or more.")
        real |= self._closeness(reference, [reference.real], split.key)
        training = training_split(job, model, self.settings.copied)
        setup = [device_name(job.device), job.batch_size]  # these move the seconds
        weights = [model.identity(), split.key, *setup, *([] if direction is None else [digest([direction])])]

        prompts = samples_of(split.batch(reference.rows), spec.tokenizer, split.info["layout"])
        cells, canvases = [], [replace(canvas, direction=direction) for canvas in canvases_like(prompts, count)]
        written = [[sample.tokens for sample in texts]]  # real text, and then each cell

        def draw(cell: tuple[Sampler, int]) -> tuple[list[Scored], float]:
            key = [*weights, asdict(cell[0]), cell[1]]
            return self._cell(key, partial(model.sample, canvases, *cell, job.batch_size), judged)

        progress = tqdm(list(product(samplers, self.seeds)), "Sweeping", unit="cell", leave=False, disable=None)
        drawn = iter(shared_out(draw, progress))
        for sampler in samplers:
            results = [next(drawn) for _ in self.seeds]
            figures = summarise([samples for samples, _ in results], language, judged)
            figures["seconds"] = ratio([seconds for _, seconds in results])
            tokens: list[Texts] = [[sample.tokens for sample in samples] for samples, _ in results]
            figures |= self._closeness(reference, tokens, split.key)
            written.append([text for own in tokens for text in own])
            signs = collapse_signs(figures, real, language, count, as_many=len(texts) == count)
            outcome = {"samples": count * len(self.seeds), "collapsed": bool(signs), "collapse_signs": signs}
            planned, nfe = sampler.prompt_guidance == 1 and spec.method.planned_passes(sampler), figures["nfe"].value
            cells.append(asdict(sampler) | entries(**figures) | outcome | {"passes": planned or round(nfe)})
        real_entry, copy_length = entries(**real) | {"samples": len(texts)}, None
        if training is not None:
            copy_length = self.settings.copy_length or reference.copy_length
            for entry, share in zip([real_entry, *cells], copied_shares(written, training, copy_length), strict=True):
                entry |= entries(copied=share)
            shares = non_word_shares(written, training, spec.tokenizer)
            for entry, share in zip([real_entry, *cells], shares, strict=False):
                entry |= entries(non_words=share)
        return {
            "judge": self.settings.judge if judged else None,
            "seeds": self.seeds,
            "compared_samples": reference.size,
            "js_order": reference.shown_order,
            "copy_length": copy_length,
            "real": real_entry,
            "cells": cells,
            "data": split.info,
        }


def varied(run: Run) -> list[str]:
    """The sampler's settings, other than steps, that differ between the cells."""
    names = [field.name for field in fields(Sampler) if field.name != "steps"]
    return [name for name in names if len({str(cell[name]) for cell in run["cells"]}) > 1]


def _reads(cell: Row, name: str) -> bool:
    """Whether this setting acts on the cell."""
    return name not in RULE_OPTIONS or name in rule_class(cell["reveal"]).options


def _figure(cell: Row, name: str) -> str:
    interval = cell[f"{name}_ci"]
    return with_error(cell[name], interval and (interval[1] - interval[0]) / 2, f".{DIGITS.get(name, 3)}f")


def print_sweep(runs: list[Run]) -> None:
    for run in runs:
        divergence = f"js_{run['js_order']}"
        wanted = [name for name in FIGURES if name == divergence or not name.startswith("js_")]
        axes, names = ["steps", *varied(run)], [name for name in wanted if name in run["real"]]
        rows = []
        for cell in run["cells"]:
            options = [str(cell[axis]) if _reads(cell, axis) else "" for axis in axes]
            figures = [f"{cell['nfe']:.1f}", *(_figure(cell, name) for name in names), f"{cell['seconds']:.3g}"]
            rows.append([*options, *figures, ", ".join(cell["collapse_signs"])])
        rows.append(["real text", *[""] * len(axes), *(_figure(run["real"], name) for name in names), "", ""])
        title = f"{run['checkpoint']}: {run['cells'][0]['samples']} samples a cell, ± half a 95% interval"
        flags = ["collapsed"] * any(cell["collapse_signs"] for cell in run["cells"])
        print_table(title, [*axes, "passes", *names, "s/sample", *flags], rows)
        if divergence in names:
            print_note(
                f"{divergence} is the Jensen-Shannon divergence, in bits, between the {run['js_order']}-grams of "
                f"{run['compared_samples']} texts and of held-out text. Less than real text's can mean little variety."
            )
        if "copied" in names:
            print_note(f"copied is the share of tokens in a run of {run['copy_length']} that the training text has.")
        if run["judge"] and any(math.isnan(cell["gen_ppl"]) for cell in run["cells"]):
            print_note("A cell has no gen_ppl where all its samples are empty.")
    if any(run["judge"] for run in runs):
        print("gen_ppl is an outside model's opinion of the samples, not a likelihood. Repetitive text wins it.")


def _lines(run: Run, name: str) -> dict[str, list[Row]]:
    """The cells that differ only in their steps or, under an adaptive rule, in the setting that paces it."""
    lines: dict[str, list[Row]] = {}
    swept = varied(run)
    for cell in sorted(run["cells"], key=lambda cell: (cell["nfe"], cell["steps"])):
        rule, names = rule_class(cell["reveal"]), [name for name in swept if _reads(cell, name)]
        if rule.adaptive and len({other["steps"] for other in run["cells"] if other["reveal"] == cell["reveal"]}) == 1:
            names = [name for name in names if name not in rule.options]
        label = ", ".join([name, *(f"{key}={cell[key]}" for key in names)])
        lines.setdefault(label, []).append(cell)
    return lines


def _qualities(runs: list[Run]) -> dict[str, str]:
    """The figures to plot, with their labels. The first is validity where it is known, else gen_ppl."""
    order = runs[0]["js_order"]
    closeness = {f"js_{order}": f"Jensen-Shannon bits, {order}-grams", "mauve": "MAUVE"}
    known = [name for name in QUALITIES | closeness if all(name in run["real"] for run in runs)]
    if "validity" in known and "gen_ppl" in known:
        known.remove("gen_ppl")
    return {name: (QUALITIES | closeness)[name] for name in known} or {"repetition": "repetition"}


def passes_table(groups: dict[str, list[Run]]) -> Table:
    """The first measure of quality, with passes across. Each group's runs are its training seeds."""
    (quality, title), *_ = _qualities([run for runs in groups.values() for run in runs]).items()
    rows: dict[str, dict[int, list[Row]]] = {}
    for name, runs in groups.items():
        for run in runs:
            for label, cells in _lines(run, name).items():
                for passes, cell in {cell["passes"]: cell for cell in cells}.items():
                    rows.setdefault(label, {}).setdefault(passes, []).append(cell)

    def entry(cells: list[Row]) -> str:
        over_seeds = entries(**{quality: ratio([cell[quality] for cell in cells])})
        collapsed = " (collapsed)" if any(cell["collapsed"] for cell in cells) else ""
        return _figure(cells[0] if len(cells) == 1 else over_seeds, quality) + collapsed

    across = sorted({passes for row in rows.values() for passes in row})
    lines = [[label, *(entry(row[n]) if n in row else "" for n in across)] for label, row in rows.items()]
    method = "± half a 95% interval: over training seeds if there are several, and otherwise over samples"
    return Table(f"{title} at equal network passes, {method}", ["passes", *map(str, across)], lines)


def plot_sweep(runs: list[Run], path: Path) -> None:
    """A row for each measure of quality: against the passes that were used, and against entropy."""
    qualities, real = _qualities(runs), [run["real"] for run in runs]
    views = list(product(qualities, ACROSS))
    cells = [
        run | cell | {"label": name} for run in runs for name, own in _lines(run, run["label"]).items() for cell in own
    ]
    points = [cell | {"y": y, "x": x} for y, x in views for cell in cells]
    figure = chart(points, "{x}", "{y}", "{y} by {x}", columns=2, size=(5.6, 3.6))
    for (y, x), panel in zip(views, figure.axes, strict=True):
        panel.set(title="", xlabel=ACROSS[x], ylabel=qualities[y])
        if flagged := [(cell[x], cell[y]) for cell in cells if cell["collapsed"]]:
            panel.plot(*zip(*flagged, strict=True), "kx", markersize=9, zorder=5, label="collapsed")
        for one in real:
            panel.axhline(one[y], color="black", linestyle=":", linewidth=1)
            panel.plot(one.get(x, math.nan), one[y], "k*", markersize=12, label="real text")
        if x == "nfe":
            log_axis(panel, "x", base=2)
        if y == "gen_ppl":
            log_axis(panel)
    save(figure, path)


@register("task", "sweep")
def evaluate(job: Job, settings: SweepSettings) -> list[Run]:
    job.require_text()
    sweep = _Sweep(job, settings)
    runs = [entry | sweep.run(model) for model, entry in job.models()]
    print_sweep(runs)
    if len({run["real"].get("js_1") for run in runs}) > 1:  # it follows from the held-out rows' tokens alone
        log.warning(
            "These models differ in tokenizer, window or held-out text, so their n-gram figures, entropy and MAUVE do "
            "not compare with each other. Read each against its own row of real text."
        )
    plot_sweep(job.labelled(runs), job.new_file("sweep.png"))
    return runs
