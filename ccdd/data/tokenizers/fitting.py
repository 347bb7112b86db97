"""Tokenizers fitted on the training text, which need no download."""

from collections.abc import Iterable, Iterator

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from ccdd.common.errors import require
from ccdd.data.corpus import Record
from ccdd.data.tokenizers.chat import PLAIN_HEADINGS
from ccdd.data.tokenizers.tokenizer import Tokenizer

FITTING_CHARACTERS = 10_000_000
UNSPACED_BYTES = 3_000_000  # in text without spaces hardly a word repeats, and the trainer takes 100 bytes for each
SPECIAL_IDS = 2  # mask and end-of-text
SMALLEST_BPE = 256 + SPECIAL_IDS
PART = 4096  # the trainer's time grows with the square of the longest run without a space
# What merges never cross. It splits as GPT-2 does, except that a word goes on through combining marks (the vowels of
# Indic scripts, Thai and Arabic) and zero-width joiners.
WORDS = r"'(?:[stmd]|re|ve|ll)| ?\p{L}[\p{L}\p{M}\x{200C}\x{200D}]*| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def fitting_texts(records: Iterable[Record], description: str, limit: int | None) -> Iterator[str]:
    """The first `limit` characters, in short parts."""
    size = 0
    for record in records:
        for text in (record.prompt or "", record.text, *(PLAIN_HEADINGS if record.chat else ())):
            for start in range(0, len(text), PART):
                part = text[start : start + PART]
                yield part
                size += len(part)
                if limit is not None and size >= limit:
                    return
    require(size, f"There is no text in {description}: it is empty. Give training data that holds text.")


def _within_memory(texts: Iterable[str]) -> Iterator[str]:
    """Without whatever exceeds `UNSPACED_BYTES` of the texts that have less than one space in 30 characters."""
    unspaced = 0
    for text in texts:
        if 30 * text.count(" ") >= len(text) or (unspaced := unspaced + len(text.encode())) <= UNSPACED_BYTES:
            yield text


def fit_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Byte-level, so that it reads any text without loss. A small corpus may give fewer than `vocab_size` ids."""
    require(
        vocab_size >= SMALLEST_BPE,
        f"The 'bpe' tokenizer needs an id for each byte, so vocab_size={vocab_size} is too small. "
        f"Set it to {SMALLEST_BPE} or more.",
    )
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - SPECIAL_IDS,
        min_frequency=2,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(list(_within_memory(texts)), trainer)
    return Tokenizer(backend, "bpe")


def fit_chars(texts: Iterable[str]) -> Tokenizer:
    seen: set[str] = set()
    for text in texts:
        seen.update(text)
    backend = tokenizers.Tokenizer(models.BPE({character: i for i, character in enumerate(sorted(seen))}, []))
    backend.decoder = decoders.Fuse()
    return Tokenizer(backend, "chars", closed=True)
