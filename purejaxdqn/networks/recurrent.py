"""The first part of a recurrent network: convolutions, hidden layers and a GRU."""

from typing import Any, NamedTuple, override

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from purejaxdqn.networks.layers import Linear
from purejaxdqn.networks.q_network import Params, QNetwork
from purejaxdqn.ops.gru import reset_carry, step_gru, unroll_gru
from purejaxdqn.ops.matmul import apply_kernel_to_rows

GRU_INPUT, GRU_CARRY = "gru_input", "gru_carry"  # the names of the GRU's two affine maps


class Features(NamedTuple):
    """Replaces the observations in a recurrent agent's loss: each network's carry after them."""

    online: Array  # (batch, units)
    target: Array


def select_inputs(obs: Any, network: str) -> Any:
    """Return the field `network` of `obs` if that is `Features`, and otherwise `obs`."""
    return getattr(obs, network) if isinstance(obs, Features) else obs


class RecurrentEncoder(QNetwork):
    """A `QNetwork` with a GRU of `unit_count` units in place of its head."""

    unit_count: int = 64

    @nn.compact
    def __call__(self, obs: Any) -> Array:
        """Map a batch `obs` to the GRU's inputs, of shape (batch, 3 × units)."""
        x = self.apply_hidden_layers(self.encode(obs), range(len(self.hidden)))
        Linear(self.unit_count, 3 * self.unit_count, name=GRU_CARRY).get_weights()
        kernel, bias = Linear(len(x), 3 * self.unit_count, name=GRU_INPUT).get_weights()
        return apply_kernel_to_rows(self.wide_matmul, kernel, x) + bias

    @nn.nowrap
    @override
    def init(self, key: Array, obs: Any) -> dict[str, Params]:  # type: ignore[override]
        """Also spread the update gates evenly over (0, 1), as Gu et al. (2020) do at random.

        With every gate near 0.5, an input's gradient would halve at each later step.
        """
        params = super().init(key, obs)["params"]
        gates = (jnp.arange(self.unit_count, dtype=jnp.float32) + 0.5) / self.unit_count
        offsets = jnp.pad(jax.scipy.special.logit(gates), self.unit_count)
        layer = params[GRU_CARRY]
        return {"params": params | {GRU_CARRY: layer | {"bias": layer["bias"] + offsets}}}

    @nn.nowrap
    def unroll(self, params: Params, carry: Array, obs: Any, is_first: Array) -> Array:
        """Return the carry after each observation, of shape (steps × batch, units).

        Args:
            params: include those of this module.
            carry: before the first step, of shape (batch, units).
            obs: the network's inputs, with a leading axis of steps × batch, in order of step.
            is_first: booleans of shape (steps, batch), true at the first step of an episode.
        """
        inputs: Any = self.apply({"params": params}, obs)
        weights = params[GRU_CARRY]["kernel"], params[GRU_CARRY]["bias"]
        if len(is_first) == 1:
            return step_gru(*weights, reset_carry(carry, is_first[0]), inputs)
        carries = unroll_gru(*weights, carry, inputs.reshape(*is_first.shape, -1), is_first)
        return jax.lax.collapse(carries, 0, 2)
