"""From a command's arguments, and the config files that they choose, to assignments. Hydra parses and chooses."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from hydra import initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ccdd.common import registry
from ccdd.common.errors import UserError, first_line, require
from ccdd.options.layers import TYPED, Assignment, Layer, Origin, choices_first, leaves

_PACKAGED = Path(__file__).resolve().parents[1] / "configs"
CONFIGS = _PACKAGED if _PACKAGED.is_dir() else _PACKAGED.parents[1] / "configs"
# Taken word for word: Hydra would reject an apostrophe or an accent, read a comma as a sweep and expand ${...}.
TEXT = (
    *("prompt", "negative_prompt", "like", "template", "system"),
    *("task.pattern", "logger.name", "logger.group", "logger.notes"),
)
# Likewise, unless the value is null or a list, or comes in Hydra's quotes.
NAMES = (
    *("checkpoint", "branch", "output_dir", "cache_dir", "prompt_file", "encoder.name", "tokenizer.name"),
    *("task.judge", "task.include_path", "task.file", "task.folder", "task.ar", "task.label_column"),
    *("task.text_columns", "task.corpora", "probe", "probe.file", "icl.file", "icl.folder"),
    *("data.train", "data.valid", "data.test", "data.name", "data.column", "data.prompt_column"),
    *("data.response_column", "steer", "away"),
)
# Shorter names. task=speed names its values as training names its groups.
ALIASES = {
    **{("evaluate", name): f"task.{name}" for name in ("model", "size")},
    **{("check", name): f"trainer.{name}" for name in ("devices", "precision", "compile")},
    ("check", "device"): "trainer.accelerator",
}
# A group's other spelling: loss.name=jumps is objective=jumps.
SPELLINGS = {"model.name": "model", "loss.name": "objective", "size.name": "size", "task.name": "task"}
# Keys of a config file that list further options for some values of an option.
CONDITIONAL = {"by_model": "model.name", "by_reward": "reward"}
# An item between commas: in quotes, or plain text in which a glob's or a list's brackets may hold commas.
_ITEM = re.compile(r"""\s*(?:'[^']*'|"[^"]*")\s*(?=,|$)|(?:\[[^\]]*\]|[^,])+""")


def _roots(folder: str | None) -> list[Path]:
    return [CONFIGS] if folder is None else [CONFIGS, Path(folder).expanduser()]


def group_options(group: str, folder: str | None = None) -> list[str]:
    return sorted({file.stem for root in _roots(folder) for file in (root / group).glob("*.yaml")})


def config_name(command: str) -> str | None:
    """The file that lists the command's groups, if it has any."""
    name = "train" if command in ("prepare", "check") else command
    return name if (CONFIGS / f"{name}.yaml").is_file() else None


def quoted(text: str) -> str:
    """`text` as one value of a Hydra override."""
    return QuotedString(text, Quote.single).with_quotes()


def split_items(text: str) -> list[str]:
    return [item.strip() for item in _ITEM.findall(text) if item.strip()]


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
    if re.fullmatch(r"""null|'.*'|".*"|\[(.*,)?\s*\{\s*\w+\s*:.*\]""", value):  # or a list that holds a mapping
        return None
    if not re.fullmatch(r"\[.*\]", value):
        return value
    with suppress(UserError):
        items = parse_override(f"{key}={value}").value()
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            return None
    return [item[1:-1] if re.fullmatch(r"""'.*'|".*\"""", item) else item for item in split_items(value[1:-1])]


@dataclass
class Arguments:
    """Arguments, sorted into the choices of groups and the values of single options."""

    choices: dict[str, str] = field(default_factory=dict)
    values: list[Assignment] = field(default_factory=list)

    def for_hydra(self, folder: str | None) -> list[str]:
        """A group of the user's own is not in our defaults, so it takes a plus."""
        search = [f"hydra.searchpath=[{quoted(f'file://{root.resolve()}')}]" for root in _roots(folder)[1:]]
        return search + [f"{'' if group_options(name) else '+'}{name}={one}" for name, one in self.choices.items()]


def sort_arguments(command: str, arguments: list[str], folder: str | None, origin: Origin = TYPED) -> Arguments:
    require(_roots(folder)[-1].is_dir(), f"--config-dir {folder} is not a folder.")
    found = Arguments()
    for argument in arguments:
        key, equals, value = argument.partition("=")
        require(equals and key, f"{argument!r} is not an option. Write options as name=value, or see `--help`.")
        require(not re.search("[\ud800-\udfff]", value), f"{key} holds bytes that are not text. Give it in UTF-8.")
        require(not key.startswith("hydra/launcher"), f"{key} launches the runs of a sweep. Add -m to the command.")
        key = ALIASES.get((command, key), key)
        if (text := value if key in TEXT else _names(key, value) if key in NAMES else None) is not None:
            found.values.append(Assignment(key, text, origin, literal=True, needs=key))
            continue
        override = parse_override(argument := f"{key}={value}")
        name = override.key_or_group
        require(
            not override.is_sweep_override(),
            f"{argument} is several values. Add -m to run the command for each, or write a list as {name}=[a,b], "
            "where the option takes one.",
        )
        may_be_method = value in registry.names("method") or any("plugins=" in one for one in arguments)
        if name == "model" and may_be_method and value not in group_options(name, folder):
            found.values.append(Assignment("model.name", value, origin))  # a plug-in's method needs no file
        elif group_options(name, folder) and not value.startswith("{"):
            found.choices[name] = value
        else:
            needs = None if override.is_add() or override.is_force_add() else name
            found.values += [
                Assignment(leaf, given, origin, deletes=override.is_delete(), needs=needs)
                for leaf, given in leaves({name: override.value()})
            ]
    return found


@dataclass(frozen=True)
class _Files:
    """Reads a command's config files. It works only while Hydra is set up."""

    command: str
    folder: str | None

    def load(self, path: str) -> dict[str, Any]:
        file = next(
            file for root in _roots(self.folder) if (file := root / f"{path.removesuffix('.yaml')}.yaml").is_file()
        )
        values: Any = OmegaConf.to_container(OmegaConf.load(file))
        return {key: value for key, value in values.items() if key not in ("defaults", "hydra")}

    def chosen(self, root: str | None, overrides: list[str]) -> tuple[list[tuple[str, dict[str, Any]]], Any]:
        """Each file's path and values, in the order in which Hydra would merge them, and Hydra's record of choices."""
        listed = GlobalHydra.instance().config_loader().compute_defaults_list(root, overrides, RunMode.RUN)
        files = [(one.config_path or "", one.package) for one in listed.defaults]
        ours = [(path, package) for path, package in files if not path.startswith(("hydra/", "_dummy"))]
        return [(path, {at: self.load(path)} if at else self.load(path)) for path, at in ours], listed.overrides

    def group(self, group: str, option: str, layer: Layer) -> list[Assignment]:
        files, _ = self.chosen(None, [*Arguments().for_hydra(self.folder), f"+{group}={option}"])
        return self.assignments([(values, Origin(layer, f"{group}={option}", group)) for _, values in files])

    def spelled_out(self, values: list[Assignment]) -> list[Assignment]:
        """One source's values, after the files that they choose under another spelling."""
        brought = [
            assignment
            for one in values
            if (group := SPELLINGS.get(one.key)) not in (None, one.origin.group)
            and one.value in group_options(str(group), self.folder)
            for assignment in self.group(str(group), one.value, one.origin.layer)
        ]
        return brought + choices_first(values)

    def assignments(self, files: list[tuple[dict[str, Any], Origin]]) -> list[Assignment]:
        """The files' values, and then their entries for some models or rewards."""
        found: list[Assignment] = []
        entries: dict[tuple[str, str], tuple[list[str], Origin]] = {}
        for values, origin in files:
            for key, option in CONDITIONAL.items():
                entries |= {(option, names): (own, origin) for names, own in (values.pop(key, None) or {}).items()}
            found += self.spelled_out([Assignment(key, value, origin) for key, value in leaves(values)])
        for (option, names), (own, origin) in entries.items():
            given = sort_arguments(self.command, own, self.folder, origin)
            groups = [one for choice in given.choices.items() for one in self.group(*choice, origin.layer)]
            condition = (option, tuple(names.split()))
            found += [replace(one, conditions=(condition,)) for one in groups + self.spelled_out(given.values)]
        return found


def read_assignments(command: str, arguments: list[str], folder: str | None = None) -> list[Assignment]:
    """All that `name=value` arguments set. `folder` holds the user's config files, laid out like ours."""
    typed, reader = sort_arguments(command, arguments, folder), _Files(command, folder)
    with composing():
        files, record = reader.chosen(config_name(command), typed.for_hydra(folder))
        default_groups = reader.chosen(config_name(command), [])[1].known_choices

        def origin(group: str) -> Origin:
            name = f"{group}={record.known_choices.get(group)}"
            if not group:
                return Origin(Layer.GROUP, "the defaults")
            if group == "experiment":
                return Origin(Layer.EXPERIMENT, name)
            if group in typed.choices:
                return Origin(Layer.TYPED, name, group)
            by_default = group in default_groups and group not in record.override_choices
            return Origin(Layer.GROUP if by_default else Layer.EXPERIMENT, name, group)

        found = reader.assignments([(values, origin(path.rpartition("/")[0])) for path, values in files])
        if config_name(command) == "train":
            has_own = any(one.key == "reward" and one.value and one.origin.layer == Layer.EXPERIMENT for one in found)
            under_reward = Origin(Layer.REWARD if has_own else Layer.TYPED_REWARD, "the reward's recipe")
            recipe = reader.assignments([(reader.load("post_training"), under_reward)])
            found += [replace(one, conditions=(("reward", ()), *one.conditions)) for one in recipe]
        return found + reader.spelled_out(typed.values)
