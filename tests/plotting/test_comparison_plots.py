"""The data that the plots of a comparison show."""

import numpy as np
import pytest

from benchmarks.synthetic import make_synthetic_result, save_run, save_sweep_record
from purejaxdqn import compare
from purejaxdqn.analysis.plots import make_plots

SHORT_SCHEDULE = {"total_steps": 12_000, "log_every": 4_000, "eval_every": 6_000}
MEANS_BY_POINT = {(1e-3, 20.0): 400, (1e-4, 20.0): 300, (1e-3, 5.0): 200, (1e-4, 5.0): 100}


def make_axes_by_name(source):
    """Return the first axes of each plot of `compare(source)`, by the plot's name."""
    sections = make_plots(compare(source)).values()
    return {plot.name: plot.figure.axes[0] for section in sections for plot in section}


def save_sweep(directory, is_random):
    """Save a sweep over `lr` and an environment parameter, with the means `MEANS_BY_POINT`."""
    for (lr, gravity), mean in MEANS_BY_POINT.items():
        returns = mean + np.linspace(-20, 20, 4)
        result = make_synthetic_result(
            returns, lr=lr, env_params={"gravity": gravity}, **SHORT_SCHEDULE
        )
        save_run(result, directory / str(mean))
    point_names = [str(mean) for mean in MEANS_BY_POINT.values()]
    return save_sweep_record(directory, ["lr", "env_params.gravity"], point_names, is_random)


def test_plots_show_every_seed_and_overestimation():
    axes = make_axes_by_name(make_synthetic_result([100, 300, np.nan], **SHORT_SCHEDULE))
    finite_markers, diverged_markers = axes["final-returns"].collections[:2]
    assert finite_markers.get_offsets()[:, 0].tolist() == [100, 300]
    assert diverged_markers.get_offsets()[:, 0].tolist() == [0]
    assert axes["greedy-curves"].lines[0].get_ydata()[-1] == pytest.approx(400 / 3)
    assert [line.get_ydata()[-1] for line in axes["values"].lines] == [50, 40]
    assert axes["overestimation"].lines[0].get_ydata()[-1] == 10


def test_greedy_band_ends_at_interval_of_final_mean():
    result = make_synthetic_result([500] * 5, **SHORT_SCHEDULE)
    comparison = compare(result)
    vertices = comparison.plot("greedy-curves").axes[0].collections[-1].get_paths()[0].vertices
    bounds = vertices[vertices[:, 0] == result.env_steps, 1]
    assert (bounds.min(), bounds.max()) == pytest.approx(result.scores.mean[1:])
    assert comparison.runs[0].scores.mean == result.scores.mean


def test_grid_sweep_has_heat_map_and_sensitivity_plot(tmp_path):
    axes = make_axes_by_name(save_sweep(tmp_path, is_random=False))
    heat_map = axes["sweep-1-map-lr-env_params-gravity"]
    assert heat_map.collections[0].get_array().tolist() == [[100, 200], [300, 400]]
    assert [tick.get_text() for tick in heat_map.get_yticklabels()] == ["5", "20"]
    mean_line = axes["sweep-1-sensitivity-env_params-gravity"].lines[0]
    assert list(mean_line.get_ydata()) == [150, 350]


def test_random_sweep_has_scatter_plot(tmp_path):
    axes = make_axes_by_name(save_sweep(tmp_path, is_random=True))
    markers = axes["sweep-1-map-lr-env_params-gravity"].collections[0]
    coordinates = map(tuple, markers.get_offsets())
    assert dict(zip(coordinates, markers.get_array(), strict=True)) == MEANS_BY_POINT


def test_heat_map_labels_non_numeric_values(tmp_path):
    save_run(make_synthetic_result([9], hidden=(8, 8), **SHORT_SCHEDULE), tmp_path / "a")
    save_run(make_synthetic_result([9], hidden=(), solved_at=9, **SHORT_SCHEDULE), tmp_path / "b")
    axes = make_axes_by_name(save_sweep_record(tmp_path, ["hidden", "solved_at"], ["a", "b"]))
    heat_map = axes["sweep-1-map-hidden-solved_at"]
    assert [tick.get_text() for tick in heat_map.get_xticklabels()] == ["none", "8 8"]
    assert [tick.get_text() for tick in heat_map.get_yticklabels()] == ["default", "9"]
