"""Confidence intervals of the aggregates over environments.

A stratum holds one environment's normalised scores, with seeds on its last axis.

There are two interval methods. "small-sample" resamples n - 1 of each stratum's n seeds, which
makes the variance unbiased (Rao and Wu, 1988). As in Gaffke's bound, each resample also gives a
random weight to a pseudo-seed at the limit of the scores, for outcomes too rare to be observed.

"percentile" is the stratified percentile bootstrap of Agarwal et al. (2021).
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
from scipy import fft, stats

from purejaxdqn.statistics.aggregates import (
    RESAMPLE_COUNT,
    bootstrap_statistic,
    compute_iqm,
    compute_mean,
    compute_median,
    compute_optimality_gap,
)
from purejaxdqn.statistics.contrasts import compute_wilson_interval
from purejaxdqn.statistics.intervals import ALPHA, IQM_TRIM, Estimate

SMALL_SAMPLE = "small-sample"
PERCENTILE = "percentile"
INTERVAL_METHODS = (SMALL_SAMPLE, PERCENTILE)
# Gaffke's bound uses the weight 1, which gives a coverage of about 99%. For binary scores, the
# weight 0.5 corresponds to the Jeffreys prior.
PSEUDO_SEED_WEIGHT = 0.5
MEDIAN_PSEUDO_SEED_WEIGHT = 0.25  # less, because every stratum has one
PROFILE_RESAMPLE_COUNT = 1_000
PROBABILITY_BIN_COUNT = 2_000

type Strata = Sequence[np.ndarray]


def estimate_iqm(
    strata: Strata, interval: str = SMALL_SAMPLE, resample_count: int = RESAMPLE_COUNT
) -> Estimate:
    """Estimate the interquartile mean of the normalised scores.

    Args:
        strata: one array for each environment, with shape (seeds,) or (steps, seeds).
        interval: one of `INTERVAL_METHODS`.
        resample_count: the number of bootstrap resamples.

    Returns:
        Scalars, or arrays of shape (steps,). There is no interval if any stratum has one seed.
    """
    if interval == PERCENTILE:
        return bootstrap_statistic(compute_iqm, strata, resample_count)
    value = compute_iqm(*strata)
    return _add_interval(value, strata, IQM_TRIM, resample_count)


def estimate_mean(strata: Strata, interval: str = SMALL_SAMPLE) -> Estimate:
    """Estimate the mean of the strata's means. Arguments and result are as in `estimate_iqm`."""
    if interval == PERCENTILE:
        return bootstrap_statistic(compute_mean, strata)
    return _add_interval(compute_mean(*strata), strata, 0, RESAMPLE_COUNT)


def estimate_median(strata: Strata, interval: str = SMALL_SAMPLE) -> Estimate:
    """Estimate the median of the strata's means.

    The median depends on so few seeds that resampling them is too narrow. The small-sample interval
    samples each mean from its t distribution instead, and gives every stratum a pseudo-seed.

    Args:
        strata: one array of shape (seeds,) for each environment.
        interval: one of `INTERVAL_METHODS`.

    Returns:
        The estimate. It has no interval if any stratum has one seed.
    """
    if interval == PERCENTILE:
        return bootstrap_statistic(compute_median, strata)
    value = compute_median(*strata)
    seed_counts = np.array([len(scores) for scores in strata])
    if seed_counts.min() == 1:
        return Estimate(value)
    rng, shape = np.random.default_rng(0), (RESAMPLE_COUNT, len(strata))
    standard_errors = np.sqrt([scores.var(ddof=1) / len(scores) for scores in strata])
    errors = standard_errors * rng.standard_t(seed_counts - 1, shape)
    means = np.array([scores.mean() for scores in strata]) + errors
    # If failures are rare, most strata have none, and overestimate their mean together.
    pseudo_weights = rng.beta(MEDIAN_PSEUDO_SEED_WEIGHT, seed_counts, shape)
    low_limits, high_limits = np.transpose([_get_limits(scores) for scores in strata])
    lows = np.median(means - pseudo_weights * np.maximum(means - low_limits, 0), axis=1)
    highs = np.median(means + pseudo_weights * np.maximum(high_limits - means, 0), axis=1)
    # Noise in the means biases their median, and sampling adds that bias a second time.
    bias = np.median(np.median(means, axis=1)) - value
    low = np.quantile(lows, ALPHA / 2) - 2 * max(bias, 0)
    high = np.quantile(highs, 1 - ALPHA / 2) - 2 * min(bias, 0)
    return Estimate(value, min(low, value), max(high, value))


def estimate_optimality_gap(
    strata: Strata, interval: str = SMALL_SAMPLE, resample_count: int = RESAMPLE_COUNT
) -> Estimate:
    """Estimate the mean of `max(1 - score, 0)`. Arguments and result are as in `estimate_iqm`."""
    if interval == PERCENTILE:
        return bootstrap_statistic(compute_optimality_gap, strata, resample_count)
    gaps = [np.maximum(1 - scores, 0) for scores in strata]
    return _add_interval(compute_mean(*gaps), gaps, 0, resample_count)


def estimate_profile(
    strata: Strata, thresholds: np.ndarray, interval: str = SMALL_SAMPLE
) -> Estimate:
    """Estimate the performance profile: the fraction of the scores above each threshold.

    Args:
        strata: one array of shape (seeds,) for each environment.
        thresholds: normalised scores, with shape (thresholds,).
        interval: one of `INTERVAL_METHODS`.

    Returns:
        Arrays of shape (thresholds,). There is no interval if any stratum has one seed.
    """
    indicators = [(scores > thresholds[:, None]).astype(float) for scores in strata]
    if interval == PERCENTILE:
        return bootstrap_statistic(compute_mean, indicators, PROFILE_RESAMPLE_COUNT)
    return _add_interval(compute_mean(*indicators), indicators, 0, PROFILE_RESAMPLE_COUNT)


def estimate_improvement(
    a: Strata, b: Strata, interval: str = SMALL_SAMPLE, alpha: float = ALPHA
) -> Estimate:
    """Estimate the probability that a seed of `a` outscores one of `b` on a random environment.

    Args:
        a: one array of shape (seeds,) for each environment.
        b: another method's scores on the same environments.
        interval: one of `INTERVAL_METHODS`.
        alpha: the probability that the interval excludes the true value. Both interval methods
            support the small values that a correction for thousands of pairs needs.

    Returns:
        The estimate. It has no interval if any stratum has one seed.
    """
    # One (seeds of a, seeds of b) matrix for each environment. A tie counts as half a win.
    wins = [
        (np.sign(a_scores[:, None] - b_scores) + 1) / 2
        for a_scores, b_scores in zip(a, b, strict=True)
    ]
    value = float(np.mean([matrix.mean() for matrix in wins]))
    if min(min(matrix.shape) for matrix in wins) == 1:
        return Estimate(value)
    if interval == PERCENTILE:
        return Estimate(value, *_bootstrap_improvement(wins, alpha))
    return Estimate(value, *_compute_improvement_bounds(wins, value, alpha))


def _add_interval(value: np.ndarray, strata: Strata, trim: float, resample_count: int) -> Estimate:
    """Add the small-sample interval to `value`, a mean without the fraction `trim` at each end."""
    seed_counts = tuple(scores.shape[-1] for scores in strata)
    if min(seed_counts) == 1:
        return Estimate(value)
    scores = np.concatenate(strata, axis=-1)
    weights, pseudo_weights = _sample_weights(seed_counts, resample_count)

    def compute_bounds(row: np.ndarray) -> np.ndarray:
        low_limit, high_limit = _get_limits(row)
        if trim:
            order = row.argsort()
            increments = np.diff(row[order], prepend=low_limit, append=high_limit)

            def compute_trimmed_means(weight_below: np.ndarray) -> np.ndarray:
                # An increment counts by the fraction of the untrimmed weight that lies above it.
                fraction_above = np.clip((1 - trim - weight_below) / (1 - 2 * trim), 0, 1)
                return low_limit + fraction_above @ increments

            seed_weight_below = np.pad(weights[:, order].cumsum(axis=1), ((0, 0), (1, 0)))
            # The pseudo-seed is below every increment for `low`, and above all of them for `high`.
            low = compute_trimmed_means(seed_weight_below + pseudo_weights[:, None])
            high = compute_trimmed_means(seed_weight_below)
        else:
            low, high = weights @ row + np.outer([low_limit, high_limit], pseudo_weights)
        return np.array([np.quantile(low, ALPHA / 2), np.quantile(high, 1 - ALPHA / 2)])

    low, high = np.apply_along_axis(compute_bounds, -1, scores).T
    return Estimate(value, np.minimum(low, value), np.maximum(high, value))


def _get_limits(scores: np.ndarray) -> tuple[float, float]:
    """Return the scores of the pseudo-seed for the lower bound and for the upper bound."""
    return min(scores.min(), 0), max(scores.max(), 1)


@functools.lru_cache(maxsize=1)  # methods usually have equal seed counts
def _sample_weights(
    seed_counts: tuple[int, ...], resample_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights of the seeds, (resamples, seeds), and of the pseudo-seed, (resamples,)."""
    rng = np.random.default_rng(0)
    weights = np.hstack([_resample_seeds(rng, n, n - 1, resample_count) for n in seed_counts])
    quantiles = (np.arange(resample_count) + 0.5) / resample_count
    sample_size = len(seed_counts) * min(seed_counts)
    pseudo_weights = stats.beta.ppf(quantiles, PSEUDO_SEED_WEIGHT, sample_size)
    return weights * (1 - pseudo_weights[:, None]) / len(seed_counts), pseudo_weights


def _resample_seeds(
    rng: np.random.Generator, seed_count: int, sample_size: int, resample_count: int
) -> np.ndarray:
    """Return each seed's fraction of each resample, with shape (resample_count, seed_count)."""
    probabilities = np.full(seed_count, 1 / seed_count)
    return rng.multinomial(sample_size, probabilities, resample_count) / sample_size


def _compute_improvement_bounds(
    wins: list[np.ndarray], value: float, alpha: float
) -> tuple[float, float]:
    """Return Wilson's interval at the effective sample size of Korn and Graubard (1998)."""
    win_rates = [matrix.mean(axis=axis) for matrix in wins for axis in (0, 1)]
    seed_counts = np.array([len(rates) for rates in win_rates])
    variances = np.array([rates.var(ddof=1) for rates in win_rates]) / seed_counts / len(wins) ** 2
    # If one method wins every comparison, the variance is 0 although a loss is possible.
    sample_size = len(wins) * seed_counts.min()
    unobserved_mass = float(stats.beta.isf(alpha / 2, PSEUDO_SEED_WEIGHT, sample_size))
    low, high = value * (1 - unobserved_mass), value + (1 - value) * unobserved_mass
    if (variance := variances.sum()) < 1e-15:
        return low, high
    degrees_of_freedom = np.sum(seed_counts - 1)
    adjustment = (stats.norm.isf(alpha / 2) / stats.t.isf(alpha / 2, degrees_of_freedom)) ** 2
    wilson = compute_wilson_interval(value, adjustment * value * (1 - value) / variance, alpha)
    return min(low, wilson.low), max(high, wilson.high)


def _bootstrap_improvement(wins: list[np.ndarray], alpha: float) -> tuple[float, float]:
    """Return the percentiles of the stratified bootstrap.

    Strata are independent, so convolving their histograms evaluates every combination of their
    resamples. With at least two strata, a tail probability of alpha / 2 needs each stratum's
    histogram to resolve only sqrt(alpha / 2).
    """
    rng = np.random.default_rng(0)
    resample_count = max(RESAMPLE_COUNT, math.ceil(100 / math.sqrt(alpha / 2)))
    max_bin = PROBABILITY_BIN_COUNT * len(wins)
    fft_length = fft.next_fast_len(max_bin + 1, real=True)
    spectrum = np.ones(fft_length // 2 + 1, complex)
    for matrix in wins:
        a_weights, b_weights = (_resample_seeds(rng, n, n, resample_count) for n in matrix.shape)
        win_rates = (a_weights @ matrix * b_weights).sum(axis=1)
        bins = np.rint(win_rates * PROBABILITY_BIN_COUNT).astype(int)
        spectrum *= fft.rfft(np.bincount(bins) / resample_count, fft_length)
    cumulative = fft.irfft(spectrum, fft_length).cumsum()
    low = np.argmax(cumulative >= alpha / 2) / max_bin
    high = np.argmax(cumulative >= 1 - alpha / 2) / max_bin
    return float(low), float(high)
