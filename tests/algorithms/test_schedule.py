"""Steps, updates, target updates and ε follow the settings, even if no period divides another."""

import dataclasses
import functools
import itertools

import jax
import numpy as np
import optax
import pytest
from algorithm_helpers import jit_unoptimized, train_seed
from helpers import SMALL, assert_same, make_test_algorithm, read_transitions, train_until
from hypothesis import given
from hypothesis import strategies as st
from tiny_envs import make_counter, make_ring

from purejaxdqn import Config, Hyper, make_train
from purejaxdqn.algorithms.blocks import make_blocks
from purejaxdqn.algorithms.custom.components import CustomComponents
from purejaxdqn.algorithms.metrics import make_log_schedule

BASE = Config(hidden=(), buffer_size=500, batch_size=2, lr=2, lr_end=1, lr_decay_steps=256)
CONFIGS = {
    "one env": BASE.replace(train_every=10, learning_starts=20),
    "soft target": BASE.replace(
        num_envs=3, train_every=10, learning_starts=7, updates_per_round=3, tau=0.25
    ),
    "many envs": BASE.replace(num_envs=16, train_every=3, learning_starts=0),
    "long rounds": BASE.replace(train_every=131, learning_starts=50, updates_per_round=2),
}


def make_summing_optimizer(learning_rate):
    """Return an optimiser that adds `learning_rate` to each weight, whatever its gradient is."""
    return optax.stateless(lambda grads, _: jax.tree.map(lambda x: 0 * x + learning_rate, grads))


@functools.cache
def make_summing_algorithm(config_name):
    """Return DQN in which each weight sums the learning rates, and each observation is its step."""
    algorithm = make_test_algorithm(CONFIGS[config_name], CustomComponents(make_counter()))
    agent = dataclasses.replace(algorithm.agent, make_optimizer=make_summing_optimizer)
    return dataclasses.replace(algorithm, agent=agent)


@functools.cache
def compile_summing_algorithm(config_name):
    """Return an initial state whose weights are 0, and the compiled `train_until`."""
    algorithm = make_summing_algorithm(config_name)

    @jit_unoptimized
    def init_with_zeros(key):
        state = algorithm.init(key)
        zeros = optax.tree.zeros_like(state.learner.online)
        return state._replace(learner=state.learner._replace(online=zeros, target=zeros))

    train = jit_unoptimized(functools.partial(train_until, algorithm))
    return init_with_zeros(jax.random.key(0)), train


@pytest.mark.parametrize("config_name", CONFIGS)
@given(
    stop_steps=st.lists(st.integers(1, 450), min_size=1, max_size=3),
    target_every=st.integers(1, 99),
)
def test_schedule_matches_a_python_loop(config_name, stop_steps, target_every):
    config = CONFIGS[config_name].replace(target_every=target_every)
    state, train = compile_summing_algorithm(config_name)
    for stop_step in sorted(stop_steps):
        state = train(Hyper.of(config), state, stop_step)
    state = jax.device_get(state)

    step_count = len(range(0, max(stop_steps), config.num_envs)) * config.num_envs
    update_count = online_weight = target_weight = 0
    for step in itertools.count(1):
        if step > config.learning_starts and step % config.train_every == 0:
            if step > step_count:  # the state holds the target that the next update will use
                break
            update_count += config.updates_per_round
            online_weight += config.updates_per_round * max(2 - step / 256, 1)
        if step % target_every == 0:
            target_weight = config.tau * online_weight + (1 - config.tau) * target_weight

    assert (state.step, state.update_count) == (step_count, update_count)
    assert state.learner.online["head"]["bias"][0] == online_weight
    expected_target = target_weight if config.tau == 1 else pytest.approx(target_weight)
    assert state.learner.target["head"]["bias"][0] == expected_target
    # The first column of a row is its observation.
    stored_obs = state.replay.rows[:step_count, 0]
    assert stored_obs.tolist() == [step // config.num_envs for step in range(step_count)]


@pytest.mark.parametrize("config_name", CONFIGS)
@pytest.mark.parametrize("log_every", [1, 77, 1_311])
def test_blocks_reach_every_log_step(config_name, log_every):
    config = CONFIGS[config_name].replace(total_steps=5_000, log_every=log_every)
    algorithm, log_steps = make_summing_algorithm(config_name), make_log_schedule(config).steps
    state_shapes = jax.eval_shape(algorithm.init, jax.random.key(0))
    blocks = make_blocks(algorithm.agent, state_shapes, log_steps)
    for step, log_step in itertools.pairwise([0, *log_steps]):
        for _ in range(blocks.blocks_per_interval):
            step = blocks.get_end_step(step)
        assert step >= log_step


def test_default_periods_give_the_expected_counts():
    config = Config(hidden=(), batch_size=1, eval_episodes=1)
    trained = jax.device_get(jit_unoptimized(make_train(config))(jax.random.key(0)))
    assert (trained.env_steps, trained.updates, trained.target_syncs) == (200_000, 19_000, 400)


def test_result_does_not_depend_on_where_training_pauses():
    config = SMALL.replace(num_envs=3, train_every=10)
    algorithm = make_test_algorithm(config)
    train = jit_unoptimized(functools.partial(train_until, algorithm, Hyper.of(config)))
    state = initial_state = jit_unoptimized(algorithm.init)(jax.random.key(0))
    for stop_step in (1, 199, 200, 333, 334, 700, 1_000):
        state = train(state, stop_step)
    assert_same(state, train(initial_state, 1_000))


def test_epsilon_decays_linearly():
    steps = np.array([0, 1, 50_000, 99_999, 100_000, 10**9])
    expected = np.maximum(0.05, 1 - 0.95 * steps / 100_000)
    np.testing.assert_allclose(Hyper.of(Config()).compute_epsilon(steps), expected, rtol=1e-6)
    assert Hyper.of(Config(eps_decay_steps=0)).compute_epsilon(0) == np.float32(0.05)


def test_learning_rate_and_importance_exponent_follow_their_schedules():
    steps = np.array([0, 50_000, 200_000, 10**9])
    assert_same(Hyper.of(Config()).compute_learning_rate(steps), np.float32([2.5e-4] * 4))
    hyper = Hyper.of(Config(lr=1, lr_decay_steps=200_000))
    assert hyper.compute_learning_rate(steps).tolist() == [1, 0.75, 0, 0]
    exponents = hyper.compute_importance_exponent(steps)
    np.testing.assert_allclose(exponents, [0.4, 0.55, 1, 1], rtol=1e-6)


def test_fraction_of_random_actions_follows_epsilon():
    config = Config(
        hidden=(),
        num_envs=50,
        buffer_size=40_000,
        learning_starts=50_000,
        eps_decay_steps=20_000,
        eps_end=0.2,
    )
    algorithm = make_test_algorithm(config, CustomComponents(make_ring(1, limit=5)))
    state = train_seed(algorithm, config, 40_000)
    head = state.learner.online["head"]
    greedy_action = np.argmax(head["kernel"] + head["bias"])  # the only observation is [1]
    is_not_greedy = read_transitions(algorithm.agent, state).action != greedy_action
    # Half of the random actions are the greedy one. The tolerance is four standard errors.
    fractions = is_not_greedy.reshape(4, -1).mean(axis=1)
    np.testing.assert_allclose(fractions, [0.4, 0.2, 0.1, 0.1], atol=0.02)
