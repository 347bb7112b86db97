"""The choices that the forward process and the loss offer. No torch is needed to check them."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from ccdd.common.errors import require
from ccdd.common.registry import require_registered

Probability = Annotated[float, Field(ge=0, le=1)]

TokenNoise = Literal["mask", "uniform", "gidd"]

LatentPath = Literal["vp", "flow"]

Solver = Literal["ddpm", "ddim"]

LatentMasking = Literal["zero", "reencode"]

JumpLatents = Literal["table", "contextual"]  # a fixed vector for each token, or an encoder's states

TokenWeight = Literal["bound", "linear", "constant"]  # m′/m, 2(1 − t) or 1

LatentWeight = Literal["inverse_signal", "inverse_snr", "constant"]  # 1/(1 − t), t/(1 − t) or 1


@dataclass(frozen=True)
class LossWeights:
    token_weight: TokenWeight = "linear"  # bound is m'/m, and linear is 2(1 - t)
    # inverse_signal is 1/(1 - t) and inverse_snr is t/(1 - t), both at most 10
    latent_weight: LatentWeight = "inverse_signal"
    gamma_disc: float = 1.0  # the weight of the tokens' loss
    gamma_cont: float = 1.0  # the weight of the latents' loss
    gamma_balance: float = 0.01  # moedit: the weight of the loss that keeps the experts in use
    # the latent is also predicted where it is dropped, with this weight
    gamma_dropped: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        for name in ("gamma_disc", "gamma_cont", "gamma_balance", "gamma_dropped"):
            require(getattr(self, name) >= 0, f"loss.{name} is {getattr(self, name)}. It cannot be negative.")


@dataclass(frozen=True)
class Conditioning:
    """What a training sequence is shown beside its noisy tokens. A run and its objective share these options."""

    # how often a masked token's latent is hidden: a probability, or drawn for each sequence
    p_r: Probability | Literal["uniform"] = "uniform"
    p_drop: Probability = 0.75  # the share of sequences that train without their latent, for guidance and ppl_bound
    p_prompt: Probability = 0.1  # the share with a clean prefix or clean stretches, which prompts and templates need


@dataclass(frozen=True)
class RewardOptions:
    names: list[str] = field(metadata={"option": None})  # from `reward`
    weights: list[float] | None = None  # one for each reward; null is 1
    group: int = 4  # samples for each prompt, which are judged against each other; batch_size counts samples
    kl: float = 0.0  # the pull towards the starting model
    ordinary: float = 0.3  # the weight of the checkpoint's own loss on each group's row, which keeps its perplexity
    critic_lr: float = 1e-3  # the critic's learning rate
    critic_head_start: int = 60  # steps in which only the critic learns

    def __post_init__(self) -> None:
        for name in self.names:
            require_registered("reward", name, "reward")
        require(len(self.weights or self.names) == len(self.names), "Give rewards.weights a number for each reward.")
        require(
            self.group >= 2, f"rewards.group is {self.group}. A sample is judged against its group, so use 2 or more."
        )
        for name in ("kl", "ordinary", "critic_lr", "critic_head_start"):
            require(getattr(self, name) >= 0, f"rewards.{name} is {getattr(self, name)}. It cannot be negative.")

    @property
    def weighted(self) -> dict[str, float]:
        return dict(zip(self.names, self.weights or [1.0] * len(self.names), strict=True))

    @staticmethod
    def gather(config: dict[str, Any]) -> dict[str, Any]:
        """The `rewards` section of a config, with the names that `reward` gives."""
        names = [config["reward"]] if isinstance(config.get("reward"), str) else config.get("reward")
        return config.get("rewards", {}) | {"names": names or []}


@dataclass(frozen=True)
class ScheduleShape:
    lag: float = 1.0  # the masked share is 1 - (1 - t)^lag, so above 1 the tokens stay masked while the latents form
    latent_scale: float = 1.0  # the clean latent is the encoder's standardised state times this

    def __post_init__(self) -> None:
        require(self.lag >= 1, f"schedule.lag is {self.lag}. Use 1 (one clock) or more (the latents lead).")
        require(self.latent_scale > 0, f"schedule.latent_scale is {self.latent_scale}. It must be above 0.")


@dataclass(frozen=True)
class _Path:
    path: LatentPath = "vp"  # a schedule's first argument, which a run gives as latent_path


@dataclass(frozen=True)
class ScheduleOptions(ScheduleShape, _Path):
    latents_only: bool = False  # m(t) = 1 for every t > 0: the limit of an infinite lag
