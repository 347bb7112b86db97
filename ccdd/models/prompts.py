"""From what a user asks for to canvases: plain prompts, templates, conversations and puzzles with a fixed spelling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ccdd.common.errors import require
from ccdd.data.messages import Message
from ccdd.data.tokenizers.chat import PLAIN, PLAIN_HEADINGS, Chat
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.models.arguments import prompts_of, require_positive, text_of
from ccdd.puzzles.spelling import Spelling
from ccdd.sampling.canvas import Canvas, Given

if TYPE_CHECKING:
    from ccdd.models.model import Model

Messages = Sequence[Mapping[str, Any] | Message]
Prompts = str | Messages | Sequence[str | Messages]
NEW_TOKENS = 128  # what an outside model writes, unless it is told
NEXT_TURN = "\nUser:"  # in the plain chat template


@dataclass(frozen=True, kw_only=True)
class PuzzleCanvas(Canvas):
    """A whole row from the start, since the answer's places are fixed. Text goes in and out in the public format."""

    spelling: Spelling = field(repr=False, compare=False)
    prompt: str

    def extended(self, length: int, window: int, mask_id: int) -> Canvas:
        require(length == window, "This model's answers have a fixed length. Leave out length and new_tokens.")
        return self

    def trim(self, tokens: list[int], tokenizer: Tokenizer, layout: str) -> list[int]:
        return tokens

    def answer(self, tokens: list[int], pieces: list[str], tokenizer: Tokenizer) -> str:
        return self.spelling.write_answer(self.prompt, pieces)

    def render(self, pieces: list[str]) -> str:
        answer = self.spelling.write_answer(self.prompt, pieces)
        return answer if self.is_reply else f"{self.prompt}\n{answer}"


def puzzle_canvases(spelling: Spelling, prompts: Sequence[str]) -> list[Canvas]:
    require(all(prompts), f"This model solves {spelling.puzzle} problems of size {spelling.size}. Give it a prompt.")
    prompts = [spelling.rules.normalise(prompt) for prompt in prompts]
    return [
        PuzzleCanvas(tokens, [Given(0, spelling.prompt_length, f"{prompt}\n")], 0, spelling=spelling, prompt=prompt)
        for prompt, tokens in zip(prompts, spelling.templates(prompts).tolist(), strict=True)
    ]


def chat_canvas(chat: Chat, messages: Sequence[Message], reply: str, shown: str) -> Canvas:
    """`reply` starts the assistant's turn. `shown` stands for all these tokens in the sample's text."""
    tokens = chat.encode(chat.begun(messages, reply) if reply else chat.prompt(messages))
    header = "" if reply else chat.tokenizer.decode(chat.encode(chat.header))
    return Canvas(tokens, [Given(0, len(tokens), shown)], closing=None if chat.is_plain else 0, header=header)


def takes_turns(model: "Model") -> bool:
    """Whether the model can be shown who said what."""
    spec = model.spec
    return model.chat is not None or (spec.layout != "pairs" and spec.tokenizer.can_spell("".join(PLAIN_HEADINGS)))


def reply_canvas(model: "Model", messages: Sequence[Message]) -> Canvas:
    """With no room for the reply yet. A last message of the assistant's is continued.

    A model without a chat template gets the plain one. One that was trained on pairs, or whose tokenizer cannot
    spell that, gets the messages as one prompt.
    """
    spec, chat, continued = model.spec, model.chat, messages[-1].role == "assistant"
    earlier, begun = (messages[:-1], messages[-1].content) if continued else (messages, "")
    require(earlier, "The messages hold nothing to reply to. Add one of the user's.")
    if isinstance(spec.tokenizer, Spelling):
        require(not continued, "This model writes whole answers. End the messages with a problem, as the user's turn.")
        return replace(puzzle_canvases(spec.tokenizer, [messages[-1].content])[0], is_reply=True)
    if not takes_turns(model):
        separator = next((text for text in ("\n\n", " ") if spec.tokenizer.can_spell(text)), "")
        prompt = spec.tokenizer.encode(separator.join(message.content for message in earlier))
        tokens = [*prompt, *[spec.tokenizer.eos_id] * (spec.layout == "pairs"), *spec.tokenizer.encode(begun)]
        return Canvas(tokens, [Given(0, len(tokens), begun)], is_reply=True)
    canvas = chat_canvas(chat or Chat(spec.tokenizer, PLAIN), earlier, begun, shown=begun)
    return replace(canvas, is_reply=True, stop=NEXT_TURN if chat is None else "")


def prompt_canvas(model: "Model", prompt: str, messages: Sequence[Message] = (), reply: str = "") -> Canvas:
    """A prompt, with no room for its answer yet. A chat model gets `messages`, or the prompt as the user's turn."""
    if isinstance(model.spec.tokenizer, Spelling):
        return puzzle_canvases(model.spec.tokenizer, [prompt])[0]
    if model.chat is None or not (prompt or messages or model.spec.layout == "chat"):
        return Canvas.from_prompt(prompt, model.spec.tokenizer, model.spec.layout)
    return chat_canvas(model.chat, messages or [Message("user", prompt)], reply, shown=f"{prompt}\n")


def with_room(model: "Model", prompt: Canvas, new_tokens: int | None = None, length: int | None = None) -> Canvas:
    """By default our models fill their window, and an outside one writes `NEW_TOKENS` if they fit."""
    spec, count = model.spec, len(prompt.tokens)
    usual = min(count + NEW_TOKENS, spec.seq_len) if spec.variable_length else spec.seq_len
    length = count + new_tokens if new_tokens else length or usual
    canvas = prompt.extended(length, spec.seq_len, spec.tokenizer.mask_id)
    require(
        length <= spec.seq_len or not spec.variable_length,
        f"The prompt takes {count} tokens and its answer {length - count}, but {model.path} reads only "
        f"{spec.seq_len}. Ask for fewer.",
    )
    return canvas


def canvases(
    model: "Model",
    num_samples: int,
    prompt: Prompts | None = None,
    template: str | None = None,
    length: int | None = None,
    new_tokens: int | None = None,
    messages: Messages | Sequence[Messages] | None = None,
) -> list[Canvas]:
    """`num_samples` for each prompt. The arguments are those of `generate`."""
    spec = model.spec
    lengths = {name: value for name, value in (("length", length), ("new_tokens", new_tokens)) if value is not None}
    require_positive(num_samples=num_samples, **lengths)
    require(len(lengths) < 2, "length and new_tokens exclude each other. Give one.")
    if template is not None:
        others = prompt is not None or messages is not None or lengths
        require(not others, "A template fixes the text and its length. Drop the others.")
        require(not spec.method.causal, "A causal model cannot see past a gap. Give it a prompt instead.")
        require(
            not isinstance(spec.tokenizer, Spelling),
            "A model with data.spelling=fixed takes no template. Give it a problem as its prompt.",
        )
        kinds = [Canvas.from_template(text_of(template, "template"), spec.tokenizer, spec.seq_len)]
        if not spec.method.sees_later_text and spec.tokenizer.mask_id in kinds[0].tokens[: kinds[0].given_end]:
            model.warn(f"{model.path} fills a gap block by block, without seeing the text in later blocks.")
    else:
        openings = (
            prompt_canvas(model, one) if isinstance(one, str) else reply_canvas(model, one)
            for one in prompts_of(prompt, messages)
        )
        kinds = [with_room(model, opening, new_tokens, length) for opening in openings]
    unprepared = spec.layout in ("packed", "rows") and not (spec.method.causal or spec.method.objective.p_prompt)
    if unprepared and any(canvas.given for canvas in kinds):
        model.warn(f"{model.path} was trained with p_prompt=0, so it has not seen clean text beside full noise.")
    return [canvas for canvas in kinds for _ in range(num_samples)]
