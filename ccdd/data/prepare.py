"""Tokenize a split once, and find it again. The pass saves its place as it goes, and starts from a saved one."""

import logging
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from tqdm import tqdm

from ccdd.common.errors import UserError, require
from ccdd.common.storage import fingerprint
from ccdd.data.caching import FORMAT_VERSION, locked, read_checked, remember, watching_files
from ccdd.data.corpus import Corpus, Example, Source, SplitName
from ccdd.data.loaders import mapped_ahead
from ccdd.data.packing import Packer, Passage, Row, encode, groups, passages, require_a_sequence
from ccdd.data.store import HEADER, SPAN_TYPE, SPANS, TOKENS, CheckedFile, JoinedSplit, Split, SplitWriter, write_split
from ccdd.data.tokenizers.chat import PLAIN_HEADINGS
from ccdd.data.tokenizers.tokenizer import UNSPACED_BYTES, WORDS, Tokenizer, fit_bpe, fit_chars, load_separators

logger = logging.getLogger(__name__)

FITTING_CHARACTERS = 10_000_000
PART = 4096  # the trainer's time grows with the square of the longest run without a space
MOST_WORKERS = 16  # beyond this, the one thread that reads and packs is the limit
ROUND_TRIP_CHARACTERS = 2_000  # checked in each group of passages whose number is a power of two
SAVE_SECONDS = 30.0  # the most work that a kill loses
PACKER_STATE = ("tokens", "text_bytes", "documents", "skipped", "empty", "marked", "unknown")


def _fitting_texts(corpus: Corpus, limit: int | None) -> Iterator[str]:
    """The first `limit` characters, in short parts."""
    size = 0
    for record in corpus.records():
        for text in (record.prompt or "", record.text, *(PLAIN_HEADINGS if record.chat else ())):
            for start in range(0, len(text), PART):
                part = text[start : start + PART]
                yield part
                size += len(part)
                if limit is not None and size >= limit:
                    return
    require(size, f"There is no text in {corpus.description}: it is empty. Give training data that holds text.")


@watching_files()
def load_tokenizer(
    name: str, source: Source, seq_len: int, cache: Path, vocab_size: int = 4096, revision: str | None = None
) -> Tokenizer:
    """Fit "bpe" or "chars" on the source's text, or load a hub id or folder. Only "chars" sees held-out text.

    The sources of a mixture may each give equally much, whatever their weights.
    """
    if name not in ("bpe", "chars"):
        return load_separators(name, revision).appended
    corpora = [one.tokenizer_corpus(seq_len, cache) for one in source.sources]
    if name == "chars":
        corpora += [one.corpus("valid", seq_len, cache) for one in source.sources if one.whole_documents]
    limit = FITTING_CHARACTERS // len(corpora) if name == "bpe" else FITTING_CHARACTERS if source.streaming else None

    def fit() -> dict[str, Any]:
        texts = chain(*(_fitting_texts(corpus, limit) for corpus in corpora))
        state = (fit_bpe(texts, vocab_size) if name == "bpe" else fit_chars(texts)).state()
        return {key: value for key, value in state.items() if key != "template"}

    key = [name, [corpus.identity for corpus in corpora], vocab_size, limit, WORDS, UNSPACED_BYTES]
    return Tokenizer.from_state(remember(cache / "tokenizers", key, fit))


def prepare(
    source: Source, split: SplitName, tokenizer: Tokenizer, seq_len: int, cache: Path, workers: int | None = None
) -> Split:
    """The split in rows of `seq_len`, from the cache if it is there. Any number of processes may call this at once."""
    require(seq_len >= 1, f"seq_len is {seq_len}. Set it to 1 or more.")
    parts: list[Split] = [PreparedSplit(one, split, tokenizer, seq_len, cache, workers) for one in source.sources]
    return parts[0] if len(parts) == 1 else JoinedSplit(parts)


class PreparedSplit(Split):
    """Memory-mapped rows, with all that they were made from: a read that meets damage makes them again."""

    @watching_files()
    def __init__(
        self, source: Source, split: SplitName, tokenizer: Tokenizer, seq_len: int, cache: Path, workers: int | None
    ) -> None:
        self.source, self.split, self.tokenizer, self.seq_len, self.cache = source, split, tokenizer, seq_len, cache
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.workers = workers or min(cores, MOST_WORKERS)
        corpus, self.folder = self._find()
        header, where = self._open_or_build(corpus, np.arange(0)), corpus.description
        # Names stay out of the cache, which the same text shares under any path.
        info = {"source": where, "split": split, "tokenizer": tokenizer.name, **header["info"], **corpus.notes}
        super().__init__(header["key"], info)
        if (language := source.language(seq_len)) is not None:
            info["true_nats"] = info["documents"] * language.nats
        if split == "train" and source.layout == "packed":
            require_a_sequence(where, info["tokens"], seq_len)
        if info["skipped"]:
            kind = {"chat": "replies", "pairs": "pairs"}.get(source.layout, "documents")
            logger.warning(f"Skipped {info['skipped']} {kind} of {where} that exceed seq_len={seq_len}")
        if marked := info.get("marked_replies"):
            logger.warning(f"{marked} of the replies in {where} are marked as not to be learnt, and are not.")
        if empty := info.get("empty_replies"):
            logger.warning("Skipped %d empty %s in %s", empty, "reply" if empty == 1 else "replies", where)
        if info["documents"] == info.get("document_limit"):
            logger.warning("Validation stops at data.streaming_valid_documents=%d documents", info["documents"])

    @watching_files()
    def read_examples(self) -> list[Example]:
        """Where rows are made from whole records. The packer says which passages gave a row."""
        corpus, tokenizer, packer = self._find_again(), self.tokenizer, self._packer()
        if not corpus.shard_readers or self.source.layout == "packed":
            return []
        records = (record for read in corpus.shard_readers for record in read(with_columns=True))
        parts = list(passages(records, tokenizer, packer.whole))
        encoded = (item for group in groups(parts) for item in encode(group, tokenizer))
        gave_row = remember(self.cache / "rows", self.folder.name, lambda: [len(packer.add(item)) for item in encoded])
        return [passage.example() for passage in compress(parts, gave_row)]

    def read(self, file: str, rows: np.ndarray) -> np.ndarray:
        while (found := self._files[file].read(rows)) is None:
            with watching_files():
                require(
                    self._open_or_build(self._find_again(), rows)["key"] == self.key,
                    f"The prepared text in {self.folder} was damaged, and preparing it again gave other tokens.\n"
                    "Check that the source gives the same text each time, then repeat the command.",
                )
        return found

    def _find(self) -> tuple[Corpus, Path]:
        """The text, and its place in the cache."""
        source, tokenizer = self.source, self.tokenizer
        corpus = source.corpus(self.split, self.seq_len, self.cache)
        layout = [source.layout, tokenizer.template] if source.layout == "chat" else source.layout
        made_by = tokenizer.rules_fingerprint, self.seq_len, layout, self._packer().skip_overlong
        return corpus, self.cache / "splits" / fingerprint(FORMAT_VERSION, corpus.identity, *made_by)

    def _find_again(self) -> Corpus:
        corpus, folder = self._find()
        require(
            folder == self.folder,
            f"{corpus.description} has to be read again, but has changed since it was prepared in {self.folder}.\n"
            "Restore that text, then repeat the command.",
        )
        return corpus

    def _open(self, needed: np.ndarray) -> dict[str, Any] | None:
        """The header, if the folder holds a whole split in which the `needed` rows are intact."""
        if (header := read_checked(self.folder / HEADER)) is None:
            return None
        rows, forms = header["rows"], {TOKENS: (header["dtype"], self.seq_len), SPANS: (SPAN_TYPE, 3)}
        files = {name: CheckedFile(self.folder / name, kind, (rows, size)) for name, (kind, size) in forms.items()}
        if any(file.read(needed[needed < rows]) is None for file in files.values()):
            return None
        self._files: dict[str, CheckedFile] = files
        return header

    def _open_or_build(self, corpus: Corpus, needed: np.ndarray) -> dict[str, Any]:
        if header := self._open(needed):
            return header
        with locked(self.folder):
            if not self._open(needed):
                if (self.folder / HEADER).exists():
                    logger.warning("The prepared text in %s is damaged, so it is prepared again.", self.folder)
                with write_split(self.folder, self.tokenizer, self.seq_len) as writer:
                    writer.finish(self._write(writer, corpus))
            if header := self._open(needed):
                return header
        raise UserError(f"Cannot read back the prepared text in {self.folder}. Set cache_dir to another disk.")

    def _packer(self) -> Packer:
        layout, skips = self.source.layout, self.source.overlong == "skip"
        return Packer(layout, self.tokenizer, self.seq_len, skips and layout != "packed", self.source.whole_documents)

    def _write(self, writer: SplitWriter, corpus: Corpus) -> dict[str, Any]:
        """Returns what results record of the rows, beside the writer's counts."""
        if (ready := self.source.ready_rows(self.split, self.tokenizer, self.seq_len)) is None:
            return tokenize(writer, corpus, self.split, self._packer(), self.workers)
        info = {"layout": "pairs", "end_of_text": "none", "skipped": 0, "unknown_tokens": 0, "lossless": True}
        for part in ready:
            writer.write(part.tokens, part.spans)
            info |= {"clue_ids": part.clue_ids, "documents": writer.counts["rows"]}
        return info


def tokenize(writer: SplitWriter, corpus: Corpus, split: SplitName, packer: Packer, workers: int) -> dict[str, Any]:
    """Write the corpus, and return its summary. The result does not depend on any interruption."""
    tokenizer, seq_len, where = packer.tokenizer, packer.seq_len, corpus.description
    state = writer.state or {"place": [0, 0], "groups": 0, "lossless": True, "packer": {}}
    if writer.state:
        logger.info(f"Going on with {where} after the {writer.counts['tokens']:,} tokens that are prepared.")
    vars(packer).update(state["packer"])
    reached, lossless, saved_at = state["place"], state["lossless"], time.monotonic()

    def remaining() -> Iterator[Passage]:
        """A place is a shard and a number of its passages. That shard is skimmed up to there."""
        nonlocal reached
        for shard, read in islice(enumerate(corpus.shard_readers or [corpus.records]), state["place"][0], None):
            for count, passage in enumerate(passages(read(), tokenizer, packer.whole), 1):
                if (reached := [shard, count]) > state["place"]:
                    yield passage

    def write(rows: list[Row]) -> None:
        writer.write([row.tokens for row in rows], [row[1:] for row in rows])
        bar.update(len(rows) * seq_len)

    shown: dict[str, Any] = {"unit": " tokens", "unit_scale": True, "delay": 0.5, "mininterval": 0.5}
    with (
        tqdm(desc=f"Tokenizing {split}", initial=writer.counts["rows"] * seq_len, **shown) as bar,
        patch.dict(os.environ, TOKENIZERS_PARALLELISM="false"),  # the size of that library's pool cannot be changed
        ThreadPoolExecutor(workers) as pool,
    ):
        tokenizer.encode("")  # builds the encoder before the threads race to
        placed = ((group, reached) for group in groups(remaining()))  # which takes no passage beyond its group
        encoded = mapped_ahead(pool, lambda item: (encode(item[0], tokenizer), item[1]), placed, 2 * workers)
        for number, (group, place) in enumerate(encoded, state["groups"] + 1):
            if lossless and number.bit_count() == 1:
                texts = (item.text[:ROUND_TRIP_CHARACTERS] for item in group[:: max(1, len(group) // 8)])
                lossless = all(tokenizer.decode(tokenizer.encode(text)) == text for text in texts)
            write([row for item in group for row in packer.add(item)])
            if time.monotonic() - saved_at >= SAVE_SECONDS:
                packed = {name: getattr(packer, name) for name in PACKER_STATE}
                writer.save({"place": place, "groups": number, "lossless": lossless, "packer": packed})
                saved_at = time.monotonic()
        write(packer.finish())
    return packer.summary(writer.counts["rows"], split, where) | {"lossless": lossless and not packer.unknown}
