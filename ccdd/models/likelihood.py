"""The likelihood figures, for validation and `task=perplexity` alike. docs/evaluating.md says what each means."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ccdd.data.store import Batch
from ccdd.diffusion.clean import CleanBatch, LikelihoodRequest
from ccdd.diffusion.denoiser import Denoiser
from ccdd.diffusion.noise import GOLDEN_RATIO, Noise
from ccdd.encoders.base import Encoder, by_blocks, targets
from ccdd.methods.paths import nats_in_passes
from ccdd.models.huggingface.network import framed
from ccdd.models.settings import LikelihoodSettings
from ccdd.models.spec import ModelSpec
from ccdd.sampling.canvas import Framing

GROUPS = 20


def clean_batch(batch: Batch, spec: ModelSpec, encoder: Encoder | None) -> CleanBatch:
    """The batch with its targets: from the cache if they came with it, else from one encoder pass."""
    mask = batch.attention_mask
    if spec.framing != Framing():
        return framed(CleanBatch(batch.tokens, batch.scored, mask), spec.framing)
    if encoder is None:
        return CleanBatch(batch.tokens, batch.scored, mask)
    encoder = by_blocks(encoder, spec.method.block_length)
    latents = targets(encoder, batch) if batch.latents is None else batch.latents.float()
    reencode = partial(targets, encoder, batch) if spec.latent_masking == "reencode" else None
    return CleanBatch(batch.tokens, batch.scored, mask, latents, reencode)


def counted_tokens(batch: Batch, spec: ModelSpec) -> Tensor:
    """[B]: the scored tokens, up to the one that ends a row's text. The filling after it adds cost, but no tokens."""
    if not spec.fills_rows:
        return batch.scored.sum(1)
    ends = [spec.tokenizer.eos_id, *([spec.tokenizer.chat.end] if spec.layout == "chat" else [])]
    is_end = batch.scored & torch.isin(batch.tokens, batch.tokens.new_tensor(ends))
    return (batch.scored & (is_end.cumsum(1) == is_end.long())).sum(1)


def _per_token(nats: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Σ nats / Σ tokens over independent groups, and its standard error."""
    mean, count = nats.sum() / tokens.sum(), tokens.count_nonzero()
    residual = (nats - mean * tokens).square().sum()
    return mean, ((residual * count / (count - 1)).sqrt() / tokens.sum()).where(count > 1, torch.nan)


def perplexity_ratio(sums: Tensor, baseline: Tensor) -> tuple[float, float]:
    """From the `sums` of two `NatsPerToken` over the same rows. Its error is paired: what they share cancels."""
    difference, stderr = _per_token(sums[0] - baseline[0], sums[1])
    return float(difference.exp()), float(difference.exp() * stderr)


class NatsPerToken(nn.Module):
    """Σ nats / Σ tokens over sequences, with the standard error of that ratio.

    Sequences whose noise levels are stratified together are not independent, so the error is taken between groups
    that were stratified separately. It covers both the choice of text and the estimator's noise.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sums: Tensor = nn.Buffer(torch.zeros(3, GROUPS, dtype=torch.float64))

    def update(self, nats: Tensor, tokens: Tensor, text_bytes: Tensor, group: Tensor) -> None:
        """Each is [B]. A sequence without scored tokens counts for nothing."""
        terms = torch.stack([nats.double(), tokens.double(), text_bytes.double()])
        self.sums.index_add_(1, group, terms.where(tokens > 0, 0))

    def over_ranks(self) -> Tensor:
        sums = self.sums.clone()
        if dist.is_initialized():
            dist.all_reduce(sums)
        return sums

    def compute(self) -> dict[str, Tensor]:
        (nats, tokens, text_bytes), (mean, stderr) = (sums := self.over_ranks()).sum(1), _per_token(sums[0], sums[1])
        return {"nats": mean, "stderr": stderr, "bits_per_byte": nats / text_bytes / math.log(2), "tokens": tokens}


class Likelihoods(nn.Module):
    """A row's noise follows from (seed, row), so no figure depends on the batch size or the number of devices."""

    def __init__(
        self,
        spec: ModelSpec,
        encoder: Encoder | None,
        settings: LikelihoodSettings,
        seed: int,
        joint: bool = False,
        passes: Sequence[int] = (),
    ) -> None:
        """`joint` asks for `nll_joint_bound`, which is otherwise computed only where it is the one bound."""
        super().__init__()
        self.spec, self.encoder, self.settings, self.seed = spec, encoder, settings, seed
        first, others = list(spec.method.figures)[:1], list(spec.method.figures)[1:]
        others = [] if spec.is_joint and encoder is None else others
        names = first + [name for name in others if joint or name != "nll_joint_bound"]
        self.passes = {f"ppl_in_passes/{count}": count for count in passes}
        names += self.passes
        self.metrics = {name: NatsPerToken() for name in names}
        self.registered = nn.ModuleDict(self.metrics)  # so that they follow this module to its device

    @torch.no_grad()
    def update(self, model: Denoiser, batch: Batch) -> None:
        draws = 1 if self.spec.method.exact else self.settings.draws
        noise = Noise(batch.index, ("likelihood", self.seed))
        # Levels are spread over a row's draws, and over the rows of its group.
        group = batch.index % GROUPS
        first = Noise(group, noise.context).uniform("level", dtype=torch.float64)
        offset = (first + (batch.index // GROUPS).double() * GOLDEN_RATIO) % 1
        pad_id = self.encoder.pad_id if self.encoder and self.spec.layout == "packed" else None
        for name, metric in self.metrics.items():
            rows = batch
            if name == "ppl_paper" and pad_id is not None:
                real = batch.real & (batch.tokens != pad_id)  # the authors take Qwen's separator for padding
                rows = replace(batch, real=real, scored=batch.scored & real, padded=True, latents=None)
            clean = clean_batch(rows, self.spec, None if name == "ppl_bound" or name in self.passes else self.encoder)
            if name in self.passes:
                sampler = replace(self.spec.sampler, steps=self.passes[name])
                ends = self.spec.tokenizer.ends if self.spec.fills_rows else ()
                nats = [nats_in_passes(self.spec.method, model, clean, sampler, noise, draws, ends)]
            else:
                nats = []
                for draw in range(draws):
                    asked = LikelihoodRequest((draw + offset) / draws, name, self.settings.p_r, self.settings.t_min)
                    nats.append(self.spec.method.likelihood(model, clean._replace(asked=asked), noise.fork(draw))[name])
            metric.update(torch.stack(nats).mean(0), counted_tokens(rows, self.spec), batch.text_bytes, group)

    def finish(self) -> dict[str, float]:
        """The figures over all ranks since the last call."""
        figures: dict[str, float] = {}
        for name, metric in self.metrics.items():
            result, metric.sums = metric.compute(), torch.zeros_like(metric.sums)
            value, stderr = result["nats"], result["stderr"]
            if name.startswith("ppl"):
                value, stderr = value.exp(), value.exp() * stderr
            figures |= {name: float(value), f"{name}_stderr": float(stderr)}
            figures.setdefault("tokens", int(result["tokens"]))
            if name == next(iter(self.metrics)) and result["bits_per_byte"].isfinite():  # or the bytes are not known
                figures["bits_per_byte"] = float(result["bits_per_byte"])
        return figures
