"""A user's backbone, objective and schedule, with no edit to the package."""

import math
from dataclasses import dataclass

import pytest
import torch

import ccdd
from ccdd.commands.main import main
from ccdd.common import registry
from ccdd.common.history import read_history
from ccdd.diffusion.noise import Noise
from tests.support.models import ENTROPY, ExactDenoiser, loss_of, make_method, source_batch
from tests.support.runs import EXTENSIBLE, ROOT, assert_same_state, evaluate, refusal, sample, train, train_arguments

PLUGIN = "plugins=[my_ideas]"
EXAMPLE = (PLUGIN, "model=my_model", EXTENSIBLE, f"--config-dir={ROOT / 'examples/my_configs'}")


def test_the_example_trains_resumes_samples_evaluates_and_exports(tmp_path, capsys, monkeypatch):
    run = train(tmp_path / "run", *EXAMPLE, "max_steps=3")
    assert "z_weight" in refusal(capsys, train_arguments(run, *EXAMPLE, "loss.options.z_weight=1"))
    assert_same_state(train(run, *EXAMPLE), train(tmp_path / "whole", *EXAMPLE))
    last = read_history(run)[6]
    parts = last["train/token_loss"] + last["train/latent_loss"] + 1e-3 * last["train/z_loss"]
    assert last["train/z_loss"] > 1 and last["train/loss"] == pytest.approx(parts, rel=1e-4)
    assert ccdd.load(run).denoiser.blocks[0].mix.kernel_size == (9,)
    results = evaluate(run, tmp_path, PLUGIN, "task.limit=7", "task.draws=1", "precision=32-true")
    assert results["ppl_bound"] == pytest.approx(last["val/ppl_bound"], rel=1e-5)
    assert main(["export", PLUGIN, f"checkpoint={run}", f"output_dir={tmp_path / 'export'}"]) == 0
    assert sample(tmp_path / "export", tmp_path, PLUGIN, "guidance=1.5") == sample(
        run, tmp_path, PLUGIN, "guidance=1.5"
    )

    assert "no option loss.options.z" in refusal(
        capsys, train_arguments(tmp_path / "no", *EXAMPLE, "+loss.options.z=1")
    )
    monkeypatch.delitem(registry._PARTS, ("backbone", "convolutions"))
    assert "plugins=[its_module]" in refusal(capsys, ["sample", f"checkpoint={run}"])


@ccdd.register("schedule", "power")
@dataclass(frozen=True)
class Power(ccdd.Schedule):
    power: float = 1.0

    def token_clock(self, t):
        return t**self.power

    def token_speed(self, t):
        return self.power * t ** (self.power - 1)

    def time_at(self, m):
        return m ** (1 / self.power)


def test_a_users_schedule_is_stored_and_keeps_the_bound(tmp_path):
    run = train(tmp_path, "model=mdlm", "schedule.name=power", "+schedule.options.power=0.5", "max_steps=1")
    schedule = ccdd.load(run).spec.method.schedule
    assert schedule.token_clock(torch.tensor(0.5)) == pytest.approx(math.sqrt(0.5))
    process, rows = type(make_method())(make_method().tokens, Power(power=1.5)), 20_000
    losses = loss_of(
        ccdd.Objective("bound", p_prompt=0),
        ExactDenoiser(process),
        process,
        source_batch(rows),
        Noise(torch.arange(rows), (0,)),
        rows,
    )
    assert losses.total(rows, rows).item() == pytest.approx(ENTROPY, abs=0.06)
