"""One stream: MDLM's DiT, and MDiT, which adds the projected latent to the token's embedding."""

from collections.abc import Iterator

from torch import Tensor, nn

from ccdd.backbones.architecture import Architecture
from ccdd.backbones.base import Backbone, Streams
from ccdd.backbones.layers import MLP, Attention, Context, Residual
from ccdd.common.registry import register


class Block(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, cond_dim, dropout = architecture.width, architecture.cond_dim, architecture.dropout
        self.attention = Residual(Attention(width, architecture.heads), width, cond_dim, dropout)
        self.mlp = Residual(MLP(width, architecture.tanh_gelu), width, cond_dim, dropout)

    def forward(self, states: Tensor, context: Context) -> Tensor:
        return self.mlp(self.attention(states, context), context)


@register("backbone", "dit")
class DiT(Backbone):
    def make_block(self) -> nn.Module:
        return Block(self.architecture)

    def walk(self, tokens: Tensor, latents: Tensor | None, context: Context) -> Iterator[Streams]:
        states = tokens if latents is None else tokens + latents
        yield Streams(states)
        for block in self.blocks:
            states = self.run(block, states, context)
            yield Streams(states)

    def block_flops(self, length: int) -> int:
        return self.attention_flops(length) + self.mlp_flops()
