"""Fixes for gymnax's environments. The documentation lists what was checked in each."""

from typing import Any, override

import jax
from gymnax.environments.bsuite import bandit, discounting_chain
from gymnax.environments.environment import Environment
from gymnax.environments.misc import (
    bernoulli_bandit,
    frozen_lake,
    gaussian_bandit,
    meta_maze,
    rooms,
)
from jax import Array

from purejaxdqn.envs.gymnax.params import MAX_GRID_SIDE
from purejaxdqn.errors import InputError


class _FiniteHorizon(Environment):
    """Terminates at the time limit, since the agent observes the time. gymnax only truncates."""

    @override
    def is_terminated(self, state: Any, params: Any) -> Array:
        return self.is_truncated(state, params)


class DiscountingChain(_FiniteHorizon, discounting_chain.DiscountingChain):
    """Terminates at the time limit."""


class GaussianBandit(_FiniteHorizon, gaussian_bandit.GaussianBandit):
    """Terminates at the time limit."""


class BernoulliBandit(_FiniteHorizon, bernoulli_bandit.BernoulliBandit):
    """Terminates at the time limit, which is an int here and a float in gymnax."""

    @property
    @override
    def default_params(self) -> Any:
        return bernoulli_bandit.EnvParams(max_steps_in_episode=100)

    @override
    def observation_space(self, params: Any) -> Any:
        limit = float(params.max_steps_in_episode)  # gymnax's method fails on an int
        return super().observation_space(params.replace(max_steps_in_episode=limit))


class MetaMaze(_FiniteHorizon, meta_maze.MetaMaze):
    """Terminates only at the time limit.

    gymnax also terminates when the random respawn after a reward lands on the goal.
    """


class SimpleBandit(bandit.SimpleBandit):
    """Keeps the order of the arms. gymnax shuffles them at every reset, so nothing is learnable."""

    @override
    def reset_env(self, key: Array, params: Any) -> tuple[Array, Any]:
        return super().reset_env(jax.random.key(0), params)


class FourRooms(rooms.FourRooms):
    """Fixes the image observation, in which gymnax transposes the agent but not the walls."""

    @override
    def get_obs(self, state: Any, params: Any = None, key: Array | None = None) -> Array:
        if self.use_visual_obs:
            state = state.replace(pos=state.pos[::-1])
        return super().get_obs(state)


def make_frozen_lake(**arguments: Any) -> Environment:
    """Build gymnax's `FrozenLake(**arguments)`, where `desc` is a string such as "SFF/FHG".

    Raises:
        InputError: if the arguments conflict, or the map is invalid.
    """
    if "desc" in arguments and "map_name" in arguments:
        raise InputError("`env_params` desc and map_name both select the map; set only one")
    if "success_rate" in arguments and not arguments.get("is_slippery", True):
        raise InputError("`env_params` success_rate has no effect when is_slippery is false")
    if "desc" in arguments:
        rows = arguments["desc"].split("/")
        if max(len(rows), len(rows[0])) > MAX_GRID_SIDE:
            raise InputError(
                f"`env_params` desc must have at most {MAX_GRID_SIDE} rows and columns"
            )
        arguments["desc"] = rows
    try:
        return frozen_lake.FrozenLake(**arguments)
    except ValueError as error:
        raise InputError(f"`env_params` {error}, as in SFF/FHF/FFG") from None
