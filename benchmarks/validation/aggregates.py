"""Compare the aggregates over environments with rliable's, and measure interval coverage."""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special, stats

from benchmarks.harness import CHILD_SCRIPTS, format_markdown_row, make_virtualenv, run_child
from benchmarks.synthetic import POPULATIONS, Population
from benchmarks.validation.calibration import QUANTILE_FRACTIONS, compute_coverage
from purejaxdqn import compare
from purejaxdqn.analysis.aggregate import MIN_SEEDS_FOR_SIGNIFICANCE
from purejaxdqn.statistics import aggregates, stratified
from purejaxdqn.statistics.stratified import PERCENTILE, SMALL_SAMPLE

type Method = tuple[Population, ...]  # for each environment, the distribution of its returns

METHOD_A: Method = tuple(POPULATIONS[name] for name in ("mild", "normal", "typical"))
METHOD_B: Method = tuple(POPULATIONS[name] for name in ("typical", "normal", "harsh"))
SOLVED_RETURN = 475  # a normalised score of 1
MIN_COVERAGE = 0.93
SEED_COUNTS = (4, 10, 32)
GAME_CASES = ((26, 3), (10, 4), (55, 5))  # (games, seeds)
COLUMNS = ("Interquartile mean", "Median", "Mean", "Optimality gap", "Improvement", "Over itself")
THRESHOLDS = np.linspace(0, 1, 11)
VALUE_TOLERANCE = 1e-9
BOUND_TOLERANCE = 0.02  # a bootstrap's bounds are random, and have few possible values


def make_game_populations(game_count: int, rng: np.random.Generator) -> Method:
    """Sample log-normal distributions like human-normalised scores, for `game_count` games.

    The games' medians span three orders of magnitude, and their seeds vary by 5% to 50%.
    """
    medians = SOLVED_RETURN * rng.lognormal(0, 1.5, game_count)
    sigmas = np.exp(rng.uniform(np.log(0.05), np.log(0.5), game_count))

    def make_population(median: float, sigma: float) -> Population:
        return lambda fraction: median * np.exp(sigma * special.ndtri(fraction))

    return tuple(map(make_population, medians, sigmas, strict=True))


def sample_scores(method: Method, seed_count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Sample `seed_count` normalised scores in each environment of `method`, from `rng`."""
    return [population(rng.random(seed_count)) / SOLVED_RETURN for population in method]


def estimate_with_purejaxdqn(a: list[np.ndarray], b: list[np.ndarray]) -> dict[str, Any]:
    """Return the aggregates of `a`, and its improvement over `b`, as (value, low, high) by name."""
    envs = ("x", "y", "z")
    scores: Any = {"a": dict(zip(envs, a, strict=True)), "b": dict(zip(envs, b, strict=True))}
    result = compare(scores, normalize=dict.fromkeys(envs, (0, 1)), interval=PERCENTILE).aggregate
    assert result is not None
    (summary,) = (summary for summary in result.methods if summary.method == "a")
    (pair,) = result.pairs
    value, low, high = pair.probability
    return {
        "iqm": summary.iqm,
        "median": summary.median,
        "mean": summary.mean,
        "optimality gap": summary.optimality_gap,
        "improvement": (value, low, high) if pair.a == "a" else (1 - value, 1 - high, 1 - low),
        "profile": stratified.estimate_profile(summary.scores, THRESHOLDS, PERCENTILE),
    }


def estimate_with_rliable(a: list[np.ndarray], b: list[np.ndarray]) -> dict[str, Any]:
    """Return rliable's equivalent of `estimate_with_purejaxdqn(a, b)`."""
    python = make_virtualenv("rliable", "rliable==1.2.0", "pandas<3")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "scores.json")
        path.write_text(json.dumps(np.array([a, b]).mT.tolist()))
        stdout, _ = run_child([python, CHILD_SCRIPTS / "rliable_estimates.py", path])
    return json.loads(stdout)


def compare_with_rliable(seed_count: int) -> bool:
    """Print the differences from rliable on `seed_count` seeds, and return whether they agree."""
    rng = np.random.default_rng(seed_count)
    a, b = sample_scores(METHOD_A, seed_count, rng), sample_scores(METHOD_B, seed_count, rng)
    expected = estimate_with_rliable(a, b)
    bound_tolerance = max(
        BOUND_TOLERANCE, 1.001 / (len(METHOD_A) * seed_count)
    )  # at least one score
    all_agree = True
    for name, actual in estimate_with_purejaxdqn(a, b).items():
        errors = np.abs(np.subtract(actual, expected[name]))
        value_error, bound_error = errors[0].max(), errors[1:].max()
        print(
            f"{seed_count} seeds, {name:15} differs by {value_error:.0e}, "
            f"its bounds by {bound_error:.4f}"
        )
        all_agree &= value_error < VALUE_TOLERANCE and bound_error <= bound_tolerance
    return all_agree


def measure_coverage(
    a: Method, b: Method, seed_count: int, trial_count: int, interval: str
) -> tuple[list[float], list[float]]:
    """Simulate `trial_count` experiments of `seed_count` seeds, with the method `interval`.

    Returns:
        The coverages and the mean widths of the intervals in `COLUMNS`: four statistics of `a`,
        and its probability of improvement over `b` and over itself.
    """
    rng = np.random.default_rng(seed_count)
    population_a = [population(QUANTILE_FRACTIONS) / SOLVED_RETURN for population in a]
    population_b = [population(QUANTILE_FRACTIONS) / SOLVED_RETURN for population in b]
    true_values = [
        stats.trim_mean(population_a, 0.25, axis=None),
        np.median(np.mean(population_a, axis=1)),
        np.mean(population_a),
        aggregates.compute_optimality_gap(*population_a),
        aggregates.compute_improvement_probability(*population_a, *population_b),
        0.5,
    ]
    trials = []
    for _ in range(trial_count):
        scores_a = sample_scores(a, seed_count, rng)
        resampled_a = sample_scores(a, seed_count, rng)
        scores_b = sample_scores(b, seed_count, rng)
        trials.append(
            [
                stratified.estimate_iqm(scores_a, interval),
                stratified.estimate_median(scores_a, interval),
                stratified.estimate_mean(scores_a, interval),
                stratified.estimate_optimality_gap(scores_a, interval),
                stratified.estimate_improvement(scores_a, scores_b, interval),
                stratified.estimate_improvement(scores_a, resampled_a, interval),
            ]
        )
    columns = list(zip(*trials, strict=True))
    coverages = list(map(compute_coverage, columns, true_values, strict=True))
    return coverages, [float(np.mean([x.high - x.low for x in column])) for column in columns]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1_000, help="for each row")
    parser.add_argument("--interval", choices=stratified.INTERVAL_METHODS, default=SMALL_SAMPLE)
    parser.add_argument("--cases", default="", help="a regular expression that selects rows")
    parser.add_argument("--skip-rliable", action="store_true")
    arguments = parser.parse_args()
    if not (arguments.skip_rliable or all(map(compare_with_rliable, (5, 10, 32)))):
        sys.exit("the percentile intervals differ from rliable's")

    methods = {"mixed": (METHOD_A, METHOD_B), "mixed, harsher": (METHOD_B, METHOD_A)}
    methods |= {name: ((x,) * len(METHOD_A), METHOD_A) for name, x in POPULATIONS.items()}
    cases = [(name, a, b, count) for name, (a, b) in methods.items() for count in SEED_COUNTS]
    rare_failures = (POPULATIONS["mild"],) * 12
    cases.append(("mild, 12 environments", rare_failures, METHOD_A * 4, 4))
    for game_count, seed_count in GAME_CASES:
        rng = np.random.default_rng(game_count)
        a, b = make_game_populations(game_count, rng), make_game_populations(game_count, rng)
        cases.append((f"{game_count} games", a, b, seed_count))
    print("Coverage in percent (mean width)")
    print(format_markdown_row(["Scores", "Seeds", *COLUMNS]))
    min_coverage = 1.0
    for name, a, b, seed_count in cases:
        if not re.search(arguments.cases, name):
            continue
        coverages, widths = measure_coverage(a, b, seed_count, arguments.trials, arguments.interval)
        if seed_count < MIN_SEEDS_FOR_SIGNIFICANCE:  # `compare` has no interval of an improvement
            coverages, widths = coverages[:-2], widths[:-2]
        cells = [f"{100 * x:.1f} ({width:.3f})" for x, width in zip(coverages, widths, strict=True)]
        print(format_markdown_row([name, seed_count, *cells]), flush=True)
        min_coverage = min(min_coverage, *coverages)
    if arguments.interval == SMALL_SAMPLE and min_coverage < MIN_COVERAGE:
        sys.exit(f"coverage {min_coverage:.1%} is below {MIN_COVERAGE:.0%}")
