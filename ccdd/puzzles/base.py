"""What every puzzle provides, and how one is found by its name."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import is_dataclass
from random import Random
from typing import Any, ClassVar, NamedTuple

from ccdd.common.errors import UserError, require
from ccdd.common.options import NoOptions, validated
from ccdd.common.registry import lookup


class Problem(NamedTuple):
    """One instance of a puzzle.

    Args:
        prompt: What the model is given.
        answer: One correct answer, or "" where a test file gives none.

    Example:
        ccdd.Problem("2,4,7,20", "7-2=5,5*4=20")
    """

    prompt: str
    answer: str


class Puzzle(ABC):
    """The rules of one puzzle. Only `normalise` and `grade` take a prompt that is not yet normalised.

    If a subclass is a dataclass, its fields are set by `data.options`.

    Example:
        @ccdd.register("puzzle", "reverse")
        class Reverse(ccdd.Puzzle):
            sizes, alphabet, instruction = (4,), "0123456789", "Reverse the digits."
            ...  # normalise, size_of, solves and generate
    """

    sizes: ClassVar[tuple[int, ...]]
    alphabet: ClassVar[str]  # every character of a normalised prompt or answer, at any size
    instruction: ClassVar[str]  # the task and the answer's format, for a model that was not trained on it

    @abstractmethod
    def normalise(self, prompt: str) -> str:
        """The prompt as models see it. Raises `UserError` if it is malformed."""

    @abstractmethod
    def size_of(self, prompt: str) -> int: ...

    @abstractmethod
    def solves(self, prompt: str, answer: str) -> bool:
        """Whether a normalised answer, which may be any text, is correct."""

    @abstractmethod
    def generate(self, size: int, random: Random) -> Iterator[Problem]:
        """Independent draws without end. They may repeat."""

    def generate_test(self, size: int, random: Random) -> Iterator[Problem]:
        return self.generate(size, random)

    def normalise_answer(self, answer: str) -> str:
        return answer.strip()

    def identity(self, prompt: str) -> str:
        """The same for all the ways of writing one problem."""
        return prompt

    def group(self, prompt: str) -> str | None:
        """What a test problem keeps out of training besides itself: every problem of the same group."""
        return None

    def contradiction(self, prompt: str) -> str | None:
        """Why a well-formed prompt has no answer, where that is quick to see."""
        return None

    def shortest_answer(self, prompt: str) -> int:
        """A number of characters that every correct answer has at least."""
        return 1

    def fixed_spelling(self, size: int, causal: bool) -> Any:
        """Its `Spelling`, which builds on these rules."""
        raise UserError("Only Sudoku, 3-SAT and Countdown have a fixed spelling. Use data.spelling=chars.")

    def grade(self, prompt: str, answer: str) -> bool:
        return self.solves(self.normalise(prompt), self.normalise_answer(answer))

    def their_grade(self, prompt: str, answer: str, reference: str) -> bool:
        """The score of HKUNLP/diffusion-vs-ar: the answer's first word is the reference. False without a reference."""
        return bool(reference) and answer.strip().split(" ")[0] == reference


def close_up(text: str, separators: str) -> str:
    """The text without whitespace at its ends or around its separators. Whitespace between two values stays."""
    text = " ".join(text.split())
    return re.sub(f" ?([{re.escape(separators)}]) ?", r"\1", text) if " " in text else text


def load_puzzle(name: str, options: dict[str, Any] | None = None) -> Puzzle:
    part = lookup("puzzle", name)
    require(isinstance(part, type) and issubclass(part, Puzzle), f"The puzzle {name!r} must subclass ccdd.Puzzle.")
    fields: Any = part if is_dataclass(part) else NoOptions
    checked = validated(fields, options or {}, "data.options.")
    return checked if is_dataclass(part) else part()
