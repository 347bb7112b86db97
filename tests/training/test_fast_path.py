"""What a GPU's speed depends on, as far as a CPU can show it."""

import shutil
from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor import metrics
from torch._subclasses.fake_tensor import FakeTensorMode

from ccdd.commands.config import read_request
from ccdd.common import devices
from ccdd.data.store import Batch
from ccdd.models.model import Model
from ccdd.modules.trial import Dense, Trial
from ccdd.training.assemble import untrained_spec
from ccdd.training.plan import settle
from tests.support.runs import ROOT, SMALL, evaluate, stored, train

MODELS = ["mdlm", "mdit", "mmdit", "moedit", "gidd", "ar", "looped"]


def make(name, *options):
    chosen = [*SMALL, f"model={name}", "size.depth=1", "model.dropout=0", "seq_len=64", *options]
    settings = settle(read_request("train", chosen).merge())
    return Trial(untrained_spec(settings, 50), settings, spread=0.1).module


def batch(step=0, rows=6):
    tokens = torch.randint(48, (rows, 64), generator=torch.Generator().manual_seed(step))
    real = torch.ones_like(tokens, dtype=torch.bool)
    return Batch(tokens, real, real, torch.arange(rows), torch.arange(rows), padded=False, step=step)


def counted(data):
    """As it comes to a GPU."""
    return replace(data, host=data)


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
    torch.testing.assert_close(gradients(module, counted(batch())), expected)
    parts = counted(batch()).split(4)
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
    module.denoiser.choose_kernels(dispatch, compile=False)
    assert (gradients(module, batch(), bf16) - expected).norm() < (0.01 if bf16 else 1e-6) * expected.norm()


@pytest.mark.parametrize(
    ("name", "dispatch"),
    [*((name, "grouped") for name in MODELS), ("moedit", "dense")],
)
def test_a_step_never_reads_a_value_back(name, dispatch):
    """Fake tensors have shapes and no values, so whatever would wait for a GPU fails on them."""
    module, data = make(name), batch()
    module.denoiser.choose_kernels(dispatch, compile=False)
    clean = module._clean(counted(data))
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake = data._map(mode.from_tensor)
        with pytest.raises(RuntimeError):
            module.losses(fake)
        module._clean = lambda _: clean._replace(tokens=fake.tokens, scored=fake.scored)
        assert gradients(module, fake, bf16=True).shape == (1 + sum(w.numel() for w in module.parameters()),)


@pytest.mark.parametrize(("name", "bf16"), [("mdit", False), ("mmdit", False), ("moedit", True)])
def test_compiled_steps_have_no_graph_break_and_do_not_recompile(name, bf16):
    torch.compiler.reset()
    module, counter = make(name, "size.depth=3"), CompileCounterWithBackend("aot_eager")
    module.denoiser.choose_kernels("grouped", compile=False)
    batches = [counted(batch(step)) for step in range(6)]
    assert len({-(-module._clean(data).head_rows // 64) for data in batches}) > 1
    expected = gradients(module, batches[-1], bf16)
    module.denoiser.choose_kernels("grouped", compile=True, backend=counter)
    found = [gradients(module, data, bf16) for data in batches][-1]
    assert counter.frame_count == 2  # one graph for all the blocks, and one for the head
    assert (found - expected).norm() < (0.02 if bf16 else 1e-5) * expected.norm()


@pytest.mark.parametrize("options", ["mdit", "mmdit", "moedit layers=modern", "mdit objective=jumps", "ar", "looped"])
def test_inductors_kernels_give_the_gradients_of_plain_float32(options):
    if not shutil.which("g++"):
        pytest.skip("needs a C++ compiler")
    torch.compiler.reset()
    module, generated = make(*options.split()), metrics.generated_kernel_count
    expected = gradients(module, batch())
    module.denoiser.choose_kernels("split", compile=True)
    assert (gradients(module, batch()) - expected).norm() < 1e-5 * expected.norm()
    assert metrics.generated_kernel_count > generated


def test_auto_compiles_a_long_run_and_goes_on_without_a_compiler(monkeypatch):
    cpu, short, long = torch.device("cpu"), make("mdit"), make("mdit")
    monkeypatch.setattr(devices, "can_compile", lambda device: True)
    short.choose_kernels(cpu, bf16=False, steps=1000)
    long.choose_kernels(cpu, bf16=False, steps=100_000)
    assert (short.compiled, long.compiled) == (False, True)
    monkeypatch.undo()
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        assert not devices.can_compile.__wrapped__(cpu)


def test_auto_is_bf16_on_a_cpu_that_has_it_and_a_run_keeps_the_precision_that_it_began_in(tmp_path, monkeypatch):
    def in_bf16(folder, *options):
        return stored(train(folder, "trainer.precision=auto", *options))["ccdd"]["resolved"]["bf16"]

    assert not in_bf16(tmp_path / "old", "max_steps=1")
    (tmp_path / "released/checkpoints").mkdir(parents=True)
    shutil.copy(ROOT / "tests/formats/format1.ckpt", tmp_path / "released/checkpoints/last.ckpt")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert in_bf16(tmp_path / "new", "max_steps=1")
    assert not in_bf16(tmp_path / "old", "max_steps=2")
    recipe = ("model=moedit", "data=grids", "size.width=8", "size.depth=1", "size.cond_dim=2", "optimizer.lr=0.03")
    assert not in_bf16(tmp_path / "released", *recipe, "max_steps=7")
    assert stored(tmp_path / "released")["ccdd"]["resolved"]["validation_seed"] == 1


def test_likelihoods_in_bf16_stay_within_a_fifth_of_a_percent(trained, tmp_path):
    fast, plain = (evaluate(trained, tmp_path, f"precision={name}") for name in ("bf16-mixed", "32-true"))
    for name in ("ppl_bound", "ppl_paper"):
        assert fast[name] == pytest.approx(plain[name], rel=0.002) and fast[name] != plain[name]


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


def test_subnormals_are_flushed_only_inside():
    small = torch.tensor(1e-37)
    with devices.subnormals_flushed():
        assert (small / 100).item() == 0
    assert (small / 100).item() > 0
