"""Rows of tokens: a batch, and a split on disk as `tokens.bin` [N, L], `rows.bin` [N, 3], checksums and a header."""

import errno
import hashlib
import os
import shutil
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from io import BufferedRandom
from math import prod
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ccdd.common.errors import require
from ccdd.common.storage import fingerprint, remove_partial_files, write_text
from ccdd.data.caching import FORMAT_VERSION, read_checked, require_unchanged_files, with_checksum
from ccdd.data.corpus import Example
from ccdd.data.tokenizers.tokenizer import Tokenizer

HEADER, PROGRESS, TOKENS, SPANS = "split.json", "progress.json", "tokens.bin", "rows.bin"
FILES = (TOKENS, SPANS, "tokens.crc", "rows.crc")
SPAN_TYPE, CHECKSUM_TYPE = "<i4", "<u4"
BLOCK_TOKENS = 2**22  # read at once by a pass over a whole split
# The entries of a split's `info` that add up over the sources of a mixture.
COUNTS = (
    *("rows", "documents", "skipped", "tokens", "bytes", "unknown_tokens"),
    *("bad_records", "marked_replies", "empty_replies"),
)
ReadRows = Callable[[np.ndarray], np.ndarray]  # gives the rows with these numbers


@dataclass
class Batch:
    """One device's rows. In training, they are its whole share of one optimizer step."""

    tokens: Tensor  # [B, L] int64
    real: Tensor  # [B, L] bool: false at batch padding
    scored: Tensor  # [B, L] bool: real, and not part of a prompt
    index: Tensor  # [B] int64: the slot in the step's global batch (training), or among the scored rows (evaluation)
    text_bytes: Tensor  # [B] int64: UTF-8 bytes of the text behind the scored tokens
    padded: bool  # whether `real` is false anywhere, known without reading a device tensor
    latents: Tensor | None = None  # [B, L, latent_dim] float16, from the latent cache
    step: int = 0  # training batches before this one; under our command, optimizer steps
    step_rows: int | None = None  # rows of this step, over all devices; None is the run's batch_size
    step_scored: int = 0  # scored tokens of this step, over all devices
    step_real: int = 0  # real tokens of this step, over all devices
    position: Any = None  # plain values from which a stream continues after this step
    host: "Batch | None" = None  # on a GPU: the batch on the CPU, which can count its masks without a wait
    rows: Tensor | None = None  # [B] int64: each row's number in its split, for `Split.examples`
    prompts_apart: bool = False  # whether a prompt's latents are made without the response that follows it

    @property
    def attention_mask(self) -> Tensor | None:
        """None when nothing is padded, which lets attention take its fastest kernel."""
        return self.real if self.padded else None

    def _map(self, change: Any) -> "Batch":
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: change(value) for name, value in values.items() if isinstance(value, Tensor)})

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        moved = self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))
        return replace(moved, host=self) if moved.tokens.is_cuda and not self.tokens.is_cuda else moved

    def pin_memory(self) -> "Batch":
        return self._map(lambda tensor: tensor.pin_memory())

    def split(self, size: int) -> list["Batch"]:
        """Consecutive parts of at most `size` rows."""
        parts = [self._map(itemgetter(slice(start, start + size))) for start in range(0, len(self.tokens), size)]
        hosts = self.host.split(size) if self.host else [None] * len(parts)
        return [replace(part, host=host) for part, host in zip(parts, hosts, strict=True)]


def plain_batch(given: Any, tokenizer: Tokenizer, seq_len: int) -> Batch:
    """From what any dataloader gives: ids [B, L], `(ids,)`, or a mapping with `input_ids` and any `attention_mask`."""
    tokens, real = given, None
    if isinstance(given, Mapping):
        tokens, real = given.get("input_ids"), given.get("attention_mask")
    elif isinstance(given, list | tuple) and len(given) == 1:
        (tokens,) = given
    require(
        isinstance(tokens, Tensor) and tokens.ndim == 2 and not tokens.is_floating_point(),
        "A batch must be token ids [batch, length]: a tensor, a tuple of one, or a mapping with `input_ids`.",
    )
    require(tokens.shape[1] <= seq_len, f"A batch has {tokens.shape[1]} tokens a row. Cut them to seq_len={seq_len}.")
    real = torch.ones_like(tokens, dtype=torch.bool) if real is None else real.bool()
    require(
        real[:, 0].all() and (real[:, 1:] <= real[:, :-1]).all(),
        "A row of the attention_mask is empty, or has padding before a token. Pad on the right.",
    )
    unknown = tokens[real & ((tokens < 0) | (tokens >= tokenizer.vocab_size) | (tokens == tokenizer.mask_id))]
    require(
        not len(unknown),
        f"A batch holds the id {unknown[:1].tolist()}, but the model's ids are below {tokenizer.vocab_size}, and "
        f"{tokenizer.mask_id} is its mask. Encode with module.spec.tokenizer, or build with tokenizer.name=<yours>.",
    )
    rows = torch.arange(len(tokens))
    return Batch(tokens.long() * real, real, real, rows, torch.zeros_like(rows), padded=not real.all())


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


class Split(ABC):
    """Rows of `seq_len` tokens. `key` is a hash of the rows and the vocabulary, and `info` is what results record."""

    folder: Path  # unless it joins several sources

    def __init__(self, key: str, info: dict[str, Any], parts: Sequence["Split"] = ()) -> None:
        self.key, self.info, self._parts = key, info, parts
        self.seq_len: int = info["seq_len"]
        self.prompts_apart = bool(info.get("prompts_apart"))

    def __len__(self) -> int:
        return self.info["rows"]

    @property
    def parts(self) -> Sequence["Split"]:
        """One for each source."""
        return self._parts or [self]

    @abstractmethod
    def read(self, file: str, rows: np.ndarray) -> np.ndarray:
        """[B, L] of `TOKENS`, or [B, 3] of `SPANS`."""

    @abstractmethod
    def read_examples(self) -> list[Example]:
        """One for each row, or none at all."""

    @property
    def tokens(self) -> np.ndarray:
        """[N, L], all in memory."""
        return self.read(TOKENS, np.arange(len(self)))

    def batch(self, rows: np.ndarray) -> Batch:
        rows = np.asarray(rows, dtype=np.int64)
        batch = make_batch(self.read(TOKENS, rows), self.read(SPANS, rows), rows)
        if clue_ids := self.info.get("clue_ids"):  # a span's start then only counts the tokens that are not scored
            batch.scored = batch.tokens >= clue_ids
        batch.prompts_apart, batch.rows = self.prompts_apart, batch.index.clone()
        return batch

    def examples(self, rows: Sequence[int]) -> list[Example]:
        """Copies of what these rows were made from. The first call reads the source again."""
        known = self._examples
        return [deepcopy(known[row]) if known else Example(None, None, {}) for row in rows]

    @cached_property
    def column_names(self) -> list[str]:
        """Those that any of the examples has."""
        return sorted({name for example in self._examples for name in example.columns})

    @cached_property
    def _examples(self) -> list[Example]:
        return self.read_examples()


class JoinedSplit(Split):
    """The rows of a mixture's sources, end to end."""

    def __init__(self, parts: list[Split]) -> None:
        infos = [part.info for part in parts]
        info = {name: value for name, value in infos[0].items() if all(one.get(name) == value for one in infos)}
        info |= {name: sum(one.get(name, 0) for one in infos) for name in COUNTS if any(name in one for one in infos)}
        info |= {"source": ", ".join(one["source"] for one in infos), "lossless": all(one["lossless"] for one in infos)}
        super().__init__(fingerprint([part.key for part in parts]), info, parts)

    def read(self, file: str, rows: np.ndarray) -> np.ndarray:
        return read_joined(self, [partial(part.read, file) for part in self.parts], rows)

    def read_examples(self) -> list[Example]:
        return [example for part in self.parts for example in part.read_examples()]


def lost_text(info: dict[str, Any]) -> str | None:
    """What to say of a split whose tokenizer does not keep its text."""
    if info["lossless"]:
        return None
    unknown, tokens, where = info["unknown_tokens"], info["tokens"], f"the {info['split']} split of {info['source']}"
    cause = (
        f"{unknown:,} of the {tokens:,} tokens ({100 * unknown / tokens:.3g}%) in {where} are unknown to the tokenizer "
        f"{info['tokenizer']}, and all become one token."
        if unknown
        else f"The tokenizer {info['tokenizer']} loses part of {where}, such as its capitals or spaces."
    )
    return (
        f"{cause} So the bound is of an easier text, and there is no bits_per_byte.\n"
        "Train with tokenizer.name=bpe, which keeps any text, or with an encoder.name whose tokenizer keeps this one."
    )


def read_joined(split: Split, readers: Sequence[ReadRows], rows: np.ndarray) -> np.ndarray:
    """[B, ...]: these rows of a split, each from the reader of the part that holds it."""
    if len(readers) == 1 or not len(rows):
        return readers[0](rows)
    starts = np.cumsum([0, *map(len, split.parts)])
    owners = np.searchsorted(starts, rows, side="right") - 1
    read = [readers[owner](rows[owners == owner] - starts[owner]) for owner in np.unique(owners).tolist()]
    return np.concatenate(read)[owners.argsort(kind="stable").argsort()]


def row_checksums(rows: np.ndarray, numbers: Iterable[int]) -> np.ndarray:
    """[N] for rows [N, ...]: each row's CRC-32, started from its number so that a row in the wrong place fails."""
    as_bytes = np.frombuffer(rows.tobytes(), f"V{prod(rows.shape[1:]) * rows.itemsize}").tolist()
    return np.fromiter(map(zlib.crc32, as_bytes, numbers), CHECKSUM_TYPE, len(rows))


class CheckedFile:
    """Memory-mapped rows, with their checksums beside them in `.crc`. A row is verified whenever it is read."""

    def __init__(self, path: Path, dtype: str, shape: tuple[int, ...]) -> None:
        self.files = [(path, dtype, shape), (path.with_suffix(".crc"), CHECKSUM_TYPE, shape[:1])]
        self._mapped: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.files[0]

    def read(self, numbers: np.ndarray) -> np.ndarray | None:
        """None if one of these rows is missing or damaged. The next call then opens the files anew."""
        try:
            mapped = self._mapped = self._mapped or [
                np.memmap(path, kind, "r", 0, shape) for path, kind, shape in self.files
            ]
            if all(one.base.size() >= one.nbytes for one in mapped):  # touching a map past its file's end is a SIGBUS
                rows, checksums = (np.asarray(one)[numbers] for one in mapped)
                if np.array_equal(row_checksums(rows, (numbers % len(mapped[0])).tolist()), checksums):
                    return rows
        except (OSError, ValueError) as error:
            is_crowded = getattr(error, "errno", None) == errno.EMFILE
            require(not is_crowded, "Too many files are open: each source takes eight. Raise `ulimit -n`.")
        self._mapped = []
        return None


class SplitWriter:
    """Appends rows to a split's files, and writes its header last.

    `state` is what an earlier process last gave to `save`, if the rows that it had written by then are intact.
    """

    def __init__(self, folder: Path, files: list[BufferedRandom], tokenizer: Tokenizer, seq_len: int) -> None:
        self.folder, self.files, self.tokenizer, self.seq_len = folder, files, tokenizer, seq_len
        self.dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<i4"
        saved = read_checked(folder / PROGRESS)
        if not saved or self._cut(saved["sizes"]) != saved["digests"]:
            self._cut([0] * len(files))
            saved = {"state": {}, "counts": {"rows": 0, "seq_len": seq_len, "tokens": 0, "bytes": 0}}
        self.state, self.counts = saved["state"], saved["counts"]

    def _cut(self, sizes: list[int]) -> list[str]:
        """Keep so many bytes of each file, and return their hashes."""
        for file, size in zip(self.files, sizes, strict=True):
            file.truncate(size)
            file.seek(0)
        self.hashes = [hashlib.file_digest(file, "sha256") for file in self.files]
        return [digest.hexdigest() for digest in self.hashes]

    def write(self, tokens: Any, spans: Any) -> None:
        """tokens [N, L] and spans [N, 3]."""
        tokens, spans = np.asarray(tokens, self.dtype), np.asarray(spans, SPAN_TYPE).reshape(-1, 3)
        numbers = range(self.counts["rows"], self.counts["rows"] + len(spans))
        arrays = (tokens, spans, row_checksums(tokens, numbers), row_checksums(spans, numbers))
        for array, file, digest in zip(arrays, self.files, self.hashes, strict=True):
            file.write(content := array.tobytes())
            digest.update(content)
        self.counts["rows"] += len(spans)
        self.counts["tokens"] += int((spans[:, 1] - spans[:, 0]).sum())
        self.counts["bytes"] += int(spans[:, 2].sum())

    def _flush(self) -> list[str]:
        """Put the rows so far on disk, provided that their text has not changed. Returns the hash of each file."""
        require_unchanged_files()
        for file in self.files:
            file.flush()
            os.fsync(file.fileno())
        return [digest.hexdigest() for digest in self.hashes]

    def save(self, state: dict[str, Any]) -> None:
        """Keep the rows so far for a later process, with the JSON values that it needs to write the rest."""
        progress = {"digests": self._flush(), "sizes": [file.tell() for file in self.files]}
        write_text(self.folder / PROGRESS, with_checksum(progress | {"state": state, "counts": self.counts}))

    def finish(self, info: dict[str, Any]) -> None:
        key = fingerprint(self._flush()[:2], self.tokenizer.fingerprint, self.seq_len)
        form = {"format": FORMAT_VERSION, "rows": self.counts["rows"], "seq_len": self.seq_len, "dtype": self.dtype}
        (self.folder / PROGRESS).unlink(missing_ok=True)
        write_text(self.folder / HEADER, with_checksum(form | {"key": key, "info": self.counts | info}))


@contextmanager
def write_split(folder: Path, tokenizer: Tokenizer, seq_len: int) -> Iterator[SplitWriter]:
    """Go on with an unfinished split, or start anew. The caller holds the folder's lock."""
    if not (folder / PROGRESS).exists():
        shutil.rmtree(folder, ignore_errors=True)  # not overwritten, since other processes may have its files mapped
    folder.mkdir(exist_ok=True)
    remove_partial_files(folder)
    try:
        with ExitStack() as stack:
            files = [stack.enter_context((folder / name).open("a+b")) for name in FILES]
            yield SplitWriter(folder, files, tokenizer, seq_len)
    except BaseException as error:
        if isinstance(error, OSError) or not (folder / PROGRESS).exists():  # a full disk gets its space back
            shutil.rmtree(folder, ignore_errors=True)
        raise
