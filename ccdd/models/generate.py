"""Runs the loop over batches of canvases, and over further windows where a canvas is longer than one."""

from collections.abc import Collection, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ccdd.diffusion.denoiser import Denoiser
from ccdd.diffusion.noise import Noise
from ccdd.models.spec import ModelSpec
from ccdd.sampling.canvas import Canvas
from ccdd.sampling.loop import Step, denoise
from ccdd.sampling.settings import Sampler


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
    answer: str = ""  # the text after the last given part, up to its first end token
    stopped: bool = False  # an observer gave it up, so it is unfinished


class Observer:
    """Follows the loop's steps. This one does nothing with them."""

    layers: Collection[int] = ()  # whose states it wants from the next pass

    def begin(self, index: Tensor, free: Tensor) -> None:
        """A batch starts: its samples' indices [B], and where they are to be written [B, L]."""

    def see(self, step: Step) -> Tensor | None:
        """May return the rows of the batch to give up."""
        return None


class _Wanted(Set[int]):
    """The layers that any observer wants from the next pass."""

    def __init__(self, observers: Sequence[Observer]) -> None:
        self.observers = observers

    def __contains__(self, layer: object) -> bool:
        return any(layer in observer.layers for observer in self.observers)

    def __iter__(self) -> Iterator[int]:
        return iter({layer for observer in self.observers for layer in observer.layers})

    def __len__(self) -> int:
        return sum(1 for _ in self)


def window_starts(length: int, window: int) -> range:
    """Each further window keeps the second half of the one before as its prompt."""
    stride = (window + 1) // 2
    return range(0, max(length - window, 0) + stride, stride)


def padded(rows: Sequence[Sequence[int]], filler: int, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """Tokens [B, L] with the padding last, and an attention mask if there is any."""
    length = max(map(len, rows))
    tokens = torch.tensor([[*row, *[filler] * (length - len(row))] for row in rows], device=device)
    if all(len(row) == length for row in rows):
        return tokens, None
    return tokens, torch.arange(length, device=device) < tokens.new_tensor([len(row) for row in rows])[:, None]


def generate(
    model: Denoiser,
    spec: ModelSpec,
    canvases: Sequence[Canvas],
    sampler: Sampler,
    seed: int,
    batch_size: int,
    device: torch.device,
    recorded: int = 0,
    observers: Sequence[Observer] = (),
    first_index: int = 0,
) -> Iterator[Sample]:
    """Sample i follows from (seed, i) and its canvas. The first `recorded` samples keep their frames.

    Our models always fill whole windows, as they did in training, and what was not asked for is cut off. An outside
    model gets each canvas as it is, in batches of like length, so its samples come out of order.
    """
    tokenizer, mask_id = spec.tokenizer, spec.tokenizer.mask_id
    numbered = [(first_index + i, canvas.framed(spec.framing, mask_id)) for i, canvas in enumerate(canvases)]
    longest = max(len(canvas.tokens) for _, canvas in numbered)
    window = longest if spec.variable_length else spec.seq_len
    starts = window_starts(longest, window)
    if spec.variable_length:
        numbered.sort(key=lambda pair: -len(pair[1].tokens))  # the longest first, so that memory runs out at once
    filled = 0 if spec.variable_length else starts[-1] + window
    layers = _Wanted(observers)
    for first in range(0, len(numbered), batch_size):
        numbers, batch = zip(*numbered[first : first + batch_size], strict=True)
        rows = [canvas.tokens + [mask_id] * (filled - len(canvas.tokens)) for canvas in batch]
        tokens, real = padded(rows, tokenizer.pad_id, device)
        confidence = torch.full(tokens.shape, torch.nan, device=device)
        index = torch.tensor(numbers, device=device)
        lengths = index.new_tensor([len(canvas.tokens) for canvas in batch])
        asked = torch.arange(tokens.shape[1], device=device) < lengths[:, None]
        nfe, stopped = torch.zeros_like(index), torch.zeros_like(index, dtype=torch.bool)
        frames: dict[int, list[Frame]] = {row: [] for row, number in enumerate(numbers) if number < recorded}
        for start in starts:
            part = slice(start, start + window)
            template, spent = tokens[:, part].clone(), nfe
            noise, stop_at_end = Noise(index, ("sample", seed, start)), spec.layout != "packed"
            for observer in observers:
                observer.begin(index, (template == mask_id) & asked[:, part])
            for step in denoise(
                model, spec.process, template, sampler, noise, tokenizer.ends, stop_at_end, real, layers, stopped
            ):
                tokens[:, part], nfe = step.tokens, spent + step.nfe
                confidence[:, part] = step.confidence.where(template == mask_id, confidence[:, part])
                for row, kept in frames.items():
                    own = (row, slice(len(rows[row])))
                    kept.append(Frame(step.time, tokens[own].tolist(), confidence[own].tolist(), int(nfe[row])))
                for observer in observers:
                    if (hopeless := observer.see(step)) is not None:
                        stopped[hopeless] = True
        for row, (canvas, ids) in enumerate(zip(batch, tokens.tolist(), strict=True)):
            ids = canvas.trim(ids, tokenizer, spec.layout)
            pieces = tokenizer.pieces(ids)
            end = canvas.first_end(ids, tokenizer)
            text, answer = canvas.render(pieces), "".join(pieces[canvas.given_end : end])
            yield Sample(
                numbers[row], text, ids, int(nfe[row]), canvas, frames.get(row, []), answer, bool(stopped[row])
            )
