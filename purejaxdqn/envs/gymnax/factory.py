"""Validate a custom gymnax environment before training is compiled, and build its adapter.

Each check raises `AssertionError`, which `validating` converts to `InputError`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxdqn.envs.actions import MASK_KEY
from purejaxdqn.envs.base import Episode, Transition
from purejaxdqn.envs.gymnax.adapter import is_scalar_integer
from purejaxdqn.envs.gymnax.custom import AutoResetEnv, CustomEnv
from purejaxdqn.envs.gymnax.dynamics import AutoResetDynamics, Dynamics, is_overridden
from purejaxdqn.envs.gymnax.params import apply_overrides
from purejaxdqn.envs.gymnax.time_limit import TimeLimitProbe
from purejaxdqn.envs.gymnax.trials import run_trials
from purejaxdqn.envs.registry import EnvParams
from purejaxdqn.envs.spaces import MAX_ONE_HOT_SIZE, is_box, is_discrete
from purejaxdqn.envs.validation import (
    describe_shapes,
    ensure,
    ensure_same_shapes,
    report_invalid_component,
)
from purejaxdqn.envs.values import make_out_of_space_error, play_randomly
from purejaxdqn.errors import MAX_COUNT

RANDOM_STEPS_PER_TRIAL = 200


def is_gymnax_source(source: Any) -> bool:
    """Return whether `source` is a gymnax environment, or a tuple such as `gymnax.make` returns."""
    return hasattr(source, "default_params") or type(source) is tuple


def make_custom_env(source: Any, overrides: EnvParams) -> CustomEnv:
    """Build the adapter for a custom gymnax environment.

    Args:
        source: an environment, or a tuple of an environment and its parameters.
        overrides: new values for the fields of the parameters.

    Raises:
        InputError: if `overrides` is invalid, or the environment violates gymnax's interface.
    """
    with report_invalid_component("env"):
        env, params = _unpack_source(source, overrides)
        resets_itself = is_overridden(env, "reset") or is_overridden(env, "step")
        dynamics = AutoResetDynamics(env, params) if resets_itself else Dynamics(env, params)
        first_obs, _ = jax.eval_shape(dynamics.reset, jax.random.key(0))
        if is_scalar_integer(first_obs):
            _check_state_index_space(dynamics)
        jax.eval_shape(lambda key: _check_step_shapes(dynamics, key), jax.random.key(0))

        adapter_type = AutoResetEnv if resets_itself else CustomEnv
        adapter = adapter_type(dynamics, TimeLimitProbe(dynamics))
        step_shapes = _trace_env_step(dynamics)
        _check_masks(adapter, info=step_shapes[-1])
        if adapter.spec.checks_space:
            _check_categories(adapter)
        if resets_itself:
            _check_final_observation(dynamics)
            if len(step_shapes) != 6:
                _check_truncation_is_detectable(adapter)
    return adapter


def _unpack_source(source: Any, overrides: EnvParams) -> tuple[Any, Any]:
    """Return the environment, and its parameters with `overrides`."""
    has_params = type(source) is tuple
    env, params = source if has_params else (source, None)
    ensure(not isinstance(env, type), "give an instance, not the class")
    ensure(hasattr(env, "default_params"), "it has no default_params: is it from gymnax?")
    params = apply_overrides(env.default_params if params is None else params, overrides)
    limit = getattr(params, "max_steps_in_episode", None)
    ensure(
        limit is not None and 1 <= limit <= MAX_COUNT and limit == int(limit),
        f"max_steps_in_episode in its parameters must be an integer from 1 to {MAX_COUNT:,}, so "
        f"that an evaluation ends, not {limit}",
    )
    ensure(
        has_params or params.max_steps_in_episode > 1,
        "every episode would last one step, gymnax's default; set max_steps_in_episode in "
        "default_params or, if one step is intended, pass an (env, params) tuple",
    )
    return env, params


def _trace_env_step(dynamics: Dynamics) -> tuple[Any, ...]:
    """Return the shapes of the environment's own step result. Of `info`, only the mask is kept."""

    def call_step(key: Array) -> tuple[Any, ...]:
        _, state = dynamics.reset(key)
        *values, info = dynamics.call_step(key, state, jnp.int32(0), dynamics.params)
        return *values, {MASK_KEY: info.get(MASK_KEY) if isinstance(info, dict) else None}

    return jax.eval_shape(call_step, jax.random.key(0))


def _check_state_index_space(dynamics: Dynamics) -> None:
    is_declared = is_overridden(dynamics.env, "observation_space")
    space: Any = dynamics.env.observation_space(dynamics.params) if is_declared else None
    if is_box(space) and jnp.size(space.low) == jnp.size(space.high) == 1:
        is_valid = space.low >= 0 and space.high < MAX_ONE_HOT_SIZE
    else:
        is_valid = is_discrete(space) and 1 <= int(space.n) <= MAX_ONE_HOT_SIZE
    ensure(
        is_valid,
        "a scalar integer observation is a state index, which counts from 0: its "
        f"observation_space must be Discrete(n) with n up to {MAX_ONE_HOT_SIZE:,}, not {space}; "
        "for a numeric observation, return a float",
    )


def _check_step_shapes(dynamics: Dynamics, key: Array) -> None:
    first_obs, first_state = dynamics.reset(key)
    step = dynamics.step(key, first_state, jnp.int32(0), dynamics.params)
    ensure(bool(dynamics.observations.by_path), "its observation is empty")
    ensure_same_shapes("observation", after_reset=first_obs, after_step=step.final_obs)
    ensure_same_shapes("state", after_reset=first_state, after_step=step.env_state)
    for name, value in (("the reward", step.reward), ("terminated", step.terminated)):
        ensure(jnp.ndim(value) == 0, f"{name} must be a scalar, not {describe_shapes(value)}")


def _check_masks(env: CustomEnv, info: dict[str, Any]) -> None:
    """Check that every state has a mask if any does, and that an episode starts with an action."""
    is_in_info = info[MASK_KEY] is not None
    ensure(
        env.spec.has_masks or not is_in_info,
        f'gymnax\'s reset returns no info, so info["{MASK_KEY}"] cannot cover the first step of '
        "an episode; give it a method action_masks(state, params)",
    )
    if isinstance(env, AutoResetEnv) and hasattr(env.unwrapped, "action_masks"):
        ensure(
            is_in_info,
            "its step resets the environment, which hides the last state from action_masks; "
            f'also return that state\'s mask as info["{MASK_KEY}"]',
        )
    if env.spec.has_masks:
        has_no_action = run_trials(lambda key: ~jnp.asarray(env.reset(key).mask).any())
        ensure(not has_no_action.is_confirmed, "an episode began with no legal action")


def _check_categories(env: CustomEnv) -> None:
    """Check that a random policy observes only declared categories. Training checks this too."""

    def is_out_of_space(episode: Episode, transition: Transition) -> Any:
        return env.spec.update_out_of_space(jnp.bool_(False), transition)

    def run_trial(key: Array) -> Array:
        step_keys = jax.random.split(key, RANDOM_STEPS_PER_TRIAL)
        return play_randomly(env, key, step_keys, record=is_out_of_space).any()

    if run_trials(run_trial).is_confirmed:
        raise make_out_of_space_error(env.spec)


def _check_final_observation(dynamics: Dynamics) -> None:
    """Check that a wrapper transforms the final observation as it does the observation."""

    def is_inconsistent(key: Array) -> Array:
        reset_key, action_key, step_key = jax.random.split(key, 3)
        action = dynamics.actions.sample_index(action_key)
        _, state = dynamics.reset(reset_key)
        step = dynamics.step(step_key, state, action, dynamics.params)
        is_close = jax.tree.leaves(jax.tree.map(jnp.allclose, step.obs, step.final_obs))
        return ~(step.done | jnp.array(is_close).all())

    ensure(
        not run_trials(is_inconsistent).is_confirmed,
        'its step changes the observation, so it must change info["final_observation"] in the '
        "same way",
    )


def _check_truncation_is_detectable(env: CustomEnv) -> None:
    """Check that the single `done` flag of `step` responds to the time limit."""
    ensure(
        env.spec.time_limit == 1 or env.probe.is_set_by_limit(lambda step: step.done),
        "its step returns a single `done` flag, which max_steps_in_episode does not affect, so "
        "truncation cannot be distinguished from termination; return (obs, state, reward, "
        'terminated, truncated, info) with info["final_observation"]',
    )
