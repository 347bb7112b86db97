"""What training asks of an encoder, and how one is made for a new run or brought back from a checkpoint."""

import hashlib
import io
import json
from abc import ABC, abstractmethod
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ccdd.common.errors import explained
from ccdd.common.hub import is_commit
from ccdd.common.registry import register, subclass
from ccdd.common.storage import fingerprint
from ccdd.data.caching import remember
from ccdd.data.store import Batch
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.diffusion.clean import in_blocks
from ccdd.encoders.settings import EncoderSettings, kind_of


def standardise(latents: Tensor) -> Tensor:
    """Mean 0 and variance 1 over the last dimension."""
    variance, mean = torch.var_mean(latents, -1, keepdim=True)
    return (latents - mean) * (variance + 1e-6).rsqrt()


def digest(tensors: Iterable[Tensor]) -> str:
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(tensor.detach().float().cpu().contiguous().numpy().data)
    return hashed.hexdigest()[:16]


@dataclass(frozen=True)
class EncoderSetup:
    """What a new run gives to `Encoder.build`."""

    settings: EncoderSettings
    tokenizer: Tokenizer
    sample: Callable[[int], Batch]  # that many training rows, the same on every rank and at every start
    seq_len: int
    cache: Path
    device: torch.device

    def fitted(self, key: Any, fit: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
        """What `fit` gave for this key. It is kept in the cache, so that all ranks share it."""

        def as_text() -> str:
            torch.save(list(fit()), file := io.BytesIO())
            return b64encode(file.getvalue()).decode()

        return torch.load(io.BytesIO(b64decode(remember(self.cache / "projections", key, as_text))), weights_only=True)


class Encoder(ABC):
    """Gives the latents that a joint model learns. Register a subclass with `ccdd.register("encoder", name)`.

    It is not an nn.Module, so that no state dict, optimizer, EMA or sharding wrapper can pick up its weights.
    """

    dim: int
    kind: str  # the name under which it is registered; set for it when it is built or restored
    pad_id: int | None = None  # the token that its own tokenizer pads with, if the model shares that tokenizer
    reads_masks = False  # whether it can encode text that holds mask tokens, as `latent_masking=reencode` needs

    @classmethod
    @abstractmethod
    def build(cls, setup: EncoderSetup) -> "Encoder":
        """The encoder of a new run. Every rank calls this, and must get the same one."""

    @classmethod
    @abstractmethod
    def restore(cls, state: dict[str, Any], tokenizer: Tokenizer) -> "Encoder":
        """The encoder whose `state()` this was. If `encoder.name` gives a new place, that is in `state["name"]`."""

    @abstractmethod
    def __call__(self, tokens: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Tokens [B, L] → standardised targets [B, L, dim], in float32."""

    @abstractmethod
    def to(self, device: torch.device) -> None: ...

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What a checkpoint needs to give the same targets again. Each value is a tensor, or something JSON holds."""

    def stored(self) -> dict[str, Any]:
        return {"name": self.kind, **self.state(), "kind": self.kind}

    @property
    def key(self) -> str | None:
        """None, or a string that changes with anything that changes the targets, which turns on the latent cache.

        The cache holds float16, so an encoder with a key returns `targets.half().float()`.
        """
        return None


def targets(encoder: Encoder, batch: Batch, tokens: Tensor | None = None) -> Tensor:
    """[B, L, dim], of the batch's tokens or of others in their place. A second pass reads each prompt alone."""
    tokens = batch.tokens if tokens is None else tokens
    latents = encoder(tokens, batch.attention_mask)
    if not batch.prompts_apart:
        return latents
    prompt = batch.real & ~batch.scored
    return encoder(tokens * prompt, prompt).where(prompt[..., None], latents)


class BlockEncoder:
    """A block model's targets. Each block is encoded alone, so that its latents hold nothing of later text.

    It stands in for its encoder wherever targets are made. A checkpoint stores the encoder itself.
    """

    def __init__(self, encoder: Encoder, block_length: int) -> None:
        self.encoder, self.block_length, self.dim = encoder, block_length, encoder.dim

    @property
    def key(self) -> str | None:
        return self.encoder.key and fingerprint(self.encoder.key, "blocks", self.block_length)

    def to(self, device: torch.device) -> None:
        self.encoder.to(device)

    def __call__(self, tokens: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        rows, length = tokens.shape
        blocks, real = in_blocks(tokens, self.block_length).flatten(0, 1), None
        if attention_mask is not None or length % self.block_length:
            present = torch.ones_like(tokens, dtype=torch.bool) if attention_mask is None else attention_mask
            real = in_blocks(present, self.block_length).flatten(0, 1).clone()
            real[:, 0] = True  # an encoder takes no empty row, and the targets of padding are never used
        return self.encoder(blocks, real).reshape(rows, -1, self.dim)[:, :length]


def by_blocks(encoder: Encoder, block_length: int | None) -> Encoder:
    return BlockEncoder(encoder, block_length) if block_length else encoder  # type: ignore[return-value]


@register("encoder", "lookup")
class LookupEncoder(Encoder):
    """A fixed random vector for each token. It has no context, and needs no download."""

    def __init__(self, table: Tensor) -> None:
        self.table, self.dim = table, table.shape[1]

    @classmethod
    def random(cls, vocab_size: int, dim: int) -> "LookupEncoder":
        return cls(standardise(torch.randn(vocab_size, dim, generator=torch.Generator().manual_seed(0))))

    @classmethod
    def build(cls, setup: EncoderSetup) -> "LookupEncoder":
        return cls.random(setup.tokenizer.vocab_size, setup.settings.dim)

    @classmethod
    def restore(cls, state: dict[str, Any], tokenizer: Tokenizer) -> "LookupEncoder":
        return cls(state["table"])

    def __call__(self, tokens: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        return self.table[tokens]

    def to(self, device: torch.device) -> None:
        self.table = self.table.to(device)

    def state(self) -> dict[str, Any]:
        return {"name": None, "table": self.table.cpu()}


def build_encoder(setup: EncoderSetup) -> Encoder:
    kind = kind_of(setup.settings.kind, setup.settings.name)
    encoder = subclass("encoder", kind, Encoder).build(setup)  # type: ignore[type-abstract]
    encoder.kind = kind
    for key, value in encoder.state().items():  # a checkpoint that holds any other object could not be opened again
        fix = "Make each value of state() a tensor, or something that JSON can hold."
        with explained(f"The state of the encoder {kind!r} cannot be stored: under {key!r}", fix, TypeError):
            json.dumps(None if isinstance(value, torch.Tensor) else value)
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
    encoder = subclass("encoder", kind, Encoder).restore(state, tokenizer)  # type: ignore[type-abstract]
    encoder.kind = kind
    return encoder
