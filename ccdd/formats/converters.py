"""Checkpoints of MDLM (`kuleshov-group/mdlm-owt`) and of the CCDD authors' code, as models of our own."""

from pathlib import Path
from typing import Any

import torch
import yaml

from ccdd.backbones.architecture import Architecture
from ccdd.common.errors import UserError, first_line, require
from ccdd.data.tokenizers.tokenizer import Tokenizer, load_transformers_tokenizer, separators
from ccdd.diffusion.schedule import Schedule
from ccdd.diffusion.settings import LatentMasking, LatentPath, LatentWeight
from ccdd.diffusion.tokens import TokenProcess
from ccdd.formats.outside import describe
from ccdd.formats.renaming import renamed
from ccdd.methods.build import build_method
from ccdd.methods.objective import Objective
from ccdd.models.huggingface.families import Family
from ccdd.models.location import Loading, Location
from ccdd.models.model import Model
from ccdd.models.networks import network_with
from ccdd.models.spec import ModelSpec
from ccdd.models.weights import load_strictly, read_tensors
from ccdd.sampling.settings import Sampler

MDLM_TOKENIZER = "openai-community/gpt2"  # its repository holds none
MASKED_ONLY = Objective(token_weight="bound", p_drop=0.0)
KINDS = {"diffusion": "dit", "mdit": "dit", "mmdit": "mmdit", "moedit": "moedit"}
PATHS: dict[str, LatentPath] = {"vp_linear": "vp", "flow_linear": "flow"}
LATENT_WEIGHTS: dict[str, LatentWeight] = {"ddpm_x": "inverse_signal", "inv_snr": "inverse_snr"}


def _training_options(spec: ModelSpec) -> dict[str, Any]:
    """What fine-tuning takes over. `p_drop` is left at our default, so that the unguided branch gets trained."""
    shape, encoder, tokens = spec.architecture, spec.encoder, spec.method.tokens
    model = {key: getattr(shape, key) for key in ("dropout", "cross_rotary", "experts", "active_experts")}
    options = {
        "model": {"name": spec.name, "learned_positions": False, "self_conditioning": False, **model},
        "size": {"name": "imported", **{key: getattr(shape, key) for key in ("width", "depth", "heads", "cond_dim")}},
        "seq_len": spec.seq_len,
        "noise": tokens.noise,
        "p_uniform": tokens.p_uniform,
        "latent_path": spec.method.schedule.path,
        "latent_masking": spec.latent_masking,
        "loss": {key: getattr(spec.method.objective, key) for key in ("token_weight", "latent_weight")},
        "optimizer": {"name": "adamw", "lr": 1e-4},
        "layers": "dit",
        "schedule": {"lag": 1.0, "latent_scale": 1.0},
    }
    if encoder is not None:
        options["encoder"] = {key: encoder[key] for key in ("name", "layer", "dim")} | {"projection": "truncate"}
    elif spec.is_joint:
        options["encoder"] = {"dim": shape.latent_dim}
    return options


def _converted(location: Location, spec: ModelSpec, weights: Path, step: int | None = None) -> Model:
    theirs = {key.removeprefix("backbone."): value for key, value in read_tensors(weights).items()}
    state = renamed(theirs, spec.architecture, location.name, timeless=location.kind == "mdlm")
    backbone = network_with(spec.architecture, state, location.name)
    return Model(location.name, backbone, spec, config=_training_options(spec), step=step)


def open_mdlm(location: Location, loading: Loading) -> Model:
    given = location.config
    absent = {"vocab_size", "model_length", "hidden_dim", "cond_dim", "n_blocks", "n_heads"} - given.keys()
    require(not absent, f"The config of {location.name} lacks {', '.join(sorted(absent))}. Copy it again.")
    require(not given.get("time_conditioning"), f"{location.name} has time_conditioning, which is not supported.")
    if location.is_local and location.file("tokenizer.json"):
        loaded = load_transformers_tokenizer(location.name, None, "Copy it again.", "PreTrainedTokenizerFast")
        tokenizer = Tokenizer.from_transformers(loaded, location.name)
    else:
        tokenizer = Tokenizer.from_pretrained(MDLM_TOKENIZER)
    require(
        tokenizer.vocab_size == given["vocab_size"],
        f"{location.name} has {given['vocab_size']} tokens, but {tokenizer.name} and a mask make "
        f"{tokenizer.vocab_size}. Save the model's tokenizer into its folder.",
    )
    shape = (given["hidden_dim"], given["n_blocks"], given["n_heads"], given["cond_dim"])
    dropout, ids = given.get("dropout", 0.0), (tokenizer.vocab_size, tokenizer.mask_id)
    architecture = Architecture("dit", *ids, *shape, dropout=dropout, tanh_gelu=True)
    method, window = build_method("mdlm", TokenProcess(*ids), objective=MASKED_ONLY), given["model_length"]
    spec = ModelSpec("mdlm", architecture, method, "zero", Sampler(128), tokenizer, window, "packed", None)
    return _converted(location, spec, location.file("model.safetensors") or location.needed("pytorch_model.bin"))


def _reference_architecture(name: str, model: dict[str, Any], tokenizer: Tokenizer) -> Architecture:
    kind, joint, depth = KINDS[model["type"]], model["type"] != "diffusion", model["n_blocks"]
    if kind != "dit":
        depth, singles = len(model["n_single_list"]), int(kind == "mmdit")
        require(
            set(model["n_single_list"]) == {singles},
            f"{name} has n_single_list={model['n_single_list']}. A {kind} is supported with {singles} throughout.",
        )
    routed = kind == "moedit"
    return Architecture(
        kind=kind,
        vocab_size=tokenizer.vocab_size,
        mask_id=tokenizer.mask_id,
        width=model["hidden_size"],
        depth=depth,
        heads=model["n_heads"],
        cond_dim=model["cond_dim"],
        latent_dim=model.get("latent_dim", model["hidden_size"]) if joint else 0,
        dropout=model["dropout"],
        cross_rotary=False,
        experts=model.get("num_experts", 4) if routed else 2,
        active_experts=model.get("num_experts_per_tok", 2) if routed else 1,
        tanh_gelu=True,
        normed_input=joint,
        normed_output=joint and model.get("use_continuous_output_norm", False),
        renormalised_routing=routed and model.get("norm_topk_prob", True),
    )


def _reference_targets(model: dict[str, Any], dim: int) -> tuple[dict[str, Any] | None, LatentMasking]:
    """None where they cannot be made again: PCA was refitted on every batch, and is stored nowhere."""
    name, layer = model.get("pretrained_model_name") or "", model.get("layer")
    whole_roberta = "roberta" in name.lower() and model.get("contextualize_vae") and "latent_dim" not in model
    if not model.get("vae_normalize", True) or not (whole_roberta or "qwen3" in name.lower()):
        return None, "zero"
    layer = -1 if layer is None or whole_roberta else layer
    encoder = {"name": name, "revision": None, "layer": layer, "weights": None, "dim": dim}
    return encoder, "reencode" if whole_roberta else "zero"


def _reference_spec(name: str, config: dict[str, Any], tokenizer: Tokenizer) -> ModelSpec:
    model, training = config["model"], config["training"]
    require(model["type"] in KINDS, f"{name} has model.type={model['type']}, which is not supported.")
    architecture, ids = _reference_architecture(name, model, tokenizer), (tokenizer.vocab_size, tokenizer.mask_id)
    common = {"sampler": Sampler(128), "tokenizer": tokenizer, "seq_len": model["max_seq_len"], "layout": "packed"}
    if not architecture.latent_dim:
        uniform = model["p_uniform"] if model["diffusion_process"] == "ccdd" else 0.0
        kind, noise, objective = ("gidd", "gidd", Objective(p_drop=0.0)) if uniform else ("mdlm", "mask", MASKED_ONLY)
        method = build_method(kind, TokenProcess(*ids, noise, uniform), objective=objective)  # type: ignore[arg-type]
        return ModelSpec(kind, architecture, method, "zero", encoder=None, **common)
    path = model.get("cont_schedule", "flow_linear")
    require(path in PATHS, f"{name} has cont_schedule={path}. Only {' and '.join(PATHS)} are supported.")
    require(not training.get("p_u_max"), f"{name} has p_u_max={training.get('p_u_max')}. Only 0 is supported.")
    objective = Objective(
        latent_weight=LATENT_WEIGHTS.get(config["loss"].get("weight_type"), "constant"),
        p_drop=training.get("p_drop_continuous", 0.0),
    )
    encoder, masking = _reference_targets(model, architecture.latent_dim)
    method = build_method(model["type"], TokenProcess(*ids), Schedule(PATHS[path]), objective)
    return ModelSpec(model["type"], architecture, method, masking, encoder=encoder, **common)


def _reference_llama(location: Location, model: dict[str, Any], loaded: Any, loading: Loading) -> Model:
    """Their autoregressive baseline is a stock Llama, whose documents end as those of their other models do."""
    from transformers import LlamaConfig, LlamaForCausalLM

    loaded.eos_token = loaded.convert_ids_to_tokens(separators(loaded, location.name).appended.eos_id)
    config = LlamaConfig(
        vocab_size=len(loaded),
        hidden_size=model["hidden_size"],
        intermediate_size=4 * model["hidden_size"],
        num_hidden_layers=model["n_blocks"],
        num_attention_heads=model["n_heads"],
        max_position_embeddings=model["max_seq_len"],
        eos_token_id=loaded.eos_token_id,
    )
    with torch.random.fork_rng(devices=[]):
        network = LlamaForCausalLM(config)
    load_strictly(network, read_tensors(location.needed("model.pt")), location.name)
    family = Family("causal", config, Sampler())
    return describe(location, family, loaded, network.to(loading.device).eval(), loading.device)


def open_reference(location: Location, loading: Loading) -> Model:
    path = location.needed("config.yaml")
    loaded = load_transformers_tokenizer(location.name, None, "Copy the whole checkpoint folder again.")
    try:
        config = yaml.safe_load(path.read_bytes())
        if config["model"]["type"] == "autoregressive":
            return _reference_llama(location, config["model"], loaded, loading)
        spec = _reference_spec(location.name, config, separators(loaded, location.name).appended)
    except (yaml.YAMLError, KeyError, TypeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise UserError(f"{path} is not a config of the CCDD authors' code: {problem}.") from error
    step = location.json("state.json").get("step") if location.file("state.json") else None
    return _converted(location, spec, location.needed("model.pt"), step)
