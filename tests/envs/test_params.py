"""The validation of `env_params` for gymnax environments."""

import dataclasses
import math
import re

import gymnax
import jax
import numpy as np
import pytest

from purejaxdqn.envs.gymnax.adapter import make_builtin_env
from purejaxdqn.envs.gymnax.params import apply_overrides, get_field_types
from purejaxdqn.envs.registry import COUNT_PARAMS, ENVIRONMENTS
from purejaxdqn.errors import InputError


def test_overrides_set_constructor_arguments_and_fields():
    lake = make_builtin_env("FrozenLake-misc", {"desc": "SFF/FHG", "max_steps_in_episode": 1e3})
    assert lake.env.observation_space(lake.params).n == 6
    assert repr(lake.params.max_steps_in_episode) == "1000"
    assert repr(make_builtin_env("CartPole-v1", {"gravity": 2}).params.gravity) == "2.0"


def test_lists_set_array_fields_and_the_rows_of_a_map():
    torque = make_builtin_env(
        "Acrobot-v1", {"available_torque": [-2, 0, 2]}
    ).params.available_torque
    assert (torque.dtype, torque.tolist()) == (np.float32, [-2, 0, 2])
    lake = make_builtin_env("FrozenLake-misc", {"desc": ["SFF", "FHG"]})
    assert lake.env.observation_space(lake.params).n == 6


@pytest.mark.parametrize(
    ("env_id", "overrides", "message"),
    [
        ("CartPole-v1", {"lenght": 1}, "did you mean length? This environment takes force_mag, "),
        ("CartPole-v1", {"total_mass": 2}, "derived from masscart and masspole"),
        ("CartPole-v1", {"polemass_length": 2}, "derived from masspole and length"),
        ("CartPole-v1", {"masspole": 0}, "masspole must be above 0"),
        ("CartPole-v1", {"tau": 1e-60}, "tau must be above 0"),
        ("CartPole-v1", {"length": "long"}, "must be a number, not 'long'"),
        ("CartPole-v1", {"length": True}, "must be a number"),
        ("CartPole-v1", {"length": math.nan}, "finite"),
        ("CartPole-v1", {"length": 1e39}, "finite"),
        ("CartPole-v1", {"length": 1e30, "masspole": 1e30}, "polemass_length must be a finite"),
        ("CartPole-v1", {"max_steps_in_episode": 1.5}, "an integer"),
        ("CartPole-v1", {"max_steps_in_episode": 0}, "from 1 to 1,000,000,000"),
        ("CartPole-v1", {"max_steps_in_episode": 2e9}, "from 1 to 1,000,000,000"),
        ("Acrobot-v1", {"link_length_2": 2}, "no effect"),
        ("Acrobot-v1", {"available_torque": 2}, "not a scalar"),
        ("MountainCar-v0", {"goal_position": 0.7}, "unreachable"),
        ("FrozenLake-misc", {"slippery": False}, "takes desc, is_slippery"),
        ("FrozenLake-misc", {"is_slippery": "maybe"}, "true or false"),
        ("FrozenLake-misc", {"map_name": "5x5"}, "one of 4x4, 8x8"),
        ("Acrobot-v1", {"available_torque": [1, 2]}, "must have shape (3,)"),
        ("Acrobot-v1", {"available_torque": [1, 2, None]}, "must be a number"),
        ("Acrobot-v1", {"available_torque": [1, 2, [3]]}, "must be a number"),
        ("CartPole-v1", {"length": [1]}, "must be a number"),
        ("CartPole-v1", {"length": None}, "must be a number"),
        ("FrozenLake-misc", {"is_slippery": {"a": 1}}, "true or false"),
        ("FrozenLake-misc", {"desc": ["SG", 4]}, "a list of strings"),
        ("FrozenLake-misc", {"desc": 4}, "must be a string"),
        ("FrozenLake-misc", {"desc": "SF/G"}, "rectangular"),
        ("FrozenLake-misc", {"desc": "S" + "F" * 100 + "G"}, "at most 100"),
        ("FrozenLake-misc", {"desc": "SG", "map_name": "8x8"}, "set only one"),
        ("FrozenLake-misc", {"is_slippery": False, "success_rate": 0.5}, "no effect"),
        ("DeepSea-bsuite", {"size": 100_000}, "from 2 to 100"),
        ("UmbrellaChain-bsuite", {"max_steps_in_episode": 5}, "at least the chain's 10 steps"),
        ("Breakout-MinAtar", {"sticky_action_prob": 1.5}, "from 0 to 1"),
        ("Seaquest-MinAtar", {"ramp_interval": 5}, "no effect"),
    ],
)
def test_invalid_override_is_rejected(env_id, overrides, message):
    with pytest.raises(InputError, match=f"^`env_params` .*{re.escape(message)}"):
        make_builtin_env(env_id, overrides)


@dataclasses.dataclass(frozen=True)
class CustomParams:
    length: float = 1
    cells: "int" = 3  # noqa: UP037 (an annotation may be a string)
    wind: jax.Array = dataclasses.field(default_factory=lambda: np.float32(0.5))
    max_steps_in_episode: int = 10


def test_custom_params_are_checked_only_by_type():
    overrides = {"length": -0.5, "cells": 4, "wind": 2}
    assert apply_overrides(CustomParams(), overrides) == CustomParams(**overrides)
    for invalid in [{"cells": 0.5}, {"cells": 2**31}, {"max_steps_in_episode": 0}, {"cell": 1}]:
        with pytest.raises(InputError, match="`env_params`"):
            apply_overrides(CustomParams(), invalid)
    with pytest.raises(InputError, match="only change a dataclass"):
        apply_overrides({"length": 1}, {"length": 2})


def test_dependent_fields_are_derived_for_params_from_gymnax_make():
    _, params = gymnax.make("CartPole-v1")
    params = apply_overrides(params, {"masspole": 0.5, "length": 1.0})
    assert (params.total_mass, params.polemass_length) == (1.5, 0.5)


@pytest.mark.parametrize("env_id", ENVIRONMENTS)
def test_registry_declares_time_limit_and_integer_params(env_id):
    params = make_builtin_env(env_id, {}).params
    assert ENVIRONMENTS[env_id].time_limit in (None, params.max_steps_in_episode)
    field_types = get_field_types(params)
    assert {name for name in field_types if field_types[name] is int} <= COUNT_PARAMS
