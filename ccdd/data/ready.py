"""Writes a split from rows that their source has already made into tokens."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ccdd.data.corpus import ReadyRows
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.data.writer import write_split


def write_ready(folder: Path, parts: Iterable[ReadyRows], tokenizer: Tokenizer, seq_len: int) -> None:
    """The caller holds the folder's lock."""
    with write_split(folder, tokenizer, seq_len) as writer:
        for part in parts:
            spans = np.column_stack([part.unscored, np.full_like(part.unscored, seq_len), part.text_bytes])
            writer.write_arrays(part.tokens, spans)
            writer.info["clue_ids"] = part.clue_ids
        writer.info |= {
            "layout": "pairs",
            "end_of_text": "none",
            "seq_len": seq_len,
            "rows": writer.rows,
            "documents": writer.rows,
            "skipped": 0,
            "tokens": writer.scored,
            "bytes": writer.text_bytes,
            "unknown_tokens": 0,
            "lossless": True,
        }
