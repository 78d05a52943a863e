"""Break down the time of one round of the default run on one core: ten steps and an update."""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.speed.timed_loop import SLICE_COUNT, STEPS_PER_SLICE, TimedLoop, pin_to_one_core
from purejaxdqn import Config
from purejaxdqn.ops.matmul import matmul

WIDE_MATMULS_PER_UPDATE = 5  # of the second hidden layer: three forward passes and two gradients


def make_matmul_timer(config: Config, update_count: int) -> Callable[[], float]:
    """Return a function that times only the wide matmuls of `update_count` updates of `config`."""
    matmul_count = WIDE_MATMULS_PER_UPDATE * update_count

    @jax.jit
    def chain_matmuls(x: Array, w: Array) -> Array:
        return jax.lax.fori_loop(0, matmul_count, lambda _, x: matmul(x, w), x, unroll=2)

    input_size, output_size = config.hidden
    x, w = jnp.ones((config.batch_size, input_size)), jnp.eye(input_size, output_size)

    def time_matmuls() -> float:
        start_time = time.perf_counter()
        chain_matmuls(x, w).block_until_ready()
        return time.perf_counter() - start_time

    return time_matmuls


def main() -> None:
    pin_to_one_core()
    config, without_updates = Config(), Config(learning_starts=10**6, total_steps=2 * 10**6)
    round_count = STEPS_PER_SLICE // config.train_every
    timers: list[Callable[[], float]] = [
        TimedLoop(config, warmup_steps=config.learning_starts).time_slice,
        TimedLoop(without_updates, warmup_steps=0).time_slice,
        make_matmul_timer(config, round_count),
    ]
    seconds = np.median([[timer() for timer in timers] for _ in range(SLICE_COUNT)], axis=0)
    total, acting, matmuls = 1e6 * seconds / round_count
    microseconds_by_phase = {
        "the five wide matmuls": matmuls,
        "the rest of the update": total - acting - matmuls,
        "acting and storing": acting,
        "total": total,
    }
    for phase, microseconds in microseconds_by_phase.items():
        print(f"{phase:24}{microseconds:6.0f} µs{microseconds / total:6.0%}")
