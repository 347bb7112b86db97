"""The trials of `ccdd check`. Each returns what it found, or raises."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from ccdd.backbones.architecture import Architecture, Layers
from ccdd.backbones.experts import Experts
from ccdd.backbones.verify import perturb
from ccdd.common.devices import peak_memory, seconds_for
from ccdd.common.storage import human_bytes
from ccdd.data.batch import plain_batch
from ccdd.data.tokenizers.tokenizer import load_separators
from ccdd.diffusion.settings import RewardOptions
from ccdd.encoders.base import EncoderSetup, build_encoder
from ccdd.formats.checkpoint import find_checkpoint, read_checkpoint
from ccdd.modules.optimizing import stored_parameters
from ccdd.modules.trial import Dense, Trial
from ccdd.training.assemble import untrained_spec
from ccdd.training.disk import free_bytes, nearest_folder, share_a_disk
from ccdd.training.dry_run import estimate
from ccdd.training.plan import Plan
from ccdd.training.rehearsal import small
from ccdd.training.settings import TrainSettings

VOCAB_SIZE = 500
# The largest relative error in float32 and in bf16, where rounding may also send a position to another expert.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = (1e-4, 0.01), (2e-3, 0.15)
NEGLIGIBLE = 0.1  # a gradient is measured against no less than this share of the average one
TIMED_EXPERTS = {"cpu": (256, 1024), "cuda": (768, 32_768)}  # width and positions


class Mismatch(Exception):
    pass


def _worst_gradient(fast: torch.nn.Module, plain: torch.nn.Module, bf16: bool) -> float:
    """Each weight is judged alone, so that a small one cannot hide among the large."""
    found, expected = ({name: cast(Tensor, one.grad) for name, one in net.named_parameters()} for net in (fast, plain))
    floor = NEGLIGIBLE * torch.stack([gradient.norm() for gradient in expected.values()]).mean()
    errors = {
        name: float(((found[name].cpu() - gradient).norm() / gradient.norm().maximum(floor)).nan_to_num(torch.inf))
        for name, gradient in expected.items()
    }
    name = max(errors, key=errors.__getitem__)
    if errors[name] > GRADIENT_TOLERANCE[bf16]:
        raise Mismatch(f"the gradient of {name} is {errors[name]:.1%} away from plain float32's")
    return errors[name]


def _trial(settings: TrainSettings, device: torch.device, bf16: bool, compiled: bool) -> Trial:
    """With the run's kernels, at a size that float32 on a CPU can follow."""
    model, trainer = replace(settings.model, dropout=0.0), replace(settings.trainer, compile=compiled)
    settings = small(replace(settings, model=model, trainer=trainer), length=32, width=64)
    trial = Trial(untrained_spec(settings, VOCAB_SIZE), settings, device, bf16, spread=0.05)
    trial.module.choose_kernels(device, bf16, steps=1)
    return trial


def fast_path(settings: TrainSettings, device: torch.device, bf16: bool, compiled: bool) -> str:
    """A step of the model's own loss as it would run, against float32 on the CPU with logits at every position."""
    model = settings.model
    if bf16:  # rounding could send a position to another expert, so each uses them all. `dispatch` tries the choosing
        model = replace(model, active_experts=model.experts)
    fast = _trial(replace(settings, model=model, reward=None, rewards=RewardOptions([])), device, bf16, compiled)
    plain = Trial(fast.module.spec, fast.module.recipe, spread=0.05)
    if not fast.module.spec.architecture.jumps:  # whose loss needs its own head
        plain.module.denoiser = Dense(plain.network)  # type: ignore[assignment]
    error = abs(float(fast.run()) / float(plain.run()) - 1)
    if not error <= LOSS_TOLERANCE[bf16]:
        raise Mismatch(f"the loss is {error:.2%} away from plain float32's")
    worst = _worst_gradient(fast.network, plain.network, bf16)
    return f"loss within {error:.0e} and gradients within {worst:.0e} of plain float32"


def reward_step(settings: TrainSettings, device: torch.device, bf16: bool, compiled: bool) -> str:
    """Rounding can tip a draw, so this step has no float32 twin to match."""
    (trial := _trial(settings, device, bf16, compiled)).run()
    norm = torch.nn.utils.get_total_norm([one.grad for one in trial.network.parameters() if one.grad is not None])
    if not 0 < norm < torch.inf:
        raise Mismatch(f"the gradient's norm is {norm:.3g}")
    return "samples were drawn and followed, and give a finite gradient"


def whole_pass(plan: Plan) -> str:
    """At the job's own size and vocabulary, to show that it fits."""
    settings, costs, device = plan.settings, estimate(plan), plan.device
    recipe = replace(settings, batch_size=costs.rows, trainer=replace(settings.trainer, compile=False))
    trial = Trial(untrained_spec(settings, costs.vocab_size, plan.earlier), recipe, device, plan.bf16)
    trial.module.choose_kernels(device, plan.bf16, steps=1)
    peak_memory(device)
    seconds = seconds_for(trial.run, device, 2)
    memory = (peak_memory(device) or 0) + 3 * sum(one.nbytes for one in stored_parameters(trial.module).values())
    if memory > torch.cuda.get_device_properties(device).total_memory and settings.trainer.strategy != "fsdp":
        raise Mismatch(f"with the optimizer it needs {human_bytes(memory)}. Lower micro_batch_size")
    return f"{costs.rows} rows take {seconds:.3g} s uncompiled, and {human_bytes(memory)} with the optimizer"


def encoder(plan: Plan) -> str:
    settings, chosen = plan.settings, plan.settings.encoder
    if "latent" not in settings.needs or chosen.name is None or chosen.kind not in (None, "contextual"):
        return "no pretrained one is needed"
    tokenizer = load_separators(chosen.name, chosen.revision).appended
    tokens = torch.arange(2 * settings.seq_len).view(2, -1) % tokenizer.mask_id
    batch = plain_batch(tokens, tokenizer, settings.seq_len)
    with tempfile.TemporaryDirectory() as cache:
        cut = replace(settings.encoder, projection="truncate")
        loaded = build_encoder(
            EncoderSetup(cut, tokenizer, lambda rows: batch, settings.seq_len, Path(cache), plan.device)
        )
    loaded.to(plan.device)
    if not loaded(tokens.to(plan.device), None).isfinite().all():
        raise Mismatch("its latents are not finite")
    return f"{settings.encoder.name} gives finite latents"


def disks(plan: Plan) -> str:
    costs, cache, run = estimate(plan), plan.cache, plan.folder.path
    needs = {run: costs.checkpoint_bytes, cache: costs.cache_bytes + costs.checkpoint_bytes * share_a_disk(cache, run)}
    lines = {
        path: f"{path} needs about {human_bytes(size)} of {human_bytes(free_bytes(path))}"
        for path, size in needs.items()
    }
    for path, size in needs.items():
        tempfile.TemporaryFile(dir=nearest_folder(path)).close()
        if size > free_bytes(path) and not (path / "latents").exists():  # or some of it may be written already
            raise Mismatch(f"{lines[path]} free. Move output_dir or cache_dir, or set encoder.cache=false")
    return "; ".join(lines.values())


def dispatch(layers: Layers, name: Any, device: torch.device, bf16: bool) -> str:
    """Its gradients, with one expert that gets no position, and then its time at a larger size."""
    architecture = Architecture(
        "moedit", VOCAB_SIZE, 0, width=64, depth=1, heads=2, cond_dim=32, experts=4, layers=layers
    )

    def backward(layer: Experts, states: Tensor, bf16: bool) -> None:
        with torch.autocast(states.device.type, torch.bfloat16, enabled=bf16):
            layer(states, None)[0].float().square().sum().backward()

    torch.manual_seed(0)
    plain, fast, states = Experts(architecture), Experts(architecture), torch.randn(2, 128, architecture.width) + 1
    perturb(plain, 0.05)
    plain.router.weight.data[1] = -1
    fast.load_state_dict(plain.state_dict())
    plain.dispatch, fast.dispatch = "dense", name
    backward(plain, states, bf16=False)
    backward(fast.to(device), states.to(device), bf16)
    worst = _worst_gradient(fast, plain, bf16)

    width, positions = TIMED_EXPERTS[device.type]
    timed = Experts(replace(architecture, width=width, experts=2)).to(device)
    timed.dispatch, states = name, torch.randn(1, positions, width, device=device)
    seconds = seconds_for(lambda: backward(timed, states, bf16), device)
    return f"gradients within {worst:.0e}; {1000 * seconds:.3g} ms for {positions:,} positions of width {width}"


def compare_runs(whole: Path, resumed: Path, exact: bool) -> str:
    """A GPU's kernels add in no fixed order, so there two runs agree only to rounding."""
    first, second = (read_checkpoint(find_checkpoint(run))["state_dict"] for run in (whole, resumed))
    distance = max(float((first[name] - second[name]).abs().nan_to_num(torch.inf).max()) for name in first)
    if distance > (0 if exact else 2e-4):
        raise Mismatch(f"a resumed run's weights are up to {distance:.1e} away from an uninterrupted one's")
    return "the same weights as without the stop" + (f", within {distance:.0e}" if distance else "")
