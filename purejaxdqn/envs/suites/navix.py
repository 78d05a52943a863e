"""The adapter for Navix's environments."""

from typing import Any, override

import navix
from jax import Array

from purejaxdqn.envs.adapter import RawStep
from purejaxdqn.envs.gymnax.params import apply_overrides
from purejaxdqn.envs.registry import EnvParams
from purejaxdqn.envs.suites.base import SuiteEnv
from purejaxdqn.errors import InputError

OBSERVATION_PARAM = "observation_fn"
OBSERVATION_NAMES = [
    encoding + view
    for encoding in ("symbolic", "categorical", "rgb")
    for view in ("", "_first_person")
]


class NavixEnv(SuiteEnv):
    """A Navix environment. Its state is a `Timestep`, which distinguishes both kinds of end."""

    time_limit_name = "max_steps"

    @override
    def get_action_space(self) -> Any:
        return self.env.action_space

    @override
    def reset_suite(self, key: Array) -> tuple[Any, Any]:
        timestep = self.env.reset(key)
        return timestep.observation, timestep

    @override
    def step_suite(self, key: Array, env_state: Any, action: Array) -> RawStep:
        # Under `vmap`, Navix's own reset would run at every step. Training never needs it.
        timestep = self.env.replace(disable_autoreset=True).step(env_state, action)
        obs, flags = timestep.observation, (timestep.is_termination(), timestep.is_truncation())
        return RawStep(obs, timestep, timestep.reward, *flags, final_obs=obs, info=timestep.info)

    @override
    def render_frame(self, env_state: Any) -> Array:
        return navix.observations.rgb(env_state.state)


def list_names() -> list[str]:
    """Return the names that `navix.make` accepts."""
    return list(navix.registry())


def make_adapter(source: Any, overrides: EnvParams) -> NavixEnv:
    """Adapt an environment, or the one named `source`, with `overrides` for its fields."""
    env = navix.make(source) if isinstance(source, str) else source
    field_overrides = dict(overrides)
    if OBSERVATION_PARAM in field_overrides:
        name = field_overrides.pop(OBSERVATION_PARAM)
        if name not in OBSERVATION_NAMES:
            raise InputError(
                f"`env_params` {OBSERVATION_PARAM} must be one of {', '.join(OBSERVATION_NAMES)}, "
                f"not {name!r}"
            )
        env = env.replace(observation_fn=getattr(navix.observations, name))
    return NavixEnv(apply_overrides(env, field_overrides))
