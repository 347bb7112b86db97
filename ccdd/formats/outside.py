"""Opens a transformers model, and checks that it reads text as its family should."""

from importlib.util import find_spec
from typing import Any, cast

import torch
from torch import nn

from ccdd.backbones.architecture import Architecture, Base
from ccdd.common.errors import explained, require
from ccdd.data.tokenizers.chat import Chat
from ccdd.data.tokenizers.tokenizer import Tokenizer, load_transformers_tokenizer
from ccdd.diffusion.denoiser import Denoiser, Inputs
from ccdd.diffusion.tokens import TokenProcess
from ccdd.methods.build import build_method
from ccdd.models.huggingface.families import LLADA_NAMES, Family, family_of
from ccdd.models.huggingface.network import OutsideNetwork, first_position, short_window
from ccdd.models.huggingface.pretrained import empty_model, place_of, quiet, read_model, stored_config, weight_hashes
from ccdd.models.location import MERGED, Loading, Location
from ccdd.models.model import Model
from ccdd.models.spec import ModelSpec
from ccdd.sampling.canvas import Framing

NEVER_MASKED = ("llama", "qwen2", "qwen3")  # families whose own tokenizers have no mask token
UNLIMITED = 2**20  # the window of a model that states none


def _keep_logits_precise(model: Any) -> None:
    """GPT-2's logits lie near −100, where bfloat16 steps by 0.5 and the best two tokens often tie."""
    layer = model.get_output_embeddings()
    if type(layer) is nn.Linear and layer.weight.dtype != torch.float32 and not layer.weight.is_meta:
        for name, weight in list(layer.named_parameters()):
            setattr(layer, name, nn.Parameter(weight.float()))  # a copy, so a tied embedding stays as it is
        layer.register_forward_pre_hook(lambda _, inputs: (inputs[0].float(),))


def _load(location: Location, family: Family, loading: Loading) -> Any:
    options: dict[str, Any] = {"key_mapping": LLADA_NAMES} if family.name == "llada" else {}
    if loading.quantize or loading.device_map:
        missing = not find_spec("accelerate") or (loading.quantize and not find_spec("optimum"))
        require(not missing, "quantize and device_map need more packages: pip install 'ccdd[quanto]'.")
        options["device_map"] = loading.device_map or str(loading.device)
    if loading.quantize:
        from transformers import QuantoConfig

        options["quantization_config"] = QuantoConfig(weights=loading.quantize)
    dtype = torch.bfloat16 if loading.bf16(outside=True) else torch.float32
    model = read_model(location, family.name, family.config, dtype, **options)
    _keep_logits_precise(model)
    return (model if "device_map" in options else model.to(loading.device)).eval().requires_grad_(False)


def _framing(loaded: Any, tokenizer: Tokenizer, family: Family) -> Framing:
    """What the model's own tokenizer puts around a text. Only a masked model gets what it puts behind."""
    bare, full = (loaded("a", add_special_tokens=added)["input_ids"] for added in (False, True))
    place = next(i for i in range(len(full)) if full[i : i + len(bare)] == bare)
    start = tokenizer.eos_id if loaded.bos_token_id is None else loaded.bos_token_id
    after = full[place + len(bare) :] if family.name == "masked" else []
    before = full[:place] or [start] * (family.name == "dream")  # as Dream's own evaluation adds it
    return Framing(tuple(before), tuple(after), (start,) if family.name in ("causal", "dream") else ())


def _tokenizer(location: Location, family: Family, loaded: Any, model: Any) -> Tokenizer:
    rows, mask_id = model.get_input_embeddings().num_embeddings, family.mask_id
    if family.name == "causal":
        mask_id = max(rows, len(loaded))  # no column of its head is banned, so its likelihood is untouched
    tokenizer = Tokenizer.from_transformers(loaded, location.name, mask_id)
    require(family.name == "causal" or tokenizer.mask_id < rows, f"{location.name} has no mask token.")
    named = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    ends = [tokenizer.eos_id, *([named] if isinstance(named, int) else named or [])]
    tokenizer.ends = tuple(end for end in dict.fromkeys(ends) if end < rows)
    return tokenizer


@torch.no_grad()
def _verify(name: str, network: OutsideNetwork, device: torch.device) -> None:
    """Two short texts show which way attention runs, and that body and head give what the whole model does."""
    tokens, clock = torch.tensor([[4, 5, 6, 7], [4, 5, 8, 7]], device=device), torch.ones(2, device=device)
    tolerance = 1e-3 if network.model.dtype == torch.float32 else 0.05
    with explained(f"{name} cannot be run as a body and a head, so it is not supported", "Use another model."):
        hidden = network(Inputs(tokens, None, clock, clock)).hidden
        ours = torch.cat([logits for _, logits in network.logits(hidden[0, 1:])])
        whole = network.model(tokens[:1].to(network.model.device)).logits[0].float().to(device)
    whole = whole[:-1] if network.family in ("causal", "dream") else whole[1:]
    agree = (ours - whole).where(ours.isfinite(), 0).abs().max() <= tolerance * whole.abs().max()
    require(agree, f"The body and head of {name} do not give its own logits, so it is not supported.")
    change = (hidden[0, 1] - hidden[1, 1]).abs().max() / hidden[0, 1].abs().max()
    if network.family == "causal":
        require(change <= tolerance, f"{name} sees later tokens, so it is not a causal model.")
    else:
        require(change > 1e-6, f"{name} does not see later tokens. It needs a newer transformers for full attention.")


def open_family(location: Location) -> tuple[Family, Any]:
    """With the model's transformers tokenizer."""
    family, fix = family_of(location), "Copy the model's tokenizer files beside its weights."
    loaded = load_transformers_tokenizer(location.name, location.revision, fix, family.tokenizer_class)
    require(
        location.kind not in NEVER_MASKED or MERGED in location.config or not loaded.mask_token,
        f"The tokenizer of {location.name} has a mask token, so it is probably a diffusion model saved as a causal "
        "one, as DiffuLLaMA is. Reading it from left to right would give wrong figures.\n"
        "If it really is causal, remove mask_token from the tokenizer's files in a copy of it.",
    )
    return family, loaded


def open_outside(location: Location, loading: Loading) -> Model:
    with quiet():
        family, loaded = open_family(location)
        return describe(location, family, loaded, _load(location, family, loading), loading.device)


def describe(location: Location, family: Family, loaded: Any, model: Any, device: torch.device) -> Model:
    """`loaded` is the model's transformers tokenizer."""
    spec = spec_of(location, family, loaded, model)
    network = OutsideNetwork(model, family.name, spec.tokenizer.mask_id)
    _verify(location.name, network, device)
    chat = Chat(spec.tokenizer, spec.tokenizer.template | {"as_published": True}) if loaded.chat_template else None
    return Model(location.name, network, spec, chat=chat)


def spec_of(location: Location, family: Family, loaded: Any, model: Any) -> ModelSpec:
    """It reads none of the model's weights."""
    tokenizer, config = _tokenizer(location, family, loaded, model), model.config.get_text_config()
    framing = _framing(loaded, tokenizer, family)
    # A causal model never reads its last token.
    window = getattr(config, "max_position_embeddings", UNLIMITED) - first_position(model)
    window += (family.name == "causal") - len(framing.prefix(False)) - len(framing.after)
    shape = (config.hidden_size, config.num_hidden_layers, getattr(config, "num_attention_heads", 1))
    noising = TokenProcess(tokenizer.vocab_size, tokenizer.mask_id)
    return ModelSpec(
        name=family.name,
        architecture=Architecture("outside", tokenizer.vocab_size, tokenizer.mask_id, *shape, cond_dim=0),
        method=build_method("ar" if family.name == "causal" else "mdlm", noising),
        latent_masking="zero",
        sampler=family.sampler,
        tokenizer=tokenizer,
        seq_len=window,
        layout="open",
        encoder=None,
        framing=framing,
    )


def open_as_base(location: Location, causal: bool = False) -> Model:
    """An outside model as training starts from it. Its weights are hashed, and not yet loaded."""
    with quiet():
        family, loaded = open_family(location)
        with torch.device("meta"):
            outline = empty_model(family.name, family.config)
        spec = spec_of(location, family, loaded, outline)
    require(not causal or family.name == "causal", f"{location.name} is not a causal model, so it cannot be model=ar.")
    config = stored_config(family.config)
    before, after = spec.framing.prefix(first_is_given=False), list(spec.framing.after)
    base = Base(
        **place_of(location),
        sha256=weight_hashes(location),
        family=family.name,
        config=config if causal or family.name == "masked" else config | {"is_causal": False},
        renamed=family.name == "llada",
        # Its last token is now read too. Past LongRoPE's switch, a row's positions would depend on its batch.
        window=min(spec.seq_len - (family.name == "causal"), short_window(family.config) - len(before) - len(after)),
        before=before,
        after=after,
        special_tokens=dict(loaded.special_tokens_map),
        causal=causal,
    )
    return Model(location.name, cast(Denoiser, nn.Module()), spec.with_base(base))
