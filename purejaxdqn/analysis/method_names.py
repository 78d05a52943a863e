"""Inferring which runs are the same method on different environments, and naming each method."""

import collections
import itertools
import re
from collections.abc import Iterable

from purejaxdqn.analysis.sources import LoadedRuns
from purejaxdqn.config.formatting import (
    ENV_PARAM_PREFIX,
    VARIES,
    Point,
    describe_settings,
    flatten_settings,
    format_env_params,
)
from purejaxdqn.config.settings import SETTINGS, Config
from purejaxdqn.envs.registry import get_display_name

# Runs that differ in any of these settings are always different methods.
ALGORITHM_SETTINGS = ("pqn", "loss", "munchausen", "head", "recurrent", "offline")
# These settings never distinguish methods, and neither do the environment's parameters.
NON_METHOD_SETTINGS = (
    "env",
    "seed",
    "seeds",
    "solved_at",
    "log_every",
    "eval_every",
    "eval_episodes",
    "eval_epsilon",
    "eval_env",
    "eval_env_params",
    "log_info",
)
WORD = re.compile(r"[^\W\d_][^\W_]*")  # a letter, followed by letters and digits

type SettingsByEnv = list[list[Point]]  # for each environment, the settings of each of its runs


def infer_method_names(loaded: LoadedRuns, environments: dict[str, str]) -> dict[str, str]:
    """Name the method of each run, by the settings that distinguish it from the other runs.

    Args:
        loaded: the runs. A name in `loaded.explicit_methods` takes precedence.
        environments: each run's environment, including its parameters, by run name.

    Returns:
        The method names, by run name.
    """
    settings = {
        run: flatten_settings(result.config)
        for run, result in loaded.results.items()
        if run not in loaded.explicit_methods
    }
    if any(result.config.has_eval_env for result in loaded.results.values()):
        for run, point in settings.items():
            point["trained_on"] = _describe_training_env(loaded.results[run].config)
    sweep_axes = {
        run: _filter_method_settings(sweep.directory.axes)
        for sweep in loaded.sweeps
        for run in sweep.run_names
    }
    if not settings:
        methods = {}
    elif len(set(environments.values())) == 1:
        methods = _name_methods_within_env(settings, sweep_axes)
    else:
        methods = _name_methods_across_envs(settings, sweep_axes, environments)
    return methods | loaded.explicit_methods


def is_same_method(a: Config, b: Config) -> bool:
    """Return whether `a` and `b`, on one environment, agree in every setting of a method."""
    a_values, b_values = a.effective_values, b.effective_values
    return _describe_training_env(a) == _describe_training_env(b) and all(
        a_values[name] == b_values[name] for name in _filter_method_settings(SETTINGS)
    )


def _describe_training_env(config: Config) -> str:
    """Describe the training environment: part of the method, unless it is the scored one."""
    if (config.env, config.env_params) == (config.scored_env, config.scored_env_params):
        return "the scored environment"
    return f"{get_display_name(config.env)} {format_env_params(config.env_params)}".strip()


def _name_methods_within_env(
    settings: dict[str, Point], sweep_axes: dict[str, list[str]]
) -> dict[str, str]:
    """Name a sweep's point by its swept settings, if they are unique, and otherwise by its run."""
    descriptions = {
        run: describe_settings(point, sweep_axes.get(run, [])) or run
        for run, point in settings.items()
    }
    counts = collections.Counter(descriptions.values())
    return {run: name if counts[name] == 1 else run for run, name in descriptions.items()}


def _name_methods_across_envs(
    settings: dict[str, Point], sweep_axes: dict[str, list[str]], environments: dict[str, str]
) -> dict[str, str]:
    """Name each run by the settings that distinguish the runs within each environment."""
    points_by_env: dict[str, list[Point]] = {}
    for run, point in settings.items():
        points_by_env.setdefault(environments[run], []).append(point)
    groups = list(points_by_env.values())
    swept = list(dict.fromkeys(axis for run in settings for axis in sweep_axes.get(run, [])))
    _mask_env_specific_values(groups, swept)
    algorithm_settings = [
        name for name in ALGORITHM_SETTINGS if _count_distinct(settings.values(), [name]) > 1
    ]
    required = list(dict.fromkeys(swept + algorithm_settings))
    selected = _select_distinguishing_settings(groups, required)
    # If other settings differ too, the name must not attribute their effect to the selected ones.
    unselected = set(_filter_method_settings(groups[0][0])) - set(selected)
    is_confounded = not required and any(
        _count_distinct(group, [name]) > 1 for group in groups for name in unselected
    )

    def describe_method(point: Point) -> str:
        names = selected
        if len(selected) > 1:  # shorten the name by omitting the default algorithm settings
            defaults = {
                name for name in algorithm_settings if point[name] == SETTINGS[name].default
            }
            names = [name for name in selected if name not in defaults]
        if description := describe_settings(point, names):
            return f"{description}, etc." if is_confounded else description
        return "PQN" if point["pqn"] else "DQN"

    methods = {run: describe_method(point) for run, point in settings.items()}
    return methods if swept else _rename_by_shared_words(methods)


def _mask_env_specific_values(groups: SettingsByEnv, swept: list[str]) -> None:
    """Replace values that depend on the environment, as a preset's do, by `VARIES`, in place.

    A setting is left unchanged if one environment has all of its values. Otherwise only the values
    that every environment has are kept.
    """
    for name in set(_filter_method_settings(groups[0][0])) - {*swept, *ALGORITHM_SETTINGS}:
        values_by_env = [{point[name] for point in group} for group in groups]
        if set.union(*values_by_env) in values_by_env:
            continue
        common_values = set.intersection(*values_by_env)
        for point in itertools.chain(*groups):
            if point[name] not in common_values:
                point[name] = VARIES


def _select_distinguishing_settings(groups: SettingsByEnv, required: list[str]) -> list[str]:
    """Greedily add settings to `required`, while they distinguish more runs of an environment."""
    selected = list(required)

    def count_methods(*extra_names: str) -> int:
        return sum(_count_distinct(group, [*selected, *extra_names]) for group in groups)

    def has_masked_value(name: str) -> bool:
        return any(point[name] is VARIES for point in itertools.chain(*groups))

    # `max` returns the first of equal candidates. One without masked values gives a clearer name.
    candidates = sorted(_filter_method_settings(groups[0][0]), key=has_masked_value)
    while count_methods(best := max(candidates, key=count_methods)) > count_methods():
        selected.append(best)
    return selected


def _count_distinct(points: Iterable[Point], names: list[str]) -> int:
    """Count the distinct combinations of the settings `names` among `points`."""
    return len({tuple(point[name] for name in names) for point in points})


def _rename_by_shared_words(methods: dict[str, str]) -> dict[str, str]:
    """Rename each method to the words that its runs' names share.

    For example, tuned-cartpole and tuned-acrobot give "tuned". Words that occur in every run's
    name are ignored. Return `methods` unchanged unless every method gets a unique name.
    """
    words_by_run = {run: WORD.findall(run) for run in methods}
    ignored_words = set.intersection(*map(set, words_by_run.values()))
    word_lists_by_method: dict[str, list[list[str]]] = {}
    for run, method in methods.items():
        word_lists_by_method.setdefault(method, []).append(words_by_run[run])
    new_names = {}
    for method, word_lists in word_lists_by_method.items():
        shared_words = set.intersection(*map(set, word_lists)) - ignored_words
        if len(word_lists) == 1 or not shared_words:
            return methods
        new_names[method] = " ".join(word for word in word_lists[-1] if word in shared_words)
    if len(set(new_names.values())) < len(new_names):
        return methods
    return {run: new_names[method] for run, method in methods.items()}


def _filter_method_settings(names: Iterable[str]) -> list[str]:
    """Return those of the settings `names` that can distinguish methods."""
    return [
        name
        for name in names
        if name not in NON_METHOD_SETTINGS and not name.startswith(ENV_PARAM_PREFIX)
    ]
