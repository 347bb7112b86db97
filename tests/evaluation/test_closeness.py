"""A sweep's comparisons with real text: n-gram divergence, MAUVE and copying."""

import math
import random
from collections import Counter

import numpy as np
import pytest
import torch

from ccdd.data.prepare import load_tokenizer, prepare
from ccdd.data.sources.build import make_source
from ccdd.evaluation.sweep import closeness
from ccdd.evaluation.sweep.closeness import (
    Judge,
    NgramFrequencies,
    Reference,
    copied_tokens,
    ngram_keys,
    split_ngram_keys,
)
from ccdd.evaluation.sweep.task import _lines
from tests.support.runs import evaluate, refusal, train


def prepared(folder, text, seq_len, name="chars"):
    (folder / "a.txt").write_text(text, encoding="utf-8")
    source = make_source({"kind": "text", "train": str(folder / "a.txt"), "valid": str(folder / "a.txt")})
    tokenizer = load_tokenizer(name, source, seq_len, folder)
    return prepare(source, "train", tokenizer, seq_len, folder), tokenizer


@pytest.mark.parametrize(
    ("texts", "bits"),
    [
        ([[1, 2], [2, 3]], 0),
        ([[3, 2, 1]], 1),
        ([[1], [2]], 1),  # no n-gram spans two texts
        ([[1, 2], [7, 8]], 0.5),
        ([[1, 2]] * 3, 1.5 - 0.75 * math.log2(3)),
    ],
)
def test_the_divergence_of_bigrams(texts, bits):
    assert NgramFrequencies([[1, 2, 3]], 2).divergence([texts]).value == pytest.approx(bits, abs=1e-12)


def test_the_divergence_equals_plain_counting_and_its_interval_covers_its_spread():
    def shares(texts):
        counts = Counter(tuple(text[i : i + 3]) for text in texts for i in range(len(text) - 2))
        return Counter({gram: count / counts.total() for gram, count in counts.items()})

    generator = np.random.default_rng(0)
    reference, draws = generator.integers(0, 6, (50, 12)), generator.integers(1, 8, (40, 30, 12))
    estimates = [NgramFrequencies(reference, 3).divergence([texts]) for texts in draws]
    p, q = shares(draws[0]), shares(reference)
    bits = sum(own[gram] / 2 * math.log2(2 * own[gram] / (p[gram] + q[gram])) for own in (p, q) for gram in own)
    assert estimates[0].value == pytest.approx(bits)
    mean = np.mean([estimate.value for estimate in estimates])
    assert np.mean([low < mean < high for _, (low, high) in estimates]) >= 0.9
    assert np.mean([high - low for _, (low, high) in estimates]) < 8 * np.std([value for value, _ in estimates])


def test_copied_tokens_are_those_inside_a_run_of_the_corpus():
    corpus = [ngram_keys([1, 2, 3, 4, 5], 3), ngram_keys([7, 8, 9], 3)]
    texts = [[1, 2, 3, 4, 0, 7, 8, 9], [0, 1, 2, 0, 4, 5, 7], [1, 2], [], [3, 2, 1]]
    assert copied_tokens(texts, corpus, 3) == [7, 0, 0, 0, 0]
    assert copied_tokens([[1]], corpus, 3) == [0]


def test_a_copy_is_found_across_the_rows_and_blocks_of_packed_text(tmp_path, monkeypatch):
    monkeypatch.setattr(closeness, "BLOCK_TOKENS", 8)
    split, tokenizer = prepared(tmp_path, "abcdefghijklmnopqrstuvwxyz", 4)
    texts = [tokenizer.encode(text) for text in ("ghijklz", "azuvwxyz", "abcdez")]
    assert copied_tokens(texts, split_ngram_keys(split, 6), 6) == [6, 6, 0]


@pytest.mark.parametrize("name", ["chars", "bpe"])
def test_non_words_are_the_inner_words_that_the_training_text_lacks(tmp_path, monkeypatch, name):
    monkeypatch.setattr(closeness, "BLOCK_TOKENS", 8)
    text = "the cat sat\non a très  long mat, at last"
    split, tokenizer = prepared(tmp_path, text, 4, name)
    assert closeness.words_of(split, tokenizer) == set(text.split())
    cells = [["he cat sat o"], ["t the tac mat très s", "ca mat, he on t", "ta ta"], ["thecat"]]
    cells = [[tokenizer.encode(text) for text in cell] for cell in cells]
    shares = [share.value for share in closeness.non_word_shares(cells, split, tokenizer)]
    assert shares == pytest.approx([0, 3 / 7, math.nan], nan_ok=True)
    assert closeness.non_word_shares(cells[::-1], split, tokenizer) == []


def test_a_sweep_reports_non_words_beside_those_of_real_text(tmp_path, capsys):
    text, valid = tmp_path / "train.txt", tmp_path / "valid.txt"
    text.write_text("a b " * 100)
    valid.write_text("a ab b ba a a b " * 9 + "a ab b ba a a b")  # a row each, with two non-words among five
    run = train(tmp_path / "run", "data=text", f"data.train={text}", f"data.valid={valid}", "tokenizer.name=chars")
    results = evaluate(run, tmp_path, "task=sweep", "task.judge=null", "num_samples=4", "steps=1")
    assert results["real"]["non_words"] == pytest.approx(0.4)
    assert "non_words_ci" in results["cells"][0] and "non_words" in capsys.readouterr().out


@pytest.mark.parametrize(("count", "size"), [(3, 3), (100, 5)])
def test_real_text_is_compared_with_other_rows_at_the_samples_size(tmp_path, count, size):
    split, tokenizer = prepared(tmp_path, "".join(letter * 4 for letter in "abcdefghi") + "jjj", 4)
    reference = Reference(split, tokenizer, count, None)
    assert (len(reference.real), len(reference.rest), reference.shown_order) == (size, 10 - size, 4)
    assert reference.divergences([reference.real])["js_1"].value == pytest.approx(1)  # each row has its own letter
    beyond = reference.divergences([reference.real + reference.rest * 9])
    assert beyond["js_1"].value == pytest.approx(1)


def test_mauve_tells_real_text_from_other_text(tmp_path, gpt2):
    pytest.importorskip("mauve")
    words = random.Random(0).choices(["The cat sat.", "The dog ran.", "A bird slept"], k=120)
    split, tokenizer = prepared(tmp_path, "".join(words), 12)
    judge = Judge(str(gpt2), torch.device("cpu"))
    reference = Reference(split, tokenizer, 40, lambda: judge)
    assert reference.mauve([tokenizer.encode("hhh")] * 40) < 0.2 < 0.8 < reference.mauve(reference.real)
    expected = torch.stack([states[0, -1] for states in judge.model.hidden_states(["A", "The cat"], [-1])])
    np.testing.assert_allclose(judge.features(["A", "The cat", "", "a " * 99])[:2], expected, atol=1e-4)


def test_a_sweep_reports_copying_and_the_passes_of_an_adaptive_rule(tmp_path, trained, gpt2, capsys, monkeypatch):
    pytest.importorskip("mauve")
    text, valid = tmp_path / "train.txt", tmp_path / "valid.txt"
    text.write_text("a" * 400 + "bc" * 8)
    valid.write_text("".join(random.Random(0).choices(["ab", "ac"], k=192)))
    run = train(tmp_path / "run", "data=text", f"data.train={text}", f"data.valid={valid}", "tokenizer.name=chars")
    options = ("task=sweep", f"task.judge={gpt2}", "num_samples=10", "temperature=0", "steps=null")
    results = evaluate(run, tmp_path, *options, "task.mauve=true", "reveal=threshold", "threshold=[0,1]", plot=True)
    assert [(cell["nfe"], cell["copied"], cell["js_4"]) for cell in results["cells"]] == [(1, 1, 1), (16, 1, 1)]
    real = results["real"]
    assert real["copied"] == 0 and real["js_4"] < 0.1 and real["mauve"] > results["cells"][0]["mauve"]
    assert (results["compared_samples"], results["copy_length"]) == (10, 16)
    assert [len(cells) for cells in _lines(results, "run").values()] == [2]

    monkeypatch.setattr("ccdd.evaluation.sweep.task.plot_sweep", lambda *_: None)
    text.write_text("abac" * 100)
    results = evaluate(run, tmp_path, *options, "steps=2", "prompt_guidance=[1,2]")
    assert "copied" not in results["real"] and [cell["nfe"] for cell in results["cells"]] == [2]
    assert "this held-out text has none" in capsys.readouterr().err
    text.unlink()
    assert "copied" not in evaluate(run, tmp_path, *options)["real"]
    warnings = capsys.readouterr().err
    assert "copied and non_words are left out" in warnings and "differ in tokenizer" not in warnings
    evaluate(f"[{run},{trained}]", tmp_path, *options, "task.judge=null")
    assert "differ in tokenizer" in capsys.readouterr().err
    command = ["evaluate", f"checkpoint={run}", f"output_dir={tmp_path}", *options]
    assert "training text" in refusal(capsys, [*command, "task.copied=true"])
    assert "Set task.judge" in refusal(capsys, [*command, "task.mauve=true", "task.judge=null"])
