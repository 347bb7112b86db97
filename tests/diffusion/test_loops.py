from collections import Counter
from dataclasses import replace

import pytest
import torch

from ccdd import Objective
from ccdd.backbones.base import build_backbone
from ccdd.diffusion.noise import Noise
from ccdd.methods.direct import LoopOptions
from tests.support.models import loss_of, make_method, random_backbone, source_batch


def noise(step):
    return Noise(torch.arange(8), ("train", 1, step))


def test_half_the_steps_start_at_once_and_the_rest_after_any_number_of_loops():
    method = make_method(name="looped", objective=LoopOptions(extra=2))
    counts = Counter(method.first_loops(noise(step)) for step in range(4000))
    assert {loops: count / 4000 for loops, count in counts.items()} == pytest.approx(
        {0: 0.5, 1: 0.25, 2: 0.25}, abs=0.03
    )


@pytest.mark.parametrize("first", [0, 3])
def test_the_loss_is_the_mean_over_models_with_each_of_its_numbers_of_loops(first):
    model, process = random_backbone("mdlm", kind="looped", loops=2), make_method(name="looped")
    objective, clean = LoopOptions(), source_batch(8)._replace(latents=None)
    clean.scored[:, 0] = False
    step = next(
        step for step in range(100) if make_method(name="looped", objective=objective).first_loops(noise(step)) == first
    )
    losses, expected = loss_of(objective, model, process, clean, noise(step), 8), []
    for loops in (first + 1, first + 2):
        fixed = build_backbone(replace(model.architecture, loops=loops))
        fixed.load_state_dict(model.state_dict())
        loss = loss_of(Objective(), fixed, process, clean, noise(step), 8).terms["token_loss"].value
        expected.append((loss, *torch.autograd.grad(loss, fixed.embedding.weight)))
    loss, gradient = (sum(parts) / 2 for parts in zip(*expected, strict=True))
    value = losses.terms["token_loss"].value
    torch.testing.assert_close(value, loss)
    same_gradient = torch.allclose(torch.autograd.grad(value, model.embedding.weight)[0], gradient, atol=1e-4)
    assert same_gradient == (first == 0) and losses.passes == 1 + first / 6
