import errno
import gzip
import json
import re
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from ccdd import UserError
from ccdd.data import caching, packing
from ccdd.data import prepare as preparing
from ccdd.data.prepare import load_tokenizer, prepare
from ccdd.data.sources import shards
from ccdd.data.sources.build import make_source
from ccdd.data.store import SplitWriter
from ccdd.data.tokenizers.tokenizer import Tokenizer, fit_bpe
from tests.support import runs


def text_source(**settings):
    return make_source({"kind": "text", **settings})


def everything(split):
    return split.batch(np.arange(len(split)))


def sentences(count):
    random, words = Random(0), ["the", "cat", "naïve", "日本語", "🙂", "sat,", "on", "[MASK]"]
    return [" ".join(random.choices(words, k=random.randint(1, 40))) for _ in range(count)]


def test_packed_rows(write, bytewise, cache):
    split = prepare(text_source(valid=write("a.txt", "abc\ndefg\nhi")), "valid", bytewise, 5, cache)
    batch = everything(split)
    assert [bytewise.decode(row) for row in split.tokens] == ["abc\nd", "efg\nh", "i\n\n\n\n"]
    assert batch.real.sum(1).tolist() == batch.scored.sum(1).tolist() == batch.text_bytes.tolist() == [5, 5, 2]
    assert batch.padded
    assert not split.batch(np.array([1, 0])).padded
    assert [split.info[key] for key in ("documents", "tokens", "bytes", "lossless")] == [3, 12, 12, True]


@pytest.mark.parametrize("seq_len", [1, 7, 64])
def test_every_token_and_byte_is_counted_once(seq_len, write, cache, monkeypatch):
    monkeypatch.setattr(packing, "PASSAGE_CHARACTERS", 30)
    texts = sentences(40)
    tokenizer = fit_bpe(texts, 275)
    source = text_source(valid=write("a.txt", "\n".join(texts)))
    batch = everything(prepare(source, "valid", tokenizer, seq_len, cache, workers=3))
    expected = [token for text in texts for token in [*tokenizer.encode(text), tokenizer.eos_id]]
    assert batch.tokens[batch.scored].tolist() == expected
    pieces = tokenizer.pieces(expected)
    rows = ["".join(pieces[start : start + seq_len]) for start in range(0, len(pieces), seq_len)]
    assert batch.text_bytes.sum() == sum(len(text.encode()) + 1 for text in texts)
    assert np.abs(batch.text_bytes.cumsum(0).numpy() - np.cumsum([len(row.encode()) for row in rows])).max() <= 4


def test_a_long_document_is_not_cut_where_tokens_would_change(write, cache, monkeypatch):
    monkeypatch.setattr(packing, "PASSAGE_CHARACTERS", 4)
    backend = tokenizers.Tokenizer(models.BPE({"a": 0, " ": 1, "^": 2}, []))
    backend.normalizer = normalizers.Prepend("^")
    split = prepare(text_source(valid=write("a.txt", "aa aa aa aa")), "valid", Tokenizer(backend, "t"), 13, cache)
    assert split.tokens.tolist() == [[2, 0, 0, 1, 0, 0, 1, 0, 0, 1, 0, 0, 4]]


def test_a_lossy_tokenizer_is_reported_and_bytes_stay_those_of_the_text(write, cache):
    backend = tokenizers.Tokenizer(models.WordLevel({"?": 0, "cat": 1}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    split = prepare(text_source(valid=write("a.txt", " cat  émeu cat ")), "valid", Tokenizer(backend, "t"), 3, cache)
    assert (split.info["unknown_tokens"], split.info["lossless"]) == (1, False)
    assert everything(split).text_bytes.tolist() == [16, 1]


def test_a_document_longer_than_a_row_continues(bytewise, cache):
    source = make_source({"kind": "stories", "valid_size": 5})
    texts = [record.text for record in source.corpus("valid", 8, cache).records()]
    split = prepare(source, "valid", bytewise, 8, cache)
    assert bytewise.decode(split.tokens.ravel()) == "".join(text + "\n" * (-len(text) % 8) for text in texts)
    assert everything(split).scored.all()
    assert split.info["bytes"] == sum(map(len, texts))


def test_the_rows_of_a_file_hold_whole_documents(write, bytewise, cache, monkeypatch):
    monkeypatch.setattr(packing, "PASSAGE_CHARACTERS", 2)
    settings = {"train": write("a.smi", "é\na b c d\n\na b c\nwx y"), "layout": "rows"}
    with pytest.raises(UserError, match=r"a\.smi, line 2: the document takes 7 tokens.*data\.overlong=skip"):
        prepare(text_source(**settings), "train", bytewise, 5, cache)
    train, valid = (
        prepare(text_source(**settings, overlong="skip"), s, bytewise, 5, cache) for s in ("train", "valid")
    )
    assert [bytewise.decode(row) for row in (*train.tokens, *valid.tokens)] == ["é\n\n\n", "a b c", "wx y\n"]
    assert everything(train).scored.all()
    assert [train.info[key] for key in ("layout", "documents", "skipped", "bytes")] == ["rows", 2, 1, 7]
    first_is_long = text_source(train=write("b.smi", "a b c d\ne"), layout="rows", holdout=0.5)
    assert [record.text for record in first_is_long.corpus("valid", 8, cache).records()] == ["e"]


def test_pairs(write, bytewise, cache):
    pairs = [("ab", "é"), ("abc", "defg"), ("abcd", "efgh"), ("", "x")]
    path = write("a.jsonl", "\n".join(json.dumps({"q": q, "a": a}) for q, a in pairs))
    settings = {"valid": path, "prompt_column": "q", "response_column": "a"}
    with pytest.raises(UserError, match=r"a\.jsonl, line 3: .* 9 tokens.*data\.overlong=skip"):
        prepare(text_source(**settings), "valid", bytewise, 8, cache)
    split = prepare(text_source(**settings, overlong="skip"), "valid", bytewise, 8, cache)
    batch = everything(split)
    assert [bytewise.decode(row) for row in split.tokens] == ["ab\né\n\n\n", "abc\ndefg", "\nx" + "\n" * 6]
    assert batch.real.all()
    assert batch.scored.tolist() == [[place >= start for place in range(8)] for start in (3, 4, 1)]
    assert batch.text_bytes.tolist() == [2, 4, 1]
    assert [split.info[key] for key in ("layout", "documents", "skipped", "tokens")] == ["pairs", 3, 1, 16]
    with pytest.raises(UserError, match="None of the 4 records"):
        prepare(text_source(**settings, overlong="skip"), "valid", bytewise, 1, cache)


def test_short_and_empty_splits(write, bytewise, cache):
    source = text_source(train=write("a.txt", "abc"), valid=write("b.txt", "abc"))
    assert len(prepare(source, "valid", bytewise, 8, cache)) == 1
    with pytest.raises(UserError, match="4 tokens, which is shorter than one sequence"):
        prepare(source, "train", bytewise, 8, cache)
    with pytest.raises(UserError, match="valid split is empty"):
        prepare(text_source(valid=write("c.txt", "\n \n")), "valid", bytewise, 8, cache)


@pytest.fixture
def builds(monkeypatch):
    calls, build = [], preparing.tokenize
    monkeypatch.setattr(preparing, "tokenize", lambda *arguments: calls.append(1) or build(*arguments))
    return calls


@pytest.mark.parametrize("large_file", [1, 2**26])
def test_the_key_follows_content_and_settings(large_file, write, bytewise, cache, builds, monkeypatch):
    monkeypatch.setattr(caching, "LARGE_FILE", large_file)

    def split(name="a.txt", text="one\ntwo\n", tokenizer=bytewise, seq_len=4, **settings):
        return prepare(text_source(valid=write(name, text), **settings), "valid", tokenizer, seq_len, cache)

    first, moved = split(), split("elsewhere/b.txt")
    assert (moved.key, len(builds)) == (first.key, 1)
    assert moved.info["source"].endswith("b.txt")
    assert split(text="one\r\ntwo").key == first.key
    others = [
        split("c.txt", text="one\ntwO\n"),
        split(seq_len=5),
        split(document="file"),
        split(tokenizer=fit_bpe(["one one"], 260)),
    ]
    assert len({first.key, *(other.key for other in others)}) == 5


def test_many_callers_prepare_once(write, bytewise, cache, builds):
    source = text_source(valid=write("a.txt", "\n".join(sentences(200))))
    with ThreadPoolExecutor(4) as pool:
        keys = set(pool.map(lambda _: prepare(source, "valid", bytewise, 16, cache).key, range(4)))
    assert (len(keys), len(builds)) == (1, 1)


@pytest.mark.parametrize("name", ["tokens.bin", "rows.bin", "split.json"])
def test_a_truncated_split_is_rebuilt(name, write, bytewise, cache):
    source = text_source(valid=write("a.txt", "one two three"))
    path = prepare(source, "valid", bytewise, 7, cache).folder / name
    path.write_bytes(path.read_bytes()[:-2])
    assert bytewise.decode(prepare(source, "valid", bytewise, 7, cache).tokens.ravel()) == "one two three\n"


def test_a_full_disk_leaves_nothing_behind(write, bytewise, cache, monkeypatch):
    def full(self, *rows):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(SplitWriter, "write", full)
    with pytest.raises(UserError, match=r"disk is full.*cache_dir"):
        prepare(text_source(valid=write("a.txt", "one two three")), "valid", bytewise, 7, cache)
    assert not list(cache.rglob("*.bin"))


@pytest.mark.parametrize(
    ("texts", "holdout", "held"),
    [
        ([f"line {number:03}" for number in range(100)], 0.05, [f"line {number:03}" for number in range(95, 100)]),
        (["one", "two", "three"], 0.05, ["three"]),
        (["one", "two", "three"], 2, ["two", "three"]),
        ([" ".join(f"w{number:04}" for number in range(1000))], 0.002, [" w0998 w0999"]),
        (["x" * 97 + "abc"], 0.03, ["abc"]),
        (["title", "word " * 1000 + "end"], 0.001, [" word end"]),
    ],
)
def test_the_held_out_part_is_the_end_and_is_not_trained_on(texts, holdout, held, write, read):
    path = write("a.txt", "\n".join(texts))
    train, valid = (read(split, train=path, holdout=holdout) for split in ("train", "valid"))
    assert valid == held
    assert "".join(train + valid) == "".join(texts)


def test_holding_out_crosses_files_and_reads_only_the_last(write, read, monkeypatch):
    paths = [
        write("0.txt", b"\xff\x00 unreadable"),
        write("1.txt", "a\nb\nc"),
        write("2.txt", "\n"),
        write("3.txt", "d"),
    ]
    assert read(train=paths, holdout=3, holdout_from="end") == ["b", "c", "d"]
    assert read("train", train=paths[1:], holdout=3, holdout_from="end") == ["a"]
    with pytest.raises(UserError, match="would hold out all 4 documents"):
        read(train=paths[1:], holdout=4, holdout_from="end")
    monkeypatch.setattr(shards, "MOST_HELD_OUT", 2)
    assert read(train=paths, holdout=0.9, holdout_from="end") == ["c", "d"]


def test_every_listed_path_gives_held_out_text(write, read):
    texts = {
        name: [f"{name}{number:02}" for number in range(count)] for name, count in (("a", 60), ("b", 20), ("c", 1))
    }
    settings = {"train": [write(f"{name}.txt", "\n".join(lines)) for name, lines in texts.items()], "layout": "rows"}
    for holdout in (0.05, 4):
        train, valid = (read(split, holdout=holdout, **settings) for split in ("train", "valid"))
        assert valid == ["a57", "a58", "a59", "b19"]
        assert train == texts["a"][:57] + texts["b"][:19] + texts["c"]


def test_text_that_was_trained_on_is_not_held_out(write, tmp_path, capsys):
    text = "\n".join(f"line {number}" for number in range(100))
    path, copy, zipped = write("a.txt", text), write("b.txt", text), write("c.txt.gz", gzip.compress(text.encode()))
    other, brief = write("d.txt", "line 7 line\n" * 40), ("model=mdlm", "max_steps=1", "data=text")
    parent = runs.train(tmp_path / "parent", *brief, f"data.train={path}")
    child = runs.train(tmp_path / "child", *brief, f"checkpoint={parent}", f"data.train={other}")
    for command in (
        ["train", f"checkpoint={parent}", f"data.train={other}", f"data.valid={copy}"],
        ["train", f"checkpoint={child}", f"data.train={other}", f"data.valid={zipped}"],
        ["evaluate", f"checkpoint={parent}", f"data.train={zipped}", "data.holdout=0.3"],
        ["evaluate", f"checkpoint={child}", f"data.train={copy}", "data.holdout=0.3"],
    ):
        refusal = runs.refusal(capsys, [*command, "data=text", f"output_dir={tmp_path / 'refused'}"])
        assert re.search(r"trained on text of .*a\.txt .*data\.holdout=0\.05", refusal)
    for holdout in (0.05, 2):
        options = ("task=perplexity", "data=text", f"data.train={zipped}", f"data.holdout={holdout}")
        assert runs.evaluate(child, tmp_path / "scores", *options)["data"]["holdout"] == holdout


def test_a_copy_of_a_validation_file_is_left_out_of_training(write, read):
    start = "the same start " * 500
    valid, longer = write("valid.txt", start), write("longer.txt", f"{start}\nmore")
    copies = [write("copy.txt", start), write("copy.txt.gz", gzip.compress(start.encode()))]
    assert read("train", train=[valid, *copies, longer], valid=valid) == [start, "more"]


def test_pairs_are_held_out_whole(write, read):
    settings = {"train": write("a.csv", "q,a\n" + "long " * 900 + ",yes\nb,c\n"), "prompt_column": "q"}
    assert read(**settings, response_column="a") == [("b", "c")]
    assert read("train", **settings, response_column="a") == [("long " * 900, "yes")]


def test_no_merge_is_fitted_on_held_out_text_but_the_alphabet_covers_it(write, cache):
    source = text_source(train=write("a.txt", "abab\n" * 5 + "zzzz zzzz"), holdout=1)
    assert len(load_tokenizer("bpe", source, 4, cache).encode("zzzz")) == 4
    assert load_tokenizer("chars", source, 4, cache).vocab_size == len("abz ") + 2
