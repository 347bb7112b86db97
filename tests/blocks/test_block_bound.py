"""What a block may see, and the bound that follows."""

import itertools

import pytest
import torch

from ccdd import Inputs
from ccdd.data.tokenizers.tokenizer import load_separators
from ccdd.diffusion.clean import CleanBatch
from ccdd.diffusion.noise import Noise
from ccdd.encoders.base import by_blocks
from ccdd.encoders.contextual import ContextualEncoder
from tests.support.blocks import (
    LENGTH,
    SIZE,
    assert_cache_is_exact,
    assert_sees_only_its_past,
    block_model,
    exact_figures,
    outputs,
    random_inputs,
    texts_of,
)
from tests.support.models import SHAPES, make_method, random_backbone, token_nats

NETWORKS = pytest.mark.parametrize(("name", "layers"), list(itertools.product(SHAPES, ("dit", "modern"))))


@NETWORKS
def test_a_block_sees_itself_and_the_clean_tokens_before_it_and_nothing_else(name, layers):
    model, _ = block_model(name, SIZE, layers=layers, self_conditioning=name != "mdlm")
    assert_sees_only_its_past(model)


@NETWORKS
def test_the_cache_gives_what_training_computes(name, layers):
    model, _ = block_model(name, SIZE, layers=layers, learned_positions=LENGTH)
    assert_cache_is_exact(model)


@NETWORKS
def test_one_block_is_the_plain_model_and_padding_changes_nothing(name, layers):
    inputs, plain = random_inputs(), random_backbone(name, layers=layers)
    whole = outputs(block_model(name, LENGTH, layers=layers)[0], inputs)
    assert torch.allclose(whole, outputs(plain, inputs._replace(clean=None)), atol=1e-5)

    model, real = block_model(name, SIZE, layers=layers)[0], torch.arange(LENGTH) < torch.tensor([[7], [LENGTH]])
    short = Inputs(inputs.tokens[:, :7], inputs.latents[:, :7], *inputs[2:4], clean=inputs.clean[:, :7])
    padded = outputs(model, inputs._replace(attention_mask=real))
    assert padded.isfinite().all() and torch.allclose(padded[0, :7], outputs(model, short)[0], atol=1e-5)


@pytest.mark.parametrize("name", ["mdit", "mmdit"])
def test_attending_in_tiles_changes_nothing(name, monkeypatch):
    model, real = block_model(name, SIZE)[0], torch.arange(LENGTH) < torch.tensor([[7], [LENGTH]])
    inputs = random_inputs()._replace(attention_mask=real)
    whole = outputs(model, inputs)
    monkeypatch.setattr("ccdd.backbones.blocks.TILE", SIZE + 1)
    torch.testing.assert_close(outputs(model, inputs), whole)


def estimated(model, process, texts, draws):
    tokens = texts.repeat_interleave(draws, 0)
    noise, quantile = Noise(torch.arange(len(tokens)), ("test",)), (torch.arange(draws).double() + 0.5) / draws
    clean = CleanBatch(tokens, torch.ones_like(tokens, dtype=torch.bool))
    return token_nats(model, process, clean, quantile.repeat(len(texts)), noise).view(-1, draws)


def test_blocks_of_one_token_give_an_exact_autoregressive_likelihood():
    model, process = block_model("mdit", 1, clocks=False, layers="modern")
    texts = texts_of(3)
    nats, (probability, _) = estimated(model, process, texts, draws=2), exact_figures(model, texts)
    assert torch.allclose(nats, -probability.log()[:, None], atol=1e-4)
    assert (-nats[:, 0]).exp().sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("block_length", [2, 3])
def test_the_estimate_is_the_enumerated_bound_which_lies_above_the_likelihood(block_length):
    model, process = block_model("mdlm", block_length, clocks=False, layers="modern")
    texts = texts_of(5)
    probability, bound = exact_figures(model, texts)
    assert probability.sum() == pytest.approx(1, abs=1e-5)
    assert (bound >= -probability.log() - 1e-5).all() and (bound + probability.log()).mean() > 0.01
    nats = estimated(model, process, texts[::200], draws=1000)
    assert ((nats.mean(1) - bound[::200]).abs() < 4 * nats.std(1) / 1000**0.5).all()


def test_one_block_has_the_plain_models_bound():
    texts, plain = texts_of(4)[::100], random_backbone("mdit").requires_grad_(False)
    ours = estimated(block_model("mdit", 4)[0], make_method(block_length=4), texts, draws=1000)
    theirs = estimated(plain, make_method(), texts, draws=1000)
    assert ((ours.mean(1) - theirs.mean(1)).abs() < 4 * ((ours.var(1) + theirs.var(1)) / 1000).sqrt()).all()


def test_a_blocks_contextual_latents_have_not_seen_later_text(roberta):
    tokenizer = load_separators(str(roberta), None).appended
    whole = ContextualEncoder(str(roberta), None, -1, 4, tokenizer)
    tokens = torch.randint(10, 50, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    changed, encoder = tokens.index_fill(1, torch.arange(6, LENGTH), 9), by_blocks(whole, SIZE)
    assert not torch.equal(whole(tokens)[:, :6], whole(changed)[:, :6])
    assert torch.equal(encoder(tokens)[:, :6], encoder(changed)[:, :6])
    real = torch.arange(LENGTH) < torch.tensor([[4], [LENGTH]])
    assert torch.allclose(encoder(tokens, real)[0, :4], encoder(tokens[:, :4])[0], atol=1e-2)
    assert len({whole.key, encoder.key, by_blocks(whole, 4).key}) == 3
