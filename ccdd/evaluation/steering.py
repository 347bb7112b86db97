"""`task=steering`: how well examples of a label steer a model, beside two baselines that need no latent."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise, product
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from torch import Tensor

from ccdd.common.errors import require
from ccdd.common.registry import register
from ccdd.data.sources.reader import file_rows
from ccdd.diffusion.denoiser import Denoised, Inputs
from ccdd.encoders.contextual import load_embedder
from ccdd.evaluation.job import Job, Run
from ccdd.evaluation.plots import chart, save
from ccdd.evaluation.quality import entries, exponential, ngrams, proportion, ratio, repetition
from ccdd.evaluation.settings import SteeringSettings, axis
from ccdd.evaluation.sweep.closeness import Judge
from ccdd.evaluation.tables import show
from ccdd.models.model import Model
from ccdd.models.steering import plan, usual_options

KEPT_VARIETY = 0.95  # of real text's, at which the ways are compared
PRIOR_TOKENS = 20  # of the background, with which the examples' counts are smoothed
SHIFT_GUIDANCE = 1.25
BACKGROUND_TEXTS = 512
FIGURES = ("on_topic:.2f", "variety", "repetition", "copied", "gen_ppl:.0f")


class Examples(NamedTuple):
    label: str
    steer: list[str]
    away: list[str]


# (the examples, a strength) → the model to sample from, and further arguments of `plan`
Way = Callable[[Examples, float], tuple[Model, dict[str, Any]]]


@dataclass
class Baseline:
    """Stands for a network and its head. It adds `bias` [V] to the logits, or `shift` [D] to the first block's states.

    A shift is guided as the latent's is: the pass that has it is mixed with one that lacks it.
    """

    network: Any
    bias: Tensor | None = None
    shift: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        return self if name == "head" and self.bias is not None else getattr(self.network, name)

    def logits(self, hidden: Tensor, rounded: bool = False) -> Iterator[tuple[slice, Tensor]]:
        assert self.bias is not None
        for rows, logits in self.network.head.logits(hidden):
            yield rows, logits + torch.nn.functional.pad(self.bias, (0, logits.shape[1] - len(self.bias)))

    def __call__(self, inputs: Inputs) -> Denoised:
        output = self.network(inputs)
        if self.shift is None:
            return output
        with self.network.blocks[0].register_forward_hook(lambda _, __, states: states + self.shift):
            return output._replace(hidden=output.hidden.lerp(self.network(inputs).hidden, SHIFT_GUIDANCE))


def variety(rows: list[list[int]]) -> float:
    """The mean share of a row's tokens that are distinct."""
    return float(np.mean([len(set(row)) / max(len(row), 1) for row in rows]))


def _ways(model: Model, background: list[str], settings: SteeringSettings) -> dict[str, tuple[Way, list[float]]]:
    """Those that suit this model, each with its strengths."""
    spec, tokenizer = model.spec, model.spec.tokenizer
    latent = cache(lambda text: model.encode([text])[0])

    def counts(texts: list[str]) -> Tensor:
        tokens = torch.tensor([token for text in texts for token in tokenizer.encode(text)], dtype=torch.long)
        return tokens.bincount(minlength=tokenizer.vocab_size).float().to(model.device)

    @cache
    def states(text: str) -> Tensor:
        return model.hidden_states([tokenizer.decode(tokenizer.encode(text)[: spec.seq_len - 2])], [1])[0][0]

    prior = torch.nn.functional.normalize(counts(background) + 1, p=1, dim=0) * PRIOR_TOKENS

    def by_latent(given: Examples, strength: float) -> tuple[Model, dict[str, Any]]:
        steer, away = (list(map(latent, texts)) or None for texts in given[1:])
        return model, {"steer": steer, "away": away, "guidance": strength}

    def by_counts(given: Examples, strength: float) -> tuple[Model, dict[str, Any]]:
        bias = (counts(given.steer) + prior).log() - (counts(given.away) + prior).log()
        without_latent = {"guidance": 0} if spec.is_joint else {}  # which would pull its own way
        return replace(model, denoiser=Baseline(model.denoiser, bias=strength * bias)), without_latent

    def by_states(given: Examples, strength: float) -> tuple[Model, dict[str, Any]]:
        near = torch.cat(list(map(states, given.steer)))
        far = torch.cat(list(map(states, given.away or background[:BACKGROUND_TEXTS])))
        shift = torch.nn.functional.normalize(near.mean(0) - far.mean(0), dim=0) * far.norm(dim=1).mean()
        return replace(model, denoiser=Baseline(model.denoiser, shift=strength * shift.to(model.device))), {}

    usual = usual_options(spec, steered=True)["guidance"]
    guidances = [usual if one is None else one for one in axis(settings.sampler["guidance"], "guidance")]
    is_masked = spec.method.has_path_likelihood and spec.method.sees_later_text and not spec.is_outside
    return {
        "latent": (by_latent, guidances * spec.is_steerable),
        "word counts": (by_counts, settings.bias),
        "hidden states": (by_states, settings.shift * (is_masked and not spec.is_joint)),
    }


class _Study:
    """The first rows of each label are the examples. The classifier and the baselines' background get the others."""

    def __init__(self, job: Job, settings: SteeringSettings) -> None:
        self.job, self.settings = job, settings
        columns, label = [str(name) for name in axis(settings.text_columns, "text_columns")], str(settings.label_column)
        rows = file_rows(str(settings.file), [*columns, label], settings)
        pairs = list({" ".join(map(row.text, columns)): row.text(label) for row in rows}.items())
        by_label, most = defaultdict(list), max(settings.examples)
        for text, name in Random(job.seed).sample(pairs, len(pairs)):
            by_label[name].append(text)
        rarest = min(by_label, key=lambda name: len(by_label[name]))
        require(
            len(by_label) > 1 and len(by_label[rarest]) >= 2 * most,
            f"{settings.file} needs two labels or more, each with twice the {most} texts of task.examples. "
            f"It has {len(by_label)}, and {len(by_label[rarest])} texts of {rarest[:40]!r}. Check task.label_column.",
        )
        size = min(most * settings.sets, len(by_label[rarest]) // 2)
        self.pools = {name: by_label[name][:size] for name in sorted(by_label)}
        rest = [(text, name) for name in self.pools for text in by_label[name][size:]]
        self.background = [text for text, _ in Random(0).sample(rest, len(rest))]
        learner = LogisticRegression(C=10, class_weight="balanced", max_iter=1000)
        self.classifier = make_pipeline(TfidfVectorizer(sublinear_tf=True), learner).fit(*zip(*rest, strict=True))
        self.judge = settings.judge and Judge(settings.judge, job.device)
        self.options = {key: value for key, value in settings.sampler.items() if key not in ("guidance", "variation")}

    def _sets(self, count: int) -> Iterator[Examples]:
        for start in range(0, count * self.settings.sets, count):
            own = {name: [pool[(start + i) % len(pool)] for i in range(count)] for name, pool in self.pools.items()}
            for name in own:
                others = [text for other in own if other != name and self.settings.away for text in own[other]]
                yield Examples(name, own[name], others)

    def _cell(self, model: Model, way: str, steer: Way, count: int, strength: float) -> Run:
        """Intervals are over the sets of examples, since the samples of one set are not independent."""
        cell, per_set, texts = {"way": way, "examples": count, "strength": strength}, defaultdict(list), []
        for place, given in enumerate(self._sets(count or 1)):
            steered, arguments = steer(given, strength)
            canvases, sampler = plan(steered, size := self.settings.num_samples, **self.options | arguments)
            samples = steered.sample(canvases, sampler, self.job.seed, self.job.batch_size, first_index=place * size)
            shown = {gram for text in given.steer for gram in ngrams(model.spec.tokenizer.encode(text), 2)}
            own, rows = [sample.text for sample in samples], [sample.tokens for sample in samples]
            per_set["on_topic"].append(np.mean(self.classifier.predict(own) == given.label))
            per_set["variety"].append(variety(rows))
            per_set["repetition"].append(np.mean(list(map(repetition, rows))))
            grams = [gram in shown for row in rows for gram in ngrams(row, 2)]
            per_set["copied"].append(sum(grams) / max(len(grams), 1))
            self.job.record("samples.jsonl", (cell | {"label": given.label, "text": text} for text in own))
            texts += own
        figures = {key: ratio(values) for key, values in per_set.items()}
        figures["on_topic"] = figures["on_topic"].within(0.0, 1.0)
        if self.judge:
            figures["gen_ppl"] = exponential(ratio(*np.array(self.judge.score(texts, [""] * len(texts))).T))
        return cell | entries(**figures)

    def _likes(self, model: Model, sources: list[list[int]]) -> Iterator[Run]:
        texts, embedder = list(map(model.spec.tokenizer.decode, sources)), load_embedder(str(self.settings.embedder))
        embed, latents = partial(embedder.encode, normalize_embeddings=True), model.encode(texts)
        for variation in axis(self.settings.sampler["variation"], "variation"):
            plans = [plan(model, 1, like=latent, variation=variation, **self.options) for latent in latents]
            sampler = plans[0][1]
            samples = model.sample([canvas for (canvas,), _ in plans], sampler, self.job.seed, self.job.batch_size)
            nearest = (embed([sample.text for sample in samples]) @ embed(texts).T).argmax(1)
            same = [sum(map(int.__eq__, one.tokens, ids)) for one, ids in zip(samples, sources, strict=True)]
            hits = proportion(int((nearest == np.arange(len(texts))).sum()), len(texts))
            cell = {"variation": sampler.variation, "sources": len(texts)}
            self.job.record("samples.jsonl", (cell | {"like": texts[one.index], "text": one.text} for one in samples))
            yield cell | entries(nearest=hits, copied=ratio(same, list(map(len, sources))))

    def run(self, model: Model) -> Run:
        settings, tokenizer, cell = self.settings, model.spec.tokenizer, partial(self._cell, model)
        real = [(tokenizer.encode(text)[: model.spec.seq_len], key) for key, own in self.pools.items() for text in own]
        accuracy = self.classifier.score([tokenizer.decode(ids) for ids, _ in real], [key for _, key in real])
        least = KEPT_VARIETY * variety([ids for ids, _ in real])
        cells, shares = [cell("unsteered", lambda *_: (model, {}), 0, 0)], {}
        for way, (steer, strengths) in _ways(model, self.background, settings).items():
            for count in settings.examples if strengths else ():
                cells += (line := [cell(way, steer, count, strength) for strength in sorted(strengths)])
                shares[f"{way}, {count}"] = on_topic_at([cells[0], *line], least)
        sources = [tokenizer.encode(text)[: model.spec.seq_len] for text in self.background[: settings.sources]]
        likes = list(self._likes(model, sources)) if sources and model.spec.is_joint else []
        figures = {"real_on_topic": accuracy, "equal_variety": least, "at_equal_variety": shares}
        return figures | {"cells": cells, "like": likes}


def on_topic_at(line: list[Run], least: float) -> float | None:
    """The best share on topic along cells of rising strength, with at least this variety. None if none falls to it."""
    crossings = [
        float(np.interp(least, [after["variety"], before["variety"]], [after["on_topic"], before["on_topic"]]))
        for before, after in pairwise(line)
        if after["variety"] < least <= before["variety"]
    ]
    return max(crossings + [cell["on_topic"] for cell in line if cell["variety"] >= least]) if crossings else None


@register("task", "steering")
def evaluate(job: Job, settings: SteeringSettings) -> list[Run]:
    study = _Study(job, settings)
    runs = [entry | study.run(model) for model, entry in job.models()]
    unshown = dict.fromkeys(["variety_ci", "repetition_ci", "copied_ci", "gen_ppl_ci"])  # they would not fit
    for run in runs:
        title = f"{run['checkpoint']}: the classifier gives {run['real_on_topic']:.0%} of real texts their own label"
        show(title, [cell | unshown for cell in run["cells"]], "way", "examples", "strength:g", *FIGURES)
        rows = [{"way, examples": line, "on_topic": share} for line, share in run["at_equal_variety"].items()]
        show(f"At a variety of {run['equal_variety']:.3f}", rows, "way, examples", "on_topic:.2f")
        show("Variations by `like`", run["like"], "variation:g", "sources", "nearest:.2f", "copied")
    points = [  # every line starts from the unsteered cell
        run | cell | {"way": way, "examples": count}
        for count, run in product(settings.examples, job.labelled(runs))
        for way in dict.fromkeys(cell["way"] for cell in run["cells"][1:]) or ["unsteered"]
        for cell in run["cells"]
        if (cell["way"], cell["examples"]) in ((way, count), ("unsteered", 0))
    ]
    figure = chart(points, "variety", "on_topic", "examples: {examples}", "{way}", "{label}", xlabel="variety")
    figure.supylabel("share on topic", fontsize="medium")
    save(figure, job.new_file("steering.png"))
    return runs
