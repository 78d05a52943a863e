"""The adapter for Jumanji's environments."""

import copy
from typing import Any, override

import jax
import jax.numpy as jnp
import jumanji
import numpy as np
from gymnasium import spaces
from jax import Array
from jumanji import specs, wrappers

from purejaxdqn.envs.actions import MASK_KEY
from purejaxdqn.envs.adapter import RawStep
from purejaxdqn.envs.registry import EnvParams
from purejaxdqn.envs.suites.arguments import convert_arguments, reject_arguments
from purejaxdqn.envs.suites.base import SuiteEnv, reject_wrappers
from purejaxdqn.envs.validation import ensure

UNSUPPORTED_WRAPPERS = (
    wrappers.AutoResetWrapper,
    wrappers.VmapWrapper,
    wrappers.VmapAutoResetWrapper,
)


class JumanjiEnv(SuiteEnv):
    """A Jumanji environment. An observation becomes a dict of its fields.

    Most of them report the time limit as a termination. That is right if the observation has the
    step count (Pardo et al., 2018). Otherwise the step is repeated with a later limit, and only an
    end that remains is a termination.
    """

    time_limit_name = "time_limit"

    @override
    def get_action_space(self) -> spaces.Space:
        spec = self.env.action_spec
        ensure(
            isinstance(spec, specs.DiscreteArray | specs.MultiDiscreteArray),
            "its action_spec must be a DiscreteArray or a MultiDiscreteArray, because DQN "
            f"maximises over all actions, not {type(spec).__name__}",
        )
        counts = np.asarray(spec.num_values)
        return spaces.MultiDiscrete(counts) if counts.ndim else spaces.Discrete(int(counts))

    @override
    def get_mask(self, obs: Any, env_state: Any) -> Array | None:
        if not isinstance(obs, dict) or MASK_KEY not in obs:
            return None
        return self.spec.actions.to_boolean_mask(obs[MASK_KEY], xp=jnp)

    @override
    def reset_suite(self, key: Array) -> tuple[Any, Any]:
        state, timestep = self.env.reset(key)
        return _convert_fields(timestep.observation), state

    @override
    def step_suite(self, key: Array, env_state: Any, action: Array) -> RawStep:
        env_action = jnp.asarray(self.spec.actions.table, self.env.action_spec.dtype)[action]
        state, timestep = self.env.step(env_state, env_action)
        obs, terminated = _convert_fields(timestep.observation), _is_terminal(timestep)
        if self.suite_time_limit and not (isinstance(obs, dict) and "step_count" in obs):
            terminated &= _is_terminal(_extend_time_limit(self.env).step(env_state, env_action)[1])
        info = timestep.extras or {}
        return RawStep(obs, state, timestep.reward, terminated, timestep.last(), obs, info=info)


def list_names() -> set[str]:
    """Return the names that `jumanji.make` accepts."""
    return jumanji.registered_environments()


def make_adapter(source: Any, overrides: EnvParams) -> JumanjiEnv:
    """Adapt an environment, or the one named `source` with `overrides` for its constructor."""
    env = jumanji.make(source) if isinstance(source, str) else source
    if isinstance(source, str) and overrides:
        env = jumanji.make(source, **convert_arguments(type(env), overrides))
    else:
        reject_arguments(env, overrides)
    reject_wrappers(env, UNSUPPORTED_WRAPPERS)
    adapter = JumanjiEnv(env)
    adapter.get_action_space()  # no wrapper remedies continuous actions, so report those first
    _, timestep = jax.eval_shape(env.reset, jax.random.key(0))
    ensure(
        not timestep.reward.shape,
        f"{type(env).__name__} has a reward for each of {timestep.reward.size} agents, and DQN "
        "maximises the return of a single agent; pass jumanji.wrappers.MultiToSingleWrapper(env)",
    )
    return adapter


def _extend_time_limit(env: Any) -> Any:
    """Return a copy of `env`, and of each environment that it wraps, with a later time limit."""
    extended = copy.copy(env)
    for name, value in vars(env).items():
        if name == "time_limit":
            extended.time_limit = value + 1
        elif isinstance(value, jumanji.Environment):
            setattr(extended, name, _extend_time_limit(value))
    return extended


def _is_terminal(timestep: Any) -> Array:
    return timestep.last() & jnp.all(timestep.discount == 0)


def _convert_fields(obs: Any) -> Any:
    """Return `obs` with each named tuple replaced by a dict."""
    if hasattr(obs, "_fields"):
        return {name: _convert_fields(value) for name, value in obs._asdict().items()}
    return obs
