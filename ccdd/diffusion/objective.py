"""The training loss: L = γ_disc · L_disc + γ_cont · L_cont."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from ccdd.common.registry import register
from ccdd.diffusion.denoiser import Denoised, Inputs, Routing, Trainable, TrainableHead
from ccdd.diffusion.noise import Noise
from ccdd.diffusion.process import Clean, Process
from ccdd.diffusion.settings import ObjectiveOptions

TIME_MARGIN = 1e-4  # training times keep this far from 0 and 1, where weights diverge
MAX_LATENT_WEIGHT = 10.0
ROUND = 64  # rows of the head, for a GPU's matrix kernels


class Loss(NamedTuple):
    """A sum, not a mean: it is divided by the tokens of the whole step, however that is split up."""

    value: Tensor
    weight: float = 1.0  # in the total; with 0 it is only logged
    over: Literal["scored", "real"] = "scored"  # the tokens that it is a mean over: real ones include the prompts

    def mean(self, scored: int, real: int) -> Tensor:
        return self.value / (scored if self.over == "scored" else real)


class Losses(NamedTuple):
    terms: dict[str, Loss]  # each is logged as train/<name>
    head_rows: int  # positions that the vocabulary head was applied to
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
    needed: Tensor  # [B, L] bool: where the head is applied
    latents: Tensor | None = None  # [B, L, d], zero where they are dropped
    kept: Tensor | None = None  # [B] bool: the rows whose latents are not dropped
    head_rows: int | None = None  # how many positions are needed, if that is known without reading the device

    def positions(self) -> tuple[Tensor, Tensor, Tensor]:
        """The needed rows and columns, at a weight of 1. A known count is rounded up with others, at weight 0."""
        flat, length = self.needed.flatten(), self.needed.shape[1]
        if self.head_rows is None:
            places = flat.nonzero()[:, 0]
        else:
            places = (~flat).byte().argsort(stable=True)[: -(-self.head_rows // ROUND) * ROUND]
        return places // length, places % length, flat[places].float()


@register("objective", "denoising")
@dataclass(frozen=True)
class Objective(ObjectiveOptions):
    """Corrupts, predicts and scores, in three steps that a subclass may replace. Its own fields are its options."""

    jumps: ClassVar[bool] = False  # whether it needs a network that reads its latent through the head

    def __call__(
        self, model: Trainable, process: Process, clean: Clean, noise: Noise, batch_size: int, count: int | None = None
    ) -> Losses:
        """`noise.index` holds each row's slot among the step's `batch_size`, over which times are stratified.

        With `count`, the sum of `head_rows`, nothing here waits for the device.
        """
        clean = clean if model.latent_dim else clean._replace(latents=None)
        corrupted = self.corrupt(process, clean, noise, batch_size)._replace(head_rows=count)
        output = self.predict(model, clean, corrupted, noise)
        terms = self.score(model.head, process, clean, corrupted, output)
        return Losses(terms, int(corrupted.needed.sum()) if count is None else count, output.routing)

    def head_rows(self, process: Process, clean: Clean, noise: Noise, batch_size: int) -> list[int]:
        """How many positions of each row will need the head. The CPU can tell, as any device draws the same noise."""
        return self.corrupt(process, clean, noise, batch_size).needed.sum(1).tolist()

    def corrupt(self, process: Process, clean: Clean, noise: Noise, batch_size: int) -> Corrupted:
        """`clean.latents` is None for a model of tokens alone, and when only the needed positions are wanted."""
        if not process.diffuses:
            tokens, _, m, t, *_ = process.direct_inputs(clean)
            return Corrupted(t, m, tokens, clean.scored)
        corrupted = self.corrupt_tokens(process, clean, noise, self.times(noise, batch_size))
        if clean.latents is None:
            return corrupted
        p_r = noise.uniform("p_r", 1) if isinstance(self.p_r, str) else self.p_r
        kept = noise.uniform("drop") >= self.p_drop
        latents = process.noisy_latents(clean, corrupted.tokens, corrupted.t, p_r, noise) * kept[:, None, None]
        return corrupted._replace(latents=latents, kept=kept)

    def times(self, noise: Noise, batch_size: int) -> Tensor:
        return TIME_MARGIN + (1 - 2 * TIME_MARGIN) * noise.strata("time", batch_size)

    def corrupt_tokens(self, process: Process, clean: Clean, noise: Noise, t: Tensor) -> Corrupted:
        m = process.schedule.token_clock(t)
        if not process.tokens.masks_only:
            m = m.clamp(max=1 - TIME_MARGIN)
        if self.p_prompt > 0:
            clean = clean._replace(scored=clean.scored & ~random_prompts(clean.scored, self.p_prompt, noise))
        tokens = process.noisy_tokens(clean, m, noise)
        needed = clean.scored & (tokens == process.tokens.mask_id) if process.tokens.masks_only else clean.scored
        return Corrupted(t, m, tokens, needed)

    def predict(self, model: Trainable, clean: Clean, corrupted: Corrupted, noise: Noise) -> Denoised:
        inputs = Inputs(corrupted.tokens, corrupted.latents, corrupted.m, corrupted.t, clean.attention_mask)
        if model.self_conditioning and corrupted.kept is not None:
            with torch.no_grad():
                first = model(inputs).latents
            torch.clear_autocast_cache()  # weights cast under no_grad would be reused, and get no gradient
            assert first is not None
            inputs = inputs._replace(estimate=first * (corrupted.kept & (noise.uniform("self") < 0.5))[:, None, None])
        return model(inputs)

    def score(
        self, head: TrainableHead, process: Process, clean: Clean, corrupted: Corrupted, output: Denoised
    ) -> dict[str, Loss]:
        terms = {"token_loss": Loss(self.token_loss(head, process, clean, corrupted, output.hidden), self.gamma_disc)}
        if output.latents is not None and corrupted.kept is not None:
            errors = clean.over_real((output.latents.float() - process.target(clean)).square().mean(-1))
            if self.gamma_dropped:
                terms["dropped_latent_loss"] = Loss((errors * ~corrupted.kept).sum(), self.gamma_dropped, "real")
            errors = errors * corrupted.kept
            weighted = (errors * self._latent_weights(corrupted.t).float()).sum()
            terms["latent_loss"] = Loss(weighted, self.gamma_cont, "real")
            terms["latent_error"] = Loss(errors.detach().sum(), 0.0, "real")
        return terms | self.balance(clean, output)

    def balance(self, clean: Clean, output: Denoised) -> dict[str, Loss]:
        if output.routing is None:
            return {}
        balance = clean.over_real(output.routing.imbalance[:, None].expand(clean.tokens.shape)).sum()
        return {"balance_loss": Loss(balance, self.gamma_balance, "real")}

    def token_weights(self, process: Process, t: Tensor, m: Tensor) -> Tensor:
        if self.token_weight == "linear":
            return 2 * (1 - t)
        return process.schedule.token_speed(t) / m if self.token_weight == "bound" else torch.ones_like(t)

    def _latent_weights(self, t: Tensor) -> Tensor:
        if self.latent_weight == "constant":
            return torch.ones_like(t)
        return ((t if self.latent_weight == "inverse_snr" else 1) / (1 - t)).clamp(max=MAX_LATENT_WEIGHT)

    def token_loss(
        self, head: TrainableHead, process: Process, clean: Clean, corrupted: Corrupted, hidden: Tensor
    ) -> Tensor:
        """The weighted sum over the needed positions. `hidden` is [B, L, D]."""
        noising, (rows, columns, used) = process.tokens, corrupted.positions()
        hidden, targets = hidden[rows, columns], clean.tokens[rows, columns]
        if not process.diffuses:
            return head.cross_entropy(hidden, targets, used)
        t, m = corrupted.t[rows], corrupted.m[rows]
        weights = self.token_weights(process, t, m)
        if noising.masks_only:
            return head.cross_entropy(hidden, targets, weights.float() * used)

        noisy = corrupted.tokens[rows, columns]
        if self.token_weight == "bound":
            jumps = noising.rate(noisy, m) / noising.probability(noisy, (noisy == targets).double(), m)
            weights = process.schedule.token_speed(t) * jumps
        else:
            # GIDD+: a random token counts half as much as a mask, and a clean one hardly at all. The divergence at
            # a mask is about (1 − m) times the cross-entropy, which the division undoes.
            untouched = (noising.odds or 1.0) / noising.vocab_size * (m / (1 - m)).sqrt()
            relative = torch.where(noisy == targets, untouched.clamp(max=1), 1.0 + (noisy == noising.mask_id)) / 2
            weights = weights * relative / (1 - m)

        def criterion(logits: Tensor, part: slice) -> Tensor:
            return noising.divergence(logits, targets[part], noisy[part], m[part])

        return head.weighted_loss(hidden, criterion, weights.float() * used)


def random_prompts(scored: Tensor, probability: float, noise: Noise) -> Tensor:
    """[B, L] bool: positions to leave clean at any noise level, as sampling does with a prompt or a template.

    A chosen sequence gets a prefix, or (half the time) every other stretch between four random cuts.
    """
    place = (scored.cumsum(1) - 0.5) / scored.sum(1, keepdim=True).clamp(min=1)
    cuts = noise.uniform("cuts", 4)
    chosen, is_prefix, parity = noise.uniform("prompt", 3, 1).unbind(1)
    stretch = (place[..., None] > cuts[:, None]).sum(-1)
    given = torch.where(is_prefix < 0.5, place < cuts[:, :1], (stretch % 2 == 0) == (parity < 0.5))
    return given & (chosen < probability)
