"""`Training`: the loop around the scheduler, which logs, saves checkpoints and writes outputs."""

import contextlib
import copy
import dataclasses
import functools
import math
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import jax

from purejaxdqn.algorithms.metrics import make_log_schedule
from purejaxdqn.algorithms.program import Program
from purejaxdqn.config.formatting import format_count
from purejaxdqn.config.settings import Config, SaveOptions
from purejaxdqn.runtime import cluster
from purejaxdqn.runtime.env_variables import guard_env_variables
from purejaxdqn.runtime.groups import ScheduledRun
from purejaxdqn.runtime.layout import Layout
from purejaxdqn.runtime.machine import add_this_machine
from purejaxdqn.runtime.progress import ProgressDisplay
from purejaxdqn.runtime.scheduler import Scheduler
from purejaxdqn.runtime.signals import hold_signals
from purejaxdqn.runtime.stopping import StopCondition
from purejaxdqn.storage.checkpoint import (
    Checkpoint,
    compute_checkpoint_period,
    load_checkpoint,
    save_checkpoint,
)
from purejaxdqn.storage.history import History
from purejaxdqn.storage.initial_params import load_initial_params
from purejaxdqn.storage.metric_logs import Logger, open_csv_log, open_tensorboard_log
from purejaxdqn.storage.outputs import write_outputs
from purejaxdqn.storage.result import Result
from purejaxdqn.storage.run_directory import RunDirectory
from purejaxdqn.storage.timing import Timing


@dataclasses.dataclass
class _ActiveRun:
    """The bookkeeping of one run during training."""

    config: Config
    path: Path | None
    output_directory: RunDirectory | None  # also None if this process is not the leader
    history: History
    previous_timing: Timing  # from the checkpoint
    loggers: list[Logger] = dataclasses.field(default_factory=list)
    logged_row_count: int = 0

    def log_new_rows(self) -> None:
        for row in self.history.iterate_rows(self.logged_row_count):
            for log_row in self.loggers:
                log_row(row)
            self.logged_row_count += 1


class Training:
    """The concurrent training of runs that share a program.

    The constructor loads the checkpoints and compiles. Only `finish` writes files, and in a
    cluster only the leader does.

    Args:
        program: the shared program.
        layout: from `plan_layout`.
        runs: each run's settings and directory. Either all have a directory, or none has.
        save_options: what to write to those directories, whose locks the caller holds.
        display: shows the progress.
        stop_condition: finishes a single run early. In a cluster, only the leader checks it.

    Raises:
        InputError: if a checkpoint or `init_from` cannot be loaded.
    """

    def __init__(
        self,
        program: Program,
        layout: Layout,
        runs: Sequence[tuple[Config, RunDirectory | None]],
        save_options: SaveOptions,
        display: ProgressDisplay,
        stop_condition: StopCondition | None = None,
    ) -> None:
        self._stop_condition, self._has_met_stop_condition = stop_condition, False
        self._program, self._save_options, self._display = program, save_options, display
        self._saves_checkpoints = runs[0][1] is not None
        self._checkpoint_period = self._choose_checkpoint_period(len(runs))
        self._runs: list[_ActiveRun] = []
        scheduled_runs = []
        get_initial_params = functools.cache(lambda: load_initial_params(program))
        for config, directory in runs:
            checkpoint = None
            if directory:
                finished_steps = directory.read_finished_steps()
                checkpoint = load_checkpoint(directory.checkpoints, program, config, finished_steps)
            if checkpoint:
                history, timing = checkpoint.history, checkpoint.timing
                scheduled_run = ScheduledRun(config, history, checkpoint_state=checkpoint.state)
            else:
                schedule, timing = make_log_schedule(config), Timing()
                history = History.make_empty(config.seeds, schedule, program.extra_metric_names)
                scheduled_run = ScheduledRun(config, history, initial_params=get_initial_params())
            scheduled_runs.append(scheduled_run)
            path = directory.path if directory else None
            output_directory = directory if cluster.is_leader() else None
            self._runs.append(_ActiveRun(config, path, output_directory, history, timing))
        display.track_runs(program.config, [run.history for run in self._runs])

        schedule = self._runs[0].history.schedule
        self._barrier_steps = stop_condition.list_steps(schedule) if stop_condition else []
        start_time = time.perf_counter()
        self._scheduler = Scheduler(
            program, layout, scheduled_runs, self._saves_checkpoints, self._barrier_steps
        )
        self._compile_seconds = time.perf_counter() - start_time
        if worker_count := program.env.lifecycle.worker_count:
            workers = format_count(worker_count, "more CPU core")
            display.print_line(f"The environment is slow, so its instances use {workers}")
        self._save_executor = ThreadPoolExecutor(max_workers=1)
        self._latest_save: Future[None] | None = None

    def finish(self, callback: Logger | None = None) -> list[Result]:
        """Train to the end, write the outputs, close this object, and return each run's result.

        Args:
            callback: called with the metrics of each new logging interval, in the leader only.

        Raises:
            KeyboardInterrupt: after SIGINT or SIGTERM. A checkpoint is saved first, as it is
                before an exception from `callback`, `stop_when` or the environment propagates.
            InputError: if `callback` or `stop_when` changes a variable that the environment reads,
                while other processes step it. A checkpoint is saved first.
            OSError: if a file cannot be written.
        """
        with contextlib.closing(self):
            self._check_processes_agree()
            callback = self._guard_user_functions(callback)
            self._start_time = time.perf_counter()
            with hold_signals() as is_interrupted:
                with contextlib.ExitStack() as stack:
                    with cluster.synchronize_errors():
                        self._open_loggers(callback, stack)
                    stack.enter_context(self._display)
                    self._train(is_interrupted)
                if self._has_met_stop_condition:
                    self._rewrite_logs()
                results = [self._make_result(index) for index in range(len(self._runs))]
                with cluster.synchronize_errors():
                    self._write_results(results)
                if is_interrupted():
                    raise KeyboardInterrupt
            return results

    def close(self) -> None:
        """Release the scheduler, and wait for a save, which must not outlast a directory's lock."""
        self._scheduler.close()
        self._save_executor.shutdown()

    def _choose_checkpoint_period(self, run_count: int) -> float:
        if not self._saves_checkpoints:
            return math.inf
        seconds = self._save_options.checkpoint_seconds
        return seconds or compute_checkpoint_period(self._program, run_count)

    def _check_processes_agree(self) -> None:
        runs = [(run.config, run.history.seed_steps.tolist()) for run in self._runs]
        value = f"{runs} {self._save_options} {self._saves_checkpoints} {self._barrier_steps}"
        cluster.check_same_value("settings and checkpoint", value)

    def _guard_user_functions(self, callback: Logger | None) -> Logger | None:
        """Wrap `stop_when`, and return `callback` wrapped, if other processes step a Python env."""
        lifecycle, condition = self._program.env.lifecycle, self._stop_condition
        has_workers = self._scheduler.has_workers or lifecycle.worker_count > 0
        if not (lifecycle.classes and (has_workers or jax.process_count() > 1)):
            return callback
        if condition and condition.is_user_defined:  # it is called at a barrier, with no slice
            is_met = guard_env_variables(condition.is_met, "stop_when", lifecycle)
            self._stop_condition = condition._replace(is_met=is_met)
        if callback is None:
            return None
        self._scheduler.idles_between_slices = True
        return guard_env_variables(callback, "callback", lifecycle)

    def _open_loggers(self, callback: Logger | None, stack: contextlib.ExitStack) -> None:
        self._runs[0].loggers.append(self._display.log)
        for run in self._runs:
            directory = run.output_directory
            if directory and self._save_options.tensorboard:
                run.loggers.append(stack.enter_context(open_tensorboard_log(directory.tensorboard)))
            # Log the checkpoint's rows first. The CSV file starts with them anyway, and `callback`
            # received them before the interruption.
            run.log_new_rows()
            if directory:
                run.loggers.append(
                    stack.enter_context(open_csv_log(directory.metrics, run.history))
                )
            if callback and cluster.is_leader():
                run.loggers.append(callback)

    def _rewrite_logs(self) -> None:
        """Log every row to the files again, because the last one was measured again."""
        for run in self._runs:
            run.loggers, run.logged_row_count = [], 0
        with cluster.synchronize_errors(), contextlib.ExitStack() as stack:
            self._open_loggers(None, stack)

    def _train(self, is_interrupted: Callable[[], bool]) -> None:
        """Run the scheduler, pausing it for checkpoints, barriers and exchanges of metrics."""
        scheduler = self._scheduler
        deferred_error: BaseException | None = None  # raised once a checkpoint is saved

        def is_stop_requested() -> bool:
            return deferred_error is not None or is_interrupted()

        def report_and_check_pause() -> bool:
            nonlocal deferred_error
            if deferred_error is None:
                try:
                    # A guarded `callback` waits until no local instance can change a variable.
                    if not (scheduler.idles_between_slices and scheduler.is_training_locally):
                        for run in self._runs:
                            run.log_new_rows()
                    self._display.refresh()
                except BaseException as error:  # a failed callback or closed pipe must lose no work
                    deferred_error = error
            if is_stop_requested():
                scheduler.stop()
                return True
            return self._has_failed_to_save() or time.monotonic() >= pause_time

        def check_stop_condition() -> bool:
            nonlocal deferred_error
            if not (scheduler.is_at_barrier and cluster.is_leader()) or is_stop_requested():
                return False
            assert self._stop_condition is not None
            history = self._runs[0].history
            (row,) = history.iterate_rows(history.complete_row_count - 1)
            try:
                return self._stop_condition.is_met(row)
            except BaseException as error:
                deferred_error = error
                return False

        checkpoint_time = time.monotonic() + self._checkpoint_period
        while not scheduler.is_finished:
            pause_time = min(checkpoint_time, time.monotonic() + cluster.get_sync_period())
            scheduler.train(report_and_check_pause)
            deferred_error = deferred_error or scheduler.env_error
            is_condition_met, should_stop, has_period_elapsed, has_failed_to_save = (
                cluster.reduce_any(
                    check_stop_condition(),  # first, because an exception requests a stop
                    is_stop_requested(),
                    time.monotonic() >= checkpoint_time,
                    self._has_failed_to_save(),
                )
            )
            if scheduler.is_at_barrier and not should_stop:
                self._leave_barrier(is_condition_met)
            is_finished = scheduler.is_finished
            needs_checkpoint = self._save_options.keep_state if is_finished else has_period_elapsed
            if self._saves_checkpoints and (should_stop or needs_checkpoint):
                self._save()
                checkpoint_time = time.monotonic() + self._checkpoint_period
            if should_stop or has_failed_to_save or is_finished:
                self._wait_for_save()
            if should_stop:
                with cluster.synchronize_errors():
                    if scheduler.env_error is not None:
                        raise scheduler.env_error
                raise deferred_error or KeyboardInterrupt()

    def _leave_barrier(self, is_condition_met: bool) -> None:
        if not is_condition_met:
            self._scheduler.pass_barrier()
            return
        self._has_met_stop_condition = True
        self._scheduler.end_at_barrier()

    def _save(self) -> None:
        """Copy each run's checkpoint, and write the copies in a thread while training continues."""
        self._wait_for_save()
        checkpoints = [self._copy_checkpoint(index) for index in range(len(self._runs))]

        def write_checkpoints() -> None:
            for run, checkpoint in zip(self._runs, checkpoints, strict=True):
                if directory := run.output_directory:
                    save_checkpoint(directory.checkpoints, self._program, run.config, checkpoint)

        self._latest_save = self._save_executor.submit(write_checkpoints)

    def _copy_checkpoint(self, run_index: int) -> Checkpoint:
        """Omit the measurements at a barrier, so that a resume repeats them and the decision."""
        run, barrier_step = self._runs[run_index], self._scheduler.barrier_step
        state = self._scheduler.groups.gather_checkpoint_state(run_index, barrier_step)
        history = copy.deepcopy(run.history)
        if barrier_step is not None:
            history.discard_row(barrier_step)
        return Checkpoint(state, history, self._compute_timing(run))

    def _wait_for_save(self) -> None:
        """Wait for the latest save. If it failed, raise in every process."""
        with cluster.synchronize_errors():
            if self._latest_save is not None:
                self._latest_save.result()

    def _has_failed_to_save(self) -> bool:
        save = self._latest_save
        return save is not None and save.done() and save.exception() is not None

    def _make_result(self, run_index: int) -> Result:
        run = self._runs[run_index]
        trained = self._scheduler.groups.gather_result(run_index)
        directory = run.output_directory
        machines = add_this_machine(directory.read_record().machines if directory else [])
        return Result.from_trained(
            trained, run.config, self._program.custom, self._compute_timing(run), run.path, machines
        )

    def _write_results(self, results: list[Result]) -> None:
        for run, result in zip(self._runs, results, strict=True):
            if run.output_directory:
                write_outputs(run.output_directory, result)
                delete_unneeded_checkpoints(run.output_directory, self._save_options)

    def _compute_timing(self, run: _ActiveRun) -> Timing:
        """Add an equal share of the elapsed time to the timing in the checkpoint of `run`."""
        train_seconds, run_count = time.perf_counter() - self._start_time, len(self._runs)
        return Timing(
            compile_s=run.previous_timing.compile_s + self._compile_seconds / run_count,
            train_s=run.previous_timing.train_s + train_seconds / run_count,
        )


def delete_unneeded_checkpoints(directory: RunDirectory, save_options: SaveOptions) -> None:
    """Delete the checkpoints of the finished run in `directory`, unless `keep_state` is set."""
    if not save_options.keep_state:
        shutil.rmtree(directory.checkpoints, ignore_errors=True)
