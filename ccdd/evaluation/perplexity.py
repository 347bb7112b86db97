"""`task=perplexity`."""

import logging
import math
from dataclasses import replace
from pathlib import Path

from torch import Tensor
from tqdm.auto import tqdm

from ccdd.common.devices import shared_out
from ccdd.common.errors import UserError, require
from ccdd.common.options import flatten
from ccdd.common.registry import register
from ccdd.data.loaders import EvaluationBatches
from ccdd.data.store import Split, lost_text
from ccdd.encoders.base import Encoder, restore_encoder
from ccdd.evaluation.corpora import find_corpus, write_zero_shot
from ccdd.evaluation.job import Job, Run, labels_of
from ccdd.evaluation.plots import LIKELIHOODS, chart, grouped, log_axis, save
from ccdd.evaluation.quality import Interval, exponential, student
from ccdd.evaluation.settings import PerplexitySettings, axis
from ccdd.evaluation.tables import print_table, with_error
from ccdd.formats.checkpoint import FOLDER
from ccdd.methods.paths import is_exact_in_passes
from ccdd.models.likelihood import GROUPS, Likelihoods, perplexity_ratio
from ccdd.models.model import Model

log = logging.getLogger(__name__)
Sums = dict[str, Tensor]


def _encoder(job: Job, model: Model, settings: PerplexitySettings) -> Encoder | None:
    """`ppl_bound` needs no encoder, so one that cannot be had only costs the other figures."""
    spec = model.spec
    optional = "ppl_bound" in spec.method.figures
    if spec.encoder is None or (optional and not (settings.with_latents or settings.joint_bound)):
        return None
    try:
        encoder = restore_encoder(spec.encoder, spec.tokenizer, job.encoder_name)
    except UserError as error:
        if job.encoder_name or not optional:
            raise
        reason, _, fix = str(error).partition("\n")
        if spec.encoder.get("kind", "contextual") == "contextual":
            fix = "encoder.name=FOLDER says where it is now."
        log.warning(f"{reason}\nThe figures that need it are left out. {fix}")
        return None
    encoder.to(job.device)
    return encoder


def _interval(perplexity: float, stderr: float, groups: int) -> Interval | None:
    """Student's 95% interval over the groups of rows, taken in nats."""
    return exponential(student(math.log(perplexity), stderr / perplexity, groups)).interval


def measure(
    job: Job, model: Model, split: Split, settings: PerplexitySettings, encoder: Encoder | None, first: Sums
) -> Run:
    """`first` keeps the first checkpoint's sums under the key of its rows, for those that score the same ones."""
    spec = model.spec
    require(spec.method.figures, f"{model.path} is model={spec.name}, which has no likelihood.")
    if spec.never_dropped_latent and "ppl_bound" in spec.method.figures:
        model.warn(f"{model.path} was trained with p_drop=0. ppl_bound holds, but it scores an untrained branch.")
    if reason := lost_text(split.info):
        model.warn(reason)
    spec = replace(spec, framing=spec.framing_of(split.info["layout"]), layout=split.info["layout"])
    method, passes = spec.method, settings.passes
    if passes and not method.has_path_likelihood:
        model.warn(f"{model.path} does not sample by removing masks in a chosen order, so it has no ppl_in_passes.")
        passes = []
    likelihoods = Likelihoods(spec, encoder, settings, job.seed, settings.joint_bound, passes)
    likelihoods.to(job.device)
    batches = EvaluationBatches(split, job.batch_size, settings.limit, seed=job.seed)
    with model.autocast():
        progress = tqdm(batches, "Scoring", leave=False, disable=None)
        shared_out(lambda batch: likelihoods.update(model.denoiser, batch.to(job.device)), progress)
    likelihoods.registered.cpu()  # where the processes add up their sums
    run: Run = dict.fromkeys(["ppl_bound", "ppl_bound_stderr", "bits_per_byte", *spec.method.figures])
    if "ppl_bound" in likelihoods.metrics:
        sums = likelihoods.metrics["ppl_bound"].over_ranks()
        if split.key in first:
            run["ppl_bound_ratio"], run["ppl_bound_ratio_stderr"] = perplexity_ratio(sums, first[split.key])
        elif not first:
            first[split.key] = sums
    run |= likelihoods.finish() | {"rows": len(batches.rows)} | ({"no_bits_per_byte": reason} if reason else {})
    for name in (name for name in LIKELIHOODS if name in likelihoods.metrics):
        figures = run[name], run[f"{name}_stderr"], min(run["rows"], GROUPS)
        run[f"{name}_ci"] = _interval(*figures) if name.startswith("ppl") else student(*figures).interval
    if counts := {str(count): count for count in passes}:
        for end in ("", "_stderr"):
            run[f"ppl_in_passes{end}"] = {key: run.pop(f"ppl_in_passes/{key}{end}") for key in counts}
        rows = split.info["seq_len"], spec.fills_rows
        run["ppl_in_passes_exact"] = {key: is_exact_in_passes(method, count, *rows) for key, count in counts.items()}
    if run.get("ppl_paper") is not None:
        run["ppl_paper_protocol"] = {"p_r": settings.p_r, "latent_masking": spec.latent_masking, "note": "not a bound"}
    if "true_nats" in split.info and len(split) in (run["rows"], split.info["documents"]):  # a generated corpus
        run["ppl_true"] = math.exp(split.info["true_nats"] * run["rows"] / len(split) / run["tokens"])
    return run | {"data": split.info}


def _report(runs: list[Run], p_r: float) -> None:
    meanings = {
        "ppl_bound": "an upper bound, exact for a causal model; compare within one tokenizer",
        "ppl_bound_ratio": "to the first ppl_bound above, on the same rows, with a paired error",
        "ppl_true": "of the source itself, which no model can beat",
        "ppl_paper": f"the paper's protocol, at p_r={p_r:g}: not a bound",
        "nll_joint_bound": "nats a token, of tokens and latents together; loose",
        "bits_per_byte": "of the first bound above",
    }
    for run in runs:
        rows = [
            [name, with_error(run[name], run.get(f"{name}_stderr")), meaning]
            for name, meaning in meanings.items()
            if run.get(name) is not None
        ]
        for count, value in run.get("ppl_in_passes", {}).items():
            kind = "exact" if run["ppl_in_passes_exact"][count] else "an upper bound"
            meaning = f"of sampling with reveal=spread: {kind}"
            rows.append([f"ppl_in_passes {count}", with_error(value, run["ppl_in_passes_stderr"][count]), meaning])
        if run["bits_per_byte"] is None:
            rows.append(["bits_per_byte", "-", "none: the tokenizer loses part of this text"])
        trained = "" if run["step"] is None else f"step {run['step']}, {run['weights']} weights, "
        title = f"{run['checkpoint']}: {trained}{run['tokens']:,} tokens"
        print_table(f"{title} of {run['data']['source']}", ["figure", "value ± standard error", "meaning"], rows)


def _plot(job: Job, runs: list[Run]) -> None:
    """A curve for each training run if any is there at several steps, and otherwise the checkpoints side by side."""
    folders = {name: Path(location.name).absolute().parent for name, location in job.checkpoints.items()}
    names = [str(folder.parent) if folder.name == FOLDER else name for name, folder in folders.items()]
    firsts = {name: runs[names.index(name)] for name in names}
    settings = [flatten(job.provenance(run["checkpoint"]).config) for run in firsts.values()]
    labels = [run["label"] for run in firsts.values()] if job.labels else labels_of(settings, list(firsts))
    label = dict(zip(firsts, labels if len(set(labels)) == len(labels) else firsts, strict=True))
    renamed = (run | {"checkpoint": name, "label": label[name]} for run, name in zip(runs, names, strict=True))
    points = sorted((run | {"x": run["step"] or 0} for run in renamed), key=lambda run: run["x"])
    looks = Run(xlabel="optimizer step")
    if len(grouped(points, "{checkpoint} {x}")) == len(grouped(points, "{checkpoint}")):
        points, looks = [run | {"x": place} for place, run in enumerate(runs)], {"xticks": [], "xmargin": 0.2}
    rows = [
        point | {"y": name, "title": title}
        for name, title in LIKELIHOODS.items()
        for point in points
        if point.get(name) is not None
    ]
    figure = chart(rows, "x", "{y}", "{title}, 95% interval", **looks)
    for panel in (panel for panel in figure.axes if panel.get_title().startswith("ppl")):  # nats may be negative
        if "ppl_true" in runs[0]:
            panel.axhline(runs[0]["ppl_true"], color="black", linestyle="--", linewidth=1, label="true perplexity")
        log_axis(panel)
    save(figure, job.new_file("perplexity.png"))


def _zero_shot(job: Job, settings: PerplexitySettings) -> list[Run]:
    data = job.data.settings() if job.data else {"kind": "text"}
    require(
        data["kind"] == "text" and not (data.get("train") or data.get("valid")),
        "task.corpora names the text to score, so `data` can only say how its files are read, as in "
        "data=text data.column=body. Leave out the rest.",
    )
    corpora = {name: find_corpus(job, name, settings.folder) for name in axis(settings.corpora, "task.corpora")}
    runs, first = [], {name: Sums() for name in corpora}
    for model, entry in job.models():
        encoder = _encoder(job, model, settings)
        figures = {key: measure(job, model, corpora[key](model), settings, encoder, first[key]) for key in corpora}
        runs.append(entry | {"corpora": figures})
        del encoder
    write_zero_shot(job, job.labelled(runs))
    return runs


@register("task", "perplexity")
def evaluate(job: Job, settings: PerplexitySettings) -> list[Run]:
    if settings.corpora is not None:
        return _zero_shot(job, settings)
    require(settings.folder is None, "task.folder holds copies of task.corpora. Name some, or leave it out.")
    job.require_text()
    first = Sums()
    runs = [
        entry | measure(job, model, job.held_out(model)[1], settings, _encoder(job, model, settings), first)
        for model, entry in job.models()
    ]
    _report(runs, settings.p_r)
    _plot(job, job.labelled(runs))
    return runs
