"""A transformers language model as a denoiser."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ccdd.backbones.head import chunks
from ccdd.backbones.kernels import IS_AMD, MOST_PLAIN_KEYS
from ccdd.diffusion.clean import CleanBatch
from ccdd.diffusion.denoiser import Cache, Denoised, Inputs
from ccdd.sampling.canvas import Framing


def framed(clean: CleanBatch, framing: Framing) -> CleanBatch:
    """With an outside model's special tokens around each row. They are never noised or scored."""
    prefix = framing.prefix(first_is_given=False)
    room = (len(prefix), len(framing.after))
    real = torch.ones_like(clean.scored) if clean.attention_mask is None else clean.attention_mask
    tokens, real = F.pad(clean.tokens, room), F.pad(real, room)
    ends = (real * torch.arange(1, real.shape[1] + 1, device=real.device)).amax(1, keepdim=True).clamp(min=len(prefix))
    real[:, : len(prefix)] = True
    tokens[:, : len(prefix)] = tokens.new_tensor(prefix)
    for offset, token in enumerate(framing.after):
        tokens.scatter_(1, ends + offset, token)
        real.scatter_(1, ends + offset, True)
    return CleanBatch(tokens, F.pad(clean.scored, room), None if clean.attention_mask is None else real)


def short_window(config: Any) -> int:
    """LongRoPE rescales every position of a batch that is longer than this."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else sys.maxsize


def first_position(model: Any) -> int:
    """RoBERTa's positions start after its padding index."""
    offset = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    return 0 if offset is None else offset + 1


def body_of(model: Any) -> Any:
    """The module whose output the model's own head is applied to."""
    return getattr(model.base_model, "decoder", model.base_model)


def cache_name(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(body_of(model).forward).parameters else "past_key_values"


class OutsideNetwork(nn.Module):
    """Implements `Denoiser`, and is its own `Head`. It has no clocks, and keeps the dtype that it was loaded in.

    Layer 0 is the embedding, and the last layer is after the final norm. A causal model's states at position i are
    those that predict token i, as in our own. The others' are left in place.
    """

    latent_dim, self_conditioning = 0, False

    def __init__(self, model: Any, family: str, mask_id: int) -> None:
        super().__init__()
        self.model, self.family, self.mask_id = model, family, mask_id
        self.columns: int = model.get_input_embeddings().num_embeddings
        parameters = inspect.signature(body_of(model).forward).parameters
        self.cache_name = cache_name(model)
        self.no_cache = {"use_cache": False} if "use_cache" in parameters else {}
        self.output_kind: Any = None
        self.short = short_window(model.config)

    @property
    def head(self) -> "OutsideNetwork":
        return self

    def _run(self, tokens: Tensor, **options: Any) -> tuple[Any, list[Tensor]]:
        is_short = tokens.shape[1] <= MOST_PLAIN_KEYS // 2 and self.family != "causal"
        plain = is_short and IS_AMD and tokens.is_cpu and self.model.dtype == torch.float32  # as in `attend`
        with torch.autocast(tokens.device.type, None, False), sdpa_kernel(SDPBackend.MATH) if plain else nullcontext():
            output = body_of(self.model)(input_ids=tokens.to(self.model.device), **options)
        self.output_kind = type(output)
        states = (*(output.hidden_states or ()), output.last_hidden_state)
        return output, [state.to(tokens.device) for state in states]

    def _causal(self, tokens: Tensor, with_states: bool, cache: Cache | None) -> list[Tensor]:
        """Padding comes last, so it needs no mask. Position 0 has no prediction, and a start token stands there."""
        start = 0 if cache is None else cache.length
        if cache is not None and 0 < start <= self.short + 1 < tokens.shape[1]:  # its keys have the short scale
            cache.length, cache.outside = 0, None
            return [state[:, start:] for state in self._causal(tokens, with_states, cache)]
        inputs = tokens[:, max(start - 1, 0) : max(tokens.shape[1] - 1, 1)]
        inputs = inputs.masked_fill(inputs == self.mask_id, 0)  # only where a row has not been written yet
        ones = torch.ones(len(inputs), max(start - 1, 0) + inputs.shape[1], dtype=torch.long, device=self.model.device)
        options = self.no_cache if cache is None else {"use_cache": True, self.cache_name: cache.outside}
        output, states = self._run(inputs, attention_mask=ones, output_hidden_states=with_states, **options)
        if cache is not None:
            cache.length, cache.outside = inputs.shape[1] + max(start, 1), getattr(output, self.cache_name)
        return states if start else [torch.cat([state[:, :1], state], 1)[:, : tokens.shape[1]] for state in states]

    def forward(self, inputs: Inputs) -> Denoised:
        tokens, attention_mask, layers = inputs.tokens, inputs.attention_mask, inputs.layers
        if self.family == "causal":
            found = self._causal(tokens, bool(layers), inputs.cache)
            if inputs.cache is None and attention_mask is not None and tokens.shape[1] > self.short + 1:
                is_long = (attention_mask.sum(1) > self.short + 1)[:, None, None]
                alone = self._causal(tokens[:, : self.short + 1], bool(layers), None)
                room = (0, 0, 0, tokens.shape[1] - self.short - 1)
                found = [long.where(is_long, F.pad(short, room)) for long, short in zip(found, alone, strict=True)]
            *states, hidden = found
        else:
            real = torch.ones_like(tokens) if attention_mask is None else attention_mask.long()
            options = {"attention_mask": real.to(self.model.device), "output_hidden_states": bool(layers)}
            *states, hidden = self._run(tokens.masked_fill(tokens >= self.columns, 0), **options, **self.no_cache)[1]
        if self.family == "dream":  # it predicts each token at the position before, with full attention
            hidden = torch.cat([hidden[:, :1], hidden[:, :-1]], 1)
        return Denoised(hidden, None, {"tokens": {layer: states[layer] for layer in layers}})

    def _apply_head(self, hidden: Tensor) -> Tensor:
        """The model's own forward pass with its body replaced by `hidden`, so that any head, cap or scale applies."""
        body, output = body_of(self.model), self.output_kind(last_hidden_state=hidden[None].to(self.model.device))
        hooked = vars(body).get("forward")  # a device map puts its own here
        body.forward = lambda *_, **__: output
        try:
            with torch.autocast(hidden.device.type, enabled=False):
                ids = torch.zeros(1, len(hidden), dtype=torch.long, device=self.model.device)
                return self.model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0].to(hidden.device)
        finally:
            del body.forward
            if hooked is not None:
                body.forward = hooked

    def logits(self, hidden: Tensor, rounded: bool = False) -> Iterator[tuple[slice, Tensor]]:
        for rows in chunks(hidden, self.columns):
            logits = self._apply_head(hidden[rows]).float()
            logits[:, self.mask_id : self.mask_id + 1] = -torch.inf  # a causal model's lies past the last column
            yield rows, logits
