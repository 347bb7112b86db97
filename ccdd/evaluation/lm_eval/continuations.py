"""Whether greedy decoding writes a continuation. A joint model is read without its latent."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ccdd.diffusion.likelihood import summed
from ccdd.diffusion.noise import Noise
from ccdd.diffusion.process import Clean
from ccdd.models.model import Model
from ccdd.models.scoring import Continuation, as_clean, batches_by_length
from ccdd.sampling.blocks import denoise_blocks
from ccdd.sampling.loop import denoise
from ccdd.sampling.settings import Sampler


def _missed(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.argmax(1) != tokens


def _decodes_to(model: Model, clean: Clean) -> Tensor:
    """[B] bool. Diffusion writes its surest token first, and a row is given up at its first wrong one."""
    process, mask_id = model.spec.process, model.spec.tokenizer.mask_id
    if not process.diffuses:
        hidden = process.predict_directly(model.denoiser, clean)[clean.scored]
        return summed(model.denoiser.head, hidden, clean.scored, _missed, clean.tokens) == 0
    masks_only, wrong = process.tokens.masks_only, torch.zeros_like(clean.scored[:, 0])
    reveal = "confidence" if masks_only else "ancestral"
    loop = denoise_blocks if process.block_length else denoise
    sampler = Sampler(
        process.block_length or int(clean.scored.sum(1).max()), 0.0, reveal=reveal, time_grid="tokens", temperature=0.0
    )
    template, noise = clean.tokens.masked_fill(clean.scored, mask_id), Noise(wrong.long(), ("greedy",))
    for step in loop(model.denoiser, process, template, sampler, noise, real=clean.attention_mask, stopped=wrong):
        if masks_only:
            wrong |= ((step.tokens != clean.tokens) & (step.tokens != mask_id)).any(1)
    return (step.tokens == clean.tokens).all(1)


@torch.no_grad()
def is_greedy(model: Model, items: Sequence[Continuation], batch_size: int) -> list[bool]:
    """Whether greedy decoding writes each continuation."""
    flags, groups = [False] * len(items), defaultdict(list)
    for number, item in enumerate(items):  # a batch shares its steps, and so the clock that our networks read
        groups[len(item.wanted) if model.spec.process.diffuses else 0].append(number)
    for numbers in groups.values():
        for places in batches_by_length(items, numbers, batch_size, "Decoding"):
            with model.autocast():
                found = _decodes_to(model, as_clean(model, [items[numbers[place]] for place in places]))
            for place, flag in zip(places, found.tolist(), strict=True):
                flags[numbers[place]] = flag
    return flags
