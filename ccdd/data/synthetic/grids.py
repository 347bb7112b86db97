"""The 288 solved 4×4 Sudoku grids: a language small enough to compare a sampler with, text by text."""

from dataclasses import dataclass
from functools import cache
from itertools import permutations
from pathlib import Path

from ccdd.common.errors import require
from ccdd.common.registry import register
from ccdd.data.corpus import Corpus, Language, Record, Source, SplitName

CELLS = 16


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
    kind = "grids"
    default_tokenizer = "chars"

    def language(self, seq_len: int) -> Grids:
        require(seq_len >= CELLS, f"A grid has {CELLS} digits, but seq_len is {seq_len}. Set seq_len={CELLS}.")
        return Grids()

    def corpus(self, split: SplitName, seq_len: int, cache: Path) -> Corpus:
        texts = sorted(self.language(seq_len).texts)
        return Corpus("grids", [self.kind, texts], lambda: map(Record, texts))
