"""Plots of the final returns of several runs on one environment."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.lines import Line2D

from purejaxdqn.plotting.layout import add_legend, make_axes
from purejaxdqn.plotting.primitives import (
    compute_figure_height,
    draw_interval_rows,
    draw_solved_threshold,
    make_interval_legend_entry,
)
from purejaxdqn.plotting.style import GRAY, LineStyles, Plot
from purejaxdqn.statistics.intervals import Estimate
from purejaxdqn.statistics.scores import Scale, impute_diverged_returns

MAX_VECTOR_MARKERS = 500  # more are rasterised, to limit the file size


class FinalReturns(NamedTuple):
    """The final greedy returns of one run."""

    label: str
    returns: np.ndarray  # (seeds,), with NaN for a diverged seed
    mean: Estimate
    scale: Scale


class Difference(NamedTuple):
    """The mean final return of the run labelled `a`, minus that of `b`."""

    a: str
    b: str
    estimate: Estimate


def plot_final_returns(env: str, runs: list[FinalReturns], styles: LineStyles) -> Plot:
    """Plot every seed and the mean of `runs` on `env`. A run that is not in `styles` is grey."""
    title = f"Each seed's final return on {env}"
    figure, axes = make_axes(title, compute_figure_height(len(runs)))
    seed_counts = [len(run.returns) for run in runs]
    x = np.concatenate([impute_diverged_returns(run.returns, run.scale) for run in runs])
    jitter = np.random.default_rng(0).uniform(-0.3, 0.1, len(x))
    y = np.repeat(np.arange(1, len(runs) + 1), seed_counts) + jitter
    run_colors = [styles[run.label]["color"] if run.label in styles else GRAY for run in runs]
    colors = np.repeat(run_colors, seed_counts)
    diverged = np.concatenate([np.isnan(run.returns) for run in runs])

    is_dense = len(x) > MAX_VECTOR_MARKERS
    style: dict[str, Any] = {"s": 6 if is_dense else 16, "alpha": 0.6, "rasterized": is_dense}
    axes.scatter(x[~diverged], y[~diverged], c=colors[~diverged], linewidths=0, **style)
    axes.scatter(x[diverged], y[diverged], c="black", marker="x", linewidths=1, **style)
    draw_interval_rows(axes, [run.label for run in runs], [run.mean for run in runs], offset=0.27)
    axes.set_xlabel("final evaluation return")

    legend_entries = [
        (Line2D([], [], color=GRAY, marker="o", linestyle=""), "a seed"),
        make_interval_legend_entry("mean"),
    ]
    if diverged.any():
        legend_entries.append((Line2D([], [], color="black", marker="x", linestyle=""), "diverged"))
    legend_entries += draw_solved_threshold(axes, {run.scale.solved for run in runs}, vertical=True)
    add_legend(figure, legend_entries)
    return Plot("final-returns", "Each run's seeds, and their mean.", figure)


def plot_differences(env: str, differences: list[Difference]) -> Plot | None:
    """Plot `differences` on `env`. Return None for fewer than two: a sentence states one."""
    if len(differences) < 2:
        return None
    if len({difference.a for difference in differences}) == 1:
        title = f"Lead of {differences[0].a}"
        labels = [difference.b for difference in differences]
    else:
        title = "Differences"
        labels = [f"{difference.a} − {difference.b}" for difference in differences]
    figure, axes = make_axes(f"{title} on {env}", compute_figure_height(len(labels)))
    draw_interval_rows(axes, labels, [difference.estimate for difference in differences])
    axes.axvline(0, color=GRAY, linewidth=1)
    axes.set_xlabel("difference in mean final return")
    add_legend(figure, [make_interval_legend_entry("difference")])
    caption = "If an interval includes zero, the difference is not statistically significant."
    return Plot("differences", caption, figure)
