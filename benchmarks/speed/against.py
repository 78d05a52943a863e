"""Time this checkout against an earlier commit, on the suite's rows and `--preset tuned`.

The two alternate, so that a change in the machine's load affects both.
"""

import argparse
import contextlib
import dataclasses
import functools
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.harness import REPOSITORY, Measurements, extract_package, time_training
from benchmarks.speed.suite import CPU_ROWS, ROWS, make_config, time_purejaxdqn
from purejaxdqn import Config

TUNED_ROW = "tuned"


@functools.cache
def list_settings(package_root: Path) -> list[str]:
    """Return the names of the settings that the package in `package_root` has."""
    program = "import purejaxdqn; print(*purejaxdqn.Config.__dataclass_fields__)"
    command = [sys.executable, "-c", program]
    return subprocess.check_output(command, cwd=package_root, text=True).split()


def time_row(name: str, package_root: Path) -> Measurements:
    """Time the row `name` with the package in `package_root`."""
    supported_names = list_settings(package_root)

    def get_supported_settings(config: Config) -> dict[str, Any]:
        settings = dataclasses.asdict(config)
        return {name: value for name, value in settings.items() if name in supported_names}

    # A script imports the package from PYTHONPATH, and `python -m` from the working directory.
    with (
        mock.patch.dict(os.environ, PYTHONPATH=str(package_root)),
        mock.patch.object(Config, "as_dict", get_supported_settings),
        contextlib.chdir(package_root),
    ):
        if name != TUNED_ROW:
            return time_purejaxdqn(make_config(ROWS[name], "cpu"), ROWS[name].interface)
        with tempfile.TemporaryDirectory() as directory:  # each commit resolves the preset itself
            return time_training(["--preset=tuned", "--seeds=64"], Path(directory, "run"))


def compare_row(name: str, baseline_root: Path, repeat_count: int) -> str:
    """Time the row `name` `repeat_count` times with each package, and format the medians."""
    overrides = ROWS[name].overrides if name in ROWS else {}
    if missing_names := overrides.keys() - list_settings(baseline_root):
        return f"{name:22}the earlier commit has no `{min(missing_names)}`"
    baseline_timings, current_timings = [], []
    for _ in range(repeat_count):
        baseline_timings.append(time_row(name, baseline_root))
        current_timings.append(time_row(name, REPOSITORY))
    cells = []
    for phase in ("train", "whole"):
        baseline = statistics.median(timing[f"{phase}_s"] for timing in baseline_timings)
        current = statistics.median(timing[f"{phase}_s"] for timing in current_timings)
        cells.append(f"{phase} {baseline:5.1f} {current:5.1f} {baseline / current:5.2f}×")
    return f"{name:22}{'    '.join(cells)}"


def main() -> None:
    names = [TUNED_ROW, *CPU_ROWS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="ROW")
    parser.add_argument("--turns", type=int, default=3, help="the number of repetitions")
    arguments = parser.parse_args()

    with extract_package(arguments.commit) as baseline_root:
        print(f"Median seconds at {arguments.commit} and in this checkout, and their ratio")
        for name in arguments.only:
            print(compare_row(name, baseline_root, arguments.turns), flush=True)
