"""Chats as people write them: OpenAI's `role` and `content`, ShareGPT's `from` and `value`, or a prompt and a reply."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ccdd.common.errors import UserError, require

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bing", "bard", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation", "tool_response", "function_response"), "tool"),
}
SHAPE = '{"role": "user", "content": "..."}'
TEXT_PARTS = ("text", "input_text", "output_text")
REASONING = ("reasoning_content", "thinking", "reasoning", "thought")
MEDIA = tuple(
    kind + end for kind in ("image", "video", "audio") for end in ("", "s", "_url", "_urls", "_path", "_paths")
)
# A reply is not learnt if one of the first is false, or one of the second is true.
TRAIN_MARKS = (
    *("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "train", "training"),
    *("trainable", "learn", "label", "kto_tag", "chosen"),
)
SKIP_MARKS = ("mask", "masked", "ignore", "skip", "rejected")
PREFERENCES = tuple(side + end for side in ("chosen", "rejected") for end in ("", "_response", "_messages"))
VARIABLES = ("tools", "functions", "documents", "chat_template_kwargs")
# The other columns that bear on what is learnt.
EXTRAS = frozenset((*TRAIN_MARKS, *SKIP_MARKS, *MEDIA, *PREFERENCES, *VARIABLES, *REASONING))
TRUTH = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0", "0.0", "rejected", "undesirable"), False),
}


class Message(NamedTuple):
    role: str
    content: str
    fields: Mapping[str, Any] = {}  # all else that a template may read, such as reasoning_content and tool_calls

    @property
    def text(self) -> str:
        """All that it says."""
        calls = [json.dumps(call, ensure_ascii=False, default=str) for call in self.fields.get("tool_calls", ())]
        return "".join([self.fields.get("reasoning_content", ""), self.content, *calls])


class Conversation(NamedTuple):
    messages: tuple[Message, ...]
    replies: tuple[int, ...]  # the places of the messages that are scored
    marked: tuple[int, ...] = ()  # and of the replies that are marked as not to be learnt
    variables: Mapping[str, Any] = {}  # for the template, such as tools


def filled(item: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that hold something, under their names in lower case. pandas writes NaN for nothing."""
    return {
        str(key).strip().lower(): value
        for key, value in item.items()
        if value not in (None, "", []) and not (isinstance(value, float) and math.isnan(value))
    }


def first_of(fields: Mapping[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def truth(value: Any) -> bool | None:
    return TRUTH.get(str(value).strip().lower())


def from_json(value: Any) -> Any:
    """A CSV cell holds a list or an object as JSON, and so do many columns of tools."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def refuse_media(fields: Mapping[str, Any], place: str) -> None:
    for key in MEDIA:
        require(not from_json(fields.get(key)), f"{place} has {key!r}, and the model reads only text. Drop the record.")


def is_wanted(fields: Mapping[str, Any], place: str) -> bool:
    """Whether the marks of a message or a row let it be learnt. A `label` may also name a class."""
    for key in fields.keys() & {*TRAIN_MARKS, *SKIP_MARKS, "train_detail"} - {"label", "chosen", "rejected"}:
        require(
            truth(fields[key]) is not None,
            f"{place} has {key}={str(fields[key])[:40]}. A reply is learnt whole or not at all, so give true or false.",
        )
    unwanted = [truth(fields.get(key)) is False for key in TRAIN_MARKS] + [truth(fields.get(key)) for key in SKIP_MARKS]
    return not any(unwanted)


def _part(part: Any, place: str) -> str:
    if isinstance(part, str):
        return part
    require(isinstance(part, Mapping), f"{place} has a part that is a {type(part).__name__}. Put the text there.")
    fields = filled(part)
    kind, text = fields.get("type", "text"), first_of(fields, "text", "value", "content") or ""
    refuse_media(fields if kind in TEXT_PARTS else {}, place)
    require(
        kind in TEXT_PARTS and isinstance(text, str) and (text or fields.keys() <= {"type"}),
        f'{place} has a part of type {kind!r} without text. Keep only parts like {{"type": "text", "text": "..."}}.',
    )
    require(is_wanted(fields, place), f"{place} marks one of its parts as not to be learnt. Mark the whole message.")
    return text


def content_text(content: Any, place: str) -> str:
    """Parts are joined by line breaks. Nothing is an empty text."""
    if isinstance(content, list):
        return "\n".join(_part(part, place) for part in content)
    require(
        content is None or type(content) in (str, int, float),
        f"{place} holds a {type(content).__name__}, not text. Put the text there.",
    )
    is_missing = content is None or (isinstance(content, float) and math.isnan(content))
    return "" if is_missing else str(content)


def _tool_call(call: Any, place: str) -> dict[str, Any]:
    """In transformers' form, whose arguments are an object where OpenAI's are its JSON."""
    if isinstance(call, Mapping) and "function" not in call:
        call = {"type": "function", "function": call} | {key: call[key] for key in call.keys() & {"id"}}
    require(
        isinstance(call, Mapping) and isinstance(call["function"], Mapping) and "name" in call["function"],
        f'{place} has tool_calls without a name. Write each like {{"name": "...", "arguments": {{}}}}.',
    )
    return {**call, "function": {**call["function"], "arguments": from_json(call["function"].get("arguments") or {})}}


def read_message(item: Any, place: str) -> Message:
    if isinstance(item, Message):
        return item
    require(isinstance(item, Mapping), f"{place} is a {type(item).__name__}. Write each message like {SHAPE}.")
    fields = filled(item)
    refuse_media(fields, place)
    name, content = str(first_of(fields, "role", "from") or "").strip().lower(), first_of(fields, "content", "value")
    calls, reasoning = first_of(fields, "tool_calls", "function_call", "function_calls"), first_of(fields, *REASONING)
    fields = {key: value for key, value in fields.items() if key not in ("role", "from", "content", "value")}
    has_content = {"content", "value"} & {str(key).strip().lower() for key in item}
    if not name or not (has_content or calls or reasoning or not fields):
        raise UserError(f"{place} lacks its role or its content. Write each message like {SHAPE}.")
    require(name in ROLES, f"{place} has the role {name[:40]!r}. Give it one of system, user, assistant and tool.")
    if name == "function_call":  # ShareGPT's turn that holds calls as JSON
        calls, content = content, ""
    if ROLES[name] == "tool" and isinstance(content, Mapping):
        content = json.dumps(content, ensure_ascii=False, default=str)
    fields = {key: value for key, value in fields.items() if key not in (*REASONING, "tool_calls", "function_call")}
    if calls := from_json(calls):
        fields["tool_calls"] = [_tool_call(call, place) for call in (calls if isinstance(calls, list) else [calls])]
    if reasoning is not None:
        fields["reasoning_content"] = content_text(reasoning, f"{place}: its reasoning")
    return Message(ROLES[name], content_text(content, place), fields)


def extras(cells: Mapping[str, Any], place: str) -> dict[str, Any]:
    fields = filled({role: value for role, value in cells.items() if role in EXTRAS})
    refuse_media(fields, place)
    return fields


def with_input(instruction: Any, cells: Mapping[str, Any], place: str) -> Any:
    """An instruction is followed by its row's `input`, if that has any text."""
    if not (given := content_text(cells.get("input"), f"{place}: its input")).strip():
        return instruction
    return "\n\n".join(filter(str.strip, (content_text(instruction, place), given)))


def _listed(value: Any, place: str) -> list[Any]:
    """`datasets` may give a list of objects as a list for each key."""
    value = None if isinstance(value, str) and not value.strip() else from_json(value)
    if isinstance(value, dict) and value and all(isinstance(column, list) for column in value.values()):
        with suppress(ValueError):
            value = [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    require(value is None or isinstance(value, list), f"{place} is not a list. Write it as JSON, like [{SHAPE}].")
    return value or []


def _earlier_turns(history: Any, place: str) -> Iterator[Message]:
    for pair in _listed(history, f"{place}: its history"):
        require(
            isinstance(pair, list) and len(pair) == 2,
            f'{place}: its history is not a list of pairs. Write it like [["a prompt", "its reply"]].',
        )
        yield Message("user", content_text(pair[0], place))
        yield Message("assistant", content_text(pair[1], place))


def _turns(value: Any, role: str, place: str) -> list[Any]:
    """A prompt or a response: a text, a message or a list of messages."""
    items = items if isinstance(items := from_json(value), list) else [items]
    if items and all(isinstance(item, Mapping) and filled(item).keys() & {"role", "from"} for item in items):
        return items
    return [{"role": role, "content": content_text(value, place)}]


def _variables(fields: Mapping[str, Any], place: str) -> dict[str, Any]:
    """What a row gives its template beside the messages."""
    options = from_json(fields.get("chat_template_kwargs", {}))
    require(isinstance(options, dict), f"{place}: its 'chat_template_kwargs' is not an object.")
    tools = [from_json(tool) for tool in _listed(first_of(fields, "tools", "functions"), f"{place}: its 'tools'")]
    require(all(isinstance(tool, dict) for tool in tools), f"{place}: its 'tools' are not JSON schemas.")
    tools = [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools]
    documents = _listed(fields.get("documents"), f"{place}: its 'documents'")
    return options | filled({"tools": tools, "documents": documents})


def read_conversation(cells: Mapping[str, Any], fields: Mapping[str, Any], place: str) -> Conversation:
    """From a row's cells by their roles, and its `extras`.

    An assistant's turn that opens a chat answers nothing, so it is context alone, as those of a prompt are.
    """
    items, first = _listed(cells.get("column"), f"{place}: its chat"), 1
    if not items:
        asked = with_input(cells.get("prompt_column"), cells, place)
        prompt, response = _turns(asked, "user", place), _turns(cells.get("response_column"), "assistant", place)
        earlier = [*_earlier_turns(cells.get("history"), place)]
        items = [*earlier, *prompt, *(response[len(prompt) :] if response[: len(prompt)] == prompt else response)]
        first = len(earlier) + len(prompt) if len(prompt) > 1 else 1
    messages = [read_message(item, f"{place}, message {number}") for number, item in enumerate(items, 1)]
    system = content_text(cells.get("system"), f"{place}: its system prompt")
    if system.strip() and messages[0].role != "system":
        messages, first = [Message("system", system), *messages], first + (first > 1)
    answers = [turn for turn, message in enumerate(messages) if turn >= first and message.role == "assistant"]
    if not answers:
        return Conversation((*messages, Message("assistant", "")), (len(messages),))
    if (reasoning := first_of(fields, *REASONING)) and truth(reasoning) is None:
        last, thought = messages[answers[-1]], content_text(reasoning, f"{place}: its reasoning")
        messages[answers[-1]] = last._replace(fields={"reasoning_content": thought, **last.fields})
    wanted = {turn: is_wanted(fields, place) and is_wanted(messages[turn].fields, place) for turn in answers}
    replies, marked = (tuple(turn for turn in answers if wanted[turn] is kept) for kept in (True, False))
    return Conversation(tuple(messages), replies, marked, _variables(fields, place))
