"""Validate a Gymnasium environment on a few real steps, and build its adapter.

Each check raises `AssertionError`, which `validating` converts to `InputError`.
"""

import time
from typing import Any

import gymnasium
import numpy as np

from purejaxdqn.envs.actions import ActionSpace, check_boolean_mask
from purejaxdqn.envs.gymnasium.adapter import GymnasiumEnv
from purejaxdqn.envs.gymnasium.attributes import find_generators
from purejaxdqn.envs.gymnasium.dropped_keys import drop_keys, find_mission_keys
from purejaxdqn.envs.gymnasium.errors import wrap_env_errors
from purejaxdqn.envs.gymnasium.instance import Instance, InstanceConfig, detect_mask_source
from purejaxdqn.envs.gymnasium.lifecycle import MAX_PARALLEL_EPISODES, EnvTraits
from purejaxdqn.envs.gymnasium.loader import InstanceFactory, list_layers
from purejaxdqn.envs.gymnasium.trials import TRIAL_STEPS, select_legal_action, sum_trial
from purejaxdqn.envs.observations import ObservationSpace, format_path, get_leaf
from purejaxdqn.envs.registry import TIME_LIMIT, EnvParams
from purejaxdqn.envs.spaces import convert_observation_space
from purejaxdqn.envs.suite_registry import find_suite
from purejaxdqn.envs.validation import ensure, report_invalid_component
from purejaxdqn.errors import MAX_COUNT

DEFAULT_TIME_LIMIT = 10_000  # so that every evaluation ends
# The setting that replaces each wrapper. A wrapper's running statistics would be missing from
# evaluations, checkpoints and the stored policy.
NORMALIZING_WRAPPERS = {
    gymnasium.wrappers.NormalizeObservation: "normalize_obs",
    gymnasium.wrappers.NormalizeReward: "normalize_reward",
}


def make_gymnasium_env(
    source: Any, params: EnvParams, renders: bool = False, dropped_keys: tuple[str, ...] = ()
) -> GymnasiumEnv:
    """Build the adapter for a Gymnasium environment.

    Args:
        source, params, renders: as for `InstanceFactory`.
        dropped_keys: the top-level keys of a dict observation that the agent does not receive.

    Raises:
        InputError: if `params` or `dropped_keys` is invalid, or the environment violates
            Gymnasium's interface.
        EnvError: if the environment raises.
    """
    factory = InstanceFactory(source, params, renders)
    with report_invalid_component("env"):
        env = factory.make_instance()
        _check_attributes_and_wrappers(env)
        time_limit = _get_time_limit(env, factory.time_limit)
        mission_keys = find_mission_keys(env.observation_space)
        space = drop_keys(env.observation_space, (*dropped_keys, *mission_keys))
        observations = convert_observation_space(space)
        ensure(bool(observations.by_path), "its observation_space is empty")
        actions = ActionSpace.from_space(env.action_space)
        config = InstanceConfig(
            observations,
            actions,
            time_limit or DEFAULT_TIME_LIMIT,
            warns_at_limit=time_limit is None,
        )
        instance = _check_first_reset(env, config)
        _check_first_step(instance)
        config = instance.config

        second_env = factory.make_instance()
        ensure(second_env is not env, "it must return a new environment at each call")
        start_time = time.perf_counter()
        sums, _, repeated_sums = (sum_trial(instance, seed) for seed in (0, 1, 0))
        step_seconds = (time.perf_counter() - start_time) / (3 * TRIAL_STEPS)
        is_reproducible = sums == repeated_sums == sum_trial(Instance(second_env, config), 0)
        if not is_reproducible:
            config = config._replace(shared_generators=_find_shared_generators(env, second_env))
        with wrap_env_errors("in close()"):
            env.close()
            second_env.close()

    modules = _list_defining_modules(env)
    # A custom class may carry state between episodes that is invisible in a short trial.
    is_from_gymnasium = all(module.partition(".")[0] == "gymnasium" for module in modules)
    traits = EnvTraits(
        step_seconds=step_seconds,
        max_parallel_episodes=MAX_PARALLEL_EPISODES if is_reproducible and is_from_gymnasium else 1,
        trial_sums=sums if is_reproducible else (),
        classes=tuple(map(type, list_layers(env))),
        modules=modules,
        notices=tuple(
            f"obs.{key} is text, so the agent does not receive it, and cannot learn a task that "
            "depends on it."
            for key in mission_keys
            if key not in dropped_keys
        ),
    )
    return GymnasiumEnv(factory, config, traits)


def _check_attributes_and_wrappers(env: Any) -> None:
    ensure(
        not (find_suite(env) or hasattr(env, "default_params")),
        f"it returned {type(env).__name__}, a JAX environment; pass that object, not a function",
    )
    for name in ("reset", "step", "close", "observation_space", "action_space"):
        ensure(hasattr(env, name), f"it returned {type(env).__name__}, which has no {name}")
    for layer in list_layers(env):
        setting = NORMALIZING_WRAPPERS.get(type(layer))
        ensure(
            setting is None,
            f"the statistics of {type(layer).__name__} would not be stored with the policy; remove "
            f"that wrapper, and set `{setting}`",
        )


def _get_time_limit(env: Any, requested_limit: int | None) -> int | None:
    """Return the limit to enforce, or None if neither `env` nor the user sets one."""
    declared_limit = getattr(getattr(env, "spec", None), "max_episode_steps", None)
    has_wrapper = any(isinstance(x, gymnasium.wrappers.TimeLimit) for x in list_layers(env))
    if requested_limit is None:
        if declared_limit:
            return declared_limit
        return MAX_COUNT if has_wrapper else None  # the wrapper enforces its undeclared limit
    if declared_limit:
        ensure(
            requested_limit <= declared_limit,
            f"its TimeLimit wrapper truncates at {declared_limit:,} steps, before {TIME_LIMIT} "
            f"{requested_limit:,} is reached; increase the wrapper's limit",
        )
    else:
        ensure(not has_wrapper, f"it has a TimeLimit wrapper; change that, and not {TIME_LIMIT}")
    return requested_limit


def _check_first_reset(env: Any, config: InstanceConfig) -> Instance:
    """Check the result of `reset`, and return an instance whose config has the mask source."""
    with wrap_env_errors("in reset(seed=0)"):
        result = env.reset(seed=0)
    ensure(
        isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict),
        "reset must return (observation, info), where info is a dict",
    )
    obs, info = result
    _check_observation_shapes(obs, config.observations)
    instance = Instance(env, config._replace(mask_source=detect_mask_source(env, obs, info)))
    with wrap_env_errors("in reset(seed=0)"):
        instance.obs = obs
        if instance.config.mask_source:
            check_boolean_mask(instance.get_raw_mask(info))
        instance.reset(0)
    return instance


def _check_first_step(instance: Instance) -> None:
    with wrap_env_errors("at its first step"):
        action = instance.config.actions.to_env_action(select_legal_action(instance, 0))
        result = instance.env.step(action)
    ensure(
        isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], dict),
        "step must return (observation, reward, terminated, truncated, info), where info is a dict",
    )
    _check_observation_shapes(result[0], instance.config.observations)
    for name, value in zip(("the reward", "terminated", "truncated"), result[1:4], strict=True):
        ensure(
            np.ndim(value) == 0 and np.asarray(value).dtype.kind in "biuf",
            f"{name} must be a scalar, not {value!r}",
        )


def _check_observation_shapes(obs: Any, observations: ObservationSpace) -> None:
    for path, leaf_spec in observations.by_path.items():
        name = format_path(path)
        try:
            shape = np.shape(get_leaf(obs, path))
        except LookupError, TypeError:
            message = f"it returned no {name}, which its observation_space declares"
            raise AssertionError(message) from None
        ensure(
            shape == leaf_spec.shape,
            f"{name} has shape {shape}, but its observation_space declares {leaf_spec.shape}",
        )


def _find_shared_generators(first_env: Any, second_env: Any) -> dict[int, Any]:
    generators = find_generators(first_env)
    return {key: generators[key] for key in generators.keys() & find_generators(second_env).keys()}


def _list_defining_modules(env: Any) -> tuple[str, ...]:
    """Return the modules of the classes of `env` and its wrappers, and of their `Env` bases."""
    modules = {
        base.__module__
        for layer in list_layers(env)
        for base in type(layer).__mro__
        if base is type(layer) or issubclass(base, gymnasium.Env)
    }
    return tuple(modules)
