"""From command-line arguments to plain settings, through Hydra."""

import difflib
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from ccdd.commands.groups import CONFIGS, contents, dotted_keys, group_options
from ccdd.common.errors import UserError, first_line, require
from ccdd.common.nested import flatten, get, put
from ccdd.training.changes import OWNERS, Named
from ccdd.training.extensions import REPLACED

# Taken word for word: Hydra would reject an apostrophe or an accent, read a comma as a sweep and expand ${...}.
TEXT = ("prompt", "template", "system", "task.pattern", "logger.name", "logger.group", "logger.notes")
# Likewise, unless the value is null or a list, or comes in Hydra's quotes.
NAMES = (
    *(
        "checkpoint",
        "output_dir",
        "cache_dir",
        "prompt_file",
        "encoder.name",
        "tokenizer.name",
        "task.judge",
        *("task.include_path", "task.file", "task.folder", "task.ar", "task.label_column", "task.text_columns"),
        *("probe", "probe.file", "icl.file", "icl.folder"),
    ),
    *(
        "data.train",
        "data.valid",
        "data.test",
        "data.name",
        "data.column",
        "data.prompt_column",
        "data.response_column",
    ),
)
# task=speed names these as training does, though here they are values and may be lists.
ALIASES = {("evaluate", "model"): "task.model", ("evaluate", "size"): "task.size"}
# Unlike other groups, these win over what an experiment sets.
LATE_GROUPS = ("objective", "sampler")
# An item between commas: in quotes, or plain text in which a glob's or a list's brackets may hold commas.
_ITEM = re.compile(r"""\s*(?:'[^']*'|"[^"]*")\s*(?=,|$)|(?:\[[^\]]*\]|[^,])+""")


def config_name(command: str) -> str:
    return "train" if command == "prepare" else command


def quoted(text: str) -> str:
    """`text` as one value of a Hydra override."""
    return QuotedString(text, Quote.single).with_quotes()


def split_items(text: str) -> list[str]:
    return [item.strip() for item in _ITEM.findall(text) if item.strip()]


def _unknown_option(key: str, known: list[str]) -> UserError:
    """Names the group choice that has this option, or else the nearest spelling."""
    groups = sorted({"task", key.split(".")[0]} & set(known))
    choices = [(group, option) for group in groups for option in group_options(group)]
    owners = ["=".join(choice) for choice in choices if any(key in dotted_keys(part) for part in contents(*choice))]
    close = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known, 1)
    hint = f"It comes with {' or '.join(owners)}." if owners else f"Did you mean {close[0]}?" if close else ""
    if key.removeprefix("trainer.") in REPLACED and key.startswith("trainer."):
        hint = f"Use {REPLACED[key.removeprefix('trainer.')]} in its place."
    elif key.rpartition(".")[0].endswith("options"):
        hint = f"An option of a part's own is added with a plus: +{key}=..."
    elif key.startswith(("trainer.", "callbacks.")) and not difflib.get_close_matches(key, known, cutoff=0.85):
        hint = f"A callback or an argument of Lightning's Trainer is added with a plus: +{key}=..."
    return UserError(f"There is no option {key} here. {hint or '`--help` lists the options.'}")


@contextmanager
def composing() -> Iterator[None]:
    """Hydra is set up inside, and its errors leave as UserErrors."""
    try:
        with initialize_config_dir(str(CONFIGS), version_base="1.3"):
            yield
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        fix = f"Choose from {', '.join(error.options or [])}."
        if group == "hydra/launcher" and option.startswith("submitit"):
            fix = "Install it: pip install hydra-submitit-launcher"
        raise UserError(f"There is no {group}={option}. {fix}") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(f"The options do not compose: {first_line(error)}") from None


def parse_override(argument: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([argument])[0]
    except (OverrideParseException, HydraException):
        key = argument.partition("=")[0]
        raise UserError(f"Cannot read {argument!r}. Put an unusual value in quotes: \"{key}='...'\".") from None


def _names(key: str, value: str) -> str | list[str] | None:
    """The value of an option in NAMES, word for word. None where Hydra reads it as the user means it."""
    require(value, f"{key} is empty. Give it a value, or leave it out.")
    if re.fullmatch(r"""null|'.*'|".*\"""", value):
        return None
    if not re.fullmatch(r"\[.*\]", value):
        return value
    with suppress(UserError):
        items = parse_override(f"{key}={value}").value()
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            return None
    return [item[1:-1] if re.fullmatch(r"""'.*'|".*\"""", item) else item for item in split_items(value[1:-1])]


@dataclass
class Overrides:
    """A command's arguments, sorted by how they reach the config."""

    choices: list[str] = field(default_factory=list)  # of config groups
    values: list[str] = field(default_factory=list)
    verbatim: dict[str, str | list[str]] = field(default_factory=dict)


def sort_overrides(command: str, arguments: list[str], folder: str | None = None) -> Overrides:
    overrides = Overrides()
    if folder is not None:
        path = Path(folder).expanduser().resolve()
        require(path.is_dir(), f"--config-dir {folder} is not a folder.")
        overrides.choices.append(f"hydra.searchpath=[{quoted(f'file://{path}')}]")
    for argument in arguments:
        key, equals, value = argument.partition("=")
        require(equals and key, f"{argument!r} is not an option. Write options as name=value, or see `--help`.")
        require(not re.search("[\ud800-\udfff]", value), f"{key} holds bytes that are not text. Give it in UTF-8.")
        require(not key.startswith("hydra/launcher"), f"{key} launches the runs of a sweep. Add -m to the command.")
        key = ALIASES.get((command, key), key)
        text = value if key in TEXT else _names(key, value) if key in NAMES else None
        if text is not None:
            overrides.verbatim[key] = text
            continue
        override = parse_override(argument := f"{key}={value}")
        name = override.key_or_group
        require(
            not override.is_sweep_override(),
            f"{argument} is several values. Add -m to run the command for each, or write a list as {name}=[a,b], "
            "where the option takes one.",
        )
        overrides.verbatim.pop(name, None)  # the last mention of an option wins
        if name == "model" and value not in group_options(name, folder) and any("plugins=" in a for a in arguments):
            overrides.values.append(f"model.name={value}")  # a plug-in's method needs no file
        elif group_options(name) and not value.startswith("{"):
            overrides.choices.append(f"{name}={value}")
        elif group_options(name, folder):  # a group of the user's own, which our defaults do not list
            overrides.choices.append(f"+{name}={value}")
        else:
            overrides.values.append(argument)
    return overrides


def _put(config: DictConfig, key: str, value: Any) -> None:
    """Another choice drops the options of the last."""
    for section, owner in OWNERS.items():
        if key == owner and section != "data" and OmegaConf.select(config, key) != value:
            OmegaConf.update(config, section, {}, merge=False)
    OmegaConf.update(config, key, value, force_add=True)


def _apply(config: DictConfig, argument: str, folder: str | None) -> None:
    override = parse_override(argument)
    key, value = override.key_or_group, override.value()
    if key in LATE_GROUPS and isinstance(value, str):
        for part in contents(key, value, folder):
            for name, setting in flatten(part).items():
                _put(config, name, setting)
        return
    known = list(dotted_keys(OmegaConf.to_container(config)))
    if key not in known and not (override.is_add() or override.is_force_add()):
        raise _unknown_option(key, known)
    if override.is_delete():
        section, _, name = key.rpartition(".")
        with open_dict(owner := OmegaConf.select(config, section)):
            del owner[name]
    else:
        _put(config, key, value)


def _implied(config: DictConfig, overrides: Overrides) -> list[str]:
    """What follows from the command's choices: an experiment's entries for this model, and then the late groups."""
    typed = dict(argument.partition("=")[::2] for argument in overrides.choices + overrides.values)
    late = [f"{group}={typed[group]}" for group in LATE_GROUPS if f"{group}={typed.get(group)}" in overrides.choices]
    model, skipped = typed.get("model.name", config.model.name), tuple(choice.partition("=")[0] for choice in late)
    with open_dict(config):
        entries = [entry for names, own in config.pop("by_model").items() if model in names.split() for entry in own]
    if (reward := typed.get("reward", "null")) != "null":
        late += ["objective=rewards"] * ("objective" not in typed)
        late += ["optimizer.lr=3e-5"] * ("critic" not in reward)  # where few groups differ, a higher rate unlearns
    if config.p_drop is None:  # these two losses exist to train the latent
        config.p_drop = 0.75
        entries = ["p_drop=0.15"] * (typed.get("loss.name", config.loss.name) in ("jumps", "rollout")) + entries
    return [entry for entry in entries if not entry.startswith(skipped)] + late


def read_options(command: str, arguments: list[str], folder: str | None = None) -> tuple[dict[str, Any], Named]:
    """The config that `name=value` arguments compose, and what of it they name.

    `folder` holds the user's config files, laid out like ours.
    """
    command = config_name(command)
    own = yaml.safe_load((CONFIGS / "check.yaml").read_bytes()).keys() if command == "check" else ()
    if own and (job := [argument for argument in arguments if argument.partition("=")[0] not in own]):
        shared = [argument for argument in arguments if argument.startswith(("layers=", "plugins=", "output_dir="))]
        trained, of_job = read_options("train", job + shared, folder)
        return read_settings(command, [one for one in arguments if one not in job]) | {"job": trained}, of_job
    overrides = sort_overrides(command, arguments, folder)
    with composing():
        config = compose(command, overrides.choices)
        implied = _implied(config, overrides) if command == "train" else []
        for argument in implied + sorted(
            overrides.values, key=lambda one: one.partition("=")[0] not in OWNERS.values()
        ):
            _apply(config, argument, folder)
        for key, text in overrides.verbatim.items():  # so that another option may refer to it, as in ${output_dir}
            _apply(config, f"{key}=null", folder)
            OmegaConf.update(config, key, None if "${" in str(text) else text)
        if command == "train":
            with open_dict(config):
                rates, optimizer = config.pop("rates"), config.optimizer
            if optimizer.lr is None:
                optimizer.lr = rates["muon" if optimizer.name == "muon" and not optimizer._target_ else "adamw"]
        settings: Any = OmegaConf.to_container(config, resolve=True)
    for key, text in overrides.verbatim.items():
        put(settings, key, text)

    named: Named = {}
    for argument in implied + overrides.choices + overrides.values + list(overrides.verbatim):
        key, _, value = argument.lstrip("+~").partition("=")
        is_choice = value in group_options(key, folder)
        parts = contents(key, value, folder) if is_choice else [{key: get(settings, key)}]
        named |= {name: argument not in implied and not is_choice for part in parts for name in dotted_keys(part)}
        named |= {key: False} if is_choice else {}
    return settings, named


def read_settings(command: str, arguments: list[str], folder: str | None = None) -> dict[str, Any]:
    return read_options(command, arguments, folder)[0]
