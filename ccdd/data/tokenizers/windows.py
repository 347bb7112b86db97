"""The tokens of a long text that has no space to cut it at, in memory that does not grow with the text."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter

from ccdd.data.tokenizers.tokenizer import Tokenizer

MARGINS = 32  # a margin is this fraction of a window


@dataclass(frozen=True)
class Tokens:
    """What packing needs of a `tokenizers.Encoding`."""

    numbers: list[int]
    spans: list[tuple[int, int]]

    @property
    def ids(self) -> list[int]:
        return list(self.numbers)

    def token_to_chars(self, index: int) -> tuple[int, int]:
        return self.spans[index]

    def first_from(self, character: int) -> int:
        return bisect_left(self.spans, character, key=itemgetter(0))

    def between(self, start: int, end: int) -> "Tokens":
        """Those that begin in this range of characters, with spans that count from its start."""
        kept = slice(self.first_from(start), self.first_from(end))
        return Tokens(self.numbers[kept], [(left - start, right - start) for left, right in self.spans[kept]])


def encode_in_windows(text: str, tokenizer: Tokenizer, size: int) -> Iterator[tuple[str, Tokens]]:
    """Parts of the text of about `size` characters, whose tokens together are those of the whole.

    A window's first and last tokens may be wrong, since it lacks their context. So windows overlap by three margins,
    and one takes over from another only if they agree on the middle one. Otherwise the window is doubled.
    """

    def window(begin: int) -> Tokens:
        ids, spans = tokenizer.encode_with_offsets(text[begin : begin + size])
        return Tokens(ids, [(left + begin, right + begin) for left, right in spans])

    given = begin = 0
    tokens = window(begin)
    while (end := begin + size) < len(text):
        margin, spans = size // MARGINS, tokens.spans
        lead, cut, checked = (tokens.first_from(end - margins * margin) for margins in (3, 2, 1))
        # The next window starts with a token that shares no character with the one before it.
        lead = next((index for index in range(max(1, lead), cut) if spans[index - 1][1] <= spans[index][0]), lead)
        if lead < cut < checked:
            following, start = window(spans[lead][0]), spans[cut][0]
            if following.between(start, end - margin) == tokens.between(start, end - margin):
                yield text[given:start], tokens.between(given, start)
                given, begin, tokens = start, spans[lead][0], following
                continue
        size *= 2
        tokens = window(begin)
    yield text[given:], tokens.between(given, len(text) + 1)
