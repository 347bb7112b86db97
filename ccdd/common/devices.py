"""Which device to use and in what precision, and how several devices share the work of `sample` and `evaluate`."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

import torch
import torch.distributed as dist

from ccdd.common.errors import UserError, first_line, require
from ccdd.common.options import Precision

log = logging.getLogger(__name__)
# From either of these on, a CPU's run wins back the time of compiling.
COMPILE_STEPS, COMPILE_FLOPS = 10_000, 1.5e13


class Gpu(NamedTuple):
    pattern: str  # of its name
    tflops: int  # dense bf16, by the data sheet. Lightning's table has sparse or float32 rates for several cards
    gigabytes: int


GPUS = {
    "A100": Gpu(r"\bA100\b", 312, 80),
    "H100-PCIE": Gpu(r"\bH100 PCIe", 756, 80),
    "H100": Gpu(r"\bH100 (80GB HBM3|SXM)", 989, 80),
    "H200": Gpu(r"\bH200$", 989, 141),
}


def known_gpu(device: torch.device) -> str | None:
    """Its key in GPUS."""
    return next((name for name, gpu in GPUS.items() if re.search(gpu.pattern, device_name(device))), None)


def pick_device(name: str = "auto") -> torch.device:
    """`auto` is CUDA if there is one, else the CPU. Apple's MPS lacks the float64 that draws and bounds need."""
    try:
        device = torch.device({"auto": "cuda" if torch.cuda.is_available() else "cpu", "gpu": "cuda"}.get(name, name))
    except RuntimeError:
        raise UserError(f"{name!r} is not a device. Use auto, cpu, cuda or cuda:N.") from None
    require(device.type in ("cpu", "cuda"), f"{name!r} is not supported. Use auto, cpu, cuda or cuda:N.")
    found = device.type == "cpu" or (device.index or 0) < torch.cuda.device_count()
    require(found, f"{name} was asked for, but torch sees {torch.cuda.device_count()} CUDA devices. Use auto or cpu.")
    return device


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def has_bf16(device: torch.device) -> bool:
    """Whether it multiplies bfloat16 natively. Elsewhere torch emulates that, more slowly than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


@cache
def can_compile(device: torch.device) -> bool:
    """Whether torch finds all that it needs to build a kernel here, such as a C++ compiler and Python's headers."""
    try:
        torch.compile(lambda values: values * 2 + 1)(torch.ones(32, device=device))
    except Exception as error:
        log.info(f"torch cannot compile on this machine ({first_line(error)}), so the model runs as it is.")
        return False
    return True


def repays_compiling(device: torch.device, steps: int, flops: float) -> bool:
    """For a run of so many steps and operations. Nothing is timed, so every rank and every restart agrees."""
    long_enough = steps >= COMPILE_STEPS or flops >= COMPILE_FLOPS
    return (has_bf16(device) if device.type == "cuda" else long_enough) and can_compile(device)


def uses_bf16(precision: Precision, device: torch.device) -> bool:
    require(precision in get_args(Precision), f"precision is {precision!r}. Use auto, bf16-mixed or 32-true.")
    return has_bf16(device) if precision == "auto" else precision == "bf16-mixed"


def seconds_for(work: Callable[[], object], device: torch.device, repeats: int = 3) -> float:
    """The shortest of a few runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)


def matmul_rate(device: torch.device, dtype: torch.dtype, cpu_size: int = 512) -> float:
    """Floating-point operations a second in a large matrix product."""
    size = 8192 if device.type == "cuda" else cpu_size
    # Random values, since a GPU at its power limit multiplies constant ones faster.
    matrix = torch.randn(size, size, dtype=dtype, device=device, generator=torch.Generator(device).manual_seed(0))
    return 2 * size**3 / seconds_for(lambda: matrix @ matrix, device, repeats=5)


def peak_memory(device: torch.device) -> int | None:
    """Bytes since the last call: a GPU's tensors, or on Linux this whole process."""
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        return peak
    try:
        found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return int(found[1]) * 1024 if found else None


def process_device(kind: torch.device, chosen: object = None) -> torch.device:
    """This process's own device, before Lightning has set it. `chosen` may be a list of GPU indices."""
    if kind.type == "cpu":
        return kind
    rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)
    index = chosen[rank % len(chosen)] if isinstance(chosen, list) else rank
    return torch.device("cuda", index % torch.cuda.device_count())


@contextmanager
def subnormals_flushed() -> Iterator[None]:
    """A confident model makes floats below 1e-38, on which a CPU is slow. Threads that start inside inherit this."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


Item = TypeVar("Item")
Result = TypeVar("Result")
SHARING = ContextVar("sharing", default=False)  # off in training, whose ranks have their own batches
FAILED = "ccdd/failed"


def exchange(value: Any) -> list[Any]:
    """Every process's value, in the order of their ranks. If one is an error, all raise it and the sharing ends."""
    values = [value] * dist.get_world_size()
    SHARING.set(False)
    try:
        if isinstance(value, Exception):
            _store().set(FAILED, "true")
        dist.all_gather_object(values, value)
    except RuntimeError as error:
        raise UserError(f"Another process has ended, as when it is killed for memory: {first_line(error)}") from error
    if errors := [one for one in values if isinstance(one, Exception)]:
        raise errors[0]
    SHARING.set(True)
    return values


def _store() -> Any:
    return dist.group.WORLD.get_group_store()  # type: ignore[union-attr]


def shared_out(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`work(item)` for each item, in their order. The processes take turns, and a call inside `work` is not shared.

    Every process runs the whole command and gets all the results, so a caller does not depend on their number.
    """
    if not SHARING.get():
        return [work(item) for item in items]
    rank, size, own, count = dist.get_rank(), dist.get_world_size(), [], 0
    SHARING.set(False)
    try:
        for count, item in enumerate(items, 1):
            if (count - 1) % size == rank and not _store().check([FAILED]):
                own.append(work(item))
    finally:
        SHARING.set(True)
    counts, parts = zip(*exchange((count, own)), strict=True)
    require(len(set(counts)) == 1, "The processes do not have the same work. Give every node the same files and cores.")
    return [parts[place % size][place // size] for place in range(count)]
