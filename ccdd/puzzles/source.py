"""A puzzle's problems, generated or read from files, in splits of which none holds a problem of another."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from random import Random
from typing import Any, Literal

import numpy as np
from tqdm import tqdm

from ccdd.common.errors import require
from ccdd.common.registry import register
from ccdd.common.storage import fingerprint
from ccdd.data.caching import file_digest
from ccdd.data.corpus import Corpus, Count, ReadyRows, Record, Source, SplitName, Whole
from ccdd.data.sources.files import absolute, find_files
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.puzzles.base import Problem, Puzzle, load_puzzle
from ccdd.puzzles.files import read_problems
from ccdd.puzzles.spelling import Keys, Spelling, Values

WINDOW = 5_000  # draws over which the share of new problems is measured
LEAST_NEW = 0.05
ROUND = 16  # draws in bulk that are made together, at most
THREADS = 4  # the arrays are small, so more would only wait for the interpreter
SAMPLE = 1_000  # generated problems that show how much of the training data the test's groups cover
logger = logging.getLogger(__name__)


def without(rules: Puzzle, problems: Iterable[Problem], others: Iterable[Problem]) -> list[Problem]:
    taken = {rules.identity(problem.prompt) for problem in others}
    return [problem for problem in problems if rules.identity(problem.prompt) not in taken]


def held_out_groups(rules: Puzzle, test: Sequence[Problem], candidates: Iterable[Problem]) -> set[str]:
    """Those of the test problems, unless they cover more than half of the candidates for training."""
    groups = {group for problem in test if (group := rules.group(problem.prompt)) is not None}
    covered = [rules.group(problem.prompt) in groups for problem in candidates] if groups else []
    if 2 * sum(covered) <= len(covered):
        return groups
    logger.warning(f"The test's {len(groups)} targets cover most training data, so only the problems are held out")
    return set()


def take_distinct(
    rules: Puzzle, draws: Iterator[Problem], total: int, option: str, others: Sequence[Problem], groups: set[str]
) -> list[Problem]:
    """The first `total` different problems, outside `others` and `groups`. Gives up once new ones are rare."""
    found, taken = list[Problem](), {rules.identity(problem.prompt) for problem in others}
    drawn = before = 0
    with tqdm(desc="Generating", total=total, unit=" puzzles", delay=5, mininterval=1, leave=False) as progress:
        while len(found) < total:
            problem, drawn = next(draws), drawn + 1
            if (identity := rules.identity(problem.prompt)) not in taken and rules.group(problem.prompt) not in groups:
                taken.add(identity)
                found.append(problem)
                progress.update()
            if drawn % WINDOW == 0 and len(found) < total:
                require(
                    len(found) - before >= LEAST_NEW * WINDOW,
                    f"{option}={total} asks for too many different problems: new ones ran out at {len(found)}. "
                    "Lower it to that or less.",
                )
                before = len(found)
    return found


def draw_in_bulk(spelling: Spelling, total: int, seed: int, held_out: Keys, groups: set[str]) -> Iterator[Values]:
    """`total` problems in parts, none of them held out. They may repeat, and a larger total begins with the same."""

    def part(number: int) -> tuple[Values, int]:
        values = spelling.draw(np.random.RandomState([seed, number]))
        keys = spelling.keys(values)
        known = held_out[np.searchsorted(held_out, keys) % len(held_out)] == keys
        return values[~(known | spelling.in_groups(values, groups))], len(values)

    held_out, numbers, kept, drawn = np.sort(held_out), count(), 0, 0
    with ThreadPoolExecutor(min(THREADS, os.cpu_count() or 1)) as pool:
        while kept < total:
            wanted = 1 + (total - kept) * (first := next(numbers)) // max(kept, 1)
            parts = list(pool.map(part, [first, *(next(numbers) for _ in range(min(wanted, ROUND) - 1))]))
            values = np.concatenate([values for values, _ in parts])
            yield values[: total - kept]
            kept, drawn = kept + len(values), drawn + sum(size for _, size in parts)
            require(
                kept >= LEAST_NEW * drawn,
                "Nearly every problem is held out for validation or test. Lower data.valid_size or data.test_size.",
            )


@register("source", "puzzle")
@dataclass
class PuzzleSource(Source):
    """The test problems are chosen first, then the validation problems, then the training problems."""

    kind = "puzzle"
    default_tokenizer = "chars"
    layout = "pairs"

    puzzle: str = "sudoku"  # sudoku, sat, countdown or a plug-in's
    size: Count = 4  # a Sudoku's cells in a row, a formula's variables, or Countdown's numbers
    train: str | None = None  # a file, a folder or a glob of puzzles with answers; null generates them
    train_size: Count | None = 30_000  # problems to generate; a file is used whole, unless the command sets this
    valid_size: Count = 500  # problems for tuning: generated, or cut from the end of the file (a tenth at most)
    test: str | None = None  # a file, a folder or a glob of puzzles that training leaves out; null generates them
    test_size: Count = 1_000  # test problems to generate; a test file is used whole
    seed: Whole = 0  # chooses the problems; the run's seed only orders them
    options: dict[str, Any] = field(default_factory=dict)  # the fields of a plug-in's puzzle
    # chars gives a token for each character, and fixed gives short rows with fixed places, which set seq_len
    spelling: Literal["chars", "fixed"] = "chars"

    def __post_init__(self) -> None:
        sizes = ", ".join(map(str, self.rules.sizes))
        require(self.size in self.rules.sizes, f"data.size is {self.size}. For {self.puzzle}, choose from {sizes}.")
        for key in ("train", "test"):
            if (path := getattr(self, key)) is not None:
                require(path, f"data.{key} is an empty path. Give a file, or null to generate problems.")
                setattr(self, key, absolute(path))
        require(self.train or self.train_size, "data.train_size is null. Give a number, or a file as data.train.")

    @cached_property
    def rules(self) -> Puzzle:
        return load_puzzle(self.puzzle, self.options)

    def settings(self) -> dict[str, Any]:
        unused = {"options": {}, "spelling": "chars"}
        return {key: value for key, value in super().settings().items() if key not in unused or value != unused[key]}

    def fixed_spelling(self, causal: bool = False) -> Spelling | None:
        """The tokenizer that `spelling` asks for, unless that is one of characters."""
        return None if self.spelling == "chars" else self.rules.fixed_spelling(self.size, causal)

    def problems(self, split: Literal["train", "valid", "test"]) -> list[Problem]:
        require(split in ("train", "valid", "test"), f"There is no split {split!r}. Choose from train, valid, test.")
        return list(getattr(self, f"_{split}"))

    def seen(self, problems: Iterable[Problem]) -> list[bool]:
        """Which are in the training split, however they are written."""
        if (spelling := self._in_bulk) is not None:
            keys = spelling.keys(spelling.values_of(problems, "the problems", answers=False))
            return np.isin(keys, np.concatenate([*map(spelling.keys, self._bulk_train(spelling))])).tolist()
        trained = {self.rules.identity(problem.prompt) for problem in self._train}
        return [self.rules.identity(self.rules.normalise(problem.prompt)) in trained for problem in problems]

    def require_room(self, problems: Iterable[Problem], tokenizer: Tokenizer, seq_len: int) -> None:
        """Refuse a problem that a model with this window could only get wrong."""
        if isinstance(tokenizer, Spelling):
            self._require_spelled_by(tokenizer)
            tokenizer.values_of(problems, self.test or self.puzzle, answers=False)
            return
        for number, problem in enumerate(problems, 1):
            prompt = len(tokenizer.encode(problem.prompt))
            answer = self.rules.shortest_answer(problem.prompt) if tokenizer.name == "chars" else 1
            require(
                prompt + 1 + answer <= seq_len,
                f"Problem {number} of {self.test or self.puzzle} takes {prompt} tokens and its answer at least "
                f"{answer}, but the model reads {seq_len} in all.\nLeave it out, or train with a larger seq_len.",
            )

    def corpus(self, split: SplitName, seq_len: int, cache: Path) -> Corpus:
        description = self.train or f"{self.puzzle}{self.size}"

        def records() -> Iterator[Record]:
            for number, problem in enumerate(self.problems(split)):
                yield Record(problem.answer, problem.prompt, f"{description}, {split} problem {number + 1}", number)

        files = {
            key: [file_digest(file, cache) for file in find_files([path], f"data.{key}")]
            for key in ("train", "test")
            if (path := getattr(self, key))
        }
        # With the code in the key, an edited generator never meets the rows that it used to give.
        code = [file_digest(path, cache) for path in sorted(Path(__file__).parent.rglob("*.py"))]
        own = Path(getattr(sys.modules.get(type(self.rules).__module__), "__file__", None) or "")
        # A puzzle from a notebook has no file, so it is known by the problems that it gives.
        code.append(file_digest(own, cache) if own.is_file() else fingerprint(self.problems(split)))
        return Corpus(description, [self.settings() | files, split, code], records)

    def ready_rows(self, split: SplitName, tokenizer: Tokenizer, seq_len: int) -> Iterator[ReadyRows] | None:
        if not isinstance(tokenizer, Spelling):
            return None
        self._require_spelled_by(tokenizer)
        require(seq_len == tokenizer.length, f"This model's rows have {tokenizer.length} tokens. Leave out seq_len.")
        if split == "train" and self._in_bulk is not None:
            return map(tokenizer.ready_rows, self._bulk_train(tokenizer))
        return map(tokenizer.ready_rows, [tokenizer.values_of(self.problems(split), f"the {split} split")])

    def tokenizer_corpus(self, seq_len: int, cache: Path) -> Corpus:
        """The whole alphabet, so that no test file holds an unknown character."""
        alphabet = self.rules.alphabet
        return Corpus(f"the alphabet of {self.puzzle}", [self.kind, alphabet], lambda: iter([Record(alphabet)]))

    def _require_spelled_by(self, spelling: Spelling) -> None:
        require(
            (spelling.puzzle, spelling.size) == (self.puzzle, self.size),
            f"The model's fixed spelling holds only {spelling.puzzle} of size {spelling.size}, but the data is "
            f"{self.puzzle} of size {self.size}. Choose data={spelling.puzzle}{spelling.size}.",
        )

    @cached_property
    def _in_bulk(self) -> Spelling | None:
        """The spelling that draws the training problems as arrays, if one does."""
        return None if self.train else self.fixed_spelling()

    def _bulk_train(self, spelling: Spelling) -> Iterator[Values]:
        test = spelling.values_of(self._test, self.test or "the test split", answers=False)
        held_out = spelling.keys(np.vstack([test, spelling.values_of(self._valid, "the valid split")]))
        seed = self._random("bulk").getrandbits(32)
        return draw_in_bulk(spelling, self.train_size or 0, seed, held_out, self._groups)

    def _random(self, purpose: str) -> Random:
        return Random(f"{self.puzzle} {self.size} {purpose} {self.seed}")

    def _draws(self, purpose: str) -> Iterator[Problem]:
        return self.rules.generate(self.size, self._random(purpose))

    @cached_property
    def _test(self) -> list[Problem]:
        if self.test:
            return read_problems(self.test, self.rules, self.size, need_answers=False)
        draws = self.rules.generate_test(self.size, self._random("test"))
        return take_distinct(self.rules, draws, self.test_size, "data.test_size", [], set())

    @cached_property
    def _groups(self) -> set[str]:
        return held_out_groups(self.rules, self._test, islice(self._draws("sample"), SAMPLE))

    @cached_property
    def _file_rows(self) -> list[Problem]:
        """Those of the training file that the test split leaves."""
        rows = read_problems(str(self.train), self.rules, self.size, need_answers=True)
        groups = held_out_groups(self.rules, self._test, rows)
        kept = [one for one in without(self.rules, rows, self._test) if self.rules.group(one.prompt) not in groups]
        if len(kept) < len(rows):
            logger.warning("Left out %d rows of %s that overlap the test problems", len(rows) - len(kept), self.train)
        require(kept, f"Every problem in {self.train} is a test problem. Give different files for training and test.")
        return kept

    @cached_property
    def _valid(self) -> list[Problem]:
        if not self.train:
            draws = self._draws("valid")
            return take_distinct(self.rules, draws, self.valid_size, "data.valid_size", self._test, self._groups)
        distinct = list({self.rules.identity(problem.prompt): problem for problem in self._file_rows}.values())
        require(len(distinct) > 1, f"{self.train} has one problem to train on, and validation needs another. Add more.")
        return distinct[-min(self.valid_size, max(1, len(distinct) // 10)) :]

    @cached_property
    def _train(self) -> list[Problem]:
        if (spelling := self._in_bulk) is not None:
            return [problem for values in self._bulk_train(spelling) for problem in spelling.problems_of(values)]
        if not self.train and self.train_size:
            draws, others = self._draws("train"), self._test + self._valid
            return take_distinct(self.rules, draws, self.train_size, "data.train_size", others, self._groups)
        rows = without(self.rules, self._file_rows, self._valid)
        if self.train_size and self.train_size < len(rows):
            left = f"{len(rows) - self.train_size:,} of the {len(rows):,} problems in {self.train} are left out"
            logger.warning(f"{left}. Set data.train_size=null for all of them")
        return rows[: self.train_size]
