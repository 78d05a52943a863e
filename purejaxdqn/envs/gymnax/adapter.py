"""The adapter for the built-in gymnax environments."""

import contextlib
import dataclasses
import pkgutil
from typing import Any, override

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces
from jax import Array

from purejaxdqn.envs.actions import ActionSpace
from purejaxdqn.envs.adapter import Adapter, RawStep
from purejaxdqn.envs.base import EnvSpec
from purejaxdqn.envs.gymnax.params import CONSTRAINTS, apply_overrides, convert_value
from purejaxdqn.envs.observations import ObservationSpace
from purejaxdqn.envs.registry import ENVIRONMENTS, EnvParams
from purejaxdqn.envs.spaces import infer_observation_space, is_box


@dataclasses.dataclass(frozen=True, eq=False)
class GymnaxEnv(Adapter):
    """A gymnax environment that reports termination and truncation separately."""

    env: Any
    params: Any
    is_binary: bool = False  # whether every observation holds only 0 and 1

    @property
    @override
    def unwrapped(self) -> Any:
        return self.env

    @override
    def make_spec(self) -> EnvSpec:
        example, _ = jax.eval_shape(self.reset_raw, jax.random.key(0))
        return EnvSpec(
            observations=describe_observations(self.env, self.params, example, self.is_binary),
            actions=ActionSpace.from_space(self.env.action_space(self.params)),
            time_limit=int(self.params.max_steps_in_episode),
            trace_step=self.trace_step,
        )

    @override
    def reset_raw(self, key: Array) -> tuple[Any, Any]:
        return self.env.reset_env(key, self.params)

    @override
    def step_raw(
        self, key: Array, env_state: Any, action: Array, is_active: Array | bool
    ) -> RawStep:
        # Not `env.step`: it also samples a reset at every step, which costs more than the dynamics.
        obs, state, reward, terminated, info = self.env.step_env(
            key, env_state, action, self.params
        )
        truncated = self.env.is_truncated(state, self.params)
        return RawStep(obs, state, reward, terminated, truncated, final_obs=obs, info=info)


def make_builtin_env(env_id: str, overrides: EnvParams) -> GymnaxEnv:
    """Build the environment `ENVIRONMENTS[env_id]`.

    Args:
        env_id: a key of `ENVIRONMENTS`.
        overrides: values for its constructor's arguments and for the fields of its parameters.

    Raises:
        InputError: if a name or a value in `overrides` is invalid.
    """
    entry = ENVIRONMENTS[env_id]
    arguments = {
        name: convert_value(name, value, entry.constructor_types[name], CONSTRAINTS)
        for name, value in overrides.items()
        if name in entry.constructor_types
    }
    env = pkgutil.resolve_name(entry.entry_point)(**arguments)
    field_overrides = {name: value for name, value in overrides.items() if name not in arguments}
    params = apply_overrides(env.default_params, field_overrides, entry)
    return GymnaxEnv(env, params, entry.is_binary)


def describe_observations(
    env: Any, params: Any, example: Any, is_binary: bool = False
) -> ObservationSpace:
    """Return the observation space of a gymnax `env` under `params`.

    `example` and `is_binary` are as for `infer_observation_space`. A scalar integer observation is
    a state index, even if the declared space is a `Box`.
    """
    space: Any = None
    if any(jnp.issubdtype(leaf.dtype, jnp.integer) for leaf in jax.tree.leaves(example)):
        with contextlib.suppress(NotImplementedError):
            space = env.observation_space(params)
    if is_scalar_integer(example) and is_box(space):
        space = spaces.Discrete(int(np.max(space.high)) + 1)
    return infer_observation_space(example, space, is_binary)


def is_scalar_integer(obs: Any) -> bool:
    """Return whether `obs`, an observation or its shapes, is a single integer."""
    return getattr(obs, "shape", None) == () and jnp.issubdtype(obs.dtype, jnp.integer)
