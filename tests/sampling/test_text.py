"""Prompts, templates and long texts, through the Python interface."""

import pytest
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

import ccdd
from ccdd.data.tokenizers.tokenizer import Tokenizer, fit_bpe, fit_chars
from ccdd.sampling.canvas import Canvas
from tests.support.runs import train


@pytest.fixture(scope="module")
def model(tmp_path_factory, corpus):
    return ccdd.load(train(tmp_path_factory.mktemp("packed"), *corpus))


def test_samples_follow_from_the_seed_and_their_index_alone(model):
    texts = model.generate(num_samples=5, steps=3, guidance=1.5, seed=1)
    assert len(set(texts)) == 5
    assert model.generate(num_samples=3, steps=3, guidance=1.5, seed=1, batch_size=2) == texts[:3]
    assert not set(model.generate(num_samples=5, steps=3, guidance=1.5, seed=2)) & set(texts)


@pytest.mark.parametrize("prompt", ["The cat", "The ", " café", "[MASK]", "a\nb"])
def test_a_prompt_is_kept_word_for_word(model, prompt):
    (canvas,) = model.canvases(1, prompt)
    assert model.spec.tokenizer.decode(canvas.tokens[: canvas.given_end]) == prompt.removesuffix(" ")
    for sample in model.sample([canvas] * 3, model.sampler(), 0, 3):
        assert sample.tokens[: canvas.given_end] == canvas.tokens[: canvas.given_end]
        assert sample.text == prompt + sample.completion and sample.completion


def test_a_template_keeps_its_text_around_gaps_of_the_asked_lengths(model):
    tokenizer = model.spec.tokenizer
    (canvas,) = model.canvases(1, template="The {2} near{1}{{3}}.")
    gap = [tokenizer.mask_id]
    assert canvas.tokens == tokenizer.encode("The") + 2 * gap + tokenizer.encode(" near") + gap + tokenizer.encode(
        "{3}."
    )
    for sample in model.sample([canvas] * 4, model.sampler(), 0, 4):
        kept = [new == old for new, old in zip(sample.tokens, canvas.tokens, strict=True)]
        assert kept == [token != tokenizer.mask_id for token in canvas.tokens]
        assert sample.text.startswith("The ") and " near" in sample.text and sample.text.endswith("{3}.")


def test_a_long_text_continues_the_first_window(model):
    sampler = model.sampler(steps=2, reveal="even")
    short, long = (model.sample(model.canvases(2, "The", length=length), sampler, 0, 2)[1] for length in (10, 37))
    assert (len(short.tokens), len(long.tokens)) == (10, 37)
    assert long.tokens[:10] == short.tokens and model.spec.tokenizer.mask_id not in long.tokens
    assert (short.nfe, long.nfe) == (2, 8)


@pytest.mark.parametrize("asked", [{"prompt": "The "}, {"prompt": "The\n  "}, {"template": "The {1} {1} near {2}"}])
def test_a_space_before_a_gap_is_in_the_tokens_as_it_is_in_the_text(model, asked):
    for sample in model.sample(model.canvases(16, **asked), model.sampler(steps=2), 0, 16):
        assert sample.text.rstrip("\ufffd") == model.spec.tokenizer.decode(sample.tokens).rstrip("\ufffd")


def test_a_last_space_is_a_token_under_chars_and_for_an_outside_model(gpt2):
    chars, outside = fit_chars(["sun shines"]), ccdd.load(gpt2)
    assert Canvas.from_prompt("sun ", chars, "rows").tokens == chars.encode("sun ")
    canvas = Canvas.from_template("sun {2}", chars, 16)
    assert canvas.tokens[:-2] == chars.encode("sun ")
    assert canvas.render(chars.pieces(chars.encode("sun  s"))) == "sun  s"
    assert outside.prompt_canvas("The cat ").tokens == outside.spec.tokenizer.encode("The cat ")


@pytest.mark.parametrize("marked_by", ["first", "always", "normalizer"])
def test_text_after_a_gap_starts_no_new_word(marked_by):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: n for n, symbol in enumerate("▁fish")}, []))
    backend.decoder = decoders.Metaspace()
    if marked_by == "normalizer":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=marked_by)
    tokenizer = Tokenizer(backend, "pieces")
    gap = tokenizer.mask_id
    assert Canvas.from_template("{1}fish", tokenizer, 16).tokens == [gap, 1, 2, 3, 4]
    assert Canvas.from_template("if{1} fish", tokenizer, 16).tokens == [0, 2, 1, gap, 0, 1, 2, 3, 4]


@pytest.mark.parametrize("byte_level", [True, False])
def test_a_character_that_the_length_cuts_is_left_out(byte_level):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer = fit_bpe(["a"], 258) if byte_level else Tokenizer(backend, "pieces")
    ids = tokenizer.encode("a日当\ufffd")
    texts = ["".join(tokenizer.finished_pieces(ids[:count])) for count in range(1, 11)]
    assert texts == [*["a"] * 3, *["a日"] * 3, *["a日当"] * 3, "a日当\ufffd"]


def test_a_lossy_tokenizer_does_not_change_the_given_text():
    tokenizer = Tokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    canvas = Canvas.from_template("Émile's {1} SAT, {1}", tokenizer, 16)
    fills = iter(tokenizer.encode("cat down"))
    tokens = [next(fills) if token == tokenizer.mask_id else token for token in canvas.tokens]
    assert canvas.render(tokenizer.pieces(tokens)) == "Émile's cat SAT, down"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"prompt": "cat " * 16}, "window of 16"),
        ({"prompt": "The cat sat", "length": 2}, "length=2"),
        ({"template": "no gap"}, "no gap"),
        ({"template": "a {99999999999} b"}, "window of 16"),
        ({"steps": 0}, "steps is 0"),
        ({"num_samples": 0}, "num_samples is 0"),
        ({"reveal": "best"}, "Choose from ancestral"),
        ({"temprature": 1}, "no option temprature"),
        ({"time_grid": "cosine", "reveal": "spread"}, "time_grid"),
        ({"prompt": 5}, "prompt must be a text"),
        ({"prompt": 0}, "prompt must be a text"),
        ({"prompt": b"The"}, "prompt must be a text"),
        ({"messages": 5}, "messages must be"),
        ({"template": 3}, "template is int"),
        ({"batch_size": None}, "batch_size is None"),
        ({"seed": None}, "seed is None"),
        ({"length": "8"}, "length is '8'"),
        ({"reveal_options": 5}, "reveal_options is 5"),
    ],
)
def test_bad_requests_are_named(model, options, named):
    with pytest.raises(ccdd.UserError, match=named):
        model.generate(**options)
