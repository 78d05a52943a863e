"""Converting the overview of many environments to a grid of plots."""

import numpy as np

from purejaxdqn.analysis.comparison_data import ComparisonData
from purejaxdqn.analysis.normalization import HUMAN
from purejaxdqn.analysis.overview import Overview, make_overview, pool_returns
from purejaxdqn.analysis.ranking import RankedRun
from purejaxdqn.plotting import grid
from purejaxdqn.plotting.series import Series
from purejaxdqn.plotting.style import MAX_LINES, LineStyles, Plot

# In order of preference.
CURVE_TITLES = {
    "eval_return": "Evaluation return over environment steps",
    "episode_return": "Training return, with exploration, over environment steps",
}
MIN_CURVE_POINTS = 3  # fewer are only the evaluations before and after training


def plot_overview(comparison: ComparisonData, styles: LineStyles) -> Plot:
    """Plot a grid of the curves of `comparison` or, if it has none, of its final returns.

    Args:
        comparison: must have an aggregate.
        styles: must include the methods of `make_overview(comparison, MAX_LINES)`.
    """
    assert comparison.aggregate
    overview = make_overview(comparison, MAX_LINES)
    styles = {method: styles[method] for method in overview.methods}
    references = {env: entry.high for env, entry in comparison.aggregate.normalization.items()}
    reference_label = "human" if comparison.aggregate.scale == HUMAN else "normalised score 1"
    for metric, title in CURVE_TITLES.items():
        panels = _make_panels(overview, metric, references)
        if any(len(x.steps) >= MIN_CURVE_POINTS for panel in panels for x in panel.curves.values()):
            plot = grid.plot_curve_grid(title, panels, styles, reference_label)
            break
    else:
        plot = grid.plot_final_return_grid(panels, styles, reference_label)
    return plot._replace(caption=plot.caption + overview.caption_suffix)


def _make_panels(overview: Overview, metric: str, references: dict[str, float]) -> list[grid.Panel]:
    titles = overview.select_names(lambda run: run.game or run.env_name)
    return [
        grid.Panel(
            title=title,
            final_returns={method: pool_returns(runs) for method, runs in runs_by_method.items()},
            curves={
                method: curve
                for method, runs in runs_by_method.items()
                if (curve := _pool_curves(runs, metric))
            },
            reference_return=references.get(env),
        )
        for title, (env, runs_by_method) in zip(titles, overview.runs_by_env.items(), strict=True)
    ]


def _pool_curves(runs: list[RankedRun], metric: str) -> Series | None:
    """Return the curves of every seed of `runs`, from the first step at which all have a value."""
    curves = [curve for run in runs if (curve := run.get_series(metric))]
    if len(curves) < len(runs):
        return None
    steps = np.unique(np.concatenate([curve.steps for curve in curves]))
    steps = steps[steps >= max(curve.steps[0] for curve in curves)]
    return Series(steps, np.concatenate([curve.get_latest_values(steps) for curve in curves]))
