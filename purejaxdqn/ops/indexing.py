"""Gathers and scatters without bounds checks, and selection along a short leading axis."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from purejaxdqn.ops.matmul import MAX_UNROLLED_TERMS, sum_rows


def gather(array: Array, index: Any) -> Array:
    """Return `array[index]`. The caller guarantees that `index` is in bounds and not negative."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def scatter(array: Array, index: Array, values: Array) -> Array:
    """Return `array` with `values` at `index`. A write past the end is dropped."""
    return array.at[index].set(values, mode="drop", wrap_negative_indices=False)


def argmax_rows(x: Array) -> Array:
    """Return `x.argmax(axis=0)` as int32, for `x` without NaN.

    A few rows are compared one by one, which XLA fuses with the operations around it.
    """
    if len(x) > MAX_UNROLLED_TERMS:
        return x.argmax(axis=0).astype(jnp.int32)
    best_row, maximum = jnp.zeros(x.shape[1:], jnp.int32), x[0]
    for row in range(1, len(x)):
        best_row = jnp.where(x[row] > maximum, row, best_row)
        maximum = jnp.maximum(x[row], maximum)
    return best_row


def select_rows(x: Array, rows: Array) -> Array:
    """Return `x[rows[i], ..., i]` for each example i, with the examples on the last axis.

    It is a masked sum, because the gradient of a gather is a slow scatter.

    Args:
        x: of shape (rows, ..., batch).
        rows: integers of shape (batch,).

    Returns:
        An array of shape (..., batch).
    """
    return _sum_masked(x, lax.broadcasted_iota(jnp.int32, x.shape, 0) == rows)


@jax.custom_vjp
def _sum_masked(x: Array, mask: Array) -> Array:
    """Return `jnp.where(mask, x, 0).sum(axis=0)`.

    The gradient that JAX derives would pad and add one slice for each row.
    `python -m benchmarks.speed gradients` measures the custom VJP's gain.
    """
    return sum_rows(jnp.where(mask, x, 0))


def _sum_masked_forward(x: Array, mask: Array) -> tuple[Array, Array]:
    return _sum_masked(x, mask), mask


def _sum_masked_backward(mask: Array, output_grad: Array) -> tuple[Array, None]:
    return jnp.where(mask, output_grad, 0), None


_sum_masked.defvjp(_sum_masked_forward, _sum_masked_backward)
