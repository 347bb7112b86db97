"""From the settings of a `configs/data` file to a source."""

from dataclasses import fields
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ccdd.common.errors import UserError, require
from ccdd.common.registry import lookup
from ccdd.data.corpus import Source


def make_source(settings: dict[str, Any]) -> Source:
    """Check the settings and build their source. Reads no data."""
    values = dict(settings)
    kind = values.pop("kind", None)
    source = lookup("source", kind, "data.kind")
    known = sorted(field.name for field in fields(source))
    for key in values:
        require(key in known, f"data.{key} is not an option of {kind} data, which has: {', '.join(known) or 'none'}.")
    try:
        return TypeAdapter(source).validate_python(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key, reason = str(problem["loc"][0]), problem["msg"].removeprefix("Value error, ")
        raise UserError(f"data.{key} cannot be {values.get(key)!r}. {reason}.") from error
