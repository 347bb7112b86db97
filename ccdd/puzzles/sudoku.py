"""Sudoku: the grid's digits row by row with 0 for a blank, answered by the whole solved grid."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from math import isqrt
from random import Random

import numpy as np

from ccdd.common.errors import UserError, require
from ccdd.common.registry import register
from ccdd.puzzles.base import Problem, Puzzle
from ccdd.puzzles.spelling import Keys, Spelling, Values, scatter

CLUES_4 = (6, 7, 8)
PASSES_9 = 6  # the sparsest of this many has the clue counts and the difficulty of Kyubyong Park's puzzles
DRAWS = 1_024  # under the fixed spelling, made together
VARIANTS = {4: 4, 9: 256}  # of each newly generated puzzle


@cache
class Board:
    """The geometry of one size. A set of cells is an integer with a bit for each."""

    def __init__(self, size: int) -> None:
        side = isqrt(size)
        self.size = size
        self.digits = "123456789"[:size]
        self.cells = range(size * size)
        self.homes = [  # each cell's row, column and box, numbered as one list of units
            (row, size + column, 2 * size + row // side * side + column // side)
            for row in range(size)
            for column in range(size)
        ]
        units = [sum(1 << cell for cell in self.cells if unit in self.homes[cell]) for unit in range(3 * size)]
        self.around = [[units[unit] ^ (1 << cell) for unit in self.homes[cell]] for cell in self.cells]
        self.apart = [~(row | column | box) for row, column, box in self.around]
        self.free = [[digit for digit in range(size) if not used >> digit & 1] for used in range(1 << size)]

    def repeats(self, grid: str) -> bool:
        """Whether a row, column or box holds a digit twice."""
        held = [(unit, digit) for digit, home in zip(grid, self.homes, strict=True) if digit != "0" for unit in home]
        return len(set(held)) < len(held)

    def fill(self, random: Random) -> list[int]:
        """A solved grid of digits from 0, found by backtracking over digits in random order."""
        used, grid = [0] * (3 * self.size), [0] * len(self.cells)

        def extend(cell: int) -> bool:
            if cell == len(grid):
                return True
            row, column, box = self.homes[cell]
            before = used[row], used[column], used[box]
            free = self.free[before[0] | before[1] | before[2]].copy()
            while free:
                grid[cell] = free.pop(int(random.random() * len(free)))
                bit = 1 << grid[cell]
                used[row], used[column], used[box] = before[0] | bit, before[1] | bit, before[2] | bit
                if extend(cell + 1):
                    return True
            used[row], used[column], used[box] = before
            return False

        extend(0)
        return grid

    def blanks(self, grid: list[int], random: Random, most: int) -> int:
        """Up to `most` cells to blank, tried once each in random order.

        A clue goes only if the remaining ones leave its digit no other place in its row, its column or its box. It
        can then be deduced again, so the solution stays unique.
        """
        clues: list[list[int]] = [[] for _ in self.digits]
        for cell, digit in enumerate(grid):
            clues[digit].append(cell)
        blank, apart, draw = 0, self.apart, random.random
        for cell in sorted(self.cells, key=lambda _: draw()):
            places, same = blank, clues[grid[cell]]
            for other in same:
                if other != cell:
                    places &= apart[other]
            row, column, box = self.around[cell]
            if not (places & row and places & column and places & box):
                same.remove(cell)
                blank |= 1 << cell
                if blank.bit_count() == most:
                    break
        return blank


@register("puzzle", "sudoku")
class Sudoku(Puzzle):
    sizes = (4, 9)
    alphabet = "0123456789"
    instruction = (
        "Solve the Sudoku, whose 16 or 81 cells are given row by row with 0 for a blank, so that every row, column "
        "and box holds each digit once. Answer only with the digits of the whole solved grid, row by row, without "
        "spaces."
    )

    def normalise(self, prompt: str) -> str:
        prompt = prompt.strip().replace(".", "0")
        size = self.size_of(prompt)
        if wrong := re.search(f"[^0-{size if len(prompt) == 16 else 9}]", prompt):
            raise UserError(
                f"Cell {wrong.start() + 1} of the Sudoku is {wrong[0]!r}. Write a digit of the grid, or 0 or . for a "
                "blank. If a spreadsheet made a number of the puzzle, import its column as text."
            )
        require(
            size in self.sizes and len(prompt) == size * size,
            f"The Sudoku has {len(prompt)} cells. Write all 16 or 81 on one line, with any leading zeros.",
        )
        return prompt

    def size_of(self, prompt: str) -> int:
        return isqrt(len(prompt))

    def contradiction(self, prompt: str) -> str | None:
        return "a row, column or box repeats a clue" if Board(self.size_of(prompt)).repeats(prompt) else None

    def solves(self, prompt: str, answer: str) -> bool:
        board = Board(self.size_of(prompt))
        return (
            len(answer) == len(prompt)
            and set(answer) == set(board.digits)
            and all(clue in ("0", digit) for clue, digit in zip(prompt, answer, strict=True))
            and not board.repeats(answer)
        )

    def generate(self, size: int, random: Random) -> Iterator[Problem]:
        """Each from a newly filled grid."""
        board = Board(size)
        while True:
            grid = board.fill(random)
            if size == 4:
                wanted, blank = len(grid) - random.choice(CLUES_4), 0
                while blank.bit_count() < wanted:
                    blank = board.blanks(grid, random, wanted)
            else:
                blank = max((board.blanks(grid, random, len(grid)) for _ in range(PASSES_9)), key=int.bit_count)
            answer = "".join([board.digits[digit] for digit in grid])
            yield Problem("".join(["0" if blank >> cell & 1 else answer[cell] for cell in board.cells]), answer)

    def fixed_spelling(self, size: int, causal: bool) -> Spelling:
        return SudokuSpelling(self, size, causal)


class SudokuSpelling(Spelling):
    """The grid in place. Its values are the clues, with 0 for a blank, then the solved grid.

    A digit has one token as a clue and another as an answer. A causal model reads all the clues before the grid.
    """

    puzzle = "sudoku"

    def __init__(self, rules: Puzzle, size: int, causal: bool) -> None:
        super().__init__(rules, size, ["0", *"123456789"[:size] * 2], causal)
        self.cells = self.prompt_values = self.answer_values = size * size
        self.clue_ids, self.prompt_length = size + 1, self.cells * causal
        self.length = self.prompt_length + self.cells

    def read_prompt(self, prompt: str) -> list[int]:
        return list(map(int, prompt))

    def read_answer(self, answer: str) -> list[int]:
        require(
            len(answer) == self.cells and set(answer) <= set(self.symbols[1 : self.clue_ids]),
            f"{answer[:90]!r} is not a Sudoku answer. Write the {self.cells} digits of the whole grid.",
        )
        return list(map(int, answer))

    def spell(self, values: Values) -> Values:
        clues, grid = values[:, : self.cells], values[:, self.cells :]
        return np.hstack([clues[:, : self.prompt_length], np.where(clues > 0, clues, grid + self.size)])

    def write_prompt(self, tokens: Sequence[int]) -> str:
        return "".join(self.pieces(token if token < self.clue_ids else 0 for token in tokens[: self.cells]))

    def keys(self, values: Values) -> Keys:
        return values[:, : self.cells].astype(np.uint64) @ scatter(self.cells)

    def _lines(self, random: np.random.RandomState) -> Values:
        """[DRAWS, size]: the bands in a random order, and the lines of each in another."""
        side = isqrt(self.size)
        bands, within = (random.random_sample((DRAWS, *shape)).argsort() for shape in ((side,), (side, side)))
        return (bands[:, :, None] * side + within).reshape(DRAWS, -1)

    def draw(self, random: np.random.RandomState) -> Values:
        """New puzzles, each under many symmetries: these keep the solution unique, and the puzzle as hard."""
        problems = islice(self.rules.generate(self.size, Random(random.bytes(16))), DRAWS // VARIANTS[self.size])
        bases = np.array([list(map(int, prompt + answer)) for prompt, answer in problems], np.int8)
        cells = self._lines(random)[:, :, None] * self.size + self._lines(random)[:, None]
        cells = np.where(random.random_sample((DRAWS, 1, 1)) < 0.5, cells, cells.swapaxes(1, 2)).reshape(DRAWS, -1)
        names = np.pad(random.random_sample((DRAWS, self.size)).argsort() + 1, ((0, 0), (1, 0))).astype(np.int8)
        rows = np.arange(DRAWS)[:, None]
        return names[rows, bases[rows % len(bases), np.hstack([cells, cells + self.cells])]]
