"""MinAtar's Seaquest. gymnax's port compacts five lists at each step, which dominates a run's time.

Here the entities are in fixed-size arrays of slots that are never compacted. A new entity shifts
the others back by one slot, and a removed entity leaves a gap. Enemy bullets are a boolean grid,
because those with the same cell and direction are indistinguishable.

The field names of `Entities` and `State` are stored in checkpoints.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, override

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments.minatar.seaquest import MinSeaquest
from jax import Array

GRID_SIDE = 10
MAX_DIVERS = 6  # on board
MAX_SLOTS = 200
LEFT, UP, RIGHT, DOWN, FIRE = range(1, 6)  # the actions
# The observation's channels, which are also the kinds of entity. GAP marks an empty slot.
FRONT, BACK, BULLET, TRAIL, ENEMY_BULLET, FISH, SUBMARINE, OXYGEN, RESCUED, DIVER, GAP = range(11)


class Entities(NamedTuple):
    """One entity, or arrays with one slot for each entity, the newest first."""

    kind: Any
    x: Any
    y: Any
    rightwards: Any
    move_timer: Any = 0
    shot_timer: Any = 0

    @staticmethod
    def make_empty(lifetime: int, spawn_interval: int) -> Entities:
        """Return enough slots for entities that live `lifetime` steps, `spawn_interval` apart."""
        slot_count = min(math.ceil(lifetime / max(spawn_interval, 1)), MAX_SLOTS)
        zeros = jnp.zeros(slot_count, jnp.int32)
        return Entities(zeros + GAP, zeros, zeros, zeros, zeros, zeros)

    @property
    def direction(self) -> Array:
        """1 for rightwards, and -1 for leftwards."""
        return 2 * self.rightwards - 1

    def is_at(self, x: Array, y: Array) -> Array:
        """Return whether each slot holds an entity in the cell (`x`, `y`)."""
        return (self.kind != GAP) & (self.x == x) & (self.y == y)

    def insert(self, entity: Entities, is_active: Array) -> Entities:
        """Return a copy with `entity` in the first slot if `is_active`. The last is dropped."""

        def insert_value(values: Array, new_value: Any) -> Array:
            return jnp.where(is_active, jnp.append(jnp.int32(new_value), values[:-1]), values)

        return jax.tree.map(insert_value, self, entity)

    def remove(self, is_removed: Array) -> Entities:
        """Return a copy with a gap in each slot where `is_removed` is true."""
        return self._replace(kind=jnp.where(is_removed, GAP, self.kind))

    def move(self, interval: Any) -> Entities:
        """Return a copy in which each entity whose timer has expired has moved by one cell.

        Its timer restarts at `interval`. An entity that leaves the grid is removed.
        """
        moves = self.move_timer == 0
        x = self.x + moves * self.direction
        move_timer = jnp.where(moves, interval, self.move_timer - 1)
        return self._replace(x=x, move_timer=move_timer).remove((x < 0) | (x >= GRID_SIDE))


@struct.dataclass
class State:
    """The game's state. The fields from `sub_x` onwards have the original's names."""

    bullets: Entities  # the player's
    enemies: Entities  # fish and submarines
    divers: Entities
    enemy_bullets: Array  # bool[rightwards, y, x]
    sub_x: Array  # the position of the player's submarine
    sub_y: Array
    sub_or: Array  # whether it faces right
    oxygen: Array
    diver_count: Array  # on board
    surface: Array  # whether it is at the surface
    shot_timer: Array
    e_spawn_timer: Array  # the steps until the next enemy
    d_spawn_timer: Array  # the steps until the next diver
    e_spawn_speed: Array  # the steps between enemies
    move_speed: Array  # the steps between an enemy's moves
    ramp_index: Array  # the number of increases in difficulty
    time: Array
    terminal: Array


class SlottedSeaquest(MinSeaquest):
    """Seaquest with the original's rules, on `State`."""

    @override
    def reset_env(self, key: Array, params: Any) -> tuple[Array, State]:
        enemy_lifetime = GRID_SIDE * (params.init_move_interval + 1)
        diver_lifetime = GRID_SIDE * (params.diver_move_interval + 1)
        state = State(
            bullets=Entities.make_empty(GRID_SIDE, params.shot_cool_down),
            enemies=Entities.make_empty(enemy_lifetime, spawn_interval=1),
            divers=Entities.make_empty(diver_lifetime, params.diver_spawn_speed),
            enemy_bullets=jnp.zeros((2, GRID_SIDE, GRID_SIDE), jnp.bool_),
            sub_x=jnp.int32(5),
            sub_y=jnp.int32(0),
            sub_or=jnp.bool_(False),
            oxygen=jnp.int32(params.max_oxygen),
            diver_count=jnp.int32(0),
            surface=jnp.bool_(True),
            shot_timer=jnp.int32(0),
            e_spawn_timer=jnp.int32(params.init_spawn_speed),
            d_spawn_timer=jnp.int32(params.diver_spawn_speed),
            e_spawn_speed=jnp.int32(params.init_spawn_speed),
            move_speed=jnp.int32(params.init_move_interval),
            ramp_index=jnp.int32(0),
            time=jnp.int32(0),
            terminal=jnp.bool_(False),
        )
        return self.get_obs(state, params), state

    @override
    def step_env(self, key: Array, state: State, action: Array, params: Any) -> Any:
        state = _spawn_entities(key, state, params)
        state = _apply_action(state, action, params)
        state, hits_by_moving_bullets = _move_bullets(state)
        state = _move_divers(state, params)
        state, hits_on_moving_enemies = _move_enemies(state, params)
        state = _move_enemy_bullets(state)
        state = _update_timers(state)
        state, rescue_bonus = _update_oxygen(state, params)
        reward = jnp.float32(hits_by_moving_bullets + hits_on_moving_enemies + rescue_bonus)
        return self.get_obs(state, params), state, reward, state.terminal, {}

    @override
    def get_obs(self, state: State, params: Any = None, key: Any = None) -> Array:
        max_oxygen = (params or self.default_params).max_oxygen
        columns = jnp.arange(GRID_SIDE)
        oxygen_gauge = columns < state.oxygen * GRID_SIDE // max_oxygen
        diver_gauge = (columns >= GRID_SIDE - 1 - state.diver_count) & (columns < GRID_SIDE - 1)
        obs = jnp.zeros(self.obs_shape, jnp.bool_)
        obs = obs.at[..., ENEMY_BULLET].set(state.enemy_bullets.any(axis=0))
        obs = obs.at[-1, :, OXYGEN].set(oxygen_gauge).at[-1, :, RESCUED].set(diver_gauge)

        # Each entry is (y, x, channel). The channel GAP is out of bounds, so it sets nothing.
        cells: list[tuple[Any, Any, Any]] = [
            (state.sub_y, state.sub_x, FRONT),
            (state.sub_y, state.sub_x + jnp.where(state.sub_or, -1, 1), BACK),
        ]
        for entities in (state.bullets, state.enemies, state.divers):
            cells.append((entities.y, entities.x, entities.kind))
        for entities in (state.enemies, state.divers):
            trail_x = entities.x - entities.direction
            cells.append((entities.y, trail_x, jnp.where(entities.kind == GAP, GAP, TRAIL)))
        y, x, channel = (jnp.hstack(values) for values in zip(*cells, strict=True))
        return _set_cells(obs, y, x, channel).astype(jnp.float32)


def _set_cells(grid: Array, *indices: Array) -> Array:
    """Set `grid[indices]` to True, ignoring indices that are negative or out of bounds."""
    return grid.at[indices].set(True, mode="drop", wrap_negative_indices=False)


def _spawn_entities(key: Array, state: Any, params: Any) -> Any:
    """Add an enemy and a diver if their timers have expired."""
    samples = jax.random.uniform(key, (5,), jnp.float32)
    kind_sample, *position_samples = samples

    def make_entity(kind: Any, side_sample: Array, row_sample: Array, *timers: Any) -> Entities:
        rightwards = side_sample < 1 / 2
        x, y = jnp.where(rightwards, 0, GRID_SIDE - 1), 1 + jnp.int32(8 * row_sample)
        return Entities(kind, x, y, rightwards, *timers)

    kind = jnp.where(kind_sample < 1 / 3, SUBMARINE, FISH)
    enemy = make_entity(kind, *position_samples[:2], state.move_speed, params.enemy_shot_interval)
    diver = make_entity(DIVER, *position_samples[2:], params.diver_move_interval)
    spawns_enemy, spawns_diver = state.e_spawn_timer == 0, state.d_spawn_timer == 0
    # No enemy spawns in a row where another moves in the opposite direction.
    enemies = state.enemies
    is_in_same_row = (enemies.kind != GAP) & (enemies.y == enemy.y)
    is_oncoming = is_in_same_row & (enemies.rightwards != enemy.rightwards)
    return state.replace(
        enemies=enemies.insert(enemy, spawns_enemy & ~is_oncoming.any()),
        divers=state.divers.insert(diver, spawns_diver),
        e_spawn_timer=jnp.where(spawns_enemy, state.e_spawn_speed, state.e_spawn_timer),
        d_spawn_timer=jnp.where(spawns_diver, params.diver_spawn_speed, state.d_spawn_timer),
    )


def _apply_action(state: Any, action: Array, params: Any) -> Any:
    fires = (action == FIRE) & (state.shot_timer == 0)
    bullet = Entities(BULLET, state.sub_x, state.sub_y, state.sub_or)
    return state.replace(
        bullets=state.bullets.insert(bullet, fires),
        shot_timer=jnp.where(fires, params.shot_cool_down, state.shot_timer),
        sub_x=jnp.clip(state.sub_x + (action == RIGHT) - (action == LEFT), 0, GRID_SIDE - 1),
        sub_y=jnp.clip(state.sub_y + (action == DOWN) - (action == UP), 0, GRID_SIDE - 2),
        sub_or=(state.sub_or | (action == RIGHT)) & (action != LEFT),
    )


def _move_bullets(state: Any) -> tuple[Any, Array]:
    """Move the player's bullets, and count their hits.

    A bullet hits the oldest fish in its cell, or else the oldest submarine.
    """
    state = state.replace(bullets=state.bullets.move(interval=0))
    age = jnp.arange(len(state.enemies.kind), dtype=jnp.int32)
    priorities = 1 + age + MAX_SLOTS * (state.enemies.kind == FISH)
    return _resolve_hits(state, priorities, range(len(state.bullets.kind)))


def _resolve_hits(state: Any, priorities: Array, bullet_slots: Iterable[int]) -> tuple[Any, Array]:
    """Remove each bullet that hits an enemy, along with that enemy, and count the hits.

    Args:
        state: the game's state.
        priorities: a bullet hits the enemy in its cell with the highest. An enemy with 0 is immune.
        bullet_slots: the order in which the bullets are processed.
    """
    bullets, enemies, hit_count = state.bullets, state.enemies, jnp.int32(0)
    for slot in bullet_slots:
        is_in_cell = enemies.is_at(bullets.x[slot], bullets.y[slot]) & (bullets.kind[slot] != GAP)
        max_priority = jnp.where(is_in_cell, priorities, 0).max()
        is_hit = max_priority > 0
        enemies = enemies.remove((priorities == max_priority) & is_hit)
        bullets = bullets.remove((jnp.arange(len(bullets.kind)) == slot) & is_hit)
        hit_count += is_hit
    return state.replace(bullets=bullets, enemies=enemies), hit_count


def _move_divers(state: Any, params: Any) -> Any:
    """Move the divers, and rescue those in the player's cell before or after their move."""
    divers = state.divers.move(params.diver_move_interval)
    was_at_player = state.divers.is_at(state.sub_x, state.sub_y)
    meets_player = was_at_player | divers.is_at(state.sub_x, state.sub_y)
    is_rescued = meets_player & (state.diver_count + meets_player.cumsum() <= MAX_DIVERS)
    diver_count = state.diver_count + is_rescued.sum(dtype=jnp.int32)
    return state.replace(divers=divers.remove(is_rescued), diver_count=diver_count)


def _move_enemies(state: Any, params: Any) -> tuple[Any, Array]:
    """Move the enemies, fire their bullets, and count those that move into a player's bullet.

    A submarine that moves into a bullet still fires.
    """
    previous, enemies = state.enemies, state.enemies.move(state.move_speed)
    was_at_player = previous.is_at(state.sub_x, state.sub_y)
    is_at_player = enemies.is_at(state.sub_x, state.sub_y)
    is_submarine = enemies.kind == SUBMARINE
    fires = is_submarine & (enemies.shot_timer == 0)
    shot_timer = jnp.where(fires, params.enemy_shot_interval, enemies.shot_timer - is_submarine)
    shot_y = jnp.where(fires, enemies.y, GRID_SIDE)  # out of bounds, unless the enemy fires
    state = state.replace(
        enemies=enemies._replace(shot_timer=shot_timer),
        enemy_bullets=_set_cells(state.enemy_bullets, enemies.rightwards, shot_y, enemies.x),
        terminal=(was_at_player | is_at_player).any(),
    )
    # The original moves the submarines and then the fish, the newest first.
    priorities = MAX_SLOTS * (1 + is_submarine) - jnp.arange(len(enemies.kind), dtype=jnp.int32)
    can_be_hit = (previous.move_timer == 0) & ~is_at_player
    return _resolve_hits(state, priorities * can_be_hit, reversed(range(len(state.bullets.kind))))


def _move_enemy_bullets(state: Any) -> Any:
    padded = jnp.pad(state.enemy_bullets, ((0, 0), (0, 0), (1, 1)))
    bullets = jnp.stack([padded[0, :, 2:], padded[1, :, :-2]])  # one cell left, one cell right
    is_player_hit = (state.enemy_bullets | bullets)[:, state.sub_y, state.sub_x].any()
    return state.replace(enemy_bullets=bullets, terminal=state.terminal | is_player_hit)


def _update_timers(state: Any) -> Any:
    names = ("e_spawn_timer", "d_spawn_timer", "shot_timer")
    timers = {name: jnp.maximum(getattr(state, name) - 1, 0) for name in names}
    return state.replace(time=state.time + 1, **timers)


def _update_oxygen(state: Any, params: Any) -> tuple[Any, Array]:
    """Consume oxygen or surface, and return the reward for surfacing with `MAX_DIVERS` divers.

    Surfacing refills the oxygen, removes a diver and increases the difficulty.
    """
    is_at_surface = state.sub_y == 0
    surfaces = is_at_surface & ~state.surface
    delivers_divers = surfaces & (state.diver_count == MAX_DIVERS)
    ramps = params.ramping & surfaces & ((state.e_spawn_speed > 1) | (state.move_speed > 2))
    moves_faster = ramps & (state.move_speed > 2) & (state.ramp_index % 2 == 1)
    spawns_faster = ramps & (state.e_spawn_speed > 1)
    bonus = jnp.where(delivers_divers, state.oxygen * GRID_SIDE // params.max_oxygen, 0)
    next_state = state.replace(
        terminal=state.terminal | (state.oxygen <= 0) | (surfaces & (state.diver_count == 0)),
        surface=is_at_surface,
        oxygen=jnp.where(surfaces, params.max_oxygen, state.oxygen - ~is_at_surface),
        # As in the original, the count is -1 after a delivery.
        diver_count=jnp.where(delivers_divers, 0, state.diver_count) - surfaces,
        move_speed=state.move_speed - moves_faster,
        e_spawn_speed=state.e_spawn_speed - spawns_faster,
        ramp_index=state.ramp_index + ramps,
    )
    return next_state, bonus
