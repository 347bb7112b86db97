"""What a validation measures beside the likelihoods: trivial baselines, a few samples, and puzzle accuracy."""

import json
import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger

from ccdd.data.loaders import EvaluationBatches
from ccdd.evaluation.puzzles import puzzle_canvas, solve
from ccdd.evaluation.quality import entropy, repetition
from ccdd.models.generate import Sample
from ccdd.models.held_out import canvases_like, held_out_samples
from ccdd.models.likelihood import Likelihoods, clean_batch, counted_tokens
from ccdd.modules.data import TextDataModule
from ccdd.puzzles.source import PuzzleSource

UNIGRAM_TOKENS, TOKENS_FOR_EACH_ID = 2**22, 64  # the unigram is fitted on the smaller of the two
LATENT_TOKENS = 4096
SAMPLES_FILE = "training_samples.jsonl"


def scores_finitely(module: Any, data: TextDataModule) -> bool:
    """Whether the present weights give a held-out row a finite perplexity. All ranks ask, and get one answer."""
    if not module.method.figures:
        return all(weight.isfinite().all() for weight in module.parameters())
    likelihoods = Likelihoods(module.spec, module.encoder, replace(module.recipe.validation, draws=1), seed=0)
    with module.as_model() as model, torch.autocast(module.device.type, torch.bfloat16, enabled=module.bf16):
        likelihoods.to(module.device).update(model.denoiser, data.valid.batch(np.arange(1)).to(module.device))
    return math.isfinite(likelihoods.finish()[next(iter(module.method.figures))])


class Validation(Callback):
    """Its samples also go to a file and a wandb table."""

    def __init__(self, module: Any, data: TextDataModule, folder: Path) -> None:
        self.module, self.spec, self.data, self.path = module, module.spec, data, folder / SAMPLES_FILE
        count, source = module.recipe.validation.samples, data.source
        self.held_out = held_out_samples(data.valid, data.tokenizer, count) if count else []
        self.problems = source.problems("valid") if isinstance(source, PuzzleSource) else []

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Scores the unigram now, so that a stream's bad line stops the run before it has anything to lose."""
        vocab_size, data = self.spec.tokenizer.vocab_size, self.data
        sample = data.sample_tokens(min(UNIGRAM_TOKENS, TOKENS_FOR_EACH_ID * vocab_size))
        counts = sample.tokens[sample.scored].bincount(minlength=vocab_size).double()
        counts += counts.count_nonzero() / vocab_size  # unseen tokens share about the chance of meeting a new one
        surprise, nats, tokens = (counts.sum() / counts).log(), 0.0, 0
        for batch in EvaluationBatches(data.valid, data.eval_batch_size, data.valid_limit):
            nats += float(surprise[batch.tokens[batch.scored]].sum())
            tokens += int(counted_tokens(batch, self.spec).sum())
        self.ppl_unigram = float(np.exp(nats / tokens))

    @cached_property
    def _latent_error(self) -> float:
        """What `train/latent_error` would be if every prediction were the mean latent. It counts dropped rows as 0."""
        method, batch = self.spec.method, self.data.sample_tokens(LATENT_TOKENS).to(self.module.device)
        latents = clean_batch(batch, self.spec, self.module.encoder).latents
        assert latents is not None
        variance = (method.schedule.latent_scale * latents[batch.real]).var(0, correction=0).mean()
        return (1 - method.objective.p_drop) * float(variance)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        recipe, sampler = pl_module.recipe, self.spec.sampler
        pl_module.record({"val/ppl_unigram": self.ppl_unigram})
        if "train/latent_error" in pl_module.latest:
            pl_module.record({"val/latent_error_of_mean": self._latent_error})
        with pl_module.as_model() as model:
            if isinstance(source := self.data.source, PuzzleSource):
                prompts = [self.problems[row].prompt for row in self.data.valid_rows]
                canvases = [puzzle_canvas(model, prompt) for prompt in prompts]
                answers = solve(model, canvases, sampler, recipe.validation_seed, self.data.eval_batch_size)
                grades = map(source.rules.grade, prompts, (text for text, _ in answers))
                pl_module.record({"val/accuracy": fmean(grades)})
            if count := recipe.validation.samples:
                self._log_samples(trainer, model.sample(canvases_like(self.held_out, count), sampler, 0, count))

    def _log_samples(self, trainer: Trainer, samples: list[Sample]) -> None:
        """With their variety, beside that of real text."""
        for name, group in (("sample", samples), ("text", self.held_out)):
            written = [sample.tokens[sample.canvas.given_end :] for sample in group]
            self.module.record({f"val/{name}_{f.__name__}": fmean(map(f, written)) for f in (entropy, repetition)})
        texts, step = [sample.text for sample in samples], trainer.global_step
        if not trainer.is_global_zero:
            return
        with self.path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps({"step": step, "text": text}, ensure_ascii=False) + "\n" for text in texts)
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                logger.log_text("samples", ["step", "text"], [[str(step), text] for text in texts], step=step)
