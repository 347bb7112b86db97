"""The model class: what `ccdd.load` returns, and how callbacks see a run that is training."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any, cast

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ccdd.backbones.base import Backbone
from ccdd.backbones.kernels import fast_float32
from ccdd.common.devices import shared_out
from ccdd.common.errors import require
from ccdd.common.storage import fingerprint
from ccdd.data.tokenizers.chat import Chat
from ccdd.diffusion.denoiser import Denoiser
from ccdd.encoders.base import Encoder, digest, restore_encoder, standardise
from ccdd.models import prompts, steering
from ccdd.models.arguments import list_of, require_positive, require_whole, sampler_of, text_of, texts_of
from ccdd.models.generate import Observer, Sample, SampleBatch, batches
from ccdd.models.prompts import Messages, Prompts
from ccdd.models.scoring import summed_nats, text_parts, token_states
from ccdd.models.spec import ModelSpec
from ccdd.sampling.canvas import Canvas
from ccdd.sampling.settings import Sampler

log = logging.getLogger(__name__)
CPU_BATCH_TOKENS = 2048  # for each thread. A larger batch is slower: its states outgrow the cache and the heap.
CPU = torch.device("cpu")


@dataclass(eq=False, repr=False)
class Model:
    """A trained model, ours or an outside one. It writes, scores and encodes text.

    Example:
        >>> model = ccdd.load("runs/a")
        >>> model.score(model.generate(num_samples=4))
    """

    path: str  # what messages call it
    denoiser: Denoiser
    spec: ModelSpec
    device: torch.device = CPU
    bf16: bool = False
    chat: Chat | None = None  # None: prompts are plain text
    _: KW_ONLY
    config: dict[str, Any] = field(default_factory=dict)  # the options of `ccdd train` that describe it
    step: int | None = None
    weights: str = "raw"
    valid_key: str | None = None  # a hash of its held-out tokens
    data_key: str | None = None  # a hash of its training tokens, which only a checkpoint has
    version: tuple[Any, ...] = ()  # of an outside model's files, and how they were quantized
    encoder_name: str | None = None  # where its encoder is now, if it has moved

    sampler = sampler_of
    canvases, prompt_canvas, with_room = prompts.canvases, prompts.prompt_canvas, prompts.with_room

    def __post_init__(self) -> None:
        self._warned: set[str] = set()
        if self.spec.layout == "chat":
            self.chat = self.spec.tokenizer.chat

    def generate(
        self,
        first: int | Messages | None = None,
        /,
        steps: int | None = None,
        guidance: float | None = None,
        prompt: Prompts | None = None,
        *,
        num_samples: int | None = None,
        messages: Messages | Sequence[Messages] | None = None,
        template: str | None = None,
        length: int | None = None,
        new_tokens: int | None = None,
        seed: int = 0,
        batch_size: int = 64,
        steer: steering.Examples | None = None,
        away: steering.Examples | None = None,
        like: str | Tensor | None = None,
        negative_prompt: str | None = None,
        **options: Any,
    ) -> list[str]:
        """Write `num_samples` texts for each prompt. A text includes its prompt, and a reply to messages does not.

        Args:
            first: `num_samples`, or else `messages`.
            steps: The number of denoising steps.
            guidance: The weight of the latent, or of `steer` and `away`: 0 ignores it, and more strengthens it.
            prompt: A text to continue, or a list of them.
            num_samples: How many texts each prompt gets. The default is 1.
            messages: A conversation like [{"role": "user", "content": "Hi"}], or a list of them.
            template: A prompt with gaps, in which {3} stands for three tokens to fill in.
            length: The number of tokens, with those of the prompt.
            new_tokens: The number of tokens after the prompt.
            seed: Sample i follows from the seed and i alone.
            batch_size: How many texts are written at once.
            steer: Example texts to write towards: a file, or a list of texts or their latents.
            away: Example texts to write away from, in the same forms.
            like: A text to vary, or its latent. `variation` is 0 to keep that latent, and 1 to forget it.
            negative_prompt: Stands for the prompt in the pass that `prompt_guidance` guides away from.
            options: Other options of the sampler, such as `temperature`. Those left out are the checkpoint's own.

        Example:
            >>> model.generate(num_samples=4, steps=8, prompt="The")
            >>> model.generate(template="The {2} sat on the {1}.", temperature=0.7)
            >>> model.generate(steer=["The cup final was won on penalties."], guidance=3)
        """
        if isinstance(first, Sequence):
            require(messages is None and prompt is None, "The first argument is num_samples, or else the messages.")
            messages = first
        elif first is not None:
            require(num_samples is None, "The first argument is num_samples. Give it only once.")
            num_samples = first
        count = 1 if num_samples is None else num_samples
        options |= {"steer": steer, "away": away, "like": like, "negative_prompt": negative_prompt}
        options |= {"steps": steps, "guidance": guidance}
        canvases, sampler = steering.plan(self, count, prompt, template, length, new_tokens, messages, **options)
        return [sample.text for sample in self.sample(canvases, sampler, seed, batch_size)]

    def stream(
        self,
        prompt: str | Messages | None = None,
        *,
        messages: Messages | None = None,
        template: str | None = None,
        length: int | None = None,
        new_tokens: int | None = None,
        seed: int = 0,
        mask: str = "▒",
        latent: bool = False,
        **options: Any,
    ) -> Iterator[str]:
        """Yield the whole text so far, after each step that changes it. The last is `generate`'s first sample.

        Args:
            prompt: One text to continue, or one conversation.
            mask: Stands for each token that is still missing, except at the end.
            latent: Show each missing token as the one that the latent would decode to, in brackets.
            messages, template, length, new_tokens, seed, options: As for `generate`, with `steer` and the like.

        Example:
            >>> for text in model.stream("The", steps=8):
            ...     print(text)
        """
        require_whole(seed=seed)
        canvases, sampler = steering.plan(self, 1, prompt, template, length, new_tokens, messages, **options)
        require(len(canvases) == 1, "stream writes one text. Give one string as its prompt, or one list of messages.")
        (batch,) = batches(self.spec, canvases, 1, self.device)
        steps = batch.steps(self.denoiser, sampler, seed)
        texts = batch.latent_drafts(self.denoiser, steps) if latent else batch.drafts(steps, text_of(mask, "mask"))

        def next_text() -> str | None:
            with self.autocast(writing=True):  # for one step at a time, so that it does not reach the caller's own code
                return next(texts, None)

        return (text for text, _ in groupby(iter(next_text, None)))

    def score(
        self,
        texts: Sequence[str],
        prompts: str | Sequence[str] | None = None,
        *,
        draws: int = 128,
        seed: int = 0,
        batch_size: int = 32,
    ) -> list[float]:
        """Return each text's negative log-likelihood in nats: exact for a causal model, and otherwise the bound.

        Args:
            texts: The texts to score.
            prompts: What comes before them and is not scored: one string for all, or a list with one for each.
            draws: The number of passes from which a diffusion model's bound is estimated.
            seed: Fixes the noise of those passes.
            batch_size: How many passes run at once.

        Example:
            >>> model.score([" Paris", " Rome"], prompts="The capital of France is")
        """
        require_positive(draws=draws, batch_size=batch_size)
        require_whole(seed=seed)
        texts, for_all = texts_of(texts, "texts"), prompts is None or isinstance(prompts, str)
        given = texts_of([prompts or ""] * len(texts) if for_all else prompts, "prompts")
        require(len(given) == len(texts), f"There are {len(texts)} texts and {len(given)} prompts. Give one for each.")
        if self.spec.never_dropped_latent:
            self.warn(f"{self.path} was trained with p_drop=0, so its bound comes from an untrained branch.")
        parts = [text_parts(self, prompt, text) for prompt, text in zip(given, texts, strict=True)]
        with self.inference():
            return summed_nats(self, parts, draws, seed, batch_size)

    def hidden_states(
        self, texts: Sequence[str], layers: Sequence[int] | None = None, *, batch_size: int = 32
    ) -> list[Tensor]:
        """Return a tensor [layers, tokens, width] for each text, in float32 on the CPU.

        Args:
            texts: The texts to read. The network sees them without noise and without a latent.
            layers: 0 is the embedding, and -1 is the last layer. None takes them all.
            batch_size: How many texts are read at once.

        Example:
            >>> (states,) = model.hidden_states(["The cat sat."], layers=[0, -1])
        """
        require_positive(batch_size=batch_size)
        tokens = [self.spec.tokenizer.encode(text) for text in texts_of(texts, "texts")]
        with self.inference():
            states = dict(token_states(self, tokens, None if layers is None else list_of(layers, "layers"), batch_size))
        return [states[place] for place in range(len(tokens))]

    def encode(self, texts: Sequence[str]) -> list[Tensor]:
        """Return each text's latent [tokens, dim] from the checkpoint's own encoder, in float32 on the CPU.

        Args:
            texts: The texts to encode. One that is longer than the model's window is read in parts.

        Example:
            >>> (latent,) = model.encode(["The cat sat."])
            >>> model.generate(like=latent)
        """
        return steering.encoded(self, texts_of(texts, "texts"))

    def interpolate(self, first: str | Tensor, last: str | Tensor, points: int = 5, **options: Any) -> list[str]:
        """Write a text at each of `points` latents, evenly spaced from that of `first` to that of `last`.

        Args:
            first, last: A text, or its latent. Each is stretched to the length of the point between them.
            points: The number of texts, with both ends.
            options: As for `generate`, such as `variation` and `seed`. Every point gets the same noise.

        Example:
            >>> model.interpolate("Shares fell.", "The team won the cup.", points=5)
        """
        require_whole(points=points)
        require(points >= 2, f"points is {points}. It counts both ends, so use 2 or more.")
        ends, texts = steering.latents_of(self, [first, last], "interpolate"), []
        for share in torch.linspace(0, 1, points).tolist():
            length = round((1 - share) * len(ends[0]) + share * len(ends[1]))
            start, stop = (end[torch.arange(length) * len(end) // length] for end in ends)
            texts += self.generate(like=standardise(start.lerp(stop, share)), **options)
        return texts

    @cached_property
    def encoder(self) -> Encoder:
        steering.require_latent(self)
        require(self.spec.encoder, f"{self.path} does not record its encoder, so it cannot encode a text.")
        encoder = restore_encoder(self.spec.encoder or {}, self.spec.tokenizer, self.encoder_name)
        encoder.to(self.device)
        return encoder

    @property
    def network(self) -> nn.Module:
        """The denoiser, as the module that holds its weights."""
        return cast(nn.Module, self.denoiser)

    @cached_property
    def weights_key(self) -> str:
        """The same on any machine. Of an outside model it covers the norms, which no precision or quantizing alters."""
        if base := self.spec.architecture.base:
            return fingerprint(base.sha256, digest(self.network.state_dict().values()))
        if self.spec.is_outside:
            return digest(w.bfloat16() for w in self.network.parameters() if w.ndim == 1 and not w.is_meta)
        return digest(self.network.parameters())

    def identity(self) -> str:
        """Changes with the weights, and with all else about this model that changes what it writes."""
        if self.spec.is_outside:
            return fingerprint(*self.version, self.bf16, self.chat is not None)
        return fingerprint(self.weights_key, self.spec.method_state(), digest(self.spec.method.parameters()), self.bf16)

    @contextmanager
    def autocast(self, writing: bool = False) -> Iterator[None]:
        """At the model's precision. Writing a token at a time, or with a head in bf16, gains nothing from oneDNN."""
        plain = self.spec.method.causal or (self.bf16 and not self.spec.is_outside)
        width = 0 if writing and plain else self.spec.architecture.width
        with fast_float32(self.device, width), torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            yield

    @contextmanager
    def inference(self, writing: bool = False) -> Iterator[None]:
        """For many passes without gradients. Autocast casts a weight once only if it has `requires_grad`."""
        weights = self.network.parameters() if self.bf16 and isinstance(self.denoiser, Backbone) else ()
        frozen = [weight.requires_grad_() for weight in weights if not weight.requires_grad]
        try:
            with torch.no_grad(), self.autocast(writing):
                yield
        finally:
            for weight in frozen:
                weight.requires_grad_(False)

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)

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
        """Write the canvases. The first `recorded` samples keep their frames."""
        require_positive(batch_size=batch_size)
        require_whole(seed=seed)
        if self.device.type == "cpu" and isinstance(self.denoiser, Backbone):
            per_pass = self.spec.method.pass_length(self.spec.seq_len)
            batch_size = min(batch_size, max(1, CPU_BATCH_TOKENS * torch.get_num_threads() // per_pass))
        planned, count = batches(self.spec, canvases, batch_size, self.device, recorded, first_index), len(canvases)
        bar = tqdm(
            planned, "Sampling", -(-count // batch_size), False, unit="batch", disable=None if progress else True
        )

        def write(batch: SampleBatch) -> list[Sample]:
            for step in batch.steps(self.denoiser, sampler, seed, observers):
                bar.set_postfix_str(f"step {step.index}", refresh=False)
                bar.update(0)
            return list(batch.samples())

        with bar, self.inference(writing=True):
            samples = [sample for part in shared_out(write, bar) for sample in part]
        return sorted(samples, key=lambda sample: sample.index)
