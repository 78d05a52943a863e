"""Heads: what the network predicts for an action, and the loss of that prediction.

The batch is the last axis of every prediction, so that a CPU vectorises across the examples.
"""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple, override

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxdqn.envs.observations import Observation
from purejaxdqn.ops.scans import sum_terms
from purejaxdqn.replay.uniform import Batch

ATOM_AXIS = -2


class Loss(NamedTuple):
    """The result of a loss function. Each array has shape (batch,)."""

    losses: Array
    errors: Array  # from which prioritised replay computes the priorities
    q_taken: Array  # the Q-value of the action taken, for the metric `mean_q`
    metrics: Mapping[str, Array] = {}  # extra scalars to log


class Head(abc.ABC):
    """Interprets a network's output. Only IQN overrides the methods that are not abstract."""

    shape: tuple[int, ...]  # of one action's prediction

    @abc.abstractmethod
    def compute_q(self, predictions: Array) -> Array:
        """Reduce `predictions` of shape (..., *shape, batch) to Q-values of shape (..., batch)."""

    @abc.abstractmethod
    def compute_loss(self, predictions: Array, next_predictions: Array, batch: Batch) -> Loss:
        """Return the loss against the TD target, through which no gradient flows.

        Args:
            predictions: for `batch.action` at `batch.obs`, of shape (*shape, batch).
            next_predictions: for the next action at `batch.next_obs`, of the same shape.
            batch: the source of the rewards and discounts.
        """

    def estimate_q(
        self, network: Callable[..., Array], obs: Observation, predictions: Array | None = None
    ) -> Array:
        """Return the Q-values of `network` at `obs` for action selection: (actions, batch).

        `predictions` is `network(obs)`, if the caller has computed it already.
        """
        return self.compute_q(network(obs) if predictions is None else predictions)

    def sample_taus(self, key: Array, batch_size: int) -> dict[str, Array]:
        """Return the quantile fractions for an update on `batch_size` transitions.

        They are sampled with `key`, and keyed by their fields of `UpdateNoise`.
        """
        return {}

    def bind_taus(self, taus: Array | None, selection_taus: Array | None = None) -> Head:
        """Return the head for an update with the `taus` and `selection_taus` of `sample_taus`."""
        return self

    def count_passes(self, step_count: int, transition_count: int) -> int:
        """Return the cost of acting and learning, in forward passes of one example.

        Acting takes `step_count` steps. Learning takes `transition_count` transitions, each of
        which costs three forward passes, and a backward pass that counts as two.
        """
        return step_count + 5 * transition_count

    @property
    def columns_per_example(self) -> int:
        """How many columns an example has in the hidden layers, during an update."""
        return 1

    def count_extra_activations(self, unit_count: int) -> int:
        """Return the floats that one example needs, beyond one for each of `unit_count` units."""
        return 0


@dataclasses.dataclass(frozen=True)
class ScalarHead(Head):
    """Predicts the mean return (Mnih et al., 2015)."""

    error_loss: Callable[[Array], Array]  # from the TD error to the loss
    shape = ()

    @override
    def compute_q(self, predictions: Array) -> Array:
        return predictions

    @override
    def compute_loss(self, predictions: Array, next_predictions: Array, batch: Batch) -> Loss:
        chex.assert_equal_shape([predictions, next_predictions, batch.discount])
        td_error = predictions - compute_td_target(batch, next_predictions)
        return Loss(self.error_loss(td_error), jnp.abs(td_error), predictions)


@dataclasses.dataclass(frozen=True)
class CategoricalHead(Head):
    """C51 (Bellemare et al., 2017): predicts the logits of evenly spaced returns, the atoms."""

    shape: tuple[int]
    v_min: float
    v_max: float

    @property
    def atoms(self) -> Array:
        """The returns that the logits refer to, of shape (atoms,)."""
        return jnp.linspace(self.v_min, self.v_max, *self.shape, dtype=jnp.float32)

    @override
    def compute_q(self, predictions: Array) -> Array:
        weights = jnp.exp(predictions - predictions.max(axis=ATOM_AXIS, keepdims=True))
        return (weights * self.atoms[:, None]).sum(axis=ATOM_AXIS) / weights.sum(axis=ATOM_AXIS)

    @override
    def compute_loss(self, predictions: Array, next_predictions: Array, batch: Batch) -> Loss:
        chex.assert_shape([predictions, next_predictions], (*self.shape, len(batch.discount)))
        returns = compute_td_target(batch, self.atoms[:, None])
        target_probs = self.project(returns, jax.nn.softmax(next_predictions, axis=ATOM_AXIS))
        cross_entropy = optax.softmax_cross_entropy(predictions, target_probs, axis=ATOM_AXIS)
        # Rainbow's priority is the KL divergence: the cross-entropy minus the target's entropy.
        entropy = jax.scipy.special.entr(target_probs).sum(axis=ATOM_AXIS)
        kl_divergence = jnp.maximum(cross_entropy - entropy, 0)
        return Loss(cross_entropy, kl_divergence, self.compute_q(predictions))

    def project(self, returns: Array, probs: Array) -> Array:
        """Split the `probs` of `returns` between their two nearest atoms (the paper's eq. 7).

        Both arguments and the result have shape (atoms, batch).
        """
        last_index = self.shape[0] - 1
        atoms_per_unit = last_index / (self.v_max - self.v_min)
        positions = jnp.clip((returns - self.v_min) * atoms_per_unit, 0, last_index)
        atom_indices = jnp.arange(last_index + 1, dtype=jnp.float32)[:, None]

        def split_probability(position: Array, prob: Array) -> Array:
            return prob * jnp.maximum(1 - jnp.abs(position - atom_indices), 0)

        return sum_terms(split_probability, positions, probs)


@dataclasses.dataclass(frozen=True)
class QuantileHead(Head):
    """QR-DQN (Dabney et al., 2018): predicts quantiles, by the quantile Huber loss with κ = 1."""

    shape: tuple[int]
    taus: Array | None = None  # quantile fractions, (atoms, batch); by default `make_midpoints`

    @override
    def compute_q(self, predictions: Array) -> Array:
        return predictions.mean(axis=ATOM_AXIS)

    @override
    def compute_loss(self, predictions: Array, next_predictions: Array, batch: Batch) -> Loss:
        chex.assert_shape([predictions, next_predictions], (*self.shape, len(batch.discount)))
        taus = make_midpoints(len(predictions)) if self.taus is None else self.taus
        quantiles = jax.lax.stop_gradient(predictions)

        def compute_loss_and_gradient(target: Array) -> tuple[Array, Array]:
            weights = jnp.where(target < quantiles, 1 - taus, taus) / len(predictions)
            error = quantiles - target
            return weights * optax.huber_loss(error), weights * jnp.clip(error, -1, 1)

        # Summing the gradients with the losses avoids storing an (atoms, atoms, batch) array.
        targets = compute_td_target(batch, next_predictions)
        losses, gradients = sum_terms(compute_loss_and_gradient, targets)
        # The second term has the value 0, and gives autodiff those gradients.
        differentiable = (losses + gradients * (predictions - quantiles)).sum(axis=ATOM_AXIS)
        return Loss(differentiable, losses.sum(axis=ATOM_AXIS), self.compute_q(predictions))


def make_midpoints(count: int) -> Array:
    """Return the midpoints of `count` equal intervals of [0, 1], with shape (count, 1)."""
    return (jnp.arange(count, dtype=jnp.float32)[:, None] + 0.5) / count


def compute_td_target(batch: Batch, next_value: Array) -> Array:
    """Return `batch.reward + batch.discount * next_value`, as a constant for autodiff.

    The batch is the last axis of `next_value`. After termination the discount is 0, and even a
    non-finite `next_value` is ignored.
    """
    chex.assert_rank([batch.reward, batch.discount], 1)
    bootstrap = jnp.where(batch.discount > 0, batch.discount * next_value, 0)
    return jax.lax.stop_gradient(batch.reward + bootstrap)
