"""MinAtar (Young and Tian, 2019) with the original's rules, so that scores compare with papers.

gymnax ports the five games, but omits sticky actions, defaults to fewer actions, and truncates an
episode after 1,000 steps.
"""

import functools
from typing import Any, override

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import spaces
from gymnax.environments.environment import Environment
from gymnax.environments.minatar import asterix, breakout, freeway, seaquest, space_invaders
from jax import Array

from purejaxdqn.envs.gymnax.seaquest import SlottedSeaquest

StepResult = tuple[Array, Any, Array, Array, dict[str, Any]]  # obs, state, reward, terminated, info

GRID_SIDE = 10
LANE_COUNT = 8  # in Asterix and Freeway: rows 1 to 8
CHICKEN_COLUMN, CHICKEN_START_ROW = 4, 9  # in Freeway


@struct.dataclass
class CommonParams:
    """The parameters that every game has in addition to gymnax's."""

    sticky_action_prob: float = 0.1
    # The original has no limit, but an evaluation must end even if the agent never loses.
    max_steps_in_episode: int = 27_000


@struct.dataclass
class AsterixParams(CommonParams, asterix.EnvParams):
    pass


@struct.dataclass
class BreakoutParams(CommonParams, breakout.EnvParams):
    pass


@struct.dataclass
class FreewayParams(CommonParams, freeway.EnvParams):
    time_limit: int = 2_500  # the game's timer, which terminates the episode


@struct.dataclass
class SeaquestParams(CommonParams, seaquest.EnvParams):
    pass


@struct.dataclass
class SpaceInvadersParams(CommonParams, space_invaders.EnvParams):
    pass


class _Asterix(asterix.MinAsterix):
    """Fixes spawning: gymnax can miss the last free lane, and clears a lane if none is free."""

    @override
    def step_env(self, key: Array, state: Any, action: Array, params: Any) -> StepResult:
        state = asterix.step_agent(_spawn_entity(key, state), self.action_set[action])
        state, reward, terminated = asterix.step_entities(state)
        state = asterix.step_timers(state, params)
        state = state.replace(
            move_speed=jnp.maximum(state.move_speed, 1),  # at 0, no entity would move again
            time=state.time + 1,
            terminal=terminated,
        )
        return self.get_obs(state), state, jnp.float32(reward), terminated, {}


def _spawn_entity(key: Array, state: Any) -> Any:
    """Add an Asterix entity to a random free lane, if the spawn timer has expired.

    Each lane has a row in `state.entities`: (x, y, moves right, is gold, is present).
    """
    samples = jax.random.uniform(key, (2 + LANE_COUNT,))
    moves_right, is_gold, lane_priorities = samples[0] < 1 / 2, samples[1] < 1 / 3, samples[2:]
    lanes = jnp.arange(LANE_COUNT)
    is_free = state.entities[:, 4] == 0
    spawns = state.spawn_timer == 0
    is_selected = spawns & is_free & (lanes == jnp.argmax(jnp.where(is_free, lane_priorities, -1)))
    x = jnp.where(moves_right, 0, GRID_SIDE - 1)
    columns = jnp.broadcast_arrays(x, lanes + 1, moves_right, is_gold, 1)
    return state.replace(
        entities=jnp.where(is_selected[:, None], jnp.stack(columns, axis=1), state.entities),
        spawn_timer=jnp.where(spawns, state.spawn_speed, state.spawn_timer),
    )


class _Freeway(freeway.MinFreeway):
    """Vectorises the cars. gymnax loops over them, which is slow to compile and to run.

    Each car has a row in `state.cars`: (x, y, steps until it moves, steps between moves). The sign
    of that interval is the car's direction.
    """

    @override
    def reset_env(self, key: Array, params: FreewayParams) -> tuple[Array, Any]:
        cars = _sample_cars(key, jnp.zeros(LANE_COUNT, int), jnp.arange(1, LANE_COUNT + 1))
        state = freeway.EnvState(
            pos=CHICKEN_START_ROW, cars=cars, move_timer=params.player_speed, time=0, terminal=False
        )
        return self.get_obs(state), state

    @override
    def step_env(self, key: Array, state: Any, action: Array, params: FreewayParams) -> StepResult:
        state, reward, has_crossed = freeway.step_agent(self.action_set[action], state, params)
        cars = jnp.where(has_crossed, _sample_cars(key, *state.cars.T[:2]), state.cars)
        x, y, timer, interval = cars.T
        next_x = jnp.where(timer == 0, (x + jnp.sign(interval)) % GRID_SIDE, x)
        is_hit = jnp.any((y == state.pos) & ((x == CHICKEN_COLUMN) | (next_x == CHICKEN_COLUMN)))
        chicken_row = jnp.where(is_hit, CHICKEN_START_ROW, state.pos)
        next_timer = jnp.where(timer == 0, abs(interval), timer - 1)
        state = state.replace(
            pos=chicken_row,
            cars=jnp.stack([next_x, y, next_timer, interval], axis=1),
            move_timer=jnp.maximum(state.move_timer - 1, 0),
            time=state.time + 1,
        )
        terminated = self.is_terminated(state, params)
        state = state.replace(terminal=terminated)
        return self.get_obs(state), state, jnp.float32(reward), terminated, {}

    @override
    def get_obs(self, state: Any, params: Any = None, key: Any = None) -> Array:
        # Channel 0 is the chicken, 1 the cars, and 1 + n the trails of cars with the interval n.
        rows, columns, channels = jnp.indices(self.obs_shape, sparse=True)
        # The first and last rows have no car, so they are padded with an interval of 0.
        x, _, _, interval = jnp.pad(state.cars, ((1, 1), (0, 0))).T[..., None, None]
        chicken = (channels == 0) & (rows == state.pos) & (columns == CHICKEN_COLUMN)
        car = (channels == 1) & (columns == x)
        trail = (channels == abs(interval) + 1) & (columns == (x - jnp.sign(interval)) % GRID_SIDE)
        return jnp.float32(chicken | ((car | trail) & (interval != 0)))

    @override
    def is_terminated(self, state: Any, params: FreewayParams) -> Array:
        # As in the original, the game ends one step after its timer expires.
        return jnp.asarray(state.time > params.time_limit)


def _sample_cars(key: Array, x: Array, y: Array) -> Array:
    """Return Freeway's cars at (`x`, `y`), with random speeds and directions."""
    interval_key, direction_key = jax.random.split(key)
    intervals = jax.random.randint(interval_key, (LANE_COUNT,), 1, 6)
    directions = jax.random.choice(direction_key, jnp.array([-1, 1]), (LANE_COUNT,))
    return jnp.stack([x, y, intervals, directions * intervals], axis=1)


@struct.dataclass
class State:
    """The state of `MinAtar`. The field names are stored in checkpoints."""

    game: Any
    last_action: Array

    @property
    def time(self) -> Array:
        """The number of steps taken, which gymnax's `is_truncated` reads."""
        return self.game.time


class MinAtar(Environment):
    """Adds sticky actions to a game: the last action repeats with `sticky_action_prob`."""

    def __init__(
        self, game_type: type, params_type: type, use_minimal_action_set: bool = False
    ) -> None:
        self.game, self.params_type = game_type(use_minimal_action_set), params_type

    @override
    def reset_env(self, key: Array, params: CommonParams) -> tuple[Array, State]:
        obs, game_state = self.game.reset_env(key, params)
        return obs, State(game_state, last_action=jnp.int32(0))  # 0 is the no-op in every game

    @override
    def step_env(self, key: Array, state: State, action: Array, params: CommonParams) -> StepResult:
        sticky_key, game_key = jax.random.split(key)
        is_sticky = jax.random.uniform(sticky_key) < params.sticky_action_prob
        action = jnp.where(is_sticky, state.last_action, action)
        obs, game_state, reward, terminated, _ = self.game.step_env(
            game_key, state.game, action, params
        )
        return obs, State(game_state, action), reward, terminated, {}

    @property
    @override
    def default_params(self) -> CommonParams:
        return self.params_type()

    @property
    @override
    def name(self) -> str:
        return self.game.name

    @property
    @override
    def num_actions(self) -> int:
        return self.game.num_actions

    @override
    def action_space(self, params: CommonParams) -> spaces.Discrete:
        return self.game.action_space(params)

    @override
    def observation_space(self, params: CommonParams) -> spaces.Box:
        return self.game.observation_space(params)


# The entry points in `registry.ENVIRONMENTS`.
Asterix = functools.partial(MinAtar, _Asterix, AsterixParams)
Breakout = functools.partial(MinAtar, breakout.MinBreakout, BreakoutParams)
Freeway = functools.partial(MinAtar, _Freeway, FreewayParams)
Seaquest = functools.partial(MinAtar, SlottedSeaquest, SeaquestParams)
SpaceInvaders = functools.partial(MinAtar, space_invaders.MinSpaceInvaders, SpaceInvadersParams)
