"""Runs whose data set, encoder or tokenizer moves, on the hub or on disk. The hub is a mock."""

import json
import shutil
from types import SimpleNamespace

import datasets
import fsspec
import huggingface_hub
import pyarrow
import pytest
import torch
from pyarrow import parquet

import ccdd
from ccdd import TextDataModule
from ccdd.data.store import SplitWriter
from ccdd.data.tokenizers import tokenizer as loading
from ccdd.encoders import contextual
from tests.support import pretrained
from tests.support.runs import refusal, stored, train, train_arguments

FIRST, SECOND = "a" * 40, "b" * 40


@pytest.fixture
def hub(qwen3, tmp_path, monkeypatch):
    """Two commits of a data set and of a model. `head` is that of the main branch, and `fetched` those asked for."""
    hub = SimpleNamespace(head=FIRST, fetched=set())
    models = {FIRST: qwen3, SECOND: pretrained.save_qwen3(tmp_path / "second", seed=1)}
    for commit, texts in ((FIRST, pretrained.TEXT), (SECOND, pretrained.TEXT[::-1])):
        with fsspec.open(f"memory://{tmp_path.name}/{commit}.parquet", "wb") as file:
            parquet.write_table(pyarrow.table({"text": texts}), file)

    def fetch(revision):
        commit = hub.head if revision in (None, "main") else revision
        hub.fetched.add(commit)
        return commit

    def builder(name, config, revision):
        commit = fetch(revision)
        files = datasets.data_files.DataFilesList([f"memory://{tmp_path.name}/{commit}.parquet"], [(name, commit)])
        return SimpleNamespace(name="parquet", config=SimpleNamespace(data_files={"train": files}, filters=None))

    def from_the_mock(load):
        return lambda name, revision, *rest: load(str(models[fetch(revision)]), None, *rest)

    monkeypatch.setenv("CCDD_CACHE", str(tmp_path / "cache"))
    # A file in memory is one object, which each opening would wrap once more.
    monkeypatch.setattr("datasets.utils.file_utils._add_retries_to_file_obj_read_method", lambda file: file)
    monkeypatch.setattr(datasets, "load_dataset_builder", builder)
    monkeypatch.setattr(contextual, "_load", from_the_mock(contextual._load))
    monkeypatch.setattr(loading, "load_transformers_tokenizer", from_the_mock(loading.load_transformers_tokenizer))
    monkeypatch.setattr(
        huggingface_hub, "resolve_revision", lambda name, repo_type, revision: SimpleNamespace(resolved=fetch(revision))
    )
    return hub


ON_THE_HUB = (
    *(
        "data=hub",
        "data.name=someone/text",
        "data.holdout=5",
        "data.streaming=true",
        "max_steps=2",
        "validation.limit=1",
    ),
    *("encoder.name=someone/encoder", "encoder.projection=truncate", "tokenizer.name=someone/tokenizer"),
)


def test_a_run_keeps_the_commits_of_its_first_start(hub, tmp_path, monkeypatch, capsys):
    def killed(self, *rows):
        raise SystemExit

    run = tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(SplitWriter, "write", killed)
        train(run, *ON_THE_HUB)
    assert list(json.loads((run / "commits.json").read_text()).values()) == [FIRST] * 3

    hub.head = SECOND
    train(run, *ON_THE_HUB, "max_steps=1")
    (run / "commits.json").write_text("damaged")
    assert stored(train(run, *ON_THE_HUB))["global_step"] == 2
    assert TextDataModule.load_from_checkpoint(run / "checkpoints/last.ckpt").key == stored(run)["ccdd"]["data_key"]
    assert hub.fetched == {FIRST}
    assert ccdd.load(run, device="cpu").config["data"]["revision"] == FIRST  # which evaluation reads

    # A run of the first release stored no commits, and resumes when they are named.
    contents = stored(run)
    del contents["ccdd"]["commits"]
    contents["ccdd"]["model"]["encoder"]["revision"] = None
    torch.save(contents, run / "checkpoints/last.ckpt")
    (run / "commits.json").unlink()
    longer, data = (*ON_THE_HUB, "max_steps=3"), f"data.revision={FIRST}"
    assert "data.revision" in refusal(capsys, train_arguments(run, *longer))
    assert "encoder.revision" in refusal(capsys, train_arguments(run, *longer, data))
    train(run, *longer, data, f"encoder.revision={FIRST}")
    assert stored(run)["ccdd"]["model"]["encoder"]["revision"] == FIRST


@pytest.mark.parametrize("model", ["mdit", "mdlm"])
def test_a_moved_folder_is_accepted_if_it_holds_the_same(model, qwen3, roberta, tmp_path, capsys):
    def options(folder, steps=2):
        return (f"model={model}", f"encoder.name={folder}", "encoder.projection=truncate", f"max_steps={steps}")

    first = shutil.copytree(qwen3, tmp_path / "first")
    run = train(tmp_path / "run", *options(first, 1))
    moved = first.rename(tmp_path / "moved")
    other = pretrained.save_qwen3(tmp_path / "other", seed=1) if model == "mdit" else roberta
    assert "encoder.name" in refusal(capsys, train_arguments(run, *options(other)))
    assert stored(train(run, *options(moved)))["global_step"] == 2
    assert stored(run)["ccdd"]["config"]["encoder"]["name"] == str(moved)
