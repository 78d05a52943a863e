"""Print a kernel as Triton source: drop dead code, lay out scratch memory and insert barriers."""

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from purejaxdqn.ops.fused.ir import (
    BOOL,
    UINT32,
    UINT64,
    Axis,
    Block,
    Buffer,
    Node,
    Version,
    get_shape,
    get_strides,
)
from purejaxdqn.ops.fused.kernel import Parameter

SCRATCH_ALIGNMENT = 32  # elements, so that every buffer allows vectorised access


class Access(NamedTuple):
    """A load or a store, for the analysis of barriers."""

    buffer: Buffer
    is_write: bool
    version: Version | None  # None for a write whose addresses may repeat

    def conflicts_with(self, other: Access) -> bool:
        """Return whether a barrier must separate this access from `other`."""
        if self.buffer is not other.buffer or not (self.is_write or other.is_write):
            return False
        are_disjoint_writes = self.is_write == other.is_write and self.version is other.version
        return not are_disjoint_writes or self.version is None


class Printer:
    """The statements of `root` that contribute to the `outputs`."""

    def __init__(self, root: Block, outputs: Iterable[Buffer]) -> None:
        self._root, self._names = root, dict[Node, str]()
        self._live_nodes, self.live_buffers = find_live_code(outputs)
        self._barriers: set[tuple[Node, bool]] = set()  # before a node's load, or before its write
        self._insert_barriers(root, set())
        self._pointers: dict[Buffer, tuple[str, int]] = {}  # a parameter and an offset
        self._functions: list[str] = []
        self._scratch_sizes = collections.Counter[np.dtype]()
        for buffer in self.live_buffers:
            if buffer.kind == "scratch":
                offset = self._scratch_sizes[buffer.dtype]
                self._pointers[buffer] = get_scratch_name(buffer.dtype), offset
                self._scratch_sizes[buffer.dtype] += buffer.size + -buffer.size % SCRATCH_ALIGNMENT

    def list_scratch_parameters(self) -> list[Parameter]:
        """Return one parameter for each dtype, which holds all scratch buffers of that dtype."""
        # Unless `jax_enable_x64` is set, JAX has no uint64 arrays, so the kernel casts a pointer.
        return [
            Parameter(get_scratch_name(dtype), (2 * size,), UINT32)
            if dtype == UINT64
            else Parameter(get_scratch_name(dtype), (size,), dtype)
            for dtype, size in self._scratch_sizes.items()
        ]

    def print_functions(self, names: dict[Buffer, str], signature: list[str]) -> str:
        """Return the source of the device functions, and of `kernel`, which calls them.

        Args:
            names: the parameter that points to each input and output.
            signature: all of the kernel's parameters, in order.
        """
        self._pointers |= {buffer: (name, 0) for buffer, name in names.items()}
        self._print_function("def kernel", signature, self._root)
        return "\n\n".join(self._functions)

    def _list_live_nodes(self, block: Block) -> list[Node]:
        return [node for node in block.nodes if node in self._live_nodes]

    def _list_accesses(self, node: Node) -> Iterator[Access]:
        if node.buffer:
            yield Access(node.buffer, node.kind == "store", node.version)
        if node.spill in self.live_buffers:
            yield Access(node.spill, True, node.spill.version)
        for inner in self._list_live_nodes(node.body) if node.body else ():
            yield from self._list_accesses(inner)

    def _insert_barriers(self, block: Block, pending: set[Access]) -> set[Access]:
        """Separate conflicting accesses, since any thread may hold any element of a tensor.

        Args:
            block: the statements to examine.
            pending: the accesses since the last barrier, on entry to `block`.

        Returns:
            The accesses since the last barrier, on exit from `block`.
        """
        for node in self._list_live_nodes(block):
            accesses = list(self._list_accesses(node))
            if not node.body:
                for access in accesses:
                    position = node, access.is_write
                    pending = self._insert_barrier_on_conflict(position, [access], pending)
                    pending = pending | {access}
                continue
            if node.kind != "call":  # a barrier before a loop saves one in each iteration
                pending = self._insert_barrier_on_conflict((node, False), accesses, pending)
            on_exit = self._insert_barriers(node.body, pending)
            if node.kind == "loop":
                on_exit = self._insert_barriers(node.body, pending | on_exit)
            pending = pending | on_exit
        return pending

    def _insert_barrier_on_conflict(
        self, position: tuple[Node, bool], accesses: list[Access], pending: set[Access]
    ) -> set[Access]:
        if any(access.conflicts_with(other) for access in set(accesses) for other in pending):
            self._barriers.add(position)
        return set() if position in self._barriers else pending

    def _print_function(self, header: str, signature: list[str], block: Block) -> None:
        lines = ["seed = tl.program_id(0).to(tl.int64)"]
        for name in self._list_parameters(block):
            cast = ".to(tl.pointer_type(tl.uint64))" if name == get_scratch_name(UINT64) else ""
            lines.append(f"{name}_seed = ({name} + seed * {name}_stride){cast}")
        lines += self._print_block(block)
        self._functions.append("\n    ".join([f"{header}({', '.join(signature)}):", *lines]))

    def _print_call(self, body: Block) -> str:
        inputs = [x for node in self._walk(body) for x in node.inputs]
        scalars = dict.fromkeys(self._get_name(x) for x in inputs if x.block.function is not body)
        name, arguments = f"stage_{len(self._functions)}", [*self._list_parameters(body), *scalars]
        self._print_function(f"@device_function\ndef {name}", arguments, body)
        return f"{name}({', '.join(arguments)})"

    def _list_parameters(self, block: Block) -> list[str]:
        nodes = [node for node in self._walk(block) if node.block.function is block.function]
        buffers = [x for node in nodes for x in (node.buffer, node.spill) if x in self.live_buffers]
        return list(dict.fromkeys(self._pointers[x][0] for x in buffers if x))

    def _walk(self, block: Block) -> Iterator[Node]:
        for node in self._list_live_nodes(block):
            yield node
            if node.body:
                yield from self._walk(node.body)

    def _print_block(self, block: Block) -> Iterator[str]:
        for node in self._list_live_nodes(block):
            if (node, False) in self._barriers:
                yield "tl.debug_barrier()"
            if node.kind == "call" and node.body:
                yield self._print_call(node.body)
                continue
            if node.kind not in ("store", "alias"):
                yield self._print_statement(node)
            if (node, True) in self._barriers:
                yield "tl.debug_barrier()"
            if node.kind == "store":
                yield self._print_statement(node)
            if node.spill in self.live_buffers:
                yield self._print_spill(node, node.spill)
            if node.body:
                yield from (f"    {line}" for line in self._print_block(node.body))

    def _print_pointer(self, buffer: Buffer) -> str:
        name, offset = self._pointers[buffer]
        return f"{name}_seed + {offset}" if offset else f"{name}_seed"

    def _print_statement(self, node: Node) -> str:
        operands = [
            self._get_name(x) + print_subscript(x.axes, node.axes if node.is_elementwise else ())
            for x in node.inputs
        ]
        if node.buffer:
            operands[0] = f"{self._print_pointer(node.buffer)} + {operands[0]}"
        text = node.template.format(*operands, name=self._get_name(node))
        if node.dtype == BOOL and not node.axes:
            # Triton's interpreter would broadcast a scalar comparison to its operands' dtype, and
            # a loaded boolean to int8. The compiler folds this away.
            text = f"tl.where({text}, True, False)"
        has_result = node.kind in ("pure", "load", "variable")
        return f"{self._get_name(node)} = {text}" if has_result else text

    def _print_spill(self, node: Node, buffer: Buffer) -> str:
        terms = [
            f" + tl.arange(0, {axis.size}){print_subscript((axis,), node.axes)} * {stride}"
            for axis, stride in zip(node.axes, get_strides(get_shape(node.axes)), strict=True)
        ]
        pointer = self._print_pointer(buffer) + "".join(terms)
        return f"tl.store({pointer}, {self._get_name(node)})"

    def _get_name(self, node: Node) -> str:
        if node.kind == "alias":
            return self._get_name(node.inputs[0])
        return self._names.setdefault(node, f"v{len(self._names)}")


def get_scratch_name(dtype: np.dtype) -> str:
    """Return the name of the kernel's scratch parameter for `dtype`."""
    return f"scratch_{dtype}"


def print_subscript(axes: tuple[Axis, ...], target_axes: tuple[Axis, ...]) -> str:
    """Return the subscript, such as "[:, None]", that expands `axes` to `target_axes`."""
    if not axes or len(axes) >= len(target_axes):
        return ""
    return f"[{', '.join(':' if axis in axes else 'None' for axis in target_axes)}]"


def find_live_code(outputs: Iterable[Buffer]) -> tuple[set[Node], dict[Buffer, None]]:
    """Return the nodes and buffers that `outputs` depend on. The buffers' order is repeatable."""
    nodes, buffers = set[Node](), dict.fromkeys(outputs)
    pending = [writer for buffer in buffers for writer in buffer.writers]
    while pending:
        if (node := pending.pop()) in nodes:
            continue
        nodes.add(node)
        pending += [*node.inputs, *node.assignments]
        if node.block.header:
            pending.append(node.block.header)
        if node.buffer and node.buffer not in buffers:
            buffers[node.buffer] = None
            pending += node.buffer.writers
    return nodes, buffers
