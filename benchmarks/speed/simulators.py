"""Measure how much faster a slow simulator trains with several instances than with one.

The runs have one seed and the general preset, with its evaluations.
"""

import argparse
import time
from typing import Any, override

import gymnasium
import numpy as np

from benchmarks.harness import format_markdown_table, time_command
from purejaxdqn import Config
from purejaxdqn.runtime.machine import get_cpu_count

EPISODE_LENGTH = 8
WAIT_SECONDS = 0.01
CPU_SECONDS = 0.003


class Waiting(gymnasium.Env):
    """Rewards the sign of a random observation. Each step sleeps for `WAIT_SECONDS`."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    @override
    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation(), {}

    @override
    def step(self, action: int) -> Any:
        self.simulate()
        self.step_count += 1
        reward = float(action == (self.obs[0] > 0))
        return self.sample_observation(), reward, self.step_count == EPISODE_LENGTH, False, {}

    def sample_observation(self) -> np.ndarray:
        """Sample, store and return the next observation."""
        self.obs = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.obs

    def simulate(self) -> None:
        """Spend the time of one step."""
        time.sleep(WAIT_SECONDS)


class Computing(Waiting):
    """Each step runs pure Python for `CPU_SECONDS`, and holds the GIL."""

    @override
    def simulate(self) -> None:
        end_time = time.thread_time() + CPU_SECONDS
        while time.thread_time() < end_time:
            sum(number * number for number in range(100))


def time_simulator(env_type: type, num_envs: int) -> float:
    """Return the training time in seconds of one seed on `num_envs` instances of `env_type`."""
    env_name = f"{__name__}:{env_type.__name__}"
    config = Config.from_preset(
        env=env_name, seeds=1, num_envs=num_envs, total_steps=1_600, learning_starts=200
    )
    return time_command(config, "--env", env_name)["train_s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num-envs", type=int, default=8)
    num_envs = parser.parse_args().num_envs

    rows = []
    for env_type, description in (
        (Waiting, f"waits {1_000 * WAIT_SECONDS:g} ms"),
        (Computing, f"computes {1_000 * CPU_SECONDS:g} ms in Python"),
    ):
        single, several = (time_simulator(env_type, count) for count in (1, num_envs))
        rows.append(
            [description, f"{single:.1f} s", f"{several:.1f} s", f"{single / several:.1f}×"]
        )
    print(f"Training time on {get_cpu_count()} cores\n")
    print(format_markdown_table(["Each step", "1 instance", f"{num_envs}", "Speedup"], rows))
