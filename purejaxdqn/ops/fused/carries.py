"""The arrays that a loop or branch modifies: variables, or buffers that it writes in place."""

import collections
import math
from collections.abc import Sequence
from typing import Any

from purejaxdqn.ops.fused.builder import Builder
from purejaxdqn.ops.fused.ir import Buffer, Node, OverwrittenError, get_shape
from purejaxdqn.ops.fused.values import (
    MemoryValue,
    RegisterValue,
    Shape,
    Value,
    acquire_buffer,
    choose_axes,
    choose_copy_axes,
    copy_to_memory,
    get_tiled_dims,
    is_small,
    list_indices,
    load_into_registers,
    open_tile_loops,
)

MAX_CARRY_REGISTERS = 40  # per thread


class Carries:
    """Mutable storage for the carry of a loop, or for the results of a branch.

    Args:
        builder: whose current block gets the storage.
        initial: the values before the loop or branch.
        site: identifies the loop or branch in an `OverwrittenError`.
        is_loop: false for a branch.
    """

    def __init__(
        self, builder: Builder, initial: Sequence[Value], site: Any, is_loop: bool = True
    ) -> None:
        self._builder, self._site, self._shapes = builder, site, [x.shape for x in initial]
        register_count = sum(count_registers(builder, shape) for shape in self._shapes)
        # An environment's state stays in registers. A learner's would leave none for matmuls.
        self.are_in_registers = register_count <= MAX_CARRY_REGISTERS
        if self.are_in_registers and is_loop:
            builder.split_function()
        else:
            builder.end_function()
        self._variables = {
            index: self._declare_variables(x)
            for index, x in enumerate(initial)
            if self.are_in_registers or not (x.is_view or get_tiled_dims(x.shape))
        }
        # Copies come first, because they may read a buffer that another carry takes over.
        in_memory = {
            index: x
            if isinstance(x, MemoryValue) and initial.index(x) == index
            else copy_to_memory(x)
            for index, x in enumerate(initial)
            if index not in self._variables
        }
        self._buffers = {i: acquire_buffer(x, (site, i)) for i, x in in_memory.items()}

    def read(self) -> list[Value]:
        """Return the current values. Those that an earlier call returned become invalid."""
        builder, values = self._builder, list[Value]()
        for index, shape in enumerate(self._shapes):
            if index in self._variables:
                nodes = list(map(builder.read_variable, self._variables[index]))
                values.append(RegisterValue(builder, shape, choose_axes(shape), nodes))
            else:
                builder.overwrite(self._buffers[index], (self._site, index))
                values.append(MemoryValue(builder, shape, self._buffers[index]))
        return values

    def write(self, values: Sequence[Value]) -> None:
        """Replace all the values at once: each new one may depend on any of the old ones."""
        builder, site = self._builder, (self._site, "write")
        new_nodes = {i: load_into_registers(values[i]).nodes for i in self._variables}
        by_shape = collections.defaultdict[Shape, dict[Buffer, Value]](dict)
        for index, buffer in self._buffers.items():
            value = values[index]
            if isinstance(value, MemoryValue) and value.version is buffer.version:
                continue
            if not get_tiled_dims(value.shape):
                value = load_into_registers(value)
            elif site in builder.copied_sites:
                value = copy_to_memory(value)
            by_shape[value.shape][buffer] = value
        for shape in sorted(by_shape, key=lambda shape: not get_tiled_dims(shape)):
            builder.split_function()
            self._store_together(shape, by_shape[shape], site)
        for index, variables in self._variables.items():
            for variable, node in zip(variables, new_nodes[index], strict=True):
                builder.assign(variable, node)

    def _declare_variables(self, initial: Value) -> list[Node]:
        builder, value = self._builder, load_into_registers(initial)
        axes = value.axes.values()
        return [builder.declare_variable(builder.broadcast(node, axes)) for node in value.nodes]

    def _store_together(self, shape: Shape, values: dict[Buffer, Value], site: Any) -> None:
        """Store arrays of one shape in one loop, so that a weight and its moments share loads."""
        builder, outer_block = self._builder, self._builder.block
        axes = choose_copy_axes(list(values.values()))
        with open_tile_loops(builder, shape, axes) as all_indices:
            # Every read precedes every store, because a new value may depend on any old one.
            tiles = [
                (buffer, indices, value.read(indices))
                for buffer, value in values.items()
                for indices in all_indices
            ]
            stores = [
                builder.store(buffer, indices, shape, node) for buffer, indices, node in tiles
            ]
            offsets = {store.inputs[0] for store in stores}
            block = builder.block
            while block is not outer_block and block.parent:
                # A load from another tile would see the values of an earlier iteration.
                for node in block.nodes:
                    has_stored_offset = not offsets.isdisjoint(node.inputs[:1])
                    is_same_tile = block is builder.block and has_stored_offset
                    if node.buffer in values and not is_same_tile:
                        raise OverwrittenError(site)
                block = block.parent
        for buffer in values:
            builder.overwrite(buffer, site)


def count_registers(builder: Builder, shape: Shape) -> float:
    """Estimate the registers that an array of `shape` takes in each of `builder`'s threads."""
    if not is_small(shape):
        return math.inf
    axes = choose_axes(shape)
    node_count = len(list_indices(shape, dict.fromkeys(axes, 0)))
    return node_count * math.ceil(math.prod(get_shape(tuple(axes.values()))) / builder.thread_count)
