"""What a run starts from: the weights of a model that it fine-tunes, or the tokens' frequencies."""

import logging
from typing import Any

import torch
from torch import Tensor

from ccdd.backbones.base import Backbone
from ccdd.backbones.latent_evidence import EvidenceHead
from ccdd.common.errors import require
from ccdd.encoders.base import LookupEncoder
from ccdd.encoders.contextual import READ_TOKENS
from ccdd.formats.checkpoint import locate
from ccdd.formats.loading import OPENERS, open_model
from ccdd.formats.outside import open_as_base
from ccdd.models.huggingface.backbone import TransformersBackbone
from ccdd.models.location import Loading
from ccdd.models.model import Model
from ccdd.models.spec import ModelSpec
from ccdd.modules.base import DiffusionModule
from ccdd.modules.data import TextDataModule

log = logging.getLogger(__name__)
UNIGRAM_TOKENS = 2**18  # counted for the head's first bias
CALIBRATION_TOKENS = 2**17
OPTIONAL = ("reader.", "memory_gain", "head.table", "head.residual", "head.log_unigram", "head.amplitudes")
LORA_RATE, FULL_RATE = 3e-4, 3e-5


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


def open_parent(asked: dict[str, Any]) -> Model:
    """The model to fine-tune. An outside one is given the options that a run takes over, as from a checkpoint."""
    location, name = locate(str(asked["checkpoint"])), asked["model"]["name"]
    if location.kind in OPENERS:
        parent = open_model(location, Loading(torch.device("cpu"), precision="bf16-mixed"))  # a base stays as stored
        require(not parent.spec.is_outside, f"{location.name} can be sampled and evaluated here, but not trained.")
        return parent
    require(name in ("mdlm", "mdit", "ar"), f"A transformers model cannot become model={name}. Use mdlm, mdit or ar.")
    parent = open_as_base(location, causal=name == "ar")
    shape = parent.spec.architecture
    parent.config = {
        "model": {"name": "ar" if name == "ar" else "mdlm", "dropout": 0.0, "learned_positions": False},
        "size": {"name": "pretrained", "width": shape.width, "depth": shape.depth, "heads": shape.heads},
        "tokenizer": {"name": None},
        "layers": "dit",
        "loss": {"token_weight": "bound"},
        "optimizer": {"name": "adamw", "lr": LORA_RATE if asked["lora"]["rank"] else FULL_RATE},
    }
    return parent


def _start_on_base(network: TransformersBackbone, parent: Model) -> None:
    """What the parent lacks stays at zero: new adapters, or a new latent path."""
    earlier = parent.spec.architecture.base
    thawed = earlier is not None and earlier.frozen and not network.base.frozen  # a merged export, trained whole
    if parent.spec.is_outside or thawed:
        network.start()
    network.load_state_dict(network.state_dict() | parent.network.state_dict())
    network.check()
    if not parent.spec.is_joint:
        network.measure_embedding()


def _start_from(backbone: Backbone, parent: Model) -> None:
    state = parent.network.state_dict()
    if backbone.latent_dim and not parent.spec.is_joint:
        state = _with_latent_path(backbone, state)
        log.info("The latent's weights are new. They start with no effect on the tokens.")
    elif parent.spec.is_joint and parent.spec.encoder is None:
        log.warning(f"The targets of {parent.path} cannot be made again, so it will learn those of `encoder`.")
    own = backbone.state_dict()  # either may have weights for jumps or a memory, which the other lacks
    backbone.load_state_dict(
        {key: state.get(key, value) if key.startswith(OPTIONAL) else state[key] for key, value in own.items()}
    )


def first_weights(
    module: DiffusionModule, data: TextDataModule, earlier: ModelSpec | None, parent: Model | None, device: torch.device
) -> None:
    """`earlier` is the parent's spec, or that of a run that resumes, whose weights Lightning will load."""
    network, encoder = module.denoiser, module.encoder
    if parent is not None:
        log.info(f"Fine-tuning the {parent.weights} weights of {parent.path}.")
        module.method.load_state_dict(parent.spec.method.state_dict(), strict=False)
        if isinstance(network, TransformersBackbone):
            _start_on_base(network, parent)
        else:
            _start_from(network, parent)
    elif earlier is None and module.spec.architecture.modern:
        batch = data.sample_tokens(UNIGRAM_TOKENS)
        network.head.start_at_unigram(batch.tokens[batch.scored])
    if isinstance(network.head, EvidenceHead) and encoder is not None and not (earlier and earlier.architecture.jumps):
        batch = data.sample_tokens(CALIBRATION_TOKENS)
        encoder.to(device)
        parts = batch.to(device).split(max(1, READ_TOKENS // data.seq_len))
        latents = torch.cat([encoder(part.tokens, part.attention_mask)[part.scored].cpu() for part in parts])
        table = encoder.table.cpu() if isinstance(encoder, LookupEncoder) else None
        network.head.calibrate(batch.tokens[batch.scored], latents, table)
