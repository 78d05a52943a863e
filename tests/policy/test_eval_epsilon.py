"""`eval_epsilon`: random legal actions in a run's evaluations and in `evaluate`."""

import json

import jax
import numpy as np
import pytest
from algorithm_helpers import jit_unoptimized, make_agent
from gym_envs import Doors
from helpers import SMALL, assert_same
from tiny_envs import make_ring

from purejaxdqn import Config, InputError, evaluate, load_policy, run
from purejaxdqn.algorithms.evaluation import evaluate_greedy


@pytest.fixture(scope="module")
def explored(tmp_path_factory):
    return run(SMALL, eval_epsilon=0.5, out=tmp_path_factory.mktemp("explored"), progress=False)


def test_random_actions_have_probability_epsilon():
    """Each of the 10 steps has the reward 1 + action, and the greedy action is 0."""
    agent = make_agent(Config(hidden=()), env=make_ring(4, limit=10))
    params = {"head": {"kernel": np.zeros((4, 2), np.float32), "bias": np.float32([1, 0])}}
    scores = jit_unoptimized(
        lambda key: evaluate_greedy(agent.q_function, agent.env, params, key, 2_000, 0, epsilon=0.4)
    )(jax.random.key(0))
    assert scores.mean_return == pytest.approx(10 + 10 * 0.4 / 2, abs=0.15)  # 5 standard errors
    assert scores.predicted_value == 1


def test_random_actions_are_legal_and_uniform():
    """The reward is the action. The first room allows 0 and 1, and the second 1 and 2."""

    def select_last_legal(obs, action_mask):
        return np.flatnonzero(action_mask)[-1]

    scores = evaluate(select_last_legal, Doors, episodes=200, seeds=1, eval_epsilon=1)
    assert scores.eval_return[0] == pytest.approx(0.5 + 1.5, abs=0.25)  # 5 standard errors


def test_setting_changes_evaluations_and_not_training(explored, finished):
    assert_same(explored.params, finished.params)
    assert (explored.eval_return != finished.eval_return).any()


def test_evaluate_defaults_to_epsilon_of_run(explored, finished):
    stored = evaluate(explored.folder, episodes=5)
    assert "with ε = 0.5" in repr(stored)
    assert_same(stored.eval_return, evaluate(finished, episodes=5, eval_epsilon=0.5).eval_return)
    greedy = evaluate(explored, episodes=5, eval_epsilon=0)
    assert greedy.config.eval_epsilon == 0
    assert (greedy.eval_return != stored.eval_return).any()

    policy = load_policy(explored, seed=0)
    for other in (evaluate(policy, episodes=5), evaluate(policy, "CartPole-v1", episodes=5)):
        assert other.eval_return[0] == pytest.approx(stored.eval_return[0])
    with pytest.raises(InputError, match="`eval_epsilon` must be at most 1"):
        evaluate(explored, eval_epsilon=5)


def test_command_says_greedy_only_without_epsilon(explored, command):
    flags = "evaluate", explored.folder, "--episodes", 5
    assert "Return with ε = 0.5 over 5 fresh episodes" in command(*flags)[1]
    assert "Greedy return over 5 fresh episodes" in command(*flags, "--eval-epsilon", 0)[1]
    assert json.loads(command(*flags, "--json")[1])["eval_epsilon"] == 0.5
