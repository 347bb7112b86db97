"""Which settings a run that resumes may change, and how its stored settings compare with a command's."""

import logging
from collections.abc import Collection
from typing import Any

from ccdd.common.errors import require
from ccdd.common.hub import is_commit
from ccdd.common.nested import flatten, get, within
from ccdd.encoders.settings import kind_of
from ccdd.options.layers import Layer, Merged
from ccdd.options.schema import defaults
from ccdd.training.settings import TARGET, TrainSettings

log = logging.getLogger(__name__)
# These describe the invocation, not the run.
UNRECORDED = ("output_dir", "dry_run", "estimate_for", "allow_changes")
# These leave every weight as it would have been, to rounding. Under a decay max_steps does not, but extending a run
# is what it is for.
FREE = (
    *("max_steps", "budget", "micro_batch_size", "log_every", "validate_every", "checkpoint_every", "milestone_every"),
    *("probe", "icl", "plugins", "callbacks"),
    *("validation", "sampler", "trainer", "logger", "cache_dir", "workers", "encoder.cache", "optimizer.max_skips"),
    *("data.bad_records", "data.max_bad_records"),  # the data's key shows whether they change the text
)
TUNABLE = ("optimizer", "loss", "p_r", "p_drop", "p_prompt", "ema", "model.dropout", "data", "rewards", "sampler")
OPTIMIZER_KIND = ("optimizer.name", "optimizer._target_")  # another optimizer cannot use the stored state


def with_optimizer_name(config: dict[str, Any]) -> dict[str, Any]:
    """The optimizer's `_target_` as a bare class name, which is enough to tell whether a resumed run has changed it."""
    target = config.get("optimizer", {}).get(TARGET)
    return config | {"optimizer": config["optimizer"] | {TARGET: str(target).rpartition(".")[2]}} if target else config


def without_import_paths(config: dict[str, Any]) -> dict[str, Any]:
    """The settings that a checkpoint keeps. The folder's config.yaml has the rest."""
    kept = {key: value for key, value in with_optimizer_name(config).items() if key not in ("plugins", "callbacks")}
    return kept | {"logger": {}} if TARGET in config["logger"] else kept


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, str]:
    """Key → a line about it. An option that only one side has belongs to another choice, such as a kind of data."""
    before, after = flatten(with_optimizer_name(old)), flatten(with_optimizer_name(new))
    ignored = (*UNRECORDED, "plugins")  # a checkpoint does not keep them
    changed = (key for key in after if key in before and before[key] != after[key] and key not in ignored)
    return {key: f"  {key}: {before[key]} → {after[key]}" for key in changed}


def changed_lines(old: dict[str, Any], merged: Merged) -> dict[str, str]:
    """The differences, each with where its new value comes from."""
    return {key: f"{line} ({merged.origin(key).name})" for key, line in differences(old, merged.config).items()}


def names_other_data(old: dict[str, Any], merged: Merged) -> bool:
    typed = [key for key in merged.origins if within(key, ["data"]) and merged.layer(key) == Layer.TYPED]
    return any(get(old, key) != get(merged.config, key) for key in typed)


def check_resume(
    old: dict[str, Any], merged: Merged, where: str, other_text: Collection[str], branch: bool
) -> list[str]:
    """Refuse another run's settings, and return the lines that describe the allowed changes.

    Data options are judged by `other_text`, the splits whose tokens have changed, so a corpus may move.
    An option that the run predates had its default.
    A new `branch` may also have its own decay, and any data that it names.
    """
    predated = {key: value for key, value in defaults(TrainSettings).items() if key in merged.typed}
    new, changes = merged.config, changed_lines(old and predated | old, merged)
    other_text = () if branch and names_other_data(old, merged) else other_text
    free = [key for key in FREE if not (key == "sampler" and new["reward"])] + ([] if other_text else ["data"])
    free += ["branch", "optimizer.decay", "optimizer.decay_steps"] if branch else []
    refused = {key: line for key, line in changes.items() if not within(key, free)}
    if other_text:
        refused["data"] = f"  the {' and the '.join(other_text)} text, or its tokens, are not the same"
        refused["data"] += " (if the hub has moved on, set data.revision)" if new["data"]["kind"] == "hub" else ""
    tunable = all(within(key, TUNABLE) and key not in OPTIMIZER_KIND for key in refused)
    if "loss.name" in refused and "jumps" in (old["loss"]["name"], new["loss"]["name"]):
        tunable = False  # a jumping network has weights of its own
    fix = "pass allow_changes=true to go on with these" if tunable else "leave these options out to resume it"
    advice = f"For the branch, {fix}." if branch else f"Choose another output_dir, or {fix}."
    require(
        not refused or (tunable and new["allow_changes"]),
        "\n".join([f"{where} holds a run with other settings:", *refused.values(), advice]),
    )
    return list(changes.values())


def with_new_places(before: dict[str, Any], config: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
    """The run's settings `before`, with the names and revisions of `config` where those may stand in.

    `model` is the checkpoint's. A tokenizer is compared here, and an encoder's weights when it is restored.
    """
    from ccdd.data.tokenizers.tokenizer import Tokenizer, load_separators

    encoder = model["encoder"]
    has_hash = encoder is not None and kind_of(encoder.get("kind"), encoder["name"]) == "contextual"
    moved = dict(before)
    for section in ("encoder", "tokenizer"):
        old, new = ({key: settings[section][key] for key in ("name", "revision")} for settings in (before, config))
        if old == new or {old["name"], new["name"]} & {None, "bpe", "chars"}:
            continue
        if section == "encoder" and encoder is not None:
            # Under the same name only a commit is looked up: for a branch, the stored commit would be loaded.
            accepted = has_hash and (new["name"] != old["name"] or is_commit(new["revision"] or old["revision"]))
        else:
            ours = Tokenizer.from_state(model["tokenizer"]).fingerprint
            accepted = any(theirs.fingerprint == ours for theirs in load_separators(new["name"], new["revision"]))
        if accepted:
            moved[section] = before[section] | new
            log.info(f"Looking for the run's {section} at {new['name']}.")
    return moved
