"""The one rule of precedence: every source of options is a layer, and later layers win."""

import copy
import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Self

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ccdd.common.errors import UserError, first_line, require
from ccdd.common.options import get, put, within
from ccdd.options.schema import chosen_sections, defaults, option_names

# Options that belong to a choice, and mean nothing under another.
OWNERS = {
    "method.options": "model.name",
    "model.options": "model.backbone",
    "loss.options": "loss.name",
    "schedule.options": "schedule.name",
    "encoder.options": "encoder.kind",
    "sampler.reveal_options": "sampler.reveal",
    "data": "data.kind",
}


class Layer(IntEnum):
    DEFAULT = 1
    GROUP = 2  # a group that the defaults choose
    PARENT = 3  # the checkpoint that a run starts from
    REWARD = 4  # the recipe of post-training, where the experiment sets the reward
    EXPERIMENT = 5
    TYPED_REWARD = 6  # that recipe, where the reward is only typed
    RESUMED = 7  # the stored settings of a run that resumes, or that is branched from
    TYPED = 8


@dataclass(frozen=True)
class Origin:
    layer: Layer
    name: str  # for people: "typed", "size=small"
    group: str | None = None  # whose file it is


DEFAULT, TYPED = Origin(Layer.DEFAULT, "default"), Origin(Layer.TYPED, "typed")


@dataclass(frozen=True)
class Assignment:
    key: str
    value: Any
    origin: Origin
    literal: bool = False  # ${...} in it is only text
    deletes: bool = False
    needs: str | None = None  # the option that must exist, since it was written without a plus
    # It counts only if each of these options has one of the names, or any value if no name is listed.
    conditions: tuple[tuple[str, tuple[str, ...]], ...] = ()

    def holds_in(self, config: dict[str, Any]) -> bool:
        def has(value: Any, names: tuple[str, ...]) -> bool:
            return any(one in names for one in (value if isinstance(value, list) else [value])) if names else value

        return all(has(get(config, key), names) for key, names in self.conditions)


def leaves(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """By dotted key. A dictionary whose keys could not be typed stays whole."""
    for key, value in values.items():
        if value and isinstance(value, dict) and all(isinstance(name, str) and "." not in name for name in value):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def choices_first(assignments: Iterable[Assignment]) -> list[Assignment]:
    """Within one source, a choice comes before the options that belong to it."""
    return sorted(assignments, key=lambda one: (one.value != {}, one.key not in OWNERS.values()))


def _with_sections(keys: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(key.rsplit(".", cut)[0] for key in keys for cut in range(key.count(".") + 1)))


class UnknownOption(UserError):
    def __init__(self, key: str, known: list[str]) -> None:
        self.key, self.known = key, known
        close = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known, 1)
        hint = f"Did you mean {close[0]}?" if close else "`--help` lists the options."
        if key.rpartition(".")[0].endswith("options"):
            hint = f"An option of a part's own is added with a plus: +{key}=..."
        elif key.startswith("callbacks."):
            hint = f"A callback is added with a plus: +{key}=..."
        super().__init__(f"There is no option {key} here. {hint}")


class Merged:
    """The value of every option, and the assignment that gave it."""

    def __init__(self, kind: type, assignments: list[Assignment]) -> None:
        self.config: dict[str, Any] = {}
        self._winners: dict[str, Assignment] = {}
        self.known = option_names(kind)
        for key, value in defaults(kind).items():
            put(self.config, key, value)
        sections = set(_with_sections(self.known)) - set(self.known)
        ordered = sorted(assignments, key=lambda one: one.origin.layer)
        latest = {one.origin.group: one.origin.layer for one in ordered}
        for one in ordered:
            if one.key in sections:
                require(one.value == {}, f"{one.key} is a section of options. Set each, as in {one.key}.NAME=VALUE.")
            elif one.origin.group is None or one.origin.layer == latest[one.origin.group]:  # or a later file wins
                self.assign(one)
        for section, owner, chosen in chosen_sections(kind, self.config):
            self._complete(section, owner, chosen)
        self.known += [one.key for one in ordered if one.needs is None and one.key in self._winners]

    def origin(self, key: str) -> Origin:
        return self._winners[key].origin if key in self._winners else DEFAULT

    def layer(self, key: str) -> Layer:
        return self.origin(key).layer

    @property
    def origins(self) -> dict[str, Origin]:
        """Of the options that are not at their defaults."""
        return {key: one.origin for key, one in self._winners.items()}

    @property
    def typed(self) -> list[str]:
        """The options that were typed one by one, and not as a group."""
        return [key for key, one in self.origins.items() if one == TYPED]

    def assign(self, one: Assignment) -> None:
        for section, owner in OWNERS.items():
            if one.key == owner and self.layer(owner) > Layer.GROUP and get(self.config, owner) != one.value:
                self.assign(Assignment(section, {}, one.origin))
        self._winners = {key: won for key, won in self._winners.items() if not key.startswith(f"{one.key}.")}
        self._winners[one.key] = one
        put(self.config, one.key, one.value)
        if one.deletes:
            section, _, name = one.key.rpartition(".")
            del (get(self.config, section) if section else self.config)[name], self._winners[one.key]

    def derive(self, key: str, value: Any, source: str) -> None:
        """Sets an option that follows from the option `source`."""
        self.assign(Assignment(key, value, Origin(self.layer(source), f"follows from {source}"), literal=True))

    def _complete(self, section: str, owner: str, chosen: type) -> None:
        """Adds the chosen class's defaults, and drops what earlier layers set for a class that has other options."""
        own = option_names(chosen, f"{section}.")
        self.known += own
        for key, one in list(self._winners.items()):
            if key.startswith(f"{section}.") and one.origin.layer < self.layer(owner) and not within(key, own):
                self.assign(replace(one, deletes=True))
        for key, value in defaults(chosen, f"{section}.").items():
            if not any(within(given, [key]) for given in self._winners):
                put(self.config, key, value)

    def interpolate(self) -> None:
        """Resolves ${...}, but never in a prompt, a path or what a checkpoint has stored."""
        marked = [one for one in self._winners.values() if "${" in str(one.value)]
        visible = copy.deepcopy(self.config)
        for one in marked:
            put(visible, one.key, None if one.literal else one.value)
        if wanted := [one.key for one in marked if not one.literal]:
            try:
                resolved: Any = OmegaConf.to_container(OmegaConf.create(visible), resolve=True)
            except OmegaConfBaseException as error:
                raise UserError(f"The options do not compose: {first_line(error)}") from None
            for key in wanted:
                put(self.config, key, get(resolved, key))

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """An error that begins with an option's name also says where its value came from, unless it was typed."""
        try:
            yield
        except UserError as error:
            key = re.split(r"[ =]", str(error))[0]
            if self.origin(key) in (DEFAULT, TYPED):
                raise
            raise UserError(f"{error}\nThat value of {key} comes from {self.origin(key).name}.") from error


@dataclass(frozen=True)
class Request:
    """What a command asks for. `kind` is the dataclass of its options."""

    kind: type
    assignments: tuple[Assignment, ...]

    def adding(self, values: dict[str, Any], origin: Origin) -> Self:
        """With a layer that a file has stored, by dotted key. It takes the place of what belongs to its choices."""
        whole: list[tuple[str, Any]] = [(section, {}) for section, owner in OWNERS.items() if owner in values]
        added = choices_first(Assignment(key, value, origin, literal=True) for key, value in [*whole, *leaves(values)])
        return replace(self, assignments=(*self.assignments, *added))

    def merge(self, final: bool = True) -> Merged:
        """Unless it is `final`, a checkpoint's layer may follow, and bring the options of its own choices."""
        active = [one for one in self.assignments if not one.conditions]
        merged = Merged(self.kind, active)
        for _ in range(2):  # an entry for a model may set a reward, which brings its recipe
            if (holding := [one for one in self.assignments if one.holds_in(merged.config)]) != active:
                active, merged = holding, Merged(self.kind, holding)
        known = _with_sections(merged.known)
        for one in active:
            if one.needs is not None and one.needs not in known and (final or not within(one.needs, OWNERS)):
                raise UnknownOption(one.needs, known)
        merged.interpolate()
        return merged
