"""Writes and opens exported folders, also as folders of transformers. docs/checkpoints.md gives the format."""

import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import tokenizers
import torch
import yaml
from safetensors.torch import save_file
from torch import Tensor, nn

from ccdd import __version__
from ccdd.backbones.architecture import Base
from ccdd.common.errors import explained, require
from ccdd.common.storage import cache_root, file_sha256, fingerprint, read_json, write_text
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.diffusion import noise
from ccdd.formats import custom_generate
from ccdd.formats.checkpoint import OURS
from ccdd.formats.migrate import migrated_export
from ccdd.models.huggingface.backbone import TransformersBackbone
from ccdd.models.huggingface.pretrained import place_of, quiet, stored_config, weight_hashes
from ccdd.models.location import CONFIG, MERGED, Loading, Location
from ccdd.models.model import Model
from ccdd.models.networks import network_with, parameter_count
from ccdd.models.spec import ModelSpec
from ccdd.models.weights import load_strictly, read_tensors, take_under
from ccdd.sampling.state import Template

EXPORT_FORMAT = 5
WEIGHTS, TOKENIZER = "model.safetensors", "tokenizer.json"
PATH = re.compile(r"(~|\.\.?)?/.*|[\w.-]+(/[^/\s]+){2,}")  # what cannot be a hub id
PLACE = "<this folder or its hub id>"
PRIVATE = ("output_dir", "cache_dir", "checkpoint", "logger", "probe", "icl")  # these do not describe the model
MASK = "<|diffusion_mask|>"
NOT_CAUSAL = "a diffusion model, which cannot write from left to right. Give from_pretrained trust_remote_code=True"


def open_export(location: Location, loading: Loading) -> Model:
    stored, version = read_json(_paths_file(location.config)) or location.config, location.config.get("format")
    require(
        version in range(1, EXPORT_FORMAT + 1),
        f"{location.name} has export format {version}, and this release reads up to {EXPORT_FORMAT}. Upgrade ccdd.",
    )
    folder = OURS if stored.get("merged") else ""
    with explained(f"The {CONFIG} of {location.name} is damaged", "Export it again."):
        stored = migrated_export(stored)
    if not stored.get("without_checksums"):
        checksums: Any = stored.get("sha256")
        require(isinstance(checksums, dict), f"The {CONFIG} of {location.name} lost its checksums. Export it again.")
        for name in (WEIGHTS, TOKENIZER):
            require(
                file_sha256(path := location.needed(folder + name)) == checksums.get(name),
                f"{path} is cut off, damaged or changed: it does not match its checksum in {CONFIG}.\n"
                "Copy or download it again, or export the model again.",
            )
    state, backend = read_tensors(location.needed(folder + WEIGHTS)), location.needed(folder + TOKENIZER).read_bytes()
    targets = take_under("encoder.", state)
    with explained(f"The {CONFIG} or {TOKENIZER} of {location.name} is damaged", "Export it again."):
        model = stored["model"]
        parts = {"tokenizer": {**model["tokenizer"], "backend": backend.decode()}}
        spec = ModelSpec.from_state({**model, **parts, "encoder": model["encoder"] and model["encoder"] | targets})
        details = {key: stored[key] for key in ("valid_key", "step", "weights")} | {"config": stored["training"]}
    if folder and (base := spec.architecture.base):
        spec = spec.with_base(replace(base, **place_of(location)))
    load_strictly(spec.method, take_under("method.", state), location.name, assign=False)
    network = network_with(spec.architecture, state, location.name, loading.bf16(outside=False))
    return Model(location.name, network, spec, **details)


def _merge_adapters(model: Any) -> None:
    """In place, leaving the stock layers."""
    from peft.tuners.lora import LoraLayer

    for name, layer in reversed(list(model.named_modules())):  # those of stacked experts are nested
        if isinstance(layer, LoraLayer):
            layer.merge()
            model.set_submodule(name, layer.get_base_layer())
    vars(model).pop("peft_config", None)


def _plain_model(network: TransformersBackbone) -> Any:
    """With its head back in place, and a row for the mask if it had none."""
    model, head = network.model, network.head
    _merge_adapters(model)
    head.weight.copy_(head.matrix())
    if network.head_is_a_copy:
        model.get_input_embeddings().weight.copy_(head.weight)
    layer = nn.Linear(head.weight.shape[1], len(head.weight), bias=head.bias is not None, device="meta")
    layer.weight, layer.bias = head.weight, head.bias
    model.set_submodule(network.head_name, layer)
    model.tie_weights()
    if network.mask_embedding is not None:
        rows, mask_id = len(head.weight), network.architecture.mask_id
        model.resize_token_embeddings(mask_id + 1, mean_resizing=False)
        for weight in (*model.get_output_embeddings().parameters(), model.get_input_embeddings().weight):
            weight[rows:] = 0
        model.get_input_embeddings().weight[mask_id] = network.mask_embedding
    return model


def _plain_tokenizer(tokenizer: Tokenizer, base: Base) -> Any:
    """It names the mask, and puts around a text what training did."""
    from transformers import PreTrainedTokenizerFast

    backend = tokenizers.Tokenizer.from_str(tokenizer.state()["backend"])
    spare = [f"<|unused_{number}|>" for number in range(backend.get_vocab_size(), tokenizer.mask_id)]
    if backend.id_to_token(tokenizer.mask_id) is None:
        backend.add_special_tokens([*spare, MASK])
    around = {f"special{number}": number for number in (*base.before, *base.after)}
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*(f"special{number}" for number in base.before), "$A", *(f"special{number}" for number in base.after)],
        special_tokens=[{"id": name, "ids": [i], "tokens": [backend.id_to_token(i)]} for name, i in around.items()],
    )
    names = base.special_tokens | {"mask_token": backend.id_to_token(tokenizer.mask_id)}
    longest = base.window + len(base.before) + len(base.after)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=tokenizer.template["source"], model_max_length=longest, **names
    )


def _write_sampler(spec: ModelSpec, base: Base, folder: Path, rows: int) -> dict[str, Any]:
    """Ships custom_generate.py, and returns what it reads from the model's config."""
    (folder := folder / "custom_generate").mkdir()
    shutil.copyfile(noise.__file__, folder / "noise.py")
    code = Path(custom_generate.__file__).read_text(encoding="utf-8").replace("ccdd.diffusion.noise", ".noise")
    (folder / "generate.py").write_text(code, encoding="utf-8")
    sampler, size, tokenizer = spec.sampler, spec.method.block_length, spec.tokenizer
    ids = torch.full((1, 1), tokenizer.mask_id)
    first: Any = spec.method.start(Template(ids, tokenizer.mask_id, sampler), noise.Noise(ids[0], ()))
    before, after = (base.before, base.after) if base.framed else ([], [])
    return {
        **{name: getattr(sampler, name) for name in ("steps", "reveal", "temperature", "top_k", "top_p", "min_p")},
        "eos_penalty": [[end, sampler.eos_penalty] for end in tokenizer.ends],
        "clocks": first.clocks.tolist(),
        **{"seq_len": spec.seq_len, "block_length": size, "mask_id": tokenizer.mask_id, "rows": rows},
        **{"before": before, "after": [] if size else after, "closing": after},
        "separator": [tokenizer.eos_id] if spec.layout == "pairs" else [],
        "ends": [] if spec.layout == "packed" else list(tokenizer.ends),
        **{"shifted": base.shifted, "causal": base.family == "causal"},
    }


def _usage(base: Base, layout: str, place: str) -> str:
    """For the model card: how to run the folder `place` with transformers alone."""
    if base.family == "masked":
        return "\nIn transformers it opens with `AutoModelForMaskedLM`, without a latent.\n"
    chat = '[{"role": "user", "content": "Hello"}], add_generation_prompt=True'
    call = f"tokenizer.apply_chat_template({chat}, " if layout == "chat" else 'tokenizer("The", '
    return (
        "\nWith transformers alone, and without a latent:\n\n```python\n"
        "from transformers import AutoModelForCausalLM, AutoTokenizer\n\n"
        f'name = "{place}"\n'
        f"model = AutoModelForCausalLM.from_pretrained(name{'' if base.causal else ', trust_remote_code=True'})\n"
        "tokenizer = AutoTokenizer.from_pretrained(name)\n"
        f'inputs = {call}return_tensors="pt")\n'
        "print(tokenizer.decode(model.generate(**inputs)[0]))\n```\n"
    )


@torch.no_grad()
def _write_merged(network: TransformersBackbone, spec: ModelSpec, folder: Path) -> tuple[Base, dict[str, Tensor]]:
    """Uses up `network`. Returns the folder as a base, and the weights that transformers has no place for."""
    own = {name: value for name, value in network.state_dict().items() if name.startswith(("latent", "embedding_"))}
    with quiet():
        rows, model = len(network.head.weight), _plain_model(network)
        sampling = {} if network.base.causal else {"diffusion": _write_sampler(spec, network.base, folder, rows)}
        model.config.update({MERGED: True} | sampling)
        if sampling and model.can_generate():  # transformers' own loop refuses this value, and shows it in its error
            model.generation_config = type(model.generation_config)(sequence_bias=NOT_CAUSAL)
        model.save_pretrained(folder, save_original_format=False)
        _plain_tokenizer(spec.tokenizer, network.base).save_pretrained(folder)
    for file in folder.glob("*.safetensors"):
        file.chmod((folder / CONFIG).stat().st_mode)
    files = {"name": "", "commit": None, "sha256": weight_hashes(Location("", str(folder))), "renamed": False}
    return replace(network.base, **files, config=stored_config(model.config), frozen=True, lora=None), own  # type: ignore[arg-type]


def _without_paths(value: Any, key: str = "") -> Any:
    """With each local path cut to its last part. Two parts that do not exist here are taken for a hub id."""
    if isinstance(value, dict):
        return {name: _without_paths(part, name) for name, part in value.items()}
    if isinstance(value, list):
        return [_without_paths(part, key) for part in value]
    if not isinstance(value, str) or key in ("revision", "monitor"):
        return value
    is_path = key == "_name_or_path" or os.path.exists(value) or PATH.fullmatch(value)
    return (Path(value).name or value) if is_path else value


def _paths_file(config: dict[str, Any]) -> Path:
    """An export is made to be uploaded, so it names a local file or folder by its last part. The whole paths stay in
    the cache of the machine that wrote it.
    """
    return cache_root() / "exports" / f"{fingerprint(config)}.json"


def _data_name(data: dict[str, Any]) -> str:
    """`data` holds a run's `data.*` options."""
    names = data.get("name") or data.get("train") or data.get("puzzle") or data.get("kind", "not recorded")
    names = names if isinstance(names, list) else [names]
    listed = ", ".join(_data_name(one) if isinstance(one, dict) else str(one) for one in names)
    config = f" ({data['config']})" if data.get("config") else ""
    return listed + config + (f", weighted {data['weights']}" if data.get("weights") else "")


def _card(model: Model, merged: bool) -> str:
    spec, shape = model.spec, model.spec.architecture
    tags = ["ccdd", "baseline" if spec.method.exact else "diffusion-language-model"]
    front = yaml.safe_dump({"library_name": "ccdd", "pipeline_tag": "text-generation", "tags": tags})
    count = parameter_count(model.network)
    branched = " (in its last steps; it was branched from another run)" if model.config.get("branch") else ""
    facts = {
        "Model": f"{spec.name}, width {shape.width}, depth {shape.depth}, {count:,} parameters",
        "Data": _data_name(_without_paths(model.config.get("data", {}))) + branched,
        "Window": f"{spec.seq_len} tokens, from a vocabulary of {shape.vocab_size:,}",
        "Latents": replace(spec, encoder=_without_paths(spec.encoder)).latents if spec.is_joint else "none",
        "Weights": f"{model.weights}" + ("" if model.step is None else f", after {model.step:,} steps"),
        "Default sampler": f"{spec.sampler.steps} steps, reveal={spec.sampler.reveal}",
    }
    if base := shape.base:
        facts["Tuned from"] = Path(base.name).name if base.commit is None else f"{base.name}@{base.commit}"
    # Indented, so that a name shows as text and never as markup.
    lines = "".join(f"    {name + ':':17}{' '.join(value.split())}\n" for name, value in facts.items())
    return (
        f"---\n{front}---\n\n# A {spec.name} language model\n\nExported by ccdd {__version__}. "
        f"The training settings are in `{OURS * merged}{CONFIG}`. This card reports no evaluation.\n\n{lines}\n"
        f'```python\nimport ccdd\n\nprint(ccdd.load("{PLACE}").generate(num_samples=4))\n```\n'
        + (_usage(base, spec.layout, PLACE) if base and merged else "")
    )


def write_export(model: Model, folder: Path, merge: bool = False) -> None:
    """With `merge`, a model on a transformers base becomes a transformers folder, with our files in a subfolder."""
    spec, network, state = model.spec, model.network, model.network.state_dict()
    merged = merge and spec.architecture.base is not None
    (folder / "README.md").write_text(_card(model, merged), encoding="utf-8")
    if merged:
        base, state = _write_merged(cast(TransformersBackbone, network), spec, folder)
        spec, folder = spec.with_base(base), folder / OURS
        folder.mkdir()
    state |= spec.method.state_dict(prefix="method.")
    stored, renamed = spec.state(), {"lora": "merged_lora"} if merged else {}  # a fine-tune does not inherit it
    stored["tokenizer"]["name"] = Path(spec.tokenizer.name).name  # only messages use it
    tensors = {key: value.detach().cpu().contiguous().clone() for key, value in state.items()}
    if stored["encoder"] is not None:
        held = {key: value for key, value in stored["encoder"].items() if isinstance(value, Tensor)}
        tensors |= {f"encoder.{key}": value.contiguous() for key, value in held.items()}
        stored["encoder"] = {key: value for key, value in stored["encoder"].items() if key not in held}
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    (folder / TOKENIZER).write_bytes(stored["tokenizer"].pop("backend").encode())
    config: dict[str, Any] = {
        "model_type": "ccdd",
        "format": EXPORT_FORMAT,
        "merged": merged,
        "sha256": {name: file_sha256(folder / name) for name in (WEIGHTS, TOKENIZER)},
        "model": stored,
        "training": {renamed.get(key, key): value for key, value in model.config.items() if key not in PRIVATE},
        "valid_key": model.valid_key,
        "step": model.step,
        "weights": model.weights,
    }
    if (shared := _without_paths(config := json.loads(json.dumps(config)))) != config:
        _paths_file(shared).parent.mkdir(parents=True, exist_ok=True)
        write_text(_paths_file(shared), json.dumps(config))
    (folder / CONFIG).write_text(json.dumps(shared, indent=2) + "\n", encoding="utf-8")
    (folder / WEIGHTS).chmod((folder / CONFIG).stat().st_mode)  # safetensors leaves it readable by its owner alone
