"""The Lightning DataModule."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
from lightning.pytorch import LightningDataModule

from ccdd.common.errors import require
from ccdd.common.hub import with_data_commit
from ccdd.common.storage import cache_root
from ccdd.data.corpus import Source
from ccdd.data.loaders import EvaluationBatches, Turns, prefetched, rank_slots, training_batches
from ccdd.data.prepare import prepare
from ccdd.data.sources.build import Mixture, make_source
from ccdd.data.store import Batch, ReadRows, Split, lost_text
from ccdd.data.stream import Position, Stream, step_of
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.formats.checkpoint import read_checkpoint

log = logging.getLogger(__name__)
ENDLESS = 2**31 - 1
VALIDATION_BATCH = 32


def batches_done(trainer: Any) -> int:
    """The number of the next training batch. A Trainer that overfits repeats the same numbers in each epoch."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    return (progress.current if trainer.overfit_batches else progress.total).processed


class TrainingBatches:
    """Each pass goes on from where the Trainer stands. Given a length, Lightning stops there and never reads ahead."""

    def __init__(self, data: "TextDataModule", length: int) -> None:
        self.data, self.length = data, length
        self._batches: Iterator[Batch] = iter(())
        self._next: Batch | Exception | None = None

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        self._batches, self._next = self.data._training_batches(), None
        try:
            while (error := self.next_error()) is None:
                batch, self._next = cast(Batch, self._next), None
                self.data._positions = batch.position or self.data._positions  # only one that is taken moves a stream
                yield batch
            raise error
        finally:
            self._batches = iter(())  # which ends the reading thread

    def next_error(self) -> Exception | None:
        """What reading the next batch raises, if anything. So it is known before the step that would meet it."""
        if self._next is None:
            try:
                self._next = next(self._batches, None)
            except Exception as error:
                self._next = error
        return self._next if isinstance(self._next, Exception) else None


@dataclass(eq=False, repr=False)
class TextDataModule(LightningDataModule):
    """Prepares its splits at once. A training batch is this rank's whole share of one optimizer step.

    `ccdd.build` makes one from options, and `load_from_checkpoint` from a file. The arguments are the run's options of
    the same names, but for `eval_batch_size` (the rows of a validation pass) and `valid_limit` (`validation.limit`).

    Example:
        module, data = ccdd.build("model=mdlm", "data=text", "data.train=[a.txt,b.txt]", "data.weights=[3,1]")
    """

    source: Source
    tokenizer: Tokenizer
    seq_len: int
    batch_size: int
    eval_batch_size: int
    seed: int
    cache: Path
    valid_limit: int | None = None
    workers: int | None = None

    def __post_init__(self) -> None:
        super().__init__()
        source, tokenizer, seq_len, cache = self.source, self.tokenizer, self.seq_len, self.cache
        self.latents: list[ReadRows] = []  # [B, L, d] float16, by the rows of each of `train.parts`
        self.fill_latents: list[Callable[..., Any]] = []  # for each of them, (device, progress) → its latent cache
        self.figure_suffixes = ["", *(f"/{name}" for name in source.parts if len(source.parts) > 1)]
        if isinstance(source, Mixture):
            source.require_compatible(cache)
        self._text: Split | Stream
        if source.streaming:
            self._text = Stream(source, tokenizer, seq_len, self.batch_size, self.seed, cache)
            self._asked = self._text.turns
        else:
            self._text = prepare(source, "train", tokenizer, seq_len, cache, self.workers)
            self._asked = Turns.of_split(self._text, source.shares)
        self._turns, self._positions = self._asked, list[Position]()
        self.train: Split | None = self._text if isinstance(self._text, Split) else None
        self.valid: Split = prepare(source, "valid", tokenizer, seq_len, cache, self.workers)
        self.key = self._asked.key
        if lossy := [split for split in (self.train, self.valid) if split and split.info["unknown_tokens"]]:
            log.warning(lost_text(lossy[0].info))

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: str | Path, **_: Any) -> Self:  # type: ignore[override]
        """The data of a `.ckpt` file's run. Lightning's own method would import what a checkpoint names."""
        stored = read_checkpoint(Path(checkpoint_path))["ccdd"]
        source = make_source(with_data_commit(stored["config"], stored.get("commits", {}))["data"])
        config, tokenizer = stored["config"], Tokenizer.from_state(stored["model"]["tokenizer"])
        return cls(
            source,
            tokenizer,
            eval_batch_size=config["micro_batch_size"] or VALIDATION_BATCH,
            cache=cache_root(config["cache_dir"]),
            valid_limit=config["validation"]["limit"],
            **{key: config[key] for key in ("seq_len", "batch_size", "seed", "workers")},
        )

    def changed_since(self, stored: dict[str, Any]) -> list[str]:
        """The splits whose tokens are not those of a checkpoint's `ccdd` entry."""
        keys = {"training": ("data_key", self.key), "held-out": ("valid_key", self.valid.key)}
        return [split for split, (name, key) in keys.items() if stored.get(name, key) != key]

    def setup(self, stage: str) -> None:
        """Every rank has started by now, so they share the work on the latent cache."""
        if stage == "fit" and self.trainer is not None:
            device, first = self.trainer.strategy.root_device, self.trainer.is_global_zero
            self.latents = [fill(device, progress=first).__getitem__ for fill in self.fill_latents]

    def sample_batch(self, rows: int) -> Batch:
        """Exactly `rows` training rows, spread over the corpus and the same under any weights. A small one repeats."""
        if isinstance(self._text, Stream):
            return self._text.sample(rows)
        return self._text.batch(np.arange(rows) * len(self._text) // rows)

    def sample_tokens(self, tokens: int) -> Batch:
        """About so many training tokens, or all that there are."""
        rows = max(1, tokens // self.seq_len)
        return self.sample_batch(rows if self.train is None else min(rows, len(self.train)))

    def train_dataloader(self) -> TrainingBatches:
        """An epoch has as many rows as the corpus, rounded up to whole batches. A stream has no epochs."""
        rank_slots(self.batch_size, *self._ranks())
        trainer = self.trainer
        require(
            trainer is None or trainer.ckpt_path or not self.source.trains_on_validation,  # a stored run goes on
            "data.train and data.valid are the same text. Leave out data.valid, and its end is held out.",
        )
        by_steps = trainer is not None and trainer.max_epochs == -1 and trainer.check_val_every_n_epoch is None
        if self.train is None and trainer is not None:
            ends = trainer.max_epochs == -1 or trainer.max_steps > 0 or trainer.limit_train_batches > 1
            require(ends, "A stream has no epochs. Give the Trainer max_steps or max_time, and a val_check_interval.")
        length = ENDLESS if by_steps or self.train is None else -(-len(self.train) // self.batch_size)
        return TrainingBatches(self, length)

    @property
    def valid_rows(self) -> np.ndarray:
        """[N]: those of `valid` that a validation scores."""
        return self.predict_dataloader().rows

    def _held_out(self, limit: int | None) -> Any:
        """A mixture gives all of its held-out text together, and then each source's."""
        splits = [self.valid, *self.valid.parts][: len(self.figure_suffixes)]
        loaders = [EvaluationBatches(split, self.eval_batch_size, limit, *self._ranks()) for split in splits]
        return loaders if loaders[1:] else loaders[0]

    def val_dataloader(self) -> EvaluationBatches | list[EvaluationBatches]:
        return self._held_out(self.valid_limit)

    def test_dataloader(self) -> EvaluationBatches | list[EvaluationBatches]:
        """All of the held-out text."""
        return self._held_out(None)

    def predict_dataloader(self) -> EvaluationBatches:
        return EvaluationBatches(self.valid, self.eval_batch_size, self.valid_limit, *self._ranks())

    def state_dict(self) -> dict[str, Any]:
        """With the trainer's step, this gives each source's place. It is a collective when several ranks stream."""
        positions = self._positions
        if isinstance(self._text, Stream) and (ranks := self._ranks()[1]) > 1:
            torch.distributed.all_gather_object(of_ranks := [positions] * ranks, positions)
            positions = self._text.merged(of_ranks)
        return {"mixture": self._turns._asdict(), "streams": positions}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The sources and weights may be others than the checkpoint's."""
        self._turns = Turns(**state_dict["mixture"]) if "mixture" in state_dict else self._asked
        self._positions = state_dict.get("streams", [])

    def _ranks(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def _training_batches(self) -> Iterator[Batch]:
        step = batches_done(self.trainer) if self.trainer else 0
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        if step == 0:
            self.load_state_dict({})
        if (turns := self._turns.then(self._asked, step, self.batch_size)) is not self._turns:
            known = sum(key in turns.taken for key, _ in turns.shares)
            log.info(f"Of the sources, {known} go on from their place and {len(turns.shares) - known} start anew.")
        self._turns = turns
        if isinstance(self._text, Stream):
            require(
                (reached := step_of(self._positions, turns)) == step,
                f"Training is at step {step}, but the stream is at step {reached}. "
                "Resume with the data settings that the run started with, or start a new run.",
            )
            batches = self._text.batches(self._positions, *self._ranks(), turns)
        else:
            batches = training_batches(
                self._text, self.batch_size, self.seed, step, *self._ranks(), self.latents, turns
            )
        is_slow = self.train is None or self.latents or device.type == "cuda"
        yield from prefetched(batches, device) if is_slow else batches
