"""A `lax.scan` that packs the small arrays of its carry and outputs into a few uint32 arrays.

XLA compiles one kernel for each array that a scan's body returns. CartPole's step would need
fifteen, and needs three when its arrays are packed.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

PACKED_DTYPES = (jnp.float32, jnp.int32, jnp.uint32, jnp.bool_)
MAX_PACKED_SIZE = 8  # elements for each environment; a larger array is faster in its own kernel
MAX_GROUP_SIZE = 8  # XLA does not fuse a concatenation of more operands


class _PackedTree(NamedTuple):
    groups: list[Array]  # each concatenates small leaves, and has the shape (words, environments)
    leaves: list[Array | None]  # None for each leaf that is in a group


def scan_packed[Carry](
    step: Callable[[Carry, Any], tuple[Carry, Any]], carry: Carry, inputs: Any
) -> tuple[Carry, Any]:
    """Return `lax.scan(step, carry, inputs)`, with bitwise identical values.

    Every array that `step` returns must have a leading axis of environments. The results have no
    gradient, because they pass through integers.

    Raises:
        AssertionError: if `step` changes a shape or a dtype of the carry.
    """
    initial_carry, unpack_carry = _pack_tree(carry)
    unpack_output: Any = None

    def step_packed(packed_carry: _PackedTree, x: Any) -> tuple[_PackedTree, _PackedTree]:
        nonlocal unpack_output
        next_carry, output = step(unpack_carry(packed_carry), x)
        # `lax.scan` sees only uint32 arrays, so it would not detect a change of dtype.
        chex.assert_trees_all_equal_shapes_and_dtypes(next_carry, carry)
        packed_output, unpack_output = _pack_tree(output)
        return _pack_tree(next_carry)[0], packed_output

    final_carry, outputs = lax.scan(step_packed, initial_carry, inputs)
    step_count = len(jax.tree.leaves(inputs)[0])
    return unpack_carry(final_carry), jax.vmap(unpack_output, axis_size=step_count)(outputs)


def _pack_tree(tree: Any) -> tuple[_PackedTree, Callable[[_PackedTree], Any]]:
    """Return `tree` with its small leaves packed, and the inverse function.

    Unlike `ravel_pytree`, this bitcasts the leaves, so it is exact for every dtype.
    """
    leaves, treedef = jax.tree.flatten(tree)
    shapes, dtypes = [leaf.shape for leaf in leaves], [leaf.dtype for leaf in leaves]
    small_indices = [index for index, leaf in enumerate(leaves) if _is_small(leaf)]
    index_groups = [
        small_indices[start : start + MAX_GROUP_SIZE]
        for start in range(0, len(small_indices), MAX_GROUP_SIZE)
    ]

    def unpack_tree(packed: _PackedTree) -> Any:
        unpacked = list(packed.leaves)
        for words, indices in zip(packed.groups, index_groups, strict=True):
            start = 0
            for index in indices:
                end = start + math.prod(shapes[index][1:])
                unpacked[index] = _from_words(words[start:end], shapes[index], dtypes[index])
                start = end
        return jax.tree.unflatten(treedef, unpacked)

    packed = _PackedTree(
        groups=[jnp.concatenate([_to_words(leaves[i]) for i in group]) for group in index_groups],
        leaves=[None if _is_small(leaf) else leaf for leaf in leaves],
    )
    return packed, unpack_tree


def _is_small(x: Array) -> bool:
    return x.dtype in PACKED_DTYPES and 0 < math.prod(x.shape[1:]) <= MAX_PACKED_SIZE


def _to_words(x: Array) -> Array:
    """Map an array of shape (environments, ...) to uint32 of shape (words, environments)."""
    words = x.astype(jnp.uint32) if x.dtype == jnp.bool_ else x.view(jnp.uint32)
    return words.reshape(len(x), -1).T


def _from_words(words: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Invert `_to_words`, for an array of `shape` and `dtype`."""
    x = words != 0 if dtype == jnp.bool_ else words.view(dtype)
    return x.T.reshape(shape)
