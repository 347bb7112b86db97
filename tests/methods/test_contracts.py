"""Every built-in method keeps the contract that a plug-in's must, and a network is checked against its method."""

import re

import pytest

import ccdd
from ccdd.backbones.dit import Autoregressive, DiT
from ccdd.commands.main import main
from ccdd.testing import MethodContract
from tests.support.runs import differing, options_of, refusal, stored, train, train_arguments

METHODS = {
    **{name: (f"model={name}",) for name in ("mdlm", "gidd", "mdit", "mmdit", "moedit", "continuous", "ar", "looped")},
    "jumps": ("objective=jumps",),
    "rollout": ("objective=rollout",),
    "uniform_blocks": ("noise=uniform", "sampler=ancestral", "block_length=4"),
}
globals().update({f"Test_{name}": type(name, (MethodContract,), {"options": own}) for name, own in METHODS.items()})


@ccdd.register("backbone", "peeking")
class Peeking(DiT):
    offers = Autoregressive.offers  # but each position is given its own token


@ccdd.register("backbone", "plain")
class Plain(ccdd.Backbone):
    make_block = DiT.make_block


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("model=ar model.backbone=dit", "from earlier ones alone"),
        ("model=mdlm model.backbone=mmdit", "runs without a latent"),
        ("model=looped model.backbone=plain", "once more in each step"),
        ("model.backbone=plain block_length=4", "block by block"),
        ("model=ar model.backbone=peeking", "sees tokens that it is to predict"),
        ("model=mdlm objective=jumps", "needs a latent"),
        ("trainer.max_steps=100", "Use max_steps in its place"),
    ],
)
def test_a_network_that_cannot_serve_its_method_is_refused(options, cause, tmp_path, capsys):
    assert cause in refusal(capsys, train_arguments(tmp_path, *options.split()))


@pytest.mark.parametrize(
    ("options", "unread"),
    [
        ("model=mdlm model.self_conditioning=true p_prompt=0.2 model.dropout=0.1", ["model.self_conditioning"]),
        ("objective=jumps p_r=0.5 loss.latent_weight=constant p_drop=0.3", ["p_r", "loss.latent_weight"]),
        ("objective=rollout p_r=0.5 p_prompt=0.2 +loss.options.through=true", ["p_r"]),
        ("model.self_conditioning=true p_r=0.5 latent_path=flow schedule.lag=2 p_uniform=0.1", ["p_uniform"]),
    ],
)
def test_the_options_that_nothing_reads_are_named(options, unread, tmp_path, capsys):
    train(tmp_path, *options.split(), "dry_run=true")
    assert re.findall(r"(\S+) does nothing here", capsys.readouterr().err) == unread


def test_a_losss_options_are_added_to_and_go_with_its_name():
    def options(*more):
        return options_of("train", "experiment=jumps", *more)["loss"]["options"]

    assert options("+loss.options.p_whole=0.5", "+loss.options.halvings=3") == options() | {
        "p_whole": 0.5,
        "halvings": 3,
    }
    assert options("+loss.options.passes=2", "loss.name=rollout") == {"through": True, "passes": 2}
    assert options("objective=denoising") == {}


@pytest.mark.parametrize("name", ["mdlm", "ar", "mmdit", "moedit"])
def test_the_model_option_changes_the_model_alone(name):
    assert differing(options_of("train"), options_of("train", f"model={name}")) == {"model.name"}


def test_naming_an_optimizer_keeps_a_fine_tunes_rate(trained, tmp_path):
    arguments = [one for one in train_arguments(tmp_path, f"checkpoint={trained}") if "optimizer.lr" not in one]
    assert main([*arguments, "optimizer=adamw", "max_steps=1"]) == 0
    assert stored(tmp_path)["ccdd"]["config"]["optimizer"]["lr"] == 0.003
    assert [options_of("train", f"optimizer={name}")["optimizer"]["lr"] for name in ("adamw", "muon")] == [
        1e-3,
        8e-3,
    ]
