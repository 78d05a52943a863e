"""Plots of methods over several environments (Agarwal et al., 2021).

Throughout, `interval` is one of `stratified.INTERVAL_METHODS`, `styles` is keyed by method, and
`score_name` is a noun such as "human-normalised score".
"""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import StrMethodFormatter

from purejaxdqn.plotting.layout import add_legend, label_step_axes, make_axes, make_figure
from purejaxdqn.plotting.primitives import (
    compute_figure_height,
    draw_band,
    draw_interval_rows,
    make_interval_legend_entry,
)
from purejaxdqn.plotting.series import Series
from purejaxdqn.plotting.style import GRAY, LineStyles, Plot
from purejaxdqn.statistics import stratified
from purejaxdqn.statistics.intervals import Estimate

PROFILE_THRESHOLD_COUNT = 201
MAX_LINEAR_SCORE = 3  # if a score has a larger magnitude, the profile's axis is symlog
# The profile starts at this quantile of the scores, or at 0 if that is lower.
PROFILE_START_QUANTILE = 0.02
MAX_CURVE_POINTS = 41
CURVE_RESAMPLE_COUNT = 500
BAND_CAPTION = "Bands are pointwise 95% stratified bootstrap intervals."

# For each environment, the normalised greedy returns of each of one method's runs.
type MethodCurves = list[list[Series]]


def plot_aggregate_scores(
    estimates_by_method: Mapping[str, Mapping[str, Estimate]],
    score_name: str,
    env_count: int,
    interval: str,
    styles: LineStyles,
) -> Plot:
    """Plot each method's four statistics, which are keyed by name, on `env_count` environments."""
    methods = list(estimates_by_method)
    title = f"{score_name.capitalize()}s on {env_count} environments"
    figure = make_figure(title, 2 * compute_figure_height(len(methods)) - 1.6)
    colors = [styles[method]["color"] if method in styles else GRAY for method in methods]
    panels = figure.subplots(2, 2, sharey=True).flat
    for axes, statistic in zip(panels, estimates_by_method[methods[0]], strict=True):
        estimates = [estimates[statistic] for estimates in estimates_by_method.values()]
        draw_interval_rows(axes, methods, estimates, colors)
        axes.set_xlabel(statistic)
        axes.locator_params(axis="x", nbins=4)
    add_legend(figure, [make_interval_legend_entry("estimate")])
    caption = (
        "Higher is better, except for the optimality gap. "
        f"The intervals are from a stratified {interval} bootstrap."
    )
    return Plot("aggregate", caption, figure)


def plot_improvements(probabilities: Mapping[tuple[str, str], Estimate]) -> Plot | None:
    """Plot the probability that method a outscores b, for each key (a, b) of `probabilities`.

    Return None if there is no pair.
    """
    if not probabilities:
        return None
    labels = [f"{a} over {b}" for a, b in probabilities]
    figure, axes = make_axes("Probability of improvement", compute_figure_height(len(labels)))
    draw_interval_rows(axes, labels, list(probabilities.values()))
    center_line = axes.axvline(0.5, color=GRAY, linewidth=1)
    axes.set(xlabel="probability that the first wins", xlim=(-0.02, 1.02))
    add_legend(figure, [make_interval_legend_entry("estimate"), (center_line, "no difference")])
    return Plot("improvement", "On an environment that is chosen at random.", figure)


def plot_performance_profiles(
    strata_by_method: Mapping[str, stratified.Strata],
    score_name: str,
    interval: str,
    styles: LineStyles,
) -> Plot:
    """Plot the fraction of each method's normalised scores that exceed a threshold."""
    env_count = len(next(iter(strata_by_method.values())))
    figure, axes = make_axes(f"Performance profiles on {env_count} environments")
    scores = np.concatenate([np.concatenate(strata) for strata in strata_by_method.values()])
    thresholds = _set_threshold_axis(axes, scores)
    legend_entries = []
    for method, strata in strata_by_method.items():
        profile = stratified.estimate_profile(strata, thresholds, interval)
        legend_entries.append((draw_band(axes, thresholds, profile, **styles[method]), method))
    axes.set(xlabel=f"{score_name} τ", ylabel="fraction of seeds above τ", ylim=(-0.02, 1.02))
    caption = f"A higher line is better. {BAND_CAPTION}"
    if axes.get_xscale() == "symlog":
        axes.axvline(1, color=GRAY, linestyle=":", linewidth=1)
        caption += " The axis is linear up to 1, and logarithmic beyond."
    add_legend(figure, legend_entries)
    return Plot("profiles", caption, figure)


def plot_sample_efficiency(
    curves_by_method: Mapping[str, MethodCurves], score_name: str, interval: str, styles: LineStyles
) -> Plot | None:
    """Plot each method's interquartile mean during training. Return None if there is no method."""
    if not curves_by_method:
        return None
    final_steps = [
        [max(curve.steps[-1] for curve in env_curves) for env_curves in method_curves]
        for method_curves in curves_by_method.values()
    ]
    max_steps = np.max(final_steps, axis=0)  # of each environment's longest run
    has_equal_lengths = len(set(max_steps)) == 1
    figure, axes = make_axes(f"Sample efficiency on {len(max_steps)} environments")
    legend_entries = []
    for method, method_curves in curves_by_method.items():
        progress = _select_progress_points(method_curves, max_steps)
        strata = [
            np.concatenate([curve.get_latest_values(progress * max_step) for curve in curves]).T
            for curves, max_step in zip(method_curves, max_steps, strict=True)
        ]
        iqm = stratified.estimate_iqm(strata, interval, CURVE_RESAMPLE_COUNT)
        x = progress * max_steps[0] if has_equal_lengths else progress
        legend_entries.append((draw_band(axes, x, iqm, **styles[method]), method))
    y_label = f"interquartile mean of the\n{score_name}"
    if has_equal_lengths:
        label_step_axes(axes, y_label)
    else:
        x_label = "fraction of each environment's longest run"
        axes.set(xlabel=x_label, ylabel=y_label, xlim=(0, 1.02))
    add_legend(figure, legend_entries)
    caption = f"Each run contributes its latest evaluation. {BAND_CAPTION}"
    return Plot("sample-efficiency", caption, figure)


def _set_threshold_axis(axes: Axes, scores: np.ndarray) -> np.ndarray:
    """Scale the x-axis for `scores` so that it resolves 0 to 1. Return evenly spaced positions."""
    if np.abs(scores).max() <= MAX_LINEAR_SCORE:
        return np.linspace(min(scores.min(), 0), max(scores.max(), 1), PROFILE_THRESHOLD_COUNT)
    low, high = min(np.quantile(scores, PROFILE_START_QUANTILE), 0), max(scores.max(), 1)
    decade_count = np.log10(high) + np.log10(max(-low, 1))
    # The range from 0 to 1 is as wide as the logarithmic ranges together.
    axes.set_xscale("symlog", linthresh=1, linscale=max(decade_count, 1))
    if decade_count <= 2:
        outer_ticks = np.array([2, 5, 10, 20, 50, 100])
    else:
        stride = np.ceil(decade_count / 3)
        outer_ticks = 10 ** np.arange(stride, decade_count + 1, stride)
    inner_ticks = np.linspace(-1, 1, 9 if low > -0.5 else 5)
    axes.set_xticks(np.concatenate([-outer_ticks[::-1], inner_ticks, outer_ticks]))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.minorticks_off()
    axes.set_xlim(low, high)
    transform = axes.xaxis.get_transform()
    start, end = transform.transform(np.array([low, high]))
    return transform.inverted().transform(np.linspace(start, end, PROFILE_THRESHOLD_COUNT))


def _select_progress_points(method_curves: MethodCurves, max_steps: np.ndarray) -> np.ndarray:
    """Return the fractions of `max_steps` at which any run was evaluated.

    They start at the first point where every run has an evaluation.
    """
    progress_by_run = [
        curve.steps / max_step
        for curves, max_step in zip(method_curves, max_steps, strict=True)
        for curve in curves
    ]
    points = np.unique(np.concatenate(progress_by_run))
    points = points[points >= max(progress[0] for progress in progress_by_run)]
    # Keep the last point of each bin. The offset keeps steps that differ only by rounding in one.
    bins = np.ceil(points * (MAX_CURVE_POINTS - 1) - 0.25)
    return points[np.diff(bins, append=np.inf) > 0]
