"""The conditions of the five experiments."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, product
from random import Random

from ccdd.common.errors import UserError, require
from ccdd.data.synthetic.few_shot import SCHEMES
from ccdd.evaluation.icl.data import DataSets
from ccdd.evaluation.icl.generated import SHAPES, SIDES, Task, coordinate_task
from ccdd.evaluation.icl.prompts import Condition, Example, Labels, is_one_token, offered, usable
from ccdd.evaluation.icl.settings import IclSettings
from ccdd.models.model import Model

ORDERS = ("default_then_flipped", "flipped_then_default", "alternating")


@dataclass(frozen=True)
class Experiments:
    """Each method yields an experiment's conditions, with at most `size` examples in a prompt."""

    model: Model
    settings: IclSettings
    datasets: DataSets
    fit: bool  # use fewer shots where a data set has too few examples

    def labels(self, wanted: Labels, may_replace: bool = True) -> Labels:
        tokenizer = self.model.spec.tokenizer
        if usable(tokenizer, wanted):
            return wanted
        split = [label for label in wanted if not is_one_token(tokenizer, label)] or wanted
        problem = f"For {self.model.path}, these labels are not one token of their own: {', '.join(map(repr, split))}."
        if (others := offered(tokenizer, wanted)) is None:
            raise UserError(f"{problem} Nor are letters or digits, so its tokenizer cannot write these prompts.")
        require(may_replace, f"{problem}\nThese are: 'task.labels=[{','.join(others)}]', for {', '.join(wanted)}.")
        self.model.warn(f"{problem} It gets {'/'.join(others)} for {'/'.join(wanted)}.")
        return others

    def _counts(self, size: int) -> list[int]:
        """Evenly spaced up to `size`."""
        points = self.settings.points
        return sorted({round(size * point / points) for point in range(1, points + 1)} - {0})

    def _by_shots(self, name: str, task: Task, size: int) -> Iterator[Condition]:
        counts = sorted({min(count, len(task.examples) if self.fit else size) for count in self.settings.shots})
        require(
            counts[-1] <= len(task.examples), f"{name} has only {len(task.examples)} examples. Ask for fewer shots."
        )
        for count in counts:
            keys, questions = {"dataset": name, "shots": count}, task.questions[: self.settings.limit]
            yield Condition(keys, task.examples[:count], questions, task.labels, cue=task.cue)

    def shots(self, size: int) -> Iterator[Condition]:
        for name in self.datasets.names:
            task = self.datasets.task(name)
            yield from self._by_shots(name, task.relabelled(self.labels(task.labels, name != "own")), size)

    def abstract(self, size: int) -> Iterator[Condition]:
        tasks, tokenizer = self.datasets.abstract, self.model.spec.tokenizer
        unusable = [name for name, task in tasks.items() if not usable(tokenizer, task.labels, task.cue)]
        if unusable:
            self.model.warn(f"For {self.model.path}, these tasks have no one-token answers: {', '.join(unusable)}.")
        for name in (name for name in tasks if name not in unusable):
            yield from self._by_shots(name, tasks[name], size)

    def _binary(self, size: int) -> Task:
        task = self.datasets.task(self.datasets.binary)
        require(
            size <= len(task.examples),
            f"{self.datasets.binary} has only {len(task.examples)} examples. Lower `examples`.",
        )
        return task._replace(examples=task.examples[:size], questions=task.questions[: self.settings.limit])

    def flip(self, size: int) -> Iterator[Condition]:
        """At full length the first two orders hold the very same labelled examples, so only their order can matter."""
        task, half = self._binary(size), size // 2
        for scheme in SCHEMES:
            labels = self.labels(scheme)
            usual, flipped = task.relabelled(labels), task.relabelled(labels[::-1]).examples
            kept, turned = usual.examples[:half], flipped[half:]
            alternating = [example for pair in zip(kept, turned, strict=True) for example in pair]
            for order, examples in zip(ORDERS, (kept + turned, turned + kept, alternating), strict=True):
                for count in sorted({*self._counts(size), half}):
                    keys = {"scheme": "/".join(scheme), "order": order, "shots": count}
                    yield Condition(keys, examples[:count], usual.questions, labels)

    def position(self, size: int) -> Iterator[Condition]:
        labels, first = self.labels(SIDES), self.datasets.seed * self.settings.seeds
        for shape, seed in product(SHAPES, range(first, first + self.settings.seeds)):
            task = coordinate_task(shape, seed, size).relabelled(labels)
            for count in self._counts(size):
                examples = Random(f"{shape} {seed}").sample(task.examples[:count], count)
                for question, nearest in product(("right", "left"), ("left", "right", "random")):
                    keys = {"dataset": shape, "seed": seed, "shots": count, "question": question, "nearest": nearest}
                    before = None if question == "right" else 0
                    yield Condition(keys, examples, task.questions[: self.settings.limit], labels, before, nearest)

    def direction(self, size: int) -> Iterator[Condition]:
        """The last pair ignores the text: one side is all Yes, and the other all No."""
        task, schemes = self._binary(size), [self.labels(scheme) for scheme in SCHEMES]
        require(
            len(set(sum(schemes, ()))) == 6, f"{self.model.path} has no three schemes of different one-token labels."
        )
        switches = [count for count in self._counts(size) if count < size] or [size // 2]
        for pair in [*combinations(schemes, 2), ((schemes[0][1],) * 2, (schemes[0][0],) * 2)]:
            for (left, right), switch in product((pair, pair[::-1]), switches):
                examples = task.relabelled(left).examples[:switch] + task.relabelled(right).examples[switch:]
                keys = {"left": "/".join(left), "right": "/".join(right), "switch": switch, "shots": size}
                questions = [Example(question.question, "") for question in task.questions]
                yield Condition(keys, examples, questions, (*left, *right), switch, left_labels=left)
