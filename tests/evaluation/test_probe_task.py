import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import expit

import ccdd
from ccdd import Backbone
from ccdd.common.history import read_history
from ccdd.evaluation.comparison import figures_of
from ccdd.evaluation.probing import features
from ccdd.evaluation.probing.combined import Readings
from ccdd.evaluation.probing.features import Generation, collect
from ccdd.evaluation.probing.live import SavedProbe, sample_selectively
from ccdd.evaluation.probing.problems import Puzzles
from tests.support.runs import assert_same_state, evaluate, launch, refusal, sample, train

PUZZLE = ("experiment=sudoku4", "seq_len=34", "data.train_size=40", "data.valid_size=60", "data.test_size=100")
QUICK = ("task=probe", "task.jobs=1", "task.shuffles=1", "task.components=8", "task.regions=2", "steps=4")


def by_first_clue(self, item, answer):
    """An untrained model solves nothing. This verdict is one that its states can foretell."""
    return item.question.count("1") >= 2


@pytest.fixture(scope="module")
def puzzler(tmp_path_factory):
    return train(tmp_path_factory.mktemp("puzzler"), *PUZZLE, "model=mmdit", "optimizer.lr=0.03")


@pytest.fixture(scope="module")
def study(puzzler, tmp_path_factory):
    folder, ar = tmp_path_factory.mktemp("study"), train(tmp_path_factory.mktemp("ar"), *PUZZLE, "model=ar")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Puzzles, "grade", by_first_clue)
        options = ("task.capture=[0,1]", "task.best_of=2", "task.live=20", "task.max_lost=0.3", f"task.ar={ar}")
        return folder, evaluate(puzzler, folder, *QUICK, *options, plot=True)


@pytest.fixture
def passes(monkeypatch):
    """The rows of each pass."""
    rows, forward = [], Backbone.forward
    monkeypatch.setattr(
        Backbone, "forward", lambda self, *a, **k: rows.append(len(a[0].tokens)) or forward(self, *a, **k)
    )
    return rows


def prompts_of(folder):
    return [json.loads(line)["prompt"] for line in (folder / "predictions.jsonl").read_text().splitlines()]


def test_a_study_has_every_stream_control_and_file(study):
    folder, results = study
    assert list(results["streams"]) == ["tokens", "latents", "latent"] and results["problems"] == 80
    assert np.shape(results["streams"]["tokens"]["auc"]) == (2, 2, 2)
    assert results["auc_nested"] == results["streams"]["tokens"]["auc_nested"] > 0.7 > results["auc_shuffled"]
    assert {"prompt_length_matched", "shallow", "entropy", "regions_2", "ar_own_labels"} < results["controls"].keys()
    assert (results["best_of"]["seeds"], results["best_of"]["step"], results["grader_version"]) == (2, 1, 4)
    assert figures_of("probe", [results])[0]["auc_nested"] == results["auc_nested"]
    assert results["live"]["passes_live"] < results["live"]["passes_plain"] == 20 * 4
    ways = results["live"]["ways"]
    assert list(ways) == ["plain", "combined", "confidence", "paper", "fewer_steps"]
    assert ways["combined"]["passes"] == results["live"]["passes_live"] and ways["fewer_steps"]["passes_saved"] == 0.25
    assert results["auc_gain"] == pytest.approx(results["auc_combined"] - results["auc_confidence"])
    assert "data:image/png" in (folder / "report.html").read_text()
    assert len((folder / "predictions.jsonl").read_text().splitlines()) == 80


def test_refitting_generates_nothing_and_one_class_gets_no_auc(study, puzzler, tmp_path, passes, capsys):
    results = evaluate(puzzler, tmp_path, *QUICK, "task.capture=[0,1]", "task.limit=80")
    assert passes == [] and results["features"] == study[1]["features"]
    assert results["auc_nested"] is None and "0 answers are right and 80 wrong" in capsys.readouterr().err


def test_validation_problems_leave_the_test_problems_unseen(study, puzzler, tmp_path):
    options = (*QUICK, "task.split=valid", "task.limit=8", "task.live=100")
    plain = evaluate(puzzler, tmp_path, *options, "task.combined=false")["features"]
    assert not set(prompts_of(tmp_path)) & set(prompts_of(study[0])) and not Path(plain, "signals.npy").exists()
    assert Path(evaluate(puzzler, tmp_path, *options)["features"], "signals.npy").exists()


def test_cached_replies_are_graded_anew_and_unreadable_ones_are_counted(llada, tmp_path, capsys):
    rows = [{"question": f"Cat {number}?", "answer": "#### 12"} for number in range(4)]
    (tmp_path / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = (*QUICK, "task.benchmark=gsm8k", f"task.file={tmp_path / 'sums.jsonl'}", "task.new_tokens=2")
    cached = Path(evaluate(llada, tmp_path, *options)["features"], "answers.json")
    replies = ["#### 10\n#### 12", r"\boxed{\frac{24}{2}}", "#### 12", "No idea"]
    cached.write_text(json.dumps(json.loads(cached.read_text()) | {"answers": replies}))
    capsys.readouterr()
    results = evaluate(llada, tmp_path, *options)
    assert (results["accuracy"], results["accuracy_their_grader"], results["unreadable"]) == (0.75, 0.25, 1)
    assert "no answer in 1 of the 4" in capsys.readouterr().err
    assert json.loads((tmp_path / "predictions.jsonl").read_text().splitlines()[3])["readable"] is False


def test_features_are_the_loops_own_states_pooled_without_a_further_pass(llada, monkeypatch):
    model = ccdd.load(llada)
    canvases, seen = model.canvases(1, ["The cat", "A dog sat near the"], new_tokens=8), []
    model.denoiser.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0].tokens, output)))
    generation = Generation(model.sampler(steps=4), 0, (0, 2), 4, combined=True)
    found = collect(model, canvases, lambda sample: sample.answer, generation, 2)
    assert len(seen) == 4
    (tokens, output), end = seen[2], len(canvases[0].tokens)  # the shorter canvas is the second row
    assert found.streams["tokens"][1, 2, 3, 0] == pytest.approx(
        output.states["tokens"][2][1, end - 2 : end].mean(0).numpy(), abs=1e-5
    )
    masks = output.hidden[1][tokens[1] == model.spec.tokenizer.mask_id]
    guess = torch.distributions.Categorical(logits=next(model.denoiser.head.logits(masks))[1])
    assert found.streams["confidence"][1, 0, 4, 0] == pytest.approx(
        [guess.entropy().mean().item(), guess.probs.amax(1).mean().item()], abs=1e-4
    )
    entropy, surprisal = guess.entropy(), -guess.probs.amax(1).log()
    signals = np.expm1(found.streams["signals"][1, 0, 0, 0])
    assert signals[[0, 1, 5, 6]] == pytest.approx(
        torch.stack([entropy.sum(), surprisal.sum(), entropy.max(), surprisal.max()]).numpy(), rel=1e-4
    )
    states = output.states["tokens"][2][1]
    answer, least_sure = states[end - 8 : end], states[tokens[1] == model.spec.tokenizer.mask_id][surprisal.argmax()]
    expected = torch.stack([answer.mean(0), answer.amax(0), least_sure])
    assert found.streams["pooled"][1, 2, :, 0] == pytest.approx(expected.numpy(), abs=1e-5)
    alone = collect(model, canvases, lambda sample: sample.answer, generation, 1)
    assert alone.answers == found.answers and alone.streams["tokens"] == pytest.approx(
        found.streams["tokens"], abs=1e-3
    )


def test_a_step_without_a_pass_is_read_in_the_next_and_a_finished_sample_in_its_last(llada):
    model = ccdd.load(llada)
    canvases = model.canvases(6, "The cat", new_tokens=2)
    found = collect(model, canvases, str, Generation(model.sampler(steps=64, reveal="ancestral"), 0, (0, 63), 1), 4)
    first, last = found.streams["tokens"][:, -1, 0]
    assert np.allclose(first, first[0], atol=1e-4) and first.all() and last.all() and not np.allclose(first, last)


def test_a_causal_models_features_are_its_states_at_the_last_prompt_token(llama):
    model = ccdd.load(llama)
    canvases = model.canvases(1, ["The cat", "A dog sat near the"], new_tokens=2)
    found = collect(model, canvases, str, Generation(model.sampler(temperature=0), 0, (0,), 1), 2)
    ids = torch.tensor([[*model.spec.framing.before, *model.spec.tokenizer.encode("The cat")]])
    expected = torch.stack(model.denoiser.model(ids, output_hidden_states=True).hidden_states)[:, 0, -1]
    assert found.streams["tokens"][0, :, 0, 0] == pytest.approx(expected.numpy(), abs=1e-4)


def test_an_interrupted_capture_goes_on_where_it_stopped(trained, tmp_path, passes, monkeypatch):
    monkeypatch.setattr(features, "CHUNK", 2)
    model = ccdd.load(trained, device="cpu")
    canvases, generation = model.canvases(6), Generation(model.sampler(steps=2), 0, (0, 1), 2)
    whole = collect(model, canvases, lambda sample: sample.text, generation, 2)
    with pytest.raises(ZeroDivisionError):
        collect(model, canvases, lambda sample: 1 / (4 - sample.index) and sample.text, generation, 2, tmp_path)
    passes.clear()
    resumed = collect(model, canvases, lambda sample: sample.text, generation, 2, tmp_path)
    assert passes == [2, 2] and resumed.answers == whole.answers
    assert all(np.array_equal(resumed.streams[name], values) for name, values in whole.streams.items())


def test_the_live_exit_stops_what_the_stored_features_foretell_and_refills_the_batch(study, puzzler, passes):
    model, probe = ccdd.load(puzzler, device="cpu"), SavedProbe.read(str(study[0] / "probe-paper.json"))
    prompts = prompts_of(study[0])[:32]
    stream, first = np.load(f"{study[1]['features']}/tokens.npy"), probe.probes[0]
    chances = 1 / (1 + np.exp(-(stream[0, first.layer, first.region, :32] @ first.weights + first.bias)))
    probe, canvases = replace(probe, probes=[first], threshold=float(np.median(chances))), model.canvases(1, prompts)
    live = sample_selectively(model, probe, canvases, 0, 8)
    assert [sample.stopped for sample in live] == (chances < probe.threshold).tolist()
    assert passes == [8] * (4 + 3 * 2)  # half are left after the first step, in full batches
    plain = model.sample(canvases, probe.sampler, 0, 8)
    assert all(ours.stopped or ours.text == theirs.text for ours, theirs in zip(live, plain, strict=True))


@pytest.mark.parametrize("name", ["combined", "confidence"])
def test_the_live_exit_reads_the_same_signals_and_states_as_the_study(study, puzzler, name):
    model, probe = ccdd.load(puzzler, device="cpu"), SavedProbe.read(study[1]["probes"][name]["file"])
    readings = Readings(*(np.load(f"{study[1]['features']}/{stream}.npy") for stream in ("signals", "pooled")))
    log_odds = []
    for place, step in enumerate(probe.probes):
        signals, poolings = readings.at(place, step.layer)
        log_odds.append(np.hstack([signals, *poolings])[:32] @ (step.signal_weights + step.state_weights) + step.bias)
    chances = expit(np.min(log_odds, axis=0))
    probe, canvases = replace(probe, threshold=float(np.median(chances))), model.canvases(1, prompts_of(study[0])[:32])
    live = sample_selectively(model, probe, canvases, 0, 8)
    assert [sample.stopped for sample in live] == (chances < probe.threshold).tolist()
    assert sum(sample.stopped for sample in live) == 16


def test_a_damaged_combined_probe_is_refused(study, puzzler, tmp_path, capsys):
    for key in ("signal_weights", "state_weights"):
        values = json.loads((study[0] / "probe.json").read_text())
        values["probes"][0][key].pop()
        (tmp_path / "probe.json").write_text(json.dumps(values))
        assert "damaged" in refusal(capsys, ["sample", f"checkpoint={puzzler}", f"probe={tmp_path}", "prompt=0"])


def test_sample_takes_a_probe_and_refuses_one_that_does_not_fit(study, puzzler, trained, tmp_path, capsys):
    probe = f"probe={study[0] / 'probe.json'}"
    lines = sample(puzzler, tmp_path, probe, "prompt=0200003004000020", "num_samples=8")
    assert any(line["stopped"] for line in lines) and all(line["stopped"] == (not line["text"]) for line in lines)
    assert "other weights" in refusal(capsys, ["sample", f"checkpoint={trained}", probe, "prompt=a"])
    assert "steps=4" in refusal(capsys, ["sample", f"checkpoint={puzzler}", probe, "prompt=0", "steps=9"])
    assert "prompt_file" in refusal(capsys, ["sample", f"checkpoint={puzzler}", probe])
    assert "not a probe" in refusal(capsys, ["sample", f"checkpoint={puzzler}", f"probe={study[0] / 'results.json'}"])


def test_a_model_without_puzzles_is_told_of_the_benchmarks(trained, capsys):
    assert "not trained on puzzles" in refusal(capsys, ["evaluate", f"checkpoint={trained}", "task=probe"])


def test_the_callback_logs_an_auc_and_changes_no_weight(tmp_path, monkeypatch):
    monkeypatch.setattr(Puzzles, "grade", by_first_clue)
    options = (*PUZZLE, "model.dropout=0.1")
    watched = train(tmp_path / "on", *options, "probe.every=4")
    assert [step for step, row in read_history(watched).items() if "probe/auc_nested" in row] == [4, 6]
    assert_same_state(watched, train(tmp_path / "off", *options))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_on_two_processes_neither_callback_changes_a_weight(tmp_path, strategy):
    """Nothing is solved, so the probe is skipped with a warning, and training goes on."""
    (tmp_path / "own.jsonl").write_text('{"prompt": "Text", "answer": "none"}\n')
    options = ("data=few_shot", "data.train_size=30", "data.valid_size=3", "seq_len=48", f"trainer.strategy={strategy}")
    watching = (
        "probe.every=2",
        f"probe.file={tmp_path / 'own.jsonl'}",
        "icl.every=3",
        "icl.limit=2",
        "icl.experiments=[flip]",
    )
    assert (
        launch(tmp_path / "on", *options, *watching, ranks=2) == launch(tmp_path / "off", *options, ranks=2) == [0, 0]
    )
    assert {"probe/accuracy", "icl/flip_recency_gap"} < read_history(tmp_path / "on")[6].keys()
    assert_same_state(tmp_path / "on", tmp_path / "off")
