"""The tasks: generated ones, the paper's seven data sets from the hub or local files, and the user's own.

Each gives examples, and questions that are not among them.
"""

import logging
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import combinations_with_replacement
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

from ccdd.common.errors import require
from ccdd.data.sources.columns import Row
from ccdd.data.sources.files import TableOptions
from ccdd.data.sources.reader import file_rows, hub_rows
from ccdd.data.synthetic import CATEGORIES, OTHER_WORDS, TWO_KINDS, about_text
from ccdd.evaluation.icl.prompts import Example, Labels
from ccdd.evaluation.settings import IclSettings, axis

log = logging.getLogger(__name__)
TRAIN, TEST = 100, 1000
SHAPES = ("nonlinear", "swiss_roll", "moons", "circles")
SIDES = ("Below", "Above")
NOISE = 0.1  # of the moons and circles
MAX_CHARACTERS = 500
SENTIMENT, NO_YES, TOPICS = ("Negative", "Positive"), ("No", "Yes"), ("World", "Sports", "Business")
ENTAILS = {"0": 1, "1": 0, "entailment": 1, "not_entailment": 0}
BINARY = {"0": 0, "1": 1}


class Task(NamedTuple):
    examples: list[Example]
    questions: list[Example]
    labels: Labels
    cue: str = "Label"

    def relabelled(self, labels: Labels) -> "Task":
        names = dict(zip(self.labels, labels, strict=True))
        parts = ([e._replace(label=names[e.label]) for e in part] for part in (self.examples, self.questions))
        return Task(next(parts), next(parts), labels, self.cue)


def _choose(category: str, options: int, random: Random) -> Task:
    """The category is never named: only the examples show it."""
    letters, drawn = string.ascii_uppercase[:options], dict[str, str]()
    others = [word for name, words in CATEGORIES.items() if name != category for word in words]
    while len(drawn) < TRAIN + TEST:
        words, place = random.sample(others, options - 1), random.randrange(options)
        words.insert(place, random.choice(CATEGORIES[category]))
        drawn["\n".join(f"{letter}) {word}" for letter, word in zip(letters, words, strict=True))] = letters[place]
    rows = [Example(*pair) for pair in drawn.items()]
    return Task(rows[:TRAIN], rows[TRAIN:], tuple(letters), "Answer")


def abstract_tasks(seed: int) -> dict[str, Task]:
    """A task on single words asks each once, so it has fewer than 1,000 questions."""
    words = [word.lower() for kind in (*CATEGORIES.values(), OTHER_WORDS) for word in kind]
    capitals = tuple(string.ascii_uppercase)
    answers = {
        "capitalize_first_letter": ({word: word[0].upper() for word in words}, capitals),
        "next_capital_letter": ({word: chr(ord(word[0]) + 1).upper() for word in words if word[0] != "z"}, capitals),
        "word_length": ({word: str(len(word)) for word in words if len(word) < 10}, tuple("123456789")),
    }
    tasks = {f"choose_{c}_{n}": _choose(c, n, Random(f"{c} {n} {seed}")) for c in CATEGORIES for n in (3, 5)}
    for name, (by_word, labels) in answers.items():
        rows = [Example(f"Word: {word}", answer) for word, answer in by_word.items()]
        Random(f"{name} {seed}").shuffle(rows)
        tasks[name] = Task(rows[:TRAIN], rows[TRAIN:], labels, "Answer")
    return tasks


def _points(shape: str, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """[count, 3] integers from 1 to 100, and their sides."""
    from sklearn import datasets

    random = np.random.default_rng(seed)
    filler = random.integers(1, 101, (count, 3))
    if shape == "nonlinear":
        base = (filler - 50.5) / 50
        products = [base[:, i] * base[:, j] for i, j in combinations_with_replacement(range(3), 2)]
        terms = np.column_stack([base, *products])
        scores = (terms - terms.mean(0)) @ random.normal(size=terms.shape[1])
        return filler, scores > 0  # where the logistic function passes 0.5
    if shape == "swiss_roll":
        points, along = datasets.make_swiss_roll(count, random_state=seed)
        sides = along > np.median(along)
    elif shape == "moons":
        points, sides = datasets.make_moons(count, noise=NOISE, random_state=seed)
    else:
        points, sides = datasets.make_circles(count, noise=NOISE, factor=0.5, random_state=seed)
    scaled = np.rint(1 + 99 * (points - points.min(0)) / np.ptp(points, axis=0)).astype(int)
    return np.column_stack([scaled, filler])[:, :3], sides.astype(bool)


def coordinate_task(shape: str, seed: int, examples: int) -> Task:
    """The two sides alternate in both lists, so any even number of the first is balanced."""
    half = (max(examples, TRAIN) + TEST) // 2
    points, sides = _points(shape, 10 * half, seed % 2**32)
    distinct = {tuple(point): side for point, side in zip(points.tolist(), sides.tolist(), strict=True)}
    classes = [[point for point, found in distinct.items() if found == side][:half] for side in (False, True)]
    rows = [
        Example(about_text(" ".join(map(str, point))), label, point)
        for pair in zip(*classes, strict=True)
        for point, label in zip(pair, SIDES, strict=True)
    ]
    return Task(rows[TEST:], rows[:TEST], SIDES)


class PublicDataSet(NamedTuple):
    hub: tuple[str, str | None]
    splits: tuple[str, str]  # of the examples and of the questions; `validation` is dev.tsv in a folder
    texts: tuple[tuple[str, ...], ...]  # each text's column, under its several names
    classes: dict[str, int]  # a label as it is written → its place in `labels`; −1 leaves the row out
    labels: Labels
    short: bool = False  # rows of more than 500 characters are left out


GLUE, TOMATOES = "nyu-mll/glue", "cornell-movie-review-data/rotten_tomatoes"
TEXT, PAIR = (("text",),), (("sentence1", "#1 String"), ("sentence2", "#2 String"))
TESTED, USUAL, SWAPPED = ("train", "test"), ("train", "validation"), ("validation", "train")
PUBLIC = {
    "ag_news": PublicDataSet(("fancyzhx/ag_news", None), TESTED, TEXT, BINARY | {"2": 2, "3": -1}, TOPICS, True),
    "sst2": PublicDataSet((GLUE, "sst2"), USUAL, (("sentence",),), BINARY, SENTIMENT),
    "rotten_tomatoes": PublicDataSet((TOMATOES, None), TESTED, TEXT, BINARY, SENTIMENT),
    "mrpc": PublicDataSet((GLUE, "mrpc"), USUAL, PAIR, BINARY, NO_YES),
    "rte": PublicDataSet((GLUE, "rte"), SWAPPED, PAIR, ENTAILS, NO_YES, True),
    "qnli": PublicDataSet((GLUE, "qnli"), USUAL, (("question",), ("sentence",)), ENTAILS, NO_YES, True),
    "wnli": PublicDataSet((GLUE, "wnli"), SWAPPED, PAIR, BINARY, NO_YES),
}
FOLDERS = {"rotten_tomatoes": ("rt_polarity", "rt-polaritydata"), "sst2": ("sst-2",), "ag_news": ("ag_news_csv",)}


def local_rows(name: str, folder: Path, split: str) -> list[Row]:
    """In each set's usual files. Empty if this split has no file."""
    if name == "rotten_tomatoes":  # one file for each label, and no splits
        ends, options = ("neg", "pos") if split == "test" else (), TableOptions(encoding="cp1252")
        files = (file_rows(folder / f"rt-polarity.{end}", (), options) for end in ends)
        return [Row({**row.values, "label": i}, row.place) for i, rows in enumerate(files) for row in rows]
    path = folder / (f"{split}.csv" if name == "ag_news" else "dev.tsv" if split == "validation" else f"{split}.tsv")
    if not path.exists():
        return []
    if name != "ag_news":
        return file_rows(path, (), TableOptions(quotes=False))
    classes, rows = {"1": 0, "2": 1, "3": 2, "4": 3}, []  # the files count from 1, and the hub from 0
    for row in file_rows(path, (), TableOptions(header=False)):
        label = classes.get(row.text("1"), f"{row.text('1')}?")
        rows.append(Row({"text": f"{row.get('2')} {row.get('3')}", "label": label}, row.place))
    return rows


class DataSets:
    """Reads each data set once. Examples and questions are shuffled by the seed, and share no text."""

    def __init__(self, settings: IclSettings, seed: int) -> None:
        self.settings, self.seed = settings, seed
        self.tasks: dict[str, Task] = {}
        self.binary = settings.binary or ("own" if settings.file else "rotten_tomatoes")

    def _folder(self, name: str) -> Path | None:
        root = Path(str(self.settings.folder)).expanduser()
        require(root.is_dir(), f"{root} is not a folder. It should hold one for each data set, such as sst2.")
        return next((path for path in root.iterdir() if path.name.lower() in (name, *FOLDERS.get(name, ()))), None)

    @cached_property
    def names(self) -> list[str]:
        """The data sets of the `shots` experiment."""
        settings = self.settings
        if settings.datasets or settings.file:
            return list(dict.fromkeys(settings.datasets or ["own"]))
        absent = [name for name in PUBLIC if settings.folder and not self._folder(name)]
        require(len(absent) < len(PUBLIC), f"{settings.folder} holds no folder named {', '.join(PUBLIC)}.")
        if absent:
            log.warning(f"{settings.folder} has no {', '.join(absent)}, so the experiment goes without.")
        return [name for name in PUBLIC if name not in absent]

    def _task(self, name: str, parts: Sequence[list[Example]], labels: Labels) -> Task:
        """A single part gives up its first rows as examples: as many as are needed, up to half."""
        shuffled = [Random(f"{name} {i} {self.seed}").sample(part, len(part)) for i, part in enumerate(parts)]
        needed = max(self.settings.examples, *self.settings.shots, 100)
        examples = shuffled[0][: needed if len(parts) > 1 else min(needed, len(parts[0]) // 2)]
        shown = {example.question for example in examples}
        questions = [example for example in shuffled[-1] if example.question not in shown]
        require(examples and questions, f"The data set {name} has too few different rows for examples and questions.")
        return Task(examples, questions, labels)

    def _public(self, name: str) -> Task:
        public, fix = PUBLIC[name], "Check the connection, or give a folder of local copies as task.folder."
        if self.settings.folder is None:
            found = [hub_rows(*public.hub, split, fix) for split in public.splits]
        else:
            folder = self._folder(name)
            found = [rows for split in public.splits if folder and (rows := local_rows(name, folder, split))]
            require(found, f"{self.settings.folder} holds no files of {name}. docs/icl.md lists their names.")
        parts: list[list[Example]] = [[] for _ in found]
        for examples, rows in zip(parts, found, strict=True):
            for row in rows:
                texts, label = [row.text(*names) for names in public.texts], row.text("label", "Quality")
                require(label in public.classes, f"{row.place} has the label {label!r}, which {name} does not use.")
                if public.classes[label] >= 0 and not (public.short and sum(map(len, texts)) > MAX_CHARACTERS):
                    examples.append(Example(about_text(*texts), public.labels[public.classes[label]]))
        return self._task(name, parts, public.labels)

    def _user_file(self) -> Task:
        settings, label = self.settings, str(self.settings.label_column)
        columns = [str(column) for column in axis(settings.text_columns, "text_columns")]
        rows = file_rows(str(settings.file), [*columns, label], settings)
        examples = [Example(about_text(*(row.text(column) for column in columns)), row.text(label)) for row in rows]
        labels = tuple(sorted({example.label for example in examples}))
        shown = ", ".join(repr(name[:20]) for name in labels[:8])
        require(2 <= len(labels) <= 26, f"{settings.file} has {len(labels)} labels in {label!r}, not 2 to 26: {shown}.")
        require(
            len({unicodedata.normalize("NFKC", name).casefold().rstrip(".!") for name in labels}) == len(labels),
            f"Some labels of {settings.file} differ only in case or form ({shown}). Spell each in one way.",
        )
        counts = Counter(example.label for example in examples)
        log.info(f"Labels of {settings.file}: {', '.join(f'{name!r} ({counts[name]})' for name in labels)}")
        task, names = self._task("own", [examples], labels), tuple(map(str, settings.labels or labels))
        require(
            len(set(names)) == len(names) == len(labels),
            f"`labels` needs a different name for each of {shown}, in that order.",
        )
        return task.relabelled(names)

    def task(self, name: str) -> Task:
        if name == "words":
            pairs = zip(TWO_KINDS, NO_YES, strict=True)
            words = [Example(about_text(word), label) for kind, label in pairs for word in CATEGORIES[kind]]
            return self._task(name, [words], NO_YES)
        if name not in self.tasks:
            self.tasks[name] = self._public(name) if name in PUBLIC else self._user_file()
        return self.tasks[name]

    def load(self, experiments: Sequence[str]) -> None:
        for name in self.names if "shots" in experiments else ():
            self.task(name)
        if {"flip", "direction"} & set(experiments):
            count = len(self.task(self.binary).labels)
            require(count == 2, f"flip and direction need two labels, and {self.binary} has {count}. Change `binary`.")
