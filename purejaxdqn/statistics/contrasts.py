"""Statistics that compare two runs on one environment.

The intervals have closed forms where possible: a Bonferroni correction for thousands of pairs
needs tail probabilities too small to estimate by resampling.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

from purejaxdqn.statistics.intervals import ALPHA, Estimate, estimate_trimmed_mean
from purejaxdqn.statistics.scores import Scale

MIN_UNTIED_SEEDS = 15  # from the textbook rule for the normal approximation of a count


class Contrast(NamedTuple):
    """A comparison of run a with run b. With too few seeds, the estimates have no intervals."""

    difference: Estimate  # the mean return of a minus that of b
    improvement: Estimate  # the probability that a seed of a outscores one of b; a tie counts half

    @property
    def sign(self) -> int:
        """1 if the mean of a is significantly higher, -1 if that of b is, and otherwise 0."""
        _, low, high = self.difference
        if low is None:
            return 0
        return int(low > 0) - int(high < 0)


def compute_contrast(
    a: np.ndarray, b: np.ndarray, scale: Scale, paired: bool, pair_count: int = 1
) -> Contrast:
    """Compare the final returns of two runs.

    Args:
        a: one run's returns from `impute_diverged_returns`, with shape (seeds,).
        b: the other run's returns. The number of seeds may differ.
        scale: the limits of the environment's returns.
        paired: whether seed i of `a` and seed i of `b` used the same random streams, for every
            index that both have.
        pair_count: the number of comparisons whose intervals must hold simultaneously at 95%.

    Returns:
        The difference of the means and the probability of improvement.
    """
    a_win_rates, b_win_rates = _compute_win_rates(a, b), _compute_win_rates(b, a)
    difference, improvement = float(a.mean() - b.mean()), float(a_win_rates.mean())
    alpha = ALPHA / pair_count
    min_seed_count = min(len(a), len(b))
    if min_seed_count == 1 or not _has_enough_seeds(len(a), len(b), alpha):
        return Contrast(Estimate(difference), Estimate(improvement))

    variance, _ = _compute_difference_variance(a_win_rates, b_win_rates, paired)
    # The effective sample size is the number of Bernoulli trials that has this variance. If the
    # variance is 0, use its upper bound (Birnbaum and Klose, 1957), which gives `min_seed_count`.
    sample_size = improvement * (1 - improvement) / variance if variance > 1e-12 else min_seed_count
    return Contrast(
        _estimate_difference(a, b, scale, paired, alpha),
        compute_wilson_interval(improvement, sample_size, alpha),
    )


def compute_wilson_interval(proportion: float, sample_size: float, alpha: float) -> Estimate:
    """Return `proportion` with Wilson's interval at the confidence level `1 - alpha`.

    `sample_size` may be fractional, which SciPy's implementation does not allow.
    """
    shrinkage = stats.norm.isf(alpha / 2) ** 2 / sample_size
    center = (proportion + shrinkage / 2) / (1 + shrinkage)
    radicand = shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4
    margin = math.sqrt(radicand) / (1 + shrinkage)
    low = float(np.clip(center - margin, 0, proportion))
    high = float(np.clip(center + margin, proportion, 1))
    return Estimate(proportion, low, high)


def _has_enough_seeds(a_count: int, b_count: int, alpha: float) -> bool:
    """Return whether runs with these seed counts can differ significantly at the level `alpha`."""
    total = a_count + b_count
    # For equal settings, the probability that every seed of one run outscores all of the other's.
    separation_probability = 2 / math.comb(total, a_count)
    # If scores have two narrow modes, a t-test rejects at any level when each run falls in one of
    # them. This bounds the probability of that, over the modes' weights.
    bimodal_probability = 2 * (a_count / total) ** a_count * (b_count / total) ** b_count
    return separation_probability <= ALPHA and bimodal_probability <= alpha


def _estimate_difference(
    a: np.ndarray, b: np.ndarray, scale: Scale, paired: bool, alpha: float
) -> Estimate:
    """Return the difference of the means with a t interval, widened if most seeds are tied."""
    difference = float(a.mean() - b.mean())
    variance, degrees_of_freedom = _compute_difference_variance(a, b, paired)
    margin = float(stats.t.isf(alpha / 2, degrees_of_freedom)) * math.sqrt(variance)
    low, high = difference - margin, difference + margin
    mode_counts = [np.unique_counts(scores).counts.max() for scores in (a, b)]
    if max(mode_counts) == 1 or len(a) + len(b) - sum(mode_counts) >= MIN_UNTIED_SEEDS:
        return Estimate(difference, low, high)

    # With many ties, the sample variance is too small. Add the two means' margins in quadrature
    # (Zou and Donner, 2008), but keep a bound that already excludes 0 (Hayter and Hsu, 1994).
    a_mean = estimate_trimmed_mean(a, scale.lowest, scale.highest, alpha=alpha)
    b_mean = estimate_trimmed_mean(b, scale.lowest, scale.highest, alpha=alpha)
    lower_margin = math.hypot(a_mean.value - a_mean.low, b_mean.high - b_mean.value)
    upper_margin = math.hypot(a_mean.high - a_mean.value, b_mean.value - b_mean.low)
    return Estimate(
        difference,
        low if low > 0 else min(low, difference - lower_margin),
        high if high < 0 else max(high, difference + upper_margin),
    )


def _compute_win_rates(scores: np.ndarray, other_scores: np.ndarray) -> np.ndarray:
    """Return the fraction of `other_scores` below each of `scores`. A tie counts as half."""
    return stats.percentileofscore(other_scores, scores, kind="mean") / 100


def _compute_difference_variance(a: np.ndarray, b: np.ndarray, paired: bool) -> tuple[float, float]:
    """Return the variance of `a.mean() - b.mean()`, and its degrees of freedom."""
    small, large = sorted((a, b), key=len)
    small_count, large_count = len(small), len(large)
    small_variance, large_variance = small.var(ddof=1), large.var(ddof=1)
    # The smaller sample is more likely to contain none of the rare failures, and so to
    # underestimate the variance. Without this term, Welch's test has too many false positives.
    correction = max(large_variance - small_variance, 0) * (1 / small_count - 1 / large_count)
    terms = np.array([small_variance / small_count + correction, large_variance / large_count])
    variance, degrees_of_freedom = terms.sum(), small_count - 1
    if paired and np.ptp(small) and np.ptp(large[:small_count]):
        correlation = np.corrcoef(small, large[:small_count])[0, 1]
        variance -= 2 * correlation * math.sqrt(small_variance * large_variance) / large_count
    elif not paired and variance:
        # The Welch-Satterthwaite equation.
        degrees_of_freedom = variance**2 / np.sum(terms**2 / [small_count - 1, large_count - 1])
    return max(float(variance), 0), degrees_of_freedom
