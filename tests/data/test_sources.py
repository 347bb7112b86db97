import math
from itertools import combinations
from pathlib import Path
from random import Random

import pytest
import yaml

from ccdd import UserError
from ccdd.data.prepare import load_tokenizer, prepare
from ccdd.data.sources.build import make_source
from ccdd.data.synthetic import CAST, FREE, Stories

STORY = (
    "Once, Sarah stayed behind the garden. A gentle golden pig followed her home. One night she bought a magic ring. "
    "The pig wandered quietly toward the house. Sarah left the ring behind a chair. Her golden pig ate some sweet "
    "bread. Some soldiers visited the garden that morning. Soon, Sarah thanked her golden pig."
)


@pytest.mark.parametrize("name", ["stories", "grids", "text", "hub", "lm1b", "owt", "ptb", "wikitext"])
def test_each_config_round_trips(name):
    settings = yaml.safe_load((Path(__file__).parents[2] / "configs" / "data" / f"{name}.yaml").read_text())
    if name == "hub":
        settings["name"] = "someone/something"
    source = make_source(settings)
    assert source.settings().items() >= settings.items()
    assert make_source(source.settings()) == source
    assert source.streaming is False


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "poems"}, "data.kind is 'poems'"),
        ({"kind": "stories", "train": "a"}, "no option data.train"),
        ({"kind": "stories", "train_size": 0}, "data.train_size is 0. It should be greater than 0"),
        ({"kind": "stories", "valid_size": True}, "data.valid_size is True. It should be a number"),
        ({"kind": "text", "holdout": 1.5}, "data.holdout cannot be 1.5"),
        ({"kind": "text", "holdout": 0}, "data.holdout is 0"),
        ({"kind": "text", "train": {"a": 1}}, "data.train is {"),
        ({"kind": "text", "train": ""}, "data.train holds an empty path"),
        ({"kind": "text", "encoding": "klingon"}, "'klingon' is unknown.*data.encoding"),
        ({"kind": "text", "overlong": "cut"}, "'refuse' or 'skip'"),
        ({"kind": "text", "delimiter": "::"}, "data.delimiter"),
        ({"kind": "text", "prompt_column": "q"}, "data.response_column"),
        ({"kind": "text", "prompt_column": "q", "response_column": "a", "streaming": True}, "cannot be streamed"),
        ({"kind": "hub"}, "data.name"),
        ({"kind": "hub", "name": "a/b", "valid_split": "train"}, "are both 'train'"),
    ],
)
def test_bad_settings_name_their_key(settings, message):
    with pytest.raises(UserError, match=message):
        make_source(settings)


def test_settings_find_the_same_files_from_another_folder(tmp_path, monkeypatch, write, read):
    write("odd [1]/a.txt", "first\n")
    write("odd [1]/b.text", "second\n")
    monkeypatch.chdir(tmp_path / "odd [1]")
    settings = make_source({"kind": "text", "valid": ["*.txt", "b.text"]}).settings()
    monkeypatch.chdir("/")
    assert read(**settings) == ["first", "second"]


def test_one_sentence_stories_are_counted_exactly():
    language = Stories(1)
    texts = {language.canonical(language.text(number)) for number in range(language.size)}
    assert len(texts) == language.size == 16 * 10 * (3 * 3 + 4 * 3)
    assert all(map(language.is_valid, texts))


def test_every_story_has_one_parse_so_the_entropy_is_exact():
    language = Stories(8)
    words = {**FREE, **CAST, "HE": ["he", "she"], "HIM": ["him", "her"], "HIS": ["his", "her"]}
    assert all(len(set(choices)) == len(choices) for choices in words.values())
    known = set()
    for forms in language.forms:
        assert {len(form) for form in forms} == {8}
        for first, second in combinations(forms, 2):
            assert any(not {*words.get(a, [a])} & {*words.get(b, [b])} for a, b in zip(first, second, strict=True))
        introduced = {frozenset(form).intersection(CAST) - known for form in forms}
        assert len(introduced) == 1
        known |= introduced.pop()
    assert language.nats == pytest.approx(44.0834, abs=1e-4)


@pytest.mark.parametrize(
    ("old", "new", "valid"),
    [
        (STORY, STORY.upper() + " \n\n", True),
        (",", " , ", True),
        (". ", ".", True),
        ("thanked her", "thanked his", False),
        ("Soon, Sarah", "Soon, Anna", False),
        ("Her golden", "Her black", False),
        ("left the ring", "left the key", False),
        ("visited the garden", "visited the lake", False),
        ("The pig", "The cat", False),
        ("home. ", "home.\n", False),
        (" Soon, Sarah thanked her golden pig.", "", False),
        (STORY, "", False),
    ],
)
def test_validity_needs_agreement(old, new, valid):
    language, text = Stories(8), STORY.replace(old, new)
    assert text != STORY
    assert language.is_valid(text) is valid
    assert (language.canonical(text) == language.canonical(STORY)) is valid


@pytest.mark.parametrize("seq_len", [8, 20, 64, 128])
def test_a_story_fills_its_whole_sentences(seq_len, cache):
    source = make_source({"kind": "stories", "train_size": 2, "valid_size": 200})
    tokenizer = load_tokenizer("bpe", source, seq_len, cache)
    split, language = prepare(source, "valid", tokenizer, seq_len, cache), source.language(seq_len)
    assert (len(split), split.info["tokens"]) == (200, 200 * seq_len)
    assert split.info["true_nats"] == pytest.approx(200 * math.log(language.size))
    assert set((split.tokens == tokenizer.eos_id).sum(1)) == {seq_len % 8}
    assert all(language.is_valid(tokenizer.decode(row)) for row in split.tokens[:20])


def test_training_and_validation_stories_differ(cache):
    source = make_source({"kind": "stories", "train_size": 200, "valid_size": 200})
    assert (
        len({record.text for split in ("train", "valid") for record in source.corpus(split, 64, cache).records()})
        == 400
    )
    language = source.language(4096)
    assert language.is_valid(language.text(Random(0).randrange(language.size)))
    with pytest.raises(UserError, match="Raise seq_len"):
        source.language(7)


def test_grids_are_the_288_solved_sudokus(cache):
    source = make_source({"kind": "grids"})
    tokenizer = load_tokenizer(source.default_tokenizer, source, 16, cache)
    split, language = prepare(source, "train", tokenizer, 16, cache), source.language(16)
    grids = split.tokens.reshape(-1, 4, 4)
    for lines in (grids, grids.transpose(0, 2, 1), grids.reshape(-1, 2, 2, 2, 2).transpose(0, 1, 3, 2, 4)):
        assert all(set(line) == {0, 1, 2, 3} for line in lines.reshape(-1, 4).tolist())
    assert len({tokenizer.decode(row) for row in split.tokens}) == len(split) == language.size == 288
    assert split.info["true_nats"] == pytest.approx(288 * math.log(288))
    assert language.is_valid("1234341221434321\n")
    assert not language.is_valid("1234214334124321")
