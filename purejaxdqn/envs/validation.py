"""Helpers that validate a custom component, and report a failure as `InputError`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from purejaxdqn.errors import EnvError, InputError


@contextlib.contextmanager
def report_invalid_component(component_name: str) -> Iterator[None]:
    """Convert an exception in the block to an `InputError` that starts "invalid COMPONENT_NAME".

    `InputError` and `EnvError` propagate unchanged. An `AssertionError`, as from `ensure`,
    contributes its message, and any other exception its type too.
    """
    try:
        yield
    except InputError, EnvError:
        raise
    except Exception as error:  # the user's code may raise anything
        cause = str(error).partition("\n")[0] or "a required method is not implemented"
        if not isinstance(error, AssertionError):
            cause = f"{type(error).__name__}: {cause}"
        raise InputError(f"invalid {component_name}: {cause}") from error


def ensure(condition: bool, message: str) -> None:
    """Raise `AssertionError(message)` unless `condition` holds, even under `python -O`."""
    if not condition:
        raise AssertionError(message)


def ensure_no_prng_keys(state: Any) -> None:
    """Raise `AssertionError` if a leaf of `state` is a typed PRNG key."""
    for leaf in jax.tree.leaves(state):
        ensure(
            not jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key),
            "its state holds a typed random key, which a checkpoint cannot store; keep "
            "jax.random.key_data(key) instead",
        )


def ensure_same_shapes(name: str, after_reset: Any, after_step: Any) -> None:
    """Raise `AssertionError` unless an environment's value `name` keeps its shapes and dtypes."""
    if not has_same_shapes(after_reset, after_step):
        raise AssertionError(
            f"the {name} is {describe_shapes(after_reset)} after a reset, but "
            f"{describe_shapes(after_step)} after a step"
        )


def has_same_shapes(first: Any, second: Any) -> bool:
    """Compare the structures, shapes and dtypes of two pytrees, without their nodes' `__eq__`."""
    structure: Any = jax.tree.structure(first)
    return structure == jax.tree.structure(second) and (
        describe_shapes(jax.tree.leaves(first)) == describe_shapes(jax.tree.leaves(second))
    )


def describe_shapes(tree: Any) -> Any:
    """Return `tree` with each leaf replaced by a string such as "float32[4, 2]"."""
    return jax.tree.map(lambda leaf: f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}", tree)
