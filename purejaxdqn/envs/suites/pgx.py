"""The adapter for Pgx's single-player games."""

from typing import Any, override

import jax
import pgx
from gymnasium import spaces
from jax import Array

from purejaxdqn.envs.adapter import RawStep
from purejaxdqn.envs.registry import EnvParams
from purejaxdqn.envs.suites.arguments import convert_arguments, reject_arguments
from purejaxdqn.envs.suites.base import SuiteEnv
from purejaxdqn.envs.validation import ensure


class PgxEnv(SuiteEnv):
    """A Pgx game. Its state holds the observation, the mask and both flags."""

    @override
    def get_action_space(self) -> spaces.Discrete:
        _, state = jax.eval_shape(self.reset_raw, jax.random.key(0))
        return spaces.Discrete(state.legal_action_mask.size)

    @override
    def get_mask(self, obs: Any, env_state: Any) -> Array:
        return env_state.legal_action_mask

    @override
    def reset_suite(self, key: Array) -> tuple[Any, Any]:
        state = self.env.init(key)
        return state.observation, state

    @override
    def step_suite(self, key: Array, env_state: Any, action: Array) -> RawStep:
        state = self.env.step(env_state, action, key)
        obs, reward = state.observation, state.rewards[0]
        return RawStep(obs, state, reward, state.terminated, state.truncated, final_obs=obs)


def list_names() -> tuple[str, ...]:
    """Return the names that `pgx.make` accepts."""
    return pgx.available_envs()


def make_adapter(source: Any, overrides: EnvParams) -> PgxEnv:
    """Adapt a `pgx.Env`, or the game named `source` with `overrides` for its constructor."""
    env = pgx.make(source) if isinstance(source, str) else source
    ensure(
        env.num_players == 1,
        f"{env.id} has {env.num_players} players, and DQN maximises the return of a single agent; "
        "Pgx's single-player games are 2048 and minatar-*",
    )
    if isinstance(source, str):
        return PgxEnv(type(env)(**convert_arguments(type(env), overrides)))
    reject_arguments(env, overrides)
    return PgxEnv(env)
