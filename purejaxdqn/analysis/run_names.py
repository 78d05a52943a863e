"""The display names of each run's environment and method, and its label in plots."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

from purejaxdqn.analysis.atari_games import VARIANT_PARAMS, find_game
from purejaxdqn.analysis.method_names import infer_method_names
from purejaxdqn.analysis.sources import LoadedRuns
from purejaxdqn.config.formatting import escape_unprintable, format_scoring_params
from purejaxdqn.envs.registry import get_display_name, is_atari, is_custom
from purejaxdqn.errors import InputError


class DisplayNames(NamedTuple):
    env_name: str  # the scored environment, without its parameters
    environment: str  # with its parameters and `eval_epsilon`; only its runs are ranked together
    method: str
    label: str  # in plots; unique among the runs with the same `env_name`
    game: str | None  # the Atari game whose published scores apply to `environment`


def make_display_names(loaded: LoadedRuns) -> dict[str, DisplayNames]:
    """Return the display names of each run of `loaded`, by run name.

    Raises:
        InputError: if a method has external scores under two spellings of one Atari game.
    """
    configs = {run: result.config for run, result in loaded.results.items()}
    env_ids = {config.scored_env for config in configs.values()}
    internal_ids = {configs[run].scored_env for run in configs.keys() - loaded.external_names}
    names_by_id = {env_id: _make_env_name(env_id, internal_ids) for env_id in env_ids}
    env_names = {run: names_by_id[config.scored_env] for run, config in configs.items()}
    params = {run: format_scoring_params(config) for run, config in configs.items()}
    environments = {
        run: f"{env_name} ({params[run]})" if params[run] else env_name
        for run, env_name in env_names.items()
    }
    games = _find_games(loaded, environments)
    _require_one_spelling_per_method(loaded, games)
    for run, names in _unify_game_names(loaded, games, env_names, environments).items():
        env_names[run], environments[run] = names
    methods = infer_method_names(loaded, environments)

    # A label is the method. If that is not unique, add the parameters, or else use the run's name.
    labels = dict(methods)
    with_params = {run: f"{methods[run]}, {params[run]}".strip(", ") for run in configs}
    for fallbacks in (with_params, {run: run for run in configs}):
        counts = collections.Counter((env_names[run], labels[run]) for run in configs)
        for run in configs:
            if counts[env_names[run], labels[run]] > 1:
                labels[run] = fallbacks[run]
    return {
        run: DisplayNames(env_names[run], environments[run], methods[run], labels[run], games[run])
        for run in configs
    }


def _find_games(loaded: LoadedRuns, environments: dict[str, str]) -> dict[str, str | None]:
    """Return each run's Atari game, or None if no published scores apply to its environment."""
    configs = {run: result.config for run, result in loaded.results.items()}
    # A custom environment may have a game's name, and external scores may refer to it.
    games_by_env = {
        environments[run]: find_game(config.scored_env)
        if is_atari(config.scored_env)
        and not any(map(config.scored_env_params.get, VARIANT_PARAMS))
        else None
        for run, config in configs.items()
        if run not in loaded.external_names
    }
    return {
        run: games_by_env.get(environments[run], find_game(config.scored_env))
        for run, config in configs.items()
    }


def _require_one_spelling_per_method(loaded: LoadedRuns, games: dict[str, str | None]) -> None:
    spellings: dict[tuple[str, str], str] = {}
    for run, game in games.items():
        if not (game and run in loaded.external_names):
            continue
        method, name = loaded.explicit_methods[run], loaded.results[run].config.env
        if (other := spellings.setdefault((method, game), name)) != name:
            raise InputError(
                f"{method} has scores for one Atari game under two names, {other!r} and {name!r}; "
                "use one name or, if the protocols differ, a method name for each protocol"
            )


def _unify_game_names(
    loaded: LoadedRuns,
    games: dict[str, str | None],
    env_names: dict[str, str],
    environments: dict[str, str],
) -> dict[str, tuple[str, str]]:
    """Return one (env_name, environment) for all external scores on each game, by run name.

    They are those of purejaxdqn's runs on that game if it has any, and else the first spelling.
    """
    runs_by_game: dict[str, list[str]] = {}
    for run, game in games.items():
        if game:
            runs_by_game.setdefault(game, []).append(run)
    unified = {}
    for runs in runs_by_game.values():
        internal_runs = [run for run in runs if run not in loaded.external_names]
        env_name = env_names[(internal_runs or runs)[0]]
        variants = {environments[run] for run in internal_runs}  # they differ in `env_params`
        environment = variants.pop() if len(variants) == 1 else env_name
        for run in set(runs) - set(internal_runs):
            is_variant = environments[run] in variants
            unified[run] = env_name, environments[run] if is_variant else environment
    return unified


def _make_env_name(env_id: str, internal_ids: Iterable[str]) -> str:
    """Return `env_id` without its module and digest, unless that would be ambiguous.

    `internal_ids` are the environments of the runs that are not external scores.
    """
    name = get_display_name(env_id)
    colliding_ids = sorted(other for other in internal_ids if get_display_name(other) == name)
    if len(colliding_ids) > 1:
        is_numbered = is_custom(env_id) and env_id in colliding_ids
        name = f"{name} {colliding_ids.index(env_id) + 1}" if is_numbered else env_id
    return escape_unprintable(name)
