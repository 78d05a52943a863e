"""A target bootstraps after truncation at a time limit, but not after termination."""

import jax
import numpy as np
import pytest
from algorithm_helpers import jit_unoptimized, make_q_function, train_seed
from helpers import make_test_algorithm, read_transitions
from tiny_envs import make_ring

from purejaxdqn import Config, make_train
from purejaxdqn.algorithms.custom.components import CustomComponents


@pytest.mark.parametrize(("terminal_cell", "terminated"), [(-1, False), (3, True)])
def test_buffer_stores_the_final_observation_and_not_the_reset(terminal_cell, terminated):
    config = Config(hidden=(), buffer_size=20)
    algorithm = make_test_algorithm(config, CustomComponents(make_ring(5, 3, terminal_cell)))
    state = train_seed(algorithm, config, 7)
    stored = read_transitions(algorithm.agent, state)
    assert stored.obs.argmax(axis=1).tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert stored.next_obs.argmax(axis=1).tolist() == [1, 2, 3, 1, 2, 3, 1]
    assert stored.terminated.tolist() == [False, False, terminated] * 2 + [False]
    assert stored.truncated.tolist() == [False, False, not terminated] * 2 + [False]
    assert state.actors.sums.tolist() == [[2, stored.reward[:6].sum(), 6]]


@pytest.mark.parametrize(
    ("cell_count", "terminal_cell", "expected_q"),
    [
        # The best action's reward is 2. Without termination, its value is always 2 / (1 - 0.5).
        (2, -1, [[3, 4], [3, 4]]),
        # With termination at the third step, its values are 2 + 1.5, 2 + 1 and 2.
        (4, 3, [[2.5, 3.5], [2, 3], [1, 2]]),
    ],
    ids=["truncation", "termination"],
)
def test_every_seed_learns_the_exact_q_values(cell_count, terminal_cell, expected_q):
    config = Config(
        hidden=(16, 16),
        total_steps=3_000,
        learning_starts=50,
        train_every=1,
        target_every=50,
        batch_size=32,
        buffer_size=500,
        lr=1e-3,
        gamma=0.5,
        eps_end=1,
        eval_episodes=7,  # 42 * (1 / 7) is not 6 in float32
    )
    env = make_ring(cell_count, 3, terminal_cell)
    train, q_function = make_train(config, env=env), make_q_function(config, env=env)
    obs = np.eye(cell_count, dtype=np.float32)[: len(expected_q)]

    @jit_unoptimized
    @jax.vmap
    def learn_q_values(key):
        trained = train(key)
        return q_function.compute_q(trained.params, obs), trained.eval_return

    actual_q, eval_return = learn_q_values(jax.random.split(jax.random.key(0), 4))
    np.testing.assert_allclose(actual_q, [expected_q] * 4, atol=0.05)
    assert eval_return.tolist() == [6] * 4
