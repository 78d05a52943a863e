"""Write a dataset into replay buffers, with the buffers' own `add`.

The rows are dealt into `num_envs` columns, as if that many environments had produced them. Every
sampler therefore treats logged transitions as it treats collected ones.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxdqn.algorithms.state import count_bytes
from purejaxdqn.datasets.dataset import Dataset
from purejaxdqn.envs.base import Transition
from purejaxdqn.envs.frame_stack import stack_transition
from purejaxdqn.replay.uniform import ReplayState, Sampler, UniformReplay

MAX_CHUNK_BYTES = 2**25  # of the transitions in one call of `add`


class ReplayData(NamedTuple):
    """The filled buffers. They are an input of the compiled program that all seeds share."""

    training: ReplayState
    held_out: ReplayState | None


class Partition(NamedTuple):
    """Some episodes of a dataset, and the buffer for them."""

    row_indices: np.ndarray  # (steps, num_envs), from `deal_rows`
    replay: UniformReplay
    sampler: Sampler


@dataclasses.dataclass(frozen=True, eq=False)
class DatasetReplay:
    """Builds the `ReplayData` of a dataset.

    Attributes:
        dataset: the transitions.
        transition_shapes: those that the buffers take, which may have stacks and a carry.
        frame_count: the number of the dataset's observations in each stack.
        training: the rows to train on.
        held_out: the rows that are only measured, if there are any.
    """

    dataset: Dataset
    transition_shapes: Transition
    frame_count: int
    training: Partition
    held_out: Partition | None

    @property
    def shapes(self) -> ReplayData:
        """The shapes and dtypes of the result of `fill_buffers`."""
        held_out = jax.eval_shape(self.held_out.replay.init) if self.held_out else None
        return ReplayData(jax.eval_shape(self.training.replay.init), held_out)

    def fill_buffers(self) -> ReplayData:
        """Return new buffers with the dataset's rows, on the default device."""
        with jax.ensure_compile_time_eval():  # the caller may be tracing
            return ReplayData(
                self._fill(self.training), self.held_out and self._fill(self.held_out)
            )

    def _fill(self, partition: Partition) -> ReplayState:
        replay, write_count = partition.replay, partition.row_indices.size

        @functools.partial(jax.jit, donate_argnums=0)
        def add_chunk(state: ReplayState, transitions: Transition, steps: Array) -> ReplayState:
            indices = replay.compute_write_indices(steps, jnp.int32(write_count))
            return replay.add(state, transitions, indices)

        is_first = np.ones(partition.row_indices.shape, bool)
        is_first[1:] = self.dataset.transitions.done[partition.row_indices[:-1]]
        times = np.arange(len(is_first))[:, None]
        episode_steps = times - np.maximum.accumulate(np.where(is_first, times, 0))
        chunk_count = math.ceil(write_count * count_bytes(self.transition_shapes) / MAX_CHUNK_BYTES)
        chunk_size = math.ceil(write_count / chunk_count)
        state: ReplayState = jax.jit(replay.init)()
        for start in range(0, write_count, chunk_size):
            steps = np.arange(start, start + chunk_size, dtype=np.int32)
            clipped = np.minimum(steps, write_count - 1)  # the buffer drops the later steps
            transitions = self._gather(partition.row_indices, episode_steps, clipped)
            state = jax.block_until_ready(add_chunk(state, transitions, steps))
        return state

    def _gather(
        self, row_indices: np.ndarray, episode_steps: np.ndarray, steps: np.ndarray
    ) -> Transition:
        """Return the transitions of `steps`, which are flat indices into the other two arrays."""
        source, shapes = self.dataset.transitions, self.transition_shapes
        num_envs, rows = row_indices.shape[1], row_indices.ravel()[steps]
        transitions: Transition = jax.tree.map(lambda x: x[rows], source)
        ends_column = steps >= row_indices.size - num_envs
        transitions = transitions._replace(
            truncated=transitions.truncated | (ends_column & ~transitions.terminated),
            carry=jax.tree.map(lambda x: np.zeros((len(rows), *x.shape), x.dtype), shapes.carry),
        )
        if self.frame_count == 1:
            return transitions
        # Before an episode's first frame, a stack repeats that one.
        ages = np.minimum(np.arange(self.frame_count)[::-1], episode_steps.ravel()[steps, None])
        stack_rows = row_indices.ravel()[steps[:, None] - num_envs * ages]
        stacks = jax.tree.map(lambda frames: frames[stack_rows], source.obs)
        return jax.vmap(stack_transition)(stacks, transitions)


def deal_rows(rows: np.ndarray, num_envs: int) -> np.ndarray:
    """Return `rows` in `num_envs` consecutive columns. The first rows repeat to fill the last."""
    return np.ascontiguousarray(np.resize(rows, (num_envs, math.ceil(len(rows) / num_envs))).T)
