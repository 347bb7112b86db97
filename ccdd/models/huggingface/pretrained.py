"""Reads a transformers model strictly, and finds again the one that a run was started from."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ccdd.backbones.architecture import Base
from ccdd.common.errors import UserError, first_line, require
from ccdd.common.hub import without_hub_code
from ccdd.common.storage import file_sha256
from ccdd.models.huggingface.families import LLADA_NAMES
from ccdd.models.location import CONFIG, MERGED, Location
from ccdd.models.weights import refuse_misfits

OTHER_HEADS = re.compile(r"(^|\.)(pooler|seq_relationship)\.")  # BERT's second task, which fills no mask
ELSEWHERE = "CCDD_BASE"
# In the order in which transformers looks for them.
WEIGHT_FILES = [name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")]


@contextmanager
def quiet() -> Iterator[None]:
    """transformers' load report and advice would come before our own message on the same matter."""
    from transformers.utils import logging as theirs

    level = theirs.get_verbosity()
    theirs.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        theirs.set_verbosity(level)


def _model_class(family: str) -> Any:
    import transformers

    return transformers.AutoModelForMaskedLM if family == "masked" else transformers.AutoModelForCausalLM


def read_model(location: Location, family: str, config: Any, dtype: Any, **options: Any) -> Any:
    if location.is_local and location.file("model.safetensors.index.json"):
        for shard in sorted(set(location.json("model.safetensors.index.json").get("weight_map", {}).values())):
            location.needed(shard)
    try:
        model, report = _model_class(family).from_pretrained(
            location.name,
            revision=location.revision,
            config=config,
            dtype=dtype,
            ignore_mismatched_sizes=True,  # so that the report names them, and they are refused below
            output_loading_info=True,
            **without_hub_code(),
            **options,
        )
    except Exception as error:  # the hub client, safetensors and transformers each raise their own kinds
        raise UserError(
            f"The weights of {location.name} could not be loaded: {first_line(error)}\n"
            "Check that every file of the model is there and whole."
        ) from error
    refuse_misfits(
        location.name,
        missing=report["missing_keys"],
        extra=[key for key in report["unexpected_keys"] if not OTHER_HEADS.search(key)],
        shapes={key: (found, wanted) for key, found, wanted in report["mismatched_keys"]},
    )
    return model


def weight_hashes(location: Location) -> dict[str, str]:
    first = next((name for name in WEIGHT_FILES if location.has(name)), WEIGHT_FILES[0])
    shards = set(location.json(first).get("weight_map", {}).values()) if first.endswith(".json") else ()
    return {name: file_sha256(location.needed(name)) for name in (first, *sorted(shards))}


def place_of(location: Location) -> dict[str, Any]:
    """The fields of `Base` that find these same files from any folder, wherever the hub's branches move."""
    if location.is_local:
        return {"name": os.path.abspath(location.name), "commit": None}
    return {"name": location.name, "commit": location.needed(CONFIG).parent.name}


def stored_config(config: Any) -> dict[str, Any]:
    values = json.loads(config.to_json_string(use_diff=False))
    return {key: value for key, value in values.items() if key not in ("_name_or_path", "diffusion", MERGED)}


def find(base: Base) -> Location:
    """Where the base is now, after checking that its weights are the pinned ones."""
    moved = os.environ.get(ELSEWHERE) if base.lora else None
    place = (os.path.abspath(os.path.expanduser(moved)), None) if moved else (base.name, base.commit)
    location = Location("", *place)
    pinned = base.name + (f"@{base.commit}" if base.commit else "")
    start = f"This model needs the weights of its base, {pinned}."
    fix = f"Restore them, or set {ELSEWHERE}=FOLDER to where a copy is." if base.lora else "Copy or export it again."
    require(location.is_local or location.revision, f"{start}\nThere is no folder {location.name}.\n{fix}")
    try:
        found = weight_hashes(location)
    except UserError as error:
        raise UserError(f"{start}\n{first_line(error)}\n{fix}") from error
    changed = sorted(name for name in found | base.sha256 if found.get(name) != base.sha256.get(name))
    require(not changed, f"{start}\nIn {location.name}, {', '.join(changed[:3])} changed since training.\n{fix}")
    return location


def _without_code(value: Any) -> Any:
    """A config may name remote code or a kernel to download, and a checkpoint never gets to do that."""
    if not isinstance(value, dict):
        return value
    barred = ("auto_map", "quantization_config", "transformers_weights")
    kept = (key for key in value if key not in barred and "implementation" not in str(key))
    return {key: _without_code(value[key]) for key in kept}


def empty_model(family: str, config: Any) -> Any:
    from transformers.initialization import no_init_weights

    with no_init_weights():
        model = _model_class(family).from_config(config, dtype=torch.float32, **without_hub_code())
    model.tie_weights()
    return model


def base_model(base: Base) -> Any:
    """A frozen one has the weights and the precision of its files. Any other is in float32, and yet to be filled."""
    from transformers import CONFIG_MAPPING

    options = {"key_mapping": LLADA_NAMES} if base.renamed else {}
    with quiet():
        config = CONFIG_MAPPING[base.config["model_type"]].from_dict(_without_code(base.config))
        if not base.frozen:
            return empty_model(base.family, config)
        config.dtype = None  # or `auto` would believe it, and not the files
        model = read_model(location := find(base), base.family, config, "auto", **options)
    require(
        not hasattr(model, "peft_config"),  # transformers adds it unasked, and no hash covers it
        f"{location.name} also holds an adapter of peft. Merge it into the weights, or move its files away.",
    )
    return model.requires_grad_(False)
