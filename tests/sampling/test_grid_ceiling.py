"""What a perfect MDLM reaches on grids with reveal=even. No training or tuning can beat it at temperature 1."""

import pytest
import torch
import torch.nn.functional as F

from ccdd.data.synthetic import all_grids
from ccdd.diffusion.denoiser import Denoised
from tests.support.models import VOCAB, ExactDenoiser, blank, last_step, make_method

GRIDS = torch.tensor([0, 0, 1, 3, 4])[torch.tensor([list(map(int, grid)) for grid in all_grids()])]
CELLS = F.one_hot(GRIDS, VOCAB).flatten(1).float()


def agreement(tokens):
    return F.one_hot(tokens, VOCAB).flatten(1).float() @ CELLS.T


class PerfectMDLM(ExactDenoiser):
    def __call__(self, inputs):
        tokens = inputs.tokens
        matches = agreement(tokens)
        counts = (matches == matches.amax(1, keepdim=True)).float() @ CELLS
        return Denoised(counts.view(-1, 16, VOCAB).clamp(min=1e-30).log())


@pytest.mark.parametrize(("steps", "valid"), [(4, 0.20), (8, 0.59), (16, 1.0)])
def test_the_ceiling(steps, valid):
    tokens = last_step(PerfectMDLM(make_method()), make_method(), blank(10_000, 16), steps=steps, reveal="even").tokens
    assert (agreement(tokens).amax(1) == 16).float().mean().item() == pytest.approx(valid, abs=0.01)
