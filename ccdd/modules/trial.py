"""A job's training step with random weights on random tokens: to rehearse it, to count or time it, and to check it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccdd.backbones.verify import perturb
from ccdd.data.store import Batch
from ccdd.diffusion.denoiser import Criterion, Denoised, Inputs
from ccdd.encoders.base import LookupEncoder
from ccdd.models.huggingface.backbone import TransformersBackbone
from ccdd.models.networks import Network
from ccdd.models.spec import ModelSpec
from ccdd.modules.base import DiffusionModule
from ccdd.modules.settings import Recipe

CPU = torch.device("cpu")


class Dense(nn.Module):
    """Its backbone's function, computed the plain way: `hidden` is every position's logits, and it is its own head."""

    def __init__(self, backbone: Any) -> None:
        """A `Backbone`, or a transformers model that was adapted to act as one."""
        super().__init__()
        self.backbone, self.jumps, self.loops = backbone, backbone.jumps, backbone.loops
        self.latent_dim, self.self_conditioning = backbone.latent_dim, backbone.self_conditioning

    @property
    def head(self) -> "Dense":
        return self

    def forward(self, inputs: Inputs) -> Denoised:
        output, head = self.backbone(inputs), self.backbone.head
        return output._replace(hidden=F.linear(output.hidden, head.matrix(), head.bias))

    def _allowed(self, logits: Tensor) -> Tensor:
        return logits.float().masked_fill(self.backbone.head.banned, -torch.inf)

    def logits(self, hidden: Tensor, rounded: bool = False) -> Iterator[tuple[slice, Tensor]]:
        if len(hidden):
            yield slice(0, len(hidden)), self._allowed(hidden)

    def cross_entropy(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        return (F.cross_entropy(self._allowed(hidden), targets, reduction="none") * weights).sum()

    def weighted_loss(self, hidden: Tensor, criterion: Criterion, weights: Tensor) -> Tensor:
        return (criterion(self._allowed(hidden), slice(None)) * weights).sum()


class Trial:
    """A step is one pass over `recipe.batch_size` rows. It has the plain kernels until the module chooses others."""

    def __init__(
        self, spec: ModelSpec, recipe: Recipe, device: torch.device = CPU, bf16: bool = False, spread: float = 0
    ) -> None:
        """`spread` moves every weight off its initial value, so that every path carries signal."""
        shape, self.bf16 = spec.architecture, bf16
        encoder = LookupEncoder.random(shape.vocab_size, shape.latent_dim) if shape.latent_dim else None
        if encoder is not None:
            encoder.to(device)
        self.module = DiffusionModule(spec, encoder, recipe, {})
        self.network = self.module.denoiser
        if shape.base is not None and not shape.base.frozen:  # it is built unfilled, to have its weights loaded
            for weight in self.network.parameters():
                nn.init.normal_(weight, std=0.02)
        if spread:
            perturb(self.network, spread)
        if (rewards := self.module.rewards) is not None:  # a group of equal rewards would skip its backward passes
            rewards.begin(self.network)
            rewards.judge = lambda prompts, tokens: torch.arange(len(tokens), device=tokens.device).double() % 2
        self.module.to(device)
        if isinstance(self.network, TransformersBackbone):
            self.network.use_precision(bf16)
        self.step = recipe.rewards.critic_head_start  # from which on rewards train the network

    def _batch(self) -> Batch:
        """On the module's device, as training would bring it there."""
        module, random = self.module, torch.Generator().manual_seed(self.step)
        tokenizer, rows = module.spec.tokenizer, module.recipe.batch_size
        tokens = torch.randint(tokenizer.vocab_size - 1, (rows, module.spec.seq_len), generator=random)
        real, index = torch.ones_like(tokens, dtype=torch.bool), torch.arange(rows)
        batch = Batch(tokens + (tokens >= tokenizer.mask_id), real, real, index, index, padded=False, step=self.step)
        batch = replace(batch, step_scored=tokens.numel(), step_real=tokens.numel())
        return batch.pin_memory().to(module.device, non_blocking=True) if module.device.type == "cuda" else batch

    def run(self) -> Tensor:
        """The next step's loss, which is also backpropagated unless gradients are off."""
        batch, self.step = self._batch(), self.step + 1
        with torch.autocast(self.module.device.type, torch.bfloat16, enabled=self.bf16):
            losses = self.module.losses(batch)
            loss = losses.total(batch.step_scored, batch.step_real)
        if loss.requires_grad:
            loss.backward()
        self._passes, self._head_share = losses.passes, losses.head_rows / batch.step_real
        return loss.detach()

    def flops(self, network: Network, tokens: int) -> int:
        """The arithmetic of `network` on so many tokens, in steps like the last one."""
        length = self.module.spec.seq_len
        return network.training_flops(round(self._passes * tokens), length, round(self._head_share * tokens))
