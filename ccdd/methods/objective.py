"""The parts that losses share, and the way for a plug-in to change only the loss of a built-in method."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ccdd.common.registry import register
from ccdd.diffusion.clean import CleanBatch
from ccdd.diffusion.denoiser import Denoised, Inputs, Routing, Trainable, TrainableHead, places_of
from ccdd.diffusion.noise import Noise
from ccdd.diffusion.settings import Conditioning, LossWeights

TIME_MARGIN = 1e-4  # training times keep this far from 0 and 1, where weights diverge


class Loss(NamedTuple):
    """One term of a loss.

    Args:
        value: A sum, not a mean. It is divided by the tokens of the whole step, however that is split up.
        weight: Its factor in the total. With 0 it is only logged.
        over: The tokens that it is divided by. The real ones include the prompts.

    Example:
        ccdd.Loss(squared_errors.sum(), weight=0.1, over="real")
    """

    value: Tensor
    weight: float = 1.0
    over: Literal["scored", "real"] = "scored"

    def mean(self, scored: int, real: int) -> Tensor:
        return self.value / (scored if self.over == "scored" else real)


class Losses(NamedTuple):
    """What a method's `loss` returns.

    Args:
        terms: Each is logged as `train/<name>`, and their weighted sum is minimised.
        head_rows: The positions that the vocabulary head was applied to, for MFU.
        routing: That of the network's output, to log its experts' load.
        passes: The network's passes over the batch, for MFU. One without a gradient counts a third.

    Example:
        ccdd.Losses({"token_loss": ccdd.Loss(nats.sum())})
    """

    terms: dict[str, Loss]
    head_rows: int = 0
    routing: Routing | None = None
    passes: float = 1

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


def stratified_times(noise: Noise, batch_size: int) -> Tensor:
    """[B]. `noise.index` holds each row's slot among the step's `batch_size`."""
    return TIME_MARGIN + (1 - 2 * TIME_MARGIN) * noise.strata("time", batch_size)


def denoise(network: Trainable, clean: CleanBatch, corrupted: Corrupted, noise: Noise) -> Denoised:
    """A training pass. Under self-conditioning, half the rows are also shown the estimate of a first pass."""
    inputs = Inputs(corrupted.tokens, corrupted.latents, corrupted.m, corrupted.t, clean.attention_mask)
    if network.self_conditioning and corrupted.has_latent is not None:
        with torch.no_grad():
            first = network(inputs).latents
        torch.clear_autocast_cache()  # weights cast under no_grad would be reused, and get no gradient
        assert first is not None
        given = corrupted.has_latent & (noise.uniform("self") < 0.5)
        inputs = inputs._replace(estimate=first * given[:, None, None])
    return network(inputs)


@register("objective", "denoising")
@dataclass(frozen=True)
class Objective(Conditioning, LossWeights):
    """A loss's options. A plug-in's subclass may also replace any of a loss's three steps, which by default are those
    of `process`, the run's method.

    Its arguments are the run's `loss` options, `p_r`, `p_drop` and `p_prompt`. `loss.options` sets a subclass's own.

    Example:
        @ccdd.register("objective", "small_states")
        @dataclass(frozen=True)
        class SmallStates(ccdd.Objective):
            weight: float = 1e-3

            def score(self, head, process, clean, corrupted, output):
                penalty = ccdd.Loss(output.hidden[clean.scored].square().mean(1).sum(), self.weight)
                return super().score(head, process, clean, corrupted, output) | {"penalty": penalty}
    """

    def corrupt(self, process: Any, clean: CleanBatch, noise: Noise, batch_size: int) -> Corrupted:
        return process.corrupt(clean, noise, stratified_times(noise, batch_size))

    def predict(self, model: Trainable, clean: CleanBatch, corrupted: Corrupted, noise: Noise) -> Denoised:
        return denoise(model, clean, corrupted, noise)

    def score(
        self, head: TrainableHead, process: Any, clean: CleanBatch, corrupted: Corrupted, output: Denoised
    ) -> dict[str, Loss]:
        return process.score(head, clean, corrupted, output) | process.balance(clean, output)

    def cost(self, loops: int) -> float:
        """A step's arithmetic, in ordinary steps of a network that runs its blocks once."""
        return loops
