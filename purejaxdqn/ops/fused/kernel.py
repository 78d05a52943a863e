"""A generated kernel: its source and its parameters."""

import dataclasses
import hashlib
import linecache
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np


class Parameter(NamedTuple):
    """A pointer to an array that has a leading axis of seeds."""

    name: str
    shape: tuple[int, ...]  # of one seed
    dtype: np.dtype

    def get_type(self, seed_count: int) -> jax.ShapeDtypeStruct:
        """Return the shape and dtype of the array for `seed_count` seeds."""
        return jax.ShapeDtypeStruct((seed_count, *self.shape), self.dtype)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One seed's program. Its `write_only` parameters start uninitialised."""

    functions: str = dataclasses.field(repr=False)
    warp_count: int
    read_only: tuple[Parameter, ...]
    in_place: tuple[Parameter, ...]
    write_only: tuple[Parameter, ...]

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return (*self.read_only, *self.in_place, *self.write_only)

    def print_source(self, seed_count: int, operands: Sequence[Any] = ()) -> str:
        """Return a module that defines the function `kernel`.

        Args:
            seed_count: the size of the launch grid.
            operands: the arrays of the first parameters. All seeds share one that has a single row.
        """
        pairs = zip(self.parameters, operands, strict=False)
        shared_names = [parameter.name for parameter, array in pairs if len(array) < seed_count]
        strides = [
            f"{name}_stride = tl.constexpr({0 if name in shared_names else math.prod(shape)})"
            for name, shape, _ in self.parameters
        ]
        return "\n".join([*strides, "", self.functions, ""])


def define_function(source: str, **namespace: Any) -> Any:
    """Execute `source`, and return the function `kernel` that it defines.

    `namespace` has its globals: `tl`, `libdevice` and `device_function`.
    """
    # Triton parses a function's source, which `inspect` finds in the line cache.
    filename = f"<purejaxdqn kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace["__name__"] = __name__
    exec(compile(source, filename, "exec"), namespace)
    return namespace["kernel"]
