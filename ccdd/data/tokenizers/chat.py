"""From the messages of a chat to tokens, through a tokenizer's template or our plain one."""

import re
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ccdd.common.errors import UserError, first_line
from ccdd.data.corpus import Message

if TYPE_CHECKING:
    from ccdd.data.tokenizers.tokenizer import Tokenizer

Template = dict[str, Any]  # `source` in Jinja, and the `variables` that it may read, such as bos_token

PLAIN_MARK = "{# ccdd: plain #}"
PLAIN: Template = {
    "source": PLAIN_MARK
    + (
        "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}\n\n{% endfor %}"
        "{% if add_generation_prompt %}Assistant:\n{% endif %}"
    ),
    "variables": {},
}
PLAIN_HEADINGS = ("System:\n", "User:\n", "Assistant:\n")
TODAY = date(2024, 7, 26)  # for templates that print the date, which would give other tokens each day
_SHIELD = "\U0010fffd"  # put inside a special token's spelling, so that it is no longer found


def template_of(loaded: Any) -> Template | None:
    """`loaded` is a tokenizer of transformers."""
    source = loaded.chat_template.get("default") if isinstance(loaded.chat_template, dict) else loaded.chat_template
    return {"source": source, "variables": dict(loaded.special_tokens_map)} if source else None


class Chat:
    """The template's special tokens become their ids. The same strings in a message stay text."""

    fix = "Change the messages to a form that it takes."

    def __init__(self, tokenizer: "Tokenizer", template: Template) -> None:
        self.tokenizer, self.template = tokenizer, template
        self.special = tokenizer.special_tokens
        spellings = map(re.escape, sorted(self.special, key=len, reverse=True))
        self.pattern = re.compile(f"({'|'.join(spellings) or '(?!)'})")

    @property
    def is_plain(self) -> bool:
        """Whether it is ours, which does not write the special tokens that a model expects around any text."""
        return self.template["source"].startswith(PLAIN_MARK)

    @cached_property
    def end(self) -> int:
        """The token that ends a reply: the first special one that the template puts after it, else end-of-text."""
        sample = self.render([Message("user", "PROMPT"), Message("assistant", "REPLY")], None)
        closing = self.pattern.search(sample.rpartition("REPLY")[2])
        return self.special[closing[0]] if closing else self.tokenizer.eos_id

    def _shield(self, text: str) -> str:
        return self.pattern.sub(lambda match: match[0][0] + _SHIELD + match[0][1:], text)

    def _apply(self, turns: list[dict[str, str]], opens_reply: bool) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template  # in Jinja's sandbox

        variables = {**self.template["variables"], "strftime_now": TODAY.strftime, "enable_thinking": False}
        texts, _ = render_jinja_template(
            [turns], chat_template=self.template["source"], add_generation_prompt=opens_reply, **variables
        )
        return texts[0]

    def render(self, messages: Sequence[Message], reply: str | None = "") -> str:
        """Text for `encode`. `reply` opens the assistant's next turn and starts it; None leaves it closed."""
        turns = [{"role": role, "content": self._shield(content)} for role, content in messages]
        try:
            text = self._apply(turns, reply is not None)
        except Exception as error:  # a template raises whatever its author chose
            raise UserError(
                f"The chat template of {self.tokenizer.name} refuses these messages: {first_line(error)}\n{self.fix}"
            ) from error
        return text + self._shield(reply or "")

    def encode(self, rendered: str) -> list[int]:
        """In one piece, as transformers does, unless a message's text would then become a special token."""
        parts = self.pattern.split(rendered)
        if meant := [self.special[part] for part in parts[1::2]]:
            whole = self.tokenizer.encode_special(rendered.replace(_SHIELD, ""))
            if [token for token in whole if self.tokenizer.is_special(token)] == meant:
                return whole
        ids: list[int] = []
        for part in parts:
            ids += [self.special[part]] if part in self.special else self.tokenizer.encode(part.replace(_SHIELD, ""))
        return ids

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The tokens before the assistant's next reply."""
        return self.encode(self.render(messages))
