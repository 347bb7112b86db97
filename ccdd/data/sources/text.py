"""Sources whose text lies in a list of files: what they all share, and the user's own files."""

import logging
from abc import abstractmethod
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from ccdd.common.errors import UserError, require, warn_once
from ccdd.common.registry import register
from ccdd.common.storage import fingerprint
from ccdd.data.caching import file_digest
from ccdd.data.corpus import Amount, Corpus, Count, Layout, Source, SplitName, Weight
from ccdd.data.sources.columns import ChatColumns, Columns, PairColumns, column_named, holds_chats, listed
from ccdd.data.sources.files import Document, Format, absolute, file_options, find_files, has_tables, named
from ccdd.data.sources.lines import content_digest
from ccdd.data.sources.reader import read_rows
from ccdd.data.sources.shards import BadRecords, Shard, hold_out

logger = logging.getLogger(__name__)
NOT_STREAMED = "Rows, chats and pairs cannot be streamed, only packed text. Set data.streaming=false."


@dataclass
class ShardedSource(Source):
    """The options that the user's files and hub data sets share."""

    whole_documents = True
    has_validation = False  # whether validation text is given. If not, it is cut from the training text

    layout: Layout = "packed"  # packed puts documents end to end across rows, and rows puts one in each row
    column: str | None = None  # the column or JSON key that holds the text; null is "text"
    prompt_column: str | None = None  # with response_column, trains on pairs and leaves the prompt clean
    response_column: str | None = None  # the scored half of a pair
    markers: bool = True  # <|endoftext|> and the like end a document; false learns them as characters
    overlong: Literal["refuse", "skip"] = "refuse"  # what is done with a pair, reply or row that exceeds seq_len
    # how much is held out without validation data: a share of the characters up to 10 million, or a count of documents
    holdout: Amount = 0.05
    max_record_bytes: Count = 2**24  # a longer record is a bad one
    bad_records: Literal["refuse", "skip"] = "refuse"  # what is done with a record that cannot be read
    max_bad_records: Count = 100  # the most that are skipped
    streaming: bool = False  # read the training text as it is needed, and store none of it
    lanes: Count = 16  # streaming: files read side by side
    streaming_valid_documents: Count = 1_000_000  # streaming: the most validation documents that are stored
    # auto finds messages, conversations, or instruction and output; true also reads a pair as a chat
    chat: bool | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        require(
            self.layout in ("packed", "rows"),
            f"data.layout cannot be {self.layout!r}: it is packed or rows. data.prompt_column gives pairs, and "
            "data.chat chats.",
        )
        self._document_layout = self.layout
        if self.chat is True or self.prompt_column is not None:  # under chat=auto, `shards` looks for chats
            self.layout = "chat" if self.chat is True else "pairs"
        self._settled = self.chat != "auto" or self.prompt_column is not None
        require(
            (self.prompt_column is None) == (self.response_column is None),
            "Pairs need both data.prompt_column and data.response_column. Set both, or neither.",
        )
        require(not self.streaming or self.layout == "packed", NOT_STREAMED)
        require(
            self.holdout < 1 or self.holdout == int(self.holdout),
            f"data.holdout cannot be {self.holdout}. Give a share below 1, or a whole number of documents.",
        )
        if self.holdout >= 1:
            self.holdout = int(self.holdout)
        self.skipped = BadRecords(self.max_bad_records if self.bad_records == "skip" else None)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"layout": self._document_layout}

    @property
    def columns(self) -> Columns:
        if self.prompt_column is not None and self.response_column is not None:
            names = {"prompt_column": self.prompt_column, "response_column": self.response_column}
            kind = ChatColumns if self.layout == "chat" else PairColumns
            return kind(names, self.max_record_bytes, self.markers)
        column = self.column or "text"
        if self.layout == "chat":
            return ChatColumns({} if column == "text" else {"column": column}, self.max_record_bytes)
        return Columns({"column": column}, self.max_record_bytes, self.markers)

    def _settle_chat(self, cache: Path) -> None:
        """`chat=auto` goes by the names of the columns, and a table with a `text` column stays text."""
        self._settled = True
        with suppress(UserError):  # it is reported when the text is read in earnest
            names = self.column_names(cache) if self.column in (None, "text") else []
            if holds_chats(names, "") and column_named(["text"], names, ""):
                warn_once("The data has both chats and a 'text' column, which is read. data.chat=true reads the chats.")
            elif holds_chats(names, ""):
                self.layout = "chat"
        require(not self.streaming or self.layout == "packed", NOT_STREAMED)

    @abstractmethod
    def describe(self, split: SplitName) -> str: ...

    @abstractmethod
    def given_shards(self, split: SplitName, cache: Path) -> list[Shard]:
        """The files that the settings name for a split, before anything is held out."""

    @abstractmethod
    def column_names(self, cache: Path) -> list[str]:
        """Those of the first record."""

    def shards(self, split: SplitName, cache: Path) -> list[Shard]:
        if not self._settled:
            self._settle_chat(cache)
        given = self.given_shards(split if self.has_validation else "train", cache)
        given = [replace(shard, on_bad_record=self.skipped.meet) for shard in given]
        if self.has_validation:
            return given
        train, valid = hold_out(given, self.holdout, self.layout != "packed", self.describe("train"), cache)
        return train if split == "train" else valid

    def corpus(self, split: SplitName, seq_len: int, cache: Path) -> Corpus:
        shards = self.shards(split, cache)
        limit = self.streaming_valid_documents if self.streaming and split == "valid" else None
        quick = self.streaming and split == "train"
        notes: dict[str, Any] = {"holdout": None if self.has_validation else self.holdout}
        if self.layout in ("chat", "pairs"):
            notes["prompts_apart"] = True
        if limit is not None:
            notes["document_limit"] = limit
        description = self.describe(split if self.has_validation else "train")
        identity = [fingerprint([shard.identity(quick) for shard in shards]), limit]
        if self.bad_records == "skip":
            identity.append("skip")  # so that a command which refuses bad records never finds this text prepared
            if not quick:  # a pass of its own, so that the limit is met before any tokenizing
                messages = [message for shard in shards for message in shard.survey(cache)["bad"]]
                for message in messages:
                    self.skipped.meet(message)
                notes["bad_records"] = len(messages)
        return Corpus(
            description,
            identity,
            lambda: islice((record for shard in shards for record in shard.read()), limit),
            notes,
            tuple(shard.read for shard in shards) if limit is None else (),
        )


def _listed(patterns: str | list[Any] | None) -> list[Any]:
    return [patterns] if isinstance(patterns, str) else patterns or []


def _identify(file: Path, options: dict[str, Any], columns: Columns, cache: Path, quick: bool) -> Any:
    return [file_digest(file, cache, quick), options | {"columns": columns.identity(quick)}]


def _warn_if_blank(shard: Shard) -> None:
    """Reads a table up to its first text. Any fault in it is reported when it is read in earnest."""
    with suppress(UserError):
        if next(shard.read(), None) is None:
            wanted = list(shard.columns.find(names := shard.column_names(), "").values())
            if others := [name for name in names if name not in wanted]:
                cause = f"no row has any under {listed(wanted)}. Its other columns are: {listed(others)}."
                warn_once(f"{shard.name} gives no text: {cause}")


@register("source", "text")
@dataclass
class TextSource(ShardedSource):
    # a file, a folder, a glob or a list of them. Under weights, an entry may also be a mapping of a source's options
    train: str | list[str | dict[str, Any]] | None = None
    valid: str | list[str] | None = None  # the same; null holds out some of the training text
    weights: list[Weight] | None = None  # makes each entry of train a source, with this share of the tokens
    # each holds out the end of every path that train lists, and end only the end of the whole list
    holdout_from: Literal["each", "end"] = "each"
    format: Format | None = None  # null goes by the suffix, and an unknown one is txt
    # what one document of plain text is; null is a line, unless the file is SMILES, FASTA or divided by <|endoftext|>
    document: Document | None = None
    encoding: str = "utf-8"  # of files without a byte-order mark; cp1252 is Windows-1252
    # csv and tsv: one character, or tab, comma, semicolon or pipe; null takes the one that gives the wanted columns
    delimiter: str | None = None
    quotes: bool | None = None  # whether quotes enclose fields; null is true for csv and false for tsv
    header: bool = True  # false names the columns 1, 2 and so on

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("train", "valid"):
            given = getattr(self, key)
            require(all(_listed(given)), f"data.{key} holds an empty path. Give a file, a folder or a glob.")
            paths = [absolute(entry) if isinstance(entry, str) else entry for entry in _listed(given)]
            setattr(self, key, paths[0] if isinstance(given, str) else paths or None)
        require(
            self.weights is not None or all(isinstance(entry, str) for entry in _listed(self.train)),
            "An entry of data.train has options of its own, which needs a mixture. Give data.weights too.",
        )
        self.delimiter = file_options(self, Path()).delimiter
        self.has_validation = self.valid is not None
        self._inspected: set[Path] = set()

    def describe(self, split: SplitName) -> str:
        return ", ".join(_listed(getattr(self, split)))

    def files(self, split: SplitName) -> dict[Path, int]:
        """Each with the number of the listed path that gave it."""
        return find_files(_listed(getattr(self, split)), f"data.{split}")

    @property
    def trains_on_validation(self) -> bool:
        return bool(self.train and self.valid) and not self._without_validation(self.files("train"))

    def given_shards(self, split: SplitName, cache: Path) -> list[Shard]:
        files = self.files(split)
        require(files, "data=text has no training files. Set data.train=FILE, or data.valid=FILE to evaluate.")
        if split == "train" and self.has_validation:
            if not (kept := self._without_validation(files)):
                warn_once("Every file of data.train is also in data.valid, so validation scores the training text")
            elif len(kept) < len(files):
                logger.info("Left out of training: %d of its files are also in data.valid", len(files) - len(kept))
            files = kept or files
        shards = {file: self._shard(file, number, cache) for file, number in files.items()}
        plain = {file: None for file in files if file_options(self, file).format == "txt"}
        tables = [file for file in files if file not in plain]
        self._require_columns(list(plain))
        if tables and (unknown := [file for file in plain if ".txt" not in file.suffixes]):
            warn_once(
                f"Read as plain text, beside tables such as {tables[0].name}: {named(unknown)}. "
                "To leave them out, name the tables with a glob."
            )
        for file in sorted({*tables} - self._inspected) if self.layout != "chat" else ():
            _warn_if_blank(shards[file])
        self._inspected.update(tables)
        return list(shards.values())

    def column_names(self, cache: Path) -> list[str]:
        for file in self.files("train" if self.valid is None else "valid"):  # which every command reads
            if file_options(self, file).format != "txt" and (names := self._shard(file, 0, cache).column_names()):
                return names
        return []

    def _shard(self, file: Path, number: int, cache: Path) -> Shard:
        options, columns, group = file_options(self, file), self.columns, number if self.holdout_from == "each" else 0
        identify = partial(_identify, file, asdict(options), columns, cache)
        return Shard(file, identify, partial(read_rows, file, options), columns, group, file.stat().st_size)

    def _require_columns(self, plain: list[Path]) -> None:
        """A table under an unknown suffix must not be read as plain text while its column goes unnoticed."""
        documents = self.layout in ("packed", "rows")
        if not plain or (documents and self.column is None):
            return
        options = " and ".join(f"data.{option}" for option in self.columns.names)
        lack = "holds no chats. Leave it out" if self.layout == "chat" else f"has no columns. Set {options} to null"
        require(
            documents and self.format is None and has_tables(_listed(self.train) + _listed(self.valid)),
            f"{plain[0]} is read as plain text, which {lack}, or name its format with data.format=jsonl, csv, tsv or "
            "parquet.",
        )

    def _without_validation(self, files: dict[Path, int]) -> dict[Path, int]:
        """A copy of a validation file, compressed or not, counts as that file."""
        digest, held = lru_cache(None)(content_digest), list(self.files("valid"))
        starts = {digest(file, False) for file in held}

        def is_held(file: Path) -> bool:
            alike = held if file.stat().st_size and digest(file, False) in starts else []
            return any(map(file.samefile, alike)) or any(digest(file, True) == digest(one, True) for one in alike)

        return {file: number for file, number in files.items() if not is_held(file)}
