"""`dot_general`: on the tensor cores if it is wide, and as multiply-adds if it is thin."""

import math
from typing import Any

from jax import lax

from purejaxdqn.ops.fused.builder import HOPPER, Builder, Index
from purejaxdqn.ops.fused.ir import FLOAT32, UINT32, Axis, Node
from purejaxdqn.ops.fused.jaxprs import Context, register_rule
from purejaxdqn.ops.fused.rules.reductions import TILE_REGISTERS, reduce_value
from purejaxdqn.ops.fused.rules.shapes import reshape_value, transpose_value
from purejaxdqn.ops.fused.values import (
    MAX_UNROLLED_SIZE,
    Indices,
    LazyValue,
    Value,
    choose_tile,
    compute_value,
    fits_in_registers,
    isolate_layout,
)

OPERAND_REGISTERS = 32  # per thread, for the tiles of both operands
MAX_TILE_SIDE = 256  # with the limit above, this keeps shared memory under 99 kB
MIN_CONTRACTED_TILE = 16
TF32_DROPPED_BITS = 13  # of a float32's mantissa


@register_rule("dot_general", ignored=("preferred_element_type",))
def translate_dot(
    context: Context, lhs: Value, rhs: Value, *, dimension_numbers: Any, precision: Any
) -> Value:
    """Translate `lax.dot_general(lhs, rhs, dimension_numbers, precision)`."""
    context.require(lhs.dtype == rhs.dtype == context.dtype, "operands of two dtypes")
    is_named = precision is None or isinstance(precision, tuple)
    context.require(is_named, f"precision={precision}")
    (lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch) = dimension_numbers
    a, b = group_dims(lhs, lhs_batch, lhs_contracted), group_dims(rhs, rhs_batch, rhs_contracted)
    is_wide = a.shape[0] == 1 and min(*a.shape[1:], b.shape[1]) > MAX_UNROLLED_SIZE
    if is_wide and a.dtype == FLOAT32:
        product = multiply_on_tensor_cores(a, b, lax.Precision.HIGHEST in (precision or ()))
    else:
        product = multiply_and_reduce(a, b)
    return reshape_value(product, context.shape)


def group_dims(x: Value, batch_dims: Any, contracted_dims: Any) -> Value:
    """Rearrange `x` to three dimensions: `batch_dims`, the free ones, and `contracted_dims`."""
    free_dims = [dim for dim in range(len(x.shape)) if dim not in (*batch_dims, *contracted_dims)]
    groups = batch_dims, free_dims, contracted_dims
    shape = tuple(math.prod(x.shape[dim] for dim in dims) for dims in groups)
    return reshape_value(transpose_value(x, [dim for dims in groups for dim in dims]), shape)


def multiply_and_reduce(a: Value, b: Value) -> Value:
    """Return `a @ b.mT` as a sum of elementwise products, for results of `group_dims`."""
    product_shape = a.shape[1], b.shape[1]
    if not all(fits_in_registers(a.builder, shape) for shape in (product_shape, a.shape, b.shape)):
        a, b = isolate_layout(a), isolate_layout(b)

    def read_term(indices: Indices) -> Node:
        batch, row, column, k = indices
        return a.builder.apply("{} * {}", a.read((batch, row, k)), b.read((batch, column, k)))

    terms = LazyValue(a.builder, (*a.shape[:2], *b.shape[1:]), a.dtype, read_term)
    terms.depth, terms.is_deferred = max(a.depth, b.depth), a.is_deferred and b.is_deferred
    return reduce_value(terms, [3], "add")


def multiply_on_tensor_cores(a: Value, b: Value, needs_float32: bool) -> Value:
    """Return `a[0] @ b[0].T` by `tl.dot`: in TF32, or in 3xTF32 if `needs_float32`."""
    builder, (_, row_count, size), column_count = a.builder, a.shape, b.shape[1]
    sides = [min(count, MAX_TILE_SIDE) for count in (row_count, column_count)]
    tile = choose_tile(sides, TILE_REGISTERS * builder.thread_count)
    # Before Hopper, both terms of a split operand pass through the registers.
    copy_count = 2 if needs_float32 and builder.compute_capability < HOPPER else 1
    max_elements = OPERAND_REGISTERS * builder.thread_count / copy_count
    max_size = max(max_elements / sum(tile), MIN_CONTRACTED_TILE)
    rows, columns = Axis(0, tile[0]), Axis(1, tile[1])
    contracted = Axis(0.5, *choose_tile([size], max_size))

    def read(indices: Indices) -> Node:
        zero = builder.make_constant(0, FLOAT32)

        def read_tile(x: Value, index: Index, axis: Axis, k: Index) -> Node:
            node = builder.select(
                builder.make_bounds_mask([k], [size]), x.read((0, index, k)), zero
            )
            return builder.broadcast(node, [axis, contracted])

        def accumulate(total: Node, k: Index) -> Node:
            pairs = [(read_tile(a, indices[0], rows, k), read_tile(b, indices[1], columns, k))]
            if needs_float32:
                (a_high, a_low), (b_high, b_low) = (split_float32(builder, x) for x in pairs[0])
                pairs = [(a_low, b_high), (a_high, b_low), (a_high, b_high)]
            for pair in pairs:
                template = "tl.dot({}, {}, {}, input_precision='tf32')"
                total = builder.apply(template, *pair, total, axes=total.axes, is_elementwise=False)
            return total

        initial = builder.broadcast(zero, [rows, columns])
        return builder.fold_tiles(size, contracted, initial, accumulate)

    product = LazyValue(builder, (row_count, column_count), FLOAT32, read)
    builder.split_function()
    builder.stage += 1
    result = compute_value(product, {0: rows, 1: columns})
    builder.stage += 1
    return result


def split_float32(builder: Builder, x: Node) -> tuple[Node, Node]:
    """Split `x` into its nearest TF32 number and the remainder.

    Three TF32 matmuls of these terms give 21 bits or more (3xTF32, as in CUTLASS). Triton's
    "tf32x3" does the same with a second accumulator, which does not fit in the registers.
    """
    half, mask = 1 << (TF32_DROPPED_BITS - 1), 2**32 - (1 << TF32_DROPPED_BITS)
    constants = (builder.make_constant(constant, UINT32) for constant in (half, mask))
    bits = builder.apply("({} + {}) & {}", builder.cast(x, UINT32, bitcast=True), *constants)
    high = builder.cast(bits, FLOAT32, bitcast=True)
    return high, builder.apply("{} - {}", x, high)
