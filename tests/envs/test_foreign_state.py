"""Custom gymnax environments with a typed key or an `__eq__` in their state, or foreign spaces."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fast_compilation import jit_unoptimized, make_key
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers.purerl import LogWrapper
from helpers import assert_same

from purejaxdqn import Config, InputError, resume, run
from purejaxdqn.envs.actions import ActionSpace
from purejaxdqn.envs.factory import make_env

PARAMS = environment.EnvParams(max_steps_in_episode=7)


class Position(NamedTuple):
    """Compares elementwise, as in Jumanji."""

    cell: Any

    def __eq__(self, other):
        return jnp.equal(self.cell, other.cell)


@struct.dataclass
class WalkState:
    time: Any
    position: Position
    key: Any


@dataclasses.dataclass
class Discrete:
    """Another package's space."""

    n: int
    shape: tuple = ()


@dataclasses.dataclass
class MultiDiscrete:
    nvec: list


class Walk(environment.Environment):
    """A random walk that samples from the key in its state, and has a single `done` flag."""

    def __init__(self, actions=None):
        self.actions = actions or Discrete(2)

    def reset_env(self, key, params):
        key = make_key(jax.random.key_data(key)[1])  # not the default implementation
        return jnp.int32(0), WalkState(jnp.int32(0), Position(jnp.int32(0)), key)

    def step_env(self, key, state, action, params):
        key = jax.random.fold_in(state.key, 1)
        cell = jnp.int32(jax.random.key_data(key)[0] % 5)
        state = WalkState(state.time + 1, Position(cell), key)
        done = state.time >= params.max_steps_in_episode
        return cell, state, jnp.float32(cell == jnp.array(action).sum()), done, {"cell": cell}

    def action_space(self, params):
        return self.actions

    def observation_space(self, params):
        return Discrete(5)


def test_state_with_typed_key_resumes_bitwise(tmp_path):
    config = Config.from_preset(
        "lesson", seeds=1, total_steps=200, hidden=(), learning_starts=20, log_every=100
    )
    options = {"env": (Walk(), PARAMS), "progress": False}
    expected = run(config, **options)
    # Step 100 is inside an episode, so the rest of that episode depends on the stored key.
    run(config.replace(total_steps=100), out=tmp_path, keep_state=True, **options)
    assert_same(resume(tmp_path, total_steps=200, **options).params, expected.params)


@pytest.mark.parametrize("env", [Walk(), LogWrapper(Walk())], ids=["plain", "wrapped"])
def test_step_keeps_key_implementation_and_returns_info(env):
    adapter, key = make_env((env, PARAMS), {}, info_names=("cell",)), jax.random.key(0)
    episode = jax.tree.map(np.asarray, adapter.reset(key))
    _, transition = jit_unoptimized(adapter.step)(key, episode, jnp.int32(0))
    expected, *_ = Walk().step_env(key, Walk().reset_env(key, PARAMS)[1], 0, PARAMS)
    assert transition.next_obs == transition.info[0] == expected
    assert adapter.spec.observations.leaf_specs.counts == 5


def test_foreign_multi_discrete_is_accepted_and_shaped_discrete_is_not():
    assert ActionSpace.from_space(MultiDiscrete([2, 3])).size == 6
    assert ActionSpace.from_space(spaces.Tuple([Discrete(2)] * 3)).size == 8
    with pytest.raises(InputError, match=r"not test_foreign_state.Discrete with shape \(3,\)"):
        make_env((Walk(Discrete(2, shape=(3,))), PARAMS), {})
