"""Choosing problems so that no split holds a problem of another."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tqdm import tqdm

from ccdd.common.errors import require
from ccdd.puzzles.base import Problem, Puzzle

logger = logging.getLogger(__name__)

WINDOW = 5_000  # draws over which the share of new problems is measured
LEAST_NEW = 0.05


@dataclass(frozen=True)
class HeldOut:
    """The problems that a split may not hold."""

    rules: Puzzle
    identities: frozenset[str] = frozenset()
    groups: frozenset[str] = frozenset()

    def plus(self, problems: Iterable[Problem]) -> "HeldOut":
        identities = self.identities.union(self.rules.identity(problem.prompt) for problem in problems)
        return HeldOut(self.rules, identities, self.groups)

    def __contains__(self, problem: Problem) -> bool:
        return self.rules.group(problem.prompt) in self.groups or self.rules.identity(problem.prompt) in self.identities


def hold_out(rules: Puzzle, test: Sequence[Problem], candidates: Iterable[Problem]) -> HeldOut:
    """The test problems, and their groups unless those cover more than half of the candidates for training."""
    groups = frozenset(group for problem in test if (group := rules.group(problem.prompt)) is not None)
    covered = [rules.group(problem.prompt) in groups for problem in candidates] if groups else []
    if 2 * sum(covered) > len(covered):
        logger.warning(
            "The test problems' %d targets cover most of the training data, so only the problems are held out",
            len(groups),
        )
        groups = frozenset()
    return HeldOut(rules, groups=groups).plus(test)


def take_distinct(draws: Iterator[Problem], count: int, held_out: HeldOut, option: str) -> list[Problem]:
    """The first `count` different problems that are not held out. Gives up once new ones are rare."""
    found: dict[str, Problem] = {}
    drawn = before = 0
    with tqdm(desc="Generating", total=count, unit=" puzzles", delay=5, mininterval=1, leave=False) as progress:
        while len(found) < count:
            problem = next(draws)
            identity = held_out.rules.identity(problem.prompt)
            if not (
                identity in found
                or identity in held_out.identities
                or held_out.rules.group(problem.prompt) in held_out.groups
            ):
                found[identity] = problem
                progress.update()
            drawn += 1
            if drawn % WINDOW == 0 and len(found) < count:
                require(
                    len(found) - before >= LEAST_NEW * WINDOW,
                    f"{option}={count} asks for too many different problems: new ones ran out at {len(found)}. "
                    "Lower it to that or less.",
                )
                before = len(found)
    return list(found.values())
