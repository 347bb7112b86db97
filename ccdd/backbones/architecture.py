"""Everything that fixes a network's shape. A checkpoint stores these fields, and no torch is needed to read them."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ccdd.common.errors import require
from ccdd.diffusion.settings import JumpLatents

Layers = Literal["dit", "modern"]
Ability = Literal["bidirectional", "causal", "latent", "no_latent", "clock", "loops", "jumps", "memory", "blocks"]
# What a method may need of a network, and a backbone offer.
ABILITIES: dict[Ability, str] = {
    "bidirectional": "lets a position see later ones",
    "causal": "predicts each position from earlier ones alone",
    "latent": "reads and predicts a latent",
    "no_latent": "runs without a latent",
    "clock": "is told the noise level",
    "loops": "runs its blocks once more in each step",
    "jumps": "can jump (loss.name=jumps)",
    "memory": "keeps a memory (model.memory)",
    "blocks": "attends block by block (block_length)",
}
IMPORTED_FORMS = ("tanh_gelu", "normed_input", "normed_output", "renormalised_routing")


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: list[str] | None  # the last parts of layers' names; None is every linear layer but the vocabulary's
    experts: bool = False  # whether that takes in a mixture's stacked experts
    end_of_turn: int | None = None  # a token whose row of the head trains too, since a base may never have met it


@dataclass(frozen=True)
class Base:
    """The transformers model that a network was tuned from."""

    name: str  # a hub id or an absolute path; empty in a merged export, whose own folder it is
    commit: str | None  # of a hub id
    sha256: dict[str, str]  # of each file that holds its weights
    family: str  # masked, causal, llada or dream
    config: dict[str, Any]  # of the stock class that runs it, with full attention
    renamed: bool  # whether its files use LLaDA's names
    window: int  # the most tokens in a row
    before: list[int]  # the special tokens around each row
    after: list[int]
    special_tokens: dict[str, Any]  # by their names in transformers
    framed: bool = True  # false where a chat template writes the special tokens itself
    frozen: bool = False  # whether its weights are read from its files. Otherwise they train, and are stored
    lora: Lora | None = None
    causal: bool = False  # it keeps its causal attention, as model=ar

    @property
    def shifted(self) -> bool:
        """Whether position i is predicted by the output at i − 1, as in a causal model."""
        return self.family in ("causal", "dream")


@dataclass(frozen=True)
class Architecture:
    kind: str  # a registered backbone; `outside`; or `pretrained`, which is an outside model that trains
    vocab_size: int
    mask_id: int
    width: int
    depth: int  # blocks; for MMDiT, stages
    heads: int
    cond_dim: int = 128  # the width of the clocks' embedding; 0: it reads no clock
    latent_dim: int = 0  # 0: tokens alone
    dropout: float = 0.0
    learned_positions: int = 0  # absolute positions added to the rotary ones; 0: none
    self_conditioning: bool = False
    cross_rotary: bool = True  # MMDiT: rotary positions in cross-attention
    experts: int = 2  # MoEDiT
    active_experts: int = 1
    loops: int = 1  # looped: runs of the blocks in training
    layers: Layers = "dit"
    options: dict[str, Any] = field(default_factory=dict)  # a plug-in's own, as plain values
    # The forms that imported weights need.
    tanh_gelu: bool = False
    normed_input: bool = False  # the latent passes a norm and adaLN before its linear layer
    normed_output: bool = False  # the predicted latent passes a norm
    renormalised_routing: bool = False  # the chosen experts' weights sum to 1
    block_length: int | None = None  # tokens that are denoised together, after those before them; None: all
    # What passes in a row need.
    jumps: JumpLatents | None = None  # it reads its latent through the head, and can jump
    memory: bool = False  # a pass also reads the last one's final state
    silent_start: bool = False  # it takes the latent at time 1, which is pure noise, as zeros
    base: Base | None = None

    def __post_init__(self) -> None:
        require(
            self.kind in ("outside", "pretrained") or self.width % (2 * self.heads) == 0,
            f"size.width={self.width} does not split into {self.heads} heads of even size. "
            "Make it a multiple of 2 × size.heads.",
        )
        require(0 <= self.dropout < 1, f"model.dropout is {self.dropout}. Use a share from 0 up to, but not, 1.")
        require(
            1 <= self.active_experts <= self.experts,
            f"model.active_experts is {self.active_experts}. Use 1 to model.experts ({self.experts}).",
        )

    @property
    def modern(self) -> bool:
        return self.layers == "modern"


def matched_depth(kind: str, dit_depth: int) -> int:
    """The paper's proportions: 12 DiT blocks stand beside 6 MMDiT stages and 8 MoEDiT blocks."""
    return {"mmdit": (dit_depth + 1) // 2, "moedit": max(1, round(dit_depth * 2 / 3))}.get(kind, dit_depth)


# `split` reads each expert's count from the device. `grouped` leaves the counts there, for a grouped matrix product.
# `dense` needs none, since it runs every expert on every position.
Dispatch = Literal["split", "grouped", "dense"]
