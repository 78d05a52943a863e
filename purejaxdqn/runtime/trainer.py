"""`Trainer`: holds the states of groups of seeds, and calls the compiled program on them."""

import math
import threading
import time
from typing import Any, NamedTuple

import jax
import numpy as np

from purejaxdqn.algorithms.metrics import LogSchedule, Metrics
from purejaxdqn.algorithms.program import Program
from purejaxdqn.config.hyper import Hyper
from purejaxdqn.networks.q_network import Params
from purejaxdqn.runtime.compilation import compile_for_group
from purejaxdqn.runtime.layout import Layout
from purejaxdqn.runtime.machine import get_default_device

MAX_BLOCK_SECONDS = 0.5  # of environment steps; a block cannot be interrupted
MIN_POLL_SECONDS = 2e-4
POLL_FRACTION = 0.02  # of an evaluation's elapsed time, which bounds the delay that polling adds
CLOSE_TIMEOUT_SECONDS = 2


class SliceResult(NamedTuple):
    """The outcome of one time slice of a group's training."""

    step: int  # one less than the state's step, if the measurement there was interrupted
    rows: dict[int, Metrics]  # by their index in the `LogSchedule`; arrays of shape (group size,)


class Barrier(NamedTuple):
    """A logging step at which every seed waits for the decision whether the run ends there."""

    step: int
    is_final: bool = False  # whether it ends there, with an evaluation on fresh episodes


class Trainer:
    """Trains groups of seeds in this process. Different groups may train in different threads.

    The constructor compiles `program`. Arrays have a leading axis of `layout.group_size`.
    """

    def __init__(self, program: Program, layout: Layout, schedule: LogSchedule) -> None:
        self._program, self._layout, self._schedule = program, layout, schedule
        self._lifecycle = program.env.lifecycle
        self._stop_event = threading.Event()
        # An accelerator cannot skip inactive rounds, so its blocks should end at logging steps.
        is_cpu = get_default_device().platform == "cpu"
        self._blocks = program.make_blocks(None if is_cpu else schedule.steps)
        self._compiled = compile_for_group(
            program, layout.width, layout.device_count, self._blocks.round_count
        )
        self._hypers: dict[int, Hyper] = {}  # by group id
        self._states: dict[int, Any] = {}
        # Of each group at a barrier: the state before its measurement, without a replay buffer.
        self._unmeasured_states: dict[int, Any] = {}

    def init_group(
        self,
        group_id: int,
        hyper: Hyper,
        base_seeds: np.ndarray,
        seed_indices: np.ndarray,
        params: Params | None,
    ) -> None:
        """Add a group at step 0.

        Args:
            group_id: identifies the group in later calls.
            hyper: each seed's traced settings.
            base_seeds: the `seed` setting of each seed's run, as uint32.
            seed_indices: each seed's index in its run, as uint32.
            params: the initial parameters, or None for random ones.

        Raises:
            EnvError: if the environment raises.
        """
        with self._lifecycle.reraise_env_errors():
            state = self._compiled.init(*self._compiled.to_device((base_seeds, seed_indices)))
            jax.block_until_ready(state)
        if params:
            state = self._program.replace_params(jax.tree.map(np.array, state), params)
        self._hypers[group_id] = self._compiled.to_device(hyper)
        self._states[group_id] = self._offload_if_needed(state)

    def restore_group(self, group_id: int, hyper: Hyper, checkpoint_state: Any) -> None:
        """Add a group from a `checkpoint_state`. The other arguments are as for `init_group`."""
        self._hypers[group_id] = self._compiled.to_device(hyper)
        self._states[group_id] = self._program.from_checkpoint(checkpoint_state)

    def get_state(self, group_id: int, with_replay: bool = True, unmeasured: bool = False) -> Any:
        """Return a group's state on the host, in the form of `Program.to_checkpoint`.

        On a CPU the arrays are views, which the group's next slice overwrites. `unmeasured`
        selects the state before the measurement, for a group that is at a barrier.
        """
        state = self._get_unmeasured_state(group_id) if unmeasured else self._states[group_id]
        if not with_replay:
            state = self._program.replace_replay(state, None)
        # Not `jax.device_get`: on a CPU, the next call would then copy the whole replay buffer.
        return self._program.to_checkpoint(jax.tree.map(np.asarray, state))

    def remove_group(self, group_id: int) -> Any:
        """Remove a group, and return its state as `get_state` does."""
        state = self.get_state(group_id)
        del self._hypers[group_id], self._states[group_id]
        return state

    def undo_measurement(self, group_id: int) -> None:
        """Return a group that is at a barrier to its state before the measurement there."""
        self._states[group_id] = self._get_unmeasured_state(group_id)
        del self._unmeasured_states[group_id]

    def train_slice(
        self,
        group_id: int,
        step: int,
        end_step: int,
        seconds: float,
        barrier: Barrier | None = None,
    ) -> SliceResult:
        """Train a group in blocks, until `end_step`, the end of the time slice, or `stop`.

        Args:
            group_id: the group to train.
            step: the `step` of its previous slice, or the step at which it was added.
            end_step: the step not to exceed.
            seconds: the time after which no further block starts.
            barrier: the next barrier, if there is one. `end_step` must not exceed it.

        Raises:
            EnvError, InputError: if the environment raises, or returns an invalid value.
        """
        program, log_steps, states = self._program, self._schedule.steps, self._states
        self._unmeasured_states.pop(group_id, None)
        if isinstance(program.get_step(states[group_id]), np.ndarray):  # it is on the host
            states[group_id] = self._compiled.to_device(states[group_id])
        deadline = time.monotonic() + seconds
        rows: dict[int, Metrics] = {}
        with self._lifecycle.reraise_env_errors():
            # An initial evaluation lets curves start at step 0. Its result stays in the state.
            # `step` is also 0 if the measurement at step 1 is pending.
            is_initial = step == 0 and not np.asarray(program.get_step(states[group_id])).any()
            needs_initial_evaluation = is_initial and program.config.eval_every
            if needs_initial_evaluation and self._measure(group_id, should_evaluate=True) is None:
                return SliceResult(0, rows)
            while step < end_step and not self._stop_event.is_set():
                row_index = int(np.searchsorted(log_steps, step, side="right"))
                step = min(int(log_steps[row_index]), self._get_block_end_step(step), end_step)
                states[group_id] = self._compiled.advance(
                    self._hypers[group_id], states[group_id], np.int32(step)
                )
                # Otherwise asynchronous dispatch would queue blocks past the deadline.
                jax.block_until_ready(program.get_step(states[group_id]))
                if step == log_steps[row_index]:
                    metrics = self._measure_row(group_id, row_index, barrier)
                    if metrics is None:
                        return SliceResult(step - 1, rows)
                    rows[row_index] = metrics
                if time.monotonic() >= deadline:
                    break
        if step == end_step:
            states[group_id] = self._offload_if_needed(states[group_id])
        return SliceResult(step, rows)

    def stop(self) -> None:
        """End every slice after its current block. A resume repeats an interrupted evaluation."""
        self._stop_event.set()
        self._lifecycle.cancel_evaluations()

    def is_alive(self) -> bool:
        """Return whether the groups' states still exist. Only a `WorkerProcess` can lose them."""
        return True

    def kill(self) -> None:
        """Abort hung calls. A thread cannot be killed, so only a `WorkerProcess` does anything."""

    def close(self) -> None:
        """Close the environment's instances. After `stop`, wait only for a limited time."""
        if not self._stop_event.is_set():
            self._lifecycle.close()
            return
        # An environment that hangs in `step` may hang in `close` too.
        thread = threading.Thread(target=self._lifecycle.close, daemon=True)
        thread.start()
        thread.join(CLOSE_TIMEOUT_SECONDS)

    def _get_block_end_step(self, step: int) -> int:
        """Return the end of the block from `step`, shortened if the environment is slow."""
        step_count = self._blocks.get_end_step(step) - step
        seconds = self._program.env.spec.step_seconds * self._layout.group_size * step_count
        round_count = math.ceil(self._blocks.round_count / max(seconds / MAX_BLOCK_SECONDS, 1))
        return self._blocks._replace(round_count=round_count).get_end_step(step)

    def _get_unmeasured_state(self, group_id: int) -> Any:
        state = self._unmeasured_states[group_id]
        return self._program.replace_replay(state, self._states[group_id])

    def _measure_row(
        self, group_id: int, row_index: int, barrier: Barrier | None
    ) -> Metrics | None:
        """Call `_measure` for a row of the schedule, reversibly if that row is at `barrier`."""
        should_evaluate = self._schedule.evaluate[row_index]
        if barrier is None or barrier.step != self._schedule.steps[row_index]:
            return self._measure(group_id, should_evaluate)
        state = self._program.replace_replay(self._states[group_id], None)
        self._unmeasured_states[group_id] = self._offload_if_needed(state)
        return self._measure(group_id, should_evaluate or barrier.is_final, barrier.is_final)

    def _measure(
        self, group_id: int, should_evaluate: bool, uses_fresh_episodes: bool = False
    ) -> Metrics | None:
        """End a logging interval. If `stop` interrupts it, keep the state and return None."""
        start_time = time.monotonic()
        state = self._states[group_id]
        if uses_fresh_episodes:
            state = self._program.toggle_evaluation_stream(state)
        measured_state, metrics = self._compiled.measure(
            self._hypers[group_id],
            self._program.replace_replay(state, None),
            np.bool_(should_evaluate),
        )
        if should_evaluate:
            while not (metrics.eval_return.is_ready() or self._stop_event.is_set()):
                elapsed_seconds = time.monotonic() - start_time
                self._stop_event.wait(max(POLL_FRACTION * elapsed_seconds, MIN_POLL_SECONDS))
            if self._stop_event.is_set():
                return None
        metrics = jax.tree.map(np.asarray, metrics)
        self._program.check_interval(state, measured_state, metrics, should_evaluate)
        if uses_fresh_episodes:
            measured_state = self._program.toggle_evaluation_stream(measured_state)
        self._states[group_id] = self._program.replace_replay(measured_state, state)
        return metrics

    def _offload_if_needed(self, state: Any) -> Any:
        return jax.device_get(state) if self._layout.offloads_groups else state
