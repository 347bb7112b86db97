"""The options of probing, as a task and as a callback."""

from dataclasses import dataclass
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from ccdd.data.sources.rows import TableOptions

Match = Literal["exact", "contains", "number"]


@dataclass(frozen=True, kw_only=True)
class ProbingSettings(TableOptions):
    """What the task and the callback share. configs/task/probe.yaml says what they mean."""

    benchmark: Literal["puzzles", "json", "gsm8k", "mbpp", "arc", "own"] | None
    file: str | None
    match: Match
    run_code: bool
    limit: PositiveInt | None
    new_tokens: PositiveInt | None
    capture: list[NonNegativeInt] | None
    regions: Literal[1, 2, 4]
    components: PositiveInt
    shuffles: NonNegativeInt

    @property
    def chosen(self) -> str:
        return self.benchmark or ("own" if self.file else "puzzles")


@dataclass(frozen=True, kw_only=True)
class ProbeOptions(ProbingSettings):
    every: PositiveInt | None
