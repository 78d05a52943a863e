"""The overview of many environments: one row or panel for each, and one column for each method."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from purejaxdqn.analysis.aggregate import group_by_method
from purejaxdqn.analysis.comparison_data import ComparisonData
from purejaxdqn.analysis.ranking import RankedRun
from purejaxdqn.analysis.table_layout import Cell, Row, Table, make_table
from purejaxdqn.statistics.intervals import format_number

MAX_TABLE_METHODS = 10
BEST_MARK, WORSE_MARK = "*", "<"

type RunsByMethod = dict[str, list[RankedRun]]  # a method's runs are pooled


class Overview(NamedTuple):
    methods: list[str]  # the aggregate's, best first, and then the others
    runs_by_env: dict[str, RunsByMethod]  # in the order of `methods`
    caption_suffix: str  # counts the omitted runs; empty if there are none

    def select_names(self, get_short_name: Callable[[RankedRun], str]) -> list[str]:
        """Name each environment by `get_short_name` of a run on it, unless two names are equal."""
        runs = [next(iter(by_method.values()))[0] for by_method in self.runs_by_env.values()]
        names = list(map(get_short_name, runs))
        return names if len(set(names)) == len(names) else list(self.runs_by_env)


def make_overview(comparison: ComparisonData, max_methods: int) -> Overview:
    """Arrange the runs of the best `max_methods` methods. `comparison` must have an aggregate."""
    assert comparison.aggregate
    groups = group_by_method(comparison.runs)
    ranked_methods = [method.method for method in comparison.aggregate.methods]
    methods = list(dict.fromkeys([*ranked_methods, *groups]))[:max_methods]
    runs_by_env = {}
    for env in dict.fromkeys(run.environment for run in comparison.runs):
        if runs := {method: groups[method][env] for method in methods if env in groups[method]}:
            runs_by_env[env] = runs
    shown_count = sum(len(runs) for method in methods for runs in groups[method].values())
    suffix = f" Only {shown_count:,} of the {len(comparison.runs):,} runs are shown."
    return Overview(methods, runs_by_env, suffix if shown_count < len(comparison.runs) else "")


def pool_returns(runs: list[RankedRun]) -> np.ndarray:
    """Return the final return of every seed of `runs`, with diverged seeds imputed."""
    return np.concatenate([run.imputed_returns for run in runs])


def make_overview_table(comparison: ComparisonData) -> Table:
    """Return each method's mean final return on each environment of `comparison`."""
    overview = make_overview(comparison, MAX_TABLE_METHODS)
    significant_pairs = {(pair.a, pair.b) for pair in comparison.pairs if pair.better}
    # The header must differ from every method's name.
    env_header = "environment"
    while env_header in overview.methods:
        env_header += " name"
    env_names = overview.select_names(lambda run: run.env_name)
    rows: list[Row] = [
        {env_header: Cell(env)}
        | dict.fromkeys(overview.methods)
        | _make_mean_cells(runs_by_method, significant_pairs)
        for env, runs_by_method in zip(env_names, overview.runs_by_env.values(), strict=True)
    ]
    caption = overview.caption_suffix
    if len(overview.methods) > 1:
        caption = (
            f"{BEST_MARK} marks the highest mean, and {WORSE_MARK} a significantly lower one, "
            f"corrected for the pairs within that environment.{caption}"
        )
    return make_table("Mean final return on each environment", caption.strip(), rows)


def _make_mean_cells(runs_by_method: RunsByMethod, significant_pairs: set[tuple[str, str]]) -> Row:
    means = {method: float(pool_returns(runs).mean()) for method, runs in runs_by_method.items()}
    max_mean = max(means.values())
    best_runs = [run for name in means if means[name] == max_mean for run in runs_by_method[name]]
    cells: Row = {}
    for method, runs in runs_by_method.items():
        text = format_number(means[method])
        if means[method] == max_mean and len(means) > 1:
            text += f" {BEST_MARK}"
        elif all(any((a.name, b.name) in significant_pairs for a in best_runs) for b in runs):
            text += f" {WORSE_MARK}"
        cells[method] = Cell(text, value=means[method])
    return cells
