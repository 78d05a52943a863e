"""One calling convention for the reset and step of every style of custom gymnax environment."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, override

import jax
import jax.numpy as jnp
from gymnax.environments.environment import Environment
from jax import Array

from purejaxdqn.envs.actions import MASK_KEY, ActionSpace
from purejaxdqn.envs.adapter import RawStep
from purejaxdqn.envs.gymnax.adapter import describe_observations
from purejaxdqn.envs.observations import ObservationSpace


@dataclasses.dataclass(frozen=True, eq=False)
class Dynamics:
    """A custom environment with its parameters, called through `reset_env` and `step_env`."""

    env: Any
    params: Any

    @functools.cached_property
    def actions(self) -> ActionSpace:
        """The action space."""
        return ActionSpace.from_space(self.env.action_space(self.params))

    @functools.cached_property
    def observations(self) -> ObservationSpace:
        """The observation space."""
        example, _ = jax.eval_shape(self.reset, jax.random.key(0))
        return describe_observations(self.env, self.params, example)

    @property
    def declared_time_limit(self) -> int:
        """The time limit in `params`."""
        return int(self.params.max_steps_in_episode)

    def reset(self, key: Array) -> tuple[Any, Any]:
        """Return the first observation and state of an episode, sampled with `key`."""
        return self.env.reset_env(key, self.params)

    def call_step(self, key: Array, env_state: Any, action: Array, params: Any) -> tuple[Any, ...]:
        """Return the environment's own result for the arguments of `step`. `info` is last."""
        return self.env.step_env(key, env_state, self._to_env_action(action), params)

    def step(self, key: Array, env_state: Any, action: Array, params: Any) -> RawStep:
        """Take a step from `env_state` with the action index `action`, under `params`.

        A single `done` flag is reported as `terminated`, even if the time limit caused it.
        """
        obs, next_state, reward, done, info = self.call_step(key, env_state, action, params)
        truncated = False  # `Adapter.step` enforces the limit in any case
        if hasattr(next_state, "time") or is_overridden(self.env, "is_truncated"):
            truncated = self.env.is_truncated(next_state, params)
        flags = jnp.bool_(done), jnp.bool_(truncated)
        return RawStep(obs, next_state, reward, *flags, final_obs=obs, info=info or {})

    def get_mask(self, obs: Any, env_state: Any) -> Array | None:
        """Return the legal actions, from `action_masks(env_state, params)` or else from `obs`."""
        if not hasattr(self.env, "action_masks"):
            return self._convert_mask(obs.get(MASK_KEY)) if isinstance(obs, Mapping) else None
        if not hasattr(type(self.env), "action_masks"):
            # A wrapper forwards the call, but not the inner state that it nests in its state.
            while hasattr(env_state, "env_state"):
                env_state = env_state.env_state
        return self._convert_mask(self.env.action_masks(env_state, self.params))

    def _convert_mask(self, mask: Any) -> Array | None:
        return None if mask is None else self.actions.to_boolean_mask(mask, xp=jnp)

    def _to_env_action(self, index: Array) -> Any:
        if self.actions.is_index_space:
            return index
        action = jnp.asarray(self.actions.table, jnp.int32)[index]
        return tuple(action) if self.actions.is_tuple else action


class AutoResetDynamics(Dynamics):
    """An environment that overrides `reset` or `step`, as a wrapper does.

    Calling `step_env` would bypass the override. `step` resets the environment at the end of an
    episode, and preserves the wrapper's state.
    """

    @override
    def reset(self, key: Array) -> tuple[Any, Any]:
        return self.env.reset(key, self.params)

    @override
    def call_step(self, key: Array, env_state: Any, action: Array, params: Any) -> tuple[Any, ...]:
        return self.env.step(key, env_state, self._to_env_action(action), params)

    @override
    def step(self, key: Array, env_state: Any, action: Array, params: Any) -> RawStep:
        obs, next_state, reward, *done_flags, info = self.call_step(key, env_state, action, params)
        has_mask_method = hasattr(self.env, "action_masks")
        final_mask = self._convert_mask(info.get(MASK_KEY)) if has_mask_method else None
        if len(done_flags) == 2:
            terminated, truncated = done_flags
            final_obs = info["final_observation"]
        else:  # the API of gymnax before 1.1
            (terminated,) = done_flags
            truncated, final_obs = False, obs
        return RawStep(
            obs=obs,
            env_state=next_state,
            reward=reward,
            terminated=jnp.bool_(terminated),
            truncated=jnp.bool_(truncated),
            final_obs=final_obs,
            final_mask=final_mask,
            info=info or {},
        )


def is_overridden(env: Any, name: str) -> bool:
    """Return whether the method `name` of `env` is other than gymnax's `Environment`'s."""
    return getattr(type(env), name, None) is not getattr(Environment, name)
