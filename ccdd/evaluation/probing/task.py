"""`task=probe`: at which step and layer the hidden states tell whether the answer will be right."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from ccdd.common.errors import UserError, require
from ccdd.common.locks import file_lock
from ccdd.common.registry import register
from ccdd.common.storage import fingerprint
from ccdd.evaluation.job import Job, Run
from ccdd.evaluation.plots import draw, panels, plain, save
from ccdd.evaluation.probing import combined, graders, probes
from ccdd.evaluation.probing.combined import Readings, StepProbes
from ccdd.evaluation.probing.features import CONFIDENCE, FORMAT, POOLED, SIGNALS, Features, Generation, collect
from ccdd.evaluation.probing.live import Probe, PromptForm, calibrate_combined, fit_saved, try_exits
from ccdd.evaluation.probing.probes import OUTER, Grid, Prober, cells_of, shortage
from ccdd.evaluation.probing.problems import ProblemSet, Puzzles, plan_generation
from ccdd.evaluation.puzzles import puzzle_source, unseen
from ccdd.evaluation.settings import ProbeTaskSettings
from ccdd.evaluation.tables import Table, print_table, tabulate, write_page
from ccdd.formats.checkpoint import locate
from ccdd.formats.loading import open_model
from ccdd.models.model import Model

log = logging.getLogger(__name__)
STREAMS = {"tokens": "hidden states", "latents": "latent stream", "latent": "the latent"}
CONTROLS = {
    "output_length": "predicting a long answer instead",
    "length_matched": "right and wrong answers of like length",
    "prompt_length_matched": "right and wrong answers with prompts of like length",
    "shallow": "the finished text's length and markers",
    "letter": "the chosen letter alone",
    "entropy_regression": "entropy and largest probability, by region",
    "entropy": "the masks' mean entropy",
    "max_probability": "the masks' mean largest probability",
    "regions_1": "the regions averaged into one",
    "regions_2": "two regions, side by side",
    "regions_4": "four regions, side by side",
    "ar_diffusion_labels": "an AR model's last prompt token, for this model's success",
    "ar_own_labels": "the same, for its own success",
}
AUCS = ("auc_nested", "auc_shuffled", "auc_best", "auc_shuffled_best")
SELECTIVE = ("saved_on_failures:.1%", "saved_on_any_exit:.1%", "skipped:.1%", "correct_lost:.1%", "accuracy:.1%")
LIVE = ("steps", "stopped", "passes", "correct", "passes_saved:.1%", "correct_lost:.1%", "seconds:.2f")


def _problem_sets(job: Job, settings: ProbeTaskSettings, model: Model) -> tuple[ProblemSet, ProblemSet]:
    """The problems to probe on, and those kept back for timing the live exit."""
    if settings.benchmark_name == "puzzles":
        source = puzzle_source(job, model, " Or choose task.benchmark=gsm8k, arc, mbpp or json, or give task.file.")
        whole = ProblemSet.of_puzzles(settings, source, unseen(job, model, source, source.problems("test")))
        if settings.split == "valid":
            count = len(whole.items)
            require(settings.live <= count, f"task.live is {settings.live}, but there are only {count} test problems.")
            valid = ProblemSet.of_puzzles(settings, source, unseen(job, model, source, source.problems("valid")))
            return valid.part(0, settings.limit), whole.part(0, settings.live)
    else:
        whole = ProblemSet.of_table(settings)
    count = len(whole.items) - settings.live
    require(count > 0, f"task.live={settings.live} leaves none of the {len(whole.items)} problems to probe on.")
    return whole.part(0, min(settings.limit or count, count)), whole.part(count, None)


def _answers(job: Job, model: Model, problems: ProblemSet, generation: Generation) -> tuple[Features, np.ndarray, str]:
    """The features, whether each answer is right, and the folder that keeps them."""
    canvases = problems.canvases(model, generation.regions)
    prompts, benchmark = [canvas.tokens for canvas in canvases], problems.benchmark
    key = fingerprint(FORMAT, model.identity(), prompts, asdict(generation), type(benchmark).__name__)
    (folder := job.cache / "features" / key).mkdir(parents=True, exist_ok=True)
    with file_lock(folder / "lock"):
        features = collect(model, canvases, partial(benchmark.answer, model), generation, job.batch_size, folder)
    return features, problems.grade(features.answers), str(folder)


class _Study:
    """The probes, controls and timings of one model."""

    def __init__(self, job: Job, settings: ProbeTaskSettings, model: Model) -> None:
        model.spec.method.require_probeable(model.path)
        self.job, self.settings, self.model = job, settings, model
        self.problem_set, self.timing_set = _problem_sets(job, settings, model)
        self.generation = plan_generation(settings, model.sampler(**settings.sampler), job.seed, settings.combined)
        self.features, self.labels, self.folder = _answers(job, model, self.problem_set, self.generation)

    def _grading(self) -> Run:
        """Also records the predictions."""
        benchmark, lines = self.problem_set.benchmark, []
        for item, answer, right in zip(self.problem_set.items, self.features.answers, self.labels, strict=True):
            notes = {"readable": benchmark.readable(item, answer), "their_grader": benchmark.their_grade(item, answer)}
            line = {"prompt": item.question, "prediction": answer, "correct": bool(right), "reference": item.reference}
            lines.append(line | notes)
        self.job.record("predictions.jsonl", lines)
        theirs = [line["their_grader"] for line in lines]
        if unreadable := sum(not line["readable"] for line in lines):
            log.warning(
                f"The grader found no answer in {unreadable} of the {len(lines)} replies of {self.model.path}, "
                "so they count as wrong. predictions.jsonl marks them."
            )
        accuracy = None if None in theirs else theirs.count(True) / len(theirs)
        return {"grader_version": graders.VERSION, "unreadable": unreadable, "accuracy_their_grader": accuracy}

    def _selective(self, log_odds: np.ndarray) -> dict[str, Any]:
        timeline = (self.labels, self.generation.steps, self.generation.sampler.steps)
        return {
            str(threshold): probes.simulate(log_odds, *timeline, threshold) for threshold in self.settings.thresholds
        }

    def _controls(self, grid: Grid) -> Run:
        surfaces = list(map(self.problem_set.benchmark.surface, self.problem_set.items, self.features.answers))
        lengths = np.array([canvas.given_end for canvas in self.problem_set.canvases(self.model)])
        found = probes.text_controls(grid, surfaces, lengths, self.job.seed)
        baselines = probes.confidence_baselines(self.features.streams[CONFIDENCE], grid.folds, grid.prober)
        for name, scores in baselines.items():
            by_step = dict(zip(map(str, self.generation.steps), scores.mean_auc().tolist(), strict=True))
            found[name] = probes.figures(scores) | {"by_step": by_step}
        selective = {name: self._selective(scores.log_odds) for name, scores in baselines.items()}
        return {"controls": found | probes.region_ablation(grid), "selective_baselines": selective}

    def _best_of(self, grid: Grid) -> dict[str, Any]:
        """At the second captured step, with probes that have not seen the problem under any seed."""
        generation, spec = self.generation, self.model.spec
        ordered = not spec.method.rule(generation.sampler).random_order
        if generation.sampler.temperature == 0 and ordered and not (spec.is_joint and generation.sampler.guidance):
            return {"skipped": "This sampler is deterministic, so every seed gives the same answer."}
        place = min(1, len(generation.steps) - 1)
        streams, labels = [grid.stream[place]], [self.labels]
        for offset in range(1, self.settings.best_of):
            other = replace(generation, seed=generation.seed + offset, steps=(generation.steps[place],), combined=False)
            features, right, _ = _answers(self.job, self.model, self.problem_set, other)
            streams.append(features.streams["tokens"][0])
            labels.append(right)
        log_odds = np.zeros((len(streams), len(self.labels)))
        for fold in range(OUTER):
            held, (cell, weights, bias) = grid.folds.outer == fold, grid.probe(place, fold)
            log_odds[:, held] = [stream[cell][held] @ weights + bias for stream in streams]
        return {"step": generation.steps[place], **probes.best_of_seeds(log_odds, np.stack(labels))}

    def _exits(self, grid: Grid, fitted: dict[str, StepProbes], stem: str) -> Run:
        """The first probe is the one that `sample.py` finds in the folder."""
        settings, model, job, benchmark = self.settings, self.model, self.job, self.problem_set.benchmark
        form = PromptForm(settings.benchmark_name, bool(model.chat), settings.new_tokens, benchmark.instruction, [])
        if isinstance(benchmark, Puzzles) and model.spec.needs_examples:
            instruction, shots, room = benchmark.few_shot
            form = replace(form, new_tokens=settings.new_tokens or room, instruction=instruction, shots=list(shots))
        paper = fit_saved(grid, self.generation, settings.max_lost, model.weights_key, form)
        if paper is None or model.spec.method.exact:
            return {}
        exits: dict[str, Probe] = {name: calibrate_combined(steps, paper) for name, steps in fitted.items()}
        exits["paper"], files = paper, Run()
        for name, probe in exits.items():
            probe.write(path := job.new_file(f"{stem}-{name}.json" if files else f"{stem}.json"))
            files[name] = {"file": str(path), "threshold": probe.threshold, "max_lost": probe.max_lost}
        found: Run = {"probe": next(iter(files.values())), "probes": files}
        if self.timing_set.items:
            found["live"] = try_exits(model, exits, self.timing_set, settings.repeats, job.seed, job.batch_size)
        return found

    def run(self, probe_stem: str) -> Run:
        settings, labels, generation = self.settings, self.labels, self.generation
        run: Run = {
            **dict.fromkeys(["auc_nested", "auc_shuffled"]),
            "benchmark": settings.benchmark_name,
            "problems": len(labels),
            "accuracy": float(labels.mean()),
            **self._grading(),
            "majority": float(max(labels.mean(), 1 - labels.mean())),
            "sampler": asdict(generation.sampler),
            "captured": list(generation.steps),
            "features": self.folder,
        }
        if reason := shortage(labels):
            log.warning(f"No AUC for {self.model.path}: {reason} Use more problems, or harder or easier ones.")
            return run | {"skipped": reason}
        streams, prober = self.features.streams, Prober(settings.components, settings.jobs or -1, progress=True)
        probed = [name for name in STREAMS if name in streams]
        grids = {name: Grid.fit(streams[name], labels, prober, settings.shuffles, self.job.seed) for name in probed}
        run["streams"] = {name: grid.summary(generation.steps) for name, grid in grids.items()}
        grid, fitted = grids["tokens"], {}
        run["selective"] = self._selective(grid.log_odds())
        if settings.controls:
            run |= self._controls(grid) | ({"best_of": self._best_of(grid)} if settings.best_of > 1 else {})
        if settings.combined:
            alone, both = combined.fit_both(Readings(streams[SIGNALS], streams[POOLED]), grid.folds, prober)
            run["combined"] = combined.summary(alone, both, generation.steps, self.job.seed)
            fitted = {"combined": both, "confidence": alone}
        figures = run["streams"]["tokens"] | run.get("combined", {})
        run |= {key: value for key, value in figures.items() if key.startswith("auc_")}
        return run | self._exits(grid, fitted, probe_stem)


def _ar_model(job: Job, name: str) -> Model:
    model = open_model(locate(name), job.loading, job.chat)
    require(model.spec.method.causal, f"task.ar={name} is not a causal model.")
    return model


def _named(key: str, parts: dict[str, Run], **common: str) -> list[Run]:
    return [common | {key: name} | figures for name, figures in parts.items()]


def _tables(run: Run) -> Iterator[Table]:
    title = f"{run['checkpoint']}: {run['problems']} problems of {run['benchmark']}"
    yield tabulate(title, [run], "accuracy:.1%", "accuracy_their_grader:.1%", "unreadable", "grader_version", "skipped")
    if "streams" in run:
        streams = run["streams"].items()
        rows = [row for name, own in streams for row in _named("step", {"any": own} | own["by_step"], stream=name)]
        yield tabulate("The paper's probe, with 95% intervals", rows, "stream", "step", *AUCS, "layer")
        signals = {"probe": run["selective"], **run.get("selective_baselines", {})}
        rows = [row for name, own in signals.items() for row in _named("threshold", own, signal=name)]
        title = f"Selective generation, simulated. Always guessing the majority is {run['majority']:.1%} accurate"
        yield tabulate(title, rows, "signal", "threshold", *SELECTIVE)
    if "combined" in run:
        rows = _named("step", {"any": run["combined"]} | run["combined"]["by_step"])
        title = "What hidden states add to confidence: nested AUCs, with 95% intervals"
        yield tabulate(title, rows, "step", "auc_confidence", "auc_combined", "auc_gain:+.3f")
    if rows := _named("control", run.get("controls", {})):
        rows = [row | {"probes": row.get("skipped", CONTROLS[row["control"]])} for row in rows]
        yield tabulate("Controls", rows, "control", "auc", "auc_best", "examples", "probes")
    if "best_of" in run:
        shares = (f"{key}:.1%" for key in ("accuracy_mean", "accuracy_picked", "accuracy_oracle", "gain_stderr"))
        yield tabulate("The probe's pick among seeds", [run["best_of"]], "seeds", "step", *shares, "skipped")
    if live := run.get("live"):
        title = f"Live exit on {live['problems']} other problems, calibrated to lose {run['probe']['max_lost']:.1%}"
        yield tabulate(title, _named("way", live["ways"]), "way", *LIVE)


def _heatmap(panel: Any, run: Run, name: str, top: float) -> None:
    """Each cell is its best region's AUC."""
    aucs, steps = np.max(run["streams"][name]["auc"], axis=2).T, run["captured"]
    image = panel.imshow(aucs, origin="lower", aspect="auto", vmin=0.5, vmax=top, cmap="viridis")
    panel.scatter(range(len(steps)), aucs.argmax(0), marker="*", s=110, color="white", edgecolor="black")
    panel.set_xticks(range(len(steps)), steps)
    layers = range(0, len(aucs), 1 + len(aucs) // 14)
    panel.set_yticks(layers, ["noisy", "predicted"] if name == "latent" else layers)
    title = f"{plain(run['checkpoint'][-28:])}: {STREAMS[name]}"
    panel.set(title=title, xlabel="step", ylabel="" if name == "latent" else "layer")
    panel.grid(False)
    panel.figure.colorbar(image, ax=panel, label="AUC")


def _by_step(panel: Any, run: Run) -> None:
    places = range(len(run["captured"]))
    for name, stream in run["streams"].items():
        draw(panel, places, list(stream["by_step"].values()), "auc_nested", label=STREAMS[name])
    for key, label, color in (("auc_combined", "combined", "black"), ("auc_confidence", "confidence alone", "orchid")):
        if steps := list(run.get("combined", {}).get("by_step", {}).values()):
            draw(panel, places, steps, key, marker="s", color=color, label=label)
    if entropy := run.get("controls", {}).get("entropy_regression"):
        panel.plot(places, list(entropy["by_step"].values()), ".-", color="black", label="entropy baseline")
    if run["auc_shuffled"] is not None:
        shuffled = [step["auc_shuffled"] for step in run["streams"]["tokens"]["by_step"].values()]
        panel.plot(places, shuffled, "--", color="grey", label="shuffled labels")
    panel.axhline(0.5, color="black", linestyle=":", linewidth=1)
    panel.set_xticks(places, run["captured"])
    panel.set(xlabel=f"step, of {run['sampler']['steps']}", ylabel="nested AUC, with its 95% interval", ylim=(None, 1))


def report(runs: list[Run], job: Job) -> None:
    tables = [table for run in runs for table in _tables(run)]
    probed, pictures = [run for run in runs if "streams" in run], []
    for table in tables:
        print_table(*table)
    if probed:
        columns = 1 + max(len(run["streams"]) for run in probed)
        top = max(0.65, *(np.max(stream["auc"]) for run in probed for stream in run["streams"].values()))
        figure, axes = panels(columns * len(probed), columns, (4.4, 3.6))
        for row, run in enumerate(probed):
            _by_step(axes[row * columns], run)
            for name, panel in zip_longest(run["streams"], axes[row * columns + 1 : (row + 1) * columns]):
                _heatmap(panel, run, name, top) if name else panel.set_visible(False)
        save(figure, path := job.new_file("probe.png"), shared_legend=False)
        pictures.append(path)
    write_page(job.new_file("report.html"), "Probing report", pictures, tables)


@register("task", "probe")
def evaluate(job: Job, settings: ProbeTaskSettings) -> list[Run]:
    studied = []
    if settings.ar is not None:
        _ar_model(job, settings.ar)  # a wrong one fails before anything is generated
    for number, (model, entry) in enumerate(job.models(), 1):
        study = _Study(job, settings, model)
        run = entry | study.run("probe" if len(job.checkpoints) == 1 else f"probe-{number}")
        studied.append((run, study.problem_set, study.labels))
        del study
    if settings.ar is not None:  # its last prompt token is probed for the diffusion model's success, and for its own
        model, prober = _ar_model(job, settings.ar), Prober(settings.components, settings.jobs or -1)
        generation = Generation(model.sampler(temperature=0.0), job.seed, (0,), 1)
        for run, problem_set, labels in studied:
            try:
                features, own, _ = _answers(job, model, problem_set, generation)
            except UserError as error:  # the rest of the study is done, and must not be lost
                log.warning(f"The AR control is left out. {error}")
                continue
            cells, controls = cells_of(features.streams["tokens"]), run.setdefault("controls", {})
            controls["ar_diffusion_labels"] = probes.probe_figures(cells, labels, prober)
            controls["ar_own_labels"] = probes.probe_figures(cells, own, prober) | {"accuracy": float(own.mean())}
    runs = [run for run, _, _ in studied]
    report(runs, job)
    return runs
