"""The Munchausen target, against hand-computed values."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from algorithm_helpers import jit_unoptimized

from purejaxdqn.algorithms.losses import Networks
from purejaxdqn.algorithms.munchausen import munchausen
from purejaxdqn.networks.heads import QuantileHead, ScalarHead
from purejaxdqn.replay.uniform import Batch

ALPHA, TAU = 0.5, 2
Q = [0, TAU * math.log(3)]  # so π is 1/4 and 3/4
SOFT_VALUE = TAU * math.log(4)  # τ log Σ exp(Q / τ)
BONUS = ALPHA * TAU * math.log(3 / 4)  # of action 1


def compute_target(q, next_q, action, discount=0.5, head=None, mask=None):
    """Return the target of one transition with a reward of 1.

    `q` and `next_q` are the target network's predictions. The online network predicts 0.
    """
    head = head or ScalarHead(jnp.square)

    class TargetReturningHead(type(head)):
        def compute_loss(self, predictions, next_predictions, batch):
            return batch.reward + batch.discount * next_predictions

    @jit_unoptimized
    def apply_loss(predictions):
        networks = Networks(lambda obs: 0 * predictions[obs], None, predictions.get)
        actions, rewards, discounts = np.array([action]), np.ones(1), np.array([discount])
        batch = Batch("obs", actions, rewards, discounts, "next_obs", 1, 0, mask, mask)
        stub_head = TargetReturningHead(**vars(head))
        return munchausen(networks, batch, stub_head, munchausen_alpha=ALPHA, munchausen_tau=TAU)

    predictions = {"obs": np.float32(q)[..., None], "next_obs": np.float32(next_q)[..., None]}
    return np.ravel(apply_loss(predictions)).tolist()


def test_target_adds_the_bonus_and_the_soft_value():
    assert compute_target(Q, Q, action=1) == pytest.approx([1 + BONUS + 0.5 * SOFT_VALUE])


def test_bonus_is_clipped():
    # τ log(1/4) is -2.8, which is clipped to -1.
    assert compute_target(Q, Q, action=0, discount=0) == pytest.approx([1 - ALPHA])


def test_single_legal_action_has_no_bonus_and_no_entropy():
    mask = np.array([[True, False]])
    assert compute_target(Q, [6, 1e6], action=0, mask=mask) == pytest.approx([1 + 0.5 * 6])


def test_each_quantile_keeps_its_offset_from_the_mean():
    quantiles = [[-4, 4], [Q[1], Q[1]]]  # the offsets of ±4 are weighted by π = 1/4
    expected = [1 + BONUS + 0.5 * (SOFT_VALUE + offset) for offset in (-1, 1)]
    actual = compute_target(quantiles, quantiles, action=1, head=QuantileHead((2,)))
    assert actual == pytest.approx(expected)
