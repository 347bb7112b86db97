"""A tokenized split on disk: `tokens.bin` [N, L], `rows.bin` [N, 3], their checksums and `split.json`."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ccdd.common.storage import atomic_write, fingerprint
from ccdd.data.batch import Batch
from ccdd.data.caching import read_json
from ccdd.data.checksums import CheckedFile, DamagedCache, MappedFile, row_checksums
from ccdd.data.tokenizers.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

FORMAT = 2  # format 1 has the same rows, without checksums
HEADER, TOKENS, SPANS = "split.json", "tokens.bin", "rows.bin"
SPAN_TYPE = np.dtype("<i4")
BLOCK_TOKENS = 2**22  # read at once by a pass over a whole split
MOST_BYTES_HASHED_AT_EACH_START = 2**30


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


def split_key(digests: list[str], tokenizer: Tokenizer, seq_len: int) -> str:
    """`digests` are the SHA-256 of the tokens' file and of the spans' file."""
    return fingerprint(digests, tokenizer.fingerprint, seq_len)


class Split:
    """Memory-mapped rows of `seq_len` tokens. `key` is a hash of the rows and the vocabulary.

    A read that meets damage calls `repair` with the rows that it wanted, and goes on with the split that this returns.
    """

    def __init__(self, folder: Path, header: dict[str, Any], file_type: type[MappedFile] = CheckedFile) -> None:
        self.folder = folder
        self.key: str = header["key"]
        self.seq_len: int = header["seq_len"]
        self.info: dict[str, Any] = header["info"]
        self.repair: Callable[[np.ndarray], Split] | None = None
        self._files = {
            TOKENS: file_type(folder / TOKENS, np.dtype(header["dtype"]), (header["rows"], self.seq_len)),
            SPANS: file_type(folder / SPANS, SPAN_TYPE, (header["rows"], 3)),
        }
        self.nbytes: int = self._files[TOKENS].array.nbytes

    @classmethod
    def open(cls, folder: Path, tokenizer: Tokenizer) -> "Split | None":
        """None unless the folder holds a whole split."""
        header = read_json(folder / HEADER)
        try:
            if header["format"] == 1 and "checksum" not in header:
                return cls._open_format_1(folder, header, tokenizer)
            intact = header.pop("checksum") == fingerprint(header)
            return cls(folder, header) if intact and header["format"] == FORMAT else None
        except (OSError, ValueError, KeyError, TypeError, DamagedCache):
            return None

    @classmethod
    def _open_format_1(cls, folder: Path, header: dict[str, Any], tokenizer: Tokenizer) -> "Split | None":
        """Its key is a hash of its rows, so one pass can verify them and leave checksums for all later reads."""
        unchecked = cls(folder, header, MappedFile)
        paths = [(folder / name).with_suffix(".crc") for name in (TOKENS, SPANS)]
        if all(map(Path.exists, paths)):
            return cls(folder, header)
        try:
            with ExitStack() as stack:
                files = [stack.enter_context(atomic_write(path)) for path in paths]
                logger.info("Adding checksums to the prepared text in %s", folder)
                unchecked._verify_key(tokenizer, [file.write for file in files])
            return cls(folder, header)
        except OSError as error:  # a cache that is read-only or full
            if unchecked.nbytes <= MOST_BYTES_HASHED_AT_EACH_START:
                unchecked._verify_key(tokenizer)
            else:
                logger.warning("Cannot add checksums to %s (%s), so damage would go unnoticed", folder, error.strerror)
            return unchecked

    def _verify_key(self, tokenizer: Tokenizer, write_checksums: list[Callable[[bytes], int]] | None = None) -> None:
        hashes = [hashlib.sha256(), hashlib.sha256()]
        for numbers in self._blocks():
            for place, file in enumerate(self._files.values()):
                rows = file[numbers]
                hashes[place].update(rows.tobytes())
                if write_checksums:
                    write_checksums[place](row_checksums(rows, numbers.tolist()).tobytes())
        if split_key([digest.hexdigest() for digest in hashes], tokenizer, self.seq_len) != self.key:
            raise DamagedCache(self.folder / TOKENS)

    def __len__(self) -> int:
        return len(self._files[TOKENS].array)

    def batch(self, rows: np.ndarray) -> Batch:
        rows = np.asarray(rows, dtype=np.int64)
        batch = make_batch(self._read(TOKENS, rows), self._read(SPANS, rows), rows)
        if clue_ids := self.info.get("clue_ids"):  # a span's start then only counts the tokens that are not scored
            batch.scored = batch.tokens >= clue_ids
        batch.prompts_apart = self.prompts_apart
        return batch

    @property
    def prompts_apart(self) -> bool:
        return bool(self.info.get("prompts_apart"))

    def read_spans(self, rows: np.ndarray) -> np.ndarray:
        """[B, 3], as `make_batch` takes them."""
        return self._read(SPANS, rows)

    @cached_property
    def tokens(self) -> np.ndarray:
        """[N, L]. The first use verifies every row, so take `batch` for a few rows of a large split."""
        return self._whole(TOKENS)

    @cached_property
    def spans(self) -> np.ndarray:
        """[N, 3]. The first use verifies every row, so take `read_spans` for a few rows of a large split."""
        return self._whole(SPANS)

    def _whole(self, name: str) -> np.ndarray:
        for numbers in self._blocks():
            self._read(name, numbers)
        return self._files[name].array

    def _blocks(self) -> Iterator[np.ndarray]:
        size = max(1, BLOCK_TOKENS // self.seq_len)
        return (np.arange(start, min(start + size, len(self))) for start in range(0, len(self), size))

    def _read(self, name: str, rows: np.ndarray) -> np.ndarray:
        try:
            return self._files[name][rows]
        except DamagedCache:
            if self.repair is None:
                raise
        self._files = self.repair(rows)._files
        return self._files[name][rows]
