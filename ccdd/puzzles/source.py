"""A puzzle's problems, generated or read from files, as pairs of prompt and answer."""

import inspect
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from random import Random
from typing import Literal

from ccdd.common.errors import require
from ccdd.common.registry import register
from ccdd.data.caching import file_digest
from ccdd.data.corpus import Corpus, Count, Layout, Record, Source, SplitName, Whole
from ccdd.puzzles.base import Problem, Puzzle, load_puzzle
from ccdd.puzzles.files import read_problems
from ccdd.puzzles.splits import HeldOut, hold_out, take_distinct

logger = logging.getLogger(__name__)

SAMPLE = 1_000  # generated problems that show how much of the training data the test's groups cover


SHARED_MODULES = ("base", "files", "source", "splits")  # their code is part of a generated split's key


@register("source", "puzzle")
@dataclass
class PuzzleSource(Source):
    """The test problems are chosen first, then the validation problems, then the training problems."""

    kind = "puzzle"
    default_tokenizer = "chars"

    puzzle: str = "sudoku"
    size: Count = 4
    train: str | None = None
    train_size: Count | None = 30_000
    valid_size: Count = 500
    test: str | None = None
    test_size: Count = 1_000
    seed: Whole = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = ", ".join(map(str, self.rules.sizes))
        require(
            self.size in self.rules.sizes, f"data.size cannot be {self.size}. For {self.puzzle}, choose from {sizes}."
        )
        for key in ("train", "test"):
            if (path := getattr(self, key)) is not None:
                require(path, f"data.{key} is an empty path. Give a file, or null to generate problems.")
                setattr(self, key, os.path.abspath(os.path.expanduser(path)))
        require(self.train or self.train_size, "data.train_size is null. Give a number, or a file as data.train.")

    @property
    def layout(self) -> Layout:
        return "pairs"

    @property
    def rules(self) -> Puzzle:
        return load_puzzle(self.puzzle)

    def problems(self, split: Literal["train", "valid", "test"]) -> list[Problem]:
        require(split in ("train", "valid", "test"), f"There is no split {split!r}. Choose from train, valid, test.")
        return list(getattr(self, f"_{split}"))

    def seen(self, problems: Iterable[Problem]) -> list[bool]:
        """Which are in the training split, however they are written."""
        rules = self.rules
        trained = {rules.identity(problem.prompt) for problem in self._train}
        return [rules.identity(rules.normalise(problem.prompt)) in trained for problem in problems]

    def corpus(self, split: SplitName, seq_len: int, cache: Path) -> Corpus:
        description = self.train or f"{self.puzzle}{self.size}"

        def records() -> Iterator[Record]:
            for number, problem in enumerate(self.problems(split)):
                yield Record(problem.answer, problem.prompt, f"{description}, {split} problem {number + 1}", number)

        files = {key: file_digest(Path(path), cache) for key in ("train", "test") if (path := getattr(self, key))}
        # With the code in the key, an edited generator never meets the rows that it used to give.
        code = [Path(inspect.getfile(type(self.rules))), *(Path(__file__).with_stem(name) for name in SHARED_MODULES)]
        return Corpus(description, [self.settings() | files, split, [file_digest(f, cache) for f in code]], records)

    def tokenizer_corpus(self, seq_len: int, cache: Path) -> Corpus:
        """The whole alphabet, so that no test file holds an unknown character."""
        alphabet = self.rules.alphabet
        return Corpus(f"the alphabet of {self.puzzle}", [self.kind, alphabet], lambda: iter([Record(alphabet)]))

    def _random(self, purpose: str) -> Random:
        return Random(f"{self.puzzle} {self.size} {purpose} {self.seed}")

    def _draws(self, purpose: str) -> Iterator[Problem]:
        return self.rules.generate(self.size, self._random(purpose))

    @cached_property
    def _test(self) -> list[Problem]:
        if self.test:
            return read_problems(Path(self.test), self.rules, self.size, need_answers=False)
        draws = self.rules.generate_test(self.size, self._random("test"))
        return take_distinct(draws, self.test_size, HeldOut(self.rules), "data.test_size")

    @cached_property
    def _held_out(self) -> HeldOut:
        return hold_out(self.rules, self._test, islice(self._draws("sample"), SAMPLE))

    @cached_property
    def _file_rows(self) -> list[Problem]:
        """Those of the training file that the test split leaves."""
        rows = read_problems(Path(str(self.train)), self.rules, self.size, need_answers=True)
        held_out = hold_out(self.rules, self._test, rows)
        kept = [problem for problem in rows if problem not in held_out]
        if len(kept) < len(rows):
            logger.warning("Left out %d rows of %s that overlap the test problems", len(rows) - len(kept), self.train)
        require(kept, f"Every problem in {self.train} is a test problem. Give different files for training and test.")
        return kept

    @cached_property
    def _valid(self) -> list[Problem]:
        if not self.train:
            return take_distinct(self._draws("valid"), self.valid_size, self._held_out, "data.valid_size")
        distinct = list({self.rules.identity(problem.prompt): problem for problem in self._file_rows}.values())
        require(len(distinct) > 1, f"{self.train} has one problem to train on, and validation needs another. Add more.")
        return distinct[-min(self.valid_size, max(1, len(distinct) // 10)) :]

    @cached_property
    def _train(self) -> list[Problem]:
        if not self.train and self.train_size:
            held_out = self._held_out.plus(self._valid)
            return take_distinct(self._draws("train"), self.train_size, held_out, "data.train_size")
        held_out = HeldOut(self.rules).plus(self._valid)
        rows = [problem for problem in self._file_rows if problem not in held_out]
        if self.train_size and self.train_size < len(rows):
            logger.warning(
                "Training on the first %d of %d problems in %s. Set data.train_size=null for all of them",
                self.train_size,
                len(rows),
                self.train,
            )
        return rows[: self.train_size]
