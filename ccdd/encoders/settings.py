"""The `encoder` options."""

from dataclasses import dataclass
from typing import Literal

from ccdd.common.errors import require

ProjectionKind = Literal["truncate", "pca", "whiten"]


@dataclass(frozen=True)
class EncoderSettings:
    name: str | None = None  # a hub id or folder; None is the lookup table
    revision: str | None = None
    layer: int = -1
    dim: int = 32
    projection: ProjectionKind = "pca"
    cache: bool | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        require(self.dim >= 2, f"encoder.dim is {self.dim}. Standardising a latent takes at least 2 dimensions.")
