"""Losses, and the way to change only the loss of a built-in method."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from ccdd.backbones.architecture import Architecture
from ccdd.common.errors import require
from ccdd.common.registry import register
from ccdd.diffusion.clean import Clean
from ccdd.diffusion.denoiser import Denoised, Inputs, Routing, Trainable, TrainableHead, places_of
from ccdd.diffusion.noise import Noise
from ccdd.diffusion.settings import ObjectiveOptions

TIME_MARGIN = 1e-4  # training times keep this far from 0 and 1, where weights diverge


class Loss(NamedTuple):
    """A sum, not a mean: it is divided by the tokens of the whole step, however that is split up."""

    value: Tensor
    weight: float = 1.0  # in the total; with 0 it is only logged
    over: Literal["scored", "real"] = "scored"  # the tokens that it is a mean over: real ones include the prompts

    def mean(self, scored: int, real: int) -> Tensor:
        return self.value / (scored if self.over == "scored" else real)


class Losses(NamedTuple):
    terms: dict[str, Loss]  # each is logged as train/<name>
    head_rows: int = 0  # positions that the vocabulary head was applied to, for MFU
    routing: Routing | None = None
    passes: float = 1  # over the batch; one without a gradient counts a third

    def total(self, scored: int, real: int) -> Tensor:
        """This part's share of the mean loss of a step that has so many scored and real tokens."""
        first, *others = (
            term._replace(value=term.weight * term.value).mean(scored, real) for term in self.terms.values()
        )
        return sum(others, first)


class Corrupted(NamedTuple):
    """A batch after the forward process."""

    t: Tensor  # [B]
    m: Tensor  # [B]: the token clock
    tokens: Tensor  # [B, L]
    needed: Tensor  # [B, L] bool: the loss mask
    latents: Tensor | None = None  # [B, L, d], zero where they are dropped
    has_latent: Tensor | None = None  # [B] bool: the rows whose latents are not dropped
    head_rows: int | None = None  # how many positions are needed, if that is known without reading the device

    def positions(self) -> tuple[Tensor, Tensor, Tensor]:
        """The needed rows and columns, at a weight of 1. A known count is rounded up with others, at weight 0."""
        places, used = places_of(self.needed, self.head_rows)
        return *places, used

    def count(self) -> int:  # type: ignore[override]
        return int(self.needed.sum()) if self.head_rows is None else self.head_rows


@register("objective", "denoising")
@dataclass(frozen=True)
class Objective(ObjectiveOptions):
    """Corrupts, predicts and scores, in three steps that a subclass may replace. Its own fields are its options.

    `process` is the run's method, which has the mathematics of the first and the last step.
    """

    extends: ClassVar[Any] = None  # a subclass of a method, if sampling and likelihood change with this loss
    trains_memory: ClassVar[bool] = False
    silent_start: ClassVar[bool] = False  # the network is to take the latent at time 1, which is pure noise, as zeros

    def __call__(self, network: Trainable, process: Any, clean: Clean, noise: Noise) -> Losses:
        corrupted = self.corrupt(process, clean, noise, clean.step_rows)._replace(head_rows=clean.head_rows)
        output = self.predict(network, clean, corrupted, noise)
        return Losses(self.score(network.head, process, clean, corrupted, output), corrupted.count(), output.routing)

    def corrupt(self, process: Any, clean: Clean, noise: Noise, batch_size: int) -> Corrupted:
        """`noise.index` holds each row's slot among the step's `batch_size`, over which times are stratified."""
        return process.corrupt(clean, noise, stratified_times(noise, batch_size))

    def predict(self, model: Trainable, clean: Clean, corrupted: Corrupted, noise: Noise) -> Denoised:
        inputs = Inputs(corrupted.tokens, corrupted.latents, corrupted.m, corrupted.t, clean.attention_mask)
        if model.self_conditioning and corrupted.has_latent is not None:
            with torch.no_grad():
                first = model(inputs).latents
            torch.clear_autocast_cache()  # weights cast under no_grad would be reused, and get no gradient
            assert first is not None
            given = corrupted.has_latent & (noise.uniform("self") < 0.5)
            inputs = inputs._replace(estimate=first * given[:, None, None])
        return model(inputs)

    def score(
        self, head: TrainableHead, process: Any, clean: Clean, corrupted: Corrupted, output: Denoised
    ) -> dict[str, Loss]:
        return process.score(head, clean, corrupted, output) | self.balance(clean, output)

    def balance(self, clean: Clean, output: Denoised) -> dict[str, Loss]:
        if output.routing is None:
            return {}
        balance = clean.over_real(output.routing.imbalance[:, None].expand(clean.tokens.shape)).sum()
        return {"balance_loss": Loss(balance, self.gamma_balance, "real")}

    def head_rows(self, process: Any, clean: Clean, noise: Noise) -> list[int]:
        """`clean` is on the CPU and has no latents. Any device draws the same noise."""
        return self.corrupt(process, clean, noise, clean.step_rows).needed.sum(1).tolist()

    def other_head_rows(self, process: Any, clean: Clean, noise: Noise) -> int:
        """Its further products with the vocabulary, in trained rows of the head."""
        return 0

    def cost(self, loops: int) -> float:
        """A step's arithmetic, in ordinary steps of a network that runs its blocks once."""
        return loops

    def require_fit(self, process: Any, architecture: Architecture) -> None:
        require(
            self.trains_memory or not architecture.memory,
            "model.memory=true is only learned from passes in a row. Add objective=rollout.",
        )


def stratified_times(noise: Noise, batch_size: int) -> Tensor:
    return TIME_MARGIN + (1 - 2 * TIME_MARGIN) * noise.strata("time", batch_size)


def require_whole_masked_rows(process: Any, architecture: Architecture, name: str) -> None:
    """For a loss that imitates the passes of a sampler."""
    unmasks = process.fills_masks and process.tokens.masks_only and not process.exact
    require(
        unmasks and not architecture.self_conditioning,
        f"loss.name={name} is for mdlm, mdit, mmdit and moedit, with noise=mask and without model.self_conditioning.",
    )
    require(not process.block_length, f"loss.name={name} works on whole rows. Set block_length=null, or change it.")
