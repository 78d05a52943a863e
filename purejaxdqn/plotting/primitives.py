"""The lines, confidence bands and interval rows that several plots draw."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from purejaxdqn.plotting.layout import LegendEntry, wrap_label
from purejaxdqn.plotting.style import GRAY
from purejaxdqn.statistics.intervals import Estimate

MAX_LABELED_ROWS = 16


def draw_line(axes: Axes, x: np.ndarray, y: np.ndarray, **style: Any) -> Line2D:
    """Draw and return a line with about ten markers. `style` is passed to `Axes.plot`."""
    return axes.plot(x, y, markevery=max(1, len(x) // 10), **style)[0]


def draw_band(axes: Axes, x: np.ndarray, estimate: Estimate, **style: Any) -> Line2D:
    """Draw `estimate` over `x` as a line with a confidence band, and return the line.

    `style` is passed to `Axes.plot`, and must include `color`.
    """
    value, low, high = estimate
    if low is not None:
        axes.fill_between(x, low, high, color=style["color"], alpha=0.2, linewidth=0)
        if len(x) == 1:  # the band has no width
            axes.vlines(x, low, high, color=style["color"])
    return draw_line(axes, x, value, **style)


def draw_interval_rows(
    axes: Axes,
    labels: list[str],
    estimates: list[Estimate],
    colors: list[str] | str = "black",
    offset: float = 0,
) -> None:
    """Draw each estimate as a marker with a horizontal interval, from top to bottom.

    Args:
        axes: where to draw. Row i is at y = i + 1.
        labels: the rows' tick labels. They are omitted beyond `MAX_LABELED_ROWS` rows.
        estimates: one for each row.
        colors: one for each row, or one for all.
        offset: shifts the markers down, as a fraction of a row.
    """
    rows = np.arange(1, len(labels) + 1)
    is_labeled = len(labels) <= MAX_LABELED_ROWS
    marker_size = 4 if is_labeled else 2
    values, (lower_errors, upper_errors) = to_error_bars(estimates)
    y = rows + offset
    axes.hlines(y, values - lower_errors, values + upper_errors, colors, linewidth=marker_size / 3)
    axes.scatter(values, y, marker_size**2, colors, marker="D", zorder=3)
    axes.set_ylim(len(labels) + 0.6, 0.4)
    if is_labeled:
        axes.set_yticks(rows, [wrap_label(label) for label in labels], size=9)
    else:
        axes.set_ylabel("in the table's order")
        axes.locator_params(axis="y", integer=True)


def compute_figure_height(row_count: int) -> float:
    """Return the height in inches of a figure with `row_count` interval rows."""
    return 1.5 + 0.36 * row_count if row_count <= MAX_LABELED_ROWS else 5


def make_interval_legend_entry(quantity: str) -> LegendEntry:
    """Return the legend entry for interval rows that show `quantity`."""
    return Line2D([], [], color="black", marker="D", linewidth=1.3), f"{quantity}, 95% interval"


def draw_solved_threshold(
    axes: Axes, thresholds: set[float | None], vertical: bool = False
) -> list[LegendEntry]:
    """Draw the return that counts as solved, if all runs have the same one.

    Args:
        axes: where to draw.
        thresholds: the runs' thresholds, with None for a run that has none.
        vertical: whether returns are on the x-axis.

    Returns:
        The line's legend entry, or an empty list if nothing was drawn.
    """
    threshold, *other_thresholds = thresholds
    if threshold is None or other_thresholds:
        return []
    draw = axes.axvline if vertical else axes.axhline
    return [(draw(threshold, color=GRAY, linestyle=":", linewidth=1), f"solved: {threshold:g}")]


def to_error_bars(estimates: list[Estimate]) -> tuple[np.ndarray, np.ndarray]:
    """Return the values, (n,), and errors, (2, n), of `estimates`, as `Axes.errorbar` takes them.

    A missing bound becomes NaN, which Matplotlib does not draw.
    """
    values, lows, highs = np.array(estimates, dtype=float).T
    return values, np.abs([values - lows, highs - values])
