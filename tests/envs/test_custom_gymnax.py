"""Custom gymnax environments: their validation, their wrappers, and a single `done` flag."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from fast_compilation import jit_unoptimized
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers.compat import LegacyStepAPIWrapper
from gymnax.wrappers.purerl import GymnaxWrapper, LogWrapper
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tiny_envs import Ring, RingState

from purejaxdqn import Config, InputError, load_policy, make_train, run
from purejaxdqn.algorithms.factory import make_q_function
from purejaxdqn.envs.factory import make_env

QUICK = Config(
    seeds=1,
    hidden=(16,),
    total_steps=2_000,
    learning_starts=50,
    train_every=1,
    target_every=50,
    batch_size=32,
    buffer_size=500,
    lr=5e-3,
    gamma=0.5,
    eps_end=1,
    log_every=500,
    eval_episodes=2,
)
# For tests that need a training loop, but no learning.
LINEAR = QUICK.replace(hidden=(), train_every=50, batch_size=2)


def make_params(time_limit):
    return environment.EnvParams(max_steps_in_episode=time_limit)


def collect_transitions(source, step_count):
    """Return the first transitions of `source`, which is called as the training loop calls it."""
    env = make_env(source, {})

    def take_step(episode, key):
        next_episode, transition = env.step(key, episode, jnp.int32(0))
        new_episode = env.auto_reset(episode, next_episode, transition, env.precompute_reset(key))
        return optax.tree.where(transition.done, new_episode, next_episode), transition

    @jit_unoptimized
    def take_steps(keys):
        return jax.lax.scan(take_step, env.reset(keys[0]), keys)[1]

    return jax.device_get(take_steps(jax.random.split(jax.random.key(0), step_count)))


class Blank(Ring):
    """Observes zeros of the shape `shape`."""

    def __init__(self, shape):
        self.shape = shape

    def reset_env(self, key, params):
        return jnp.zeros(self.shape), RingState(time=0, cell=0)

    def step_env(self, key, state, action, params):
        return jnp.zeros(self.shape), state.replace(time=state.time + 1), 0.0, False, {}


@settings(max_examples=8)
@given(
    st.lists(st.integers(1, 30), min_size=3, max_size=3) | st.lists(st.integers(1, 4), max_size=4)
)
@example([40, 40, 1])
@example([84, 84, 2])
@example([4, 30, 28])  # channels first
def test_q_values_depend_on_every_observation_element(shape):
    env = make_env((Blank(shape), make_params(9)), {})
    q_function = make_q_function(Config(hidden=(3,), channels=1), env.spec)
    # With positive weights every ReLU is active, so a zero gradient means a missing connection.
    params = jax.tree.map(lambda x: np.full(x.shape, 0.1, x.dtype), q_function.param_shapes)
    compute_gradient = jit_unoptimized(jax.grad(lambda x: q_function.compute_q(params, x).sum()))
    assert (np.asarray(compute_gradient(np.ones((1, *shape), np.float32))) > 0).all()


class StepIndex(Ring):
    """Observes its step count as a state index, and declares the observation space `space`."""

    def __init__(self, space):
        self.space = space

    def reset_env(self, key, params):
        return jnp.int32(0), RingState(time=0, cell=0)

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        return jnp.int32(state.time), state, 1.0, False, {}

    def observation_space(self, params):
        return self.space


@pytest.mark.parametrize(
    ("env", "time_limit", "message"),
    [
        (StepIndex(spaces.Discrete(5)), 9, "outside 0 to 4.*observation_space"),
        (StepIndex(spaces.Box(0, math.inf, (), jnp.int32)), 9, r"space must be Discrete\(n\)"),
        (StepIndex(spaces.Discrete(2**31 - 1)), 9, "observation_space.*up to 1,000,000"),
        (Ring(2, -1), math.inf, "max_steps_in_episode .* from 1 to 1,000,000,000"),
        (Ring(2, -1), None, "max_steps_in_episode .* must be an integer"),
        (Blank((0,)), 9, "must hold real numbers"),
    ],
)
def test_invalid_environment_error_names_field_and_valid_values(env, time_limit, message):
    with pytest.raises(InputError, match=message):
        make_train(QUICK, env=(env, make_params(time_limit)))


def test_observation_outside_space_is_detected_during_training():
    env = StepIndex(spaces.Discrete(700)), make_params(900)
    with pytest.raises(InputError, match="outside 0 to 699"):
        run(LINEAR, env=env, progress=False)
    trained = jit_unoptimized(make_train(LINEAR, env=env))(jax.random.key(0))
    assert trained.metrics.diverged.tolist() == [False, True, True, True]


def test_training_keys_support_poisson_sampling():
    """JAX implements `poisson` for only one type of key."""

    class PoissonReward(Ring):
        def step_env(self, key, *arguments):
            obs, state, _, *rest = super().step_env(key, *arguments)
            return obs, state, jax.random.poisson(key, 4.0), *rest

    config = LINEAR.replace(total_steps=100, log_every=10)
    train = jit_unoptimized(make_train(config, env=(PoissonReward(2, -1), make_params(10))))
    mean_rewards = np.asarray(train(jax.random.key(0)).metrics.episode_return) / 10
    assert 2 < mean_rewards.mean() < 6 and mean_rewards.std() > 0


@struct.dataclass
class CountingState:
    inner: Any
    episode_count: Any


class EpisodeCountReward(GymnaxWrapper):
    """Replaces each reward by the number of episodes that have ended."""

    def reset(self, key, params):
        obs, inner = self._env.reset(key, params)
        return obs, CountingState(inner, jnp.int32(0))

    def step(self, key, state, action, params):
        obs, inner, _, *done_flags, info = self._env.step(key, state.inner, action, params)
        done = functools.reduce(jnp.logical_or, done_flags)
        next_state = CountingState(inner, state.episode_count + done)
        return obs, next_state, state.episode_count, *done_flags, info


@pytest.mark.parametrize("inner", [Ring(5, -1), Ring(5, 2), LegacyStepAPIWrapper(Ring(5, -1))])
def test_wrapper_state_persists_across_episodes(inner):
    transitions = collect_transitions((EpisodeCountReward(inner), make_params(2)), 7)
    assert transitions.reward.tolist() == [0, 0, 1, 1, 2, 2, 3]
    assert transitions.obs.argmax(axis=1).tolist() == [0, 1, 0, 1, 0, 1, 0]


def test_evaluation_copies_wrapper_state_without_modifying_it():
    config = LINEAR.replace(total_steps=100, log_every=50, eval_every=50)
    env = EpisodeCountReward(Ring(5, -1)), make_params(2)
    metrics = run(config, env=env, progress=False).metrics
    # An evaluation first ends its copy of the current episode, so it counts 26 and then 51.
    assert metrics.eval_return.tolist() == [[2 * 26, 2 * 51]]
    assert metrics.episode_return.tolist() == [[2 * 12, 2 * 37]]


def test_termination_by_wrapper_resets_inner_environment():
    class TerminatesEarly(GymnaxWrapper):
        def step(self, *arguments):
            obs, state, reward, _, *rest = self._env.step(*arguments)
            return obs, state, reward, state.cell == 2, *rest

    transitions = collect_transitions((TerminatesEarly(Ring(5, -1)), make_params(9)), 5)
    assert transitions.obs.argmax(axis=1).tolist() == [0, 1, 0, 1, 0]


class LegacyRing(Ring):
    """A `Ring` with the API of gymnax before 1.1: `done` includes the time limit."""

    def step_env(self, key, state, action, params):
        obs, state, reward, terminated, info = super().step_env(key, state, action, params)
        return obs, state, reward, terminated | self.is_at_limit(state, params), info

    def is_at_limit(self, state, params):
        return state.time >= params.max_steps_in_episode


class HardCodedLimitRing(LegacyRing):
    def is_at_limit(self, state, params):
        return state.time >= 3


LEGACY_STYLES = {
    "step_env": LegacyRing,
    "hard-coded limit": HardCodedLimitRing,
    "wrapped": lambda *arguments: LogWrapper(LegacyRing(*arguments)),
    "five results": lambda *arguments: LegacyStepAPIWrapper(LegacyRing(*arguments)),
    "five results from six": lambda *arguments: LegacyStepAPIWrapper(Ring(*arguments)),
}


@pytest.mark.parametrize("style", LEGACY_STYLES)
@pytest.mark.parametrize("terminates", [False, True])
def test_done_flag_is_split_into_terminated_and_truncated(style, terminates):
    env = LEGACY_STYLES[style](5, 3 if terminates else -1)
    transitions = collect_transitions((env, make_params(3)), 7)
    cells, next_cells = transitions.obs.argmax(axis=1), transitions.next_obs.argmax(axis=1)
    assert cells.tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert transitions.terminated.tolist() == [False, False, terminates] * 2 + [False]
    assert transitions.truncated.tolist() == [False, False, not terminates] * 2 + [False]
    assert (next_cells == cells + 1)[~transitions.terminated].all()


def test_legacy_environment_learns_infinite_horizon_values():
    result = run(QUICK, env=(LegacyRing(2, -1), make_params(3)), progress=False)
    np.testing.assert_allclose(load_policy(result).q_values(np.eye(2)), [[3, 4]] * 2, atol=0.05)
    assert result.eval_return.tolist() == [6]


def test_observable_time_limit_terminates():
    class ObservesTime(LegacyRing):
        def step_env(self, *arguments):
            _, state, *rest = super().step_env(*arguments)
            return jax.nn.one_hot(state.time, self.cells), state, *rest

    transitions = collect_transitions((ObservesTime(5, -1), make_params(3)), 3)
    assert transitions.terminated.tolist() == [False, False, True]


def test_hard_coded_limit_observable_through_other_field_terminates():
    transitions = collect_transitions((HardCodedLimitRing(5, -1), make_params(9)), 3)
    assert transitions.terminated.tolist() == [False, False, True]


def test_done_flag_independent_of_time_limit_is_rejected():
    class Opaque(Ring):
        def reset(self, key, params):
            return jnp.zeros(1), jnp.int32(0)

        def step(self, key, count, action, params):
            return jnp.zeros(1), (count + 1) % 3, 1.0, count == 2, {}

    with pytest.raises(InputError, match="truncation cannot be distinguished from termination"):
        make_train(QUICK, env=(Opaque(1, -1), make_params(3)))


@pytest.mark.parametrize("wrap", [lambda env: env, LogWrapper])
def test_environment_params_can_be_traced(wrap):
    @struct.dataclass
    class Params(environment.EnvParams):
        reward: float = 1.0

    class RewardFromParams(LegacyRing):
        def step_env(self, key, state, action, params):
            obs, state, _, *rest = super().step_env(key, state, action, params)
            return obs, state, params.reward, *rest

    def compute_final_return(reward):
        config = Config(hidden=(), total_steps=20, learning_starts=0, buffer_size=9)
        train = make_train(config, env=(wrap(RewardFromParams(2, -1)), Params(3, reward)))
        return train(jax.random.key(0)).eval_return

    assert jit_unoptimized(jax.vmap(compute_final_return))(np.float32([1, 2])).tolist() == [3, 6]


class TimedEnv(Ring):
    """Ends only when `is_done(time, time limit)`, and observes `observe(time)`."""

    def __init__(self, is_done, observe):
        self.is_done, self.observe = is_done, observe

    def reset_env(self, key, params):
        return jnp.float32([self.observe(0)]), RingState(time=0, cell=0)

    def step_env(self, key, state, action, params):
        time = state.time + 1
        done = self.is_done(time, params.max_steps_in_episode)
        return jnp.float32([self.observe(time)]), RingState(time, state.cell + 1), 1.0, done, {}


class AutoResetTimedEnv(TimedEnv):
    def step(self, key, state, action, params):
        obs, state, reward, done, info = self.step_env(key, state, action, params)
        obs, state = optax.tree.where(done, self.reset_env(key, params), (obs, state))
        return obs, state, reward, done, info


@pytest.mark.parametrize(
    ("env_type", "is_done", "observe", "length"),
    [
        (TimedEnv, lambda time, limit: time >= limit, lambda time: time % 3, 8),
        (TimedEnv, lambda time, limit: time >= limit, lambda time: time <= 1, 8),
        (TimedEnv, lambda time, limit: time == limit - 1, lambda time: 0, 7),
        (TimedEnv, lambda time, limit: time >= 4, lambda time: 0, 4),
        (AutoResetTimedEnv, lambda time, limit: time > limit, lambda time: 0, 9),
    ],
)
def test_unobservable_time_limit_truncates(env_type, is_done, observe, length):
    transitions = collect_transitions((env_type(is_done, observe), make_params(8)), 9)
    assert not transitions.terminated.any()
    assert transitions.truncated.argmax() == length - 1
