"""Munchausen DQN (Vieillard et al., 2020): the log-policy of the action is added to the reward.

The policy π is the softmax of the target network's Q-values at temperature τ. The target is

    r + α clip(τ log π(a|s), -1, 0) + γ Σ π(a'|s') (Q(s', a') - τ log π(a'|s'))

With quantiles, each one replaces Q in the sum, as in the paper's M-IQN. There π comes from a
sample of quantiles that is independent of those in the sum.
"""

import jax
import jax.numpy as jnp
from jax import Array

from purejaxdqn.algorithms.losses import Networks, gather_action_values, mask_illegal_actions
from purejaxdqn.networks.heads import Head, Loss
from purejaxdqn.ops.matmul import sum_rows
from purejaxdqn.replay.uniform import Batch

MIN_BONUS = -1  # the paper's l₀; a log-policy has no lower bound


def munchausen(
    networks: Networks, batch: Batch, head: Head, *, munchausen_alpha: float, munchausen_tau: float
) -> Loss:
    """Return the loss against the target in this module's docstring.

    `munchausen_alpha` and `munchausen_tau` are its α and τ. The other arguments are as for
    `losses.q_learning`.
    """

    def compute_log_policy(q: Array, mask: Array | None) -> Array:
        return jax.nn.log_softmax(mask_illegal_actions(q, mask) / munchausen_tau, axis=0)

    log_policy = compute_log_policy(head.estimate_q(networks.target, batch.obs), batch.mask)
    log_prob_taken = gather_action_values(log_policy, batch.action)
    bonus = munchausen_alpha * jnp.maximum(munchausen_tau * log_prob_taken, MIN_BONUS)

    next_predictions = networks.target(batch.next_obs)
    next_q = head.estimate_q(networks.target, batch.next_obs, next_predictions)
    atom_axes = range(1, next_predictions.ndim - 1)
    next_log_policy = jnp.expand_dims(compute_log_policy(next_q, batch.next_mask), atom_axes)
    soft_value = sum_rows(
        jnp.exp(next_log_policy) * (next_predictions - munchausen_tau * next_log_policy)
    )

    q_taken = gather_action_values(networks.online(batch.obs), batch.action)
    return head.compute_loss(q_taken, soft_value, batch._replace(reward=batch.reward + bonus))
