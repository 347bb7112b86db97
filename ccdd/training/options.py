"""A run's options beside a checkpoint's: what it takes over, what it may change, and the values that follow."""

import logging
from collections.abc import Collection
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ccdd.common.errors import require
from ccdd.common.hub import is_commit
from ccdd.common.options import flatten, get, within
from ccdd.common.storage import fingerprint
from ccdd.encoders.settings import kind_of
from ccdd.options.arguments import NAMES, SPELLINGS
from ccdd.options.layers import OWNERS, TYPED, Assignment, Layer, Merged, Origin, Request
from ccdd.options.schema import defaults, option_names
from ccdd.training.settings import TARGET, LightningArguments, TrainSettings, train_settings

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
# These describe the machine, or name code to run, so no stored file ever supplies them.
NEVER_TAKEN = (
    *(*UNRECORDED, "trainer", "logger", "callbacks", "plugins", "cache_dir", "workers"),
    *("optimizer._target_", "probe.run_code"),
)
# What a fine-tuned model takes over from its checkpoint. The first part gives the weights their meaning.
BINDING = (
    *("model.name", "model.learned_positions", "model.self_conditioning", "model.cross_rotary", "model.experts"),
    *("model.backbone", "model.options", "layers"),
    *("size", "tokenizer", "encoder.layer", "encoder.dim", "encoder.projection", "encoder.kind", "encoder.options"),
)
INHERITED = (
    *("model", "method", "size", "tokenizer", "encoder", "schedule", "noise", "p_uniform", "latent_path"),
    *("latent_masking", "p_r", "p_drop", "loss", "seq_len", "sampler", "layers", "block_length", "lora"),
    *("optimizer.name", "optimizer.muon", "optimizer.lr", "optimizer.warmup_steps"),
)
# What a joint model that starts from an MDLM chooses for itself.
JOINT = (
    *("model.name", "method", "model.self_conditioning", "model.cross_rotary", "encoder", "schedule", "latent_path"),
    *("latent_masking", "p_r", "p_drop", "loss", "sampler"),
)
WITH_ITS_TEXT = ("data", "batch_size", "micro_batch_size", "p_prompt")  # also taken over, unless other data is named
# Under a chosen `data`, these are part of a default folder's name even at their defaults. The list never changes.
NAMING_DATA = (
    *("train", "valid", "test", "holdout", "format", "encoding", "document", "delimiter", "quotes", "header", "layout"),
    *("column", "prompt_column", "response_column", "chat", "overlong", "max_record_bytes", "streaming", "lanes"),
    *("streaming_valid_documents", "name", "config", "revision", "train_split", "valid_split", "spelling", "seed"),
    *("train_size", "valid_size", "test_size"),
)


def without_import_paths(config: dict[str, Any]) -> dict[str, Any]:
    """The settings that a checkpoint keeps. The folder's config.yaml has the rest."""
    kept = {key: value for key, value in config.items() if key not in ("plugins", "callbacks")}
    if target := get(config, f"optimizer.{TARGET}"):  # its bare name tells whether a resumed run has changed it
        kept["optimizer"] = config["optimizer"] | {TARGET: str(target).rpartition(".")[2]}
    return kept | {"logger": {}} if get(config, f"logger.{TARGET}") else kept


def changed_lines(old: dict[str, Any], merged: Merged) -> dict[str, str]:
    """Key → a line about it. An option that only one side has belongs to another choice, such as a kind of data."""
    before, after = (flatten(without_import_paths(config)) for config in (old, merged.config))
    changed = (key for key in after if key in before and before[key] != after[key] and key not in UNRECORDED)
    return {key: f"  {key}: {before[key]} → {after[key]} ({merged.origin(key).name})" for key in changed}


def _with_layer(request: Request, stored: dict[str, Any], origin: Origin, kept: list[str]) -> Request:
    """Adds a checkpoint's settings, by dotted key. The choices in `kept`, such as size=small, then bring nothing."""

    def yielding(one: Assignment) -> Assignment:
        repeats = one.origin.name in kept and one.key not in SPELLINGS
        return replace(one, origin=Origin(Layer.GROUP, one.origin.name)) if repeats else one

    known = option_names(TrainSettings)
    taken = [key for key in stored if (key in known or within(key, OWNERS)) and not within(key, NEVER_TAKEN)]
    request = replace(request, assignments=tuple(map(yielding, request.assignments)))
    return request.adding({key: stored[key] for key in taken}, origin)


def with_parent(request: Request, parent: dict[str, Any]) -> Merged:
    """A run that starts from a checkpoint, whose settings are `parent`."""
    asked = request.merge(final=False)
    name, checkpoint = asked.config["model"]["name"], asked.config["checkpoint"]
    from_tokens = asked.layer("model.name") > Layer.PARENT and parent["model"]["name"] in ("mdlm", "gidd")
    require(
        not from_tokens or name != "moedit",
        "MoEDiT's attention spans both streams, so it cannot start as an MDLM. Use model=mdit or model=mmdit.",
    )
    own = JOINT if from_tokens and name in ("mdit", "mmdit") else ()
    other_text = asked.layer("data.kind") > Layer.PARENT
    require(
        other_text or "data" in parent,
        f"{checkpoint} names no text of its own. Say what to train on, as in data=text data.train=FILE.",
    )
    sections = (*INHERITED, "data.layout") if other_text else (*INHERITED, *WITH_ITS_TEXT)
    taken = {key: value for key, value in flatten(parent).items() if within(key, sections) and not within(key, own)}
    origin = Origin(Layer.PARENT, f"checkpoint={checkpoint}")
    merged = _with_layer(request, taken, origin, [f"size={get(parent, 'size.name')}"]).merge()
    changes, binding = changed_lines(parent, merged), list(BINDING)
    if (get(parent, "encoder.name") is None) != (get(merged.config, "encoder.name") is None):
        binding += ["encoder.name"]  # an encoder may move, but a lookup table cannot become one
    conflicts = [line for key, line in changes.items() if within(key, binding) and not within(key, own)]
    require(
        not conflicts,
        "\n".join(["Fine-tuning cannot change these settings of the checkpoint:", *conflicts, "Leave them out."]),
    )
    return merged


def with_stored(request: Request, stored: dict[str, Any], branch_step: int | None) -> Merged:
    """A run that resumes, or that branches from another at `branch_step`.

    Repeating its own choices, or the budget that has bought its steps, changes nothing.
    """
    spent, asked = ("budget", stored["budget"]), request.merge(final=False)
    request = replace(request, assignments=tuple(a for a in request.assignments if (a.key, a.value) != spent))
    names = [get(config, "data.name") for config in (asked.config, stored)]
    other_set = asked.origin("data.kind").layer == Layer.TYPED and None not in names and names[0] != names[1]
    taken = {key: value for key, value in flatten(stored).items() if not (other_set and within(key, ["data"]))}
    chosen = [f"{group}={get(stored, key)}" for key, group in SPELLINGS.items()]
    merged = _with_layer(request, taken, Origin(Layer.RESUMED, "the stored run"), chosen).merge()
    outranked = [
        f"  {key}: {get(stored, key)}, not {value} ({origin.name})"
        for key, origin in asked.origins.items()
        if origin.layer == Layer.EXPERIMENT and merged.layer(key) == Layer.RESUMED and key not in NAMES
        if (value := get(asked.config, key)) not in (None, get(stored, key))
    ]
    if outranked:
        log.warning("\n".join(["The run keeps its own settings. To change one, type it:", *outranked]))
    decay, length = get(merged.config, "optimizer.decay_steps"), max(map(merged.layer, ("max_steps", "budget")))
    if branch_step is not None and isinstance(decay, int) and merged.layer("optimizer.decay_steps") > length:
        merged.derive("max_steps", branch_step + decay, "optimizer.decay_steps")
    return merged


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


def derive(merged: Merged) -> None:
    """Sets each option that follows from others. `plan.settle` adds those that need torch or the file system."""
    config, layer = merged.config, merged.layer
    optimizer, data = config["optimizer"], config["data"]
    rate = "rates.muon" if optimizer["name"] == "muon" and not optimizer["_target_"] else "rates.adamw"
    if optimizer.get("lr") is None or layer(rate) > layer("optimizer.lr"):
        merged.assign(Assignment("optimizer.lr", get(config, rate), merged.origin(rate)))
    config.pop("rates", None)
    if optimizer["decay_steps"] and optimizer["decay"] == "constant":  # the later of the two decides
        if layer("optimizer.decay") < layer("optimizer.decay_steps"):
            merged.derive("optimizer.decay", "wsd", "optimizer.decay_steps")
        elif layer("optimizer.decay") > layer("optimizer.decay_steps"):
            merged.derive("optimizer.decay_steps", None, "optimizer.decay")
    if config["encoder"]["name"] and layer("encoder.kind") == Layer.GROUP:
        merged.derive("encoder.kind", None, "encoder.name")  # in place of the default table
    if config["budget"] is not None and layer("budget") > layer("max_steps"):
        merged.derive("max_steps", None, "budget")
    if data["kind"] == "puzzle" and data["train"] and layer("data.train_size") < Layer.RESUMED:
        merged.derive("data.train_size", None, "data.train")  # the usual size is that of a generated set
    if data.get("weights") and layer("data.train") > layer("data.weights"):
        merged.derive("data.weights", None, "data.train")  # they were the shares of other sources
    for argument in fields(LightningArguments):  # a run records only those that it sets
        if not any(within(key, [f"trainer.{argument.name}"]) for key in merged.origins):
            config["trainer"].pop(argument.name, None)


def run_folder(asked: Merged) -> Path:
    """By default it is named after what is typed and the experiment, so a new default or recipe does not move it."""
    config = asked.config
    origins = {key: one for key, one in asked.origins.items() if one.layer in (Layer.EXPERIMENT, Layer.TYPED)}
    if config["output_dir"]:
        return Path(str(config["output_dir"])).expanduser()
    from_files = [key for key, origin in origins.items() if origin != TYPED]
    whole = [f"data.{name}" for name in NAMING_DATA] if "data.kind" in from_files else []
    unnamed = {*FREE, *UNRECORDED, "rates"} - ({"max_steps"} if config["branch"] else set())  # its decay ends there
    named = {
        key: value or "line" if key == "data.document" else value
        for key, value in flatten(config).items()
        if key in origins or key in whole or any(within(given, [key]) for given in from_files)
        if not within(key, unnamed) and (key, value) != ("encoder.kind", None)
    }
    model = "tuned" if config["checkpoint"] else f"{config['model']['name']}-{config['size']['name']}"
    name = "branch" if config["branch"] else f"{model}-{config['data']['kind']}"
    return Path("runs", f"{name}-{fingerprint(named)[:6]}")


def has_checkpoints(asked: Merged) -> bool:
    """Whether a checkpoint will add a layer."""
    return bool(asked.config["checkpoint"] or asked.config["branch"]) or any(run_folder(asked).glob("*/*.ckpt"))


def checked(request: Request) -> TrainSettings:
    """The options before any checkpoint's, so that a mistake is refused without waiting for torch."""
    merged = request.merge(final=False)
    with merged.explaining():
        derive(merged)
        return train_settings(merged.config)
