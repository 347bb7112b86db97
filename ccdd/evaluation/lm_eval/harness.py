"""Any of our models, or an outside one, as a model of EleutherAI's lm-eval."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from itertools import islice, takewhile
from operator import eq
from typing import Any

import torch
from lm_eval.api.model import LM

from ccdd.common.devices import shared_out
from ccdd.data.messages import Message
from ccdd.models.model import Model
from ccdd.models.scoring import Continuation, as_clean, batches_by_length, in_windows, summed_nats
from ccdd.sampling.canvas import Canvas, Given
from ccdd.sampling.settings import Sampler

VERSION = 3  # recorded in results; raise it whenever a request would get another score
NEW_TOKENS = 256  # lm-eval's own default
LENGTHS = ("max_gen_toks", "max_new_tokens", "max_tokens")
DRAWING = ("temperature", "top_k", "top_p", "min_p")


@torch.no_grad()
def is_greedy(model: Model, items: Sequence[Continuation], batch_size: int) -> list[bool]:
    """Whether greedy decoding writes each continuation. A joint model is read without its latent."""
    groups = defaultdict(list)
    for number, item in enumerate(items):  # a batch shares its steps, and so the clock that our networks read
        groups[0 if model.spec.method.exact else len(item.wanted)].append(number)

    def decode(batch: list[int]) -> dict[int, bool]:
        with model.autocast():
            found = model.spec.method.decodes_to(model.denoiser, as_clean(model, [items[number] for number in batch]))
        return dict(zip(batch, found.tolist(), strict=True))

    batches = (
        [numbers[place] for place in places]
        for numbers in groups.values()
        for places in batches_by_length(items, numbers, batch_size, "Decoding")
    )
    return [flag for _, flag in sorted(pair for part in shared_out(decode, batches) for pair in part.items())]


class HarnessModel(LM):
    """A context that is too long loses its beginning, as lm-eval's own models do. `cut` counts those."""

    def __init__(
        self, model: Model, options: dict[str, Any], new_tokens: int | None, draws: int, seed: int, batch_size: int
    ) -> None:
        """`options` are the user's sampler settings."""
        super().__init__()
        self.model, self.options, self.new_tokens = model, options, new_tokens
        self.draws, self.seed, self.rows = draws, seed, batch_size
        self.cut = 0
        self.split_tokens = 0  # requests in which one token spans the end of the context
        self.answered_after: dict[str, str] = {}  # a generation prompt → the text up to where its answer stands
        self.used: list[dict[str, Any]] = []  # the settings that it has generated with

    @property
    def tokenizer_name(self) -> str:
        return self.model.path.replace("/", "__")

    def apply_chat_template(self, chat_history: list[dict[str, Any]], add_generation_prompt: bool = True) -> str:
        assert self.model.chat is not None
        messages = [Message(turn["role"], turn["content"]) for turn in chat_history]
        if not add_generation_prompt:
            return self.model.chat.begun(messages[:-1], messages[-1].content)
        prompt = self.model.chat.prompt(messages)
        self.answered_after[prompt] = self.model.chat.begun(messages)
        return prompt

    def _encode(self, text: str) -> list[int]:
        return self.model.spec.tokenizer.encode(text) if self.model.chat is None else self.model.chat.encode(text)

    def _split(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """As lm-eval does: the whole is tokenized, and the context's last spaces go to the continuation.

        Where a token spans the boundary, lm-eval loses the continuation's part of it. We tokenize the two apart, or,
        if the tokenizer would then start a new word, score that token with the continuation.
        """
        tokenizer, context = self.model.spec.tokenizer, self.answered_after.get(context, context)
        if self.model.spec.layout == "pairs":
            return [*tokenizer.encode(context), tokenizer.eos_id], tokenizer.encode(continuation)
        before, whole = self._encode(context.rstrip()), self._encode(context + continuation)
        if whole[: len(before)] == before:
            return before, whole[len(before) :]
        self.split_tokens += 1
        apart = tokenizer.encode(context[len(context.rstrip()) :] + continuation)
        if tokenizer.decode(before + apart) == tokenizer.decode(whole):
            return before, apart
        shared = sum(1 for _ in takewhile(bool, map(eq, before, whole)))
        return whole[:shared], whole[shared:]

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        pairs = [self._split(*request.args) for request in requests]
        self.cut += sum(len(context + wanted) > self.model.spec.seq_len for context, wanted in pairs if context)
        texts = [in_windows(self.model, *pair) for pair in pairs]
        greedy = iter(is_greedy(self.model, [part for text in texts for part in text], self.rows))
        nats = summed_nats(self.model, texts, self.draws, self.seed, self.rows)
        return [(-total, all(list(islice(greedy, len(text))))) for total, text in zip(nats, texts, strict=True)]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        texts = [in_windows(self.model, [], self.model.spec.tokenizer.encode(one.args[0])) for one in requests]
        return [-nats for nats in summed_nats(self.model, texts, self.draws, self.seed, self.rows)]

    def _canvas(self, context: str, wanted: int) -> Canvas:
        """The answer gets what the prompt leaves of the window, and at least half of it if it wants that much."""
        spec = self.model.spec
        tokens = self._encode(context) + [spec.tokenizer.eos_id] * (spec.layout == "pairs")
        room = min(wanted, max(spec.seq_len - len(tokens), spec.seq_len // 2))
        if room < wanted:
            self.model.warn(f"{self.model.path} reads {spec.seq_len} tokens, so answers get fewer than {wanted}.")
        self.cut += len(tokens) + room > spec.seq_len
        tokens = tokens[max(len(tokens) + room - spec.seq_len, 0) :]
        opening = Canvas(tokens, [Given(0, len(tokens), "")], None if self.model.chat is None else 0)
        return self.model.with_room(opening, room)

    def _sampler(self, task: dict[str, Any], new_tokens: int) -> Sampler:
        """Greedy, unless the task asks for sampling. An outside model writes a token a step, as its authors do."""
        sampled = task.get("do_sample", task.get("temperature", 0) > 0)
        drawing = {"temperature": float(sampled)} | {key: task[key] for key in DRAWING if sampled and key in task}
        steps = self.options.get("steps") or (new_tokens if self.model.spec.variable_length else None)
        return self.model.sampler(**{**self.options, **drawing, "steps": steps})

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        groups, answers = defaultdict(list), [""] * len(requests)
        for number, request in enumerate(requests):
            task = request.args[1]
            wanted = self.new_tokens or next((task[name] for name in LENGTHS if task.get(name)), NEW_TOKENS)
            groups[self._sampler(task, wanted), wanted].append(number)
        for (sampler, wanted), numbers in groups.items():
            self.used.append({"new_tokens": wanted, **asdict(sampler)})
            asked = [requests[number].args for number in numbers]
            canvases = [self._canvas(context, wanted) for context, _ in asked]
            samples = self.model.sample(canvases, sampler, self.seed, self.rows, progress=True)
            for number, (_, options), sample in zip(numbers, asked, samples, strict=True):
                answers[number], until = sample.answer, options.get("until") or []
                for stop in filter(None, [until] if isinstance(until, str) else until):
                    answers[number] = answers[number].partition(stop)[0]
        return answers
