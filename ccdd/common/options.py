"""Plain, nested settings: reaching them by dotted keys, and checking them against a dataclass's annotations."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, cast

from pydantic import Field, TypeAdapter, ValidationError, with_config

from ccdd.common.errors import UserError

Record = TypeVar("Record")
MOST = 1_000_000  # samples, tokens, draws or steps in one request: more is a slip, which would run for days
Bounded = Annotated[int, Field(gt=0, le=MOST)]
PRECISIONS = {True: "bf16-mixed", False: "32-true"}  # by whether bf16 is used
Precision = Literal["auto", "32-true", "bf16-mixed", 32]


@dataclass(frozen=True)
class NoOptions:
    pass


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    config = getattr(kind, "__pydantic_config__", {}) | {"arbitrary_types_allowed": True}  # such as a parameter
    return TypeAdapter(with_config(**config)(kind))


def validated(
    kind: type[Record], values: dict[str, Any], prefix: str = "", extra: Literal["forbid", "ignore"] = "forbid"
) -> Record:
    """An instance of `kind`, or a UserError that names the first bad option."""
    try:
        return _adapter(cast(type, kind)).validate_python(values, extra=extra)
    except ValidationError as error:
        problems = [(_locate(values, problem["loc"]), problem) for problem in error.errors()]
    (key, value), problem = problems[0]
    if problem["type"] == "unexpected_keyword_argument":
        close = get_close_matches(key, getattr(kind, "__dataclass_fields__", ()), 1)
        hint = f"Did you mean {prefix}{close[0]}?" if close else "`--help` lists the options."
        raise UserError(f"There is no option {prefix}{key}. {hint}")
    if problem["type"] == "missing":
        raise UserError(f"{(name := prefix + '.'.join(map(str, problem['loc'])))} is missing. Add +{name}=VALUE.")
    if not key:  # a ValueError of the class itself
        raise UserError(f"The options {prefix}* are refused. {problem['msg'].removeprefix('Value error, ')}")
    if problem["type"] == "too_short" and not value:
        raise UserError(f"{prefix}{key} is empty. It should have at least {problem['ctx']['min_length']} item(s).")
    wanted = dict.fromkeys(p["msg"].rpartition("Input should be ")[2] for (other, _), p in problems if other == key)
    shown = "null" if value is None else repr(value)
    raise UserError(f"{prefix}{key} is {shown}. It should be {', or '.join(wanted)}.")


def _locate(values: Any, location: tuple[int | str, ...]) -> tuple[str, Any]:
    """The dotted key and its value, without the union members that pydantic puts into a location."""
    keys = []
    for part in location:
        if isinstance(values, dict) and part in values:
            keys.append(str(part))
            values = values[part]
    return ".".join(keys), values


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under their dotted keys. A plug-in's `options` stay whole, so that one left out is a change."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        nested = isinstance(value, dict) and not key.endswith("options")
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def within(key: str, sections: Collection[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def get(config: dict[str, Any], key: str) -> Any:
    value: Any = config
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def put(config: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(config.get(section), dict):
            config[section] = {}
        config = config[section]
    config[name] = copy.deepcopy(value)
