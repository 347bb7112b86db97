import pytest
import torch
from scipy import stats

from ccdd.diffusion.noise import _INCREMENT, Noise, _mix


def test_the_hash_is_splitmix64():
    outputs = _mix(torch.arange(1, 4) * _INCREMENT).tolist()
    assert [value % 2**64 for value in outputs] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


@pytest.mark.parametrize("shape", [(20_000, 1), (1, 20_000)])
def test_draws_have_their_distributions_across_rows_and_along_one(shape):
    noise = Noise(torch.arange(shape[0]), (1,))
    assert stats.kstest(noise.uniform("a", shape[1]).flatten(), "uniform").pvalue > 0.001
    assert stats.kstest(noise.normal("a", shape[1]).flatten(), "norm").pvalue > 0.001


def test_names_contexts_and_neighbours_are_independent():
    noise = Noise(torch.arange(200), (1,))
    base = noise.normal("a", 100)
    others = [noise.normal("b", 100), noise.fork(1).normal("a", 100), base.roll(1, 0), base.roll(1, 1)]
    assert torch.stack([base, *others]).flatten(1).corrcoef()[0, 1:].abs().max() < 0.03


def test_a_row_does_not_depend_on_its_batch_or_its_padding():
    whole = Noise(torch.arange(8), (3, "x")).normal("a", 10, 4)
    assert torch.equal(Noise(torch.tensor([5]), (3, "x")).normal("a", 6, 4), whole[5:6, :6])


@pytest.mark.parametrize("count", [1, 2, 7, 16, 512])
def test_each_stratum_gets_one_row(count):
    assert sorted((Noise(torch.arange(count), (9,)).strata("t", count) * count).long().tolist()) == list(range(count))


def test_each_device_gets_the_whole_range_of_times():
    assert (Noise(torch.arange(512), (9,)).strata("t", 512).view(8, 64).mean(1) - 0.5).abs().max() < 0.03
