"""Measure the extra time of each component over plain DQN, on one core with a full replay buffer.

The variants alternate, so that a change in the machine's load affects all of them.
"""

from typing import Any

import numpy as np

from benchmarks.harness import load_documented_loss
from benchmarks.speed.timed_loop import SLICE_COUNT, STEPS_PER_SLICE, TimedLoop, pin_to_one_core
from purejaxdqn import Config

LARGE_BUFFER = {"buffer_size": 10**6, "learning_starts": 10**6, "total_steps": 2 * 10**6}
RAINBOW = {"n_step": 3, "dueling": True, "prioritized": True, "noisy": True, "head": "c51"}
VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {},
    "--n-step 3": {"n_step": 3},
    "--dueling": {"dueling": True},
    "--prioritized": {"prioritized": True},
    "--noisy": {"noisy": True},
    "--head c51": {"head": "c51"},
    "--head quantile": {"head": "quantile"},
    "Rainbow's five": RAINBOW,
    "--huber": {"huber": True},
    "--max-grad-norm 10": {"max_grad_norm": 10},
    "--tau 0.005 --target-every 10": {"tau": 0.005, "target_every": 10},
    "--layer-norm": {"layer_norm": True},
    "--munchausen": {"munchausen": True},
    "Munchausen through loss=": {"loss": load_documented_loss()},
    "--normalize-obs --normalize-reward": {"normalize_obs": True, "normalize_reward": True},
    "plain, buffer of a million": LARGE_BUFFER,
    "--prioritized, buffer of a million": LARGE_BUFFER | {"prioritized": True},
}


def make_timed_loop(loss: Any = None, **settings: Any) -> TimedLoop:
    """Return a loop with `loss` and `settings` that has passed `learning_starts`."""
    config = Config(**settings)
    return TimedLoop(config, config.learning_starts, loss)


def main() -> None:
    pin_to_one_core()
    loops = [make_timed_loop(**overrides) for overrides in VARIANTS.values()]
    seconds = np.array([[loop.time_slice() for loop in loops] for _ in range(SLICE_COUNT)])
    steps_per_second = STEPS_PER_SLICE / np.median(seconds, axis=0)
    overheads = np.median(seconds / seconds[:, :1], axis=0) - 1
    for name, speed, overhead in zip(VARIANTS, steps_per_second, overheads, strict=True):
        print(f"{name:36}{speed:9,.0f} steps/s{overhead:+8.0%}")
