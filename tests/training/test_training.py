import json
import math
import re
import shutil
import socket
from types import SimpleNamespace

import pytest
import torch

import ccdd
from ccdd.commands.config import group_options
from ccdd.commands.main import main
from ccdd.common.history import read_history
from ccdd.encoders.contextual import ContextualEncoder
from ccdd.training.assemble import make_method
from ccdd.training.settings import train_settings
from tests.support.runs import assert_same_state, differing, evaluate, options_of, refusal, sample, stored, train


@pytest.mark.parametrize(
    "options",
    [
        *([f"model={name}"] for name in group_options("model")),
        ["noise=gidd", "schedule=latent_first", "model.self_conditioning=true"],
        ["model=gidd", "noise=uniform", "loss.token_weight=bound"],
        ["model=moedit", "latent_path=flow", "trainer.precision=bf16-mixed"],
    ],
    ids=" ".join,
)
def test_every_model_learns_samples_and_evaluates(tmp_path, options):
    run = train(
        tmp_path / "run",
        *options,
        "max_steps=24",
        "validate_every=4",
        "optimizer.lr=0.02",
        "layers=dit",
        plot=len(options) > 1,
    )
    history, measure = read_history(run), "nll_joint_bound" if "model=continuous" in options else "ppl_bound"
    assert history[24][f"val/{measure}"] < history[4][f"val/{measure}"]
    assert {"train/tokens_per_s", "train/mfu", "train/grad_norm", "train/token_loss"} <= history[24].keys()
    assert ("train/expert_load_1" in history[24]) == ("model=moedit" in options)
    assert len(options) == 1 or (run / "loss.png").read_bytes().startswith(b"\x89PNG")
    passes = 16 if "model=ar" in options else 1  # AR takes one for each position, whatever is asked
    assert [line["nfe"] for line in sample(run, tmp_path, "steps=1", "num_samples=2")] == [passes, passes]
    if "trainer.precision=bf16-mixed" not in options:  # validation and the task are the same code on the same weights
        results = evaluate(run, tmp_path, "task.limit=7", "task.draws=1", "batch_size=3")
        assert results[measure] == pytest.approx(history[24][f"val/{measure}"], rel=1e-5)


def test_qwen3_trains_and_its_checkpoint_stands_alone(tmp_path, qwen3, corpus, capsys):
    encoder = shutil.copytree(qwen3, tmp_path / "qwen3")
    options = (
        "encoder=qwen3",
        f"encoder.name={encoder}",
        "encoder.layer=2",
        "encoder.dim=32",
        f"cache_dir={tmp_path / 'c'}",
    )
    run = train(tmp_path / "run", *corpus, *options)
    checkpoint = stored(run)
    assert all(key.startswith("denoiser.") for key in checkpoint["state_dict"])
    assert len(checkpoint["optimizer_states"][0]["state"]) == len(checkpoint["state_dict"]) == len(checkpoint["ema"])
    assert b"q_proj" not in (run / "checkpoints/last.ckpt").read_bytes()
    with_encoder = evaluate(run, tmp_path)
    assert with_encoder["ppl_paper_protocol"] == {"p_r": 1, "latent_masking": "zero", "note": "not a bound"}

    encoder.rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "c")
    alone = shutil.copy(run / "checkpoints/last.ckpt", tmp_path / "alone.ckpt")
    assert len(ccdd.load(alone).generate(num_samples=2, steps=2, guidance=1.5)) == 2
    without = evaluate(alone, tmp_path)
    assert (without["ppl_bound"], without["ppl_paper"]) == (with_encoder["ppl_bound"], None)
    assert evaluate(alone, tmp_path, f"encoder.name={tmp_path / 'moved'}")["ppl_paper"] == with_encoder["ppl_paper"]


def test_mdlm_takes_the_encoders_tokenizer_without_its_weights(tmp_path, qwen3, corpus):
    folder = shutil.copytree(qwen3, tmp_path / "qwen3", ignore=shutil.ignore_patterns("*.safetensors"))
    run = train(tmp_path / "run", *corpus, "model=mdlm", "encoder=qwen3", f"encoder.name={folder}")
    assert (
        ccdd.load(run).spec.tokenizer.vocab_size == json.loads((folder / "config.json").read_text())["vocab_size"] + 1
    )


def test_encoder_passes_with_the_cache_without_it_and_when_it_does_not_fit(
    tmp_path, roberta, corpus, monkeypatch, capsys
):
    passes, encode = [], ContextualEncoder.__call__
    monkeypatch.setattr(ContextualEncoder, "__call__", lambda *inputs: passes.append(1) or encode(*inputs))

    def count(name, *options):
        passes.clear()
        train(tmp_path / name, *corpus, f"encoder.name={roberta}", f"cache_dir={tmp_path / 'cache'}", *options)
        return len(passes) - 3  # for validation, the latent's baseline and the trial before saving

    with monkeypatch.context() as full:
        full.setattr("ccdd.training.disk.free_bytes", lambda path: 100)
        assert count("full") == 6
        assert "100 B is free" in capsys.readouterr().err
    assert (count("first"), count("second"), count("direct", "encoder.cache=false")) == (1, 0, 6)
    assert "Latent cache: " in capsys.readouterr().err
    assert count("reencode", "latent_masking=reencode") == 14
    assert_same_state(tmp_path / "second", tmp_path / "direct", rtol=1e-3, atol=1e-4)


def test_the_average_is_an_average_of_the_raw_weights(tmp_path):
    train(tmp_path, "max_steps=3", "milestone_every=1", "ema=0.2", "validate_every=1")
    second, third = (stored(tmp_path, f"step-000000{step}") for step in (2, 3))
    for name, average in third["ema"].items():
        torch.testing.assert_close(average, 0.2 * second["ema"][name] + 0.8 * third["state_dict"][name])
    assert torch.equal(ccdd.load(tmp_path).denoiser.head.bias, third["ema"]["denoiser.head.bias"])
    assert torch.equal(ccdd.load(tmp_path, weights="raw").denoiser.head.bias, third["state_dict"]["denoiser.head.bias"])


def test_a_slow_average_is_updated_every_eighth_step_and_forgets_as_fast():
    ema, weight = ccdd.EMA(0.9999), torch.zeros(1, dtype=torch.float64)
    ema.weights, ema.averages, seen = {"w": weight}, {"w": torch.ones_like(weight)}, []
    for step in range(100_001, 100_017):
        ema.on_train_batch_end(SimpleNamespace(global_step=step))
        seen.append(ema.averages["w"].item())
    assert seen == pytest.approx([1] * 7 + [0.9999**8] * 8 + [0.9999**16], rel=1e-12)


def test_every_seed_is_validated_on_the_same_noise(trained, tmp_path):
    frozen = (f"checkpoint={trained}", "max_steps=1", "optimizer.lr=1e-12")
    runs = [train(tmp_path / name, *frozen, name) for name in ("seed=1", "seed=2", "validation.seed=1")]
    first, second, other = (read_history(run)[1]["val/ppl_bound"] for run in runs)
    assert first == pytest.approx(second, rel=1e-6) and first != pytest.approx(other, rel=1e-4)


def test_validation_and_its_samples_change_no_weight(trained, tmp_path):
    assert_same_state(trained, train(tmp_path, "validate_every=1"))


def test_fine_tuning_on_pairs_inherits_the_model_and_learns_the_responses(tmp_path, corpus, capsys):
    parent = train(
        tmp_path / "parent", *corpus, "model.learned_positions=true", "size.width=32", "seq_len=8", "optimizer.lr=0.004"
    )
    pairs = tmp_path / "pairs.csv"
    pairs.write_text("ask,reply\n" + "The cat,near\nThe dog,old\n" * 4)
    command = ["train", f"checkpoint={parent}", "data=text", f"data.train={pairs}", "data.holdout=2"]
    command += ["data.prompt_column=ask", "data.response_column=reply", "batch_size=16", "trainer.accelerator=cpu"]
    assert "size.width: 32 → 64" in refusal(capsys, [*command, "size.width=64", f"output_dir={tmp_path / 'no'}"])

    assert main([*command, "max_steps=1", f"output_dir={tmp_path / 'same'}"]) == 0
    assert read_history(tmp_path / "same")[1]["train/lr"] == 0.004
    assert main([*command, "max_steps=1", "optimizer.lr=1e-9", f"output_dir={tmp_path / 'still'}"]) == 0
    torch.testing.assert_close(stored(tmp_path / "still")["state_dict"], stored(parent)["ema"])

    command += ["optimizer.lr=0.02", "p_drop=0.5", f"output_dir={tmp_path / 'tuned'}"]
    assert main([*command, "max_steps=60"]) == 0
    shutil.rmtree(parent)
    assert main([*command, "max_steps=100"]) == 0
    texts = ccdd.load(tmp_path / "tuned").generate(prompt=["The cat", "The dog"], steps=8, guidance=0, temperature=0)
    assert texts == ["The cat\nnear", "The dog\nold"]


def test_a_dry_run_reports_and_writes_no_run(tmp_path, qwen3, corpus, capsys):
    options = (*corpus, f"encoder.name={qwen3}", f"cache_dir={tmp_path / 'cache'}")
    train(tmp_path / "run", *options, "dry_run=true")
    report = capsys.readouterr().out
    assert not (tmp_path / "run").exists() and not (tmp_path / "cache").exists()
    count = sum(weight.numel() for weight in stored(train(tmp_path / "run", *options))["state_dict"].values())
    for expected in (f"{count:,}", "576", "estimated memory", "estimated disk", "estimated time"):
        assert expected in report


def test_by_default_nothing_opens_a_connection(tmp_path, monkeypatch):
    attempts = []
    monkeypatch.setattr(socket.socket, "connect", lambda self, address: attempts.append(address))
    train(tmp_path)
    assert not attempts and not (tmp_path / "wandb").exists()


def test_wandb_gets_its_options_and_sample_tables_and_keeps_its_run_on_resume(tmp_path, monkeypatch):
    import wandb

    runs, start = [], wandb.init

    def init(**options):
        run = start(**options)
        runs.append((run.id, run.name, run.group, run.tags, run.notes))
        return run

    monkeypatch.setattr(wandb, "init", init)
    options = ("logger=wandb", "logger.offline=true", "logger.group=7", "logger.tags=[a,b]", "logger.notes=It's x, y")
    train(tmp_path, *options, "max_steps=2")
    train(tmp_path, *options, "max_steps=4", "logger.name=mine")
    run_id = stored(tmp_path)["ccdd"]["run_id"]
    assert runs == [(run_id, name, "7", ("a", "b"), "It's x, y") for name in (tmp_path.name, "mine")]
    tables = [
        json.loads(path.read_text()) for path in (tmp_path / "wandb").glob("offline-run-*/files/media/table/*.json")
    ]
    assert sorted(table["data"][0][0] for table in tables) == ["2", "4"]


def test_on_uniformly_random_text_the_bound_holds_and_the_papers_figure_does_not(tmp_path):
    """At p_r=0 a lookup latent gives a masked token away, as a contextual one does at any p_r."""
    options = ("data=random", "data.train_size=2000", "data.valid_size=400", "batch_size=16", "optimizer.lr=0.01")
    results = evaluate(
        train(tmp_path, *options, "max_steps=150", "p_r=0"), tmp_path, "task.p_r=0", "task.joint_bound=true"
    )
    assert results["ppl_true"] == pytest.approx(8)
    assert 8 - 2 * results["ppl_bound_stderr"] < results["ppl_bound"] < 8.6
    assert results["nll_joint_bound"] > math.log(8)
    assert results["ppl_paper"] < 6


OWN_EXPERIMENTS = [name for name in group_options("experiment") if not re.search("lm1b|owt|paper|leak|few_shot", name)]
AT_EQUAL_ARITHMETIC = [name for name in OWN_EXPERIMENTS if re.match("jumps|solve|molecules", name)]


@pytest.mark.parametrize("name", sorted({*OWN_EXPERIMENTS} - {*AT_EQUAL_ARITHMETIC}))
def test_our_own_experiments_train_the_baseline_as_they_train_ccdd(name):
    joint, baseline = (options_of("train", f"experiment={name}", f"model={model}") for model in ("mdit", "mdlm"))
    assert {key.split(".")[0] for key in differing(joint, baseline) - {"model.name"}} <= {"p_r", "sampler"}


@pytest.mark.parametrize("name", AT_EQUAL_ARITHMETIC)
def test_where_a_step_of_ccdd_costs_more_the_baseline_gets_more_steps(name):
    joint, baseline = (options_of("train", f"experiment={name}", f"model={model}") for model in ("mdit", "mdlm"))
    changed = differing(joint, baseline) - {"model.name", "model.memory"}
    assert {key.split(".")[0] for key in changed} <= {"loss", "p_drop", "sampler"}
    costs = [make_method(train_settings(config), 8, 0).objective.cost(1) for config in (joint, baseline)]
    assert costs == [{"jumps": 1.2, "rollout": 3}[joint["loss"]["name"]], 1] and (joint["budget"] or "lm1b" in name)


@pytest.mark.parametrize("name", group_options("experiment"))
def test_every_experiment_takes_a_step_at_reduced_size(tmp_path, name, qwen3, roberta, gpt2, hub_folder, corpus):
    config, options = options_of("train", f"experiment={name}"), [f"experiment={name}", "max_steps=1"]
    if encoder := config["encoder"]["name"]:
        options += [
            f"encoder.name={qwen3 if 'Qwen' in encoder else roberta}",
            f"encoder.layer={min(config['encoder']['layer'], 2)}",
        ]
    if "/" in (config["tokenizer"]["name"] or ""):
        options.append(f"tokenizer.name={gpt2}")
    if config["data"]["kind"] == "hub":
        options += [
            f"data.name={hub_folder}",
            "data.config=null",
            "data.revision=null",
            "data.column=text",
            "data.holdout=5",
        ]
    options += [f"data.{key}=20" for key in ("train_size", "valid_size") if key in config["data"]]
    options += [*corpus, "data.overlong=skip", "seq_len=200"] if config["data"]["kind"] == "text" else []
    if config["data"]["kind"] == "puzzle":
        options += ["data.test_size=5", f"seq_len={config['seq_len']}"]
    assert math.isfinite(read_history(train(tmp_path, *options))[1]["train/loss"])


@pytest.mark.parametrize(
    ("options", "reveal"),
    [
        ("model=mdit", "spread"),
        ("model=mdlm schedule=latent_first", "spread"),
        ("model=mdit schedule=latent_first", "ancestral"),
        ("model=mdit noise=uniform", "ancestral"),
        ("model=continuous", "ancestral"),
        ("model=mdlm sampler=ancestral", "ancestral"),
    ],
)
def test_a_run_stores_the_best_rule_that_its_method_can_follow(options, reveal):
    module, _ = ccdd.build(*options.split(), "size=pico", "data.train_size=20", "data.valid_size=10")
    assert module.spec.sampler.reveal == reveal
