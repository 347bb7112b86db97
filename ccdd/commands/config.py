"""A command's options: reading them, listing them for `--help`, and showing them for `--cfg`."""

import importlib
import json
import re
from dataclasses import MISSING
from pathlib import Path
from textwrap import fill
from typing import Any

import yaml

from ccdd.common.errors import require
from ccdd.common.options import get, within
from ccdd.common.registry import import_plugins
from ccdd.options.arguments import CONFIGS, config_name, group_options, read_assignments
from ccdd.options.layers import Layer, Merged, Request, UnknownOption, leaves
from ccdd.options.schema import Option, chosen_sections, describe
from ccdd.sampling.settings import Sampler
from ccdd.training import options as training
from ccdd.training.settings import REPLACED


def import_named_plugins(request: Request) -> None:
    """Only the user's own arguments and files name them, and never a checkpoint."""
    given = [one for one in request.assignments if one.key == "plugins"]
    plugins = max(reversed(given), key=lambda one: one.origin.layer).value if given else []
    require(
        isinstance(plugins, list) and all(re.fullmatch(r"\w+(\.\w+)*", str(name)) for name in plugins),
        f"plugins is {plugins!r}. Give a list of modules by name, as in 'plugins=[my_ideas]'.",
    )
    import_plugins(map(str, plugins))


def _module(command: str) -> Any:
    """It has a function of that name, and the dataclass of its options as `Settings`."""
    return importlib.import_module(f"ccdd.commands.{config_name(command) or command}")


def run_command(command: str, request: Request) -> None:
    getattr(_module(command), command)(request)


def _request(command: str, arguments: list[str], folder: str | None = None) -> Request:
    request = Request(_module(command).Settings, tuple(read_assignments(command, arguments, folder)))
    import_named_plugins(request)
    return request


def read_request(command: str, arguments: list[str], folder: str | None = None) -> Request:
    """What `name=value` arguments ask of a command. `folder` holds the user's config files, laid out like ours."""
    request = _request(command, arguments, folder)
    for name, option in REPLACED.items():
        given = any(within(one.key, [f"trainer.{name}"]) for one in request.assignments)
        require(not given, f"trainer.{name} is set by this command. Use {option} in its place.")
    try:
        request.merge(final=config_name(command) != "train" or not training.has_checkpoints(request.merge(False)))
    except UnknownOption as error:  # it may come with another choice of its group
        groups = {"task", error.key.split(".")[0]} & {"task", "data", "logger"} & {*error.known}
        choices = [f"{group}={option}" for group in sorted(groups) for option in group_options(group)]
        owners = [choice for choice in choices if error.key in _request(command, [choice]).merge().known]
        owners.sort(key=lambda choice: choice != "data=text")  # the likeliest first
        require(not owners, f"There is no option {error.key} here. It comes with {' or '.join(owners)}.")
        raise
    return request


def list_options(command: str, arguments: list[str], folder: str | None = None) -> list[Option]:
    """Each option of a command, with its type, default and meaning.

    `arguments` may choose groups, such as data=text or task=sweep, whose options and values are then listed.
    """
    request = _request(command, arguments, folder)
    merged = Merged(request.kind, [one for one in request.assignments if not one.conditions])
    options = [one for one in describe(request.kind) if one.name not in ("data", "logger", "task")]
    for section, _, chosen in chosen_sections(request.kind, merged.config):
        own = [one for one in describe(chosen, f"{section}.") if one.name != "task.sampler"]
        options += [one for one in own if get(merged.config, one.name) is not None or one.default is not MISSING]
        shared = [*describe(Sampler), *(one for one in describe(chosen) if one.default is MISSING)]
        options += [one for one in shared if section == "task" and one.name in merged.origins]
    return [one._replace(default=get(merged.config, one.name)) for one in options]


def _shown(value: Any) -> str:
    """As YAML on one line."""
    return yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=float("inf")).strip()[1:-1]


def help_text(command: str, arguments: list[str], folder: str | None) -> str:
    name = config_name(command)
    listed = yaml.safe_load((CONFIGS / f"{name}.yaml").read_bytes())["defaults"] if name else []
    groups = [
        f"{group}={default or 'null'}  ({', '.join(group_options(group, folder))})"
        for entry in listed
        for group, default in (entry.items() if isinstance(entry, dict) else ())
    ]
    options = [
        f"{one.name}={_shown(one.default)}  ({one.type})  {one.meaning}".rstrip()
        for one in list_options(command, arguments, folder)
    ]
    sections = {"Groups:": groups, "Options:": options}
    return "\n\n".join(
        "\n".join([title, *(fill(line, 120, initial_indent="  ", subsequent_indent=" " * 6) for line in lines)])
        for title, lines in sections.items()
        if lines
    )


def _yaml_lines(values: dict[str, Any], merged: Merged, prefix: str = "") -> list[str]:
    lines, indent = [], "  " * prefix.count(".")
    for name, value in values.items():
        origin = merged.origin(key := f"{prefix}{name}")
        if [leaf for leaf, _ in leaves({name: value})] != [name]:
            lines += [f"{indent}{name}:", *_yaml_lines(value, merged, f"{key}.")]
        else:
            text = json.dumps(value, ensure_ascii=False) if "\n" in _shown(value) else _shown(value)
            lines.append(f"{indent}{name}: {text}" + (f"  # {origin.name}" if origin.layer > Layer.GROUP else ""))
    return lines


def settings_text(command: str, request: Request) -> str:
    """The options as YAML. A comment says where each value comes from, unless it is a default."""
    merged, remark = request.merge(final=False), []
    if config_name(command) == "train":
        if training.has_checkpoints(merged):
            from ccdd.training.folder import RunFolder
            from ccdd.training.plan import all_layers

            folder, parent = RunFolder(training.run_folder(merged)), str(merged.config["checkpoint"])
            if folder.stored or merged.config["branch"] or Path(parent).expanduser().exists():
                merged = all_layers(request, folder)[0]
            elif merged.config["checkpoint"]:
                remark = [f"# Without the settings that {parent} hands on, since it is not on this machine."]
        training.derive(merged)
    return "\n".join([*remark, *_yaml_lines(merged.config, merged)])
