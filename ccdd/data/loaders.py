"""Which rows each step and each rank takes, and their batches, for training and for evaluation."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from ccdd.common.errors import require
from ccdd.common.storage import fingerprint
from ccdd.data.store import SPANS, Batch, ReadRows, Split, read_joined

ORDER_BLOCK = 4096  # examples ordered at once, which spreads numpy's overhead over many small steps
PREFETCH = 2
ROUNDS = 8  # of the shuffle


def _mix(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 finalizer, on uint64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def shuffled(start: int, count: int, size: int, seed: int | str) -> np.ndarray:
    """[count] int64: entries from `start` on of an endless sequence of permutations of range(size), one an epoch.

    A Feistel network permutes the next power of two, and is applied again to whatever lands outside the range.
    Nothing is stored, so any step can be reached at once.
    """
    epochs, values = np.divmod(np.arange(start, start + count, dtype=np.uint64), np.uint64(size))
    keys = _mix(_mix(epochs) + np.uint64(int(fingerprint(seed), 16)))
    bits = max(4, (size - 1).bit_length())
    outside = np.arange(count)
    while len(outside):
        walked, key = values[outside], keys[outside]
        low, high = bits // 2, bits - bits // 2
        for _ in range(ROUNDS):
            key = key + np.uint64(0x9E3779B97F4A7C15)
            left, right = walked >> np.uint64(low), walked & np.uint64(2**low - 1)
            walked = (right << np.uint64(high)) | ((left ^ _mix(right ^ key)) & np.uint64(2**high - 1))
            low, high = high, low
        values[outside] = walked
        outside = outside[walked >= size]
    return values.astype(np.int64)


class Turns(NamedTuple):
    """Which source of a mixture gives each row. A source is known by the key of its tokens."""

    shares: list[list[Any]]  # each source's key, and its share of the rows
    step: int  # since which these shares hold
    taken: dict[str, int]  # the rows that each source had given by then, including any that has left the mixture

    @classmethod
    def of(cls, keys: Sequence[str], weights: Sequence[float]) -> "Turns":
        require(len(set(keys)) == len(keys), "Two sources of data.train hold the same text. List it once.")
        return cls([[key, weight / sum(weights)] for key, weight in zip(keys, weights, strict=True)], 0, {})

    @classmethod
    def of_split(cls, split: Split, shares: Sequence[float]) -> "Turns":
        """`shares` are of the tokens. The rows of the split's parts may differ in how many they score."""
        rows = [share * len(part) / part.info["tokens"] for share, part in zip(shares, split.parts, strict=True)]
        return cls.of([part.key for part in split.parts], rows)

    @property
    def key(self) -> str:
        """A checkpoint's `data_key`."""
        return self.shares[0][0] if len(self.shares) == 1 else fingerprint(self.shares)

    def at(self, step: int, batch_size: int, count: int) -> tuple[list[int], np.ndarray]:
        """The rows that each source has given before this step, and [count] the source of each row from there on.

        Row k of a source is due at time (k + 1/2) / share, and rows come in that order. So no source strays from its
        share, and any step can be reached at once: nearly all the rows before it are counted, not listed.
        """
        shares, start = np.array([share for _, share in self.shares]), (step - self.step) * batch_size
        margin = 2 * len(shares)
        counted = np.floor(max(0, start - margin) * shares + 0.5).astype(np.int64)
        listed = np.ceil((count + 2 * margin) * shares).astype(np.int64) + (shares > 0)
        sources = np.repeat(np.arange(len(shares)), listed)
        numbers = np.arange(len(sources)) + (counted + listed - listed.cumsum())[sources]
        due = (numbers + 0.5) / shares[sources]
        before, after = np.split(sources[due.argsort(kind="stable")], [start - counted.sum()])
        given = counted + np.bincount(before, minlength=len(shares))
        return (given + [self.taken.get(key, 0) for key, _ in self.shares]).tolist(), after[:count]

    def then(self, other: "Turns", step: int, batch_size: int) -> "Turns":
        """The shares of `other` from this step on. Each source goes on from its place."""
        if other.shares == self.shares:
            return self
        given = zip(self.shares, self.at(step, batch_size, 0)[0], strict=True)
        return Turns(other.shares, step, self.taken | {key: rows for (key, _), rows in given})


def sampled(total: int, limit: int | None, seed: int) -> np.ndarray:
    """[n] int64: range(total), or a random `limit` of them in random order. A larger limit extends a smaller one."""
    return np.arange(total) if limit is None or limit >= total else shuffled(0, limit, total, f"sample {seed}")


def share(total: int, part: int, parts: int) -> range:
    """One of `parts` consecutive runs of range(total). The first runs are one longer if it does not divide."""
    size, extra = divmod(total, parts)
    start = part * size + min(part, extra)
    return range(start, start + size + (part < extra))


def rank_slots(batch_size: int, rank: int, world_size: int) -> range:
    require(
        batch_size >= world_size,
        f"batch_size={batch_size} leaves some of the {world_size} devices without a row. "
        "Raise batch_size or use fewer devices.",
    )
    return share(batch_size, rank, world_size)


class EvaluationBatches:
    """All rows, or a random sample of `limit`. Each is on exactly one rank, and every rank gets as many batches."""

    def __init__(
        self, split: Split, batch_size: int, limit: int | None = None, rank: int = 0, world_size: int = 1, seed: int = 0
    ) -> None:
        require(batch_size >= 1, f"The evaluation batch size is {batch_size}. Set it to 1 or more.")
        self.split, self.batch_size, self.rank, self.world_size = split, batch_size, rank, world_size
        self.rows = sampled(len(split), limit, seed)

    def __len__(self) -> int:
        return -(-len(self.rows) // (self.batch_size * self.world_size))

    def __iter__(self) -> Iterator[Batch]:
        for turn in range(len(self)):
            start = (turn * self.world_size + self.rank) * self.batch_size
            # A rank without rows still joins the pass, since a sharded model's is a collective.
            idle = start >= len(self.rows)
            batch = self.split.batch(self.rows[:1] if idle else self.rows[start : start + self.batch_size])
            batch.index = start + torch.arange(len(batch.tokens))
            if idle:
                batch.scored.zero_()
            if idle or not self.split.info["lossless"]:  # the tokens do not stand for these bytes
                batch.text_bytes.zero_()
            yield batch


def training_batches(
    split: Split,
    batch_size: int,
    seed: int,
    start: int = 0,
    rank: int = 0,
    world_size: int = 1,
    latents: Sequence[ReadRows] = (),
    turns: Turns | None = None,
) -> Generator[Batch, None, None]:
    """This rank's share of each step from `start` on. `latents` gives [B, L, d] for each part of the split."""
    slots, turns = rank_slots(batch_size, rank, world_size), turns or Turns.of([split.key], [1])
    steps, sizes = max(1, ORDER_BLOCK // batch_size), [len(part) for part in split.parts]
    for first in count(start, steps):
        taken, sources = turns.at(first, batch_size, steps * batch_size)
        block = np.cumsum([0, *sizes])[sources]
        for source, wanted in enumerate(np.bincount(sources).tolist()):
            block[sources == source] += shuffled(taken[source], wanted, sizes[source], seed)
        for step, rows in enumerate(block.reshape(steps, batch_size), first):
            own = rows[slots.start : slots.stop]
            spans = split.read(SPANS, rows)
            batch = split.batch(own)
            batch.index = torch.arange(slots.start, slots.stop)
            batch.step = step
            batch.step_real = int(spans[:, 1].sum())
            batch.step_scored = batch.step_real - int(spans[:, 0].sum())
            if latents:
                batch.latents = torch.from_numpy(read_joined(split, latents, own))
            yield batch


def prefetched(batches: Iterator[Batch], device: torch.device) -> Generator[Batch, None, None]:
    """The same batches, made a little ahead by a thread, and pinned if they are bound for a CUDA device."""

    def make(_: int) -> Batch | None:
        if (batch := next(batches, None)) is None or device.type != "cuda":
            return batch
        if device.index is not None:
            torch.cuda.set_device(device)  # or pinning opens a context on device 0
        return batch.pin_memory()

    pool = ThreadPoolExecutor(1, "ccdd-prefetch")
    try:
        yield from iter(mapped_ahead(pool, make, count(), PREFETCH).__next__, None)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def mapped_ahead(
    pool: ThreadPoolExecutor, work: Callable[[Any], Any], items: Iterable[Any], most: int
) -> Iterator[Any]:
    """As `pool.map`, but never more than `most` items ahead of the reader."""
    futures = (pool.submit(work, item) for item in items)
    pending = deque(islice(futures, most))
    while pending:
        pending.extend(islice(futures, 1))
        yield pending.popleft().result()
