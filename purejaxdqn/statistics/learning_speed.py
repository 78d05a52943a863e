"""Statistics of how fast a run learns: steps to solve, and the area under the curve."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from purejaxdqn.statistics.intervals import CONFIDENCE, Estimate
from purejaxdqn.statistics.scores import Scale, estimate_mean_return


class StepsToSolve(NamedTuple):
    """The median over seeds of the first solved step, with its 95% interval.

    None means a step after the end of the run. The field names are keys of `Comparison.as_dict`.
    """

    median: int | None
    low: int | None
    high: int | None
    seeds: int  # the number of seeds that solved the environment at any step


def estimate_steps_to_solve(steps: np.ndarray, is_solved: np.ndarray) -> StepsToSolve:
    """Estimate the step by which half of the seeds have solved the environment.

    Args:
        steps: the logged steps, with shape (intervals,).
        is_solved: whether each seed counts as solved at each step, with shape (seeds, intervals).
            A seed that never does counts as slower than all others.

    Returns:
        The median and its exact interval. With fewer than 6 seeds, the interval is unbounded:
        `low` is 0 and `high` is None.
    """
    has_solved = is_solved.any(axis=1)
    first_indices = np.where(has_solved, is_solved.argmax(axis=1), len(steps))
    low_index, high_index = stats.quantile_test(first_indices).confidence_interval(CONFIDENCE)
    step_by_index: list[int | None] = [*steps.tolist(), None]
    return StepsToSolve(
        median=step_by_index[np.quantile(first_indices, 0.5, method="inverted_cdf")],
        low=0 if np.isnan(low_index) else step_by_index[int(low_index)],
        high=None if np.isnan(high_index) else step_by_index[int(high_index)],
        seeds=int(has_solved.sum()),
    )


def estimate_area_under_curve(
    steps: np.ndarray, returns: np.ndarray, scale: Scale
) -> Estimate | None:
    """Estimate the training return, averaged over the steps of a run and over its seeds.

    Args:
        steps: the logged steps, with shape (intervals,).
        returns: the result of `forward_fill_returns`, with shape (seeds, intervals).
        scale: the limits of the environment's returns.

    Returns:
        The estimate, or None if any seed finished no episode.
    """
    is_measured = ~np.isnan(returns)
    if not is_measured[:, -1].all():
        return None
    # Backfill with the first return: that episode was running during the earlier intervals.
    first_returns = np.take_along_axis(returns, is_measured.argmax(axis=1, keepdims=True), axis=1)
    filled = np.where(is_measured, returns, first_returns).astype(np.float64)
    areas = np.average(filled, axis=1, weights=np.diff(steps, prepend=0))
    return estimate_mean_return(areas, scale)
