"""Score the presets on base seed 0, which was not used to tune them."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import read_summary, time_training

FLAGS_BY_NAME = {
    "cartpole": "--preset tuned --seeds 512",
    "rainbow": "--preset rainbow --seeds 32",
    "acrobot": "--env Acrobot-v1 --seeds 32",
    "mountaincar": "--env MountainCar-v0 --seeds 32",
    # The replay buffer is allocated at the start, so a short run has a long one's peak memory.
    "memory": "--env Breakout-MinAtar --seeds 64 --total-steps 21000 --keep-state",
}


def compute_late_training_return(run_directory: Path) -> float:
    """Return the mean return of the episodes in the last tenth of the run in `run_directory`."""
    metrics = pd.read_csv(run_directory / "metrics.csv")
    late = metrics[metrics.step > 0.9 * metrics.step.max()]
    return (late.episode_return * late.episodes).sum() / late.episodes.sum()


def score_preset(flags: str, run_directory: Path) -> None:
    """Train with `flags` in `run_directory`, and print the returns, the time and the memory."""
    timing = time_training(flags.split(), run_directory)
    summary = read_summary(run_directory)
    print(
        f"{flags}: median {np.median(summary['eval_return']):.1f}, "
        f"mean {summary['mean']['value']:.1f}, solved {summary['solved']}, "
        f"training return in the last tenth {compute_late_training_return(run_directory):.1f}, "
        f"{timing['train_s']:.0f} s, peak {timing['peak_gb']:.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FLAGS_BY_NAME, default=FLAGS_BY_NAME)
    with tempfile.TemporaryDirectory() as directory:
        for name in parser.parse_args().only:
            score_preset(FLAGS_BY_NAME[name], Path(directory, name))
