"""Tiny random models of real architectures, saved as a hub download would be."""

import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

TEXT = [f"The {a} {b} near the old {c}, café {i}." for i, (a, b, c) in enumerate(
    (a, b, c) for a in ("cat", "dog", "bird") for b in ("sat", "ran", "slept") for c in ("tree", "mill", "barn")
)]  # fmt: skip


def _byte_level(vocab_size, special):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        TEXT, trainers.BpeTrainer(vocab_size=vocab_size, initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer.add_special_tokens(special)
    return tokenizer


def save_qwen3(folder, seed=0):
    """Qwen3-Embedding's quirks: no BOS, no mask, a pad other than the EOS and appended to every text, no spare row."""
    from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3Model

    backend = _byte_level(300, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    appended = [("<|endoftext|>", backend.token_to_id("<|endoftext|>"))]
    backend.post_processor = processors.TemplateProcessing(single="$A <|endoftext|>", special_tokens=appended)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    shape = {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    torch.manual_seed(seed)
    Qwen3Model(Qwen3Config(vocab_size=len(tokenizer), hidden_size=48, intermediate_size=64, **shape)).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)
    return folder


def save_roberta(folder):
    from transformers import PreTrainedTokenizerFast, RobertaConfig, RobertaModel

    names = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "mask_token": "<mask>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=_byte_level(280, list(names.values())), **names)
    shape = {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 22}
    torch.manual_seed(0)
    config = RobertaConfig(vocab_size=len(tokenizer), hidden_size=16, intermediate_size=32, **shape)
    RobertaModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_gpt2(folder):
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    end = "<|endoftext|>"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=_byte_level(290, [end]), bos_token=end, eos_token=end)
    ends = {"bos_token_id": tokenizer.eos_token_id, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=len(tokenizer), n_positions=32, n_embd=16, n_layer=1, n_head=2, initializer_range=0.3, **ends
    )
    GPT2LMHeadModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


SHAPE = {
    **{"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4},
    **{"max_position_embeddings": 512, "initializer_range": 0.3},
}
CHAT = "{{ bos_token }}{% for m in messages %}{{ m.role }}\n{{ m.content }}<|eot_id|>{% endfor %}"
CHAT += "{% if add_generation_prompt %}assistant\n{% endif %}"


def _chat_tokenizer(folder, adds_start):
    """Its last token is a mask that it does not name as one."""
    from transformers import PreTrainedTokenizerFast

    backend = _byte_level(290, ["<s>", "<|endoftext|>", "<|eot_id|>", "<|mask|>"])
    if adds_start:
        start = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=start)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<|endoftext|>")
    tokenizer.chat_template = CHAT
    tokenizer.save_pretrained(folder)
    return tokenizer


def stock_model(kind, tokenizer):
    """A seeded Llama or Qwen2, with spare rows in its vocabulary."""
    from transformers import AutoConfig, AutoModelForCausalLM

    ids = {"vocab_size": len(tokenizer) + 3, "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, num_key_value_heads=2, **ids, **SHAPE)).eval()


def save_llama(folder):
    stock_model("llama", _chat_tokenizer(folder, adds_start=True)).save_pretrained(folder)
    return folder


def save_llada(folder):
    """The Llama of `stock_model`, under LLaDA's names."""
    tokenizer = _chat_tokenizer(folder, adds_start=False)
    model = stock_model("llama", tokenizer)
    names = {
        **{"embed_tokens": "wte", "model.norm": "model.ln_f", "lm_head": "model.ff_out", "layers.": "blocks."},
        **{"o_proj": "attn_out", "gate_proj": "ff_proj", "down_proj": "ff_out", "self_attn.": "", "mlp.": ""},
        **{"input_layernorm": "attn_norm", "post_attention_layernorm": "ff_norm", "model.": "model.transformer."},
    }
    state = model.state_dict()
    for old, new in names.items():
        state = {key.replace(old, new): value for key, value in state.items()}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    config = {
        **{"model_type": "llada", "auto_map": {"AutoConfig": "configuration_llada.LLaDAConfig"}, "block_type": "llama"},
        **{"d_model": 32, "mlp_hidden_size": 48, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "weight_tying": False},
        **{"max_sequence_length": 512, "rms_norm_eps": 1e-6, "rope_theta": 10000.0},
        **{"embedding_size": len(tokenizer) + 3, "eos_token_id": tokenizer.eos_token_id},
    }
    (folder / "config.json").write_text(json.dumps(config | {"mask_token_id": len(tokenizer) - 1}))
    return folder


def save_dream(folder):
    tokenizer = _chat_tokenizer(folder, adds_start=False)
    stock_model("qwen2", tokenizer).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    own = {"model_type": "Dream", "architectures": ["DreamModel"], "auto_map": {"AutoModel": "modeling.DreamModel"}}
    (folder / "config.json").write_text(json.dumps(config | own | {"mask_token_id": len(tokenizer) - 1}))
    return folder


def save_masked(folder, kind):
    from transformers import AutoConfig, AutoModelForMaskedLM, PreTrainedTokenizerFast

    names = {"cls_token": "[CLS]", "pad_token": "[PAD]", "sep_token": "[SEP]", "mask_token": "[MASK]"}
    backend = _byte_level(280, list(names.values()))
    special = [(token, backend.token_to_id(token)) for token in ("[CLS]", "[SEP]")]
    backend.post_processor = processors.TemplateProcessing(single="[CLS] $A [SEP]", special_tokens=special)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **names)
    tokenizer.save_pretrained(folder)
    ids = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id if kind == "modernbert" else 1}
    ids |= dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], tokenizer.sep_token_id)
    torch.manual_seed(0)
    model = AutoModelForMaskedLM.from_config(AutoConfig.for_model(kind, **ids, **SHAPE))
    model.save_pretrained(folder)
    return folder
