"""Before the job: `ccdd prepare`, a dry run for a named GPU, and the check of a job."""

import pytest

from ccdd.commands.main import main
from ccdd.encoders.cache import LatentCache
from tests.support.runs import refusal, train, train_arguments


def test_preparing_goes_on_after_a_kill_and_leaves_training_nothing_to_encode(qwen3, corpus, tmp_path, monkeypatch):
    options = (*corpus, f"encoder.name={qwen3}", f"cache_dir={tmp_path / 'cache'}", "max_steps=30")
    encoded, encode = [], LatentCache._encode

    def dying(self, chunk):
        encoded.append(chunk)
        if len(encoded) == 2:
            raise KeyboardInterrupt
        encode(self, chunk)

    monkeypatch.setattr("ccdd.encoders.cache.MIN_CHUNK_TOKENS", 128)
    monkeypatch.setattr(LatentCache, "_encode", dying)
    command = ["prepare", *train_arguments(tmp_path / "run", *options)[1:]]
    assert (main(command), main(command)) == (130, 0) and encoded[:4] == [0, 1, 1, 2]
    monkeypatch.setattr(LatentCache, "_encode", lambda *_: pytest.fail("training encoded a chunk"))
    train(tmp_path / "run", *options)


def test_the_cache_leaves_the_disk_that_the_checkpoints_need(qwen3, corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("ccdd.training.disk.free_bytes", lambda path: 200_000)  # room for the latents alone
    options = (*corpus, f"encoder.name={qwen3}", f"cache_dir={tmp_path / 'cache'}", "encoder.cache=true")
    assert main(["prepare", *train_arguments(tmp_path / "run", *options)[1:]]) == 0
    assert "the checkpoints need" in capsys.readouterr().err and not (tmp_path / "cache/latents").exists()


def test_the_papers_run_is_estimated_for_a_named_gpu_without_a_network(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("a connection was opened"))
    options = ["train", "experiment=lm1b_mdit", "dry_run=true", "trainer.devices=8", f"output_dir={tmp_path / 'run'}"]
    assert main([*options, "estimate_for=H100"]) == 0
    report = capsys.readouterr().out
    assert "65,536,000,000" in report and "56.0 GiB of latents" in report and "of 989 TFLOPS" in report
    assert "Choose from A100" in refusal(capsys, [*options, "estimate_for=T4"])


def test_a_job_is_checked_with_its_own_model_encoder_and_disks(qwen3, corpus, tmp_path, capsys, monkeypatch):
    job = ["check", *train_arguments(tmp_path / "run", *corpus, f"encoder.name={qwen3}", "objective=jumps")[1:]]
    monkeypatch.setattr("ccdd.training.checks.free_bytes", lambda path: 100)
    assert main([*job, "trainer.compile=false"]) == 1
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith(("ok", "FAIL"))]
    verdicts = {line[6:24].strip(): line[:4].strip() for line in lines}
    assert verdicts == {"mdit model": "ok", "encoder": "ok", "disks": "FAIL", "save and resume": "ok"}
