"""A network with its normaliser and head: everything that a trained policy needs."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxdqn.envs.base import EnvSpec
from purejaxdqn.envs.frame_stack import StackedSpace, push_frame
from purejaxdqn.envs.observations import Observation
from purejaxdqn.networks.heads import Head
from purejaxdqn.networks.inputs import make_network_inputs
from purejaxdqn.networks.noise import perturb_params
from purejaxdqn.networks.normalization import NORMALIZER, Normalizer
from purejaxdqn.networks.q_network import Params, QNetwork
from purejaxdqn.networks.recurrent import Features, RecurrentEncoder
from purejaxdqn.ops.indexing import gather
from purejaxdqn.ops.matmul import materialize_on_cpu
from purejaxdqn.replay.uniform import Batch

ASSUMED_CHANNELS = 16  # of a custom network's convolutions, for the memory estimate


class PolicyState(NamedTuple):
    """What an agent keeps of its episodes, with a leading batch axis. An unused field is None."""

    frames: Observation = None  # the latest observations
    carry: Any = None  # the GRU's


@dataclasses.dataclass(frozen=True)
class QFunction:
    """Maps parameters and a batch of inputs to predictions or Q-values.

    The inputs are the result of `observe`: stored observations, their stacks, or the GRU's carry.
    """

    spec: EnvSpec  # after `stack_spec`
    network: Any  # a `QNetwork`, or a custom Flax module
    training_network: Any  # the same, in the precision of the updates
    head: Head
    normalizer: Normalizer
    encoder: RecurrentEncoder | None = None  # if there is one, `network` reads its carry
    training_encoder: RecurrentEncoder | None = None
    member_count: int = 1  # see `Ensemble`

    @property
    def stacks_frames(self) -> bool:
        """Whether `observe` stacks observations. An Atari game does that by itself."""
        return isinstance(self.spec.observations, StackedSpace)

    @property
    def carry_shape(self) -> tuple[int, ...] | None:
        """The shape of one row of `PolicyState.carry`, or None if the network is not recurrent."""
        return None if self.encoder is None else (self.encoder.unit_count,)

    @property
    def frozen_names(self) -> set[str]:
        """The keys of the parameters that the optimiser must not change."""
        return {NORMALIZER} if self.normalizer.is_enabled else set()

    def init(self, key: Array, obs: Observation) -> Params:
        """Return parameters sampled with `key` for a batch like `obs`, and initial statistics.

        With `stacks_frames`, `obs` is a batch of stacks.
        """
        params = self.init_layers(key, self.spec.observations.to_inputs(obs))
        return {**params, **self.normalizer.init()}

    def init_layers(self, key: Array, inputs: Observation) -> Params:
        """Return the result of `init` without the statistics, for a batch of encoded `inputs`."""
        if self.encoder is None:
            return self.network.init(key, inputs)["params"]
        encoder_key, head_key = jax.random.split(key)
        head_params = self.network.init(
            head_key, jnp.zeros((1, self.encoder.unit_count), jnp.float32)
        )["params"]
        return self.encoder.init(encoder_key, inputs)["params"] | head_params

    def init_policy_state(self, batch_size: int) -> PolicyState:
        """Return the state of `batch_size` episodes before their first `observe`."""
        carry = self.carry_shape and jax.ShapeDtypeStruct(self.carry_shape, jnp.float32)
        shapes = PolicyState(self.spec.transition_shapes.obs if self.stacks_frames else None, carry)
        policy_state: PolicyState = jax.tree.map(
            lambda x: jnp.zeros((batch_size, *x.shape), x.dtype), shapes
        )
        return policy_state

    def observe(
        self, params: Params, policy_state: PolicyState, obs: Observation, is_first: Array
    ) -> tuple[Any, PolicyState]:
        """Add one step to each episode's state.

        Args:
            params: the online parameters.
            policy_state: the result of `init_policy_state`, or of the previous call.
            obs: a batch of single observations, in their stored dtypes.
            is_first: booleans of shape (batch,). Where true, the earlier state is discarded.

        Returns:
            The inputs of `compute_q`, and the next state.
        """
        frames, carry = policy_state
        if frames is not None:
            obs = frames = jax.vmap(push_frame)(frames, obs, is_first)
        if carry is not None:
            obs = carry = self._advance_carry(params, carry, obs, is_first)
        return obs, PolicyState(frames, carry)

    def compute_q(self, params: Params, inputs: Any, members: Array | None = None) -> Array:
        """Return the Q-values of shape (batch, actions), in the units of the environment's rewards.

        Args:
            params: the online parameters.
            inputs: from `observe`. For a stateless policy, they are a batch of stored observations.
            members: for an `Ensemble`, the member for each row, instead of the mean of all.
        """
        q = self.head.compute_q(self._apply(self.network, params, inputs)).T
        return self.normalizer.denormalize_q(params, q)

    def sample_member(self, key: Array) -> Array | None:
        """Return the index of a random member, sampled with `key`, or None without an ensemble."""
        return None

    def map_members[T](
        self,
        function: Callable[[Params, Params, Batch], T],
        params: Params,
        target: Params,
        batch: Batch,
    ) -> T:
        """Return `function(params, target, batch)`. An `Ensemble` stacks each member's result."""
        return function(params, target, batch)

    def average_members[T](self, result: T) -> T:
        """Return the mean over the members of a `result` of `map_members`."""
        return result

    def compute_features(self, params: Params, target: Params, batch: Batch) -> Batch:
        """Return `batch` with `Features` for its observations, if the network is recurrent.

        `params` and `target` are the parameters of the online and the target network.
        """
        if batch.sequences is None:
            return batch
        obs, next_obs = zip(*(self._unroll_batch(p, batch) for p in (params, target)), strict=True)
        return batch._replace(obs=Features(*obs), next_obs=Features(*next_obs), sequences=None)

    def unroll(
        self, encoder: Any, params: Params, carry: Array, obs: Observation, is_first: Array
    ) -> Array:
        """Return `encoder.unroll` for the stored `obs`. The other arguments are passed on."""
        inputs = make_network_inputs(encoder, self.normalizer, params, obs)
        carries: Array = encoder.unroll(params, carry, inputs, is_first)
        return carries

    def mask_optimizer(self, optimizer: Any) -> Any:
        """Return `optimizer` masked to skip `frozen_names`, which weight decay would shrink."""
        if not (frozen_names := self.frozen_names):
            return optimizer
        return optax.masked(
            optimizer, lambda params: {name: name not in frozen_names for name in params}
        )

    def predict(
        self, params: Params, inputs: Any, noise: Any = None, taus: Array | None = None
    ) -> Array:
        """Return the predictions that a loss uses.

        Args:
            params: the online or the target parameters.
            inputs: a batch of stored observations or, for a recurrent network, of carries.
            noise: a noise vector, for a noisy network.
            taus: quantile fractions of shape (atoms, batch), for IQN.

        Returns:
            An array of shape (actions, *head.shape, batch), in units of the normalised rewards.
        """
        params = params if noise is None else perturb_params(params, noise)
        return self._apply(self.training_network, params, inputs, *([] if taus is None else [taus]))

    @functools.cached_property
    def param_shapes(self) -> Params:
        """The shapes and dtypes of one seed's parameters."""
        obs = jax.tree.map(lambda x: x.update(shape=(1, *x.shape)), self.spec.transition_shapes.obs)
        return jax.eval_shape(self.init, jax.random.key(0), obs)

    def count_activations(self, param_shapes: Params) -> int:
        """Estimate the floats in one observation's forward pass, for one seed's `param_shapes`."""
        input_count = sum(x.size for x in jax.tree.leaves(self.spec.get_input_shapes(1)))
        bias_rank = 1 if self.member_count == 1 else 2
        unit_count = sum(x.size for x in jax.tree.leaves(param_shapes) if x.ndim == bias_rank)
        # A 3 × 3 convolution copies each pixel nine times, and then outputs its channels.
        is_built_in = isinstance(self.network, QNetwork)
        channels = self.network.encoder.channels if is_built_in else ASSUMED_CHANNELS
        input_floats = (
            input_count * (9 + channels if self.spec.has_images else 2) * self.member_count
        )
        return unit_count + input_floats + self.head.count_extra_activations(unit_count)

    def count_loss_floats(self) -> int:
        """Estimate the number of floats that the head's loss needs for one transition."""
        return 2 * self.member_count * math.prod(self.head.shape) ** 2

    def _advance_carry(
        self, params: Params, carry: Array, obs: Observation, is_first: Array
    ) -> Array:
        return self.unroll(self.encoder, params, carry, obs, is_first[None])

    def _unroll_batch(self, params: Params, batch: Batch) -> tuple[Array, Array]:
        """Return the carries after `batch.obs`, and those after `batch.next_obs`."""
        assert batch.sequences is not None
        sequences, unroll = batch.sequences, functools.partial(self.unroll, self.training_encoder)
        carry, step_count = sequences.carry, len(batch.action) // len(sequences.carry)
        burn_in_is_first, is_first = jnp.split(
            sequences.is_first, [len(sequences.is_first) - step_count]
        )
        if len(burn_in_is_first):  # no gradient flows through the burn-in
            constants = jax.lax.stop_gradient(params)
            carry = unroll(constants, carry, sequences.burn_in_obs, burn_in_is_first)[-len(carry) :]
        carries = unroll(params, carry, batch.obs, is_first)
        previous = gather(carries, sequences.final_indices)
        final_carries = unroll(
            params, previous, sequences.final_obs, jnp.zeros((1, len(previous)), bool)
        )
        return carries, gather(
            materialize_on_cpu(jnp.concatenate([carries, final_carries])), sequences.next_indices
        )

    def _apply(self, network: Any, params: Params, inputs: Any, *taus: Array) -> Array:
        if self.encoder is None:
            inputs = make_network_inputs(network, self.normalizer, params, inputs)
        else:  # the network's layers have the examples in columns
            inputs = materialize_on_cpu(inputs.T).T
        return jnp.moveaxis(network.apply({"params": params}, inputs, *taus), 0, -1)
