"""The defaults of `Config`, and its validation of values."""

import dataclasses
import math

import numpy as np
import pytest

from benchmarks.synthetic import make_synthetic_result
from purejaxdqn import Config, InputError
from purejaxdqn.config.settings import SETTINGS
from purejaxdqn.statistics.scores import make_scale

NON_OPTIONAL_SETTINGS = [name for name, field in SETTINGS.items() if field.default is not None]


def test_defaults_are_textbook_double_dqn():
    expected = {
        "env": "CartPole-v1",
        "total_steps": 200_000,
        "num_envs": 1,
        "hidden": (128, 128),
        "lr": 2.5e-4,
        "gamma": 0.99,
        "double": True,
        "buffer_size": 10_000,
        "batch_size": 128,
        "learning_starts": 10_000,
        "train_every": 10,
        "target_every": 500,
        "eps_start": 1,
        "eps_end": 0.05,
        "eps_decay_steps": 100_000,
        "eval_episodes": 20,
    }
    assert dataclasses.asdict(Config()).items() >= expected.items()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, math.nan) for name in SETTINGS),
        *((name, value) for name in NON_OPTIONAL_SETTINGS for value in (-1, None)),
        *((name, 0) for name in ("seeds", "total_steps", "num_envs", "lr", "target_every")),
        *((name, 0) for name in ("buffer_size", "batch_size", "train_every", "eval_episodes")),
        ("lr", math.inf),
        ("lr", 1e-60),
        ("gamma", 1.01),
        ("eps_end", 2),
        ("batch_size", 1.5),
        ("batch_size", True),
        ("hidden", (64, 0)),
        ("hidden", "64"),
        ("total_steps", 2**31),
        ("total_steps", 10_009),  # the first update is at step 10,010
        ("learning_starts", 200_000),
        ("train_every", 200_001),
        ("seed", 2**32),
        ("env", "Pong"),
    ],
)
def test_invalid_value_raises_with_setting_name(name, value):
    with pytest.raises(InputError, match=f"`{name}`"):
        Config(**{name: value})


def test_config_rejects_too_many_measurements():
    with pytest.raises(InputError, match="`log_every`"):
        Config(total_steps=10**9, log_every=1)


def test_equivalent_values_give_same_hash_and_repr():
    config = Config(total_steps=2e5, hidden=[np.int64(128), 128.0], eps_start=1, env="cartpole-v1")
    assert hash(config) == hash(Config())
    assert repr(config) == repr(Config())


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"double": False}, "DQN"),
        ({"n_step": 3, "dueling": True}, "double DQN (3-step, dueling)"),
        ({"munchausen": True, "head": "iqn"}, "munchausen DQN (iqn)"),
        ({"loss": "own:my_loss"}, "DQN (my_loss)"),
        ({"pqn": True}, "PQN"),
        ({"pqn": True, "dueling": True, "loss": "own:my_loss"}, "PQN (dueling, my_loss)"),
    ],
)
def test_algorithm_name_lists_enabled_features(settings, expected):
    assert Config(**settings).algorithm == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"env": "MountainCar-v0"}, (-110, -200, -200, 0)),
        (
            {"env": "MountainCar-v0", "env_params": {"max_steps_in_episode": 999}},
            (None, -999, -999, 0),
        ),
        ({"env": "FrozenLake-misc", "env_params": {"map_name": "8x8"}}, (None, -7, 0, 1)),
        ({"env": "own:Mine", "solved_at": 3}, (3, -19, -7, None)),
        ({"env": "Breakout-MinAtar"}, (None, -7, -7, None)),
    ],
)
def test_threshold_and_return_bounds_depend_on_env(settings, expected):
    assert make_scale(Config(**settings), [5, math.nan, -7]) == expected


@pytest.mark.parametrize(
    ("env", "env_params", "expected"),
    [
        ("MountainCar-v0", {"goal_position": 0.1}, None),
        ("Acrobot-v1", {"dt": 0.1}, None),
        ("CartPole-v1", {"length": 1}, 475),  # CartPole's does not depend on its physics
    ],
)
def test_env_params_remove_published_threshold(env, env_params, expected):
    assert make_synthetic_result([0], env=env, env_params=env_params).scale.solved == expected
