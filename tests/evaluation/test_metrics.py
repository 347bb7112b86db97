import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ccdd.data.store import Batch
from ccdd.data.synthetic import Grids, all_grids
from ccdd.evaluation.quality import Scored, collapse_signs, entropy, proportion, ratio, repetition, summarise
from ccdd.models.likelihood import Likelihoods, NatsPerToken, perplexity_ratio
from ccdd.models.settings import LikelihoodSettings
from ccdd.sampling.canvas import Framing
from tests.support.models import CHANCES, ENTROPY, TEXTS, ExactDenoiser, make_method


def test_nats_per_token_weights_sequences_by_length_and_ignores_empty_ones():
    metric = NatsPerToken()
    metric.update(torch.tensor([2.0, 12.0]), torch.tensor([2, 4]), torch.tensor([5, 9]), torch.tensor([0, 1]))
    metric.update(torch.tensor([torch.nan, 4.0]), torch.tensor([0, 3]), torch.tensor([100, 4]), torch.tensor([2, 3]))
    expected = {"nats": 2, "stderr": math.sqrt(1.5 * (4 + 16 + 4)) / 9, "bits_per_byte": 1 / math.log(2), "tokens": 9}
    assert {name: value.item() for name, value in metric.compute().items()} == pytest.approx(expected)


def test_a_ratio_has_only_the_error_of_the_differences():
    tokens, nats = torch.tensor([2.0, 2, 2, 0]), torch.tensor([1.0, 50, 9, 0])
    found = perplexity_ratio(torch.stack([nats + torch.tensor([0, 2, 4, 0]), tokens]), torch.stack([nats, tokens]))
    assert found == pytest.approx((math.e, math.e / math.sqrt(3)))


def test_the_standard_error_is_the_spread_over_texts_and_seeds():
    process, figures = make_method(name="mdlm"), []
    spec = SimpleNamespace(method=process, is_joint=False, fills_rows=False, framing=Framing())
    for seed in range(150):
        tokens = TEXTS[CHANCES.multinomial(400, True, generator=torch.Generator().manual_seed(seed))]
        likelihoods = Likelihoods(spec, None, LikelihoodSettings(), seed)
        batch = Batch(tokens, tokens >= 0, tokens >= 0, torch.arange(400), torch.ones(400), padded=False)
        likelihoods.update(ExactDenoiser(process), batch)
        figures.append(likelihoods.finish())
    values, errors = (np.array([run[key] for run in figures]) for key in ("ppl_bound", "ppl_bound_stderr"))
    assert errors.mean() == pytest.approx(values.std(), rel=0.15)
    assert values.mean() == pytest.approx(math.exp(ENTROPY / 3), abs=3 * values.std() / 150**0.5)


def test_entropy_and_repetition():
    assert entropy([1, 2, 3, 3]) == pytest.approx(1.5 * math.log(2))
    assert repetition([1, 2, 1, 2, 1, 2, 1, 2]) == pytest.approx(3 / 5)
    assert (entropy([]), repetition([1, 2])) == (0, 0)


def test_intervals():
    assert proportion(8, 10).interval == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert ratio([1, 2, 3]).interval == pytest.approx((2 - 4.3027 / 3**0.5, 2 + 4.3027 / 3**0.5), abs=1e-3)
    random, covered = np.random.default_rng(0), 0
    for _ in range(400):
        lengths = random.integers(1, 50, 60)
        low, high = ratio(random.poisson(3 * lengths), lengths).interval
        covered += low < 3 < high
    assert 0.92 < covered / 400 < 0.98


def grid_samples(texts):
    return [Scored(text, list(map(int, text)), 4, 3.0, 2) for text in texts]


def test_validity_and_coverage_are_counted_for_each_seed():
    grids = all_grids()
    figures = summarise([grid_samples([*grids[:3], "1" * 16]), grid_samples([grids[5]] * 4)], Grids(), judged=True)
    values = {name: figures[name].value for name in ("validity", "coverage", "distinct_1", "gen_ppl", "nfe")}
    assert values == pytest.approx(
        {"validity": 7 / 8, "coverage": 2, "distinct_1": 4 / 64, "gen_ppl": math.exp(1.5), "nfe": 4}
    )


@pytest.mark.parametrize(
    ("pool", "signs"),
    [
        (all_grids(), set()),
        (all_grids()[::9], {"low coverage"}),
        (["1" * 16], {"low entropy", "repetition", "few distinct 3-grams"}),
    ],
)
def test_collapse_is_flagged_and_a_true_sampler_is_not(pool, signs):
    random = np.random.default_rng(0)
    cell, real = (summarise([grid_samples(random.choice(texts, 300))], Grids(), False) for texts in (pool, all_grids()))
    assert set(collapse_signs(cell, real, Grids(), 300, as_many=True)) == signs
