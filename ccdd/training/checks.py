"""`ccdd check`: is this machine ready for a long run? Each trial returns what it found, or raises."""

import io
import platform
import tempfile
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from ccdd import __version__
from ccdd.backbones.architecture import Architecture, Layers
from ccdd.backbones.experts import Experts
from ccdd.backbones.verify import perturb
from ccdd.common.devices import COMPILE_STEPS, device_name, peak_memory, repays_compiling, seconds_for
from ccdd.common.errors import UserError, first_line, require
from ccdd.common.options import PRECISIONS
from ccdd.common.storage import human_bytes
from ccdd.data.store import plain_batch
from ccdd.data.tokenizers.tokenizer import load_separators
from ccdd.diffusion.settings import RewardOptions
from ccdd.encoders.base import EncoderSetup, build_encoder
from ccdd.formats.checkpoint import find_checkpoint, read_checkpoint
from ccdd.modules.optimizing import stored_parameters
from ccdd.modules.trial import Dense, Trial
from ccdd.options.arguments import ALIASES, read_assignments
from ccdd.options.layers import Layer, Request
from ccdd.training.assemble import untrained_spec
from ccdd.training.collective import add_across
from ccdd.training.disk import free_bytes, nearest_folder, share_a_disk
from ccdd.training.dry_run import estimate
from ccdd.training.launch import gloo_interface, local_devices
from ccdd.training.plan import Plan, settle
from ccdd.training.rehearsal import small
from ccdd.training.run import train
from ccdd.training.settings import TrainSettings

OF_THE_MACHINE = {*ALIASES.values(), "layers", "plugins", "output_dir"}  # any other option names a job
MODELS = ("mdit", "mmdit", "moedit", "ar", "looped")  # tried without a job: one for each backbone
VOCAB_SIZE = 500
# The largest relative error in float32 and in bf16, where rounding may also send a position to another expert.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = (1e-4, 0.01), (2e-3, 0.15)
NEGLIGIBLE = 0.1  # a gradient is measured against no less than this share of the average one
TIMED_EXPERTS = {"cpu": (256, 1024), "cuda": (768, 32_768)}  # width and positions
SHORT_RUN = (
    *("size.width=64", "size.depth=1", "size.heads=2", "seq_len=32", "batch_size=8", "validation.samples=0"),
    *("data.train_size=50", "data.valid_size=8", "trainer.devices=1", "trainer.compile=false", "trainer.peak_tflops=1"),
    *("optimizer.decay=constant", "optimizer.warmup_steps=0", "optimizer.eps=1e-5"),
)


def _request(*arguments: str) -> Request:
    return Request(TrainSettings, tuple(read_assignments("check", list(arguments))))


def _worst_gradient(fast: torch.nn.Module, plain: torch.nn.Module, bf16: bool) -> float:
    """Each weight is judged alone, so that a small one cannot hide among the large."""
    found, expected = ({name: cast(Tensor, one.grad) for name, one in net.named_parameters()} for net in (fast, plain))
    floor = NEGLIGIBLE * torch.stack([gradient.norm() for gradient in expected.values()]).mean()
    error, name = max(
        (float(((found[name].cpu() - gradient).norm() / gradient.norm().maximum(floor)).nan_to_num(torch.inf)), name)
        for name, gradient in expected.items()
    )
    require(error <= GRADIENT_TOLERANCE[bf16], f"the gradient of {name} is {error:.1%} away from plain float32's")
    return error


def _trial(plan: Plan, settings: TrainSettings, compiled: bool) -> Trial:
    """With the run's kernels, at a size that float32 on a CPU can follow."""
    model, trainer = replace(settings.model, dropout=0.0), replace(settings.trainer, compile=compiled)
    settings = small(replace(settings, model=model, trainer=trainer), length=32, width=64)
    trial = Trial(untrained_spec(settings, VOCAB_SIZE), settings, plan.device, plan.bf16, spread=0.05)
    trial.module.choose_kernels(plan.device, plan.bf16, steps=1)
    return trial


def _fast_path(plan: Plan, settings: TrainSettings, compiled: bool) -> str:
    """A step of the model's own loss as it would run, against float32 on the CPU with logits at every position."""
    model, bf16 = settings.model, plan.bf16
    if bf16:  # rounding could send a position to another expert, so each uses them all. `_dispatch` tries the choosing
        model = replace(model, active_experts=model.experts)
    fast = _trial(plan, replace(settings, model=model, reward=None, rewards=RewardOptions([])), compiled)
    plain = Trial(fast.module.spec, fast.module.recipe, spread=0.05)
    if not fast.module.spec.architecture.jumps:  # whose loss needs its own head
        plain.module.denoiser = Dense(plain.network)  # type: ignore[assignment]
    error = abs(float(fast.run()) / float(plain.run()) - 1)
    require(error <= LOSS_TOLERANCE[bf16], f"the loss is {error:.2%} away from plain float32's")
    worst = _worst_gradient(fast.network, plain.network, bf16)
    return f"loss within {error:.0e} and gradients within {worst:.0e} of plain float32"


def _reward_step(plan: Plan, compiled: bool) -> str:
    """Rounding can tip a draw, so this step has no float32 twin to match."""
    (trial := _trial(plan, plan.settings, compiled)).run()
    norm = torch.nn.utils.get_total_norm([one.grad for one in trial.network.parameters() if one.grad is not None])
    require(0 < norm < torch.inf, f"the gradient's norm is {norm:.3g}")
    return "samples were drawn and followed, and give a finite gradient"


def _whole_pass(plan: Plan) -> str:
    """At the job's own size and vocabulary, to show that it fits."""
    settings, costs, device = plan.settings, estimate(plan), plan.device
    recipe = replace(settings, batch_size=costs.rows, trainer=replace(settings.trainer, compile=False))
    trial = Trial(untrained_spec(settings, costs.vocab_size, plan.earlier), recipe, device, plan.bf16)
    trial.module.choose_kernels(device, plan.bf16, steps=1)
    peak_memory(device)
    seconds = seconds_for(trial.run, device, 2)
    memory = (peak_memory(device) or 0) + 3 * sum(one.nbytes for one in stored_parameters(trial.module).values())
    fits = memory <= torch.cuda.get_device_properties(device).total_memory or settings.trainer.strategy == "fsdp"
    require(fits, f"with the optimizer it needs {human_bytes(memory)}. Lower micro_batch_size")
    return f"{costs.rows} rows take {seconds:.3g} s uncompiled, and {human_bytes(memory)} with the optimizer"


def _encoder(plan: Plan) -> str:
    settings, chosen = plan.settings, plan.settings.encoder
    if "latent" not in settings.needs or chosen.name is None or chosen.kind not in (None, "contextual"):
        return "no pretrained one is needed"
    tokenizer = load_separators(chosen.name, chosen.revision).appended
    tokens = torch.arange(2 * settings.seq_len).view(2, -1) % tokenizer.mask_id
    batch, cut = plain_batch(tokens, tokenizer, settings.seq_len), replace(chosen, projection="truncate")
    with tempfile.TemporaryDirectory() as cache:
        setup = EncoderSetup(cut, tokenizer, lambda rows: batch, settings.seq_len, Path(cache), plan.device)
        loaded = build_encoder(setup)
    loaded.to(plan.device)
    require(loaded(tokens.to(plan.device), None).isfinite().all(), "its latents are not finite")
    return f"{chosen.name} gives finite latents"


def _disks(plan: Plan) -> str:
    costs, cache, run, lines = estimate(plan), plan.cache, plan.folder.path, []
    needs = {run: costs.checkpoint_bytes, cache: costs.cache_bytes + costs.checkpoint_bytes * share_a_disk(cache, run)}
    for path, size in needs.items():
        tempfile.TemporaryFile(dir=nearest_folder(path)).close()
        lines.append(f"{path} needs about {human_bytes(size)} of {human_bytes(free_bytes(path))}")
        fits = size <= free_bytes(path) or (path / "latents").exists()  # some of it may be written already
        require(fits, f"{lines[-1]} free. Move output_dir or cache_dir, or set encoder.cache=false")
    return "; ".join(lines)


def _dispatch(layers: Layers, name: Any, device: torch.device, bf16: bool) -> str:
    """Its gradients, with one expert that gets no position, and then its time at a larger size."""
    shape = Architecture("moedit", VOCAB_SIZE, 0, width=64, depth=1, heads=2, cond_dim=32, experts=4, layers=layers)

    def backward(layer: Experts, states: Tensor, bf16: bool) -> None:
        with torch.autocast(states.device.type, torch.bfloat16, enabled=bf16):
            layer(states, None)[0].float().square().sum().backward()

    torch.manual_seed(0)
    plain, fast, states = Experts(shape), Experts(shape), torch.randn(2, 128, shape.width) + 1
    perturb(plain, 0.05)
    plain.router.weight.data[1] = -1
    fast.load_state_dict(plain.state_dict())
    plain.dispatch, fast.dispatch = "dense", name
    backward(plain, states, bf16=False)
    backward(fast.to(device), states.to(device), bf16)
    worst = _worst_gradient(fast, plain, bf16)

    width, positions = TIMED_EXPERTS[device.type]
    timed = Experts(replace(shape, width=width, experts=2)).to(device)
    timed.dispatch, states = name, torch.randn(1, positions, width, device=device)
    seconds = seconds_for(lambda: backward(timed, states, bf16), device)
    return f"gradients within {worst:.0e}; {1000 * seconds:.3g} ms for {positions:,} positions of width {width}"


def _save_and_resume(plan: Plan) -> str:
    """A GPU's kernels add in no fixed order, so there two runs agree only to rounding."""
    ours = f"device={plan.device.type}", f"precision={PRECISIONS[plan.bf16]}", f"layers={plan.settings.layers}"
    with tempfile.TemporaryDirectory(prefix=".ccdd-check-", dir=nearest_folder(plan.folder.path)) as folder:
        for name, steps in (("whole", 4), ("resumed", 2), ("resumed", 4)):
            own = f"output_dir={folder}/{name}", f"cache_dir={folder}/cache", f"max_steps={steps}"
            with redirect_stderr(io.StringIO()):  # its log and its progress bar
                train(_request(*SHORT_RUN, *ours, *own))
        whole, resumed = (read_checkpoint(find_checkpoint(f"{folder}/{run}"))["state_dict"] for run in ("whole", name))
        distance = max(float((whole[key] - resumed[key]).abs().nan_to_num(torch.inf).max()) for key in whole)
    same = distance <= (0 if plan.device.type == "cpu" else 2e-4)
    require(same, f"a resumed run's weights are up to {distance:.1e} away from an uninterrupted one's")
    return "the same weights as without the stop" + (f", within {distance:.0e}" if distance else "")


def _trials(plan: Plan, is_job: bool, compiled: bool) -> Iterator[tuple[str, Callable[[], str]]]:
    settings, device, layers = plan.settings, plan.device, plan.settings.layers
    models = [settings] if is_job else [settle(_request(f"model={one}", f"layers={layers}").merge()) for one in MODELS]
    for model in models:
        yield f"{model.model.name} model", partial(_fast_path, plan, model, compiled)
    if settings.reward:
        yield "a reward step", partial(_reward_step, plan, compiled)
    if is_job and device.type == "cuda":
        yield "a whole pass", partial(_whole_pass, plan)
    if is_job:
        yield "encoder", partial(_encoder, plan)
        yield "disks", partial(_disks, plan)
    if settings.trainer.num_nodes > 1:
        yield "network interface", gloo_interface
    if any(model.model.name == "moedit" for model in models):
        for name in ("split", "dense", "grouped") if plan.bf16 else ("split", "dense"):
            yield f"{name} experts", partial(_dispatch, layers, name, device, plan.bf16)
    if (count := local_devices(settings.trainer, device)) > 1:
        yield f"{count} devices", partial(add_across, device.type, count)
    yield "save and resume", partial(_save_and_resume, plan)


def check_machine(request: Request) -> None:
    given = {key for key, origin in request.merge(final=False).origins.items() if origin.layer > Layer.GROUP}
    plan, failed = Plan(request, has_folder=(is_job := bool(given - OF_THE_MACHINE))), []
    chosen, precision = plan.settings.trainer.compile, "bf16" if plan.bf16 else "float32"
    compiled = repays_compiling(plan.device, COMPILE_STEPS, 0) if chosen == "auto" else chosen
    print(f"ccdd {__version__}, torch {torch.__version__}, lightning {version('lightning')}, {platform.platform()}")
    print(f"{device_name(plan.device)}: {precision}, {'not ' * (not compiled)}compiled, layers={plan.settings.layers}")
    for name, trial in _trials(plan, is_job, compiled):
        try:
            print(f"ok    {name:18} {trial()}", flush=True)
        except Exception as error:  # whatever goes wrong on this machine belongs in the verdict
            failed.append(name)
            kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
            print(f"FAIL  {name:18} {kind}{first_line(error)}", flush=True)
    require(
        not failed,
        f"This machine is not ready: {', '.join(failed)} failed. Paste these lines into a bug report.\n"
        "To find settings that pass, try compile=false and precision=32-true. A failed way to run the experts matters "
        "only to MoEDiT, where trainer.experts picks another.",
    )
    print("This machine is ready.")
