"""`data.spelling=fixed`: each position holds one part of a problem. A checkpoint keeps it as its tokenizer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from ccdd.common.errors import UserError, located, require
from ccdd.data.corpus import ReadyRows
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.puzzles.base import Problem, Puzzle

# [N, K]: a row of numbers for each problem, its prompt's first and then its answer's. Each spelling says which.
Values = NDArray[np.integer[Any]]
Keys = NDArray[np.uint64]


def scatter(count: int) -> Keys:
    """Random 64-bit numbers, always the same. Sums of them serve as hashes."""
    return np.random.RandomState(0).randint(0, 2**64, count, dtype=np.uint64)


class Spelling(Tokenizer, ABC):
    """Spells the problems of one size as rows of `length` tokens. `symbols` is the text of each token.

    The model writes each position from `prompt_length` on, unless its token is below `clue_ids`. `causal` marks a
    form for models that read from the left, where a puzzle needs one.
    """

    puzzle: str
    length: int
    prompt_length: int
    prompt_values: int
    answer_values: int
    clue_ids = 0
    separator = ""  # between the values of an answer, in the public format

    def __init__(self, rules: Puzzle, size: int, symbols: Sequence[str], causal: bool = False) -> None:
        vocabulary = {f"{number}:{symbol}": number for number, symbol in enumerate(symbols)}
        super().__init__(tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])), "fixed")
        self.rules, self.size, self.causal = rules, size, causal
        self.symbols = [*symbols, "", "?"]  # then the mask and end-of-text, which no row holds
        self._refusal = f"A model with data.spelling=fixed reads no other text. Give it {self.puzzle}{size} problems."

    @abstractmethod
    def read_prompt(self, prompt: str) -> list[int]:
        """The values of a normalised prompt. Raises `UserError` if they do not fit."""

    @abstractmethod
    def read_answer(self, answer: str) -> list[int]:
        """The values of a well-formed answer."""

    def spell(self, values: Values) -> Values:
        """Tokens [N, length]."""
        return values

    @abstractmethod
    def write_prompt(self, tokens: Sequence[int]) -> str:
        """A row's prompt in the public format."""

    def write_answer(self, prompt: str, pieces: Sequence[str]) -> str:
        """The answer in the public format, from the text of a row's tokens, whatever the model wrote."""
        return self.separator.join(pieces[self.prompt_length :])

    def answer_bytes(self, values: Values) -> Values:
        """[N]: the length of each answer in the public format."""
        return np.full(len(values), len(self.separator.join("0" * self.answer_values)))

    @abstractmethod
    def keys(self, values: Values) -> Keys:
        """[N]: equal where `Puzzle.identity` is. It reads only the prompts' values."""

    @abstractmethod
    def draw(self, random: np.random.RandomState) -> Values:
        """Some problems with the distribution of `Puzzle.generate`, in a few array operations."""

    def in_groups(self, values: Values, groups: Iterable[str]) -> NDArray[np.bool_]:
        """[N]: whether `Puzzle.group` is one of `groups`."""
        return np.zeros(len(values), dtype=bool)

    def values(self, prompt: str, answer: str | None = None) -> list[int]:
        """Of any prompt, which is checked. Without an answer, a placeholder stands for it."""
        prompt = self.rules.normalise(prompt)
        size = self.rules.size_of(prompt)
        require(
            size == self.size, f"The puzzle has size {size}, but this model holds only size {self.size}. Change it."
        )
        written = [1] * self.answer_values if answer is None else self.read_answer(self.rules.normalise_answer(answer))
        return self.read_prompt(prompt) + written

    def values_of(self, problems: Iterable[Problem], place: str, answers: bool = True) -> Values:
        """`place` names the problems in an error."""
        rows = []
        for number, (prompt, answer) in enumerate(problems, 1):
            with located(f"Problem {number} of {place}"):
                rows.append(self.values(prompt, answer if answers else None))
        return np.array(rows)

    def problems_of(self, values: Values) -> Iterator[Problem]:
        for tokens in self.spell(values).tolist():
            prompt = self.write_prompt(tokens)
            yield Problem(prompt, self.write_answer(prompt, self.pieces(tokens)))

    def ready_rows(self, values: Values) -> ReadyRows:
        tokens = self.spell(values)
        spans = (~self.scored(tokens)).sum(1), np.full(len(tokens), self.length), self.answer_bytes(values)
        return ReadyRows(tokens, np.column_stack(spans), self.clue_ids)

    def scored(self, tokens: Values) -> NDArray[np.bool_]:
        """[N, length]: what the model writes."""
        return (np.arange(self.length) >= self.prompt_length) & (tokens >= self.clue_ids)

    def templates(self, prompts: Iterable[str]) -> Values:
        """[N, length], with masks where the model is to write."""
        tokens = self.spell(np.array([self.values(prompt) for prompt in prompts]))
        return np.where(self.scored(tokens), self.mask_id, tokens)

    def encode(self, text: str) -> list[int]:
        """A prompt and its answer on two lines, as `generate` gives them. A prompt alone leaves masks."""
        prompt, _, answer = text.strip().partition("\n")
        try:
            tokens = self.spell(np.array([self.values(prompt, answer)])) if answer else self.templates([prompt])
        except UserError as error:
            raise UserError(f"{self._refusal}\n{error}") from error
        return tokens[0].tolist()

    def encode_batch(self, texts: list[str], aliased: bool = False) -> list[tokenizers.Encoding]:
        raise UserError(self._refusal)

    def pieces(self, ids: Iterable[int]) -> list[str]:
        return [self.symbols[token] for token in ids]

    def state(self) -> dict[str, Any]:
        return super().state() | {"spelling": {"puzzle": self.puzzle, "size": self.size, "causal": self.causal}}
