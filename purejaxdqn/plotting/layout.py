"""Figure creation, labels and legends for the plots of a report."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from purejaxdqn.plotting.style import PaperFigure

FIGURE_WIDTH = 5.5  # in inches: the text width of a paper

type LegendEntry = tuple[Any, str]  # a Matplotlib handle and its label


def make_figure(title: str, height: float) -> Figure:
    """Return a figure with `title` and no axes, `height` inches high."""
    figure = PaperFigure(figsize=(FIGURE_WIDTH, height), layout="constrained")
    figure.suptitle(wrap_label(title, 58), x=0.01, ha="left", size=10, weight="bold")
    return figure


def make_axes(title: str, height: float = 3.3) -> tuple[Figure, Axes]:
    """Return a figure with `title`, `height` inches high, and its single axes."""
    figure = make_figure(title, height)
    return figure, figure.subplots()


def wrap_label(text: str, width: int = 28) -> str:
    """Wrap `text` to at most two lines of `width` characters.

    Longer text loses its middle, because run names usually differ at the start or the end.
    """
    if len(text) <= width:
        return text
    if len(text) > 2 * width:
        return f"{text[:width]}…\n{text[-width:]}"

    def compute_break_cost(index: int) -> tuple[bool, bool, int]:
        # Prefer a break after a word, then after "_" or "-", then near the middle.
        previous = text[index - 1]
        return previous not in " ,/", previous not in "_-", abs(index - len(text) // 2)

    break_index = min(range(len(text) - width, width + 1), key=compute_break_cost)
    return f"{text[:break_index]}\n{text[break_index:]}"


def add_legend(figure: Figure, entries: list[LegendEntry]) -> None:
    """Add a legend of `entries` below the axes, and enlarge `figure` to make space for it."""
    labels = make_legend(figure, entries, "outside lower left", 2)
    line_count = sum(label.count("\n") + 1 for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.1 * line_count)


def make_legend(
    figure: Figure, entries: list[LegendEntry], location: Any, column_count: int
) -> list[str]:
    """Add a legend of `entries` in `column_count` columns at `location`, and return its labels."""
    handles = [handle for handle, _ in entries]
    labels = [wrap_label(label, 32) for _, label in entries]
    # `Figure.legend` may drop a label that starts with an underscore, so set the labels afterwards.
    legend = figure.legend(handles, ["?"] * len(labels), loc=location, ncols=column_count)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    return labels


def label_step_axes(axes: Axes, y_label: str) -> None:
    """Format the x-axis of `axes` as environment steps from 0, and label its y-axis `y_label`."""
    axes.set(xlabel="environment steps", ylabel=y_label)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
