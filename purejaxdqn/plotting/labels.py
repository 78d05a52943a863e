"""Text that a plot shares with the printed results. This module does not import Matplotlib."""

import os

from purejaxdqn.config.formatting import escape_unprintable, format_env_params
from purejaxdqn.config.settings import Config
from purejaxdqn.envs.registry import get_display_name


def describe_training_source(config: Config) -> str:
    """Name the environment of `config` or, if it has none, its dataset without the directory."""
    return get_display_name(config.env if config.has_env else os.path.basename(config.dataset))


def describe_scored_env(config: Config) -> str:
    """Name the environment of the scores of `config`, with its parameters unless training's."""
    name = escape_unprintable(get_display_name(config.scored_env))
    if config.has_eval_env and config.scored_env_params:
        return f"{name} ({format_env_params(config.scored_env_params)})"
    return name
