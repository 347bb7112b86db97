"""Lists of messages as people write them: OpenAI's `role` and `content`, or ShareGPT's `from` and `value`."""

import math
from collections.abc import Mapping
from typing import Any

from ccdd.common.errors import UserError, require
from ccdd.data.corpus import Message, Role

ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bing", "bard"), "assistant"),
}
SHAPE = '{"role": "user", "content": "..."}'
TEXT_PARTS = ("text", "input_text", "output_text")


def _first(item: Mapping[str, Any], *keys: str) -> Any:
    """Arrow gives every message the keys of all, with None for those that it lacks."""
    loose = {str(key).strip().lower(): value for key, value in item.items()}
    return next((loose[key] for key in keys if loose.get(key) is not None), None)


def _part(part: Any, place: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") or "text" if isinstance(part, Mapping) else type(part).__name__
    require(
        isinstance(part, Mapping) and kind in TEXT_PARTS and isinstance(part.get("text"), str),
        f'{place} has a part of type {kind!r} without text. Keep only parts like {{"type": "text", "text": "..."}}.',
    )
    return part["text"]


def content_text(content: Any, place: str) -> str:
    """Parts are joined by line breaks. Nothing is an empty text."""
    if isinstance(content, list):
        return "\n".join(_part(part, place) for part in content)
    require(
        content is None or type(content) in (str, int, float),
        f"{place} holds a {type(content).__name__}, not text. Put the text there.",
    )
    is_missing = content is None or (isinstance(content, float) and math.isnan(content))  # as pandas writes it
    return "" if is_missing else str(content)


def read_message(item: Any, place: str) -> Message:
    if isinstance(item, Message):
        return item
    require(isinstance(item, Mapping), f"{place} is a {type(item).__name__}. Write each message like {SHAPE}.")
    role, keys = _first(item, "role", "from"), {str(key).strip().lower() for key in item}
    require(
        not _first(item, "tool_calls", "function_call"),
        f"{place} calls a tool, and only text is supported. Write the call as its content.",
    )
    if not isinstance(role, str) or not keys & {"content", "value"}:
        raise UserError(f"{place} lacks its role or its content. Write each message like {SHAPE}.")
    require(
        role.strip().lower() in ROLES, f"{place} has the role {role[:40]!r}. Give it one of system, user and assistant."
    )
    return Message(ROLES[role.strip().lower()], content_text(_first(item, "content", "value"), place))


def is_scored(item: Any) -> bool:
    """OpenAI's `weight: 0` keeps a reply as context alone."""
    return not isinstance(item, Mapping) or _first(item, "weight") != 0
