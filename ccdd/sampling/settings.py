"""How to sample. docs/sampling.md describes each setting."""

import math
from dataclasses import dataclass
from typing import Literal

from ccdd.common.errors import require
from ccdd.diffusion.settings import Solver

Reveal = Literal[
    "ancestral", "even", "random", "confidence", "margin", "entropy", "block", "remask",
    "llada", "dream", "dream_confidence", "dream_margin", "dream_random",
]  # fmt: skip


@dataclass(frozen=True)
class Sampler:
    steps: int = 32
    guidance: float = 1.0
    solver: Solver = "ddpm"
    reveal: Reveal = "ancestral"
    time_grid: Literal["uniform", "cosine", "tokens"] | float = "uniform"
    start_time: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    eos_penalty: float = 0.0
    block_size: int = 16
    remask_rate: float = 0.05
    corrections: int = 0

    def __post_init__(self) -> None:
        limits = {
            "steps": (self.steps >= 1, "at least 1"),
            "guidance": (math.isfinite(self.guidance), "a finite number"),
            "time_grid": (isinstance(self.time_grid, str) or self.time_grid > 0, "a name, or a power above 0"),
            "start_time": (0 < self.start_time <= 1, "above 0 and at most 1"),
            "temperature": (0 <= self.temperature < math.inf, "0 (greedy) or more"),
            "top_k": (self.top_k >= 0, "0 (off) or more"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "min_p": (0 <= self.min_p <= 1, "from 0 to 1"),
            "eos_penalty": (self.eos_penalty > -math.inf, "a number"),
            "block_size": (self.block_size >= 1, "at least 1"),
            "remask_rate": (0 <= self.remask_rate <= 1, "from 0 to 1"),
            "corrections": (self.corrections >= 0, "0 or more"),
        }
        for name, (holds, wanted) in limits.items():
            require(holds, f"{name} is {getattr(self, name)}. It must be {wanted}.")
