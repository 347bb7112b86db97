"""Writes a tuned model as a folder of transformers."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
import torch
from torch import Tensor, nn

from ccdd.backbones.architecture import Base
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.diffusion import noise
from ccdd.formats import custom_generate
from ccdd.models.huggingface.backbone import TransformersBackbone
from ccdd.models.huggingface.pretrained import quiet, stored_config, weight_hashes
from ccdd.models.location import CONFIG, MERGED, Location
from ccdd.models.spec import ModelSpec
from ccdd.sampling.state import Template

MASK = "<|diffusion_mask|>"
NOT_CAUSAL = "a diffusion model, which cannot write from left to right. Give from_pretrained trust_remote_code=True"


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


def usage(base: Base, layout: str, place: str) -> str:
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
def write_merged(network: TransformersBackbone, spec: ModelSpec, folder: Path) -> tuple[Base, dict[str, Tensor]]:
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
