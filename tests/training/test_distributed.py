"""How a batch is split over devices and passes changes nothing. All processes talk over loopback."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from ccdd.common.history import read_history
from tests.support.runs import (
    EXTENSIBLE,
    LOOPBACK,
    PAPER,
    ROOT,
    assert_same_state,
    free_port,
    launch,
    refusal,
    stored,
    train,
    train_arguments,
)

# A larger eps keeps Adam from blowing rounding errors up where a gradient is zero. The clip is low enough to act.
EXACT = ("model.dropout=0", "optimizer.eps=1e-5", "optimizer.clip=0.1", EXTENSIBLE, *PAPER)
MODERN = "layers=modern optimizer=muon"
ROUNDING = {"rtol": 1e-3, "atol": 2e-5}


def assert_same_run(first, second):
    assert_same_state(first, second, **ROUNDING)
    rows = [read_history(folder)[6] for folder in (first, second)]
    for row in rows:
        del row["train/tokens_per_s"], row["train/mfu"]
    assert rows[0] == pytest.approx(rows[1], rel=1e-4)
    assert rows[0]["train/grad_norm"] > 0.1


@pytest.mark.parametrize("model", ["mdlm", "mdit", f"mmdit {MODERN} loss.name=jumps", "moedit"])
def test_two_processes_equal_one_with_accumulation(tmp_path, corpus, model):
    options = (*corpus, *EXACT, *f"model={model}".split(), "batch_size=7", "validation.limit=null", "seq_len=10")
    one = train(tmp_path / "one", *options, "micro_batch_size=2")
    assert launch(tmp_path / "two", *options, "micro_batch_size=3", ranks=2) == [0, 0]
    assert_same_run(one, tmp_path / "two")


@pytest.mark.parametrize("model", ["mmdit loss.name=jumps", f"moedit {MODERN} loss.name=rollout model.memory=true"])
def test_sharded_training_equals_one_process_and_resumes_as_either(tmp_path, model):
    options = (*EXACT, *f"model={model}".split(), "micro_batch_size=2", "validate_every=2")
    sharded, moved = ("trainer.strategy=fsdp", "trainer.activation_checkpointing=true"), tmp_path / "moved"
    assert launch(moved, *options, *sharded, "max_steps=2", ranks=2) == [0, 0]
    train(moved, *options, "max_steps=4")
    assert launch(moved, *options, *sharded, ranks=2) == [0, 0]
    assert_same_run(train(tmp_path / "one", *options), moved)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_two_compiled_processes_equal_one_uncompiled(tmp_path):
    options = (*EXACT, "model=mdlm", "size.depth=1")
    assert launch(tmp_path / "two", *options, "trainer.compile=true", ranks=2) == [0, 0]
    assert stored(tmp_path / "two")["ccdd"]["resolved"]["compile"]
    assert_same_run(train(tmp_path / "one", *options, "trainer.compile=false"), tmp_path / "two")


def test_two_slurm_nodes_on_pairs_of_unequal_lengths(tmp_path):
    pairs = tmp_path / "pairs.jsonl"
    pairs.write_text("".join(json.dumps({"q": "ab " * (i % 7 + 1), "a": f"c{i % 3}"}) + "\n" for i in range(23)))
    options = (
        *EXACT,
        "data=text",
        f"data.train={pairs}",
        "data.holdout=5",
        "data.prompt_column=q",
        "data.response_column=a",
    )
    assert launch(tmp_path / "two", *options, ranks=2, launcher="slurm") == [0, 0]
    assert_same_run(train(tmp_path / "one", *options), tmp_path / "two")


def test_a_stream_resumes_and_branches_on_another_device_count(tmp_path, corpus):
    options = (*EXACT, *corpus, "data.streaming=true")
    assert launch(tmp_path / "moved", *options, "max_steps=4", ranks=2) == [0, 0]
    branch = train(tmp_path / "branch", *options, f"branch={tmp_path / 'moved'}")
    for other in (branch, train(tmp_path / "moved", *options)):
        assert_same_run(train(tmp_path / "one", *options), other)


def test_lightnings_launcher_starts_ranks_that_share_one_latent_cache(tmp_path, corpus, qwen3):
    options = (*EXACT, *corpus, f"encoder.name={qwen3}", f"cache_dir={tmp_path / 'cache'}")
    arguments = train_arguments(tmp_path / "two", *options, "trainer.devices=2", "encoder.cache=true")[1:]
    environment = {**os.environ, **LOOPBACK, "MASTER_PORT": free_port(), "RANK": "0"}  # as Kubernetes operators set it
    environment |= {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}  # sbatch without srun
    subprocess.run([sys.executable, ROOT / "train.py", *arguments], env=environment, check=True, timeout=600)
    assert len(list((tmp_path / "cache").glob("latents/*/latents.f16"))) == 1
    assert_same_run(train(tmp_path / "one", *options, "encoder.cache=false"), tmp_path / "two")
    assert stored(tmp_path / "two")["global_step"] == 6


@pytest.mark.parametrize(
    "environment",
    [{"TORCHELASTIC_RUN_ID": "a", "RANK": "0", "WORLD_SIZE": "2"}, {"SLURM_NTASKS": "2", "SLURM_STEP_ID": "0"}],
)
def test_a_launcher_that_disagrees_with_the_settings_is_refused(tmp_path, capsys, monkeypatch, environment):
    monkeypatch.setattr(os, "environ", {**os.environ, **environment})
    assert "started 2 processes" in refusal(capsys, train_arguments(tmp_path))
