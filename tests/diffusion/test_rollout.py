from itertools import pairwise

import pytest
import torch

from ccdd.diffusion.clean import CleanBatch
from ccdd.diffusion.noise import Noise
from ccdd.methods.rollout import RolloutOptions
from tests.support.models import MASK, TABLE, blank, last_step, loss_of, make_method, random_backbone

NOISE = Noise(torch.arange(16), (0,))
TOKENS = torch.tensor([0, 1, 3, 4])[torch.randint(4, (16, 12), generator=torch.Generator().manual_seed(0))]
CLEAN = CleanBatch(TOKENS, (torch.arange(12) >= 3).expand(16, -1), None, TABLE[TOKENS])


def watched(model):
    calls = []
    model.register_forward_hook(lambda module, inputs, output: calls.append((*inputs, output)))
    return calls


def test_each_pass_reads_the_last_and_reveals_where_it_was_surest():
    model, objective = random_backbone("mdlm", memory=True), RolloutOptions("constant", p_prompt=0)
    calls = watched(model)
    loss, expected = loss_of(objective, model, make_method(), CLEAN, NOISE, 16).terms["token_loss"].value, 0
    assert calls[0][0].memory is None and torch.equal(calls[0][0].tokens == MASK, CLEAN.scored)
    for (inputs, output), (following, _) in zip(calls, [*calls[1:], (None, None)], strict=True):
        ((_, logits),) = model.head.logits(output.hidden.flatten(0, 1))
        logs, masked = logits.log_softmax(1).view(16, 12, -1), inputs.tokens == MASK
        expected -= logs.gather(2, TOKENS[..., None])[masked].sum() / 3
        if following is not None:
            still, sure = following.tokens == MASK, logs.amax(2)
            assert torch.equal(following.memory, output.memory) and not (still & ~masked).any()
            assert (sure.where(still, -99).amax(1) <= sure.where(masked & ~still, 0).amin(1)).all()
    torch.testing.assert_close(loss, expected)
    assert sum(make_method(objective=objective).head_rows(CLEAN, NOISE)) == sum(
        (i.tokens == MASK).sum() for i, _ in calls
    )


def test_a_row_with_a_prompt_keeps_it_clean_in_every_pass():
    model, objective = random_backbone("mdlm", memory=True), RolloutOptions(p_prompt=0.5)
    calls = watched(model)
    loss_of(objective, model, make_method(), CLEAN, NOISE, 16)
    masks = torch.stack([inputs.tokens == MASK for inputs, _ in calls])
    given = CLEAN.scored & ~masks[0]
    assert 4 <= given.any(1).sum() <= 12 and not (masks & given).any()
    assert make_method(objective=objective).head_rows(CLEAN, NOISE) == masks.sum((0, 2)).tolist()


def test_the_latent_never_holds_the_answer():
    model = random_backbone("mdit")
    calls = watched(model)
    for latents in (CLEAN.latents, -CLEAN.latents):
        loss_of(RolloutOptions(), model, make_method(), CLEAN._replace(latents=latents), NOISE, 16)
    assert all(
        torch.equal(one.latents, other.latents) for (one, _), (other, _) in zip(calls[:3], calls[3:], strict=True)
    )


@pytest.mark.parametrize("guidance", [0, 1, 2])
def test_sampling_hands_each_kind_of_pass_its_own_memory(guidance):
    model = random_backbone("mdit", memory=True)
    calls = watched(model)
    template = blank(3, 6).index_put((torch.arange(3), torch.arange(3)), torch.tensor(0))
    last_step(model, make_method(), template, steps=3, reveal="confidence", guidance=guidance)
    assert len(calls) == 3 and calls[0][0].memory is None
    for (_, output), (following, _) in pairwise(calls):
        assert len(following.memory) == (6 if guidance == 2 else 3) and torch.equal(following.memory, output.memory)


def test_pure_noise_does_not_reach_a_network_with_a_silent_start():
    model = random_backbone("mdit", silent_start=True)
    calls = watched(model)
    for seed in (0, 1):
        loss_of(RolloutOptions(p_drop=0, p_prompt=0), model, make_method(), CLEAN, Noise(torch.arange(16), (seed,)), 16)
    assert torch.equal(calls[0][1].hidden, calls[3][1].hidden)
    later = calls[1][0]
    assert not torch.allclose(model(later._replace(latents=-later.latents)).hidden, calls[1][1].hidden)
