"""A JAX array inside the kernel: a function from indices to a Triton scalar or tensor.

A short dimension is unrolled, so its index is a Python int. A long one is tiled, so its index is a
tensor, padded to a power of two. A read outside an array's shape is safe, and gives an unspecified
value that every reduction and store masks out.
"""

import abc
import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, override

import numpy as np

from purejaxdqn.ops.fused.builder import Builder, Index
from purejaxdqn.ops.fused.ir import BOOL, Axis, Buffer, Node

type Shape = tuple[int, ...]
type Indices = tuple[Index, ...]
type Reader = Callable[[Indices], Node]

MAX_UNROLLED_SIZE = 8  # of one dimension
MAX_UNROLLED_ELEMENTS = 32  # of all the unrolled dimensions together
MAX_VECTOR_SIZE = 1024  # of the one tiled dimension of an array that is computed eagerly
MAX_LAZY_DEPTH = 48  # of a chain of lazy values, which bounds Python's recursion
EAGER_REGISTERS = 8  # per thread, for a matrix that is computed eagerly
STORE_TILE_REGISTERS = 16  # per thread, for each tensor of an elementwise loop


class Value(abc.ABC):
    """An array of `shape` and `dtype`, whose reads add statements to `builder`."""

    is_view = False  # whether a read is only address arithmetic and a load
    is_deferred = False  # whether a read needs no tensor that is in registers
    depth = 0  # of the chain of lazy values that a read evaluates
    copy: MemoryValue | None = None  # see `isolate_layout`

    def __init__(self, builder: Builder, shape: Sequence[int], dtype: np.dtype) -> None:
        self.builder, self.shape, self.dtype = builder, tuple(shape), dtype

    @abc.abstractmethod
    def read(self, indices: Indices) -> Node:
        """Return the elements at `indices`, which has one entry per dimension."""


class MemoryValue(Value):
    """The current contents of a buffer."""

    is_view = is_deferred = True

    def __init__(self, builder: Builder, shape: Sequence[int], buffer: Buffer) -> None:
        super().__init__(builder, shape, buffer.dtype)
        self.buffer, self.version = buffer, buffer.version

    @override
    def read(self, indices: Indices) -> Node:
        return self.builder.load(self.buffer, self.version, indices, self.shape)


class LazyValue(Value):
    """An array that is computed inside each consumer, one tile at a time."""

    def __init__(
        self, builder: Builder, shape: Sequence[int], dtype: np.dtype, reader: Reader
    ) -> None:
        super().__init__(builder, shape, dtype)
        self._reader, self._nodes = reader, dict[tuple[Indices, int], Node]()

    @override
    def read(self, indices: Indices) -> Node:
        key = indices, self.builder.stage
        if key not in self._nodes or not self.builder.is_available(self._nodes[key]):
            self._nodes[key] = self._reader(indices)
        return self._nodes[key]


class RegisterValue(Value):
    """An array with one node for each index of its unrolled dimensions.

    Args:
        axes: the tensor axis of each tiled dimension.
        nodes: in the order of `list_indices`.
    """

    def __init__(
        self, builder: Builder, shape: Shape, axes: dict[int, Axis], nodes: Sequence[Node]
    ) -> None:
        super().__init__(builder, shape, nodes[0].dtype)
        self.axes, self.nodes, self.is_deferred = axes, nodes, not axes

    @override
    def read(self, indices: Indices) -> Node:
        unrolled = [dim for dim in range(len(self.shape)) if dim not in self.axes]
        return self._select_node(self.nodes, unrolled, indices)

    def _select_node(self, nodes: Sequence[Node], dims: list[int], indices: Indices) -> Node:
        if not dims:
            return self._read_tensor(nodes[0], indices)
        index, size = indices[dims[0]], self.shape[dims[0]]
        stride = len(nodes) // size
        groups = [nodes[start : start + stride] for start in range(0, len(nodes), stride)]
        if isinstance(index, int):
            return self._select_node(groups[min(max(index, 0), size - 1)], dims[1:], indices)
        result, *others = (self._select_node(group, dims[1:], indices) for group in groups)
        for position, node in enumerate(others, start=1):
            is_selected = self.builder.apply(f"{{}} == {position}", index, dtype=BOOL)
            result = self.builder.select(is_selected, node, result)
        return result

    def _read_tensor(self, node: Node, indices: Indices) -> Node:
        if not node.axes:
            return self.builder.make_available(node)
        by_axis = {axis: indices[dim] for dim, axis in self.axes.items() if axis in node.axes}
        renaming = {
            axis: index.axes[0]
            for axis, index in by_axis.items()
            if isinstance(index, Node) and index.template == f"tl.arange(0, {axis.size})"
        }
        is_whole = len(set(renaming.values())) == len(node.axes) and self.builder.is_available(node)
        if is_whole and not fits_in_registers(self.builder, self.shape):
            # Reducing a matmul's result across its rows is slow in registers, and once it has a
            # copy in memory, reading that copy frees them.
            new_axes = [renaming[axis] for axis in node.axes]
            is_whole = node.spill is None and new_axes == sorted(new_axes)
        if is_whole:
            return self.builder.rename_axes(node, renaming)
        return self.builder.load_from_tensor(node, [by_axis[axis] for axis in node.axes])


def get_tiled_dims(shape: Shape) -> list[int]:
    """Return the dimensions of `shape` that are too long to unroll."""
    by_size = sorted(range(len(shape)), key=shape.__getitem__)
    element_counts = itertools.accumulate((shape[dim] for dim in by_size), lambda a, b: a * b)
    return sorted(
        dim
        for dim, element_count in zip(by_size, element_counts, strict=True)
        if shape[dim] > MAX_UNROLLED_SIZE or element_count > MAX_UNROLLED_ELEMENTS
    )


def is_small(shape: Shape) -> bool:
    """Return whether an array of `shape` is cheap to hold in registers."""
    sizes = [shape[dim] for dim in get_tiled_dims(shape)]
    return len(sizes) <= 1 and math.prod(sizes) <= MAX_VECTOR_SIZE


def fits_in_registers(builder: Builder, shape: Shape) -> bool:
    """Return whether `shape` is small, or takes few registers in each of `builder`'s threads."""
    padded_shape = choose_tile(shape)
    return is_small(shape) or math.prod(padded_shape) <= EAGER_REGISTERS * builder.thread_count


def choose_tile(sizes: Sequence[int], max_elements: float = math.inf) -> list[int]:
    """Pad `sizes` to powers of two, then halve the largest until `max_elements` fit."""
    tile = [1 << (size - 1).bit_length() for size in sizes]
    while math.prod(tile) > max_elements:
        tile[tile.index(max(tile))] //= 2
    return tile


def choose_axes(shape: Shape, max_elements: float = math.inf) -> dict[int, Axis]:
    """Return a tensor axis for each tiled dimension of `shape`, with `max_elements` in a tile."""
    dims = get_tiled_dims(shape)
    tile = choose_tile([shape[dim] for dim in dims], max_elements)
    return {dim: Axis(dim, size) for dim, size in zip(dims, tile, strict=True)}


def choose_store_axes(builder: Builder, shape: Shape) -> dict[int, Axis]:
    """Return the axes of the tiles in which `builder` stores an array of `shape`."""
    return choose_axes(shape, STORE_TILE_REGISTERS * builder.thread_count)


def list_indices(shape: Shape, tiled_indices: dict[int, Index]) -> list[Indices]:
    """Combine `tiled_indices`, by dimension, with each index of `shape`'s unrolled dimensions."""
    choices: list[Sequence[Index]] = [
        [tiled_indices[dim]] if dim in tiled_indices else range(size)
        for dim, size in enumerate(shape)
    ]
    return list(itertools.product(*choices))


@contextlib.contextmanager
def open_tile_loops(
    builder: Builder, shape: Shape, axes: dict[int, Axis]
) -> Iterator[list[Indices]]:
    """Loop over an array of `shape` in tiles of `axes`, and yield the indices of one tile."""
    with contextlib.ExitStack() as stack:
        tiled_indices = {
            dim: stack.enter_context(builder.open_tile_loop(shape[dim], axis))
            for dim, axis in axes.items()
        }
        yield list_indices(shape, tiled_indices)


def compute_value(value: Value, axes: dict[int, Axis]) -> Value:
    """Evaluate `value` now, in tiles of `axes`: into registers if one tile covers it."""
    if all(axis.size >= value.shape[dim] for dim, axis in axes.items()):
        return load_into_registers(value, axes)
    return copy_to_memory(value, axes=axes)


def load_into_registers(value: Value, axes: dict[int, Axis] | None = None) -> RegisterValue:
    """Evaluate `value` into registers. One tile of `axes` must cover it."""
    axes = choose_axes(value.shape) if axes is None else axes
    with open_tile_loops(value.builder, value.shape, axes) as all_indices:
        return RegisterValue(value.builder, value.shape, axes, list(map(value.read, all_indices)))


def copy_to_memory(
    value: Value, buffer: Buffer | None = None, axes: dict[int, Axis] | None = None
) -> MemoryValue:
    """Store `value` in `buffer`, by default a new one, in tiles of `axes`."""
    builder, shape = value.builder, value.shape
    buffer = buffer or builder.allocate(math.prod(shape), value.dtype)
    with open_tile_loops(builder, shape, axes or choose_store_axes(builder, shape)) as all_indices:
        for indices in all_indices:
            builder.store(buffer, indices, shape, value.read(indices))
    return MemoryValue(builder, shape, buffer)


def isolate_layout(value: Value) -> Value:
    """Pass vectors through memory, where they enter or leave a computation on matrices.

    Along a matmul's columns, each thread holds a quarter of a vector. Where it can, Triton
    extends that layout to all the arithmetic on the vector, which multiplies its instructions and
    registers. A loop that runs in registers is bound by latency, and keeps its vectors there.
    """
    is_vector = is_small(value.shape) and bool(get_tiled_dims(value.shape))
    if value.is_view or not is_vector or value.builder.block.allows_hoisting:
        return value
    copy = value.copy
    if copy is None or not copy.version.block.is_open or copy.version is not copy.buffer.version:
        copy = value.copy = copy_to_memory(value, axes=choose_copy_axes([value]))
    return copy


def choose_copy_axes(values: Sequence[Value]) -> dict[int, Axis]:
    """Tile the short dimensions too if `values` come from memory, to access fewer tensors."""
    builder, shape = values[0].builder, values[0].shape
    is_deferred = all(x.is_deferred for x in values) and bool(get_tiled_dims(shape))
    max_elements = STORE_TILE_REGISTERS * builder.thread_count
    if not is_deferred:
        return choose_axes(shape, math.inf if is_small(shape) else max_elements)
    dims = [dim for dim, size in enumerate(shape) if size > 1]
    tile = choose_tile([shape[dim] for dim in dims], max_elements)
    return {dim: Axis(dim, size) for dim, size in zip(dims, tile, strict=True)}


def acquire_buffer(value: Value, site: Any) -> Buffer:
    """Return a buffer that holds `value`, and that the write at `site` may modify in place."""
    builder = value.builder
    # A value from outside the current loop would be read again by the next iteration.
    if not (
        isinstance(value, MemoryValue)
        and value.version is value.buffer.version
        and value.version.block is builder.block.scope
        and site not in builder.copied_sites
    ):
        value = copy_to_memory(value)
    buffer = value.buffer
    builder.overwrite(buffer, site)
    return buffer


def define_value(
    sources: Sequence[Value], shape: Shape, dtype: np.dtype, reader: Reader, is_view: bool = False
) -> Value:
    """Define an array that `reader` computes from `sources`.

    A small array is evaluated now. A large one, or a view of memory, is left to its consumers.

    Args:
        sources: the values that `reader` reads.
        shape: of the array.
        dtype: of the array.
        reader: maps indices to the elements at them.
        is_view: whether `reader` only maps its indices to those of `sources`.
    """
    value = LazyValue(sources[0].builder, shape, dtype, reader)
    value.is_view = is_view and all(source.is_view for source in sources)
    value.depth = 1 + max(source.depth for source in sources)
    value.is_deferred = all(source.is_deferred for source in sources)
    # Vectors that come from memory, such as a bias and its moments, load and store as one tile.
    is_vector = is_small(shape) and bool(get_tiled_dims(shape))
    is_deferred_vector = value.is_deferred and is_vector and not value.builder.block.allows_hoisting
    if fits_in_registers(value.builder, shape) and not (value.is_view or is_deferred_vector):
        return load_into_registers(value)
    return copy_to_memory(value) if value.depth > MAX_LAZY_DEPTH else value


def define_constant(builder: Builder, array: np.ndarray) -> Value:
    """Return `array` as a value: as literals if it is uniform or short, or else as an input."""
    if array.tobytes() == array.ravel()[:1].tobytes() * array.size:
        first = array.flat[0] if array.size else 0
        value = LazyValue(
            builder, array.shape, array.dtype, lambda _: builder.make_constant(first, array.dtype)
        )
        value.is_deferred = True
        return value
    if not get_tiled_dims(array.shape):
        nodes = [builder.make_constant(element, array.dtype) for element in array.flat]
        return RegisterValue(builder, array.shape, {}, nodes)
    buffer = builder.allocate(array.size, array.dtype, "input")
    buffer.version.block = builder.root
    builder.constant_inputs[buffer] = array
    return MemoryValue(builder, array.shape, buffer)
