"""What every driver shares: the job that it is given, and how its work is timed."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch


def compiled_graphs() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo.counters["stats"]["unique_graphs"] if dynamo else 0


@dataclass(frozen=True)
class Job:
    work: str  # train, sample or generate; or export, which stores the model that our side then samples from
    folder: str  # for the timings and the export
    bf16: bool = False
    batch: int = 1
    length: int = 0
    repeats: int = 3  # the first step after the warm-up still grows the heap, so one alone is too slow
    model: str = ""  # our name for it, or a hub id
    vocab_size: int = 0
    width: int = 0
    depth: int = 0
    heads: int = 0
    steps: int = 0
    guidance: float = 1.0
    prompt: str = ""
    compile: bool = False
    mkl: bool = False  # our side multiplies float32 as the others do, and not through oneDNN

    @classmethod
    def given(cls) -> "Job":
        torch.manual_seed(0)
        return cls(**json.loads(sys.argv[1]))

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float32

    @property
    def precision(self) -> str:
        return "bf16-mixed" if self.bf16 else "32-true"

    def random_batch(self) -> dict[str, torch.Tensor]:
        """The last id is the mask."""
        tokens = torch.randint(self.vocab_size - 1, (self.batch, self.length))
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}

    def time(self, work: Callable[[], object], warm_up: Callable[[], object] | None = None) -> None:
        """Writes each repeat's CPU time, and the last one's peak memory. The warm-up is not counted.

        Nor is any later run that has to compile, as when a dtype changes between two steps.
        """
        (warm_up or work)()
        seconds: list[float] = []
        while len(seconds) < self.repeats:
            Path("/proc/self/clear_refs").write_text("5")
            graphs, start = compiled_graphs(), time.process_time()
            work()
            if compiled_graphs() == graphs:
                seconds.append(time.process_time() - start)
        peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
        Path(self.folder, "timing.json").write_text(json.dumps({"seconds": seconds, "peak_bytes": peak}))
