"""Likelihood figures against their known values."""

import json
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import ccdd
from ccdd.common.history import read_history
from ccdd.data.loaders import EvaluationBatches
from ccdd.data.store import Batch, make_batch
from ccdd.encoders.base import restore_encoder
from ccdd.evaluation import replies
from ccdd.evaluation.perplexity import _interval
from ccdd.models.likelihood import Likelihoods
from ccdd.models.settings import LikelihoodSettings
from tests.support.models import TEXTS, ExactDenoiser, make_method
from tests.support.runs import PAPER, evaluate, train

UNTRAINED = ("model=mdlm", "optimizer.lr=1e-12", "max_steps=1", "validation.samples=0", *PAPER)


class SortedSplit:
    """The likeliest text first, and the least likely last."""

    def __init__(self):
        self.rows, self.info = TEXTS.repeat_interleave(torch.tensor([400, 200, 100, 100]), 0), {"lossless": True}

    def __len__(self):
        return len(self.rows)

    def batch(self, rows):
        return make_batch(self.rows[rows].numpy(), np.tile([0, 3, 3], (len(rows), 1)), rows)


def exact_model(trained):
    model, process = ccdd.load(trained), make_method(name="mdlm")
    spec = replace(model.spec, method=process, architecture=replace(model.spec.architecture, latent_dim=0))
    model.spec, model.denoiser = replace(spec, layout="packed"), ExactDenoiser(process)
    return model


def test_the_interval_of_a_limit_covers_the_figure_of_all_rows(trained):
    model, split = exact_model(trained), SortedSplit()

    def measure(limit, seed, draws):
        likelihoods = Likelihoods(model.spec, None, LikelihoodSettings(draws), seed)
        for batch in EvaluationBatches(split, len(split), limit, seed=seed):
            likelihoods.update(model.denoiser, batch)
        figures = likelihoods.finish()
        return figures["ppl_bound"], figures["ppl_bound_stderr"]

    whole, _ = measure(None, 0, 32)
    intervals = [_interval(*measure(100, seed, 1), 20) for seed in range(200)]
    assert 0.92 <= np.mean([low < whole < high for low, high in intervals]) <= 0.99


def test_the_error_of_replies_to_one_prompt_covers_their_noise(trained):
    model, row = exact_model(trained), replies.Exchange([0], [4, 4], [], [], 2)
    covered = []
    for seed in range(100):
        job = SimpleNamespace(seed=seed, batch_size=64)
        found = replies._mean(job, model, 1, [replies.until_it_stops(row, model.spec)] * 60, [2] * 60, [2] * 60)
        covered.append(abs(found["nats"] - math.log(5) / 2) < 2.093 * found["stderr"])  # p(4 4 | 0) is 1/5
    assert np.mean(covered) >= 0.9


@pytest.mark.parametrize("seq_len", [8, 24])
def test_filling_adds_cost_and_no_tokens(seq_len, tmp_path):
    pairs = tmp_path / "pairs.jsonl"
    pairs.write_text("".join(json.dumps({"q": "a", "a": answer}) + "\n" for answer in ("b", "bc", "bcb")))
    (valid := tmp_path / "valid.jsonl").write_text(pairs.read_text() + "\n")
    data = ("data=text", f"data.train={pairs}", f"data.valid={valid}", "data.prompt_column=q", "data.response_column=a")
    run = train(tmp_path / "run", *UNTRAINED, *data, "tokenizer.name=chars", f"seq_len={seq_len}")
    results, choices = evaluate(run, tmp_path, "task.passes=[1,2]"), ccdd.load(run).spec.tokenizer.vocab_size - 1
    assert results["ppl_in_passes_exact"] == {"1": True, "2": False}
    expected = choices ** (3 * (seq_len - 2) / 9)  # six characters and three end tokens
    assert (results["tokens"], results["ppl_bound"]) == (9, pytest.approx(expected, rel=1e-4))
    assert read_history(run)[1]["val/ppl_bound"] == pytest.approx(expected, rel=1e-4)


def test_a_tokenizer_that_loses_text_gets_no_bits_per_byte(tmp_path, capsys):
    backend = Tokenizer(models.WordLevel({"[UNK]": 0, "ab": 1}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="[UNK]").save_pretrained(tmp_path / "words")
    (tmp_path / "text.txt").write_text("ab 日本語の文章\n" * 20)
    data = ("data=text", f"data.train={tmp_path / 'text.txt'}", f"tokenizer.name={tmp_path / 'words'}")
    run = train(tmp_path / "run", *UNTRAINED, *data)
    results = evaluate(run, tmp_path)
    assert "val/bits_per_byte" not in read_history(run)[1]
    assert results["bits_per_byte"] is None and "unknown to the tokenizer" in results["no_bits_per_byte"]
    assert "the tokenizer loses part" in capsys.readouterr().out


def test_the_joint_bound_waits_until_it_is_asked_for(trained, tmp_path):
    assert "val/nll_joint_bound" not in read_history(trained)[6]
    assert evaluate(trained, tmp_path, "task.draws=1")["nll_joint_bound"] is None
    asked = train(tmp_path / "run", "validation.monitor=nll_joint_bound", "max_steps=1")
    assert read_history(asked)[1]["val/nll_joint_bound"] > 0


def test_ppl_paper_treats_qwens_separators_as_padding(qwen3, corpus, tmp_path):
    model = ccdd.load(train(tmp_path, *corpus, f"encoder.name={qwen3}", "optimizer.lr=0.03", "ema=null"))
    spec, end = model.spec, model.spec.tokenizer.eos_id
    encoder = restore_encoder(spec.encoder, spec.tokenizer)

    def measure(tokens, real):
        likelihoods = Likelihoods(spec, encoder, LikelihoodSettings(), 0)
        likelihoods.update(model.denoiser, Batch(tokens, real, real, torch.arange(2), torch.ones(2), padded=True))
        return likelihoods.finish()

    tokens = torch.tensor([[end, 40, 41, end, 42, 43], [44, 45, end, 46, 47, end]])
    whole, hidden = measure(tokens, tokens >= 0), measure(tokens.masked_fill(tokens == end, 50), tokens != end)
    assert whole["ppl_paper"] == pytest.approx(hidden["ppl_paper"], rel=1e-6)
    assert (whole["tokens"], hidden["tokens"]) == (12, 8)  # ppl_bound still pays for them
