"""How likely a continuation is after a clean context. A joint model is read without its latent."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ccdd.common.errors import require
from ccdd.diffusion.likelihood import summed, token_nats
from ccdd.diffusion.noise import Noise, derive_seed
from ccdd.diffusion.process import Clean
from ccdd.models.generate import padded
from ccdd.models.model import Model
from ccdd.sampling.loop import denoise
from ccdd.sampling.settings import Sampler


class Continuation(NamedTuple):
    context: list[int]
    wanted: list[int]
    closing: list[int]  # special tokens that follow it


def _clean(model: Model, items: Sequence[Continuation]) -> Clean:
    tokens, real = padded(
        [item.context + item.wanted + item.closing for item in items], model.spec.tokenizer.pad_id, model.device
    )
    scored = [[False] * len(item.context) + [True] * len(item.wanted) + [False] * len(item.closing) for item in items]
    return Clean(tokens, padded(scored, False, model.device)[0], real)


def _by_length(items: Sequence[Continuation], numbers: list[int], size: int, title: str) -> Iterator[list[int]]:
    """Batches of places in `numbers`, which index `items`."""
    order = sorted(range(len(numbers)), key=lambda place: -sum(map(len, items[numbers[place]])))
    for start in tqdm(range(0, len(order), size), title, leave=False, disable=None):
        yield order[start : start + size]


@torch.no_grad()
def continuation_nats(
    model: Model, items: Sequence[Continuation], draws: int, seed: int, batch_size: int
) -> list[float]:
    """Exact for a causal model, and otherwise the bound, from `draws` stratified draws.

    The noise follows from the context, so the options of one question share it, and the batch changes nothing.
    """
    process = model.spec.process
    require(
        not process.schedule.latents_only, f"{model.path} has no bound on its tokens alone, so it cannot score them."
    )
    # A model without a clock has only one way to mask a single token.
    counts = [
        1 if not process.diffuses or (not model.spec.reads_clocks and len(item.wanted) == 1) else draws
        for item in items
    ]
    numbers = [number for number, count in enumerate(counts) for _ in range(count)]
    turns, totals = [turn for count in counts for turn in range(count)], [0.0] * len(items)
    keys = [derive_seed(*item.context) >> 20 for item in items]
    for places in _by_length(items, numbers, batch_size, "Scoring"):
        rows = [numbers[place] for place in places]
        key, turn, count = (
            torch.tensor(values, device=model.device)
            for values in (
                [keys[row] for row in rows],
                [turns[place] for place in places],
                [counts[row] for row in rows],
            )
        )
        offset = Noise(key, ("continuation", seed)).uniform("level", dtype=torch.float64)
        with model.autocast():
            clean, noise = _clean(model, [items[row] for row in rows]), Noise(key + turn, ("continuation", seed))
            nats = token_nats(model.denoiser, process, clean, (turn + offset) / count, noise) / count
        for row, value in zip(rows, nats.tolist(), strict=True):
            totals[row] += value
    return totals


def _missed(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.argmax(1) != tokens


def _decodes_to(model: Model, clean: Clean) -> Tensor:
    """[B] bool. Diffusion writes its surest token first, and a row is given up at its first wrong one."""
    process, mask_id = model.spec.process, model.spec.tokenizer.mask_id
    if not process.diffuses:
        hidden = process.predict_directly(model.denoiser, clean)[clean.scored]
        return summed(model.denoiser.head, hidden, clean.scored, _missed, clean.tokens) == 0
    masks_only, wrong = process.tokens.masks_only, torch.zeros_like(clean.scored[:, 0])
    reveal = "confidence" if masks_only else "ancestral"
    sampler = Sampler(int(clean.scored.sum(1).max()), 0.0, reveal=reveal, time_grid="tokens", temperature=0.0)  # type: ignore[arg-type]
    template, noise = clean.tokens.masked_fill(clean.scored, mask_id), Noise(wrong.long(), ("greedy",))
    for step in denoise(model.denoiser, process, template, sampler, noise, real=clean.attention_mask, stopped=wrong):
        if masks_only:
            wrong |= ((step.tokens != clean.tokens) & (step.tokens != mask_id)).any(1)
    return (step.tokens == clean.tokens).all(1)


@torch.no_grad()
def is_greedy(model: Model, items: Sequence[Continuation], batch_size: int) -> list[bool]:
    """Whether greedy decoding writes each continuation."""
    flags, groups = [False] * len(items), defaultdict(list)
    for number, item in enumerate(items):  # a batch shares its steps, and so the clock that our networks read
        groups[len(item.wanted) if model.spec.process.diffuses else 0].append(number)
    for numbers in groups.values():
        for places in _by_length(items, numbers, batch_size, "Decoding"):
            with model.autocast():
                found = _decodes_to(model, _clean(model, [items[numbers[place]] for place in places]))
            for place, flag in zip(places, found.tolist(), strict=True):
                flags[numbers[place]] = flag
    return flags
