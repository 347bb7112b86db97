"""The options of `ccdd train`, typed. configs/train.yaml holds their defaults and says what they mean."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from ccdd.backbones.architecture import Architecture, Dispatch, Layers, matched_depth
from ccdd.common.errors import require
from ccdd.common.options import Precision
from ccdd.common.registry import require_registered
from ccdd.diffusion.settings import (
    LatentMasking,
    LatentPath,
    LatentWeight,
    ObjectiveOptions,
    ScheduleOptions,
    TokenNoise,
    TokenWeight,
)
from ccdd.encoders.settings import EncoderSettings, kind_of
from ccdd.evaluation.icl.settings import IclOptions
from ccdd.evaluation.probing.settings import ProbeOptions
from ccdd.models.settings import LikelihoodSettings
from ccdd.modules.settings import MODEL_KINDS, ModelKind, OptimizerSettings
from ccdd.sampling.settings import Sampler
from ccdd.training.extensions import LightningArguments


@dataclass(frozen=True)
class ModelSettings:
    name: str
    backbone: str | None
    options: dict[str, Any]
    dropout: float
    learned_positions: bool
    self_conditioning: bool
    cross_rotary: bool
    experts: PositiveInt
    active_experts: PositiveInt
    loops: PositiveInt
    memory: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        require(
            self.name in MODEL_KINDS,
            f"model.name is {self.name!r}. Choose from {', '.join(MODEL_KINDS)}.\n"
            "For a plug-in's network, keep one of these and set model.backbone.",
        )
        require_registered("backbone", self.backbone or self.kind.backbone, "model.backbone")

    @property
    def kind(self) -> ModelKind:
        return MODEL_KINDS[self.name]


@dataclass(frozen=True)
class Size:
    name: str
    width: PositiveInt
    depth: PositiveInt
    heads: PositiveInt
    cond_dim: PositiveInt


@dataclass(frozen=True)
class LoraSettings:
    rank: PositiveInt | None = None
    alpha: PositiveFloat | None = None
    targets: Annotated[list[str], Field(min_length=1)] | None = None

    def __post_init__(self) -> None:
        require(self.rank or not (self.alpha or self.targets), "lora.alpha and lora.targets need lora.rank. Set it.")


@dataclass(frozen=True)
class TokenizerSettings:
    name: str | None
    revision: str | None
    vocab_size: PositiveInt


@dataclass(frozen=True)
class ScheduleSettings:
    name: str
    options: dict[str, Any]
    lag: float
    latent_scale: float


@dataclass(frozen=True)
class LossSettings:
    name: str
    options: dict[str, Any]
    token_weight: TokenWeight
    latent_weight: LatentWeight
    gamma_disc: float
    gamma_cont: float
    gamma_balance: float
    gamma_dropped: float = field(default=0.0, kw_only=True)


@dataclass(frozen=True)
class ValidationSettings(LikelihoodSettings):
    seed: int | None = None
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
    layers: Layers
    encoder: EncoderSettings
    tokenizer: TokenizerSettings
    data: dict[str, Any]
    schedule: ScheduleSettings
    noise: TokenNoise
    p_uniform: Annotated[float, Field(ge=0, lt=1)]
    latent_path: LatentPath
    latent_masking: LatentMasking
    p_r: float | Literal["uniform"]
    p_drop: float
    p_prompt: float
    loss: LossSettings
    optimizer: Annotated[OptimizerSettings, BeforeValidator(OptimizerSettings.gather)]
    ema: Annotated[float, Field(ge=0, lt=1)] | None
    seq_len: PositiveInt
    block_length: PositiveInt | None = field(default=None, kw_only=True)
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
    lora: LoraSettings = field(default=LoraSettings(), kw_only=True)
    output_dir: str | None
    cache_dir: str | None
    workers: PositiveInt | None
    allow_changes: bool
    former: dict[str, Any]
    dry_run: bool

    def __post_init__(self) -> None:
        """Refuses what can be told without the data."""
        require_registered("objective", self.loss.name, "loss.name")
        require_registered("schedule", self.schedule.name, "schedule.name")
        ObjectiveOptions(**self.objective_options())
        ScheduleOptions(**self.schedule_options())
        self.architecture(vocab_size=1, mask_id=0, latent_dim=0)
        require(
            self.checkpoint or not self.lora.rank,
            "lora.rank adapts a pretrained model. Name one, as in checkpoint=answerdotai/ModernBERT-base.",
        )
        kind = self.model.kind
        require(
            self.noise == "mask" or (kind.decoding == "diffusion" and not kind.latents_only),
            f"model={self.model.name} has no token noise. Leave out `noise`.",
        )
        require(
            not kind.latents_only or self.loss.token_weight != "bound",
            "Under model=continuous the bound gives the tokens no weight. Use loss.token_weight=linear or constant.",
        )
        masks_only = self.noise == "mask" and kind.decoding == "diffusion" and not kind.latents_only
        require(
            self.loss.name not in ("jumps", "rollout") or (masks_only and not self.model.self_conditioning),
            f"loss.name={self.loss.name} is for mdlm, mdit, mmdit and moedit, with noise=mask and without "
            "model.self_conditioning.",
        )
        require(
            self.loss.name != "jumps" or kind.has_latents,
            f"loss.name=jumps needs a latent, which model={self.model.name} lacks. Use mdit, mmdit or moedit.",
        )
        require(self.loss.name != "loops" or kind.decoding == "looped", "loss.name=loops is for model=looped.")
        require(
            not self.model.memory or self.loss.name not in ("denoising", "jumps", "loops"),
            "model.memory=true is only learned from passes in a row. Add loss.name=rollout.",
        )
        if self.block_length:
            self._require_fit_for_blocks(self.block_length)

    def _require_fit_for_blocks(self, block_length: int) -> None:
        require(
            block_length <= self.seq_len,
            f"block_length is {block_length}, but a row has only seq_len={self.seq_len} tokens. Lower block_length.",
        )
        misfits = {
            f"model={self.model.name} does not diffuse": self.model.kind.decoding != "diffusion",
            f"model.backbone={self.model.backbone} might look into later blocks": self.model.backbone
            not in (None, "dit", "mmdit", "moedit"),
            f"loss.name={self.loss.name} works on whole rows": self.loss.name in ("jumps", "rollout"),
            "model.memory covers whole rows": self.model.memory,
            "probe.every reads whole answers": self.probe.every,
        }
        for cause, holds in misfits.items():
            require(not holds, f"{cause}, so it does not go with block_length. Set block_length=null, or change it.")

    def objective_options(self) -> dict[str, Any]:
        weights = {key: value for key, value in vars(self.loss).items() if key not in ("name", "options")}
        return {**weights, "p_r": self.p_r, "p_drop": self.p_drop, "p_prompt": self.p_prompt}

    def schedule_options(self) -> dict[str, Any]:
        """Without a latent there is nothing to lag behind, so the tokens keep the one clock."""
        joint = {"lag": self.schedule.lag, "latent_scale": self.schedule.latent_scale, "path": self.latent_path}
        return {**joint, "latents_only": self.model.kind.latents_only} if self.model.kind.has_latents else {}

    def architecture(self, vocab_size: int, mask_id: int, latent_dim: int) -> Architecture:
        model, size, kind = self.model, self.size, self.model.backbone or self.model.kind.backbone
        return Architecture(
            kind=kind,
            vocab_size=vocab_size,
            mask_id=mask_id,
            width=size.width,
            depth=matched_depth(kind, size.depth),
            heads=size.heads,
            cond_dim=size.cond_dim,
            latent_dim=latent_dim,
            dropout=model.dropout,
            learned_positions=self.seq_len * model.learned_positions,
            self_conditioning=model.self_conditioning and latent_dim > 0,
            cross_rotary=model.cross_rotary,
            experts=model.experts,
            active_experts=model.active_experts,
            loops=model.loops if model.kind.decoding == "looped" else 1,
            layers=self.layers,
            options=model.options,
            memory=model.memory,
            silent_start=self.loss.name == "rollout" and latent_dim > 0,
            block_length=self.block_length,
        )

    def idle_options(self) -> dict[str, str]:
        """The options that do nothing in this run, each with what it needs."""
        name, lookup = self.model.name, kind_of(self.encoder.kind, self.encoder.name) == "lookup"
        needs = {
            "noise=gidd": (self.noise != "gidd", ["p_uniform"]),
            "an encoder other than lookup": (lookup, ["encoder.layer", "encoder.projection", "encoder.cache"]),
            "model=mmdit": (name != "mmdit", ["model.cross_rotary"]),
            "model=moedit": (name != "moedit", ["model.experts", "model.active_experts", "loss.gamma_balance"]),
            "model=looped": (name != "looped", ["model.loops"]),
            "a model with latents": (not self.model.kind.has_latents, ["model.self_conditioning", "schedule.lag"]),
        }
        return {option: need for need, (missing, options) in needs.items() if missing for option in options}
