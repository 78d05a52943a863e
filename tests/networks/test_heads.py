"""The distributional heads, against their papers' pseudocode in Python loops."""

import functools
import math

import jax
import numpy as np
import pytest
from algorithm_helpers import jit_unoptimized, make_q_function
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.special import softmax

from purejaxdqn import Config
from purejaxdqn.networks.heads import CategoricalHead, QuantileHead
from purejaxdqn.replay.uniform import Batch

ATOM_COUNT = 13
PREDICTIONS, NEXT_PREDICTIONS = np.float32(
    2 * np.random.default_rng(0).normal(size=(2, ATOM_COUNT))
)

given_transitions = given(
    reward=st.floats(-9, 9, width=16),
    gamma=st.sampled_from([0, 0.5, 0.9, 1]),
    terminated=st.booleans(),
)


@functools.partial(jit_unoptimized, static_argnums=0)
def compute_loss_and_gradient(head, reward, discount):
    """Return the loss and the error of `PREDICTIONS`, and the gradient of that loss."""

    def compute_loss(predictions):
        batch = Batch(None, None, reward[None], discount[None], None, 1, 0)
        loss = head.compute_loss(predictions[:, None], NEXT_PREDICTIONS[:, None], batch)
        return loss.losses[0], loss.errors[0]

    (loss, error), gradient = jax.value_and_grad(compute_loss, has_aux=True)(PREDICTIONS)
    return loss, error, gradient


@given_transitions
@example(reward=1, gamma=1, terminated=False)  # every return equals an atom
@example(reward=4, gamma=0.5, terminated=True)  # every return equals the last atom
def test_c51_loss_matches_pseudocode(reward, gamma, terminated):
    v_min, v_max, atom_spacing = -2, 4, 0.5
    discount = 0 if terminated else gamma
    target_probs = np.zeros(ATOM_COUNT)
    atoms = np.linspace(v_min, v_max, ATOM_COUNT)
    for atom, prob in zip(atoms, softmax(NEXT_PREDICTIONS), strict=True):
        position = (np.clip(reward + discount * atom, v_min, v_max) - v_min) / atom_spacing
        lower_index = min(math.floor(position), ATOM_COUNT - 2)
        target_probs[lower_index] += prob * (lower_index + 1 - position)
        target_probs[lower_index + 1] += prob * (position - lower_index)
    probs, support = softmax(PREDICTIONS), target_probs > 0
    kl_divergence = target_probs[support] @ np.log(target_probs[support] / probs[support])

    head = CategoricalHead((ATOM_COUNT,), v_min, v_max)
    loss, error, gradient = compute_loss_and_gradient(head, float(reward), float(discount))

    assert float(loss) == pytest.approx(-target_probs @ np.log(probs), abs=1e-4)
    assert float(error) == pytest.approx(kl_divergence, abs=1e-4)
    # This holds only if the head's target sums to 1.
    np.testing.assert_allclose(gradient, probs - target_probs, atol=1e-5)


@given_transitions
def test_quantile_loss_matches_pseudocode(reward, gamma, terminated):
    discount = 0 if terminated else gamma
    expected_loss, expected_gradient = 0, np.zeros(ATOM_COUNT)
    for index, quantile in enumerate(PREDICTIONS):
        tau = (index + 0.5) / ATOM_COUNT
        for next_quantile in NEXT_PREDICTIONS:
            td_error = reward + discount * next_quantile - quantile
            weight = (1 - tau if td_error < 0 else tau) / ATOM_COUNT
            huber_loss = td_error**2 / 2 if abs(td_error) <= 1 else abs(td_error) - 0.5
            expected_loss += weight * huber_loss
            expected_gradient[index] -= weight * min(max(td_error, -1), 1)

    head = QuantileHead((ATOM_COUNT,))
    loss, error, gradient = compute_loss_and_gradient(head, float(reward), float(discount))

    np.testing.assert_allclose([loss, error], expected_loss, rtol=1e-4)
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-5)


def test_q_value_is_the_mean_of_the_distribution():
    logits = np.log([[0.5], [0.25], [0.25]])
    (q,) = jit_unoptimized(CategoricalHead((3,), 0, 10).compute_q)(logits).tolist()
    assert q == pytest.approx(3.75)
    assert QuantileHead((3,)).compute_q(np.array([[1, 2, 9], [0, 0, 3]]).T).tolist() == [4, 1]


@pytest.mark.parametrize(
    ("settings", "expected_range"),
    [
        ({}, (0, 100)),
        ({"gamma": 0.999}, (0, 1_000)),
        ({"gamma": 1}, (0, 500)),
        ({"v_min": -5}, (-5, 100)),
        ({"env": "MountainCar-v0", "gamma": 0.98}, (-50, 0)),
        ({"env": "FrozenLake-misc"}, (0, 1)),
        ({"env": "Breakout-MinAtar", "gamma": 0.5}, (0, 1)),
    ],
)
def test_atoms_span_the_returns_of_the_environment(settings, expected_range):
    head = make_q_function(Config(head="c51", **settings)).head
    assert (head.v_min, head.v_max) == expected_range
