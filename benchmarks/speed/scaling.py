"""Measure how time and memory scale with the seeds, the steps, the replay buffer and the cores."""

import dataclasses
import os
import tempfile
from pathlib import Path
from typing import Any, override

import gymnasium

from benchmarks.harness import Measurements, time_command
from purejaxdqn import Config

BASELINE = Config(seeds=8, total_steps=10_000, learning_starts=0)
LARGE_SEED_COUNT = 640


class SlowCartPole(gymnasium.Wrapper):
    """CartPole, with about 100 µs of pure Python in each step."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))

    @override
    def step(self, action: int) -> Any:
        sum(number * number for number in range(3_000))
        return super().step(action)


def time_variant(cache_directory: Path, *flags: str, **overrides: Any) -> Measurements:
    """Time the command on `BASELINE` with `overrides` and `flags`, using `cache_directory`."""
    config = dataclasses.replace(BASELINE, **overrides)
    return time_command(config, *flags, cache_directory=cache_directory)


def measure_multicore_speedup() -> float:
    """Return the training time of `SlowCartPole` on one core, divided by that on all cores."""
    env_name, cores = f"{__name__}:{SlowCartPole.__name__}", os.sched_getaffinity(0)
    config = Config(env=env_name, seeds=2 * len(cores), total_steps=20_000, eval_episodes=1)
    multicore_seconds = time_command(config, "--env", env_name)["train_s"]
    os.sched_setaffinity(0, {min(cores)})
    single_core_seconds = time_command(config, "--env", env_name)["train_s"]
    os.sched_setaffinity(0, cores)
    return single_core_seconds / multicore_seconds


def measure_time_ratios(cache_directory: Path) -> dict[str, float]:
    """Return the factor by which each change multiplies the training time."""

    def measure_seconds(**overrides: int) -> float:
        return time_variant(cache_directory, **overrides)["train_s"]

    baseline = measure_seconds()
    # These steps fill the larger buffer, with few updates, so that the buffer dominates the time.
    long_warmup = {"seeds": 2, "total_steps": 1_200_000, "learning_starts": 1_000_000}
    small_buffer = measure_seconds(**long_warmup, buffer_size=10**4)
    return {
        "10 times the seeds": measure_seconds(seeds=10 * BASELINE.seeds) / baseline,
        "10 times the steps": measure_seconds(total_steps=10 * BASELINE.total_steps) / baseline,
        "100 times the buffer": measure_seconds(**long_warmup, buffer_size=10**6) / small_buffer,
        "one core instead of all, with steps in Python": measure_multicore_speedup(),
    }


def measure_megabytes_per_seed(cache_directory: Path, *flags: str) -> float:
    """Return the peak memory that each additional seed takes, in a run with `flags`."""
    # Few updates are needed, because only the memory is measured.
    small_gb, large_gb = (
        time_variant(cache_directory, *flags, learning_starts=9_900, seeds=seed_count)["peak_gb"]
        for seed_count in (BASELINE.seeds, LARGE_SEED_COUNT)
    )
    return 1_000 * (large_gb - small_gb) / (LARGE_SEED_COUNT - BASELINE.seeds)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        ratios = measure_time_ratios(Path(directory))
        megabytes = measure_megabytes_per_seed(Path(directory))
        checkpoint_megabytes = measure_megabytes_per_seed(Path(directory), "--keep-state")

    for name, ratio in ratios.items():
        print(f"{name}: {ratio:.2f} times the training time")
    print(f"each additional seed: {megabytes:.2f} MB")
    print(f"each additional seed, with a checkpoint: {checkpoint_megabytes:.2f} MB")
