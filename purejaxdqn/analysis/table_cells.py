"""Table cells for counts, settings and estimates."""

from collections.abc import Callable
from typing import Any

from purejaxdqn.analysis.table_layout import Cell
from purejaxdqn.config.formatting import format_value
from purejaxdqn.statistics.intervals import Estimate, format_interval, make_formatter


def make_count_cell(count: int) -> Cell:
    """Return a cell that shows `count` with thousands separators."""
    return Cell(f"{count:,}", value=count)


def make_value_cell(value: Any) -> Cell:
    """Return a cell that shows `value` like a setting. It is exported as a number if it is one."""
    return Cell(format_value(value), value=value if type(value) in (int, float) else None)


def make_estimate_cell(estimate: Estimate, formatter: Callable[[float], str] | None = None) -> Cell:
    """Return a cell of `estimate` and its interval. `formatter` defaults to `make_formatter`'s."""
    formatter = formatter or make_formatter(estimate)
    return Cell(formatter(estimate.value), format_interval(estimate, formatter), estimate)
