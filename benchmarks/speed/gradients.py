"""Measure the gain of each custom VJP: the training loop with it, against JAX's own gradient.

The two loops alternate on one core, so that a change in the machine's load affects both.
"""

import pkgutil
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.speed.timed_loop import SLICE_COUNT, TimedLoop, pin_to_one_core
from purejaxdqn import Config

SLICE_STEPS = 200
ATARI = {"env": "ALE/Pong-v5", "encoder": "light", "hidden": (256,), "batch_size": 32}
RECURRENT = {"recurrent": True, "hidden": (32, 32), "batch_size": 256}
# From the name that the loop calls to the settings of a run that uses it.
SETTINGS_BY_TARGET: dict[str, dict[str, Any]] = {
    "purejaxdqn.networks.layers.apply_kernel": {},
    "purejaxdqn.networks.layers.standardize": {"layer_norm": True},
    "purejaxdqn.ops.indexing._sum_masked": {"head": "c51"},
    "purejaxdqn.networks.recurrent.unroll_gru": RECURRENT,
    "purejaxdqn.networks.recurrent.apply_kernel_to_rows": RECURRENT,
    "purejaxdqn.ops.convolutions._convert_space_to_depth": ATARI,
}


def get_plain_form(target: str) -> Any:
    """Return the function named `target` without its custom VJP."""
    if target.endswith(".apply_kernel"):  # JAX cannot differentiate its fast forward pass
        return lambda matmul_fn, kernel, x: matmul_fn(kernel.T, x)
    if target.endswith(".apply_kernel_to_rows"):
        return lambda matmul_fn, kernel, x: matmul_fn(x.T, kernel)
    return pkgutil.resolve_name(target).fun


def main() -> None:
    pin_to_one_core()
    for target, settings in SETTINGS_BY_TARGET.items():
        config = Config(learning_starts=1_000, **settings)
        custom_loop = TimedLoop(config, config.learning_starts)
        with mock.patch(target, get_plain_form(target)):
            # A different `eval_episodes` prevents reuse of the program that was just compiled.
            plain_loop = TimedLoop(config.replace(eval_episodes=1), config.learning_starts)
        speedups = [
            plain_loop.time_slice(SLICE_STEPS) / custom_loop.time_slice(SLICE_STEPS)
            for _ in range(SLICE_COUNT)
        ]
        print(f"{target:56}{np.median(speedups):.2f}×", flush=True)
