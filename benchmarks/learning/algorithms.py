"""Score Munchausen, IQN, PQN and the docs' custom loss with default settings, on base seed 0."""

import argparse
from typing import Any

import numpy as np

from benchmarks.harness import load_documented_loss
from purejaxdqn import Config, compare, run
from purejaxdqn.statistics.intervals import format_estimate

ALGORITHMS: dict[str, dict[str, Any]] = {
    "munchausen": {"preset": "tuned", "munchausen": True},
    "iqn": {"preset": "tuned", "head": "iqn"},
    "pqn": {"preset": "pqn"},
}
SEED_COUNTS = {"CartPole-v1": 32, "Acrobot-v1": 16}


def score_algorithm(name: str) -> None:
    """Train the algorithm `name` on each environment, and print its final returns."""
    for env, seed_count in SEED_COUNTS.items():
        result = run(Config.from_preset(**ALGORITHMS[name], env=env), seed_count, progress=False)
        print(
            f"{name}, {env}, {result.env_steps:,} steps: "
            f"median {np.median(result.eval_return):.1f}, "
            f"{result.scores.solved} of {seed_count} solved, {result.timing.train_s:.0f} s",
            flush=True,
        )


def compare_custom_loss() -> None:
    """Print the scores of the built-in Munchausen loss, and of the same loss through `loss=`."""
    config = Config.from_preset("tuned", seeds=128)
    results = {
        "--munchausen": run(config, munchausen=True, progress=False),
        "loss=": run(config, loss=load_documented_loss(), progress=False),
    }
    for summary in compare(results).runs:
        assert summary.area_under_curve is not None
        print(
            f"{summary.name}: {summary.scores.solved} of {config.seeds} solved, "
            f"area under the curve {format_estimate(summary.area_under_curve)}"
        )


def main() -> None:
    names = [*ALGORITHMS, "loss"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    for name in parser.parse_args().only:
        if name == "loss":
            compare_custom_loss()
        else:
            score_algorithm(name)
