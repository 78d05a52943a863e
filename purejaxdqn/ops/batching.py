"""An operation that removes a value from the batch of every enclosing `vmap`."""

from typing import Any

import jax
from jax.custom_batching import custom_vmap


@custom_vmap
def take_first_in_batch(tree: Any) -> Any:
    """Return `tree` or, under `vmap`, its value for the first element of the batch, unbatched.

    A `cond` or `while_loop` on the result stays a branch, and does not become a select.
    """
    return tree


@take_first_in_batch.def_vmap
def _take_first_rule(axis_size: int, in_batched: list[Any], tree: Any) -> tuple[Any, Any]:
    first = jax.tree.map(lambda x, is_batched: x[0] if is_batched else x, tree, in_batched[0])
    return take_first_in_batch(first), jax.tree.map(lambda _: False, tree)
