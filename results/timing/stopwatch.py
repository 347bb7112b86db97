"""`python -m results.timing.stopwatch REPORT CODE...` runs each piece of code in turn, and writes what each cost.

It finds the time in the network by looking at the call stack every few milliseconds. So it imports nothing that the
code does not, and the code runs unchanged. It needs Linux.
"""

import json
import signal
import sys
import time
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

INTERVAL = 0.004  # seconds of CPU time between two looks
# Parts of "file:function". The networks and their heads, a backward pass, and an optimizer's step.
ARITHMETIC = ("ccdd/backbones/", "torch/autograd/graph.py:_engine_run_backward", "torch/optim/optimizer.py:wrapper")
SETTING_UP = ("<frozen importlib", ":__init__")


def in_network(frame: FrameType | None) -> bool:
    """Lightning calls the training step from inside the optimizer's step, so the search ends at Lightning."""
    found = False
    for caller, _ in traceback.walk_stack(frame):
        place = f"{caller.f_code.co_filename}:{caller.f_code.co_name}"
        if any(part in place for part in SETTING_UP):
            return False
        if "/lightning/pytorch/" in place:
            break
        found = found or any(part in place for part in ARITHMETIC)
    return found


def measure(code: str, names: dict[str, Any]) -> dict[str, float]:
    """Python handles a signal only once a kernel has returned, so a look stands for all the time since the last."""
    network, last, start = 0.0, time.thread_time(), time.perf_counter()

    def look(_: int, frame: FrameType | None) -> None:
        nonlocal network, last
        elapsed, last = (now := time.thread_time()) - last, now
        network += elapsed * in_network(frame)

    signal.signal(signal.SIGPROF, look)
    signal.setitimer(signal.ITIMER_PROF, INTERVAL, INTERVAL)
    try:
        exec(code, names)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    # getrusage would count the memory of the process that started this one.
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return {"seconds": time.perf_counter() - start, "network_seconds": network, "peak_mib": peak / 1024}


if __name__ == "__main__":
    shared: dict[str, Any] = {}
    Path(sys.argv[1]).write_text(json.dumps([measure(code, shared) for code in sys.argv[2:]]))
