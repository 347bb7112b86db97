import math

import pytest
import torch
import torch.nn.functional as F

from ccdd import Inputs
from ccdd.backbones import head as heads
from ccdd.diffusion.clean import CleanBatch
from ccdd.diffusion.denoiser import Denoised
from ccdd.diffusion.noise import Noise
from ccdd.methods.jumps import JumpOptions, estimate
from tests.support.models import (
    CHANCES,
    MASK,
    TABLE,
    VOCAB,
    blank,
    frequencies,
    last_step,
    loss_of,
    make_method,
    random_backbone,
    source_batch,
)

UNIT = TABLE / math.sqrt(2)


def calibrated(name="mdit", tokens=None, latents="table", **changes):
    model = random_backbone(name, jumps=latents, **changes)
    tokens = source_batch(64).tokens.flatten() if tokens is None else tokens
    model.head.calibrate(tokens, TABLE[tokens], TABLE if latents == "table" else None)
    return model


def test_the_clock_follows_the_capacity_of_a_binary_channel():
    """Two opposite latents of amplitude 1 carry 0.486 of their bit, and of amplitude 2, 0.913."""
    head = calibrated(tokens=torch.tensor([0, 4] * 50)).head
    found = head.amplitude(1 - torch.tensor([0, 0.486, 0.913]) / 0.995)
    torch.testing.assert_close(found, torch.tensor([0.0, 1.0, 2.0]), atol=0.06, rtol=0)


def test_an_untrained_head_gives_the_posterior_of_a_latent_alone():
    model, t = calibrated(randomise=False), torch.tensor([0.7, 0.2])
    latents = torch.randn(2, 3, 2)
    hidden = model(Inputs(blank(2), latents, torch.ones(2), t)).hidden
    ((_, logits),) = model.head.logits(hidden.flatten(0, 1))
    distances = (latents[:, :, None] - model.head.amplitude(t)[:, None, None, None] * UNIT).square().sum(-1)
    posterior = (-distances / 2).masked_fill(torch.arange(VOCAB) == MASK, -torch.inf).softmax(-1)
    torch.testing.assert_close(logits.softmax(1)[:, :VOCAB], posterior.flatten(0, 1))
    mean, spread = estimate(model.head, Denoised(hidden, latents), Inputs(blank(2), latents, torch.ones(2), t))
    torch.testing.assert_close((mean, spread.sum()), (posterior @ UNIT, torch.tensor(0.0)))


def test_a_contextual_latent_is_estimated_as_a_gaussian_around_its_token():
    head, tokens = calibrated(latents="contextual", randomise=False).head, torch.zeros(20_000, dtype=torch.long)
    clean = TABLE[0] + torch.randn(20_000, 2, generator=torch.Generator().manual_seed(0))
    head.calibrate(tokens, clean)
    assert head.residual == pytest.approx(0.5, rel=0.02)
    head.bias.data[0], t = 50, torch.ones(1)
    head.amplitudes.fill_(2)
    inputs = Inputs(blank(1), torch.tensor([[[3.0, 0.0]]]), t, t)
    mean, spread = estimate(head, Denoised(torch.zeros(1, 1, head.matrix().shape[1]), torch.zeros(1, 1, 2)), inputs)
    # The precisions are 2 for the prior and 4 for the observation y / a.
    torch.testing.assert_close(mean[0, 0], (2 * UNIT[0] + 4 * torch.tensor([1.5, 0])) / 6, atol=0.02, rtol=0)
    assert spread.item() == pytest.approx(6**-0.5, rel=0.02)


def test_the_chunked_divergence_equals_the_plain_one(monkeypatch):
    monkeypatch.setattr(heads, "chunk_rows", lambda *_: 5)
    head = calibrated().head
    hidden, *teachers = torch.randn(3, 12, head.matrix().shape[1])
    shares, weights = torch.rand(2, 12)
    own, first, second = (
        F.linear(x, head.matrix(), head.bias)[:, ~head.banned].log_softmax(1)
        for x in (hidden.requires_grad_(), *teachers)
    )
    target = second.exp().lerp(first.exp(), shares[:, None]).detach()
    plain = F.kl_div(own, target, reduction="none").sum(1) @ weights
    ours = head.mixture_divergence(hidden, torch.stack(teachers), shares, weights)
    gradients = [torch.autograd.grad(loss, [hidden, head.weight, head.bias]) for loss in (ours, plain)]
    torch.testing.assert_close((ours, gradients[0]), (plain, gradients[1]))


def test_rows_get_their_shares_and_only_masks_have_latents():
    clean = source_batch(4000)
    method = make_method(objective=JumpOptions(p_drop=0.2, p_jump=0.3, p_prompt=0.5))
    plan = method.plan(clean._replace(step_rows=4000), Noise(torch.arange(4000), ()))
    gaps = (plan.t - plan.s)[plan.s < plan.t]
    assert len(gaps) == 1200 and (~plan.corrupted.has_latent).float().mean() == pytest.approx(0.2, abs=0.02)
    assert gaps.unique().tolist() == [1 / 16, 1 / 8, 1 / 4, 1 / 2, 1] and plan.s.min() == 0
    assert (plan.corrupted.tokens[plan.present] == MASK).all() and not plan.present[~plan.corrupted.has_latent].any()


def test_spread_rows_have_latents_where_the_first_of_two_or_four_passes_writes():
    tokens, places = torch.full((300, 9), 3), torch.arange(9)
    clean, objective = (
        CleanBatch(tokens, (places > 0).expand(300, 9)),
        JumpOptions(p_drop=0, p_prompt=0, p_blank=1, p_partial=1, p_spread=1),
    )
    present = make_method(objective=objective).plan(clean._replace(step_rows=300), Noise(torch.arange(300), ())).present
    assert {tuple(places[row].tolist()) for row in present} == {(1, 3, 5, 7), (1, 5)}


def test_sharpening_multiplies_the_contexts_logits_and_no_others():
    head = calibrated().head
    hidden, width = torch.randn(2, 3, head.matrix().shape[1]), head.weight.shape[1]
    before, after = (
        F.linear(x, head.matrix(), head.bias) for x in (hidden, head.sharpened(hidden, torch.tensor([1, 3])))
    )
    context = F.linear(hidden[1, :, :width], head.weight)
    torch.testing.assert_close(after, torch.stack([before[0], before[1] + 2 * context]))


def test_only_the_denoising_steps_that_teach_are_sharpened():
    model, t = calibrated(), torch.ones(2)
    inputs = Inputs(blank(2), torch.randn(2, 3, 2), t, t, jump_clock=torch.tensor([0, 15 / 16]))
    plain, sharp = (
        make_method(objective=JumpOptions(p_drop=0.15, sharpen=factor))._two_halves(model, model.head, inputs)[0]
        for factor in (1.0, 2.0)
    )
    assert torch.equal(plain[:, 0], sharp[:, 0]) and not torch.allclose(plain[:, 1], sharp[:, 1])


def test_rows_with_a_latent_are_weighted_by_gamma_cont():
    model, clean, noise = calibrated(), source_batch(32), Noise(torch.arange(32), ())
    totals = [
        loss_of(JumpOptions(p_drop=0, gamma_cont=gamma), model, make_method(), clean, noise, 32).total(96, 96)
        for gamma in (1, 0.4)
    ]
    assert totals[1].item() == pytest.approx(0.4 * totals[0].item(), rel=1e-4)


@pytest.mark.parametrize("latents", ["table", "contextual"])
def test_no_saved_tensor_holds_positions_times_vocabulary(monkeypatch, latents):
    monkeypatch.setattr(heads, "chunk_rows", lambda *_: 16)
    model, tokens = random_backbone("mdit", jumps=latents, vocab_size=4096), torch.randint(3, 4096, (8, 32))
    clean, sizes = CleanBatch(tokens, tokens > 0, None, torch.randn(8, 32, 2)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        loss_of(JumpOptions(p_drop=0.15, p_prompt=0), model, make_method(), clean, Noise(torch.arange(8), ()), 8)
    assert max(sizes) <= model.head.matrix().numel() < tokens.numel() * 4096 / 10


def test_one_jump_draws_whole_texts_in_their_proportions():
    """Independent draws from the true marginals give a whole text 20% of the time."""
    model = calibrated(randomise=False, width=32, depth=1, layers="modern", learned_positions=3)
    objective, clean = JumpOptions(p_drop=0.1, halvings=3), source_batch(128)
    process = make_method(objective=objective)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    for step in range(250):
        optimizer.param_groups[0]["lr"] = 0.01 * min(1, 2 - step / 125)
        loss_of(objective, model, process, clean, Noise(torch.arange(128), (step,)), 128).total(384, 384).backward()
        optimizer.step()
        optimizer.zero_grad()
    jumped = last_step(model, process, blank(2000), steps=1, temperature=0.0)
    assert (jumped.nfe == 1).all() and frequencies(jumped.tokens).sum() > 0.75
    torch.testing.assert_close(frequencies(jumped.tokens), CHANCES, atol=0.12, rtol=0)
    assert frequencies(last_step(model, process, blank(2000), steps=1, guidance=0).tokens).sum() < 0.3
    prompted = last_step(model, process, blank(200).index_fill(1, torch.tensor(0), 3), steps=1, temperature=0.0)
    assert frequencies(prompted.tokens)[2] > 0.9
