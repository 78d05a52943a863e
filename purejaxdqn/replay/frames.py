"""A replay buffer for stacked frames, which stores each frame once and not eight times.

A row holds the indices of its frames, and not their pixels. `ReplayState.frames` has three regions:

- a ring buffer, in which the newest frame of step n's observation has index `n % ring_size`;
- the final frames of truncated episodes, whose index in the ring goes to the next episode;
- one black frame, which pads a stack before an episode's start and after its termination.
"""

from typing import NamedTuple, override

import jax
import jax.numpy as jnp
from jax import Array

from purejaxdqn.envs.base import Transition
from purejaxdqn.ops.indexing import gather, scatter
from purejaxdqn.replay.prioritized import PrioritizedReplay
from purejaxdqn.replay.uniform import DROPPED_INDEX, ReplayState, UniformReplay


class FrameWriteIndices(NamedTuple):
    """The result of `RingReplay.compute_write_indices`. Each field has shape (steps,)."""

    rows: Array
    steps: Array
    is_referenced: Array  # whether a stored row may refer to this step's frames


class RingReplay(UniformReplay):
    """The base of the buffers whose rows refer to frames in a ring buffer.

    Args:
        transition_shapes: the shapes and dtypes of one transition.
        stack_size: the number of frames in an observation.
        integers_per_stack: the number of int32 values that replace an observation in a row.
        sizes: the keyword arguments of `UniformReplay`.
    """

    def __init__(
        self,
        transition_shapes: Transition,
        *,
        stack_size: int,
        integers_per_stack: int,
        **sizes: int,
    ) -> None:
        # Each int32 is stored as four bytes, because a float32 is exact only up to 2**24.
        index_bytes = jax.ShapeDtypeStruct((4 * integers_per_stack,), jnp.uint8)
        super().__init__(transition_shapes._replace(obs=index_bytes, next_obs=index_bytes), **sizes)
        self._stack_size = stack_size
        self._ring_size = self.capacity + stack_size * self.num_envs

    @override
    def compute_write_indices(self, steps: Array, end_step: Array) -> FrameWriteIndices:
        is_referenced = (steps < end_step) & (steps >= end_step + self.num_envs - self._ring_size)
        rows = super().compute_write_indices(steps, end_step)
        return FrameWriteIndices(rows, steps, is_referenced)


class FrameReplay(RingReplay):
    """A `UniformReplay` for uint8 observations of shape (stack size, height, width).

    Args:
        transition_shapes: the shapes and dtypes of one transition.
        time_limit: the step at which an episode is truncated.
        sizes: the keyword arguments of `UniformReplay`.
    """

    def __init__(self, transition_shapes: Transition, *, time_limit: int, **sizes: int) -> None:
        stack_size, *self._frame_shape = transition_shapes.obs.shape
        super().__init__(
            transition_shapes, stack_size=stack_size, integers_per_stack=stack_size, **sizes
        )
        self._time_limit = time_limit
        self._max_truncations_per_env = self._ring_size // (self.num_envs * time_limit) + 2
        self._black_index = self._ring_size + self.num_envs * self._max_truncations_per_env

    @override
    def init(self) -> ReplayState:
        frames = jnp.zeros((self._black_index + 1, *self._frame_shape), jnp.uint8)
        return super().init()._replace(frames=frames)

    @override
    def add(
        self, state: ReplayState, transitions: Transition, indices: FrameWriteIndices
    ) -> ReplayState:
        offsets = self.num_envs * jnp.arange(1 - self._stack_size, 1, dtype=jnp.int32)
        stack_indices = (indices.steps[:, None] + offsets) % self._ring_size
        # The emulator pads the first stacks of an episode with black frames.
        is_padding = transitions.obs[:, :-1].max(axis=(2, 3)) == 0
        older_indices = jnp.where(is_padding, self._black_index, stack_indices[:, :-1])
        newest_indices = stack_indices[:, -1]
        next_indices = self._compute_next_frame_indices(indices.steps, transitions)

        frames = state.frames
        writes = (newest_indices, transitions.obs), (next_indices, transitions.next_obs)
        for frame_indices, stacks in writes:
            is_written = indices.is_referenced & (frame_indices != self._black_index)
            frame_indices = jnp.where(is_written, frame_indices, DROPPED_INDEX)
            frames = scatter(frames, frame_indices, stacks[:, -1])

        frame_indices = jnp.column_stack([older_indices, newest_indices, next_indices])
        transitions = transitions._replace(
            obs=frame_indices[:, :-1].view(jnp.uint8), next_obs=frame_indices[:, 1:].view(jnp.uint8)
        )
        return super().add(state._replace(frames=frames), transitions, indices.rows)

    @override
    def read(self, state: ReplayState, indices: Array) -> Transition:
        transitions = super().read(state, indices)
        return transitions._replace(
            obs=gather(state.frames, transitions.obs.view(jnp.int32)),
            next_obs=gather(state.frames, transitions.next_obs.view(jnp.int32)),
        )

    def _compute_next_frame_indices(self, steps: Array, transitions: Transition) -> Array:
        """Return the index of the newest frame of each `next_obs`."""
        num_envs = self.num_envs
        # An environment is truncated at most once in each period of `time_limit` of its steps.
        period = steps // num_envs // self._time_limit % self._max_truncations_per_env
        truncation_indices = self._ring_size + period * num_envs + steps % num_envs
        ring_indices = (steps + num_envs) % self._ring_size
        indices = jnp.where(transitions.truncated, truncation_indices, ring_indices)
        return jnp.where(transitions.terminated, self._black_index, indices)


class PrioritizedFrameReplay(FrameReplay, PrioritizedReplay):
    """Stores frames as `FrameReplay` does, and samples as `PrioritizedReplay` does."""
