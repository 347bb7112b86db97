import json
import re
import resource
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from huggingface_hub import ModelCard

import ccdd
from ccdd import Inputs
from ccdd.backbones.architecture import Architecture
from ccdd.backbones.dit import DiT
from ccdd.commands.main import main
from ccdd.common import registry
from ccdd.models.networks import network_with
from tests.support.runs import evaluate, refusal, sample, stored, train


def export(checkpoint, folder, *options):
    assert main(["export", f"checkpoint={checkpoint}", f"output_dir={folder}", *options]) == 0
    return folder


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    return export(trained, tmp_path_factory.mktemp("exported"))


@pytest.mark.parametrize("encoder", ["lookup", "qwen3"])
def test_an_export_gives_the_samples_and_figures_of_its_checkpoint(trained, qwen3, corpus, tmp_path, encoder):
    run = trained if encoder == "lookup" else train(tmp_path / "run", *corpus, f"encoder.name={qwen3}", "model=moedit")
    folder = export(run, tmp_path / "model")
    assert {file.name for file in folder.iterdir()} == {
        "README.md",
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    }
    assert sample(folder, tmp_path, "guidance=1.5") == sample(run, tmp_path, "guidance=1.5")
    ours, theirs = (evaluate(model, tmp_path, "task.limit=5") for model in (folder, run))
    assert all(ours[key] == theirs[key] for key in ("ppl_bound", "ppl_paper", "step", "weights"))
    assert ModelCard.load(folder / "README.md").data.library_name == "ccdd"


def test_an_export_loads_by_hub_id_and_fine_tunes(trained, tmp_path, monkeypatch):
    folder = export(trained, tmp_path / "model", "weights=raw")
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda name, file, revision: {("a/b", "v1"): folder}[name, revision] / file
    )
    assert ccdd.load("a/b@v1").generate(2) == ccdd.load(trained, weights="raw").generate(2)
    tuned = train(tmp_path / "tuned", "checkpoint=a/b@v1", "max_steps=1", "optimizer.lr=1e-9")
    torch.testing.assert_close(stored(tuned)["state_dict"], stored(trained)["state_dict"])


def test_nothing_is_overwritten_and_a_bad_export_is_named(trained, tmp_path, capsys):
    folder = export(trained, tmp_path / "model")
    assert "not empty" in refusal(capsys, ["export", f"checkpoint={trained}", f"output_dir={folder}"])
    assert "only ema" in refusal(capsys, ["sample", f"checkpoint={folder}", "weights=raw"])
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    assert "cut off" in refusal(capsys, ["sample", f"checkpoint={folder}"])
    (folder / "config.json").write_text(json.dumps({"model_type": "ccdd", "format": 99}))
    assert "Upgrade" in refusal(capsys, ["sample", f"checkpoint={folder}"])


def test_an_export_names_its_data_and_holds_only_the_last_part_of_a_path(llama, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(llama, "private/base")
    run = train(tmp_path / "run", "checkpoint=private/base", "model=mdlm", "lora.rank=2", *corpus, "max_steps=1")
    monkeypatch.chdir(run)
    for merge in ("true", "false"):
        folder = export(run, tmp_path / merge, f"merge={merge}")
        texts = "".join(file.read_text() for file in folder.rglob("*") if file.suffix in (".json", ".md"))
        assert "private" not in texts and str(tmp_path.parent) not in texts
        assert re.search(r"Data: +[\w.]+\.txt\n", (folder / "README.md").read_text())
        assert ccdd.load(folder).generate() == ccdd.load(run).generate()


def test_a_failed_or_killed_export_can_be_repeated(trained, tmp_path, capsys):
    arguments, limits = (
        ["export", f"checkpoint={trained}", f"output_dir={tmp_path}"],
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        assert "File too large" in refusal(capsys, arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    rename = Path.rename

    def stopped(path, target):
        return sys.exit() if path.name == "tokenizer.json" else rename(path, target)

    with mock.patch.object(Path, "rename", stopped), pytest.raises(SystemExit):
        main(arguments)
    (tmp_path / "notes.txt").touch()
    assert (tmp_path / "README.md").exists() and "not empty" in refusal(capsys, arguments)
    (tmp_path / "notes.txt").unlink()
    assert ccdd.load(export(trained, tmp_path)).generate() == ccdd.load(trained).generate()
    assert not list(tmp_path.glob(".*"))


def _zero_some_weights(folder):
    content = bytearray((folder / "model.safetensors").read_bytes())
    content[-200:-100] = bytes(100)
    (folder / "model.safetensors").write_bytes(content)


def _respell_a_token(folder):
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text().replace('"~"', '"~~"'))


def _set(folder, changes):
    config = json.loads((folder / "config.json").read_text())
    for key, value in changes.items():
        *sections, name = key.split(".")
        section = config
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (_zero_some_weights, "model.safetensors is cut off, damaged or changed"),
        (_respell_a_token, "tokenizer.json is cut off, damaged or changed"),
        (lambda folder: _set(folder, {"sha256": None}), "lost its checksums"),
    ],
)
def test_damage_that_leaves_a_file_readable_is_refused(exported, tmp_path, damage, named):
    damage(folder := shutil.copytree(exported, tmp_path / "model"))
    with pytest.raises(ccdd.UserError, match=named):
        ccdd.load(folder)


@pytest.fixture
def doctored(exported, tmp_path, monkeypatch):
    """An export whose config the test changes, beside a module that nothing may import."""
    folder = shutil.copytree(exported, tmp_path / "model")
    for place in (tmp_path, folder):
        (place / "canary.py").write_text("from pathlib import Path\nPath('imported').touch()\nclass Part: ...\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield folder
    assert "canary" not in sys.modules and not (tmp_path / "imported").exists()


@pytest.mark.parametrize("name", ["canary", "canary.Part"])
@pytest.mark.parametrize(
    "key", ["architecture.kind", "name", "method.objective.registered", "method.schedule.registered", "sampler.reveal"]
)
def test_a_part_that_an_export_names_is_never_imported(doctored, key, name):
    _set(doctored, {f"model.{key}": name, "training.plugins": ["canary"]})
    with pytest.raises(ccdd.UserError, match=rf"(?s)'{name}'.*plugins="):
        ccdd.load(doctored)


def test_an_exports_settings_import_and_instantiate_nothing(doctored, tmp_path):
    targets = (
        "model.architecture.options",
        "training",
        "training.optimizer",
        "training.logger",
        "training.callbacks.a",
    )
    _set(doctored, {f"{key}._target_": "canary.Part" for key in targets})
    _set(
        doctored,
        {"training.plugins": ["canary"], "auto_map.AutoModel": "canary.Part", "model.tokenizer.name": "canary"},
    )
    assert len(sample(doctored, tmp_path / "samples", "num_samples=1")) == 1
    assert stored(train(tmp_path / "tuned", f"checkpoint={doctored}", "max_steps=1"))["global_step"] == 1
    _set(doctored, {"model_type": "canary", "auto_map.AutoConfig": "canary.Part"})
    with pytest.raises(ccdd.UserError, match="not supported"):
        ccdd.load(doctored)


def test_a_plugins_backbone_keeps_tensors_that_its_state_dict_lacks(monkeypatch):
    class Scaled(DiT):
        def __init__(self, architecture):
            super().__init__(architecture)
            self.register_buffer("scale", torch.nn.init.constant_(torch.empty(8), 3.0), persistent=False)
            self.register_buffer("order", torch.randperm(8))
            self.shift = [torch.arange(8.0) / torch.arange(8.0).sum().item()]

        def forward(self, inputs):
            return super().forward(inputs).hidden[..., self.order] * self.scale + self.shift[0]

    monkeypatch.setitem(registry._PARTS, ("backbone", "scaled"), Scaled)
    original = Scaled(shape := Architecture("scaled", 5, 2, width=8, depth=1, heads=2))
    inputs, before = Inputs(torch.tensor([[0, 2, 4]]), None, torch.ones(1), torch.ones(1)), torch.get_rng_state()
    assert torch.equal(network_with(shape, original.state_dict(), "it")(inputs), original(inputs))
    assert torch.equal(torch.get_rng_state(), before)
