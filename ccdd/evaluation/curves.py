"""`task=curves`: validation perplexity by step, and how soon each run reaches the first one's final figure."""

import logging
from pathlib import Path

from ccdd.common.errors import require
from ccdd.common.history import FILE, read_history, series
from ccdd.common.registry import register
from ccdd.evaluation.job import Job, Run
from ccdd.evaluation.plots import LIKELIHOODS, log_y, panels, plain, save
from ccdd.evaluation.settings import CurvesSettings
from ccdd.evaluation.tables import print_table
from ccdd.models.checkpoint import read_checkpoint
from ccdd.models.spec import ModelSpec

log = logging.getLogger(__name__)
MEASURES = ("ppl_bound", "ppl_paper")


def speedup(curve: dict[str, list], target: float, target_step: int) -> float | None:
    """How many times fewer steps the curve takes to its first validation at or below the target."""
    return next((target_step / step for step, value in zip(*curve.values(), strict=True) if value <= target), None)


@register("task", "curves")
def evaluate(job: Job, settings: CurvesSettings) -> list[Run]:
    runs: list[Run] = []
    require(
        job.data is None and job.loading.weights == "auto",
        "task=curves reads what each run logged, so `data` and `weights` cannot apply. Leave them out.",
    )
    setups, protocols, noises = set(), set(), set()
    for name, location in job.checkpoints.items():
        require(location.kind == "ckpt", f"{name} is not a run folder, so it has no curve.")
        path = Path(location.name)
        folder = path.absolute().parent.parent
        stored, history = read_checkpoint(path)["ccdd"], read_history(folder)
        spec, config = ModelSpec.from_state(stored["model"]), stored["config"]
        require(
            series(history, "val/ppl_bound")[0],
            f"{folder / FILE} holds no validation perplexity. Give the folder of a run that has validated.",
        )
        setups.add((stored["data_key"], stored["valid_key"], config["batch_size"], config["validation"]["limit"]))
        noises.add(stored.get("resolved", {}).get("validation_seed", config["seed"]))  # format 1 used the latter
        leaks = spec.is_joint and not spec.architecture.jumps  # a jumping model is scored without its latent
        if leaks:
            protocols.add((config["validation"]["p_r"], spec.latent_masking))
        # Without a latent there is nothing to leak, and the paper's protocol is the bound.
        columns = {measure: f"val/{measure if leaks else 'ppl_bound'}" for measure in MEASURES}
        curves = {
            key: dict(zip(("steps", "values"), series(history, column), strict=True)) for key, column in columns.items()
        }
        weights = "ema" if config["ema"] else "raw"
        runs.append({"checkpoint": name, "model": spec.name, "weights": weights, "curves": curves})
    if len(setups) > 1:
        log.warning(
            "These runs differ in text, tokenizer, batch size or validation limit, so their curves do not compare."
        )
    if len(noises) > 1:
        log.warning("These runs were validated on different noise. task=perplexity scores them all on the same.")
    if len(protocols) > 1:
        log.warning("These runs differ in validation.p_r or latent_masking, so their ppl_paper does not compare.")

    figure, axes = panels(len(MEASURES))
    for measure, panel in zip(MEASURES, axes, strict=True):
        steps, values = runs[0]["curves"][measure].values()
        for run in runs:
            run.setdefault("speedup", {})[measure] = speedup(run["curves"][measure], values[-1], steps[-1])
            panel.plot(*run["curves"][measure].values(), marker=".", label=plain(run["checkpoint"]))
        panel.axhline(values[-1], color="black", linestyle=":", linewidth=1)
        panel.set(title=LIKELIHOODS[measure], xlabel="optimizer step", ylabel="validation perplexity", xscale="log")
        log_y(panel)
    axes[0].legend(frameon=False)
    save(figure, job.new_file("curves.png"))

    rows = []
    for run in runs:
        cells = [run["checkpoint"]]
        for measure in MEASURES:
            factor = run["speedup"][measure]
            cells += [
                f"{run['curves'][measure]['values'][-1]:.2f}",
                "not reached" if factor is None else f"{factor:.1f}×",
            ]
        rows.append(cells)
    header = ["run", "last ppl_bound", "speed-up", "last ppl_paper (not a bound)", "speed-up"]
    print_table(f"Speed-up: in steps, to the last figure of {runs[0]['checkpoint']}", header, rows)
    return runs
