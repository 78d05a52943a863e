"""The MinAtar games, compared with the original `minatar` package as the reference."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import jax
import minatar
import minatar.gym
import numpy as np
import pytest
from fast_compilation import jit_unoptimized, make_key
from scipy import stats

from purejaxdqn.envs.gymnax import seaquest
from purejaxdqn.envs.gymnax.adapter import make_builtin_env
from purejaxdqn.envs.registry import ENVIRONMENTS

NOOP, LEFT, UP, RIGHT = range(4)  # the first four actions


class Game(NamedTuple):
    reference_name: str
    convert_state: Callable[[Any], dict]  # returns the attributes whose format differs there
    late_fields: dict[str, Any]  # of a state late in an episode


def convert_asterix_state(state):
    return {"entities": [row[:4] if row[4] else None for row in state.entities.tolist()]}


def convert_freeway_state(state):
    return {"cars": state.cars.tolist(), "terminate_timer": 2500 - int(state.time)}


def convert_seaquest_state(state):
    def list_entities(entities, kind, column_count):
        rows = np.stack(entities, axis=1)[::-1]
        return rows[rows[:, 0] == kind, 1 : 1 + column_count].tolist()

    return {
        "f_bullets": list_entities(state.bullets, seaquest.BULLET, 3),
        "e_bullets": np.argwhere(state.enemy_bullets)[:, ::-1].tolist(),
        "e_fish": list_entities(state.enemies, seaquest.FISH, 4),
        "e_subs": list_entities(state.enemies, seaquest.SUBMARINE, 5),
        "divers": list_entities(state.divers, seaquest.DIVER, 4),
    }


def make_grid(*cells):
    """Return a grid with 1 in each of `cells`."""
    grid = np.zeros((10, 10), np.float32)
    grid[tuple(zip(*cells, strict=True))] = 1
    return grid


GAMES = {
    "Asterix": Game("asterix", convert_asterix_state, {"spawn_speed": 3, "move_speed": 2}),
    "Breakout": Game("breakout", lambda _: {}, {"brick_map": make_grid((3, 2), (3, 7), (2, 2))}),
    "Freeway": Game("freeway", convert_freeway_state, {"time": 2400}),
    "Seaquest": Game("seaquest", convert_seaquest_state, {"diver_count": 6, "e_spawn_speed": 12}),
    "SpaceInvaders": Game("space_invaders", lambda _: {}, {"alien_map": make_grid((6, 5), (7, 4))}),
}


def replace_fields(state, **fields):
    """Return `state` with new values for fields of `state.game`, in their original dtypes."""
    arrays = {name: np.asarray(fields[name], getattr(state.game, name).dtype) for name in fields}
    return state.replace(game=state.game.replace(**arrays))


class GameStepper:
    """A game, stepped from Python with integer seeds and NumPy results."""

    def __init__(self, game):
        adapter = make_builtin_env(f"{game}-MinAtar", {})
        self.env, self.params = adapter.env, adapter.params

        def step(seed, state, action, sticky_action_prob):
            params = self.params.replace(sticky_action_prob=sticky_action_prob)
            return self.env.step_env(make_key(seed), state, action, params)[:4]

        self._reset = jit_unoptimized(lambda seed: adapter.reset_raw(make_key(seed)))
        self._step = jit_unoptimized(step)

    def reset(self, seed):
        return jax.tree.map(np.asarray, self._reset(seed))

    def make_state(self, seed=0, **fields):
        """Return an initial state, with `fields` replaced."""
        return replace_fields(self.reset(seed)[1], **fields)

    def step(self, seed, state, action, sticky_action_prob=0.0):
        return jax.tree.map(np.asarray, self._step(seed, state, action, sticky_action_prob))


get_game_stepper = functools.cache(GameStepper)


def make_reference(game):
    env = minatar.Environment(GAMES[game].reference_name)
    env.seed(0)
    return env.env


def to_reference_attributes(game, state, reference):
    """Convert `state` to the attributes of `reference`, and check that none is missing."""
    attributes = GAMES[game].convert_state(state.game)
    for name in vars(state.game).keys() & vars(reference).keys() - attributes.keys():
        value = getattr(state.game, name)
        attributes[name] = value.copy() if value.ndim else value.item()
    constant_attributes = {"channels", "action_map", "random", "ramping"}
    assert set(vars(reference)) - set(attributes) <= constant_attributes
    return attributes


def get_spawn_timers(state):
    return {name: value for name, value in vars(state).items() if name.endswith("spawn_timer")}


def compare_step(game, reference, state, action, seed):
    """Assert that a step from `state` matches the reference's, and return its result."""
    vars(reference).update(to_reference_attributes(game, state, reference))
    result = obs, next_state, reward, terminated = get_game_stepper(game).step(seed, state, action)
    assert (reward, terminated) == reference.act(action)
    resamples_cars = game == "Freeway" and reward > 0
    if terminated or resamples_cars:
        return result
    expected_obs = reference.state()
    assert obs.shape == expected_obs.shape and (obs == expected_obs).all()
    for name, actual in to_reference_attributes(game, next_state, reference).items():
        expected = getattr(reference, name)
        if name == "e_bullets":  # their order and duplicates have no effect
            actual, expected = set(map(tuple, actual)), set(map(tuple, expected))
        assert np.all(actual == expected), (name, actual, expected)
    return result


def compare_steps(game, state, step_count, seed):
    """Compare random steps, and rewind a few after each termination to reach late states.

    Returns:
        The total reward and the number of terminations.
    """
    rng, reference, history = np.random.default_rng(seed), make_reference(game), [state]
    action, total_reward, termination_count = NOOP, 0, 0
    for step in range(step_count):
        if rng.random() < 0.5:
            action = UP if game == "Freeway" and rng.random() < 0.8 else int(rng.integers(6))
        # A spawn is random, so compare the step with the spawn delayed, and then take it unchanged.
        state = history[-1]
        delays = {name: 1 for name, timer in get_spawn_timers(state.game).items() if timer == 0}
        result = compare_step(game, reference, replace_fields(state, **delays), action, step)
        if delays:
            result = get_game_stepper(game).step(step, state, action)
        _, state, reward, terminated = result
        total_reward += reward
        termination_count += terminated
        history.append(state)
        if terminated:
            del history[max(1, len(history) - 1 - rng.geometric(0.1)) :]
    return total_reward, termination_count


@pytest.mark.parametrize("game", GAMES)
def test_steps_match_reference(game):
    early_totals = compare_steps(game, get_game_stepper(game).make_state(), 250, seed=0)
    late_totals = compare_steps(
        game, get_game_stepper(game).make_state(**GAMES[game].late_fields), 250, seed=1
    )
    assert np.add(early_totals, late_totals).all(), (
        "the steps must include rewards and terminations"
    )


def test_seaquest_with_overlapping_enemies_matches_reference():
    """Enemies share cells here, so it matters which of them a bullet hits."""
    state = get_game_stepper("Seaquest").make_state(e_spawn_speed=1, e_spawn_timer=1, diver_count=5)
    assert all(compare_steps("Seaquest", state, 1_500, seed=2))


@pytest.mark.parametrize("game", GAMES)
def test_initial_states_match_reference(game):
    reference = make_reference(game)

    def to_hashable_values(attributes):
        if game == "Freeway":  # each lane is sampled independently, so compare single cars
            cars = {(x, timer, interval) for x, _, timer, interval in attributes.pop("cars")}
            return cars | {str(attributes)}
        return {str({name: np.asarray(x, float).tolist() for name, x in attributes.items()})}

    actual, expected = set(), set()
    for seed in range(30):
        attributes = to_reference_attributes(
            game, get_game_stepper(game).make_state(seed), reference
        )
        reference.reset()
        expected |= to_hashable_values({name: getattr(reference, name) for name in attributes})
        actual |= to_hashable_values(attributes)
    assert actual == expected


def occupy_lanes(*lanes):
    """Return Asterix's `entities`, with one in each of `lanes`."""
    return [[3, lane, 1, 0, 1] if lane in lanes else [0] * 5 for lane in range(1, 9)]


@pytest.mark.parametrize(
    ("game", "fields", "independent_slices"),
    [
        ("Asterix", {"spawn_timer": 0, "entities": occupy_lanes(1, 2, 4, 5, 7, 8)}, [...]),
        ("Asterix", {"spawn_timer": 0, "entities": occupy_lanes(*range(1, 9))}, [...]),
        ("Freeway", {"pos": 1, "move_timer": 0}, range(10)),
        ("Seaquest", {"e_spawn_timer": 0, "d_spawn_timer": 0}, [np.s_[..., :9], np.s_[..., 9]]),
    ],
)
def test_random_step_distribution_matches_reference(game, fields, independent_slices):
    state, reference = get_game_stepper(game).make_state(**fields), make_reference(game)
    actual_frames, expected_frames = [], []
    for seed in range(600):
        obs, next_state, *_ = get_game_stepper(game).step(seed, state, UP)
        vars(reference).update(to_reference_attributes(game, state, reference))
        reference.act(UP)
        assert get_spawn_timers(next_state.game) == get_spawn_timers(reference)
        actual_frames.append(obs.astype(bool))
        expected_frames.append(reference.state())
    for index in independent_slices:
        actual = collections.Counter(frame[index].tobytes() for frame in actual_frames)
        expected = collections.Counter(frame[index].tobytes() for frame in expected_frames)
        assert set(actual) == set(expected)
        table = [(actual[outcome], count) for outcome, count in expected.items()]
        assert stats.chi2_contingency(table).pvalue > 1e-5


def test_sticky_action_probability_matches_reference():
    game = get_game_stepper("Breakout")
    _, state, *_ = game.step(0, game.make_state(), LEFT)
    probability = game.params.sticky_action_prob
    assert probability == minatar.Environment("breakout").sticky_action_prob
    outcomes = collections.Counter()
    for seed in range(1000):
        _, next_state, *_ = game.step(seed, state, RIGHT, probability)
        outcomes[int(next_state.game.pos - state.game.pos), int(next_state.last_action)] += 1
    assert set(outcomes) == {(-1, LEFT), (1, RIGHT)}
    assert stats.binomtest(outcomes[-1, LEFT], 1000, probability).pvalue > 1e-4


@pytest.mark.parametrize("game", GAMES)
def test_action_sets_match_reference_and_time_limit_is_27000(game, monkeypatch):
    env_id, registry = f"{game}-MinAtar", {}
    monkeypatch.setattr(gymnasium.envs.registration, "registry", registry)
    minatar.gym.register_envs()
    reference = gymnasium.make(registry[ENVIRONMENTS[env_id].gymnasium_id]).unwrapped
    env, params = get_game_stepper(game).env, get_game_stepper(game).params
    assert reference.game.game_name() == GAMES[game].reference_name
    assert env.action_space(params).n == reference.action_space.n == 6
    assert not env.is_truncated(get_game_stepper(game).make_state(time=26_999), params)
    assert env.is_truncated(get_game_stepper(game).make_state(time=27_000), params)
    minimal_env = make_builtin_env(env_id, {"use_minimal_action_set": True}).env
    assert minimal_env.game.action_set.tolist() == reference.game.minimal_action_set()


def test_asterix_move_interval_stays_positive():
    game = get_game_stepper("Asterix")
    state = game.make_state(move_speed=1, ramp_timer=-1, ramp_index=1)
    _, next_state, *_ = game.step(0, state, NOOP)
    assert next_state.game.move_speed == 1
