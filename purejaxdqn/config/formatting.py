"""Formatting of settings, counts and user-supplied text, for messages, tables and plots."""

import os
import pprint
import sys
from collections.abc import Sequence
from typing import Any

from purejaxdqn.config.env_params import to_plain
from purejaxdqn.config.settings import Config
from purejaxdqn.envs.registry import CUSTOM_PREFIX, EnvParams, get_display_name, is_custom

MAX_LISTED_ITEMS = 4
ENV_PARAM_PREFIX = "env_params."  # the axis "env_params.NAME" is the environment's parameter NAME
VARIES = object()  # a sentinel for a setting whose value differs between environments

Point = dict[str, Any]  # values by the name of a sweep's axis


def escape_unprintable(text: str) -> str:
    """Escape the control characters in `text`, which could drive a terminal or invalidate XML."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_value(value: Any) -> str:
    """Format a setting's `value`, as in "true", "10,000", "0.001" or "128 128"."""
    if value is None:
        return "default"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return " ".join(map(format_value, value)) or "none"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:g}"
    return escape_unprintable(str(to_plain(value)))


def format_env_params(params: EnvParams) -> str:
    """Format `params`, as in "gravity=5, size=(4, 4)". The values 1 and 1.0 give the same text."""
    # `pformat` sorts the keys of a dict, whose order does not distinguish environments.
    texts = {
        name: value
        if isinstance(value, str)
        else pprint.pformat(to_plain(value), width=sys.maxsize)
        for name, value in params.items()
    }
    items = (f"{name}={text}".removesuffix(".0") for name, text in texts.items())
    return escape_unprintable(", ".join(items))


def format_scoring_params(config: Config) -> str:
    """Format the parameters of the scored environment, and then any `eval_epsilon` of `config`.

    Scores on one environment are comparable only if this text is equal.
    """
    epsilon = f"eval_epsilon={config.eval_epsilon:g}" if config.eval_epsilon else ""
    return ", ".join(filter(None, (format_env_params(config.scored_env_params), epsilon)))


def describe_eval_policy(*configs: Config) -> str:
    """Return "ε-greedy" if any of `configs` has an `eval_epsilon`, and otherwise "greedy"."""
    return "ε-greedy" if any(config.eval_epsilon for config in configs) else "greedy"


def format_count(count: int, noun: str) -> str:
    """Format `count` with a singular `noun` or its plural, as in "1 seed" or "1,000 seeds"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(items: Sequence[str]) -> str:
    """Join one or more `items`, as in "a, b and c" or, if there are many, "a, b, c and 5 more"."""
    if len(items) > MAX_LISTED_ITEMS:
        shown_count = MAX_LISTED_ITEMS - 1
        items = [*items[:shown_count], f"{len(items) - shown_count:,} more"]
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else items[0]


def flatten_settings(config: Config) -> Point:
    """Return `config.effective_values`, with each of `env_params` under its own axis name."""
    settings = config.effective_values
    env_params = settings.pop("env_params")
    # On an axis, None means that the parameter is not set.
    return settings | {
        ENV_PARAM_PREFIX + name: "None" if value is None else value
        for name, value in env_params.items()
    }


def get_point(config: Config, axes: list[str]) -> Point:
    """Return the value of `config` on each of `axes`, or None for an unset `env_params` entry."""
    settings = flatten_settings(config)
    return {axis: settings.get(axis) for axis in axes}


def format_point(point: Point) -> str:
    """Format `point`, as in "lr=0.001, dueling=false"."""
    return ", ".join(f"{axis}={format_value(value)}" for axis, value in point.items())


def describe_settings(settings: Point, names: Sequence[str]) -> str:
    """Describe the `settings` with these `names` for a label, as in "lr 0.001, no dueling"."""
    return ", ".join(_describe_setting(name, settings.get(name)) for name in names)


def _describe_setting(name: str, value: Any) -> str:
    label = escape_unprintable(name.removeprefix(ENV_PARAM_PREFIX).replace("_", " "))
    if name == "pqn":
        return "PQN" if value else "DQN"
    if name == "init_from" and value is VARIES:
        return "pretrained"
    if name == "init_from" and not value:
        return "from scratch"
    if name == "dataset" and value is not VARIES:
        return (
            escape_unprintable(get_display_name(os.path.basename(value))) if value else "no dataset"
        )
    if is_custom(value):
        return escape_unprintable(value.removeprefix(CUSTOM_PREFIX))
    if value is VARIES:
        return f"other {label}"
    if isinstance(value, bool):
        return label if value else f"no {label}"
    if value == "built-in":
        return f"built-in {label}"
    return f"{label} {format_value(value)}"
