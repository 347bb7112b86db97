"""One stream: MDLM's DiT, and MDiT, which adds the projected latent to the token's embedding.

The baselines that do not diffuse have the same blocks. Their clocks stand still, so adaLN is a plain gain.
"""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor, nn

from ccdd.backbones.architecture import Architecture
from ccdd.backbones.base import Backbone, Streams
from ccdd.backbones.layers import MLP, Attention, Context, Residual
from ccdd.common.registry import register
from ccdd.diffusion.denoiser import Cache


class Block(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.attention = Residual(Attention(architecture), architecture)
        self.mlp = Residual(MLP(architecture), architecture, convolved=architecture.modern)

    def forward(self, states: Tensor, context: Context) -> Tensor:
        return self.mlp(self.attention(states, context), context)


@register("backbone", "dit")
class DiT(Backbone):
    offers = Backbone.offers | {"blocks"}

    def make_block(self) -> nn.Module:
        return Block(self.architecture)

    def block_flops(self, length: int) -> int:
        return self.attention_flops(length) + self.mlp_flops()


@register("backbone", "ar")
class Autoregressive(DiT):
    """Position i predicts its own token from those before it, as a denoiser's does. The mask id is the start token.

    With a cache, only the positions that it has not yet seen are computed and returned.
    """

    offers = frozenset({"causal", "no_latent"})

    def to_embed(self, tokens: Tensor, cache: Cache | None) -> tuple[Tensor, int]:
        start = 0
        if cache is not None:
            start, cache.length = cache.length, tokens.shape[1]
        return F.pad(tokens[:, :-1], (1, 0), value=self.architecture.mask_id)[:, start:], start


@register("backbone", "looped")
class Looped(DiT):
    """Runs its blocks `loops` times, adding the input again before each. With a cache, a call is one further loop."""

    offers = frozenset({"bidirectional", "no_latent", "loops"})

    def walk(self, tokens: Tensor, latents: Tensor | None, context: Context) -> Iterator[Streams]:
        cache = context.cache
        states = None if cache is None else cache.states
        yield Streams(tokens)
        for _ in range(self.architecture.loops if cache is None else 1):
            states = tokens if states is None else states + tokens
            for block in self.blocks:
                states = self.run(block, states, context)
                yield Streams(states)
        if cache is not None:
            cache.states = states

    def block_flops(self, length: int) -> int:
        return self.architecture.loops * super().block_flops(length)
