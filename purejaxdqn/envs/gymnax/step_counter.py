"""Read and write the field of a custom environment's state that counts an episode's steps.

gymnax's interface does not declare that field, so it is recognised by its name.
"""

from typing import Any

import jax
import jax.numpy as jnp

COUNTER_NAMES = ("time", "timestep", "step", "steps", "step_count", "step_num", "elapsed", "t")


def get_step_counter(env_state: Any) -> Any:
    """Return the step counter of `env_state`, or None if it has none."""
    index = _find_counter_index(env_state)
    return None if index is None else jax.tree.leaves(env_state)[index]


def replace_step_counter(env_state: Any, step_count: Any) -> Any:
    """Return `env_state` with its step counter, if it has one, set to `step_count`."""
    leaves, structure = jax.tree.flatten(env_state)
    index = _find_counter_index(env_state)
    if index is not None:
        leaves[index] = jnp.asarray(step_count, jnp.result_type(leaves[index]))
    return jax.tree.unflatten(structure, leaves)


def _find_counter_index(env_state: Any) -> int | None:
    """Return the counter's index among the leaves of `env_state`.

    The most deeply nested candidate is preferred, since the others belong to wrappers. Ties are
    broken by the order of `COUNTER_NAMES`.
    """
    ranks = {}
    for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(env_state)):
        name = jax.tree_util.keystr(path[-1:], simple=True)
        if name in COUNTER_NAMES and jnp.ndim(leaf) == 0:
            ranks[index] = (-len(path), COUNTER_NAMES.index(name))
    return min(ranks, key=lambda index: ranks[index], default=None)
