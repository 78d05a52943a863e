"""The figure of one run: its returns, final scores, loss and epsilon."""

import io
from typing import Any, Protocol

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from purejaxdqn.algorithms.metrics import Metrics
from purejaxdqn.config.formatting import describe_eval_policy, escape_unprintable
from purejaxdqn.config.settings import Config
from purejaxdqn.plotting.labels import describe_scored_env, describe_training_source
from purejaxdqn.plotting.series import Series
from purejaxdqn.plotting.style import BLUE, GRAY, ORANGE, PaperFigure
from purejaxdqn.statistics.scores import Scale, estimate_mean_return, impute_diverged_returns

MAX_POINTS = 200  # of one line
MAX_SEED_LINES = 64
# With fewer seeds, confidence bands are so wide that they hide the curves.
MIN_SEEDS_FOR_BANDS = 16
MAX_LINEAR_LOSS_RATIO = 30  # if the loss varies by a larger factor, its axis is logarithmic
# Fixed margins, as fractions of the figure. Constrained layout would double the rendering time.
MARGINS: dict[str, Any] = {"left": 0.09, "right": 0.98, "bottom": 0.08, "top": 0.9}


class TrainedRun(Protocol):
    """The part of `Result` that the figure reads."""

    @property
    def config(self) -> Config: ...
    @property
    def metrics(self) -> Metrics: ...
    @property
    def eval_return(self) -> np.ndarray: ...
    @property
    def env_steps(self) -> int: ...
    @property
    def scale(self) -> Scale: ...
    @property
    def training_scale(self) -> Scale: ...
    @property
    def is_finished(self) -> bool: ...

    def get_curve(self, metric: str, scale: Scale) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the steps, (steps,), and the values of `metric`, (seeds, steps), or None."""


def render_learning_curve(result: TrainedRun) -> bytes:
    """Return `plot_learning_curve(result)` as a PNG file."""
    buffer = io.BytesIO()
    plot_learning_curve(result).savefig(buffer, format="png")
    return buffer.getvalue()


def plot_learning_curve(result: TrainedRun) -> Figure:
    """Return a figure of `result` with four axes: returns, final returns, loss and epsilon."""
    config, scale = result.config, result.scale
    figure = PaperFigure(figsize=(9.5, 6), dpi=130)
    figure.set_layout_engine("none")
    grid = figure.add_gridspec(
        2, 2, width_ratios=(5, 2), height_ratios=(5, 2), wspace=0.12, hspace=0.42, **MARGINS
    )
    return_axes = figure.add_subplot(grid[0, 0])
    final_axes = figure.add_subplot(grid[0, 1], sharey=return_axes)
    loss_axes = figure.add_subplot(grid[1, 0])
    epsilon_axes = figure.add_subplot(grid[1, 1])
    title = escape_unprintable(f"{config.algorithm} on {describe_training_source(config)}")
    if config.has_eval_env:
        title += f", evaluated on {describe_scored_env(config)}"
    figure.suptitle(title[0].upper() + title[1:], x=0.01, y=0.985, ha="left", parse_math=False)

    if config.has_score:
        _draw_returns(return_axes, result)
    elif config.held_out:
        _draw_loss(return_axes, result.metrics, "held_out_loss", "Held-out loss")
    else:
        _mark_unavailable(return_axes, "Return", "no environment, and no held-out episodes")
    if result.is_finished and config.has_score:
        _draw_final_returns(final_axes, result.eval_return, scale, describe_eval_policy(config))
    else:
        final_axes.set_axis_off()
        _set_title(final_axes, "No score" if result.is_finished else "Not finished")
    _draw_loss(loss_axes, result.metrics)
    _draw_epsilon(epsilon_axes, result.metrics)
    for axes, max_ticks in ((return_axes, 6), (loss_axes, 6), (epsilon_axes, 3)):
        axes.set(
            xlabel="updates" if config.offline else "environment steps", xlim=(0, result.env_steps)
        )
        axes.xaxis.set_major_locator(MaxNLocator(max_ticks, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_returns(axes: Axes, result: TrainedRun) -> None:
    seed_count = len(result.eval_return)
    has_bands = seed_count >= MIN_SEEDS_FOR_BANDS
    eval_label = f"{describe_eval_policy(result.config)} evaluation"
    if result.config.eval_env is not None:
        eval_label += ", on the other environment"
    elif result.config.has_eval_env:
        eval_label += ", with other parameters"
    for metric, scale, color, marker, label in (
        ("episode_return", result.training_scale, BLUE, "", "training, with exploration"),
        ("eval_return", result.scale, ORANGE, "o", eval_label),
    ):
        if (curve := result.get_curve(metric, scale)) is None:
            continue
        steps, returns = series = Series(*curve).downsample(MAX_POINTS)
        # With many seeds, a second set of lines would be indistinguishable from the first.
        if metric == "episode_return" or not has_bands:
            _draw_seed_lines(axes, series, color)
        mean = returns.mean(axis=0, dtype=np.float64)
        axes.plot(steps, mean, color=color, linewidth=2, marker=marker, markersize=4, label=label)
        if has_bands and (estimate := estimate_mean_return(returns, scale)).low is not None:
            axes.fill_between(steps, estimate.low, estimate.high, color=color, alpha=0.25, lw=0)
    if (threshold := result.scale.solved) is not None:
        label = f"solved: {threshold:g}"
        axes.axhline(threshold, color=GRAY, linestyle=":", linewidth=1, label=label)

    if seed_count == 1:
        title = "Return"
    elif has_bands:
        title = "Return: mean over seeds, with 95% interval"
    else:
        title = "Return: mean (thick) and each seed (thin)"
    _set_title(axes, title)
    axes.set_ylabel("return")
    axes.legend(loc="best", frameon=False)


def _draw_final_returns(axes: Axes, returns: np.ndarray, scale: Scale, policy: str) -> None:
    seeds, diverged = np.arange(len(returns)), np.isnan(returns)
    imputed = impute_diverged_returns(returns, scale)
    axes.scatter(seeds, returns, s=16, color=ORANGE, zorder=3)
    if diverged.any():
        x, y = seeds[diverged], imputed[diverged]
        axes.scatter(x, y, marker="x", color="black", clip_on=False, label="diverged")
    title = f"Final {policy} return"
    if scale.solved is not None:
        axes.axhline(scale.solved, color=GRAY, linestyle=":", linewidth=1)
        title = f"Final: {np.sum(returns >= scale.solved)} of {len(seeds)} solved"
    mean = estimate_mean_return(imputed, scale)
    if mean.low is not None and not diverged.all():
        # Fix the shared y-axis first, so that a wide interval cannot compress the curves.
        axes.set_ylim(axes.get_ylim())
        axes.axhline(mean.value, color=ORANGE, linewidth=1, label="mean")
        axes.axhspan(mean.low, mean.high, color=ORANGE, alpha=0.12, lw=0, label="95% interval")

    _set_title(axes, title)
    margin = max(0.5, 0.03 * len(seeds))
    axes.set(xlabel="seed", xlim=(-margin, seeds[-1] + margin))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.tick_params(labelleft=False)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="best", fontsize=9)  # framed, so that its marker is not read as a seed


def _draw_loss(axes: Axes, metrics: Metrics, name: str = "loss", title: str = "Loss") -> None:
    is_finite = np.isfinite(getattr(metrics, name))
    is_measured = is_finite.any(axis=0)
    if not is_measured.any():
        reason = "every seed diverged" if metrics.diverged[:, -1].all() else "no updates"
        _mark_unavailable(axes, title, f"not measured: {reason}")
        return
    losses = np.where(is_finite, getattr(metrics, name), np.nan).astype(np.float64)
    series = Series(metrics.step[0, is_measured], losses[:, is_measured]).downsample(MAX_POINTS)
    steps, losses = series
    title += "" if len(losses) == 1 else ": median (thick) and each seed (thin)"
    if 0 < MAX_LINEAR_LOSS_RATIO * np.nanmin(losses) < np.nanmax(losses):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(numticks=5))
        axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.set_ylabel("log scale")
    else:
        axes.locator_params(axis="y", nbins=4)
    _draw_seed_lines(axes, series, BLUE)
    # A single seed whose loss explodes would dominate the mean.
    _draw_metric_line(axes, steps, np.nanmedian(losses, axis=0))
    _set_title(axes, title)


def _draw_epsilon(axes: Axes, metrics: Metrics) -> None:
    title = "Exploration rate ε"
    if not (metrics.epsilon > 0).any():  # as with noisy networks
        _mark_unavailable(axes, title, "no ε-greedy exploration")
        return
    steps, epsilons = Series(metrics.step[0], metrics.epsilon).downsample(MAX_POINTS)
    _draw_metric_line(axes, steps, np.fmax.reduce(epsilons, axis=0))  # seeds share the schedule
    axes.set(ylim=(-0.05, 1.05), yticks=(0, 0.5, 1))
    _set_title(axes, title)


def _draw_seed_lines(axes: Axes, series: Series, color: str) -> None:
    """Draw a thin line for each seed, up to `MAX_SEED_LINES`. A single seed needs none."""
    seed_count = len(series.values)
    if seed_count == 1:
        return
    alpha, linewidth = (0.5, 0.8) if seed_count < MIN_SEEDS_FOR_BANDS else (0.12, 0.5)
    lines = [np.column_stack([series.steps, values]) for values in series.values[:MAX_SEED_LINES]]
    axes.add_collection(LineCollection(lines, color=color, alpha=alpha, linewidth=linewidth))


def _draw_metric_line(axes: Axes, steps: np.ndarray, values: np.ndarray) -> None:
    marker = "o" if len(steps) == 1 else ""  # a line through one point is invisible
    axes.plot(steps, values, color=BLUE, linewidth=2, marker=marker, clip_on=False)


def _set_title(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", y=1)  # an explicit y skips the slow automatic placement


def _mark_unavailable(axes: Axes, title: str, reason: str) -> None:
    _set_title(axes, title)
    axes.set_yticks([])
    axes.text(0.5, 0.5, reason, transform=axes.transAxes, ha="center", va="center", color=GRAY)
