"""A replay buffer for the stacks of `frame_stack`, which stores each frame once.

`Stacks.frames` is a ring buffer, in which step n's newest frame has index `n % ring_size`. A
smaller ring buffer follows it, for the final frames of truncated episodes, whose index in the first
goes to the next episode. It holds all that the time limit can cause, and at least one for every
`MAX_ROWS_PER_FINAL_FRAME` rows. A transition whose final frame was overwritten has weight 0.
"""

import math
from typing import Any, NamedTuple, override

import jax
import jax.numpy as jnp
from jax import Array

from purejaxdqn.envs.base import Transition
from purejaxdqn.envs.observations import Observation
from purejaxdqn.ops.indexing import gather, scatter
from purejaxdqn.replay.frames import FrameWriteIndices, RingReplay
from purejaxdqn.replay.prioritized import PrioritizedReplay
from purejaxdqn.replay.uniform import DROPPED_INDEX, ReplayState

MAX_ROWS_PER_FINAL_FRAME = 16


class Stacks(NamedTuple):
    """The value of `ReplayState.stacks`."""

    frames: Observation  # each leaf flattened, and with one bit for each boolean
    final_rows: Array  # the row to which each final frame belongs
    final_cursor: Array  # the index in `final_rows` of the next one


class StackReplay(RingReplay):
    """A `UniformReplay` for stacks that `envs.frame_stack.push_frame` built.

    In place of a stack, a row holds the index of its newest frame and its number of padding frames.

    Args:
        transition_shapes: the shapes and dtypes of one transition, with stacked observations.
        time_limit: the step at which an episode is truncated.
        sizes: the keyword arguments of `UniformReplay`.
    """

    def __init__(self, transition_shapes: Transition, *, time_limit: int, **sizes: int) -> None:
        stack = transition_shapes.obs
        self._frame_shapes = jax.tree.map(lambda x: x.update(shape=x.shape[1:]), stack)
        stack_size = jax.tree.leaves(stack)[0].shape[0]
        super().__init__(transition_shapes, stack_size=stack_size, integers_per_stack=2, **sizes)
        rows_per_frame = min(time_limit, MAX_ROWS_PER_FINAL_FRAME)
        self._final_count = math.ceil(self.capacity / rows_per_frame) + self.num_envs

    @override
    def init(self) -> ReplayState:
        def allocate(frame: Any) -> Array:
            packed = jax.eval_shape(_pack_frames, frame.update(shape=(1, *frame.shape)))
            return jnp.zeros((self._ring_size + self._final_count, packed.size), packed.dtype)

        frames = jax.tree.map(allocate, self._frame_shapes)
        stacks = Stacks(frames, jnp.full(self._final_count, -1, jnp.int32), jnp.int32(0))
        return super().init()._replace(stacks=stacks)

    @override
    def add(
        self, state: ReplayState, transitions: Transition, indices: FrameWriteIndices
    ) -> ReplayState:
        frames, final_rows, cursor = state.stacks
        is_final = transitions.truncated & (indices.rows != DROPPED_INDEX)
        ranks, final_count = (
            jnp.cumsum(is_final, dtype=jnp.int32) - 1,
            is_final.sum(dtype=jnp.int32),
        )
        final_indices = (cursor + ranks) % self._final_count
        is_final &= ranks >= final_count - self._final_count  # one scatter writes no index twice
        final_rows = scatter(
            final_rows, jnp.where(is_final, final_indices, DROPPED_INDEX), indices.rows
        )

        newest_indices = indices.steps % self._ring_size
        # No value is estimated after a termination, so its stack repeats the newest frame.
        next_indices = (indices.steps + self.num_envs * ~transitions.done) % self._ring_size
        next_indices = jnp.where(is_final, self._ring_size + final_indices, next_indices)
        writes = (
            (newest_indices, indices.is_referenced, transitions.obs),
            (
                next_indices,
                is_final | indices.is_referenced & ~transitions.done,
                transitions.next_obs,
            ),
        )
        for frame_indices, is_written, stacks in writes:
            frames = _write_newest_frames(
                frames, jnp.where(is_written, frame_indices, DROPPED_INDEX), stacks
            )

        padding_counts = _count_padding(transitions.obs)
        transitions = transitions._replace(
            obs=jnp.column_stack([newest_indices, padding_counts]).view(jnp.uint8),
            next_obs=jnp.column_stack([next_indices, padding_counts]).view(jnp.uint8),
        )
        stacks = Stacks(frames, final_rows, (cursor + final_count) % self._final_count)
        return super().add(state._replace(stacks=stacks), transitions, indices.rows)

    @override
    def read(self, state: ReplayState, indices: Array) -> Transition:
        transitions = super().read(state, indices)
        newest_indices, padding_counts = transitions.obs.view(jnp.int32).T
        positions = jnp.maximum(
            jnp.arange(self._stack_size, dtype=jnp.int32), padding_counts[:, None]
        )
        offsets = self.num_envs * (positions + 1 - self._stack_size)
        frame_indices = (newest_indices[:, None] + offsets) % self._ring_size
        next_indices = transitions.next_obs.view(jnp.int32)[:, 0]

        def read_frames(frame_indices: Array) -> Observation:
            return jax.tree.map(
                lambda frames, shape: _unpack_frames(gather(frames, frame_indices), shape),
                state.stacks.frames,
                self._frame_shapes,
            )

        return transitions._replace(
            obs=read_frames(frame_indices),
            next_obs=read_frames(jnp.column_stack([frame_indices[:, 1:], next_indices])),
        )

    @override
    def mask_lost_rows(self, state: ReplayState, indices: Array, weights: Array) -> Array:
        transitions = super().read(state, indices)
        final_indices = transitions.next_obs.view(jnp.int32)[:, 0] - self._ring_size
        owners = gather(state.stacks.final_rows, jnp.maximum(final_indices, 0))
        has_final_frame = (final_indices >= 0) & (owners == indices)
        return jnp.where(transitions.truncated & ~has_final_frame, 0, weights)


class PrioritizedStackReplay(StackReplay, PrioritizedReplay):
    """Stores frames as `StackReplay` does, and samples as `PrioritizedReplay` does."""


def _count_padding(stacks: Observation) -> Array:
    """Return the number of frames at the start of each of `stacks` that equal the next one."""
    is_equal = [(x[:, 1:] == x[:, :-1]).all(axis=range(2, x.ndim)) for x in jax.tree.leaves(stacks)]
    return (
        jnp.all(jnp.stack(is_equal), axis=0)
        .cumprod(axis=1, dtype=jnp.int32)
        .sum(axis=1, dtype=jnp.int32)
    )


def _write_newest_frames(frames: Observation, indices: Array, stacks: Observation) -> Observation:
    return jax.tree.map(
        lambda array, x: scatter(array, indices, _pack_frames(x[:, -1])), frames, stacks
    )


def _pack_frames(batch: Array) -> Array:
    flat = batch.reshape(len(batch), -1)
    return jnp.packbits(flat, axis=1) if flat.dtype == jnp.bool_ else flat


def _unpack_frames(packed: Array, frame: Any) -> Array:
    """Invert `_pack_frames` on the last axis, for a `frame` of this shape and dtype."""
    if frame.dtype == jnp.bool_:
        packed = jnp.unpackbits(packed, axis=-1, count=frame.size) > 0
    return packed.reshape(*packed.shape[:-1], *frame.shape)
