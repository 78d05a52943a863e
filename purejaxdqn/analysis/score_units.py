"""The units of external scores: returns, or scores that are already normalised."""

import dataclasses

import numpy as np

from purejaxdqn.analysis.aggregate import Aggregate
from purejaxdqn.analysis.atari_games import is_minatar_name
from purejaxdqn.analysis.external_scores import ExternalScores
from purejaxdqn.analysis.normalization import (
    HUMAN_BASIS,
    Normalization,
    ReturnRanges,
    get_human_normalization,
    validate_return_ranges,
)
from purejaxdqn.analysis.run_names import make_display_names
from purejaxdqn.analysis.sources import LoadedRuns
from purejaxdqn.config.formatting import format_list
from purejaxdqn.errors import InputError

# In a game whose random score has at least this magnitude, points and normalised scores differ.
MIN_RANDOM_MAGNITUDE = 50
# There, a magnitude below this fraction of the random score is implausible as points.
MIN_FRACTION_OF_RANDOM = 0.1
# A method's median normalised score is implausible above this. The published records are near 20.
MAX_NORMALIZED_MEDIAN = 100
MIN_AMBIGUOUS_GAMES = 3


def declare_normalized(loaded: LoadedRuns, normalize: ReturnRanges) -> LoadedRuns:
    """Mark the external scores of `loaded` as already normalised.

    On an environment that also has purejaxdqn's runs, they are converted to returns instead, so
    that every run of an environment has the same unit.

    Args:
        loaded: the runs, all of which have a score.
        normalize: as in `compare`.

    Raises:
        InputError: if there are no external scores, they are implausibly large, a conversion has no
            range, or `normalize` has a range that no run needs.
    """
    if not loaded.external_names:
        raise InputError("`normalized` describes external scores, but there are none; remove it")
    names = make_display_names(loaded)
    overrides = validate_return_ranges(normalize, {x.environment: x.game for x in names.values()})
    raw_envs = {names[run].environment for run in names.keys() - loaded.external_names}
    if unused := [env for env in overrides if env not in raw_envs]:
        raise InputError(
            f"`normalize` has a range for {format_list(unused)}, but `normalized` declares that "
            "those scores are already normalised; remove one of the two"
        )
    results = dict(loaded.results)
    scores_by_method: dict[str, list[np.ndarray]] = {}
    for run, result in loaded.results.items():
        if not isinstance(result, ExternalScores):
            continue
        scores_by_method.setdefault(names[run].method, []).append(result.eval_return)
        env = names[run].environment
        if env not in raw_envs:
            results[run] = dataclasses.replace(result, is_normalized=True)
        elif normalization := overrides.get(env) or get_human_normalization(names[run].game):
            results[run] = _convert_to_returns(result, normalization)
        else:
            raise InputError(
                f"{run} is `normalized`, but other runs on {env} have returns; give the returns "
                f"that count as 0 and 1 there with `normalize`"
            )
    for method, scores in scores_by_method.items():
        _require_normalized_scores(method, np.concatenate(scores))
    return loaded._replace(results=results)


def require_atari_points(aggregate: Aggregate) -> None:
    """Raise InputError if `aggregate` human-normalises external scores that may not be points.

    They may be normalised already, or be the scores of MinAtar games with the same names.
    """
    normalizations = aggregate.normalization
    games = [env for env, entry in normalizations.items() if entry.basis == HUMAN_BASIS]
    if len(games) >= MIN_AMBIGUOUS_GAMES and all(map(is_minatar_name, games)):
        raise InputError(
            f"the envs {format_list(games)} may be Atari or MinAtar games; name them like "
            "ALE/Breakout-v5 or like Breakout-MinAtar"
        )
    for method in aggregate.methods:
        is_implausible = {
            env: _is_implausible(runs[0].result.eval_return, entry)
            for (env, entry), runs in zip(normalizations.items(), method.runs, strict=True)
            if env in games
            and abs(entry.low) >= MIN_RANDOM_MAGNITUDE
            and isinstance(runs[0].result, ExternalScores)
        }
        implausible_games = [env for env in is_implausible if is_implausible[env]]
        if len(implausible_games) > max(1, len(is_implausible) / 2):
            raise InputError(
                f"the scores of {method.method} on {format_list(implausible_games)} are under a "
                "tenth of a random agent's points. If they are already normalised, pass "
                "`normalized`; if they are points, pass --no-normalized or normalized=False"
            )


def _is_implausible(points: np.ndarray, normalization: Normalization) -> bool:
    """Return whether `points` are all near 0. An agent that never scores has exactly 0."""
    max_magnitude = np.abs(np.nan_to_num(points)).max()
    return bool(0 < max_magnitude < MIN_FRACTION_OF_RANDOM * abs(normalization.low))


def _require_normalized_scores(method: str, scores: np.ndarray) -> None:
    if (median := np.median(np.nan_to_num(scores))) > MAX_NORMALIZED_MEDIAN:
        raise InputError(
            f"`normalized` applies to all external scores, but the median of {method} is "
            f"{median:,.0f}; convert returns or percentages so that the reference scores 1"
        )


def _convert_to_returns(scores: ExternalScores, normalization: Normalization) -> ExternalScores:
    curve = scores.greedy_curve
    return dataclasses.replace(
        scores,
        eval_return=normalization.invert(scores.eval_return),
        greedy_curve=curve and curve._replace(returns=normalization.invert(curve.returns)),
    )
