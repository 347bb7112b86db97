"""Reading given text: how likely it is, and the network's hidden states on it. A joint model gets no latent."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ccdd.common.devices import shared_out
from ccdd.common.errors import require
from ccdd.data.messages import Message
from ccdd.diffusion.clean import CleanBatch, LikelihoodRequest
from ccdd.diffusion.denoiser import Inputs
from ccdd.diffusion.noise import Noise, derive_seed
from ccdd.models.generate import padded
from ccdd.models.spec import ModelSpec
from ccdd.puzzles.spelling import Spelling

if TYPE_CHECKING:
    from ccdd.models.model import Model


class Continuation(NamedTuple):
    context: list[int]
    wanted: list[int]
    closing: list[int]  # special tokens that follow it


def as_clean(model: Model, items: Sequence[Continuation]) -> CleanBatch:
    tokens, real = padded(
        [item.context + item.wanted + item.closing for item in items], model.spec.tokenizer.pad_id, model.device
    )
    scored = [[False] * len(item.context) + [True] * len(item.wanted) + [False] * len(item.closing) for item in items]
    return CleanBatch(tokens, padded(scored, False, model.device)[0], real)


def batches_by_length(items: Sequence[Continuation], numbers: list[int], size: int, title: str) -> Iterator[list[int]]:
    """Batches of places in `numbers`, which index `items`."""
    order = sorted(range(len(numbers)), key=lambda place: -sum(map(len, items[numbers[place]])))
    for start in tqdm(range(0, len(order), size), title, leave=False, disable=None):
        yield order[start : start + size]


@torch.no_grad()
def continuation_nats(
    model: Model, items: Sequence[Continuation], draws: int, seed: int, batch_size: int, paired: bool = True
) -> list[float]:
    """Exact for a causal model, and otherwise the bound, from `draws` stratified draws.

    The batch changes nothing. If `paired`, the noise follows from the context, so the options of one question share it.
    Otherwise each item has its own, as a mean's standard error needs.
    """
    method = model.spec.method
    require("ppl_bound" in method.figures, f"{model.path} has no bound on its tokens alone, so it cannot score them.")
    has_clock = model.spec.architecture.cond_dim > 0  # without one, there is only one way to mask a single token
    counts = [1 if method.exact or (len(one.wanted) == 1 and not has_clock) else draws for one in items]
    numbers = [number for number, count in enumerate(counts) for _ in range(count)]
    totals = [0.0] * len(items)
    keys = [derive_seed(*(item.context if paired else [place])) >> 20 for place, item in enumerate(items)]
    jobs = [(keys[number], turn, count) for number, count in enumerate(counts) for turn in range(count)]

    def score(places: list[int]) -> list[tuple[int, float]]:
        rows = [numbers[place] for place in places]
        key, turn, count = torch.tensor([jobs[place] for place in places], device=model.device).unbind(1)
        offset = Noise(key, ("continuation", seed)).uniform("level", dtype=torch.float64)
        clean = as_clean(model, [items[row] for row in rows])._replace(asked=LikelihoodRequest((turn + offset) / count))
        with model.autocast():
            nats = method.likelihood(model.denoiser, clean, Noise(key + turn, ("continuation", seed)))["ppl_bound"]
        return list(zip(rows, (nats / count).tolist(), strict=True))

    for part in shared_out(score, batches_by_length(items, numbers, batch_size, "Scoring")):
        for row, value in part:
            totals[row] += value
    return totals


def framed(model: Model, context: list[int], wanted: list[int]) -> Continuation:
    """Between an outside model's special tokens."""
    framing = model.spec.framing
    if model.chat is not None and context and not model.chat.is_plain:  # the chat template has put its own
        return Continuation(context, wanted, [])
    return Continuation(framing.prefix(bool(context)) + context, wanted, list(framing.after))


def in_windows(model: Model, context: list[int], wanted: list[int]) -> list[Continuation]:
    """Each token is in one part, after as much of what comes before it as fits the window."""
    spec, window, parts = model.spec, model.spec.seq_len, []
    for start in range(0, len(wanted), window):
        part, before = wanted[start : start + window], context + wanted[:start]
        if spec.variable_length and spec.method.causal:  # as in lm-eval, its start token may be cut off
            before = framed(model, context, []).context + wanted[:start]
            parts.append(Continuation(before[len(part) - window - 1 :], part, []))
        else:
            parts.append(framed(model, before[max(len(before) + len(part) - window, 0) :], part))
    return parts


def summed_nats(
    model: Model, texts: Sequence[Sequence[Continuation]], draws: int, seed: int, batch_size: int
) -> list[float]:
    """`continuation_nats` for texts that each come in parts."""
    nats = iter(continuation_nats(model, [part for text in texts for part in text], draws, seed, batch_size))
    return [sum((next(nats) for _ in text), 0.0) for text in texts]


def _tokenized(model: Model, prompt: str, text: str) -> tuple[list[int], list[int]]:
    """A plain prompt and its text are tokenized as one, unless a token would then span both."""
    tuned = model.spec.layout == "chat"
    if model.chat is not None and (prompt or tuned):
        return model.chat.answer([Message("user", prompt)], text, ended=tuned)
    tokenizer = model.spec.tokenizer
    if not prompt or model.spec.layout == "pairs":
        return model.prompt_canvas(prompt).tokens, tokenizer.encode(text)
    whole = tokenizer.encode(prompt + text)
    for given in (prompt, prompt.removesuffix(" "), prompt.rstrip(" ")):  # a last space may belong to the next token
        context = tokenizer.encode(given)
        if whole[: len(context)] == context:
            return context, whole[len(context) :]
    return context, tokenizer.encode_inside(prompt[len(given) :] + text)


def text_parts(model: Model, prompt: str, text: str) -> list[Continuation]:
    """What `score` sums over. Where training filled each row with end tokens, they are scored too."""
    require(
        not isinstance(model.spec.tokenizer, Spelling),
        "A model with data.spelling=fixed scores only whole rows of its puzzle. Use task=perplexity.",
    )
    spec, (context, wanted) = model.spec, _tokenized(model, prompt, text)
    if spec.tokenizer.decode(spec.tokenizer.encode(text)).strip() != text.strip():
        model.warn(
            f"The tokenizer of {model.path} loses part of a text, such as its capitals or characters that it lacks. "
            "The score is of what remains, so do not compare it with another tokenizer's."
        )
    end = len(context) + next(
        (place for place, token in enumerate(wanted) if token in spec.tokenizer.ends), len(wanted)
    )
    if spec.fills_rows:
        wanted = wanted or [spec.tokenizer.eos_id]
        wanted += [spec.tokenizer.eos_id] * (-(len(context) + len(wanted)) % spec.seq_len)
        if end < spec.seq_len:  # the sampler stops after the pass that writes the end token
            wanted = wanted[: spec.method.written_length(end, len(context) + len(wanted)) - len(context)]
    if len(context) + len(wanted) > spec.seq_len:
        model.warn(f"A text outgrows the window of {model.path} ({spec.seq_len} tokens), so it is scored in parts.")
    # The first part leaves room for the prompt, or for half a window of it.
    room = max(spec.seq_len - len(context), (spec.seq_len + 1) // 2)
    return in_windows(model, context, wanted[:room]) + in_windows(model, context + wanted[:room], wanted[room:])


def longest_text(spec: ModelSpec) -> int:
    """A causal model's state after token i is the one that predicts token i + 1, which needs a position too."""
    return spec.seq_len - 1 if spec.method.causal else spec.seq_len


def _row(spec: ModelSpec, tokens: list[int]) -> list[int]:
    row = [*spec.framing.before, *tokens, *spec.framing.after]
    if spec.method.causal:
        return [*row, spec.tokenizer.eos_id]
    return row + [spec.tokenizer.eos_id] * (spec.seq_len - len(row) if spec.fills_rows else 0)


@torch.no_grad()
def token_states(
    model: Model, texts: Sequence[list[int]], layers: Sequence[int] | None, batch_size: int
) -> Iterator[tuple[int, Tensor]]:
    """Each text's place in `texts`, and its states [layers, tokens, width] in float32 on the CPU. The longest first."""
    spec, last = model.spec, model.spec.architecture.depth * model.spec.architecture.loops
    chosen = list(range(last + 1) if layers is None else layers)
    require(
        chosen and all(isinstance(layer, int) and -last - 1 <= layer <= last for layer in chosen),
        f"layers is {chosen}, but {model.path} has layers 0 to {last}. List some of those, or -1 for the last.",
    )
    numbers = [layer % (last + 1) for layer in chosen]
    for place, tokens in enumerate(texts):
        require(
            0 < len(tokens) <= longest_text(spec),
            f"Text {place} has {len(tokens)} tokens, and {model.path} reads 1 to {longest_text(spec)} at once. "
            + ("Split it." if tokens else "Leave it out."),
        )
    first = len(spec.framing.before) + (1 if spec.method.causal else 0)
    order = sorted(range(len(texts)), key=lambda place: -len(texts[place]))
    for start in range(0, len(order), batch_size):
        places = order[start : start + batch_size]
        rows, real = padded([_row(spec, texts[place]) for place in places], spec.tokenizer.pad_id, model.device)
        clock = torch.full((len(rows),), spec.method.clean_clock, device=model.device)
        with model.autocast():
            states = model.denoiser(Inputs(rows, None, clock, clock, real, layers=set(numbers))).states
        assert states is not None
        for row, place in enumerate(places):
            own = slice(first, first + len(texts[place]))
            yield place, torch.stack([states["tokens"][layer][row, own].float().cpu() for layer in numbers])
