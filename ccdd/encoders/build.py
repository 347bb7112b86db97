"""Makes an encoder for a new run, or brings back a checkpoint's."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ccdd.common.errors import UserError, require
from ccdd.common.hub import is_commit
from ccdd.common.registry import lookup
from ccdd.data.batch import Batch
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.encoders.base import Encoder, EncoderSetup
from ccdd.encoders.settings import EncoderSettings, kind_of


def build_encoder(
    settings: EncoderSettings,
    tokenizer: Tokenizer,
    sample: Callable[[int], Batch],
    seq_len: int,
    cache: Path,
    device: torch.device,
) -> Encoder:
    """`sample(rows)` gives training text, for an encoder that fits something to it."""
    kind = kind_of(settings.kind, settings.name)
    encoder = _registered(kind).build(EncoderSetup(settings, tokenizer, sample, seq_len, cache, device))
    encoder.kind = kind
    _require_storable(encoder)
    return encoder


def restore_encoder(
    state: dict[str, Any], tokenizer: Tokenizer, name: str | None = None, revision: str | None = None
) -> Encoder:
    """`state` is an `Encoder.stored()`. `name` and `revision` say where the same encoder can be found now."""
    kind = kind_of(state.get("kind"), state.get("name"))
    if name and name != state.get("name"):
        state = {**state, "name": name, "revision": revision}
    elif is_commit(revision) or (revision and not is_commit(state.get("revision"))):
        state = {**state, "revision": revision}
    encoder = _registered(kind).restore(state, tokenizer)
    encoder.kind = kind
    return encoder


def _registered(kind: str) -> type[Encoder]:
    found = lookup("encoder", kind)
    require(
        isinstance(found, type) and issubclass(found, Encoder),
        f"The encoder {kind!r} is not a subclass of ccdd.Encoder. Derive it from that class.",
    )
    missing = ", ".join(sorted(found.__abstractmethods__))
    require(not missing, f"The encoder {kind!r} lacks these methods of ccdd.Encoder: {missing}. Define them.")
    return found


def _require_storable(encoder: Encoder) -> None:
    """Before training, since a checkpoint that holds any other object could not be opened again."""
    for key, value in encoder.state().items():
        try:
            json.dumps(None if isinstance(value, torch.Tensor) else value)
        except TypeError as error:
            raise UserError(
                f"The state of the encoder {encoder.kind!r} cannot be stored: under {key!r}, {error}.\n"
                "Make each value of state() a tensor, or something that JSON can hold."
            ) from error
