"""The compiled training loop of one seed, timed in slices, for `floor` and `parts`."""

import os
import time
from typing import Any

import jax
import numpy as np

from purejaxdqn import Config, Hyper
from purejaxdqn.algorithms.custom.components import CustomComponents
from purejaxdqn.algorithms.program import make_program
from purejaxdqn.runtime.compilation import compile_for_group, stack_trees

SLICE_COUNT = 40
STEPS_PER_SLICE = 2_000


class TimedLoop:
    """One seed's training, without evaluation or logging.

    Args:
        config: the settings.
        warmup_steps: the steps to take, followed by one slice, before any timing.
        loss: a custom loss, or None.
    """

    def __init__(self, config: Config, warmup_steps: int, loss: Any = None) -> None:
        program = make_program(config, CustomComponents(loss=loss))
        self._compiled = compile_for_group(program, 1)
        self._blocks = program.make_blocks()
        self._hyper = stack_trees([Hyper.of(config)])
        self._state = self._compiled.init(np.zeros(1, np.uint32), np.zeros(1, np.uint32))
        self._step = 0
        self.time_slice(warmup_steps + STEPS_PER_SLICE)

    def time_slice(self, step_count: int = STEPS_PER_SLICE) -> float:
        """Train for `step_count` more steps, and return the seconds that they took."""
        stop_step, start_time = self._step + step_count, time.perf_counter()
        while self._step < stop_step:
            self._step = min(self._blocks.get_end_step(self._step), stop_step)
            self._state = self._compiled.advance(self._hyper, self._state, np.int32(self._step))
        jax.block_until_ready(self._state)
        return time.perf_counter() - start_time


def pin_to_one_core() -> None:
    """Restrict this process to one core. Call it before JAX starts its threads."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
