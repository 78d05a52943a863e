"""Time a sweep of 16 points with 4 seeds each against a plain run of 64 seeds."""

import argparse
import tempfile
import time
from pathlib import Path

from purejaxdqn import Config, run, sweep
from purejaxdqn.runtime.compilation import _compile

GRID = {"lr": [1e-4, 2.5e-4, 5e-4, 1e-3], "target_every": [100, 250, 500, 1_000]}


def print_timing(label: str, train_seconds: float, total_seconds: float) -> None:
    """Print `train_seconds` and `total_seconds` on one line that starts with `label`."""
    print(
        f"{label}: training {train_seconds:.1f} s, with compilation and I/O {total_seconds:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--total-steps", type=int, default=Config().total_steps)
    config = Config(total_steps=parser.parse_args().total_steps)

    with tempfile.TemporaryDirectory() as directory:
        start_time = time.time()
        ranking = sweep(config, GRID, seeds=4, out=Path(directory, "sweep"), progress=False).ranking
        results = [point.result for point in ranking]
        # End at the last point's last file, which excludes the second run of the best point.
        end_time = max(Path(x.folder or "", "summary.json").stat().st_mtime for x in results)
        print(f"The sweep compiled {_compile.cache_info().misses} time(s).")
        print_timing("sweep", sum(x.timing.train_s for x in results), end_time - start_time)

        _compile.cache_clear()
        start_time = time.time()
        result = run(config, seeds=64, out=Path(directory, "plain"), progress=False)
        print_timing("plain", result.timing.train_s, time.time() - start_time)
