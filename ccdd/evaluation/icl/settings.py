"""What the task and the callback share. configs/task/icl.yaml says what they mean."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from ccdd.common.errors import require
from ccdd.data.sources.rows import TableOptions

Experiment = Literal["shots", "abstract", "flip", "position", "direction"]
DataSet = Literal["ag_news", "sst2", "rotten_tomatoes", "mrpc", "rte", "qnli", "wnli", "words", "own"]


@dataclass(frozen=True, kw_only=True)
class IclSettings(TableOptions):
    """The defaults are the callback's, as in configs/train.yaml. The task's config gives every option a value."""

    experiments: Annotated[list[Experiment], Field(min_length=1)] = field(
        default_factory=lambda: ["abstract", "flip", "position", "direction"]
    )
    limit: PositiveInt | None = 32
    shots: Annotated[list[NonNegativeInt], Field(min_length=1)] = field(default_factory=lambda: [8])
    examples: Annotated[int, Field(ge=2)] = 32
    points: PositiveInt = 4
    seeds: PositiveInt = 1
    datasets: list[DataSet] | None = None
    binary: DataSet | None = None
    folder: str | None = None
    file: str | None = None
    text_columns: list[str | int] | str | int = "text"
    label_column: str | int = "label"
    labels: list[str | int] | None = None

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
    """The callback's options."""

    every: PositiveInt | None = None
