"""All that a model is besides its weights."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from ccdd.backbones.architecture import Architecture
from ccdd.backbones.pretrained import Base
from ccdd.common.registry import lookup, name_of
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.diffusion.objective import Objective
from ccdd.diffusion.process import Process
from ccdd.diffusion.settings import LatentMasking
from ccdd.diffusion.tokens import TokenProcess
from ccdd.sampling.canvas import Framing
from ccdd.sampling.settings import Sampler


@dataclass(frozen=True)
class ModelSpec:
    name: str  # the `model` option
    architecture: Architecture
    process: Process
    objective: Objective
    latent_masking: LatentMasking
    sampler: Sampler  # the recipe's own way to sample
    tokenizer: Tokenizer
    seq_len: int
    layout: str  # how the training text was laid out: packed, rows, pairs or chat; `open` for an outside model
    encoder: dict[str, Any] | None  # an `Encoder.state()`
    framing: Framing = Framing()  # noqa: RUF009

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
    def reads_clocks(self) -> bool:
        """Whether its prediction depends on the noise level that it is told, beside the tokens that it sees."""
        return self.architecture.cond_dim > 0

    @property
    def is_joint(self) -> bool:
        return self.architecture.latent_dim > 0

    @property
    def never_dropped_latent(self) -> bool:
        return self.is_joint and self.objective.p_drop == 0

    def framing_of(self, layout: str) -> Framing:
        """What goes around a row. A chat opens with a prompt, and a tokenizer's template writes its own tokens."""
        if layout != "chat":
            return self.framing
        return self.framing._replace(start=()) if self.tokenizer.chat.is_plain else Framing()

    def with_base(self, base: Base) -> "ModelSpec":
        return replace(self, architecture=replace(self.architecture, base=base))

    def state(self) -> dict[str, Any]:
        """Tensors and plain values."""
        records = {name: asdict(getattr(self, name)) for name in ("architecture", "process", "objective", "sampler")}
        records["objective"]["registered"] = name_of("objective", type(self.objective))
        records["process"]["schedule"]["registered"] = name_of("schedule", type(self.process.schedule))
        plain = {name: getattr(self, name) for name in ("name", "latent_masking", "seq_len", "layout", "encoder")}
        return {**plain, **records, "tokenizer": self.tokenizer.state()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "ModelSpec":
        process = state["process"]
        schedule, objective = dict(process["schedule"]), dict(state["objective"])
        clocks = lookup("schedule", schedule.pop("registered", "lagged"))(**schedule)
        base = state["architecture"].get("base")
        records = {
            "architecture": Architecture(**{**state["architecture"], "base": base and Base.from_state(base)}),
            "process": Process(
                TokenProcess(**process["tokens"]), clocks, process["decoding"], process.get("block_length")
            ),
            "objective": lookup("objective", objective.pop("registered", "denoising"))(**objective),
            "sampler": Sampler(**state["sampler"]),
            "tokenizer": Tokenizer.from_state(state["tokenizer"]),
        }
        return cls(**{**state, **records})
