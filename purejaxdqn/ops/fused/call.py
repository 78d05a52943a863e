"""`fuse`, and the JAX primitive that maps the axes of `vmap` to a kernel's launch grid."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from purejaxdqn.ops.fused.builder import HOPPER
from purejaxdqn.ops.fused.jaxprs import KEY_IMPL, is_key_dtype
from purejaxdqn.ops.fused.kernel import Kernel
from purejaxdqn.ops.fused.translate import translate_jaxpr
from purejaxdqn.ops.tracing import tracing_kernel

# Every operand has a leading axis of seeds, of size 1 if all seeds share it. The results are the
# kernel's `in_place` and `write_only` parameters.
fused_call = Primitive("purejaxdqn_fused_call")
fused_call.multiple_results = True


def fuse[**P, Result](
    function: Callable[P, Result], compute_capability: int | None
) -> Callable[P, Result]:
    """Run `function`, loops included, as one Triton kernel. Under `vmap`, each seed is a block.

    Args:
        function: a pure function of pytrees of arrays.
        compute_capability: the GPU's, such as 90; or None for Triton's interpreter.

    Returns:
        A function with the same signature and results.

    Raises:
        UnsupportedError: when the function is traced, if it cannot be translated.
    """

    def call_kernel(*args: P.args, **kwargs: P.kwargs) -> Result:
        with tracing_kernel(True):
            jaxpr, result_types = jax.make_jaxpr(function, return_shape=True)(*args, **kwargs)
        arguments = list(map(jnp.asarray, jax.tree.leaves((args, kwargs))))
        kernel, inputs, sources = translate_jaxpr(jaxpr, arguments, compute_capability or HOPPER)
        operands = [jnp.asarray(inputs[x.name])[None] for x in kernel.read_only + kernel.in_place]
        outputs = fused_call.bind(
            *operands, kernel=kernel, seed_count=1, compute_capability=compute_capability
        )
        output_names = [x.name for x in kernel.in_place + kernel.write_only]
        outputs_by_name = dict(zip(output_names, outputs, strict=True))

        def get_result(source: str | int, aval: Any) -> Array:
            if isinstance(source, int):
                return arguments[source]
            array = outputs_by_name[source][0]
            if is_key_dtype(aval.dtype):
                return jax.random.wrap_key_data(array, impl=KEY_IMPL)
            return array

        results = [get_result(*pair) for pair in zip(sources, jaxpr.out_avals, strict=True)]
        return jax.tree.unflatten(jax.tree.structure(result_types), results)

    return call_kernel


@fused_call.def_abstract_eval
def get_result_types(*operands: Any, kernel: Kernel, seed_count: int, **_: Any) -> list[Any]:
    """Return the types of the arrays that `kernel` writes, for `seed_count` seeds."""
    written = kernel.in_place + kernel.write_only
    return [jax.core.ShapedArray((seed_count, *x.shape), x.dtype) for x in written]


@fused_call.def_impl
def call_eagerly(*operands: Array, **params: Any) -> list[Array]:
    """Run `fused_call` on `operands` outside `jit`, by compiling it alone."""
    with jax.disable_jit(False):
        return jax.jit(functools.partial(fused_call.bind, **params))(*operands)


def batch_call(
    operands: Sequence[Array], dims: Sequence[int | None], *, seed_count: int, **params: Any
) -> tuple[list[Array], list[int]]:
    """Batch `fused_call` by merging each of `operands`' `dims` into its axis of seeds."""
    pairs = list(zip(operands, dims, strict=True))
    batch_size = next(x.shape[dim] for x, dim in pairs if dim is not None)

    def merge_seed_axes(x: Array, dim: int | None) -> Array:
        if dim is None and len(x) == 1:
            return x
        x = x[None] if dim is None else jnp.moveaxis(x, dim, 0)
        return jax.lax.collapse(jnp.broadcast_to(x, (batch_size, seed_count, *x.shape[2:])), 0, 2)

    merged = [merge_seed_axes(x, dim) for x, dim in pairs]
    outputs = fused_call.bind(*merged, seed_count=batch_size * seed_count, **params)
    return [x.reshape(batch_size, seed_count, *x.shape[1:]) for x in outputs], [0] * len(outputs)


def lower_call(
    *operands: Array, kernel: Kernel, seed_count: int, compute_capability: int | None
) -> Sequence[Array]:
    """Launch `kernel` on `operands`, or interpret it if `compute_capability` is None."""
    read_only, in_place = operands[: len(kernel.read_only)], operands[len(kernel.read_only) :]
    operands = (*read_only, *(jnp.broadcast_to(x, (seed_count, *x.shape[1:])) for x in in_place))
    if compute_capability is None:
        from purejaxdqn.ops.fused.interpreter import interpret_kernel

        return interpret_kernel(kernel, seed_count, *operands)
    from purejaxdqn.ops.fused.launch import launch_kernel

    return launch_kernel(kernel, seed_count, compute_capability, *operands)


batching.primitive_batchers[fused_call] = batch_call
mlir.register_lowering(fused_call, mlir.lower_fun(lower_call, multiple_results=True))
