"""`evaluate`: scores on held-out episodes, which neither trained a policy nor selected it."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from purejaxdqn.algorithms.custom.components import CustomComponents
from purejaxdqn.algorithms.factory import make_configured_env
from purejaxdqn.config.fields import validate_episode_count
from purejaxdqn.config.settings import Config
from purejaxdqn.envs.base import Env
from purejaxdqn.errors import InputError
from purejaxdqn.policy.environments import (
    has_same_scored_env,
    make_gymnasium_version,
    make_scored_env,
)
from purejaxdqn.policy.loader import Policy
from purejaxdqn.policy.model import get_run_directory, get_seed_params, load_model
from purejaxdqn.policy.player import make_held_out_key
from purejaxdqn.policy.scorers import make_function_scorer, make_greedy_scorer
from purejaxdqn.storage.loading import load_run
from purejaxdqn.storage.result import Evaluation, Policies, Result, format_steps
from purejaxdqn.storage.run_directory import PathLike, RunDirectory

RUN_SETTINGS = ("env_params", "eval_epsilon", "solved_at")
FUNCTION_SETTINGS = ("seeds", "seed", "drop_obs", *RUN_SETTINGS)


def evaluate(
    subject: PathLike | Policies | Callable[..., Any],
    env: Any = None,
    *,
    eval_env: Any = None,
    episodes: int = 100,
    network: Any = None,
    best: bool = False,
    gymnasium: bool = False,
    **settings: Any,
) -> Evaluation:
    """Score a run, a policy or a function. Seed i plays the same episodes for every subject.

    Args:
        subject: a run's directory or `Result`, a `Policy`, or a function from an observation to
            an action. A function with a parameter `action_mask` receives the mask. One with
            a method `reset` plays its episodes in sequence, and is reset before each.
        env: an id or an object, as for `run`. A function requires it, and so does a run that had
            a custom environment. For a run that had no environment, it means `eval_env`.
        eval_env: an environment with the same spaces, to score a run or a policy on. The default
            is that of the run's own evaluations; if that is a custom `eval_env`, pass it again.
        episodes: the number of episodes for each seed.
        network: the run's network, if it was a custom one.
        best: whether to score each seed's weights from its highest evaluation, and not its last.
        gymnasium: whether to play Gymnasium's version of a built-in environment.
        settings: `env_params`, which overrides parameters of the scored environment; `solved_at`;
            or `eval_epsilon`, the probability of a random action, which defaults to the run's, and
            to 0 for a function. For a policy or a function, also `drop_obs`, `seed` or `seeds`;
            each of its seeds is one set of episodes.

    Returns:
        Each seed's mean return, in a form that `compare` accepts.

    Raises:
        InputError: if an argument is invalid, or a function returns an invalid or illegal action.
        EnvError: if the environment raises, or returns a non-finite value.
    """
    episode_count = validate_episode_count(episodes)
    if isinstance(subject, str | os.PathLike | Policies):
        if unknown := settings.keys() - RUN_SETTINGS:
            raise InputError(f"evaluate does not take {min(unknown)}: a run has its own settings")
        if env is not None and eval_env is None and not _read_config(subject).has_env:
            env, eval_env = None, env  # a run on a dataset alone has no `env` to pass again
        custom = CustomComponents(env, network)
        return _evaluate_run(subject, custom, eval_env, settings, best, episode_count, gymnasium)
    if unknown := settings.keys() - FUNCTION_SETTINGS:
        raise InputError(
            f"evaluate does not take {min(unknown)}: it takes {', '.join(FUNCTION_SETTINGS)}"
        )
    if not callable(subject):
        raise InputError(f"evaluate takes a run, a policy or a function, not {subject!r}")
    if network is not None or best:
        raise InputError("`network` and `best` apply to a run, and not to a policy or a function")
    if isinstance(subject, Policy) and env is None:
        config, scored_env = make_scored_env(
            subject.model, eval_env, settings.pop("env_params", None)
        )
        if "drop_obs" in settings:
            raise InputError("a policy has its own `drop_obs`, unless you pass `env`")
        config = config.replace(**settings)
    elif eval_env is not None:
        raise InputError("`eval_env` is for a run, or for a policy without `env`; pass only `env`")
    else:
        config, scored_env = _make_function_env(subject, env, settings)
    return _evaluate_function(subject, config, scored_env, episode_count, gymnasium)


def _read_config(run: PathLike | Policies) -> Config:
    return run.config if isinstance(run, Policies) else RunDirectory(run).read_record().config


def _evaluate_run(
    run: PathLike | Policies,
    custom: CustomComponents,
    eval_env: Any,
    settings: dict[str, Any],
    use_best: bool,
    episode_count: int,
    use_gymnasium: bool,
) -> Evaluation:
    if not isinstance(run, Policies):
        # The lowest return in metrics.csv widens the interval, but the file is optional here.
        with contextlib.suppress(InputError):
            run = load_run(run)
    policies, model = load_model(run, custom, use_best)
    config, env = make_scored_env(model, eval_env, settings.pop("env_params", None))
    config = config.replace(**settings)
    env = make_gymnasium_version(config, env) if use_gymnasium else env
    env.lifecycle.check_for_training()
    env.lifecycle.enable_concurrency(config.num_envs)
    compute_mean_return = make_greedy_scorer(
        model.q_function, env, episode_count, config.eval_epsilon
    )
    returns = np.full(config.seeds, np.nan, np.float32)
    with env.lifecycle.reraise_env_errors(), contextlib.closing(env.lifecycle):
        for seed in np.flatnonzero(~policies.diverged).tolist():
            params = get_seed_params(model, policies, seed)
            returns[seed] = compute_mean_return(params, make_held_out_key(config.seed, seed))

    name = None
    if directory := get_run_directory(run):
        name = os.path.basename(os.path.realpath(os.path.expanduser(directory)))
    if use_best:
        name = f"{name or 'run'} at its best"
    elif not policies.is_finished:
        name = f"{name} at {format_steps(policies.seed_steps)}"
    min_return = None
    if isinstance(run, Policies) and has_same_scored_env(config, model.config):
        min_return = run.scale.lowest
    return Evaluation(
        config=config,
        eval_return=returns,
        name=name,
        episodes=episode_count,
        was_trained=True,
        best_seed=policies.best_seed,
        min_training_return=np.nan if min_return is None else min_return,
        seed_steps=policies.seed_steps,
        env_steps=run.env_steps if isinstance(run, Result) else int(policies.seed_steps.max()),
        is_finished=policies.is_finished,
    )


def _make_function_env(function: Any, source: Any, settings: dict[str, Any]) -> tuple[Config, Env]:
    """Return the settings of an evaluation on the environment `source`, and that environment."""
    if source is None:
        raise InputError("a function needs an environment to be scored in: pass `env`")
    config, merges_frames = Config(), True
    if isinstance(function, Policy):
        config = config.replace(
            drop_obs=function.config.drop_obs, eval_epsilon=function.config.eval_epsilon
        )
        if function.model.env.spec.stacks_frames:  # Atari, whose emulator does the stacking
            config = config.replace(frame_stack=function.config.frame_stack)
        merges_frames = function.model.env.spec.merges_frames
    if isinstance(source, str):
        config, source = config.replace(env=source), None
    config = config.replace(**settings)
    custom = CustomComponents(source).allow_import(config)
    config = custom.record_names(config)
    return config, make_configured_env(config, custom, merges_frames)


def _evaluate_function(
    function: Any, config: Config, env: Env, episode_count: int, use_gymnasium: bool
) -> Evaluation:
    env = make_gymnasium_version(config, env) if use_gymnasium else env
    env.lifecycle.check_for_training()
    compute_mean_return = make_function_scorer(function, env, episode_count, config.eval_epsilon)
    with env.lifecycle.reraise_env_errors(), contextlib.closing(env.lifecycle):
        keys = (make_held_out_key(config.seed, seed) for seed in range(config.seeds))
        returns = np.array([compute_mean_return(key) for key in keys], np.float32)
    name = getattr(function, "__name__", "function")
    if isinstance(function, Policy):
        name = "policy" if function.seed is None else f"seed {function.seed}"
    return Evaluation(
        config=config,
        eval_return=returns,
        name=name.replace("<lambda>", "function"),
        episodes=episode_count,
        was_trained=False,
        best_seed=None,
    )
