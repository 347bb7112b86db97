"""`task=scaling`: the bound against the arithmetic of training, with a power law for each method."""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from scipy import stats
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ccdd.backbones.base import Backbone
from ccdd.common.errors import require
from ccdd.common.options import flatten
from ccdd.common.registry import register
from ccdd.data.store import Split
from ccdd.diffusion.clean import CleanBatch
from ccdd.diffusion.noise import Noise
from ccdd.encoders.base import by_blocks, restore_encoder
from ccdd.encoders.settings import kind_of
from ccdd.evaluation.job import Job, Run
from ccdd.evaluation.perplexity import measure
from ccdd.evaluation.plots import draw, grouped, log_axis, panels, plain, save
from ccdd.evaluation.quality import Estimate, entries, exponential, student
from ccdd.evaluation.settings import PerplexitySettings, ScalingSettings
from ccdd.evaluation.tables import cell, show, write_csv
from ccdd.models.model import Model
from ccdd.models.spec import ModelSpec

log = logging.getLogger(__name__)
LEAST = 3  # amounts of arithmetic: two fix the line, and a third gives it an interval
TRIAL_ROWS = 64  # from which the share of positions that reach the vocabulary head is taken


class PowerLaw(NamedTuple):
    """nats = coefficient · flops ** −exponent, by least squares on the logarithms."""

    line: Any  # scipy's fit
    across: np.ndarray  # the logarithms of the different amounts of arithmetic

    @classmethod
    def fit(cls, flops: Sequence[float], nats: Sequence[float]) -> "PowerLaw":
        """Runs of equal arithmetic, such as seeds, make one point, so that repeats do not narrow the interval."""
        across, point = np.unique(np.log(flops), return_inverse=True)
        return cls(stats.linregress(across, np.bincount(point, np.log(nats)) / np.bincount(point)), across)

    @property
    def exponent(self) -> Estimate:
        return student(-self.line.slope, self.line.stderr, len(self.across) - 1)

    def at(self, flops: float) -> Estimate:
        """The law's nats, with the 95% interval of the fitted line."""
        place, across = math.log(flops), self.across
        error = self.line.stderr * math.hypot(across.std(), place - across.mean())
        return exponential(student(self.line.intercept + self.line.slope * place, error, len(across) - 1))


def _encoder_flops(job: Job, model: Model, split: Split) -> float:
    """For one token, counted over a pass of the layers that training runs."""
    spec = model.spec
    if spec.encoder is None:
        return 0.0
    encoder = restore_encoder(spec.encoder, spec.tokenizer, job.encoder_name)
    tokens = split.batch(np.arange(1)).tokens
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        by_blocks(encoder, spec.method.block_length)(tokens)
    return counter.get_total_flops() / tokens.numel() * (2 if spec.latent_masking == "reencode" else 1)


def training_flops(spec: ModelSpec, network: Backbone, tokens: int) -> int:
    """The network's arithmetic in training on so many tokens, under its method's loss."""
    method, loops, ids = spec.method, spec.architecture.loops, torch.zeros(TRIAL_ROWS, spec.seq_len, dtype=torch.long)
    trial = CleanBatch(ids, ids == 0, step_rows=TRIAL_ROWS), Noise(torch.arange(TRIAL_ROWS), ("estimate",))
    head_rows = sum(method.head_rows(*trial) or [ids.numel() // 2]) + method.other_head_rows(*trial)
    passes = method.objective.cost(loops) / loops
    return network.training_flops(round(passes * tokens), spec.seq_len, round(tokens * head_rows / ids.numel()))


def _arithmetic(model: Model) -> Run:
    """Its `flops` are the network's alone, and its `method` names what stays the same along a ladder of runs."""
    spec, method, config = model.spec, model.spec.method, flatten(model.config)
    require(
        model.step and "batch_size" in model.config and not (model.config.get("checkpoint") or spec.architecture.base),
        f"{model.path} was not trained from scratch by `ccdd train`, so its arithmetic is not known. Leave it out.",
    )
    require("ppl_bound" in method.figures, f"{model.path} is model={spec.name}, which has no ppl_bound. Leave it out.")
    tokens = model.step * model.config["batch_size"] * spec.seq_len
    network = training_flops(spec, cast(Backbone, model.network), tokens)
    counts = {"parameters": sum(weight.numel() for weight in model.network.parameters()), "training_tokens": tokens}
    parts = {"loss": config.get("loss.name"), "noise": config.get("noise"), "block_length": config.get("block_length")}
    parts |= {"encoder": spec.encoder["name"] or kind_of(spec.encoder.get("kind"), None)} if spec.encoder else {}
    usual = (None, "denoising", "mask", "counted", spec.name)
    name = " ".join([spec.name, *(f"{key}={value}" for key, value in parts.items() if value not in usual)])
    return {"method": name, **counts, "flops": float(network)}


def _fit_and_plot(job: Job, methods: dict[str, list[Run]]) -> None:
    """Gives each run its method's `power_law`. A run that diverged is left out of it."""
    figure, (panel,) = panels(1, size=(6.5, 4.5))
    for number, (name, runs) in enumerate(methods.items()):
        colour, finite = f"C{number % 10}", [run for run in runs if run["nll_bound"] < math.inf]
        flops, label = [run["flops"] for run in finite], plain(name)
        if len(finite) < len(runs):
            log.warning(f"The bound is not finite for {len(runs) - len(finite)} of the runs of {name}.")
        if len(set(flops)) >= LEAST:
            law = PowerLaw.fit(flops, [run["nll_bound"] for run in finite])
            fitted = entries(exponent=law.exponent) | {"coefficient": math.exp(law.line.intercept)}
            for run in runs:
                run["power_law"] = fitted
            across = np.geomspace(min(flops), max(flops)).tolist()
            values, bands = zip(*map(law.at, across), strict=True)
            panel.plot(across, values, color=colour, linewidth=1)
            panel.fill_between(across, *np.transpose(bands), color=colour, alpha=0.15, linewidth=0)
            label += f": exponent {cell(fitted, 'exponent')}"
        draw(panel, [run["flops"] for run in runs], runs, "nll_bound", color=colour, linestyle="", label=label)
    panel.set(xlabel="training FLOPs, with the encoder's", ylabel="bound (nats a token), with 95% intervals")
    log_axis(panel, "x")
    log_axis(panel)
    save(figure, job.new_file("scaling.png"))


@register("task", "scaling")
def evaluate(job: Job, settings: ScalingSettings) -> list[Run]:
    runs = [entry | _arithmetic(model) for model, entry in job.models()]
    for run, label in zip(runs, job.labels or (), strict=False):
        run["method"] = label
    methods = grouped(runs, "{method}")
    for name, own in methods.items():
        require(
            (count := len({run["flops"] for run in own})) >= LEAST,
            f"A power law with an interval needs runs of {LEAST} different sizes or lengths, and {name} has {count}. "
            "Give more of its runs, or leave it out.",
        )
    origins = [job.provenance(name) for name in job.checkpoints]
    require(
        len({(one.tokenizer, job.data is None and one.valid_key) for one in origins}) == 1,
        "These runs differ in tokenizer or held-out rows, so their bounds do not compare. Give runs with one "
        "tokenizer, and name one text for them all, as in data=text data.valid=FILE.",
    )
    scoring = PerplexitySettings(draws=settings.draws, limit=settings.limit)
    for run, (model, _) in zip(runs, job.models(), strict=True):
        _, split = job.held_out(model)
        encoder = run["training_tokens"] * _encoder_flops(job, model, split)
        run |= measure(job, model, split, scoring, None, {}) | {
            "flops": run["flops"] + encoder,
            "encoder_flops": encoder,
        }
        interval = run["ppl_bound_ci"]
        run |= {"nll_bound": math.log(run["ppl_bound"]), "nll_bound_ci": interval and np.log(interval).tolist()}
    _fit_and_plot(job, methods)

    counts = ("parameters", "training_tokens", "flops")
    title = "The bound in nats a token, with its 95% interval"
    show(title, runs, "checkpoint", *(f"{key}:.3g" for key in counts), "nll_bound")
    laws = [own[0] | own[0]["power_law"] for own in methods.values() if "power_law" in own[0]]
    show("nll_bound = coefficient × flops^−exponent", laws, "method", "coefficient:.4g", "exponent:.4f")
    keys = ("checkpoint", "method", "step", *counts, "encoder_flops", "nll_bound", "nll_bound_ci")
    write_csv(job.new_file("scaling.csv"), ({key: run[key] for key in keys} | run.get("power_law", {}) for run in runs))
    return runs
