"""The comparison of methods over several environments, by their normalised scores."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from purejaxdqn.analysis.method_names import is_same_method
from purejaxdqn.analysis.normalization import (
    HUMAN,
    Normalizations,
    ReturnRanges,
    select_normalizations,
    validate_return_ranges,
)
from purejaxdqn.analysis.ranking import RankedRun, group_by_environment, select_pairs
from purejaxdqn.statistics import aggregates, stratified
from purejaxdqn.statistics.intervals import ALPHA, Estimate

MIN_SEEDS_FOR_SIGNIFICANCE = 4
MIN_WIDTH_FOR_TWO_DECIMALS = 0.1  # of the widest interval of an interquartile mean

type RunsByEnv = dict[str, list[RankedRun]]


class MethodScores(NamedTuple):
    """One method's scores. Its lists are in the order of `Aggregate.normalization`."""

    method: str
    iqm: Estimate
    median: Estimate  # of the environments' means
    mean: Estimate
    optimality_gap: Estimate
    scores: list[np.ndarray]  # for each environment, the normalised score of each seed
    runs: list[list[RankedRun]]  # for each environment, the runs whose seeds are pooled

    @property
    def estimates(self) -> dict[str, Estimate]:
        """The four statistics, by their names in tables and plots."""
        return {
            "interquartile mean": self.iqm,
            "median": self.median,
            "mean": self.mean,
            "optimality gap": self.optimality_gap,
        }


class Improvement(NamedTuple):
    """The probability, at least 0.5, that method `a` outscores `b`. Field names are JSON keys."""

    a: str
    b: str
    probability: Estimate
    better: str | None  # `a`, if the probability is significantly above 0.5


class Aggregate(NamedTuple):
    normalization: Normalizations
    methods: list[MethodScores]  # best first
    pairs: list[Improvement]
    left_out: list[str]  # the names of the runs that are excluded
    interval: str  # one of `stratified.INTERVAL_METHODS`
    scale: str  # what 0 and 1 mean on every environment, such as `normalization.HUMAN`
    unreferenced: list[str]  # the environments that are excluded because `scale` has no range there

    @property
    def corrected_for(self) -> int:
        """The number of pairs of methods, for which the intervals of `pairs` are corrected."""
        return math.comb(len(self.methods), 2)

    @property
    def score_name(self) -> str:
        """The name of a score on `scale`, for titles and labels."""
        return "human-normalised score" if self.scale == HUMAN else "normalised score"

    def format_score(self, score: float) -> str:
        """Format a normalised `score` with two decimals, or three if the intervals are narrow."""
        widths = [x.iqm.high - x.iqm.low for x in self.methods if x.iqm.low is not None]
        decimals = 2 if max(widths, default=0) >= MIN_WIDTH_FOR_TWO_DECIMALS else 3
        return f"{score:z,.{decimals}f}"


def compute_aggregate(
    runs: list[RankedRun], normalize: ReturnRanges, interval: str
) -> Aggregate | None:
    """Compare the methods of `runs` on the environments that most of them share.

    Args:
        runs: the result of `rank_runs`.
        normalize: the returns that map to 0 and 1, for environments that override the default.
        interval: one of `stratified.INTERVAL_METHODS`.

    Returns:
        The aggregate, or None if no method has scores on at least two environments.

    Raises:
        InputError: if `normalize` is invalid, or would mix two scales.
    """
    overrides = validate_return_ranges(normalize, {run.environment: run.game for run in runs})
    runs_by_method = group_by_method(runs)
    environments = _select_shared_environments(list(runs_by_method.values()))
    if not environments:
        return None
    all_runs_by_env = group_by_environment(runs)
    shared_runs_by_env = {env: all_runs_by_env[env] for env in environments}
    scale, normalizations = select_normalizations(shared_runs_by_env, overrides)
    methods = [
        _score_method(method, runs_by_env, normalizations, interval)
        for method, runs_by_env in runs_by_method.items()
        if runs_by_env.keys() >= normalizations.keys()
    ]
    # Round, so that the optimality gap, and not rounding error, breaks a tie.
    methods.sort(key=lambda method: (-round(method.iqm.value, 12), method.optimality_gap.value))
    pair_count = math.comb(len(methods), 2)
    pairs = [_compare_methods(a, b, pair_count, interval) for a, b in select_pairs(methods)]
    included = {run.name for method in methods for run in itertools.chain(*method.runs)}
    excluded = [run.name for run in runs if run.name not in included]
    unreferenced = [env for env in environments if env not in normalizations]
    return Aggregate(normalizations, methods, pairs, excluded, interval, scale, unreferenced)


def group_by_method(runs: list[RankedRun]) -> dict[str, RunsByEnv]:
    """Group the runs that have a score. Omit each method whose runs cannot be pooled."""
    groups: dict[str, RunsByEnv] = {}
    for run in runs:
        if not math.isnan(run.scale.worst):
            groups.setdefault(run.method, {}).setdefault(run.environment, []).append(run)
    return {
        method: runs_by_env
        for method, runs_by_env in groups.items()
        if all(map(_can_pool, runs_by_env.values()))
    }


def _can_pool(runs: list[RankedRun]) -> bool:
    """Return whether `runs`, on one environment, are different seeds of the same settings."""
    return all(
        a.was_trained
        and b.was_trained
        and a.result.config.seed != b.result.config.seed
        and is_same_method(a.result.config, b.result.config)
        for a, b in itertools.combinations(runs, 2)
    )


def _select_shared_environments(methods: list[RunsByEnv]) -> list[str]:
    """Return two or more environments that the most methods share, or an empty list."""
    env_sets = dict.fromkeys(tuple(runs_by_env) for runs_by_env in methods)
    # The candidates are the intersections of any two methods' environments, and of all of them.
    candidates = [[env for env in a if env in b] for a, b in itertools.product(env_sets, repeat=2)]
    candidates += [[env for env in a if all(env in b for b in env_sets)] for a in env_sets]

    def count_methods_and_envs(environments: list[str]) -> tuple[int, int]:
        method_count = sum(runs_by_env.keys() >= set(environments) for runs_by_env in methods)
        return method_count, len(environments)

    candidates = [candidate for candidate in candidates if len(candidate) > 1]
    return max(candidates, key=count_methods_and_envs, default=[])


def _score_method(
    method: str, runs_by_env: RunsByEnv, normalizations: Normalizations, interval: str
) -> MethodScores:
    scores = [
        normalization.apply(np.concatenate([run.imputed_returns for run in runs_by_env[env]]))
        for env, normalization in normalizations.items()
    ]
    return MethodScores(
        method=method,
        iqm=stratified.estimate_iqm(scores, interval),
        median=stratified.estimate_median(scores, interval),
        mean=stratified.estimate_mean(scores, interval),
        optimality_gap=stratified.estimate_optimality_gap(scores, interval),
        scores=scores,
        runs=[runs_by_env[env] for env in normalizations],
    )


def _compare_methods(
    a: MethodScores, b: MethodScores, pair_count: int, interval: str
) -> Improvement:
    probability = aggregates.compute_improvement_probability(*a.scores, *b.scores)
    if probability < 0.5:
        a, b, probability = b, a, 1 - probability
    if min(map(len, a.scores + b.scores)) < MIN_SEEDS_FOR_SIGNIFICANCE:
        return Improvement(a.method, b.method, Estimate(probability), None)
    estimate = stratified.estimate_improvement(a.scores, b.scores, interval, ALPHA / pair_count)
    return Improvement(a.method, b.method, estimate, a.method if estimate.low > 0.5 else None)
