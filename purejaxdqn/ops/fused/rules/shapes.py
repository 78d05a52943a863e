"""Primitives that rearrange elements. Each maps the result's indices to its operands'."""

import itertools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax

from purejaxdqn.ops.fused.builder import Index
from purejaxdqn.ops.fused.ir import BOOL, Node, get_strides
from purejaxdqn.ops.fused.jaxprs import Context, evaluate_function, register_rule
from purejaxdqn.ops.fused.values import (
    Indices,
    LazyValue,
    Shape,
    Value,
    define_value,
    fits_in_registers,
    isolate_layout,
)


def define_view(x: Value, shape: Shape, map_indices: Callable[[Indices], Sequence[Index]]) -> Value:
    """Return an array of `shape` whose element at `indices` is `x[map_indices(indices)]`."""
    return define_value([x], shape, x.dtype, lambda i: x.read(tuple(map_indices(i))), is_view=True)


def transpose_value(x: Value, permutation: Sequence[int]) -> Value:
    """Return a view of `x` with its dimensions in the order `permutation`."""
    shape = tuple(x.shape[dim] for dim in permutation)
    return define_view(x, shape, lambda i: [i[permutation.index(dim)] for dim in range(len(i))])


def reshape_value(x: Value, shape: Shape) -> Value:
    """Return a view of `x` with `shape`.

    Each minimal group of dimensions is reshaped by itself, so the others keep their indices.
    """
    builder = x.builder
    old_dims, new_dims = ([d for d, size in enumerate(s) if size > 1] for s in (x.shape, shape))
    groups: list[tuple[list[int], list[int]]] = []
    while old_dims:
        old, new = [old_dims.pop(0)], [new_dims.pop(0)]
        while excess := math.prod(x.shape[d] for d in old) - math.prod(shape[d] for d in new):
            if excess > 0:
                new.append(new_dims.pop(0))
            else:
                old.append(old_dims.pop(0))
        groups.append((old, new))

    def map_indices(indices: Indices) -> list[Index]:
        result: list[Index] = [0] * len(x.shape)
        for old, new in groups:
            offset = builder.flatten_indices([indices[d] for d in new], [shape[d] for d in new])
            for dim, stride in zip(old, get_strides(tuple(x.shape[d] for d in old)), strict=True):
                result[dim], offset = builder.divide_index(offset, stride)
        return result

    return x if x.shape == shape else define_view(x, shape, map_indices)


def slice_value(
    x: Value, shape: Shape, starts: Sequence[Index], strides: Sequence[int] | None = None
) -> Value:
    """Return the view of `x` that has `shape`, begins at `starts` and steps by `strides`."""
    builder, steps = x.builder, strides or [1] * len(shape)

    def map_indices(indices: Indices) -> list[Index]:
        return [
            builder.add_indices(builder.scale_index(index, step), start)
            for index, step, start in zip(indices, steps, starts, strict=True)
        ]

    return define_view(x, shape, map_indices)


def index_value(x: Value, dim: int, index: Index) -> Value:
    """Return the view of `x` at `index` of the dimension `dim`."""
    shape = x.shape[:dim] + x.shape[dim + 1 :]
    return define_view(x, shape, lambda i: (*i[:dim], index, *i[dim:]))


@register_rule("iota", ignored=("dtype", "shape"))
def translate_iota(context: Context, *, dimension: int) -> Value:
    """Translate an array whose elements are their indices along `dimension`."""
    builder, dtype = context.builder, context.dtype

    def read(indices: Indices) -> Node:
        index = indices[dimension]
        return builder.cast(builder.to_node(index), dtype)

    return LazyValue(builder, context.shape, dtype, read)


@register_rule("broadcast_in_dim", ignored=("shape",))
def translate_broadcast(context: Context, x: Value, *, broadcast_dimensions: Shape) -> Value:
    """Translate a broadcast that maps the dimensions of `x` to `broadcast_dimensions`."""
    x = x if fits_in_registers(context.builder, context.shape) else isolate_layout(x)
    pairs = list(zip(broadcast_dimensions, x.shape, strict=True))
    return define_view(x, context.shape, lambda i: [i[d] if size > 1 else 0 for d, size in pairs])


@register_rule("transpose")
def translate_transpose(context: Context, x: Value, *, permutation: Shape) -> Value:
    """Translate `lax.transpose(x, permutation)`."""
    return transpose_value(x, permutation)


@register_rule("reshape", ignored=("new_sizes",))
def translate_reshape(context: Context, x: Value, *, dimensions: Shape | None) -> Value:
    """Translate a reshape of `x`, after a transpose by `dimensions` unless that is None."""
    return reshape_value(x if dimensions is None else transpose_value(x, dimensions), context.shape)


@register_rule("squeeze", ignored=("dimensions",))
def translate_squeeze(context: Context, x: Value) -> Value:
    """Translate the removal of dimensions of size 1 from `x`."""
    return reshape_value(x, context.shape)


@register_rule("rev")
def translate_reverse(context: Context, x: Value, *, dimensions: Shape) -> Value:
    """Translate `lax.rev(x, dimensions)`."""
    starts = [size - 1 if dim in dimensions else 0 for dim, size in enumerate(x.shape)]
    return slice_value(x, x.shape, starts, [-1 if start else 1 for start in starts])


@register_rule("slice", ignored=("limit_indices",))
def translate_slice(
    context: Context, x: Value, *, start_indices: Shape, strides: Shape | None
) -> Value:
    """Translate a static slice of `x` from `start_indices`, with `strides`."""
    return slice_value(x, context.shape, list(map(int, start_indices)), strides)


@register_rule("dynamic_slice")
def translate_dynamic_slice(
    context: Context, x: Value, *starts: Value, slice_sizes: Shape
) -> Value:
    """Translate `lax.dynamic_slice(x, starts, slice_sizes)`."""
    return slice_value(x, context.shape, clamp_starts(x, slice_sizes, starts))


@register_rule("dynamic_update_slice")
def translate_dynamic_update(context: Context, x: Value, update: Value, *starts: Value) -> Value:
    """Translate `lax.dynamic_update_slice(x, update, starts)`."""
    builder = context.builder
    shifts = [builder.scale_index(start, -1) for start in clamp_starts(x, update.shape, starts)]

    def read(indices: Indices) -> Node:
        shifted = tuple(builder.add_indices(*pair) for pair in zip(indices, shifts, strict=True))
        is_inside = builder.make_bounds_mask(shifted, update.shape)
        return builder.select(is_inside, update.read(shifted), x.read(indices))

    return define_value([x, update], x.shape, x.dtype, read)


def clamp_starts(x: Value, window_shape: Shape, starts: Sequence[Value]) -> list[Index]:
    """Clamp `starts` so that a window of `window_shape` is inside `x`, as XLA does."""
    return [
        x.builder.clamp_index(start.read(()), size - window_size)
        for start, size, window_size in zip(starts, x.shape, window_shape, strict=True)
    ]


@register_rule("split")
def translate_split(context: Context, x: Value, *, sizes: Shape, axis: int) -> list[Value]:
    """Translate `lax.split(x, sizes, axis)`."""
    offsets, dims = itertools.accumulate(map(int, sizes), initial=0), range(len(x.shape))
    return [
        slice_value(x, result.shape, [offset if dim == axis else 0 for dim in dims])
        for result, offset in zip(context.result_types, offsets, strict=False)
    ]


@register_rule("unstack")
def translate_unstack(context: Context, x: Value, *, axis: int) -> list[Value]:
    """Translate `jnp.unstack(x, axis=axis)`."""
    return [index_value(x, axis, index) for index in range(x.shape[axis])]


@register_rule("tile", ignored=("reps",))
def translate_tile(context: Context, x: Value) -> Value:
    """Translate the repetition of `x` to the result's shape."""

    def map_indices(indices: Indices) -> list[Index]:
        return [
            index if size == result_size else context.builder.divide_index(index, size)[1]
            for index, size, result_size in zip(indices, x.shape, context.shape, strict=True)
        ]

    return define_view(x, context.shape, map_indices)


@register_rule("concatenate", allows_empty=True)
def translate_concatenate(context: Context, *operands: Value, dimension: int) -> Value:
    """Translate `lax.concatenate(operands, dimension)`."""
    builder = context.builder
    offsets = list(itertools.accumulate((x.shape[dimension] for x in operands), initial=0))

    def read(indices: Indices) -> Node:
        index, result = builder.to_node(indices[dimension]), None
        # Indices outside the result select its first or last operand.
        low, high = (min(max(bound, 0), offsets[-1] - 1) for bound in index.bounds)
        for x, start, end in zip(operands, offsets, offsets[1:], strict=False):
            if low < end and start <= high:
                shifted = builder.add_indices(indices[dimension], -start) if end > start + 1 else 0
                node = x.read((*indices[:dimension], shifted, *indices[dimension + 1 :]))
                is_selected = builder.apply(f"{{}} >= {start}", index, dtype=BOOL)
                result = node if result is None else builder.select(is_selected, node, result)
        assert result is not None
        return result

    return define_value(operands, context.shape, context.dtype, read, is_view=True)


@register_rule("stack")
def translate_stack(context: Context, *operands: Value, axis: int) -> list[Value]:
    """Translate `jnp.stack(operands, axis)`."""
    return evaluate_function(
        context,
        lambda *xs: lax.concatenate([jnp.expand_dims(x, axis) for x in xs], axis),
        *operands,
    )


@register_rule("pad")
def translate_pad(
    context: Context, x: Value, padding: Value, *, padding_config: Sequence[Shape]
) -> Value:
    """Translate `lax.pad(x, padding, padding_config)`."""
    builder = context.builder

    def read(indices: Indices) -> Node:
        masks, source_indices = [], []
        for index, size, (low, _, interior) in zip(indices, x.shape, padding_config, strict=True):
            shifted, stride = builder.add_indices(index, -int(low)), int(interior) + 1
            quotient, remainder = builder.divide_index(shifted, stride)
            masks.append(builder.make_bounds_mask([shifted, remainder], [size * stride, 1]))
            source_indices.append(quotient)
        is_inside = builder.combine_masks(masks)
        return builder.select(is_inside, x.read(tuple(source_indices)), padding.read(()))

    return define_value([x, padding], context.shape, x.dtype, read)
