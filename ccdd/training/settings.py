"""The options of `ccdd train`, typed. configs/train.yaml holds their defaults and says what they mean."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from ccdd.backbones.architecture import Dispatch
from ccdd.common.errors import require
from ccdd.common.options import Precision
from ccdd.diffusion.objective import Objective
from ccdd.diffusion.settings import LatentMasking, LatentPath, LatentWeight, TokenNoise, TokenWeight
from ccdd.encoders.settings import EncoderSettings, kind_of
from ccdd.evaluation.icl.settings import IclOptions
from ccdd.evaluation.probing.settings import ProbeOptions
from ccdd.models.settings import LikelihoodSettings
from ccdd.modules.models import MODULES
from ccdd.modules.optimizer import OptimizerSettings
from ccdd.sampling.settings import Sampler
from ccdd.training.extensions import LightningArguments


@dataclass(frozen=True)
class ModelSettings:
    name: str
    dropout: float
    learned_positions: bool
    self_conditioning: bool
    cross_rotary: bool
    experts: PositiveInt
    active_experts: PositiveInt
    loops: PositiveInt

    def __post_init__(self) -> None:
        require(self.name in MODULES, f"model.name is {self.name!r}. Choose from {', '.join(MODULES)}.")


@dataclass(frozen=True)
class Size:
    name: str
    width: PositiveInt
    depth: PositiveInt
    heads: PositiveInt
    cond_dim: PositiveInt


@dataclass(frozen=True)
class TokenizerSettings:
    name: str | None
    revision: str | None
    vocab_size: PositiveInt


@dataclass(frozen=True)
class ScheduleSettings:
    lag: float
    latent_scale: float


@dataclass(frozen=True)
class LossSettings:
    token_weight: TokenWeight
    latent_weight: LatentWeight
    gamma_disc: float
    gamma_cont: float
    gamma_balance: float


@dataclass(frozen=True)
class ValidationSettings(LikelihoodSettings):
    monitor: str | None = None
    samples: NonNegativeInt = 4


@dataclass(frozen=True)
class TrainerSettings(LightningArguments):
    accelerator: Literal["auto", "cpu", "cuda", "gpu"]
    devices: PositiveInt | Literal["auto", -1] | list[NonNegativeInt]
    num_nodes: PositiveInt
    strategy: Literal["auto", "ddp", "fsdp"]
    precision: Precision
    compile: bool | Literal["auto"]
    activation_checkpointing: bool
    experts: Dispatch | Literal["auto"]
    peak_tflops: PositiveFloat | None
    background_checkpoints: bool | Literal["auto"] = field(default="auto", kw_only=True)


@dataclass(frozen=True)
class TrainSettings:
    model: ModelSettings
    size: Size
    encoder: EncoderSettings
    tokenizer: TokenizerSettings
    data: dict[str, Any]
    schedule: ScheduleSettings
    noise: TokenNoise
    p_uniform: float
    latent_path: LatentPath
    latent_masking: LatentMasking
    p_r: float | Literal["uniform"]
    p_drop: float
    p_prompt: float
    loss: LossSettings
    optimizer: OptimizerSettings
    ema: Annotated[float, Field(ge=0, lt=1)] | None
    seq_len: PositiveInt
    batch_size: PositiveInt
    micro_batch_size: PositiveInt | None
    max_steps: PositiveInt
    seed: int
    log_every: PositiveInt
    validate_every: PositiveInt
    checkpoint_every: PositiveInt
    milestone_every: PositiveInt | None
    validation: ValidationSettings
    sampler: Sampler
    probe: ProbeOptions
    icl: IclOptions
    trainer: TrainerSettings
    logger: dict[str, Any]
    callbacks: dict[str, dict[str, Any] | None] = field(default_factory=dict, kw_only=True)
    plugins: list[str] = field(default_factory=list, kw_only=True)
    checkpoint: str | None
    output_dir: str | None
    cache_dir: str | None
    workers: PositiveInt | None
    allow_changes: bool
    dry_run: bool

    def objective(self) -> Objective:
        return Objective(**vars(self.loss), p_r=self.p_r, p_drop=self.p_drop, p_prompt=self.p_prompt)

    def idle_options(self) -> dict[str, str]:
        """The options that do nothing in this run, each with what it needs."""
        name, lookup = self.model.name, kind_of(self.encoder.kind, self.encoder.name) == "lookup"
        needs = {
            "noise=gidd": (self.noise != "gidd", ["p_uniform"]),
            "an encoder other than lookup": (lookup, ["encoder.layer", "encoder.projection", "encoder.cache"]),
            "model=mmdit": (name != "mmdit", ["model.cross_rotary"]),
            "model=moedit": (name != "moedit", ["model.experts", "model.active_experts", "loss.gamma_balance"]),
            "model=looped": (name != "looped", ["model.loops"]),
            "a model with latents": (not MODULES[name].has_latents, ["model.self_conditioning", "schedule.lag"]),
        }
        return {option: need for need, (missing, options) in needs.items() if missing for option in options}
