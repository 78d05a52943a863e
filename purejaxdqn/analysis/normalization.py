"""The linear maps from returns to normalised scores. All those of one aggregate share a scale."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from purejaxdqn.analysis.atari_games import REFERENCE_SCORES, find_game
from purejaxdqn.analysis.canonical_names import normalize_name
from purejaxdqn.analysis.ranking import RankedRun
from purejaxdqn.config.formatting import format_list
from purejaxdqn.errors import MAX_FLOAT32, InputError, suggest_name

type ReturnRanges = Mapping[str, tuple[float, float]]  # (low, high), by environment

# The scales of an aggregate. These values appear in JSON.
HUMAN, GIVEN, PRENORMALIZED = "human", "given", "already normalised"
SOLVED, BEST_SEED = "solved", "best seed"

HUMAN_BASIS, GIVEN_BASIS = "random to human", "as given"


class Normalization(NamedTuple):
    """The returns that map to the scores 0 and 1. The field names are JSON keys."""

    low: float
    high: float
    basis: str  # describes how they were chosen

    def apply(self, returns: np.ndarray) -> np.ndarray:
        """Return the normalised scores of `returns`."""
        return (returns - self.low) / (self.high - self.low)

    def invert(self, scores: np.ndarray) -> np.ndarray:
        """Return the returns that have the normalised `scores`."""
        return self.low + scores * (self.high - self.low)


type Normalizations = dict[str, Normalization]  # by environment


def validate_return_ranges(
    normalize: ReturnRanges, games_by_env: Mapping[str, str | None]
) -> Normalizations:
    """Convert the `normalize` argument of `compare` to normalisations.

    Args:
        normalize: its keys are environments, or any spelling of an Atari game.
        games_by_env: every environment of the comparison, with its Atari game or None.

    Raises:
        InputError: if a key denotes no environment or the same one as another key, or a value is
            not an increasing pair.
    """
    if not isinstance(normalize, Mapping):
        raise InputError(f"`normalize` must map environments to (low, high), not be {normalize!r}")
    normalizations = {}
    for key, bounds in normalize.items():
        name = normalize_name(str(key))
        environments = _match_environments(name, games_by_env)
        is_numeric_pair = np.shape(bounds) == (2,) and np.asarray(bounds).dtype.kind in "iuf"
        if not (is_numeric_pair and -MAX_FLOAT32 < bounds[0] < bounds[1] < MAX_FLOAT32):
            raise InputError(
                f"`normalize` {name} must be a low return and a higher one, not {bounds}"
            )
        for env in environments:
            if env in normalizations:
                raise InputError(f"`normalize` has two ranges for {env}; remove {name!r}")
            normalizations[env] = Normalization(float(bounds[0]), float(bounds[1]), GIVEN_BASIS)
    return normalizations


def get_human_normalization(game: str | None) -> Normalization | None:
    """Return the normalisation by the published scores of `game`, or None if `game` is None."""
    return Normalization(*REFERENCE_SCORES[game], HUMAN_BASIS) if game else None


def select_normalizations(
    runs_by_env: Mapping[str, list[RankedRun]], overrides: Normalizations
) -> tuple[str, Normalizations]:
    """Select one scale for the environments of `runs_by_env`, and normalise each on that scale.

    Published reference scores take precedence if, with `overrides`, at least two environments have
    them. The other environments are then omitted from the result.

    Args:
        runs_by_env: all the runs of each of two or more environments.
        overrides: the result of `validate_return_ranges`.

    Returns:
        The scale, and the normalisations of two or more environments.

    Raises:
        InputError: if `overrides` would have to be combined with inferred ranges.
    """
    references = {
        env: reference
        for env, runs in runs_by_env.items()
        if (reference := overrides.get(env) or _get_default_reference(runs[0]))
    }
    bases = {reference.basis for reference in references.values()}
    if len(references) > 1 and bases != {GIVEN_BASIS}:
        return HUMAN if HUMAN_BASIS in bases else PRENORMALIZED, references
    if GIVEN_BASIS not in bases:
        return _infer_normalizations(runs_by_env)
    if missing := [env for env in runs_by_env if env not in references]:
        raise InputError(
            f"`normalize` has a range for {format_list(list(references))} but not for "
            f"{format_list(missing)}, so the aggregate would mix two scales; give a range for "
            "every environment, or for none"
        )
    return GIVEN, references


def _match_environments(name: str, games_by_env: Mapping[str, str | None]) -> list[str]:
    if name in games_by_env:
        return [name]
    game = find_game(name)
    if environments := [env for env, other in games_by_env.items() if game and other == game]:
        return environments
    hint = suggest_name(name, games_by_env)
    raise InputError(f"`normalize` names {name!r}, which is no run's environment{hint}")


def _get_default_reference(run: RankedRun) -> Normalization | None:
    if run.is_normalized:
        return Normalization(0.0, 1.0, PRENORMALIZED)
    return get_human_normalization(run.game)


def _infer_normalizations(runs_by_env: Mapping[str, list[RankedRun]]) -> tuple[str, Normalizations]:
    """Map a diverged seed's return to 0, and the solved threshold to 1.

    Unless every environment has a threshold, the best seed's return maps to 1 in all of them.
    """
    scale = SOLVED if all(map(_has_solved_threshold, runs_by_env.values())) else BEST_SEED
    return scale, {env: _infer_normalization(runs, scale) for env, runs in runs_by_env.items()}


def _has_solved_threshold(runs: list[RankedRun]) -> bool:
    thresholds = {run.scale.solved for run in runs if run.scale.solved is not None}
    return len(thresholds) == 1 and thresholds.pop() > runs[0].scale.worst


def _infer_normalization(runs: list[RankedRun], scale: str) -> Normalization:
    low = runs[0].scale.worst
    if scale == SOLVED:
        high = next(run.scale.solved for run in runs if run.scale.solved is not None)
    else:
        high = float(max(run.imputed_returns.max() for run in runs))
    if high == low:
        return Normalization(low, low + 1, "every score is the same")
    low_basis = "divergence penalty" if low < runs[0].lowest_return else "lowest known return"
    return Normalization(low, high, f"{low_basis} to {scale}")
