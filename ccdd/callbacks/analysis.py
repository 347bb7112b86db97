"""Probing and in-context learning, measured during training. Neither changes a weight or a random number."""

import logging
from abc import abstractmethod
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import Callback, Trainer

from ccdd.callbacks.ema import EMA
from ccdd.common.errors import UserError, require
from ccdd.common.options import validated
from ccdd.data.corpus import Source
from ccdd.evaluation.icl.data import DataSets
from ccdd.evaluation.icl.task import Study
from ccdd.evaluation.probing.features import collect
from ccdd.evaluation.probing.probes import Grid, Prober, shortage
from ccdd.evaluation.probing.problems import ProblemSet, plan_generation
from ccdd.evaluation.settings import IclOptions, ProbeOptions
from ccdd.models.model import Model
from ccdd.modules.data import VALIDATION_BATCH
from ccdd.modules.statistics import Statistics
from ccdd.puzzles.source import PuzzleSource

log = logging.getLogger(__name__)


class Analysis(Callback):
    """Runs every so many optimizer steps and at the last, on the averaged weights if an EMA callback precedes it."""

    name: str

    def __init__(self, every: int | None, batch_size: int) -> None:
        require(every, f"{self.name}.every is {every}. Give the steps between two runs.")
        self.every, self.batch_size = every or 1, batch_size

    @abstractmethod
    def measure(self, model: Model, seed: int, is_first_rank: bool) -> dict[str, float | None]:
        """Every rank makes the same passes. Only the first rank's figures are logged."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        out_of_epochs = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        last = trainer.global_step == trainer.max_steps or out_of_epochs
        if pl_module.grad_norm is None or (trainer.global_step % self.every and not last):
            return
        with ExitStack() as stack:
            for callback in trainer.callbacks:  # type: ignore[attr-defined]
                if isinstance(callback, Statistics | EMA):  # as in a validation, it is untimed and uses the average
                    callback.on_validation_start(trainer, pl_module)
                    stack.callback(callback.on_validation_end, trainer, pl_module)
            try:
                figures = self.measure(
                    stack.enter_context(pl_module.as_model()), pl_module.recipe.validation_seed, trainer.is_global_zero
                )
            except UserError as error:
                log.warning(f"Step {trainer.global_step}: {self.name} is skipped. {error}")
                return
        pl_module.record({f"{self.name}/{key}": value for key, value in figures.items() if value is not None})


class Probing(Analysis):
    """Probes the hidden states during training, and logs the figures as `probe/…`.

    Args:
        source: A puzzle's `data.source`. It is not needed with `benchmark` or `file`.
        batch_size: The samples that are drawn at once.
        **settings: The `probe` options of `ccdd train`.

    Example:
        lightning.Trainer(callbacks=[ccdd.EMA(), ccdd.Probing(data.source, every=500)])
    """

    name = "probe"

    def __init__(self, source: Source | None = None, batch_size: int = VALIDATION_BATCH, **settings: Any) -> None:
        options = validated(ProbeOptions, settings, "probe.")
        super().__init__(options.every, batch_size)
        if options.benchmark_name != "puzzles":
            problem_set = ProblemSet.of_table(options)
        elif isinstance(source, PuzzleSource):
            problem_set = ProblemSet.of_puzzles(options, source, source.problems("valid"))
        else:
            raise UserError("probe.every needs problems: train on a puzzle, or set probe.benchmark or probe.file.")
        self.options, self.problem_set = options, problem_set.part(0, options.limit)

    def measure(self, model: Model, seed: int, is_first_rank: bool) -> dict[str, float | None]:
        options, problem_set = self.options, self.problem_set
        generation = plan_generation(options, model.spec.sampler, seed)
        if model.spec.method.causal:  # it has one state to read, at the prompt's last token
            generation = replace(generation, steps=(0,))
        canvases, read = problem_set.canvases(model, options.regions), partial(problem_set.benchmark.answer, model)
        features = collect(model, canvases, read, generation, self.batch_size)
        if not is_first_rank:
            return {}
        labels = problem_set.grade(features.answers)
        accuracy: dict[str, float | None] = {"accuracy": float(labels.mean())}
        if reason := shortage(labels):
            log.warning(f"The probe is skipped: {reason}")
            return accuracy
        grid = Grid.fit(features.streams["tokens"], labels, Prober(options.components, jobs=1), options.shuffles, seed)
        found = grid.summary(generation.steps)
        by_step = {f"auc_step_{step}": figures["auc_nested"] for step, figures in found["by_step"].items()}
        return accuracy | {key: found[key] for key in ("auc_nested", "auc_shuffled")} | by_step


class InContextLearning(Analysis):
    """Measures in-context learning during training, and logs the figures as `icl/…`.

    Args:
        batch_size: The prompts that are answered at once.
        **settings: The `icl` options of `ccdd train`.

    Example:
        lightning.Trainer(callbacks=[ccdd.EMA(), ccdd.InContextLearning(every=500)])
    """

    name = "icl"

    def __init__(self, batch_size: int = VALIDATION_BATCH, **settings: Any) -> None:
        options = validated(IclOptions, settings, "icl.")
        super().__init__(options.every, batch_size)
        if not (options.binary or options.file or options.folder):
            options = replace(options, binary="words")
        self.options, self.library = options, DataSets(options, 0)
        self.library.load(options.experiments)  # a missing file stops the run now, and not at its first interval
        self.study: Study | None = None

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.study = None  # it holds the model of an earlier fit

    def measure(self, model: Model, seed: int, is_first_rank: bool) -> dict[str, float | None]:
        self.study = self.study or Study(model, self.options, self.library, fit=True)
        results = self.study.run(self.batch_size)[0]
        keys = ("accuracy", "recency_gap", "ddr", "deviation", "outside")
        return {f"{name}_{key}": found[key] for name, found in results.items() for key in keys if key in found}
