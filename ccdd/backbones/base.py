"""What the backbones share: embeddings and clocks before the blocks, and the two outputs after them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ccdd.backbones.architecture import Ability, Architecture, Dispatch
from ccdd.backbones.blocks import BlockPattern, doubled, noisy_half
from ccdd.backbones.experts import Experts
from ccdd.backbones.head import VocabularyHead, aligned
from ccdd.backbones.latent_evidence import EvidenceHead, LatentReader
from ccdd.backbones.layers import MLP_RATIO, AdaptiveNorm, ClockEmbedding, Context, rms_norm, rotary_tables, zero_linear
from ccdd.common.registry import lookup
from ccdd.diffusion.denoiser import Cache, Denoised, Inputs, Routing


class Streams(NamedTuple):
    """The states between two blocks, each [B, L, D]."""

    tokens: Tensor
    latents: Tensor | None = None  # None where one stream carries both
    routing: Routing | None = None


class Backbone(nn.Module, ABC):
    """Implements `ccdd.diffusion.denoiser.Denoiser`. A subclass supplies its block.

    A block maps (states [B, L, D], context) to states. One with other inputs or outputs also needs its own `walk`.
    """

    offers: ClassVar[frozenset[Ability]] = frozenset(
        {"bidirectional", "latent", "no_latent", "clock", "jumps", "memory"}
    )

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.latent_dim, self.self_conditioning = architecture.latent_dim, architecture.self_conditioning
        self.jumps, self.activation_checkpointing = architecture.jumps, False
        self.loops, self.causal = architecture.loops, "causal" in self.offers
        width, cond_dim = architecture.width, architecture.cond_dim

        self.embedding = nn.Embedding(aligned(architecture.vocab_size), width)
        nn.init.uniform_(self.embedding.weight, -(width**-0.5), width**-0.5)
        count = architecture.learned_positions
        self.positions = nn.Parameter(torch.randn(count, width) * (3 * width) ** -0.5) if count else None
        self.token_clock = ClockEmbedding(cond_dim)
        self.blocks = nn.ModuleList(self.make_block() for _ in range(architecture.depth))
        self.token_norm = AdaptiveNorm(architecture, gated=False)
        self.head = (
            EvidenceHead(architecture)
            if self.jumps
            else VocabularyHead(width, architecture.vocab_size, architecture.mask_id)
        )
        if self.latent_dim:
            self.latent_clock = ClockEmbedding(cond_dim)
            self.latent_in = nn.Linear(self.latent_dim * (1 + self.self_conditioning), width)
            with torch.no_grad():  # start at the size of a token's embedding, which it would otherwise drown
                self.latent_in.weight.mul_(width**-0.5)
                self.latent_in.bias.mul_((self.latent_in.in_features / width) ** 0.5)
            self.latent_norm = AdaptiveNorm(architecture, gated=False)
            self.latent_out = zero_linear(width, self.latent_dim)
        if architecture.normed_input:
            self.latent_in_norm = AdaptiveNorm(architecture, gated=False, width=self.latent_dim)
        self.latent_out_norm = (
            nn.LayerNorm(self.latent_dim, bias=False) if architecture.normed_output else nn.Identity()
        )
        self.reader = LatentReader(architecture) if self.jumps else None
        self.memory_gain = nn.Parameter(torch.zeros(width)) if architecture.memory else None

    @abstractmethod
    def make_block(self) -> nn.Module: ...

    def walk(self, tokens: Tensor, latents: Tensor | None, context: Context) -> Iterator[Streams]:
        """The states before the first block, and after each. By default one stream carries tokens and latents."""
        states = tokens if latents is None else tokens + latents
        yield Streams(states)
        for block in self.blocks:
            states = self.run(block, states, context)
            yield Streams(states)

    def block_flops(self, length: int) -> int:
        """Forward floating-point operations of one block, for one token. By default, those of its matrices."""
        return 2 * sum(weight.numel() for weight in self.hidden_matrices()) // len(self.blocks)

    def hidden_matrices(self) -> list[Tensor]:
        """What Muon trains: the blocks' linear layers, except narrow ones such as the clocks' and the routers'."""
        layers = (module for module in self.blocks.modules() if isinstance(module, nn.Linear))
        return [layer.weight for layer in layers if min(layer.weight.shape) >= self.architecture.width]

    def to_embed(self, tokens: Tensor, cache: Cache | None) -> tuple[Tensor, int]:
        """The tokens to embed, and the position of the first."""
        if cache is None or not self.architecture.block_length:
            return tokens, 0
        start, cache.length = cache.length, cache.length + tokens.shape[1]
        return tokens, start

    def attention_flops(self, keys: int) -> int:
        return 8 * self.architecture.width**2 + 4 * keys * self.architecture.width

    def mlp_flops(self) -> int:
        return 4 * MLP_RATIO * self.architecture.width**2

    def training_flops(self, tokens: int, length: int, head_rows: int) -> int:
        """The blocks' and the head's matrix products, forward and backward. Recomputation is not counted."""
        if self.architecture.block_length:  # two copies, of which the noisy one attends to both
            tokens, length = 2 * tokens, 3 * length // 2
        blocks = tokens * len(self.blocks) * self.block_flops(length)
        columns, width = self.head.weight.shape
        width += self.latent_dim * bool(self.jumps)
        return (3 + self.self_conditioning) * blocks + 6 * head_rows * columns * width

    def choose_kernels(self, dispatch: Dispatch, compile: bool, **options: Any) -> None:
        """Choose how the same function is computed. Compiling is in place, so the weights keep their names."""
        for module in self.modules():
            if isinstance(module, Experts):
                module.dispatch = dispatch
        if compile:
            self.head.fuse(**options)
            for block in self.blocks:
                block.compile(**options)

    def run(self, block: nn.Module, *inputs: Any) -> Any:
        if self.activation_checkpointing and torch.is_grad_enabled():
            return checkpoint(block, *inputs, use_reentrant=False)
        return block(*inputs)

    def forward(self, inputs: Inputs) -> Denoised:
        return self._denoise(inputs) if inputs.clean is None else noisy_half(self._denoise(doubled(inputs)))

    def _denoise(self, inputs: Inputs) -> Denoised:
        tokens, start = self.to_embed(inputs.tokens, inputs.cache)
        length = start + tokens.shape[1]
        embedded, condition = self.embedding(tokens), self.token_clock(inputs.token_clock)
        positions = 0 if self.positions is None else self.positions[start:length]
        projected = reading = None
        if self.memory_gain is not None and inputs.memory is not None:
            embedded = torch.addcmul(embedded, rms_norm(inputs.memory), self.memory_gain)
        if self.reader is not None:
            reading = self.reader(inputs, self.latent_clock, self.embedding.weight, self.head)
            embedded = embedded + reading.embedded
        if self.latent_dim:
            condition = condition + (self.latent_clock(inputs.latent_clock) if reading is None else reading.condition)
            given = [inputs.latents, inputs.estimate][: 1 + self.self_conditioning]
            parts = [embedded.new_zeros(*tokens.shape, self.latent_dim) if part is None else part for part in given]
            if self.architecture.silent_start:
                parts[0] = parts[0] * (inputs.latent_clock < 1)[:, None, None]
            if self.architecture.normed_input:
                parts[0] = self.latent_in_norm(parts[0], F.silu(condition))[0]
            projected = self.latent_in(torch.cat(parts, -1)).to(embedded.dtype) + positions
        cos, sin = rotary_tables(length, self.architecture.width // self.architecture.heads, tokens.device)
        context = Context(F.silu(condition), cos[start:], sin[start:], inputs.attention_mask, self.causal, inputs.cache)
        if block_length := self.architecture.block_length:
            context = context._replace(blocks=BlockPattern.of(inputs, block_length))

        states: dict[str, dict[int, Tensor]] = {}
        routings = []
        for layer, streams in enumerate(self.walk(embedded + positions, projected, context)):
            if streams.routing is not None:
                routings.append(streams.routing)
            for name, state in (("tokens", streams.tokens), ("latents", streams.latents)):
                if layer in inputs.layers and state is not None:
                    states.setdefault(name, {})[layer] = state

        predicted = routing = None
        if self.latent_dim:
            source = streams.tokens if streams.latents is None else streams.latents
            predicted = self.latent_out(self.latent_norm(source, context.condition)[0])
            predicted = self.latent_out_norm(predicted.to(embedded.dtype))
        if routings:
            imbalances, loads = zip(*routings, strict=True)
            routing = Routing(torch.stack(imbalances).mean(0), torch.cat(loads))
        hidden = self.token_norm(streams.tokens, context.condition)[0]
        if reading is not None:
            hidden = torch.cat([hidden, reading.evidence], -1)
        return Denoised(hidden, predicted, states, routing, None if self.memory_gain is None else streams.tokens)


def build_backbone(architecture: Architecture) -> Backbone:
    return lookup("backbone", architecture.kind)(architecture)
