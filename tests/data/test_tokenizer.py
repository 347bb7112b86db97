import io
import subprocess
import sys
from random import Random

import pytest
import tokenizers
import torch
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from ccdd import UserError
from ccdd.data.synthetic import Stories
from ccdd.data.tokenizers.tokenizer import Tokenizer, fit_bpe, fit_chars

MINILM, ROBERTA, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base", "openai-community/gpt2"
LITERALS = "[MASK] <mask> [SEP] </s> <|endoftext|> [PAD]"


@pytest.fixture(scope="module")
def pretrained():
    return {name: Tokenizer.from_pretrained(name) for name in (MINILM, ROBERTA, GPT2)}


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        (MINILM, (30522, 103, 102, 0, 100)),
        (ROBERTA, (50265, 50264, 2, 1, 3)),
        (GPT2, (50258, 50257, 50256, 50256, None)),
    ],
)
def test_pretrained_ids_literals_and_stories(pretrained, name, ids):
    tokenizer = pretrained[name]
    assert (tokenizer.vocab_size, tokenizer.mask_id, tokenizer.eos_id, tokenizer.pad_id, tokenizer.unk_id) == ids
    assert not set(tokenizer.encode(LITERALS)) & set(ids)
    assert tokenizer.decode(tokenizer.encode(LITERALS)).replace(" ", "").lower() == LITERALS.replace(" ", "").lower()
    language, random = Stories(16), Random(0)
    stories = [language.text(random.randrange(language.size)) for _ in range(300)]
    assert {len(encoding) for encoding in tokenizer.encode_batch(stories)} == {128}
    assert language.is_valid(tokenizer.decode(tokenizer.encode(stories[0])))


def test_stored_truncation_and_padding_are_off(pretrained):
    assert [len(encoding) for encoding in pretrained[MINILM].encode_batch(["cat " * 700, "cat"])] == [700, 1]


def test_wordpiece_spacing_and_special_pieces(pretrained):
    tokenizer = pretrained[MINILM]
    cat, ending, stop = tokenizer.encode("cat")[0], tokenizer.encode("unbelievably")[-1], tokenizer.encode(".")[0]
    ids = [ending, 101, cat, 103, ending, stop, 102, cat, 100, 0]
    assert tokenizer.pieces(ids) == ["bly", "", " cat", "", "bly", ".", "\n", "cat", " [UNK]", ""]


def test_offsets_count_characters(pretrained):
    assert pretrained[MINILM].encode_with_offsets("Café is hot")[1] == [(0, 4), (5, 7), (8, 11)]


def test_any_ids_decode_as_the_library_does(pretrained, bytewise):
    random = Random(0)
    for tokenizer in (pretrained[GPT2], bytewise):
        library = tokenizers.Tokenizer.from_str(tokenizer.state()["backend"])
        for _ in range(200):
            ids = [random.randrange(256) for _ in range(20)]
            assert len(tokenizer.pieces(ids)) == 20
            assert tokenizer.decode(ids) == library.decode(ids)
    assert bytewise.decode([-1, 10**9, bytewise.mask_id]) == ""


def test_a_character_appears_with_its_last_byte(bytewise):
    assert bytewise.pieces(bytewise.encode("aé🙂b")) == ["a", "", "é", "", "", "", "🙂", "b"]


@pytest.mark.parametrize("kind", ["wordlevel", "unigram", "bpe"])
def test_special_tokens_inside_the_model_are_never_produced(kind):
    words = ["<unk>", "<m>", "</s>", "<", ">", "m", "/", "s", "a", "<m"]
    vocabulary = {word: number for number, word in enumerate(words)}
    model = {
        "wordlevel": lambda: models.WordLevel(vocabulary, unk_token="<unk>"),
        "unigram": lambda: models.Unigram([(word, -1.0) for word in words], 0),
        "bpe": lambda: models.BPE(vocabulary, [("<", "m"), ("<m", ">")], unk_token="<unk>"),
    }[kind]()
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    assert backend.encode("<m>").ids == [1]
    tokenizer = Tokenizer(backend, kind, mask_id=1, eos_id=2)
    assert tokenizer.encode("a <m> </s>") == ([8, 0, 0] if kind == "wordlevel" else [8, 9, 4, 3, 6, 7, 4])


def test_a_folder_with_the_quirks_of_qwen3(tmp_path):
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    backend.add_tokens(["<think>"])
    backend.post_processor = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=[("<|endoftext|>", 256)])
    saved = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    saved.save_pretrained(tmp_path)
    tokenizer = Tokenizer.from_pretrained(str(tmp_path))
    assert (tokenizer.vocab_size, tokenizer.mask_id, tokenizer.eos_id, tokenizer.pad_id) == (261, 260, 258, 256)
    assert tokenizer.encode("<think>") == [259]
    assert len(tokenizer.encode("<|endoftext|><|im_start|>")) == 25


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(UserError, match="Cannot load the tokenizer"):
        Tokenizer.from_pretrained(str(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(UserError, match="tokenizer"):
        Tokenizer.from_pretrained(str(tmp_path))


def test_state_survives_a_weights_only_checkpoint(pretrained):
    for tokenizer in (pretrained[MINILM], fit_chars(["hello"])):
        file = io.BytesIO()
        torch.save(tokenizer.state(), file)
        copy = Tokenizer.from_state(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert (copy.state(), copy.fingerprint) == (tokenizer.state(), tokenizer.fingerprint)
        assert copy.encode("hello") == tokenizer.encode("hello")


def test_the_fingerprint_follows_ids_and_the_cache_key_follows_rules():
    plain, lowering = (tokenizers.Tokenizer(models.BPE({"a": 0, "A": 1}, [])) for _ in range(2))
    lowering.normalizer = normalizers.Lowercase()
    first, second = Tokenizer(plain, "one"), Tokenizer(lowering, "two")
    assert first.fingerprint == second.fingerprint != fit_chars(["aA"]).fingerprint
    assert first.rules_fingerprint != second.rules_fingerprint


def test_fitted_bpe_is_deterministic_and_lossless():
    texts = [Stories(8).text(7919**5 * number) for number in range(50)]
    tokenizer = fit_bpe(texts, 400)
    assert tokenizer.vocab_size == 400
    assert tokenizer.state() == fit_bpe(texts, 400).state()
    text = f"  naïve\t日本語 🙂\r\n{LITERALS} "
    assert tokenizer.decode(tokenizer.encode(text)) == text
    with pytest.raises(UserError, match="258 or more"):
        fit_bpe(texts, 100)


def test_chars_refuses_an_unseen_character():
    tokenizer = fit_chars(["b a"])
    assert (tokenizer.encode("a b"), tokenizer.vocab_size, tokenizer.decode([1, 0, 2, 4])) == ([1, 0, 2], 5, "a b\n")
    with pytest.raises(UserError, match="no token for 'z'"):
        tokenizer.encode("az")


def test_loading_needs_no_heavy_library():
    code = (
        "import sys, ccdd.data.sources; from ccdd.data.tokenizers.tokenizer import Tokenizer, fit_chars;"
        "Tokenizer.from_state(fit_chars(['a']).state());"
        "assert not {'transformers', 'datasets', 'lightning'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_esms_tokenizer_gives_transformers_ids_and_another_without_a_backend_is_named(tmp_path):
    from transformers import ByT5Tokenizer, EsmTokenizer

    (tmp_path / "vocab.txt").write_text("\n".join(["<cls>", "<pad>", "<eos>", "<unk>", *"AC.", "CAC", "<mask>"]))
    (theirs := EsmTokenizer(tmp_path / "vocab.txt")).save_pretrained(tmp_path / "esm")
    ours = Tokenizer.from_pretrained(str(tmp_path / "esm"))
    for chain in ("ACCACA", "A C.", "AXZ BC"):
        assert ours.encode(chain) == theirs.encode(chain, add_special_tokens=False)
    assert ours.decode(ours.encode("ACCACA")) == "ACCACA" and (ours.eos_id, ours.mask_id) == (2, 8)
    ByT5Tokenizer().save_pretrained(tmp_path / "bytes")
    with pytest.raises(UserError, match="is a ByT5Tokenizer"):
        Tokenizer.from_pretrained(str(tmp_path / "bytes"))
