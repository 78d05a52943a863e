"""Convert the typed PRNG keys in an environment's state to plain arrays, and back.

NumPy, and so a checkpoint, cannot hold a typed key.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeyData:
    """A typed key as a pytree, whose only leaf is a uint32 array."""

    data: Array
    impl: Any = dataclasses.field(metadata={"static": True})


def unwrap_keys(tree: Any) -> Any:
    """Return `tree` with each typed key replaced by its `KeyData`."""

    def unwrap_key(leaf: Any) -> Any:
        if isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return KeyData(jax.random.key_data(leaf), jax.random.key_impl(leaf))
        return leaf

    return jax.tree.map(unwrap_key, tree)


def wrap_keys(tree: Any) -> Any:
    """Invert `unwrap_keys`."""

    def wrap_key(node: Any) -> Any:
        is_key = isinstance(node, KeyData)
        return jax.random.wrap_key_data(node.data, impl=node.impl) if is_key else node

    return jax.tree.map(wrap_key, tree, is_leaf=lambda node: isinstance(node, KeyData))
