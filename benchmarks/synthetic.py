"""Synthetic scores, runs and sweeps, which exercise the statistics and reports without training."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from purejaxdqn import Config, Result
from purejaxdqn.algorithms.metrics import METRIC_NAMES, Metrics, make_log_schedule
from purejaxdqn.analysis.atari_games import REFERENCE_SCORES
from purejaxdqn.config.settings import SaveOptions
from purejaxdqn.storage.files import write_json
from purejaxdqn.storage.outputs import write_outputs
from purejaxdqn.storage.run_directory import FORMAT_VERSION, RunDirectory, RunRecord
from purejaxdqn.storage.timing import Timing

# A distribution of final returns, as its quantile function: from a fraction in [0, 1] to a return.
type Population = Callable[[np.ndarray], np.ndarray]

# The final greedy returns of the reference PyTorch script on its seeds 0 to 31.
REFERENCE_RETURNS = [
    *(361.9, 372.3, 413.5, 470.5, 470.5, 480.5, 492.15, 497.05, 497.25, 497.8, 498.75, 498.8),
    498.85,
    *[500] * 19,
]


def make_capped_population(at_cap: float, unsolved: float, min_return: float) -> Population:
    """Return a distribution like that of CartPole, which is solved at 475 and capped at 500.

    Args:
        at_cap: the fraction of the seeds that score 500.
        unsolved: the fraction that score under 475.
        min_return: the minimum of the distribution.
    """
    fractions = [0, 0.3 * unsolved, unsolved, 0.6 * unsolved + 0.4 * (1 - at_cap), 1 - at_cap]
    quantiles = [min_return, (min_return + 475) / 2, 475, 495, 500]
    return lambda fraction: np.interp(fraction, fractions, quantiles)


POPULATIONS: dict[str, Population] = {
    "reference": lambda fraction: np.quantile(REFERENCE_RETURNS, fraction, method="inverted_cdf"),
    "mild": make_capped_population(at_cap=0.75, unsolved=0.07, min_return=280),
    "typical": make_capped_population(at_cap=0.5, unsolved=0.2, min_return=150),
    "harsh": make_capped_population(at_cap=0.25, unsolved=0.5, min_return=10),
    "normal": stats.norm(300, 40).ppf,
}


def make_synthetic_result(final_returns: Any, **settings: Any) -> Result:
    """Return a result whose learning curves rise linearly to `final_returns`.

    Args:
        final_returns: of shape (seeds,). A seed whose return is NaN diverges halfway.
        settings: for the result's `Config`.
    """
    final_returns = np.asarray(final_returns, np.float32)
    seed_count = len(final_returns)
    config = Config(seeds=seed_count, **settings)
    steps, is_evaluated = make_log_schedule(config)
    shape, progress = (seed_count, len(steps)), steps / steps[-1]
    rng = np.random.default_rng(config.seed)
    slopes = rng.uniform(1, 2.5, (seed_count, 1))
    curves = np.nan_to_num(final_returns[:, None]) * np.minimum(slopes * progress, 1)
    diverged = np.isnan(final_returns[:, None]) & (progress > 0.5)

    def mask_unmeasured(values: Any, is_measured: Any = True) -> np.ndarray:
        return np.where(is_measured & ~diverged, values, np.nan).astype(np.float32)

    metrics = dataclasses.replace(
        Metrics.from_dict({name: mask_unmeasured(rng.random(shape)) for name in METRIC_NAMES}),
        step=np.broadcast_to(steps, shape),
        episodes=np.ones(shape, np.int32),
        episode_return=mask_unmeasured(curves * rng.uniform(0.6, 1, shape)),
        eval_return=mask_unmeasured(curves, is_evaluated),
        predicted_value=mask_unmeasured(curves / 4, is_evaluated),
        true_value=mask_unmeasured(curves / 5, is_evaluated),
        diverged=diverged,
    )
    return Result(
        config=config,
        params={"weights": np.zeros((seed_count, 1), np.float32)},
        eval_return=final_returns,
        best_seed=0,
        metrics=metrics,
        env_steps=int(steps[-1]),
        updates=1,
        target_syncs=1,
        timing=Timing(1, 1),
        folder=None,
        best_params={},
        best_step=np.zeros(seed_count, np.int32),
        initial_return=np.zeros(seed_count, np.float32),
        machines=[],
    )


def make_atari_scores(
    methods: list[str], game_count: int, seed_count: int, step_count: int = 1
) -> pd.DataFrame:
    """Return external scores in Atari points, with a row for each method, game, seed and step.

    Args:
        methods: their names. Each scores about 30% more than the previous one.
        game_count: the number of games, in alphabetical order.
        seed_count: for each method and game.
        step_count: the number of evaluations, one million steps apart.
    """
    rng = np.random.default_rng(0)
    games = list(REFERENCE_SCORES)[:game_count]
    steps = 1_000_000 * np.arange(1, step_count + 1)
    shape = (len(methods), game_count, seed_count, step_count)
    final_scores = 1.3 ** np.arange(len(methods)).reshape(-1, 1, 1, 1) / 2
    for sigma, noise_shape in ((1.2, (game_count, 1, 1)), (0.2, (*shape[:2], 1, 1))):
        final_scores = final_scores * rng.lognormal(0, sigma, noise_shape)
    final_scores = final_scores * rng.lognormal(0, 0.1, (*shape[:3], 1))
    scores = final_scores * np.sqrt(steps / steps[-1]) * rng.lognormal(0, 0.03, shape)
    random, human = np.array([REFERENCE_SCORES[game] for game in games]).T[..., None, None]
    index = pd.MultiIndex.from_product(
        [methods, [f"ALE/{game}-v5" for game in games], range(seed_count), steps],
        names=["method", "env", "seed", "step"],
    )
    return pd.DataFrame(
        {"score": (random + scores * (human - random)).ravel()}, index
    ).reset_index()


def save_run(result: Result, path: Path) -> Path:
    """Write `result` as a finished run with an empty learning-curve image, and return `path`."""
    directory = RunDirectory(path)
    with directory.lock():
        directory.write_record(RunRecord(result.config, SaveOptions(), []))
        result.to_frame().to_csv(directory.metrics, index=False)
        write_outputs(directory, result, b"")
    return path


def save_sweep_record(path: Path, axes: list[str], points: list[str], random: bool = False) -> Path:
    """Write sweep.json in the directory `path`, and return `path`.

    Args:
        path: the sweep's directory.
        axes: the names of the swept settings.
        points: the names of the points' run directories.
        random: whether the sweep is a random search, and not a grid.
    """
    path.mkdir(exist_ok=True)
    record = {"format_version": FORMAT_VERSION, "axes": axes, "random": random, "points": points}
    write_json(path / "sweep.json", record)
    return path
