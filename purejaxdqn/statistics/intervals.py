"""Estimates with confidence intervals: the interval of a trimmed mean, and its text.

The interval is Gaffke's bound (Gaffke, 2005; Learned-Miller and Thomas, 2019). The n sorted scores
partition the population into n + 1 segments, whose probabilities are uniform spacings for every
distribution. Assigning each segment the score at its lower end gives a lower bound on the mean,
and the score at its upper end gives an upper bound. This holds for any statistic that increases
with every score, so a run with higher scores never has a lower bound below another's.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
ALPHA = 1 - CONFIDENCE
IQM_TRIM = 0.25  # the fraction that the interquartile mean trims at each end
MONTE_CARLO_SAMPLE_COUNT = 10_000
MAX_BATCH_ELEMENTS = 2_000_000  # limits the memory of one batch of samples
FLOAT32_SIGNIFICANT_DIGITS = 7


class Estimate(NamedTuple):
    """A value and its 95% confidence interval. With one seed, `low` and `high` are None."""

    value: Any
    low: Any = None
    high: Any = None


def estimate_trimmed_mean(
    scores: np.ndarray,
    lowest: float | None = None,
    highest: float | None = None,
    trim: float = 0,
    alpha: float = ALPHA,
) -> Estimate:
    """Estimate the trimmed mean over the first axis, with Gaffke's interval.

    Args:
        scores: shape (seeds,) or (seeds, steps).
        lowest: the lowest possible score. If None, the lowest observed score is used.
        highest: the highest possible score. If None, the highest observed score is used.
        trim: the fraction of the scores to exclude at each end.
        alpha: the probability that the interval excludes the true value.

    Returns:
        Scalars, or arrays of shape (steps,). There is no interval if there is one seed, or if all
        scores are NaN.
    """
    scores = np.sort(np.asarray(scores, np.float64), axis=0)
    value = stats.trim_mean(scores, trim) if trim else scores.mean(axis=0)
    if len(scores) == 1 or np.isnan(scores).all():
        return Estimate(value)
    lower_limit = np.minimum(scores[:1], np.inf if lowest is None else lowest)
    upper_limit = np.maximum(scores[-1:], -np.inf if highest is None else highest)
    # Subtract `value`, so that equal scores give an interval without rounding error.
    segment_ends = np.concatenate([lower_limit, scores, upper_limit]) - value

    lower_bounds, upper_bounds = [], []
    max_batch_size = max(1, MAX_BATCH_ELEMENTS // len(segment_ends))
    for start in range(0, MONTE_CARLO_SAMPLE_COUNT, max_batch_size):
        batch_size = min(max_batch_size, MONTE_CARLO_SAMPLE_COUNT - start)
        weights = _sample_segment_weights(len(scores), trim, start, batch_size)
        lower_bounds.append(weights @ segment_ends[:-1])
        upper_bounds.append(weights @ segment_ends[1:])
    low = _compute_quantile(lower_bounds, alpha / 2)
    high = _compute_quantile(upper_bounds, 1 - alpha / 2)
    return Estimate(value, value + np.minimum(low, 0), value + np.maximum(high, 0))


@functools.lru_cache(maxsize=2)  # successive runs reuse those of the mean and of the trimmed mean
def _sample_segment_weights(
    seed_count: int, trim: float, rng_seed: int, sample_count: int
) -> np.ndarray:
    """Return each segment's weight in the trimmed mean, with shape (samples, seeds + 1)."""
    weights = np.random.default_rng(rng_seed).dirichlet(np.ones(seed_count + 1), sample_count)
    if not trim:
        return weights
    cumulative = np.clip(weights.cumsum(axis=1), trim, 1 - trim)
    return np.diff(cumulative, axis=1, prepend=trim) / (1 - 2 * trim)


def _compute_quantile(batches: list[np.ndarray], probability: float) -> np.ndarray:
    """Return a quantile over the first axis of the concatenated `batches`."""
    # Partitioning along a contiguous axis is twice as fast.
    samples = np.ascontiguousarray(np.concatenate(batches).T)
    return np.quantile(samples, probability, axis=-1, overwrite_input=True)


def format_number(value: float) -> str:
    """Format `value` with at least two significant digits, and NaN as "none"."""
    if math.isnan(value):
        return "none"
    if value == 0 or abs(value) >= 10:
        return f"{value:,.1f}"
    return f"{value:.2f}" if abs(value) >= 0.1 else f"{value:.2g}"


def format_percent(fraction: float) -> str:
    """Format `fraction` as a whole percentage, without rounding it to 0% or 100%."""
    if 0 < fraction < 0.01:
        return "<1%"
    return ">99%" if 0.99 < fraction < 1 else f"{fraction:.0%}"


def make_formatter(estimate: Estimate) -> Callable[[float], str]:
    """Return a number formatter whose precision matches the interval of `estimate`.

    It has enough decimals to show two digits of the interval's width, and at least one.
    """
    if estimate.low is None or not estimate.low < estimate.high:
        return format_number
    width = estimate.high - estimate.low
    magnitude = max(abs(estimate.low), abs(estimate.high))
    max_decimals = FLOAT32_SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(magnitude))
    decimals = max(1, min(1 - math.floor(math.log10(width)), max_decimals))
    return lambda value: f"{value:z,.{decimals}f}"


def format_estimate(estimate: Estimate) -> str:
    """Format `estimate` as "value (low to high)"."""
    return f"{make_formatter(estimate)(estimate.value)} ({format_interval(estimate)})"


def format_interval(estimate: Estimate, formatter: Callable[[float], str] | None = None) -> str:
    """Format the interval of `estimate` as "low to high", or return "no interval".

    `formatter` formats each bound. The default is `make_formatter(estimate)`.
    """
    if estimate.low is None:
        return "no interval"
    formatter = formatter or make_formatter(estimate)
    return f"{formatter(estimate.low)} to {formatter(estimate.high)}"
