"""From the rows of a table to chats, and to prompts with their responses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ccdd.common.errors import UserError, require
from ccdd.data.corpus import Anchor, Conversation, Message, Record
from ccdd.data.messages import SHAPE, content_text, is_scored, read_message
from ccdd.data.sources.columns import Columns, listed, matching
from ccdd.data.sources.errors import BadRecord, ReadError
from ccdd.data.sources.readers import JSON

MESSAGES = ("messages", "conversations", "conversation")
INSTRUCTION, INPUT, OUTPUT = ("instruction",), ("input", "context"), ("output", "response")
SYSTEM, HISTORY = ("system", "system_prompt"), ("history",)
RECORDS_TRIED = 100  # for the names of a file's columns, if its first records are bad


def _place_of(names: Sequence[str], available: Sequence[str], place: str = "") -> int | None:
    """The first of these columns that there is."""
    for name in names:
        if matches := matching(name, available):
            if len(matches) > 1 and place:
                raise ReadError(f"{place} has {len(matches)} columns named {name!r}. Rename all but one.")
            return matches[0]
    return None


def holds_chats(available: Sequence[str]) -> bool:
    has_list, *alpaca = (_place_of(names, available) is not None for names in (MESSAGES, INSTRUCTION, OUTPUT))
    return has_list or all(alpaca)


def _with_input(instruction: str, given: str) -> str:
    return "\n\n".join(text for text in (instruction, given) if text.strip())


def _listed(value: Any, place: str) -> list[Any]:
    """A CSV cell holds a list as JSON, and `datasets` may give one as a list for each key."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = JSON.decode(value.strip() or "[]")
    if isinstance(value, dict) and value and all(isinstance(column, list) for column in value.values()):
        with suppress(ValueError):
            value = [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    require(value is None or isinstance(value, list), f"{place} is not a list. Write it as JSON, like [{SHAPE}].")
    return value or []


def _earlier_turns(history: Any, place: str) -> Iterator[Message]:
    for pair in _listed(history, f"{place}: its history"):
        require(
            isinstance(pair, list) and len(pair) == 2,
            f'{place}: its history is not a list of pairs. Write it like [["a prompt", "its reply"]].',
        )
        yield Message("user", content_text(pair[0], place))
        yield Message("assistant", content_text(pair[1], place))


@dataclass(frozen=True)
class PairColumns(Columns):
    """Two named columns. An `instruction` goes with its `input`, and a row without a response is counted."""

    form: str = "pairs"  # for the cache's key

    def find(self, available: Sequence[str], place: str) -> list[int | None]:
        prompt, response = super().find(available, place)
        is_instruction = self.names["prompt_column"].strip().lower() in INSTRUCTION
        given = _place_of(INPUT, available, place) if is_instruction else None
        return [prompt, response, None if given == response else given]

    def record(self, values: Sequence[Any], place: str, number: int, anchor: Anchor) -> Record | BadRecord | None:
        try:
            prompt, response = (self._text(value, index, place) for index, value in enumerate(values[:2]))
            if (given := content_text(values[2], f"{place}: its input")).strip():
                prompt = _with_input(prompt, given)
        except UserError as error:
            return BadRecord(error if isinstance(error, ReadError) else ReadError(str(error)), number)
        if prompt.strip() and not response.strip():
            chat = Conversation((Message("user", ""), Message("assistant", "")), (1,))
            return Record("", "", place, number, anchor, chat)
        return super().record([prompt, response], place, number, anchor)


@dataclass(frozen=True)
class ChatColumns(Columns):
    """A list of messages or Alpaca's columns, whichever a row has, unless `names` gives one column or two."""

    form: str = "chat"  # for the cache's key

    @property
    def takes_bare_text(self) -> bool:
        return False

    @property
    def example(self) -> str:
        return f'{{"messages": [{SHAPE}, ...]}}'

    def find(self, available: Sequence[str], place: str) -> list[int | None]:
        """The places of the messages, prompt, response, input, system prompt and history."""
        system = _place_of(SYSTEM, available, place)
        if "prompt_column" in self.names:
            pair = PairColumns(self.names, self.max_record_bytes).find(available, place)
            return [None, *pair, None if system in pair else system, None]
        if self.names:
            return [*super().find(available, place), None, None, None, system, None]
        if not holds_chats(available):
            raise ReadError(
                f"{place} holds no chat. It has: {listed(available)}. Give it 'messages', 'conversations', or "
                "'instruction' and 'output'.",
                column=" to its list of messages",
                prompt_column=" and data.response_column",
            )
        return [_place_of(names, available, place) for names in (MESSAGES, INSTRUCTION, OUTPUT, INPUT, SYSTEM, HISTORY)]

    def _conversation(self, values: Sequence[Any], place: str) -> Conversation:
        """An assistant's turn that opens a chat answers nothing, so it is context alone."""
        items = _listed(values[0], f"{place}: its chat")
        system = content_text(values[4], f"{place}: its system prompt")
        if not items:
            prompt, reply, given = (content_text(value, place) for value in values[1:4])
            asked = Message("user", _with_input(prompt, given))
            items = [*_earlier_turns(values[5], place), asked, Message("assistant", reply)]
        messages = [read_message(item, f"{place}, message {number}") for number, item in enumerate(items, 1)]
        if system.strip() and messages[0].role != "system":
            messages, items = [Message("system", system), *messages], [None, *items]
        answers = [turn for turn, message in enumerate(messages) if turn and message.role == "assistant"]
        if not answers:
            return Conversation((*messages, Message("assistant", "")), (len(messages),))
        return Conversation(tuple(messages), tuple(turn for turn in answers if is_scored(items[turn])))

    def record(self, values: Sequence[Any], place: str, number: int, anchor: Anchor) -> Record | BadRecord | None:
        try:
            chat = self._conversation(values, place)
        except UserError as error:
            return BadRecord(ReadError(str(error)), number)
        texts = [message.content for message in chat.messages]
        whole = Columns({"column": ""}, self.max_record_bytes).record(["".join(texts)], place, number, anchor)
        if not isinstance(whole, Record):  # blank, too long, or not text
            return whole
        replies = "".join(texts[turn] for turn in chat.replies)
        others = "".join(text for turn, text in enumerate(texts) if turn not in chat.replies)
        return Record(replies, others, place, number, anchor, chat)


class _Named(UserError):
    """Ends a read as soon as the columns are known."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)


class _Naming(Columns):
    def find(self, available: Sequence[str], place: str) -> list[int | None]:
        raise _Named(available)


def column_names(read: Callable[[Columns], Iterator[Record | BadRecord]], max_record_bytes: int) -> list[str]:
    """Those of a file's first record. Plain text has none."""
    try:
        for record in islice(read(_Naming({"column": "text"}, max_record_bytes)), RECORDS_TRIED):
            if isinstance(record, Record):
                break
    except _Named as named:
        return named.names
    return []
