"""Simulate the coverage of the 95% intervals, and the false positive rate of comparisons."""

import argparse
import itertools
import math
from collections.abc import Iterable

import numpy as np
from scipy import stats

from benchmarks.synthetic import POPULATIONS, Population
from purejaxdqn.statistics.contrasts import Contrast, compute_contrast
from purejaxdqn.statistics.intervals import Estimate
from purejaxdqn.statistics.scores import Scale, compute_scores

CARTPOLE_SCALE = Scale(solved=475, worst=0, lowest=0, highest=500)
CUSTOM_ENV_SCALE = Scale(solved=475, worst=20, lowest=20)  # from the returns of early training
UNBOUNDED_SCALE = Scale(solved=475, worst=np.nan)
# Evenly spaced quantile fractions. A `Population` maps them to its exact distribution.
QUANTILE_FRACTIONS = (np.arange(32_000) + 0.5) / 32_000
PAIRED_CORRELATION = 0.7  # between the latent normal variables of two runs' matching seeds
ROUNDING_TOLERANCE = 1e-9


def compute_bimodal_quantile(fraction: np.ndarray) -> np.ndarray:
    """Return the quantiles of the worst case of a t-test: two narrow modes of equal weight."""
    return np.where(fraction < 0.5, 10, 490) + fraction


def compute_coverage(estimates: Iterable[Estimate], true_value: float) -> float:
    """Return the fraction of `estimates` whose interval contains `true_value`."""
    is_covered = [
        low - ROUNDING_TOLERANCE <= true_value <= high + ROUNDING_TOLERANCE
        for _, low, high in estimates
    ]
    return float(np.mean(is_covered))


def measure_score_coverage(
    population: Population, seed_count: int, trial_count: int, scale: Scale
) -> list[float]:
    """Simulate `trial_count` runs of `seed_count` seeds from `population`, scored on `scale`.

    Returns:
        The coverage of the mean, of the interquartile mean and of the fraction solved.
    """
    samples = population(np.random.default_rng(0).random((trial_count, seed_count)))
    scores = [compute_scores(returns, scale) for returns in samples]
    all_returns = population(QUANTILE_FRACTIONS)
    return [
        compute_coverage((x.mean for x in scores), all_returns.mean()),
        compute_coverage((x.iqm for x in scores), stats.trim_mean(all_returns, 0.25)),
        compute_coverage((x.solved_share for x in scores), (all_returns >= scale.solved).mean()),
    ]


def simulate_contrasts(
    a: Population, b: Population, seed_counts: tuple[int, int], paired: bool, trial_count: int
) -> list[Contrast]:
    """Simulate comparisons of a run from `a` with a run from `b`.

    Args:
        a: the first run's distribution.
        b: the second run's distribution.
        seed_counts: of the two runs.
        paired: whether their matching seeds are correlated, and are compared in pairs.
        trial_count: the number of comparisons.
    """
    latent_a, latent_b = np.random.default_rng(0).normal(size=(2, trial_count, max(seed_counts)))
    if paired:
        latent_b = PAIRED_CORRELATION * latent_a + np.sqrt(1 - PAIRED_CORRELATION**2) * latent_b
    runs_a = a(stats.norm.cdf(latent_a[:, : seed_counts[0]]))
    runs_b = b(stats.norm.cdf(latent_b[:, : seed_counts[1]]))
    return [
        compute_contrast(returns_a, returns_b, CARTPOLE_SCALE, paired)
        for returns_a, returns_b in zip(runs_a, runs_b, strict=True)
    ]


def compute_rejection_rate(results: list[Contrast]) -> float:
    """Return the fraction of `results` that have a significant difference."""
    return float(np.mean([result.sign != 0 for result in results]))


def compute_contrast_coverage(results: list[Contrast], a: Population, b: Population) -> list[float]:
    """Return the coverage of the difference and of the probability of improvement.

    `results` must compare runs from `a` with runs from `b`.
    """
    returns_a, returns_b = a(QUANTILE_FRACTIONS), b(QUANTILE_FRACTIONS)
    improvement = stats.mannwhitneyu(returns_a, returns_b).statistic / len(QUANTILE_FRACTIONS) ** 2
    return [
        compute_coverage((x.difference for x in results), returns_a.mean() - returns_b.mean()),
        compute_coverage((x.improvement for x in results), improvement),
    ]


def measure_familywise_error_rate(
    population: Population, run_count: int, seed_count: int, trial_count: int
) -> float:
    """Return how often the best of `run_count` runs from `population` significantly beats another.

    Each of the `trial_count` trials samples `seed_count` seeds for each run.
    """
    fractions = np.random.default_rng(0).random((trial_count, run_count, seed_count))
    trials = map(population, fractions)
    pair_count, error_count = math.comb(run_count, 2), 0
    for runs in trials:
        *others, best = runs[np.argsort(runs.mean(axis=1))]
        if any(
            compute_contrast(best, other, CARTPOLE_SCALE, False, pair_count).sign
            for other in others
        ):
            error_count += 1
    return error_count / trial_count


def print_row(label: str, fractions: Iterable[float], paired: bool = False) -> None:
    """Print `fractions` as percentages, after `label` and whether the seeds are `paired`."""
    label = f"{label}, paired" if paired else label
    print(f"  {label:<36}" + "".join(f"{fraction:8.1%}" for fraction in fractions), flush=True)


def print_score_coverage(trial_count: int) -> None:
    """Print the coverage of one run's intervals, over `trial_count` trials."""
    print("Coverage: mean, interquartile mean, fraction solved")
    for (name, population), seed_count in itertools.product(POPULATIONS.items(), (16, 64)):
        for bounds, scale in (("known", CARTPOLE_SCALE), ("unknown", CUSTOM_ENV_SCALE)):
            coverages = measure_score_coverage(population, seed_count, trial_count, scale)
            print_row(f"{name}, {seed_count} seeds, bounds {bounds}", coverages)

    print("Coverage of external scores, with no bounds: mean, interquartile mean")
    for (name, population), seed_count in itertools.product(POPULATIONS.items(), (4, 10)):
        coverages = measure_score_coverage(population, seed_count, trial_count, UNBOUNDED_SCALE)
        print_row(f"{name}, {seed_count} seeds", coverages[:2])


def print_comparison_rates(trial_count: int) -> None:
    """Print the error rates, coverage and power of comparisons, over `trial_count` trials."""
    sizes = [(4, 4), (16, 16), (64, 64), (16, 64)]
    print(f"False positive rate between runs of one distribution, with seeds {sizes}")
    for (name, population), paired in itertools.product(POPULATIONS.items(), (False, True)):
        experiments = (
            simulate_contrasts(population, population, x, paired, trial_count) for x in sizes
        )
        print_row(name, map(compute_rejection_rate, experiments), paired)

    print("Coverage: difference, probability of improvement; then the power")
    pairs = [("mild", "typical"), ("typical", "harsh")]
    for (name_a, name_b), seed_count, paired in itertools.product(pairs, (16, 64), (False, True)):
        a, b = POPULATIONS[name_a], POPULATIONS[name_b]
        results = simulate_contrasts(a, b, (seed_count, seed_count), paired, trial_count)
        rates = [*compute_contrast_coverage(results, a, b), compute_rejection_rate(results)]
        print_row(f"{name_a} - {name_b}, {seed_count} seeds", rates, paired)


def print_familywise_error_rates(trial_count: int) -> None:
    """Print how often the best of several equal runs beats another, over `trial_count` trials."""
    sizes = [(4, 4), (6, 5), (10, 16)]
    print(f"Family-wise error rate among runs of one distribution, with (runs, seeds) {sizes}")
    for name, population in (POPULATIONS | {"bimodal": compute_bimodal_quantile}).items():
        print_row(name, (measure_familywise_error_rate(population, *x, trial_count) for x in sizes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1_000, help="for each percentage")
    trial_count = parser.parse_args().trials
    print_score_coverage(trial_count)
    print_comparison_rates(trial_count)
    print_familywise_error_rates(trial_count)
