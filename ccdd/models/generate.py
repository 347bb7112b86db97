"""Runs the loop over batches of canvases, and over further windows where a canvas is longer than one."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ccdd.common.errors import require
from ccdd.data.tokenizers.tokenizer import REPLACEMENT
from ccdd.diffusion.denoiser import Denoiser
from ccdd.diffusion.noise import Noise
from ccdd.models.spec import ModelSpec
from ccdd.sampling.canvas import Canvas
from ccdd.sampling.settings import Sampler
from ccdd.sampling.state import Contrast, State, Template

NEAR = 8  # tokens: a piece of text depends on none further away
LATENT_FRAMES = 32  # the most steps of a window at which the latent is decoded for a recorded sample


class Change(NamedTuple):
    position: int
    token: int
    confidence: float  # NaN unless the model wrote it


class Frame(NamedTuple):
    """What one step did to one sample."""

    time: float
    changes: list[Change]
    nfe: int
    latent: Sequence[int] = ()  # the window's new tokens that the latent would decode to, if it was decoded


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
    ended: bool = True  # the model ended its text. If not, it was cut off where its room ran out

    @property
    def completion(self) -> str:
        """The text without its prompt, or without what a template has before its first gap."""
        prompt, cursor = "", 0
        for start, end, words in self.canvas.given:
            if start == cursor:
                prompt, cursor = prompt + words, end
        return self.text.removeprefix(prompt)


class Observer:
    """Follows the loop's steps. This one does nothing with them."""

    layers: Collection[int] = ()  # whose states it wants from the next pass

    def begin(self, index: Tensor, free: Tensor) -> None:
        """A batch starts: its samples' indices [B], and where they are to be written [B, L]."""

    def see(self, step: State) -> Tensor | None:
        """May return the rows of the batch to give up."""
        return None


def padded(rows: Sequence[Sequence[int]], filler: int, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """Tokens [B, L] with the padding last, and an attention mask if there is any."""
    length = max(map(len, rows))
    tokens = torch.tensor([[*row, *[filler] * (length - len(row))] for row in rows], device=device)
    if all(len(row) == length for row in rows):
        return tokens, None
    return tokens, torch.arange(length, device=device) < tokens.new_tensor([len(row) for row in rows])[:, None]


class SampleBatch:
    """Canvases that are written together. `numbered` holds each with its index, between its special tokens."""

    def __init__(
        self, spec: ModelSpec, numbered: Sequence[tuple[int, Canvas]], longest: int, device: torch.device, recorded: int
    ) -> None:
        self.spec, self.numbered = spec, numbered
        self.window = longest if spec.variable_length else spec.seq_len
        stride = (self.window + 1) // 2  # each further window keeps the second half of the one before as its prompt
        self.starts = range(0, max(longest - self.window, 0) + stride, stride)
        filled = 0 if spec.variable_length else self.starts[-1] + self.window
        rows = [canvas.tokens + [spec.tokenizer.mask_id] * (filled - len(canvas.tokens)) for _, canvas in numbered]
        self.tokens, self.real = padded(rows, spec.tokenizer.pad_id, device)
        self.index = torch.tensor([number for number, _ in numbered], device=device)
        lengths = self.index.new_tensor([len(canvas.tokens) for _, canvas in numbered])
        self.asked = torch.arange(self.tokens.shape[1], device=device) < lengths[:, None]
        self.spaced = [(row, place) for row, (_, canvas) in enumerate(numbered) for place in canvas.spaced]
        self.stops_at_end = spec.layout != "packed" or all(canvas.is_reply for _, canvas in numbered)
        self.nfe, self.stopped = torch.zeros_like(self.index), torch.zeros_like(self.index, dtype=torch.bool)
        self.frames: dict[int, list[Frame]] = {row: [] for row, (number, _) in enumerate(numbered) if number < recorded}

    def _record(self, model: Denoiser, step: State, part: slice) -> None:
        for row, frames in self.frames.items():
            places = ((step.tokens[row] != self.tokens[row, part]) & self.asked[row, part]).nonzero()[:, 0]
            columns = (places + part.start, step.tokens[row, places], step.confidence[row, places])
            changes = list(map(Change, *(column.tolist() for column in columns)))
            is_due = (step.steps - step.index) % -(-step.steps // LATENT_FRAMES) == 0
            new = slice(part.start and self.window // 2, int(self.asked[row, part].sum()))
            latent = self.spec.method.latent_tokens(model, step, row)[new] if is_due else []
            frames.append(Frame(float(step.time[row]), changes, int(self.nfe[row]), latent))

    def _contrast(self) -> Contrast:
        """For the first window. What a longer negative prompt pushes out of it is written without guidance."""
        spec, mask_id, window = self.spec, self.spec.tokenizer.mask_id, self.window
        rows = [canvas.contrasted(spec.framing, mask_id) for _, canvas in self.numbered]
        shifts = [[len(row) - len(canvas.tokens)] for row, (_, canvas) in zip(rows, self.numbered, strict=True)]
        rows = [(row if spec.variable_length else row + [mask_id] * window)[: spec.seq_len] for row in rows]
        tokens, real = padded(rows, spec.tokenizer.pad_id, self.index.device)
        free, width = self.tokens[:, :window] == mask_id, tokens.shape[1]
        places = torch.arange(free.shape[1], device=free.device) + tokens.new_tensor(shifts)
        return Contrast(tokens, real, places.clamp(max=width).masked_fill(~free, width))

    def _latent_conditions(self, dim: int) -> tuple[Tensor | None, Tensor | None]:
        """The directions [B, 1, d] and the latents to vary [B, L, d]. A batch's canvases have them alike, or not."""
        canvases, direction, like = [canvas for _, canvas in self.numbered], None, None
        if directions := [canvas.direction for canvas in canvases if canvas.direction is not None]:
            direction = torch.stack(directions)[:, None].to(self.index.device)
        if sources := [canvas.like for canvas in canvases if canvas.like is not None]:
            like = torch.zeros(*self.tokens.shape, dim)
            for row, source, free in zip(like, sources, self.tokens.cpu() == self.spec.tokenizer.mask_id, strict=True):
                places = free.nonzero()[: len(source), 0]
                row[places] = source[: len(places)]
            like = like.to(self.index.device)
        return direction, like

    def _wanted(self) -> Tensor:
        """[B, L] bool: the positions that were asked for, in the texts that have not ended."""
        if not self.stops_at_end:
            return self.asked
        rows = zip(self.numbered, self.tokens.tolist(), strict=True)
        going = [canvas.first_end(ids[: len(canvas.tokens)], self.spec.tokenizer) is None for (_, canvas), ids in rows]
        return self.asked & self.asked.new_tensor(going)[:, None]

    @torch.no_grad()
    def steps(
        self, model: Denoiser, sampler: Sampler, seed: int, observers: Sequence[Observer] = ()
    ) -> Iterator[State]:
        """Write every window, yielding after each step."""
        spec, tokenizer, tensor = self.spec, self.spec.tokenizer, self.index.new_tensor
        direction, like = self._latent_conditions(model.latent_dim)
        for start in self.starts:
            part, self.start = slice(start, start + self.window), start
            tokens, spent = self.tokens[:, part].clone(), self.nfe
            for observer in observers:
                observer.begin(self.index, (tokens == tokenizer.mask_id) & self.asked[:, part])
            layers = {layer for observer in observers for layer in observer.layers}
            asked = Template(
                tokens,
                tokenizer.mask_id,
                sampler,
                latent_dim=model.latent_dim,
                attention_mask=self.real,
                ends=tokenizer.ends,
                stop_at_end=self.stops_at_end,
                wanted=self._wanted()[:, part] if start else self.asked[:, part],
                layers=layers,
                stopped=self.stopped,
                direction=direction,
                like=None if like is None else like[:, part],
                contrast=self._contrast() if sampler.prompt_guidance != 1 and not start else None,
            )
            if self.spaced:
                spaced = torch.zeros_like(self.asked)
                spaced[tensor(self.spaced).unbind(1)] = True
                asked = replace(asked, spaced=spaced[:, part], spaced_tokens=tensor(tokenizer.spaced_tokens))
            for step in spec.method.sample(model, asked, Noise(self.index, ("sample", seed, start))):
                self.nfe = spent + step.nfe
                self._record(model, step, part)
                self.tokens[:, part] = step.tokens
                for observer in observers:
                    if (hopeless := observer.see(step)) is not None:
                        self.stopped[hopeless] = True
                layers.clear()  # in place, since the template holds it
                layers.update(*(observer.layers for observer in observers))
                yield step

    def samples(self) -> Iterator[Sample]:
        tokenizer = self.spec.tokenizer
        for row, ((number, canvas), ids) in enumerate(zip(self.numbered, self.tokens.tolist(), strict=True)):
            room = ids[: len(canvas.tokens) - (canvas.closing or 0)]
            opens_next_turn = bool(canvas.stop) and canvas.stop in tokenizer.decode(room[canvas.given_end :])
            ids = canvas.trim(ids, tokenizer, self.spec.layout)
            pieces = tokenizer.finished_pieces(ids) if len(ids) == len(room) else tokenizer.pieces(ids)
            yield Sample(
                index=number,
                text=canvas.render(pieces),
                tokens=ids,
                nfe=int(self.nfe[row]),
                canvas=canvas,
                frames=self.frames.get(row, []),
                answer=canvas.answer(ids, pieces, tokenizer),
                stopped=bool(self.stopped[row]),
                ended=opens_next_turn or canvas.first_end(room, tokenizer) is not None,
            )

    def drafts(self, steps: Iterator[State], mask: str) -> Iterator[str]:
        """The first sample's text after each step, up to its last token. `mask` stands for the masks before that.

        Only the surroundings of what has changed are decoded again.
        """
        tokenizer, (_, canvas) = self.spec.tokenizer, self.numbered[0]
        shown, pieces = torch.full_like(self.tokens[0], -1), [""] * self.tokens.shape[1]
        for _ in steps:
            row = self.tokens[0]
            if len(changed := (row != shown).nonzero()):
                first, last = max(int(changed[0]) - NEAR, 0), int(changed[-1]) + NEAR
                context = max(first - NEAR, 0)
                ids = row[context : last + NEAR].tolist()
                spelled = [
                    mask if i == tokenizer.mask_id else p for i, p in zip(ids, tokenizer.pieces(ids), strict=True)
                ]
                pieces[first:last], shown = spelled[first - context : last - context], row.clone()
            whole = int((torch.arange(1, len(row) + 1, device=row.device) * (row != tokenizer.mask_id)).max())
            length = len(canvas.trim(row[:whole].tolist(), tokenizer, self.spec.layout))
            yield canvas.render(pieces[:length]).rstrip(REPLACEMENT)  # the rest of a character's bytes may yet come
        yield next(self.samples()).text

    def latent_drafts(self, model: Denoiser, steps: Iterator[State]) -> Iterator[str]:
        """The first sample's text after each step. A missing token is the latent's, in brackets."""
        tokenizer, (_, canvas) = self.spec.tokenizer, self.numbered[0]
        for step in steps:
            said = self.spec.method.latent_tokens(model, step, 0)
            require(said, "latent=True needs a latent that lasts from step to step: no blocks, jumps or guidance=0.")
            row = self.tokens[0, : self.start + len(said)].tolist()
            ids = [said[place - self.start] if own == tokenizer.mask_id else own for place, own in enumerate(row)]
            pieces = tokenizer.pieces(canvas.trim(ids, tokenizer, self.spec.layout))
            yield canvas.render([f"[{p}]" if i == tokenizer.mask_id else p for i, p in zip(row, pieces, strict=False)])
        yield next(self.samples()).text


def batches(
    spec: ModelSpec,
    canvases: Sequence[Canvas],
    batch_size: int,
    device: torch.device,
    recorded: int = 0,
    first_index: int = 0,
) -> Iterator[SampleBatch]:
    """Sample i follows from (seed, i) and its canvas. The first `recorded` samples keep their frames.

    Our models always fill whole windows, as they did in training, and what was not asked for is cut off. An outside
    model gets each canvas as it is, in batches of like length, so its samples come out of order.
    """
    mask_id = spec.tokenizer.mask_id
    numbered = [(first_index + i, canvas.framed(spec.framing, mask_id)) for i, canvas in enumerate(canvases)]
    longest = max(len(canvas.tokens) for _, canvas in numbered)
    if spec.variable_length:
        numbered.sort(key=lambda pair: -len(pair[1].tokens))  # the longest first, so that memory runs out at once
    for first in range(0, len(numbered), batch_size):
        yield SampleBatch(spec, numbered[first : first + batch_size], longest, device, recorded)
