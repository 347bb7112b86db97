"""An instruct model's chat template, applied by its own tokenizer."""

from typing import Any

from ccdd.data.corpus import Message
from ccdd.data.tokenizers import chat
from ccdd.data.tokenizers.tokenizer import Tokenizer

__all__ = ["Chat", "Message"]


class Chat(chat.Chat):
    """With today's date, and with the template's own default for thinking."""

    fix = "Set chat=false to prompt it with plain text."

    def __init__(self, loaded: Any, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer, tokenizer.template)
        self.loaded = loaded

    def _apply(self, turns: list[dict[str, str]], opens_reply: bool) -> str:
        return self.loaded.apply_chat_template(turns, tokenize=False, add_generation_prompt=opens_reply)
