"""Tokenize a split once, and find it again."""

import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ccdd.common.errors import UserError, require
from ccdd.common.storage import fingerprint
from ccdd.data.caching import FORMAT_VERSION, locked, remember
from ccdd.data.corpus import Corpus, Record, Source, SplitName
from ccdd.data.packing import END_OF_TEXT, Encoded, Packer, encode, groups, passages
from ccdd.data.store import Split, write_split
from ccdd.data.tokenizers.fitting import FITTING_CHARACTERS, fit_bpe, fit_chars, fitting_texts
from ccdd.data.tokenizers.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

MOST_WORKERS = 16  # beyond this, the one thread that reads and packs is the limit
ROUND_TRIP_CHARACTERS = 2_000  # checked in each group of passages whose number is a power of two


def load_tokenizer(
    name: str, source: Source, seq_len: int, cache: Path, vocab_size: int = 4096, revision: str | None = None
) -> Tokenizer:
    """Fit "bpe" or "chars" on the source's training text, or load a hub id or folder."""
    if name not in ("bpe", "chars"):
        return Tokenizer.from_pretrained(name, revision)
    corpus = source.tokenizer_corpus(seq_len, cache)
    limit = FITTING_CHARACTERS if name == "bpe" or source.streaming else None

    def fit() -> dict[str, Any]:
        texts = fitting_texts(corpus.records(), corpus.description, limit)
        return (fit_bpe(texts, vocab_size) if name == "bpe" else fit_chars(texts)).state()

    return Tokenizer.from_state(remember(cache / "tokenizers", [name, corpus.identity, vocab_size, limit], fit))


def prepare(
    source: Source, split: SplitName, tokenizer: Tokenizer, seq_len: int, cache: Path, workers: int | None = None
) -> Split:
    """The split in rows of `seq_len`, from the cache if it is there. Any number of processes may call this at once."""
    require(seq_len >= 1, f"seq_len is {seq_len}. Set it to 1 or more.")
    require(workers is None or workers >= 1, f"The number of workers is {workers}. Set it to 1 or more.")
    corpus = source.corpus(split, seq_len, cache)
    key = fingerprint(
        FORMAT_VERSION, corpus.identity, tokenizer.rules_fingerprint, seq_len, source.layout, source.skips_overlong
    )
    folder = cache / "splits" / key
    if (prepared := Split.open(folder)) is None:
        with locked(folder):
            if (prepared := Split.open(folder)) is None:
                _build(folder, source, corpus, split, tokenizer, seq_len, workers or _default_workers())
                prepared = Split.open(folder)
    if prepared is None:
        raise UserError(f"Cannot read back the prepared text in {folder}. Set cache_dir to another disk.")

    # Names stay out of the cache, which the same text shares under any path.
    info = prepared.info
    prepared.info = {"source": corpus.description, "split": split, "tokenizer": tokenizer.name, **info, **corpus.notes}
    if (language := source.language(seq_len)) is not None:
        prepared.info["true_nats"] = info["documents"] * language.nats
    require(
        split == "valid" or source.layout != "packed" or info["tokens"] >= seq_len,
        f"The training text in {corpus.description} has {info['tokens']} tokens, which is shorter than one sequence "
        f"(seq_len={seq_len}). Add text or lower seq_len.",
    )
    if info["skipped"]:
        logger.warning("Skipped %d pairs of %s that exceed seq_len=%d", info["skipped"], corpus.description, seq_len)
    if info["documents"] == corpus.notes.get("document_limit"):
        logger.warning("Validation stops at data.streaming_valid_documents=%d documents", info["documents"])
    return prepared


def _build(
    folder: Path, source: Source, corpus: Corpus, split: SplitName, tokenizer: Tokenizer, seq_len: int, workers: int
) -> None:
    packer = Packer(source.layout, tokenizer, seq_len, source.skips_overlong)
    lossless = True
    with (
        write_split(folder, tokenizer, seq_len) as writer,
        tqdm(desc=f"Tokenizing {split}", unit=" tokens", unit_scale=True, delay=0.5, mininterval=0.5) as progress,
        _threads(workers) as pool,
    ):
        for number, group in enumerate(_encode_ahead(corpus.records(), tokenizer, pool, workers), 1):
            if lossless and number.bit_count() == 1:
                lossless = _round_trips(group, tokenizer)
            rows = [row for item in group for row in packer.add(item)]
            writer.write(rows)
            progress.update(len(rows) * seq_len)
        writer.write(packer.finish())
        require(
            writer.rows or not packer.skipped,
            f"None of the {packer.skipped} pairs in {corpus.description} fits seq_len={seq_len}. Raise seq_len.",
        )
        require(writer.rows, f"The {split} split is empty: there is no text in {corpus.description}. Give it some.")
        writer.info = {
            "layout": source.layout,
            "end_of_text": END_OF_TEXT[source.layout],
            "seq_len": seq_len,
            "rows": writer.rows,
            "documents": packer.documents,
            "skipped": packer.skipped,
            "tokens": writer.scored,
            "bytes": writer.text_bytes,
            "unknown_tokens": packer.unknown,
            "lossless": lossless and not packer.unknown,
        }


def _round_trips(group: list[Encoded], tokenizer: Tokenizer) -> bool:
    texts = (item.passage.text[:ROUND_TRIP_CHARACTERS] for item in group[:: max(1, len(group) // 8)])
    return all(tokenizer.decode(tokenizer.encode(text)) == text for text in texts)


def _encode_ahead(
    records: Iterable[Record], tokenizer: Tokenizer, pool: ThreadPoolExecutor, workers: int
) -> Iterator[list[Encoded]]:
    """Encoded groups in their order, with a bounded number in flight."""
    tokenizer.encode("")  # builds the encoder before the threads race to
    pending: deque[Future[list[Encoded]]] = deque()
    for group in groups(passages(records, tokenizer)):
        pending.append(pool.submit(encode, group, tokenizer))
        if len(pending) > 2 * workers:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


@contextmanager
def _threads(workers: int) -> Iterator[ThreadPoolExecutor]:
    """A pool of our own. The tokenizers library's, whose size cannot be changed, is off meanwhile."""
    before = os.environ.get("TOKENIZERS_PARALLELISM")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    try:
        with ThreadPoolExecutor(workers) as pool:
            yield pool
    finally:
        if before is None:
            del os.environ["TOKENIZERS_PARALLELISM"]
        else:
            os.environ["TOKENIZERS_PARALLELISM"] = before


def _default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MOST_WORKERS)
