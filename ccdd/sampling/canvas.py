"""Between a user's text and the loop's tokens: prompts and templates in, samples out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ccdd.data.tokenizer import Tokenizer
from ccdd.errors import require

_GAP = re.compile(r"\{(\{\d+\})\}|\{(\d+)\}")  # {3} is a gap of three tokens, and {{3}} is the text "{3}"


class Given(NamedTuple):
    start: int
    end: int
    text: str


@dataclass(frozen=True)
class Canvas:
    """A sample before it is drawn: the tokens that are wanted, with masks where the model is to write."""

    tokens: list[int]
    given: list[Given]

    @property
    def given_end(self) -> int:
        """Where the last given text ends."""
        return self.given[-1].end if self.given else 0

    @classmethod
    def of(cls, parts: Sequence[str | int], tokenizer: Tokenizer) -> "Canvas":
        """Each part is text to keep, or the length of a gap."""
        tokens: list[int] = []
        given = []
        for part in parts:
            if isinstance(part, int):
                tokens += [tokenizer.mask_id] * part
            elif part:  # a space before a gap belongs to the token that will follow it
                ids = tokenizer.encode(part.rstrip(" "))
                given.append(Given(len(tokens), len(tokens) + len(ids), part))
                tokens += ids
        return cls(tokens, given)

    @classmethod
    def from_prompt(cls, prompt: str, tokenizer: Tokenizer, window: int, length: int, separated: bool) -> "Canvas":
        """`separated` puts an end token after the prompt, as training on pairs does."""
        canvas = cls.of([prompt], tokenizer)
        if separated:
            tokens = [*tokenizer.encode(prompt), tokenizer.eos_id]
            canvas = cls(tokens, [Given(0, len(tokens), prompt + "\n")])
        count = len(canvas.tokens)
        require(
            count < window,
            f"The prompt takes {count} tokens, which leaves no room in this model's window of {window}. "
            f"Shorten it to {window - 1} tokens or fewer.",
        )
        require(count < length, f"The prompt takes {count} tokens, and length={length} counts them. Raise length.")
        return cls(canvas.tokens + [tokenizer.mask_id] * (length - count), canvas.given)

    @classmethod
    def from_template(cls, template: str, tokenizer: Tokenizer, window: int) -> "Canvas":
        fields = _GAP.split(template)
        parts: list[str | int] = [fields[0]]
        for literal, gap, text in zip(fields[1::3], fields[2::3], fields[3::3], strict=True):
            if gap is None:
                parts[-1] = f"{parts[-1]}{literal}{text}"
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

    def trim(self, tokens: list[int], tokenizer: Tokenizer, layout: str) -> list[int]:
        """The tokens that were asked for. Unless the model packs documents, they stop at its first end token."""
        tokens, start = tokens[: len(self.tokens)], self.given_end
        if layout != "packed" and tokenizer.eos_id in tokens[start:]:
            return tokens[: tokens.index(tokenizer.eos_id, start)]
        return tokens

    def render(self, tokens: list[int], tokenizer: Tokenizer) -> str:
        """The text, with the given parts as the user wrote them, even where the tokenizer would change them."""
        pieces, text, cursor = tokenizer.pieces(tokens), "", 0
        for start, end, words in [*self.given, Given(len(tokens), len(tokens), "")]:
            written = "".join(pieces[cursor:start])
            text += (written.removeprefix(" ") if text.endswith(" ") else written) + words
            cursor = end
        return text
