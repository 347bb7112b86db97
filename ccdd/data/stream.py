"""Training batches straight from the files, for corpora that do not fit on disk.

A source's rows come in turn from a fixed number of lanes. Its shards form one endless list, reshuffled each epoch, and
lane k of K reads entries k, k + K, k + 2K and so on. A lane depends on nothing but the seed and the data, so any rank
can run it. A step's rows are sorted by lane, and a rank tokenizes only the lanes that feed its slots.
"""

from collections.abc import Generator, Iterator, Sequence
from itertools import accumulate, count
from operator import itemgetter
from pathlib import Path
from typing import Any, cast

import numpy as np

from ccdd.common.errors import require
from ccdd.common.storage import fingerprint
from ccdd.data.corpus import Anchor, Record, Source
from ccdd.data.loaders import Turns, rank_slots, share, shuffled
from ccdd.data.packing import Packer, encode, groups, passages, require_a_sequence
from ccdd.data.sources.text import ShardedSource
from ccdd.data.store import Batch, make_batch
from ccdd.data.tokenizers.tokenizer import Tokenizer

ORDER_VERSION = 1  # checkpoints hold a key that is made with it, so raising it would strand streamed runs
BLOCK_CHARACTERS = 2**20  # a lane tokenizes this much at once, and shuffles its rows

# Where one source stands before a `step`: what its `order` follows from, its `lanes`, and the `bad_records` so far.
Position = dict[str, Any]


class Stream:
    """The streamed training text of a source, or of each source of a mixture."""

    def __init__(
        self, source: Source, tokenizer: Tokenizer, seq_len: int, batch_size: int, seed: int, cache: Path
    ) -> None:
        self.tokenizer, self.seq_len, self.batch_size, self.seed = tokenizer, seq_len, batch_size, seed
        self.parts = [Part(self, cast(ShardedSource, one), cache) for one in source.sources]
        self.turns = Turns.of([part.key for part in self.parts], source.shares)

    def batches(
        self, positions: Sequence[Position] = (), rank: int = 0, world_size: int = 1, turns: Turns | None = None
    ) -> Generator[Batch, None, None]:
        """This rank's share of each later step. A source that has left the mixture keeps its position."""
        turns, size = turns or self.turns, self.batch_size
        reached = {position["order"]["data"]: position for position in positions}
        lanes = [part.lanes_at(reached.get(part.key)) for part in self.parts]
        slots = rank_slots(size, rank, world_size)
        for step in count(step_of(positions, turns)):
            taken, sources = turns.at(step, size, size)
            feeding = []
            for source in sources.tolist():
                number = taken[source] % size % len(lanes[source])
                feeding.append(((number + 0.5) / len(lanes[source]), lanes[source][number]))
                taken[source] += 1
            feeding.sort(key=itemgetter(0))
            rows = [lane.take() if slot in slots else lane.skip() for slot, (_, lane) in enumerate(feeding)]
            batch = self._batch(rows[slots.start : slots.stop], slots)
            batch.step, batch.step_scored, batch.step_real = step, size * self.seq_len, size * self.seq_len
            reached |= {part.key: part.position(step + 1, own) for part, own in zip(self.parts, lanes, strict=True)}
            batch.position = list(reached.values())
            yield batch

    def merged(self, of_ranks: list[list[Position]]) -> list[Position]:
        """Each lane as the rank has it that has read the furthest, and the bad records that any rank has met."""
        merged, skipped = [], {part.key: part.skipped for part in self.parts}
        for same in zip(*of_ranks, strict=True):
            furthest = itemgetter("entry", "record")
            lanes = {number: max((one["lanes"][number] for one in same), key=furthest) for number in same[0]["lanes"]}
            bad = list(dict.fromkeys(message for one in same for message in one.get("bad_records", ())))
            if (key := same[0]["order"]["data"]) in skipped:
                skipped[key].add(bad)  # only the first rank's log is shown
            merged.append(same[0] | {"lanes": lanes, "bad_records": bad})
        return merged

    def sample(self, rows: int) -> Batch:
        """Rows from the start of several shards of each source."""
        lanes = [lane for part in self.parts for lane in part.lanes_at(None)[: -(-part.lanes // len(self.parts))]]
        drawn = []
        for number in range(total := len(lanes)):
            lane = lanes.pop(0)  # so that one block is held at a time
            drawn += [lane.take() for _ in share(rows, number, total)]
        return self._batch(drawn, range(rows))

    def _batch(self, rows: list[Any], slots: range) -> Batch:
        spans = [(0, self.seq_len, text_bytes) for _, text_bytes in rows]
        return make_batch(np.array([tokens for tokens, _ in rows]), np.array(spans), np.array(slots))


def step_of(positions: Sequence[Position], turns: Turns) -> int:
    """The step that a stream goes on with."""
    return max([turns.step, *(position["step"] for position in positions)])


class Part:
    """One source of a stream."""

    def __init__(self, stream: Stream, source: ShardedSource, cache: Path) -> None:
        self.stream, self.shards, self.skipped = stream, source.shards("train", cache), source.skipped
        self.lanes = min(source.lanes, stream.batch_size, len(self.shards))
        self.whole: list[Record] = []  # a source of less than one block, which is not fetched again for each epoch
        identity, tokenizer = [shard.identity(quick=True) for shard in self.shards], stream.tokenizer
        self.key = fingerprint(ORDER_VERSION, identity, tokenizer.rules_fingerprint, stream.seq_len)
        self.order = {"data": self.key, "seed": stream.seed, "lanes": self.lanes, "block": BLOCK_CHARACTERS}
        size, texts = 0, passages((record for shard in self.shards for record in shard.read()), tokenizer)
        for size in accumulate(len(tokenizer.encode(passage.text)) + passage.last for passage in texts):
            if size >= stream.seq_len:
                break
        require_a_sequence(source.describe("train"), size, stream.seq_len)

    def lanes_at(self, position: Position | None) -> list["Lane"]:
        if position is None:
            start = {"anchor": [0, 0, 0], "record": 0, "tokens": [], "bytes": 0, "taken": 0}
            return [Lane(self, start | {"entry": number}) for number in range(self.lanes)]
        for name, value in self.order.items():
            require(
                position["order"][name] == value,
                f"The stream cannot be resumed, because its '{name}' differs from the checkpoint's. "
                "Restore the data settings, seed and batch_size, or start a new run.",
            )
        self.skipped.add(position.get("bad_records", ()))
        return [Lane(self, position["lanes"][str(number)]) for number in range(self.lanes)]

    def position(self, step: int, lanes: list["Lane"]) -> Position:
        states = {str(number): lane.start | {"taken": lane.taken} for number, lane in enumerate(lanes)}
        return {"step": step, "order": self.order, "lanes": states, "bad_records": self.skipped.messages}


class Lane:
    """Endless rows. Its state is the `start` of a block, and how many rows any rank has `taken` since then."""

    def __init__(self, part: Part, state: dict[str, Any]) -> None:
        self.part, self.start, self.taken = part, state, state["taken"]
        self.packer = Packer("packed", part.stream.tokenizer, part.stream.seq_len)
        self.packer.tokens, self.packer.text_bytes = list(state["tokens"]), state["bytes"]
        self.entry, self.anchor, self.record = state["entry"], Anchor(*state["anchor"]), state["record"]
        self.records: Iterator[Record] | None = None
        self.rows: list[tuple[np.ndarray, int]] = []  # of the block: tokens, and bytes of text

    def skip(self) -> None:
        """Count a row of another rank. Nothing is read until a later row is wanted here."""
        self.taken += 1

    def take(self) -> tuple[np.ndarray, int]:
        while self.taken >= len(self.rows):
            self.taken -= len(self.rows)
            self._next_block()
        self.taken += 1
        return self.rows[self.taken - 1]

    def _next_block(self) -> None:
        stream, packer = self.part.stream, self.packer
        self.start = {"entry": self.entry, "anchor": list(self.anchor), "record": self.record}
        self.start |= {"tokens": list(packer.tokens), "bytes": packer.text_bytes}
        seed = f"{stream.seed} {self.entry} {self.record}"
        rows = [  # a long document makes a long block, and a list of tokens takes ten times the memory
            (np.array(row.tokens, np.int32), row.text_bytes)
            for group in groups(passages(self._block_records(), stream.tokenizer))
            for item in encode(group, stream.tokenizer)
            for row in packer.add(item)
        ]
        self.rows = [rows[number] for number in shuffled(0, len(rows), max(1, len(rows)), seed)]

    def _block_records(self) -> list[Record]:
        """Records up to the block's size or the shard's end."""
        part, is_first, block, size = self.part, self.record == 0, [], 0
        if self.records is None:
            shard = part.shards[shuffled(self.entry, 1, len(part.shards), part.stream.seed)[0]]
            self.records = iter(part.whole) if part.whole else shard.read(self.anchor)
        for record in self.records:
            if record.number >= self.record:
                self.anchor, self.record = record.anchor, record.number + 1
                block.append(record)
                if (size := size + len(record.text)) >= BLOCK_CHARACTERS:
                    return block
        if is_first and len(part.shards) == 1:
            part.whole = block
        self.entry, self.anchor, self.record, self.records = self.entry + self.part.lanes, Anchor(), 0, None
        return block
