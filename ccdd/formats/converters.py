"""Checkpoints of MDLM (`kuleshov-group/mdlm-owt`) and of the CCDD authors' code, as models of our own."""

from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import yaml
from torch import Tensor

from ccdd.backbones.architecture import Architecture
from ccdd.backbones.head import aligned
from ccdd.backbones.layers import ClockEmbedding
from ccdd.common.errors import UserError, first_line, require
from ccdd.data.tokenizers.tokenizer import Tokenizer, load_transformers_tokenizer, separators
from ccdd.diffusion.schedule import Schedule
from ccdd.diffusion.settings import LatentMasking, LatentPath, LatentWeight
from ccdd.diffusion.tokens import TokenProcess
from ccdd.formats.outside import describe
from ccdd.methods.build import build_method
from ccdd.methods.objective import Objective
from ccdd.models.huggingface.families import Family
from ccdd.models.location import Loading, Location
from ccdd.models.model import Model
from ccdd.models.networks import network_with
from ccdd.models.spec import ModelSpec
from ccdd.models.weights import load_strictly, read_tensors, refuse_misfits
from ccdd.sampling.settings import Sampler

MDLM_TOKENIZER = "openai-community/gpt2"  # its repository holds none
MASKED_ONLY = Objective(token_weight="bound", p_drop=0.0, p_prompt=0.0)
KINDS = {"diffusion": "dit", "mdit": "dit", "mmdit": "mmdit", "moedit": "moedit"}
PATHS: dict[str, LatentPath] = {"vp_linear": "vp", "flow_linear": "flow"}
LATENT_WEIGHTS: dict[str, LatentWeight] = {"ddpm_x": "inverse_signal", "inv_snr": "inverse_snr"}
PARTS = ("weight", "bias")


class Renaming:
    """Moves their tensors into `state` under our names. What is missing or left over is refused under their names."""

    def __init__(self, theirs: Mapping[str, Tensor], architecture: Architecture, name: str) -> None:
        self.theirs, self.architecture, self.name = theirs, architecture, name
        self.unused = {key for key in theirs if not key.startswith("rotary_emb.")}  # tables that we compute
        self.state: dict[str, Tensor] = {}

    def take(self, key: str) -> Tensor:
        refuse_misfits(self.name, missing=[] if key in self.theirs else [key])
        self.unused.discard(key)
        return self.theirs[key].float()

    def shaped(self, key: str, rows: int) -> Tensor:
        if len(tensor := self.take(key)) != rows:
            refuse_misfits(self.name, shapes={key: (tensor.shape, [rows, *tensor.shape[1:]])})
        return tensor

    def linear(self, ours: str, theirs: str) -> None:
        self.state |= {f"{ours}.{part}": self.take(f"{theirs}.{part}") for part in PARTS}

    def vocabulary(self, ours: str, theirs: str) -> None:
        """They pad it to a multiple of 128, or not at all. No text holds those rows."""
        size, tensor = self.architecture.vocab_size, self.take(theirs)
        tensor = self.shaped(theirs, len(tensor) if size <= len(tensor) < size + 128 else size)[:size]
        self.state[ours] = torch.cat([tensor, tensor.new_zeros(aligned(size) - size, *tensor.shape[1:])])

    def norm(self, ours: str, theirs: str, modulations: list[str], place: int = 0, places: int = 1) -> None:
        """One layer modulates all their block's norms, and this is the `place`-th. MoEDiT has one a stream."""
        self.state[f"{ours}.weight"] = weight = self.take(f"{theirs}.weight")
        rows = len(weight) * (3 * places if places > 1 else 2)
        for part in PARTS:
            shares = [self.shaped(f"{name}.{part}", rows).chunk(places)[place] for name in modulations]
            self.state[f"{ours}.modulation.{part}"] = torch.cat(shares)

    def attention(self, ours: str, inputs: list[str], output: str) -> None:
        self.state[f"{ours}.qkv.weight"] = torch.cat([self.take(f"{name}.weight") for name in inputs])
        self.state[f"{ours}.out.weight"] = self.take(f"{output}.weight")

    def mlp(self, ours: str, theirs: str) -> None:
        self.linear(f"{ours}.up", f"{theirs}.0")
        self.linear(f"{ours}.down", f"{theirs}.2")

    def block(self, ours: str, theirs: str, end: str = "", places: int = 2) -> None:
        modulation = [f"{theirs}.adaLN_modulation{end}"]
        self.norm(f"{ours}.attention.norm", f"{theirs}.norm1{end}", modulation, 0, places)
        self.attention(f"{ours}.attention.layer", [f"{theirs}.attn_qkv{end}"], f"{theirs}.attn_out{end}")
        self.norm(f"{ours}.mlp.norm", f"{theirs}.norm2{end}", modulation, places - 1, places)
        self.mlp(f"{ours}.mlp.layer", f"{theirs}.mlp{end}")

    def stage(self, ours: str, theirs: str) -> None:
        joint = f"{theirs}.mm_block"
        for stream, own, other in (("tokens", "x", "z"), ("latents", "z", "x")):
            self.block(f"{ours}.{stream}.joint", joint, f"_{own}", 3)
            modulation = [f"{joint}.adaLN_modulation_{own}"]
            self.norm(f"{ours}.{stream}.cross_norm", f"{joint}.norm_cross_{own}", modulation, 1, 3)
            inputs = [f"{joint}.cross_attn_q_{own}", f"{joint}.cross_attn_kv_{other}"]
            self.attention(f"{ours}.{stream}.cross", inputs, f"{joint}.cross_attn_out_{own}")
            self.block(f"{ours}.{stream}.plain", f"{theirs}.single_modal_blocks_{own}.0")

    def routed_block(self, ours: str, theirs: str) -> None:
        joint = f"{theirs}.mm_block"
        shared = f"{joint}.adaLN_modulation_z.weight" not in self.theirs
        modulations = [f"{joint}.adaLN_modulation_{stream}" for stream in ("xx" if shared else "xz")]
        self.norm(f"{ours}.attention_norm", f"{joint}.norm1", modulations, 0, 2)
        self.attention(f"{ours}.attention", [f"{joint}.attn_qkv"], f"{joint}.attn_out")
        self.norm(f"{ours}.experts_norm", f"{joint}.norm2", modulations, 1, 2)
        self.state[f"{ours}.experts.router.weight"] = self.take(f"{joint}.gate.weight")
        for i in range(self.architecture.experts):
            self.mlp(f"{ours}.experts.experts.{i}", f"{joint}.additional_experts.{i - 1}" if i else f"{joint}.mlp")

    def final_norm(self, ours: str, theirs: str) -> None:
        self.norm(ours, f"{theirs}.norm_final", [f"{theirs}.adaLN_modulation"])

    def clocks(self, timeless: bool) -> None:
        """They have one clock, and ours add up, so a joint model's token clock is silenced."""
        clock = "latent_clock" if self.architecture.latent_dim else "token_clock"
        for name, layer in product((clock, "token_clock"), ("mlp.0", "mlp.2")):
            self.linear(f"{name}.{layer}", f"sigma_map.{layer}")
        if self.architecture.latent_dim:
            self.state |= {key: torch.zeros_like(self.state[key]) for key in (f"token_clock.mlp.2.{p}" for p in PARTS)}
        if timeless:  # they pass a time of zero, whose features are constant, and so become part of the bias
            weight, bias = (self.state[f"{clock}.mlp.0.{part}"] for part in PARTS)
            self.state[f"{clock}.mlp.0.bias"] = F.linear(ClockEmbedding.features(torch.zeros(1))[0], weight, bias)
            self.state[f"{clock}.mlp.0.weight"] = torch.zeros_like(weight)


def renamed(theirs: Mapping[str, Tensor], architecture: Architecture, name: str, timeless: bool) -> dict[str, Tensor]:
    moves, two_streams = Renaming(theirs, architecture, name), architecture.kind != "dit"
    moves.vocabulary("embedding.weight", "vocab_embed.embedding")
    moves.clocks(timeless)
    move_block = {"dit": moves.block, "mmdit": moves.stage, "moedit": moves.routed_block}[architecture.kind]
    for i in range(architecture.depth):
        move_block(f"blocks.{i}", f"blocks.{i}")
    tokens, latents = ("output_layer_x", "output_layer_z") if two_streams else ("output_layer", "latent_output_layer")
    moves.final_norm("token_norm", tokens)
    for part in PARTS:
        moves.vocabulary(f"head.{part}", f"{tokens}.linear.{part}")
    if architecture.latent_dim:
        moves.final_norm("latent_in_norm", "latent_embed")
        moves.linear("latent_in", "latent_embed.linear")
        moves.final_norm("latent_norm", latents)
        moves.linear("latent_out", f"{latents}.linear")
    if architecture.normed_output:
        moves.state["latent_out_norm.weight"] = moves.take("continuous_output_norm.weight")
    for key in {"logit_bias", "logit_bias_x"} & theirs.keys():
        require(not moves.take(key).any(), f"{name} has a {key} other than 0, which is not supported.")
    refuse_misfits(name, extra=moves.unused)
    return moves.state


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
    shape = (model["hidden_size"], depth, model["n_heads"], model["cond_dim"])
    return Architecture(
        kind,
        tokenizer.vocab_size,
        tokenizer.mask_id,
        *shape,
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
        kind, noise = ("gidd", "gidd") if uniform else ("mdlm", "mask")
        objective = Objective(p_drop=0.0, p_prompt=0.0) if uniform else MASKED_ONLY
        method = build_method(kind, TokenProcess(*ids, noise, uniform), objective=objective)  # type: ignore[arg-type]
        return ModelSpec(kind, architecture, method, "zero", encoder=None, **common)
    path = model.get("cont_schedule", "flow_linear")
    require(path in PATHS, f"{name} has cont_schedule={path}. Only {' and '.join(PATHS)} are supported.")
    require(not training.get("p_u_max"), f"{name} has p_u_max={training.get('p_u_max')}. Only 0 is supported.")
    objective = Objective(
        latent_weight=LATENT_WEIGHTS.get(config["loss"].get("weight_type"), "constant"),
        p_drop=training.get("p_drop_continuous", 0.0),
        p_prompt=0.0,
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
