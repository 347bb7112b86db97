"""A transformers language model that trains as an MDLM or an MDiT. docs/fine-tuning.md describes it."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccdd.backbones.architecture import Architecture, Dispatch, Lora
from ccdd.backbones.head import BorrowedHead
from ccdd.backbones.layers import ClockEmbedding, zero_linear
from ccdd.common.errors import UserError, first_line, require
from ccdd.diffusion.clean import CleanBatch
from ccdd.diffusion.denoiser import Cache, Denoised, Inputs
from ccdd.models.huggingface.network import cache_name, framed
from ccdd.models.huggingface.pretrained import base_model
from ccdd.sampling.canvas import Framing

SCALE_ROWS = 4096  # of the embedding, from which its size is taken


def _add_adapters(model: Any, lora: Lora, dropout: float) -> None:
    """LoRA, in place. The adapters start at zero, and are float32 whatever the model is."""
    from peft import LoraConfig, inject_adapter_in_model
    from transformers.pytorch_utils import Conv1D

    layers = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)}
    stacked = [
        name for name, weight in model.named_parameters() if lora.experts and "experts" in name and weight.ndim == 3
    ]
    known = sorted({name.rpartition(".")[2] for name in (*layers, *stacked)})
    for target in lora.targets or ():
        require(target in known, f"lora.targets has {target!r}. This model's linear layers are {', '.join(known)}.")
    require(not (stacked and dropout), "Adapters on a mixture's experts take no dropout. Set model.dropout=0.")
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=dropout,
        target_modules=[name for name in layers if name.rpartition(".")[2] in (lora.targets or known)],
        target_parameters=[name for name in stacked if name.rpartition(".")[2] in (lora.targets or known)] or None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),  # GPT-2 stores them transposed
    )
    for weight in inject_adapter_in_model(config, model).parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()


class LatentPath(nn.Module):
    """Makes a base an MDiT: it adds the latent to each embedding and to the head's input, and predicts z_0 there.

    Both additions start at zero and have no bias, so a dropped latent always leaves the network of tokens alone.
    """

    def __init__(self, architecture: Architecture, embedding_width: int, head_width: int) -> None:
        super().__init__()
        dim, self.parts = architecture.latent_dim, 1 + architecture.self_conditioning
        self.clock = ClockEmbedding(architecture.cond_dim)
        self.sizes = [dim * self.parts, dim * self.parts, dim, head_width]
        self.gains = zero_linear(architecture.cond_dim, sum(self.sizes))
        self.to_embedding = nn.Parameter(torch.zeros(embedding_width, dim * self.parts))
        self.to_head = nn.Parameter(torch.zeros(head_width, dim * self.parts))
        self.out = zero_linear(head_width, dim)

    def _read(self, inputs: Inputs) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The latents that were given, and the clock's gains [B, 1, ·] for each use."""
        zeros = self.to_head.new_zeros(*inputs.tokens.shape, self.out.out_features)
        given = [zeros if part is None else part for part in (inputs.latents, inputs.estimate)[: self.parts]]
        return torch.cat(given, -1), self.gains(F.silu(self.clock(inputs.latent_clock)))[:, None].split(self.sizes, -1)

    def embed(self, inputs: Inputs) -> Tensor:
        """[B, L, embedding width]."""
        latents, (gain, *_) = self._read(inputs)
        return F.linear(latents * (1 + gain), self.to_embedding)

    def finish(self, inputs: Inputs, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The head's input with the latent's part, and ẑ_0."""
        latents, (_, gain, skip, scale) = self._read(inputs)
        predicted = self.out(F.layer_norm(hidden, hidden.shape[-1:]) * (1 + scale))
        noisy = latents[..., : self.out.out_features]
        return hidden + F.linear(latents * (1 + gain), self.to_head), (predicted + skip * noisy).float()


def _drop_fixed(network: "TransformersBackbone", state: dict[str, Tensor], prefix: str, _: Any) -> None:
    for name in network.unstored:
        del state[prefix + name]


def _excuse_fixed(network: "TransformersBackbone", keys: Any) -> None:
    unstored = tuple(network.unstored)
    keys.missing_keys[:] = [key for key in keys.missing_keys if not key.endswith(unstored)]


class TransformersBackbone(nn.Module):
    """Implements `Trainable`, with what training asks of a `Backbone`. Its state dict holds only what trains.

    The model's last linear layer is taken out to be the head, since guidance needs a linear one. The base's special
    tokens are put around each row here and taken off again, so that the rest of the program sees a model like ours.
    """

    jumps, loops = None, 1

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        assert architecture.base is not None
        self.architecture, self.base = architecture, (base := architecture.base)
        self.latent_dim, self.self_conditioning = architecture.latent_dim, architecture.self_conditioning
        self.framing = Framing(tuple(base.before), tuple(base.after)) if base.framed else Framing()
        self.model = base_model(base)
        self.no_cache = {} if base.family == "masked" else {"use_cache": False}
        self.cache_name = cache_name(self.model)

        layer, embedding = self.model.get_output_embeddings(), self.model.get_input_embeddings()
        require(type(layer) is nn.Linear, f"{base.name} does not end in a linear layer, so it cannot be trained here.")
        self.head_name = next(name for name, module in self.model.named_modules() if module is layer)
        self.model.set_submodule(self.head_name, nn.Identity())
        self.head = BorrowedHead(layer, architecture.mask_id, base.lora.end_of_turn if base.lora else None)
        self.is_tied = layer.weight is embedding.weight
        self.head_is_a_copy = self.is_tied and self.head.weight is not embedding.weight
        if base.lora is not None:
            _add_adapters(self.model, base.lora, architecture.dropout)
        rows, width = embedding.weight.shape
        self.mask_embedding = (
            nn.Parameter(torch.zeros(width)) if architecture.mask_id >= rows and not base.causal else None
        )
        self.latent_path = LatentPath(architecture, width, layer.in_features) if self.latent_dim else None
        self.register_buffer("embedding_size", torch.ones(()) if self.latent_dim else None)

        trained = {name for name, weight in self.named_parameters() if weight.requires_grad}  # a tied one only once
        buffers = {name for name, _ in self.named_buffers() if not (base.frozen and name.startswith("model."))}
        self.unstored = self.state_dict().keys() - trained - buffers
        self.register_state_dict_post_hook(_drop_fixed)
        self.register_load_state_dict_post_hook(_excuse_fixed)
        self.train()

    @torch.no_grad()
    def start(self) -> None:
        """Take the first weights from the base."""
        if not self.base.frozen:
            state = base_model(replace(self.base, frozen=True)).state_dict()
            self.head.load_state_dict({name: state.pop(f"{self.head_name}.{name}") for name in self.head.state_dict()})
            self.model.load_state_dict(state)
        embedding = self.model.get_input_embeddings()
        if self.mask_embedding is not None:
            self.mask_embedding.copy_(embedding.weight.float().mean(0))

    @torch.no_grad()
    def check(self) -> None:
        """Refuses a base that cannot be run in this way."""
        self.eval()._verify()
        self.train()

    @torch.no_grad()
    def measure_embedding(self) -> None:
        """The latent is added in these units, so that one learning rate suits any base."""
        if self.latent_path is not None:
            sample = self._embed(torch.arange(min(SCALE_ROWS, self.architecture.mask_id + 1)))
            self.get_buffer("embedding_size").copy_(sample.float().square().mean().sqrt())

    def _verify(self) -> None:
        name, tokens = self.base.name, torch.tensor([[4, 5, 6, 7], [4, 5, 8, 7]])
        try:
            hidden = self._run(self._embed(tokens), torch.ones_like(tokens)).logits.float()
            from_ids = self.model(input_ids=tokens, **self.no_cache).logits.float()
            ours = F.linear(hidden[0], self.head.weight, self.head.bias)
            seen = self.model.get_submodule(self.head_name).register_forward_hook(lambda *_: ours[None].clone())
            with seen:
                whole = self.model(input_ids=tokens[:1], **self.no_cache).logits[0].float()
        except Exception as error:
            raise UserError(
                f"{name} cannot be run as a body and a head, so it cannot train: {first_line(error)}"
            ) from error
        require(
            (hidden - from_ids).abs().max() <= 0.05 * hidden.abs().max(),  # to bfloat16's rounding
            f"{name} reads more of a token than its embedding, so it cannot be trained here.",
        )
        require(
            whole.shape == ours.shape and torch.allclose(whole, ours, rtol=1e-5, atol=1e-6),
            f"{name} scales or caps its logits after its last layer, so it cannot be trained here.",
        )
        require(
            self.base.causal or (hidden[0, 1] - hidden[1, 1]).abs().max() > 1e-6 * hidden[0, 1].abs().max(),
            f"{name} cannot be made to see later tokens, which diffusion needs, so it cannot be trained here.",
        )

    def _embed(self, tokens: Tensor) -> Tensor:
        """A causal model has no row for the mask, so that one is ours. model=ar never reads its masks."""
        embedding = self.model.get_input_embeddings()
        embedded = embedding(tokens.clamp(max=embedding.weight.shape[0] - 1))
        scale = getattr(embedding, "embed_scale", 1)  # as Gemma scales its rows
        if self.is_tied and self.head.trained_row is not None:
            is_trained = tokens[..., None] == self.head.trained_id
            embedded = embedded + (is_trained * self.head.trained_row * scale).to(embedded.dtype)
        if self.mask_embedding is None:
            return embedded
        is_mask = tokens[..., None] == self.architecture.mask_id
        return (self.mask_embedding * scale).to(embedded.dtype).where(is_mask, embedded)

    def _run(self, embedded: Tensor, real: Tensor, with_states: bool = False) -> Any:
        """The model's output, whose `logits` are the head's input."""
        options = {"attention_mask": real.long(), "output_hidden_states": with_states, **self.no_cache}
        return self.model(inputs_embeds=embedded, **options)

    def _continue(self, tokens: Tensor, cache: Cache) -> Denoised:
        """A causal base's predictions at the positions that the cache has not seen."""
        before, new = tokens.new_tensor(self.framing.before).expand(len(tokens), -1), tokens.shape[1] - cache.length
        seen = before.shape[1] + cache.length - 1 if cache.length else 0
        embedded = self._embed(torch.cat([before, tokens[:, :-1]], 1)[:, seen:])
        output = self.model(inputs_embeds=embedded, use_cache=True, **{self.cache_name: cache.outside})
        cache.length, cache.outside = tokens.shape[1], getattr(output, self.cache_name)
        return Denoised(F.pad(output.logits.float(), (0, 0, 1, 0))[:, -new:])

    def forward(self, inputs: Inputs) -> Denoised:
        if self.base.causal and inputs.cache is not None and not inputs.layers:
            return self._continue(inputs.tokens, inputs.cache)
        tokens, first, length = inputs.tokens, len(self.framing.before), inputs.tokens.shape[1]
        real = torch.ones_like(tokens, dtype=torch.bool) if inputs.attention_mask is None else inputs.attention_mask
        row = framed(CleanBatch(tokens, real, real), self.framing)
        assert row.attention_mask is not None
        embedded, own = self._embed(row.tokens), slice(first, first + length)
        if self.latent_path is not None:
            added = self.latent_path.embed(inputs) * (self.get_buffer("embedding_size") * real[..., None])
            embedded = embedded + F.pad(added, (0, 0, first, len(self.framing.after))).to(embedded.dtype)
        output = self._run(embedded, row.attention_mask, bool(inputs.layers))
        hidden = output.logits.float()
        hidden = torch.cat([hidden[:, :1], hidden[:, :-1]], 1) if self.base.shifted else hidden
        return self._denoised(inputs, hidden, output.hidden_states, own)

    def _denoised(self, inputs: Inputs, hidden: Tensor, states: Any, own: slice) -> Denoised:
        """`own` are the text's positions, without the base's special tokens."""
        hidden, predicted = hidden[:, own], None
        if self.latent_path is not None:
            hidden, predicted = self.latent_path.finish(inputs, hidden)
        return Denoised(hidden, predicted, {"tokens": {layer: states[layer][:, own] for layer in inputs.layers}})

    @property
    def blocks(self) -> nn.ModuleList:
        """The largest list of modules, which is the model's layers."""
        lists = (module for module in self.model.modules() if isinstance(module, nn.ModuleList))
        return max(lists, key=lambda layers: sum(weight.numel() for weight in layers.parameters()))

    @property
    def activation_checkpointing(self) -> bool:
        return self.model.is_activation_checkpointing

    @activation_checkpointing.setter
    def activation_checkpointing(self, wanted: bool) -> None:
        if wanted:
            require(
                self.model.supports_gradient_checkpointing,
                f"{self.base.name} cannot recompute its activations. Leave out trainer.activation_checkpointing.",
            )
            self.model.activation_checkpointing_enable()
            self.model.disable_input_require_grads()  # which only reentrant checkpoints need

    def use_precision(self, bf16: bool) -> None:
        """Frozen weights that are stored in bfloat16 stay so under bf16. All others are held in float32."""
        for weight in self.model.parameters():
            if not (bf16 and weight.dtype == torch.bfloat16):
                weight.data = weight.data.float()

    def choose_kernels(self, dispatch: Dispatch, compile: bool, **options: Any) -> None:
        if compile:
            self.head.fuse(**options)
            for block in self.blocks:
                block.compile(**options)

    def hidden_matrices(self) -> list[Tensor]:
        return [weight for weight in self.blocks.parameters() if weight.ndim == 2 and weight.requires_grad]

    def training_flops(self, tokens: int, length: int, head_rows: int) -> int:
        """As `Backbone` counts them. A frozen matrix takes two products, and one that trains takes three."""

        def products(weight: Tensor) -> int:
            return 2 * weight.numel() * (2 + weight.requires_grad)

        matrices = sum(products(weight) for weight in self.blocks.parameters() if weight.ndim == 2)
        attention = 12 * length * self.architecture.width * self.architecture.depth
        return tokens * (matrices + attention) + head_rows * products(self.head.weight)
