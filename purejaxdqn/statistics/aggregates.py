"""Statistics over several environments, as Agarwal et al. (2021) recommend them.

A stratum is an array of one environment's normalised scores, with seeds on its last axis. Each
statistic reduces that axis, and gives every environment the same weight regardless of its number
of seeds.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import stats

from purejaxdqn.statistics.intervals import ALPHA, IQM_TRIM, MAX_BATCH_ELEMENTS, Estimate

RESAMPLE_COUNT = 4_000


def compute_iqm(*strata: np.ndarray) -> np.ndarray:
    """Return the interquartile mean of the scores of all `strata`.

    With equal seed counts, it equals `scipy.stats.trim_mean` of the concatenated scores.
    """
    scores = np.concatenate(strata, axis=-1)
    seed_counts = [stratum.shape[-1] for stratum in strata]
    weights = np.concatenate([np.full(count, 1 / count) for count in seed_counts]) / len(strata)
    trim = int(IQM_TRIM * len(weights)) / len(weights)
    order = scores.argsort(axis=-1)
    cumulative = np.clip(weights[order].cumsum(axis=-1), trim, 1 - trim)
    trimmed_weights = np.diff(cumulative, prepend=trim)
    sorted_scores = np.take_along_axis(scores, order, axis=-1)
    return (trimmed_weights * sorted_scores).sum(axis=-1) / (1 - 2 * trim)


def compute_mean(*strata: np.ndarray) -> np.ndarray:
    """Return the mean over `strata` of each stratum's mean."""
    return np.mean([scores.mean(axis=-1) for scores in strata], axis=0)


def compute_median(*strata: np.ndarray) -> np.ndarray:
    """Return the median over `strata` of each stratum's mean."""
    return np.median([scores.mean(axis=-1) for scores in strata], axis=0)


def compute_optimality_gap(*strata: np.ndarray) -> np.ndarray:
    """Return the mean of `max(1 - score, 0)` over `strata`."""
    return compute_mean(*(np.maximum(1 - scores, 0) for scores in strata))


def compute_improvement_probability(*strata: np.ndarray) -> np.ndarray:
    """Return the probability that a seed of method A outscores one of B on a random environment.

    The first half of `strata` is A's, and the second half is B's. A tie counts as half a win.
    """
    env_count = len(strata) // 2
    probabilities = []
    for a, b in zip(strata[:env_count], strata[env_count:], strict=True):
        a_count, b_count = a.shape[-1], b.shape[-1]
        a_ranks = stats.rankdata(np.concatenate([a, b], axis=-1), axis=-1)[..., :a_count]
        # The Mann-Whitney U statistic, divided by the number of pairs of seeds.
        probabilities.append((a_ranks.mean(axis=-1) - (a_count + 1) / 2) / b_count)
    return np.mean(probabilities, axis=0)


def bootstrap_statistic(
    statistic: Callable[..., np.ndarray],
    strata: Sequence[np.ndarray],
    resample_count: int = RESAMPLE_COUNT,
) -> Estimate:
    """Estimate `statistic` with the 95% percentile interval of a stratified bootstrap.

    Args:
        statistic: a function of `*strata`, such as `compute_iqm`.
        strata: the scores. Seeds are resampled within each stratum.
        resample_count: the number of bootstrap resamples.

    Returns:
        The estimate. It has no interval if any stratum has only one seed.
    """
    value = statistic(*strata)
    if min(scores.shape[-1] for scores in strata) == 1:
        return Estimate(value)
    interval = stats.bootstrap(
        strata,
        lambda *resampled, axis: statistic(*resampled),
        n_resamples=resample_count,
        batch=max(1, MAX_BATCH_ELEMENTS // sum(scores.size for scores in strata)),
        vectorized=True,
        axis=-1,
        confidence_level=1 - ALPHA,
        method="percentile",
        rng=0,
    ).confidence_interval
    return Estimate(value, *interval)
