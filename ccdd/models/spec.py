"""All that a model is besides its weights."""

from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ccdd.backbones.architecture import Architecture, Base, Lora
from ccdd.common.registry import Kind, lookup, name_of
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.diffusion.settings import LatentMasking
from ccdd.diffusion.tokens import TokenProcess
from ccdd.encoders.settings import kind_of
from ccdd.methods.base import Method
from ccdd.methods.build import build_method
from ccdd.sampling.canvas import Framing
from ccdd.sampling.settings import Sampler


def _stored_part(kind: Kind, part: Any) -> dict[str, Any]:
    """Its name and its options. Its parameters are the method's."""
    values = {field.name: getattr(part, field.name) for field in fields(part) if field.init}
    plain = {name: value for name, value in values.items() if not isinstance(value, Tensor | nn.Module)}
    return plain | {"registered": name_of(kind, type(part))}


@dataclass(frozen=True)
class ModelSpec:
    name: str  # the `model` option
    architecture: Architecture
    method: Method
    latent_masking: LatentMasking
    sampler: Sampler  # the recipe's own way to sample
    tokenizer: Tokenizer
    seq_len: int
    layout: str  # how the training text was laid out: packed, rows, pairs or chat; `open` for an outside model
    encoder: dict[str, Any] | None  # an `Encoder.state()`
    framing: Framing = Framing()  # noqa: RUF009

    def __post_init__(self) -> None:
        if self.layout == "chat":
            self.tokenizer.stop_at_end_of_turn()

    @property
    def is_outside(self) -> bool:
        """Whether the network is a transformers model as it came, and not one that was tuned here."""
        return self.architecture.kind == "outside"

    @property
    def variable_length(self) -> bool:
        """Whether it reads a text of any length up to `seq_len`. Otherwise it always fills its window."""
        return self.layout == "open"

    @property
    def fills_rows(self) -> bool:
        """Whether each training text had a row of its own, filled with end tokens."""
        return self.layout in ("rows", "pairs", "chat")

    @property
    def needs_examples(self) -> bool:
        """Whether it must be shown a task's format in its prompt, as it was not trained on our spelling of it."""
        return self.layout == "open"

    @property
    def is_joint(self) -> bool:
        return self.architecture.latent_dim > 0

    @property
    def never_dropped_latent(self) -> bool:
        return self.is_joint and self.method.objective.p_drop == 0

    @property
    def is_steerable(self) -> bool:
        """Whether texts that are alike have latents that are alike. Those of a random table are not."""
        return self.encoder is not None and kind_of(self.encoder.get("kind"), self.encoder["name"]) != "lookup"

    @property
    def latents(self) -> str:
        """What they are, in words."""
        encoder = self.encoder or {"name": "an encoder that was not recorded"}
        if kind_of(encoder.get("kind"), encoder["name"]) == "lookup":
            return "a fixed random vector for each token (encoder=lookup), not a text encoder's states"
        if encoder.get("kind") == "counted":
            return "a fixed vector for each token, counted from the training text (encoder=counted)"
        layer = f"layer {encoder['layer']} of " if "layer" in encoder else ""
        name = Path(encoder["name"]).name if Path(encoder["name"]).is_absolute() else encoder["name"]
        return f"{self.architecture.latent_dim} dimensions of {layer}{name}"

    def framing_of(self, layout: str) -> Framing:
        """What goes around a row. A chat opens with a prompt, and a tokenizer's chat template writes its own tokens."""
        if layout != "chat":
            return self.framing
        return self.framing._replace(start=()) if self.tokenizer.chat.is_plain else Framing()

    def with_base(self, base: Base) -> "ModelSpec":
        return replace(self, architecture=replace(self.architecture, base=base))

    def method_state(self) -> dict[str, Any]:
        method = self.method
        parts = {kind: _stored_part(kind, getattr(method, kind)) for kind in ("schedule", "objective")}
        return parts | {
            "tokens": asdict(method.tokens),
            "options": asdict(method.options),
            "block_length": method.block_length,
        }

    def state(self) -> dict[str, Any]:
        """Tensors and plain values."""
        records = {"architecture": asdict(self.architecture), "sampler": asdict(self.sampler)}
        plain = {name: getattr(self, name) for name in ("name", "latent_masking", "seq_len", "layout", "encoder")}
        return {**plain, **records, "method": self.method_state(), "tokenizer": self.tokenizer.state()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "ModelSpec":
        method, base = state["method"], state["architecture"].get("base")
        base = base and Base(**base | {"lora": base["lora"] and Lora(**base["lora"])})
        stored: dict[Kind, Any] = {"schedule": dict(method["schedule"]), "objective": dict(method["objective"])}
        parts = {kind: lookup(kind, values.pop("registered"))(**values) for kind, values in stored.items()}
        records = {
            "architecture": Architecture(**state["architecture"] | {"base": base}),
            "method": build_method(state["name"], **method | parts | {"tokens": TokenProcess(**method["tokens"])}),
            "sampler": Sampler(**state["sampler"]),
            "tokenizer": Tokenizer.from_state(state["tokenizer"]),
        }
        return cls(**{**state, **records})
