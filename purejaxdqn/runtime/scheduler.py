"""Schedule groups of seeds on the cores or an accelerator, in time slices."""

import contextlib
import functools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from purejaxdqn.algorithms.program import Program
from purejaxdqn.envs.daemon_pool import DaemonPool
from purejaxdqn.errors import EnvError, InputError
from purejaxdqn.runtime import cluster
from purejaxdqn.runtime.groups import Group, GroupSet, ScheduledRun
from purejaxdqn.runtime.layout import Layout
from purejaxdqn.runtime.trainer import Barrier, SliceResult, Trainer
from purejaxdqn.runtime.worker_client import start_trainers

SLICE_SECONDS = 0.1
POLL_SECONDS = 0.1  # the maximum time between two calls of `should_pause`
STOP_TIMEOUT_SECONDS = 2  # after which a call into a Python environment is abandoned

SubmittedSlices = dict[Future[SliceResult], Group]


class Scheduler:
    """Trains runs that share a program, a number of seeds and a log schedule.

    The constructor starts the trainers, compiles, and creates the groups. In a cluster, each
    process trains only its local seeds, and the processes exchange metrics at each pause.

    No seed trains past one of `barrier_steps` until the caller has called `pass_barrier`, so the
    runs can end there whatever the layout. Those that a seed has already measured are skipped.

    Attributes:
        groups: the source of the runs' states and results.
        env_error: the first error from an environment, for the caller to raise after saving.
        idles_between_slices: set it to make `is_training_locally` false after each local slice.
    """

    def __init__(
        self,
        program: Program,
        layout: Layout,
        runs: list[ScheduledRun],
        saves_checkpoints: bool,
        barrier_steps: Iterable[int] = (),
    ) -> None:
        self.env_error: BaseException | None = None
        self.idles_between_slices = False
        self._submitted: SubmittedSlices = {}
        self._layout = layout
        self._steps_in_python = program.env.spec.steps_in_python
        self._histories = [run.history for run in runs]
        schedule = self._histories[0].schedule
        self._last_step = int(schedule.steps[-1])
        max_step = max(history.seed_steps.max() for history in self._histories)
        self._later_barriers = (Barrier(step) for step in barrier_steps if step > max_step)
        self._barrier = next(self._later_barriers, None)
        self._is_stopping = False
        self._stop_deadline = math.inf
        self._trainers: list[Trainer] = start_trainers(program, layout, schedule)
        keeps_snapshots = saves_checkpoints and self._steps_in_python
        try:
            self.groups = GroupSet(program, layout, runs, self._trainers, keeps_snapshots)
        except BaseException:
            self._close_trainers()
            raise

    @property
    def is_finished(self) -> bool:
        """Whether every seed of every run has reached the last step, with no decision pending."""
        return self._has_reached(self._last_step) and not self.is_at_barrier

    @property
    def is_at_barrier(self) -> bool:
        """Whether every seed waits for `pass_barrier` or `end_at_barrier`."""
        barrier = self._barrier
        return barrier is not None and not barrier.is_final and self._has_reached(barrier.step)

    @property
    def has_workers(self) -> bool:
        """Whether a worker process trains some of the local seeds."""
        return not all(isinstance(trainer, Trainer) for trainer in self._trainers)

    @property
    def is_training_locally(self) -> bool:
        """Whether a slice may be running in this process."""
        return any(isinstance(group.trainer, Trainer) for group in self._submitted.values())

    @property
    def barrier_step(self) -> int | None:
        """The step of the next barrier, whose measurements are provisional, or None."""
        return None if self._barrier is None or self.is_finished else self._barrier.step

    def pass_barrier(self) -> None:
        """Accept the measurements at the barrier, and let training continue to the next one."""
        self._barrier = next(self._later_barriers, None)

    def end_at_barrier(self) -> None:
        """Make the barrier the last step. `train` then measures it again, on fresh episodes.

        This is a collective.
        """
        assert self._barrier is not None
        self._last_step = self._barrier.step
        self._barrier = Barrier(self._last_step, is_final=True)
        with cluster.synchronize_errors():
            self._undo_barrier_measurements()
        for history in self._histories:
            history.truncate(self._last_step)

    def train(self, should_pause: Callable[[], bool]) -> None:
        """Train and fill in the histories, until the runs finish, pause, stop or reach a barrier.

        This is a collective. When it returns, no slice is running.

        Args:
            should_pause: called in this thread after each slice, and periodically. If it returns
                True, no further slice starts.

        Raises:
            EnvError, InputError, KeyboardInterrupt: if a group's state is lost, without a snapshot.
        """
        synchronized_row_counts = [history.complete_row_count for history in self._histories]
        with cluster.synchronize_errors():
            if self.groups.is_fragmented:
                self._merge_groups()
            self._train_local_seeds(should_pause)
            if self._is_stopping:
                self._roll_back_lost_groups()
        for history, start_index in zip(self._histories, synchronized_row_counts, strict=True):
            cluster.gather_seeds(history.seed_steps)
            end_index = history.started_row_count
            for column in history.columns.values():
                cluster.gather_seeds(column[:, start_index:end_index])
        should_pause()  # so that the caller sees the rows that the exchange has completed

    def stop(self) -> None:
        """End the running slices as soon as possible. Training cannot continue afterwards."""
        if not self._is_stopping and self._steps_in_python:
            self._stop_deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
        self._is_stopping = True
        for trainer in self._trainers:
            trainer.stop()

    def close(self) -> None:
        """Release the checkpoint buffers, the environments and the worker processes."""
        self.groups.release_buffers()
        self._close_trainers()

    def _close_trainers(self) -> None:
        for trainer in self._trainers:
            trainer.close()

    def _has_reached(self, step: int) -> bool:
        return all(history.seed_steps.min() >= step for history in self._histories)

    def _undo_barrier_measurements(self) -> None:
        """Make the measurement pending again for each seed that is at the barrier."""
        if self._barrier is None:
            return
        for group in self.groups:
            if group.step == self._barrier.step:
                group.trainer.undo_measurement(group.id)
                group.step -= 1
        for history in self._histories:
            history.discard_row(self._barrier.step)

    def _merge_groups(self) -> None:
        """Train every group to the same step, and repack their seeds into full groups."""
        common_step = self.groups.max_initial_step
        states: dict[tuple[int, int], Any] = {}
        for group in self.groups:
            while group.step < common_step:
                self._record_slice(group, self._train_slice(group, common_step))
        self._undo_barrier_measurements()  # a repacked group could not undo its measurement
        for group in self.groups:
            states |= self.groups.remove_states(group)
        self.groups.repack(states, min(group.step for group in self.groups))

    def _train_local_seeds(self, should_pause: Callable[[], bool]) -> None:
        # Normally the groups take turns, so that rows complete evenly. With offloading, one group
        # trains to its end before the next starts, which minimises transfers to the device.
        offloads = self._layout.offloads_groups
        end_step = self._last_step if self._barrier is None else self._barrier.step
        queues: dict[Trainer, deque[Group]] = {trainer: deque() for trainer in self._trainers}
        for group in sorted(self.groups, key=lambda group: group.step, reverse=offloads):
            if group.step < end_step:
                queues[group.trainer].append(group)
        # JAX releases the GIL while it computes, so threads are enough to use every core.
        thread_count = 1 if self._layout.uses_processes else self._layout.worker_count
        submitted = self._submitted

        def submit_slices(trainer: Trainer) -> None:
            queue = queues[trainer]
            # One extra slice keeps the trainer's threads busy during `should_pause`.
            may_idle = offloads or (self.idles_between_slices and isinstance(trainer, Trainer))
            max_submitted = thread_count if may_idle else thread_count + 1
            submitted_count = sum(group.trainer is trainer for group in submitted.values())
            for _ in range(min(len(queue), max_submitted - submitted_count)):
                group = queue.popleft()
                job = functools.partial(self._train_slice, group, end_step)
                submitted[pools[trainer].submit(job)] = group

        with contextlib.ExitStack() as stack:
            pools = {trainer: stack.enter_context(DaemonPool(thread_count)) for trainer in queues}
            stack.callback(self._abandon_slices, submitted)  # only an exception leaves any
            is_pausing = False
            while submitted or (any(queues.values()) and not is_pausing):
                if not is_pausing:
                    for trainer in queues:
                        submit_slices(trainer)
                for future in wait(submitted, POLL_SECONDS, return_when=FIRST_COMPLETED).done:
                    group = submitted.pop(future)
                    self._collect_slice(group, future)
                    if group.step < end_step and offloads:
                        queues[group.trainer].appendleft(group)
                    elif group.step < end_step:
                        queues[group.trainer].append(group)
                is_pausing |= should_pause() or self._is_stopping
                if time.monotonic() >= self._stop_deadline:
                    self._abandon_slices(submitted)

    def _train_slice(self, group: Group, end_step: int) -> SliceResult:
        """Train `group` for one slice, after updating its snapshot if the budget allows."""
        trainer, snapshot = group.trainer, group.snapshot
        if snapshot is None:
            return trainer.train_slice(group.id, group.step, end_step, SLICE_SECONDS, self._barrier)
        if snapshot.needs_update:
            snapshot.update(functools.partial(trainer.get_state, group.id), group.step)
        # While the budget lasts, a slice is a single block, so that a failure loses less work.
        seconds = 0 if snapshot.needs_update else SLICE_SECONDS
        start_time = time.monotonic()
        result = trainer.train_slice(group.id, group.step, end_step, seconds, self._barrier)
        snapshot.add_training_time(time.monotonic() - start_time)
        return result

    def _collect_slice(self, group: Group, future: Future[SliceResult]) -> None:
        """Record a completed slice. If its environment failed, stop all training."""
        try:
            self._record_slice(group, future.result())
        except (EnvError, InputError) as error:
            self.env_error = self.env_error or error
            group.is_lost = True
            self.stop()

    def _record_slice(self, group: Group, result: SliceResult) -> None:
        group.step = result.step
        for run_index, indices in group.iterate_runs():
            history, seeds = self._histories[run_index], group.seeds[indices]
            for row_index, metrics in result.rows.items():
                history.record_row(row_index, seeds, metrics, indices)
            history.seed_steps[seeds] = result.step

    def _abandon_slices(self, submitted: SubmittedSlices) -> None:
        """Cancel and clear the `submitted` slices. The group of one that has started is lost."""
        if not submitted:
            return
        self.stop()
        started = {future: group for future, group in submitted.items() if not future.cancel()}
        submitted.clear()
        timeout = max(self._stop_deadline - time.monotonic(), 0)
        wait(started, None if math.isinf(timeout) else timeout)
        for future, group in started.items():
            group.is_lost = True
            if not future.done():
                group.trainer.kill()

    def _roll_back_lost_groups(self) -> None:
        """Return each lost group to its snapshot. Raise if one has none: nothing can be saved."""
        for group in self.groups:
            group.is_lost |= not group.trainer.is_alive()
            if not group.is_lost:
                continue
            if group.snapshot is None or group.snapshot.state is None:
                raise self.env_error or KeyboardInterrupt()
            group.step = group.snapshot.step
            for run_index, indices in group.iterate_runs():
                self._histories[run_index].roll_back(group.seeds[indices], group.step)
