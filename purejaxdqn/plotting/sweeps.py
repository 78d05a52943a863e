"""Plots of a sweep: the final return against each swept setting, and against pairs of them."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import XAxis, YAxis
from matplotlib.collections import Collection
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from purejaxdqn.config.formatting import escape_unprintable, format_value
from purejaxdqn.plotting.layout import LegendEntry, add_legend, make_axes, wrap_label
from purejaxdqn.plotting.primitives import draw_solved_threshold, to_error_bars
from purejaxdqn.plotting.style import GRAY, Plot
from purejaxdqn.statistics.intervals import Estimate, format_number

MAX_HEAT_MAPS = 3
MAX_TICKS = 12
COLORMAP = "viridis"


class SweepPoint(NamedTuple):
    """One finished run of a sweep."""

    name: str
    settings: Mapping[str, Any]  # its value of each swept setting
    mean: Estimate  # of the final greedy returns
    solved_threshold: float | None


class _Dimension(NamedTuple):
    """A swept setting, mapped to the coordinates of a plot's axis."""

    name: str
    coordinates: np.ndarray  # (points,)
    # For a categorical axis, whose coordinates are indices into this list. None for a numeric one.
    tick_labels: list[str] | None


def plot_sweep(env: str, points: list[SweepPoint], is_random: bool) -> list[Plot]:
    """Plot the mean final return against the settings that vary between `points`.

    Args:
        env: the environment's display name.
        points: the sweep's finished runs on that environment. There must be at least one.
        is_random: whether the sweep is a random search. Its numeric settings get numeric axes.

    Returns:
        Heat maps of the first `MAX_HEAT_MAPS` pairs of settings, then one plot for each setting.
    """
    dimensions = []
    for setting in points[0].settings:
        values = [point.settings[setting] for point in points]
        if any(value != values[0] for value in values):
            dimensions.append(_make_dimension(escape_unprintable(setting), values, is_random))
    pairs = itertools.islice(itertools.combinations(dimensions, 2), MAX_HEAT_MAPS)
    plots = [_plot_heat_map(x, y, points) for x, y in pairs]
    has_other_dimensions = len(dimensions) > 1
    return plots + [_plot_sensitivity(env, x, points, has_other_dimensions) for x in dimensions]


def _make_dimension(name: str, values: list[Any], is_random: bool) -> _Dimension:
    if is_random and all(type(value) in (int, float) for value in values):
        return _Dimension(name, np.array(values, float), None)
    ordered = sorted(values, key=_get_sort_key)
    tick_labels = list(dict.fromkeys(map(format_value, ordered)))
    coordinates = np.array([tick_labels.index(format_value(value)) for value in values])
    return _Dimension(name, coordinates, tick_labels)


def _get_sort_key(value: Any) -> tuple[int, Any]:
    """Order None, then numbers, then sequences of numbers, then other values by their text."""
    if value is None or isinstance(value, int | float):
        return (0, 0) if value is None else (1, value)
    if isinstance(value, list | tuple) and all(isinstance(x, int | float) for x in value):
        return 2, tuple(value)
    return 3, format_value(value)


def _plot_sensitivity(
    env: str, x: _Dimension, points: list[SweepPoint], has_other_dimensions: bool
) -> Plot:
    figure, axes = make_axes(f"Sensitivity to {x.name} on {env}")
    means, errors = to_error_bars([point.mean for point in points])
    legend_entries: list[LegendEntry] = []
    positions = x.coordinates.astype(float)
    if x.tick_labels:
        # Spread the points of one category horizontally, ordered by name and not by score.
        ranks = pd.Series([point.name for point in points]).groupby(x.coordinates).rank()
        category_sizes = np.bincount(x.coordinates)[x.coordinates]
        positions += 0.5 * ((ranks - 0.5) / category_sizes - 0.5).to_numpy()
        category_means = pd.Series(means).groupby(x.coordinates).mean()
        zorder = 3 if has_other_dimensions else 1
        (line,) = axes.plot(category_means.index, category_means, color=GRAY, zorder=zorder)
        if has_other_dimensions:
            legend_entries.append((line, "average over the other axes"))
    error_bars = axes.errorbar(
        positions, means, yerr=errors, fmt="o", color="black", elinewidth=0.8, alpha=0.8
    )
    _format_axis(axes.xaxis, x)
    axes.set_ylabel("mean final return")
    legend_entries += draw_solved_threshold(axes, {point.solved_threshold for point in points})
    add_legend(figure, [(error_bars, "a point's mean, 95% interval"), *legend_entries])
    return Plot(f"sensitivity-{x.name}", "Each point's mean final return.", figure)


def _plot_heat_map(x: _Dimension, y: _Dimension, points: list[SweepPoint]) -> Plot:
    figure, axes = make_axes(f"Mean final return by {x.name} and {y.name}")
    means = np.array([point.mean.value for point in points])
    if x.tick_labels and y.tick_labels:
        cell_means = pd.Series(means).groupby([y.coordinates, x.coordinates]).mean()
        mappable = _draw_cells(axes, cell_means)
        # Move the ticks to the centres of the cells.
        x = x._replace(coordinates=x.coordinates + 0.5)
        y = y._replace(coordinates=y.coordinates + 0.5)
        is_averaged = len(cell_means) < len(points)
        caption = "A cell is the mean of its points." if is_averaged else "A cell is one point."
    else:
        mappable = axes.scatter(
            x.coordinates, y.coordinates, c=means, cmap=COLORMAP, s=45, ec="black", lw=0.4
        )
        caption = "A dot is one point."
    figure.colorbar(mappable, label="mean final return")
    _format_axis(axes.xaxis, x)
    _format_axis(axes.yaxis, y)
    return Plot(f"map-{x.name}-{y.name}", f"{caption} Colours do not show uncertainty.", figure)


def _draw_cells(axes: Axes, cell_means: pd.Series) -> Collection:
    """Draw `cell_means`, indexed by (row, column). Annotate the cells of a small grid."""
    grid = cell_means.unstack()
    mesh = axes.pcolormesh(grid, cmap=COLORMAP)
    if max(grid.shape) <= MAX_TICKS:
        for (row, column), mean in cell_means.items():
            color = "black" if np.asarray(mesh.norm(mean)) > 0.55 else "white"
            text = f"{mean:.0f}" if abs(mean) >= 100 else format_number(mean)
            axes.text(column + 0.5, row + 0.5, text, color=color, size=8, ha="center", va="center")
    return mesh


def _format_axis(axis: XAxis | YAxis, dimension: _Dimension) -> None:
    """Label `axis`. A positive numeric axis that spans more than a decade is logarithmic."""
    name, coordinates, tick_labels = dimension
    axis.set_label_text(wrap_label(name, 40))
    if tick_labels:
        stride = math.ceil(len(tick_labels) / MAX_TICKS)
        labels = [wrap_label(label, 14) for label in tick_labels[::stride]]
        axis.set_ticks(np.unique(coordinates)[::stride], labels)
        if axis.axis_name == "x" and len(labels) * max(map(len, labels)) > 40:
            axis.set_tick_params(rotation=45)
    elif 0 < 10 * coordinates.min() < coordinates.max():
        axis.axes.set(**{f"{axis.axis_name}scale": "log"})
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(NullFormatter())
