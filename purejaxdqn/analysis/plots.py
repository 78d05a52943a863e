"""Selecting the plots of a comparison, and converting its runs to the data that they take."""

import collections
import re
from collections.abc import Iterable, Iterator

from purejaxdqn.analysis.aggregate import Aggregate, MethodScores
from purejaxdqn.analysis.comparison_data import ComparisonData, SweepSummary
from purejaxdqn.analysis.overview import make_overview
from purejaxdqn.analysis.overview_plot import plot_overview
from purejaxdqn.analysis.pairs import Pair
from purejaxdqn.analysis.ranking import RankedRun, get_training_scale
from purejaxdqn.config.formatting import get_point
from purejaxdqn.plotting import aggregates, curves, final_returns, sweeps
from purejaxdqn.plotting.series import Series
from purejaxdqn.plotting.style import (
    MAX_LINES,
    LineStyles,
    Plot,
    assign_line_styles,
    use_paper_style,
)

type PlotsBySection = dict[str, list[Plot]]


def make_plots(comparison: ComparisonData, requested_name: str | None = None) -> PlotsBySection:
    """Return the plots of `comparison`, by the report's section. A missing section is empty.

    If it has an overview, the only environment with plots is that of the plot `requested_name`.
    """
    # Runs that differ only in `env_params` have returns in the same units, so they share axes.
    runs_by_env: dict[str, list[RankedRun]] = {}
    for run in comparison.runs:
        runs_by_env.setdefault(run.env_name, []).append(run)
    styles = _assign_styles(comparison, runs_by_env.values())

    sections: PlotsBySection = collections.defaultdict(list)
    with use_paper_style():
        if comparison.aggregate:
            sections["aggregate"] = _plot_aggregate(comparison.aggregate, styles)
        if comparison.has_overview:
            sections["environments"] = [plot_overview(comparison, styles)]
        for env_number, (env, runs) in enumerate(runs_by_env.items(), start=1):
            suffix = f"-{env_number}-{_to_slug(env)}" if len(runs_by_env) > 1 else ""
            if comparison.has_overview and not str(requested_name).endswith(suffix):
                continue
            has_eval_env = any(run.result.config.has_eval_env for run in runs)
            has_same_params = len({run.environment for run in runs}) == 1
            title = runs[0].environment if has_eval_env and has_same_params else env
            for section, plots in _plot_environment(title, runs, comparison, styles).items():
                sections[section] += [
                    plot._replace(name=_to_slug(plot.name) + suffix) for plot in plots
                ]
    return sections


def _assign_styles(comparison: ComparisonData, groups: Iterable[list[RankedRun]]) -> LineStyles:
    """Assign a style to each plotted run and method, in input order and not by rank."""
    plotted = {run.label for runs in groups for run in _select_best_runs(runs)}
    if comparison.aggregate:
        plotted |= {method.method for method in comparison.aggregate.methods[:MAX_LINES]}
    runs = sorted(comparison.runs, key=lambda run: run.input_index)
    labels = [label for run in runs for label in (run.method, run.label)]
    # The overview's methods come first, so that their colours are distinct.
    methods = make_overview(comparison, MAX_LINES).methods if comparison.has_overview else []
    first_labels = [label for label in labels if label in methods]
    return assign_line_styles([*first_labels, *(label for label in labels if label in plotted)])


def _select_best_runs(runs: list[RankedRun]) -> list[RankedRun]:
    """Return the `MAX_LINES` best of `runs`, in input order."""
    best_runs = sorted(runs, key=lambda run: run.rank)[:MAX_LINES]
    return sorted(best_runs, key=lambda run: run.input_index)


def _plot_environment(
    env: str, runs: list[RankedRun], comparison: ComparisonData, styles: LineStyles
) -> PlotsBySection:
    best_runs = [_to_run_curves(run) for run in _select_best_runs(runs)]
    has_eval_env = any(run.result.config.has_eval_env for run in runs)
    training_env = "each run's training environment" if has_eval_env else env
    caption_suffix = ""
    if len(runs) > MAX_LINES:
        caption_suffix = f" Only the {MAX_LINES} highest-ranked of {len(runs):,} runs are shown."

    def extend_captions(*plots: Plot | None) -> list[Plot]:
        return [plot._replace(caption=plot.caption + caption_suffix) for plot in plots if plot]

    return {
        "final_returns": _plot_final_returns(env, runs, comparison.pairs, styles),
        "curves": extend_captions(
            curves.plot_training_curves(training_env, best_runs, styles),
            curves.plot_greedy_curves(env, best_runs, styles),
        ),
        "values": extend_captions(*curves.plot_value_estimates(env, best_runs, styles)),
        "extra_metrics": curves.plot_extra_metrics(env, best_runs, styles),
        "sweeps": list(_plot_sweeps(env, runs, comparison.sweeps)),
    }


def _plot_final_returns(
    env: str, runs: list[RankedRun], pairs: list[Pair], styles: LineStyles
) -> list[Plot]:
    returns = [
        final_returns.FinalReturns(run.label, run.result.eval_return, run.scores.mean, run.scale)
        for run in runs
    ]
    labels = {run.name: run.label for run in runs}
    differences = [
        final_returns.Difference(labels[pair.a], labels[pair.b], pair.difference)
        for pair in pairs
        if pair.a in labels
    ]
    plots = [
        final_returns.plot_final_returns(env, returns, styles),
        final_returns.plot_differences(env, differences),
    ]
    return [plot for plot in plots if plot]


def _plot_sweeps(env: str, runs: list[RankedRun], summaries: list[SweepSummary]) -> Iterator[Plot]:
    for sweep_number, sweep in enumerate(summaries, start=1):
        points = [
            sweeps.SweepPoint(
                name=run.name,
                settings=get_point(run.result.config, sweep.axes),
                mean=run.scores.mean,
                solved_threshold=run.scale.solved,
            )
            for run in runs
            if run.name in sweep.points
        ]
        if not points:
            continue
        for plot in sweeps.plot_sweep(env, points, sweep.random):
            yield plot._replace(
                name=f"sweep-{sweep_number}-{plot.name}",
                caption=f"{sweep.name}, on {env}. {plot.caption}",
            )


def _plot_aggregate(aggregate: Aggregate, styles: LineStyles) -> list[Plot]:
    estimates = {method.method: method.estimates for method in aggregate.methods}
    probabilities = {(pair.a, pair.b): pair.probability for pair in aggregate.pairs}
    strata_by_method, curves_by_method = {}, {}
    for method in aggregate.methods[:MAX_LINES]:
        strata_by_method[method.method] = method.scores
        if method_curves := _get_normalized_curves(method, aggregate):
            curves_by_method[method.method] = method_curves
    env_count, interval = len(aggregate.normalization), aggregate.interval
    score_name = aggregate.score_name
    plots = [
        aggregates.plot_aggregate_scores(estimates, score_name, env_count, interval, styles),
        aggregates.plot_improvements(probabilities),
        aggregates.plot_performance_profiles(strata_by_method, score_name, interval, styles),
        aggregates.plot_sample_efficiency(curves_by_method, score_name, interval, styles),
    ]
    return [plot for plot in plots if plot]


def _get_normalized_curves(
    method: MethodScores, aggregate: Aggregate
) -> aggregates.MethodCurves | None:
    """Return the normalised greedy returns of the runs of `method`, or None if any has no curve."""
    method_curves = []
    for runs, normalization in zip(method.runs, aggregate.normalization.values(), strict=True):
        env_curves = []
        for run in runs:
            if (curve := run.get_series("eval_return")) is None:
                return None
            env_curves.append(Series(curve.steps, normalization.apply(curve.values)))
        method_curves.append(env_curves)
    return method_curves


def _to_run_curves(run: RankedRun) -> curves.RunCurves:
    return curves.RunCurves(
        label=run.label,
        scale=run.scale,
        training_scale=get_training_scale(run.result, run.scale),
        final_mean=run.scores.mean.value,
        training_returns=run.get_series("episode_return"),
        greedy_returns=run.get_series("eval_return"),
        metrics=run.result.metrics if run.has_metrics else None,
        diverged=run.result.diverged,
        eval_epsilon=run.result.config.eval_epsilon,
    )


def _to_slug(text: str) -> str:
    """Return `text` in a form that is safe in a file name."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", text)[:100]
