"""The figure of one run."""

import numpy as np
import pytest
from matplotlib.collections import LineCollection, PolyCollection

from benchmarks.synthetic import make_synthetic_result
from purejaxdqn.plotting.learning_curve import plot_learning_curve, render_learning_curve


def make_result(returns, **settings):
    return make_synthetic_result(
        returns, total_steps=12_000, log_every=2_000, eval_every=6_000, **settings
    )


def find_collections(axes, collection_type):
    return [artist for artist in axes.collections if isinstance(artist, collection_type)]


def test_few_seeds_have_individual_lines_and_no_bands():
    result = make_result([500, 495, 448, 500])
    return_axes, final_axes, _, _ = plot_learning_curve(result).axes
    assert not find_collections(return_axes, PolyCollection)
    training_lines, greedy_lines = find_collections(return_axes, LineCollection)
    training_returns = [line[1:, 1] for line in training_lines.get_segments()]
    np.testing.assert_array_equal(training_returns, result.metrics.episode_return)
    assert [line[-1, 1] for line in greedy_lines.get_segments()] == [500, 495, 448, 500]
    (interval,) = final_axes.patches
    assert tuple(interval.get_bbox().intervaly) == pytest.approx(result.scores.mean[1:])


def test_many_seeds_have_bands_that_end_at_interval_of_final_mean():
    result = make_result(np.linspace(400, 500, 16))
    _, greedy_band = find_collections(plot_learning_curve(result).axes[0], PolyCollection)
    vertices = greedy_band.get_paths()[0].vertices
    bounds = vertices[vertices[:, 0] == result.env_steps, 1]
    assert (bounds.min(), bounds.max()) == pytest.approx(result.scores.mean[1:])


def test_wide_interval_does_not_expand_return_axis():
    result = make_result([10, 30], env="own:Maze")
    assert result.scores.mean.high > 100
    assert 30 < plot_learning_curve(result).axes[0].get_ylim()[1] < 35


def test_panels_show_median_loss_of_finite_seeds_and_epsilon():
    result = make_result([500, 400, 300, np.nan])
    result.metrics.loss[:3] = [[1], [2], [1e6]]
    result.metrics.loss[:, 0] = np.nan  # before the first update
    result.metrics.loss[3, 1:3] = 4  # before this seed diverges
    result.metrics.epsilon[:] = np.linspace(1, 0.5, 6)
    _, _, loss_axes, epsilon_axes = plot_learning_curve(result).axes
    assert loss_axes.lines[0].get_xdata()[0] == 4_000
    assert loss_axes.lines[0].get_ydata().tolist() == [3, 3, 2, 2, 2]
    assert loss_axes.get_yscale() == "log"
    np.testing.assert_array_equal(epsilon_axes.lines[0].get_ydata(), result.metrics.epsilon[0])


def test_negative_loss_has_linear_axis():
    result = make_result([500])
    result.metrics.loss[:] = [100, 10, 1, 0.1, 0, -1]
    assert plot_learning_curve(result).axes[2].get_yscale() == "linear"


@pytest.mark.parametrize(
    ("returns", "reason"), [([9, 10], "no updates"), ([np.nan, np.nan], "every seed diverged")]
)
def test_unmeasured_panels_state_reason(returns, reason):
    result = make_result(returns)
    result.metrics.loss[:] = np.nan
    result.metrics.epsilon[:] = 0
    _, _, loss_axes, epsilon_axes = plot_learning_curve(result).axes
    assert not loss_axes.lines and not epsilon_axes.lines
    assert loss_axes.texts[0].get_text() == f"not measured: {reason}"
    assert epsilon_axes.texts[0].get_text() == "no ε-greedy exploration"


@pytest.mark.filterwarnings("error")
def test_run_without_any_measurement_renders():
    result = make_result([np.nan] * 2, env="own:Maze")
    result.metrics.diverged[:] = True
    for values in (result.metrics.episode_return, result.metrics.loss, result.initial_return):
        values[:] = np.nan
    assert render_learning_curve(result).startswith(b"\x89PNG")
