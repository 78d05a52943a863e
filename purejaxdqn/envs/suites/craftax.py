"""The adapter for Craftax and Craftax-Classic."""

from typing import Any, override

from craftax.craftax_env import make_craftax_env_from_name
from craftax.environment_base.environment_bases import EnvironmentAutoReset, EnvironmentNoAutoReset
from jax import Array

from purejaxdqn.envs.adapter import RawStep
from purejaxdqn.envs.gymnax.params import apply_overrides
from purejaxdqn.envs.registry import EnvParams
from purejaxdqn.envs.suite_registry import split_source
from purejaxdqn.envs.suites.base import SuiteEnv
from purejaxdqn.envs.validation import ensure


class CraftaxEnv(SuiteEnv):
    """A Craftax environment. It is called through `step_env`, which never resets."""

    time_limit_name = "max_timesteps"

    @override
    def get_action_space(self) -> Any:
        return self.env.action_space(self.params)

    @override
    def reset_suite(self, key: Array) -> tuple[Any, Any]:
        return self.env.reset_env(key, self.params)

    @override
    def step_suite(self, key: Array, env_state: Any, action: Array) -> RawStep:
        obs, state, reward, done, info = self.env.step_env(key, env_state, action, self.params)
        # `done` includes the time limit. An end that depends on the limit is a truncation.
        extended_params = self.params.replace(max_timesteps=self.params.max_timesteps + 1)
        is_at_limit = state.timestep >= self.params.max_timesteps
        terminated = done & (~is_at_limit | self.env.is_terminal(state, extended_params))
        return RawStep(obs, state, reward, terminated, done, final_obs=obs, info=info)


def list_names() -> list[str]:
    """Return the names that `make_craftax_env_from_name` accepts. Craftax has no registry."""
    games = "Craftax", "Craftax-Classic"
    return [f"{game}-{view}-v1" for game in games for view in ("Symbolic", "Pixels")]


def make_adapter(source: Any, overrides: EnvParams) -> CraftaxEnv:
    """Adapt a name, an environment or an (env, params) tuple, with `overrides` for `EnvParams`."""
    if isinstance(source, str):
        source = make_craftax_env_from_name(source, auto_reset=False)
    env, params = split_source(source)
    for name in ("reset", "step"):
        inherited = getattr(EnvironmentAutoReset, name), getattr(EnvironmentNoAutoReset, name)
        ensure(
            getattr(type(env), name) in inherited,
            f"{type(env).__name__} overrides {name}, which is not called; override {name}_env",
        )
    params = env.default_params if params is None else params
    return CraftaxEnv(env, apply_overrides(params, overrides))
