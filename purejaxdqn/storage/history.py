"""The in-memory table of a run's metrics, with one row for each logging interval."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from purejaxdqn.algorithms.metrics import METRIC_NAMES, LogSchedule, Metrics, make_log_schedule
from purejaxdqn.config.settings import Config
from purejaxdqn.errors import InputError

NON_FLOAT_DTYPES = {"step": np.int32, "episodes": np.int32, "diverged": np.bool_}


@dataclasses.dataclass
class History:
    """The metrics that a run has measured so far. Its seeds may be at different steps.

    Attributes:
        schedule: the step of each row.
        columns: for each metric's name, an array of shape (seeds, rows). A seed's values are
            valid up to its entry in `seed_steps`, and 0 after it.
        seed_steps: the step up to which each seed is trained and measured, shape (seeds,).
    """

    schedule: LogSchedule
    columns: dict[str, np.ndarray]
    seed_steps: np.ndarray

    @staticmethod
    def make_empty(
        seed_count: int, schedule: LogSchedule, extra_metric_names: tuple[str, ...]
    ) -> History:
        """Return the history of `seed_count` seeds at step 0, with rows for all of `schedule`."""
        shape = seed_count, len(schedule.steps)
        names = *METRIC_NAMES, *extra_metric_names
        columns: dict[str, np.ndarray] = {
            name: np.zeros(shape, get_metric_dtype(name)) for name in names
        }
        return History(schedule, columns, np.zeros(seed_count, np.int64))

    @staticmethod
    def from_checkpoint(
        schedule: LogSchedule, columns: dict[str, np.ndarray], state_steps: np.ndarray
    ) -> History:
        """Return the history of a checkpoint whose seeds are at `state_steps`.

        A seed that was interrupted during a measurement counts as one step behind its state, so
        that training resumes with that measurement.
        """
        last_measured_steps = columns["step"].max(axis=1)
        is_pending = np.isin(state_steps, schedule.steps) & (last_measured_steps < state_steps)
        return History(schedule, columns, state_steps - is_pending)

    @property
    def metrics(self) -> Metrics:
        """The arrays of `columns`, not copied."""
        return Metrics.from_dict(self.columns)

    @property
    def complete_row_count(self) -> int:
        """The number of rows that every seed has filled."""
        return int(np.searchsorted(self.schedule.steps, self.seed_steps.min(), side="right"))

    @property
    def started_row_count(self) -> int:
        """The number of rows that at least one seed has filled."""
        return int(np.searchsorted(self.schedule.steps, self.seed_steps.max(), side="right"))

    def reschedule(self, config: Config) -> History:
        """Return a copy with the started rows, followed by the later rows that `config` schedules.

        Raises:
            InputError: if `config` changes `total_steps` to a step that a seed has reached.
        """
        old, new, max_step = self.schedule, make_log_schedule(config), self.seed_steps.max()
        if new.steps[-1] != old.steps[-1] and new.steps[-1] <= max_step:
            raise InputError(
                f"`total_steps` must be greater than {max_step:,}, the step that the run has "
                f"reached, not {config.total_steps:,}"
            )
        kept_count, is_later = self.started_row_count, new.steps > max_step
        schedule = LogSchedule(
            np.concatenate([old.steps[:kept_count], new.steps[is_later]]),
            np.concatenate([old.evaluate[:kept_count], new.evaluate[is_later]]),
        )
        history = History.make_empty(config.seeds, schedule, tuple(self.metrics.extras))
        for name, column in history.columns.items():
            column[:, :kept_count] = self.columns[name][:, :kept_count]
        history.seed_steps[:] = self.seed_steps
        return history

    def record_row(
        self, row_index: int, seeds: np.ndarray, metrics: Metrics, source_indices: np.ndarray
    ) -> None:
        """Copy the elements `source_indices` of each of `metrics` into a row, as `seeds`."""
        for name, values in metrics.as_dict().items():
            self.columns[name][seeds, row_index] = values[source_indices]

    def roll_back(self, seeds: np.ndarray, step: int) -> None:
        """Discard the rows of `seeds` that come after `step`."""
        self.seed_steps[seeds] = step
        cells = np.ix_(seeds, self.schedule.steps > step)
        for column in self.columns.values():
            column[cells] = 0

    def discard_row(self, step: int) -> None:
        """Discard the measurement of each seed that is at `step`, so that it is pending."""
        self.roll_back(np.flatnonzero(self.seed_steps == step), step - 1)

    def truncate(self, last_step: int) -> None:
        """Remove the rows after `last_step`, and schedule an evaluation there."""
        is_kept = self.schedule.steps <= last_step
        steps, evaluate = self.schedule.steps[is_kept], self.schedule.evaluate[is_kept]
        self.schedule = LogSchedule(steps, evaluate | (steps == last_step))
        self.columns = {
            name: column[:, : len(steps)].copy() for name, column in self.columns.items()
        }

    def iterate_rows(self, start_index: int = 0) -> Iterator[Metrics]:
        """Yield copies of the complete rows, from `start_index` on.

        In each, `step` is an int and every other metric has the shape (seeds,).
        """
        for index in range(start_index, self.complete_row_count):
            values = {name: column[:, index].copy() for name, column in self.columns.items()}
            yield Metrics.from_dict(values | {"step": int(self.schedule.steps[index])})


def get_metric_dtype(name: str) -> type:
    """Return the dtype in which the metric `name` is stored."""
    return NON_FLOAT_DTYPES.get(name, np.float32)
