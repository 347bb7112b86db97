"""What every evaluation task gets, how its checkpoints are named, and what it leaves behind."""

import json
import math
import platform
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ccdd import __version__
from ccdd.common.devices import device_name
from ccdd.common.errors import UserError, require
from ccdd.common.options import PRECISIONS, flatten, get
from ccdd.common.storage import fresh_path, write_text
from ccdd.data.corpus import Source
from ccdd.data.loaders import Turns
from ccdd.data.prepare import prepare
from ccdd.data.sources.build import make_source, require_unseen
from ccdd.data.store import Split
from ccdd.formats.checkpoint import lineage
from ccdd.formats.loading import open_model
from ccdd.models.location import Loading, Location
from ccdd.models.model import Model
from ccdd.models.settings import ChatChoice

RESULTS_FORMAT = 1
OUTSIDE_ROW = 1024
NO_DATA = "{} has no data of its own. Give some, such as data=text data.valid=FILE."
Run = dict[str, Any]  # one checkpoint's entry in results.json


def shown(value: Any) -> str:
    """A setting's value, as it is written on the command line."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def differing_keys(settings: list[dict[str, Any]]) -> list[str]:
    """The keys whose values differ. A setting that is null equals one that is absent."""
    every = dict.fromkeys(key for one in settings for key in one)
    return [key for key in every if any(one.get(key) != settings[0].get(key) for one in settings)]


def naming_keys(settings: list[dict[str, Any]], keys: list[str]) -> list[str]:
    """Few settings that tell every group from the others. The model's name is preferred."""

    def distinct(chosen: list[str]) -> int:
        return len({tuple(shown(one.get(key)) for key in chosen) for one in settings})

    chosen = ["model.name"] if "model.name" in keys else []
    while distinct(chosen) < distinct(keys):
        chosen.append(max(keys, key=lambda key: distinct([*chosen, key])))
    return chosen


def labels_of(settings: list[dict[str, Any]], checkpoints: list[str]) -> list[str]:
    """A checkpoint that its settings do not tell from another goes by the last part of its name."""
    known = [one for one in settings if "model.name" in one]
    keys = [key for key in differing_keys(known) if not key.endswith(("_dir", "checkpoint", "branch"))]
    naming = [key for key in naming_keys(known, keys) if key != "model.name"]
    labels = [
        " ".join([one["model.name"], *(f"{key}={shown(one.get(key))[-20:]}" for key in naming)]) if one in known else ""
        for one in settings
    ]
    names = (Path(name).name for name in checkpoints)
    return [own if own and labels.count(own) == 1 else name for own, name in zip(labels, names, strict=True)]


class Provenance(NamedTuple):
    """What a comparison needs to know of a model after its weights are gone."""

    config: dict[str, Any]  # the options of `ccdd train`, if it was trained with them
    step: int | None
    weights: str
    tokenizer: str  # a hash of its vocabulary
    valid_key: str | None  # a hash of its held-out tokens
    data_key: str | None  # and of its training tokens

    @classmethod
    def of(cls, model: Model) -> "Provenance":
        keys = model.spec.tokenizer.fingerprint, model.valid_key, model.data_key
        return cls(model.config, model.step, model.weights, *keys)


@dataclass(frozen=True)
class Job:
    checkpoints: dict[str, Location]  # by the name that the user gave
    loading: Loading
    chat: ChatChoice
    seq_len: int | None  # for outside models
    data: Source | None  # None: each checkpoint's own
    inherits_layout: bool  # `data` names no layout, so it takes the one that each model was trained on
    encoder_name: str | None  # where the checkpoint's encoder is now, if it has moved
    seed: int
    batch_size: int
    cache: Path
    folder: Path
    cells: Path  # a sweep's finished parts, which every process reads and writes
    labels: list[str] | None = None  # for the checkpoints, in plots
    _provenances: dict[str, Provenance] = field(default_factory=dict)  # of the models opened so far
    _recorded: list[tuple[str, list[Run]]] = field(default_factory=list)  # for the model that is open

    @property
    def device(self) -> torch.device:
        return self.loading.device

    def models(self) -> Iterator[tuple[Model, Run]]:
        """One at a time, each with the start of its entry. After the last, what was recorded is written."""
        files: dict[str, list[Run]] = {}
        for name, location in self.checkpoints.items():
            model = open_model(location, self.loading, self.chat)
            model.encoder_name = self.encoder_name
            self._provenances[name] = Provenance.of(model)
            entry = {"checkpoint": name, "model": model.spec.name, "step": model.step, "weights": model.weights}
            entry["precision"] = PRECISIONS[model.bf16]
            entry |= {"latents": model.spec.latents} if model.spec.is_joint else {}
            yield model, entry | ({"chat": bool(model.chat)} if model.spec.is_outside else {})
            vars(model).clear()  # the caller still holds it, and the next one needs its memory
            for file, lines in self._recorded:
                files.setdefault(file, []).extend({"checkpoint": name} | line for line in lines)
            self._recorded.clear()
        for file, lines in files.items():
            write_text(self.new_file(file), "".join(json.dumps(line, default=str) + "\n" for line in lines))

    def record(self, file: str, lines: Iterable[Run]) -> None:
        """Adds to a file of JSON lines, under the name of the checkpoint that `models` has open."""
        self._recorded.append((file, list(lines)))

    def provenance(self, name: str) -> Provenance:
        """Opens the model only if the task has not."""
        return self._provenances.get(name) or Provenance.of(open_model(self.checkpoints[name], self.loading, self.chat))

    def labelled(self, runs: list[Run]) -> list[Run]:
        """Gives each entry a `label`: the user's, or else the settings that tell it from the others."""
        found = [self.provenance(run["checkpoint"]) for run in runs]
        settings = [flatten(one.config) | {"step": one.step} for one in found]
        labels = self.labels or labels_of(settings, list(self.checkpoints))
        return [run | {"label": label} for run, label in zip(runs, labels, strict=True)]

    def require_text(self) -> None:
        """Before any weights are fetched."""
        for name, location in self.checkpoints.items():
            require(self.data or location.kind in ("ckpt", "ccdd"), NO_DATA.format(name))

    def source(self, model: Model) -> Source:
        require(self.data or "data" in model.config, NO_DATA.format(model.path))
        data, layout = self.data or make_source(model.config["data"]), get(model.config, "data.layout")
        inherits = self.data and self.inherits_layout and data.kind in ("text", "hub") and not data.streaming
        return make_source(data.settings() | {"layout": layout}) if inherits and layout else data

    def row_length(self, model: Model) -> int:
        window = model.spec.seq_len
        length = self.seq_len or (min(window, OUTSIDE_ROW) if model.spec.variable_length else window)
        require(length <= window, f"seq_len is {length}, but {model.path} reads only {window} tokens. Lower it.")
        require(
            length == window or model.spec.variable_length,
            f"{model.path} always reads its own window of {window} tokens. Leave out seq_len, or make it that.",
        )
        return length

    def held_out(self, model: Model) -> tuple[Source, Split]:
        source, length = self.source(model), self.row_length(model)
        is_cut = self.data and not any(getattr(part, "has_validation", True) for part in source.sources)
        if is_cut:  # text that is named as data.valid is meant
            require_unseen(source, lineage(model.config, model.path), self.cache)
        try:
            split = prepare(source, "valid", model.spec.tokenizer, length, self.cache)
        except UserError as error:
            if self.data is not None:
                raise
            fix = "That is the checkpoint's own data. To use other text, add data=text data.valid=FILE."
            raise UserError(f"{error}\n{fix}") from error
        require(
            self.data is not None or split.key == model.valid_key,
            f"The held-out text of {model.path} has changed since training, and may now hold trained text.\n"
            "Restore it, or name the text to use, as in data=text data.valid=FILE.",
        )
        return source, split

    def training_text(self, model: Model, run: dict[str, Any]) -> tuple[Split, bool]:
        """The training split of a `run` of its lineage as it reads now, and whether that is known to have changed."""
        source, key = make_source(run["data"]), run.get("data_key", model.data_key)
        split = prepare(source, "train", model.spec.tokenizer, run.get("seq_len") or model.spec.seq_len, self.cache)
        return split, not source.streaming and key not in (None, Turns.of_split(split, source.shares).key)

    def new_file(self, name: str) -> Path:
        if name.endswith(".png"):
            fresh_path((self.folder / name).with_suffix(".pdf"))
        return fresh_path(self.folder / name)


def json_values(value: Any) -> Any:
    """Arrays and tensors become lists and numbers. JSON has no NaN, so a figure that does not exist is null."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: json_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_values(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_results(job: Job, config: dict[str, Any], runs: list[Run], comparison: dict[str, Any] | None) -> Path:
    packages = {name: version(name) for name in ("torch", "lightning", "transformers", "tokenizers")}
    usual = PRECISIONS[job.loading.bf16(outside=False)]
    precisions = sorted({str(run.get("precision", usual)) for run in runs})  # an outside model's may be another
    results = {
        **(runs[0] if len(runs) == 1 else {}),
        "format": RESULTS_FORMAT,
        "task": config["task"]["name"],
        "seed": job.seed,
        "device": device_name(job.device),
        "precision": " and ".join(precisions),
        "settings": config,
        "versions": {"ccdd": __version__, "python": platform.python_version(), **packages},
        "runs": runs,
        **({"comparison": comparison} if comparison else {}),
    }
    path = job.new_file("results.json")
    write_text(path, json.dumps(json_values(results), indent=2, ensure_ascii=False) + "\n")
    return path
