"""Each run's statistics, and its rank among the runs of its environment."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from purejaxdqn.analysis.external_scores import ExternalScores
from purejaxdqn.analysis.final_steps import require_equal_final_steps
from purejaxdqn.analysis.run_names import DisplayNames, make_display_names
from purejaxdqn.analysis.sources import LoadedRuns
from purejaxdqn.envs.registry import find_entry_with_known_rewards
from purejaxdqn.plotting.series import Series
from purejaxdqn.statistics.intervals import Estimate
from purejaxdqn.statistics.learning_speed import (
    StepsToSolve,
    estimate_area_under_curve,
    estimate_steps_to_solve,
)
from purejaxdqn.statistics.scores import (
    Scale,
    Scores,
    compute_divergence_penalty,
    compute_scores,
    impute_diverged_returns,
)
from purejaxdqn.storage.result import Result, Scored

MAX_ITEMS_FOR_ALL_PAIRS = 5


class RankedRun(NamedTuple):
    """One run with its statistics."""

    name: str
    env_name: str  # this and the next four fields are those of `DisplayNames`
    environment: str
    method: str
    label: str
    game: str | None
    input_index: int  # the run's position among the arguments of `compare`
    rank: int  # by mean return, from 1, within its environment; equal means share a rank
    scale: Scale
    lowest_return: float  # the environment's lowest known return
    scores: Scores
    steps_to_solve: StepsToSolve | None
    area_under_curve: Estimate | None
    result: Any  # a `Result`, an `Evaluation` or `ExternalScores`

    @property
    def was_trained(self) -> bool:
        """Whether purejaxdqn trained the run, so that its settings are known."""
        return getattr(self.result, "was_trained", self.has_metrics)

    @property
    def has_metrics(self) -> bool:
        """Whether `result` has the metrics that were logged during training."""
        return isinstance(self.result, Result)

    @property
    def is_normalized(self) -> bool:
        """Whether `result` holds external scores that are already normalised, and not returns."""
        return _is_normalized(self.result)

    @property
    def is_penalized(self) -> bool:
        """Whether the run has diverged seeds that count as a penalty below `lowest_return`."""
        return bool(self.scores.diverged) and self.scale.worst < self.lowest_return

    @property
    def imputed_returns(self) -> np.ndarray:
        """Each seed's final return, with `scale.worst` for a diverged seed."""
        return impute_diverged_returns(self.result.eval_return, self.scale)

    def get_series(self, metric: str) -> Series | None:
        """Return the curve of `metric`, "episode_return" or "eval_return", if the run has it."""
        is_training = metric == "episode_return"
        scale = get_training_scale(self.result, self.scale) if is_training else self.scale
        curve = self.result.get_curve(metric, scale)
        return None if curve is None else Series(*curve)


def rank_runs(loaded: LoadedRuns) -> list[RankedRun]:
    """Return the runs of `loaded` that have a score, by environment and best first within each.

    Raises:
        InputError: if external scores end earlier than the other runs of their environment.
    """
    loaded = loaded.select_scored()
    if not loaded.results:
        return []
    names = make_display_names(loaded)
    results_by_env: dict[str, dict[str, Scored]] = {}
    for name, result in loaded.results.items():
        results_by_env.setdefault(names[name].environment, {})[name] = result
    return [run for results in results_by_env.values() for run in _rank_within_env(results, names)]


def get_training_scale(result: Scored, scale: Scale) -> Scale:
    """Return the scale of the training returns of `result`, whose scores have `scale`."""
    if isinstance(result, Result) and result.config.has_eval_env:
        return result.training_scale
    return scale


def group_by_environment(runs: Iterable[RankedRun]) -> dict[str, list[RankedRun]]:
    """Group `runs` by their `environment`, preserving their order."""
    groups: dict[str, list[RankedRun]] = {}
    for run in runs:
        groups.setdefault(run.environment, []).append(run)
    return groups


def select_pairs[T](best_first: list[T]) -> list[tuple[T, T]]:
    """Return every pair of `best_first` or, if it is long, only the pairs with its first item."""
    if len(best_first) <= MAX_ITEMS_FOR_ALL_PAIRS:
        return list(itertools.combinations(best_first, 2))
    return [(best_first[0], other) for other in best_first[1:]]


def _rank_within_env(results: dict[str, Scored], names: dict[str, DisplayNames]) -> list[RankedRun]:
    require_equal_final_steps(results)
    input_indices = {name: index for index, name in enumerate(names)}
    lowest, worst = _find_worst_returns(list(results.values()))
    scales = {name: result.scale._replace(worst=worst) for name, result in results.items()}
    scores = {
        name: compute_scores(result.eval_return, scales[name]) for name, result in results.items()
    }
    means = np.array([run_scores.mean.value for run_scores in scores.values()])
    runs = [
        RankedRun(
            name=name,
            **names[name]._asdict(),
            input_index=input_indices[name],
            rank=1 + int(np.sum(means > scores[name].mean.value)),
            scale=scales[name],
            lowest_return=lowest,
            scores=scores[name],
            steps_to_solve=_estimate_steps_to_solve(result),
            area_under_curve=_estimate_area_under_curve(result, scales[name]),
            result=result,
        )
        for name, result in results.items()
    ]

    def get_sort_key(run: RankedRun) -> tuple[float, ...]:
        # Break a tie by the fraction of diverged seeds, and then by the speed of learning.
        area = run.area_under_curve.value if run.area_under_curve else worst
        return run.rank, run.result.diverged.mean(), -area

    return sorted(runs, key=get_sort_key)


def _find_worst_returns(results: list[Scored]) -> tuple[float, float]:
    """Return one environment's lowest known return, and the return imputed to a diverged seed.

    All of its runs share both, so that a diverged seed counts the same in each.
    """
    scales = [result.scale for result in results]
    configs = [result.config for result in results if not _is_normalized(result)]
    if any(
        find_entry_with_known_rewards(config.scored_env, config.scored_env_params)
        for config in configs
    ):
        worst = float(np.fmin.reduce([scale.worst for scale in scales]))
        return worst, worst
    lowest = min((scale.lowest for scale in scales if scale.lowest is not None), default=np.nan)
    returns = np.concatenate([result.eval_return for result in results])
    if not np.isnan(returns).any():
        return lowest, lowest
    highest = float(np.fmax.reduce([lowest, *returns]))
    return lowest, compute_divergence_penalty(lowest, highest)


def _is_normalized(result: Scored) -> bool:
    return isinstance(result, ExternalScores) and result.is_normalized


def _estimate_area_under_curve(result: Scored, scale: Scale) -> Estimate | None:
    if not isinstance(result, Result) or result.config.offline:  # which has no training returns
        return None
    scale = get_training_scale(result, scale)
    returns = result.forward_fill_metric("episode_return", scale)
    return estimate_area_under_curve(result.metrics.step[0], returns, scale)


def _estimate_steps_to_solve(result: Scored) -> StepsToSolve | None:
    if not isinstance(result, Result) or (threshold := result.scale.solved) is None:
        return None
    is_solved = (result.metrics.eval_return >= threshold) & ~result.diverged[:, None]
    return estimate_steps_to_solve(result.metrics.step[0], is_solved)
