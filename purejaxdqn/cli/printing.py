"""Printing of results on stdout."""

import numpy as np

from purejaxdqn.analysis.tables import format_aggregate, format_ranking
from purejaxdqn.config.formatting import escape_unprintable, format_count, format_point, get_point
from purejaxdqn.plotting.labels import describe_scored_env
from purejaxdqn.statistics.intervals import Estimate, format_interval, make_formatter
from purejaxdqn.statistics.scores import explain_wide_interval, get_coverage_warning
from purejaxdqn.storage.result import Result, Scored
from purejaxdqn.sweeps.result import SweepResult

MAX_LISTED_SEEDS = 20
LABEL_WIDTH = 23


def print_result(result: Result) -> None:
    """Print the scores, step counts, timing and directory of a run's `result`."""
    compile_seconds, train_seconds = result.timing
    steps_per_second = result.config.seeds * result.env_steps / train_seconds
    steps = "" if result.config.offline else f"{result.env_steps:,} steps, "
    rows = {
        "each seed": f"{steps}{result.updates:,} updates",
        "time": f"compile {compile_seconds:.1f} s, train {train_seconds:.1f} s "
        f"({steps_per_second:,.0f} steps/s)",
        "saved in": str(result.folder),
    }
    if result.stopped_early:
        stop = f"at step {result.env_steps:,} of {result.config.total_steps:,}"
        rows = {"stopped early": stop} | rows
    _print_final_scores(result, rows)


def print_sweep(sweep: SweepResult) -> None:
    """Print the ranking of `sweep`, then its winner's scores or the reason that it has none."""
    if not sweep.ranking:
        print(f"\n{sweep.comparison()}\n\nWithout --env there is no score, so there is no winner.")
        return
    print(f"\n{format_ranking(sweep.ranking)}")
    winner = sweep.winner
    if winner is None:
        _print_no_winner(sweep)
        return
    assert winner.folder is not None
    print(f"\nThe winner is {format_point(get_point(winner.config, sweep.axes))}.")
    print("Selection inflates its score in the ranking, so quote these scores, from new seeds.")
    if winner.config.init_from:
        print("The new seeds start from the same pretrained weights, so some bias remains.")
    _print_final_scores(winner, {"settings": str(winner.folder / "config.toml")})


def print_scores(episodes: str, result: Scored, extra_rows: dict[str, str]) -> None:
    """Print a table of statistics over seeds.

    Args:
        episodes: the evaluation's description for the heading, such as "20 episodes".
        result: the run or the evaluation.
        extra_rows: text to append to the table, by label.
    """
    returns, scores, scale = result.eval_return, result.scores, result.scale
    seed_count, solved_fraction = len(returns), scores.solved_share
    has_scores = len(scores.diverged) < seed_count
    rows = {}
    if has_scores:
        rows["mean"] = _format_estimate(scores.mean)
        rows["interquartile mean"] = _format_estimate(scores.iqm)
    if solved_fraction is not None:
        rows[f"solved ({scale.solved:g} or more)"] = (
            f"{scores.solved} of {seed_count}  "
            f"(95% interval {solved_fraction.low:.0%} to {solved_fraction.high:.0%})"
        )
    if scores.worst_seed in scores.diverged:
        worst_return = "diverged"
    else:
        worst_return = make_formatter(scores.mean)(returns[scores.worst_seed])
    rows["worst"] = f"seed {scores.worst_seed}, {worst_return}"
    if scores.diverged:
        seeds = ", ".join(map(str, scores.diverged[:MAX_LISTED_SEEDS]))
        if len(scores.diverged) > MAX_LISTED_SEEDS:
            seeds += ", ..."
        penalty = f", counted as {scale.worst:g}" if has_scores else ""
        rows["diverged"] = f"{len(scores.diverged)} of {seed_count}{penalty}: {seeds}"

    epsilon = result.config.eval_epsilon
    quantity = f"Return with ε = {epsilon:g}" if epsilon else "Greedy return"
    _print_rows(f"{quantity} over {episodes}", rows | extra_rows)
    if has_scores and (warning := get_coverage_warning(returns, scale)):
        print(f"{warning}.")
    elif has_scores and (explanation := explain_wide_interval(returns, scores.mean, scale)):
        print(f"{explanation}.")


def _print_rows(heading: str, rows: dict[str, str]) -> None:
    print(f"\n{heading}")
    for label, text in rows.items():
        print(f"  {label:<{LABEL_WIDTH - 1}} {text}")


def _print_final_scores(result: Result, extra_rows: dict[str, str]) -> None:
    metrics = result.final_info | result.held_out
    rows = {escape_unprintable(name): _format_mean(x) for name, x in metrics.items()}
    if not result.config.has_score:
        if result.diverged.any():
            rows["diverged"] = f"{result.diverged.sum()} of {len(result.diverged)}"
        _print_rows("No score, because the run has no --env", rows | extra_rows)
        return
    noun = "fresh episode" if result.stopped_early else "episode"
    episodes = format_count(result.config.eval_episodes, noun)
    if result.config.has_eval_env:
        episodes += f" on {describe_scored_env(result.config)}"
    print_scores(episodes, result, rows | extra_rows)


def _format_mean(values: np.ndarray) -> str:
    """Format the mean and the range of `values`, over the seeds that have one."""
    measured = values[~np.isnan(values)]
    if not measured.size:
        return "not measured"
    seeds = format_count(measured.size, "seed")
    return f"{measured.mean():.4g}  (mean of {seeds}, {measured.min():.4g} to {measured.max():.4g})"


def _print_no_winner(sweep: SweepResult) -> None:
    if all(point.result.diverged.all() for point in sweep.ranking):
        print("\nEvery seed diverged, so there is no winner.")
    elif len({point.environment for point in sweep.ranking}) > 1:
        print("\nDifferent environments are not ranked, so there is no winner.")
        comparison = sweep.comparison()
        if comparison.aggregate:
            print(f"\n{format_aggregate(comparison)}")
    else:
        print("\nAll points ended with identical weights, so there is no winner.")


def _format_estimate(estimate: Estimate) -> str:
    if estimate.low is None:
        interval = "one seed gives no interval"
    else:
        interval = f"95% interval {format_interval(estimate)}"
    return f"{make_formatter(estimate)(estimate.value)}  ({interval})"
