"""Reductions, and the primitives that decompose into them."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxdqn.ops.fused.builder import Builder, Index, merge_axes
from purejaxdqn.ops.fused.ir import BOOL, FLOAT32, INT32, UINT32, UINT64, Axis, Node
from purejaxdqn.ops.fused.jaxprs import Context, evaluate_function, register_rule
from purejaxdqn.ops.fused.rules.elementwise import apply_binary, compute_sort_key, map_elements
from purejaxdqn.ops.fused.values import (
    MAX_UNROLLED_SIZE,
    STORE_TILE_REGISTERS,
    Indices,
    LazyValue,
    Shape,
    Value,
    choose_tile,
    compute_value,
    define_value,
    fits_in_registers,
    get_tiled_dims,
    isolate_layout,
)

TILE_REGISTERS = 64  # per thread, for a reduction's operand or a matmul's accumulator
MAX_CUMULATIVE_SIZE = 1024  # because a cumulative sum takes quadratic time here
OPERATIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "or": "max", "and": "min"}


def reduce_value(x: Value, dims: Sequence[int], operation: str) -> Value:
    """Reduce `x` over `dims` with `operation`: add, max or min, or mul if `dims` are short."""
    # Unrolled dimensions come first, since they need no communication between threads.
    while dims:
        dim = min(dims, key=lambda dim: (x.shape[dim] > MAX_UNROLLED_SIZE, -dim))
        is_unrolled = x.shape[dim] <= MAX_UNROLLED_SIZE
        x = (reduce_unrolled_dim if is_unrolled else reduce_tiled_dim)(x, dim, operation)
        dims = [other - 1 if other > dim else other for other in dims if other != dim]
    return x


def reduce_unrolled_dim(x: Value, dim: int, operation: str) -> Value:
    """Reduce `x` over the short dimension `dim`, by applying `operation` term by term."""

    def read(indices: Indices) -> Node:
        terms = (x.read((*indices[:dim], k, *indices[dim:])) for k in range(x.shape[dim]))
        return functools.reduce(functools.partial(apply_binary, x.builder, operation), terms)

    return define_value([x], x.shape[:dim] + x.shape[dim + 1 :], x.dtype, read)


def reduce_tiled_dim(x: Value, dim: int, operation: str) -> Value:
    """Reduce `x` over the long dimension `dim` with `operation`, one tile at a time."""
    builder, size, shape = x.builder, x.shape[dim], x.shape[:dim] + x.shape[dim + 1 :]
    kept_dims = get_tiled_dims(shape)
    # A whole tile can use a matmul's result in place, or hoist its loads out of a loop. Otherwise
    # it would only lengthen the code.
    is_streamed = x.is_deferred and not builder.block.allows_hoisting
    if is_streamed and not fits_in_registers(builder, x.shape):
        builder.split_function()
    register_count = STORE_TILE_REGISTERS if is_streamed else TILE_REGISTERS
    reduced_size, *kept_sizes = choose_tile(
        [size, *(shape[d] for d in kept_dims)], register_count * builder.thread_count
    )
    axis = Axis(len(kept_dims), reduced_size)

    def read(indices: Indices) -> Node:
        identity = builder.make_constant(get_identity(operation, x.dtype), x.dtype)

        def reduce_tile(k: Index) -> Node:
            tile = x.read((*indices[:dim], k, *indices[dim:]))
            masked = builder.select(builder.make_bounds_mask([k], [size]), tile, identity)
            return reduce_tensor(builder, builder.broadcast(masked, [axis]), axis, operation)

        if size <= axis.size:
            return reduce_tile(builder.make_range(axis))
        return builder.fold_tiles(
            size,
            axis,
            builder.broadcast(identity, merge_axes(indices)),
            lambda total, k: apply_binary(builder, operation, total, reduce_tile(k)),
        )

    axes = dict(zip(kept_dims, itertools.starmap(Axis, enumerate(kept_sizes)), strict=True))
    result = compute_value(LazyValue(builder, shape, x.dtype, read), axes)
    # A small matrix's statistics feed back into it. Any other result starts a new computation.
    is_inner = fits_in_registers(builder, x.shape) and dim < len(shape)
    return result if is_inner else isolate_layout(result)


def reduce_tensor(builder: Builder, node: Node, axis: Axis, operation: str) -> Node:
    """Reduce the tensor `node` over `axis` with `operation`, and propagate NaN as XLA does."""
    operand = node if node.dtype.itemsize >= 4 else builder.cast(node, INT32)
    template = f"tl.{'sum' if operation == 'add' else operation}({{}}, {node.axes.index(axis)})"
    axes = tuple(other for other in node.axes if other != axis)
    result = builder.apply(template, operand, axes=axes, is_elementwise=False)
    if node.dtype == BOOL:
        return builder.apply("{} != 0", result, dtype=BOOL)
    if node.dtype == FLOAT32 and operation != "add":  # tl.max and tl.min skip NaN
        only_nans = builder.apply("tl.where({0} == {0}, 0.0, {0})", node)
        return builder.apply("{} + {}", result, reduce_tensor(builder, only_nans, axis, "add"))
    return builder.cast(result, node.dtype)


def get_identity(operation: str, dtype: np.dtype) -> Any:
    """Return the identity element of `operation` (add, max or min) in `dtype`."""
    if operation == "add":
        return 0
    if dtype == BOOL:
        return operation == "min"
    if dtype == FLOAT32:
        return np.inf if operation == "min" else -np.inf
    return np.iinfo(dtype).max if operation == "min" else np.iinfo(dtype).min


@register_rule(*(f"reduce_{name}" for name in OPERATIONS))
def translate_reduction(context: Context, x: Value, *, axes: Shape) -> Value:
    """Translate a reduction of `x` over `axes`."""
    name = context.equation.primitive.name.removeprefix("reduce_")
    context.require(name not in ("or", "and") or x.dtype == BOOL, f"the dtype {x.dtype}")
    size = max((x.shape[dim] for dim in axes), default=1)
    context.require(name != "prod" or size <= MAX_UNROLLED_SIZE, f"an axis of size {size:,}")
    return reduce_value(x, axes, OPERATIONS[name])


@register_rule("argmax", "argmin")
def translate_arg_reduction(context: Context, x: Value, *, axes: Shape, index_dtype: Any) -> Value:
    """Translate argmax or argmin of `x` over `axes`, with a result in `index_dtype`.

    It takes the minimum of (rank, index) pairs, packed into uint64, so `x` is read only once.
    Comparing `x` with its extreme would evaluate a lazy `x` twice. The compiler may fuse different
    multiply-adds in each copy, and then no element equals the extreme.
    """
    builder, (axis,) = context.builder, axes

    def compute_rank(x: Array) -> Array:
        key = compute_sort_key(jnp.where(x == 0, jnp.zeros_like(x), x))  # -0.0 ties with 0.0
        rank = key.astype(UINT32) ^ np.uint32(2**31 if key.dtype.kind == "i" else 0)
        rank = ~rank if context.equation.primitive.name == "argmax" else rank
        return jnp.where(x == x, rank, 0)  # the first NaN is the extreme

    (ranks,) = evaluate_function(context, compute_rank, x)

    def read_pair(indices: Indices) -> Node:
        words = ranks.read(indices), builder.to_node(indices[axis])
        return builder.apply("({} << 32) | {}", *(builder.cast(word, UINT64) for word in words))

    pairs = reduce_value(define_value([ranks], x.shape, UINT64, read_pair), axes, "min")
    return map_elements(context, lambda pair: builder.cast(pair, index_dtype), pairs)


@register_rule("cumsum")
def translate_cumulative_sum(context: Context, x: Value, *, axis: int, reverse: bool) -> Value:
    """Translate `lax.cumsum(x, axis, reverse)` into one masked sum for each element."""
    builder, size = context.builder, x.shape[axis]
    context.require(size <= MAX_CUMULATIVE_SIZE, f"an axis of size {size:,}")

    def read_term(indices: Indices) -> Node:
        *position, k = indices
        ends = builder.to_node(k), builder.to_node(position[axis])
        is_included = builder.apply("{} >= {}" if reverse else "{} <= {}", *ends, dtype=BOOL)
        term = x.read((*position[:axis], k, *position[axis + 1 :]))
        return builder.select(is_included, term, builder.make_constant(0, x.dtype))

    terms = LazyValue(builder, (*x.shape, size), x.dtype, read_term)
    return reduce_value(terms, [len(x.shape)], "add")
