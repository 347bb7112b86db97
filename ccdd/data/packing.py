"""From records to rows of `seq_len` tokens, with the bytes of text behind each row."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

from ccdd.common.errors import UserError, located, require
from ccdd.data.corpus import Example, Layout, Record
from ccdd.data.messages import Conversation
from ccdd.data.tokenizers.tokenizer import Tokenizer

PASSAGE_CHARACTERS = 2**16  # the tokenizer needs some hundred bytes for each character it is given at once
SEAM = re.compile(r"(?<=\S)[ \n](?=\S)")

END_OF_TEXT: dict[Layout, str] = {
    "packed": "one after each document; scored, and counted as one byte",
    "rows": "fills the row after each document; scored, and counted as no bytes",
    "pairs": "one after the prompt, not scored; fills the row after the response, scored and counted as no bytes",
    "chat": "the template's end of turn follows the reply, then it fills the row; scored, and counted as no bytes",
}
MARGINS = 32  # a margin is this fraction of a window


@dataclass(frozen=True)
class Tokens:
    """What packing needs of a `tokenizers.Encoding`."""

    ids: list[int]
    spans: list[tuple[int, int]]

    def token_to_chars(self, index: int) -> tuple[int, int]:
        return self.spans[index]

    def first_from(self, character: int) -> int:
        return bisect_left(self.spans, character, key=itemgetter(0))

    def between(self, start: int, end: int) -> "Tokens":
        """Those that begin in this range of characters, with spans that count from its start."""
        kept = slice(self.first_from(start), self.first_from(end))
        return Tokens(self.ids[kept], [(left - start, right - start) for left, right in self.spans[kept]])


def encode_in_windows(text: str, tokenizer: Tokenizer, size: int) -> Iterator[tuple[str, Tokens]]:
    """Parts of about `size` characters of a text without spaces, whose tokens together are those of the whole.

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


class Row(NamedTuple):
    tokens: list[int]
    start: int  # the first scored position
    end: int  # the first position of batch padding
    text_bytes: int


class Passage(NamedTuple):
    """A record, a part of a long one, or one reply of a chat."""

    text: str
    last: bool
    record: Record
    tokens: Any = None  # its Encoding from `encode`, or `Tokens` from the start if it needs its neighbours to encode
    turn: int = 0  # a reply's place among the messages
    prompt: list[int] | None = None  # from `encode`: all that stands before a pair's response

    def example(self) -> Example:
        record, columns = self.record, self.record.columns or {}
        if record.chat is None:
            return Example(record.prompt, record.text, columns)
        *earlier, reply = record.chat.messages[: self.turn + 1]
        prompt = [{"role": role, "content": text, **more} for role, text, more in earlier]
        return Example(prompt, reply.content, columns)


def passages(records: Iterable[Record], tokenizer: Tokenizer, whole: bool = False) -> Iterator[Passage]:
    """Cut long documents at spaces where the cut changes no token, which bounds the tokenizer's memory.

    A response is one passage, and so is a document that must stay `whole`.
    """
    for record in records:
        text, start, search = record.text, 0, PASSAGE_CHARACTERS
        if record.chat is not None:
            for turn in sorted(record.chat.replies + record.chat.marked):
                yield Passage(record.chat.messages[turn].text, True, record, Tokens([], []), turn)
        elif whole or record.prompt is not None:
            is_short = len(text) <= 2 * PASSAGE_CHARACTERS
            yield Passage(text, True, record, None if is_short else Tokens(_ids(text, tokenizer), []))
        else:
            while search < len(text) and (seam := SEAM.search(text, search)):
                cut = seam.start()
                left, right = text[max(start, cut - 100) : cut], text[cut : cut + 100]
                if tokenizer.encode(left) + tokenizer.encode(right) == tokenizer.encode(left + right):
                    yield from _bounded(Passage(text[start:cut], False, record), tokenizer)
                    start, search = cut, cut + PASSAGE_CHARACTERS
                else:
                    search = cut + 1000
            yield from _bounded(Passage(text[start:], True, record), tokenizer)


def _bounded(passage: Passage, tokenizer: Tokenizer) -> Iterator[Passage]:
    """The passage, or its parts if no space has made it short."""
    if (left := len(passage.text)) <= 2 * PASSAGE_CHARACTERS:
        yield passage
        return
    for text, tokens in encode_in_windows(passage.text, tokenizer, PASSAGE_CHARACTERS):
        left -= len(text)
        yield Passage(text, passage.last and not left, passage.record, tokens)


def _ids(text: str, tokenizer: Tokenizer) -> list[int]:
    if len(text) <= 2 * PASSAGE_CHARACTERS:
        return tokenizer.encode(text)
    return [token for _, tokens in encode_in_windows(text, tokenizer, PASSAGE_CHARACTERS) for token in tokens.ids]


def groups(items: Iterable[Passage]) -> Iterator[list[Passage]]:
    """Runs of passages, each about one call's worth for the tokenizer."""
    group: list[Passage] = []
    size = 0
    for passage in items:
        group.append(passage)
        size += len(passage.text) + len(passage.record.prompt or "") + 16
        if size >= PASSAGE_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group


def encode(group: list[Passage], tokenizer: Tokenizer) -> list[Passage]:
    encodings = tokenizer.encode_batch(["" if passage.tokens else passage.text for passage in group])
    encoded = []
    for passage, encoding in zip(group, encodings, strict=True):
        asked = None if passage.record.chat else passage.record.prompt  # a chat's goes through its template
        prompt = None if asked is None else [*_ids(asked, tokenizer), tokenizer.eos_id]
        encoded.append(Passage(*passage[:3], passage.tokens or encoding, passage.turn, prompt))
    return encoded


def require_a_sequence(description: str, tokens: int, seq_len: int) -> None:
    require(
        tokens >= seq_len,
        f"The training text in {description} has {tokens} tokens, which is shorter than one sequence "
        f"(seq_len={seq_len}). Add text or lower seq_len.",
    )


class Packer:
    """Lays passages out in rows. `tokens` and `text_bytes` are the row in progress."""

    def __init__(
        self, layout: Layout, tokenizer: Tokenizer, seq_len: int, skip_overlong: bool = False, whole: bool = False
    ) -> None:
        """With `whole`, a document of the rows layout must fit one row: it is a pair without a prompt."""
        self.whole = whole and layout == "rows"
        self._outgrown: Conversation | None = None
        self.layout, self.tokenizer, self.seq_len, self.skip_overlong = layout, tokenizer, seq_len, skip_overlong
        self.tokens: list[int] = []
        self.text_bytes = self.documents = self.skipped = self.empty = self.marked = self.unknown = 0

    def add(self, passage: Passage) -> list[Row]:
        """The rows that this passage completes."""
        prompt, ids = passage.prompt, passage.tokens.ids
        if passage.record.chat is not None:
            prompt, ids = self._reply(passage, passage.record.chat)
            if not ids:
                return []
        prompt = [] if self.whole else prompt
        if prompt is not None and not self._fits(len(prompt) + max(len(ids), 1), passage.record):
            return []
        self.documents += passage.last
        self.unknown += 0 if self.tokenizer.unk_id is None else ids.count(self.tokenizer.unk_id)
        size = len(passage.text.encode())
        if prompt is not None:
            self.tokens, self.text_bytes = [*prompt, *ids], size
            return [self._close(self.tokenizer.eos_id, len(prompt), self.seq_len)]

        rows = []
        written = len(ids)
        if passage.last and self.layout == "packed":
            ids.append(self.tokenizer.eos_id)
        total = size + len(ids) - written
        used = counted = character = 0
        while len(ids) - used >= (room := self.seq_len - len(self.tokens)):
            self.tokens += ids[used : used + room]
            used += room
            if used < written:
                span = passage.tokens.token_to_chars(used)
                reached = max(character, span[0] if span else 0)
                before = counted + len(passage.text[character:reached].encode())
                character = reached
            else:
                before = total if used == len(ids) else size
            self.text_bytes += before - counted
            counted = before
            rows.append(self._close(self.tokenizer.eos_id, 0, self.seq_len))
        self.tokens += ids[used:]
        self.text_bytes += total - counted
        if passage.last and self.layout == "rows" and (self.tokens or self.text_bytes):
            rows.append(self._close(self.tokenizer.eos_id, 0, self.seq_len))
        return rows

    def _reply(self, passage: Passage, chat: Conversation) -> tuple[list[int], list[int]]:
        """A reply's row holds the turns before it and none after, which would tell. It is empty if it is left out."""
        if passage.turn in chat.marked:
            self.marked += 1
        elif not passage.text.strip():
            self.empty += 1
        elif chat is self._outgrown:  # so a long chat costs no more than its first rows
            self.skipped += 1
        else:
            with located(passage.record.place):
                prompt, reply = self.tokenizer.chat.row(chat.messages[: passage.turn + 1], chat.variables)
            self._outgrown = chat if len(prompt) > 2 * self.seq_len else None
            return prompt, reply
        return [], []

    def finish(self) -> list[Row]:
        """The last, partial row of packed text, with batch padding."""
        return [self._close(self.tokenizer.pad_id, 0, len(self.tokens))] if self.tokens else []

    def summary(self, rows: int, split: str, where: str) -> dict[str, Any]:
        """What results record of a finished split, which must have some `rows`."""
        if not rows:
            too_long = f"None of the {self.skipped} records in {where} fits seq_len={self.seq_len}. Raise seq_len."
            require(not self.skipped, too_long)
            require(not self.marked, f"Every reply in {where} is marked as not to be learnt.")
            require(not self.empty, f"Every reply in {where} is empty. Fill them in.")
            raise UserError(f"The {split} split is empty: there is no text in {where}. Give it some.")
        counts = {"documents": self.documents, "skipped": self.skipped, "unknown_tokens": self.unknown}
        counts |= {"marked_replies": self.marked} if self.marked else {}
        counts |= {"empty_replies": self.empty} if self.empty or self.layout == "chat" else {}
        return {"layout": self.layout, "end_of_text": END_OF_TEXT[self.layout], **counts}

    def _close(self, filler: int, start: int, end: int) -> Row:
        row = Row(self.tokens + [filler] * (self.seq_len - len(self.tokens)), start, end, self.text_bytes)
        self.tokens, self.text_bytes = [], 0
        return row

    def _fits(self, length: int, record: Record) -> bool:
        if length <= self.seq_len:
            return True
        what = "the document takes" if record.prompt is None else "the prompt and response take"
        require(
            self.skip_overlong,
            f"{record.place}: {what} {length} tokens, but seq_len is {self.seq_len}. "
            "Raise seq_len. For data=text and hub data sets, data.overlong=skip drops and counts such records.",
        )
        self.skipped += 1
        return False
