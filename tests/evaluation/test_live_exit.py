from collections import deque

import pytest
import torch

from ccdd.diffusion.noise import Noise
from ccdd.evaluation.probing.live import ChunkedDenoiser
from ccdd.sampling.loop import denoise
from ccdd.sampling.settings import Sampler
from tests.support.models import TABLE, blank, make_process, random_backbone, source_batch


@pytest.mark.parametrize("kind", [{"memory": True}, {"jumps": "table"}])
def test_the_survivors_keep_their_own_memory_and_their_jumps(kind):
    model, tokens = random_backbone("mdit", **kind), source_batch(64).tokens.flatten()
    if model.jumps:
        model.head.calibrate(tokens, TABLE[tokens], TABLE)
    sampler, noise = Sampler(4, guidance=1.5, reveal="confidence"), Noise(torch.arange(5), (0,))
    (plain,) = deque(denoise(model, make_process(), blank(5, 8), sampler, noise), maxlen=1)
    stopped = torch.zeros(5, dtype=torch.bool)
    for step in denoise(ChunkedDenoiser(model, 3), make_process(), blank(5, 8), sampler, noise, stopped=stopped):
        stopped[step.number] |= step.number in (0, 2)
    assert step.nfe.tolist() == [2, 8, 6, 8, 8]
    torch.testing.assert_close(step.confidence[~stopped], plain.confidence[~stopped], rtol=1e-4, atol=0)
