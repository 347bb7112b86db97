"""Runs the loop over batches of canvases, and over further windows where a canvas is longer than one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ccdd.diffusion.denoiser import Denoiser
from ccdd.diffusion.noise import Noise
from ccdd.sampling.canvas import Canvas
from ccdd.sampling.loop import denoise
from ccdd.sampling.settings import Sampler
from ccdd.spec import ModelSpec


class Frame(NamedTuple):
    """One sample after one step."""

    time: float
    tokens: list[int]
    confidence: list[float]
    nfe: int


@dataclass(frozen=True)
class Sample:
    index: int
    text: str
    tokens: list[int]
    nfe: int
    canvas: Canvas
    frames: list[Frame]


def window_starts(length: int, window: int) -> range:
    """Each further window keeps the second half of the one before as its prompt."""
    stride = (window + 1) // 2
    return range(0, max(length - window, 0) + stride, stride)


def generate(
    model: Denoiser,
    spec: ModelSpec,
    canvases: Sequence[Canvas],
    sampler: Sampler,
    seed: int,
    batch_size: int,
    device: torch.device,
    recorded: int = 0,
    on_step: Callable[[], object] = lambda: None,
) -> Iterator[Sample]:
    """Sample i follows from (seed, i) and its canvas. The first `recorded` samples keep their frames.

    The model always fills whole windows, as it did in training, and what was not asked for is cut off.
    """
    tokenizer, window = spec.tokenizer, spec.seq_len
    starts = window_starts(max(len(canvas.tokens) for canvas in canvases), window)
    for first in range(0, len(canvases), batch_size):
        batch = canvases[first : first + batch_size]
        rows = [canvas.tokens + [tokenizer.mask_id] * (starts[-1] + window - len(canvas.tokens)) for canvas in batch]
        tokens = torch.tensor(rows, device=device)
        confidence = torch.full(tokens.shape, torch.nan, device=device)
        index = torch.arange(first, first + len(batch), device=device)
        nfe: Tensor = torch.zeros_like(index)
        frames: list[list[Frame]] = [[] for _ in batch]
        for start in starts:
            part = slice(start, start + window)
            template, spent = tokens[:, part].clone(), nfe
            noise = Noise(index, ("sample", seed, start))
            for step in denoise(
                model, spec.process, template, sampler, noise, tokenizer.eos_id, spec.layout != "packed"
            ):
                tokens[:, part], nfe = step.tokens, spent + step.nfe
                confidence[:, part] = step.confidence.where(template == tokenizer.mask_id, confidence[:, part])
                for row in range(min(len(batch), recorded - first)):
                    frames[row].append(Frame(step.time, tokens[row].tolist(), confidence[row].tolist(), int(nfe[row])))
                on_step()
        for row, (canvas, ids, passes) in enumerate(zip(batch, tokens.tolist(), nfe.tolist(), strict=True)):
            kept = canvas.trim(ids, tokenizer, spec.layout)
            yield Sample(first + row, canvas.render(kept, tokenizer), kept, passes, canvas, frames[row])
