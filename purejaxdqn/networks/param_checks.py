"""Checks that parameters from a user or a stored run fit a network."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree import leaves_with_path
from jax.tree_util import keystr

from purejaxdqn.errors import InputError
from purejaxdqn.networks.q_network import Params


class ShapeMismatch(NamedTuple):
    """A leaf whose shape differs between two pytrees. A missing leaf has the shape None."""

    name: str
    expected: tuple[int, ...] | None
    actual: tuple[int, ...] | None


def find_shape_mismatch(tree: Any, expected_tree: Any) -> ShapeMismatch | None:
    """Return the first leaf whose shape in `tree` is not that in `expected_tree`, or None."""
    expected, actual = (
        {name: jnp.shape(leaf) for name, leaf in _name_leaves(x).items()}
        for x in (expected_tree, tree)
    )
    for name in expected | actual:
        if expected.get(name) != actual.get(name):
            return ShapeMismatch(name, expected.get(name), actual.get(name))
    return None


def has_param_shapes(stacked_params: Params, param_shapes: Params) -> bool:
    """Return whether each seed on the first axis of `stacked_params` has `param_shapes`."""
    expected = jax.tree.map(lambda x: x.shape, param_shapes)
    return bool(jax.tree.map(lambda x: x.shape[1:], stacked_params) == expected)


def check_seed_params(params: Any, param_shapes: Params) -> Params:
    """Return `params`, which may be traced, with the dtypes of `param_shapes`.

    Raises:
        InputError: if `params` does not have the structure and the shapes of `param_shapes`.
    """
    expected, actual = _name_leaves(param_shapes), _name_leaves(params)
    if expected.keys() != actual.keys():
        raise InputError(f"params must have the arrays {list(expected)}, not {list(actual)}")
    if mismatch := find_shape_mismatch(params, param_shapes):
        name, expected_shape, shape = mismatch
        has_seed_axis = shape is not None and shape[1:] == expected_shape
        hint = "; select one seed, or use vmap" if has_seed_axis else ""
        raise InputError(f"params {name} must have shape {expected_shape}, not {shape}{hint}")
    arrays = [jnp.asarray(actual[name], leaf.dtype) for name, leaf in expected.items()]
    return jax.tree.unflatten(jax.tree.structure(param_shapes), arrays)


def _name_leaves(tree: Any) -> dict[str, Any]:
    return {keystr(path, simple=True, separator="."): leaf for path, leaf in leaves_with_path(tree)}
