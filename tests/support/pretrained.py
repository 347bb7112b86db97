"""Tiny random models of real architectures, saved as a hub download would be."""

import torch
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
