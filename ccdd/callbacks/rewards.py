"""The rewards that are functions of text, and the held-out figures that pick a post-trained run's best checkpoint."""

import asyncio
import inspect
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from ccdd.common.errors import UserError, first_line, require
from ccdd.common.registry import lookup, register
from ccdd.common.storage import write_text
from ccdd.data.store import Batch, Split
from ccdd.diffusion.clean import CleanBatch
from ccdd.evaluation.probing import graders
from ccdd.evaluation.sweep.closeness import Reference, ngram_keys
from ccdd.formats.checkpoint import BEST, COLLAPSED, FOLDER
from ccdd.models.generate import Sample
from ccdd.models.held_out import samples_of, spread
from ccdd.modules.base import DiffusionModule
from ccdd.modules.data import TextDataModule
from ccdd.puzzles.source import PuzzleSource

BUILT_IN = ("puzzle", "answer")  # they read plain texts, and no columns
# A collapse leaves less than this of the held-out text's share of distinct replies, and of the starting model's.
LEAST_VARIETY = 0.5
PRECISION_BYTES = 6  # the length of the n-grams of `val/precision`, which have at least two tokens


@register("reward", "answer")
def answer(completions: list[str], reference: list[str]) -> list[float]:
    """The reference's final number if it states one, and otherwise its very words."""
    return [float(graders.same_answer(*pair)) for pair in zip(completions, reference, strict=True)]


def _reply(sample: Sample) -> str:
    return sample.answer if sample.canvas.given else sample.text


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all steps, since a function's client stays bound to it. It has a thread, since a notebook runs a loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="ccdd-rewards", daemon=True).start()
    return loop


def _scores(function: Callable[..., Any], arguments: dict[str, Any]) -> Tensor:
    """[B] float64, with NaN for None. A function without `**kwargs` gets only the arguments that it names."""
    count, named = len(arguments["completions"]), inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in named.values()):
        arguments = {name: value for name, value in arguments.items() if name in named}
    result = function(**arguments)
    if inspect.iscoroutine(result):
        result = asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
    scores = [None if score is None else float(score) for score in result]
    if len(scores) != count or not all(score is None or math.isfinite(score) for score in scores):
        raise ValueError(f"it gave {scores[:4]} for {count} sample(s)")
    return torch.tensor([math.nan if score is None else score for score in scores], dtype=torch.float64)


class TextJudge:
    """The weighted sum of reward functions, which are called as trl calls them."""

    def __init__(self, weights: dict[str, float], module: DiffusionModule, data: TextDataModule) -> None:
        self.weights, self.module, self.spec, self.data = weights, module, module.spec, data
        self.logged: dict[str, list[float]] = defaultdict(list)  # what the functions want in the log
        require(
            "puzzle" not in weights or isinstance(data.source, PuzzleSource), "reward=puzzle needs puzzles as data."
        )
        require("answer" not in weights or self.spec.layout in ("pairs", "chat"), "reward=answer needs pairs or chats.")
        for split in (data.train, data.valid) if weights.keys() - set(BUILT_IN) else ():
            if split is not None:
                split.examples([])  # reads them now, so that a fault in the file is not laid to a reward

    def _puzzle(self, prompts: list[str], completions: list[str]) -> list[float]:
        assert isinstance(self.data.source, PuzzleSource)
        return [float(self.data.source.rules.grade(*pair)) for pair in zip(prompts, completions, strict=True)]

    def _log_extra(self, column: str, values: Sequence[Any]) -> None:
        self.logged[column] += [float(value) for value in values if isinstance(value, Real)]

    def _token_ids(self, sample: Sample) -> list[int]:
        """Those that the model wrote. As in trl, they close with the end token, unless the room ran out before it."""
        tokenizer, places = self.spec.tokenizer, sample.canvas.tokens
        ids = [token for token, place in zip(sample.tokens, places, strict=False) if place == tokenizer.mask_id]
        end = tokenizer.chat.end if self.spec.layout == "chat" else tokenizer.eos_id
        return [*ids, end] if self.spec.fills_rows and len(sample.tokens) < len(places) else ids

    def _trl_arguments(self, written: list[Sample], split: Split | None, numbers: list[int]) -> dict[str, Any]:
        from transformers import TrainerState

        trainer, steps = self.module._trainer, self.module.schedule_steps
        arguments = {
            "completion_ids": [self._token_ids(sample) for sample in written],
            "trainer_state": TrainerState(global_step=trainer.global_step if trainer else 0, max_steps=steps),
            "log_metric": lambda name, value: self.logged[name].append(float(value)),
            "log_extra": self._log_extra,
        }
        if split is None or not numbers:
            return arguments
        examples = split.examples(numbers)
        if examples[0].prompt is not None:
            arguments["prompts"] = [example.prompt for example in examples]
        if isinstance(examples[0].prompt, list):
            arguments["completions"] = [[{"role": "assistant", "content": _reply(sample)}] for sample in written]
        own = {"reference": [example.reference for example in examples]} if examples[0].reference is not None else {}
        names = [name for name in split.column_names if name not in ("prompts", "completions")]
        return own | {name: [example.columns.get(name) for example in examples] for name in names} | arguments

    def _score(
        self, name: str, rows: list[Sample], written: list[Sample], split: Split | None, numbers: list[int]
    ) -> Tensor:
        arguments: dict[str, Any] = {
            "prompts": ["".join(given.text for given in row.canvas.given).removesuffix("\n") for row in rows],
            "completions": [_reply(sample) for sample in written],
            "reference": [row.answer for row in rows],
        }
        if name not in BUILT_IN:
            arguments |= self._trl_arguments(written, split, numbers)
        return _scores(self._puzzle if name == "puzzle" else lookup("reward", name), arguments)

    def rewards(self, rows: list[Sample], written: list[Sample], split: Split | None, numbers: list[int]) -> Tensor:
        """[B], NaN where every function gave None. Each sample was `written` for one of `rows`, which are the rows
        `numbers` of `split`. A failure gives infinity, so that the step changes nothing, and stops the run.
        """
        terms = []
        for name, weight in self.weights.items():
            try:
                terms.append(weight * self._score(name, rows, written, split, numbers))
            except Exception as error:  # a user's function raises anything
                culprit = "a whole batch, though on no sample alone"
                for place, (row, sample) in enumerate(zip(rows, written, strict=True)):
                    try:
                        self._score(name, [row], [sample], split, numbers[place : place + 1])
                    except Exception:
                        culprit = f"the sample {_reply(sample)!r:.500}, written for the row {row.text!r:.300}"
                        break
                self.module.failure = UserError(f"The reward {name} failed on {culprit}: {first_line(error)}")
                return torch.full((len(rows),), torch.inf, dtype=torch.float64)
        scores = torch.stack(terms)
        return scores.nansum(0).masked_fill(scores.isnan().all(0), torch.nan)

    def __call__(self, prompts: CleanBatch, tokens: Tensor) -> Tensor:
        scored, index = prompts.scored.cpu(), torch.arange(len(tokens))
        real = torch.ones_like(scored) if prompts.attention_mask is None else prompts.attention_mask.cpu()
        rows, written = (
            samples_of(Batch(ids.cpu(), real, scored, index, index, True), self.spec.tokenizer, self.spec.layout)
            for ids in (prompts.tokens, tokens)
        )
        numbers = [] if prompts.rows is None else prompts.rows.tolist()
        return self.rewards(rows, written, self.data.train, numbers).to(tokens.device)


def precision(texts: Sequence[Sequence[int]], reference: Sequence[Sequence[int]], n: int) -> float:
    """The mean share of a text's n-grams that the reference has. A repeated text or n-gram counts only once."""
    known = {key for text in reference for key in ngram_keys(text, n).tolist()}
    distinct = (ngram_keys(text, n).tolist() for text in set(map(tuple, texts)) if len(text) >= n)
    return sum(len(known.intersection(keys)) / len(keys) for keys in distinct) / len(texts)


class RewardFigures(Callback):
    """Logs `val/merit`: the mean reward on held-out prompts, plus the samples' n-gram precision if a critic rewards.

    A critic changes as it learns, so its own score says nothing over time. A collapse stops the run.
    """

    def __init__(self, rewards: Any, data: TextDataModule, folder: Path) -> None:
        self.data, self.judge, self.folder, self.first_variety = data, rewards.judge, folder / FOLDER, 1.0
        self.collapse: str | None = None  # the message that stopped the run
        count = data.valid_limit or len(data.valid)
        self.reference = Reference(data.valid, data.tokenizer, count) if rewards.critic else None
        self.numbers = self.reference.rows if self.reference else spread(len(data.valid), count)
        self.rows = samples_of(data.valid.batch(self.numbers), data.tokenizer, data.source.layout)

    def slack(self, monitor: str | None) -> float:
        """A critic's merit tells a gain from none, but cannot rank two gains, of which the later is usually better."""
        return 0.5 if monitor == "merit" and self.judge is None else 0.0

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.global_step == 0:
            for logger in trainer.loggers:  # `record` has kept that validation from them
                logger.log_metrics(pl_module.latest, step=0)
        if self.collapse and not pl_module.run["config"].get("allow_changes"):
            raise UserError(f"{self.collapse}\nTo train on from the collapsed model, add allow_changes=true.")
        self.collapse = None

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        if self.judge is not None and trainer.global_step % (trainer.log_every_n_steps or 1) == 0:  # type: ignore[attr-defined]
            pl_module.record({f"rewards/{name}": fmean(values) for name, values in self.judge.logged.items() if values})
            self.judge.logged.clear()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        with pl_module.as_model() as model:
            canvases, seed = [row.canvas for row in self.rows], pl_module.recipe.validation_seed
            samples = model.sample(canvases, model.spec.sampler, seed, self.data.eval_batch_size)
        variety, held_out = (len(set(map(_reply, group))) / len(group) for group in (samples, self.rows))
        figures, merit = {"val/variety": variety}, 0.0
        if self.judge is not None:
            logged, self.judge.logged = self.judge.logged, defaultdict(list)  # which is of training alone
            rewards = self.judge.rewards(self.rows, samples, self.data.valid, list(map(int, self.numbers)))
            merit = figures["val/reward"] = float(rewards.nanmean())
            self.judge.logged = logged
        if self.reference is not None and self.reference.size:
            texts = [sample.tokens[sample.canvas.given_end :] for sample in samples]
            figures["val/js"] = self.reference.divergences([texts])[f"js_{self.reference.shown_order}"][0] or 0.0
            order = min(max(2, round(PRECISION_BYTES / self.reference.bytes_per_token)), self.reference.copy_length)
            figures["val/precision"] = precision(texts, self.reference.rest, order)
            merit += figures["val/precision"]
        pl_module.record(figures | {"val/merit": merit})
        if trainer.global_step == 0:
            self.first_variety = variety
        elif variety < LEAST_VARIETY * (usual := min(held_out, self.first_variety)):
            best = self.folder / BEST
            self.collapse = (
                f"The model has collapsed: only {variety:.1%} of its replies are distinct, against {usual:.1%} in the "
                f"{'held-out text' if usual == held_out else 'starting model'}. "
                f"Use {best if best.exists() else 'the checkpoint that it started from'}, the best model before that.\n"
                "To avoid a collapse, train in another output_dir with a higher rewards.kl or a lower optimizer.lr."
            )
            pl_module.failure = UserError(self.collapse)
        if trainer.is_global_zero and self.collapse:  # the folder now stands for its best model
            self.folder.mkdir(exist_ok=True)
            write_text(self.folder / COLLAPSED, f"{self.collapse}\n")
        elif trainer.is_global_zero:
            (self.folder / COLLAPSED).unlink(missing_ok=True)

    def state_dict(self) -> dict[str, Any]:
        return {"first_variety": self.first_variety, "collapse": self.collapse}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.first_variety, self.collapse = state_dict["first_variety"], state_dict["collapse"]
