"""3-SAT: clauses such as `1,4,5/1,9,0`, answered by one literal for each variable, such as `1,2,3,9,5`."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, reduce
from itertools import combinations, cycle, islice, product
from operator import and_
from random import Random

import numpy as np
from numpy.typing import NDArray

from ccdd.common.errors import require
from ccdd.common.registry import register
from ccdd.puzzles.base import Problem, Puzzle, close_up
from ccdd.puzzles.spelling import Keys, Spelling, Values, scatter

# For each number of variables, the symbols of each variable and of its negation.
LITERALS = {
    5: list(zip("12345", "67890", strict=True)),
    7: list(zip("1234567", "bcdefgh", strict=True)),
    9: list(zip("123456789", "bcdefghij", strict=True)),
}
CLAUSES = {5: 41, 7: 45, 9: 51}  # the phase transition, 4.258 n + 58.26 n^(-2/3), rounded down
CLAUSE = re.compile("[0-9b-j],[0-9b-j],[0-9b-j]")
LETTER = re.compile("[b-j]")
DRAWS = 4_096  # under the fixed spelling, made together


@cache
def _assignments(size: int) -> list[tuple[str, ...]]:
    return list(product(*LITERALS[size]))


@cache
def _satisfying(size: int, clause: str) -> int:
    """A bit for each of `_assignments` that satisfies the clause."""
    literals = set(clause.split(","))
    return sum(1 << number for number, chosen in enumerate(_assignments(size)) if not literals.isdisjoint(chosen))


@cache
def _sorted_clause(clause: str) -> str:
    return "".join(sorted(set(clause.split(","))))


@register("puzzle", "sat")
class Sat(Puzzle):
    sizes = (5, 7, 9)
    alphabet = "0123456789bcdefghij,/"
    instruction = (
        "Satisfy the 3-SAT formula, in which / separates clauses, commas separate literals and digit i is variable i; "
        "the negations of variables 1, 2, 3, ... are b, c, d, ... if the formula has letters, and otherwise there are "
        "five variables whose negations are 6, 7, 8, 9, 0. Answer only with the true literal of each variable, in "
        "order and separated by commas."
    )

    def normalise(self, prompt: str) -> str:
        prompt = close_up(prompt, ",/")
        for number, clause in enumerate(prompt.split("/"), 1):
            require(
                CLAUSE.fullmatch(clause),
                f"Clause {number} of the formula is {clause[:20]!r}. Write three literals (0-9, b-j), such as 1,4,5.",
            )
        require(
            "0" not in prompt or not LETTER.search(prompt),
            "The formula has both 0 and letters. Write negations as 6 7 8 9 0 with 5 variables, and as b-j with more.",
        )
        return prompt

    def normalise_answer(self, answer: str) -> str:
        return close_up(answer, ",")

    def size_of(self, prompt: str) -> int:
        if not LETTER.search(prompt):
            return 5
        return 9 if any(literal in prompt for literal in "89ij") else 7

    def identity(self, prompt: str) -> str:
        return "/".join(sorted(set(map(_sorted_clause, prompt.split("/")))))

    def solution(self, prompt: str) -> str:
        """One satisfying assignment, or "" if there is none."""
        size = self.size_of(prompt)
        solutions = reduce(and_, (_satisfying(size, clause) for clause in prompt.split("/")))
        return ",".join(_assignments(size)[solutions.bit_length() - 1]) if solutions else ""

    def contradiction(self, prompt: str) -> str | None:
        return None if self.solution(prompt) else "no assignment satisfies the formula"

    def shortest_answer(self, prompt: str) -> int:
        return 2 * self.size_of(prompt) - 1

    def solves(self, prompt: str, answer: str) -> bool:
        variables, literals = LITERALS[self.size_of(prompt)], answer.split(",")
        chosen = set(literals)
        return (
            len(literals) == len(variables)
            and not any(chosen.isdisjoint(variable) for variable in variables)
            and not any(chosen.isdisjoint(clause.split(",")) for clause in prompt.split("/"))
        )

    def generate(self, size: int, random: Random) -> Iterator[Problem]:
        """Uniform over the satisfiable formulas of distinct clauses, each with a uniformly chosen solution.

        Planting an assignment draws a formula in proportion to its number of solutions, so a formula with k solutions
        is kept once in k times.
        """
        clauses = [",".join(clause) for three in combinations(LITERALS[size], 3) for clause in product(*three)]
        satisfying = {clause: _satisfying(size, clause) for clause in clauses}
        answers = [",".join(chosen) for chosen in _assignments(size)]
        allowed = [[clause for clause in clauses if satisfying[clause] >> n & 1] for n in range(len(answers))]
        while True:
            planted = random.randrange(len(answers))
            formula = random.sample(allowed[planted], CLAUSES[size])
            if random.random() * reduce(and_, map(satisfying.__getitem__, formula)).bit_count() < 1:
                yield Problem("/".join(formula), answers[planted])

    def fixed_spelling(self, size: int, causal: bool) -> Spelling:
        return SatSpelling(self, size, causal)


class SatSpelling(Spelling):
    """A token for each clause, then the true literal of each variable. Its values are these tokens.

    A clause is its set of literals. A formula with too few clauses repeats them, which changes nothing.
    """

    puzzle, separator = "sat", ","

    def __init__(self, rules: Puzzle, size: int, causal: bool) -> None:
        self.literals = [literal for variable in LITERALS[size] for literal in variable]
        clauses = [clause for count in (1, 2, 3) for clause in combinations(self.literals, count)]
        texts = [",".join(islice(cycle(clause), 3)) + "/" for clause in clauses]
        super().__init__(rules, size, self.literals + texts)
        self.clause_ids = {frozenset(clause): number for number, clause in enumerate(clauses, len(self.literals))}
        self.prompt_values, self.answer_values = CLAUSES[size], size
        self.prompt_length, self.length = CLAUSES[size], CLAUSES[size] + size

    def read_prompt(self, prompt: str) -> list[int]:
        clauses = dict.fromkeys(self.clause_ids[frozenset(clause.split(","))] for clause in prompt.split("/"))
        require(
            len(clauses) <= self.prompt_values,
            f"The formula has {len(clauses)} different clauses, but the fixed spelling of {self.size} variables has "
            f"room for {self.prompt_values}. Longer formulas need a model with data.spelling=chars.",
        )
        return list(islice(cycle(clauses), self.prompt_values))

    def read_answer(self, answer: str) -> list[int]:
        given = answer.split(",")
        chosen = [number for number, literal in enumerate(self.literals) if literal in given]
        require(
            len(given) == self.size and [number // 2 for number in chosen] == list(range(self.size)),
            f"{answer[:60]!r} is not a 3-SAT answer. Write one literal of each of the {self.size} variables.",
        )
        return chosen

    def write_prompt(self, tokens: Sequence[int]) -> str:
        return "".join(dict.fromkeys(self.pieces(tokens[: self.prompt_length])))[:-1]

    def keys(self, values: Values) -> Keys:
        clauses = np.sort(values[:, : self.prompt_values])
        clauses[:, 1:] *= clauses[:, 1:] != clauses[:, :-1]
        weights = scatter(len(self.literals) + len(self.clause_ids))
        weights[0] = 0  # which now stands for each repeat
        return weights[clauses].sum(1)

    @cached_property
    def _tables(self) -> tuple[Values, Values, NDArray[np.uint32]]:
        """The assignments' literals, the clauses that each satisfies, and by clause a bit for each assignment."""
        variables = [(2 * variable, 2 * variable + 1) for variable in range(self.size)]
        assignments = np.array(list(product(*variables)), np.int16)
        triples = np.array([clause for three in combinations(variables, 3) for clause in product(*three)])
        ids = np.array([self.clause_ids[frozenset(self.literals[i] for i in triple)] for triple in triples], np.int16)
        holds = np.zeros((ids.max() + 1, len(assignments)), dtype=bool)
        holds[ids] = (assignments[:, triples // 2] == triples).any(-1).T
        allowed = np.array([np.flatnonzero(column) for column in holds.T], np.int16)
        return assignments, allowed, np.packbits(holds, axis=1).view(np.uint32)

    def draw(self, random: np.random.RandomState) -> Values:
        """As `Sat.generate`: plants an assignment, and keeps a formula with k solutions once in k times."""
        assignments, allowed, satisfying = self._tables
        planted = random.randint(len(assignments), size=DRAWS)
        pool, choices = allowed[planted].ravel(), allowed.shape[1]
        starts, clauses = np.arange(DRAWS) * choices, np.empty((self.prompt_values, DRAWS), np.int16)
        for taken, row in enumerate(clauses):  # the first steps of a shuffle
            places = starts + (random.random_sample(DRAWS) * (choices - taken)).astype(np.int64)
            row[:] = pool[places]
            pool[places] = pool[starts + choices - taken - 1]
        solutions = np.unpackbits(np.bitwise_and.reduce(satisfying.take(clauses, 0)).view(np.uint8), axis=1).sum(1)
        return np.hstack([clauses.T, assignments[planted]])[random.random_sample(DRAWS) * solutions < 1]
