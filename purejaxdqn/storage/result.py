"""The results of training and of evaluation. Arrays are NumPy's, with a leading axis of seeds."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, override

import numpy as np
import pandas as pd

from purejaxdqn.algorithms.custom.components import NO_CUSTOM_COMPONENTS, CustomComponents
from purejaxdqn.algorithms.metrics import HELD_OUT_METRICS, Metrics
from purejaxdqn.algorithms.program import Trained
from purejaxdqn.config.formatting import format_count
from purejaxdqn.config.settings import Config
from purejaxdqn.envs.registry import get_display_name
from purejaxdqn.errors import InputError
from purejaxdqn.networks.q_network import Params
from purejaxdqn.plotting.labels import describe_scored_env
from purejaxdqn.statistics.intervals import format_estimate
from purejaxdqn.statistics.scores import (
    Scale,
    Scores,
    compute_scores,
    forward_fill_returns,
    make_scale,
    select_best_seed,
)
from purejaxdqn.storage.outputs import write_finished_run
from purejaxdqn.storage.run_directory import PathLike, RunDirectory
from purejaxdqn.storage.timing import Timing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Curve(NamedTuple):
    """A learning curve for each seed."""

    steps: np.ndarray  # shape (points,)
    returns: np.ndarray  # shape (seeds, points)


@dataclasses.dataclass(frozen=True, eq=False)
class Scored:
    """The base class of results: one evaluation return for each seed."""

    config: Config
    eval_return: np.ndarray  # NaN for a seed that diverged

    @property
    def diverged(self) -> np.ndarray:
        """Whether each seed's training produced a non-finite value."""
        return np.isnan(self.eval_return)

    @property
    def scale(self) -> Scale:
        """The range of the returns, the threshold for solving, and a diverged seed's score."""
        return make_scale(self.config, self.eval_return)

    @property
    def scores(self) -> Scores:
        """The mean, the interquartile mean and the fraction solved, each with a 95% interval.

        Raises:
            InputError: if the run has no environment.
        """
        if not self.config.has_score:
            raise InputError(
                "this run was trained without `env`, so it has no score; read result.held_out, or "
                "call evaluate with `eval_env`"
            )
        return compute_scores(self.eval_return, self.scale)

    @property
    def trained_steps(self) -> int:
        """`config.total_steps`, or the steps that each seed trained if the run ended before it."""
        return self.config.total_steps

    def require_finished(self, action: str) -> None:
        """Raise `InputError` if this is an unfinished run. The message names the `action`."""

    def get_curve(self, metric: str, scale: Scale) -> Curve | None:
        """Return the learning curve, at the steps where every seed has a value.

        Args:
            metric: "episode_return" or "eval_return".
            scale: gives the value of a seed after it has diverged.

        Returns:
            None if there is no such step, or if this result has no metrics.
        """
        return None

    def _repr_html_(self) -> str:
        """Return a summary table, for a notebook."""
        seed_count = len(self.eval_return)
        rows = {
            "environment": get_display_name(self.config.env),
            **({"scored on": describe_scored_env(self.config)} if self.config.has_eval_env else {}),
            **({"evaluation ε": f"{epsilon:g}"} if (epsilon := self.config.eval_epsilon) else {}),
            **self._get_extra_rows(),
            "seeds": f"{seed_count:,}",
        }
        if self.config.has_score:
            scores = self.scores
            rows["mean return"] = format_estimate(scores.mean)
            rows["interquartile mean"] = format_estimate(scores.iqm)
            if scores.solved is not None:
                rows["solved"] = f"{scores.solved:,} of {seed_count:,}"
        if self.diverged.any():
            rows["diverged"] = f"{self.diverged.sum():,}"
        return str(pd.Series(rows).to_frame().to_html(header=False))

    def _get_extra_rows(self) -> dict[str, str]:
        """Return the rows that a subclass adds to the summary table."""
        return {}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Scored):
    """The result of `evaluate`.

    Attributes:
        config: the run's settings. Unless `was_trained`, only the environment's settings apply.
        eval_return: each seed's mean return, shape (seeds,). NaN for a seed that diverged.
        name: the name of the run or policy, if it has one.
        episodes: the number of episodes for each seed.
        was_trained: False if one fixed policy played the episodes of every seed.
        best_seed: the run's best seed, which was selected on other episodes.
        min_training_return: the minimum return during training, or NaN if it is unknown.
        seed_steps: the training step of each seed's weights, or None unless `was_trained`.
        env_steps: the steps that every seed of the run has trained, or None unless `was_trained`.
        is_finished: False if the weights are from a checkpoint of an unfinished run.
    """

    name: str | None
    episodes: int
    was_trained: bool
    best_seed: int | None
    min_training_return: float = np.nan
    seed_steps: np.ndarray | None = None
    env_steps: int | None = None
    is_finished: bool = True

    @property
    @override
    def trained_steps(self) -> int:
        if self.env_steps is None:
            return self.config.total_steps
        return min(self.config.total_steps, self.env_steps)

    @property
    @override
    def scale(self) -> Scale:
        return make_scale(self.config, [*self.eval_return, self.min_training_return])

    def to_frame(self) -> pd.DataFrame:
        """Return a frame with the columns `seed` and `eval_return`, and a row for each seed."""
        return pd.DataFrame({"eval_return": self.eval_return}).rename_axis("seed").reset_index()

    @override
    def _get_extra_rows(self) -> dict[str, str]:
        return {"scored": self.name or "a run", "episodes for each seed": f"{self.episodes:,}"}

    def __repr__(self) -> str:
        mean = "no score" if self.diverged.all() else format_estimate(self.scores.mean)
        seeds = format_count(len(self.eval_return), "seed")
        return (
            f"{self.name or 'The run'} on {describe_scored_env(self.config)}: {mean} over "
            f"{seeds} of {format_count(self.episodes, 'episode')}"
            + (f", with ε = {self.config.eval_epsilon:g}" if self.config.eval_epsilon else "")
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Policies(Scored):
    """Every seed's parameters and score."""

    params: Params = dataclasses.field(repr=False)
    best_seed: int | None  # None if every seed diverged
    # The user's objects are never stored, so a loaded result has none.
    custom: CustomComponents = dataclasses.field(
        default=NO_CUSTOM_COMPONENTS, repr=False, kw_only=True
    )
    # The training step of each seed's `params`, if known. A `Result` derives it from `env_steps`.
    seed_steps: Any = dataclasses.field(default=None, repr=False, kw_only=True)
    is_finished: bool = dataclasses.field(default=True, repr=False, kw_only=True)
    # Needed only if a seed can lack a score for another reason than divergence.
    has_diverged: np.ndarray | None = dataclasses.field(default=None, repr=False, kw_only=True)

    @property
    @override
    def diverged(self) -> np.ndarray:
        return super().diverged if self.has_diverged is None else self.has_diverged


@dataclasses.dataclass(frozen=True, eq=False)
class Result(Policies):
    """The result of a run. Arrays are NumPy's, with a leading axis of seeds.

    Attributes:
        config: the run's settings.
        eval_return: each seed's final mean return. NaN for a seed that diverged, and for every
            seed of an offline run without an environment.
        params: each seed's final parameters.
        best_seed: the seed with the highest `eval_return`, or None if every seed diverged.
            Without an environment, it is the one with the lowest `held_out_loss`.
        metrics: arrays of shape (seeds, logging intervals).
        env_steps: the number of environment steps of one seed.
        updates: the number of gradient updates of one seed.
        target_syncs: the number of target network updates of one seed, or None if unfinished.
        timing: the seconds spent compiling (`compile_s`) and training (`train_s`).
        folder: the run directory, or None if the run was not saved.
        best_params: each seed's parameters at its highest evaluation.
        best_step: the step of each seed's `best_params`, or 0 if no evaluation gave a score.
        initial_return: each seed's evaluation return at step 0, or NaN if it was not measured.
        machines: the versions and hardware of each machine that trained the run.
        is_finished: False if `load_run` read the checkpoint of an interrupted or running run.
        seed_steps: each seed's `env_steps`. They can differ only in an unfinished run.
    """

    metrics: Metrics = dataclasses.field(repr=False)
    env_steps: int
    updates: int
    target_syncs: int | None
    timing: Timing
    folder: Path | None
    best_params: Params = dataclasses.field(repr=False)
    best_step: np.ndarray = dataclasses.field(repr=False)
    initial_return: np.ndarray = dataclasses.field(repr=False)
    machines: list[dict[str, Any]] = dataclasses.field(repr=False)

    def __post_init__(self) -> None:
        if self.is_finished:
            seed_steps = np.full(len(self.eval_return), self.env_steps, np.int32)
            object.__setattr__(self, "seed_steps", seed_steps)

    @staticmethod
    def from_trained(
        trained: Trained,
        config: Config,
        custom: CustomComponents,
        timing: Timing,
        directory: Path | None,
        machines: list[dict[str, Any]],
    ) -> Result:
        """Build a result from the `trained` seeds. The other arguments become its attributes."""
        metrics = trained.metrics
        scale = make_scale(config, trained.eval_return)
        training_returns = forward_fill_returns(metrics.episode_return, metrics.diverged, scale)
        ranking = trained.eval_return
        if not config.has_score:
            losses = metrics.extras.get("held_out_loss", metrics.loss)[:, -1]
            ranking = np.where(trained.diverged, np.nan, -np.nan_to_num(losses, nan=np.inf))
        return Result(
            config=config,
            params=trained.params,
            eval_return=trained.eval_return,
            best_seed=select_best_seed(ranking, training_returns),
            metrics=metrics,
            env_steps=int(trained.env_steps[0]),
            updates=int(trained.updates[0]),
            target_syncs=int(trained.target_syncs[0]),
            timing=timing,
            folder=directory,
            best_params=trained.best_params,
            best_step=trained.best_step,
            initial_return=trained.initial_return,
            machines=machines,
            custom=custom,
            has_diverged=None if config.has_score else trained.diverged,
        )

    @property
    @override
    def scale(self) -> Scale:
        # If the registry has no minimum return, early training gives an estimate of it.
        min_return = np.fmin.reduce(self._get_earlier_returns(), axis=None)
        return make_scale(self.config, [*self.eval_return, min_return])

    @property
    def training_scale(self) -> Scale:
        """The scale of the training returns, which is `scale` unless evaluation has its own."""
        if not self.config.has_eval_env:
            return self.scale
        config = self.config.replace(eval_env=None, eval_env_params={}, solved_at=None)
        returns = self.metrics.episode_return
        return make_scale(config, [*list_extremes(returns), *self.eval_return[self.diverged]])

    @property
    def final_info(self) -> dict[str, np.ndarray]:
        """Each `eval_NAME` of `log_info` in the last logging interval, with shape (seeds,)."""
        names = [f"eval_{name}" for name in self.config.log_info]
        return {name: self.metrics.extras[name][:, -1] for name in names}

    @property
    def held_out(self) -> dict[str, np.ndarray]:
        """Each held-out metric of an offline run's last logging interval, with shape (seeds,)."""
        names = HELD_OUT_METRICS if self.config.offline and self.config.held_out else ()
        return {name: self.metrics.extras[name][:, -1] for name in names}

    @property
    @override
    def trained_steps(self) -> int:
        return min(self.config.total_steps, self.env_steps)

    @property
    def stopped_early(self) -> bool:
        """Whether `stop_when` finished the run before its `total_steps`."""
        return self.is_finished and self.env_steps < self.config.total_steps

    def forward_fill_metric(self, metric: str, scale: Scale) -> np.ndarray:
        """Return each seed's most recent value of `metric`, shape (seeds, logging intervals).

        After a seed has diverged, its value comes from `scale`.
        """
        return forward_fill_returns(getattr(self.metrics, metric), self.metrics.diverged, scale)

    @override
    def get_curve(self, metric: str, scale: Scale) -> Curve | None:
        is_measured = not self.config.offline or (metric == "eval_return" and self.config.has_score)
        if not (self.metrics.step.size and is_measured):
            return None
        filled_returns = self.forward_fill_metric(metric, scale)
        if metric == "episode_return":
            is_included = ~np.isnan(filled_returns).any(axis=0)
            # The first episodes began at step 0, so their returns are that step's too.
            initial_returns = filled_returns[:, is_included.argmax()]
        else:
            is_included = ~np.isnan(self.metrics.eval_return).all(axis=0)
            is_included[-1] |= self.is_finished  # even if every seed has diverged
            initial_returns = self.initial_return
        steps, returns = self.metrics.step[0, is_included], filled_returns[:, is_included]
        if np.isnan(initial_returns).any():
            return Curve(steps, returns) if is_included.any() else None
        return Curve(np.insert(steps, 0, 0), np.column_stack([initial_returns, returns]))

    def select_best_policies(self) -> Policies:
        """Return each seed's `best_params`, with the evaluation return that selected them.

        Selection biases those returns upward, so use them only to rank the seeds.

        Raises:
            InputError: if the run was stored without best parameters.
        """
        if not self.config.has_score:
            raise InputError("this run has no `best` weights: without `env`, nothing was evaluated")
        if not self.best_params:
            raise InputError(
                "this run has no `best` weights, because formats 1 and 2 did not store them"
            )
        returns = self._get_best_returns()
        best_seed = select_best_seed(
            returns, self.forward_fill_metric("episode_return", self.scale)
        )
        return Policies(
            self.config,
            returns,
            self.best_params,
            best_seed,
            custom=self.custom,
            seed_steps=self.best_step,
            is_finished=self.is_finished,
        )

    def to_frame(self) -> pd.DataFrame:
        """Convert the metrics to a data frame.

        Returns:
            The content of `metrics.csv`: one row for each logging interval and seed.
        """
        seed_count, interval_count = self.metrics.step.shape
        columns: dict[str, Any] = {"seed": np.tile(np.arange(seed_count), interval_count)}
        columns |= {name: values.T.ravel() for name, values in self.metrics.as_dict().items()}
        return pd.DataFrame(columns)

    def plot(self) -> Figure:
        """Plot the learning curves and each seed's final return.

        Returns:
            The Matplotlib figure of `learning_curve.png`.
        """
        from purejaxdqn.plotting.learning_curve import plot_learning_curve

        return plot_learning_curve(self)

    def save(self, out: PathLike) -> Result:
        """Write this result as the directory of a finished run, without a checkpoint.

        Args:
            out: the new run directory.

        Returns:
            A copy of this result whose `folder` is that directory.

        Raises:
            InputError: if `out` holds a run, or any file that would be overwritten.
            OSError: if writing fails.
        """
        self.require_finished("save it")
        directory = RunDirectory(out)
        write_finished_run(directory, self)
        return dataclasses.replace(self, folder=directory.path)

    @override
    def _get_extra_rows(self) -> dict[str, str]:
        held_out = {name: f"{pd.Series(x).mean():.4g}" for name, x in self.held_out.items()}
        return {"algorithm": self.config.algorithm, "steps": f"{self.env_steps:,}", **held_out}

    def _get_earlier_returns(self) -> np.ndarray:
        """Return the returns that training has measured on the scored environment."""
        if self.config.has_eval_env or self.config.offline:
            return np.append(self.initial_return, self.metrics.eval_return)
        return self.metrics.episode_return

    def _get_best_returns(self) -> np.ndarray:
        is_best_step = self.metrics.step == self.best_step[:, None]
        return np.fmax.reduce(np.where(is_best_step, self.metrics.eval_return, np.nan), axis=1)


def list_extremes(returns: np.ndarray) -> list[float]:
    """Return the minimum and the maximum of the measured `returns`, or nothing if all are NaN."""
    measured = returns[~np.isnan(returns)]
    return [measured.min(), measured.max()] if measured.size else []


def format_steps(seed_steps: np.ndarray) -> str:
    """Format the range of `seed_steps`, as in "step 2,000" or "steps 2,000 to 4,000"."""
    low, high = seed_steps.min(), seed_steps.max()
    return f"step {low:,}" if low == high else f"steps {low:,} to {high:,}"
