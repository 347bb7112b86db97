"""What `sample`, `evaluate`, `chat` and `export` share: options, an output folder and devices. It imports no torch."""

import logging
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field, fields
from datetime import timedelta
from pathlib import Path
from traceback import format_exc
from typing import Any, Self

from pydantic import PositiveInt

from ccdd.common.errors import UserError, require
from ccdd.common.options import Precision, validated
from ccdd.common.storage import fingerprint
from ccdd.formats.checkpoint import locate
from ccdd.models.location import Loading, Location
from ccdd.models.settings import ChatChoice, Quantize, Weights
from ccdd.sampling.settings import Sampler

PATIENCE = timedelta(days=1)  # a process that has done its part waits for the slowest


@dataclass(frozen=True)
class EncoderLocation:
    name: str | None = None  # where the checkpoint's encoder is now, if it has moved


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions:
    checkpoint: str | None = None  # a run folder, a .ckpt file, an exported or outside model's folder, or a hub id
    weights: Weights = "auto"  # auto is ema, if the checkpoint has an average of its weights
    plugins: list[str] = field(default_factory=list)  # modules to import first, which register parts of your own

    def locate(self, purpose: str) -> Location:
        require(self.checkpoint, f"Say which model to {purpose}: checkpoint=<run folder, file or hub id>.")
        return locate(str(self.checkpoint))


@dataclass(frozen=True, kw_only=True)
class ModelOptions(CheckpointOptions):
    """How to open and run a checkpoint."""

    seed: int = 0  # of the noise
    device: str = "auto"  # cpu, cuda or cuda:N; auto is a GPU if there is one
    precision: Precision = "auto"  # auto is bf16-mixed where the device has it, except for an outside model on a CPU
    compile: bool = False  # compile the blocks of our own models; it pays when many batches have one shape
    # use an outside model's chat template; auto does if it has one, and a causal model also stops at its end of turn
    chat: ChatChoice = "auto"
    device_map: str | None = None  # outside models: auto spreads one over the GPUs
    quantize: Quantize | None = None  # outside models: load the weights in so many bits, through Quanto

    def __post_init__(self) -> None:
        known = re.fullmatch(r"auto|gpu|(cpu|cuda)(:\d+)?", self.device)
        require(known, f"{self.device!r} is not a device. Use auto, cpu, cuda or cuda:N.")

    def loading(self) -> Loading:
        from ccdd.common.devices import pick_device

        return Loading(
            pick_device(self.device), self.weights, self.precision, self.device_map, self.quantize, self.compile
        )


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(ModelOptions):
    sampler: dict[str, Any] = field(metadata={"overrides": Sampler})  # null is the checkpoint's own setting

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        sampler, others = split_sampler(config)
        return validated(cls, others | {"sampler": sampler})


def output_folder(config: dict[str, Any], name: str) -> Path:
    """By default it is named after the settings, so that the same command finds it again and no other does."""
    settings = {key: value for key, value in config.items() if key not in ("devices", "num_nodes")}
    default = f"outputs/{name}-{fingerprint(settings | {'plugins': None})[:6]}"
    folder = Path(str(config["output_dir"] or default)).expanduser()
    blocking = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    require(blocking.is_dir(), f"{blocking} is a file, so it cannot hold the output. Set output_dir to a folder.")
    return folder


def split_sampler(config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The sampler's options, checked before any model is loaded, and the others. In a sweep an option is a list."""
    names = {one.name for one in fields(Sampler)}
    options = {key: value for key, value in config.items() if key in names}
    for key, given in options.items():
        require(key != "reveal_options" or isinstance(given, dict | None), "Add each with a plus: +reveal_options.x=1")
        for value in given if isinstance(given, list) else [given]:
            validated(Sampler, {} if value is None else {key: value})
    return options, {key: value for key, value in config.items() if key not in names}


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(ModelOptions):
    devices: PositiveInt = 1  # on each node: GPUs, or CPU processes, that share out the batches; changes no figure
    num_nodes: PositiveInt = 1  # machines

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.is_alone or not (":" in self.device or self.device_map),
            "With several devices, each process takes one of its own. Leave out device_map and device=cuda:N, and "
            "choose the GPUs with CUDA_VISIBLE_DEVICES.",
        )

    @property
    def is_alone(self) -> bool:
        return self.devices * self.num_nodes == 1


def _launch(options: DeviceOptions) -> bool:
    """Returns whether this process is the first. From here on, `cuda` is its own GPU."""
    from lightning.fabric import Fabric
    from lightning.fabric.strategies import DDPStrategy

    from ccdd.training.launch import check_launcher, cluster_environment

    kind = options.loading().device.type
    check_launcher(kind, options.devices, options.num_nodes)
    for name in ("fabric.utilities", "pytorch.utilities"):  # their banners
        logging.getLogger(f"lightning.{name}").setLevel(logging.WARNING)
    strategy = DDPStrategy(cluster_environment=cluster_environment(), process_group_backend="gloo", timeout=PATIENCE)
    fabric = Fabric(accelerator=kind, strategy=strategy, devices=options.devices, num_nodes=options.num_nodes)
    fabric.launch()
    return fabric.is_global_zero


@contextmanager
def on_devices(options: DeviceOptions, folder: Path) -> Iterator[Path]:
    """Starts a process for each device, and yields where this one writes. Only the first one's output is kept."""
    if options.is_alone:
        yield folder
        return
    from torch.distributed import destroy_process_group

    from ccdd.common.devices import SHARING, exchange

    is_first = _launch(options)
    with ExitStack() as stack:
        stack.callback(destroy_process_group)
        stack.callback(SHARING.reset, SHARING.set(True))
        if not is_first:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            nowhere = stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
            stack.enter_context(redirect_stdout(nowhere))
            stack.enter_context(redirect_stderr(nowhere))
        try:
            yield folder
            exchange(None)
        except Exception as error:
            told = UserError(str(error)) if isinstance(error, UserError | OSError) else RuntimeError(format_exc())
            if SHARING.get():  # or it has come from `exchange`, and all have it
                with suppress(UserError, RuntimeError):
                    exchange(told)
            if is_first:  # the others end quietly, or their launcher would kill this one before it has told the cause
                raise
