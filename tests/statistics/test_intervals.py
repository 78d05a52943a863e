"""The interval of a mean: monotonicity, coverage, special cases and printed precision."""

import re

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.synthetic import POPULATIONS, make_synthetic_result
from benchmarks.validation.calibration import CARTPOLE_SCALE, QUANTILE_FRACTIONS, compute_coverage
from purejaxdqn import compare
from purejaxdqn.cli.printing import print_result
from purejaxdqn.statistics.intervals import estimate_trimmed_mean
from purejaxdqn.statistics.scores import estimate_mean_return

RETURNS = st.sampled_from([0, 9, 250, 498, 500])


@given(
    st.lists(st.tuples(RETURNS, RETURNS), min_size=2, max_size=9),
    st.sampled_from(["CartPole-v1", "own:Maze"]),
)
@example([(498, 500), *[(500, 500)] * 5], "CartPole-v1")
def test_bounds_are_monotonic_in_scores(return_pairs, env):
    worse, better = (
        make_synthetic_result(returns, env=env).scores for returns in np.sort(return_pairs).T
    )
    for name in ("mean", "iqm"):
        value_gain, low_gain, high_gain = np.subtract(getattr(better, name), getattr(worse, name))
        assert min(value_gain, low_gain) >= -1e-9
        # Without a known maximum, the upper bound of few seeds also increases with their variance.
        assert high_gain >= -1e-9 or env == "own:Maze"


def test_few_seeds_without_known_limits_use_t_interval():
    scores = [310.0, 270, 350, 295]
    (run,) = compare({"A": {"MyGame": scores}}).runs
    expected = stats.ttest_1samp(scores, 0).confidence_interval()
    assert run.scores.mean[1:] == pytest.approx(tuple(expected))
    assert run.scores.iqm.low < min(scores) < max(scores) < run.scores.iqm.high


@pytest.mark.parametrize(("solved_count", "seed_count"), [(6, 6), (3, 10), (0, 40)])
def test_binary_scores_give_exact_binomial_interval(solved_count, seed_count):
    mean = make_synthetic_result(500.0 * (np.arange(seed_count) < solved_count)).scores.mean
    expected = stats.binomtest(solved_count, seed_count).proportion_ci()
    assert np.divide(mean[1:], 500) == pytest.approx(expected, abs=0.01)


def test_interval_has_nominal_coverage_for_normal_scores():
    trials = np.random.default_rng(0).normal(size=(1_000, 16))
    _, low, high = estimate_trimmed_mean(trials.T)
    assert np.mean((low < 0) & (high > 0)) == pytest.approx(0.95, abs=0.025)


@pytest.mark.parametrize("seed_count", [16, 64])
@pytest.mark.parametrize("population_name", ["reference", "typical"])
def test_interval_covers_skewed_bounded_scores(population_name, seed_count):
    quantile_function = POPULATIONS[population_name]
    samples = quantile_function(np.random.default_rng(0).random((400, seed_count))).T
    population = quantile_function(QUANTILE_FRACTIONS)
    for trim in (0, 0.25):
        with_limits = estimate_trimmed_mean(samples, lowest=0, highest=500, trim=trim)
        without_limits = estimate_trimmed_mean(samples, trim=trim)
        assert (
            compute_coverage(zip(*with_limits, strict=True), stats.trim_mean(population, trim))
            > 0.95
        )
        assert np.all(without_limits.low >= with_limits.low)
    # Bound the width too. Allowing for one unobserved failure adds a multiple of 500 / seed_count.
    _, low, high = estimate_mean_return(samples, CARTPOLE_SCALE)
    normal_width = 2 * 1.96 * population.std() / np.sqrt(seed_count)
    assert np.mean(high - low) < normal_width + 3.7 * 500 / seed_count


def test_printed_precision_matches_interval_width(capsys):
    print_result(make_synthetic_result(np.linspace(0.6, 0.78, 64), env="FrozenLake-misc"))
    stdout = capsys.readouterr().out
    assert re.search(r"mean +0\.690 +\(95% interval 0\.6\d\d to 0\.7\d\d\)", stdout)
    result = make_synthetic_result(np.linspace(100, 100.1, 16), env="own:Maze")
    result.metrics.episode_return[:] = 100
    assert re.search(r"100\.050 \(100\.0\d\d to 100\.0\d\d\)", str(compare(result)))
