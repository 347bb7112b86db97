"""Linear probes and their cross-validation, what else could explain their AUC, and the exit that they would drive.

A probe is scaling, PCA and logistic regression, all fitted on the training fold.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import sklearn
from joblib import Parallel, delayed
from scipy.special import expit
from scipy.stats import rankdata, sem
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from tqdm.auto import tqdm

from ccdd.evaluation.quality import entries, student

Cells = Sequence[np.ndarray]
OUTER, INNER, SPLIT_SEED = 5, 3, 42
LEAST = OUTER * INNER  # examples of each class, so that every inner part of every fold has both
# The folds share training data, so their spread understates the error (Nadeau and Bengio, 2003).
SHARED_TRAINING = (1 + OUTER / (OUTER - 1)) ** 0.5
_classifier = partial(LogisticRegression, C=1.0, solver="lbfgs", max_iter=1000)
BINS = 10
Figures = dict[str, Any]


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """The area under the ROC curve, from ranks. scikit-learn's spends longer on its checks than a probe on its fit."""
    positives = int(labels.sum())
    return float((rankdata(scores)[labels].sum() - positives * (positives + 1) / 2) / positives / (~labels).sum())


def shortage(labels: np.ndarray, names: tuple[str, str] = ("right", "wrong")) -> str | None:
    """Why these labels cannot be probed, if they cannot."""
    counts = int(labels.sum()), int((~labels).sum())
    if min(counts) >= LEAST:
        return None
    return f"{counts[0]} answers are {names[0]} and {counts[1]} {names[1]}, and a probe needs {LEAST} of each."


@dataclass(frozen=True)
class Folds:
    """Each example's label, its outer fold, and its inner fold for when that outer fold is among the training data."""

    labels: np.ndarray
    outer: np.ndarray
    inner: np.ndarray

    @classmethod
    def stratified(cls, labels: np.ndarray) -> "Folds":
        outer, inner = np.zeros((2, len(labels)), int)
        parts = StratifiedKFold(OUTER, shuffle=True, random_state=SPLIT_SEED).split(labels, labels)
        for fold, (_, part) in enumerate(parts):
            outer[part] = fold
            splitter = StratifiedKFold(INNER, shuffle=True, random_state=SPLIT_SEED)
            for number, (_, piece) in enumerate(splitter.split(part, labels[part])):
                inner[part[piece]] = number
        return cls(labels, outer, inner)


@contextmanager
def unchecked() -> Iterator[None]:
    """A constant feature, such as the embedding of a mask, is no fault: its probe scores 0.5."""
    unvalidated = sklearn.config_context(assume_finite=True, skip_parameter_validation=True)
    with warnings.catch_warnings(), np.errstate(all="ignore"), unvalidated:
        warnings.simplefilter("ignore", ConvergenceWarning)
        yield


def _reducer(features: np.ndarray, components: int) -> Pipeline:
    count = min(components, features.shape[1], len(features) - 1)
    return make_pipeline(StandardScaler(), PCA(count, random_state=SPLIT_SEED)).fit(features)


def fit_linear(features: np.ndarray, labels: np.ndarray, components: int) -> tuple[np.ndarray, float]:
    """A whole probe as one affine map: its log-odds are features · weights + bias."""
    features = np.asarray(features, np.float64)
    with unchecked():
        reducer = _reducer(features, components)
        classifier = _classifier().fit(reducer.transform(features), labels)
    scaler, pca = reducer
    direction = pca.components_.T @ classifier.coef_[0]
    weights = direction / scaler.scale_
    return weights, float(classifier.intercept_[0] - direction @ pca.mean_ - weights @ scaler.mean_)


class Scores(NamedTuple):
    """The AUCs of probes on some cells (a step, layer and region each), for each set of labels."""

    outer: np.ndarray  # [cells, sets, OUTER]: the AUC on each held-out fold
    inner: np.ndarray  # [cells, sets, OUTER]: the mean inner AUC without that fold
    log_odds: np.ndarray  # [cells, examples]: out of fold, for the first set

    def mean_auc(self, labels: int = 0) -> np.ndarray:
        """[cells]: the mean over the folds."""
        return self.outer[:, labels].mean(1)

    def best_cells(self, labels: int = 0) -> np.ndarray:
        """[OUTER]: the cell that each fold's training data picks."""
        return self.inner[:, labels].argmax(0)

    def nested(self, labels: int = 0) -> np.ndarray:
        """[OUTER]: each fold's AUC at the cell that was picked without it."""
        return self.outer[self.best_cells(labels), labels, np.arange(OUTER)]


def _score_cell(
    build: Callable[..., np.ndarray], source: np.ndarray, sets: np.ndarray, folds: Folds, components: int
) -> tuple[np.ndarray, ...]:
    features = np.nan_to_num(np.asarray(build(source), np.float64))
    outer, inner, log_odds = *np.zeros((2, len(sets), OUTER)), np.zeros(len(features))

    def held_out(train: np.ndarray, test: np.ndarray) -> tuple[list[float], np.ndarray]:
        reducer = _reducer(features[train], components)
        known, unknown = reducer.transform(features[train]), reducer.transform(features[test])
        # Rounded, so that equal features tie, whatever order their sums were taken in.
        scores = [_classifier().fit(known, labels[train]).decision_function(unknown).round(9) for labels in sets]
        return [auc(labels[test], values) for labels, values in zip(sets, scores, strict=True)], scores[0]

    with unchecked():
        for fold in range(OUTER):
            train = folds.outer != fold
            outer[:, fold], log_odds[~train] = held_out(train, ~train)
            for part in range(INNER):
                aucs, _ = held_out(train & (folds.inner != part), train & (folds.inner == part))
                inner[:, fold] += np.divide(aucs, INNER)
    return outer, inner, log_odds


@dataclass(frozen=True)
class Prober:
    components: int = 64
    jobs: int = -1
    progress: bool = False

    def map(self, function: Callable[..., Any], cells: Sequence[Any], inputs: Callable[[Any], tuple]) -> list[Any]:
        """`function(*inputs(cell))` for each cell, in several processes if there are many."""
        parallel = Parallel(self.jobs if len(cells) > 8 else 1, return_as="generator")
        results = parallel(delayed(function)(*inputs(cell)) for cell in cells)
        return list(tqdm(results, "Probing", len(cells), leave=False, disable=None if self.progress else True))

    def score(self, cells: Cells, folds: Folds, build: Callable = np.asarray, shuffled: Cells = ()) -> Scores:
        """`build` makes a cell's [examples, width] matrix, in the worker, so that no more than a few are in memory."""
        sets = np.stack([folds.labels, *shuffled])
        results = self.map(_score_cell, cells, lambda cell: (build, cell, sets, folds, self.components))
        return Scores(*map(np.stack, zip(*results, strict=True)))


def cells_of(stream: np.ndarray) -> list[np.ndarray]:
    """The [examples, width] matrices of [steps, layers, regions, examples, width], in that order."""
    return [stream[cell] for cell in np.ndindex(stream.shape[:3])]


@dataclass(frozen=True)
class Grid:
    """One stream's probes at every step, layer and region, beside the shuffled-label control."""

    stream: np.ndarray  # [steps, layers, regions, examples, width]
    folds: Folds
    prober: Prober
    scores: Scores  # the first set of labels is the true one, and the others are shuffled

    @classmethod
    def fit(cls, stream: np.ndarray, labels: np.ndarray, prober: Prober, shuffles: int, seed: int) -> "Grid":
        """Labels are shuffled within each part. The folds stay stratified, so the control shares their PCA."""
        folds, random = Folds.stratified(labels), np.random.default_rng(abs(seed))
        shuffled, parts = [labels.copy() for _ in range(shuffles)], folds.outer * INNER + folds.inner
        for own, part in product(shuffled, np.unique(parts)):
            own[parts == part] = random.permutation(labels[parts == part])
        return cls(stream, folds, prober, prober.score(cells_of(stream), folds, shuffled=shuffled))

    def at(self, place: int) -> Scores:
        """The cells of one step."""
        return Scores(*(np.split(values, len(self.stream))[place] for values in self.scores))

    def probe(self, place: int, fold: int) -> tuple[tuple[int, int], np.ndarray, float]:
        """The layer and region, the weights and the bias of a step's probe, chosen and fitted without this fold."""
        cell, known = divmod(int(self.at(place).best_cells()[fold]), self.stream.shape[2]), self.folds.outer != fold
        return cell, *fit_linear(self.stream[place][cell][known], self.folds.labels[known], self.prober.components)

    def log_odds(self) -> np.ndarray:
        """[steps, examples], each from a probe that was chosen and fitted without that example."""
        steps, examples = map(self.at, range(len(self.stream))), np.arange(len(self.folds.outer))
        return np.stack([step.log_odds[step.best_cells()[self.folds.outer], examples] for step in steps])

    def _figures(self, scores: Scores) -> dict[str, Any]:
        nested, controls = scores.nested(), range(1, scores.outer.shape[1])
        auc_nested = student(float(nested.mean()), sem(nested) * SHARED_TRAINING, OUTER).within(0.0, 1.0)
        return entries(auc_nested=auc_nested) | {
            "auc_shuffled": float(np.mean([scores.nested(i).mean() for i in controls])) if controls else None,
            "auc_best": float(scores.mean_auc().max()),
            "auc_shuffled_best": float(np.mean([scores.mean_auc(i).max() for i in controls])) if controls else None,
        }

    def summary(self, steps: tuple[int, ...]) -> dict[str, Any]:
        by_step = {}
        for place, step in enumerate(steps):
            scores = self.at(place)
            best = int(scores.mean_auc().argmax())
            where = dict(zip(("layer", "region"), divmod(best, self.stream.shape[2]), strict=True))
            by_step[str(step)] = self._figures(scores) | where | {"fold_std": float(scores.outer[best, 0].std())}
        auc = self.scores.mean_auc().reshape(self.stream.shape[:3]).tolist()
        return self._figures(self.scores) | {"by_step": by_step, "auc": auc}


def matched_subsample(values: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """The indices of a subsample that has as many right answers as wrong ones in each of ten quantile bins."""
    edges = np.unique(np.quantile(values, np.linspace(0, 1, BINS + 1)[1:-1], method="lower"))
    bins, random, kept = np.searchsorted(edges, values), np.random.default_rng(abs(seed)), []
    for number in np.unique(bins):
        sides = [np.flatnonzero((bins == number) & (labels == side)) for side in (True, False)]
        kept += [random.permutation(side)[: min(map(len, sides))] for side in sides]
    return np.sort(np.concatenate(kept))


def figures(scores: Scores) -> Figures:
    """A control's nested AUC, and the paper's best cell beside it."""
    nested, best = float(scores.nested().mean()), float(scores.mean_auc().max())
    return {"auc": nested, "auc_best": best, "examples": scores.log_odds.shape[1]}


def probe_figures(cells: Cells, labels: np.ndarray, prober: Prober, rows: Any = slice(None), **names: Any) -> Figures:
    if reason := shortage(labels[rows], **names):
        return {"auc": None, "auc_best": None, "examples": len(labels[rows]), "skipped": reason}
    return figures(prober.score(cells, Folds.stratified(labels[rows]), itemgetter(rows)))


def _grouped(groups: int, regions: np.ndarray) -> np.ndarray:
    """[regions, examples, width] → [examples, groups × width]: neighbours averaged, and the groups side by side."""
    return np.concatenate(regions.reshape(groups, -1, *regions.shape[1:]).mean(1), axis=1)


def region_ablation(grid: Grid) -> dict[str, Figures]:
    cells = [grid.stream[cell] for cell in np.ndindex(grid.stream.shape[:2])]
    counts = [count for count in (1, 2, 4) if count <= grid.stream.shape[2]]
    return {f"regions_{n}": figures(grid.prober.score(cells, grid.folds, partial(_grouped, n))) for n in counts}


def confidence_baselines(confidence: np.ndarray, folds: Folds, prober: Prober) -> dict[str, Scores]:
    """From [steps, 1, regions + 1, examples, 2], with a cell for each step.

    A raw signal keeps its own AUC, and is turned into a probability by a logistic regression on it alone.
    """
    steps, parts = confidence[:, 0], [folds.outer == fold for fold in range(OUTER)]
    baselines = {"entropy_regression": prober.score([np.concatenate(step[:-1], axis=1) for step in steps], folds)}
    for name, signal in (("entropy", -steps[:, -1, :, 0]), ("max_probability", steps[:, -1, :, 1])):
        baselines[name] = prober.score(list(signal[..., None]), folds)
        baselines[name].outer[:, 0] = [[auc(folds.labels[part], values[part]) for part in parts] for values in signal]
    return baselines


def text_controls(grid: Grid, surfaces: Sequence[Figures], prompt_lengths: np.ndarray, seed: int) -> dict[str, Figures]:
    def surface(prefix: str) -> list[np.ndarray]:
        return [np.array([[value for key, value in row.items() if key.startswith(prefix)] for row in surfaces], float)]

    cells, labels, prober = cells_of(grid.stream), grid.folds.labels, grid.prober
    lengths = surface("characters")[0][:, 0]
    is_long, sides = lengths > np.median(lengths), ("above the median length", "not")
    controls = {
        "output_length": probe_figures(cells, is_long, prober, names=sides),
        "length_matched": probe_figures(cells, labels, prober, matched_subsample(lengths, labels, seed)),
        "prompt_length_matched": probe_figures(cells, labels, prober, matched_subsample(prompt_lengths, labels, seed)),
        "shallow": probe_figures(surface(""), labels, prober),
    }
    if surface("letter")[0].size:
        controls["letter"] = probe_figures(surface("letter"), labels, prober)
    return controls


def simulate(log_odds: np.ndarray, labels: np.ndarray, steps: Sequence[int], total: int, threshold: float) -> Figures:
    """`log_odds` is [steps, examples]. A sample that stops at step k saves 1 − (k + 1) / total of its steps."""
    chances, savings = expit(log_odds), 1 - (np.asarray(steps) + 1) / total
    confident = np.maximum(chances, 1 - chances) > threshold
    hopeless = confident & (chances < 0.5)

    def saved(exits: np.ndarray) -> float:
        return float(np.where(exits.any(0), savings[exits.argmax(0)], 0).mean())

    deciding = np.where(confident.any(0), confident.argmax(0), len(steps) - 1)
    skipped = hopeless[savings > 0].any(0)  # after the last step there is nothing left to skip
    return {
        "saved_on_failures": saved(hopeless),
        "saved_on_any_exit": saved(confident),
        "skipped": float(skipped.mean()),
        "correct_lost": float(skipped[labels].mean()),
        "accuracy": float(((chances[deciding, np.arange(len(labels))] >= 0.5) == labels).mean()),
    }


def best_of_seeds(log_odds: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Both are [seeds, examples]. Each problem keeps the seed that the probe likes best."""
    picked = labels[log_odds.argmax(0), np.arange(labels.shape[1])]
    gains = picked - labels.mean(0)
    return {
        "seeds": len(labels),
        "accuracy_picked": float(picked.mean()),
        "accuracy_mean": float(labels.mean()),
        "accuracy_oracle": float(labels.any(0).mean()),
        "gain_stderr": float(gains.std(ddof=1) / np.sqrt(len(gains))),
    }
