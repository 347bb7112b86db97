"""From the settings of a `configs/data` file to a source."""

from dataclasses import fields
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ccdd.data.corpus import Language, Source
from ccdd.data.few_shot import FewShotSource
from ccdd.data.grids import GridsSource
from ccdd.data.hub import HubSource
from ccdd.data.random_words import RandomSource
from ccdd.data.stories import StoriesSource
from ccdd.data.text import TextSource
from ccdd.errors import UserError, require
from ccdd.puzzles.source import PuzzleSource

__all__ = ["Language", "Source", "make_source"]

KINDS: dict[str, type[Source]] = {
    source.kind: source
    for source in (StoriesSource, GridsSource, RandomSource, FewShotSource, TextSource, HubSource, PuzzleSource)
}


def make_source(settings: dict[str, Any]) -> Source:
    """Check the settings and build their source. Reads no data."""
    values = dict(settings)
    kind = values.pop("kind", None)
    require(isinstance(kind, str) and kind in KINDS, f"data.kind is {kind!r}. Choose from {', '.join(KINDS)}.")
    known = sorted(field.name for field in fields(KINDS[kind]))
    for key in values:
        require(key in known, f"data.{key} is not an option of {kind} data, which has: {', '.join(known) or 'none'}.")
    try:
        return TypeAdapter(KINDS[kind]).validate_python(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key, reason = str(problem["loc"][0]), problem["msg"].removeprefix("Value error, ")
        raise UserError(f"data.{key} cannot be {values.get(key)!r}. {reason}.") from error
