"""`ccdd evaluate`. Every option is checked before torch is imported."""

import glob
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from ccdd.commands.config import read_request
from ccdd.commands.outputs import DeviceOptions, EncoderLocation, on_devices, output_folder, split_sampler
from ccdd.common.errors import require
from ccdd.common.options import validated
from ccdd.common.registry import lookup
from ccdd.common.storage import cache_root
from ccdd.data.sources.build import make_source, source_class
from ccdd.evaluation.settings import SpeedSettings, axis, settings_class
from ccdd.formats.checkpoint import locate
from ccdd.options.layers import Layer, Request
from ccdd.training.options import FREE, UNRECORDED

log = logging.getLogger(__name__)
BESIDE_THE_SAMPLER = ("seeds", "num_samples", "steer", "away")
SIGNS_OF_A_MODEL = ("checkpoints/*.ckpt", "last.ckpt", "config.json", "model.pt")
SHARED_TASKS = ("perplexity", "scaling", "layers", "sweep", "steering", "puzzles", "replies", "lm_eval", "icl")


@dataclass(frozen=True, kw_only=True)
class Settings(DeviceOptions):
    # a run folder, a .ckpt file, a model's folder, a hub id, a pattern such as runs/study/*, or a list
    checkpoint: str | list[str] | None = None  # type: ignore[assignment]
    # a name for each checkpoint in the plots; null is the settings in which they differ
    labels: list[str | int | float] | None = None
    encoder: EncoderLocation
    # tokens in a row, for an outside model (null: its window, up to 1,024) or task=speed (null: 128)
    seq_len: PositiveInt | None = None
    batch_size: PositiveInt = 32  # changes no figure, beyond rounding
    output_dir: str | None = None  # null is outputs/<task>-<hash of the settings>
    cache_dir: str | None = None  # null is $CCDD_CACHE, or ~/.cache/ccdd
    task: dict[str, Any] = field(metadata={"chosen_by": ("name", settings_class)})
    data: dict[str, Any] | None = field(default=None, metadata={"chosen_by": ("kind", source_class)})


def _natural(name: str) -> list[str | int]:
    """Sorts seed=2 before seed=10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", name))]


def _matches(pattern: str) -> list[str]:
    """Other files are passed over in silence. A folder without a checkpoint may be a run that failed."""
    found = []
    for path in map(Path, sorted(glob.glob(str(Path(pattern).expanduser()), recursive=True), key=_natural)):
        if any(any(path.glob(sign)) for sign in SIGNS_OF_A_MODEL) if path.is_dir() else path.suffix == ".ckpt":
            found.append(str(path))
        elif path.is_dir() and not (path / "results.json").exists():
            log.warning(f"{path} holds no checkpoint, so it is left out.")
    require(found, f"{pattern} matches no run folder or .ckpt file. Check the path, and that training has saved one.")
    return found


def expand_patterns(names: Sequence[str]) -> list[str]:
    """Each checkpoint once, at its first mention. A path that exists is never a pattern."""
    is_pattern = {name: re.search(r"[*?\[]", name) and not Path(name).expanduser().exists() for name in names}
    return list(dict.fromkeys(match for name in names for match in (_matches(name) if is_pattern[name] else [name])))


def _untrained(task: SpeedSettings, seq_len: int | None) -> list[tuple[str, Any]]:
    """The name and spec of each model and size, as `ccdd train` would build it."""
    shared = [f"seq_len={seq_len or 128}", "p_prompt=0", f"block_length={task.block_length or 'null'}"]
    requests = {
        f"{model} {size}": read_request("train", [f"model={model}", f"size={size}", *shared])
        for size, model in product(axis(task.size, "size"), axis(task.model, "model"))
    }
    from ccdd.training.assemble import untrained_spec
    from ccdd.training.plan import settle

    return [(name, untrained_spec(settle(one.merge()), task.vocab_size)) for name, one in requests.items()]


def evaluate(request: Request) -> None:
    """A task is a registered function of (job, settings), whose annotation of `settings` checks its options."""
    config = (merged := request.merge()).config
    require(
        config["checkpoint"] or config["task"].get("name") == "speed",
        "Say what to evaluate: checkpoint=<run folder, file or hub id>, a list of them, or 'checkpoint=runs/study/*'.",
    )
    sampler, others = split_sampler(config)
    options = dict(config["task"])
    name = options.pop("name")
    if sampler:  # a task that samples has these options at the top level, as `ccdd sample` does
        options |= {"sampler": sampler} | {key: others.pop(key) for key in BESIDE_THE_SAMPLER if key in others}
    settings = validated(Settings, others)
    require(
        settings.is_alone or name in SHARED_TASKS,
        f"task={name} runs on one device. Leave out `devices`, which is for {', '.join(SHARED_TASKS)}.",
    )
    task_settings: Any = validated(settings_class(name), options)
    data, folder = make_source(settings.data) if settings.data else None, output_folder(config, name)
    if name == "speed" and not settings.checkpoint:
        task_settings = replace(task_settings, specs=_untrained(task_settings, settings.seq_len))
    names = expand_patterns(axis(settings.checkpoint, "checkpoint")) if settings.checkpoint else []
    require(
        len(settings.labels or names) == len(names), f"There are {len(names)} checkpoints. Give labels one for each."
    )
    checkpoints = {name: locate(name) for name in names}

    from ccdd.evaluation.comparison import compare_runs
    from ccdd.evaluation.job import Job, json_values, write_results

    with on_devices(settings, folder) as own_folder:
        job = Job(
            checkpoints=checkpoints,
            loading=settings.loading(),
            chat=settings.chat,
            seq_len=settings.seq_len,
            data=data,
            inherits_layout=merged.layer("data.layout") == Layer.DEFAULT,
            encoder_name=settings.encoder.name,
            seed=settings.seed,
            batch_size=settings.batch_size,
            cache=cache_root(settings.cache_dir),
            folder=own_folder,
            cells=folder / "cells",
            labels=settings.labels and list(map(str, settings.labels)),  # type: ignore[arg-type]
        )
        runs = json_values(lookup("task", name)(job, task_settings))
        require(
            isinstance(runs, list) and all(isinstance(run, dict) for run in runs),
            f"The task {name!r} must return a list of dictionaries, one for each checkpoint.",
        )
        log.info(f"Wrote {write_results(job, config, runs, compare_runs(job, name, runs, (*FREE, *UNRECORDED)))}")
