"""Gives up hopeless samples while they are being written, and hands their place in the batch to others."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ccdd.common.errors import require
from ccdd.diffusion.denoiser import Denoised, Denoiser, Inputs
from ccdd.evaluation.probing import signals
from ccdd.evaluation.probing.benchmarks import TABULAR, Item, UserFile
from ccdd.evaluation.probing.capture import pooled, region_members
from ccdd.evaluation.probing.saved import CombinedProbe, PaperProbe, SavedProbe
from ccdd.evaluation.puzzles.solving import FewShotExamples, puzzle_canvas
from ccdd.models.generate import Observer, Sample
from ccdd.models.model import LanguageModel, Model
from ccdd.puzzles.base import Problem
from ccdd.sampling.canvas import Canvas
from ccdd.sampling.settings import Sampler
from ccdd.sampling.state import State

POOL = 8  # batches that advance together, so that the survivors of several can fill one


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

        def joined(pieces: list[Tensor]) -> Tensor:
            return torch.cat([F.pad(piece, (0, 0, 0, tokens.shape[1] - piece.shape[1])) for piece in pieces])

        predicted = [part.latents for part in parts if part.latents is not None]
        memory = [part.memory for part in parts if part.memory is not None]
        states = {layer: joined([(part.states or {})["tokens"][layer] for part in parts]) for layer in layers}
        hidden = joined([part.hidden for part in parts])
        latents = joined(predicted) if predicted else None
        return Denoised(hidden, latents, {"tokens": states}, memory=joined(memory) if memory else None)


class EarlyExit(Observer, ABC):
    """As in `Capture`, a sample is read in its first pass at or after a probe's step. Only that layer is asked for."""

    def __init__(self, probe: PaperProbe | CombinedProbe, model: Model) -> None:
        self.model, self.threshold, self.noising = model, probe.threshold, model.spec.method.tokens
        self.watched = [(step.step, step.layer) for step in probe.probes]

    @abstractmethod
    def log_odds(self, place: int, step: State, chosen: Tensor, rows: Tensor) -> Tensor:
        """[n]: of a right answer. `chosen` [n] indexes the step's pass, and `rows` [n] the batch."""

    def _states(self, place: int, step: State, chosen: Tensor) -> Tensor:
        layer = self.watched[place][1]
        assert layer is not None and step.network is not None and step.network.output.states is not None
        return step.network.output.states["tokens"][layer][chosen]

    def _plan(self, number: int) -> None:
        waiting = self.waiting.any(0).tolist()
        self.due = [place for place, (step, _) in enumerate(self.watched) if step <= number and waiting[place]]
        self.layers = {layer for place in self.due if (layer := self.watched[place][1]) is not None}

    def begin(self, index: Tensor, free: Tensor) -> None:
        self.free, self.waiting = free, free.new_ones(len(index), len(self.watched))
        self._plan(0)

    def see(self, step: State) -> Tensor:
        hopeless = torch.zeros_like(self.waiting[:, 0])
        for place in self.due:
            if step.network is not None and len(chosen := self.waiting[step.network.rows, place].nonzero()[:, 0]):
                rows = step.network.rows[chosen]
                hopeless[rows] |= self.log_odds(place, step, chosen, rows).sigmoid() < self.threshold
                self.waiting[rows, place] = False
        finished = ~(step.tokens == self.noising.mask_id).any(1) & self.noising.masks_only
        self.waiting[hopeless | finished] = False
        self._plan(step.index)
        return hopeless & ~finished


class PaperExit(EarlyExit):
    def __init__(self, probe: PaperProbe, model: Model) -> None:
        super().__init__(probe, model)
        self.probe = probe
        self.weights = torch.tensor([step.weights for step in probe.probes], dtype=torch.float64, device=model.device)

    def log_odds(self, place: int, step: State, chosen: Tensor, rows: Tensor) -> Tensor:
        probe = self.probe.probes[place]
        members = region_members(self.free[rows], self.probe.regions)[:, probe.region, None]
        return pooled(members, self._states(place, step, chosen))[:, 0].double() @ self.weights[place] + probe.bias


class CombinedExit(EarlyExit):
    def __init__(self, probe: CombinedProbe, model: Model) -> None:
        super().__init__(probe, model)
        self.probe, architecture = probe, model.spec.architecture
        for step in probe.probes:
            width = 0 if step.layer is None else len(signals.POOLINGS) * architecture.width
            require(
                (step.layer or 0) <= architecture.depth and len(step.state_weights) == width,
                f"The probe is damaged: its step {step.step} does not fit the layers of {model.path}. Fit it again.",
            )
        joined = (step.signal_weights + step.state_weights for step in probe.probes)
        self.weights = [torch.tensor(weights, dtype=torch.float64, device=model.device) for weights in joined]

    def begin(self, index: Tensor, free: Tensor) -> None:
        super().begin(index, free)
        self.history = torch.zeros(*self.waiting.shape, signals.WIDTH, device=free.device)

    def log_odds(self, place: int, step: State, chosen: Tensor, rows: Tensor) -> Tensor:
        probe, free = self.probe.probes[place], self.free[rows]
        self.history[rows, place], least_sure = signals.read_confidence(self.model, step, chosen, free)
        features = [self.history[rows, : place + 1].flatten(1)]
        if probe.layer is not None:
            features.append(signals.pool_states(self._states(place, step, chosen), free, least_sure).flatten(1))
        return torch.cat(features, 1).double() @ self.weights[place] + probe.bias


def canvases_for(model: Model, probe: SavedProbe, questions: Sequence[str]) -> list[Canvas]:
    """Each question, in the form that the probe was calibrated on."""
    form = probe.form
    require(
        form.benchmark != "json", "This probe's prompts each hold a schema. task.live measures it on the benchmark."
    )
    if form.benchmark == "puzzles" and model.spec.needs_examples:
        few_shot = FewShotExamples(form.instruction, [Problem(*shot) for shot in form.shots], form.new_tokens or 1)
        return [puzzle_canvas(model, question, few_shot) for question in questions]
    benchmark, room = TABULAR.get(form.benchmark, UserFile)(), None if form.benchmark == "puzzles" else form.new_tokens
    return [benchmark.canvas(model, Item(question, None, form.instruction), room) for question in questions]


def pooled_sampling(model: Model, sampler: Sampler, seed: int, batch_size: int) -> Callable[..., list[Sample]]:
    """`Model.sample` with these settings, over pools. The network still meets `batch_size` samples at a time."""
    rows = batch_size * (2 if model.spec.is_joint and sampler.guidance not in (0, 1) else 1)
    batched = Model(model.path, ChunkedDenoiser(model.denoiser, rows), model.spec, model.device, model.bf16)
    return partial(batched.sample, sampler=sampler, seed=seed, batch_size=POOL * batch_size)


def sample_selectively(
    model: LanguageModel,
    probe: PaperProbe | CombinedProbe,
    canvases: Sequence[Canvas],
    seed: int,
    batch_size: int,
    recorded: int = 0,
    progress: bool = False,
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
    observer = PaperExit(probe, model) if isinstance(probe, PaperProbe) else CombinedExit(probe, model)
    return sample(canvases, recorded=recorded, progress=progress, observers=[observer])
