"""The aggregates' intervals: coverage, width and corrected tails."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.synthetic import POPULATIONS
from benchmarks.validation.aggregates import (
    METHOD_A,
    METHOD_B,
    SOLVED_RETURN,
    measure_coverage,
    sample_scores,
)
from benchmarks.validation.calibration import QUANTILE_FRACTIONS, compute_coverage
from purejaxdqn import InputError, compare
from purejaxdqn.statistics import aggregates, stratified


def test_small_sample_intervals_cover_with_four_seeds():
    coverages, _ = measure_coverage(METHOD_A, METHOD_B, 4, trial_count=200, interval="small-sample")
    assert min(coverages) >= 0.93


def test_interval_approaches_normal_with_many_environments():
    strata = list(np.random.default_rng(0).normal(0.5, 0.15, (200, 4)))
    _, low, high = stratified.estimate_optimality_gap(strata)
    standard_error = np.sqrt(np.var(strata, axis=1, ddof=1).mean() / 800)
    assert 1 <= (high - low) / (2 * 1.96 * standard_error) < 1.15


def test_median_interval_approaches_t_interval_of_middle_environment():
    middle = np.random.default_rng(0).normal(0.5, 0.2, 400)
    _, low, high = stratified.estimate_median([middle - 0.4, middle, middle + 0.4])
    expected = stats.ttest_1samp(middle, 0).confidence_interval()
    assert (low, high) == pytest.approx(expected, abs=0.003)


def test_median_interval_covers_if_most_environments_miss_rare_failure():
    population, rng = POPULATIONS["mild"], np.random.default_rng(0)
    trials = [sample_scores((population,) * 12, 4, rng) for _ in range(60)]
    expected = population(QUANTILE_FRACTIONS).mean() / SOLVED_RETURN
    assert compute_coverage(map(stratified.estimate_median, trials), expected) >= 0.93


def test_equal_scores_allow_for_unobserved_failure():
    scores = {"A": dict.fromkeys("XYZ", [1] * 4)}
    (method,) = compare(scores, normalize=dict.fromkeys("XYZ", (0, 1))).aggregate.methods
    assert method.optimality_gap == pytest.approx((0, 0, stats.beta.isf(0.025, 0.5, 12)), abs=0.002)


@pytest.mark.parametrize("interval", stratified.INTERVAL_METHODS)
def test_band_equals_pointwise_intervals(interval):
    curves = np.random.default_rng(0).random((3, 2, 5))  # environments, steps, seeds
    band = np.array(stratified.estimate_iqm(list(curves), interval))
    assert band[:, 1] == pytest.approx(stratified.estimate_iqm(list(curves[:, 1]), interval))


@pytest.mark.parametrize("interval", stratified.INTERVAL_METHODS)
@pytest.mark.parametrize("pair_count", [1, 105, 4_950])
def test_corrected_tails_match_normal_quantile(interval, pair_count):
    a, b = np.random.default_rng(0).normal(size=(2, 10, 20))
    alpha = 0.05 / pair_count
    _, low, high = stratified.estimate_improvement(list(a), list(b), interval, alpha)
    standard_error = np.sqrt((20 + 20 + 1) / (12 * 20 * 20) / 10)  # of the mean of U / (n m)
    assert high - low == pytest.approx(2 * stats.norm.isf(alpha / 2) * standard_error, rel=0.06)


def test_percentile_intervals_match_scipy_bootstrap():
    a, b = np.random.default_rng(0).random((2, 3, 10))
    scores = {"a": dict(zip("XYZ", a + 0.3, strict=True)), "b": dict(zip("XYZ", b, strict=True))}
    normalize = dict.fromkeys("XYZ", (0, 1))
    aggregate = compare(scores, normalize=normalize, interval="percentile").aggregate
    expected_iqm = aggregates.bootstrap_statistic(aggregates.compute_iqm, list(a + 0.3))
    expected_probability = aggregates.bootstrap_statistic(
        aggregates.compute_improvement_probability, [*(a + 0.3), *b]
    )
    assert aggregate.methods[0].iqm == pytest.approx(expected_iqm)
    assert aggregate.pairs[0].probability == pytest.approx(expected_probability, abs=0.01)


def test_compare_rejects_unknown_interval_method():
    with pytest.raises(InputError, match="must be small-sample or percentile"):
        compare({"a": {"X": [1]}}, interval="bca")
