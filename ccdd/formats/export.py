"""Writes and opens exported folders. docs/checkpoints.md gives the format."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import yaml
from safetensors.torch import save_file
from torch import Tensor

from ccdd import __version__
from ccdd.common.errors import explained, require
from ccdd.common.storage import cache_root, file_sha256, fingerprint, write_text
from ccdd.data.caching import read_json
from ccdd.formats.checkpoint import OURS
from ccdd.formats.merging import usage, write_merged
from ccdd.formats.migrate import migrated_export
from ccdd.models.huggingface.backbone import TransformersBackbone
from ccdd.models.huggingface.pretrained import place_of
from ccdd.models.location import CONFIG, Loading, Location
from ccdd.models.model import Model
from ccdd.models.networks import network_with, parameter_count
from ccdd.models.spec import ModelSpec
from ccdd.models.weights import load_strictly, read_tensors, take_under

EXPORT_FORMAT = 5
WEIGHTS, TOKENIZER = "model.safetensors", "tokenizer.json"
PATH = re.compile(r"(~|\.\.?)?/.*|[\w.-]+(/[^/\s]+){2,}")  # what cannot be a hub id
PLACE = "<this folder or its hub id>"
PRIVATE = ("output_dir", "cache_dir", "checkpoint", "logger", "probe", "icl")  # these do not describe the model


def _verify_files(location: Location, folder: str, checksums: Any) -> None:
    require(isinstance(checksums, dict), f"The {CONFIG} of {location.name} has lost its checksums. Export it again.")
    for name in (WEIGHTS, TOKENIZER):
        require(
            file_sha256(path := location.needed(folder + name)) == checksums.get(name),
            f"{path} is cut off, damaged or changed: it does not match its checksum in {CONFIG}.\n"
            "Copy or download it again, or export the model again.",
        )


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
        _verify_files(location, folder, stored.get("sha256"))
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
        + (usage(base, spec.layout, PLACE) if base and merged else "")
    )


def write_export(model: Model, folder: Path, merge: bool = False) -> None:
    """With `merge`, a model on a transformers base becomes a transformers folder, with our files in a subfolder."""
    spec, network, state = model.spec, model.network, model.network.state_dict()
    merged = merge and spec.architecture.base is not None
    (folder / "README.md").write_text(_card(model, merged), encoding="utf-8")
    if merged:
        base, state = write_merged(cast(TransformersBackbone, network), spec, folder)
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
