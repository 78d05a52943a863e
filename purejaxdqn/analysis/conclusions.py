"""The sentences that state the results of a comparison."""

from purejaxdqn.analysis.aggregate import Aggregate, Improvement
from purejaxdqn.analysis.comparison_data import ComparisonData, SweepSummary
from purejaxdqn.analysis.pairs import Pair
from purejaxdqn.analysis.ranking import RankedRun, group_by_environment
from purejaxdqn.config.formatting import format_count, format_list, format_point
from purejaxdqn.statistics.intervals import (
    format_estimate,
    format_interval,
    format_percent,
    make_formatter,
)

MAX_DESCRIBED_PAIRS = 3  # with more pairs, only each environment's best run is described
MAX_DESCRIBED_ENVIRONMENTS = 6


def list_conclusions(comparison: ComparisonData) -> list[str]:
    """Return the sentences about the aggregate of `comparison`, and then those about its runs."""
    aggregate = comparison.aggregate
    return (describe_aggregate(aggregate) if aggregate else []) + describe_runs(comparison)


def describe_runs(comparison: ComparisonData) -> list[str]:
    """Return the sentences about the runs, pairs and sweeps of `comparison`."""
    runs_by_env = group_by_environment(comparison.runs)
    sentences = []
    if comparison.unscored:
        sentences.append(
            f"Without an environment, {format_list(list(comparison.unscored))} cannot be ranked; "
            "to score a run, call evaluate with eval_env."
        )
    if len(runs_by_env) > 1 and not (comparison.aggregate and comparison.aggregate.pairs):
        sentences.append(
            "Runs on different environments are not ranked against each other, because their "
            f"returns measure different tasks: {format_list(list(runs_by_env))}."
        )
    if len(comparison.runs) == 1:
        sentences.append(_describe_single_run(comparison.runs[0]))
    best_runs = [runs[0] for runs in runs_by_env.values() if len(runs) > 1]
    if len(comparison.pairs) <= MAX_DESCRIBED_PAIRS:
        significant_first = sorted(comparison.pairs, key=lambda pair: not pair.better)
        sentences += map(describe_pair, significant_first)
    elif len(best_runs) <= MAX_DESCRIBED_ENVIRONMENTS:
        sentences += [_describe_best_run(run, comparison.pairs) for run in best_runs]
    sentences += [_describe_winner(sweep) for sweep in comparison.sweeps if sweep.winner]
    return sentences


def describe_pair(pair: Pair) -> str:
    """Return a sentence that names the better run of `pair`, or says why that is undecided."""
    a, b, difference = pair.a, pair.b, pair.difference
    if pair.better:
        return (
            f"{a} is better than {b}: its mean return is higher by {format_estimate(difference)}."
        )
    if pair.depends_on_divergence:
        return (
            f"Cannot tell whether {a} or {b} has the higher mean: "
            "it depends on the returns of the diverged seeds, which are unknown."
        )
    if pair.identical:
        reason = "their scores are identical, seed for seed"
    elif difference.low is None:
        reason = "no result from so few could be statistically significant"
    else:
        reason = f"the first minus the second could be anything from {format_interval(difference)}"
    return f"Cannot tell with this many seeds whether {a} or {b} has the higher mean: {reason}."


def describe_aggregate(aggregate: Aggregate) -> list[str]:
    """Return sentences on the best method of `aggregate`, its pairs, and what it excludes."""
    best = aggregate.methods[0]
    statistic = "the highest interquartile mean" if aggregate.pairs else "an interquartile mean"
    interval = format_interval(best.iqm, aggregate.format_score)
    sentences = [
        f"Over {len(aggregate.normalization)} environments, {best.method} has {statistic} "
        f"of {aggregate.score_name}s: {aggregate.format_score(best.iqm.value)} ({interval})."
    ]
    if len(aggregate.pairs) <= MAX_DESCRIBED_PAIRS:
        sentences += map(_describe_improvement, aggregate.pairs)
    else:
        sentences += _describe_best_method(best.method, aggregate.pairs)
    if aggregate.unreferenced:
        sentences.append(
            f"The aggregate excludes {format_list(aggregate.unreferenced)}, for lack of reference "
            "scores; to include an environment, give its returns for 0 and 1 with --normalize."
        )
    return sentences


def _describe_best_method(method: str, pairs: list[Improvement]) -> list[str]:
    opponents = [
        (pair.b if pair.a == method else pair.a, pair.better)
        for pair in pairs
        if method in (pair.a, pair.b)
    ]
    wins = [name for name, winner in opponents if winner == method]
    losses = [name for name, winner in opponents if winner == name]
    undecided = [name for name, winner in opponents if winner is None]
    names_by_claim = {
        f"A seed of {method} is likelier to win than to lose": wins,
        f"A seed of {method} is likelier to lose than to win": losses,
        f"Cannot tell with this many seeds whether {method} is likelier to win": undecided,
    }

    def format_opponents(names: list[str]) -> str:
        return "each other method" if len(names) == len(opponents) else format_list(names)

    return [
        f"{claim} against {format_opponents(names)}."
        for claim, names in names_by_claim.items()
        if names
    ]


def _describe_improvement(pair: Improvement) -> str:
    interval = format_interval(pair.probability, format_percent)
    probability = f"{format_percent(pair.probability.value)} ({interval})"
    if pair.better:
        return (
            f"A seed of {pair.a} is likelier to beat one of {pair.b} than to lose: "
            f"the probability is {probability}."
        )
    return (
        f"Cannot tell with this many seeds whether {pair.a} or {pair.b} is likelier to win: "
        f"the first wins with probability {probability}."
    )


def _describe_single_run(run: RankedRun) -> str:
    if run.result.diverged.all():
        return f"{run.name} has no score, because every seed diverged."
    seeds = format_count(len(run.result.eval_return), "seed")
    return f"{run.name} has a mean return of {format_estimate(run.scores.mean)} over {seeds}."


def _describe_best_run(run: RankedRun, pairs: list[Pair]) -> str:
    worse_runs = [pair.b for pair in pairs if pair.a == run.name and pair.better]
    undecided_runs = [pair.b for pair in pairs if pair.a == run.name and not pair.better]
    mean = make_formatter(run.scores.mean)(run.scores.mean.value)
    text = f"On {run.environment}, no run has a higher mean return than {run.name}, with {mean}."
    if worse_runs:
        text += f" It is better than {format_list(worse_runs)}."
    if undecided_runs:
        names = format_list(undecided_runs)
        text += f" Cannot tell with this many seeds whether it is better than {names}."
    return text


def _describe_winner(sweep: SweepSummary) -> str:
    assert sweep.winner and sweep.winner_scores and sweep.winner_settings is not None
    seeds = format_count(len(sweep.winner.eval_return), "new seed")
    text = (
        f"The winner of {sweep.name} ({format_point(sweep.winner_settings)}) scored "
        f"{format_estimate(sweep.winner_scores.mean)} on {seeds}. Report that score: "
        "its score in the sweep is inflated by selection bias."
    )
    if sweep.winner.config.init_from:
        text += " It started from the same pretrained agents as the sweep, so some bias remains."
    return text
