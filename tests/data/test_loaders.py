import threading
from collections import Counter
from itertools import count, islice

import numpy as np
import pytest
import torch

from ccdd import UserError
from ccdd.data.loaders import EvaluationBatches, prefetched, rank_slots, shuffled, training_batches
from ccdd.data.prepare import prepare
from ccdd.data.sources.build import make_source


@pytest.fixture
def split(write, bytewise, cache):
    """Eleven different rows, the last of them padded."""
    path = write("a.txt", "".join(letter * 4 for letter in "abcdefghij") + "k")
    return prepare(make_source({"kind": "text", "valid": path}), "valid", bytewise, 4, cache)


@pytest.mark.parametrize("size", [1, 2, 5, 16, 17, 1000])
def test_each_epoch_is_a_permutation(size):
    epochs = shuffled(0, 3 * size, size, seed=0).reshape(3, size)
    assert (np.sort(epochs) == np.arange(size)).all()
    assert (shuffled(size + 1, size, size, seed=0) == epochs.ravel()[size + 1 : 2 * size + 1]).all()
    if size > 5:
        assert len({*map(tuple, epochs), tuple(shuffled(0, size, size, seed=1))}) == 4


def test_the_order_is_unbiased_and_reaches_any_step():
    counts = Counter(map(tuple, shuffled(0, 4 * 4800, 4, seed=0).reshape(-1, 4).tolist()))
    assert len(counts) == 24
    assert sum((seen - 200) ** 2 / 200 for seen in counts.values()) < 50  # χ² with 23 degrees of freedom
    far = shuffled(10**15, 2000, 10**12, seed=0) / 10**12
    assert far.mean() == pytest.approx(0.5, abs=0.03)
    assert abs(np.corrcoef(far[1:], far[:-1])[0, 1]) < 0.08


@pytest.mark.parametrize(("batch_size", "world_size"), [(5, 2), (7, 3), (30, 4), (3000, 2)])
def test_a_step_depends_on_neither_the_ranks_nor_the_start(split, batch_size, world_size):
    latents = [np.asarray(split.tokens[..., None], dtype=np.float16).__getitem__]
    whole = list(islice(training_batches(split, batch_size, 3), 6))
    ranks = [training_batches(split, batch_size, 3, 2, rank, world_size, latents) for rank in range(world_size)]
    for step, expected in enumerate(whole[2:], 2):
        parts = [next(batches) for batches in ranks]
        assert torch.equal(torch.cat([part.tokens for part in parts]), expected.tokens)
        slots = np.array_split(np.arange(batch_size), world_size)
        for part, own in zip(parts, slots, strict=True):
            assert part.index.tolist() == own.tolist()
            assert (part.step, part.step_scored, part.step_real) == (step, expected.scored.sum(), expected.real.sum())
            assert torch.equal(part.latents[..., 0].long(), part.tokens)
    seen = torch.cat([batch.tokens[:, 0] for batch in whole])[:22].reshape(2, 11)
    assert (seen.sort().values.numpy() == np.sort(split.tokens[:, 0])).all()


def test_prompts_count_as_real_but_not_scored(write, bytewise, cache):
    settings = {"valid": write("a.csv", "q,a\nab,c\nd,e\n"), "prompt_column": "q", "response_column": "a"}
    pairs = prepare(make_source({"kind": "text", **settings}), "valid", bytewise, 6, cache)
    batch = next(training_batches(pairs, 2, 0, world_size=2))
    assert (batch.step_scored, batch.step_real) == (7, 12)


def test_fewer_rows_than_ranks_is_refused():
    with pytest.raises(UserError, match="Raise batch_size"):
        rank_slots(2, 0, 3)


@pytest.mark.parametrize(("batch_size", "limit", "world_size"), [(4, None, 1), (4, None, 2), (2, 5, 4), (3, 99, 3)])
def test_evaluation_scores_each_row_once(split, batch_size, limit, world_size):
    ranks = [EvaluationBatches(split, batch_size, limit, rank, world_size) for rank in range(world_size)]
    assert {len(list(batches)) for batches in ranks} == {len(ranks[0])}
    batches = [batch for own in ranks for batch in own]
    rows = min(limit or 11, 11)
    assert sorted(row for batch in batches for row in batch.index[batch.scored.any(1)].tolist()) == list(range(rows))
    assert sum(batch.scored.sum() for batch in batches) == min(4 * rows, 42)
    assert sum(batch.text_bytes.sum() for batch in batches) == min(4 * rows, 42)


def test_prefetching_keeps_order_passes_errors_on_and_stops():
    def failing():
        yield from range(5)
        raise UserError("bad shard")

    batches = prefetched(failing(), torch.device("cpu"))
    assert list(islice(batches, 5)) == [0, 1, 2, 3, 4]
    with pytest.raises(UserError, match="bad shard"):
        next(batches)
    before = set(threading.enumerate())
    endless = prefetched((number for number in count()), torch.device("cpu"))
    next(endless)
    endless.close()
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
    assert set(threading.enumerate()) <= before


@pytest.mark.gpu
def test_batches_for_cuda_are_pinned(split):
    assert next(prefetched(training_batches(split, 2, 0), torch.device("cuda", 0))).tokens.is_pinned()
