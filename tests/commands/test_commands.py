import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch

import ccdd
from ccdd.commands.config import group_options
from ccdd.commands.main import main
from ccdd.data.sources.build import make_source
from tests.support.runs import ROOT, options_of, refusal, sample, stored, train_arguments


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["max_step=3"], "Did you mean max_steps?"),
        (["lr=3"], "Did you mean optimizer.lr?"),
        (["+extra=1"], "no option extra"),
        (["data.train=a.txt"], "data=text"),
        (["model=gpt"], "mdit, mdlm"),
        (["max_steps=0"], "max_steps is 0"),
        (["batch_size=many"], "batch_size is 'many'"),
        (["seed=1,2"], "several values"),
        (["nonsense"], "name=value"),
        (["p_drop=2"], "p_drop is 2"),
        (["size.heads=3"], "3 heads"),
        (["noise=gauss"], "'mask', 'uniform' or 'gidd'"),
        (["trainer.devices=7"], "batch_size=6 counts all devices"),
        (["latent_masking=reencode"], "roberta"),
        (["model=mdlm", "validation.monitor=ppl_paper"], "choose from ppl_bound"),
        (["data=text", "data.train=no such file.txt"], "no such file.txt"),
        (["encoder.name=/no/such/encoder"], "/no/such/encoder"),
        (["encoder.name=/no/such/encoder", "tokenizer.name=bpe"], "encoder=counted"),
    ],
)
def test_a_bad_training_option_is_named_and_leaves_no_folder(tmp_path, capsys, options, named):
    assert named in refusal(capsys, train_arguments(tmp_path / "run", *options))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("command", "options", "named"),
    [
        ("sample", ["steps=0"], "steps is 0"),
        ("sample", ["prompt=" + "word " * 40], "window of 16"),
        ("sample", ["prompt=a", "template={1}"], "exclude each other"),
        ("sample", ["checkpoint=/no/such/run"], "no checkpoint at /no/such/run"),
        ("sample", ["checkpoint=null"], "checkpoint="),
        ("sample", ["device=tpu"], "not a device"),
        ("evaluate", ["steps=[2]"], "task=sweep"),
        ("evaluate", ["task=magic"], "perplexity"),
        ("evaluate", ["task.draws=0"], "draws is 0"),
    ],
)
def test_a_bad_request_is_named(trained, tmp_path, capsys, command, options, named):
    assert named in refusal(capsys, [command, f"checkpoint={trained}", f"output_dir={tmp_path / 'out'}", *options])
    assert not (tmp_path / "out").exists()


def test_files_that_are_not_our_checkpoints_are_refused(trained, tmp_path, capsys):
    path, ours = tmp_path / "file.ckpt", stored(trained)
    del ours["ema"]["denoiser.head.bias"]
    for contents, named in (
        ({"state_dict": {}}, "not a CCDD"),
        ({"ccdd": {"format": 99}}, "Upgrade"),
        (ours, "head.bias"),
    ):
        torch.save(contents, path)
        assert named in refusal(capsys, ["sample", f"checkpoint={path}"])
    path.write_bytes(b"")
    assert "cut off" in refusal(capsys, ["evaluate", f"checkpoint={path}"])


@pytest.mark.parametrize("prompt", ["It's, é", "${oc.env:HOME}", "[a, b]", "null", "'quoted'", "a=b \\", ""])
def test_a_prompt_passes_hydra_untouched(prompt):
    assert options_of("sample", f"prompt={prompt}")["prompt"] == prompt


def test_prompts_from_a_file_and_earlier_samples_are_kept(trained, tmp_path):
    prompts = tmp_path / "my prompts (1).txt"
    prompts.write_bytes("Once,\r\n\r\nOne é".encode("utf-16"))
    first = sample(trained, tmp_path, f"prompt_file={prompts}", "num_samples=2", "steps=2")
    assert [line["prompt"] for line in first] == ["Once,"] * 2 + ["One é"] * 2
    assert all(line["text"].startswith(line["prompt"]) for line in first)
    earlier = (tmp_path / "samples.jsonl").read_text()
    assert len(sample(trained, tmp_path, "num_samples=1")) == 1
    assert (tmp_path / "samples.1.jsonl").read_text() == earlier


def test_default_folders_keep_different_runs_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for options in (["seed=1"], ["seed=2"], ["seed=1", "max_steps=7"]):
        assert main(train_arguments("null", *options)) == 0
    assert sorted(stored(run)["global_step"] for run in (tmp_path / "runs").iterdir()) == [6, 7]


def test_a_users_own_experiment(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /model: mdlm\nseed: 9\n"
    )
    config = options_of("train", "experiment=mine", f"--config-dir={tmp_path}")
    assert (config["seed"], config["model"]["name"]) == (9, "mdlm")


@pytest.mark.parametrize("name", group_options("data"))
def test_every_data_config_builds_its_source(name):
    config = options_of("train", f"data={name}")["data"]
    assert make_source(config | ({"name": "a/b"} if name == "hub" else {})).settings()["kind"] == config["kind"]


def test_type_checkers_see_the_public_names_where_they_are_loaded_from():
    declared = re.findall(r"from (\S+) import \w+ as (\w+)", (ROOT / "ccdd/__init__.py").read_text())
    assert {name for _, name in declared} == {*ccdd.__all__} - {"UserError", "register"}
    assert all(getattr(ccdd, name).__module__ == module for module, name in declared)


def test_a_wheel_runs_from_another_folder(trained, tmp_path):
    pytest.importorskip("hatchling")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    shutil.copy(trained / "checkpoints/last.ckpt", tmp_path)
    code = "import sys; from ccdd.commands import config, main; print(config.CONFIGS); sys.exit(main.main())"
    command = [sys.executable, "-c", code, "sample", "checkpoint=last.ckpt", "trajectory=true", "output_dir=out"]
    output = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert output.startswith(str(tmp_path / "ccdd/configs")) and (tmp_path / "out/trajectory.html").exists()
