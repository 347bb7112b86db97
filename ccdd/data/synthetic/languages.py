"""Generated corpora, and two whose every text is known: solved 4×4 Sudoku grids, and uniformly random words."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import permutations
from pathlib import Path
from random import Random
from typing import Any

from ccdd.common.errors import require
from ccdd.common.registry import register
from ccdd.data.corpus import Corpus, Count, Language, Record, Source, SplitName, Whole

CELLS = 16
WORDS = ("cat", "river", "green", "seven", "house", "music", "bread", "cold")


@dataclass
class GeneratedSource(Source):
    train_size: Count = 20_000  # training documents
    valid_size: Count = 1_000  # validation documents
    seed: Whole = 0  # chooses the documents; the run's seed only orders them

    def drawn(self, description: str, grammar: Any, split: SplitName, draw: Callable[[Random], str]) -> Corpus:
        """`grammar` is JSON values that change whenever `draw` does."""
        size = self.train_size if split == "train" else self.valid_size

        def records() -> Iterator[Record]:
            random = Random(f"{split} {self.seed}")
            return (Record(draw(random)) for _ in range(size))

        return Corpus(description, [self.kind, grammar, split, size, self.seed], records)


@cache
def all_grids() -> tuple[str, ...]:
    """Each grid as its 16 digits, row by row, in ascending order."""
    rows = ["".join(row) for row in permutations("1234")]
    bands = [top + bottom for top in rows for bottom in rows if len(set(top[:2] + bottom[:2])) == 4]
    grids = (upper + lower for upper in bands for lower in bands)
    return tuple(grid for grid in grids if all(len(set(grid[column::4])) == 4 for column in range(4)))


class Grids(Language):
    def __init__(self) -> None:
        self.texts = frozenset(all_grids())
        self.size = len(self.texts)

    def canonical(self, text: str) -> str:
        return text.rstrip().replace(" ", "")

    def is_valid(self, text: str) -> bool:
        return self.canonical(text) in self.texts


@register("source", "grids")
@dataclass
class GridsSource(Source):
    """The 288 grids are few enough to compare a sampler with, text by text."""

    default_tokenizer = "chars"

    def language(self, seq_len: int) -> Grids:
        require(seq_len >= CELLS, f"A grid has {CELLS} digits, but seq_len is {seq_len}. Set seq_len={CELLS}.")
        return Grids()

    def corpus(self, split: SplitName, seq_len: int, cache: Path) -> Corpus:
        texts = sorted(self.language(seq_len).texts)
        return Corpus("grids", [self.kind, texts], lambda: map(Record, texts))


class RandomWords(Language):
    def __init__(self, length: int) -> None:
        self.length, self.size = length, len(WORDS) ** length

    def canonical(self, text: str) -> str:
        return " ".join(text.split())

    def is_valid(self, text: str) -> bool:
        return len(words := text.split()) == self.length and set(words) <= set(WORDS)


@register("source", "random")
@dataclass
class RandomSource(GeneratedSource):
    """No model can have a perplexity below the number of words, so this text exposes leaks."""

    train_size: Count = 4_000
    valid_size: Count = 500

    def language(self, seq_len: int) -> RandomWords:
        return RandomWords(seq_len)

    def corpus(self, split: SplitName, seq_len: int, cache: Path) -> Corpus:
        def draw(random: Random) -> str:
            """The first word has its space too, so that a word is the same token at every position."""
            return "".join(f" {word}" for word in random.choices(WORDS, k=seq_len))

        return self.drawn("random words", [WORDS, seq_len], split, draw)
