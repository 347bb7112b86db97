"""How positions mix in a block model: a noisy block sees itself, and the clean tokens of the blocks before it.

Clean tokens pass through the network at time 0, without a latent, and see their own block and the earlier ones. Their
keys and values therefore never change, and can be cached. To score all blocks in one pass, the batch is doubled: its
first half is the clean copy, and its second half the noisy one.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ccdd.backbones.kernels import attend
from ccdd.diffusion.denoiser import Cache, Denoised, Inputs, Routing

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]  # (query, key, value, mask) → like the query
TILE = 256  # positions that attend at once in training. They skip the keys of later tiles, and of other noisy ones


class BlockPattern(NamedTuple):
    """The positions of one pass. They start at a block's edge, after those that the cache holds."""

    block_length: int
    length: int
    doubled: bool  # the first half of the batch is the clean copy of the second
    real: Tensor | None  # [B, L] bool: false at batch padding
    cache: Cache | None
    lead: int = 0  # start tokens, which stand before the first block and count in `length`
    causal: bool = False  # a clean token sees no later one, even in its own block

    @classmethod
    def of(cls, inputs: Inputs, block_length: int) -> "BlockPattern":
        return cls(block_length, inputs.tokens.shape[1], inputs.clean is not None, inputs.attention_mask, inputs.cache)

    def _places(self, device: torch.device) -> Tensor:
        return torch.arange(-self.lead, self.length - self.lead, device=device)

    def attend(
        self,
        layer: object,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kernel: Kernel = attend,
        window: int | None = None,
    ) -> Tensor:
        """Each is [B, heads, streams × L, head size]. In one stream, a query may see only keys nearer than `window`."""
        streams, count = query.shape[2] // self.length, key.shape[2]
        if self.cache is not None:
            key, value = self.cache.extended(layer, key, value)
        noisy = self.cache is not None and self.cache.rows is not None
        if noisy and self.length <= self.block_length and self.real is None and not (self.lead or window):
            return kernel(query, key, value, None)
        place = self._places(query.device).repeat(streams)
        block, behind = place.where(place < 0, place // self.block_length), place[:, None] - place
        earlier, own = (block[:, None] > block)[None, None], (block[:, None] == block)[None, None]
        if self.real is not None:  # padding comes last, so no real position has any in an earlier block
            real = self.real[: len(query) // (1 + self.doubled)].repeat(1, streams)
            own = own & (real[:, None, None] | (behind == 0))
        if window:
            earlier, own = earlier & (behind < window), own & (behind.abs() < window)
        mask = earlier | (own & (behind >= 0) if self.causal and not noisy else own)
        if self.doubled:
            return self._in_tiles(kernel, query, key, value, mask, earlier.expand_as(own), own)
        stored = key.shape[2] - count
        mask = F.pad(mask, (stored, 0), value=True)
        if window:
            mask = mask.triu(stored - window + 1)
        return kernel(query, key, value, mask)

    def _in_tiles(
        self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, clean: Tensor, earlier: Tensor, own: Tensor
    ) -> Tensor:
        """The clean copy has the mask `clean`. The noisy one sees `earlier` in the clean copy, and `own` in itself."""
        size, mixed = max(1, TILE // self.block_length) * self.block_length, []
        queries, keys, values = query.chunk(2), key.chunk(2), value.chunk(2)

        def cut(tensor: Tensor, span: tuple[int, int], dim: int = 2) -> Tensor:
            streams = tensor.unflatten(dim, (-1, self.length))
            return streams.narrow(dim + 1, span[0], span[1] - span[0]).flatten(dim, dim + 1)

        for tile in pairwise([0, *range(self.lead + size, self.length, size), self.length]):
            past = 0, tile[1]
            seen = cut(keys[0], past), cut(values[0], past)
            both = (torch.cat([first, cut(pair[1], tile)], 2) for first, pair in zip(seen, (keys, values), strict=True))
            mask = torch.cat([cut(cut(earlier, tile), past, 3), cut(cut(own, tile), tile, 3)], 3)
            of_clean = kernel(cut(queries[0], tile), *seen, cut(cut(clean, tile), past, 3))
            of_noisy = kernel(cut(queries[1], tile), next(both), next(both), mask)
            mixed.append(torch.cat([of_clean, of_noisy]).unflatten(2, (-1, tile[1] - tile[0])))
        return torch.cat(mixed, 3).flatten(2, 3)

    def neighbours(self, layer: object, states: Tensor, reach: int) -> Iterator[Tensor]:
        """What stands `-reach` to `reach` places from each of `states` [B, ..., L, D]. A later block reads as 0."""
        window = F.pad(states, (0, 0, reach, reach))
        if self.cache is not None:
            if layer in self.cache.recent:
                window[..., :reach, :] = self.cache.recent[layer]
            self.cache.recent[layer] = window[..., self.length : self.length + reach, :]
        place = self._places(states.device)[:, None] % self.block_length
        for offset in range(-reach, reach + 1):
            near = window[..., reach + offset : reach + offset + self.length, :]
            if offset > 0:
                near = near * (place + offset < self.block_length)
            elif offset < 0 and self.doubled:
                copies = near.unflatten(0, (2, -1))
                near = copies.where(place + offset >= 0, copies[:1]).flatten(0, 1)
            yield near


def doubled(inputs: Inputs) -> Inputs:
    """The clean copy, and then the noisy one. Zeros are time 0, and a dropped latent."""
    assert inputs.clean is not None and inputs.cache is None
    given = {name: value for name, value in inputs._asdict().items() if isinstance(value, Tensor) and name != "clean"}
    clean = {"tokens": inputs.clean, "attention_mask": inputs.attention_mask}
    both = {name: torch.cat([clean.get(name, torch.zeros_like(value)), value]) for name, value in given.items()}  # type: ignore[list-item]
    return inputs._replace(**both)  # type: ignore[arg-type]


def noisy_half(output: Denoised) -> Denoised:
    """The router's figures are the mean of both copies, since both pass through it."""
    rows, routing = len(output.hidden) // 2, output.routing
    streams = (output.states or {}).items()
    return output._replace(
        hidden=output.hidden[rows:],
        latents=None if output.latents is None else output.latents[rows:],
        states={name: {layer: state[rows:] for layer, state in states.items()} for name, states in streams},
        routing=routing and Routing(routing.imbalance.view(2, rows).mean(0), routing.load / 2),
    )
