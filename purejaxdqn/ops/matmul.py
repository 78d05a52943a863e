"""A dense layer's matmul, `kernel.T @ x`, in the forms that XLA runs fastest.

`x` has one example in each column. XLA's fast CPU kernel needs a left operand whose rows are
contiguous in memory. A GPU launches a kernel for each matmul, but if a thin one is written as a
multiplication and a sum, XLA fuses it with the operations around it.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from purejaxdqn.ops.tracing import tracing_kernel

Matmul = Callable[[Array, Array], Array]  # `a @ b`, at some precision

MAX_UNROLLED_TERMS = 8  # up to this many terms, a sum is faster unrolled
MIN_PARALLEL_MULTIPLY_ADDS = 2**20  # from this size, a matmul is faster on several cores

# By default, a GPU would round the operands to TF32.
matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)

# TF32 has float32's range and 10 bits of mantissa. A CPU lacks it, and multiplies in float32.
tf32_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGH)


def multiply_in_bfloat16(a: Array, b: Array) -> Array:
    """Return `a @ b`, with the operands rounded to bfloat16 and accumulation in float32."""
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


REDUCED_PRECISION_MATMULS: dict[str, Matmul] = {
    "tf32": tf32_matmul,
    "bfloat16": multiply_in_bfloat16,
}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def apply_kernel(matmul_fn: Matmul, kernel: Array, x: Array) -> Array:
    """Return `kernel.T @ x`.

    The custom VJP gives both gradients the fast forms too. `python -m benchmarks.speed gradients`
    measures its gain.

    Args:
        matmul_fn: sets the precision. A thin matmul that becomes a sum is always in float32.
        kernel: of shape (inputs, outputs).
        x: of shape (inputs, batch).

    Returns:
        An array of shape (outputs, batch).
    """
    (input_size, output_size), batch_size = kernel.shape, x.shape[1]
    if tracing_kernel.value:  # with examples in rows, the next layer reduces within each warp
        return matmul_fn(x.T, kernel).T

    def apply_on_cpu() -> Array:
        if batch_size == 1 and input_size <= MAX_UNROLLED_TERMS:
            return _apply_unrolled(kernel, x)
        # Transpose either the kernel, or `x` and the result, whichever is cheaper.
        if input_size * output_size <= 2 * (input_size + output_size) * batch_size:
            return _multiply_on_cpu(matmul_fn, kernel.T, x)
        return _materialize(_multiply_on_cpu(matmul_fn, x.T, kernel)).T

    def apply_on_gpu() -> Array:
        if min(kernel.shape) <= MAX_UNROLLED_TERMS:
            return (kernel[:, :, None] * x[:, None]).sum(axis=0)
        return matmul_fn(kernel.T, x)

    return lax.platform_dependent(cpu=apply_on_cpu, default=apply_on_gpu)


def _apply_kernel_forward(
    matmul_fn: Matmul, kernel: Array, x: Array
) -> tuple[Array, tuple[Array, Array]]:
    return apply_kernel(matmul_fn, kernel, x), (kernel, x)


def _apply_kernel_backward(
    matmul_fn: Matmul, residuals: tuple[Array, Array], output_grad: Array
) -> tuple[Array, Array]:
    """Return `x @ output_grad.T` and `kernel @ output_grad`."""
    kernel, x = residuals
    if tracing_kernel.value:
        return matmul_fn(x, output_grad.T), matmul_fn(kernel, output_grad)

    def compute_on_cpu() -> tuple[Array, Array]:
        kernel_grad = _multiply_on_cpu(matmul_fn, x, output_grad.T)
        return kernel_grad, _multiply_on_cpu(matmul_fn, kernel, output_grad)

    def compute_on_gpu() -> tuple[Array, Array]:
        if min(kernel.shape) <= MAX_UNROLLED_TERMS:
            kernel_grad = (x[:, None] * output_grad).sum(axis=-1)
        else:
            kernel_grad = matmul_fn(x, output_grad.T)
        if kernel.shape[1] <= MAX_UNROLLED_TERMS:
            return kernel_grad, _apply_unrolled(kernel.T, output_grad)
        return kernel_grad, matmul_fn(kernel, output_grad)

    return lax.platform_dependent(cpu=compute_on_cpu, default=compute_on_gpu)


apply_kernel.defvjp(_apply_kernel_forward, _apply_kernel_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def apply_kernel_to_rows(matmul_fn: Matmul, kernel: Array, x: Array) -> Array:
    """Return `apply_kernel(matmul_fn, kernel, x).T`, with no transpose of it or of its gradient."""
    return apply_kernel(matmul_fn, x, kernel)


def _apply_to_rows_forward(
    matmul_fn: Matmul, kernel: Array, x: Array
) -> tuple[Array, tuple[Array, Array]]:
    return apply_kernel_to_rows(matmul_fn, kernel, x), (kernel, x)


def _apply_to_rows_backward(
    matmul_fn: Matmul, residuals: tuple[Array, Array], output_grad: Array
) -> tuple[Array, Array]:
    kernel, x = residuals
    x_grad = matmul_fn(output_grad, materialize_on_cpu(kernel.T))
    return matmul_fn(materialize_on_cpu(x), output_grad), materialize_on_cpu(x_grad).T


apply_kernel_to_rows.defvjp(_apply_to_rows_forward, _apply_to_rows_backward)


def materialize_on_cpu[Tree](arrays: Tree) -> Tree:
    """Return `arrays`, which XLA must compute by themselves on a CPU.

    It does not vectorise arithmetic that it fuses with a dynamic slice or a gather, and it has a
    slow kernel for a matmul into which it folds a transpose.
    """
    return lax.platform_dependent(
        cpu=lambda: lax.optimization_barrier(arrays), default=lambda: arrays
    )


def sum_rows(x: Array) -> Array:
    """Return `x.sum(axis=0)`. A few rows are added one by one, which XLA fuses."""
    return sum(x[1:], x[0]) if len(x) <= MAX_UNROLLED_TERMS else x.sum(axis=0)


def _multiply_on_cpu(matmul_fn: Matmul, a: Array, b: Array) -> Array:
    """Return `a @ b`, with `a` in the memory layout for which XLA selects its fastest kernel."""

    def multiply_single(a: Array, b: Array) -> Array:
        return matmul_fn(_materialize(a), b)

    def multiply_batched(_: int, is_batched: list[bool], a: Array, b: Array) -> tuple[Array, bool]:
        # The kernel for a row-major `a` runs the seeds of a vmap sequentially. The kernel for a
        # column-major `a` uses every core.
        return matmul_fn(_materialize(a.mT).mT, b), any(is_batched)

    if a.size * b.shape[1] < MIN_PARALLEL_MULTIPLY_ADDS:
        return multiply_single(a, b)
    multiply = custom_vmap(multiply_single)
    multiply.def_vmap(multiply_batched)
    return multiply(a, b)


def _materialize(x: Array) -> Array:
    """Return `x`, but stop XLA from folding its transpose into a matmul with a slower kernel."""
    return lax.optimization_barrier(x)


def _apply_unrolled(kernel: Array, x: Array) -> Array:
    """Return `kernel.T @ x` as a sum of one outer product for each input."""
    terms = [kernel[index, :, None] * x[index] for index in range(len(kernel))]
    return sum(terms[1:], terms[0])
