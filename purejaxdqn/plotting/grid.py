"""One figure with a small panel for each of many environments. `styles` is keyed by method."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

from purejaxdqn.plotting.layout import LegendEntry, make_legend, wrap_label
from purejaxdqn.plotting.series import Series
from purejaxdqn.plotting.style import GRAY, LineStyles, PaperFigure, Plot

MAX_COLUMNS = 7
MAX_POINTS = 50
LEGEND_COLUMNS = 4
# In inches. Matplotlib's layout engines would take seconds to place this many axes.
GRID_WIDTH, TITLE_HEIGHT, LEGEND_HEIGHT = 11, 0.25, 0.7
LEFT_MARGIN, RIGHT_MARGIN, TOP_MARGIN, BOTTOM_MARGIN = 0.42, 0.08, 0.34, 0.18
CELL_ASPECT = 0.82  # height over width, with the margins
CHARACTERS_PER_INCH = 13  # of a panel's title


class Panel(NamedTuple):
    """One environment. Its dicts are keyed by method."""

    title: str
    final_returns: dict[str, np.ndarray]  # of shape (seeds,)
    curves: dict[str, Series]  # for the methods that have one
    reference_return: float | None  # the return whose normalised score is 1


def plot_curve_grid(
    title: str, panels: list[Panel], styles: LineStyles, reference_label: str
) -> Plot:
    """Plot the mean curve of each method in each of `panels`.

    Args:
        title: names the metric of the curves.
        panels: the environments.
        styles: of the methods, in the order of the legend.
        reference_label: the legend's label for `Panel.reference_return`.
    """
    figure = _make_grid(title, panels, styles, reference_label, _draw_curves)
    caption = "Lines are means over seeds, and bands span the seeds."
    if any(len(panel.curves) < len(panel.final_returns) for panel in panels):
        caption += " A dash-dotted line is the final mean of a method without a curve."
    return Plot("environments", caption, figure)


def plot_final_return_grid(panels: list[Panel], styles: LineStyles, reference_label: str) -> Plot:
    """Plot every seed's final return in each of `panels`. Arguments are as in `plot_curve_grid`."""
    title = "Each seed's final return"
    figure = _make_grid(title, panels, styles, reference_label, _draw_final_returns)
    return Plot("environments", "Markers are seeds, and bars are their means.", figure)


def _make_grid(
    title: str,
    panels: list[Panel],
    styles: LineStyles,
    reference_label: str,
    draw_panel: Callable[[Axes, Panel, LineStyles], None],
) -> Figure:
    column_count = min(MAX_COLUMNS, math.ceil(math.sqrt(2 * len(panels))))
    row_count = math.ceil(len(panels) / column_count)
    column_width = GRID_WIDTH / column_count
    row_height = CELL_ASPECT * column_width
    height = TITLE_HEIGHT + row_count * row_height + LEGEND_HEIGHT
    figure = PaperFigure(figsize=(GRID_WIDTH, height))
    figure.suptitle(title, x=0.005, y=1 - 0.08 / height, ha="left", size=10, weight="bold")
    axes_size = (column_width - LEFT_MARGIN - RIGHT_MARGIN, row_height - TOP_MARGIN - BOTTOM_MARGIN)
    legend_entries: list[LegendEntry] = [
        (Line2D([], [], **style), method) for method, style in styles.items()
    ]
    reference_line = None
    for index, panel in enumerate(panels):
        row, column = divmod(index, column_count)
        left = column * column_width + LEFT_MARGIN
        bottom = (row_count - 1 - row) * row_height + BOTTOM_MARGIN
        rectangle = np.divide([left, bottom, *axes_size], [GRID_WIDTH, height] * 2)
        axes = figure.add_axes(tuple(rectangle))
        _format_axes(axes, wrap_label(panel.title, int(CHARACTERS_PER_INCH * column_width)))
        draw_panel(axes, panel, styles)
        # A reference far outside the returns would flatten them, so it does not extend the axis.
        low, high = axes.get_ylim()
        if panel.reference_return is not None and low < panel.reference_return < high:
            reference_line = axes.axhline(panel.reference_return, color=GRAY, ls=":", lw=1)
    if reference_line:
        legend_entries.append((reference_line, reference_label))
    make_legend(figure, legend_entries, "center left", LEGEND_COLUMNS)
    legend_center = (row_count * row_height + LEGEND_HEIGHT / 2) / height
    figure.legends[0].set_bbox_to_anchor((0, legend_center))
    return figure


def _format_axes(axes: Axes, title: str) -> None:
    # With an explicit `y`, Matplotlib does not measure the ticks to position the title.
    axes.set_title(title, size=8, weight="normal", loc="center", x=0.4, y=1, pad=3)
    axes.tick_params(labelsize=7, length=2, pad=1.5)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(_format_tick)
        axis.set_label_coords(0, 0)  # likewise for the empty axis label


def _format_tick(value: float, position: float) -> str:
    """Format `value` with an SI prefix, except for a fraction, where "m" would read as million."""
    return EngFormatter(sep="")(value) if abs(value) >= 1 else f"{value:z.3g}".replace("-", "−")


def _draw_curves(axes: Axes, panel: Panel, styles: LineStyles) -> None:
    bands, band_colors = [], []
    for method, final_returns in panel.final_returns.items():
        color = styles[method]["color"]
        if method not in panel.curves:
            axes.axhline(final_returns.mean(), color=color, linestyle="-.", linewidth=1)
            continue
        steps, returns = panel.curves[method].downsample(MAX_POINTS)
        band_y = np.concatenate([returns.min(axis=0), returns.max(axis=0)[::-1]])
        bands.append(np.column_stack([np.concatenate([steps, steps[::-1]]), band_y]))
        band_colors.append(color)
        axes.plot(steps, returns.mean(axis=0), **styles[method], lw=1, ms=3, markevery=[-1])
    axes.add_collection(PolyCollection(bands, facecolors=band_colors, alpha=0.15, linewidths=0))
    axes.set_xlim(left=0)


def _draw_final_returns(axes: Axes, panel: Panel, styles: LineStyles) -> None:
    indices = [list(styles).index(method) for method in panel.final_returns]
    for index, (method, returns) in zip(indices, panel.final_returns.items(), strict=True):
        x = np.full(len(returns), index)
        axes.plot(x, returns, **styles[method], linestyle="", ms=3, alpha=0.6)
    means = [returns.mean() for returns in panel.final_returns.values()]
    axes.plot(indices, means, color="black", linestyle="", marker="_", ms=9)
    axes.set_xlim(-0.6, len(styles) - 0.4)
    axes.xaxis.set_major_locator(NullLocator())
