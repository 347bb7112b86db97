"""A probe that can be kept: plain numbers in a JSON file. docs/checkpoints.md gives the format."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from scipy.special import expit

from ccdd.common.errors import UserError, first_line, require
from ccdd.common.options import validated
from ccdd.common.storage import write_text
from ccdd.evaluation.probing.features import Generation
from ccdd.evaluation.probing.grid import Grid
from ccdd.evaluation.probing.probes import fit_linear
from ccdd.sampling.settings import Sampler

FORMAT = 1
CALIBRATION_FOLD = 0


@dataclass(frozen=True)
class StepProbe:
    """Its log-odds of a right answer are the region's mean state · weights + bias."""

    step: int
    layer: int
    region: int
    weights: list[float]
    bias: float


@dataclass(frozen=True)
class PromptForm:
    """How a question becomes a prompt. A threshold holds only for prompts like those that it was calibrated on."""

    benchmark: str
    chat: bool
    new_tokens: int | None
    instruction: str
    shots: list[tuple[str, str]]  # the puzzles that an outside model was shown


@dataclass(frozen=True)
class SavedProbe:
    model: str  # a hash of the weights that it reads
    sampler: Sampler
    form: PromptForm
    regions: int
    threshold: float  # a sample is given up once its chance of being right falls below this
    max_lost: float  # the share of right answers that the threshold is calibrated to lose, at most
    probes: list[StepProbe]

    def write(self, path: Path) -> None:
        write_text(path, json.dumps({"format": FORMAT, **asdict(self)}) + "\n")

    @classmethod
    def read(cls, location: str) -> "SavedProbe":
        path, fix = Path(location).expanduser(), "Give the probe.json that task=probe wrote."
        path = path / "probe.json" if path.is_dir() else path
        require(path.is_file(), f"There is no probe at {path}. {fix}")
        try:
            values = json.loads(path.read_bytes())
            version = values.pop("format")
            probe = validated(cls, values) if version == FORMAT else None
        except (ValueError, KeyError, TypeError, AttributeError, UserError) as error:
            raise UserError(f"{path} is damaged, or is not a probe. {fix}\n{first_line(error)}") from error
        if probe is None:
            raise UserError(f"{path} has format {version}, and this release reads format {FORMAT}. Upgrade ccdd.")
        return probe


def calibrated_threshold(lowest: np.ndarray, max_lost: float) -> float:
    """From each held-out right answer's lowest chance at any step.

    A new right answer falls below the k-th smallest of n with probability at most k / (n + 1).
    """
    allowed = int(max_lost * (len(lowest) + 1))
    return min(float(np.sort(lowest)[allowed - 1]), 0.5) if allowed else 0.0


def fit_saved(
    stream: np.ndarray,
    labels: np.ndarray,
    grid: Grid,
    generation: Generation,
    components: int,
    max_lost: float,
    model: str,
    form: PromptForm,
) -> SavedProbe | None:
    """Chosen and fitted on four folds, and calibrated on the fifth. None if no step comes before the last."""
    held, probes, chances = grid.folds.outer == CALIBRATION_FOLD, [], []
    for place, step in enumerate(generation.steps):
        if step < generation.sampler.steps - 1:
            layer, region = grid.choice(place, CALIBRATION_FOLD)
            features = stream[place, layer, region]
            weights, bias = fit_linear(features[~held], labels[~held], components)
            probes.append(StepProbe(step, layer, region, weights.tolist(), bias))
            chances.append(expit(features[held & labels] @ weights + bias))
    if not probes:
        return None
    threshold = calibrated_threshold(np.min(chances, axis=0), max_lost)
    return SavedProbe(model, generation.sampler, form, generation.regions, threshold, max_lost, probes)
