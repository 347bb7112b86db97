"""Selective generation, simulated on finished samples."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit


def simulate(
    log_odds: np.ndarray, labels: np.ndarray, steps: Sequence[int], total: int, threshold: float
) -> dict[str, float]:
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
