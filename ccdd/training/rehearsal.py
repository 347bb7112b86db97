"""Tries a run's step on a small random copy of its network, before any text is read."""

import logging
from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any, get_args

import torch

from ccdd.backbones.base import Backbone
from ccdd.backbones.verify import verify_attention, verify_padding
from ccdd.common.options import get, within
from ccdd.diffusion.settings import LatentMasking, LatentPath, LatentWeight, TokenNoise, TokenWeight
from ccdd.encoders.settings import TABLES, kind_of
from ccdd.modules.trial import Trial
from ccdd.training.assemble import untrained_spec
from ccdd.training.settings import LoraSettings, TrainSettings

log = logging.getLogger(__name__)
VOCAB_SIZE, TOKENS, LENGTH, DEPTH = 16, 256, 16, 4
# The options from which a method and its network are built.
SECTIONS = (
    *("model", "method", "loss", "schedule", "noise", "p_uniform", "latent_path", "latent_masking"),
    *("p_r", "p_drop", "p_prompt"),
)
WORDS = [word for kind in (TokenNoise, LatentPath, LatentMasking, TokenWeight, LatentWeight) for word in get_args(kind)]


def small(settings: TrainSettings, length: int = LENGTH, width: int = 16, depth: int = 1) -> TrainSettings:
    """The job at a size that takes no time. A plug-in's backbone keeps its width, which its options may divide."""
    size, blocks, group = settings.size, settings.block_length, settings.rewards.group
    size = size if settings.model.backbone else replace(size, width=width, heads=2, cond_dim=width // 2)
    uneven = settings.reward and settings.batch_size % group  # such a batch stays, so that the trial refuses it
    return replace(
        settings,
        size=replace(size, depth=min(depth, size.depth)),
        seq_len=length,
        block_length=blocks if length > LENGTH and length == settings.seq_len else blocks and min(blocks, length // 4),
        batch_size=settings.batch_size if uneven else max(1, TOKENS // length // group) * group,
        lora=LoraSettings(),
    )


def small_trial(settings: TrainSettings, length: int = LENGTH, depth: int = 1) -> Trial:
    settings = small(settings, length, depth=depth)
    return Trial(untrained_spec(settings, VOCAB_SIZE), settings, spread=settings.size.width**-0.5)


def _behaviour(settings: TrainSettings) -> tuple[float, list[float], list[list[int]]]:
    loss, module = (trial := small_trial(settings)).run(), trial.module
    gradients = [float(weight.grad.norm()) for weight in module.parameters() if weight.grad is not None]
    with module.as_model() as model:
        sampler, rows = replace(model.spec.sampler, steps=3, temperature=1.0), module.recipe.batch_size
        samples = model.sample(model.canvases(rows), sampler, 0, rows)
    return loss.item(), gradients, [sample.tokens for sample in samples]


def _other_values(value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    numbers = [0, 1, value * 2, type(value)(value / 2)] if isinstance(value, int | float) else []
    return [other for other in (WORDS if value in WORDS else numbers) if other != value]


def _with(part: Any, key: str, value: Any) -> Any:
    """A copy of a dataclass or a dictionary, with `value` under its dotted `key`."""
    name, _, rest = key.partition(".")
    if isinstance(part, dict):
        return part | {name: _with(part[name], rest, value) if rest else value}
    return replace(part, **{name: _with(getattr(part, name), rest, value) if rest else value})


def is_read(settings: TrainSettings, key: str) -> bool:
    """False if other values are possible, and all give the very same loss, gradient and samples."""
    tried, others = False, _other_values(get(asdict(settings), key))
    behaviour = others and _behaviour(settings)
    for value in others:
        try:
            if _behaviour(_with(settings, key, value)) != behaviour:
                return True
        except Exception:  # the value is our invention, and a plug-in may fail on it in any way
            continue
        tried = True
    return not tried


def _why_unread(settings: TrainSettings, key: str) -> str | None:
    encoded = "latent" in settings.needs and kind_of(settings.encoder.kind, settings.encoder.name) not in TABLES
    if key in ("encoder.layer", "encoder.projection", "encoder.cache") and not encoded:
        return "it needs a model with latents from an encoder.name"
    if within(key, ["rewards"]) and not settings.reward:
        return "it needs a reward"
    if within(key, SECTIONS) and not is_read(settings, key):
        loss = f"reward={settings.reward}" if settings.reward else f"loss.name={settings.loss.name}"
        return f"under model={settings.model.name} and {loss}, any other value gives the same loss and samples"
    return None


def rehearse(settings: TrainSettings, typed: Collection[str], stored_grid: str | None) -> None:
    """Refuses a step that cannot be taken, and warns of the `typed` options that nothing reads."""
    trial = small_trial(settings, depth=DEPTH)
    spec = trial.module.eval().spec
    assert isinstance(trial.network, Backbone)
    verify_attention(trial.network)
    verify_padding(trial.network)
    with torch.no_grad():
        trial.run()
    if "sampler.time_grid" in typed and settings.sampler.time_grid != stored_grid:
        spec.sampler.require_grid_read(spec.method.rule(spec.sampler).pace)
    for key in typed:
        if reason := _why_unread(settings, key):
            log.warning(f"{key} does nothing here: {reason}.")
