"""Select and build the environment on which `evaluate` scores a run."""

import importlib
from typing import Any

import gymnasium

from purejaxdqn.algorithms.factory import make_evaluation_env
from purejaxdqn.config.env_params import validate_env_params
from purejaxdqn.config.settings import Config
from purejaxdqn.envs.base import Env
from purejaxdqn.envs.factory import make_env
from purejaxdqn.envs.registry import ENVIRONMENTS, TIME_LIMIT, is_import_path
from purejaxdqn.errors import InputError, require_package
from purejaxdqn.policy.model import Model, disable_training_signals, record_acting_names


def make_scored_env(model: Model, eval_env: Any, env_params: Any) -> tuple[Config, Env]:
    """Return the settings of an evaluation of `model`, and its environment.

    Args:
        model: its evaluation environment is the default.
        eval_env: an id or an object to score on, or None. The run's own keeps its parameters.
        env_params: overrides of that environment's parameters, or None.

    Raises:
        InputError: if the environment is invalid or has other spaces, or if it is the run's custom
            one and `eval_env` is None.
        EnvError: if the environment raises while it is built.
    """
    config, custom = model.config, model.custom
    if isinstance(eval_env, str) and not is_import_path(eval_env):
        config, custom = config.replace(eval_env=eval_env), custom._replace(eval_env=None)
    elif eval_env is not None:
        custom = custom._replace(eval_env=eval_env)
    config = record_acting_names(config, custom, with_eval_env=True)
    inherited = config.eval_env_params if config.eval_env == model.config.eval_env else {}
    overrides = validate_env_params({} if env_params is None else env_params)
    config = config.replace(eval_env_params={**inherited, **overrides})
    if not has_same_scored_env(config, model.config):
        config = config.replace(solved_at=None)  # the run's threshold is for another environment
    try:
        return config, make_evaluation_env(disable_training_signals(config), custom, model.env)
    except InputError as error:  # name the argument of `evaluate`, and not the setting
        raise InputError(str(error).replace("`eval_env_params`", "`env_params`")) from error


def has_same_scored_env(a: Config, b: Config) -> bool:
    """Return whether `a` and `b` are scored on one environment, with the same parameters."""
    return (a.scored_env, a.scored_env_params) == (b.scored_env, b.scored_env_params)


def make_gymnasium_version(config: Config, env: Env) -> Env:
    """Return Gymnasium's version of `env`, the built-in scored environment of `config`.

    Raises:
        InputError: if there is none, or if `config` changes the environment's parameters.
    """
    name = config.scored_env
    if name not in ENVIRONMENTS:
        raise InputError(f"`gymnasium` is for built-in environments, and {name} is not one")
    if (env_id := ENVIRONMENTS[name].gymnasium_id) is None:
        raise InputError(f"Gymnasium does not have {name}")
    if config.scored_env_params:
        raise InputError(
            f"this run has `env_params`, so Gymnasium's {env_id} would differ from its environment"
        )
    if env_id.startswith("MinAtar/") and env_id not in gymnasium.registry:
        require_package("minatar", f"{env_id} in Gymnasium")
        importlib.import_module("minatar.gym").register_envs()
    return make_env(gymnasium.spec(env_id), {TIME_LIMIT: env.spec.time_limit})
