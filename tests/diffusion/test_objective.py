import pytest
import torch
import torch.nn.functional as F

from ccdd import Objective
from ccdd.backbones import head
from ccdd.diffusion.clean import CleanBatch
from ccdd.diffusion.noise import Noise
from tests.support.models import (
    ENTROPY,
    MASK,
    SHAPES,
    VOCAB,
    ExactDenoiser,
    loss_of,
    make_method,
    random_backbone,
    source_batch,
)

NOISE = Noise(torch.arange(16), (0,))


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(head, "chunk_rows", lambda columns, device, least: 5)
    monkeypatch.setattr(head, "SLAB_ELEMENTS", 1)


def watched(model):
    calls = []
    model.register_forward_hook(lambda module, inputs, output: calls.append((*inputs, output)))
    return calls


def dense_logits(model, hidden):
    logits = F.linear(hidden, model.head.weight[:VOCAB], model.head.bias[:VOCAB])
    return logits.masked_fill(torch.arange(VOCAB) == MASK, -torch.inf)


def assert_same_with_gradients(model, ours, dense):
    weights = list(model.parameters())
    gradients = [torch.autograd.grad(loss, weights, retain_graph=True) for loss in (ours, dense)]
    torch.testing.assert_close((ours, gradients[0]), (dense.float(), gradients[1]), rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize(
    ("token_weight", "latent_weight", "lag"),
    [("bound", "inverse_signal", 1), ("bound", "constant", 3), ("linear", "inverse_snr", 1)],
)
def test_the_chunked_loss_is_the_dense_formula(name, token_weight, latent_weight, lag):
    model, clean = random_backbone(name), source_batch(16)
    objective = Objective(
        token_weight, latent_weight, gamma_disc=0.7, gamma_cont=1.3, gamma_balance=0, p_drop=0.3, p_prompt=0
    )
    calls = watched(model)
    ours = loss_of(objective, model, make_method(lag=lag, latent_scale=0.5), clean, NOISE, 16).total(48, 48)

    ((tokens, latents, m, t, *_), output) = calls[0]
    entropies = F.cross_entropy(dense_logits(model, output.hidden).mT, clean.tokens, reduction="none")
    weights = lag * (1 - t) ** (lag - 1) / m if token_weight == "bound" else 2 * (1 - t)
    dense = 0.7 * (weights[:, None] * entropies * (tokens == MASK)).mean()
    if latents is not None:
        kept = latents.flatten(1).any(1)
        weights = {"inverse_signal": 1 / (1 - t), "inverse_snr": t / (1 - t), "constant": 1 + 0 * t}[latent_weight]
        errors = (output.latents - 0.5 * clean.latents).square().mean((1, 2))
        dense = dense + 1.3 * (weights.clamp(max=10) * errors * kept).mean()
        assert 0 < kept.sum() < 16
    assert sorted((t * 16).long().tolist()) == list(range(16))
    assert_same_with_gradients(model, ours, dense)


@pytest.mark.parametrize("noise", ["uniform", "gidd"])
def test_the_mixture_loss_is_the_dense_formula(noise):
    model, clean, process = random_backbone("mdlm"), source_batch(16), make_method(noise)
    calls, objective = watched(model), Objective("bound", p_prompt=0)
    ours = loss_of(objective, model, process, clean, NOISE, 16).total(48, 48)

    ((tokens, _, m, *_), output) = calls[0]
    states, m = torch.arange(VOCAB), m[:, None, None]
    shares = (F.one_hot(clean.tokens, VOCAB), dense_logits(model, output.hidden).softmax(-1))
    true, predicted = (process.tokens.probability(states, share.double(), m).clamp(min=1e-100) for share in shares)
    ratio = (true / predicted).gather(-1, tokens[..., None])
    divergence = (true * (true / predicted).log()).sum(-1, keepdim=True) + ratio - ratio.log() - 1
    dense = (process.tokens.rate(tokens[..., None], m) / true.gather(-1, tokens[..., None]) * divergence).mean()
    assert_same_with_gradients(model, ours, dense)


@pytest.mark.parametrize("noise", ["mask", "gidd"])
def test_the_bound_weight_gives_the_entropy(noise, monkeypatch):
    monkeypatch.undo()
    process, rows = make_method(noise), 40_000
    objective = Objective("bound", p_prompt=0)
    losses = loss_of(
        objective, ExactDenoiser(process), process, source_batch(rows), Noise(torch.arange(rows), (0,)), rows
    )
    assert losses.total(1, 1).item() / rows == pytest.approx(ENTROPY, abs=0.04)


@pytest.mark.parametrize("name", SHAPES)
def test_batch_padding_changes_no_loss_or_gradient(name):
    model, short, objective = (
        random_backbone(name, self_conditioning=name != "mdlm"),
        source_batch(16),
        Objective(p_prompt=0.5),
    )
    real = (torch.arange(6) < 3).expand(16, 6)
    padded = CleanBatch(short.tokens.repeat(1, 2), real, real, short.latents.repeat(1, 2, 1))
    totals = [loss_of(objective, model, make_method(), clean, NOISE, 16).total(48, 48) for clean in (padded, short)]
    assert_same_with_gradients(model, *totals)


def test_self_conditioning_leaves_every_weight_a_gradient_under_autocast():
    model = random_backbone("mdit", self_conditioning=True)
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(Objective(), model, make_method(), source_batch(16), NOISE, 16).total(48, 48)
    loss.backward()
    assert all(weight.grad is not None and weight.grad.any() for weight in model.parameters())


def test_training_meets_prefixes_and_gaps():
    clean, method = (
        CleanBatch(*[torch.ones(4000, 32, dtype=torch.bool)] * 2),
        make_method(objective=Objective(p_prompt=0.5)),
    )
    given = ~method.without_prompts(clean, Noise(torch.arange(4000), (0,))).scored
    switches = (given[:, 1:] != given[:, :-1]).sum(1)
    assert given.any(1).float().mean() == pytest.approx(0.5, abs=0.03)
    assert set(given[given[:, 0] & (switches == 1)].sum(1).tolist()) == set(range(1, 32))
    assert (given[:, 0] & given[:, -1] & (switches == 4)).any()


def test_a_dropped_latent_is_predicted_without_its_time_weight():
    model, clean = random_backbone("mdit"), source_batch(16)
    calls = watched(model)
    without, weighted = (
        loss_of(Objective(p_drop=0.5, gamma_dropped=weight), model, make_method(), clean, NOISE, 16).total(48, 48)
        for weight in (0, 3)
    )
    inputs, output = calls[0]
    dropped = ~inputs.latents.flatten(1).any(1)
    errors = (output.latents - clean.latents).square().mean((1, 2))
    assert 0 < dropped.sum() < 16
    torch.testing.assert_close(weighted - without, 3 * (errors * dropped).mean())
