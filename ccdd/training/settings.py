"""The options of `ccdd train`: each one's type, default and meaning. Importing this imports no torch."""

import re
from collections.abc import Set
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from ccdd.backbones.architecture import Architecture, Layers, matched_depth
from ccdd.common.errors import require
from ccdd.common.options import NoOptions, Precision, validated
from ccdd.common.registry import lookup, require_registered
from ccdd.data.sources.build import source_class
from ccdd.diffusion.settings import (
    Conditioning,
    LatentMasking,
    LatentPath,
    LossWeights,
    RewardOptions,
    ScheduleShape,
    TokenNoise,
)
from ccdd.encoders.settings import EncoderSettings
from ccdd.evaluation.settings import IclOptions, ProbeOptions
from ccdd.modules.settings import Kernels, Recipe, Share
from ccdd.sampling.settings import Sampler

TARGET = "_target_"
# Arguments of Lightning's Trainer that would undo exact resuming, each with the option that does its work here.
REPLACED = {
    **dict.fromkeys(("max_steps", "max_epochs", "limit_train_batches"), "max_steps"),
    **dict.fromkeys(("val_check_interval", "check_val_every_n_epoch"), "validate_every"),
    **dict.fromkeys(("gradient_clip_val", "gradient_clip_algorithm"), "optimizer.clip"),
    **dict.fromkeys(("fast_dev_run", "num_sanity_val_steps"), "dry_run=true"),
    "accumulate_grad_batches": "batch_size with micro_batch_size",
    "limit_val_batches": "validation.limit",
    "log_every_n_steps": "log_every",
    "enable_checkpointing": "checkpoint_every",
    "default_root_dir": "output_dir",
    "min_epochs": "trainer.min_steps",
    "callbacks": f"+callbacks.NAME.{TARGET}",
    "logger": "logger",
}


@dataclass(frozen=True)
class ModelSettings:
    name: str  # the method, which model= chooses
    backbone: str | None = None  # a plug-in's network, in place of the model's own
    options: dict[str, Any] = field(default_factory=dict)  # that network's own options
    dropout: float = 0.0  # in the blocks, or in LoRA's adapters
    learned_positions: bool = False  # absolute positions beside the rotary ones; grids need them
    self_conditioning: bool = False  # the network also sees its previous estimate of the latents
    memory: bool = False  # a pass also reads the last one's final state; needs objective=rollout
    cross_rotary: bool = True  # mmdit: rotary positions in cross-attention
    experts: PositiveInt = 2  # moedit: the experts of each block
    active_experts: PositiveInt = 1  # moedit: how many of them each position uses
    loops: PositiveInt = 3  # looped: runs of the blocks in training; `steps` sets them in sampling

    def __post_init__(self) -> None:
        require_registered("method", self.name, "model.name")
        if self.backbone is not None:
            require_registered("backbone", self.backbone, "model.backbone")


@dataclass(frozen=True)
class MethodSettings:
    options: dict[str, Any] = field(default_factory=dict)  # a plug-in method's own options


@dataclass(frozen=True)
class Size:
    name: str  # which size= chooses
    width: PositiveInt  # of the hidden states
    depth: PositiveInt  # DiT blocks; mmdit has half as many stages, and moedit two thirds as many blocks
    heads: PositiveInt  # of attention
    cond_dim: PositiveInt  # the width of the clocks' embedding


@dataclass(frozen=True)
class LoraSettings:
    rank: PositiveInt | None = None  # freeze a transformers model, and train adapters of this rank; null trains it all
    alpha: PositiveFloat | None = None  # the adapters are scaled by alpha / rank; null is the rank
    # names of linear layers, as in [q_proj,v_proj]; null is all but the vocabulary's
    targets: Annotated[list[str], Field(min_length=1)] | None = None

    def __post_init__(self) -> None:
        require(self.rank or not (self.alpha or self.targets), "lora.alpha and lora.targets need lora.rank. Set it.")


@dataclass(frozen=True)
class TokenizerSettings:
    name: str | None = None  # a hub id, a folder, bpe or chars; null is the encoder's, and bpe for the lookup table
    revision: str | None = None  # a branch, tag or commit of it
    vocab_size: PositiveInt = 4096  # the most tokens that bpe fits on the training text


@dataclass(frozen=True)
class ScheduleSettings(ScheduleShape):
    name: str = "lagged"  # or a plug-in's schedule
    options: dict[str, Any] = field(default_factory=dict)  # that schedule's own options


@dataclass(frozen=True)
class LossSettings(LossWeights):
    name: str = "denoising"  # jumps, rollout, loops or a plug-in's objective; the same as objective=
    options: dict[str, Any] = field(default_factory=dict)  # that objective's own options


@dataclass(frozen=True)
class LightningArguments:
    """The arguments that Lightning's Trainer gets as they are."""

    # training time that ends the run, as in 00:04:00:00 for four hours
    max_time: str | dict[Literal["days", "hours", "minutes", "seconds"], float] | None = None
    min_steps: PositiveInt | None = None  # before which nothing ends the run early
    deterministic: bool | Literal["warn"] | None = None  # use only torch's deterministic kernels
    benchmark: bool | None = None  # let cuDNN time its kernels
    detect_anomaly: bool = False  # trace a NaN back to the operation that made it
    profiler: Literal["simple", "advanced", "pytorch"] | None = None  # one of Lightning's profilers
    enable_model_summary: bool = False  # print the layers at the start
    sync_batchnorm: bool = False  # share a plug-in's batch statistics between devices

    def __post_init__(self) -> None:
        require(
            not isinstance(self.max_time, str) or re.fullmatch(r"\d+:\d\d:\d\d:\d\d", self.max_time),
            f"trainer.max_time is {self.max_time!r}. Write it as DD:HH:MM:SS, such as 00:04:00:00 for four hours.",
        )


@dataclass(frozen=True)
class TrainerSettings(LightningArguments, Kernels):
    accelerator: Literal["auto", "cpu", "cuda", "gpu"] = "auto"  # auto is a GPU if there is one
    # on each node: a number, or a list of GPUs; auto is all GPUs, or one CPU process
    devices: PositiveInt | Literal["auto", -1] | list[NonNegativeInt] = "auto"
    num_nodes: PositiveInt = 1  # machines
    strategy: Literal["auto", "ddp", "fsdp"] = "auto"  # auto is ddp on several devices; fsdp shards the weights
    precision: Precision = "auto"  # auto is bf16-mixed where the GPU or CPU has it natively
    peak_tflops: PositiveFloat | None = None  # one device's peak rate, for MFU; null looks it up or measures it
    background_checkpoints: bool | Literal["auto"] = "auto"  # train on while a copy is written; auto is on for GPUs


@dataclass(frozen=True)
class WandbSettings:
    name: str | None = None  # of the run; null is its folder's name
    project: str | None = "ccdd"  # on Weights & Biases
    entity: str | None = None  # the user or team
    group: str | None = None  # of runs that belong together
    tags: list[str] | None = None  # as in 'logger.tags=[lm1b,small]'
    notes: str | None = None  # any text
    offline: bool = False  # keep the log on this machine, for `wandb sync`


LOGGERS: dict[str, type] = {"csv": NoOptions, "tensorboard": NoOptions, "wandb": WandbSettings}


@dataclass(frozen=True, kw_only=True)
class TrainSettings(Conditioning, Recipe):
    seq_len: PositiveInt = 64  # tokens in a row
    # block diffusion: tokens that are denoised together, given those before them; null is the whole row
    block_length: PositiveInt | None = None
    # in place of max_steps: the arithmetic, in ordinary steps; a step of jumps, rollouts or loops costs more
    budget: PositiveFloat | None = None
    # null is runs/<model>-<size>-<data>-<hash of the command>; a run that is there resumes with its own settings
    output_dir: str | None = None
    checkpoint: str | None = None  # a model to fine-tune: one of ours, or a transformers model by its hub id or folder
    branch: str | None = None  # a milestone to go on from in a new folder, with its optimizer and its place in the data
    dry_run: bool = False  # print the costs in time, memory and disk, without preparing or training
    estimate_for: str | None = None  # with dry_run: a GPU such as H100, in place of this machine's device
    allow_changes: bool = False  # resume although the optimizer, the loss or the text has changed
    cache_dir: str | None = None  # for tokens and latents; null is $CCDD_CACHE, or ~/.cache/ccdd
    workers: PositiveInt | None = None  # threads that tokenize; null is one for each core
    plugins: list[str] = field(default_factory=list)  # modules to import first, which register parts of your own
    # Lightning callbacks of your own: +callbacks.NAME._target_=CLASS +callbacks.NAME.ARGUMENT=VALUE
    callbacks: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    log_every: PositiveInt = 20  # steps between two rows of metrics.csv
    validate_every: PositiveInt = 500  # steps between two validations
    checkpoint_every: PositiveInt = 500  # steps between two saves of last.ckpt
    milestone_every: PositiveInt | None = None  # also keep checkpoints/step-N.ckpt at this interval
    layers: Layers = "modern"  # dit is the paper's, which learns less from each step
    noise: TokenNoise = "mask"  # what corrupts the tokens
    p_uniform: Share = 0.2  # noise=gidd: the largest share of random tokens
    latent_path: LatentPath = "vp"  # from clean latents to noise: variance-preserving, or a straight flow
    latent_masking: LatentMasking = "zero"  # hide a masked token's latent by zeroing it, or encode the masked text
    ema: Share | None = 0.9999  # the decay of the weights' average; null keeps none
    reward: str | list[str] | None = None  # post-trains `checkpoint`: critic, puzzle, answer, a plug-in's, or a list
    model: ModelSettings
    method: MethodSettings
    size: Size
    lora: LoraSettings
    encoder: EncoderSettings
    tokenizer: TokenizerSettings
    data: dict[str, Any] = field(metadata={"chosen_by": ("kind", source_class)})
    schedule: ScheduleSettings
    loss: LossSettings
    sampler: Sampler = Sampler(reveal="auto")  # noqa: RUF009
    probe: ProbeOptions
    icl: IclOptions
    trainer: TrainerSettings
    logger: dict[str, Any] = field(metadata={"chosen_by": ("kind", lambda kind: LOGGERS.get(kind, NoOptions))})

    def __post_init__(self) -> None:
        """Refuses what can be told without the data."""
        require_registered("objective", self.loss.name, "loss.name")
        require_registered("schedule", self.schedule.name, "schedule.name")
        if TARGET not in self.logger:
            kind, own = self.logger["kind"], {key: value for key, value in self.logger.items() if key != "kind"}
            require(kind in LOGGERS, f"logger.kind is {kind!r}. Choose from {', '.join(LOGGERS)}.")
            validated(LOGGERS[kind], own, "logger.")
            require(
                kind != "tensorboard" or find_spec("tensorboard"),
                "logger=tensorboard needs TensorBoard. Install it: pip install tensorboard",
            )
        for name, callback in self.callbacks.items():
            require(
                callback is None or TARGET in callback,
                f"callbacks.{name} names no class. Add +callbacks.{name}.{TARGET}=MODULE.CLASS to the command.",
            )
        require(self.checkpoint or not self.reward, "A reward post-trains a model. Name one, as in checkpoint=runs/a.")
        self.architecture("dit", vocab_size=1, mask_id=0, latent_dim=0)
        require(
            self.checkpoint or not self.lora.rank,
            "lora.rank adapts a pretrained model. Name one, as in checkpoint=answerdotai/ModernBERT-base.",
        )
        require(
            (self.block_length or 0) <= self.seq_len,
            f"block_length is {self.block_length}, but a row has only seq_len={self.seq_len} tokens. Lower it.",
        )
        require(
            not (self.block_length and self.probe.every),
            "probe.every reads whole answers, so it does not go with block_length. Leave one out.",
        )

    @property
    def needs(self) -> Set[str]:
        """What the method asks of its network, such as a latent. This imports torch."""
        return lookup("method", self.model.name).needs

    @property
    def loops(self) -> int:
        return self.model.loops if "loops" in self.needs else 1

    def architecture(self, kind: str, vocab_size: int, mask_id: int, latent_dim: int) -> Architecture:
        model, size = self.model, self.size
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
            layers=self.layers,
            options=model.options,
            memory=model.memory,
            block_length=self.block_length,
        )


def train_settings(config: dict[str, Any]) -> TrainSettings:
    """Until the objective's cost is known, the budget stands in for the steps that it buys."""
    steps = config["max_steps"] if config["max_steps"] is not None else config["budget"] and 1
    return validated(TrainSettings, config | {"max_steps": steps, "rewards": RewardOptions.gather(config)})
