"""What may differ between a run's stored settings and the command that continues it."""

import logging
from collections.abc import Collection
from functools import reduce
from operator import getitem
from typing import Any

from ccdd.common.errors import require
from ccdd.training.extensions import with_optimizer_name
from ccdd.training.released import ADDED_KEYS

log = logging.getLogger(__name__)

# These describe the invocation, not the run.
UNRECORDED = ("output_dir", "dry_run", "allow_changes", "former")
# These leave every weight as it would have been, to rounding. Under a cosine decay max_steps does not, but extending
# a run is what it is for.
FREE = (
    *("max_steps", "micro_batch_size", "log_every", "validate_every", "checkpoint_every", "milestone_every"),
    *("probe", "icl", "plugins", "callbacks"),
    *("validation", "sampler", "trainer", "logger", "cache_dir", "workers", "encoder.cache", "optimizer.max_skips"),
    *("data.bad_records", "data.max_bad_records", "data.reading"),  # the data's key shows whether they change the text
)
TUNABLE = ("optimizer", "loss", "p_r", "p_drop", "p_prompt", "ema", "model.dropout")
OPTIMIZER_KIND = ("optimizer.name", "optimizer._target_")  # another optimizer cannot use the stored state
# What a fine-tuned model takes over from its checkpoint. The first part gives the weights their meaning.
BINDING = (
    *("model.name", "model.learned_positions", "model.self_conditioning", "model.cross_rotary", "model.experts"),
    *("model.backbone", "model.options", "layers"),
    *("size", "tokenizer", "encoder.layer", "encoder.dim", "encoder.projection", "encoder.kind", "encoder.options"),
)
INHERITED = (
    *("model", "size", "tokenizer", "encoder", "schedule", "noise", "p_uniform", "latent_path", "latent_masking"),
    *("p_r", "p_drop", "loss", "seq_len", "sampler", "layers", "optimizer.lr", "optimizer.warmup_steps"),
    *("block_length", "lora"),
)
# What a joint model that starts from an MDLM chooses for itself.
JOINT = (
    *("model.name", "model.self_conditioning", "model.cross_rotary", "encoder", "schedule", "latent_path"),
    *("latent_masking", "p_r", "p_drop", "loss", "sampler"),
)


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under their dotted keys. A plug-in's `options` stay whole, so that one left out is a change."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        nested = isinstance(value, dict) and key not in ("options", "former")
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def within(key: str, sections: Collection[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def identity(config: dict[str, Any]) -> dict[str, Any]:
    """The settings that make a run this run."""
    binding = {key: value for key, value in flatten(config).items() if not within(key, FREE + UNRECORDED)}
    return {key: value for key, value in binding.items() if key not in ADDED_KEYS or value != ADDED_KEYS[key]}


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, str]:
    """Key → a line about it. An option that only one side has belongs to another choice, such as a kind of data."""
    before, after = ADDED_KEYS | flatten(with_optimizer_name(old)), flatten(with_optimizer_name(new))
    ignored = (*UNRECORDED, "plugins")  # a checkpoint does not keep them
    changed = (key for key in after if key in before and before[key] != after[key] and key not in ignored)
    return {key: f"  {key}: {before[key]} → {after[key]}" for key in changed}


def check_resume(old: dict[str, Any], new: dict[str, Any], where: str, same_text: bool = True) -> list[str]:
    """Refuse another run's settings, and return the lines that describe the allowed changes.

    Data options are judged by `same_text`, whether they give the same tokens, so a corpus may move.
    """
    changes = differences(old, new)
    refused = {key: line for key, line in changes.items() if not within(key, (*FREE, "data") if same_text else FREE)}
    if not same_text:
        refused["data"] = "  the training text, or its tokens, are not the same"
        refused["data"] += " (if the hub has moved on, set data.revision)" if new["data"]["kind"] == "hub" else ""
    tunable = all(within(key, TUNABLE) and key not in OPTIMIZER_KIND for key in refused)
    if "loss.name" in refused and "jumps" in ((ADDED_KEYS | flatten(old))["loss.name"], new["loss"]["name"]):
        tunable = False  # a jumping network has weights of its own
    fix = "pass allow_changes=true to go on with these" if tunable else "repeat its settings to resume it"
    require(
        not refused or (tunable and new["allow_changes"]),
        "\n".join(
            [f"{where} holds a run with other settings:", *refused.values(), f"Choose another output_dir, or {fix}."]
        ),
    )
    return list(changes.values())


def _set(config: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    reduce(getitem, sections, config)[name] = value


def keep_former_recipe(config: dict[str, Any], before: dict[str, Any], chosen: Collection[str]) -> None:
    """A run that began before its experiment moved to other layers goes on with the experiment's `former` values."""
    former, theirs = flatten(config["former"]), ADDED_KEYS | flatten(before)
    if not {"layers", "optimizer"} & set(chosen) and former.get("layers") == theirs["layers"]:
        for key, value in former.items():
            if key not in chosen:
                _set(config, key, value)


def _asks_for_latents(
    config: dict[str, Any], parent: dict[str, Any], usual: dict[str, Any], chosen: Collection[str]
) -> bool:
    """Whether a model of tokens alone is to become a joint one."""
    name = config["model"]["name"]
    named = name != usual["model.name"] or bool({"model", "model.name", "experiment"} & set(chosen))
    return named and parent["model"]["name"] in ("mdlm", "gidd") and name in ("mdit", "mmdit", "moedit")


def inherit(config: dict[str, Any], parent: dict[str, Any], defaults: dict[str, Any], chosen: Collection[str]) -> None:
    """Fine-tuning: take the checkpoint's model settings, except those that the command or its experiment sets."""
    ours, usual, theirs = flatten(config), flatten(defaults), ADDED_KEYS | flatten(parent)
    if _asks_for_latents(config, parent, usual, chosen):
        require(
            config["model"]["name"] != "moedit",
            "MoEDiT's attention spans both streams, so it cannot start as an MDLM. Use model=mdit or model=mmdit.",
        )
        theirs = {key: value for key, value in theirs.items() if not within(key, JOINT)}
    for key, value in theirs.items():
        by_command = key in chosen if key.startswith("model.") and key != "model.name" else within(key, chosen)
        if within(key, INHERITED) and key in ours and ours[key] == usual.get(key) and not by_command:
            _set(config, key, value)
    changes = differences(theirs, config)
    conflicts = [line for key, line in changes.items() if key in theirs and within(key, BINDING)]
    if "encoder.name" in theirs and (theirs["encoder.name"] is None) != (config["encoder"]["name"] is None):
        conflicts.append(f"  encoder.name: {theirs['encoder.name']} → {config['encoder']['name']}")
    require(
        not conflicts,
        "\n".join(["Fine-tuning cannot change these settings of the checkpoint:", *conflicts, "Leave them out."]),
    )
