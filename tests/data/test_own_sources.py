"""A user's own source and puzzle, through the commands."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from pydantic import PositiveInt

from ccdd import Corpus, Problem, Puzzle, Record, Source, UserError
from ccdd.common import registry
from ccdd.common.errors import require
from ccdd.data.sources.build import make_source
from tests.support import runs


@dataclass
class Counting(Source):
    last: PositiveInt
    step: PositiveInt = 1

    def corpus(self, split, seq_len, cache):
        texts = [f"{number} {number + self.step}" for number in range(split == "valid", self.last, 2)]
        return Corpus("counting", [self.settings(), split], lambda: map(Record, texts))


@dataclass
class Rotate(Puzzle):
    by: int = 1
    sizes = (4,)
    alphabet = "0123456789"
    instruction = "RevealStep the first digits to the end."

    def normalise(self, prompt):
        require(prompt.strip().isdigit(), "Write digits.")
        return prompt.strip()

    def size_of(self, prompt):
        return len(prompt)

    def solves(self, prompt, answer):
        return answer == prompt[self.by :] + prompt[: self.by]

    def generate(self, size, random):
        while True:
            prompt = "".join(random.choices(self.alphabet, k=size))
            yield Problem(prompt, prompt[self.by :] + prompt[: self.by])


@pytest.fixture(autouse=True)
def registered():
    registry.register("source", "counting")(Counting)
    registry.register("puzzle", "rotate")(Rotate)
    yield
    del registry._PARTS["source", "counting"], registry._PARTS["puzzle", "rotate"]


def test_a_source_with_its_own_config_file_and_options(tmp_path, write):
    write("mine/data/counting.yaml", "kind: counting\nlast: 20\nstep: 1\n")
    options = ["model=mdlm", "max_steps=1", "data=counting", "data.last=30", f"--config-dir={tmp_path / 'mine'}"]
    run = runs.train(tmp_path / "run", *options)
    assert runs.stored(run)["ccdd"]["config"]["data"] == {"kind": "counting", "last": 30, "step": 1}
    assert runs.evaluate(run, tmp_path / "scores", "task=perplexity")["data"]["documents"] == 15


def test_a_puzzle_with_its_own_options(tmp_path):
    sizes = ["data.train_size=20", "data.valid_size=2", "data.test_size=3"]
    options = ["model=mdlm", "max_steps=1", "data=sudoku4", "data.puzzle=rotate", "+data.options.by=2", *sizes]
    results = runs.evaluate(runs.train(tmp_path / "run", *options), tmp_path / "scores", "task=puzzles", "steps=1")
    problems = make_source({key: value for key, value in results["data"].items() if key != "split"}).problems("test")
    assert results["problems"] == len(problems) == 3
    assert all(answer == prompt[2:] + prompt[:2] for prompt, answer in problems)


def test_a_puzzle_from_a_notebook_is_known_by_its_problems(cache, monkeypatch):
    monkeypatch.setattr(Rotate, "__module__", "a_notebook")
    settings = {"kind": "puzzle", "puzzle": "rotate", "valid_size": 2, "test_size": 2}
    before = make_source(settings).corpus("valid", 16, cache).identity
    assert make_source(settings).corpus("valid", 16, cache).identity == before
    monkeypatch.setattr(Rotate, "alphabet", "0123")
    assert make_source(settings).corpus("valid", 16, cache).identity != before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "counting"}, r"data\.last is missing"),
        ({"kind": "counting", "last": 0}, r"data\.last is 0"),
        ({"kind": "counting", "last": 1, "first": 0}, r"no option data\.first"),
        ({"kind": "puzzle", "puzzle": "rotate", "options": {"by": "two"}}, r"data\.options\.by is 'two'"),
        ({"kind": "puzzle", "options": {"by": 2}}, r"no option data\.options\.by"),
    ],
)
def test_their_options_are_checked(settings, message):
    with pytest.raises(UserError, match=message):
        make_source(settings)


def test_every_source_is_checked_without_the_heavy_libraries():
    code = """
import pathlib, sys, yaml
from ccdd.data.sources.build import make_source
for path in pathlib.Path("configs/data").glob("*.yaml"):
    make_source(yaml.safe_load(path.read_text()) | ({"name": "a/b"} if path.stem == "hub" else {}))
print(*{"torch", "transformers", "datasets", "huggingface_hub", "pyarrow"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True) == "\n"
