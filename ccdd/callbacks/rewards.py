"""The rewards that are functions of text, and the held-out figures that pick a post-trained run's best checkpoint."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from ccdd.common.errors import UserError, first_line, require
from ccdd.common.registry import lookup, register
from ccdd.data.batch import Batch
from ccdd.data.corpus import Anchor, Source
from ccdd.data.sources.chats import PairColumns
from ccdd.data.sources.readers import read_whole
from ccdd.data.sources.text import TextSource
from ccdd.diffusion.clean import Clean
from ccdd.evaluation.probing import graders
from ccdd.evaluation.sweep.closeness import Reference
from ccdd.models.generate import Sample
from ccdd.models.held_out import samples_of, spread
from ccdd.models.spec import ModelSpec
from ccdd.modules.data import TextDataModule
from ccdd.puzzles.source import PuzzleSource

log = logging.getLogger(__name__)
COLLAPSED = 0.5  # of the held-out text's own share of distinct rows
ASTRAY = 0.7  # of at most 1 bit. A model that outruns its critic writes nonsense, which is varied enough


@register("reward", "answer")
def answer(prompts: list[str], completions: list[str], reference: list[str], **_: Any) -> list[float]:
    """The reference's final number if it states one, and otherwise its very words."""
    return [float(graders.same_answer(*pair)) for pair in zip(completions, reference, strict=True)]


@dataclass(frozen=True)
class _WholeRows(PairColumns):
    """Also keeps each row's other columns, by its prompt."""

    header: list[str] = field(default_factory=list)
    rows: dict[str, dict[str, Any]] = field(default_factory=dict)

    def find(self, available: Sequence[str], place: str) -> list[int | None]:
        self.header[:] = available
        return [*range(len(available)), *super().find(available, place)]

    def record(self, values: Sequence[Any], place: str, number: int, anchor: Anchor) -> Any:
        record = super().record(values[len(self.header) :], place, number, anchor)
        self.rows[getattr(record, "prompt", "")] = dict(zip(self.header, values, strict=False))
        return record


def _columns_by_prompt(source: Source, spec: ModelSpec) -> dict[str, dict[str, Any]]:
    if not isinstance(source, TextSource) or source.layout != "pairs":
        return {}
    columns, tokenizer = _WholeRows(source.columns.names, source.max_record_bytes), spec.tokenizer
    for file, options in (source.files("train") | source.files("valid")).items():
        with suppress(UserError):  # preparation has refused or counted any bad record
            list(read_whole(file, replace(options, columns=columns)))
    return {tokenizer.decode(tokenizer.encode(prompt)).strip(): row for prompt, row in columns.rows.items()}


class TextJudge:
    """The weighted sum of reward functions. A failure gives NaN, so that the step changes nothing, and is kept."""

    def __init__(self, weights: dict[str, float], spec: ModelSpec, source: Source) -> None:
        self.spec, self.source, self.weights = spec, source, weights
        self.failure: UserError | None = None
        require("puzzle" not in weights or isinstance(source, PuzzleSource), "reward=puzzle needs puzzles as data.")
        require("answer" not in weights or spec.layout in ("pairs", "chat"), "reward=answer needs pairs or chats.")
        self.functions = {name: self._puzzle if name == "puzzle" else lookup("reward", name) for name in weights}
        self.columns = _columns_by_prompt(source, spec) if weights.keys() - {"puzzle", "answer"} else {}

    def _puzzle(self, prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        assert isinstance(self.source, PuzzleSource)
        return [float(self.source.rules.grade(*pair)) for pair in zip(prompts, completions, strict=True)]

    def _scores(self, function: Callable[..., Any], rows: Sequence[Sample], completions: list[str]) -> list[float]:
        prompts = ["".join(given.text for given in row.canvas.given).removesuffix("\n") for row in rows]
        found = [self.columns.get(prompt.strip(), {}) for prompt in prompts]
        columns: dict[str, Any] = {"reference": [row.answer for row in rows]}
        columns |= {name: [row.get(name) for row in found] for name in set().union(*found)}
        columns |= {"prompts": prompts, "completions": completions}
        scores = [0.0 if score is None else float(score) for score in function(**columns)]  # None: it does not apply
        if len(scores) != len(rows) or not all(map(math.isfinite, scores)):
            raise ValueError(f"it gave {scores[:4]} for {len(rows)} sample(s)")
        return scores

    def rewards(self, rows: Sequence[Sample], completions: list[str]) -> Tensor:
        total = torch.zeros(len(rows))
        for name, function in self.functions.items():
            try:
                total += self.weights[name] * torch.tensor(self._scores(function, rows, completions))
            except Exception as error:  # a user's function raises anything
                culprit = "a whole batch, though on no sample alone"
                for row, text in zip(rows, completions, strict=True):
                    try:
                        self._scores(function, [row], [text])
                    except Exception:
                        culprit = f"the sample {text!r:.500}, written for the row {row.text!r:.300}"
                        break
                self.failure = UserError(f"The reward {name} failed on {culprit}: {first_line(error)}")
                return total * torch.nan
        return total

    def __call__(self, prompts: Clean, tokens: Tensor) -> Tensor:
        scored, index = prompts.scored.cpu(), torch.arange(len(tokens))
        real = torch.ones_like(scored) if prompts.attention_mask is None else prompts.attention_mask.cpu()
        rows, written = (
            samples_of(Batch(ids.cpu(), real, scored, index, index, True), self.spec.tokenizer, self.spec.layout)
            for ids in (prompts.tokens, tokens)
        )
        return self.rewards(rows, [sample.answer for sample in written]).to(tokens.device)


class HeldOutRewards(Callback):
    """Logs `val/merit`: the mean reward on held-out prompts, less the n-gram distance from held-out text if a critic
    rewards. A critic changes as it learns, so its own score says nothing over time. Collapsed samples have no merit.
    """

    def __init__(self, data: TextDataModule, judge: TextJudge | None, with_critic: bool, count: int) -> None:
        self.judge, self.batch_size = judge, data.eval_batch_size
        self.reference = Reference(data.valid, data.tokenizer, count) if with_critic else None
        rows = self.reference.rows if self.reference else spread(len(data.valid), count)
        self.rows = samples_of(data.valid.batch(rows), data.tokenizer, data.source.layout)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        with pl_module.as_model() as model:
            canvases = [row.canvas for row in self.rows]
            samples = model.sample(canvases, model.spec.sampler, pl_module.recipe.validation_seed, self.batch_size)
        variety, usual = (len({sample.text for sample in group}) / len(group) for group in (samples, self.rows))
        figures, merit = {"val/variety": variety}, 0.0
        if self.judge is not None:
            merit = figures["val/reward"] = fmean(self.judge.rewards(self.rows, [s.answer for s in samples]).tolist())
        if self.reference is not None and self.reference.size:
            texts = [sample.tokens[sample.canvas.given_end :] for sample in samples]
            figures["val/js"] = self.reference.divergences([texts])[f"js_{self.reference.shown_order}"][0] or 0.0
            merit -= figures["val/js"]
            if figures["val/js"] > ASTRAY:
                log.warning(
                    "The samples are far from the held-out text. If they were closer before, raise rewards.kl, "
                    "or lower optimizer.lr."
                )
        if variety < COLLAPSED * usual:
            merit = torch.nan
            log.warning(
                f"The model has collapsed: only {variety:.0%} of its samples are distinct, against {usual:.0%} of the "
                "held-out rows. best.ckpt stays an earlier one. Raise rewards.kl, or lower optimizer.lr."
            )
        pl_module.record(figures | {"val/merit": merit})
