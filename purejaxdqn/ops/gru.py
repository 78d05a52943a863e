"""The GRU (Cho et al., 2014), in the form of PyTorch, Flax and ONNX's `linear_before_reset`.

The units are the last axis here, because a sequence's step has too few examples to vectorise over.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purejaxdqn.ops.matmul import apply_kernel, materialize_on_cpu, matmul


class _Gates(NamedTuple):
    reset: Array
    update: Array  # the fraction of the carry that is kept
    candidate: Array
    carry_term: Array  # the carry's contribution to the candidate, before `reset` scales it


def step_gru(kernel: Array, bias: Array, carry: Array, inputs: Array) -> Array:
    """Return the next carry.

    Args:
        kernel: the recurrent weights, of shape (units, 3 × units), for the reset gate, the update
            gate and the candidate.
        bias: of shape (3 × units,).
        carry: of shape (..., units).
        inputs: the input's affine projection, of shape (..., 3 × units).
    """
    return _step_with_projection(kernel, bias, carry, inputs)[0]


def reset_carry(carry: Array, is_first: Array) -> Array:
    """Return `carry` with zeros where `is_first`, whose shape is a prefix of that of `carry`."""
    return jnp.where(jnp.expand_dims(is_first, range(is_first.ndim, carry.ndim)), 0, carry)


def unroll_gru_reference(
    kernel: Array, bias: Array, carry: Array, inputs: Array, is_first: Array
) -> Array:
    """Return the carry after each step, of shape (steps, batch, units).

    Args:
        kernel: as for `step_gru`.
        bias: as for `step_gru`.
        carry: before the first step, of shape (batch, units).
        inputs: of shape (steps, batch, 3 × units).
        is_first: booleans of shape (steps, batch). Where true, the step starts from zeros.
    """

    def step(carry: Array, x: tuple[Array, Array]) -> tuple[Array, Array]:
        carry = step_gru(kernel, bias, reset_carry(carry, x[1]), x[0])
        return carry, carry

    return jax.lax.scan(step, carry, (inputs, is_first))[1]


# The derived gradient would store every gate, and add to the kernel's gradient, at each step. This
# one loops only for the carry's gradient. `python -m benchmarks.speed gradients` measures its gain.
unroll_gru = jax.custom_vjp(unroll_gru_reference)


def _unroll_forward(
    kernel: Array, bias: Array, carry: Array, inputs: Array, is_first: Array
) -> tuple[Array, tuple[Array, ...]]:
    def step(carry: Array, x: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        carry, projection = _step_with_projection(kernel, bias, reset_carry(carry, x[1]), x[0])
        return carry, (carry, projection)

    carries, projections = jax.lax.scan(step, carry, (inputs, is_first))[1]
    return carries, (kernel, bias, carry, inputs, is_first, carries, projections)


def _unroll_backward(residuals: tuple[Array, ...], output_grads: Array) -> tuple[Array | None, ...]:
    kernel, bias, carry, inputs, is_first, carries, projections = residuals
    previous = reset_carry(jnp.concatenate([carry[None], carries[:-1]]), is_first)
    reset, update, candidate, carry_term = _compute_gates(projections + bias, inputs)
    # The derivatives of the next carry by each gate's pre-activation, for all steps at once.
    by_candidate = (1 - update) * (1 - candidate * candidate)
    by_reset = by_candidate * carry_term * reset * (1 - reset)
    by_update = (previous - candidate) * update * (1 - update)
    by_projection = jnp.stack([by_reset, by_update, by_candidate * reset], axis=-2)
    transposed_kernel = kernel.T

    def step_backward(carry_grad: Array, x: tuple[Array, ...]) -> tuple[Array, Array]:
        output_grad, by_projection, update, is_first = materialize_on_cpu(x)
        grad = carry_grad + output_grad
        projection_grad = (grad[:, None] * by_projection).reshape(len(grad), -1)
        carry_grad = grad * update + matmul(projection_grad, transposed_kernel)
        return reset_carry(carry_grad, is_first), grad

    steps = output_grads, by_projection, update, is_first
    carry_grad, grads = jax.lax.scan(step_backward, jnp.zeros_like(carry), steps, reverse=True)
    projection_grads = (grads[:, :, None] * by_projection).reshape(-1, len(bias))
    kernel_grad = apply_kernel(matmul, previous.reshape(-1, len(kernel)), projection_grads)
    input_grads = jnp.concatenate([grads * x for x in (by_reset, by_update, by_candidate)], -1)
    return kernel_grad, projection_grads.sum(axis=0), carry_grad, input_grads, None


unroll_gru.defvjp(_unroll_forward, _unroll_backward)


def _step_with_projection(
    kernel: Array, bias: Array, carry: Array, inputs: Array
) -> tuple[Array, Array]:
    """Return the result of `step_gru`, and `carry @ kernel`."""
    carry, inputs = materialize_on_cpu((carry, inputs))
    projection = matmul(carry, kernel)
    gates = _compute_gates(projection + bias, inputs)
    return gates.candidate + gates.update * (carry - gates.candidate), projection


def _compute_gates(projection: Array, inputs: Array) -> _Gates:
    input_reset, input_update, input_term = jnp.split(inputs, 3, axis=-1)
    carry_reset, carry_update, carry_term = jnp.split(projection, 3, axis=-1)
    reset = jax.nn.sigmoid(input_reset + carry_reset)
    update = jax.nn.sigmoid(input_update + carry_update)
    return _Gates(reset, update, jnp.tanh(input_term + reset * carry_term), carry_term)
