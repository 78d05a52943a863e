"""Scores that were not produced by purejaxdqn, from arrays, a data frame or a CSV file."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, override

import numpy as np
import pandas as pd

from purejaxdqn.analysis.canonical_names import normalize_name
from purejaxdqn.analysis.score_columns import parse_columns
from purejaxdqn.analysis.score_file import (
    OPTIONAL_COLUMNS,
    REQUIRED_COLUMNS,
    normalize_column,
    read_cells,
)
from purejaxdqn.config.formatting import escape_unprintable
from purejaxdqn.config.settings import Config
from purejaxdqn.errors import MAX_FLOAT32, InputError
from purejaxdqn.statistics.scores import Scale, infer_scale
from purejaxdqn.storage.result import Curve, Scored

MAX_CURVE_POINTS = 200
# Matches the names that other libraries give to the step column.
STEP_SYNONYM = re.compile(
    r"((global|total|env|environment|train|training|num|n)[ _-]?)?"
    r"((time[ _-]?)?steps?|frames?|iter|iterations?|epochs?)|episode"
)


class FinalRow(NamedTuple):
    """The last row of one seed."""

    seed: str
    step: int
    max_gap: int  # the largest difference in steps between consecutive rows of the seed
    has_diverged: bool


class _SeedRows(NamedTuple):
    """The rows of one seed, sorted by step."""

    seed: Any
    steps: np.ndarray
    scores: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class ExternalScores(Scored):
    """One method's scores on one environment. Only `env` and `seeds` of `config` are meaningful."""

    greedy_curve: Curve | None = None
    final_rows: tuple[FinalRow, ...] = ()  # empty without a step column
    is_normalized: bool = False  # if so, the environment's limits and threshold do not apply

    @property
    @override
    def scale(self) -> Scale:
        return infer_scale(self.eval_return) if self.is_normalized else super().scale

    @override
    def get_curve(self, metric: str, scale: Scale) -> Curve | None:
        if self.greedy_curve is None or metric != "eval_return":
            return None
        steps, returns = self.greedy_curve
        return Curve(steps, np.nan_to_num(returns, nan=scale.worst))


type ScoresByMethod = list[tuple[str, ExternalScores]]  # one entry per method and environment


def from_arrays(method: str, scores_by_env: Mapping[Any, Any]) -> ScoresByMethod:
    """Convert the scores of `method`: for each environment, one final score for each seed.

    Raises:
        InputError: if an environment's scores are not a non-empty list of numbers, finite or NaN.
    """
    entries = []
    for env, values in scores_by_env.items():
        try:
            scores = np.asarray(values, np.float64)
        except TypeError, ValueError:
            scores = np.empty(0)
        if scores.ndim != 1 or not scores.size or (np.abs(scores) > MAX_FLOAT32).any():
            raise InputError(
                f"{method} on {env} must have one finite score for each seed, in a list"
            )
        config = _make_config(str(env), len(scores))
        entries.append((normalize_name(method), ExternalScores(config, scores)))
    return entries


def from_csv(path: Path) -> ScoresByMethod:
    """Read the score file at `path`. Raise InputError, naming the file, if it is invalid."""
    try:
        cells, delimiter = read_cells(path)
        return from_frame(cells, "line", delimiter)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def from_frame(
    frame: pd.DataFrame, row_noun: str = "row", delimiter: str | None = None
) -> ScoresByMethod:
    """Convert a table of scores.

    Args:
        frame: has the columns method, env and score, and optionally seed and step.
        row_noun: the word for a row in error messages.
        delimiter: the delimiter of the file that `frame` was read from, if any.

    Returns:
        The scores of each method on each environment, in order of first appearance.

    Raises:
        InputError: if a column is missing or duplicated, or a row is invalid or ambiguous.
    """
    frame = frame.rename(columns=normalize_column)
    step_synonyms = frame.loc[:, [bool(STEP_SYNONYM.fullmatch(name)) for name in frame.columns]]
    frame = parse_columns(_select_columns(frame), row_noun, delimiter)
    has_steps = "step" in frame
    if not has_steps:
        _reject_step_synonyms(step_synonyms, frame["env"])
        frame["step"] = 0.0
    if "seed" not in frame:
        for _, steps in frame.groupby(["method", "env"])["step"]:
            _require_aligned_steps(steps)
        # The nth row of each step belongs to seed n.
        frame["seed"] = frame.groupby(["method", "env", "step"]).cumcount()
    if (is_duplicate := frame.duplicated(["method", "env", "seed", "step"])).any():
        raise InputError(
            f"{row_noun} {frame.index[is_duplicate][0]} repeats the method, env and seed of an "
            f"earlier {row_noun}; distinguish one seed's scores with a column named step"
        )
    return [
        (method, _collect_scores(env, rows, has_steps))
        for (method, env), rows in frame.groupby(["method", "env"], sort=False)
    ]


def _select_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the required and optional columns of `frame`, which must have at least one row."""
    if missing := [name for name in REQUIRED_COLUMNS if name not in frame]:
        raise InputError(f"scores need the columns method, env and score; there is no {missing[0]}")
    frame = frame.loc[:, frame.columns.isin(REQUIRED_COLUMNS + OPTIONAL_COLUMNS)]
    if frame.columns.has_duplicates:
        name = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"there are two columns called {name}; remove one")
    if frame.empty:
        raise InputError("there are no scores: the table has no rows")
    return frame


def _reject_step_synonyms(columns: pd.DataFrame, envs: pd.Series) -> None:
    """Raise InputError for a column such as timesteps that varies within an environment.

    Ignoring it would count scores from early in training as final scores.
    """
    for name, cells in columns.items():
        if cells.groupby(envs.to_numpy()).nunique().max() > 1:
            raise InputError(
                f"the column {name} varies within an environment; rename it to step if it "
                "measures training progress, and otherwise remove it"
            )


def _require_aligned_steps(steps: pd.Series) -> None:
    """Raise InputError unless `steps` are those of complete curves, one for each seed.

    Final scores at slightly different steps would otherwise be read as a single seed's curve.
    """
    row_counts = steps.value_counts()
    are_close = len(row_counts) > 1 and steps.max() < 1.5 * steps.min()
    if row_counts.nunique() > 1 or are_close:
        raise InputError(
            "it is ambiguous which rows belong to each seed; add a column seed, "
            "or remove the column step"
        )


def _collect_scores(env: str, rows: pd.DataFrame, has_steps: bool) -> ExternalScores:
    """Convert one method's `rows` on `env`. A seed's final score is its last one."""
    # Split arrays and not data frames: 55 games have thousands of seeds.
    seed_indices, seed_names = pd.factorize(rows["seed"])
    steps, scores = rows["step"].to_numpy(), rows["score"].to_numpy()
    order = np.lexsort((steps, seed_indices))
    groups = np.split(order, np.bincount(seed_indices).cumsum()[:-1])
    seeds = [
        _SeedRows(name, steps[x], scores[x]) for name, x in zip(seed_names, groups, strict=True)
    ]
    final_scores = np.array([seed.scores[-1] for seed in seeds])
    curve = _make_curve(seeds) if len(rows) > len(seeds) else None
    final_rows = tuple(map(_get_final_row, seeds)) if has_steps else ()
    return ExternalScores(_make_config(env, len(seeds)), final_scores, curve, final_rows)


def _make_curve(seeds: list[_SeedRows]) -> Curve:
    """Forward-fill each seed's scores to common steps, from where every seed has a score."""
    steps = np.unique(np.concatenate([seed.steps for seed in seeds]))
    steps = steps[steps >= max(seed.steps[0] for seed in seeds)]
    steps = steps[np.unique(np.linspace(len(steps) - 1, 0, MAX_CURVE_POINTS).astype(int))]
    returns = [seed.scores[seed.steps.searchsorted(steps, "right") - 1] for seed in seeds]
    return Curve(steps, np.array(returns))


def _get_final_row(rows: _SeedRows) -> FinalRow:
    max_gap = np.diff(rows.steps).max(initial=0)
    seed, has_diverged = escape_unprintable(str(rows.seed)), bool(np.isnan(rows.scores[-1]))
    return FinalRow(seed, int(rows.steps[-1]), int(max_gap), has_diverged)


def _make_config(env: str, seed_count: int) -> Config:
    return Config.from_stored({"env": normalize_name(env), "seeds": seed_count})
