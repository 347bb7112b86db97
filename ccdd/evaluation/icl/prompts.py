"""Few-shot prompts with one mask, the labels that a tokenizer can put in its place, and a model's answers."""

import string
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch

from ccdd.common.errors import UserError, require
from ccdd.data.messages import Message
from ccdd.data.synthetic import SEPARATOR, bracketed
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.diffusion.denoiser import Cache, Inputs
from ccdd.models.generate import padded
from ccdd.models.model import Model

Labels = tuple[str, ...]
PASS_TOKENS = 16_384
SYNONYMS: dict[Labels, list[Labels]] = {
    ("Negative", "Positive"): [("Bad", "Good"), ("bad", "good"), ("No", "Yes")],
    ("World", "Sports", "Business"): [("World", "Sport", "Business"), ("World", "Game", "Money")],
    ("Below", "Above"): [("Down", "Up"), ("Low", "High")],
    ("Foo", "Bar"): [("X", "Z")],
}


class Example(NamedTuple):
    question: str
    label: str
    point: tuple[int, ...] = ()  # where it lies, in a task of coordinates


class Prompt(NamedTuple):
    tokens: list[int]
    place: int  # of the mask


@dataclass(frozen=True)
class Condition:
    """Every question meets the same examples."""

    keys: dict[str, Any]  # what names it in the results
    examples: Sequence[Example]
    questions: Sequence[Example]
    labels: Labels  # all that count as an answer
    before: int | None = None  # how many examples stand left of the question; None is all
    nearest: str = "random"  # `left` or `right` sorts the examples by their distance from the question
    cue: str = "Label"
    left_labels: Labels = ()  # the two-scheme experiment's


def is_one_token(tokenizer: Tokenizer, label: str, cue: str = "Label") -> bool:
    """In its context: between its brackets, and merged with neither."""
    start, end = len(cue) + 2, len(cue) + 2 + len(label)
    try:
        ids, offsets = tokenizer.encode_with_offsets(bracketed(label, cue) + SEPARATOR)
    except UserError:  # a closed alphabet
        return False
    inside = [(i, span) for i, span in zip(ids, offsets, strict=True) if span[0] < end and span[1] > start]
    return len(inside) == 1 and inside[0][1] == (start, end) and inside[0][0] != tokenizer.unk_id


def usable(tokenizer: Tokenizer, labels: Labels, cue: str = "Label") -> bool:
    """Each is one token, and another than the others: a tokenizer may fold case."""
    single = [label for label in labels if is_one_token(tokenizer, label, cue)]
    return len({tuple(tokenizer.encode(bracketed(label, cue))) for label in single}) == len(set(labels))


def labels_for(model: Model, wanted: Labels, may_replace: bool = True) -> Labels:
    """Those that are wanted, or else the first stand-ins that the tokenizer can use: the nearest in meaning first."""
    tokenizer = model.spec.tokenizer
    if usable(tokenizer, wanted):
        return wanted
    split = [label for label in wanted if not is_one_token(tokenizer, label)] or wanted
    problem = f"For {model.path}, these labels are not one token of their own: {', '.join(map(repr, split))}."
    stand_ins = [tuple(map(str.lower, wanted)), tuple(map(str.capitalize, wanted)), *SYNONYMS.get(wanted, ())]
    initials = [label[0].upper() for label in wanted]
    stand_ins += [tuple(marks[: len(wanted)]) for marks in (initials, string.ascii_uppercase, string.digits)]
    others = next((one for one in stand_ins if len(set(one)) == len(wanted) and usable(tokenizer, one)), ())
    require(others, f"{problem} Nor are letters or digits, so its tokenizer cannot write these prompts.")
    require(may_replace, f"{problem}\nThese are: 'task.labels=[{','.join(others)}]', for {', '.join(wanted)}.")
    model.warn(f"{problem} It gets {'/'.join(others)} for {'/'.join(wanted)}.")
    return others


def _encode(model: Model, examples: Sequence[Example], cue: str) -> list[int]:
    if model.chat is not None:
        turns = [(Message("user", e.question), Message("assistant", bracketed(e.label, cue))) for e in examples]
        return model.chat.encode(model.chat.render([message for turn in turns for message in turn]))
    text, framing = "".join(f"{e.question}\n{bracketed(e.label, cue)}{SEPARATOR}" for e in examples), model.spec.framing
    return [*framing.prefix(first_is_given=True), *model.spec.tokenizer.encode(text), *framing.after]


def build_prompt(model: Model, condition: Condition, question: Example) -> Prompt:
    """The whole text is tokenized as it would be with a label, and the one token that a label changes is masked.

    The question's own label is never used. A causal model's prompt ends at the mask.
    """
    examples = list(condition.examples)
    if condition.nearest != "random":
        examples.sort(key=lambda example: float(np.square(np.subtract(example.point, question.point)).sum()))
        examples = examples if condition.nearest == "left" else examples[::-1]
    before = examples[: condition.before]
    first, second = (
        _encode(model, [*before, Example(question.question, label), *examples[len(before) :]], condition.cue)
        for label in list(dict.fromkeys(condition.labels))[:2]
    )
    places = [place for place, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1]]
    require(
        len(places) == 1 and len(first) == len(second),
        f"In this prompt the labels {', '.join(condition.labels)} are not one token each for {model.path}.",
    )
    first[places[0]] = model.spec.tokenizer.mask_id
    return Prompt(first[: places[0] + 1] if model.spec.method.causal else first, places[0])


def window(model: Model) -> int:
    """The tokens that a prompt may have, special ones included."""
    framing = model.spec.framing
    return model.spec.seq_len + len(framing.prefix(first_is_given=False)) + len(framing.after)


def _shared_start(model: Model, prompts: Sequence[Prompt]) -> Cache | None:
    """A causal model reads the examples once."""
    columns = zip(*(prompt.tokens[: prompt.place] for prompt in prompts), strict=False)
    shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
    if len(shared) < 2:
        return None
    cache, clock = Cache(), torch.ones(1, device=model.device)
    model.denoiser(Inputs(torch.tensor([shared], device=model.device), None, clock, clock, cache=cache))
    return cache


@torch.no_grad()
def greedy_tokens(model: Model, prompts: Sequence[Prompt], batch_size: int) -> list[int]:
    """The likeliest token at each prompt's mask. The head is applied there alone, and a joint model gets no latent."""
    method, answers = model.spec.method, np.zeros(len(prompts), int)
    order = sorted(range(len(prompts)), key=lambda number: len(prompts[number].tokens))
    with model.autocast():
        shared = _shared_start(model, prompts) if method.causal and len(prompts) > 1 else None
        while order:  # the longest first, in batches of like length
            size = max(1, min(batch_size, PASS_TOKENS // len(prompts[order[-1]].tokens), len(order)))
            numbers = [order.pop() for _ in range(size)]
            rows = [prompts[number].tokens for number in numbers]
            tokens, real = padded(rows, model.spec.tokenizer.pad_id, model.device)
            places = tokens.new_tensor([prompts[number].place for number in numbers]) - (shared.length if shared else 0)
            hidden = method.predict_mask(model.denoiser, tokens, real, shared and shared.repeated(len(rows)))
            chunks = model.denoiser.head.logits(hidden[torch.arange(len(rows), device=model.device), places])
            answers[numbers] = torch.cat([logits.argmax(1) for _, logits in chunks]).tolist()
    return answers.tolist()
