"""Time `purejaxdqn report` from its start to its exit, and measure the size of its page.

Exits with 1 if a report on 1,000 seeds or on 55 games takes over 10 s or 5 MB.
"""

import dataclasses
import itertools
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import run_child
from benchmarks.synthetic import (
    POPULATIONS,
    make_atari_scores,
    make_synthetic_result,
    save_run,
    save_sweep_record,
)

PARAMETER_COUNT = 17_410  # of the default network; loading a run verifies their checksum
MAX_SECONDS = 10
MAX_MEGABYTES = 5


def make_run(path: Path, seed_count: int, **settings: Any) -> Path:
    """Write a synthetic run of `seed_count` seeds with `settings`, and return `path`."""
    rng = np.random.default_rng(list(path.name.encode()))
    result = make_synthetic_result(POPULATIONS["typical"](rng.random(seed_count)), **settings)
    params = {"weights": np.zeros((seed_count, PARAMETER_COUNT), np.float32)}
    return save_run(dataclasses.replace(result, params=params), path)


def make_sweep(path: Path) -> Path:
    """Write a synthetic sweep of 100 points with 16 seeds each, and return `path`."""
    grid = itertools.product(np.geomspace(1e-5, 1e-2, 10), range(100, 1_100, 100))
    points = [
        make_run(path / f"point_{index}", 16, lr=lr, target_every=target_every).name
        for index, (lr, target_every) in enumerate(grid)
    ]
    shutil.copytree(path / points[0], path / "winner")
    return save_sweep_record(path, ["lr", "target_every"], points)


def measure_report(label: str, runs: list[Path], page: Path) -> bool:
    """Write `page` for `runs`, print its cost under `label`, and return whether it is in limits."""
    start_time = time.perf_counter()
    run_child([sys.executable, "-m", "purejaxdqn", "report", *runs, "--out", page])
    seconds, megabytes = time.perf_counter() - start_time, page.stat().st_size / 1e6
    print(f"{label:<32}{seconds:6.1f} s{megabytes:7.2f} MB", flush=True)
    return seconds < MAX_SECONDS and megabytes < MAX_MEGABYTES


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        directory, page = Path(temporary), Path(temporary, "report.html")
        one_run = [make_run(directory / "all", 1_000)]
        four_runs = [
            make_run(directory / f"part_{index}", 250, target_every=100 * index)
            for index in range(1, 5)
        ]
        passed = measure_report("1 run of 1,000 seeds", one_run, page)
        passed &= measure_report("4 runs of 250 seeds", four_runs, page)
        for label, step_count in (("final scores", 1), ("curves of 50 points", 50)):
            path = directory / "scores.csv"
            make_atari_scores(list("ABCDEF"), 55, 5, step_count).to_csv(path, index=False)
            passed &= measure_report(f"55 games, {label}", [path], page)
        measure_report("100 points of 16 seeds", [make_sweep(directory / "sweep")], page)
    sys.exit(0 if passed else 1)
