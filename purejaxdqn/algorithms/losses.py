"""The losses of Q-learning, and the operations on Q-values that they share."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax.numpy as jnp
from jax import Array

from purejaxdqn.networks.heads import Head, Loss
from purejaxdqn.ops.indexing import argmax_rows, select_rows
from purejaxdqn.replay.uniform import Batch

ILLEGAL_Q = -1e18  # its square is finite in float32


class Networks(NamedTuple):
    """Functions from a batch of observations to predictions: (actions, *head.shape, batch).

    With a noisy network or IQN, each has its own sample of the noise.
    """

    online: Callable[..., Array]
    selector: Callable[..., Array]  # the online network again, to select the next action
    target: Callable[..., Array]


LossFunction = Callable[[Networks, Batch, Head], Loss]


def q_learning(networks: Networks, batch: Batch, head: Head) -> Loss:
    """Return DQN's loss (Mnih et al., 2015): the target network selects and evaluates.

    Args:
        networks: the online and target networks, as functions of the observations.
        batch: the transitions.
        head: interprets the networks' predictions, and compares them with the TD target.
    """
    next_predictions = networks.target(batch.next_obs)
    selection_q = head.estimate_q(networks.target, batch.next_obs, next_predictions)
    next_action = select_greedy_action(selection_q, batch.next_mask)
    q_taken = gather_action_values(networks.online(batch.obs), batch.action)
    return head.compute_loss(q_taken, gather_action_values(next_predictions, next_action), batch)


def double_q_learning(networks: Networks, batch: Batch, head: Head) -> Loss:
    """Return Double DQN's loss (van Hasselt et al., 2016). The arguments are as for `q_learning`.

    The online network selects the next action, and the target network evaluates it.
    """
    selection_q = head.estimate_q(networks.selector, batch.next_obs)
    next_action = select_greedy_action(selection_q, batch.next_mask)
    next_q = gather_action_values(networks.target(batch.next_obs), next_action)
    q_taken = gather_action_values(networks.online(batch.obs), batch.action)
    return head.compute_loss(q_taken, next_q, batch)


def regress_on_returns(networks: Networks, batch: Batch, head: Head) -> Loss:
    """Return PQN's loss, with `batch.reward` as the target. Arguments are as for `q_learning`."""
    q_taken = gather_action_values(networks.online(batch.obs), batch.action)
    return head.compute_loss(q_taken, jnp.zeros_like(q_taken), batch)


def select_greedy_action(q: Array, mask: Array | None = None) -> Array:
    """Return the index of each example's legal action with the highest Q-value, of shape (batch,).

    Args:
        q: of shape (actions, batch).
        mask: of shape (batch, actions), true if legal; or None if all actions are legal.
    """
    if mask is not None:
        q = jnp.where(mask.T, jnp.nan_to_num(q), -jnp.inf)  # even NaN selects a legal action
    return argmax_rows(q)


def gather_action_values(predictions: Array, actions: Array) -> Array:
    """Return each example's prediction for its action, of shape (*head.shape, batch).

    Args:
        predictions: of shape (actions, *head.shape, batch).
        actions: indices of shape (batch,).
    """
    chex.assert_shape(actions, predictions.shape[-1:])
    return select_rows(predictions, actions)


def mask_illegal_actions(q: Array, mask: Array | None) -> Array:
    """Return `q` with `ILLEGAL_Q` for illegal actions. With -inf, a weight of 0 would give NaN.

    `q` and `mask` are as for `select_greedy_action`. A terminal state may have no legal action,
    and is then left unmasked.
    """
    if mask is None:
        return q
    return jnp.where(mask.T | ~mask.any(axis=1), q, ILLEGAL_Q)
