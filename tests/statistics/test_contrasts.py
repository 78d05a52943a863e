"""Comparisons of two runs: agreement with SciPy, symmetry, coverage and power."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.synthetic import POPULATIONS
from benchmarks.validation.calibration import (
    CARTPOLE_SCALE,
    compute_bimodal_quantile,
    compute_contrast_coverage,
    compute_rejection_rate,
    measure_familywise_error_rate,
    simulate_contrasts,
)
from purejaxdqn.statistics.contrasts import compute_contrast

SHARED_NOISE, INDEPENDENT_NOISE = np.random.default_rng(0).normal(size=(2, 32))
A = 300 + 50 * SHARED_NOISE
B = 290 + 50 * SHARED_NOISE + 3 * INDEPENDENT_NOISE
RETURNS = st.lists(st.sampled_from([0, 9.35, 499.95, 500]), min_size=1, max_size=9).map(np.array)


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize("pair_count", [1, 10])
def test_difference_without_ties_matches_scipy(paired, pair_count):
    t_test = stats.ttest_rel(A, B) if paired else stats.ttest_ind(A, B, equal_var=False)
    _, low, high = compute_contrast(A, B, CARTPOLE_SCALE, paired, pair_count).difference
    assert (low, high) == pytest.approx(t_test.confidence_interval(1 - 0.05 / pair_count))


def test_pairing_removes_shared_noise_with_unequal_seed_counts():
    shuffled_quantiles = (np.arange(64) * 37 % 64 + 0.5) / 64
    noise = 50 * stats.norm.ppf(shuffled_quantiles)
    a, b = 300 + noise[:60], 290 + noise
    assert compute_contrast(a, b, CARTPOLE_SCALE, paired=True).sign == 1
    assert compute_contrast(b, a, CARTPOLE_SCALE, paired=True).sign == -1
    assert compute_contrast(a, b, CARTPOLE_SCALE, paired=False).sign == 0


def test_improvement_probability_counts_tie_as_half():
    a, b = np.array([500.0, 500, 100]), np.array([500.0, 200])
    assert (
        compute_contrast(a, b, CARTPOLE_SCALE, paired=False).improvement.value == (2 * 1.5 + 0) / 6
    )


@pytest.mark.parametrize(
    ("seed_count", "pair_count", "expected_sign"),
    [(1, 1, 0), (3, 1, 0), (4, 1, 1), (4, 7, 0), (5, 15, 1), (5, 28, 0)],
)
def test_complete_separation_needs_enough_seeds(seed_count, pair_count, expected_sign):
    a, b = A[:seed_count] + 1e4, B[:seed_count]
    contrast = compute_contrast(a, b, CARTPOLE_SCALE, paired=False, pair_count=pair_count)
    assert contrast.sign == expected_sign


@given(RETURNS, RETURNS, st.booleans())
def test_intervals_are_finite_and_antisymmetric(a, b, paired):
    forward = compute_contrast(a, b, CARTPOLE_SCALE, paired)
    backward = compute_contrast(b, a, CARTPOLE_SCALE, paired)
    assert forward.sign == -backward.sign
    assert forward.improvement.value == pytest.approx(1 - backward.improvement.value)
    if forward.difference.low is not None:
        assert -np.inf < forward.difference.low <= forward.difference.value
        assert forward.difference.high == pytest.approx(-backward.difference.low, abs=1e-4)
        assert 0 <= forward.improvement.low < forward.improvement.high <= 1


@pytest.mark.parametrize(
    ("seed_counts", "paired"),
    [((16, 16), True), ((64, 64), False), ((4, 64), False), ((16, 64), True)],
)
def test_false_positive_rate_is_low(seed_counts, paired):
    population = POPULATIONS["typical"]
    assert (
        compute_rejection_rate(simulate_contrasts(population, population, seed_counts, paired, 300))
        < 0.09
    )


@pytest.mark.parametrize(("run_count", "seed_count"), [(4, 4), (5, 4), (6, 5)])
def test_familywise_error_rate_is_low_with_few_bimodal_seeds(run_count, seed_count):
    rate = measure_familywise_error_rate(compute_bimodal_quantile, run_count, seed_count, 300)
    assert rate < 0.07


def test_intervals_cover_with_ties_at_maximum_return():
    a, b = POPULATIONS["mild"], POPULATIONS["typical"]
    trials = simulate_contrasts(a, b, (16, 16), True, 200)
    assert min(compute_contrast_coverage(trials, a, b)) > 0.9


def test_true_difference_is_covered_and_detected():
    a, b = POPULATIONS["typical"], POPULATIONS["harsh"]
    trials = simulate_contrasts(a, b, (64, 64), True, 300)
    assert min(compute_contrast_coverage(trials, a, b)) > 0.9
    assert compute_rejection_rate(trials) > 0.9
