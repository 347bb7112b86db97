"""Gives up hopeless samples while they are being written, and hands their place in the batch to others."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ccdd.analysis.probing.capture import Capture
from ccdd.analysis.probing.saved import SavedProbe
from ccdd.diffusion.denoiser import Cache, Denoised, Denoiser
from ccdd.errors import require
from ccdd.pretrained import LanguageModel, Model
from ccdd.sampling.canvas import Canvas
from ccdd.sampling.generate import Sample

POOL = 8  # batches that advance together, so that the survivors of several can fill one


class InBatches:
    """A denoiser that takes any number of rows, and runs them `rows` at a time."""

    def __init__(self, model: Denoiser, rows: int) -> None:
        self.model, self.rows = model, rows
        self.head, self.latent_dim, self.self_conditioning = model.head, model.latent_dim, model.self_conditioning

    def __call__(
        self,
        tokens: Tensor,
        latents: Tensor | None,
        token_clock: Tensor,
        latent_clock: Tensor,
        attention_mask: Tensor | None = None,
        estimate: Tensor | None = None,
        layers: Collection[int] = (),
        cache: Cache | None = None,
    ) -> Denoised:
        inputs, parts = (tokens, latents, token_clock, latent_clock, attention_mask, estimate), []
        for start in range(0, len(tokens), self.rows):
            part: list[Any] = [None if x is None else x[start : start + self.rows] for x in inputs]
            parts.append(self.model(*part, layers=layers))  # type: ignore[misc]
        predicted = [part.latents for part in parts if part.latents is not None]
        states = {layer: torch.cat([(part.states or {})["tokens"][layer] for part in parts]) for layer in layers}
        hidden = torch.cat([part.hidden for part in parts])
        return Denoised(hidden, torch.cat(predicted) if predicted else None, {"tokens": states})


def sample_selectively(
    model: LanguageModel,
    probe: SavedProbe,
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
        all(len(canvas.tokens) <= model.spec.seq_len or model.spec.is_outside for canvas in canvases),
        f"A probe reads one window, of {model.spec.seq_len} tokens. Ask for a shorter text.",
    )
    if probe.threshold == 0:
        model.warn("The probe was calibrated on too few right answers to give up any sample.")
    layers = sorted({step.layer for step in probe.probes})
    weights = torch.tensor([step.weights for step in probe.probes], dtype=torch.float64, device=model.device)

    def hopeless(place: int, index: Tensor, features: dict[str, Tensor]) -> Tensor:
        step = probe.probes[place]
        state = features["tokens"][:, layers.index(step.layer), step.region].double()
        return (state @ weights[place] + step.bias).sigmoid() < probe.threshold

    rows = batch_size * (2 if model.spec.is_joint and probe.sampler.guidance not in (0, 1) else 1)
    pooled = Model(model.path, InBatches(model.denoiser, rows), model.spec, model.device, model.bf16)
    watch = Capture(pooled, [step.step for step in probe.probes], probe.regions, layers, hopeless, confidence=False)
    return pooled.sample(canvases, probe.sampler, seed, POOL * batch_size, recorded, progress, [watch])
