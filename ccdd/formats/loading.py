"""Opens whatever `checkpoint=` names, as a `Model`."""

import logging
from dataclasses import dataclass
from pathlib import Path

from ccdd.common.devices import pick_device
from ccdd.common.errors import require
from ccdd.common.hub import with_data_commit
from ccdd.common.options import Precision, validated
from ccdd.formats.checkpoint import locate, read_checkpoint
from ccdd.formats.converters import open_mdlm, open_reference
from ccdd.formats.export import open_export
from ccdd.formats.outside import open_outside
from ccdd.models.location import Loading, Location
from ccdd.models.model import Model
from ccdd.models.networks import network_with
from ccdd.models.settings import ChatChoice, Quantize, Weights
from ccdd.models.spec import ModelSpec
from ccdd.models.weights import load_strictly, take_under

log = logging.getLogger(__name__)


def open_checkpoint(location: Location, loading: Loading) -> Model:
    name, contents = location.name, read_checkpoint(Path(location.name))
    require(loading.weights != "ema" or "ema" in contents, f"{name} was trained without EMA. Use weights=raw.")
    weights, stored = "ema" if loading.weights != "raw" and "ema" in contents else "raw", contents["ccdd"]
    state, spec = contents["ema" if weights == "ema" else "state_dict"], ModelSpec.from_state(stored["model"])
    load_strictly(spec.method, take_under("method.", state), name, assign=False)  # its parts hold the same parameters
    network = network_with(spec.architecture, take_under("denoiser.", state), name, loading.bf16(outside=False))
    config = with_data_commit(stored["config"], stored.get("commits", {}))
    keys = {key: stored[key] for key in ("valid_key", "data_key")}
    return Model(name, network, spec, config=config, step=contents["global_step"], weights=weights, **keys)


OPENERS = {"ckpt": open_checkpoint, "ccdd": open_export, "mdlm": open_mdlm, "reference": open_reference}


def _choose_chat(model: Model, chat: ChatChoice) -> None:
    require(chat is not True or model.chat, f"{model.path} has no chat template. Leave out chat=true.")
    if chat == "auto" and model.chat and model.spec.is_outside:
        # A base model often carries its instruct sibling's chat template. A causal one does not stop at the end of a
        # turn, and only its name tells a diffusion model apart, as in LLaDA-8B-Base and Dream-v0-Base-7B.
        stops = model.chat.end in model.spec.tokenizer.ends
        chat = stops if model.spec.method.causal else "-base" not in Path(model.path).name.lower()
        form = "go through its chat template (chat=false" if chat else "are plain text (chat=true"
        log.info(f"Prompts for {model.path} {form} changes that).")
    if not chat:
        model.chat = None
    elif model.chat:
        model.spec.tokenizer.stop_at_end_of_turn()


def open_model(location: Location, loading: Loading, chat: ChatChoice = "auto") -> Model:
    """On its device, ready to evaluate."""
    require(
        location.kind not in OPENERS or not (loading.quantize or loading.device_map),
        f"quantize and device_map are for transformers models as they came, and {location.name} is not one. "
        "Leave them out.",
    )
    model = OPENERS.get(location.kind, open_outside)(location, loading)
    require(
        loading.weights in ("auto", model.weights),
        f"{location.name} holds only {model.weights} weights. Leave out weights={loading.weights}.",
    )
    model.device, model.bf16 = loading.device, loading.bf16(outside=model.spec.is_outside)
    if model.spec.is_outside:
        model.version = (location.version(), loading.quantize)
    else:
        model.network.to(loading.device)
    model.spec.method.to(loading.device).eval().requires_grad_(False)
    model.network.eval().requires_grad_(False)
    for block in getattr(model.network, "blocks", ()) if loading.compile else ():
        block.compile()
    _choose_chat(model, chat)
    return model


@dataclass(frozen=True)
class _Arguments:
    checkpoint: str | Path
    device: str
    weights: Weights
    precision: Precision
    chat: ChatChoice
    device_map: str | dict[str, str | int] | None
    quantize: Quantize | None
    compile: bool


def load(
    checkpoint: str | Path,
    *,
    weights: Weights = "auto",
    device: str = "auto",
    precision: Precision = "auto",
    chat: ChatChoice = "auto",
    device_map: str | None = None,
    quantize: Quantize | None = None,
    compile: bool = False,
) -> Model:
    """Open a trained model, ours or an outside one.

    Args:
        checkpoint: A run folder, a `.ckpt` file, the folder of an export or of an outside model, or a hub id.
        weights: "ema", "raw", or "auto", which takes the EMA weights if there are any.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: "32-true", "bf16-mixed", or "auto", which is bf16 where the device has it natively.
        chat: Whether prompts go through the model's chat template. "auto" uses it if the model was trained on chats.
        device_map: Spreads an outside model over devices, as in transformers.
        quantize: "int4" or "int8", for an outside model.
        compile: Compiles the network, which pays when many batches have one shape.

    Example:
        >>> model = ccdd.load("runs/a", device="cpu")
        >>> model.generate(num_samples=4, steps=8)
    """
    given = validated(_Arguments, locals() | {"device": str(device)})
    loading = Loading(pick_device(given.device), weights, precision, device_map, quantize, given.compile)
    return open_model(locate(checkpoint), loading, given.chat)
