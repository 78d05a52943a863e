"""Replay of sequences, with a stored carry and burn-in (Kapturowski et al., 2019).

A sequence is consecutive steps of one environment. It may span several episodes, and never crosses
the write head. A `Batch` holds its trained steps in order of step and then of sequence.
"""

import dataclasses
from typing import override

import jax
import jax.numpy as jnp
from jax import Array

from purejaxdqn.config.hyper import Hyper
from purejaxdqn.envs.base import Transition
from purejaxdqn.ops.indexing import gather, scatter
from purejaxdqn.replay.uniform import (
    DROPPED_INDEX,
    Batch,
    ReplayState,
    SampleInputs,
    Sampler,
    Sequences,
    UniformReplay,
    compute_n_step_return,
    make_batch,
)

MAX_ERROR_WEIGHT = 0.9  # the paper's η: a priority mixes a sequence's maximum and mean error


@dataclasses.dataclass(frozen=True)
class SequenceSampler(Sampler):
    """Samples a sequence at each of the `buffer.batch_size` rows that `buffer` selects.

    Attributes:
        buffer: stores each step's carry. Its `n_step` returns stop at the end of a sequence.
        length: the number of trained steps, which start at the selected row if they fit.
        burn_in: the number of earlier steps that only update the carry.
        time_limit: the step at which an episode is truncated.
    """

    buffer: UniformReplay
    length: int
    burn_in: int
    time_limit: int

    @property
    @override
    def burn_in_size(self) -> int:
        return self.burn_in * self.buffer.batch_size

    @override
    def sample(self, state: ReplayState, inputs: SampleInputs, hyper: Hyper) -> Batch:
        buffer = self.buffer
        selected_rows, weights = buffer.select_rows(state, inputs)
        all_rows, successor_counts = self._locate_sequences(selected_rows, inputs.write_count)
        all_dones = buffer.read_episode_ends(state, all_rows)
        # The trained steps, flattened.
        rows, successor_counts = (x[self.burn_in :].ravel() for x in (all_rows, successor_counts))
        first = buffer.read(state, rows)
        returns, discounts, last_indices = self._sum_rewards(first, successor_counts, hyper.gamma)
        last_rows = gather(rows, last_indices)
        last = buffer.read(state, last_rows)

        final_indices, next_indices = self._locate_next_obs(first, successor_counts)
        next_indices = gather(next_indices, last_indices)
        is_trained = (successor_counts >= 0) & (next_indices >= 0)
        weights = jnp.where(is_trained, jnp.tile(weights, self.length), 0)
        weights = buffer.mask_lost_rows(state, last_rows, weights)
        burn_in_rows = all_rows[: self.burn_in].ravel()
        sequences = Sequences(
            carry=gather(state.carries, all_rows[0]),
            is_first=jnp.pad(all_dones[:-1], ((1, 0), (0, 0))),
            burn_in_obs=buffer.read(state, burn_in_rows).obs if self.burn_in else None,
            final_obs=buffer.read(state, gather(rows, final_indices)).next_obs,
            final_indices=final_indices,
            next_indices=jnp.maximum(next_indices, 0),
        )
        merged = last._replace(obs=first.obs, mask=first.mask, action=first.action, reward=returns)
        return make_batch(merged, discounts, weights, rows)._replace(sequences=sequences)

    @override
    def update_priorities(
        self, state: ReplayState, batch: Batch, errors: Array, hyper: Hyper, is_active: Array
    ) -> ReplayState:
        """Give every trained row of a sequence that sequence's priority."""
        errors = jnp.where(batch.weight > 0, errors, 0).reshape(self.length, -1)
        mixed = MAX_ERROR_WEIGHT * errors.max(axis=0) + (1 - MAX_ERROR_WEIGHT) * errors.mean(axis=0)
        row_errors = jnp.tile(mixed, self.length)
        return self.buffer.update_priorities(state, batch, row_errors, hyper, is_active)

    @override
    def count_sample_floats(self, state: ReplayState) -> int:
        return self.buffer.count_sample_floats(state) * (self.burn_in + self.length)

    def _locate_sequences(self, selected_rows: Array, write_count: Array) -> tuple[Array, Array]:
        """Return each step's row, and how many steps of its sequence follow it.

        Both have shape (burn_in + length, sequences). A sequence is shifted to fit among its
        environment's stored steps. If there are too few, it repeats the newest, with a count of -1.
        """
        capacity, num_envs = self.buffer.capacity, self.buffer.num_envs
        last_step = self.burn_in + self.length - 1
        ages = (write_count - 1 - selected_rows) % capacity
        newer_counts = ages // num_envs
        older_counts = (jnp.minimum(write_count, capacity) - 1 - ages) // num_envs
        shifts = jnp.minimum(jnp.maximum(self.burn_in, last_step - newer_counts), older_counts)
        last_stored_steps = jnp.minimum(shifts + newer_counts, last_step)
        steps = jnp.arange(last_step + 1, dtype=jnp.int32)[:, None]
        rows = selected_rows + num_envs * (jnp.minimum(steps, last_stored_steps) - shifts)
        return rows % capacity, jnp.maximum(last_stored_steps - steps, -1)

    def _sum_rewards(
        self, steps: Transition, successor_counts: Array, gamma: Array
    ) -> tuple[Array, Array, Array]:
        """Return the n-step return of each of `steps`, its discount, and its last step's index."""
        stride = self.buffer.batch_size
        shifts = range(0, min(self.buffer.n_step, self.length) * stride, stride)
        rewards, dones = (
            jnp.stack([jnp.pad(x[shift:], (0, shift)) for shift in shifts])
            for x in (steps.reward, steps.ends_return)
        )
        counts = jnp.maximum(successor_counts, 0)
        returns, offsets, discounts = compute_n_step_return(rewards, dones, counts, gamma)
        return returns, discounts, jnp.arange(len(returns), dtype=jnp.int32) + stride * offsets

    def _locate_next_obs(self, steps: Transition, successor_counts: Array) -> tuple[Array, Array]:
        """Return `Sequences.final_indices`, and the `next_indices` of one-step transitions.

        A step is final if it bootstraps, and the following step does not have its `next_obs`. There
        is room for each sequence's end and time limits. Any earlier final step gets the index -1.
        """
        stride, indices = self.buffer.batch_size, jnp.arange(len(steps.done), dtype=jnp.int32)
        max_count = min(stride * (2 + self.length // self.time_limit), len(indices))
        has_successor = (successor_counts > 0) & ~steps.done
        is_final = (successor_counts >= 0) & ~has_successor & ~steps.terminated
        ranks = jax.lax.cumsum(is_final.astype(jnp.int32), reverse=True) - 1
        targets = jnp.where(is_final, ranks, DROPPED_INDEX)
        final_indices = scatter(jnp.zeros(max_count, jnp.int32), targets, indices)
        next_indices = jnp.where(ranks < max_count, len(indices) + ranks, -1)
        return final_indices, jnp.where(is_final, next_indices, indices + stride * has_successor)
