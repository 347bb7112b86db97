"""A trained model, ours or an outside one, ready to write text."""

import logging
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from tqdm.auto import tqdm

from ccdd.common.devices import pick_device, uses_bf16
from ccdd.common.errors import require
from ccdd.common.options import Precision, validated
from ccdd.common.storage import fingerprint
from ccdd.diffusion.denoiser import Denoiser
from ccdd.encoders.base import digest
from ccdd.models.generate import Observer, Sample, generate
from ccdd.models.huggingface.chat import Chat, Message
from ccdd.models.loading import open_model
from ccdd.models.location import Loading, Location, locate
from ccdd.models.settings import ChatChoice, Quantize, Weights
from ccdd.models.spec import ModelSpec
from ccdd.sampling.canvas import Canvas, Given
from ccdd.sampling.loop import Step
from ccdd.sampling.rules import make_rule
from ccdd.sampling.settings import Sampler

log = logging.getLogger(__name__)
INSTRUCTED = re.compile(r"instruct|chat|[-_]it\b|[-_]sft\b|LLaDA-1\.5", re.IGNORECASE)
NEW_TOKENS = 128  # what an outside model writes, unless it is told


class Model:
    """A network and its spec, with the prompts that they take. A training run lends its own to callbacks as one."""

    def __init__(
        self, path: str, denoiser: Denoiser, spec: ModelSpec, device: torch.device, bf16: bool, chat: Chat | None = None
    ) -> None:
        self.path, self.denoiser, self.spec, self.device, self.bf16 = path, denoiser, spec, device, bf16
        self.chat = chat  # None: prompts are plain text
        self._warned: set[str] = set()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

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
        for name, rules in (("block_size", ("block", "llada")), ("remask_rate", ("remask",))):
            if name in chosen and sampler.reveal not in rules:
                self.warn(f"{name} acts only under reveal={' or '.join(rules)}.")
                sampler = replace(sampler, **{name: getattr(self.spec.sampler, name)})
        make_rule(sampler, self.spec.process)  # refuses a rule that this model cannot follow
        if sampler.guidance != 1 and not self.spec.is_joint:
            self.warn(f"{self.path} has no latent, so guidance changes nothing.")
        elif sampler.guidance != 1 and self.spec.never_dropped_latent:
            self.warn(f"{self.path} was trained with p_drop=0, so guidance other than 1 uses an untrained branch.")
        return sampler

    def opening(self, prompt: str, messages: Sequence[Message] = (), reply: str = "") -> Canvas:
        """A prompt, with no room for its answer yet. A chat model gets `messages`, or the prompt as the user's turn."""
        if self.chat is None or not (prompt or messages):
            return Canvas.from_prompt(prompt, self.spec.tokenizer, separated=self.spec.layout == "pairs")
        tokens = self.chat.encode(self.chat.render(messages or [Message("user", prompt)], reply))
        return Canvas(tokens, [Given(0, len(tokens), f"{prompt}\n")], closing=0)

    def with_room(self, opening: Canvas, new_tokens: int | None = None, length: int | None = None) -> Canvas:
        """By default our models fill their window, and an outside one writes `NEW_TOKENS` if they fit."""
        spec, count = self.spec, len(opening.tokens)
        usual = min(count + NEW_TOKENS, spec.seq_len) if spec.variable_length else spec.seq_len
        length = count + new_tokens if new_tokens else length or usual
        canvas = opening.extended(length, spec.seq_len, spec.tokenizer.mask_id)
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
        for name, value in (("num_samples", num_samples), ("length", length), ("new_tokens", new_tokens)):
            require(value is None or value >= 1, f"{name} is {value}. It must be at least 1.")
        require(length is None or new_tokens is None, "length and new_tokens exclude each other. Give one.")
        if template is not None:
            others = prompt is not None or length or new_tokens
            require(not others, "A template fixes the text and its length. Drop the others.")
            require(not causal, "A causal model cannot see past a gap. Give it a prompt instead.")
            kinds = [Canvas.from_template(template, spec.tokenizer, spec.seq_len)]
        else:
            prompts = [prompt or ""] if prompt is None or isinstance(prompt, str) else prompt
            require(prompts, "The list of prompts is empty. Give at least one, or none at all.")
            kinds = [self.with_room(self.opening(text), new_tokens, length) for text in prompts]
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
        require(batch_size >= 1, f"batch_size is {batch_size}. It must be at least 1.")
        bar = tqdm(desc="Sampling", total=len(canvases), unit="sample", leave=False, disable=None if progress else True)
        setting = (sampler, seed, batch_size, self.device, recorded, [*observers, _Progress(bar)], first_index)
        samples = []
        with bar, self.autocast():
            for sample in generate(self.denoiser, self.spec, canvases, *setting):
                samples.append(sample)
                bar.update()
        return sorted(samples, key=lambda sample: sample.index)


class _Progress(Observer):
    def __init__(self, bar: Any) -> None:
        self.bar = bar

    def see(self, step: Step) -> None:
        self.bar.set_postfix_str(f"step {step.number + 1}", refresh=False)
        self.bar.update(0)


class LanguageModel(Model):
    """What `ccdd.load` returns. `generate` is its public method."""

    def __init__(self, origin: Location, loading: Loading, chat: ChatChoice = "auto") -> None:
        require(chat in ("auto", True, False), f"chat is {chat!r}. Use auto, true or false.")
        bf16 = uses_bf16(loading.precision, loading.device)
        self.origin, self.loading, self.opened = origin, loading, (opened := open_model(origin, loading))
        require(chat is not True or opened.chat, f"{origin.name} has no chat template. Leave out chat=true.")
        # A base model's tokenizer often carries its instruct sibling's template, so the name has to decide.
        instructed = INSTRUCTED.search(origin.short_name) if chat == "auto" else chat
        if chat == "auto" and opened.chat is not None:
            form = "go through its chat template (chat=false" if instructed else "are plain text (chat=true"
            log.info(f"Prompts for {origin.name} {form} changes that).")
        super().__init__(
            origin.name,
            cast(Denoiser, opened.denoiser),
            opened.spec,
            loading.device,
            bf16,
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
            return fingerprint(self.origin.version(), self.loading.quantize, self.bf16, self.chat is not None)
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
