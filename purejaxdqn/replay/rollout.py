"""PQN's buffer, which holds exactly one rollout, and the shuffle of its minibatches."""

import dataclasses
import math
from typing import override

import jax
import jax.numpy as jnp
from jax import Array

from purejaxdqn.config.hyper import Hyper
from purejaxdqn.ops.indexing import gather
from purejaxdqn.replay.uniform import (
    Batch,
    ReplayState,
    SampleInputs,
    Sequences,
    UniformReplay,
    make_batch,
)

SHUFFLE_ROUNDS = 16  # each halves the probability that two rows keep their distance


class RolloutBuffer(UniformReplay):
    """A buffer that is read in full by `read_rollout`, and then overwritten."""

    @override
    def precompute_sample(
        self, key: Array, write_count: Array, hyper: Hyper, step: Array
    ) -> SampleInputs:
        """Sample the round keys of `shuffle_indices`."""
        return SampleInputs(jax.random.bits(key, (SHUFFLE_ROUNDS,), jnp.uint32), write_count)


@dataclasses.dataclass(frozen=True)
class Rollout:
    """The content of a `RolloutBuffer`, whose minibatches are independent rows.

    Attributes:
        batch: every transition, in order of step and then of environment.
        is_last: booleans of shape (steps, environments), true at the last step of an episode or
            of the rollout.
    """

    batch: Batch
    is_last: Array

    def select_all(self) -> Batch:
        """Return every transition, in order, as a batch for the network."""
        return self.batch

    def shuffle_minibatches(self, inputs: SampleInputs, batch_size: int) -> Array:
        """Return the `indices` of each update's `select_minibatch`. See `shuffle_indices`."""
        return shuffle_indices(inputs, self.is_last.size, batch_size)

    def select_minibatch(self, indices: Array, batch_size: int) -> Batch:
        """Return the `batch_size` transitions that `indices` select."""
        return _gather_rows(self.batch, indices)


@dataclasses.dataclass(frozen=True)
class SequenceRollout(Rollout):
    """A rollout for a recurrent network. A minibatch has whole rollouts, or equal parts of them."""

    carries: Array  # the stored carry of each row

    @override
    def select_all(self) -> Batch:
        step_count, num_envs = self.is_last.shape
        return self._select_sequences(jnp.arange(num_envs, dtype=jnp.int32), step_count)

    @override
    def shuffle_minibatches(self, inputs: SampleInputs, batch_size: int) -> Array:
        length = math.gcd(len(self.is_last), batch_size)
        return shuffle_indices(inputs, self.is_last.size // length, batch_size // length)

    @override
    def select_minibatch(self, indices: Array, batch_size: int) -> Batch:
        return self._select_sequences(indices, batch_size // len(indices))

    def _select_sequences(self, sequence_indices: Array, length: int) -> Batch:
        """Select among the disjoint sequences of `length` steps, numbered by their first row."""
        num_envs = self.is_last.shape[1]
        start_rows = sequence_indices // num_envs * length * num_envs + sequence_indices % num_envs
        rows = start_rows + num_envs * jnp.arange(length, dtype=jnp.int32)[:, None]
        batch = _gather_rows(self.batch, rows.ravel())
        indices = jnp.arange(rows.size, dtype=jnp.int32)
        sequences = Sequences(
            carry=gather(self.carries, start_rows),
            is_first=jnp.pad(gather(self.is_last.ravel(), rows[:-1]), ((1, 0), (0, 0))),
            burn_in_obs=None,
            final_obs=batch.next_obs,
            final_indices=indices,
            next_indices=rows.size + indices,
        )
        return batch._replace(sequences=sequences)


def read_rollout(buffer: UniformReplay, state: ReplayState, gamma: Array) -> Rollout:
    """Read every row of `buffer`'s `state`, with the discount factor `gamma`."""
    indices = jnp.arange(buffer.capacity, dtype=jnp.int32)
    transitions = buffer.read(state, indices)
    batch = make_batch(transitions, gamma, jnp.ones(len(indices), jnp.float32), indices)
    is_last = transitions.done.reshape(-1, buffer.num_envs).at[-1].set(True)
    if state.carries is None:
        return Rollout(batch, is_last)
    return SequenceRollout(batch, is_last, state.carries)


def shuffle_indices(inputs: SampleInputs, row_count: int, batch_size: int) -> Array:
    """Return each update's row indices, of shape (updates, batch_size). An epoch has each row once.

    This is the swap-or-not shuffle (Hoang, Morris and Rogaway, 2012), which needs no sort. A round
    pairs each index with `pivot - index`, and swaps a random half of the pairs.

    Args:
        inputs: a result of `RolloutBuffer.precompute_sample` for each update, stacked.
        row_count: the number of transitions in the rollout.
        batch_size: a divisor of `row_count`.
    """

    def swap_pairs(indices: Array, keys: Array) -> tuple[Array, None]:
        pivots = keys % row_count
        partners = jnp.where(indices > pivots, pivots + row_count, pivots) - indices
        is_swapped = _hash_to_bit(keys + jnp.maximum(indices, partners))
        return jnp.where(is_swapped, partners, indices), None

    keys_by_epoch = inputs.random[:: row_count // batch_size]
    ordered = jnp.tile(jnp.arange(row_count, dtype=jnp.uint32), (len(keys_by_epoch), 1))
    shuffled, _ = jax.lax.scan(swap_pairs, ordered, keys_by_epoch.T[:, :, None])
    return shuffled.astype(jnp.int32).reshape(-1, batch_size)


def _hash_to_bit(x: Array) -> Array:
    """Return the top bit of MurmurHash3's 32-bit finaliser."""
    x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
    return (x ^ x >> 13) * jnp.uint32(0xC2B2AE35) >> 31 == 1


def _gather_rows(batch: Batch, indices: Array) -> Batch:
    rows: Batch = jax.tree.map(lambda array: gather(array, indices), batch)
    return rows
