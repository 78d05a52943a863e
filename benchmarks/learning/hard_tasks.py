"""Score the agents for memory and deep exploration, on seeds that were not used to tune them."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import format_markdown_row, read_summary, time_training

SEED_COUNT = 8
MEMORY_CHAIN = (
    "--env MemoryChain-bsuite --env-param memory_length=30 --solved-at 0.9 --eval-episodes 100"
)
CARTPOLE = "--env CartPoleNoVel-v1"
DEEP_SEA = "--preset bootstrapped --env DeepSea-bsuite --solved-at 0.9"
FLAGS_BY_NAME = {
    "chain-dqn": f"{MEMORY_CHAIN} --recurrent",
    "chain-pqn": f"{MEMORY_CHAIN} --recurrent --pqn",
    "cartpole-dqn": f"{CARTPOLE} --recurrent",
    "cartpole-pqn": f"{CARTPOLE} --recurrent --pqn",
    "cartpole-stack": f"{CARTPOLE} --frame-stack 4",
    "deep-sea-20": f"{DEEP_SEA} --env-param size=20 --total-steps 100000",  # 5,000 episodes
    "deep-sea-30": f"{DEEP_SEA} --env-param size=30",  # 10,000 episodes
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FLAGS_BY_NAME, default=FLAGS_BY_NAME)
    parser.add_argument("--seed", type=int, default=0, help="the base seed")
    arguments = parser.parse_args()
    print(format_markdown_row(["Run", "Median", "Solved", "Each seed", "Training"]))
    with tempfile.TemporaryDirectory() as directory:
        for name in arguments.only:
            flags = f"{FLAGS_BY_NAME[name]} --seeds {SEED_COUNT} --seed {arguments.seed}"
            timing = time_training(flags.split(), Path(directory, name))
            summary = read_summary(Path(directory, name))
            returns = summary["eval_return"]
            cells = (
                f"{np.median(returns):.4g}",
                str(summary["solved"]),
                ", ".join(f"{x:.3g}" for x in returns),
            )
            print(format_markdown_row([name, *cells, f"{timing['train_s']:.0f} s"]), flush=True)
