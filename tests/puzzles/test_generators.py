from collections import Counter
from itertools import islice, product
from math import isqrt
from random import Random

import numpy as np
import pytest

from ccdd.common.storage import fingerprint
from ccdd.puzzles import grade
from ccdd.puzzles.base import load_puzzle
from ccdd.puzzles.countdown import TEST_TARGETS, solve
from ccdd.puzzles.files import read_problems


def draw(name, size, count, seed=0):
    return list(islice(load_puzzle(name).generate(size, Random(seed)), count))


def sudoku_solutions(grid):
    """Exhaustive search, which shares nothing with the generator."""
    size = isqrt(len(grid))
    side = isqrt(size)

    def options(cell):
        row, column = divmod(cell, size)
        corner = row // side * side * size + column // side * side
        box = "".join(grid[corner + i * size :][:side] for i in range(side))
        return set("123456789"[:size]) - set(grid[row * size :][:size] + grid[column::size] + box)

    blanks = [cell for cell, digit in enumerate(grid) if digit == "0"]
    if not blanks:
        return [grid]
    cell = min(blanks, key=lambda blank: len(options(blank)))
    return [found for digit in options(cell) for found in sudoku_solutions(grid[:cell] + digit + grid[cell + 1 :])]


# A checkpoint knows its training problems by their seed, so a seed must keep giving the same ones.
@pytest.mark.parametrize(
    ("name", "size", "digest"),
    [
        ("sudoku", 4, "8a04bdb376c8b2ea"),
        ("sudoku", 9, "6d30a57ca066e9e0"),
        ("sat", 5, "115bc41b889739aa"),
        ("sat", 7, "a8b71288a8928f9c"),
        ("sat", 9, "936954c3866d1be0"),
        ("countdown", 3, "6a18a5f467e6062d"),
        ("countdown", 4, "f957c01b61bcf6ca"),
        ("countdown", 5, "42ca4f386bd0126b"),
    ],
)
def test_generators_are_correct_and_seeded(name, size, digest):
    rules, problems = load_puzzle(name), draw(name, size, 20)
    assert fingerprint(problems) == digest
    assert draw(name, size, 1, seed=1) != problems[:1]
    for prompt, answer in problems:
        assert grade(name, prompt, answer)
        assert (rules.normalise(prompt), rules.size_of(prompt)) == (prompt, size)
        assert set(prompt + answer) <= set(rules.alphabet)


@pytest.mark.parametrize(("size", "count", "clues"), [(4, 500, 7), (9, 50, 33.8)])
def test_sudoku_has_one_solution(size, count, clues):
    assert len(sudoku_solutions("0" * 16)) == 288
    problems = draw("sudoku", size, count)
    for prompt, answer in problems:
        assert sudoku_solutions(prompt) == [answer]
    assert np.mean([size * size - prompt.count("0") for prompt, _ in problems]) == pytest.approx(clues, abs=0.4)


@pytest.mark.parametrize(("size", "clauses"), [(5, 41), (7, 45), (9, 51)])
def test_formulas_have_distinct_clauses(size, clauses):
    for prompt, _ in draw("sat", size, 50):
        assert len(set(prompt.split("/"))) == prompt.count("/") + 1 == clauses


def test_planting_does_not_favour_formulas_with_many_solutions():
    """In the public 9-variable file 39% have several solutions. Planting alone gives far more."""
    assignments = np.array(list(product(*zip("123456789", "bcdefghij", strict=True))))
    true = {literal: (assignments == literal).any(1) for literal in "123456789bcdefghij"}
    counts = [
        np.all([true[a] | true[b] | true[c] for a, _, b, _, c in prompt.split("/")], axis=0).sum()
        for prompt, _ in draw("sat", 9, 600)
    ]
    assert np.mean(np.array(counts) > 1) == pytest.approx(0.39, abs=0.06)


def test_countdown_targets_are_uniform():
    numbers = np.array([prompt.split(",") for prompt, _ in draw("countdown", 3, 4550)], dtype=int)
    targets = Counter(numbers[:, -1].tolist())
    assert sorted(targets) == list(range(10, 101))
    assert sum((count - 50) ** 2 / 50 for count in targets.values()) < 135  # chi-squared, 90 degrees of freedom
    assert (numbers[:, :-1].min(), numbers[:, :-1].max()) == (1, 99)


def test_the_countdown_search():
    numbers = np.array([[2, 4, 7], [1, 1, 1], [5, 5, 20], [3, 85, 5]])
    assert solve(numbers, np.array([20, 10, 20, 30])) == ["7-2=5,4*5=20", None, "5-5=0,20+0=20", "85+5=90,90/3=30"]


@pytest.mark.parametrize("size", [3, 4])
def test_the_countdown_search_gives_the_public_answers(public_data, size):
    problems = read_problems(public_data / "puzzles" / f"cd{size}_test.jsonl", load_puzzle("countdown"), size, True)
    numbers = np.array([prompt.split(",") for prompt, _ in problems], dtype=np.int64)
    assert solve(numbers[:, :-1], numbers[:, -1]) == [answer for _, answer in problems]
    assert set(numbers[:, -1].tolist()) == set(TEST_TARGETS[size])
