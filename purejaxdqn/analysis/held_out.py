"""The comparison of offline runs that have no environment, and therefore no score."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from purejaxdqn.analysis.table_layout import Cell, Row, Table, make_table
from purejaxdqn.config.formatting import format_value

CAPTION = (
    "Each is the mean over the seeds that did not diverge, with their range. These runs have no "
    "environment, so they have no score and no rank: a lower error need not be a better policy."
)


def make_held_out_table(results: Mapping[str, Any]) -> Table:
    """Return the final held-out metrics of `results`, with one row for each run's name."""
    names = sorted({name for result in results.values() for name in result.held_out})
    rows: list[Row] = []
    for run_name, result in results.items():
        seed_count, diverged_count = len(result.diverged), int(result.diverged.sum())
        row: Row = {
            "run": Cell(run_name),
            "seeds": Cell(format_value(seed_count), value=seed_count),
        }
        row |= {name: _make_mean_cell(result.held_out.get(name)) for name in names}
        row["diverged"] = (
            Cell(str(diverged_count), value=diverged_count) if diverged_count else None
        )
        rows.append(row)
    return make_table("Held-out errors", CAPTION, rows)


def _make_mean_cell(values: np.ndarray | None) -> Cell | None:
    if values is None or np.isnan(values).all():
        return None
    mean = float(np.nanmean(values))
    return Cell(f"{mean:.4g}", f"{np.nanmin(values):.4g} to {np.nanmax(values):.4g}", mean)
