"""A user's encoder, through the commands."""

import sys
from types import SimpleNamespace

import pytest
import torch

import ccdd
from ccdd.commands.main import main
from ccdd.common import registry
from ccdd.encoders.base import EncoderSetup, build_encoder, restore_encoder
from ccdd.encoders.settings import EncoderSettings
from tests.support.runs import assert_same_state, evaluate, refusal, sample, stored, train, train_arguments


class Bigrams(ccdd.Encoder):
    """A random vector for each token, plus a share of its predecessor's."""

    def __init__(self, table, share):
        self.table, self.share, self.dim = table, share, table.shape[1]

    @classmethod
    def build(cls, setup):
        shape, generator = (setup.tokenizer.vocab_size, setup.settings.dim), torch.Generator().manual_seed(0)
        return cls(torch.randn(shape, generator=generator), setup.settings.options.get("share", 0.5))

    @classmethod
    def restore(cls, state, tokenizer):
        return cls(state["table"], state["share"])

    def __call__(self, tokens, attention_mask=None):
        mixed = self.table[tokens] + self.share * self.table[tokens.roll(1, 1)]
        return torch.nn.functional.layer_norm(mixed, [self.dim]).half().float()

    def to(self, device):
        self.table = self.table.to(device)

    def state(self):
        return {"table": self.table.cpu(), "share": self.share}

    @property
    def key(self):
        return f"bigrams {self.table.shape} {self.share}"


OPTIONS = ("encoder.kind=bigrams", "+encoder.options.share=0.25", "max_steps=2", "validation.limit=1")


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(registry._PARTS, ("encoder", "bigrams"), Bigrams)


def test_it_trains_resumes_samples_evaluates_and_exports(tmp_path, capsys, monkeypatch):
    whole = train(tmp_path / "whole", *OPTIONS, "encoder.cache=false")
    run = train(tmp_path / "run", *OPTIONS, "max_steps=1", "encoder.cache=true")
    assert "Latent cache: " in capsys.readouterr().err
    assert "encoder.options" in refusal(
        capsys, train_arguments(run, "encoder.kind=bigrams", "+encoder.options.share=0.5")
    )
    assert_same_state(whole, train(run, *OPTIONS))
    assert stored(run)["ccdd"]["model"]["encoder"]["share"] == 0.25
    assert len(sample(run, tmp_path / "samples", "num_samples=2", "device=cpu")) == 2
    assert main(["export", f"checkpoint={run}", f"output_dir={tmp_path / 'export'}"]) == 0
    assert evaluate(tmp_path / "export", tmp_path / "out", "task.limit=2", "device=cpu")["ppl_paper"] > 1

    with monkeypatch.context() as patch:
        patch.delitem(registry._PARTS, ("encoder", "bigrams"))
        assert "plugins=[" in refusal(capsys, train_arguments(run, *OPTIONS, "max_steps=5"))


def test_a_stored_kind_is_never_imported():
    with pytest.raises(ccdd.UserError, match="no encoder named 'this'"):
        restore_encoder({"kind": "this", "name": "this"}, None)
    assert "this" not in sys.modules


def test_mistakes_show_before_training(tmp_path, monkeypatch):
    def build(**settings):
        return build_encoder(
            EncoderSetup(EncoderSettings(**settings), SimpleNamespace(vocab_size=5), None, 4, tmp_path, None)
        )

    with pytest.raises(ccdd.UserError, match="for a plug-in's encoder"):
        build(options={"share": 1})
    with pytest.raises(ccdd.UserError, match=r"Set encoder\.name"):
        build(kind="contextual")
    monkeypatch.setattr(Bigrams, "state", lambda self: {"network": torch.nn.Identity()})
    with pytest.raises(ccdd.UserError, match="under 'network'"):
        build(kind="bigrams")
    monkeypatch.setitem(registry._PARTS, ("encoder", "bigrams"), type("Empty", (ccdd.Encoder,), {}))
    with pytest.raises(ccdd.UserError, match="build, restore, state, to"):
        build(kind="bigrams")
