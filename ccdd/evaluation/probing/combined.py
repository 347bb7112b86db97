"""Probes of the confidence signals, alone and with hidden states, and what the states add."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from ccdd.evaluation.probing.probes import INNER, OUTER, Folds, Prober, auc, unchecked

# Ridge penalties, each as the standard deviation that its prior gives to a group of features' sum of log-odds.
SIGNAL_PRIORS = (0.3, 1.5, 8.0)
STATE_PRIORS = (0.3, 1.0, 3.0)
RESAMPLES = 2000
Priors = list[tuple[float, float]]  # of the signals, and of the states


class Linear(NamedTuple):
    """Its log-odds of a right answer are signals · signal_weights + states · state_weights + bias."""

    signal_weights: np.ndarray
    state_weights: np.ndarray
    bias: float

    def log_odds(self, signals: np.ndarray, states: np.ndarray) -> np.ndarray:
        return signals @ self.signal_weights + states @ self.state_weights + self.bias


class Choice(NamedTuple):
    loss: float  # the mean log loss on the inner folds
    signal_prior: float
    layer: int | None = None  # None reads no states
    state_prior: float = 0.0


def _side_by_side(parts: np.ndarray) -> np.ndarray:
    """[parts, examples, width] → [examples, parts × width]."""
    return np.nan_to_num(np.concatenate(parts, axis=1, dtype=np.float64))


def _fit(signals: np.ndarray, states: np.ndarray, labels: np.ndarray, priors: Priors) -> list[Linear]:
    """A probe for each pair of priors."""
    widths, probes = np.array([signals.shape[1], states.shape[1]]), []
    with unchecked():
        scaler = StandardScaler()
        scaled = scaler.fit_transform(np.hstack([signals, states])).astype(np.float32)
        for pair in priors:
            gains = np.repeat(pair / np.sqrt(widths.clip(1)), widths).astype(np.float32)
            fitted = LogisticRegression(tol=1e-3, max_iter=300).fit(scaled * gains, labels)
            weights = fitted.coef_[0] * gains / scaler.scale_
            bias = float(fitted.intercept_[0] - weights @ scaler.mean_)
            probes.append(Linear(weights[: widths[0]], weights[widths[0] :], bias))
    return probes


def _inner_losses(signals: np.ndarray, pooled: np.ndarray, folds: Folds, priors: list[Priors]) -> np.ndarray:
    """[OUTER, pairs]: the log loss of each of an outer fold's `priors`, on the inner folds of its training data."""
    states, labels, losses = _side_by_side(pooled), folds.labels, np.zeros((OUTER, len(priors[0])))
    for fold, part in np.ndindex(OUTER, INNER):
        known, held = ((folds.outer != fold) & side for side in (folds.inner != part, folds.inner == part))
        probes, sign = _fit(signals[known], states[known], labels[known], priors[fold]), np.where(labels[held], -1, 1)
        losses[fold] += [np.logaddexp(0, sign * p.log_odds(signals[held], states[held])).mean() for p in probes]
    return losses / INNER


class Readings(NamedTuple):
    """The two streams of a study. A step's probe sees the signals of every watched step up to its own."""

    signals: np.ndarray  # [steps, 1, 1, examples, width]
    pooled: np.ndarray  # [steps, layers, poolings, examples, width]

    def at(self, place: int, layer: int | None) -> tuple[np.ndarray, np.ndarray]:
        """The signals [examples, width], and the states [poolings, examples, width], which may stay on disk."""
        states = self.pooled[place, 0, :, :, :0] if layer is None else self.pooled[place, layer]
        return _side_by_side(self.signals[: place + 1, 0, 0]), states


class StepProbes(NamedTuple):
    """For each step and outer fold, a probe that was chosen and fitted without that fold."""

    choices: list[list[Choice]]  # [steps][OUTER]
    probes: list[list[Linear]]
    log_odds: np.ndarray  # [steps, examples], out of fold
    folds: Folds

    @classmethod
    def fit(cls, readings: Readings, folds: Folds, choices: list[list[Choice]]) -> "StepProbes":
        probes: list[list[Linear]] = [[] for _ in choices]
        log_odds, labels = np.zeros((len(choices), len(folds.labels))), folds.labels
        for place, fold in np.ndindex(len(choices), OUTER):
            choice, held = choices[place][fold], folds.outer == fold
            signals, pooled = readings.at(place, choice.layer)
            states = _side_by_side(pooled)
            (probe,) = _fit(signals[~held], states[~held], labels[~held], [(choice.signal_prior, choice.state_prior)])
            probes[place].append(probe)
            log_odds[place, held] = probe.log_odds(signals[held], states[held]).round(9)  # equal features tie
        return cls(choices, probes, log_odds, folds)

    def at_chosen_step(self) -> np.ndarray:
        """[examples]: the log-odds at the step that each example's training folds pick."""
        places = np.argmin([[choice.loss for choice in step] for step in self.choices], axis=0)
        return self.log_odds[places[self.folds.outer], np.arange(len(self.folds.outer))]


def fit_both(readings: Readings, folds: Folds, prober: Prober) -> tuple[StepProbes, StepProbes]:
    """The probes of confidence alone, and the combined ones, which keep its penalty and add one layer's states."""
    steps, layers = readings.pooled.shape[:2]

    def losses(cells: list[tuple[int, int | None]], priors: list[list[Priors]]) -> np.ndarray:
        return np.stack(prober.map(_inner_losses, cells, lambda cell: (*readings.at(*cell), folds, priors[cell[0]])))

    found = losses([(place, None) for place in range(steps)], [[[(p, 0.0) for p in SIGNAL_PRIORS]] * OUTER] * steps)
    alone = [[Choice(float(fold.min()), SIGNAL_PRIORS[fold.argmin()]) for fold in step] for step in found]
    priors = [[[(choice.signal_prior, prior) for prior in STATE_PRIORS] for choice in step] for step in alone]
    found = losses(list(np.ndindex(steps, layers)), priors).reshape(steps, layers, OUTER, -1)
    combined: list[list[Choice]] = [[] for _ in alone]
    for place, fold in np.ndindex(steps, OUTER):
        options = found[place, :, fold]
        layer, prior = divmod(int(options.argmin()), len(STATE_PRIORS))
        combined[place].append(
            Choice(float(options.min()), alone[place][fold].signal_prior, layer, STATE_PRIORS[prior])
        )
    return StepProbes.fit(readings, folds, alone), StepProbes.fit(readings, folds, combined)


def paired_aucs(first: np.ndarray, second: np.ndarray, folds: Folds, seed: int) -> dict[str, Any]:
    """The AUCs of confidence alone and of the combined probe, as means over the folds, and their difference.

    The 95% intervals resample each fold's right and wrong answers, the same ones for both probes.
    """
    random, resampled, aucs = np.random.default_rng(abs(seed)), np.zeros((2, RESAMPLES)), np.zeros(2)
    for fold in range(OUTER):
        held, labels = folds.outer == fold, folds.labels
        sizes = int((held & labels).sum()), int((held & ~labels).sum())
        right, wrong = (random.multinomial(size, np.full(size, 1 / size), RESAMPLES) / size for size in sizes)
        for number, scores in enumerate((first, second)):
            wins = (np.sign(scores[held & labels, None] - scores[held & ~labels]) + 1) / 2
            resampled[number] += (right @ wins * wrong).sum(1) / OUTER
            aucs[number] += auc(labels[held], scores[held]) / OUTER
    figures: dict[str, Any] = {}
    names, values = ("auc_confidence", "auc_combined", "auc_gain"), (*aucs, aucs[1] - aucs[0])
    for name, value, draws in zip(names, values, (*resampled, resampled[1] - resampled[0]), strict=True):
        figures |= {name: float(value), f"{name}_ci": np.quantile(draws, [0.025, 0.975]).tolist()}
    return figures


def summary(alone: StepProbes, combined: StepProbes, steps: tuple[int, ...], seed: int) -> dict[str, Any]:
    by_step = {
        str(step): paired_aucs(alone.log_odds[place], combined.log_odds[place], alone.folds, seed)
        | {"layers": [choice.layer for choice in combined.choices[place]]}
        for place, step in enumerate(steps)
    }
    return paired_aucs(alone.at_chosen_step(), combined.at_chosen_step(), alone.folds, seed) | {"by_step": by_step}
