"""The paths that only a GPU takes: bf16, compiled blocks, fused AdamW on CUDA, pinned batches and NCCL."""

from collections import deque
from itertools import islice

import pytest
import torch

import ccdd
from ccdd.common.history import read_history
from ccdd.diffusion.noise import Noise
from ccdd.sampling import passes
from ccdd.sampling.settings import Sampler
from tests.support.models import denoise
from tests.support.runs import assert_same_state, evaluate, launch, stored, train
from tests.training.test_fast_path import batch, make

pytestmark = pytest.mark.gpu
CUDA = ("trainer.accelerator=cuda", "trainer.devices=1", "trainer.precision=bf16-mixed")
EXACT = ("model.dropout=0", "optimizer.eps=1e-5", "trainer.precision=32-true", "trainer.compile=false")

OBJECTIVES = ["mdit layers=modern loss.name=jumps", "mdit layers=modern loss.name=rollout model.memory=true"]


def test_noise_is_the_same_as_on_the_cpu():
    on_cpu, on_gpu = (Noise(torch.arange(4, device=device), (1,)).uniform("a", 99) for device in ("cpu", "cuda"))
    assert torch.equal(on_cpu, on_gpu.cpu())


@pytest.mark.parametrize("model", ["mdlm", "mdit", "mmdit", "moedit", "gidd", "ar optimizer=muon", *OBJECTIVES])
def test_the_fast_path_follows_float32_on_the_cpu(tmp_path, qwen3, corpus, model):
    options = (
        *corpus,
        *f"model={model}".split(),
        "model.dropout=0",
        "size.width=64",
        f"encoder.name={qwen3}",
        "max_steps=20",
    )
    fast, plain = train(tmp_path / "gpu", *options, *CUDA), train(tmp_path / "cpu", *options)
    assert [stored(run)["ccdd"]["resolved"]["bf16"] for run in (fast, plain)] == [True, False]
    assert stored(fast)["state_dict"].keys() == stored(plain)["state_dict"].keys()
    assert read_history(fast)[20]["train/loss"] == pytest.approx(read_history(plain)[20]["train/loss"], rel=0.05)
    bounds = [evaluate(fast, tmp_path, f"device={device}")["ppl_bound"] for device in ("cuda", "cpu")]
    assert bounds[0] == pytest.approx(bounds[1], rel=0.02)
    assert len(ccdd.load(fast, device="cuda").generate(3, steps=4, guidance=1.5, prompt="The")) == 3


@pytest.mark.parametrize("experts", ["split", "grouped", "dense"])
def test_every_dispatch_compiles_and_follows_the_cpu(tmp_path, experts):
    options = ("model=moedit", "model.dropout=0", "size.width=64", "max_steps=20")
    fast, plain = (
        train(tmp_path / "gpu", *options, *CUDA, f"trainer.experts={experts}"),
        train(tmp_path / "cpu", *options),
    )
    assert read_history(fast)[20]["train/loss"] == pytest.approx(read_history(plain)[20]["train/loss"], rel=0.05)


@pytest.mark.parametrize(
    "model",
    [
        *(f"{model} size.width=64" for model in ("mdlm layers=modern", "mdit", "moedit layers=modern")),
        "mdit lora.rank=2 checkpoint={llama}",
    ],
)
def test_blocks_train_as_on_the_cpu_and_their_cache_changes_no_sample(tmp_path, llama, model):
    chosen = [option.format(llama=llama) for option in f"model={model}".split()]
    options = (*chosen, "block_length=4", "model.dropout=0", "max_steps=20")
    fast, plain = train(tmp_path / "gpu", *options, *CUDA), train(tmp_path / "cpu", *options)
    assert read_history(fast)[20]["train/loss"] == pytest.approx(read_history(plain)[20]["train/loss"], rel=0.05)
    assert len(ccdd.load(fast, device="cuda").generate(3, steps=2, length=100)) == 3

    loaded = ccdd.load(fast, device="cuda", precision="32-true")
    spec, noise = loaded.spec, Noise(torch.arange(4, device="cuda"), ("test",))
    template = torch.full((4, spec.seq_len), spec.tokenizer.mask_id, device="cuda")
    arguments = (loaded.denoiser, spec.method, template, loaded.sampler(steps=2), noise)
    cached, uncached = (deque(denoise(*arguments, cached=kept), 1)[0].tokens for kept in (True, False))
    assert torch.equal(cached, uncached) and (cached != template).all()


@pytest.mark.parametrize(
    "options", ["mdlm", "mdit", "mmdit", "moedit", "mdit block_length=16 layers=modern", *OBJECTIVES]
)
def test_a_steady_step_neither_waits_for_the_device_nor_recompiles(options):
    torch.compiler.reset()
    module, device = make(*options.split(), "size.width=64", "trainer.compile=true").cuda(), torch.device("cuda")
    if module.encoder is not None:
        module.encoder.to(device)
    module.choose_kernels(device, bf16=True, steps=1)

    def loss(step):
        data = batch(step).pin_memory().to(device, non_blocking=True)
        with torch.autocast("cuda", torch.bfloat16):
            total = module.losses(data).total(384, 384)
        total.backward()
        return total

    loss(0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            losses = [loss(step) for step in range(1, 5)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses).isfinite().all()


def test_a_non_finite_step_is_skipped(tmp_path):
    assert launch(tmp_path, *CUDA, *EXACT, sabotage=("nan", 2)) == [0]
    assert stored(tmp_path)["optimizer_states"][0]["state"][0]["step"] == 5


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_gpus_equal_one(tmp_path, strategy):
    assert launch(tmp_path / "two", *EXACT, "trainer.accelerator=cuda", f"trainer.strategy={strategy}", ranks=2) == [
        0,
        0,
    ]
    assert_same_state(train(tmp_path / "one", *CUDA, *EXACT), tmp_path / "two", rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("options", ["mdlm", "mdit", "mdit objective=jumps", "mdit objective=rollout"])
@pytest.mark.parametrize("reveal", ["spread", "confidence"])
def test_a_sampling_step_waits_for_the_device_once(options, reveal, monkeypatch):
    module, waits, read = make(*options.split()).cuda().eval(), [], passes.true_places

    def counted(*masks):
        torch.cuda.set_sync_debug_mode("default")
        waits.append(read(*masks))
        torch.cuda.set_sync_debug_mode("error")
        return waits[-1]

    monkeypatch.setattr(passes, "true_places", counted)
    tokens = torch.full((2, 8), module.spec.tokenizer.mask_id, device="cuda")
    sampler, noise = Sampler(4, guidance=1.5, reveal=reveal), Noise(torch.arange(2, device="cuda"), ())
    try:
        states = list(islice(denoise(module.denoiser, module.method, tokens, sampler, noise), 4))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == len(states) == 4
