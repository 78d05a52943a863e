"""The tables of a comparison. Their names and column headers also appear in exported files."""

from purejaxdqn.analysis.aggregate_tables import make_aggregate_tables
from purejaxdqn.analysis.comparison_data import ComparisonData
from purejaxdqn.analysis.conclusions import describe_aggregate
from purejaxdqn.analysis.held_out import make_held_out_table
from purejaxdqn.analysis.overview import make_overview_table
from purejaxdqn.analysis.pairs import Pair
from purejaxdqn.analysis.ranking import RankedRun
from purejaxdqn.analysis.table_cells import make_count_cell, make_estimate_cell, make_value_cell
from purejaxdqn.analysis.table_layout import (
    Cell,
    Row,
    Table,
    format_sentences,
    format_table,
    make_table,
)
from purejaxdqn.config.formatting import describe_eval_policy, escape_unprintable
from purejaxdqn.statistics.intervals import Estimate, format_percent
from purejaxdqn.statistics.learning_speed import StepsToSolve

# The tables that have a row for each run, pair or environment, and that an overview replaces.
DETAIL_TABLES = ("normalization", "settings", "finals", "speeds", "pairs")


def make_tables(comparison: ComparisonData) -> dict[str, Table]:
    """Return the non-empty tables of `comparison`, by name, in the order of their display."""
    tables = make_aggregate_tables(comparison.aggregate) if comparison.aggregate else {}
    if comparison.has_overview:
        tables["environments"] = make_overview_table(comparison)
    tables |= {
        "settings": _make_settings_table(comparison),
        "finals": make_final_scores_table(comparison.runs),
        "speeds": _make_speed_table([run for run in comparison.runs if run.has_metrics]),
        "pairs": _make_pairs_table(comparison.pairs),
        "held-out": make_held_out_table(comparison.unscored),
    }
    return {name: table for name, table in tables.items() if table.rows}


def make_final_scores_table(runs: list[RankedRun]) -> Table:
    """Return the table of final greedy returns, with one row for each of `runs`."""
    env_count = len({run.environment for run in runs})
    rows: list[Row] = []
    for run in runs:
        scores, solved = run.scores, run.scores.solved_share
        rows.append(
            {
                "run": Cell(run.name),
                "environment": Cell(run.environment) if env_count > 1 else None,
                "seeds": make_count_cell(len(run.result.eval_return)),
                "mean": make_estimate_cell(scores.mean),
                "interquartile mean": make_estimate_cell(scores.iqm),
                "diverged": make_count_cell(len(scores.diverged)) if scores.diverged else None,
                "solved": make_estimate_cell(solved, format_percent) if solved else None,
            }
        )
    title = f"Final {describe_eval_policy(*(run.result.config for run in runs))} return"
    if env_count == 1:
        title += f" on {runs[0].environment}"
    caption = "The interquartile mean excludes the lowest and the highest quarter of the seeds."
    return make_table(title, caption, rows)


def format_ranking(runs: list[RankedRun]) -> str:
    """Return the final scores of `runs` as text, with each run's rank in its environment."""
    table = make_final_scores_table(runs)
    rows = [[Cell(str(run.rank)), *row] for run, row in zip(runs, table.rows, strict=True)]
    return format_table(Table(table.title, "", ["rank", *table.columns], rows))


def format_aggregate(comparison: ComparisonData) -> str:
    """Return the tables and conclusions of `comparison.aggregate` as text, or "" if it is None."""
    if (aggregate := comparison.aggregate) is None:
        return ""
    tables = make_aggregate_tables(aggregate)
    # The most important table comes last, so that it stays visible after a sweep's output.
    sections = [format_table(table) for table in reversed(tables.values()) if table.rows]
    return "\n\n".join([*sections, format_sentences(describe_aggregate(aggregate))])


def _make_settings_table(comparison: ComparisonData) -> Table:
    """Return the differing settings. The longer of the two dimensions runs down the rows."""
    title = "Settings that differ"
    names = [run.name for run in comparison.runs if run.was_trained]
    cells_by_setting = {
        escape_unprintable(setting): {name: make_value_cell(values[name]) for name in names}
        for setting, values in comparison.differing_settings.items()
    }
    if 0 < len(cells_by_setting) <= len(names):
        rows = [
            [Cell(name), *(cells[name] for cells in cells_by_setting.values())] for name in names
        ]
        return Table(title, "", ["run", *cells_by_setting], rows)
    rows = [[Cell(setting), *cells.values()] for setting, cells in cells_by_setting.items()]
    return Table(title, "", ["setting", *names], rows)


def _make_speed_table(runs: list[RankedRun]) -> Table:
    rows = []
    for run in runs:
        area = run.area_under_curve
        row: Row = {
            "run": Cell(run.name),
            "area under the curve": make_estimate_cell(area) if area else None,
            "steps to solve": None,
            "ever solved": None,
        }
        if steps := run.steps_to_solve:
            row["steps to solve"] = _make_steps_cell(steps, run.result.env_steps)
            row["ever solved"] = Cell(f"{steps.seeds:,} of {len(run.result.eval_return):,}")
        rows.append(row)
    caption = "The area is the training curve's mean height."
    if any(run.steps_to_solve for run in runs):
        caption += " Steps to solve is the step by which half the seeds had passed an evaluation."
    return make_table("Speed of learning", caption, rows)


def _make_pairs_table(pairs: list[Pair]) -> Table:
    rows: list[Row] = [
        {
            "A": Cell(pair.a),
            "B": Cell(pair.b),
            "difference": make_estimate_cell(pair.difference),
            "chance that A beats B": make_estimate_cell(
                pair.probability_of_improvement, format_percent
            ),
            "verdict": Cell("A is better" if pair.better else "cannot tell"),
        }
        for pair in pairs
    ]
    caption = (
        "The difference and the verdict are on mean returns. The chance is the probability that a "
        "random seed of A outscores one of B; a tie counts half."
    )
    return make_table("Pairs", caption, rows)


def _make_steps_cell(steps: StepsToSolve, final_step: int) -> Cell:
    def format_step(step: int | None) -> str:
        return f"over {final_step:,}" if step is None else f"{step:,}"

    if steps.low is None:  # the whole interval is after the end of the run
        interval = ""
    elif steps.low == 0:
        interval = "no interval"
    else:
        interval = f"{format_step(steps.low)} to {format_step(steps.high)}"
    return Cell(format_step(steps.median), interval, Estimate(steps.median, steps.low, steps.high))
