"""Puzzle accuracy at every validation."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from ccdd.evaluation.puzzles.solving import solve
from ccdd.puzzles.base import Puzzle


class PuzzleAccuracy(Callback):
    def __init__(self, rules: Puzzle, prompts: list[str], batch_size: int) -> None:
        self.rules, self.prompts, self.batch_size = rules, prompts, batch_size

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        with pl_module.as_model() as model:
            answers = solve(model, self.prompts, model.spec.sampler, pl_module.recipe.validation_seed, self.batch_size)
        correct = sum(
            self.rules.grade(prompt, answer.text) for prompt, answer in zip(self.prompts, answers, strict=True)
        )
        pl_module.record({"val/accuracy": correct / len(answers)})
