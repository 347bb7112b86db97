"""A run's first weights: those of the model that it fine-tunes, or a head that knows the tokens' frequencies."""

import logging

import torch
from torch import Tensor

from ccdd.backbones.base import Backbone
from ccdd.data.module import TextDataModule
from ccdd.models.model import LanguageModel

log = logging.getLogger(__name__)
UNIGRAM_TOKENS = 2**18  # counted for the head's first bias


def _with_latent_path(joint: Backbone, tokens_only: dict[str, Tensor]) -> dict[str, Tensor]:
    """Weights under which the joint model predicts the tokens exactly as the other does, whatever its latent."""
    state, two_streams = joint.state_dict(), joint.architecture.kind == "mmdit"
    for key, value in tokens_only.items():
        if two_streams and key.startswith("blocks."):  # a stage's token stream holds two blocks
            _, number, rest = key.split(".", 2)
            key = f"blocks.{int(number) // 2}.tokens.{('joint', 'plain')[int(number) % 2]}.{rest}"
        state[key] = value
    # MMDiT's cross-attention starts behind closed gates. MDiT adds its latent, and the positions a second time.
    silenced = ("latent_clock.mlp.2.",) if two_streams else ("latent_clock.mlp.2.", "latent_in.")
    if "positions" in state and not two_streams:
        state["positions"] = state["positions"] / 2
    return {key: torch.zeros_like(value) if key.startswith(silenced) else value for key, value in state.items()}


def start_from(backbone: Backbone, parent: LanguageModel) -> None:
    state = parent.opened.denoiser.state_dict()
    log.info(f"Fine-tuning the {parent.weights} weights of {parent.path}.")
    if backbone.latent_dim and not parent.spec.is_joint:
        state = _with_latent_path(backbone, state)
        log.info("The latent's weights are new. They start with no effect on the tokens.")
    elif parent.spec.is_joint and parent.spec.encoder is None:
        log.warning(f"The targets of {parent.path} cannot be made again, so it will learn those of `encoder`.")
    backbone.load_state_dict(state)


def start_at_unigram(backbone: Backbone, data: TextDataModule) -> None:
    rows = max(1, UNIGRAM_TOKENS // data.seq_len)
    batch = data.sample_batch(rows if data.train is None else min(rows, len(data.train)))
    backbone.head.start_at_unigram(batch.tokens[batch.scored])
