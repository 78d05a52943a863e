"""The kernel's intermediate representation: Triton statements in nested blocks."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

import numpy as np

from purejaxdqn.errors import InputError

BOOL, INT32, UINT32 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.uint32)
FLOAT32, UINT64 = np.dtype(np.float32), np.dtype(np.uint64)


class UnsupportedError(InputError):
    """The function has a primitive, parameter, dtype or size that no rule translates."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"`backend` triton does not support {cause}; use `backend` xla")


class OverwrittenError(Exception):
    """An in-place write at `site` would destroy a value that is read later."""

    def __init__(self, site: Any) -> None:
        self.site = site


class Axis(NamedTuple):
    """A dimension of a Triton tensor. A tensor's dimensions are sorted by `order`."""

    order: float
    size: int  # a power of two


@dataclasses.dataclass(eq=False)
class Block:
    """The body of the kernel, of a loop, of a branch or of a device function."""

    parent: Block | None
    allows_hoisting: bool = False
    nodes: list[Node] = dataclasses.field(default_factory=list)
    header: Node | None = None
    is_open: bool = True
    hoisted_element_count: int = 0

    @property
    def is_function(self) -> bool:
        return self.header is not None and self.header.kind == "call"

    @property
    def function(self) -> Block | None:
        """The device function that this block is, or is in."""
        if self.is_function:
            return self
        return self.parent.function if self.parent else None

    @property
    def scope(self) -> Block:
        """This block or, for a function, the one that calls it."""
        return self.parent if self.is_function and self.parent else self

    @property
    def depth(self) -> int:
        return 0 if self.parent is None else self.parent.depth + 1


@dataclasses.dataclass(eq=False)
class Version:
    """A buffer's contents between two writes."""

    block: Block
    overwritten_at: Any = None  # the site of the write that ended it


@dataclasses.dataclass(eq=False)
class Buffer:
    """One seed's array in global memory."""

    size: int
    dtype: np.dtype
    kind: Literal["input", "output", "scratch"]
    version: Version
    writers: list[Node] = dataclasses.field(default_factory=list)

    def check_version(self, version: Version) -> None:
        """Raise `OverwrittenError` if a write has replaced `version`."""
        if version is not self.version:
            raise OverwrittenError(version.overwritten_at)


@dataclasses.dataclass(eq=False)
class Node:
    """A statement. Most define a scalar or tensor, by `template.format(*inputs)`."""

    kind: Literal["pure", "alias", "load", "store", "variable", "assign", "loop", "branch", "call"]
    template: str
    inputs: tuple[Node, ...]
    block: Block
    dtype: np.dtype = INT32
    axes: tuple[Axis, ...] = ()
    is_elementwise: bool = True  # whether `inputs` are expanded to `axes`
    constant: Any = None
    bounds: tuple[float, float] = (-math.inf, math.inf)  # inclusive, of an index
    buffer: Buffer | None = None  # that it loads or stores; `inputs[0]` is the offset
    version: Version | None = None  # stores that share a version write disjoint elements
    spill: Buffer | None = None  # holds a copy of the tensor, for reads at arbitrary indices
    assignments: list[Node] = dataclasses.field(default_factory=list)  # of a variable
    body: Block | None = None


def get_triton_dtype(dtype: np.dtype) -> str:
    """Return the name of `dtype` in Triton source, such as "tl.float32"."""
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def get_shape(axes: tuple[Axis, ...]) -> tuple[int, ...]:
    """Return the shape of a tensor that has `axes`."""
    return tuple(axis.size for axis in axes)


def get_strides(shape: tuple[int, ...]) -> list[int]:
    """Return the strides, in elements, of a row-major array of `shape`."""
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
