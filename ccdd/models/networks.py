"""The networks that can be trained: our own backbones, and transformers models."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ccdd.backbones.architecture import Architecture
from ccdd.backbones.base import Backbone, build_backbone
from ccdd.models.huggingface.backbone import TransformersBackbone
from ccdd.models.huggingface.blocks import TransformersBlockBackbone
from ccdd.models.weights import load_strictly

Network = Backbone | TransformersBackbone


def build_network(architecture: Architecture) -> Network:
    if architecture.base is None:
        return build_backbone(architecture)
    return TransformersBlockBackbone(architecture) if architecture.block_length else TransformersBackbone(architecture)


def parameter_count(module: nn.Module) -> int:
    """A tied head counts once, even where it is held as a float32 copy of a bfloat16 embedding."""
    copies = [
        part.head.weight for part in module.modules() if isinstance(part, TransformersBackbone) and part.head_is_a_copy
    ]
    return sum(weight.numel() for weight in module.parameters()) - sum(weight.numel() for weight in copies)


class _Uninitialised(TorchFunctionMode):
    """Skips `torch.nn.init` on parameters. Buffers are made as usual, since a state dict need not hold them."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__module__", None) == "torch.nn.init" and isinstance(kwargs.get("tensor"), nn.Parameter):
            return kwargs["tensor"]
        return function(*args, **kwargs)


def network_with(architecture: Architecture, state: Mapping[str, Tensor], name: str, bf16: bool = False) -> Network:
    """Our own backbones take the tensors as they are, so a mapped file is not copied. No random number is used up."""
    is_ours = architecture.base is None
    with torch.random.fork_rng(devices=[]), _Uninitialised() if is_ours else nullcontext():
        network = build_network(architecture)
    load_strictly(network, state, name, assign=is_ours)  # assigning would untie a base's head from its embedding
    if isinstance(network, TransformersBackbone):
        network.use_precision(bf16)
    return network
