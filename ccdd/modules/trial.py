"""Modules with random weights, on random tokens: for timing a step, and for comparing two ways to compute it."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ccdd.data.batch import Batch
from ccdd.encoders.base import LookupEncoder
from ccdd.models.spec import ModelSpec
from ccdd.modules.base import DiffusionModule
from ccdd.modules.settings import Recipe


def untrained_module(spec: ModelSpec, recipe: Recipe, device: torch.device) -> DiffusionModule:
    shape = spec.architecture
    encoder = LookupEncoder.random(shape.vocab_size, shape.latent_dim) if shape.latent_dim else None
    if encoder is not None:
        encoder.to(device)
    module = DiffusionModule(spec, encoder, recipe, {})
    if shape.base is not None and not shape.base.frozen:  # it is built unfilled, to have its weights loaded
        for weight in module.denoiser.parameters():
            nn.init.normal_(weight, std=0.02)
    return module.to(device)


def random_batch(module: DiffusionModule, step: int = 0) -> Batch:
    """On the module's device, as training would bring it there."""
    tokenizer, rows, random = module.spec.tokenizer, module.recipe.batch_size, torch.Generator().manual_seed(step)
    tokens = torch.randint(tokenizer.vocab_size - 1, (rows, module.spec.seq_len), generator=random)
    real, index = torch.ones_like(tokens, dtype=torch.bool), torch.arange(rows)
    batch = Batch(tokens + (tokens >= tokenizer.mask_id), real, real, index, index, padded=False, step=step)
    batch = replace(batch, step_scored=tokens.numel(), step_real=tokens.numel())
    if module.device.type == "cuda":
        return batch.pin_memory().to(module.device, non_blocking=True)
    return batch


def backpropagate(module: DiffusionModule, batch: Batch, bf16: bool) -> tuple[Tensor, int]:
    """One forward and backward pass. Returns the loss, and the positions that needed the head."""
    with torch.autocast(module.device.type, torch.bfloat16, enabled=bf16):
        losses = module.losses(batch)
        loss = losses.total(batch.step_scored, batch.step_real)
    loss.backward()
    return loss.detach(), losses.head_rows
