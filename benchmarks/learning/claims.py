"""Test textbook claims about DQN: the full agent against five ablations."""

import argparse
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, override

import jax.numpy as jnp
import numpy as np
from gymnax.environments.classic_control import CartPole

from benchmarks.harness import format_markdown_table
from purejaxdqn import Config, Result, report, resume, run
from purejaxdqn.statistics.contrasts import compute_contrast
from purejaxdqn.statistics.intervals import (
    Estimate,
    estimate_trimmed_mean,
    format_estimate,
    format_number,
)
from purejaxdqn.statistics.scores import impute_diverged_returns

TIME_LIMIT = 500
RUNAWAY_VALUE = 200  # twice the maximum value of a state, which is 1 / (1 - γ) = 100


class TerminatingCartPole(CartPole):
    """CartPole with a common bug: it reports the time limit as a termination, not a truncation.

    It has a second step counter, `age`, because the gymnax adapter would correct a termination
    that depends on the state's `time`.
    """

    @override
    def reset_env(self, key: Any, params: Any) -> Any:
        obs, cart = super().reset_env(key, params)
        return obs, {"cart": cart, "age": jnp.int32(0)}

    @override
    def step_env(self, key: Any, state: Any, action: Any, params: Any) -> Any:
        obs, cart, reward, terminated, info = super().step_env(key, state["cart"], action, params)
        age = state["age"] + 1
        return obs, {"cart": cart, "age": age}, reward, terminated | (age == TIME_LIMIT), info


NO_TARGET = {"target_every": 1}  # the target network always equals the online network
NO_REPLAY = {"buffer_size": Config().train_every}  # only the steps since the last update
VARIANTS: dict[str, dict[str, Any]] = {
    "full": {},
    "no double": {"double": False},
    "no target": NO_TARGET,
    "no replay": NO_REPLAY,
    "neither": NO_TARGET | NO_REPLAY,
    "limit as fall": {"env": TerminatingCartPole()},
}
SMALL_CONFIG = Config(seeds=10, hidden=(64, 64), batch_size=64, lr=5e-4)


def run_or_resume(config: Config, overrides: dict[str, Any], run_directory: Path) -> Result:
    """Train `config` with `overrides` in `run_directory`, resuming a run that is already there."""
    if (run_directory / "run.json").exists():
        result = resume(run_directory, seeds=config.seeds, hidden=config.hidden, **overrides)
    else:
        result = run(config, out=run_directory, **overrides)
    # `TerminatingCartPole` has CartPole's returns, so compare it under CartPole's name.
    return dataclasses.replace(result, config=dataclasses.replace(result.config, env=config.env))


def compute_overestimation(result: Result) -> np.ndarray:
    """Return each seed's predicted minus true value, averaged over the evaluations of `result`."""
    errors = result.metrics.predicted_value - result.metrics.true_value
    return np.nanmean(errors, axis=1, dtype=float)


def format_metric_table(
    title: str,
    results: dict[str, Result],
    compute_values: Callable[[Result], np.ndarray],
    estimate_mean: Callable[[Result], Estimate],
) -> str:
    """Return a Markdown table that compares each variant with the full agent on one metric.

    Args:
        title: the metric's name.
        results: by variant.
        compute_values: returns the metric of each seed.
        estimate_mean: returns the metric's mean, with its interval.
    """
    baseline, comparison_count = results["full"], len(results) - 1
    rows = []
    for name, result in results.items():
        values, difference = compute_values(result), ""
        if result is not baseline:
            samples = values, compute_values(baseline)
            contrast = compute_contrast(*samples, baseline.scale, True, comparison_count)
            difference = format_estimate(contrast.difference)
        median = format_number(float(np.median(values)))
        rows.append([name, median, format_estimate(estimate_mean(result)), difference])
    return format_markdown_table([title, "Median", "Mean", "Against the full agent"], rows)


def format_outcome_table(results: dict[str, Result]) -> str:
    """Return a Markdown table of how many seeds of each of `results` had each outcome."""
    header = ["Seeds that", "Solved", "Scored 500", f"Predicted over {RUNAWAY_VALUE}", "Diverged"]
    rows = []
    for name, result in results.items():
        maximum_count = sum(result.eval_return == TIME_LIMIT)
        runaway_count = sum((result.metrics.predicted_value > RUNAWAY_VALUE).any(axis=1))
        diverged_count = sum(result.diverged)
        rows.append([name, result.scores.solved, maximum_count, runaway_count, diverged_count])
    return format_markdown_table(header, rows)


def print_tables(results: dict[str, Result]) -> None:
    """Print the final returns, the overestimation and the outcomes of `results`."""
    returns_table = format_metric_table(
        "Final greedy return",
        results,
        lambda result: impute_diverged_returns(result.eval_return, results["full"].scale),
        lambda result: result.scores.mean,
    )
    overestimation_table = format_metric_table(
        "Overestimation",
        results,
        compute_overestimation,
        lambda result: estimate_trimmed_mean(compute_overestimation(result)),
    )
    for table in (returns_table, overestimation_table, format_outcome_table(results)):
        print(f"\n{table}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="10 seeds and a smaller network")
    parser.add_argument("--out", type=Path, help="the output directory; its runs are resumed")
    arguments = parser.parse_args()
    config = SMALL_CONFIG if arguments.small else Config(seeds=64)
    directory = arguments.out or Path("runs", "claims-small" if arguments.small else "claims")

    results = {
        name: run_or_resume(config, overrides, directory / name.replace(" ", "-"))
        for name, overrides in VARIANTS.items()
    }
    print_tables(results)
    print("\nWrote", report(results, out=directory / "report.html", figures=directory / "figures"))
