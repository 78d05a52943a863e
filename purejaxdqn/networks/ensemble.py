"""An ensemble of Q-functions with randomised priors (Osband et al., 2018).

Each member predicts the sum of a trained network and a fixed random one. Where there are no data,
the members therefore disagree. Every array of the parameters has a leading axis of members, except
the normaliser's statistics, and the prior networks are under the key `PRIOR`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, override

import jax
import jax.numpy as jnp
from jax import Array

from purejaxdqn.envs.observations import Observation
from purejaxdqn.networks.normalization import NORMALIZER
from purejaxdqn.networks.q_function import QFunction
from purejaxdqn.networks.q_network import Params
from purejaxdqn.replay.uniform import Batch, Sequences

PRIOR = "prior"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ensemble(QFunction):
    """`member_count` members, whose mean is the policy.

    `predict`, `unroll` and `compute_features` take one member's parameters, inside `map_members`.
    A recurrent member's carry is that of its trained network, followed by that of its prior.
    """

    prior_scale: float  # with 0, there are no prior networks

    @property
    @override
    def carry_shape(self) -> tuple[int, ...] | None:
        if self.encoder is None:
            return None
        return self.member_count, self.encoder.unit_count * (2 if self.prior_scale else 1)

    @property
    @override
    def frozen_names(self) -> set[str]:
        return super().frozen_names | ({PRIOR} if self.prior_scale else set())

    @override
    def init_layers(self, key: Array, inputs: Observation) -> Params:
        keys, prior_keys = jax.random.split(key, (2, self.member_count))
        init_members = jax.vmap(super().init_layers, (0, None))
        priors = {PRIOR: init_members(prior_keys, inputs)} if self.prior_scale else {}
        return {**init_members(keys, inputs), **priors}

    @override
    def compute_q(self, params: Params, inputs: Any, members: Array | None = None) -> Array:
        compute_member_q, axes = super().compute_q, self._get_member_axes(params)
        if members is None:
            input_axis = None if self.encoder is None else 1
            return jax.vmap(compute_member_q, (axes, input_axis))(params, inputs).mean(axis=0)

        def compute_row(member: Array, row: Any) -> Array:
            row = row if self.encoder is None else row[member]
            batch = jax.tree.map(lambda x: x[None], row)
            return compute_member_q(self.select_member(params, member), batch)[0]

        return jax.vmap(compute_row)(members, inputs)

    @override
    def sample_member(self, key: Array) -> Array:
        # `key` itself samples ε-greedy's action.
        return jax.random.randint(jax.random.fold_in(key, 1), (), 0, self.member_count, jnp.int32)

    def select_member(self, params: Params, member: Array | int) -> Params:
        """Return the parameters of the `member` with this index, with its prior."""
        axes = self._get_member_axes(params)
        return {
            name: layer if axes[name] is None else jax.tree.map(lambda x: x[member], layer)
            for name, layer in params.items()
        }

    @override
    def map_members[T](
        self,
        function: Callable[[Params, Params, Batch], T],
        params: Params,
        target: Params,
        batch: Batch,
    ) -> T:
        axes = self._get_member_axes(params)
        batch_axes: Any = Batch._make(None for _ in Batch._fields)
        if batch.reward.ndim == 2:  # PQN's returns, which each member bootstraps by itself
            batch_axes = batch_axes._replace(reward=1)
        if batch.sequences is not None:
            sequence_axes: Any = Sequences._make(None for _ in Sequences._fields)
            batch_axes = batch_axes._replace(sequences=sequence_axes._replace(carry=1))
        return jax.vmap(function, (axes, axes, batch_axes))(params, target, batch)

    @override
    def average_members[T](self, result: T) -> T:
        averaged: T = jax.tree.map(lambda x: x.mean(axis=0), result)
        return averaged

    @override
    def unroll(
        self, encoder: Any, params: Params, carry: Array, obs: Observation, is_first: Array
    ) -> Array:
        if not self.prior_scale:
            return super().unroll(encoder, params, carry, obs, is_first)
        carry, prior_carry = jnp.split(carry, 2, axis=-1)
        prior_arguments = jax.lax.stop_gradient((params | params[PRIOR], prior_carry))
        carries = super().unroll(encoder, params, carry, obs, is_first)
        return jnp.hstack([carries, super().unroll(encoder, *prior_arguments, obs, is_first)])

    @override
    def _advance_carry(
        self, params: Params, carry: Array, obs: Observation, is_first: Array
    ) -> Array:
        axes = self._get_member_axes(params), 1, None, None
        return jax.vmap(super()._advance_carry, axes, 1)(params, carry, obs, is_first)

    @override
    def _apply(self, network: Any, params: Params, inputs: Any, *taus: Array) -> Array:
        if not self.prior_scale:
            return super()._apply(network, params, inputs, *taus)
        inputs, prior_inputs = (inputs, inputs) if self.encoder is None else jnp.hsplit(inputs, 2)
        prior_arguments = jax.lax.stop_gradient((params | params[PRIOR], prior_inputs))
        prior = super()._apply(network, *prior_arguments, *taus)
        return super()._apply(network, params, inputs, *taus) + self.prior_scale * prior

    def _get_member_axes(self, params: Params) -> dict[str, int | None]:
        is_shared = self.normalizer.is_enabled
        return {name: None if is_shared and name == NORMALIZER else 0 for name in params}
