"""The latent cache: a split's targets, encoded once and memory-mapped.

It is a folder, named by a key over the tokens and the encoder. `latents.f16` holds [rows, seq_len, dim] float16, and
`latents.crc` each row's checksum. It is filled chunk by chunk, and a chunk is done once its last row passes the check.
Ranks claim chunks through file locks, so any number of them can share the work or pick it up later, without a
collective that could time out.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np
import torch
from tqdm.auto import tqdm

from ccdd.common.errors import UserError, warn_once
from ccdd.common.locks import LockHeld, file_lock
from ccdd.common.storage import fingerprint
from ccdd.data.store import CheckedFile, Split, row_checksums
from ccdd.encoders.base import Encoder, targets

FORMAT = 3  # part of the key
MIN_CHUNK_TOKENS = 2**16
MAX_CHUNKS = 4096
PASS_TOKENS = {"cuda": 2**15, "cpu": 2**11}


class LatentCache:
    def __init__(self, root: Path, split: Split, encoder: Encoder, bf16: bool = False) -> None:
        """`bf16` says whether the encoder will run in bfloat16, as it does on a GPU that has it."""
        self.split, self.encoder = split, encoder
        self.row_bytes = 2 * split.seq_len * encoder.dim
        self.size = len(split) * self.row_bytes
        self.chunk_rows = max(MIN_CHUNK_TOKENS // split.seq_len, len(split) // MAX_CHUNKS, 1)
        self.chunks = range(-(-len(split) // self.chunk_rows))
        key = fingerprint(FORMAT, split.key, split.prompts_apart, encoder.key, bf16, self.chunk_rows)
        self.folder = root / "latents" / key
        self.file = CheckedFile(self.folder / "latents.f16", "<f2", (len(split), split.seq_len, encoder.dim))

    def _rows_of(self, chunk: int) -> np.ndarray:
        return np.arange(chunk * self.chunk_rows, min((chunk + 1) * self.chunk_rows, len(self.split)))

    def missing(self) -> list[int]:
        return [chunk for chunk in self.chunks if self.file.read(self._rows_of(chunk)[-1:]) is None]

    def missing_bytes(self) -> int:
        return min(self.size, len(self.missing()) * self.chunk_rows * self.row_bytes)

    def fill(self, device: torch.device, progress: bool = True) -> Self:
        """Encode what is missing, and wait for what other ranks hold."""
        self.device = device
        self.encoder.to(device)  # Lightning sets up the data before the module, which would move it
        for wait in (False, True):  # first the chunks that nobody holds
            missing = self.missing()
            counts = {"total": len(self.chunks), "initial": len(self.chunks) - len(missing), "unit": "chunk"}
            for chunk in tqdm(missing, "Encoding latents", disable=not (progress and missing), **counts):
                with suppress(LockHeld):
                    self._complete(chunk, self._rows_of(chunk)[-1:], wait)
        return self

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """[B, L, dim] float16. A damaged chunk is encoded again."""
        if (latents := self.file.read(rows)) is None:
            warn_once(f"Part of the latent cache in {self.folder} is damaged, so it is encoded again.")
            for chunk in np.unique(rows // self.chunk_rows).tolist():
                self._complete(chunk, rows[rows // self.chunk_rows == chunk])
            if (latents := self.file.read(rows)) is None:
                raise UserError(f"Cannot read back the latents in {self.folder}. Set cache_dir to another disk.")
        return latents

    def _complete(self, chunk: int, needed: np.ndarray, wait: bool = True) -> None:
        """Encode a chunk, unless its `needed` rows are intact once it is this process's turn."""
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        with file_lock(self.folder / "locks" / str(chunk), wait=wait, wait_for_expiry=False):
            for path, dtype, shape in self.file.files:
                with path.open("ab") as file:
                    file.truncate(np.dtype(dtype).itemsize * int(np.prod(shape)))
            if self.file.read(needed) is None:
                self._encode(chunk)

    def _encode(self, chunk: int) -> None:
        rows, per_pass = self._rows_of(chunk), max(1, PASS_TOKENS[self.device.type] // self.split.seq_len)
        parts = self.split.batch(rows).to(self.device).split(per_pass)
        latents = torch.cat([targets(self.encoder, part).half().cpu() for part in parts]).numpy()
        for (path, *_), array in zip(self.file.files, (latents, row_checksums(latents, rows.tolist())), strict=True):
            # One writer at a time, since NFS sends whole pages, and chunks share them.
            with file_lock(path.with_suffix(".lock")), path.open("r+b") as file:
                file.seek(int(rows[0]) * array[0].nbytes)
                file.write(array.tobytes())
                file.flush()
                os.fsync(file.fileno())
