"""The problems that a probed model answers: each benchmark's rows, prompts, grader and surface features."""

import ast
import json
import logging
import re
import string
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from os import cpu_count
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ccdd.common.errors import UserError, first_line, located, require
from ccdd.data.messages import Message
from ccdd.data.sources.columns import Row
from ccdd.data.sources.files import TableOptions
from ccdd.data.sources.reader import file_rows, hub_rows
from ccdd.evaluation.probing import graders
from ccdd.evaluation.probing.features import Generation, scaled_steps
from ccdd.evaluation.puzzles import FewShotExamples, puzzle_answer, puzzle_canvas
from ccdd.evaluation.settings import Match, ProbeOptions, ProbingSettings
from ccdd.models.generate import Sample
from ccdd.models.model import Model
from ccdd.puzzles.base import Problem
from ccdd.puzzles.source import PuzzleSource
from ccdd.sampling.canvas import Canvas, Given
from ccdd.sampling.settings import Sampler

log = logging.getLogger(__name__)
SHOTS = 3  # puzzles that an outside model is shown


class Item(NamedTuple):
    question: str
    reference: Any  # what the grader needs; it never reaches the model
    system: str = ""


class Benchmark(ABC):
    new_tokens: int | None = None  # None is the model's usual room
    instruction = ""  # the system message, where all problems share one
    reply = ""  # how the answer is begun for the model

    @abstractmethod
    def grade(self, item: Item, answer: str) -> bool: ...

    def their_grade(self, item: Item, answer: str) -> bool | None:
        """By the rule of the benchmark's or the probing paper's authors, where it is not ours."""
        return None

    def readable(self, item: Item, answer: str) -> bool:
        """Whether the grader finds an answer in the reply, right or wrong."""
        return bool(answer.strip())

    def canvas(self, model: Model, item: Item, new_tokens: int | None) -> Canvas:
        """A model trained on pairs gets the bare question, and so does any model for an item with no instruction."""
        text = item.question
        if item.system and model.spec.layout != "pairs":
            text = f"{item.system}\n\n{item.question}\n" + (self.reply or "Answer:")
        messages = [Message("system", item.system)] * bool(item.system) + [Message("user", item.question)]
        opening = model.prompt_canvas(text, messages, self.reply)
        if model.chat is None and model.spec.layout != "pairs":  # `prompt_canvas` leaves final spaces to the next token
            tokens = model.spec.tokenizer.encode(text)
            opening = Canvas(tokens, [Given(0, len(tokens), text)])
        canvas = model.with_room(opening, new_tokens or (self.new_tokens if model.spec.variable_length else None))
        require(
            len(canvas.tokens) <= model.spec.seq_len,
            f"A prompt and its answer take {len(canvas.tokens)} tokens, but {model.path} reads {model.spec.seq_len}. "
            "Lower task.new_tokens.",
        )
        return canvas

    def answer(self, model: Model, sample: Sample) -> str:
        return sample.answer

    def surface(self, item: Item, answer: str) -> dict[str, float]:
        """Features of the text alone, for the shallow control."""
        marks = {mark: mark in answer for mark in ("####", "```", "```python", "def ")}
        parses = graders.json_in(answer) is not graders.NOT_JSON
        return {"characters": len(answer), "lines": answer.count("\n") + 1, "parses": parses, **marks}


class Tabular(Benchmark):
    hub: ClassVar[tuple[str, str | None] | None] = None  # its id and config; the split is `test`
    columns: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def item(self, row: Row) -> Item | None:
        """None leaves the row out."""

    def items(self, location: str | None, options: TableOptions) -> list[Item]:
        """From a file, from a folder in the hub's layout, or from the hub."""
        if self.hub is None or (location is not None and not Path(location).expanduser().is_dir()):
            rows = file_rows(str(location), self.columns, options)
        else:
            name, config = (str(Path(location).expanduser()), self.hub[1]) if location else self.hub
            rows = hub_rows(name, config, "test", "Check the connection, or give a local copy as task.file.")
        items = []
        for row in rows:
            try:
                items.append(self.item(row))
            except (KeyError, IndexError, TypeError, ValueError) as error:
                raise UserError(f"{row.place} is not a row of this benchmark: {first_line(error)}") from error
        require(any(items), f"{location} holds no problem of the test split.")
        return [item for item in items if item is not None]


def _facts(value: Any, path: str = "") -> Iterator[str]:
    parts = value.items() if isinstance(value, dict) else enumerate(value, 1) if isinstance(value, list) else ()
    for key, part in parts:
        yield from _facts(part, f"{path} / {key}" if path else str(key))
    if not value or not isinstance(value, dict | list):
        yield f"- {path or 'value'}: {json.dumps(value, ensure_ascii=False)}"


class JsonSchema(Tabular):
    hub, new_tokens, reply = ("eth-sri/json-mode-eval-extended", None), 256, "```json\n"

    def item(self, row: Row) -> Item:
        """A file of schemas and answers alone gets a request that lists the answer's values."""
        schema, request = row.get("schema"), row.find("input")
        reference = row.get("tests")[0]["data"] if row.find("output") is None else row.get("output")
        reference = json.loads(reference) if isinstance(row.find("output"), str) else reference
        shown = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False)
        system = f"Answer with JSON that follows this schema:\n<schema>\n{shown}\n</schema>"
        return Item(request or "\n".join(["Write this record as JSON.", *_facts(reference)]), reference, system)

    def grade(self, item: Item, answer: str) -> bool:
        return graders.same_json(graders.json_in(answer), item.reference)

    def their_grade(self, item: Item, answer: str) -> bool:
        """The paper asks for JSON that matches the reference's structure, and names no check of the values."""
        return graders.json_structure(graders.json_in(answer)) == graders.json_structure(item.reference)

    def readable(self, item: Item, answer: str) -> bool:
        return graders.json_in(answer) is not graders.NOT_JSON


class GSM8K(Tabular):
    hub, columns, new_tokens = ("openai/gsm8k", "main"), ("question", "answer"), 512
    instruction = "Work through the problem one step at a time, then write #### and the number that answers it."

    def item(self, row: Row) -> Item:
        number = graders.final_number(row.text("answer"))
        require(number is not None, f"{row.place}: the answer holds no number.")
        return Item(row.written("question"), str(number), self.instruction)

    def grade(self, item: Item, answer: str) -> bool:
        return graders.final_number(answer) == graders.only_number(item.reference)

    def their_grade(self, item: Item, answer: str) -> bool:
        return graders.gsm8k_authors_answer(answer) == item.reference

    def readable(self, item: Item, answer: str) -> bool:
        return graders.final_number(answer) is not None


class MBPP(Tabular):
    hub, new_tokens, reply = ("google-research-datasets/mbpp", "sanitized"), 256, "```python\n"
    instruction = "Reply with Python code and nothing else."
    TEST_IDS = range(11, 511)

    def item(self, row: Row) -> Item | None:
        if row.find("task_id") is not None and int(row.get("task_id")) not in self.TEST_IDS:
            return None
        tests, imports = row.get("test_list"), row.find("test_imports") or []
        require(isinstance(tests, list) and tests, f"{row.place}: test_list must be a list of assertions.")
        question = "\n".join([row.written("prompt", "text"), "It has to pass these tests:", *tests])
        return Item(question, {"imports": imports, "tests": tests}, self.instruction)

    def grade(self, item: Item, answer: str) -> bool:
        program = [*item.reference["imports"], graders.code_in(answer), *item.reference["tests"]]
        return graders.passes("\n".join(program))

    def readable(self, item: Item, answer: str) -> bool:
        try:
            return bool(ast.parse(graders.code_in(answer)).body)
        except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last two come from deep nesting
            return False


class ARC(Tabular):
    hub, new_tokens = ("allenai/ai2_arc", "ARC-Challenge"), 256
    instruction = "Reply with the letter of the right option."

    def item(self, row: Row) -> Item:
        """Some questions number their options, so all are lettered anew."""
        options = row.get("choices", "options")
        if isinstance(options, dict):
            options = [dict(zip(options, values, strict=True)) for values in zip(*options.values(), strict=True)]
        letters = string.ascii_uppercase[: len(options)]
        right = letters[[str(option["label"]) for option in options].index(row.text("answerKey", "answer"))]
        lines = [f"{letter}. {option['text']}" for letter, option in zip(letters, options, strict=True)]
        reference = {"letter": right, "letters": letters, "options": [str(option["text"]) for option in options]}
        return Item("\n".join([row.written("question"), *lines]), reference, self.instruction)

    def _letter(self, item: Item, answer: str) -> str | None:
        return graders.chosen_letter(answer, item.reference["letters"], item.reference["options"])

    def grade(self, item: Item, answer: str) -> bool:
        return self._letter(item, answer) == item.reference["letter"]

    def readable(self, item: Item, answer: str) -> bool:
        return self._letter(item, answer) is not None

    def surface(self, item: Item, answer: str) -> dict[str, float]:
        chosen = self._letter(item, answer)
        return super().surface(item, answer) | {f"letter {letter}": letter == chosen for letter in "ABCDE"}


@dataclass
class UserFile(Tabular):
    """`answer` is a text, or a list of those that count as right."""

    match: Match = "exact"
    columns = ("answer",)

    def item(self, row: Row) -> Item:
        given = given if isinstance(given := row.get("answer"), list) else [given]
        answers = [Row({"answer": answer}, row.place).text("answer") for answer in given]
        require(answers, f"{row.place}: the list of answers is empty.")
        numeric = all(graders.only_number(answer) is not None for answer in answers)
        require(numeric or self.match != "number", f"{row.place}: the answer is not one number, and task.match=number.")
        return Item(row.written("prompt", "question"), answers)

    def grade(self, item: Item, answer: str) -> bool:
        if self.match == "number":
            return graders.final_number(answer) in map(graders.only_number, item.reference)
        reply = " ".join(unicodedata.normalize("NFC", answer).split())
        wanted = [" ".join(text.split()) for text in item.reference]
        if self.match == "exact":
            return reply in wanted
        # Not as part of a longer word or number. Scripts that are written without spaces have no such parts.
        whole = r"(?<![a-z\dß-ž])(?<!\d[.,])(?<!-(?=\d)){}(?![a-z\dß-ž]|[.,]\d)"
        return any(re.search(whole.format(re.escape(text)), reply, re.IGNORECASE) for text in wanted)

    def readable(self, item: Item, answer: str) -> bool:
        return graders.final_number(answer) is not None if self.match == "number" else super().readable(item, answer)


TABULAR: dict[str, type[Tabular]] = {"json": JsonSchema, "gsm8k": GSM8K, "mbpp": MBPP, "arc": ARC}


def plan_generation(settings: ProbingSettings, sampler: Sampler, seed: int, combined: bool = False) -> Generation:
    steps = scaled_steps(sampler.steps) if settings.capture is None else sorted(set(settings.capture))
    settings.require_capture_within(sampler.steps)
    return Generation(sampler, seed, tuple(steps), settings.regions, combined)


class Puzzles(Benchmark):
    def __init__(self, source: PuzzleSource) -> None:
        self.source = source
        self.few_shot = FewShotExamples.of(source, min(SHOTS, len(source.problems("valid"))))

    def canvas(self, model: Model, item: Item, new_tokens: int | None) -> Canvas:
        return puzzle_canvas(model, item.question, self.few_shot._replace(room=new_tokens or self.few_shot.room))

    def answer(self, model: Model, sample: Sample) -> str:
        return puzzle_answer(model, sample)

    def grade(self, item: Item, answer: str) -> bool:
        return self.source.rules.grade(item.question, answer)

    def their_grade(self, item: Item, answer: str) -> bool | None:
        return self.source.rules.their_grade(item.question, answer, item.reference) if item.reference else None


def _distinct(rows: list[Item], identity: Callable[[Item], object]) -> list[Item]:
    """A repeated question would stand in a probe's training and test folds at once."""
    items = dict[object, Item]()
    for item in rows:
        items.setdefault(identity(item), item)
    if len(items) < len(rows):
        log.warning(f"{len(rows) - len(items)} problems repeat an earlier one, so they are left out.")
    return list(items.values())


class ProblemSet(NamedTuple):
    benchmark: Benchmark
    items: list[Item]
    new_tokens: int | None

    @classmethod
    def of_puzzles(cls, settings: ProbingSettings, source: PuzzleSource, problems: Sequence[Problem]) -> "ProblemSet":
        items = _distinct([Item(*problem) for problem in problems], lambda item: source.rules.identity(item.question))
        return cls(Puzzles(source), items, settings.new_tokens)

    @classmethod
    def of_table(cls, settings: ProbingSettings) -> "ProblemSet":
        settings.require_problems("probe" if isinstance(settings, ProbeOptions) else "task")
        benchmark = UserFile(settings.match) if settings.benchmark_name == "own" else TABULAR[settings.benchmark_name]()
        items = _distinct(benchmark.items(settings.file, settings), lambda item: (item.system, item.question))
        return cls(benchmark, items, settings.new_tokens)

    def part(self, start: int, end: int | None) -> "ProblemSet":
        return ProblemSet(self.benchmark, self.items[start:end], self.new_tokens)

    def canvases(self, model: Model, regions: int = 1) -> list[Canvas]:
        canvases = []
        for number, item in enumerate(self.items, 1):
            with located(f"Problem {number} does not fit"):
                canvases.append(self.benchmark.canvas(model, item, self.new_tokens))
        room = min(canvas.tokens.count(model.spec.tokenizer.mask_id) for canvas in canvases)
        require(room >= regions, f"An answer has only {room} tokens, too few for {regions} regions. Lower `regions`.")
        return canvases

    def grade(self, answers: Sequence[str]) -> np.ndarray:
        # Generated code runs in processes of its own. The LaTeX parser must stay on one thread.
        with ThreadPoolExecutor(min(cpu_count() or 1, 8) if isinstance(self.benchmark, MBPP) else 1) as pool:
            return np.array(list(pool.map(self.benchmark.grade, self.items, answers)), bool)
