"""Probing and in-context learning, measured during training. Neither changes a weight or a random number."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import Callback, Trainer

from ccdd.common.errors import UserError, require
from ccdd.data.corpus import Source
from ccdd.evaluation.icl.data import DataSets
from ccdd.evaluation.icl.settings import IclOptions
from ccdd.evaluation.icl.study import Study
from ccdd.evaluation.probing.features import collect
from ccdd.evaluation.probing.grid import Grid
from ccdd.evaluation.probing.probes import Prober, shortage
from ccdd.evaluation.probing.problems import ProblemSet, plan_generation
from ccdd.evaluation.probing.settings import ProbeOptions
from ccdd.models.model import Model
from ccdd.puzzles.source import PuzzleSource

log = logging.getLogger(__name__)
Wrapper = Callable[[], AbstractContextManager]


class Analysis(Callback):
    """Runs every so many steps and at the last, inside the `wrappers`. It must come after the EMA callback."""

    name: str

    def __init__(self, every: int, batch_size: int) -> None:
        self.every, self.batch_size = every, batch_size
        self.wrappers: Sequence[Wrapper] = ()

    @abstractmethod
    def measure(self, model: Model, seed: int, is_first_rank: bool) -> dict[str, float | None]:
        """Every rank makes the same passes. Only the first rank's figures are logged."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        if trainer.global_step % self.every and trainer.global_step != trainer.max_steps:
            return
        with ExitStack() as stack:
            for wrapper in self.wrappers:
                stack.enter_context(wrapper())
            try:
                figures = self.measure(
                    stack.enter_context(pl_module.as_model()), pl_module.recipe.seed, trainer.is_global_zero
                )
            except UserError as error:
                log.warning(f"Step {trainer.global_step}: {self.name} is skipped. {error}")
                return
        pl_module.record({f"{self.name}/{key}": value for key, value in figures.items() if value is not None})


class Probing(Analysis):
    name = "probe"

    def __init__(self, options: ProbeOptions, source: Source, batch_size: int) -> None:
        assert options.every is not None
        super().__init__(options.every, batch_size)
        require(
            options.chosen != "puzzles" or isinstance(source, PuzzleSource),
            "probe.every needs problems to grade: train on a puzzle, or set probe.benchmark or probe.file.",
        )
        if isinstance(source, PuzzleSource) and options.chosen == "puzzles":
            problem_set = ProblemSet.of_puzzles(options, source, source.problems("valid"))
        else:
            problem_set = ProblemSet.of_table(options)
        self.options, self.problem_set = options, problem_set.part(0, options.limit)

    def measure(self, model: Model, seed: int, is_first_rank: bool) -> dict[str, float | None]:
        options, problem_set, generation = (
            self.options,
            self.problem_set,
            plan_generation(self.options, model.spec.sampler, seed),
        )
        if model.spec.process.left_to_right:  # it has one state to read, at the prompt's last token
            generation = replace(generation, steps=(0,))
        canvases, read = problem_set.canvases(model, options.regions), partial(problem_set.benchmark.answer, model)
        features = collect(model, canvases, read, generation, self.batch_size)
        if not is_first_rank:
            return {}
        labels = problem_set.grade(features.answers)
        if reason := shortage(labels):
            log.warning(f"The probe is skipped: {reason}")
            return {"accuracy": float(labels.mean())}
        grid = Grid.fit(features.streams["tokens"], labels, Prober(options.components, jobs=1), options.shuffles, seed)
        found = grid.summary(generation.steps)
        by_step = {f"auc_step_{step}": figures["auc_nested"] for step, figures in found["by_step"].items()}
        return {
            "accuracy": float(labels.mean()),
            **{key: found[key] for key in ("auc_nested", "auc_shuffled")},
            **by_step,
        }


class InContextLearning(Analysis):
    name = "icl"

    def __init__(self, options: IclOptions, batch_size: int) -> None:
        assert options.every is not None
        super().__init__(options.every, batch_size)
        if not (options.binary or options.file or options.folder):
            options = replace(options, binary="words")
        self.options, self.library = options, DataSets(options, 0)
        self.library.load(options.experiments)  # a missing file stops the run now, and not at its first interval
        self.study: Study | None = None

    def measure(self, model: Model, seed: int, is_first_rank: bool) -> dict[str, float | None]:
        self.study = self.study or Study(model, self.options, self.library, fit=True)
        results = self.study.run(self.batch_size)[0]
        keys = ("accuracy", "recency_gap", "ddr", "deviation", "outside")
        return {f"{name}_{key}": found[key] for name, found in results.items() for key in keys if key in found}
