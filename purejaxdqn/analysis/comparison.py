"""The public `compare` function and its result."""

import dataclasses
import html
from typing import TYPE_CHECKING, Any

import pandas as pd

from purejaxdqn.analysis.comparison_data import ComparisonData
from purejaxdqn.analysis.conclusions import describe_aggregate, describe_runs, list_conclusions
from purejaxdqn.analysis.normalization import ReturnRanges
from purejaxdqn.analysis.notes import list_notes
from purejaxdqn.analysis.serialization import serialize_comparison
from purejaxdqn.analysis.sources import Sources, load_runs
from purejaxdqn.analysis.table_files import format_csv, format_latex, to_data_frame
from purejaxdqn.analysis.table_layout import Table, format_sentences, format_table
from purejaxdqn.analysis.tables import DETAIL_TABLES, make_tables
from purejaxdqn.config.fields import validate_choice
from purejaxdqn.statistics.stratified import SMALL_SAMPLE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_PLOTS = ("sample-efficiency", "aggregate", "greedy-curves")  # in order of preference
MAX_NOTEBOOK_ROWS = 10


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison(ComparisonData):
    """The result of `compare`. Printing it gives the output of `purejaxdqn compare`.

    Attributes:
        runs: each run's statistics, grouped by environment and best first within each.
        pairs: the comparisons of two runs on one environment.
        corrected_for: the largest number of possible pairs on one environment. A pair's intervals
            are corrected for the pairs of its own environment.
        differing_settings: the values of the settings that differ, by setting and then by run.
        sweeps: each sweep's points and winner.
        aggregate: the comparison of methods over several environments, or None.
        unscored: by name, the `Result` of each offline run without an environment. These are not
            in `runs`.
    """

    def __repr__(self) -> str:
        tables, notes, sections = make_tables(self), list_notes(self), []
        if self.aggregate:
            sections.append(format_table(tables.pop("aggregate")))
            sections.append(format_sentences(describe_aggregate(self.aggregate)))
        if self.has_overview:
            omitted = [name for name in DETAIL_TABLES if tables.pop(name, None)]
            notes.append(f"--tables and to_frame give the other tables: {', '.join(omitted)}.")
        sections += map(format_table, tables.values())
        # The runs' conclusions come last, so that they stay visible in a terminal.
        sections += [format_sentences(notes), format_sentences(describe_runs(self))]
        return "\n\n".join(filter(None, sections))

    def _repr_html_(self) -> str:
        """Return the main table and the conclusions, for a notebook."""
        table = self._get_table("aggregate" if self.aggregate else "finals")
        rows = [[cell.full_text for cell in row] for row in table.rows]
        frame = pd.DataFrame(rows, columns=table.columns)
        content = f"<b>{html.escape(table.title)}</b>"
        content += frame.to_html(index=False, max_rows=MAX_NOTEBOOK_ROWS)
        content += "".join(f"<p>{html.escape(text)}</p>" for text in list_conclusions(self))
        # The class stops MathJax from interpreting dollar signs in run names.
        return f'<div class="tex2jax_ignore">{content}</div>'

    def to_frame(self, table: str = "finals") -> pd.DataFrame:
        """Return one of the tables as a data frame.

        Args:
            table: "settings", "finals", "speeds", "pairs", "normalization", "aggregate",
                "improvement", "environments" or "held-out". The default has one row for each run.

        Returns:
            A data frame with numeric columns. An estimate has the three columns NAME, "NAME low"
            and "NAME high".

        Raises:
            InputError: if this comparison has no such table.
        """
        return to_data_frame(self._get_table(table))

    def to_csv(self, table: str = "finals") -> str:
        """Return one of the tables as CSV.

        Args:
            table: a name that `to_frame` accepts.

        Returns:
            The CSV text. Text that a spreadsheet would read as a formula starts with an apostrophe.

        Raises:
            InputError: if this comparison has no such table.
        """
        return format_csv(self._get_table(table))

    def to_latex(self, table: str = "finals") -> str:
        """Return one of the tables as LaTeX.

        Args:
            table: a name that `to_frame` accepts.

        Returns:
            A `tabular` environment, which needs the booktabs package.

        Raises:
            InputError: if this comparison has no such table.
        """
        return format_latex(self._get_table(table))

    def plot(self, name: str | None = None) -> Figure:
        """Return one of the report's figures.

        Args:
            name: the figure's name, such as "final-returns". The default is the learning curves.

        Returns:
            A Matplotlib figure.

        Raises:
            InputError: if this comparison has no such figure. The message lists those that it has.
        """
        from purejaxdqn.analysis.plots import make_plots  # imports Matplotlib, which is slow

        sections = make_plots(self, name).values()
        figures = {plot.name: plot.figure for section in sections for plot in section}
        name = name or next(name for name in (*DEFAULT_PLOTS, *figures) if name in figures)
        return figures[validate_choice("name", figures, name)]

    def as_dict(self) -> dict[str, Any]:
        """Return the data that `purejaxdqn compare --json` prints.

        Returns:
            A dict of strict JSON's types, with None for a missing value.
        """
        return serialize_comparison(self)

    def _get_table(self, name: str) -> Table:
        tables = make_tables(self)
        if name == "finals" and not self.runs:
            name = "held-out"
        return tables[validate_choice("table", tables, name)]


def compare(
    *runs: Sources,
    normalize: ReturnRanges | None = None,
    normalized: bool | None = None,
    interval: str = SMALL_SAMPLE,
) -> Comparison:
    """Rank runs, test their differences, and aggregate methods over environments.

    Args:
        *runs: run or sweep directories, the results of `run`, `sweep` or `evaluate`, scores in CSV
            files or data frames, or lists of those. A dict assigns names: to a run, to a list of
            one method's runs, or to a method's scores as `{environment: one for each seed}`.
        normalize: maps an environment to the returns `(low, high)` that count as 0 and 1 in the
            aggregate. Atari games default to their published random and human scores.
        normalized: whether the external scores are already normalised. By default they are returns,
            and are rejected if they are implausible as an Atari game's points.
        interval: the method of the aggregate's intervals: "small-sample", or "percentile" for the
            bootstrap that papers report.

    Returns:
        The comparison.

    Raises:
        InputError: if a run is missing, unfinished or invalid, or another argument is invalid.
    """
    return Comparison.from_runs(load_runs(runs), normalize, interval, normalized)
