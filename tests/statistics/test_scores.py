"""The statistics of one run's returns."""

import numpy as np
import pytest

from purejaxdqn.statistics.scores import (
    Scale,
    compute_scores,
    explain_wide_interval,
    forward_fill_returns,
    select_best_seed,
)

SCALE = Scale(solved=475, worst=0, lowest=0, highest=500)


def test_scores_include_diverged_seed():
    scores = compute_scores(np.array([500, 100, np.nan, 475, 474, 500, 300, 500]), SCALE)
    assert scores.mean.value == 2849 / 8
    assert scores.iqm.value == (300 + 474 + 475 + 500) / 4
    assert (scores.solved, scores.worst_seed, scores.diverged) == (4, 2, [2])
    assert scores.solved_share == pytest.approx((0.5, 0.157, 0.843), abs=1e-3)
    assert 0 < scores.mean.low < scores.mean.value < scores.mean.high < 500


def test_best_seed_excludes_diverged_and_breaks_tie_by_training_return():
    training_returns = np.array([[500], [10], [11]])
    assert select_best_seed(np.array([np.nan, 9, 8]), training_returns) == 1
    assert select_best_seed(np.array([np.nan, 9, 9]), training_returns) == 2


def test_one_seed_has_no_interval():
    assert compute_scores(np.array([7.0]), SCALE).mean == (7, None, None)


def test_equal_scores_have_interval_toward_limit():
    few = compute_scores(np.full(5, 500.0), SCALE)
    many = compute_scores(np.full(64, 500.0), SCALE)
    assert 0 < few.mean.low < many.mean.low < many.mean.value == many.mean.high == 500
    assert few.iqm.low < 500
    assert many.iqm == (500, 500, 500)
    mountain_car = Scale(solved=-110, worst=-200, lowest=-200, highest=0)
    mean = compute_scores(np.full(16, -200.0), mountain_car).mean
    assert mean.low == mean.value == -200 < mean.high < -110


def test_solved_is_none_without_threshold():
    scores = compute_scores(np.array([-3.0, np.nan, -1]), Scale(solved=None, worst=-8))
    assert (scores.solved, scores.solved_share, scores.mean.value) == (None, None, -4)


@pytest.mark.parametrize(
    ("returns", "scale", "outcome"),
    [
        ([500, 495, 448, 500], SCALE, "near the minimum return, 0"),
        ([9, 10, 12, np.nan], SCALE, "near the maximum return, 500"),
        ([200, 210, 220, 230], Scale(None, -300, -300), "near the lowest known return, -300"),
        ([200, 230], Scale(None, 200, 200), "far from these"),
    ],
)
def test_wide_interval_is_explained(returns, scale, outcome):
    returns = np.array(returns, float)
    assert explain_wide_interval(returns, compute_scores(returns, scale).mean, scale) == (
        f"The interval is wide because {len(returns)} seeds cannot rule out that some seeds score "
        f"{outcome}; more seeds narrow it"
    )


@pytest.mark.parametrize("returns", [[500], [20, 200, 350, 500], np.linspace(400, 500, 64)])
def test_interval_near_observed_returns_is_not_explained(returns):
    returns = np.array(returns, float)
    assert explain_wide_interval(returns, compute_scores(returns, SCALE).mean, SCALE) is None


def test_forward_fill_keeps_latest_return_and_imputes_diverged():
    returns = np.array([[np.nan, 5, np.nan, 9], [3, np.nan, np.nan, np.nan]])
    diverged = np.array([[0, 0, 0, 0], [0, 0, 1, 1]], bool)
    expected = [[np.nan, 5, 5, 9], [3, 3, 0, 0]]
    np.testing.assert_array_equal(forward_fill_returns(returns, diverged, SCALE), expected)
