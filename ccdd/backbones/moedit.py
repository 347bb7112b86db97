"""MoEDiT: both streams in one sequence of 2L positions, with shared attention and routed MLP experts."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ccdd.backbones.architecture import Architecture
from ccdd.backbones.base import Backbone, Streams
from ccdd.backbones.layers import MLP, AdaptiveNorm, Attention, Context, add_branch
from ccdd.diffusion.denoiser import Routing


class Experts(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, count = architecture.width, architecture.experts
        self.active, self.renormalised = architecture.active_experts, architecture.renormalised_routing
        self.router = nn.Linear(width, count, bias=False)
        self.experts = nn.ModuleList(MLP(width, architecture.tanh_gelu) for _ in range(count))

    def forward(self, states: Tensor, real: Tensor | None) -> tuple[Tensor, Routing]:
        with torch.autocast(states.device.type, enabled=False):
            shares = self.router(states.to(self.router.weight.dtype)).softmax(-1)  # [B, L, E]
        # An expert's weight is its probability as it stands. Renormalised over a single expert it would always be
        # 1, and the router would get no gradient.
        weights, choices = shares.topk(self.active, -1)
        if self.renormalised:
            weights = weights / weights.sum(-1, keepdim=True)
        if self.active == len(self.experts):
            outputs = torch.stack([expert(states) for expert in self.experts], -2)
            mixed = (outputs * shares[..., None]).sum(-2)
        else:
            mixed = (self._dispatch(states, choices) * weights[..., None]).sum(-2)
        return mixed, self._routing(shares, choices, real)

    def _dispatch(self, states: Tensor, choices: Tensor) -> Tensor:
        """[B, L, active, D]: each position through the experts that it chose."""
        order = choices.flatten().argsort(stable=True)
        counts = choices.flatten().bincount(minlength=len(self.experts)).tolist()
        groups = states.flatten(0, 1).index_select(0, order // self.active).split(counts)
        outputs = torch.cat([expert(group) for expert, group in zip(self.experts, groups, strict=True)])
        return outputs.index_select(0, order.argsort()).unflatten(0, choices.shape)

    def _routing(self, shares: Tensor, choices: Tensor, real: Tensor | None) -> Routing:
        """Switch Transformer's balancing loss, for each sequence alone, so that a batch can be split in any way."""
        present = torch.ones_like(shares[..., :1]) if real is None else real[..., None].to(shares.dtype)
        load = (torch.zeros_like(shares).scatter_(-1, choices, 1.0) * present).sum(1)
        positions = present.sum(1).clamp(min=1)
        imbalance = (load / (self.active * positions) * (shares * present).sum(1) / positions).sum(-1)
        return Routing(len(self.experts) * imbalance, load.sum(0, keepdim=True))


class MoEBlock(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, cond_dim = architecture.width, architecture.cond_dim
        self.dropout = architecture.dropout
        self.attention_norm = AdaptiveNorm(width, cond_dim, streams=2)
        self.attention = Attention(width, architecture.heads)
        self.experts_norm = AdaptiveNorm(width, cond_dim, streams=2)
        self.experts = Experts(architecture)

    def forward(self, states: Tensor, context: Context) -> tuple[Tensor, Routing]:
        """States are [B, 2, L, D]; the context covers 2L positions."""
        normed, gate = self.attention_norm(states, context.condition)
        mixed = self.attention(normed.flatten(1, 2), context)
        states = add_branch(states, gate, mixed.view_as(states), self.dropout, self.training)
        normed, gate = self.experts_norm(states, context.condition)
        mixed, routing = self.experts(normed.flatten(1, 2), context.real)
        return add_branch(states, gate, mixed.view_as(states), self.dropout, self.training), routing


class MoEDiT(Backbone):
    def make_block(self) -> nn.Module:
        return MoEBlock(self.architecture)

    def walk(self, tokens: Tensor, latents: Tensor | None, context: Context) -> Iterator[Streams]:
        assert latents is not None
        real = None if context.real is None else context.real.repeat(1, 2)
        context = Context(context.condition, context.cos.repeat(2, 1, 1), context.sin.repeat(2, 1, 1), real)
        states = torch.stack([tokens, latents], 1)
        yield Streams(tokens, latents)
        for block in self.blocks:
            states, routing = self.run(block, states, context)
            yield Streams(states[:, 0], states[:, 1], routing)

    def block_flops(self, length: int) -> int:
        return 2 * (self.attention_flops(2 * length) + self.architecture.active_experts * self.mlp_flops())
