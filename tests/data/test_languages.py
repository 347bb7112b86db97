from random import Random

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from ccdd import Record
from ccdd.data import packing
from ccdd.data.packing import Packer, encode, groups, passages
from ccdd.data.tokenizers.tokenizer import Tokenizer, fit_bpe
from tests.support import runs

HAN = "".join(Random(0).choices([*"天地玄黄宇宙洪荒日月盈昃", "辰宿列张", "，", "。", "2024", "😀"], k=3000))


@pytest.mark.parametrize("word", ["किताब", "தமிழ்", "ภาษาที่", "كِتَابٌ", "می\u200cروم", "book"])
def test_a_frequent_word_becomes_one_token(word):
    tokenizer = fit_bpe([word] * 5, 400)
    assert len(tokenizer.encode(word)) == 1
    assert tokenizer.decode(tokenizer.encode(f"{word}, {word}\u0301!")) == f"{word}, {word}\u0301!"


def test_text_without_combining_marks_splits_as_for_gpt2():
    text = "".join(Random(0).choices([*"ab é天1²'!\n\t\xa0❤", "'s", "'ll", "'re", "  "], k=5000))
    ours = tokenizers.Tokenizer.from_str(fit_bpe(["a"], 258).state()["backend"]).pre_tokenizer
    assert ours.pre_tokenize_str(text) == pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str(text)


def test_fitting_takes_only_so_much_text_without_spaces(monkeypatch):
    monkeypatch.setattr("ccdd.data.tokenizers.tokenizer.UNSPACED_BYTES", 12)
    tokenizer = fit_bpe(["天地", "天地", "玄黄", "玄黄", "with spaces", "with spaces"], 400)
    assert [len(tokenizer.encode(word)) for word in ("天地", "玄黄", " spaces")] == [1, 6, 1]


def fitted(kind):
    if kind == "bpe":
        return fit_bpe([HAN[:2000], "a" * 8, "a" * 8], 330)
    if kind == "wordpiece":
        backend = tokenizers.Tokenizer(models.WordPiece(unk_token="?"))
        backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(vocab_size=60, special_tokens=["?"], show_progress=False)
    else:  # as SentencePiece does, it puts a space before whatever it is given
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.BpeTrainer(vocab_size=60, show_progress=False)
    backend.train_from_iterator([HAN, "ab1"], trainer)
    return Tokenizer(backend, kind)


def packed(record, tokenizer, seq_len=7):
    packer = Packer("packed" if record.prompt is None else "pairs", tokenizer, seq_len)
    parts = groups(passages([record], tokenizer))
    rows = [row for group in parts for item in encode(group, tokenizer) for row in packer.add(item)]
    return [*rows, *packer.finish()], packer.documents, packer.unknown


@pytest.mark.parametrize("kind", ["bpe", "wordpiece", "metaspace"])
def test_a_long_record_without_spaces_is_encoded_in_windows_to_the_same_rows(kind, monkeypatch):
    tokenizer = fitted(kind)
    texts = [HAN * 2, "天地" * 3000, f"{HAN} a {HAN}", "b" + "a" * 6001 + HAN, "1" * 3001 + HAN]
    expected = [packed(Record(text), tokenizer) for text in texts]
    pair = packed(Record(HAN, HAN), tokenizer, 30_000)
    monkeypatch.setattr(packing, "PASSAGE_CHARACTERS", 1024)
    assert [packed(Record(text), tokenizer) for text in texts] == expected

    sizes, encode_batch = [], tokenizer.encode_batch
    monkeypatch.setattr(tokenizer, "encode_batch", lambda texts: sizes.extend(map(len, texts)) or encode_batch(texts))
    for text in texts[:2]:
        packed(Record(text), tokenizer)
    assert packed(Record(HAN, HAN), tokenizer, 30_000) == pair
    assert max(sizes) <= 2048  # the tokenizer's memory follows what it is given at once


def test_unknown_tokens_are_announced_before_training_and_with_the_bound(tmp_path, write, capsys):
    from transformers import PreTrainedTokenizerFast

    backend = tokenizers.Tokenizer(models.WordLevel({"?": 0, "हम": 1, "हैं": 2}, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="?").save_pretrained(tmp_path / "words")
    data = ["data=text", "data.train=" + write("a.txt", "हम खुश हैं\n" * 25), "data.holdout=5"]
    run = runs.train(tmp_path / "run", *data, "model=mdlm", "max_steps=1", f"tokenizer.name={tmp_path / 'words'}")
    before_training = capsys.readouterr().err.partition("Training mdlm")[0]
    assert "20 of the 80 tokens (25%) in the train split" in before_training
    assert "tokenizer.name=bpe" in before_training
    runs.evaluate(run, tmp_path / "scores", "task=perplexity")
    warning = capsys.readouterr().err
    assert "5 of the 20 tokens (25%)" in warning
    assert "there is no bits_per_byte" in warning
