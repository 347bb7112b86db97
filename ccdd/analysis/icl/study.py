"""Fits the experiments to a model's window, runs them, and keeps each condition's answers."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ccdd.analysis.icl.answering import greedy_tokens
from ccdd.analysis.icl.data import Library
from ccdd.analysis.icl.experiments import Designer
from ccdd.analysis.icl.prompts import Condition, Example, build_prompt, window
from ccdd.analysis.icl.settings import IclSettings
from ccdd.analysis.icl.summaries import SUMMARIES, Outcome
from ccdd.errors import require
from ccdd.pretrained import Model
from ccdd.storage import fingerprint, remembered

FORMAT = 1
BY_SHOTS = ("shots", "abstract")
NEEDS_RIGHT = "A causal model cannot read the examples to the right of the question."


class Study:
    """Plans every experiment before it runs any, so that a prompt which does not fit is found at once.

    With `fit`, an experiment shrinks to the examples that fit. Without, it is refused.
    """

    def __init__(self, model: Model, settings: IclSettings, library: Library, fit: bool) -> None:
        process = model.spec.process
        require(
            process.tokens.noise != "uniform" and not process.schedule.latents_only,
            f"{model.path} has never seen a mask among clean tokens, so it cannot answer these prompts.",
        )
        self.model, self.settings, self.fit, self.designer = model, settings, fit, Designer(model, settings, library)
        self.longest: dict[str, Example] = {}
        self.refused: dict[str, str] = {}
        self.plans = {name: self._plan(name) for name in dict.fromkeys(settings.experiments)}

    def _longest_question(self, condition: Condition) -> Example:
        key = fingerprint(len(condition.questions), condition.questions[0].question, condition.questions[-1].question)
        if key not in self.longest:
            encode = self.model.spec.tokenizer.encode
            self.longest[key] = max(condition.questions, key=lambda question: len(encode(question.question)))
        return self.longest[key]

    def _fitting(self, condition: Condition) -> int:
        """How many of its examples fit beside its longest question. −1: not even the question does."""
        question, count = self._longest_question(condition), len(condition.examples)

        def too_long(shots: int) -> bool:
            shorter = replace(condition, examples=condition.examples[:shots])
            return len(build_prompt(self.model, shorter, question).tokens) > window(self.model)

        return bisect_left(range(count), True, key=too_long) - 1 if too_long(count) else count

    def _allowed(self, name: str, size: int) -> list[Condition]:
        conditions = list(getattr(self.designer, name)(size))
        if self.model.spec.process.decoding == "causal" and any(c.needs_right_context for c in conditions):
            self.refused[name] = NEEDS_RIGHT
            conditions = [condition for condition in conditions if not condition.needs_right_context]
            self.model.warn(f"{NEEDS_RIGHT} For {self.model.path}, {'half of ' * bool(conditions)}{name} is left out.")
        return conditions

    def _plan(self, name: str) -> list[Condition]:
        by_shots, path = name in BY_SHOTS, self.model.path
        size = max(self.settings.shots) if by_shots else self.settings.examples
        if self.fit and name in ("flip", "direction"):
            size = min(size, len(self.designer.library.task(self.designer.library.binary).examples) // 2 * 2)
        while size >= (0 if by_shots else 2):
            conditions = self._allowed(name, size)
            fitting = [(self._fitting(condition), condition) for condition in conditions]
            short = [
                (count, c.keys.get("dataset", self.designer.library.binary))
                for count, c in fitting
                if count < len(c.examples)
            ]
            if not short:
                return conditions
            count, where = min(short)
            count = count if by_shots else count // 2 * 2
            problem = (
                f"In {name}, {max(count, 0)} shots of `{where}` fit the window of {path} ({window(self.model)} tokens)"
            )
            option = f"'task.shots=[{count}]'" if by_shots else f"task.examples={count}"
            hopeless = count < (0 if by_shots else 2)
            fix = "Choose other experiments or shorter data." if hopeless else f"Set {option}, or task.fit=true."
            require(self.fit, f"{problem}, and {size} were asked for. Nothing is cut.\n{fix}")
            self.model.warn(f"{problem}, so {'it is left out' if hopeless else 'it uses no more'}.")
            size = count
        self.refused[name] = "Too few examples fit the window."
        return []

    def _answers(self, condition: Condition, batch_size: int, store: tuple[Path, str] | None) -> list[int]:
        prompts = [build_prompt(self.model, condition, question) for question in condition.questions]
        longest = max(len(prompt.tokens) for prompt in prompts)
        require(
            longest <= window(self.model),
            f"A prompt of {longest} tokens does not fit {self.model.path}. Use fewer shots.",
        )
        if store is None:
            return greedy_tokens(self.model, prompts, batch_size)
        path = store[0] / f"{fingerprint(FORMAT, store[1], prompts)}.json"
        return remembered(path, lambda: {"format": FORMAT, "tokens": greedy_tokens(self.model, prompts, batch_size)})[
            "tokens"
        ]

    def _labels(self, condition: Condition, answers: Sequence[str]) -> list[str | None]:
        """By matching strings, with each label spelled as the tokenizer gives it back: some fold case."""
        tokenizer = self.model.spec.tokenizer
        spelled = {tokenizer.decode(tokenizer.encode(label)).strip(): label for label in condition.labels}
        return [spelled.get(answer) for answer in answers]

    def run(
        self, batch_size: int, store: tuple[Path, str] | None = None
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Each experiment's figures, and every prediction. `store` is a folder for the answers, and the model's key."""
        results: dict[str, Any] = {}
        predictions = []
        for name, conditions in self.plans.items():
            outcomes = []
            for condition in tqdm(conditions, name, unit="condition", leave=False, disable=None if store else True):
                tokens = self._answers(condition, batch_size, store)
                answers = [self.model.spec.tokenizer.decode([token]).strip() for token in tokens]
                outcomes.append(Outcome(condition, self._labels(condition, answers)))
                for question, answer, label in zip(condition.questions, answers, outcomes[-1].labels, strict=True):
                    line = {
                        "text": question.question,
                        "target": question.label or None,
                        "answer": answer,
                        "label": label,
                    }
                    predictions.append({"experiment": name, **condition.keys, **line})
            results[name] = SUMMARIES[name](outcomes) if outcomes else {}
            results[name] |= (
                {"refused": self.refused.get(name, "No task is left.")} if name in self.refused or not outcomes else {}
            )
        return results, predictions
