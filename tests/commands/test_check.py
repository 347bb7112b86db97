import re

import pytest
import torch

from ccdd.backbones import experts, head
from ccdd.callbacks import checkpoints
from ccdd.commands.main import main
from ccdd.training import checks
from tests.support.runs import LOOPBACK, evaluate, refusal, train

EAGER = ("check", "device=cpu", "compile=false")


@pytest.fixture(autouse=True)
def small(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK["GLOO_SOCKET_IFNAME"])
    monkeypatch.setitem(checks.TIMED_EXPERTS, "cpu", (16, 64))


def verdicts(capsys):
    return {line[6:24].strip(): line[:4].strip() for line in capsys.readouterr().out.splitlines()[2:] if line[5] == " "}


def test_a_sound_machine_passes_in_bf16_and_nothing_is_left_behind(tmp_path, capsys):
    assert main([*EAGER, "precision=bf16-mixed", "layers=modern", "devices=2"]) == 0
    backbones = [f"{name} model" for name in ("mdit", "mmdit", "moedit", "ar", "looped")]
    others = ["split experts", "dense experts", "grouped experts", "2 devices", "save and resume"]
    assert verdicts(capsys) == dict.fromkeys(backbones + others, "ok")
    assert not list(tmp_path.iterdir())


def test_wrong_kernels_and_a_lossy_resume_fail(capsys, monkeypatch):
    entropy, split, load = head._cross_entropy_in_place, experts.Experts._split, checkpoints.AtomicIO.load_checkpoint

    def gradient_too_large(*inputs):
        loss, gradient = entropy(*inputs)
        return loss, 1.01 * gradient

    def gradient_for_an_idle_expert(self, rows, members):
        idle = sum(
            expert.up.weight.sum() for expert, used in zip(self.experts, members.any(0), strict=True) if not used
        )
        return split(self, rows, members) + (idle - torch.as_tensor(idle).detach())

    def without_moments(self, *inputs, **options):
        checkpoint = load(self, *inputs, **options)
        checkpoint["optimizer_states"][0]["state"] = {}
        return checkpoint

    monkeypatch.setattr(head, "_cross_entropy_in_place", gradient_too_large)
    monkeypatch.setattr(experts.Experts, "_split", gradient_for_an_idle_expert)
    monkeypatch.setattr(checkpoints.AtomicIO, "load_checkpoint", without_moments)
    monkeypatch.setattr(checks, "MODELS", ["moedit"])
    assert main([*EAGER, "precision=32-true"]) == 1
    failed = dict.fromkeys(("moedit model", "split experts", "save and resume"), "FAIL")
    assert verdicts(capsys) == failed | {"dense experts": "ok"}


def test_the_check_the_dry_run_and_the_timing_cover_a_job_with_rewards(trained, tmp_path, capsys, monkeypatch):
    job = (f"checkpoint={trained}", "batch_size=8", "max_steps=100", "sampler.steps=8")
    monkeypatch.setattr(checks, "_save_and_resume", lambda *_: "")
    monkeypatch.setattr(torch.nn.Module, "compile", lambda *_, **__: pytest.fail("it compiled"))
    assert main([*EAGER, *job, "reward=critic"]) == 0
    assert verdicts(capsys)["a reward step"] == "ok"

    def hours(*options):
        assert main(["train", *job, *options, "dry_run=true", "estimate_for=H100"]) == 0
        return float(re.search(r"hours: (\S+)", capsys.readouterr().out)[1])

    # Eight passes are drawn and then followed with a gradient, and a critic reads the samples and the real text.
    assert 8 < hours("reward=critic") / hours() < 15
    assert "A pass has 6 rows" in refusal(capsys, ["train", *job, "reward=critic", "batch_size=6", "dry_run=true"])

    tuned = train(tmp_path / "tuned", f"checkpoint={trained}", "reward=critic", "batch_size=4", "max_steps=1")
    quick = (
        "task=speed",
        "task.repeats=1",
        "task.compile=false",
        "task.train_batch=4",
        "task.sample_batch=1",
        "steps=1",
    )
    plain, rewarded = evaluate(f"[{trained},{tuned}]", tmp_path / "speed", *quick, "task.baseline=false")["runs"]
    for_a_token = [run["train_flops_per_s"] / run["train_tokens_per_s"] for run in (plain, rewarded)]
    assert for_a_token[1] > 3 * for_a_token[0]
