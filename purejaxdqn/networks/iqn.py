"""IQN (Dabney et al., 2018): the network maps a fraction τ to that quantile of the return.

Each update takes independent samples of τ for the prediction, for the target, and to select the
next action. Acting uses evenly spaced τ, where the paper samples them, so that a policy is
deterministic.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, override

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from purejaxdqn.envs.observations import Observation
from purejaxdqn.networks.heads import Head, QuantileHead, make_midpoints
from purejaxdqn.networks.layers import Linear
from purejaxdqn.networks.q_network import QNetwork
from purejaxdqn.ops.cosine import cos_pi

COSINE_COUNT = 64
ACTING_TAU_COUNT = 32  # the paper's K; over fewer midpoints, some cosines would not average out


@dataclasses.dataclass(frozen=True)
class ImplicitQuantileHead(QuantileHead):
    """A `QuantileHead` whose quantile fractions are sampled for each update."""

    selection_taus: Array | None = None  # (ACTING_TAU_COUNT, 1), shared by the batch

    @override
    def sample_taus(self, key: Array, batch_size: int) -> dict[str, Array]:
        def sample_uniform(index: int, *shape: int) -> Array:
            # `key` itself samples the noisy weights.
            return jax.random.uniform(jax.random.fold_in(key, index), shape, jnp.float32)

        taus, target_taus = sample_uniform(1, 2, *self.shape, batch_size)
        # Stratified: variance in this mean selects suboptimal actions, which biases Q downward.
        offsets = sample_uniform(2, ACTING_TAU_COUNT, 1) - 0.5
        return {
            "taus": taus,
            "target_taus": target_taus,
            "selection_taus": make_midpoints(ACTING_TAU_COUNT) + offsets / ACTING_TAU_COUNT,
            "next_taus": sample_uniform(3, *self.shape, batch_size),
        }

    @override
    def bind_taus(self, taus: Array | None, selection_taus: Array | None = None) -> Head:
        return dataclasses.replace(self, taus=taus, selection_taus=selection_taus)

    @override
    def estimate_q(
        self, network: Callable[..., Array], obs: Observation, predictions: Array | None = None
    ) -> Array:
        """Ignore `predictions`: a maximum over the target's own sample would reward variance."""
        return self.compute_q(network(obs, self.selection_taus))

    @override
    def count_passes(self, step_count: int, transition_count: int) -> int:
        # Each τ is one pass. Munchausen estimates Q at both observations of a transition.
        estimate_count = step_count + 2 * transition_count
        return ACTING_TAU_COUNT * estimate_count + 4 * self.shape[0] * transition_count

    @property
    @override
    def columns_per_example(self) -> int:
        return self.shape[0]

    @override
    def count_extra_activations(self, unit_count: int) -> int:
        return 2 * (unit_count + COSINE_COUNT) * max(self.shape[0], ACTING_TAU_COUNT)


class ImplicitQuantileNetwork(QNetwork):
    """A `QNetwork` that multiplies its features by an embedding of τ."""

    merges_early: bool = False  # before every hidden layer, as in the paper's Atari network

    @nn.nowrap
    def split_layers(self) -> tuple[range, range]:
        """Return the indices of the hidden layers before the embedding, and of the others."""
        if self.merges_early:
            return range(0), range(len(self.hidden))
        return split_layer_indices(self.hidden)

    @nn.compact
    def __call__(self, obs: Any, taus: Array | None = None) -> Array:
        """Return the quantiles for a batch `obs`, of shape (batch, actions, atoms).

        `taus` has shape (atoms, batch) or (atoms, 1), and defaults to the fractions for acting.
        """
        taus = make_midpoints(ACTING_TAU_COUNT) if taus is None else taus
        layers_before, layers_after = self.split_layers()
        x = self.apply_hidden_layers(self.encode(obs), layers_before)
        embed = Linear(COSINE_COUNT, len(x), name="embedding")
        embedding = nn.relu(embed(embed_cosines(taus.ravel()), self.wide_matmul))
        merged = x[:, None] * embedding.reshape(len(x), *taus.shape)
        x = self.apply_hidden_layers(merged.reshape(len(x), -1), layers_after)
        return jnp.moveaxis(self.apply_head(x, shape=()).reshape(-1, *merged.shape[1:]), -1, 0)


def split_layer_indices(hidden: tuple[int, ...]) -> tuple[range, range]:
    """Return the indices of the `hidden` layers before a GRU or IQN's embedding, and of the others.

    Either precedes the last hidden layer, or follows it if there is only one. The exception is
    `ImplicitQuantileNetwork.merges_early`.
    """
    indices, split = range(len(hidden)), max(len(hidden) - 1, 1)
    return indices[:split], indices[split:]


def embed_cosines(taus: Array) -> Array:
    """Return cos(π i τ) for i from 0 (the paper's eq. 4), of shape (COSINE_COUNT, len(taus))."""
    return cos_pi(jnp.arange(COSINE_COUNT, dtype=jnp.float32)[:, None] * taus)
