import json

import learned_schedule  # noqa: F401
import my_ideas  # noqa: F401
import remasking_rule  # noqa: F401
import torch
import zipf_process  # noqa: F401

import ccdd
from ccdd.commands.main import main
from ccdd.testing import BackboneContract, MethodContract


class TestConvolutions(BackboneContract):
    backbone = "convolutions"


class TestZipf(MethodContract):
    options = ("model=zipf", "+method.options.power=0.5")


class TestLearnedSchedule(MethodContract):
    options = ("schedule.name=learned",)

    def test_its_parameter_moves_and_is_averaged_and_sampling_reads_it(self, run):
        raw, averaged = (ccdd.load(run, weights=weights, device="cpu") for weights in ("raw", "ema"))
        shifts = [float(model.spec.method.schedule.shift) for model in (raw, averaged)]
        assert abs(shifts[0]) > abs(shifts[1]) > 0.01
        assert raw.spec.method.schedule.snr(torch.tensor(0.5)) != 1


class TestDoubt(MethodContract):
    options = ("sampler.reveal=doubt", "+sampler.reveal_options.below=0.2")

    def test_a_sweep_varies_its_option(self, run, tmp_path):
        options = ["task=sweep", "task.judge=null", "steps=3", "num_samples=8", "+reveal_options.below=[0,1]"]
        assert main(["evaluate", f"checkpoint={run}", f"output_dir={tmp_path}", *options]) == 0
        cells = json.loads((tmp_path / "results.json").read_text())["cells"]
        assert [cell["reveal_options"] for cell in cells] == [{"below": 0}, {"below": 1}]
        assert cells[0]["entropy"] != cells[1]["entropy"]
