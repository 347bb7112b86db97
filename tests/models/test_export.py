import json

import pytest
import torch
from huggingface_hub import ModelCard

import ccdd
from ccdd.commands.main import main
from tests.support.runs import evaluate, refusal, sample, stored, train


def export(checkpoint, folder, *options):
    assert main(["export", f"checkpoint={checkpoint}", f"output_dir={folder}", *options]) == 0
    return folder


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
    (folder / "config.json").write_text(json.dumps({"model_type": "ccdd", "format": 2}))
    assert "Upgrade" in refusal(capsys, ["sample", f"checkpoint={folder}"])
