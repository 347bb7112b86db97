import json
import re
from itertools import cycle
from pathlib import Path

import pytest
import yaml

from ccdd import Problem, UserError
from ccdd.data.prepare import load_tokenizer, prepare
from ccdd.data.sources.build import make_source
from ccdd.puzzles.base import load_puzzle
from ccdd.puzzles.countdown import TEST_TARGETS
from ccdd.puzzles.source import take_distinct

CONFIGS = Path(__file__).parents[2] / "configs" / "data"
SPLITS = ("train", "valid", "test")


def source(name, **changes):
    settings = yaml.safe_load((CONFIGS / f"{name}.yaml").read_text())
    return make_source(settings | {"train_size": 200, "valid_size": 20, "test_size": 100} | changes)


def write(path, problems):
    path.write_text("".join(json.dumps({"input": prompt, "output": answer}) + "\n" for prompt, answer in problems))
    return str(path)


def identities(data, split):
    return {data.rules.identity(problem.prompt) for problem in data.problems(split)}


def targets(data, split):
    return {int(problem.prompt.split(",")[-1]) for problem in data.problems(split)}


def reordered(problem):
    """The same formula, with its clauses and their literals reversed."""
    return Problem(problem.prompt[::-1], problem.answer)


@pytest.mark.parametrize(
    "name", ["sudoku4", "sudoku9", "sat5", "sat7", "sat9", "countdown3", "countdown4", "countdown5"]
)
def test_each_config_fits_its_stated_length(name, tmp_path, monkeypatch):
    monkeypatch.setattr("ccdd.puzzles.source.SAMPLE", 10)
    seq_len = int(re.search(r"seq_len=(\d+)", (CONFIGS / f"{name}.yaml").read_text())[1])
    data = source(name, train_size=10, valid_size=2, test_size=2)
    tokenizer = load_tokenizer(data.default_tokenizer, data, seq_len, tmp_path)
    assert tokenizer.decode(tokenizer.encode(data.rules.alphabet)) == data.rules.alphabet
    info = prepare(data, "train", tokenizer, seq_len, tmp_path, workers=1).info
    assert (info["layout"], info["rows"]) == ("pairs", 10)
    assert info["tokens"] == sum(seq_len - len(prompt) - 1 for prompt, _ in data.problems("train"))
    assert make_source(data.settings()) == data


def test_countdown_splits_are_disjoint_and_hold_out_targets():
    data = source("countdown3", train_size=5000, valid_size=500, test_size=500)
    assert [len(data.problems(split)) for split in SPLITS] == [5000, 500, 500]
    assert len(set().union(*(identities(data, split) for split in SPLITS))) == 6000
    assert targets(data, "test") == set(TEST_TARGETS[3])
    assert targets(data, "train") | targets(data, "valid") == set(range(10, 101)) - set(TEST_TARGETS[3])


def test_held_out_problems_depend_on_the_seed_and_not_on_train_size():
    small, large, other = source("sudoku4", train_size=50), source("sudoku4"), source("sudoku4", seed=1)
    for split in SPLITS:
        assert small.problems(split)[:50] == large.problems(split)[:50] != other.problems(split)[:50]


def test_a_test_file_leaves_training_however_it_is_written(tmp_path):
    before = source("sat5")
    test = [reordered(problem) for problem in before.problems("train")[:5] + before.problems("valid")[:5]]
    assert before.seen(test) == [True] * 5 + [False] * 5
    after = source("sat5", test=write(tmp_path / "test.jsonl", test))
    assert after.problems("test") == test
    assert after.seen(test) == [False] * 10
    assert after.problems("train")[:195] == before.problems("train")[5:]
    assert not identities(after, "valid") & identities(after, "test")


def test_a_training_file_loses_its_test_and_validation_problems(tmp_path):
    rows = source("sat5", train_size=55).problems("train")
    train = write(tmp_path / "train.jsonl", [reordered(rows[-1]), *rows])
    test = write(tmp_path / "test.jsonl", map(reordered, rows[:5]))
    data = source("sat5", train=train, test=test, train_size=None, valid_size=3)
    assert data.problems("valid") == rows[-4:-1]
    assert data.problems("train") == [reordered(rows[-1]), *rows[5:-4], rows[-1]]

    train = write(tmp_path / "repeats.jsonl", [*rows, reordered(rows[-1])])
    data = source("sat5", train=train, test=test, train_size=None)
    assert (len(data.problems("valid")), data.problems("train")) == (5, rows[5:-5])
    assert source("sat5", train=train, test=test, train_size=7).problems("train") == rows[5:12]
    with pytest.raises(UserError, match="is a test problem"):
        source("sat5", train=train, test=train).problems("train")


def test_targets_stay_in_training_when_the_test_file_has_most_of_them(tmp_path, caplog):
    test = source("countdown3", train_size=500).problems("train")
    data = source("countdown3", test=write(tmp_path / "test.jsonl", test))
    assert len(targets(data, "train") & targets(data, "test")) > 50
    assert not any(data.seen(test))
    assert "only the problems are held out" in caplog.text


def test_the_cache_key_follows_the_test_files_content(tmp_path):
    rows = source("sudoku4").problems("train")

    def key(name, problems):
        return source("sudoku4", test=write(tmp_path / name, problems)).corpus("train", 34, tmp_path).identity

    assert key("a", rows[:2]) == key("b", rows[:2]) != key("a", rows[:3])


def test_asking_for_more_problems_than_exist_is_refused():
    draws = cycle([Problem("2,4,7,20", ""), Problem("7,4,2,20", ""), Problem("2,4,7,13", "")])
    with pytest.raises(UserError, match=r"data\.train_size=3 .* ran out at 2"):
        take_distinct(load_puzzle("countdown"), draws, 3, "data.train_size", [], set())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"size": 6}, "choose from 4, 9"),
        ({"puzzle": "chess"}, "no puzzle named"),
        ({"train_size": None}, "train_size is null"),
        ({"test": ""}, "empty path"),
        ({"test": "missing.csv"}, "does not exist"),
    ],
)
def test_mistakes_in_the_settings(changes, message):
    with pytest.raises(UserError, match=message):
        source("sudoku4", **changes).problems("test")
