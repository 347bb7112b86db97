"""From command-line arguments to plain settings, through Hydra."""

import difflib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ccdd.common.errors import UserError, first_line, require

_PACKAGED = Path(__file__).resolve().parents[1] / "configs"
CONFIGS = _PACKAGED if _PACKAGED.is_dir() else _PACKAGED.parents[1] / "configs"

# Taken word for word: Hydra would reject an apostrophe or an accent, read a comma as a sweep and expand ${...}.
TEXT = ("prompt", "template")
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


def group_options(group: str) -> list[str]:
    return sorted(file.stem for file in (CONFIGS / group).glob("*.yaml"))


def _keys(settings: Any, prefix: str = "") -> Iterator[str]:
    for key, value in settings.items() if isinstance(settings, dict) else ():
        yield f"{prefix}{key}"
        yield from _keys(value, f"{prefix}{key}.")


def _unknown_option(key: str, known: list[str]) -> UserError:
    """Names the group choice that has this option, or else the nearest spelling."""
    owners = []
    for group in sorted({"task", key.split(".")[0]} & set(known)):
        for option in group_options(group):
            text = (CONFIGS / group / f"{option}.yaml").read_text(encoding="utf-8")
            if key in _keys(yaml.safe_load(text), "" if "@package _global_" in text else f"{group}."):
                owners.append(f"{group}={option}")
    close = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known, 1)
    hint = f"It comes with {' or '.join(owners)}." if owners else f"Did you mean {close[0]}?" if close else ""
    return UserError(f"There is no option {key} here. {hint or '`--help` lists the options.'}")


def _compose(command: str, overrides: list[str], folder: str | None) -> dict[str, Any]:
    if folder is not None:
        require(Path(folder).is_dir(), f"--config-dir {folder} is not a folder.")
        overrides = [f"hydra.searchpath=['file://{Path(folder).resolve()}']", *overrides]
    try:
        with initialize_config_dir(str(CONFIGS), version_base="1.3"):
            settings: Any = OmegaConf.to_container(compose(command, overrides), resolve=True)
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        raise UserError(f"There is no {group}={option}. Choose from {', '.join(error.options or [])}.") from None
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(f"The options do not compose: {first_line(error)}") from None
    return settings


def _parse(argument: str) -> Any:
    try:
        override = OverridesParser.create().parse_overrides([argument])[0]
    except (OverrideParseException, HydraException):
        key = argument.partition("=")[0]
        raise UserError(f"Cannot read {argument!r}. Put an unusual value in quotes: \"{key}='...'\".") from None
    require(
        not override.is_sweep_override(),
        f"{argument} is several values. Write a list as {override.key_or_group}=[a,b], where the option takes one.",
    )
    return override


def read_settings(command: str, arguments: list[str], folder: str | None = None) -> dict[str, Any]:
    """`folder` holds the user's own config files, laid out like ours."""
    verbatim: dict[str, str] = {}
    choices, values, keys = [], [], []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        require(equals and key, f"{argument!r} is not an option. Write options as name=value, or see `--help`.")
        key = ALIASES.get((command, key), key)
        argument = f"{key}={value}"
        if key in TEXT or (key in NAMES and not re.fullmatch(r"""null|\[.*\]|'.*'|".*\"""", value)):
            require(key in TEXT or value, f"{key} is empty. Give it a value, or leave it out.")
            require(not re.search("[\ud800-\udfff]", value), f"{key} holds bytes that are not text. Give it in UTF-8.")
            verbatim[key] = value
            keys.append(key)
            continue
        name = _parse(argument).key_or_group
        verbatim.pop(name, None)  # the last mention of an option wins
        if group_options(name):
            choices.append(f"{name}={value}")
        else:
            values.append(argument)
            keys += [] if key.startswith("+") else [name]
    known = list(_keys(settings := _compose(command, choices, folder)))
    for key in keys:
        if key not in known:
            raise _unknown_option(key, known)
    if values:
        settings = _compose(command, choices + values, folder)
    for key, value in verbatim.items():
        *section, name = key.split(".")
        (settings[section[0]] if section else settings)[name] = value
    return settings
