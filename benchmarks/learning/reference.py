"""Test whether the default run learns as well as the reference PyTorch script.

Compares it with the script's seeds 0 to 31, then with its seeds 0 to 63. Exits with 1 if it is
significantly worse than the larger sample.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

from purejaxdqn import Config, Result, resume, run

WINDOW_STEPS = 40_000
WINDOW_COUNT = 5
METRIC_LABELS = [
    *(f"training, to step {WINDOW_STEPS * (index + 1):,}" for index in range(WINDOW_COUNT)),
    "final greedy return",
]
FAMILY_ALPHA = 0.05  # over one test for each metric, and one for the number of seeds solved


class ReferenceSample(NamedTuple):
    """Runs of the reference script, with PyTorch 2.13 and Gymnasium 1.3."""

    seed_count: int
    solved_count: int
    means: list[float]  # in the order of `METRIC_LABELS`
    standard_deviations: list[float]


FIRST_32_SEEDS = ReferenceSample(
    seed_count=32,
    solved_count=27,
    means=[31.61, 161.76, 328.46, 387.8, 471.78, 485.93],
    standard_deviations=[0.7, 11.25, 50.69, 59.22, 34.9, 35.35],
)
ALL_64_SEEDS = ReferenceSample(
    seed_count=64,
    solved_count=54,
    means=[31.5, 159.25, 320.21, 382.53, 463.89, 482.41],
    standard_deviations=[0.71, 10.38, 49.98, 66.68, 51.63, 43.37],
)


def compute_metrics(result: Result) -> np.ndarray:
    """Return the metrics of `result`, of shape (seeds, len(METRIC_LABELS)).

    They are the mean return of the episodes that ended in each window, then the greedy return.
    """
    metrics = result.metrics
    is_in_window = (metrics.step[0, :, None] - 1) // WINDOW_STEPS == np.arange(WINDOW_COUNT)
    return_sums = np.nan_to_num(metrics.episode_return) * metrics.episodes
    window_means = (return_sums @ is_in_window) / (metrics.episodes @ is_in_window)
    return np.column_stack([window_means, np.nan_to_num(result.eval_return)])


def compare_with_reference(result: Result, reference: ReferenceSample) -> bool:
    """Print one-sided tests of `result` against `reference`, and return whether it is worse."""
    values = compute_metrics(result)
    means, seed_count, solved_count = values.mean(axis=0), len(values), result.scores.solved
    welch = stats.ttest_ind_from_stats(
        mean1=means,
        std1=values.std(axis=0, ddof=1),
        nobs1=seed_count,
        mean2=reference.means,
        std2=reference.standard_deviations,
        nobs2=reference.seed_count,
        equal_var=False,
        alternative="less",
    )
    contingency_table = [
        [solved_count, seed_count - solved_count],
        [reference.solved_count, reference.seed_count - reference.solved_count],
    ]
    fisher = stats.fisher_exact(contingency_table, alternative="less")
    reference_errors = reference.standard_deviations / np.sqrt(reference.seed_count)
    margins = 1.96 * np.hypot(stats.sem(values), reference_errors)

    title = f"against {reference.seed_count} seeds"
    print(f"\n{title:26}{'this run':>10}{'reference':>10}{'difference, 95%':>18}{'p(worse)':>10}")
    for index, label in enumerate(METRIC_LABELS):
        mean, reference_mean = means[index], reference.means[index]
        difference = f"{mean - reference_mean:+11.1f} ±{margins[index]:5.1f}"
        print(
            f"{label:26}{mean:10.1f}{reference_mean:10.1f}{difference}{welch.pvalue[index]:10.3f}"
        )
    solved = f"{solved_count}/{seed_count}"
    reference_solved = f"{reference.solved_count}/{reference.seed_count}"
    print(f"{'solved':26}{solved:>10}{reference_solved:>10}{fisher.pvalue:28.3f}")

    p_values = [*welch.pvalue, fisher.pvalue]
    is_worse = bool(min(p_values) < FAMILY_ALPHA / len(p_values))  # Bonferroni's correction
    print("WORSE than the reference" if is_worse else "Not significantly worse than the reference")
    return is_worse


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--run", type=Path, help="the directory of a default run (default: train 64 seeds)"
    )
    run_directory = parser.parse_args().run
    result = resume(run_directory) if run_directory else run(Config(), seeds=64)
    if result.config != Config(seeds=result.config.seeds, seed=result.config.seed):
        sys.exit(f"--run {run_directory} does not have the default settings")

    print(f"each seed: {result.env_steps:,} steps, {result.updates:,} updates")
    compare_with_reference(result, FIRST_32_SEEDS)
    is_worse = compare_with_reference(result, ALL_64_SEEDS)
    has_reference_counts = (result.env_steps, result.updates) == (200_000, 19_000)
    sys.exit(0 if has_reference_counts and not is_worse else 1)
