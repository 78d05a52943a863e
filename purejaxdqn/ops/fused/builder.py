"""Append statements to a kernel, with subexpression elimination, hoisting and bounds checks."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from purejaxdqn.ops.fused.ir import (
    BOOL,
    INT32,
    Axis,
    Block,
    Buffer,
    Node,
    UnsupportedError,
    Version,
    get_shape,
    get_strides,
    get_triton_dtype,
)

type Index = int | Node

WARP_SIZE = 32
HOPPER = 90  # its compute capability
MAX_HOISTED_REGISTERS = 96  # per thread, for the loads that leave one loop
MIN_FUNCTION_ACCESSES = 20
SELECT = "tl.where({}, {}, {})"


class Builder:
    """The kernel under construction.

    Args:
        warp_count: the warps in a thread block.
        compute_capability: the target GPU's, such as 90.
        copied_sites: the writes that must go to a copy; see `OverwrittenError`.
    """

    def __init__(self, warp_count: int, compute_capability: int, copied_sites: set[Any]) -> None:
        self.thread_count, self.copied_sites = warp_count * WARP_SIZE, copied_sites
        self.compute_capability = compute_capability
        self.root = self.block = Block(None)
        self.constant_inputs: dict[Buffer, np.ndarray] = {}
        self.stage = 0  # a load is reused only within a stage, to limit its live range
        self._access_count = 0  # tensor loads and stores in the current function
        self._expressions: dict[Any, Node] = {}

    # Expressions

    def apply(self, template: str, *inputs: Node, dtype: Any = None, **fields: Any) -> Node:
        """Add the pure expression `template.format(*inputs)`, or reuse an identical one.

        By default it is elementwise and has the `dtype` of its last input. `fields` are passed to
        `Node`.
        """
        inputs = tuple(map(self.make_available, inputs))
        fields.setdefault("axes", merge_axes(inputs))
        dtype = inputs[-1].dtype if dtype is None else np.dtype(dtype)
        key = (template, inputs, fields["axes"], dtype)
        if (node := self._find_expression(key)) is None:
            block = self._find_outermost_block(node.block for node in inputs)
            node = Node(fields.pop("kind", "pure"), template, inputs, block, dtype, **fields)
            self._expressions[key] = append_node(node)
        return node

    def make_constant(self, value: Any, dtype: Any) -> Node:
        """Return a scalar node with `value` in `dtype`."""
        array = np.asarray(value, dtype)
        template = f"tl.full((), {array.item()!r}, {get_triton_dtype(array.dtype)})"
        # Infinities and NaN have no literal, and `tl.full` drops the sign of a zero.
        if array.dtype.kind == "f" and (array == 0 or not np.isfinite(array)):
            bits = array.view(np.uint32).item()
            template = f"tl.full((), {bits}, tl.uint32).to(tl.float32, bitcast=True)"
        bounds = (array.item(), array.item())
        return self.apply(template, dtype=dtype, constant=array.item(), bounds=bounds)

    def make_range(self, axis: Axis) -> Node:
        """Return the tensor of indices from 0 to `axis.size - 1`, along `axis`."""
        bounds = (0, axis.size - 1)
        return self.apply(f"tl.arange(0, {axis.size})", dtype=INT32, axes=(axis,), bounds=bounds)

    def cast(self, node: Node, dtype: Any, bitcast: bool = False) -> Node:
        """Convert `node` to `dtype`, or reinterpret its bits if `bitcast`."""
        if node.dtype == dtype:
            return node
        arguments = get_triton_dtype(np.dtype(dtype))
        if bitcast:
            arguments += ", bitcast=True"
        return self.apply(f"{{}}.to({arguments})", node, dtype=dtype)

    def select(self, predicate: Node | None, on_true: Node, on_false: Node) -> Node:
        """Return `where(predicate, on_true, on_false)`. As in every mask, None stands for true."""
        if predicate is None or predicate.constant is True or on_true is on_false:
            return on_true
        if predicate.constant is False:
            return on_false
        return self.apply(SELECT, predicate, on_true, on_false)

    def combine_masks(self, masks: Iterable[Node | None]) -> Node | None:
        """Return the conjunction of `masks`. None stands for true."""
        nodes = [mask for mask in masks if mask is not None]
        return functools.reduce(functools.partial(self.apply, "{} & {}"), nodes) if nodes else None

    def broadcast(self, node: Node, axes: Iterable[Axis]) -> Node:
        """Return `node` broadcast to the union of its axes and `axes`."""
        if (merged := tuple(sorted({*node.axes, *axes}))) == node.axes:
            return node
        return self.apply(f"tl.broadcast_to({{}}, {get_shape(merged)})", node, axes=merged)

    def rename_axes(self, node: Node, renaming: Mapping[Axis, Axis]) -> Node:
        """Return `node` with its axes mapped by `renaming`, and permuted into their new order."""
        renamed = [renaming[axis] for axis in node.axes]
        if tuple(renamed) == node.axes:
            return node
        axes = tuple(sorted(renamed))
        if list(axes) == renamed:
            return self.apply("{}", node, axes=axes, is_elementwise=False, kind="alias")
        permutation = tuple(map(renamed.index, axes))
        return self.apply(f"tl.permute({{}}, {permutation})", node, axes=axes, is_elementwise=False)

    # Index arithmetic, which tracks bounds so that only accesses that may need a mask get one

    def to_node(self, index: Index) -> Node:
        """Return `index` as a node that the current block can use."""
        if isinstance(index, Node):
            return self.make_available(index)
        return self.make_constant(index, INT32)

    def add_indices(self, a: Index, b: Index) -> Index:
        """Return `a + b`, folding Python ints and zeros."""
        if isinstance(a, int) and isinstance(b, int):
            return a + b
        if a == 0 or b == 0:
            return b if a == 0 else a
        x, y = self.to_node(a), self.to_node(b)
        bounds = (x.bounds[0] + y.bounds[0], x.bounds[1] + y.bounds[1])
        return self.apply("({} + {})", x, y, bounds=bounds)

    def scale_index(self, index: Index, factor: int) -> Index:
        """Return `index * factor`, folding Python ints and the factors 0 and 1."""
        if isinstance(index, int):
            return index * factor
        if factor in (0, 1):
            return index if factor else 0
        bounds = tuple(sorted(bound * factor for bound in index.bounds))
        return self.apply(f"{{}} * {factor}", index, bounds=bounds)

    def divide_index(self, index: Index, divisor: int) -> tuple[Index, Index]:
        """Return `divmod(index, divisor)`. The result is unspecified for a negative `index`."""
        if isinstance(index, int):
            return divmod(index, divisor)
        if divisor == 1:
            return index, 0
        is_natural = index.bounds[0] >= 0 and math.isfinite(index.bounds[1])
        bounds = (0, index.bounds[1] // divisor) if is_natural else (-math.inf, math.inf)
        remainder_bounds = (0 if is_natural else 1 - divisor, divisor - 1)
        return (
            self.apply(f"{{}} // {divisor}", index, bounds=bounds),
            self.apply(f"{{}} % {divisor}", index, bounds=remainder_bounds),
        )

    def clamp_index(self, node: Node, maximum: int) -> Index:
        """Limit the integer `node`, of any dtype, to the range from 0 to `maximum`."""
        if node.constant is not None or maximum == 0:
            return min(max(node.constant or 0, 0), maximum)
        if node.dtype == np.uint32:
            node = self.apply("tl.minimum({}, {})", node, self.make_constant(maximum, node.dtype))
        template = f"tl.minimum(tl.maximum({{}}, 0), {maximum})"
        return self.apply(template, self.cast(node, INT32), bounds=(0, maximum))

    def make_bounds_mask(self, indices: Sequence[Index], shape: Sequence[int]) -> Node | None:
        """Return whether `indices` are inside `shape`, or None if they always are."""
        masks = []
        for node, size in zip(map(self.to_node, indices), shape, strict=True):
            if node.bounds[1] < 0 or node.bounds[0] >= size:
                return self.make_constant(False, BOOL)
            if node.bounds[0] < 0:
                masks.append(self.apply("{} >= 0", node, dtype=BOOL))
            if node.bounds[1] >= size:
                masks.append(self.apply(f"{{}} < {size}", node, dtype=BOOL))
        return self.combine_masks(masks)

    def flatten_indices(self, indices: Sequence[Index], shape: Sequence[int]) -> Index:
        """Return the offset of `indices` in a row-major array of `shape`."""
        offset: Index = 0
        for index, stride in zip(indices, get_strides(tuple(shape)), strict=True):
            offset = self.add_indices(offset, self.scale_index(index, stride))
        return offset

    # Memory

    def allocate(
        self, size: int, dtype: np.dtype, kind: Literal["input", "output", "scratch"] = "scratch"
    ) -> Buffer:
        """Return a new buffer of `size` elements of `dtype` for each seed, of the given `kind`.

        Raises `UnsupportedError` if an int32 offset cannot address it.
        """
        if size >= 2**31:
            raise UnsupportedError(f"an array of {size:,} elements per seed, which is over 2**31")
        return Buffer(size, dtype, kind, Version(self.block.scope))

    def overwrite(self, buffer: Buffer, site: Any) -> None:
        """Start a new version of `buffer` for the write at `site`. Reading the old one raises."""
        buffer.version.overwritten_at = site
        buffer.version = Version(self.block.scope)

    def load(
        self, buffer: Buffer, version: Version, indices: Sequence[Index], shape: Sequence[int]
    ) -> Node:
        """Read `indices` of `buffer`, a row-major array of `shape`. Elements outside it are 0.

        Raises `OverwrittenError` if `version` is not the buffer's current one.
        """
        buffer.check_version(version)
        offset = self.to_node(self.flatten_indices(indices, shape))
        mask = self.make_bounds_mask(indices, shape)
        inputs = (offset,) if mask is None else (offset, self.make_available(mask))
        key = (version, inputs, self.stage)
        if node := self._find_expression(key):
            return node
        axes = merge_axes(inputs)
        block = self._find_outermost_block([version.block, *(x.block for x in inputs)])
        block = self._reserve_registers(block, math.prod(get_shape(axes)))
        template = "tl.load({})" if mask is None else "tl.load({}, {}, 0)"
        node = Node("load", template, inputs, block, buffer.dtype, axes)
        node.buffer, node.version = buffer, version
        self._access_count += bool(axes)
        self._expressions[key] = append_node(node)
        return node

    def store(
        self,
        buffer: Buffer,
        indices: Sequence[Index],
        shape: Sequence[int],
        value: Node,
        mask: Node | None = None,
    ) -> Node:
        """Add a store of `value` at `indices` of `buffer`, a row-major array of `shape`.

        Elements that are outside `shape`, or where `mask` is false, are dropped.
        """
        offset = self.to_node(self.flatten_indices(indices, shape))
        masks = [mask, self.make_bounds_mask(indices, shape)]
        if value.template == SELECT:
            predicate, on_true, on_false = value.inputs
            # A conditional update, such as the target network's, needs no load of the old value.
            if on_false.version is buffer.version and on_false.inputs[0] is offset:
                value, masks = on_true, [*masks, predicate]
        value, mask = self.make_available(value), self.combine_masks(masks)
        offset = self.broadcast(offset, merge_axes([value, mask or 0]))
        operands = (value,) if mask is None else (value, self.make_available(mask))
        template = "tl.store({}, {})" if mask is None else "tl.store({}, {}, {})"
        node = Node("store", template, (offset, *operands), self.block, axes=offset.axes)
        node.buffer, node.version = buffer, buffer.version
        self._access_count += bool(node.axes)
        buffer.writers.append(append_node(node))
        return node

    def load_from_tensor(self, node: Node, indices: Sequence[Index]) -> Node:
        """Read `node` at arbitrary `indices`, through a copy that is stored at its definition."""
        shape = get_shape(node.axes)
        if node.spill is None:
            node.spill = Buffer(
                math.prod(shape), node.dtype, "scratch", Version(node.block.scope), [node]
            )
        return self.load(node.spill, node.spill.version, indices, shape)

    # Control flow

    @contextlib.contextmanager
    def open_block(
        self, kind: Literal["loop", "branch"], template: str, *inputs: Node, allows_hoisting: bool
    ) -> Iterator[Node]:
        """Open a block of `kind`, and yield its header, which is `template.format(*inputs)`.

        If `allows_hoisting`, an expression that does not depend on the block moves out of it.
        """
        header = Node(kind, template, inputs, self.block)
        self.block = header.body = Block(self.block, allows_hoisting, header=header)
        yield header
        self.end_function()
        self._close_block()

    def split_function(self) -> None:
        """Put what follows in a new device function, unless the current one is still short.

        Triton's coalescing pass takes time up to cubic in a function's length. A call also keeps
        the compiler from hoisting every address out of the training loop, and spilling it.
        """
        if self.block.is_function and self._access_count >= MIN_FUNCTION_ACCESSES:
            self.end_function()
        if self.block.function is None:
            header = Node("call", "", (), self.block)
            self.block = header.body = Block(self.block, header=header)
            self._access_count = 0

    def end_function(self) -> None:
        """Close the current block if it is a device function."""
        if self.block.is_function:
            self._close_block()

    def is_available(self, node: Node) -> bool:
        """Return whether the current block can name `node`. A function takes only scalars."""
        is_argument = not node.axes and node.constant is None
        return node.block.is_open and (is_argument or node.block.function is self.block.function)

    def make_available(self, node: Node) -> Node:
        """Return `node`, or an equal node that the current block can name."""
        if self.is_available(node):
            return node
        if node.constant is not None:
            return self.make_constant(node.constant, node.dtype)
        return self.load_from_tensor(node, list(map(self.make_range, node.axes)))

    @contextlib.contextmanager
    def open_range_loop(self, length: int, allows_hoisting: bool = True) -> Iterator[Index]:
        """Open `for index in range(length)`, as `open_block` does, and yield the index."""
        if length == 1:
            yield 0
            return
        template = f"for {{name}} in range({length}):"
        with self.open_block("loop", template, allows_hoisting=allows_hoisting) as header:
            # The interpreter's loop variable is a Python int.
            index = Node("pure", "tl.cast({}, tl.int32)", (header,), self.block)
            index.bounds = (0, length - 1)
            yield append_node(index)

    @contextlib.contextmanager
    def open_tile_loop(self, size: int, axis: Axis) -> Iterator[Index]:
        """Loop over `range(size)` in tiles of `axis.size`, and yield a tile's indices."""
        with self.open_range_loop(math.ceil(size / axis.size)) as tile_index:
            yield self.add_indices(self.scale_index(tile_index, axis.size), self.make_range(axis))

    def fold_tiles(
        self, size: int, axis: Axis, initial: Node, step: Callable[[Node, Index], Node]
    ) -> Node:
        """Apply `accumulator = step(accumulator, indices)` to each tile of `range(size)`."""
        if size <= axis.size:
            return step(initial, self.make_range(axis))
        accumulator = self.declare_variable(initial)
        with self.open_tile_loop(size, axis) as indices:
            self.assign(accumulator, step(self.read_variable(accumulator), indices))
        return self.read_variable(accumulator)

    def declare_variable(self, initial: Node) -> Node:
        """Return a mutable variable that starts as `initial`."""
        initial = self.make_available(initial)
        node = Node("variable", "{}", (initial,), self.block, initial.dtype, initial.axes)
        return append_node(node)

    def read_variable(self, variable: Node) -> Node:
        """Return the value that `variable` has at this point."""
        return append_node(
            Node("pure", "{}", (variable,), self.block, variable.dtype, variable.axes)
        )

    def assign(self, variable: Node, value: Node) -> None:
        """Set `variable` to `value`, broadcast to the variable's axes."""
        self.end_function()
        inputs = (variable, self.broadcast(self.make_available(value), variable.axes))
        node = Node("assign", "{} = {}", inputs, self.block, is_elementwise=False)
        variable.assignments.append(append_node(node))

    def _close_block(self) -> None:
        header = self.block.header
        assert header is not None
        self.block.is_open, self.block = False, header.block
        append_node(header)  # after everything that was hoisted out of its body

    def _find_expression(self, key: Any) -> Node | None:
        node = self._expressions.get(key)
        return node if node is not None and self.is_available(node) else None

    def _find_outermost_block(self, required: Iterable[Block]) -> Block:
        min_depth = max((block.depth for block in required), default=0)
        block = self.block
        while block.allows_hoisting and block.parent and block.depth > min_depth:
            block = block.parent
        return block

    def _reserve_registers(self, target: Block, element_count: int) -> Block:
        """Return the block nearest to `target` that has registers for a hoisted load."""
        block, element_count = self.block, max(element_count, self.thread_count)
        while block is not target and block.parent:
            total = block.hoisted_element_count + element_count
            if total > MAX_HOISTED_REGISTERS * self.thread_count:
                break
            block.hoisted_element_count, block = total, block.parent
        return block


def append_node(node: Node) -> Node:
    """Append `node` to its block, and return it."""
    node.block.nodes.append(node)
    return node


def merge_axes(indices: Iterable[Index]) -> tuple[Axis, ...]:
    """Return the sorted union of the axes of `indices`."""
    return tuple(sorted({axis for x in indices if isinstance(x, Node) for axis in x.axes}))
