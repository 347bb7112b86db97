"""`task=curves`: validation perplexity by step, and how soon each run reaches the first one's lowest figure."""

import logging
import math
from pathlib import Path

from ccdd.common.errors import require
from ccdd.common.history import FILE, read_history, series
from ccdd.common.options import NoOptions
from ccdd.common.registry import register
from ccdd.evaluation.job import Job, Run
from ccdd.evaluation.plots import LIKELIHOODS, log_axis, panels, plain, save
from ccdd.evaluation.tables import number, print_table

log = logging.getLogger(__name__)
MEASURES = ("ppl_bound", "ppl_paper")
Curve = dict[str, list]  # its steps, and its values


def lowest(curve: Curve) -> float:
    return min(filter(math.isfinite, curve["values"]), default=math.nan)


def speedup(curve: Curve, baseline: Curve) -> float | None:
    """How many times fewer steps than the baseline the curve takes to first reach the baseline's lowest figure."""
    target = lowest(baseline)
    own, theirs = (
        next((step for step, value in zip(*one.values(), strict=True) if value <= target), None)
        for one in (curve, baseline)
    )
    if own is None or theirs is None:
        return None
    return 1.0 if own == theirs else theirs / own if own else math.inf


@register("task", "curves")
def evaluate(job: Job, settings: NoOptions) -> list[Run]:
    runs: list[Run] = []
    require(
        job.data is None and job.loading.weights == "auto",
        "task=curves reads what each run logged, so `data` and `weights` cannot apply. Leave them out.",
    )
    setups, protocols, noises = set(), set(), set()
    for name, location in job.checkpoints.items():
        require(location.kind == "ckpt", f"{name} is not a run folder, so it has no curve.")
    for model, entry in job.models():
        folder = Path(model.path).absolute().parent.parent
        spec, config, history = model.spec, model.config, read_history(folder)
        require(
            series(history, "val/ppl_bound")[0],
            f"{folder / FILE} holds no validation perplexity. Give the folder of a run that has validated.",
        )
        setups.add((model.data_key, model.valid_key, config["batch_size"], config["validation"]["limit"]))
        noises.add(config["validation"].get("seed") or 0)
        if "ppl_paper" in spec.method.figures:
            protocols.add((config["validation"]["p_r"], spec.latent_masking))
        curves = {key: dict(zip(("steps", "values"), series(history, f"val/{key}"), strict=True)) for key in MEASURES}
        weights = "ema" if config["ema"] else "raw"
        runs.append({"checkpoint": entry["checkpoint"], "model": spec.name, "weights": weights, "curves": curves})
    if len(setups) > 1:
        log.warning("These runs differ in text, tokenizer, batch size or validation limit, so they do not compare.")
    if len(noises) > 1:
        log.warning("These runs were validated on different noise. task=perplexity scores them all on the same.")
    if len(protocols) > 1:
        log.warning("These runs differ in validation.p_r or latent_masking, so their ppl_paper does not compare.")

    runs = [run | {"speedup": dict.fromkeys(MEASURES)} for run in job.labelled(runs)]
    having = {key: found for key in MEASURES if (found := [run for run in runs if run["curves"][key]["steps"]])}
    (figure, axes), rows = panels(len(having)), []
    for (measure, rivals), panel in zip(having.items(), axes, strict=True):  # only like against like
        baseline = rivals[0]["curves"][measure]
        for run in rivals:
            curve = run["curves"][measure]
            factor = run["speedup"][measure] = speedup(curve, baseline)
            panel.plot(*curve.values(), f".-C{runs.index(run) % 10}", label=plain(run["label"]))
            figures = [number(value, ".2f") for value in (curve["values"][-1], lowest(curve))]
            outcome = {None: "not reached", math.inf: "from the start"}.get(factor) or f"{factor:.1f}×"
            rows.append([LIKELIHOODS[measure], run["checkpoint"], *figures, outcome])
        panel.axhline(lowest(baseline), color="black", linestyle=":", linewidth=1)
        panel.set(title=LIKELIHOODS[measure], xlabel="optimizer step", ylabel="validation perplexity")
        if all(run["curves"][measure]["steps"][0] for run in rivals):  # post-training also validates at step 0
            log_axis(panel, "x")
        log_axis(panel)
    save(figure, job.new_file("curves.png"))
    header = ["figure", "checkpoint", "last", "lowest", "speed-up"]
    print_table("Speed-up: in steps, to the lowest figure of the first run that has that figure", header, rows)
    return runs
