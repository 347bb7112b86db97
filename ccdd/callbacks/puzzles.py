"""Puzzle accuracy at every validation."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from ccdd.evaluation.solving import solve
from ccdd.puzzles.base import Puzzle


class PuzzleAccuracy(Callback):
    """Every rank solves every problem, as a sharded model needs all ranks in each pass."""

    def __init__(self, rules: Puzzle, prompts: list[str], batch_size: int) -> None:
        self.rules, self.prompts, self.batch_size = rules, prompts, batch_size

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        spec, seed, device = pl_module.spec, pl_module.recipe.seed, pl_module.device
        with pl_module.uncompiled(), trainer.precision_plugin.forward_context():
            answers = solve(pl_module.denoiser, spec, self.prompts, spec.sampler, seed, self.batch_size, device)
        correct = sum(
            self.rules.grade(prompt, answer.text) for prompt, answer in zip(self.prompts, answers, strict=True)
        )
        pl_module.record({"val/accuracy": correct / len(answers)})
