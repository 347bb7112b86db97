"""`ccdd chat`. Torch is imported only once the options have been checked."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.text import Text

from ccdd.commands.outputs import SamplingOptions
from ccdd.common.errors import UserError
from ccdd.common.options import Bounded
from ccdd.evaluation.tables import printable
from ccdd.options.layers import Request

if TYPE_CHECKING:
    from ccdd.models.dialogue import Dialogue

log = logging.getLogger(__name__)
KEYS = "/reset starts again, and /exit or Ctrl-D ends. Ctrl-C drops a reply. A line that ends in \\ goes on."


@dataclass(frozen=True, kw_only=True)
class Settings(SamplingOptions):
    seed: int = 0  # of the first reply; each later one takes the next
    system: str | None = None  # the system prompt, taken word for word
    # the most that a reply takes; null is the rest of the window, or 128 for an outside model
    new_tokens: Bounded | None = None
    steer: str | list[str] | None = None  # example texts for the replies to move towards: a file, or a list of texts
    away: str | list[str] | None = None  # and to move away from


def _read(interactive: bool) -> str | None:
    """The next message, or None at the end of the input."""
    lines: list[str] = []
    try:
        while not lines or lines[-1].endswith("\\"):
            line = input(("... " if lines else ">>> ") if interactive else "")
            lines.append(line.removeprefix("\ufeff").removesuffix("\r"))
    except EOFError:
        if not lines:
            return None
    except UnicodeDecodeError as error:
        raise UserError(f"The input is not {error.encoding} text. Give it in that encoding.") from None
    return "\n".join(line.removesuffix("\\") for line in lines)


def _show(drafts: Iterator[str]) -> None:
    """A terminal shows each draft in place of the one before. A pipe gets the reply alone."""
    reply = ""
    with Live(console=Console(force_terminal=sys.stdout.isatty()), transient=True, auto_refresh=False) as live:
        for draft in drafts:
            reply = printable(draft.strip())
            live.update(Text(reply), refresh=True)
    print(reply, end="\n\n", flush=True)


def _converse(dialogue: "Dialogue", interactive: bool) -> None:
    """At a keyboard, a message that is refused or interrupted costs only that message."""
    while True:
        message = None
        try:
            if (message := _read(interactive)) is None or message.strip() == "/exit":
                return
            if message.strip() == "/reset":
                dialogue.turns.clear()
            elif interactive and re.fullmatch(r"/([a-zA-Z]+|\?)", message.strip()):  # /help, or a mistyped command
                print(KEYS, file=sys.stderr)
            elif message.strip():
                _show(dialogue.reply(message))
        except (UserError, KeyboardInterrupt) as error:
            if not interactive:
                raise
            dropped = "\nDropped. /exit or Ctrl-D ends." if message is None else "Dropped."
            print(f"Error: {error}" if isinstance(error, UserError) else dropped, file=sys.stderr)


def chat(request: Request) -> None:
    settings = Settings.of(request.merge().config)
    location = settings.locate("talk to")

    from ccdd.formats.loading import open_model
    from ccdd.models.dialogue import Dialogue
    from ccdd.models.steering import examples_of

    model = open_model(location, settings.loading(), settings.chat)
    dialogue = Dialogue(model, settings.system, settings.new_tokens, settings.seed, settings.sampler)
    dialogue.options = settings.sampler | examples_of(model, steer=settings.steer, away=settings.away)
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):  # Windows has none
            import readline  # noqa: F401  # gives `input` its editing keys and history
        log.info(KEYS)
    _converse(dialogue, interactive)
