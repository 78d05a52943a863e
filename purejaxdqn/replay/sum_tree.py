"""A sum tree, for sampling an index in proportion to its value.

Each node has `FAN_OUT` children, so a million leaves take four vectorised steps. A changed node is
always recomputed from its children, so rounding errors do not accumulate.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from purejaxdqn.ops.matmul import matmul

FAN_OUT = 32

SumTree = tuple[Array, ...]  # the levels, leaves first, each of shape (parents, FAN_OUT)


def make_tree(leaf_count: int) -> SumTree:
    """Return a tree with at least `leaf_count` leaves, all 0."""
    parent_count = math.ceil(leaf_count / FAN_OUT)
    level = jnp.zeros((parent_count, FAN_OUT), jnp.float32)
    return (level,) if parent_count == 1 else (level, *make_tree(parent_count))


def set_leaves(tree: SumTree, indices: Array, values: Array) -> SumTree:
    """Return `tree` with `values` at the leaves `indices`. `DROPPED_INDEX` is ignored."""
    levels, nodes = [], indices
    for level in tree:
        nodes, child_indices = jnp.divmod(nodes, FAN_OUT)
        level = level.at[nodes, child_indices].set(values, mode="drop")
        levels.append(level)
        values = level[nodes].sum(axis=1)
    return tuple(levels)


def sample_uniforms(key: Array, leaf_count: int, sample_count: int) -> Array:
    """Return `uniforms` for `find_leaves`, sampled with `key`.

    They select `sample_count` independent leaves from a tree of `leaf_count` leaves.
    """
    # One float32 cannot resolve a million leaves, so each level has its own random number.
    level_count = len(jax.eval_shape(lambda: make_tree(leaf_count)))
    return jax.random.uniform(key, (level_count, sample_count, 1), jnp.float32)


def find_leaves(tree: SumTree, uniforms: Array) -> tuple[Array, Array]:
    """Return the indices and values of the leaves of `tree` that `uniforms` select.

    `uniforms` has shape (levels, samples, 1). A leaf whose value is 0 is never selected.
    """
    child_indices = jnp.arange(FAN_OUT, dtype=jnp.int32)
    # A matmul with this triangular matrix is faster than `cumsum`.
    upper_triangle = (child_indices[:, None] <= child_indices).astype(jnp.float32)
    nodes = jnp.zeros(uniforms.shape[1], jnp.int32)
    for level, uniform in zip(reversed(tree), uniforms, strict=True):
        children = level[nodes]
        cumulative = matmul(children, upper_triangle)
        # Select the last non-zero child whose interval starts at or before the sampled point.
        is_candidate = (children > 0) & (cumulative - children <= uniform * cumulative[:, -1:])
        selected = jnp.where(is_candidate, child_indices, 0).max(axis=1)
        nodes = nodes * FAN_OUT + selected
    # Reading the values from the tree again would make XLA copy the whole level.
    return nodes, jnp.where(child_indices == selected[:, None], children, 0).sum(axis=1)
