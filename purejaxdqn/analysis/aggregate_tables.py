"""The tables of an aggregate over environments."""

from purejaxdqn.analysis import normalization
from purejaxdqn.analysis.aggregate import Aggregate
from purejaxdqn.analysis.table_cells import make_count_cell, make_estimate_cell, make_value_cell
from purejaxdqn.analysis.table_layout import Cell, Row, Table, make_table
from purejaxdqn.config.formatting import format_list
from purejaxdqn.statistics.intervals import format_percent

SCALE_CAPTIONS = {
    normalization.HUMAN: "0 is a random agent's score, and 1 is a human's",
    normalization.GIVEN: "0 and 1 are the returns given for each environment",
    normalization.PRENORMALIZED: "The scores were already normalised",
    normalization.SOLVED: "0 is the worst return, and 1 is the solved threshold",
    normalization.BEST_SEED: "0 is the worst return, and 1 is the best seed's",
}


def make_aggregate_tables(aggregate: Aggregate) -> dict[str, Table]:
    """Return the tables of `aggregate`, by name. With one method, "improvement" has no rows."""
    return {
        "aggregate": _make_method_scores_table(aggregate),
        "improvement": _make_improvement_table(aggregate),
        "normalization": _make_normalization_table(aggregate),
    }


def _make_method_scores_table(aggregate: Aggregate) -> Table:
    rows: list[Row] = []
    for method in aggregate.methods:
        # The interquartile mean can trim away diverged seeds, so show their count too.
        diverged_count = sum(len(run.scores.diverged) for runs in method.runs for run in runs)
        row: Row = {"method": Cell(method.method)}
        for name, estimate in method.estimates.items():
            row[name] = make_estimate_cell(estimate, aggregate.format_score)
        row["diverged"] = make_count_cell(diverged_count) if diverged_count else None
        rows.append(row)
    title = f"{aggregate.score_name.capitalize()}s on {len(aggregate.normalization)} environments"
    caption = (
        f"{_describe_scale(aggregate)}. The median and the mean are over the environments' means. "
        "The optimality gap is the mean shortfall from 1. "
        f"Intervals are from a {aggregate.interval} bootstrap of the seeds within each environment."
    )
    return make_table(title, caption, rows)


def _describe_scale(aggregate: Aggregate) -> str:
    caption = SCALE_CAPTIONS[aggregate.scale]
    entries = aggregate.normalization.items()
    overridden = [env for env, entry in entries if entry.basis == normalization.GIVEN_BASIS]
    if overridden and aggregate.scale != normalization.GIVEN:
        caption += f", with the returns given for {format_list(overridden)}"
    return caption


def _make_improvement_table(aggregate: Aggregate) -> Table:
    rows: list[Row] = [
        {
            "A": Cell(pair.a),
            "B": Cell(pair.b),
            "chance that A beats B": make_estimate_cell(pair.probability, format_percent),
            "verdict": Cell("A is likelier to win" if pair.better else "cannot tell"),
        }
        for pair in aggregate.pairs
    ]
    caption = "One seed against another, on a random environment, regardless of the margin."
    if aggregate.corrected_for > 1:
        caption += f" The intervals hold for all {aggregate.corrected_for:,} pairs of methods."
    return make_table("Probability of improvement", caption, rows)


def _make_normalization_table(aggregate: Aggregate) -> Table:
    rows: list[Row] = [
        {
            "environment": Cell(env),
            "0 is": make_value_cell(entry.low),
            "1 is": make_value_cell(entry.high),
            "from": Cell(entry.basis),
        }
        for env, entry in aggregate.normalization.items()
    ]
    return make_table("Normalisation", "A normalised score is linear in the return.", rows)
