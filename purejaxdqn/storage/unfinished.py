"""Load the weights and metrics of an interrupted or running run, from its latest checkpoint.

The reader takes no lock. If the writer deletes a checkpoint during the read, it reads the next.
"""

import dataclasses
import logging
from pathlib import Path
from typing import TYPE_CHECKING, override

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from purejaxdqn.algorithms.metrics import Metrics
from purejaxdqn.config.formatting import escape_unprintable
from purejaxdqn.config.settings import Config, drop_derived_settings
from purejaxdqn.errors import InputError
from purejaxdqn.statistics.scores import (
    Scale,
    Scores,
    forward_fill_returns,
    make_scale,
    select_best_seed,
)
from purejaxdqn.storage import migrations
from purejaxdqn.storage.checkpoint import (
    MIN_PERIOD_SECONDS,
    PERIOD_SECONDS_PER_GB,
    find_latest_checkpoint,
    read_partial_checkpoint,
)
from purejaxdqn.storage.files import wrap_read_errors
from purejaxdqn.storage.result import Result, format_steps, list_extremes
from purejaxdqn.storage.run_directory import RunDirectory, RunRecord
from purejaxdqn.storage.timing import Timing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The stored names that a result needs. They exclude the replay buffer and the optimiser's state.
ARRAY_PREFIXES = (
    "metrics.",
    migrations.ONLINE_PREFIX,
    "state.best.",
    "state.step",
    "state.updates",
    "state.diverged",
    "state.initial_return",
)


@dataclasses.dataclass(frozen=True, eq=False)
class UnfinishedResult(Result):
    """A run at its latest checkpoint, where seed i has trained for `seed_steps[i]` steps.

    `env_steps`, `updates` and `metrics` are as far as every seed has come. `eval_return` is NaN
    unless a seed was evaluated at its current step, and `best_seed` ranks by the latest evaluation.

    Attributes:
        best_return: the evaluation return of each seed's `best_params`, or NaN if it has none.
    """

    best_return: np.ndarray = dataclasses.field(repr=False)

    @property
    @override
    def scale(self) -> Scale:
        returns = self.eval_return[~self._is_unscored]
        return make_scale(self.config, [*returns, *list_extremes(self._get_earlier_returns())])

    @property
    @override
    def scores(self) -> Scores:
        if self._is_unscored.any():
            raise InputError(
                f"{self.describe_progress()}, whose weights have no score; call evaluate"
            )
        return super().scores

    @override
    def require_finished(self, action: str) -> None:
        raise InputError(f"{self.describe_progress()}; `resume` it before you {action}")

    @override
    def plot(self) -> Figure:
        if not self.metrics.step.size:
            raise InputError(f"{self.describe_progress()}, before the first logging interval ends")
        return super().plot()

    @override
    def _get_best_returns(self) -> np.ndarray:
        if (np.isnan(self.best_return) & ~self.diverged).any():
            raise InputError(
                f"{self.describe_progress()}, and `best` needs an evaluation of every seed"
            )
        return self.best_return

    @override
    def _repr_html_(self) -> None:  # type: ignore[override]
        """Return None, so that a notebook shows the `repr`, and no table of scores."""

    def __repr__(self) -> str:
        return f"<{self.describe_progress()}>"

    @property
    def _is_unscored(self) -> np.ndarray:
        return np.isnan(self.eval_return) & ~self.diverged

    def describe_progress(self) -> str:
        """Return a sentence, without a full stop, that gives the steps of the checkpoint."""
        return (
            f"{escape_unprintable(str(self.folder))} has not finished: its latest checkpoint is at "
            f"{format_steps(self.seed_steps)} of {self.config.total_steps:,}"
        )


def load_unfinished_run(directory: RunDirectory) -> UnfinishedResult | None:
    """Load the run in `directory` and log its step, or return None if it has finished.

    Raises:
        InputError: if `directory` is not a run, or its checkpoint is missing or damaged.
    """
    record = directory.read_record()
    while not directory.summary.exists():
        path = find_latest_checkpoint(directory.checkpoints)
        try:
            if path is None:
                raise _make_no_checkpoint_error(directory, record)
            with wrap_read_errors(path):
                result = _read_result(path, directory, record)
        except InputError:
            is_latest = path == find_latest_checkpoint(directory.checkpoints)
            if is_latest and not directory.summary.exists():
                raise
        else:
            logging.getLogger("purejaxdqn").warning(f"{result.describe_progress()}.")
            return result
    return None


def _make_no_checkpoint_error(directory: RunDirectory, record: RunRecord) -> InputError:
    period = f"{MIN_PERIOD_SECONDS} seconds (or {PERIOD_SECONDS_PER_GB} per GB of state, if longer)"
    if seconds := record.save_options.checkpoint_seconds:
        period = f"{seconds:g} seconds"
    return InputError(
        f"{directory.path} has not finished, and has no checkpoint yet. A running run saves one "
        f"after every {period} of training, and on Ctrl-C; otherwise `resume` it"
    )


def _read_result(path: Path, directory: RunDirectory, record: RunRecord) -> UnfinishedResult:
    metadata, arrays = read_partial_checkpoint(path, ARRAY_PREFIXES)
    arrays = migrations.upgrade_partial_checkpoint(arrays)

    def select_arrays(prefix: str) -> dict[str, np.ndarray]:
        return {
            name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)
        }

    columns, steps = select_arrays("metrics."), arrays["state.step"]
    params = unflatten_dict(select_arrays(migrations.ONLINE_PREFIX), sep=".")
    # The stored flag is only updated at the end of a logging interval.
    is_finite = [np.isfinite(x).reshape(len(x), -1).all(axis=1) for x in jax.tree.leaves(params)]
    diverged = arrays["state.diverged"] | ~np.all(is_finite, axis=0)

    is_measured = columns["step"] > 0  # a row that a seed has not reached is 0
    eval_returns, training_returns = (
        np.where(is_measured, columns[name], np.nan) for name in ("eval_return", "episode_return")
    )
    is_current = columns["step"] == steps[:, None]
    row_count = int(is_measured.sum(axis=1).min())
    return UnfinishedResult(
        config=Config.from_stored(drop_derived_settings(metadata["config"])),
        eval_return=np.fmax.reduce(np.where(is_current, eval_returns, np.nan), axis=1),
        params=params,
        best_seed=_select_latest_best_seed(eval_returns, training_returns, diverged),
        metrics=Metrics.from_dict({name: x[:, :row_count] for name, x in columns.items()}),
        env_steps=int(steps.min()),
        updates=int(arrays["state.updates"].min()),
        target_syncs=None,
        timing=Timing.from_json(metadata["timing"]),
        folder=directory.path,
        best_params=unflatten_dict(select_arrays("state.best.params."), sep="."),
        best_step=arrays["state.best.step"],
        initial_return=arrays["state.initial_return"],
        machines=record.machines,
        has_diverged=diverged,
        best_return=np.where(arrays["state.best.step"] > 0, arrays["state.best.score"], np.nan),
        seed_steps=steps,
        is_finished=False,
    )


def _select_latest_best_seed(
    eval_returns: np.ndarray, training_returns: np.ndarray, diverged: np.ndarray
) -> int | None:
    """Rank the seeds by their latest evaluation, and then by their latest training return."""
    latest_eval_returns, latest_training_returns = (
        forward_fill_returns(returns, diverged[:, None], Scale(None, np.nan))[:, -1:]
        for returns in (eval_returns, training_returns)
    )
    ranking = np.where(diverged, np.nan, np.fmax(latest_eval_returns[:, 0], -np.inf))
    return select_best_seed(ranking, latest_training_returns)
