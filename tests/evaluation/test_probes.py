import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ccdd.evaluation.probing import combined, probes
from ccdd.evaluation.probing.features import scaled_steps
from ccdd.evaluation.probing.live import calibrated_threshold
from ccdd.evaluation.probing.probes import Folds, Grid, Prober, best_of_seeds, fit_linear, shortage, simulate

PROBER = Prober(components=4, jobs=1)


def noise(*shape, seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=shape), random.random(shape[-2]) < 0.4


def test_a_planted_signal_is_found_at_its_step_layer_and_region():
    stream, labels = noise(2, 2, 2, 200, 4)
    stream[1, 1, 0, :, 3] += 2 * labels  # an AUC of Φ(√2) = 0.92
    found = Grid.fit(stream, labels, PROBER, 3, 0).summary((0, 7))
    assert (found["by_step"]["7"]["layer"], found["by_step"]["7"]["region"]) == (1, 0)
    assert found["auc_nested"] == pytest.approx(0.92, abs=0.04)
    assert [found["by_step"]["0"]["auc_nested"], found["auc_shuffled"]] == pytest.approx([0.5, 0.5], abs=0.1)


def test_on_noise_the_best_cell_flatters_and_the_nested_figure_does_not():
    found = [Grid.fit(*noise(1, 10, 1, 60, 2, seed=seed), PROBER, 0, 0).summary((0,)) for seed in range(5)]
    assert np.mean([figures["auc_nested"] for figures in found]) == pytest.approx(0.5, abs=0.06)
    assert np.mean([figures["auc_best"] for figures in found]) > 0.58


def test_a_cell_is_the_papers_pipeline_and_folds_into_one_affine_map():
    features, labels = noise(90, 7)
    features = features * np.arange(1, 8) + 5 + labels[:, None]
    pipeline = make_pipeline(StandardScaler(), PCA(4), LogisticRegression(C=1.0, max_iter=1000))
    expected = cross_val_score(
        pipeline, features, labels, scoring="roc_auc", cv=StratifiedKFold(5, shuffle=True, random_state=42)
    )
    assert PROBER.score([features], Folds.stratified(labels)).outer[0, 0] == pytest.approx(expected)
    weights, bias = fit_linear(features, labels, 4)
    assert features @ weights + bias == pytest.approx(pipeline.fit(features, labels).decision_function(features))
    assert PROBER.score([np.ones((90, 3))], Folds.stratified(labels)).mean_auc() == [0.5]


def test_too_few_examples_or_one_class_get_a_reason():
    assert "0 wrong" in shortage(np.ones(100, bool))
    assert "14 answers are right" in shortage(np.arange(100) < 14)
    assert shortage(np.arange(30) < 15) is None


def test_matching_removes_a_signal_that_is_only_length():
    random = np.random.default_rng(0)
    lengths = random.integers(1, 11, 900)
    labels, stream = (
        random.random(900) < lengths / 11,
        (lengths + 0.1 * random.normal(size=900)).reshape(1, 1, 1, 900, 1),
    )
    found = probes.text_controls(
        Grid.fit(stream, labels, PROBER, 0, 0), [{"characters": n} for n in lengths], np.ones(900), 0
    )
    assert (
        found["output_length"]["auc"] > 0.99
        and min(found["shallow"]["auc_best"], found["prompt_length_matched"]["auc"]) > 0.75
    )
    assert found["length_matched"]["auc"] == pytest.approx(0.5, abs=0.07)


def test_averaging_regions_loses_a_signal_that_lies_in_their_difference():
    stream, labels = noise(1, 1, 4, 300, 1)
    stream[0, 0, :, :, 0] += np.array([[1], [1], [-1], [-1]]) * labels
    found = [figures["auc"] for figures in probes.region_ablation(Grid.fit(stream, labels, PROBER, 0, 0)).values()]
    assert found == pytest.approx([0.5, 0.92, 0.92], abs=0.08)


def test_the_simulation_on_a_case_worked_by_hand():
    chances = np.array([[0.1, 0.5, 0.9, 0.6], [0.1, 0.1, 0.1, 0.6], [0.1, 0.1, 0.9, 0.4]])  # steps 0, 4 and 9 of 10
    found = simulate(np.log(chances / (1 - chances)), np.array([False, False, True, True]), (0, 4, 9), 10, 0.8)
    assert found == pytest.approx(
        {
            "saved_on_failures": 1.9 / 4,
            "saved_on_any_exit": 2.3 / 4,
            "skipped": 0.75,
            "correct_lost": 0.5,
            "accuracy": 0.75,
        }
    )
    found = best_of_seeds(np.array([[1.0, 0.0], [0.0, 1.0]]), np.array([[True, False], [False, False]]))
    assert (found["accuracy_picked"], found["accuracy_mean"], found["accuracy_oracle"]) == (0.5, 0.25, 0.5)


def test_a_calibrated_threshold_loses_the_share_that_it_promises():
    draws = np.random.default_rng(0).random((4000, 40))
    assert np.mean([row[0] < calibrated_threshold(row[1:], 0.1) for row in draws]) == pytest.approx(0.1, abs=0.015)
    assert calibrated_threshold(draws[0, :5], 0.1) == 0


def test_states_add_to_confidence_only_what_it_lacks():
    pooled, labels = noise(2, 2, 3, 600, 1)
    signals = np.random.default_rng(1).normal(size=(2, 1, 1, 600, 2))
    signals[0, 0, 0, :, 0] += labels  # an AUC of Φ(1/√2) = 0.76, which the second step remembers
    pooled[0, 1, 0, :, 0] = signals[0, 0, 0, :, 0]  # nothing new
    pooled[1, 1, 2, :, 0] += np.sqrt(3) * labels  # with the signal, Φ(√2) = 0.92
    folds = Folds.stratified(labels)
    both = combined.fit_both(combined.Readings(signals, pooled), folds, PROBER)
    found = combined.summary(*both, (0, 7), 0)
    early, late = found["by_step"].values()
    assert [early["auc_confidence"], late["auc_confidence"]] == pytest.approx([0.76, 0.76], abs=0.04)
    assert early["auc_gain"] == pytest.approx(0, abs=0.01) and late["auc_gain_ci"][0] > 0.1
    assert found["auc_combined"] == late["auc_combined"] == pytest.approx(0.92, abs=0.03) and late["layers"] == [1] * 5


def test_the_paired_interval_is_as_wide_as_the_gains_of_fresh_samples(monkeypatch):
    monkeypatch.setattr(combined, "RESAMPLES", 200)

    def figures(seed):
        (shared, own), labels = noise(2, 200, 1, seed=seed)
        first, second = shared[:, 0] + labels, shared[:, 0] + 0.5 * own[:, 0] + 1.5 * labels
        return combined.paired_aucs(first, second, Folds.stratified(labels), seed)

    found = [figures(seed) for seed in range(40)]
    width = np.mean([np.diff(one["auc_gain_ci"]) for one in found])
    assert width == pytest.approx(2 * 1.96 * np.std([one["auc_gain"] for one in found]), rel=0.25)
    assert width < 0.7 * np.mean([np.diff(one["auc_confidence_ci"]) for one in found])


def test_the_papers_steps_scale():
    assert [scaled_steps(total) for total in (128, 16, 1)] == [[0, 1, 4, 16, 32, 64, 127], [0, 1, 2, 4, 8, 15], [0]]
