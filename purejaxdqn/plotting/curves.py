"""Plots of several runs on one environment, over the steps of training.

Each public function takes the environment's display name, the runs, and a line style for each
run's label.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import StrMethodFormatter

from purejaxdqn.algorithms.metrics import Metrics
from purejaxdqn.plotting.layout import LegendEntry, add_legend, label_step_axes, make_axes
from purejaxdqn.plotting.primitives import draw_band, draw_line, draw_solved_threshold
from purejaxdqn.plotting.series import Series
from purejaxdqn.plotting.style import GRAY, LineStyles, Plot
from purejaxdqn.statistics.intervals import estimate_trimmed_mean
from purejaxdqn.statistics.scores import Scale, estimate_mean_return

MAX_POINTS = 50
# If predicted values exceed true values by this factor, a linear axis would flatten the latter.
MAX_LINEAR_RATIO = 20
RETURN_CAPTION = "Means over seeds, with a 95% interval at each step."


class RunCurves(NamedTuple):
    """What one run measured during training. External scores may have none of the curves."""

    label: str
    scale: Scale
    training_scale: Scale  # differs if evaluation has its own environment
    final_mean: float  # the mean final greedy return
    training_returns: Series | None
    greedy_returns: Series | None
    metrics: Metrics | None  # arrays of shape (seeds, intervals)
    diverged: np.ndarray  # (seeds,)
    eval_epsilon: float


def plot_training_curves(env: str, runs: list[RunCurves], styles: LineStyles) -> Plot | None:
    """Plot the mean training return of `runs`. Return None if no run has one."""
    if not any(run.training_returns for run in runs):
        return None
    figure, axes = make_axes(f"Training return, with exploration on {env}")
    legend_entries = [
        (
            _draw_mean_return(axes, run.training_returns, run.training_scale, styles[run.label]),
            run.label,
        )
        for run in runs
        if run.training_returns
    ]
    label_step_axes(axes, "return")
    thresholds = {run.training_scale.solved for run in runs}
    add_legend(figure, legend_entries + draw_solved_threshold(axes, thresholds))
    return Plot("training-curves", RETURN_CAPTION, figure)


def plot_greedy_curves(env: str, runs: list[RunCurves], styles: LineStyles) -> Plot | None:
    """Plot the mean greedy return of `runs`. Return None if no run has a curve of it.

    A run that has only final scores is drawn as a horizontal line.
    """
    if not any(run.greedy_returns for run in runs):
        return None
    policy = "ε-greedy" if any(run.eval_epsilon for run in runs) else "Greedy"
    figure, axes = make_axes(f"{policy} return on {env}")
    legend_entries = []
    for run in runs:
        if run.greedy_returns:
            line = _draw_mean_return(axes, run.greedy_returns, run.scale, styles[run.label])
        else:
            line = axes.axhline(run.final_mean, color=styles[run.label]["color"], linestyle="-.")
        legend_entries.append((line, run.label))
    label_step_axes(axes, "return")
    thresholds = {run.scale.solved for run in runs}
    add_legend(figure, legend_entries + draw_solved_threshold(axes, thresholds))
    return Plot("greedy-curves", RETURN_CAPTION, figure)


def plot_value_estimates(env: str, runs: list[RunCurves], styles: LineStyles) -> list[Plot]:
    """Plot the predicted and true values of `runs`, and their difference in a second figure.

    Return an empty list if no run measured both.
    """
    value_figure, value_axes = make_axes(f"Estimated against true value on {env}")
    gap_figure, gap_axes = make_axes(f"Overestimation on {env}")
    legend_entries: list[LegendEntry] = []
    max_predicted = max_true = 0.0
    for run in runs:
        if (series := _get_value_series(run)) is None:
            continue
        (steps, predicted), (_, true) = series
        style = styles[run.label]
        mean_predicted, mean_true = predicted.mean(axis=0), true.mean(axis=0)
        draw_line(value_axes, steps, mean_predicted, **style)
        draw_line(value_axes, steps, mean_true, **style, linestyle="--", markerfacecolor="white")
        gap = estimate_trimmed_mean(predicted - true)
        legend_entries.append((draw_band(gap_axes, steps, gap, **style), run.label))
        max_predicted = max(max_predicted, np.abs(mean_predicted).max())
        max_true = max(max_true, np.abs(mean_true).max())
    if not legend_entries:
        return []

    for axes, y_label in ((value_axes, "discounted return"), (gap_axes, "estimated − true")):
        label_step_axes(axes, y_label)
        if max_predicted > MAX_LINEAR_RATIO * max_true > 0:
            _use_symlog_scale(axes, max_true)
    gap_axes.axhline(0, color=GRAY, linewidth=1)
    add_legend(gap_figure, legend_entries)
    linestyle_entries = [
        (Line2D([], [], color="black", linestyle="-"), "estimated"),
        (Line2D([], [], color="black", linestyle="--"), "true"),
    ]
    add_legend(value_figure, legend_entries + linestyle_entries)
    value_caption = (
        "Solid: the greedy Q-value of the states that an evaluation visits. Dashed: the actual "
        "discounted return from them. Both are means over the seeds that did not diverge."
    )
    gap_caption = "Above zero, Q-values exceed the actual returns. The bands are 95% intervals."
    return [
        Plot("values", value_caption, value_figure),
        Plot("overestimation", gap_caption, gap_figure),
    ]


def plot_extra_metrics(env: str, runs: list[RunCurves], styles: LineStyles) -> list[Plot]:
    """Return one plot for each metric that a custom loss logged in any of `runs`."""
    names = dict.fromkeys(name for run in runs if run.metrics for name in run.metrics.extras)
    plots = []
    for name in names:
        figure, axes = make_axes(f"{name} on {env}")
        legend_entries = []
        for run in runs:
            if series := _get_extra_series(run, name):
                mean = estimate_trimmed_mean(series.values)
                line = draw_band(axes, series.steps, mean, **styles[run.label])
                legend_entries.append((line, run.label))
        if legend_entries:
            label_step_axes(axes, name)
            add_legend(figure, legend_entries)
            caption = "Means over the seeds that did not diverge, with 95% intervals."
            plots.append(Plot(f"logged-{name}", caption, figure))
    return plots


def _draw_mean_return(axes: Axes, returns: Series, scale: Scale, style: dict[str, Any]) -> Line2D:
    steps, values = returns.downsample(MAX_POINTS)
    return draw_band(axes, steps, estimate_mean_return(values, scale), **style)


def _get_value_series(run: RunCurves) -> tuple[Series, Series] | None:
    """Return the predicted and true values of the non-diverged seeds, where all are finite."""
    if run.metrics is None or run.diverged.all():
        return None
    predicted = run.metrics.predicted_value[~run.diverged].astype(float)
    true = run.metrics.true_value[~run.diverged].astype(float)
    indices = np.flatnonzero((np.isfinite(predicted) & np.isfinite(true)).all(axis=0))
    if not indices.size:
        return None
    # Stride backwards from the end, so that the final evaluation is included.
    stride = math.ceil(len(indices) / MAX_POINTS)
    indices = indices[::-stride][::-1]
    steps = run.metrics.step[0, indices]
    return Series(steps, predicted[:, indices]), Series(steps, true[:, indices])


def _get_extra_series(run: RunCurves, name: str) -> Series | None:
    """Return the extra metric `name` of the non-diverged seeds, where all values are finite."""
    if run.metrics is None or name not in run.metrics.extras or run.diverged.all():
        return None
    values = run.metrics.extras[name][~run.diverged]
    is_finite = np.isfinite(values).all(axis=0)
    if not is_finite.any():
        return None
    return Series(run.metrics.step[0, is_finite], values[:, is_finite]).downsample(MAX_POINTS)


def _use_symlog_scale(axes: Axes, linear_limit: float) -> None:
    """Make the y-axis linear up to at least `linear_limit`, and logarithmic beyond."""
    axes.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(linear_limit)), linscale=2)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.set_ylabel(f"{axes.get_ylabel()} (symlog)")
    axes.autoscale(axis="y")
    axes.locator_params(axis="y", numticks=8)
