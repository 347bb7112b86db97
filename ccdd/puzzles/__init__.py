"""Each puzzle's generator, format and grader. The public interface is `grade`."""

from ccdd.puzzles.base import load_puzzle

__all__ = ["grade"]


def grade(name: str, prompt: str, answer: str) -> bool:
    """Whether `answer` solves `prompt` by the rules of the puzzle `name`: "sudoku", "sat" or "countdown".

    A malformed answer is wrong. A malformed prompt or an unknown name raises `UserError`.
    """
    return load_puzzle(name).grade(prompt, answer)
