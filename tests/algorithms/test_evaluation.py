"""Greedy evaluation: the return, the predicted value and the true value."""

import jax
import numpy as np
import pytest
from algorithm_helpers import jit_unoptimized, make_agent
from gymnax.wrappers.purerl import GymnaxWrapper
from tiny_envs import make_ring

from purejaxdqn import Config
from purejaxdqn.algorithms.evaluation import evaluate_greedy

# In the four cells, the greedy actions have the Q-values 3, 6, 9, 50 and the rewards 2, 1, 2, 2.
Q_TABLE = {"head": {"kernel": np.float32([[0, 3], [6, 0], [0, 9], [0, 50]]), "bias": np.zeros(2)}}


def compile_evaluation(env):
    """Return a function from gamma to the mean return, the predicted value and the true value."""
    agent = make_agent(Config(hidden=()), env=env)

    @jit_unoptimized
    def evaluate(gamma):
        scores = evaluate_greedy(agent.q_function, agent.env, Q_TABLE, jax.random.key(0), 2, gamma)
        return scores.mean_return, scores.predicted_value, scores.true_value

    return lambda gamma: tuple(map(float, evaluate(gamma)))


def test_true_value_ends_at_termination():
    evaluate = compile_evaluation(make_ring(4, 9, 3))  # terminates at the third step
    assert evaluate(0.5) == pytest.approx((5, 6, (3 + 2 + 2) / 3))
    assert evaluate(1.0) == pytest.approx((5, 6, (5 + 3 + 2) / 3))


def test_true_value_continues_past_the_time_limit_but_the_return_does_not():
    evaluate, rewards = compile_evaluation(make_ring(4, limit=3)), np.tile([2, 1, 2, 2], 1_000)
    for gamma in (0.0, 0.5, 0.99):
        returns = [rewards[step:] @ gamma ** np.arange(len(rewards) - step) for step in range(3)]
        assert evaluate(gamma) == pytest.approx((5, 6, np.mean(returns)), rel=1e-3)
    assert evaluate(1.0) == pytest.approx((5, 6, np.nan), nan_ok=True)


def test_true_value_is_nan_if_a_wrapper_resets_at_the_time_limit():
    env, params = make_ring(4, limit=3)
    evaluate = compile_evaluation((GymnaxWrapper(env), params))
    assert evaluate(0.5) == pytest.approx((5, 6, np.nan), nan_ok=True)
