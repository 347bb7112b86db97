"""The one interface between a network and training, sampling and likelihood."""

from collections.abc import Callable, Collection, Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ccdd.diffusion.settings import JumpLatents

# (logits [n, V], the rows that they belong to) → a loss for each row [n]
Criterion = Callable[[Tensor, slice], Tensor]
ROUND = 64  # rows of a product with the vocabulary, for a GPU's matrix kernels


def places_of(mask: Tensor, count: int | None) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """The rows and columns at which `mask` [B, L] is true, and a weight of 1 for each.

    Given at least their `count`, it does not wait for the device. That is rounded up with other places, at weight 0.
    """
    flat, length = mask.flatten(), mask.shape[1]
    places = (
        flat.nonzero()[:, 0] if count is None else (~flat).byte().argsort(stable=True)[: -(-count // ROUND) * ROUND]
    )
    return (places // length, places % length), flat[places].float()


@dataclass
class Cache:
    """What a network carries from one call to the next, while it works on the same sequences."""

    length: int = 0  # causal: the positions that it has seen
    attended: dict[object, tuple[Tensor, Tensor]] = field(default_factory=dict)  # causal: each layer's keys and values
    recent: dict[object, Tensor] = field(default_factory=dict)  # causal: each convolution's last inputs
    states: Tensor | None = None  # looped: [B, L, D] after the last loop
    outside: Any = None  # an outside causal model's own cache
    rows: Tensor | None = None  # blocks: it is lent to one pass over a noisy block, of these sequences

    def extended(self, layer: object, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Appends to a layer's keys and values [B, heads, L, head size], and returns all of them."""
        if layer in self.attended:
            earlier = self.attended[layer] if self.rows is None else (part[self.rows] for part in self.attended[layer])
            key, value = (torch.cat(pair, 2) for pair in zip(earlier, (key, value), strict=True))
        if self.rows is None:
            self.attended[layer] = key, value
        return key, value

    def of_rows(self, rows: Tensor) -> "Cache":
        """A block model's cache for some of its sequences. A pass that extends it leaves this one as it is."""
        recent = {layer: inputs[rows] for layer, inputs in self.recent.items()}
        return Cache(self.length, self.attended, recent, rows=rows)

    def repeated(self, rows: int) -> "Cache":
        """A causal cache of one sequence, as the start of `rows` sequences."""
        attended = {
            layer: (keys.expand(rows, -1, -1, -1), values.expand(rows, -1, -1, -1))
            for layer, (keys, values) in self.attended.items()
        }
        recent = {layer: inputs.expand(rows, -1, -1) for layer, inputs in self.recent.items()}
        outside = deepcopy(self.outside)
        if outside is not None:
            outside.batch_repeat_interleave(rows)
        return Cache(self.length, attended, recent, outside=outside)


class Inputs(NamedTuple):
    """All that a network is told in one pass. The fields are its arguments, and later ones will have defaults.

    Example:
        hidden = network(ccdd.Inputs(noisy_tokens, None, t, t, batch.attention_mask)).hidden
    """

    tokens: Tensor  # [B, L]
    latents: Tensor | None  # [B, L, d]; None drops them, which is the same as zeros
    token_clock: Tensor  # [B]: m(t)
    latent_clock: Tensor  # [B]: t
    attention_mask: Tensor | None = None  # [B, L]: false at batch padding
    estimate: Tensor | None = None  # [B, L, d]: an earlier ẑ_0, for self-conditioning; None is zeros
    layers: Collection[int] = ()  # whose states to return
    cache: Cache | None = None  # updated in place. A block model is given only the positions that follow it.
    clean: Tensor | None = None  # [B, L]: what a block model sees of earlier blocks; None is `tokens`
    jump_clock: Tensor | None = None  # [B]: the time that the latent jumps to; None is its own
    memory: Tensor | None = None  # [B, L, D]: the last pass's `Denoised.memory`; None is zeros
    latent_count: int | None = None  # under jumps: at most so many positions have a latent, if that is known

    def rows(self, rows: Tensor) -> "Inputs":
        """Of some rows alone."""
        parts: dict[str, Any] = {name: x[rows] for name, x in self._asdict().items() if isinstance(x, Tensor)}
        return self._replace(**parts)


class Routing(NamedTuple):
    imbalance: Tensor  # [B]: the router's auxiliary loss for each sequence; 1 when it is balanced
    load: Tensor  # [blocks, experts]: positions sent to each expert


class Denoised(NamedTuple):
    hidden: Tensor  # [B, L, D]: the head's input
    latents: Tensor | None = None  # [B, L, d]: the predicted z_0
    states: dict[str, dict[int, Tensor]] | None = None  # stream → layer → [B, L, D]; layer 0 is the embedding
    routing: Routing | None = None
    memory: Tensor | None = None  # [B, L, D]: for the next pass, if the network keeps any


class Head(Protocol):
    """Applied to `hidden` [N, D] a chunk of rows at a time, so that N × V is never built. A joint model's is linear."""

    def logits(self, hidden: Tensor, rounded: bool = False) -> Iterator[tuple[slice, Tensor]]:
        """Chunks of logits, with their rows. The mask id has logit −∞, or no column.

        They are float32, unless `rounded` allows the precision of the network.
        """


class TrainableHead(Head, Protocol):
    def cross_entropy(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Σ weights · cross-entropy, differentiable."""

    def weighted_loss(self, hidden: Tensor, criterion: Criterion, weights: Tensor) -> Tensor:
        """Σ weights · criterion, differentiable."""


class Denoiser(Protocol):
    latent_dim: int  # 0 for a model of tokens alone
    self_conditioning: bool

    @property
    def head(self) -> Head: ...

    def __call__(self, inputs: Inputs) -> Denoised: ...


class Trainable(Denoiser, Protocol):
    loops: int  # runs of its blocks in a call without a cache

    @property
    def head(self) -> TrainableHead: ...

    @property
    def jumps(self) -> JumpLatents | None: ...


def summed(
    head: Head,
    hidden: Tensor,
    where: Tensor,
    criterion: Callable[..., Tensor],
    *columns: Tensor,
    weights: Tensor | None = None,
) -> Tensor:
    """[B] float64: criterion(logits, *columns), summed over `where`. `hidden` is [B, L, D], and the rest are [B, L]."""
    places = where.nonzero(as_tuple=True)
    picked, values = [column[places] for column in columns], hidden.new_zeros(len(places[0]), dtype=torch.float64)
    for rows, logits in head.logits(hidden[places]):
        values[rows] = criterion(logits, *(column[rows] for column in picked)).double()
    values = values if weights is None else values * weights[places]
    return values.new_zeros(where.shape).index_put_(places, values).sum(1)


def cross_entropy(logits: Tensor, tokens: Tensor, *_: Tensor) -> Tensor:
    return F.cross_entropy(logits, tokens, reduction="none")
