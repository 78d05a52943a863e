"""The selection of an adapter, and what an adapter for another library must define."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from gymnasium import spaces

from purejaxdqn import InputError
from purejaxdqn.envs import factory
from purejaxdqn.envs.actions import ActionSpace
from purejaxdqn.envs.adapter import Adapter, RawStep
from purejaxdqn.envs.base import EnvSpec
from purejaxdqn.envs.spaces import convert_observation_space


@dataclasses.dataclass(frozen=True, eq=False)
class CountingEnv(Adapter):
    """A minimal adapter, which never reports termination or truncation."""

    time_limit: int

    @property
    def unwrapped(self):
        return None

    def make_spec(self):
        return EnvSpec(
            observations=convert_observation_space(spaces.Box(0, 9, ())),
            actions=ActionSpace.from_space(spaces.Discrete(2)),
            time_limit=self.time_limit,
            trace_step=self.trace_step,
        )

    def reset_raw(self, key):
        return jnp.int32(0), jnp.int32(0)

    def step_raw(self, key, count, action, is_active):
        return RawStep(count + 1, count + 1, action, False, False, final_obs=count + 1)


def test_registered_adapter_gets_episode_bookkeeping(monkeypatch):
    entry = factory.AdapterEntry(
        matches=lambda source: source == "suite/counting",
        make=lambda source, params: CountingEnv(**params),
    )
    monkeypatch.setattr(factory, "ADAPTERS", (*factory.ADAPTERS, entry))
    env = factory.make_env("suite/counting", {"time_limit": 2})

    @jax.jit
    def take_two_steps(key):
        episode, first = env.step(key, env.reset(key), jnp.int32(1))
        episode, second = env.step(key, episode, jnp.int32(1))
        return episode, [first.truncated, second.truncated]

    episode, truncated = take_two_steps(jax.random.key(0))
    assert (episode.total_reward, episode.length, truncated) == (2, 2, [False, True])
    assert env.spec.transition_shapes.obs.dtype == jnp.float32
    assert env.spec.has_short_step and not env.spec.has_masks


def test_spec_traces_step_only_on_demand_and_once(monkeypatch):
    calls, step_raw = [], CountingEnv.step_raw

    def record_step(*arguments):
        calls.append(arguments)
        return step_raw(*arguments)

    monkeypatch.setattr(CountingEnv, "step_raw", record_step)
    spec = CountingEnv(time_limit=2).spec
    assert (spec.num_actions, spec.time_limit, len(calls)) == (2, 2, 0)
    assert spec.has_short_step and not spec.has_images
    assert len(calls) == 1


def test_object_without_adapter_is_rejected():
    with pytest.raises(InputError, match="invalid env: dict has no default_params"):
        factory.make_env({}, {})
