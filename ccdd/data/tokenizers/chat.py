"""From the messages of a chat to tokens, through a tokenizer's chat template or our plain one."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import jinja2

from ccdd.common.errors import UserError, explained, require, warn_once
from ccdd.data.messages import Message

if TYPE_CHECKING:
    from ccdd.data.tokenizers.tokenizer import Tokenizer

# `source` in Jinja, the `variables` that it may read, such as bos_token, and `tool_use` if tools have another source.
# With `ends_at_turn`, a row stops before any header that the chat template appends unasked.
ChatTemplate = dict[str, Any]
Variables = Mapping[str, Any]
NONE: Variables = {}

PLAIN_MARK = "{# ccdd: plain #}"
_PLAIN_SOURCE = PLAIN_MARK + (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
PLAIN: ChatTemplate = {"source": _PLAIN_SOURCE, "variables": {}}
_PLAIN = jinja2.Template(_PLAIN_SOURCE)
PLAIN_HEADINGS = ("System:\n", "User:\n", "Assistant:\n")
# Printing today's date would give other tokens each day, and transformers hands a chat template no function of ours.
_DATE_CODES = ("-d", "-m", *"aAbBcdDeFHIjmMpSTuwxXyYzZ")
_DATE_FILTERS = "".join(f"|replace('%{code}', '{date(2024, 7, 26):%{code}}')" for code in _DATE_CODES)
FIXED_DATE = "{% macro strftime_now(format) %}{{ format" + _DATE_FILTERS + " }}{% endmacro %}\n"
THINK = ("<think>", "</think>")  # in a reply, these are part of the chat template's form
_SHIELD = "\U0010fffd"  # put inside a special token's spelling, so that it is no longer found
_ANSWER = "ANSWER\U0010fffc"  # shows where the chat template puts a reply's content
_SAMPLE = (Message("user", "PROMPT"),)


def template_of(loaded: Any) -> ChatTemplate | None:
    """`loaded` is a tokenizer of transformers."""
    sources = loaded.chat_template if isinstance(loaded.chat_template, dict) else {"default": loaded.chat_template}
    template = {"source": sources.get("default"), "variables": dict(loaded.special_tokens_map), "ends_at_turn": True}
    return template | {key: sources[key] for key in sources.keys() & {"tool_use"}} if template["source"] else None


def _without_each(messages: Sequence[Message], variables: Variables) -> Iterator[tuple[str, list[Message], Variables]]:
    """The chat without each thing that a chat template may have no place for."""
    for key in variables.keys() & {"tools", "documents"}:
        yield repr(key), list(messages), {**variables, key: None}
    for key in messages[-1].fields.keys() & {"reasoning_content", "tool_calls"}:
        fields = {name: value for name, value in messages[-1].fields.items() if name != key}
        yield repr(key), [*messages[:-1], messages[-1]._replace(fields=fields)], variables
    if any(one.role == "tool" and one.content.strip() for one in messages):
        emptied = [one._replace(content="") if one.role == "tool" else one for one in messages]
        yield "the role 'tool'", emptied, variables


class Chat:
    """The chat template's special tokens become their ids. The same strings in a message stay text.

    A chat template with `as_published` prompts as transformers does: with today's date and its whole generation prompt.
    Any other prompts as its training rows do.
    """

    def __init__(self, tokenizer: "Tokenizer", template: ChatTemplate) -> None:
        self.tokenizer, self.template = tokenizer, template
        self.special = tokenizer.special_tokens
        spellings = map(re.escape, sorted(self.special, key=len, reverse=True))
        self.pattern = re.compile("|".join(spellings) or "(?!)")

    @property
    def is_plain(self) -> bool:
        """Whether it is ours, which does not write the special tokens that a model expects around any text."""
        return self.template["source"].startswith(PLAIN_MARK)

    @cached_property
    def closing(self) -> str:
        """What the chat template writes after a reply."""
        return self.render([*_SAMPLE, Message("assistant", _ANSWER)]).rpartition(_ANSWER)[2]

    @cached_property
    def end(self) -> int:
        """The token that ends a reply: the first special one that the chat template puts after it, else end-of-text."""
        found = self.pattern.search(self.closing)
        return self.special[found[0]] if found else self.tokenizer.eos_id

    @cached_property
    def trailer(self) -> str:
        """The part of `closing` that is past the reply's turn: spaces, or a next header, which LLaDA always appends."""
        closing, prompt = self.closing, self.render(_SAMPLE, opens_reply=True)
        if not self.template.get("ends_at_turn") or prompt != self.render(_SAMPLE):
            return closing[len(closing.rstrip()) :]
        if found := self.pattern.search(closing):
            return closing[found.end() :]
        header = next(start for start in range(len(closing) + 1) if prompt.endswith(closing[start:]))
        return closing[len(closing[:header].rstrip()) :]

    @cached_property
    def header(self) -> str:
        """What a model writes between the generation prompt and its answer, such as a channel or an empty thought."""
        opening = self.begun(_SAMPLE)
        return opening[len(self._shared(opening, self.render(_SAMPLE, opens_reply=True))) :]

    def _shared(self, first: str, second: str) -> str:
        """Their common start, which never ends inside a tag."""
        pieces = (re.findall(rf"{self.pattern.pattern}|<[^<>\s]*>|.", text, re.DOTALL) for text in (first, second))
        return "".join(one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(*pieces, strict=False)))

    def _shield(self, value: Any, kept: Sequence[str] = ()) -> Any:
        if isinstance(value, str):
            return self.pattern.sub(lambda m: m[0] if m[0] in kept else m[0][0] + _SHIELD + m[0][1:], value)
        if isinstance(value, Mapping):
            return {self._shield(key): self._shield(part, kept) for key, part in value.items()}
        return [self._shield(part) for part in value] if isinstance(value, list) else value

    def render(self, messages: Sequence[Message], variables: Variables = NONE, opens_reply: bool = False) -> str:
        """`apply_chat_template`, as text for `encode`."""
        turns = [
            self._shield({"role": role, "content": content, **fields}, THINK if role == "assistant" else ())
            for role, content, fields in messages
        ]
        if self.template["source"] == PLAIN["source"]:  # which spares our own models the import of transformers
            return _PLAIN.render(messages=turns, add_generation_prompt=opens_reply)
        from transformers.utils.chat_template_utils import render_jinja_template  # in Jinja's sandbox

        source = (variables.get("tools") and self.template.get("tool_use")) or self.template["source"]
        source = source if self.template.get("as_published") else FIXED_DATE + source
        options = self.template["variables"] | self._shield(variables)
        fix = "Change the messages to a form that it takes. To prompt a model with plain text, set chat=false."
        with explained(f"The chat template of {self.tokenizer.name} refuses these messages", fix):
            texts = render_jinja_template([turns], chat_template=source, add_generation_prompt=opens_reply, **options)
        return texts[0][0]

    def begun(self, messages: Sequence[Message], start: str = "", variables: Variables = NONE) -> str:
        """Up to where the chat template puts the next answer, and then its `start`."""
        text, found, _ = self.render([*messages, Message("assistant", start + _ANSWER)], variables).rpartition(_ANSWER)
        require(found, f"The chat template of {self.tokenizer.name} writes no reply. Set chat=false, or use another.")
        return text

    def prompt(self, messages: Sequence[Message], variables: Variables = NONE) -> str:
        """What the model is given before it writes its next reply."""
        if self.template.get("as_published"):
            return self.render(messages, variables, opens_reply=True)
        return self.begun(messages, "", variables).removesuffix(self.header)

    def _aliased(self, rendered: str) -> str:
        return self.pattern.sub(lambda found: self.tokenizer.alias(found[0]), rendered).replace(_SHIELD, "")

    def encode(self, rendered: str) -> list[int]:
        return self.tokenizer.encode_batch([self._aliased(rendered)], aliased=True)[0].ids

    def _split(self, whole: str, opening: str) -> tuple[list[int], list[int]]:
        """The tokens of `whole`, divided where it leaves `opening`. A token that spans that place goes second."""
        shared = opening if whole.startswith(opening) else self._shared(whole, opening)
        encoding = self.tokenizer.encode_batch([self._aliased(whole)], aliased=True)[0]
        start = bisect_right([end for _, end in encoding.offsets], len(self._aliased(shared)))
        return encoding.ids[:start], encoding.ids[start:]

    def _ended(self, whole: str, opening: str) -> tuple[list[int], list[int]]:
        """Without the `trailer`, and with end-of-text where the chat template has no end of turn."""
        given, reply = self._split(whole.removesuffix(self.trailer), opening)
        return given, reply if self.end in reply else [*reply, self.tokenizer.eos_id]

    def answer(self, messages: Sequence[Message], text: str, ended: bool) -> tuple[list[int], list[int]]:
        """The tokens before the place of an answer, and those of `text` there. `ended` adds the end of its turn."""
        whole, opening = self.render([*messages, Message("assistant", text)]), self.begun(messages)
        return self._ended(whole, opening) if ended else self._split(whole.removesuffix(self.closing), opening)

    def row(self, messages: Sequence[Message], variables: Variables = NONE) -> tuple[list[int], list[int]]:
        """The tokens of a chat that ends in a reply: those that are given, and those that are learnt."""
        whole, name = self.render(messages, variables), self.tokenizer.name
        for what, *others in _without_each(messages, variables):
            try:
                is_written = self.render(*others) != whole  # type: ignore[arg-type]
            except UserError:
                is_written = True
            require(is_written, f"The chat template of {name} has no place for {what}. Remove it, or use another.")
        for role, content, _ in (messages[0], messages[-1]):
            if any(word not in whole for word in re.findall(r"\w+", content[:100]) if word != "think"):
                warn_once(f"The chat template of {name} leaves out some text of the {role}'s messages.")
        opening = self.prompt(messages[:-1], variables)
        if not whole.startswith(opening):  # earlier turns may be written otherwise before a tool call
            openings = (opening, self.render(messages[:-1], variables, opens_reply=True))
            opening = max((self._shared(whole, one) for one in openings), key=len)
        return self._ended(whole, opening)
