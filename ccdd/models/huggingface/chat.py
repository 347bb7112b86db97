"""An instruct model's chat template."""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from ccdd.common.errors import UserError, first_line
from ccdd.data.tokenizers.tokenizer import Tokenizer

_SHIELD = "\U0010fffd"  # put inside a special token's spelling, so that it is no longer found


class Message(NamedTuple):
    role: Literal["system", "user", "assistant"]
    content: str


class Chat:
    """The template's special tokens become their ids. The same strings in a message stay text."""

    def __init__(self, loaded: Any, tokenizer: Tokenizer) -> None:
        self.loaded, self.tokenizer = loaded, tokenizer
        self.special = {token.content: i for i, token in loaded.added_tokens_decoder.items() if token.special}
        self.pattern = re.compile("(" + "|".join(map(re.escape, sorted(self.special, key=len, reverse=True))) + ")")

    def _shield(self, text: str) -> str:
        return self.pattern.sub(lambda match: match[0][0] + _SHIELD + match[0][1:], text)

    def render(self, messages: Sequence[Message], reply: str | None = "") -> str:
        """Text for `encode`. `reply` opens the assistant's next turn and starts it; None leaves it closed."""
        turns = [{"role": role, "content": self._shield(content)} for role, content in messages]
        try:
            text = self.loaded.apply_chat_template(turns, tokenize=False, add_generation_prompt=reply is not None)
        except Exception as error:  # a template raises whatever its author chose
            raise UserError(
                f"The chat template of {self.tokenizer.name} refuses these messages: {first_line(error)}\n"
                "Set chat=false to prompt it with plain text."
            ) from error
        return text + self._shield(reply or "")

    def encode(self, rendered: str) -> list[int]:
        if _SHIELD not in rendered:
            return self.loaded(rendered, add_special_tokens=False, verbose=False)["input_ids"]
        ids: list[int] = []
        for part in self.pattern.split(rendered):
            ids += [self.special[part]] if part in self.special else self.tokenizer.encode(part.replace(_SHIELD, ""))
        return ids
