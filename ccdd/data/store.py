"""A tokenized split on disk: `tokens.bin` [N, L], `rows.bin` [N, 3] and `split.json`."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from ccdd.common.storage import fingerprint, write_text
from ccdd.data.batch import Batch
from ccdd.data.caching import FORMAT_VERSION, read_json
from ccdd.data.packing import Row
from ccdd.data.tokenizers.tokenizer import Tokenizer

SPAN_TYPE = np.dtype("<i4")


def make_batch(tokens: np.ndarray, spans: np.ndarray, index: np.ndarray) -> Batch:
    """tokens [B, L]; spans [B, 3]: first scored position, first padded position and bytes of text; index [B]."""
    places = np.arange(tokens.shape[1])
    real = places < spans[:, 1:2]
    return Batch(
        tokens=torch.from_numpy(np.array(tokens, dtype=np.int64)),
        real=torch.from_numpy(real),
        scored=torch.from_numpy(real & (places >= spans[:, :1])),
        index=torch.from_numpy(np.array(index, dtype=np.int64)),
        text_bytes=torch.from_numpy(np.array(spans[:, 2], dtype=np.int64)),
        padded=not real.all(),
    )


class Split:
    """Memory-mapped rows of `seq_len` tokens. `key` is a hash of the rows and the vocabulary."""

    def __init__(self, folder: Path, header: dict[str, Any]) -> None:
        self.folder = folder
        self.key: str = header["key"]
        self.seq_len: int = header["seq_len"]
        self.info: dict[str, Any] = header["info"]
        self.tokens = _map(folder / "tokens.bin", np.dtype(header["dtype"]), (header["rows"], self.seq_len))
        self.spans = _map(folder / "rows.bin", SPAN_TYPE, (header["rows"], 3))

    @classmethod
    def open(cls, folder: Path) -> "Split | None":
        """None unless the folder holds a whole split of this format."""
        header = read_json(folder / "split.json")
        try:
            return cls(folder, header) if header["format"] == FORMAT_VERSION else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def __len__(self) -> int:
        return len(self.tokens)

    def batch(self, rows: np.ndarray) -> Batch:
        rows = np.asarray(rows, dtype=np.int64)
        return make_batch(self.tokens[rows], self.spans[rows], rows)


def _map(path: Path, dtype: np.dtype, shape: tuple[int, int]) -> np.ndarray:
    if path.stat().st_size != shape[0] * shape[1] * dtype.itemsize:
        raise ValueError(f"{path} has the wrong size")
    return np.memmap(path, dtype=dtype, mode="r", shape=shape)


class SplitWriter:
    """Appends rows and counts them. Fill `info` before the writer closes."""

    def __init__(self, token_file: IO[bytes], span_file: IO[bytes], tokenizer: Tokenizer) -> None:
        self.files = (token_file, span_file)
        self.hashes = (hashlib.sha256(), hashlib.sha256())
        self.dtype = np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<i4")
        self.rows = self.scored = self.text_bytes = 0
        self.info: dict[str, Any] = {}

    def write(self, rows: list[Row]) -> None:
        tokens = np.array([row.tokens for row in rows], dtype=self.dtype)
        spans = np.array([row[1:] for row in rows], dtype=SPAN_TYPE)
        for array, file, digest in zip((tokens, spans), self.files, self.hashes, strict=True):
            content = array.tobytes()
            file.write(content)
            digest.update(content)
        self.rows += len(rows)
        self.scored += sum(row.end - row.start for row in rows)
        self.text_bytes += sum(row.text_bytes for row in rows)


@contextmanager
def write_split(folder: Path, tokenizer: Tokenizer, seq_len: int) -> Iterator[SplitWriter]:
    """Build a split beside `folder`, and move it there once it is whole. The caller holds the folder's lock."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        with (partial / "tokens.bin").open("wb") as token_file, (partial / "rows.bin").open("wb") as span_file:
            writer = SplitWriter(token_file, span_file, tokenizer)
            yield writer
            for file in writer.files:
                file.flush()
                os.fsync(file.fileno())
        header = {
            "format": FORMAT_VERSION,
            "key": fingerprint([digest.hexdigest() for digest in writer.hashes], tokenizer.fingerprint, seq_len),
            "rows": writer.rows,
            "seq_len": seq_len,
            "dtype": writer.dtype.str,
            "info": writer.info,
        }
        write_text(partial / "split.json", json.dumps(header, indent=2))
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
