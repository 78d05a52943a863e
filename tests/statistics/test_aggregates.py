"""Statistics over environments, against exact values and SciPy."""

import numpy as np
import pytest
from scipy import stats

from purejaxdqn.statistics import aggregates, stratified
from purejaxdqn.statistics.aggregates import bootstrap_statistic, compute_iqm, compute_mean


@pytest.mark.parametrize("seed_count", [1, 3, 5, 8])
def test_iqm_equals_trimmed_mean_for_equal_seed_counts(seed_count):
    strata = np.random.default_rng(seed_count).normal(size=(3, seed_count))
    assert compute_iqm(*strata) == pytest.approx(stats.trim_mean(strata, 0.25, axis=None))


def test_environment_weight_is_independent_of_seed_count():
    strata = [np.zeros(2), np.full(98, 2.0)]
    assert compute_iqm(*strata) == pytest.approx(1)
    assert aggregates.compute_optimality_gap(*strata) == 0.5
    profile = stratified.estimate_profile(strata, np.array([-1, 0, 1, 2]), stratified.PERCENTILE)
    assert profile.value.tolist() == [1, 0.5, 0.5, 0]


@pytest.mark.parametrize("interval", stratified.INTERVAL_METHODS)
def test_median_and_mean_are_over_environment_means(interval):
    strata = [np.array([0, 0, 3]), np.array([0, 4]), np.array([0, 0, 0, 36])]  # means 1, 2 and 9
    assert stratified.estimate_median(strata, interval).value == 2
    assert stratified.estimate_mean(strata, interval).value == 4
    assert stratified.estimate_median([*strata, np.ones(1)], interval) == (1.5, None, None)


def test_improvement_probability_counts_tie_as_half():
    a = [np.array([1, 2]), np.array([5])]
    b = [np.array([2, 3]), np.array([0, 1, 9])]
    assert aggregates.compute_improvement_probability(*a, *b) == pytest.approx(
        (0.5 / 4 + 2 / 3) / 2
    )


def test_bootstrap_resamples_within_strata():
    assert bootstrap_statistic(compute_mean, [np.zeros(5), np.full(5, 10.0)]) == (5, 5, 5)
    noise = np.random.default_rng(0).normal(size=(2, 200))
    _, low, high = bootstrap_statistic(compute_mean, [noise[0], noise[1] + 10])
    assert high - low == pytest.approx(2 * 1.96 / 400**0.5, rel=0.1)


def test_bootstrap_has_no_interval_if_any_stratum_has_one_seed():
    assert bootstrap_statistic(compute_mean, [np.ones(1), np.ones(4)]).low is None
