"""Progress output on stderr: a live bar on a terminal, and periodic lines elsewhere."""

import time
from datetime import timedelta
from typing import Self

import jax
import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from purejaxdqn.algorithms.metrics import LogSchedule, Metrics
from purejaxdqn.config.formatting import format_count
from purejaxdqn.config.settings import Config
from purejaxdqn.runtime.layout import Layout
from purejaxdqn.runtime.machine import get_default_device
from purejaxdqn.statistics.intervals import format_number
from purejaxdqn.statistics.scores import forward_fill_returns, make_scale
from purejaxdqn.storage.history import History

SECONDS_BETWEEN_LINES = 10


class ProgressDisplay:
    """The progress of one run, or of all the runs of a sweep. Enter it as a context to show it.

    Args:
        is_enabled: if False, nothing is printed.
        total_steps: the sum over every seed of every run. By default, that of the first run.
    """

    def __init__(self, is_enabled: bool, total_steps: int | None = None) -> None:
        self._console = Console(
            stderr=True,
            quiet=not is_enabled,
            markup=False,
            emoji=False,
            highlight=False,
            soft_wrap=True,
        )
        self._is_live = is_enabled and self._console.is_interactive and not self._console.is_jupyter
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}"),
            console=self._console,
            disable=not self._is_live,
            refresh_per_second=2,
            speed_estimate_period=10,
            redirect_stdout=False,
        )
        self._task_id = self._bar.add_task("")
        self._total_steps = total_steps or 0
        self._previous_runs_steps = 0
        self._next_line_time: float | None = None
        self._histories: list[History] = []

    def print_line(self, text: str) -> None:
        """Print `text` as a line, above the bar if there is one."""
        self._console.print(text)

    def track_runs(self, config: Config, histories: list[History]) -> None:
        """Follow the runs with these `histories`, which share `config` and train concurrently."""
        is_first_call = not self._histories
        self._previous_runs_steps = self._completed_steps
        self._config, self._histories = config, histories
        self._latest_returns = np.full(config.seeds, np.nan)
        self._total_steps = self._total_steps or count_total_steps(config, histories[0].schedule)
        completed_steps = self._completed_steps
        if completed_steps > self._previous_runs_steps:
            self.print_line(
                f"Resuming from a checkpoint at {completed_steps / self._total_steps:.0%}"
            )
        if is_first_call:
            self._bar.reset(self._task_id, total=self._total_steps, completed=completed_steps)
            self.print_line("Compiling...")

    def __enter__(self) -> Self:
        self._bar.advance(self._task_id, 0)  # the first sample for the speed estimate
        if self._next_line_time is None:
            self._next_line_time = time.monotonic() + SECONDS_BETWEEN_LINES / 2
        if self._is_live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._bar.live.transient = not self._is_finished  # only a full bar stays on screen
            self._bar.stop()
        elif self._is_finished:
            self.print_line(self._format_status())

    def log(self, row: Metrics) -> None:
        """Update the displayed return from a `row` of metrics of shape (seeds,)."""
        new_returns = row.eval_return if self._config.offline else row.episode_return
        returns = np.stack([self._latest_returns, new_returns], axis=1)
        scale = make_scale(self._config, new_returns)
        self._latest_returns = forward_fill_returns(returns, row.diverged[:, None], scale)[:, -1]

    def refresh(self) -> None:
        """Update the bar from the histories or, without a terminal, periodically print a line."""
        self._bar.update(self._task_id, completed=self._completed_steps)
        status = self._format_status()
        self._bar.update(self._task_id, description=status)
        if self._is_live or self._is_finished:
            return
        if time.monotonic() >= (self._next_line_time or 0):
            self._next_line_time = time.monotonic() + SECONDS_BETWEEN_LINES
            self.print_line(status)

    @property
    def _completed_steps(self) -> int:
        current_steps = sum(int(history.seed_steps.sum()) for history in self._histories)
        return self._previous_runs_steps + current_steps

    @property
    def _is_finished(self) -> bool:
        return self._completed_steps >= self._total_steps

    def _format_status(self) -> str:
        task = self._bar.tasks[0]
        fields = [f"{100 * self._completed_steps // self._total_steps:3d}%"]
        if task.speed:
            remaining_time = timedelta(seconds=task.time_remaining or 0)
            fields += [f"{task.speed:,.0f} steps/s", f"{remaining_time} left"]
        if not np.isnan(self._latest_returns).any():
            fields.append(f"return {format_number(self._latest_returns.mean())}")
        return "  ".join(fields)


def count_total_steps(config: Config, schedule: LogSchedule) -> int:
    """Return the last step of `schedule`, summed over the seeds of `config`."""
    return config.seeds * int(schedule.steps[-1])


def describe_hardware(layout: Layout) -> str:
    """Return the hardware that `layout` uses, such as "2 CPU cores"."""
    device = get_default_device()
    if device.platform == "cpu" or layout.uses_processes:
        local_hardware = format_count(layout.worker_count, "CPU core")
    else:
        seeds = format_count(layout.group_size, "seed")
        local_hardware = f"{layout.device_count} × {device.device_kind}, {seeds} at a time"
    if jax.process_count() == 1:
        return local_hardware
    return f"{jax.process_count()} processes (here, {local_hardware})"
