"""Makes an encoder for a new run, or brings back a checkpoint's."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ccdd.common.errors import require
from ccdd.common.locks import file_lock
from ccdd.common.storage import atomic_write, fingerprint
from ccdd.data.batch import Batch
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.encoders.base import Encoder, LookupEncoder
from ccdd.encoders.contextual import ContextualEncoder
from ccdd.encoders.projection import Projection, principal_components
from ccdd.encoders.settings import EncoderSettings

FITTING_TOKENS = 32_768
READ_TOKENS = 4096  # in one encoder pass while fitting


def build_encoder(
    settings: EncoderSettings,
    tokenizer: Tokenizer,
    sample: Callable[[int], Batch],
    seq_len: int,
    cache: Path,
    device: torch.device,
) -> Encoder:
    """`sample(rows)` gives training text for the projection, which is fitted once and shared by all ranks."""
    if settings.name is None:
        return LookupEncoder.random(tokenizer.vocab_size, settings.dim)
    encoder = ContextualEncoder(settings.name, settings.revision, settings.layer, settings.dim, tokenizer)
    if settings.projection == "truncate":
        return encoder
    batch = sample(max(1, FITTING_TOKENS // seq_len))
    path = cache / "projections" / f"{fingerprint(encoder.key, settings.projection, batch.tokens.tolist())}.v1.pt"
    path.parent.mkdir(parents=True, exist_ok=True)
    with file_lock(path.with_suffix(".lock")):
        if not _is_intact(path):
            encoder.to(device)
            parts = batch.to(device).split(max(1, READ_TOKENS // seq_len))
            states = torch.cat([encoder.states(part.tokens, part.attention_mask)[part.real] for part in parts])
            with atomic_write(path) as file:
                torch.save(list(principal_components(states, settings.dim, settings.projection == "whiten")), file)
    encoder.projection = Projection(*torch.load(path, weights_only=True))
    return encoder


def _is_intact(path: Path) -> bool:
    """torch writes a zip file with checksums, but does not verify them."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # damage can surface as almost any error of the zip reader
        return False


def restore_encoder(state: dict[str, Any], tokenizer: Tokenizer, name: str | None = None) -> Encoder:
    """`name` says where the same encoder can be found now."""
    if state["name"] is None:
        return LookupEncoder(state["table"])
    name = name or state["name"]
    revision = state["revision"] if name == state["name"] else None
    if state["weights"] is None:  # an imported model, which recorded no hash and cut its targets short
        return ContextualEncoder(name, revision, state["layer"], state["dim"], tokenizer)
    encoder = ContextualEncoder(name, revision, state["layer"], state["matrix"].shape[1], tokenizer)
    require(
        encoder.weights == state["weights"],
        f"The encoder {name!r} has other weights than the one this checkpoint was trained with "
        f"({state['name']}, revision {state['revision']}). Point encoder.name at a copy of the original.",
    )
    encoder.projection = Projection(state["mean"], state["matrix"])
    return encoder
