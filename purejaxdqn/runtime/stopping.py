"""The conditions that finish a run before its `total_steps`."""

import dataclasses
import functools
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from purejaxdqn.algorithms.metrics import LogSchedule, Metrics, make_log_schedule
from purejaxdqn.config.settings import Config
from purejaxdqn.errors import InputError
from purejaxdqn.statistics.scores import make_scale


@dataclasses.dataclass(frozen=True)
class SolvedFraction:
    """The command's `stop_when`: one evaluation solves at least this `fraction` of the seeds.

    Unlike a function, it is stored in the run's record, so a resume keeps it.
    """

    fraction: float


type StopWhen = Callable[[Metrics], Any] | SolvedFraction | None


class StopCondition(NamedTuple):
    """A validated `stop_when`."""

    is_met: Callable[[Metrics], bool]
    needs_evaluation: bool = False  # whether only an interval with an evaluation can meet it
    is_user_defined: bool = False

    def list_steps(self, schedule: LogSchedule) -> list[int]:
        """Return the steps of `schedule` at which the condition is checked."""
        return schedule.steps[schedule.evaluate | (not self.needs_evaluation)].tolist()


def make_stop_condition(stop_when: StopWhen, config: Config) -> StopCondition | None:
    """Return the condition that `stop_when` describes for a run with `config`, or None for None.

    Raises:
        InputError: if `stop_when` is not callable, or is a `SolvedFraction` that cannot be met.
    """
    if stop_when is None:
        return None
    if isinstance(stop_when, SolvedFraction):
        return _make_solved_condition(stop_when.fraction, config)
    if not callable(stop_when):
        raise InputError(
            f"`stop_when` must be a function from `Metrics` to a boolean, not {stop_when!r}"
        )
    return StopCondition(functools.partial(_call_stop_when, stop_when), is_user_defined=True)


def get_solved_fraction(stop_when: StopWhen) -> float | None:
    """Return the value that a run's record stores for `stop_when`."""
    return stop_when.fraction if isinstance(stop_when, SolvedFraction) else None


def _make_solved_condition(fraction: float, config: Config) -> StopCondition:
    threshold = make_scale(config, []).solved
    if threshold is None:
        raise InputError(
            "--stop-when-solved needs a threshold, and none is known for this environment and "
            "its parameters; set `solved_at`"
        )
    if not make_log_schedule(config).evaluate[:-1].any():
        raise InputError(
            f"--stop-when-solved needs an evaluation before step {config.total_steps:,}, but "
            f"`eval_every` is {config.eval_every:,}; set it above 0 and below `total_steps`"
        )

    def is_met(metrics: Metrics) -> bool:
        return bool(np.mean(metrics.eval_return >= threshold) >= fraction)

    return StopCondition(is_met, needs_evaluation=True)


def _call_stop_when(stop_when: Callable[[Metrics], Any], metrics: Metrics) -> bool:
    """Return the result of `stop_when(metrics)`, which must be one boolean, or None for False."""
    result = stop_when(metrics)
    if result is None or isinstance(result, bool):
        return bool(result)
    if getattr(result, "dtype", None) != np.bool_:
        raise InputError(
            f"`stop_when` must return True or False, but returned {reprlib.repr(result)} "
            f"at step {metrics.step:,}"
        )
    if result.size != 1:
        raise InputError(
            f"`stop_when` must return one boolean, but returned an array of shape {result.shape} "
            f"at step {metrics.step:,}; all seeds stop together, so reduce it with .all() or .any()"
        )
    return bool(result.item())
