"""From the rows of any table to records."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ccdd.common.errors import UserError, require
from ccdd.data.corpus import Anchor, Record
from ccdd.data.sources.lines import too_long


@dataclass(frozen=True)
class Columns:
    """The column that holds a document, or the two that hold a prompt and its response."""

    names: dict[str, str]  # option to column
    max_record_bytes: int

    def find(self, available: Sequence[str], place: str, hint: str = "") -> list[int]:
        """Where each is among `available`. Case and outer spaces count only if they tell two apart."""
        found = []
        for option, name in self.names.items():
            matches = [i for i, have in enumerate(available) if have == name]
            matches = matches or [i for i, have in enumerate(available) if have.strip().lower() == name.lower()]
            if not matches:
                listed = ", ".join(repr(have[:40]) for have in available[:20]) or "none"
                raise UserError(f"{place} has no column {name!r}. It has: {listed}. Set data.{option} to one.{hint}")
            if len(matches) > 1:
                raise UserError(f"{place} has {len(matches)} columns named {name!r}. Rename all but one.")
            found += matches
        return found

    def record(self, values: Sequence[Any], place: str, number: int, anchor: Anchor) -> Record | None:
        """None for a blank row. A document loses its final line breaks, which the end-of-text token stands for."""
        texts = [value if type(value) is str else self._text(value, i, place) for i, value in enumerate(values)]
        whole = "".join(texts)
        if not whole.strip():
            return None
        try:
            size = len(whole.encode())
        except UnicodeEncodeError as error:
            raise UserError(f"{place} holds half of a surrogate pair, which is not text. Repair or drop it.") from error
        if size > self.max_record_bytes:
            raise too_long(place, self.max_record_bytes)
        if len(texts) == 1:
            return Record(whole.rstrip("\r\n"), None, place, number, anchor)
        require(texts[1].strip(), f"{place} has a prompt but no response. Fill it in, or drop the row.")
        return Record(texts[1], texts[0], place, number, anchor)

    def _text(self, value: Any, index: int, place: str) -> str:
        if value is None:
            return ""
        option, name = list(self.names.items())[index]
        require(
            type(value) is int,
            f"{place}: column {name!r} holds a {type(value).__name__}, not text. Set data.{option} to a text column.",
        )
        return str(value)
