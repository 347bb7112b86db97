"""From what `ccdd train` is asked for to a run's options: a checkpoint's layers, and the values that follow."""

import logging
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ccdd.common.errors import require
from ccdd.common.nested import flatten, get, within
from ccdd.common.storage import fingerprint
from ccdd.data.sources.build import make_source
from ccdd.options.arguments import NAMES, SPELLINGS
from ccdd.options.layers import OWNERS, TYPED, Assignment, Layer, Merged, Origin, Request
from ccdd.options.schema import option_names
from ccdd.training.changes import FREE, UNRECORDED, changed_lines
from ccdd.training.settings import LightningArguments, TrainSettings, train_settings

log = logging.getLogger(__name__)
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
    spent = ("budget", stored["budget"])
    request = replace(request, assignments=tuple(a for a in request.assignments if (a.key, a.value) != spent))
    asked = request.merge(final=False)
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


def derive(merged: Merged, complete: bool = False, holds_out: bool = True) -> None:
    """Sets each option that follows from others. Nothing changes one afterwards.

    Unless the options are to be `complete`, those that need torch or the file system are left as they are.
    `holds_out` says that validation may not score the training text.
    """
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
    if not complete:
        return
    require(
        None in (config["budget"], config["max_steps"]) or layer("budget") < Layer.TYPED,
        "budget and max_steps both set the run's length. Give one of them.",
    )
    if holds_out and make_source(data).trains_on_validation:
        log.warning("data.train and data.valid are the same text, so its end is held out instead (data.holdout).")
        merged.derive("data.valid", None, "data.train")
    source = make_source(data)
    config["data"] = source.settings()  # with absolute paths, so that a checkpoint finds its text from any folder
    for section in (config["encoder"], config["tokenizer"]):
        if isinstance(section["name"], str) and Path(section["name"]).expanduser().is_dir():
            section["name"] = str(Path(section["name"]).expanduser().resolve())
    settings = train_settings(config)

    from ccdd.training import assemble

    if config["max_steps"] is None:
        cost = assemble.make_objective(settings).cost(assemble.loops(settings))
        merged.derive("max_steps", max(1, round(config["budget"] / cost)), "budget")
    decay, room = settings.optimizer.decay_steps, config["max_steps"] - settings.optimizer.warmup_steps
    require(
        decay is None or decay <= room,
        f"optimizer.decay_steps is {decay}, but only {max(0, room)} steps follow the warm-up. Lower it.",
    )
    if (spelling := assemble.asked_spelling(settings, source)) is not None:
        if "seq_len" in merged.typed and settings.seq_len != spelling.length:
            log.warning(f"seq_len does nothing here: the rows of data.spelling=fixed have {spelling.length} tokens.")
        merged.derive("seq_len", spelling.length, "data.spelling")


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
