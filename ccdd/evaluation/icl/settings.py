"""What the task and the callback share. configs/task/icl.yaml says what they mean."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from ccdd.common.errors import require
from ccdd.data.sources.rows import TableOptions

Experiment = Literal["shots", "abstract", "flip", "position", "direction"]
DataSet = Literal["ag_news", "sst2", "rotten_tomatoes", "mrpc", "rte", "qnli", "wnli", "words", "own"]


@dataclass(frozen=True, kw_only=True)
class IclSettings(TableOptions):
    experiments: Annotated[list[Experiment], Field(min_length=1)]
    limit: PositiveInt | None
    shots: Annotated[list[NonNegativeInt], Field(min_length=1)]
    examples: Annotated[int, Field(ge=2)]
    points: PositiveInt
    seeds: PositiveInt
    datasets: list[DataSet] | None
    binary: DataSet | None
    folder: str | None
    file: str | None
    text_columns: list[str | int] | str | int
    label_column: str | int
    labels: list[str | int] | None

    def __post_init__(self) -> None:
        require(self.examples % 2 == 0, f"examples is {self.examples}. The label flip needs an even number.")
        require(self.file or "own" not in [*(self.datasets or []), self.binary], "The data set `own` needs a `file`.")
        require(self.file or self.labels is None, "`labels` renames the labels of your own `file`. Give one.")
        chosen = set(self.experiments)
        in_shots = "shots" in chosen and "own" in (self.datasets or ["own"])
        used = in_shots or (chosen & {"flip", "direction"} and self.binary in (None, "own"))
        require(used or not self.file, "No experiment reads `file`. It serves shots, flip and direction, as `own`.")


@dataclass(frozen=True, kw_only=True)
class IclOptions(IclSettings):
    every: PositiveInt | None
