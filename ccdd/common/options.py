"""Checks plain settings against a dataclass's annotations."""

from dataclasses import dataclass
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
        raise UserError(f"There is no option {prefix}{key}. `--help` lists the options.")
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
