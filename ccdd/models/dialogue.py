"""A conversation that keeps its turns, as far as the model's window holds them."""

import logging
from collections.abc import Iterator
from typing import Any

from ccdd.data.messages import Message
from ccdd.models.model import Model
from ccdd.models.prompts import NEW_TOKENS, reply_canvas, takes_turns

log = logging.getLogger(__name__)


class Dialogue:
    """`options` are the sampler's."""

    def __init__(
        self, model: Model, system: str | None, new_tokens: int | None, seed: int, options: dict[str, Any]
    ) -> None:
        model.sampler(**options)  # refuses bad ones before the first message
        self.model, self.new_tokens, self.seed, self.options = model, new_tokens, seed, options
        self.opening = [Message("system", system)] if system else []
        self.turns: list[Message] = []
        self.remembers = takes_turns(model)
        if not self.remembers:
            log.info(f"{model.path} knows no turns, so each message is a prompt of its own.")
        elif model.chat is None:
            log.info(f"{model.path} is not a chat model, so it continues a transcript.")

    def reply(self, message: str) -> Iterator[str]:
        """The reply so far, as `stream` gives it. The exchange is kept only once the reply is whole."""
        model, spec, turns = self.model, self.model.spec, [*self.turns, Message("user", message)]
        wanted = min(self.new_tokens or min(NEW_TOKENS, spec.seq_len // 4), spec.seq_len // 2)
        while (room := spec.seq_len - len(reply_canvas(model, self.opening + turns).tokens)) < wanted and turns[1:]:
            turns = turns[2:]
            model.warn(f"The window of {spec.seq_len} tokens is full, so the oldest turns are left out.")
        new_tokens = min(self.new_tokens, max(room, 1)) if self.new_tokens and spec.variable_length else self.new_tokens
        text = ""
        for text in model.stream(self.opening + turns, new_tokens=new_tokens, seed=self.seed, **self.options):
            yield text
        self.seed += 1
        if self.remembers:
            self.turns = [*turns, Message("assistant", text.strip())]
