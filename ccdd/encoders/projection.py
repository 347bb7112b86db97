"""The fixed linear map from an encoder's width down to the latent's."""

from typing import NamedTuple

import torch
from torch import Tensor

from ccdd.common.errors import require


class Projection(NamedTuple):
    mean: Tensor  # [width]
    matrix: Tensor  # [width, dim]

    def __call__(self, states: Tensor) -> Tensor:
        return (states - self.mean) @ self.matrix


def truncation(width: int, dim: int) -> Projection:
    """The first dimensions, for encoders that were trained to be cut short, as Qwen3-Embedding was."""
    return Projection(torch.zeros(width), torch.eye(width, dim))


def principal_components(states: Tensor, dim: int, whiten: bool) -> Projection:
    """Fitted on states [N, width]. Whitening gives each component the same variance."""
    require(
        len(states) > dim,
        f"{len(states)} tokens are too few to fit {dim} principal components. Add text, or lower encoder.dim.",
    )
    states = states.double().cpu()
    variances, directions = torch.linalg.eigh(states.T.cov())
    variances, directions = variances.flip(0)[:dim], directions.flip(1)[:, :dim]
    directions = directions * directions.gather(0, directions.abs().argmax(0, keepdim=True)).sign()
    if whiten:  # the floor keeps a direction that holds only rounding error from being blown up
        directions = directions * variances.clamp(min=1e-6 * variances[0]).rsqrt()
    return Projection(states.mean(0).float(), directions.float().contiguous())
