"""Between a user's text and the loop's tokens: prompts and templates in, samples out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from ccdd.common.errors import require
from ccdd.data.tokenizers.tokenizer import Tokenizer

_GAP = re.compile(r"\{(\{\d+\})\}|\{(\d+)\}")  # {3} is a gap of three tokens, and {{3}} is the text "{3}"


class Given(NamedTuple):
    start: int
    end: int
    text: str


class Framing(NamedTuple):
    """The special tokens that an outside model expects around a text. Ours expect none."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    start: tuple[int, ...] = ()  # for a model that cannot predict its first position, if nothing else stands there

    def prefix(self, first_is_given: bool) -> list[int]:
        return list(self.before or (() if first_is_given else self.start))


@dataclass(frozen=True)
class Canvas:
    """A sample before it is drawn: the tokens that are wanted, with masks where the model is to write."""

    tokens: list[int]
    given: list[Given]
    closing: int | None = None  # once it is framed: how many special tokens follow the text
    is_reply: bool = False  # it ends at its first end token, even under a model that packs documents
    stop: str = ""  # and before this text, with which a model that was not trained on chats opens the next turn
    header: str = ""  # what a chat template has the model write before its answer, which is not shown
    spaced: tuple[int, ...] = ()  # the positions whose token has to begin with the space that was given before them
    direction: Tensor | None = field(default=None, compare=False, kw_only=True)  # [d]: added to each latent
    like: Tensor | None = field(default=None, compare=False, kw_only=True)  # [n, d]: for its first n masks
    negative: "Canvas | None" = field(default=None, kw_only=True)  # the same masks after another prompt

    @property
    def given_end(self) -> int:
        """Where the last given text ends."""
        return self.given[-1].end if self.given else 0

    @classmethod
    def of(cls, parts: Sequence[str | int], tokenizer: Tokenizer) -> "Canvas":
        """Each part is text to keep, or the length of a gap. A prompt's gap has the length 0 until it is extended.

        Where the tokenizer joins a space to the word after it, a space before a gap is left to the gap's first token.
        """
        tokens: list[int] = []
        given, spaced = [], []
        for number, part in enumerate(parts):
            if isinstance(part, int):
                tokens += [tokenizer.mask_id] * part
            elif part:
                is_spaced = part.endswith(" ") and number + 1 < len(parts) and bool(tokenizer.spaced_tokens)
                ids = (tokenizer.encode_inside if tokens else tokenizer.encode)(part[:-1] if is_spaced else part)
                given.append(Given(len(tokens), len(tokens) + len(ids), part))
                tokens += ids
                spaced += [len(tokens)] * is_spaced
        return cls(tokens, given, spaced=tuple(spaced))

    @classmethod
    def from_prompt(cls, prompt: str, tokenizer: Tokenizer, layout: str) -> "Canvas":
        """Without room for an answer yet. A model of pairs gets an end token after it, as in training."""
        if layout == "pairs":
            tokens = [*tokenizer.encode(prompt), tokenizer.eos_id]
            return cls(tokens, [Given(0, len(tokens), prompt + "\n")])
        # An outside model gets the ids that transformers would give it, unless they lose a last space.
        whole = layout == "open" and tokenizer.encode(prompt) != tokenizer.encode(prompt[:-1])
        return cls.of([prompt] if whole else [prompt, 0], tokenizer)

    def extended(self, length: int, window: int, mask_id: int) -> "Canvas":
        """A prompt, and masks up to `length`."""
        count = len(self.tokens)
        require(
            count < window,
            f"The prompt takes {count} tokens, which leaves no room in this model's window of {window}. "
            f"Shorten it to {window - 1} tokens or fewer.",
        )
        require(count < length, f"The prompt takes {count} tokens, and length={length} counts them. Raise length.")
        return replace(self, tokens=self.tokens + [mask_id] * (length - count))

    def framed(self, framing: Framing, mask_id: int) -> "Canvas":
        if self.closing is not None:
            return self
        prefix = framing.prefix(self.tokens[0] != mask_id)
        given = [Given(start + len(prefix), end + len(prefix), text) for start, end, text in self.given]
        silent = [Given(0, len(prefix), "")] if prefix else []
        tokens = [*prefix, *self.tokens, *framing.after]
        spaced = tuple(place + len(prefix) for place in self.spaced)
        return replace(self, tokens=tokens, given=silent + given, closing=len(framing.after), spaced=spaced)

    def contrasted(self, framing: Framing, mask_id: int) -> list[int]:
        """The tokens of the pass that lacks the prompt: the negative prompt's, or else with masks for given text."""
        if self.negative is not None:
            return self.negative.framed(framing, mask_id).tokens
        hidden = {place for start, end, _ in self.given for place in range(max(start, len(framing.before)), end)}
        return [mask_id if place in hidden else token for place, token in enumerate(self.tokens)]

    @classmethod
    def from_template(cls, template: str, tokenizer: Tokenizer, window: int) -> "Canvas":
        fields = _GAP.split(template)
        parts: list[str | int] = [fields[0]]
        for literal, gap, text in zip(fields[1::3], fields[2::3], fields[3::3], strict=True):
            if gap is None or int(gap) == 0:
                parts[-1] = f"{parts[-1]}{literal or ''}{text}"
            else:
                parts += [min(int(gap), window + 1), text]
        canvas = cls.of(parts, tokenizer)
        require(
            tokenizer.mask_id in canvas.tokens,
            "The template has no gap. Write {3} where the model is to fill in three tokens.",
        )
        require(
            len(canvas.tokens) <= window,
            f"The template and its gaps take more than this model's window of {window} tokens. Shorten it.",
        )
        return canvas

    def first_end(self, tokens: list[int], tokenizer: Tokenizer) -> int | None:
        """Where the model first ends its text, if it does."""
        return next((place for place in range(self.given_end, len(tokens)) if tokens[place] in tokenizer.ends), None)

    def trim(self, tokens: list[int], tokenizer: Tokenizer, layout: str) -> list[int]:
        """The tokens that were asked for. Unless the model packs documents, they stop at its first end token."""
        tokens = tokens[: len(self.tokens) - (self.closing or 0)]
        return tokens if layout == "packed" and not self.is_reply else tokens[: self.first_end(tokens, tokenizer)]

    def answer(self, tokens: list[int], pieces: list[str], tokenizer: Tokenizer) -> str:
        """The text after the last given part, up to its first end token."""
        return "".join(pieces[self.given_end : self.first_end(tokens, tokenizer)]).removeprefix(self.header)

    def render(self, pieces: list[str]) -> str:
        """The tokens' text, with the given parts as the user wrote them, even where the tokenizer would change them."""
        text, cursor = "", 0
        for start, end, words in [*self.given, Given(len(pieces), len(pieces), "")]:
            written = "".join(pieces[cursor:start]).removeprefix(self.header)
            text += (written.removeprefix(" ") if cursor in self.spaced else written) + words
            cursor = end
        return text.partition(self.stop)[0].rstrip() if self.stop else text
