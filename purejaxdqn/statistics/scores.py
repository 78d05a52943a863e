"""Statistics of one run's returns. Each seed is one sample, including a seed that diverged."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import stats

from purejaxdqn.config.settings import Config
from purejaxdqn.envs.registry import ENVIRONMENTS, find_entry_with_known_rewards
from purejaxdqn.statistics.intervals import (
    ALPHA,
    CONFIDENCE,
    IQM_TRIM,
    Estimate,
    estimate_trimmed_mean,
)

# With fewer seeds, the extreme scores are a poor estimate of an unknown limit.
MIN_SEEDS_FOR_EMPIRICAL_LIMITS = 16
# An interval is "wide" if more than this fraction of it lies on one side of all scores.
WIDE_INTERVAL_FRACTION = 0.25


class Scale(NamedTuple):
    """The reference returns of an environment. The field names are JSON keys."""

    solved: float | None  # the threshold at which a seed counts as solved
    worst: float  # the return imputed to a diverged seed; NaN if no return is known
    lowest: float | None = None  # the lowest possible return or, if unknown, the lowest observed
    highest: float | None = None  # the highest possible return


class Scores(NamedTuple):
    """The statistics of a run's final returns. The field names are JSON keys."""

    mean: Estimate
    iqm: Estimate  # the interquartile mean
    solved: int | None  # the number of solved seeds; None if the environment has no threshold
    solved_share: Estimate | None  # the fraction of solved seeds
    worst_seed: int
    diverged: list[int]  # the indices of the diverged seeds


def make_scale(config: Config, returns: Iterable[float]) -> Scale:
    """Return the scale of `returns` on the environment of `config`.

    A NaN in `returns` is a diverged seed. It counts as the environment's lowest return or, if that
    is unknown, as the result of `compute_divergence_penalty`.
    """
    solved = _get_solved_threshold(config)
    entry = find_entry_with_known_rewards(config.scored_env, config.scored_env_params)
    if entry is None:
        return infer_scale(returns, solved)
    observed = [float(value) for value in returns if not math.isnan(value)]
    lowest, highest = (
        reward * entry.get_horizon(config.scored_env_params) for reward in entry.reward_range
    )
    if entry.is_estimated:
        worst = min([entry.min_return, *observed])
        return Scale(solved, worst, worst)
    return Scale(
        solved, min([lowest if entry.time_limit else entry.min_return, *observed]), lowest, highest
    )


def infer_scale(returns: Iterable[float], solved: float | None = None) -> Scale:
    """Return the scale of `returns`, whose limits are unknown, with the threshold `solved`."""
    returns = list(returns)
    observed = [float(value) for value in returns if not math.isnan(value)]
    if not observed:
        return Scale(solved, math.nan)
    lowest = min(observed)
    has_diverged = len(observed) < len(returns)
    worst = compute_divergence_penalty(lowest, max(observed)) if has_diverged else lowest
    return Scale(solved, worst, lowest)


def _get_solved_threshold(config: Config) -> float | None:
    """Return `config.solved_at` or, unless `env_params` invalidate it, the registry's threshold."""
    entry = ENVIRONMENTS.get(config.scored_env)
    if config.solved_at is not None or entry is None:
        return config.solved_at
    is_valid = config.scored_env_params.keys() <= set(entry.threshold_invariant_params.split())
    return entry.solved_at if is_valid else None


def compute_divergence_penalty(lowest: float, highest: float) -> float:
    """Return the return to impute to a diverged seed, from the range of the observed returns.

    `lowest` itself may be a good return. The penalty is at most 0, and at least `highest - lowest`
    below `lowest`, so a run with half of its seeds diverged has a mean of at most `lowest`.
    """
    return lowest - (max(highest - lowest, abs(lowest)) or 1)


def impute_diverged_returns(returns: np.ndarray, scale: Scale) -> np.ndarray:
    """Return `returns` as float64, with each NaN replaced by `scale.worst`."""
    return np.where(np.isnan(returns), scale.worst, returns).astype(np.float64)


def compute_scores(returns: np.ndarray, scale: Scale) -> Scores:
    """Summarise `returns` on `scale`: one greedy return for each seed, or NaN if it diverged."""
    imputed = impute_diverged_returns(returns, scale)
    solved_count = solved_fraction = None
    if scale.solved is not None:
        solved_count = int(np.sum(returns >= scale.solved))
        interval = stats.binomtest(solved_count, len(returns)).proportion_ci(CONFIDENCE)
        solved_fraction = Estimate(solved_count / len(returns), *interval)
    return Scores(
        mean=estimate_mean_return(imputed, scale),
        iqm=estimate_mean_return(imputed, scale, trim=IQM_TRIM),
        solved=solved_count,
        solved_share=solved_fraction,
        worst_seed=int(imputed.argmin()),
        diverged=np.flatnonzero(np.isnan(returns)).tolist(),
    )


def estimate_mean_return(returns: np.ndarray, scale: Scale, trim: float = 0) -> Estimate:
    """Estimate the mean return over seeds.

    Args:
        returns: shape (seeds,) or (seeds, steps), with diverged seeds already imputed.
        scale: the limits of the returns. With few seeds, a side of the interval that has no known
            limit extends at least to Student's t margin.
        trim: the fraction of the seeds to exclude at each end.

    Returns:
        Scalars, or arrays of shape (steps,).
    """
    estimate = estimate_trimmed_mean(returns, scale.lowest, scale.highest, trim)
    value, low, high = estimate
    if low is None or scale.highest is not None or len(returns) >= MIN_SEEDS_FOR_EMPIRICAL_LIMITS:
        return estimate
    standard_error = np.std(returns, axis=0, ddof=1, dtype=np.float64) / math.sqrt(len(returns))
    margin = stats.t.isf(ALPHA / 2, len(returns) - 1) * standard_error
    # `scale.lowest` is a valid lower limit if it is below every seed's return, or exactly 0.
    lowest = math.inf if scale.lowest is None else scale.lowest
    has_lower_limit = (lowest < returns.min(axis=0)) | (lowest == 0)
    low = np.minimum(low, value - np.where(has_lower_limit, 0, margin))
    return Estimate(value, low, np.maximum(high, value + margin))


def get_coverage_warning(returns: np.ndarray, scale: Scale) -> str | None:
    """Return why the intervals of `returns` on `scale` may be too narrow, or None.

    The sentence has no final full stop.
    """
    if len(returns) == 1 or scale.highest is not None:
        return None
    if np.ptp(returns) == 0:
        return "Every seed has the same score, but other seeds may score differently"
    if len(returns) < MIN_SEEDS_FOR_EMPIRICAL_LIMITS:
        return (
            f"With fewer than {MIN_SEEDS_FOR_EMPIRICAL_LIMITS} seeds and no known maximum return, "
            "an interval omits rare extreme returns"
        )
    return None


def explain_wide_interval(returns: np.ndarray, mean: Estimate, scale: Scale) -> str | None:
    """Explain why the interval of the mean extends well beyond the observed returns.

    Args:
        returns: one greedy return for each seed, or NaN if it diverged.
        mean: `compute_scores(returns, scale).mean`.
        scale: the limits of the returns.

    Returns:
        One sentence without a final full stop, or None if the interval is not wide.
    """
    if mean.low is None:
        return None
    imputed = impute_diverged_returns(returns, scale)
    excess_below, excess_above = imputed.min() - mean.low, mean.high - imputed.max()
    if max(excess_below, excess_above) <= WIDE_INTERVAL_FRACTION * (mean.high - mean.low):
        return None
    if excess_below > excess_above and scale.lowest is not None and scale.lowest < imputed.min():
        limit = "lowest known" if scale.highest is None else "minimum"
        outcome = f"near the {limit} return, {scale.lowest:g}"
    elif scale.highest is not None:
        outcome = f"near the maximum return, {scale.highest:g}"
    else:
        outcome = "far from these"
    return (
        f"The interval is wide because {len(returns):,} seeds cannot rule out that some seeds "
        f"score {outcome}; more seeds narrow it"
    )


def select_best_seed(eval_return: np.ndarray, training_returns: np.ndarray) -> int | None:
    """Return the index of the seed with the highest `eval_return`, or None if all diverged.

    Args:
        eval_return: shape (seeds,), with NaN for a diverged seed.
        training_returns: shape (seeds, intervals). The mean of the last tenth breaks a tie.
    """
    if np.isnan(eval_return).all():
        return None
    tail_length = max(1, training_returns.shape[1] // 10)
    tail_means = training_returns[:, -tail_length:].mean(axis=1)
    return int(np.lexsort((-tail_means, -eval_return))[0])  # NaN sorts last


def forward_fill_returns(returns: np.ndarray, diverged: np.ndarray, scale: Scale) -> np.ndarray:
    """Replace each missing return by the seed's latest earlier return.

    Omitting the seeds that finished no episode in an interval would bias a mean, because those
    are often the best ones.

    Args:
        returns: shape (seeds, intervals), with NaN where no return was measured.
        diverged: whether the seed had diverged by each interval, with the same shape.
        scale: provides the return of a diverged seed.

    Returns:
        An array of the same shape. It is NaN before a seed's first return.
    """
    returns = np.where(diverged, scale.worst, returns)
    indices = np.where(np.isnan(returns), 0, np.arange(returns.shape[-1]))
    return np.take_along_axis(returns, np.maximum.accumulate(indices, axis=-1), axis=-1)
