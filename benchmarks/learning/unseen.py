"""Score the general `tuned` preset on Gymnasium and on the docs' inventory, with base seed 0."""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path
from typing import Any, override

import gymnasium
import numpy as np

from benchmarks.harness import make_train_command, read_python_blocks, read_summary, run_child
from purejaxdqn import evaluate

# The preset was tuned on other seeds of the first two environments, and not on the rest.
SEED_COUNTS = {
    "LunarLander-v3": 16,
    "Taxi-v4": 16,
    "CliffWalking-v1": 8,
    "Blackjack-v1": 8,
    "FrozenLake8x8-v1": 8,
    "CartPole-v0": 8,
}
DEFAULT_EPISODE_COUNT = 100
# The returns of these depend most on the initial state.
EPISODE_COUNTS = {"Taxi-v4": 1_000, "Blackjack-v1": 10_000}


class StrictTaxi(gymnasium.Wrapper):
    """Taxi that raises on an illegal action, which the original ignores."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("Taxi-v4"))

    @override
    def step(self, action: int) -> Any:
        taxi: Any = self.unwrapped
        assert taxi.action_mask(taxi.s)[action], f"action {action} is illegal in state {taxi.s}"
        return super().step(action)


def score_env(env_id: str, run_directory: Path) -> None:
    """Train on `env_id` in `run_directory`, and print the final returns and a new evaluation's."""
    env = f"{__name__}:{StrictTaxi.__name__}" if env_id == "Taxi-v4" else env_id
    flags = "--env", env, "--seeds", SEED_COUNTS[env_id], "--out", run_directory
    run_child(make_train_command(*flags))
    summary = read_summary(run_directory)
    episode_count = EPISODE_COUNTS.get(env_id, DEFAULT_EPISODE_COUNT)
    returns_by_label = {
        "final evaluation": summary["eval_return"],
        "new episodes": evaluate(run_directory, env, episodes=episode_count).eval_return,
    }
    print(f"{env_id}, {summary['env_steps']:,} steps, {summary['timing']['train_s']:.0f} s")
    for label, returns in returns_by_label.items():
        print(f"  {label}: median {np.median(returns):.4g}, mean {np.mean(returns):.4g},", end=" ")
        print(*(f"{value:.4g}" for value in sorted(returns)), flush=True)


def score_inventory(directory: Path) -> None:
    """Run the docs' inventory example in `directory`, and print its cost against the baseline's."""
    env_source, training_source, evaluation_source = read_python_blocks("class Inventory(")[:3]
    (directory / "inventory.py").write_text(env_source)
    sys.path.append(str(directory))
    namespace: dict[str, Any] = {}
    with contextlib.chdir(directory):
        exec(training_source + evaluation_source, namespace)
    percentages = 100 * (namespace["agents"].eval_return / namespace["rule"].eval_return - 1)
    print(
        f"Cost relative to a base stock of {namespace['level']}: "
        f"median {np.median(percentages):+.1f}%, "
        f"from {percentages.min():+.1f}% to {percentages.max():+.1f}%"
    )


def main() -> None:
    names = [*SEED_COUNTS, "inventory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--out", type=Path, help="keep the runs in this directory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(arguments.out or temporary).resolve()
        directory.mkdir(parents=True, exist_ok=True)
        for name in arguments.only:
            if name == "inventory":
                score_inventory(directory)
            else:
                score_env(name, directory / name)
