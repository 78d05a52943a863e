"""`gather` and `scatter`, for any dimension numbers, as the StableHLO specification has them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax

from purejaxdqn.ops.fused.builder import Index
from purejaxdqn.ops.fused.ir import BOOL, INT32, Node
from purejaxdqn.ops.fused.jaxprs import Context, register_rule
from purejaxdqn.ops.fused.rules.elementwise import apply_binary
from purejaxdqn.ops.fused.rules.reductions import get_identity, reduce_value
from purejaxdqn.ops.fused.values import (
    Indices,
    LazyValue,
    MemoryValue,
    Shape,
    Value,
    acquire_buffer,
    choose_store_axes,
    define_value,
    is_small,
    open_tile_loops,
)

Mode = lax.GatherScatterMode
MODES = (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS)
HINTS = ("indices_are_sorted", "unique_indices")
MAX_DENSE_TERMS = 2**22  # an accumulating scatter compares every element with every index


class Windows(NamedTuple):
    """The windows of an operand that a gather reads or a scatter writes.

    The windowed array, which is a gather's result or a scatter's updates, has `window_dims`. Its
    other dimensions are the leading ones of `starts`, and give a window's position.
    """

    operand_shape: Shape
    starts: Value
    window_shape: Shape  # per operand dimension
    window_dims: Shape
    collapsed_dims: Shape
    start_dims: Shape  # the operand dimension of each entry of a start
    batch_dims: dict[int, int]  # from a dimension of the operand to one of `starts`
    mode: Any

    @property
    def operand_window_dims(self) -> list[int]:
        dropped = (*self.collapsed_dims, *self.batch_dims)
        return [dim for dim in range(len(self.operand_shape)) if dim not in dropped]

    def find_start(self, position: Indices) -> tuple[list[Index], Node | None]:
        """Return the clamped start of the window at `position`, and a mask of its validity."""
        builder, masks = self.starts.builder, []
        start: list[Index] = [0] * len(self.operand_shape)
        for entry, dim in enumerate(self.start_dims):
            node = self.starts.read((*position, entry))
            start[dim] = builder.clamp_index(node, self.operand_shape[dim] - self.window_shape[dim])
            if self.mode == Mode.FILL_OR_DROP:
                pair = builder.cast(node, INT32), builder.to_node(start[dim])
                masks.append(builder.apply("{} == {}", *pair, dtype=BOOL))
        for dim, starts_dim in self.batch_dims.items():
            start[dim] = position[starts_dim]
        return start, builder.combine_masks(masks)

    def find_element(self, indices: Indices) -> tuple[Indices, Node | None]:
        """Map `indices` of the windowed array to the operand's, with `find_start`'s mask."""
        position = tuple(index for dim, index in enumerate(indices) if dim not in self.window_dims)
        result, mask = self.find_start(position)
        for dim, window_dim in zip(self.operand_window_dims, self.window_dims, strict=True):
            result[dim] = self.starts.builder.add_indices(result[dim], indices[window_dim])
        return tuple(result), mask

    def find_update(
        self, indices: Indices, position: Sequence[Index]
    ) -> tuple[Indices, Node | None]:
        """Return the update that the window at `position` has for the operand's `indices`, if any.

        `position` leaves out the batch dimensions, which `indices` determines.
        """
        builder, whole_position = self.starts.builder, list(position)
        for dim, starts_dim in sorted(self.batch_dims.items(), key=lambda pair: pair[1]):
            whole_position.insert(starts_dim, indices[dim])
        start, mask = self.find_start(tuple(whole_position))
        offsets = [
            0 if dim in self.batch_dims else builder.add_indices(i, builder.scale_index(s, -1))
            for dim, (i, s) in enumerate(zip(indices, start, strict=True))
        ]
        for dim, window_dim in zip(self.operand_window_dims, self.window_dims, strict=True):
            whole_position.insert(window_dim, offsets[dim])
        is_inside = builder.make_bounds_mask(offsets, self.window_shape)
        return tuple(whole_position), builder.combine_masks([mask, is_inside])

    @property
    def position_shape(self) -> Shape:
        sizes = enumerate(self.starts.shape[:-1])
        return tuple(size for dim, size in sizes if dim not in self.batch_dims.values())


@register_rule("gather", ignored=HINTS)
def translate_gather(
    context: Context,
    operand: Value,
    starts: Value,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: Any,
    fill_value: Any,
) -> Value:
    """Translate `lax.gather` of `operand` at `starts`. The keywords are the primitive's."""
    context.require(mode in MODES, f"mode={mode}")
    builder = context.builder
    window_dims, collapsed_dims, start_dims, *batch_dims = dimension_numbers
    batch_pairs = dict(zip(*batch_dims, strict=True))
    windows = Windows(
        operand.shape,
        starts,
        slice_sizes,
        window_dims,
        collapsed_dims,
        start_dims,
        batch_pairs,
        mode,
    )
    context.require(
        mode != Mode.FILL_OR_DROP or operand.dtype.itemsize < 8, "a fill value for keys"
    )

    def read(indices: Indices) -> Node:
        operand_indices, mask = windows.find_element(indices)
        node = operand.read(operand_indices)
        if mask is None:
            return node
        return builder.select(mask, node, builder.make_constant(fill_value, operand.dtype))

    return define_value([operand, starts], context.shape, operand.dtype, read)


def describe_scatter(
    context: Context, operand: Value, starts: Value, updates: Value, numbers: Any, mode: Any
) -> Windows:
    """Return the windows of a scatter of `updates` into `operand` at `starts`.

    `numbers` are its `ScatterDimensionNumbers`, and `mode` is its treatment of windows that are out
    of bounds.
    """
    context.require(mode in MODES, f"mode={mode}")
    # `starts` alone is empty in `x.at[:].set(y)`, where no dimension is indexed.
    context.require(0 not in updates.shape, "empty updates")
    window_dims, collapsed_dims, start_dims, *batch_dims = numbers
    batch_pairs = dict(zip(*batch_dims, strict=True))
    sizes = iter(updates.shape[dim] for dim in window_dims)
    window_shape = tuple(
        1 if dim in (*collapsed_dims, *batch_pairs) else next(sizes)
        for dim in range(len(operand.shape))
    )
    # XLA drops a window that breaks the promise to be in bounds.
    mode = Mode.FILL_OR_DROP if mode == Mode.PROMISE_IN_BOUNDS else mode
    return Windows(
        operand.shape,
        starts,
        window_shape,
        window_dims,
        collapsed_dims,
        start_dims,
        batch_pairs,
        mode,
    )


@register_rule("scatter", ignored=HINTS, allows_empty=True, update_jaxpr=None, update_consts=())
def translate_scatter(
    context: Context,
    operand: Value,
    starts: Value,
    updates: Value,
    *,
    dimension_numbers: Any,
    mode: Any,
) -> Value:
    """Translate `lax.scatter` of `updates` into `operand` at `starts`, in place if it is large."""
    builder = context.builder
    windows = describe_scatter(context, operand, starts, updates, dimension_numbers, mode)

    def read(indices: Indices) -> Node:
        update_indices, mask = windows.find_update(indices, [0] * len(windows.position_shape))
        return builder.select(mask, updates.read(update_indices), operand.read(indices))

    if is_small(operand.shape) and math.prod(windows.position_shape) == 1:
        return define_value([operand, starts, updates], operand.shape, operand.dtype, read)

    buffer = acquire_buffer(operand, site=id(context.equation))
    axes = choose_store_axes(builder, updates.shape)
    with open_tile_loops(builder, updates.shape, axes) as all_indices:
        for indices in all_indices:
            operand_indices, mask = windows.find_element(indices)
            mask = builder.combine_masks([mask, builder.make_bounds_mask(indices, updates.shape)])
            store = builder.store(
                buffer, operand_indices, operand.shape, updates.read(indices), mask
            )
            store.version = None  # windows may overlap, so each store needs a barrier
    return MemoryValue(builder, operand.shape, buffer)


@register_rule(
    "scatter-add",
    "scatter-max",
    "scatter-min",
    ignored=(*HINTS, "update_jaxpr"),
    allows_empty=True,
    update_consts=(),
)
def translate_accumulating_scatter(
    context: Context,
    operand: Value,
    starts: Value,
    updates: Value,
    *,
    dimension_numbers: Any,
    mode: Any,
) -> Value:
    """Translate a scatter that adds `updates` to `operand` at `starts`, or takes an extreme.

    It reduces over all windows for each element, which needs no atomics and is deterministic.
    """
    builder, rank = context.builder, len(operand.shape)
    operation = context.equation.primitive.name.removeprefix("scatter-")
    windows = describe_scatter(context, operand, starts, updates, dimension_numbers, mode)
    shape = (*operand.shape, *windows.position_shape)
    context.require(math.prod(shape) <= MAX_DENSE_TERMS, f"{math.prod(shape):,} elements × indices")
    context.require(operand.dtype != BOOL or operation != "add", "the dtype bool")

    def read_term(indices: Indices) -> Node:
        update_indices, mask = windows.find_update(indices[:rank], indices[rank:])
        identity = builder.make_constant(get_identity(operation, operand.dtype), operand.dtype)
        return builder.select(mask, updates.read(update_indices), identity)

    terms = LazyValue(builder, shape, operand.dtype, read_term)
    totals = reduce_value(terms, range(rank, len(shape)), operation)

    def read(indices: Indices) -> Node:
        return apply_binary(builder, operation, operand.read(indices), totals.read(indices))

    return define_value([operand, totals], operand.shape, operand.dtype, read)
