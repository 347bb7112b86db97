"""What a GPU's speed depends on, as far as a CPU can show it."""

from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode

from ccdd.backbones.dense import Dense
from ccdd.commands.config import read_settings
from ccdd.common.options import validated
from ccdd.data.batch import Batch
from ccdd.encoders.build import restore_encoder
from ccdd.models.model import Model
from ccdd.training.assemble import make_module, untrained_spec
from ccdd.training.settings import TrainSettings
from tests.support.runs import SMALL, evaluate

MODELS = ["mdlm", "mdit", "mmdit", "moedit", "gidd", "ar", "looped"]


def make(name, *options):
    chosen = [*SMALL, f"model={name}", "size.depth=1", "model.dropout=0", "seq_len=64", *options]
    settings = validated(TrainSettings, read_settings("train", chosen))
    spec = untrained_spec(settings, 50)
    module = make_module(settings, spec, spec.encoder and restore_encoder(spec.encoder, spec.tokenizer), {})
    with torch.no_grad():
        for weight in module.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return module


def batch(step=0, rows=6):
    tokens = torch.randint(48, (rows, 64), generator=torch.Generator().manual_seed(step))
    real = torch.ones_like(tokens, dtype=torch.bool)
    return Batch(tokens, real, real, torch.arange(rows), torch.arange(rows), padded=False, step=step)


def gradients(module, data, bf16=False):
    module.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        loss = module.losses(data).total(384, 384)
    loss.backward()
    return torch.cat([loss.detach()[None], *(weight.grad.flatten() for weight in module.parameters())])


@pytest.mark.parametrize("name", MODELS)
def test_counting_ahead_and_the_dense_baseline_change_no_gradient(name):
    module = make(name)
    expected = gradients(module, batch())
    torch.testing.assert_close(gradients(module, module.with_head_rows(batch())), expected)
    parts = module.with_head_rows(batch()).split(4)
    torch.testing.assert_close(sum(gradients(module, part) for part in parts), expected)
    module.denoiser = Dense(module.denoiser)
    torch.testing.assert_close(gradients(module, batch()), expected)


def test_the_dense_baseline_draws_the_same_samples():
    module = make("mdit")
    ours, dense = (
        Model("", net.eval(), module.spec, torch.device("cpu"), False)
        for net in (module.denoiser, Dense(module.denoiser))
    )
    drawing = (ours.canvases(3), ours.sampler(steps=4, guidance=1.5), 0, 3)
    assert [sample.tokens for sample in ours.sample(*drawing)] == [sample.tokens for sample in dense.sample(*drawing)]


@pytest.mark.parametrize(("dispatch", "bf16"), [("dense", False), ("grouped", True)])
def test_every_dispatch_gives_the_same_mixture(dispatch, bf16):
    module = make("moedit", "model.experts=4", "model.active_experts=2")
    expected = gradients(module, batch(), bf16)
    module.denoiser.tune(dispatch, compile=False)
    assert (gradients(module, batch(), bf16) - expected).norm() < (0.01 if bf16 else 1e-6) * expected.norm()


@pytest.mark.parametrize(("name", "dispatch"), [*((name, "grouped") for name in MODELS), ("moedit", "dense")])
def test_a_step_never_reads_a_value_back(name, dispatch):
    """Fake tensors have shapes and no values, so whatever would wait for a GPU fails on them."""
    module, data = make(name), batch()
    module.denoiser.tune(dispatch, compile=False)
    counted = module.with_head_rows(data)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake = counted._map(mode.from_tensor)
        assert gradients(module, fake, bf16=True).shape == (1 + sum(w.numel() for w in module.parameters()),)
        with pytest.raises(RuntimeError):
            module.losses(replace(fake, head_rows=None))


@pytest.mark.parametrize(("name", "bf16"), [("mdit", False), ("mmdit", False), ("moedit", True)])
def test_compiled_steps_have_no_graph_break_and_do_not_recompile(name, bf16):
    torch.compiler.reset()
    module, counter = make(name, "size.depth=3"), CompileCounterWithBackend("aot_eager")
    module.denoiser.tune("grouped", compile=False)
    batches = [module.with_head_rows(batch(step)) for step in range(6)]
    assert len({-(-sum(data.head_rows) // 64) for data in batches}) > 1
    expected = gradients(module, batches[-1], bf16)
    module.denoiser.tune("grouped", compile=True, backend=counter)
    found = [gradients(module, data, bf16) for data in batches][-1]
    assert counter.frame_count == 2  # one graph for all the blocks, and one for the head
    assert (found - expected).norm() < (0.02 if bf16 else 1e-5) * expected.norm()


def test_the_speed_task_times_named_models_and_checkpoints(trained, tmp_path):
    options = ("task=speed", "task.repeats=1", "task.train_batch=2", "task.sample_batch=2", "steps=2", "device=cpu")
    options += ("task.compile=false",)
    named = evaluate("null", tmp_path, *options, "model=[mdlm,moedit]", "size=pico", "task.vocab_size=99", "seq_len=8")
    assert [(run["checkpoint"], run["sample_passes"]) for run in named["runs"]] == [
        ("mdlm pico", 2),
        ("moedit pico", 4),
    ]
    results = evaluate(trained, tmp_path, *options)
    assert results["seq_len"] == 16
    for name in ("train", "sample"):
        assert results[f"{name}_speedup"] == results[f"{name}_tokens_per_s"] / results[f"dense_{name}_tokens_per_s"]
