"""CartPole without velocities, a standard test of an agent's memory."""

from typing import Any, override

import jax.numpy as jnp
from gymnax.environments import spaces
from gymnax.environments.classic_control.cartpole import CartPole
from jax import Array


class CartPoleNoVel(CartPole):
    """Observes only the cart's position and the pole's angle."""

    @override
    def get_obs(self, state: Any, params: Any = None, key: Array | None = None) -> Array:
        return jnp.array([state.x, state.theta])

    @override
    def observation_space(self, params: Any) -> Any:
        space = super().observation_space(params)
        return spaces.Box(space.low[::2], space.high[::2], (2,), jnp.float32)
