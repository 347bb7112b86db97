"""`task=replies`."""

import json
import math
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ccdd
from ccdd.evaluation.replies import Exchange, answer_in, given_its_length, until_it_stops
from ccdd.methods.build import build_method
from tests.support import runs


def test_base_and_tuned_models_answer_the_same_turns(tuned, llama, chats, tmp_path):
    base, ours = runs.evaluate(f"[{llama},{tuned}]", tmp_path, "task=replies", "seq_len=64")["runs"]
    assert (base["exact_match"], ours["exact_match"], base["replies"], ours["replies"]) == (0, 1, 4, 4)
    assert 0 < ours["nll_given_length"] < 0.4 and 0 < ours["nll_bound"] < 0.7
    lines = [json.loads(line) for line in (tmp_path / "replies.jsonl").read_text().splitlines()]
    assert [line["reply"] for line in lines[4:]] == ["blue", "air", "is dry", "sun"]

    tokenizer, network = AutoTokenizer.from_pretrained(llama), AutoModelForCausalLM.from_pretrained(llama)
    nats = count = 0
    for messages in (chat[:turns] for chat in chats for turns in (2, 4)):
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
        reply = tokenizer.encode(messages[-1]["content"] + "<|eot_id|>", add_special_tokens=False)
        loss = network(torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss
        nats, count = nats + loss.item() * len(reply), count + len(reply)
    assert (base["nll_bound"], base["tokens"]) == (pytest.approx(nats / count, rel=1e-4), count)
    assert base["bits_per_byte"] == pytest.approx(nats / math.log(2) / len("blueairis drysun"), rel=1e-4)


def test_a_base_with_a_shorter_window_reads_the_rows_of_its_fine_tune(tuned, chat_file, tmp_path, capsys):
    text = tmp_path / "text.txt"
    text.write_text(f"User:\nAssistant:\n{chat_file.read_text()}")
    base = runs.train(tmp_path / "base", "model=mdlm", "data=text", f"data.train={text}", "max_steps=1", "seq_len=8")
    before, after = runs.evaluate(f"[{base},{tuned}]", tmp_path, "task=replies", "task.draws=2")["runs"]
    assert (before["replies"], before["data"]["seq_len"]) == (after["replies"], 40)
    assert before["bits_per_byte"] > after["bits_per_byte"]
    assert "trained on rows of 8 tokens" in capsys.readouterr().err


def test_the_bound_pays_for_the_ending_that_the_sampler_has_to_write(tuned):
    spec, row = ccdd.load(tuned).spec, Exchange([1, 2, 3], [4, 5], [9, 0, 0, 0, 0, 0, 0], [], 2)
    blocks = replace(spec, method=build_method(spec.name, spec.method.tokens, block_length=4))
    assert until_it_stops(row, spec) == ([1, 2, 3], [4, 5, 9, 0, 0, 0, 0, 0, 0], [])
    assert until_it_stops(row, blocks) == ([1, 2, 3], [4, 5, 9, 0, 0], [])
    assert given_its_length(row, blocks) == ([1, 2, 3], [4, 5], [9, 0, 0])
    assert given_its_length(row, replace(spec, layout="open")) == ([1, 2, 3], [4, 5], [9])


def test_a_reply_that_is_cut_off_is_counted_and_never_matches(tuned, tmp_path, capsys):
    results = runs.evaluate(tuned, tmp_path, "task=replies", "task.draws=1", "task.new_tokens=1", "task.pattern=^.?")
    lines = [json.loads(line) for line in (tmp_path / "replies.jsonl").read_text().splitlines()]
    cut = [line for line in lines if line["reply"]]
    assert cut and all(line["cut_off"] and not line["match"] for line in cut)
    assert results["cut_off"] == len(cut) and "cut_off" in capsys.readouterr().out


def test_a_pattern_takes_the_last_answer():
    assert answer_in("#### 1\nNo.\n#### 2 \n", "#### (.*)") == answer_in("1, 2", r"\d+") == answer_in(" 2", None) == "2"
    assert answer_in("two", r"\d+") is None


def test_mistakes_are_named(tuned, trained, corpus, tmp_path, capsys):
    for checkpoint, options, cause in [
        (tuned, ["task.pattern=[ai]"], "finds nothing in 2 of 4"),
        (trained, [], "No checkpoint here was trained on replies"),
        (tuned, corpus, "holds plain text"),
    ]:
        command = ["evaluate", "task=replies", f"checkpoint={checkpoint}", f"output_dir={tmp_path}", *options]
        assert cause in runs.refusal(capsys, command)
