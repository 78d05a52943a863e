"""The metrics of a logging interval, and the steps at which they are measured."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxdqn.config.settings import Config
from purejaxdqn.errors import InputError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Metrics:
    """The metrics of one interval and one seed, or arrays of them. NaN means "not measured".

    Each entry of `extras` is an attribute too.
    """

    step: Any  # at the end of the interval
    episodes: Any  # the number that ended in the interval
    episode_return: Any  # the mean over those episodes
    episode_length: Any
    loss: Any  # the mean over the interval's updates
    mean_q: Any
    epsilon: Any
    eval_return: Any
    diverged: Any
    predicted_value: Any  # the mean greedy Q-value over the evaluation's states
    true_value: Any  # the mean discounted return from those states
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)  # from a loss or `log_info`

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["extras"][name]
        except KeyError:
            raise AttributeError(f"there is no metric {name!r}") from None

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.extras]  # for tab completion

    @staticmethod
    def from_dict(values: Mapping[str, Any]) -> Metrics:
        """Return the `Metrics` whose `as_dict` is `values`. Unknown names become extras.

        Raises:
            KeyError: if one of `METRIC_NAMES` is missing.
        """
        extras = {name: value for name, value in values.items() if name not in METRIC_NAMES}
        return Metrics(**{name: values[name] for name in METRIC_NAMES}, extras=extras)

    def as_dict(self) -> dict[str, Any]:
        """Return every metric by name, with the extras last."""
        return {name: getattr(self, name) for name in METRIC_NAMES} | self.extras


METRIC_NAMES = tuple(field.name for field in dataclasses.fields(Metrics) if field.name != "extras")
# The extras of an offline run with `held_out`, in sorted order. See `held_out.py`.
HELD_OUT_METRICS = ("held_out_agreement", "held_out_loss", "held_out_td_error")
RESERVED_NAMES = {*METRIC_NAMES, "seed", "extras", "as_dict", "from_dict", *HELD_OUT_METRICS}


def list_info_metric_names(info_names: tuple[str, ...]) -> tuple[str, ...]:
    """Return the metrics of `log_info`: those of training episodes, then those of evaluations."""
    return *info_names, *(f"eval_{name}" for name in info_names)


def check_metric_names(
    info_metric_names: tuple[str, ...], loss_metric_names: tuple[str, ...]
) -> None:
    """Raise `InputError` unless each of `info_metric_names` can be a new column of the log."""
    used_names = {*RESERVED_NAMES, *loss_metric_names}
    for name in info_metric_names:
        if not re.fullmatch(r"[^\W_][\w ./@-]*", name):
            raise InputError(
                f"`log_info` {name!r} cannot name a metric: it must start with a letter or a "
                "digit, and continue with those, spaces or any of _./@-"
            )
        if name in used_names:
            raise InputError(f"`log_info` would add a second metric {name}; rename it in the info")
        used_names.add(name)


class LogSchedule(NamedTuple):
    """The logging intervals of a run."""

    steps: np.ndarray  # at which an interval ends
    evaluate: np.ndarray  # for each of `steps`, whether it has an evaluation


def make_log_schedule(config: Config) -> LogSchedule:
    """Return the multiples of `config`'s `log_every` and `eval_every`, then its `total_steps`."""

    def list_steps(period: int) -> np.ndarray:
        steps = np.append(np.arange(period, config.total_steps, period), config.total_steps)
        # Round up, because the environments step together.
        return (steps + -steps % config.num_envs).astype(np.int32)

    eval_steps = list_steps(config.eval_every or config.total_steps)
    steps = np.union1d(list_steps(config.log_every), eval_steps)
    return LogSchedule(steps, np.isin(steps, eval_steps))


def compute_next_log_step(config: Config, step: Array) -> tuple[Array, Array]:
    """Return the entry of `make_log_schedule(config)` that follows a traced `step`.

    After `total_steps`, the multiples of `log_every` and `eval_every` continue.
    """

    def round_up(value: Array) -> Array:
        return value + -value % config.num_envs

    def find_next_step(period: int) -> Array:
        multiple = step - step % period + period
        passes_end = (step < config.total_steps) & (multiple > config.total_steps)
        return round_up(jnp.where(passes_end, config.total_steps, multiple))

    eval_step = find_next_step(config.eval_every or config.total_steps)
    log_step = jnp.minimum(find_next_step(config.log_every), eval_step)
    return log_step, log_step == eval_step
