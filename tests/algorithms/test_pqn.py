"""PQN: its λ-returns, the batches of its updates, and its settings."""

import jax
import numpy as np
import pytest
from algorithm_helpers import jit_unoptimized
from helpers import make_test_algorithm
from tiny_envs import make_ring

from purejaxdqn import Config, InputError, make_train, run
from purejaxdqn.algorithms.custom.components import CustomComponents
from purejaxdqn.algorithms.pqn import compute_lambda_returns
from purejaxdqn.replay.uniform import Batch

ONE_ROLLOUT = Config(pqn=True, num_envs=2, rollout_steps=4, epochs=3, minibatches=2, total_steps=8)


def test_lambda_returns_match_hand_computed_values():
    # At the second step, the first environment terminates and the second is truncated.
    rewards = np.float32([[1, 1], [2, 2], [3, 3], [4, 4]])
    discounts = np.float32([[0.5, 0.5], [0, 0.5], [0.5, 0.5], [0.5, 0.5]])
    next_values = np.float32([[10, 10], [np.inf, 20], [30, 30], [40, 40]])
    is_last = np.array([[0, 0], [1, 1], [0, 0], [1, 1]], bool)
    rollout = Batch(None, None, rewards.ravel(), discounts.ravel(), None, 1, 0)

    actual = jit_unoptimized(compute_lambda_returns)(rollout, next_values.ravel(), is_last, 0.25)

    fourth = 4 + 0.5 * 40
    third = 3 + 0.5 * (0.75 * 30 + 0.25 * fourth)
    seconds = [2, 2 + 0.5 * 20]
    firsts = [1 + 0.5 * (0.75 * 10 + 0.25 * second) for second in seconds]
    assert actual.tolist() == [*firsts, *seconds, third, third, fourth, fourth]


def test_all_updates_of_a_rollout_fit_returns_from_its_initial_weights():
    config = ONE_ROLLOUT.replace(
        hidden=(), gamma=0.5, td_lambda=1.0, eps_start=0, eps_end=0, lr=0.1
    )

    def compute_loss(online, target, batch):
        losses = (online(batch.obs)[:, 0] - batch.reward) ** 2
        return losses, {"target": batch.reward.mean(), "discount": batch.discount.mean()}

    key, env = jax.random.key(0), make_ring(1, limit=3)
    trained = jax.device_get(jit_unoptimized(make_train(config, env=env, loss=compute_loss))(key))
    algorithm = make_test_algorithm(config, CustomComponents(env))
    get_initial_head = jit_unoptimized(lambda key: algorithm.init(key).learner.online["head"])
    initial_head = jax.device_get(get_initial_head(key))

    initial_q = np.ravel(initial_head["kernel"] + initial_head["bias"])
    reward = 1 + initial_q.argmax()
    one_step_return = reward + 0.5 * initial_q.max()  # at the time limit and the rollout's end
    two_step_return = reward + 0.5 * one_step_return
    three_step_return = reward + 0.5 * two_step_return
    expected = np.mean([three_step_return, two_step_return, one_step_return, one_step_return])
    assert trained.metrics.target[0] == pytest.approx(expected)
    assert trained.metrics.discount[0] == 0
    assert (trained.updates, trained.target_syncs) == (6, 0)


def test_state_has_one_rollout_and_no_target_network():
    config = ONE_ROLLOUT.replace(num_envs=4, total_steps=1_000, buffer_size=999)
    state = jax.eval_shape(make_test_algorithm(config).init, jax.random.key(0))
    assert state.learner.target is None
    assert len(state.replay.rows) == 16


def test_pqn_setting_selects_the_pqn_preset():
    assert Config.from_preset("pqn") == Config.from_preset(pqn=True)
    assert Config.from_preset("pqn").algorithm == "PQN"


def test_invalid_and_unused_settings_are_rejected():
    with pytest.raises(InputError, match="a multiple of `minibatches` 3"):
        ONE_ROLLOUT.replace(minibatches=3)
    with pytest.raises(InputError, match="`batch_size` would change nothing with `pqn`"):
        run(ONE_ROLLOUT, batch_size=4)
    with pytest.raises(InputError, match="`td_lambda` would change nothing without `pqn`"):
        run(Config(), td_lambda=0.5)
