"""The layout of a transition in the replay buffer's arrays."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxdqn.envs.base import Transition
from purejaxdqn.ops.indexing import gather

TERMINATED, TRUNCATED = 1, 2  # the values of `done_type`; it is 0 if the episode continues
LIFE_LOST = 4  # added to any of those values


class Packed(NamedTuple):
    """Transitions in two arrays, so that a write is one scatter and a read one gather."""

    row: Array  # float32
    pixels: Array | None  # uint8: the byte and boolean leaves of both observations and masks


class _Columns(NamedTuple):
    """The content of `Packed.row`, in order. A leaf that is stored in `pixels` is None here."""

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    done_type: Any


class Packing:
    """Converts between a `Transition` with `transition_shapes` and its `Packed` form."""

    def __init__(self, transition_shapes: Transition) -> None:
        example = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), transition_shapes)
        self._leaves, self._structure = jax.tree.flatten((example.obs, example.mask))
        self._byte_indices, self._bit_indices = (
            [index for index, leaf in enumerate(self._leaves) if leaf.dtype == dtype]
            for dtype in (jnp.uint8, jnp.bool_)
        )
        self._has_lives = transition_shapes.life_lost is not None
        self._unravel = ravel_pytree(columns := self._make_columns(example))[1]
        sizes = [sum(x.size for x in jax.tree.leaves(column)) for column in columns]
        self.column_offsets = _Columns(*itertools.accumulate(sizes[:-1], initial=0))

    def pack(self, transition: Transition) -> Packed:
        """Return the packed form of a single `transition`. Booleans take one bit each."""
        pairs = [
            jnp.stack([leaf.ravel(), next_leaf.ravel()])
            for leaf, next_leaf in zip(*_split_leaves(transition), strict=True)
        ]
        pixels = [pairs[index] for index in self._byte_indices]
        if self._bit_indices:
            bits = jnp.hstack([pairs[index] for index in self._bit_indices])
            pixels.append(jnp.packbits(bits, axis=1))
        row = ravel_pytree(self._make_columns(transition))[0]
        return Packed(row, jnp.hstack(pixels) if pixels else None)

    def unpack(self, packed: Packed) -> Transition:
        """Return the single transition whose `pack` is `packed`."""
        leaves, action, reward, next_leaves, done_type = self._unravel(packed.row)

        def fill_leaves(indices: list[int], pairs: Array) -> Array:
            """Fill these leaves from the first columns of `pairs`, and return the other columns."""
            for index in indices:
                size, shape = self._leaves[index].size, self._leaves[index].shape
                leaves[index], next_leaves[index] = pairs[:, :size].reshape(2, *shape)
                pairs = pairs[:, size:]
            return pairs

        if packed.pixels is not None:
            packed_bits = fill_leaves(self._byte_indices, packed.pixels)
            if self._bit_indices:
                fill_leaves(self._bit_indices, jnp.unpackbits(packed_bits, axis=1) > 0)
        obs, mask = jax.tree.unflatten(self._structure, leaves)
        next_obs, next_mask = jax.tree.unflatten(self._structure, next_leaves)
        done_type, life_lost = self._split_done_type(done_type)
        flags = done_type == TERMINATED, done_type == TRUNCATED
        return Transition(
            obs, action, reward, next_obs, *flags, mask, next_mask, life_lost=life_lost
        )

    def read_rewards_and_dones(self, rows: Array, indices: Array) -> tuple[Array, Array]:
        """Return `reward` and `ends_return` of the transitions in `rows` at `indices`."""
        offsets = self.column_offsets
        rewards = gather(rows, (indices, offsets.reward))
        return rewards, gather(rows, (indices, offsets.done_type)) != 0

    def read_episode_ends(self, rows: Array, indices: Array) -> Array:
        """Return `done` of the transitions in `rows` at `indices`, which ignores a lost life."""
        done_type, _ = self._split_done_type(gather(rows, (indices, self.column_offsets.done_type)))
        return done_type != 0

    def _split_done_type(self, stored: Array) -> tuple[Array, Array | None]:
        """Return a `stored` value of `done_type` without `LIFE_LOST`, and whether it had that."""
        return (stored % LIFE_LOST, stored >= LIFE_LOST) if self._has_lives else (stored, None)

    def _make_columns(self, transition: Transition) -> _Columns:
        pixel_indices = self._byte_indices + self._bit_indices
        leaves, next_leaves = (
            [None if index in pixel_indices else leaf for index, leaf in enumerate(group)]
            for group in _split_leaves(transition)
        )
        done_type = TERMINATED * transition.terminated + TRUNCATED * transition.truncated
        if transition.life_lost is not None:
            done_type += LIFE_LOST * transition.life_lost
        return _Columns(
            leaves, transition.action, transition.reward, next_leaves, jnp.float32(done_type)
        )


def _split_leaves(transition: Transition) -> tuple[list[Array], list[Array]]:
    """Return the leaves of (obs, mask), and those of (next_obs, next_mask)."""
    return (
        jax.tree.leaves((transition.obs, transition.mask)),
        jax.tree.leaves((transition.next_obs, transition.next_mask)),
    )
