import pytest
import torch

from ccdd.diffusion.noise import Noise
from ccdd.sampling.loop import denoise
from ccdd.sampling.settings import Sampler
from tests.support.models import MASK, blank, make_process, random_backbone


def revealed(length, **options):
    """The positions that each step reveals."""
    noise, before, steps = Noise(torch.arange(1), ("test",)), set(), []
    for step in denoise(random_backbone("mdlm"), make_process(), blank(1, length), Sampler(**options), noise):
        now = set((step.tokens[0] != MASK).nonzero()[:, 0].tolist())
        steps.append(now - before)
        before = now
    return steps


@pytest.mark.parametrize(
    ("length", "steps", "counts"),
    [(14, 6, [3, 2, 2, 3, 2, 2]), (10, 4, [4, 3, 2, 1]), (21, 2, [14, 7]), (3, 5, [1, 1, 1, 0, 0])],
)
def test_llada_divides_steps_over_blocks_with_the_remainder_first(length, steps, counts):
    found = revealed(length, steps=steps, reveal="llada", block_size=7)
    assert [len(positions) for positions in found] == counts
    blocks = [position // 7 for positions in found for position in sorted(positions)]
    assert blocks == sorted(blocks)


@pytest.mark.parametrize("reveal", ["dream", "dream_confidence", "dream_margin"])
def test_dream_rounds_down_and_its_last_step_reveals_all(reveal):
    # 10 × 0.24975 = 2.5, 8 × 0.3329 = 2.7, 6 × 0.499 = 2.99
    assert [len(positions) for positions in revealed(10, steps=4, reveal=reveal)] == [2, 2, 2, 4]


def test_dreams_random_rule_reveals_the_same_share():
    assert [len(positions) / 2000 for positions in revealed(2000, steps=4, reveal="dream_random")] == pytest.approx(
        [0.25] * 4, abs=0.03
    )
