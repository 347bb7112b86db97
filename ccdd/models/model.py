"""A trained model, ours or an outside one, ready to write text."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ccdd.backbones.base import Backbone
from ccdd.common.devices import pick_device
from ccdd.common.errors import require
from ccdd.common.options import Precision, validated
from ccdd.common.registry import names
from ccdd.common.storage import fingerprint
from ccdd.diffusion.denoiser import Denoiser
from ccdd.encoders.base import digest
from ccdd.models.generate import Observer, Sample, batches
from ccdd.models.huggingface.chat import Chat, Message
from ccdd.models.loading import open_model
from ccdd.models.location import Loading, Location, locate
from ccdd.models.scoring import summed_nats, text_parts
from ccdd.models.settings import ChatChoice, Quantize, Weights
from ccdd.models.spec import ModelSpec
from ccdd.models.spelled import spelled_canvases
from ccdd.models.states import token_states
from ccdd.puzzles.fixed.spelling import Spelling
from ccdd.sampling.canvas import Canvas, Given
from ccdd.sampling.rules import make_rule, rule_class
from ccdd.sampling.settings import RULE_OPTIONS, Sampler

log = logging.getLogger(__name__)
INSTRUCTED = re.compile(r"instruct|chat|[-_]it\b|[-_]sft\b|LLaDA-1\.5", re.IGNORECASE)
NEW_TOKENS = 128  # what an outside model writes, unless it is told
CPU_BATCH_TOKENS = 2048  # for each thread. A larger batch is slower: its states outgrow the cache and the heap.


def _require_positive(**options: int | None) -> None:
    for name, value in options.items():
        require(value is None or value >= 1, f"{name} is {value}. It must be at least 1.")


def _strings(values: Sequence[str], name: str) -> list[str]:
    require(not isinstance(values, str), f"{name} is one string. Put it in a list.")
    texts = list(values)
    for place, text in enumerate(texts):
        require(isinstance(text, str), f"{name}[{place}] is {type(text).__name__}, not text. Give only strings.")
    return texts


class Model:
    """A network and its spec, with the prompts that they take. Callbacks see a training run as one."""

    def __init__(
        self, path: str, denoiser: Denoiser, spec: ModelSpec, device: torch.device, bf16: bool, chat: Chat | None = None
    ) -> None:
        self.path, self.denoiser, self.spec, self.device, self.bf16 = path, denoiser, spec, device, bf16
        self.chat = chat  # None: prompts are plain text
        self._warned: set[str] = set()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    @contextmanager
    def inference(self) -> Iterator[None]:
        """For many passes without gradients. Autocast casts a weight once only if it has `requires_grad`."""
        weights = self.denoiser.parameters() if self.bf16 and isinstance(self.denoiser, Backbone) else ()
        frozen = [weight.requires_grad_() for weight in weights if not weight.requires_grad]
        try:
            with torch.no_grad(), self.autocast():
                yield
        finally:
            for weight in frozen:
                weight.requires_grad_(False)

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)

    def sampler(self, **options: Any) -> Sampler:
        """The checkpoint's sampler, with the options that are not None."""
        chosen = {key: value for key, value in options.items() if value is not None}
        if self.spec.process.left_to_right and chosen.get("steps") != 0:
            chosen["steps"] = self.spec.seq_len  # a step for each position, whatever was asked
        sampler = validated(Sampler, {**asdict(self.spec.sampler), **chosen})
        rule = rule_class(sampler.reveal)
        for name in RULE_OPTIONS:
            if name in chosen and name not in rule.options:
                readers = [reveal for reveal in names("reveal") if name in rule_class(reveal).options]
                self.warn(f"{name} acts only under reveal={' or '.join(readers)}.")
                sampler = replace(sampler, **{name: getattr(self.spec.sampler, name)})
        newly_adaptive = rule.adaptive and not rule_class(self.spec.sampler.reveal).adaptive
        if newly_adaptive and "steps" not in chosen and self.spec.process.diffuses:
            sampler = replace(sampler, steps=self.spec.seq_len)  # the checkpoint's steps are not meant as a limit
        make_rule(sampler, self.spec.process)  # refuses a rule that this model cannot follow
        if sampler.guidance != 1 and not self.spec.is_joint:
            self.warn(f"{self.path} has no latent, so guidance changes nothing.")
        elif sampler.guidance != 1 and self.spec.never_dropped_latent:
            self.warn(f"{self.path} was trained with p_drop=0, so guidance other than 1 uses an untrained branch.")
        return sampler

    def prompt_canvas(self, prompt: str, messages: Sequence[Message] = (), reply: str = "") -> Canvas:
        """A prompt, with no room for its answer yet. A chat model gets `messages`, or the prompt as the user's turn."""
        if isinstance(self.spec.tokenizer, Spelling):
            return spelled_canvases(self.spec.tokenizer, [prompt])[0]
        if self.chat is None or not (prompt or messages):
            return Canvas.from_prompt(prompt, self.spec.tokenizer, separated=self.spec.layout == "pairs")
        tokens = self.chat.encode(self.chat.render(messages or [Message("user", prompt)], reply))
        return Canvas(tokens, [Given(0, len(tokens), f"{prompt}\n")], closing=0)

    def with_room(self, prompt: Canvas, new_tokens: int | None = None, length: int | None = None) -> Canvas:
        """By default our models fill their window, and an outside one writes `NEW_TOKENS` if they fit."""
        spec, count = self.spec, len(prompt.tokens)
        usual = min(count + NEW_TOKENS, spec.seq_len) if spec.variable_length else spec.seq_len
        length = count + new_tokens if new_tokens else length or usual
        canvas = prompt.extended(length, spec.seq_len, spec.tokenizer.mask_id)
        require(
            length <= spec.seq_len or not spec.variable_length,
            f"The prompt takes {count} tokens and its answer {length - count}, but {self.path} reads only "
            f"{spec.seq_len}. Ask for fewer.",
        )
        return canvas

    def canvases(
        self,
        num_samples: int,
        prompt: str | Sequence[str] | None = None,
        template: str | None = None,
        length: int | None = None,
        new_tokens: int | None = None,
    ) -> list[Canvas]:
        spec, causal = self.spec, self.spec.process.left_to_right
        _require_positive(num_samples=num_samples, length=length, new_tokens=new_tokens)
        require(length is None or new_tokens is None, "length and new_tokens exclude each other. Give one.")
        if template is not None:
            others = prompt is not None or length or new_tokens
            require(not others, "A template fixes the text and its length. Drop the others.")
            require(not causal, "A causal model cannot see past a gap. Give it a prompt instead.")
            kinds = [Canvas.from_template(template, spec.tokenizer, spec.seq_len)]
        else:
            prompts = [prompt or ""] if prompt is None or isinstance(prompt, str) else prompt
            require(prompts, "The list of prompts is empty. Give at least one, or none at all.")
            kinds = [self.with_room(self.prompt_canvas(text), new_tokens, length) for text in prompts]
        unprepared = spec.layout in ("packed", "rows") and spec.objective.p_prompt == 0 and not causal
        if unprepared and any(canvas.given for canvas in kinds):
            self.warn(f"{self.path} was trained with p_prompt=0, so it has not seen clean text beside full noise.")
        return [canvas for canvas in kinds for _ in range(num_samples)]

    def sample(
        self,
        canvases: Sequence[Canvas],
        sampler: Sampler,
        seed: int,
        batch_size: int,
        recorded: int = 0,
        progress: bool = False,
        observers: Sequence[Observer] = (),
        first_index: int = 0,
    ) -> list[Sample]:
        _require_positive(batch_size=batch_size)
        if self.device.type == "cpu" and isinstance(self.denoiser, Backbone) and not self.spec.process.left_to_right:
            batch_size = min(batch_size, max(1, CPU_BATCH_TOKENS * torch.get_num_threads() // self.spec.seq_len))
        bar = tqdm(desc="Sampling", total=len(canvases), unit="sample", leave=False, disable=None if progress else True)
        samples: list[Sample] = []
        with bar, self.inference():
            for batch in batches(self.spec, canvases, batch_size, self.device, recorded, first_index):
                for step in batch.steps(self.denoiser, sampler, seed, observers):
                    bar.set_postfix_str(f"step {step.number + 1}", refresh=False)
                    bar.update(0)
                samples += batch.samples()
                bar.update(len(batch.index))
        return sorted(samples, key=lambda sample: sample.index)


class LanguageModel(Model):
    """What `ccdd.load` returns. `generate`, `stream`, `score` and `hidden_states` are its public methods."""

    def __init__(self, location: Location, loading: Loading, chat: ChatChoice = "auto") -> None:
        require(chat in ("auto", True, False), f"chat is {chat!r}. Use auto, true or false.")
        self.location, self.loading, self.opened = location, loading, (opened := open_model(location, loading))
        require(chat is not True or opened.chat, f"{location.name} has no chat template. Leave out chat=true.")
        # A base model's tokenizer often carries its instruct sibling's template, so the name has to decide.
        instructed = INSTRUCTED.search(location.short_name) if chat == "auto" else chat
        if chat == "auto" and opened.chat is not None:
            form = "go through its chat template (chat=false" if instructed else "are plain text (chat=true"
            log.info(f"Prompts for {location.name} {form} changes that).")
        super().__init__(
            location.name,
            cast(Denoiser, opened.denoiser),
            opened.spec,
            loading.device,
            loading.bf16(outside=opened.spec.is_outside),
            opened.chat if instructed else None,
        )
        self.config, self.step, self.weights = opened.config, opened.step, opened.weights

    @cached_property
    def weights_key(self) -> str:
        """The same on any machine. Of an outside model it covers the norms, which no precision or quantizing alters."""
        weights = self.opened.denoiser.parameters()
        return (
            digest(w.bfloat16() for w in weights if w.ndim == 1 and not w.is_meta)
            if self.spec.is_outside
            else digest(weights)
        )

    def identity(self) -> str:
        """Changes with the weights, and with all else about this model that changes what it writes."""
        if self.spec.is_outside:
            return fingerprint(self.location.version(), self.loading.quantize, self.bf16, self.chat is not None)
        return fingerprint(self.weights_key, repr(self.spec.process), self.bf16)

    def generate(
        self,
        num_samples: int = 1,
        steps: int | None = None,
        guidance: float | None = None,
        prompt: str | Sequence[str] | None = None,
        *,
        template: str | None = None,
        length: int | None = None,
        new_tokens: int | None = None,
        seed: int = 0,
        batch_size: int = 64,
        **options: Any,
    ) -> list[str]:
        """`num_samples` texts for each prompt, prompt included.

        `options` are the other sampler settings of `ccdd sample`. Those left out are the checkpoint's own.
        """
        sampler = self.sampler(steps=steps, guidance=guidance, **options)
        canvases = self.canvases(num_samples, prompt, template, length, new_tokens)
        return [sample.text for sample in self.sample(canvases, sampler, seed, batch_size)]

    def stream(
        self,
        prompt: str | None = None,
        *,
        template: str | None = None,
        length: int | None = None,
        new_tokens: int | None = None,
        seed: int = 0,
        mask: str = "▒",
        **options: Any,
    ) -> Iterator[str]:
        """The whole text so far, after each step that changes it. The last is `generate`'s first sample.

        `mask` stands for each token that is still missing, except at the end. `options` are those of `generate`.
        """
        require(prompt is None or isinstance(prompt, str), "stream writes one text. Give one string as its prompt.")
        sampler = self.sampler(**options)
        (batch,) = batches(self.spec, self.canvases(1, prompt, template, length, new_tokens), 1, self.device)

        def drafts() -> Iterator[str]:
            steps, shown = batch.steps(self.denoiser, sampler, seed), None
            while True:
                with self.autocast():  # for one step at a time, so that it does not reach the caller's own code
                    if next(steps, None) is None:
                        return
                if (text := batch.draft(0, mask)) != shown:
                    yield (shown := text)

        return drafts()

    def score(
        self,
        texts: Sequence[str],
        prompts: str | Sequence[str] | None = None,
        *,
        draws: int = 128,
        seed: int = 0,
        batch_size: int = 32,
    ) -> list[float]:
        """Each text's negative log-likelihood in nats, given its prompt. One string is the prompt of all the texts.

        It is exact for a causal model. For a diffusion model it is the bound, estimated from `draws` passes.
        """
        _require_positive(draws=draws, batch_size=batch_size)
        texts = _strings(texts, "texts")
        given = (
            [prompts or ""] * len(texts)
            if prompts is None or isinstance(prompts, str)
            else _strings(prompts, "prompts")
        )
        require(len(given) == len(texts), f"There are {len(texts)} texts and {len(given)} prompts. Give one for each.")
        if self.spec.never_dropped_latent:
            self.warn(f"{self.path} was trained with p_drop=0, so its bound comes from an untrained branch.")
        parts = [text_parts(self, prompt, text) for prompt, text in zip(given, texts, strict=True)]
        with self.inference():
            return summed_nats(self, parts, draws, seed, batch_size)

    def hidden_states(
        self, texts: Sequence[str], layers: Sequence[int] | None = None, *, batch_size: int = 32
    ) -> list[Tensor]:
        """For each text, the states at its own tokens: [layers, tokens, width], in float32 on the CPU.

        Layer 0 is the embedding, -1 is the last, and None takes all. The network sees no noise and no latent.
        """
        _require_positive(batch_size=batch_size)
        require(not isinstance(layers, int), f"layers is one number. Write layers=[{layers}].")
        tokens = [self.spec.tokenizer.encode(text) for text in _strings(texts, "texts")]
        with self.inference():
            states = dict(token_states(self, tokens, layers, batch_size))
        return [states[place] for place in range(len(tokens))]


def load(
    checkpoint: str | Path,
    *,
    weights: Weights = "auto",
    device: str = "auto",
    precision: Precision = "auto",
    chat: ChatChoice = "auto",
    device_map: str | None = None,
    quantize: Quantize | None = None,
) -> LanguageModel:
    """Load a run folder, a `.ckpt` file, an exported or outside model's folder, or a hub id.

    `weights="auto"` takes the EMA weights if there are any. The last three options are for outside models.
    """
    return LanguageModel(
        locate(checkpoint), Loading(pick_device(device), weights, precision, device_map, quantize), chat
    )
