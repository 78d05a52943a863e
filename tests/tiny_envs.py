"""gymnax environments that are small enough to solve analytically."""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class RingState(environment.EnvState):
    cell: int


class Ring(environment.Environment):
    """A cycle of `cells` states, observed one-hot. Each step advances by one cell.

    The reward is 1 + action. The episode terminates on reaching the cell `terminate_at`, or
    never if that is -1.
    """

    def __init__(self, cells, terminate_at):
        self.cells, self.terminate_at = cells, terminate_at

    def reset_env(self, key, params):
        return jax.nn.one_hot(0, self.cells), RingState(time=0, cell=0)

    def step_env(self, key, state, action, params):
        cell = (state.cell + 1) % self.cells
        state = RingState(time=state.time + 1, cell=cell)
        return jax.nn.one_hot(cell, self.cells), state, 1 + action, cell == self.terminate_at, {}

    def action_space(self, params):
        return spaces.Discrete(2)


class Counter(Ring):
    """Never terminates. The observation is the step count, and the reward is 0."""

    def reset_env(self, key, params):
        return jnp.zeros(1), RingState(time=0, cell=0)

    def step_env(self, key, state, action, params):
        state = RingState(time=state.time + 1, cell=0)
        return jnp.ones(1) * state.time, state, 0.0, jnp.bool_(False), {}


class Screen(Ring):
    """A `Ring` whose observation is a random image, uint8[21, 30, 3]."""

    def reset_env(self, key, params):
        _, state = super().reset_env(key, params)
        return self.sample_image(key), state

    def step_env(self, key, state, action, params):
        _, *results = super().step_env(key, state, action, params)
        return self.sample_image(key), *results

    def sample_image(self, key):
        return jax.random.bits(key, (21, 30, 3), jnp.uint8)


def make_ring(cells, limit, terminate_at=-1):
    """Return (env, params) for a `Ring` with the time limit `limit`."""
    return Ring(cells, terminate_at), environment.EnvParams(max_steps_in_episode=limit)


def make_counter():
    """Return (env, params) for a `Counter` with the largest valid time limit."""
    return Counter(1, -1), environment.EnvParams(max_steps_in_episode=10**9)
