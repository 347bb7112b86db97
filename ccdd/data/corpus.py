"""What every source of text provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from math import log
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, cast

from pydantic import BeforeValidator, ConfigDict, Field

from ccdd.data.messages import Conversation

if TYPE_CHECKING:
    import numpy as np

    from ccdd.data.tokenizers.tokenizer import Tokenizer

Layout = Literal["packed", "rows", "pairs", "chat"]
SplitName = Literal["train", "valid"]


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


Whole = Annotated[int, BeforeValidator(_not_boolean)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_not_boolean)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]


class Anchor(NamedTuple):
    """A point between two records of a file, at which a reader can start."""

    offset: int = 0  # what the reader seeks to
    line: int = 0  # lines before it
    number: int = 0  # records before it


class Record(NamedTuple):
    """A document, or a response with its prompt, as a `Corpus` yields it.

    Args:
        text: The document or the response. For a chat, it is all the replies.
        prompt: What the response answers, under the `pairs` layout.
        place: Where the record is, such as "a.txt, line 3", for error messages.

    The file readers fill in the other fields.

    Example:
        ccdd.Record("4", prompt="2+2?")
    """

    text: str
    prompt: str | None = None
    place: str = ""
    number: int = 0  # records before it in its file, blank ones included
    anchor: Anchor = Anchor()  # at or shortly before it
    chat: Conversation | None = None
    columns: dict[str, Any] | None = None  # all those of its row, if they were asked for


class Example(NamedTuple):
    """What a row of a split was made from, for a reward. None stands for what only the row's tokens tell."""

    prompt: str | list[dict[str, Any]] | None  # for a chat, the messages before the row's reply
    reference: str | None  # the row's response, reply or document
    columns: dict[str, Any]  # every column of its record


class ReadyRows(NamedTuple):
    """Prompts with their answers, already as whole rows."""

    tokens: "np.ndarray"  # [N, L]
    spans: "np.ndarray"  # [N, 3]: the tokens that are given, which come first unless there are `clue_ids`; L; bytes
    clue_ids: int = 0  # the ids below this are the given ones, wherever they stand


@dataclass(frozen=True)
class Corpus:
    """One split of a source, not yet read.

    Args:
        description: Its name in messages and results.
        identity: JSON values that change whenever the records do. Prepared text is cached under them.
        records: A function that yields the same records each time it is called.
        notes: Values to add to what results say of the data.

    Example:
        ccdd.Corpus("greetings", ["greetings", 1], lambda: map(ccdd.Record, ["Hello.", "Good day."]))
    """

    description: str
    identity: Any
    records: Callable[[], Iterator[Record]]
    notes: dict[str, Any] = field(default_factory=dict)
    # The same records as each `Shard.read` gives them: from any anchor, and with their columns if those are wanted.
    shard_readers: tuple[Callable[..., Iterator[Record]], ...] = ()


class Language(ABC):
    """A finite set of equally likely texts."""

    size: int

    @property
    def nats(self) -> float:
        """The entropy of one text."""
        return log(self.size)

    @abstractmethod
    def canonical(self, text: str) -> str:
        """One spelling for all the ways of writing the same text."""

    @abstractmethod
    def is_valid(self, text: str) -> bool: ...


@dataclass
class Source(ABC):
    """A kind of data. A subclass is a dataclass whose fields are its options, and it defines `corpus`.

    Example:
        @ccdd.register("source", "counting")
        @dataclass
        class Counting(ccdd.Source):
            last: int = 100  # data.last

            def corpus(self, split, seq_len, cache):
                texts = [str(number) for number in range(split == "valid", self.last, 2)]
                return ccdd.Corpus("counting", [self.settings(), split], lambda: map(ccdd.Record, texts))
    """

    __pydantic_config__ = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    kind: ClassVar[str]
    default_tokenizer: ClassVar[str | None] = None
    whole_documents: ClassVar[bool] = False  # whether a document must fit its row, where it would go on in the next

    # These are not annotated, so that they are options only of the sources that declare them.
    streaming, overlong = False, "refuse"
    parts = cast("Mapping[str, Source]", {})  # the sources of a mixture, by name
    shares = cast(Sequence[float], (1.0,))  # each source's share of the training tokens

    def __post_init__(self) -> None:  # noqa: B027
        """The place to check options against each other."""

    @property
    def layout(self) -> Layout:
        return "rows"

    @property
    def sources(self) -> list["Source"]:
        """Those of a mixture, or else this one."""
        return list(self.parts.values()) or [self]

    @property
    def trains_on_validation(self) -> bool:
        """Whether all the training text is also given as validation text."""
        return any(part.trains_on_validation for part in self.parts.values())

    def settings(self) -> dict[str, Any]:
        """What `make_source` takes to find the same text from any folder."""
        return {"kind": self.kind, **asdict(self)}

    def language(self, seq_len: int) -> Language | None:
        """The texts that a generated corpus draws from."""
        return None

    @abstractmethod
    def corpus(self, split: SplitName, seq_len: int, cache: Path) -> Corpus:
        """The "train" or "valid" split, for rows of `seq_len` tokens. `cache` is a folder for work that is kept."""

    def ready_rows(self, split: SplitName, tokenizer: "Tokenizer", seq_len: int) -> Iterator[ReadyRows] | None:
        """The split's rows, where they are not made by tokenizing the corpus."""
        return None

    def tokenizer_corpus(self, seq_len: int, cache: Path) -> Corpus:
        """The text that a new tokenizer is fitted on."""
        return self.corpus("train", seq_len, cache)
