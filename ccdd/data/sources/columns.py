"""The row or the error that the reader yields, and the columns that make a document, a pair or a chat."""

import json
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from ccdd.common.errors import UserError, require, warn_once
from ccdd.data.corpus import Anchor, Record
from ccdd.data.messages import EXTRAS, PREFERENCES, SHAPE, extras, is_wanted, read_conversation, truth, with_input

MAX_BYTES = 2**28  # of a row of a small table, or of such a file that is one JSON list
# What people write between documents. The last three are also markup, so they count only at a line's end.
MARKER = re.compile(
    r"<\|(?:(?:end|start|begin)_?of_?text|eos|eot)\|>|(?:</s>|<eos>|<eot>)(?=\s*$)", re.IGNORECASE | re.MULTILINE
)
MENTION = re.compile(r"""(\w |`| ["'(])<\|\w+\|> *\S|<s>.*</s>""")  # a marker inside a sentence, or a closing tag
MESSAGES = ("messages", "conversations", "conversation")
INSTRUCTION, INPUT, OUTPUT = ("instruction",), ("input", "context"), ("output", "response")
CONTEXT = {"input": INPUT, "system": ("system", "system_prompt"), "history": ("history",)}
EXCHANGES = ((INSTRUCTION, OUTPUT), (("prompt",), ("completion", "chosen")))  # Alpaca's columns, and trl's


class ReadError(UserError):
    """`cause` ends with a fix that needs no option. `options` maps each option that also helps to the words after it.

    The message names the options as `data=` has them. A reader yields one in place of a record that it cannot read.
    """

    def __init__(self, cause: str, **options: str) -> None:
        self.cause, self.options = cause, options
        super().__init__(self.worded({option: f"data.{option}" for option in options}))

    def worded(self, keys: Mapping[str, str]) -> str:
        """The message of a command that has these keys for the options. Those that it lacks are left out."""
        advice = [keys[option] + words for option, words in self.options.items() if option in keys]
        return f"{self.cause} Or set {', or '.join(advice)}." if advice else self.cause


class DamagedFile(ReadError):
    """Nothing more can be read from the file."""


def too_long(place: str, limit: int) -> ReadError:
    return ReadError(
        f"{place}: the record is longer than {limit} bytes. Break it into shorter ones.", max_record_bytes=" higher"
    )


class Row(NamedTuple):
    """A record of any file, as a dictionary from each column's name to its value."""

    values: dict[str, Any]
    place: str  # "a.csv, line 3", for messages
    number: int = 0  # records before it in its file
    anchor: Anchor = Anchor()  # at or shortly before it

    def named(self, without: str | None = None) -> dict[str, Any]:
        """The values as they are handed on: under names without outer spaces, and without nameless columns."""
        return {name.strip(): value for name, value in self.values.items() if name.strip() and name != without}

    def find(self, *names: str) -> Any:
        """The value under the first of these names that the row has, else None. Case and outer spaces do not count."""
        loose = {key.strip().lower(): value for key, value in self.values.items()}
        found = (self.values.get(name, loose.get(name.lower())) for name in names)
        return next((value for value in found if value is not None), None)

    def get(self, *names: str) -> Any:
        value, columns = self.find(*names), listed(list(self.values))
        require(value is not None, f"{self.place} has no value for {names[0]!r}. Its columns are: {columns}.")
        return value

    def written(self, *names: str) -> str:
        """The text exactly as the file has it, as a prompt must reach the model."""
        value = self.get(*names)
        require(
            isinstance(value, str | int | float),
            f"{self.place}: {names[0]!r} holds a {type(value).__name__}, not text.",
        )
        if isinstance(value, float):
            require(math.isfinite(value), f"{self.place}: {names[0]!r} is {value}. Fill it in, or drop the row.")
            value = int(value) if value.is_integer() else value
        require(str(value).strip(), f"{self.place}: {names[0]!r} is empty. Fill it in, or drop the row.")
        return str(value)

    def text(self, *names: str) -> str:
        """The text in Unicode's composed form and without outer whitespace, so that labels and answers compare."""
        return unicodedata.normalize("NFC", self.written(*names)).replace("\r\n", "\n").strip()


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20]) or "none"


def column_named(names: Sequence[str], available: Sequence[str], place: str) -> str | None:
    """The first of these columns that there is. Case and outer spaces count only if they tell two apart."""
    for name in names:
        exact = [have for have in available if have == name]
        if matches := exact or [have for have in available if have.strip().lower() == name.lower()]:
            if len(matches) > 1:
                raise ReadError(f"{place} has {len(matches)} columns named {name!r}. Rename all but one.")
            return matches[0]
    return None


def divided(text: str) -> list[str]:
    """The parts of a text between its end-of-text markers. A sentence that speaks of one stays whole."""
    if "<" not in text or not (markers := MARKER.findall(text)) or (len(markers) == 1 and MENTION.search(text)):
        return [text]
    warn_once(
        f"The text holds {markers[0]}, which is left out and not learnt as characters. In plain text it ends a "
        "document, and a table's cell stays one document."
    )
    return [part.strip(" \t") for part in MARKER.split(text)]


@dataclass(frozen=True)
class Columns:
    """What is wanted of a file. The reader checks a header against it, and unpacks no other column of Parquet."""

    names: dict[str, str]  # option to column
    max_record_bytes: int = MAX_BYTES
    markers: bool = True  # false leaves them in the text

    def identity(self, quick: bool) -> dict[str, Any]:
        """For a shard's. Markers have no part in a stream's, which is the quick one."""
        return {key: value for key, value in asdict(self).items() if not (quick and key == "markers")}

    def without_markers(self, text: str) -> str:
        parts = divided(text) if self.markers else [text]
        return text if len(parts) == 1 else "\n\n".join(part.strip("\r\n") for part in parts if part.strip())

    @property
    def bare(self) -> str | None:
        """The column that a line of plain text or a JSON string is put in, if one may stand for a record."""
        return None if "prompt_column" in self.names else self.names.get("column", "text")

    @property
    def example(self) -> str:
        return json.dumps(dict.fromkeys(self.names.values() or ["text"], "..."), ensure_ascii=False)

    def find(self, available: Sequence[str], place: str) -> dict[str, str]:
        """The name that each wanted column has among `available`, by its role."""
        found = {}
        for option, name in self.names.items():
            if (match := column_named([name], available, place)) is None:
                cause = f"{place} has no column {name!r}. It has: {listed(available)}. Give one of them that name."
                may_pair = option == "column" and len(available) > 1
                pair = {"prompt_column": " and data.response_column to two of them"} if may_pair else {}
                raise ReadError(cause, **{option: " to one of them"}, **pair)
            found[option] = match
        return found

    def record(self, row: Row, found: Mapping[str, str]) -> Record | None:
        """None for a blank row. A document loses its final line breaks, which the end-of-text token stands for."""
        if type(text := row.values[found["column"]]) is not str:
            text = self.text(row, found, "column")
        text = self.without_markers(text) if "<" in text else text
        return Record(text.rstrip("\r\n"), None, *row[1:]) if self.has_text(text, row.place) else None

    def text(self, row: Row, found: Mapping[str, str], option: str) -> str:
        value = row.values[found[option]]
        if value is None or type(value) in (str, int):
            return "" if value is None else str(value)
        cause = f"{row.place}: column {found[option]!r} holds a {type(value).__name__}, not text. Put the text there."
        chats = {"chat": "=true if it is a list of messages"} if type(value) is list else {}
        raise ReadError(cause, **{option: " to a text column"}, **chats)

    def has_text(self, text: str, place: str) -> bool:
        """Whether a record's text is not blank. Refuses one that is too long, or is not Unicode."""
        if not text.strip():
            return False
        try:
            size = len(text.encode())
        except UnicodeEncodeError:
            raise ReadError(f"{place} holds half of a surrogate pair, which is not text. Repair or drop it.") from None
        if size > self.max_record_bytes:
            raise too_long(place, self.max_record_bytes)
        return True


def _exchange(available: Sequence[str], place: str) -> dict[str, str | None]:
    """The columns of a prompt and its response, if there are both."""
    for prompts, responses in EXCHANGES:
        prompt, response = column_named(prompts, available, place), column_named(responses, available, place)
        if prompt and response:
            return {"prompt_column": prompt, "response_column": response}
    return {}


def holds_chats(available: Sequence[str], place: str) -> bool:
    return bool(column_named((*MESSAGES, "rejected"), available, place) or _exchange(available, place))


def _with_others(
    found: Mapping[str, str | None], context: Sequence[str], available: Sequence[str], place: str
) -> dict[str, str]:
    """Adds those of the remaining columns that are this part of the `CONTEXT`, or `EXTRAS`."""
    left = [name for name in available if name not in found.values()]
    others = {role: column_named(CONTEXT[role], left, place) for role in context}
    others |= {role: name for name in left if (role := name.strip().lower()) in EXTRAS}
    return {role: name for role, name in {**found, **others}.items() if name is not None}


@dataclass(frozen=True)
class PairColumns(Columns):
    """Two named columns. An `instruction` goes with its `input`, and a row that gives no reply is counted."""

    form: str = "pairs 2"  # for the cache's key

    @property
    def _context(self) -> list[str]:
        return ["input"] * (self.names["prompt_column"].strip().lower() in INSTRUCTION)

    def find(self, available: Sequence[str], place: str) -> dict[str, str]:
        return _with_others(super().find(available, place), self._context, available, place)

    def record(self, row: Row, found: Mapping[str, str]) -> Record | None:
        cells, place = {role: row.values[name] for role, name in found.items()}, row.place
        prompt = with_input(self.text(row, found, "prompt_column"), cells, place)
        response = self.without_markers(self.text(row, found, "response_column"))
        wanted = is_wanted(extras(cells, place), place)
        if not wanted or (prompt.strip() and not response.strip()):
            return Record("", "", *row[1:], read_conversation({}, {"train": wanted}, place))  # an empty reply
        return Record(response, prompt, *row[1:]) if self.has_text(prompt + response, place) else None


@dataclass(frozen=True)
class ChatColumns(PairColumns):
    """A list of messages, or a prompt and its response, whichever a row has, unless `names` gives one column or two."""

    form: str = "chat 2"

    @property
    def bare(self) -> None:
        return None

    @property
    def example(self) -> str:
        return f'{{"messages": [{SHAPE}, ...]}}'

    @property
    def _context(self) -> list[str]:
        return ["system"] if "column" in self.names else [*super()._context, "system", "history"]

    def find(self, available: Sequence[str], place: str) -> dict[str, str]:
        if self.names:
            return super().find(available, place)
        if not holds_chats(available, place):
            raise ReadError(
                f"{place} holds no chat. It has: {listed(available)}. Give it 'messages', 'conversations', "
                "'prompt' and 'completion', or 'instruction' and 'output'.",
                column=" to its list of messages",
                prompt_column=" and data.response_column",
            )
        found = {"column": column_named(MESSAGES, available, place), **_exchange(available, place)}
        return _with_others(found, list(CONTEXT), available, place)

    def record(self, row: Row, found: Mapping[str, str]) -> Record | None:
        cells = {role: row.values[name] for role, name in found.items()}
        fields = extras(cells, row.place)
        sides = [key for key in PREFERENCES if key in fields and truth(fields[key]) is None]
        if sides and "response_column" not in self.names and not self.names.get("column", "").startswith("chosen"):
            raise ReadError(
                f"{row.place} is preference data, with 'chosen' and 'rejected' replies. Keep only the chosen one.",
                chat="=true with data.column=chosen if that is a whole chat, else with data.prompt_column and "
                "data.response_column=chosen",
            )
        chat = read_conversation(cells, fields, row.place)
        texts, scored = [message.text for message in chat.messages], set(chat.replies)
        replies = "".join(texts[turn] for turn in chat.replies)
        others = "".join(text for turn, text in enumerate(texts) if turn not in scored)
        return Record(replies, others, *row[1:], chat) if self.has_text(replies + others, row.place) else None
