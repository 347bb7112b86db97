"""The latent cache: a split's targets, encoded once and memory-mapped.

Format 1 is a folder, named by a key over the tokens and the encoder. `latents.f16` holds [rows, seq_len, dim] float16.
It is filled chunk by chunk, and `done/N` appears only after chunk N is on disk. Ranks claim chunks through file locks,
so any number of them can share the work or pick it up later, without a collective that could time out.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import torch
from tqdm.auto import tqdm

from ccdd.common.locks import LockHeld, file_lock
from ccdd.common.storage import fingerprint
from ccdd.data.store import Split
from ccdd.encoders.contextual import ContextualEncoder

FORMAT = 1
MIN_CHUNK_TOKENS = 2**16
MAX_CHUNKS = 4096
PASS_TOKENS = {"cuda": 2**15, "cpu": 2**11}
HEADROOM = 0.9  # the share of the free disk that the cache may take


class LatentCache:
    def __init__(self, root: Path, split: Split, encoder: ContextualEncoder, bf16: bool = False) -> None:
        """`bf16` says whether the encoder will run in bfloat16, as it does on a GPU that has it."""
        self.split, self.encoder = split, encoder
        self.shape = (len(split), split.seq_len, encoder.dim)
        self.row_bytes = 2 * split.seq_len * encoder.dim
        self.size = len(split) * self.row_bytes
        self.chunk_rows = max(MIN_CHUNK_TOKENS // split.seq_len, len(split) // MAX_CHUNKS, 1)
        self.chunks = range(-(-len(split) // self.chunk_rows))
        self.folder = root / "latents" / fingerprint(FORMAT, split.key, encoder.key, bf16, self.chunk_rows)
        self.file, self.done = self.folder / "latents.f16", self.folder / "done"

    def _is_whole(self) -> bool:
        return self.file.exists() and self.file.stat().st_size == self.size

    def missing(self) -> list[int]:
        finished = set(os.listdir(self.done)) if self._is_whole() and self.done.is_dir() else set()
        return [chunk for chunk in self.chunks if str(chunk) not in finished]

    def free_bytes(self) -> int:
        return shutil.disk_usage(next(folder for folder in self.file.parents if folder.exists())).free

    def fits(self) -> bool:
        return min(self.size, len(self.missing()) * self.chunk_rows * self.row_bytes) <= HEADROOM * self.free_bytes()

    def fill(self, device: torch.device, progress: bool = True) -> np.ndarray:
        """Encode what is missing, wait for what other ranks hold, and return the map."""
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        with file_lock(self.folder / "locks" / "file"):
            if not self._is_whole():
                shutil.rmtree(self.done, ignore_errors=True)
                with self.file.open("wb") as file:
                    file.truncate(self.size)
            self.done.mkdir(exist_ok=True)
        for wait in (False, True):  # first the chunks that nobody holds
            missing = self.missing()
            for chunk in tqdm(missing, "Encoding latents", unit="chunk", disable=not (progress and missing)):
                try:
                    with file_lock(self.folder / "locks" / str(chunk), wait=wait, wait_for_expiry=False):
                        if not (self.done / str(chunk)).exists():
                            self._encode(chunk, device)
                except LockHeld:
                    continue
        return np.memmap(self.file, np.float16, "r", shape=self.shape)

    def _encode(self, chunk: int, device: torch.device) -> None:
        rows = np.arange(chunk * self.chunk_rows, min((chunk + 1) * self.chunk_rows, len(self.split)))
        parts = self.split.batch(rows).to(device).split(max(1, PASS_TOKENS[device.type] // self.split.seq_len))
        with self.file.open("r+b") as file:
            file.seek(int(rows[0]) * self.row_bytes)
            for part in parts:
                file.write(self.encoder(part.tokens, part.attention_mask).half().cpu().numpy().tobytes())
            file.flush()
            os.fsync(file.fileno())
        (self.done / str(chunk)).touch()
