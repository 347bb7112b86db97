"""The steps from a config to a module, which `ccdd train` and `ccdd.build` share."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ccdd.backbones.reading import ReadingHead
from ccdd.common.devices import pick_device, process_device
from ccdd.common.errors import require
from ccdd.common.options import validated
from ccdd.data.corpus import Source
from ccdd.data.module import TextDataModule
from ccdd.data.sources.build import make_source
from ccdd.models.huggingface.pinning import open_as_base
from ccdd.models.loading import OPENERS, open_model
from ccdd.models.location import Loading, Opened, locate
from ccdd.models.spec import ModelSpec
from ccdd.modules.base import DiffusionModule
from ccdd.training import assemble
from ccdd.training.changes import inherit
from ccdd.training.extensions import without_import_paths
from ccdd.training.pretrained import starting_config
from ccdd.training.settings import TrainSettings
from ccdd.training.start import calibrate_jumps, start_at_unigram, start_from

log = logging.getLogger(__name__)


def load_parent(config: dict[str, Any], defaults: dict[str, Any], chosen: list[str]) -> Opened:
    """The model to fine-tune. `config` takes over its settings, except the `chosen` ones."""
    location = locate(str(config["checkpoint"]))
    if location.kind in OPENERS:
        parent = open_model(location, Loading(torch.device("cpu"), precision="bf16-mixed"))  # a base stays as stored
        require(not parent.spec.is_outside, f"{location.name} can be sampled and evaluated here, but not trained.")
    else:
        parent = open_as_base(location)
        parent = replace(parent, config=starting_config(parent.spec.architecture, config))
    inherit(config, parent.config, defaults, chosen)
    return parent


def complete(config: dict[str, Any], chosen: list[str]) -> tuple[TrainSettings, Source, torch.device]:
    """Also makes the paths in `config` absolute, so that a checkpoint finds them from any folder."""
    source = make_source(config["data"])
    config["data"] = source.settings()
    for section in (config["encoder"], config["tokenizer"]):
        if isinstance(section["name"], str) and Path(section["name"]).expanduser().is_dir():
            section["name"] = str(Path(section["name"]).expanduser().resolve())
    settings = validated(TrainSettings, config)
    if (spelling := assemble.asked_spelling(settings, source)) is not None:
        if "seq_len" in chosen and settings.seq_len != spelling.length:
            log.warning(f"seq_len does nothing here: the rows of data.spelling=fixed have {spelling.length} tokens.")
        config["seq_len"] = spelling.length
        settings = replace(settings, seq_len=spelling.length)
    for option, need in settings.idle_options().items():
        if option in chosen:
            log.warning(f"{option} does nothing here: it needs {need}.")
    return settings, source, process_device(pick_device(settings.trainer.accelerator), settings.trainer.devices)


def as_begun(settings: TrainSettings, stored: dict[str, Any], device: torch.device) -> TrainSettings:
    """What is left to `auto` stays as the run began. `stored` is the `ccdd` entry of its checkpoint, or empty."""
    if not stored:
        return settings
    begun = stored.get("resolved")
    if begun is None:  # format 1, whose `auto` was fast on a GPU alone, and which validated with its training seed
        chosen, on_gpu = stored["config"]["trainer"], device.type == "cuda"
        begun = {
            "bf16": on_gpu if chosen["precision"] == "auto" else chosen["precision"] == "bf16-mixed",
            "compile": on_gpu if chosen["compile"] == "auto" else chosen["compile"],
            "validation_seed": stored["config"]["seed"],
        }
    trainer, validation = settings.trainer, settings.validation
    if trainer.precision == "auto" and not begun["bf16"]:
        trainer = replace(trainer, precision="32-true")
    if trainer.compile == "auto" and not begun["compile"]:
        trainer = replace(trainer, compile=False)
    if validation.seed is None:
        validation = replace(validation, seed=begun["validation_seed"])
    return replace(settings, trainer=trainer, validation=validation)


def new_module(
    settings: TrainSettings,
    config: dict[str, Any],
    data: TextDataModule,
    earlier: ModelSpec | None,
    parent: Opened | None,
    device: torch.device,
    module_class: type[DiffusionModule] | None = None,
) -> DiffusionModule:
    """With its first weights. `earlier` is the model that is resumed or fine-tuned, and `parent` the latter."""
    encoder = assemble.make_encoder(settings, data, earlier, device)
    spec = assemble.make_spec(settings, data.tokenizer, data.source.layout, encoder, earlier)
    run = {"config": without_import_paths(config), "data_key": data.key, "valid_key": data.valid.key}
    module = assemble.make_module(settings, spec, encoder, run, module_class)
    if parent is not None:
        start_from(module.denoiser, parent, str(settings.checkpoint))
    elif earlier is None and spec.architecture.modern:
        start_at_unigram(module.denoiser, data)
    unread = earlier is None or not earlier.architecture.jumps
    if isinstance(head := module.denoiser.head, ReadingHead) and encoder is not None and unread:
        calibrate_jumps(head, data, encoder, device)
    return module
