"""The live exit, which gives up hopeless samples while they are being written, and the saved probes that drive it.

A saved probe is plain numbers in a JSON file. docs/checkpoints.md gives the format.
"""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import FiniteFloat, NonNegativeInt
from scipy.special import expit
from torch import Tensor

from ccdd.common.errors import UserError, first_line, require
from ccdd.common.options import validated
from ccdd.common.storage import write_text
from ccdd.diffusion.denoiser import Denoised, Denoiser, Inputs
from ccdd.evaluation.probing import features
from ccdd.evaluation.probing.combined import StepProbes
from ccdd.evaluation.probing.features import SIGNAL_COUNT, Generation
from ccdd.evaluation.probing.probes import Grid
from ccdd.evaluation.probing.problems import TABULAR, Item, ProblemSet, UserFile
from ccdd.evaluation.puzzles import FewShotExamples, puzzle_canvas
from ccdd.models.generate import Observer, Sample
from ccdd.models.model import Model
from ccdd.puzzles.base import Problem
from ccdd.sampling.canvas import Canvas
from ccdd.sampling.settings import Sampler
from ccdd.sampling.state import State

CALIBRATION_FOLD = 0
POOL = 8  # batches that advance together, so that the survivors of several can fill one
FEWER_STEPS = 0.75  # of the steps: the other way to save passes, which needs no probe


@dataclass(frozen=True)
class StepProbe:
    """Its log-odds of a right answer are the region's mean state · weights + bias."""

    step: int
    layer: int
    region: int
    weights: list[float]
    bias: float


@dataclass(frozen=True)
class CombinedStepProbe:
    """Its log-odds of a right answer are signals · signal_weights + states · state_weights + bias.

    The signals are those of every probe's step up to its own. The states are the layer's poolings, side by side.
    """

    step: NonNegativeInt
    layer: NonNegativeInt | None  # None reads confidence alone
    signal_weights: list[FiniteFloat]
    state_weights: list[FiniteFloat]
    bias: FiniteFloat


@dataclass(frozen=True)
class PromptForm:
    """How a question becomes a prompt. A threshold holds only for prompts like those that it was calibrated on."""

    benchmark: str
    chat: bool
    new_tokens: int | None
    instruction: str
    shots: list[tuple[str, str]]  # the puzzles that an outside model was shown


@dataclass(frozen=True)
class SavedProbe:
    model: str  # a hash of the weights that it reads
    sampler: Sampler
    form: PromptForm
    threshold: float  # a sample is given up once its chance of being right falls below this
    max_lost: float  # the share of right answers that the threshold is calibrated to lose, at most

    def write(self, path: Path) -> None:
        write_text(path, json.dumps({"format": 1 if isinstance(self, PaperProbe) else 2, **asdict(self)}) + "\n")

    @staticmethod
    def read(location: str) -> "Probe":
        path, fix = Path(location).expanduser(), "Give the probe.json that task=probe wrote."
        path = path / "probe.json" if path.is_dir() else path
        require(path.is_file(), f"There is no probe at {path}. {fix}")
        try:
            values = json.loads(path.read_bytes())
            if (version := values.pop("format")) in (1, 2):
                return validated(PaperProbe, values) if version == 1 else validated(CombinedProbe, values)
        except (ValueError, KeyError, TypeError, AttributeError, UserError) as error:
            raise UserError(f"{path} is damaged, or is not a probe. {fix}\n{first_line(error)}") from error
        raise UserError(f"{path} has format {version}, and this release reads formats 1 and 2. Upgrade ccdd.")


@dataclass(frozen=True)
class PaperProbe(SavedProbe):
    regions: int
    probes: list[StepProbe]


@dataclass(frozen=True)
class CombinedProbe(SavedProbe):
    probes: list[CombinedStepProbe]

    def __post_init__(self) -> None:
        widths = [len(probe.signal_weights) for probe in self.probes]
        require(
            widths and widths == [SIGNAL_COUNT * count for count in range(1, len(widths) + 1)],
            f"Its steps have {widths} weights for their signals, and each step should add {SIGNAL_COUNT}.",
        )


Probe = PaperProbe | CombinedProbe


def calibrated_threshold(lowest: np.ndarray, max_lost: float) -> float:
    """From each held-out right answer's lowest chance at any step.

    A new right answer falls below the k-th smallest of n with probability at most k / (n + 1).
    """
    allowed = int(max_lost * (len(lowest) + 1))
    return min(float(np.sort(lowest)[allowed - 1]), 0.5) if allowed else 0.0


def fit_saved(grid: Grid, generation: Generation, max_lost: float, model: str, form: PromptForm) -> PaperProbe | None:
    """Chosen and fitted on four folds, and calibrated on the fifth. None if no step comes before the last."""
    right, probes, chances = (grid.folds.outer == CALIBRATION_FOLD) & grid.folds.labels, [], []
    for place, step in enumerate(generation.steps):
        if step < generation.sampler.steps - 1:
            cell, weights, bias = grid.probe(place, CALIBRATION_FOLD)
            probes.append(StepProbe(step, *cell, weights.tolist(), bias))
            chances.append(expit(grid.stream[place][cell][right] @ weights + bias))
    if not probes:
        return None
    threshold = calibrated_threshold(np.min(chances, axis=0), max_lost)
    return PaperProbe(model, generation.sampler, form, threshold, max_lost, generation.regions, probes)


def calibrate_combined(fitted: StepProbes, paper: PaperProbe) -> CombinedProbe:
    """With the steps, the calibration fold and the budget of the paper's probe."""
    right, probes = (fitted.folds.outer == CALIBRATION_FOLD) & fitted.folds.labels, []
    for place, step in enumerate(probe.step for probe in paper.probes):
        layer, linear = fitted.choices[place][CALIBRATION_FOLD].layer, fitted.probes[place][CALIBRATION_FOLD]
        weights = linear.signal_weights.tolist(), linear.state_weights.tolist()
        probes.append(CombinedStepProbe(step, layer, *weights, linear.bias))
    threshold = calibrated_threshold(expit(fitted.log_odds[: len(probes), right]).min(0), paper.max_lost)
    return CombinedProbe(paper.model, paper.sampler, paper.form, threshold, paper.max_lost, probes)


class ChunkedDenoiser:
    """A denoiser that takes any number of rows, and runs them `rows` at a time."""

    def __init__(self, model: Denoiser, rows: int) -> None:
        self.model, self.rows = model, rows
        self.head, self.latent_dim, self.self_conditioning = model.head, model.latent_dim, model.self_conditioning

    def __call__(self, inputs: Inputs) -> Denoised:
        tokens, attention_mask, layers, parts = inputs.tokens, inputs.attention_mask, inputs.layers, []
        for start in range(0, len(tokens), self.rows):
            rows = slice(start, start + self.rows)
            used = slice(None if attention_mask is None else int(attention_mask[rows].sum(1).max()))
            part: dict[str, Any] = {
                name: value[rows] if value.ndim == 1 else value[rows, used]
                for name, value in inputs._asdict().items()
                if isinstance(value, Tensor)
            }
            parts.append(self.model(inputs._replace(**part, cache=None)))

        def joined(pieces: list[Any]) -> Any:
            padded = (F.pad(piece, (0, 0, 0, tokens.shape[1] - piece.shape[1])) for piece in pieces)
            return None if pieces[0] is None else torch.cat(list(padded))

        hidden, latents, memory = (joined([getattr(p, key) for p in parts]) for key in ("hidden", "latents", "memory"))
        states = {layer: joined([(part.states or {})["tokens"][layer] for part in parts]) for layer in layers}
        return Denoised(hidden, latents, {"tokens": states}, memory=memory)


class EarlyExit(Observer):
    """As in `Capture`, a sample is read in its first pass at or after a probe's step. Only that layer is asked for."""

    def __init__(self, probe: Probe, model: Model) -> None:
        self.model, self.probe, self.noising = model, probe, model.spec.method.tokens
        architecture, self.weights = model.spec.architecture, []
        for step in probe.probes:
            if isinstance(step, StepProbe):
                weights, states, width = step.weights, step.weights, architecture.width
            else:
                weights, states = step.signal_weights + step.state_weights, step.state_weights
                width = 0 if step.layer is None else len(features.POOLINGS) * architecture.width
            require(
                (step.layer or 0) <= architecture.depth and len(states) == width,
                f"The probe is damaged: its step {step.step} does not fit the layers of {model.path}. Fit it again.",
            )
            self.weights.append(torch.tensor(weights, dtype=torch.float64, device=model.device))

    def _features(self, place: int, step: State, chosen: Tensor, rows: Tensor) -> Tensor:
        """[n, width]: what a step's probe reads. `chosen` [n] indexes the step's pass, and `rows` [n] the batch."""
        assert step.network is not None
        probe, free, layers = self.probe, self.free[rows], (step.network.output.states or {}).get("tokens", {})
        if isinstance(probe, PaperProbe):
            members = features.region_members(free, probe.regions)[:, probe.probes[place].region, None]
            return features.pooled(members, layers[probe.probes[place].layer][chosen])[:, 0]
        self.history[rows, place], least_sure = features.read_confidence(self.model, step, chosen, free)
        parts = [self.history[rows, : place + 1].flatten(1)]
        if (layer := probe.probes[place].layer) is not None:
            parts.append(features.pool_states(layers[layer][chosen], free, least_sure).flatten(1))
        return torch.cat(parts, 1)

    def _plan(self, number: int) -> None:
        waiting, probes = self.waiting.any(0).tolist(), self.probe.probes
        self.due = [place for place in range(len(probes)) if probes[place].step <= number and waiting[place]]
        self.layers = {layer for place in self.due if (layer := probes[place].layer) is not None}

    def begin(self, index: Tensor, free: Tensor) -> None:
        self.free, self.waiting = free, free.new_ones(len(index), len(self.weights))
        self.history = torch.zeros(*self.waiting.shape, SIGNAL_COUNT, device=free.device)
        self._plan(0)

    def see(self, step: State) -> Tensor:
        hopeless = torch.zeros_like(self.waiting[:, 0])
        for place in self.due:
            if step.network is not None and len(chosen := self.waiting[step.network.rows, place].nonzero()[:, 0]):
                rows = step.network.rows[chosen]
                score = self._features(place, step, chosen, rows).double() @ self.weights[place]
                hopeless[rows] |= (score + self.probe.probes[place].bias).sigmoid() < self.probe.threshold
                self.waiting[rows, place] = False
        finished = ~(step.tokens == self.noising.mask_id).any(1) & self.noising.masks_only
        self.waiting[hopeless | finished] = False
        self._plan(step.index)
        return hopeless & ~finished


def canvases_for(model: Model, probe: SavedProbe, questions: Sequence[str]) -> list[Canvas]:
    """Each question, in the form that the probe was calibrated on."""
    form = probe.form
    require(form.benchmark != "json", "This probe's prompts each hold a schema. Measure it with task.live.")
    if form.benchmark == "puzzles" and model.spec.needs_examples:
        few_shot = FewShotExamples(form.instruction, [Problem(*shot) for shot in form.shots], form.new_tokens or 1)
        return [puzzle_canvas(model, question, few_shot) for question in questions]
    benchmark, room = TABULAR.get(form.benchmark, UserFile)(), None if form.benchmark == "puzzles" else form.new_tokens
    return [benchmark.canvas(model, Item(question, None, form.instruction), room) for question in questions]


def pooled_sampling(model: Model, sampler: Sampler, seed: int, batch_size: int) -> Callable[..., list[Sample]]:
    """`Model.sample` with these settings, over pools. The network still meets `batch_size` samples at a time."""
    rows = batch_size * (2 if model.spec.is_joint and sampler.guidance not in (0, 1) else 1)
    batched = Model(model.path, ChunkedDenoiser(model.denoiser, rows), model.spec, model.device, model.bf16)
    return partial(batched.sample, sampler=sampler, seed=seed, batch_size=POOL * batch_size, progress=True)


def sample_selectively(
    model: Model, probe: Probe, canvases: Sequence[Canvas], seed: int, batch_size: int, recorded: int = 0
) -> list[Sample]:
    """With the probe's own sampler. A sample that is not given up is the one that plain sampling writes."""
    require(
        probe.model == model.weights_key,
        f"The probe was fitted on other weights than the {model.weights} ones of {model.path}. Fit one on these.",
    )
    require(
        all(len(canvas.tokens) <= model.spec.seq_len or model.spec.variable_length for canvas in canvases),
        f"A probe reads one window, of {model.spec.seq_len} tokens. Ask for a shorter text.",
    )
    if probe.threshold == 0:
        model.warn("The probe was calibrated on too few right answers to give up any sample.")
    sample = pooled_sampling(model, probe.sampler, seed, batch_size)
    return sample(canvases, recorded=recorded, observers=[EarlyExit(probe, model)])


def try_exits(model: Model, probes: dict[str, Probe], problems: ProblemSet, repeats: int, seed: int, rows: int) -> dict:
    """Tries the saved probes on problems that they never saw, beside plain sampling.

    Every way runs in turn, and its shortest time counts. All are pooled, which saves time without any probe.
    """
    canvases, first, sampler = problems.canvases(model), next(iter(probes)), probes["paper"].sampler
    fewer = replace(sampler, steps=int(FEWER_STEPS * sampler.steps))
    exits = {name: partial(sample_selectively, model, one, seed=seed, batch_size=rows) for name, one in probes.items()}
    plain, shorter = (pooled_sampling(model, own, seed, rows) for own in (sampler, fewer))
    ways: dict[str, Callable[..., list[Sample]]] = {"plain": plain, **exits, "fewer_steps": shorter}
    written, seconds = {}, dict.fromkeys(ways, np.inf)
    for name in [*ways] * repeats:
        start, written[name] = time.perf_counter(), ways[name](canvases)
        seconds[name] = min(seconds[name], time.perf_counter() - start)
    found: dict[str, dict[str, Any]] = {}
    for name, samples in written.items():
        stopped = np.array([sample.stopped for sample in samples])
        right = problems.grade([problems.benchmark.answer(model, sample) for sample in samples]) & ~stopped
        way = found[name] = {
            "steps": (fewer if name == "fewer_steps" else sampler).steps,
            "seconds": seconds[name],
            "passes": sum(sample.nfe for sample in samples),
            "correct": int(right.sum()),
            "stopped": int(stopped.sum()),
        }
        base = found["plain"]
        way["passes_saved"] = 1 - way["passes"] / base["passes"]
        way["correct_lost"] = 1 - way["correct"] / base["correct"] if base["correct"] else None
    pair = {"plain": found["plain"], "live": found[first]}
    headline = {f"{key}_{label}": way[key] for label, way in pair.items() for key in ("seconds", "passes", "correct")}
    return {"problems": len(canvases), "stopped": found[first]["stopped"], **headline, "ways": found}
