"""The adapter for XLand-MiniGrid's environments."""

from typing import Any, override

import numpy as np
import xminigrid
from gymnasium import spaces
from jax import Array
from xminigrid.wrappers import GymAutoResetWrapper

from purejaxdqn.envs.adapter import RawStep
from purejaxdqn.envs.gymnax.params import apply_overrides
from purejaxdqn.envs.registry import EnvParams
from purejaxdqn.envs.suite_registry import split_source
from purejaxdqn.envs.suites.base import SuiteEnv, reject_wrappers
from purejaxdqn.envs.validation import ensure


class XMiniGridEnv(SuiteEnv):
    """An XLand-MiniGrid environment. Its state is a `TimeStep`, whose discount is 0 if terminal."""

    time_limit_name = "max_steps"

    @override
    def get_action_space(self) -> spaces.Discrete:
        return spaces.Discrete(self.env.num_actions(self.params))

    @override
    def reset_suite(self, key: Array) -> tuple[Any, Any]:
        timestep = self.env.reset(self.params, key)
        return timestep.observation, timestep

    @override
    def step_suite(self, key: Array, env_state: Any, action: Array) -> RawStep:
        timestep = self.env.step(self.params, env_state, action)
        obs, terminated = timestep.observation, timestep.discount == 0
        return RawStep(obs, timestep, timestep.reward, terminated, timestep.last(), final_obs=obs)

    @override
    def render_frame(self, env_state: Any) -> np.ndarray:
        return self.env.render(self.params.replace(render_mode="rgb_array"), env_state)


def list_names() -> tuple[str, ...]:
    """Return the names that `xminigrid.make` accepts."""
    return xminigrid.registered_environments()


def make_adapter(source: Any, overrides: EnvParams) -> XMiniGridEnv:
    """Adapt a name or an (env, params) tuple, with `overrides` for the parameters' fields."""
    if isinstance(source, str):
        ensure(
            not source.startswith("XLand-"),
            f"{source} has no goal, and so no reward, without a ruleset; in Python, pass "
            "env=(env, params.replace(ruleset=...))",
        )
        source = xminigrid.make(source)
    env, params = split_source(source)
    ensure(
        params is not None,
        "its size is in its parameters, so pass the (env, params) tuple from xminigrid.make",
    )
    reject_wrappers(env, (GymAutoResetWrapper,))
    return XMiniGridEnv(env, apply_overrides(params, overrides))
