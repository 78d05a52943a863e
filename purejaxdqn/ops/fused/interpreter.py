"""Run a kernel on the host in Triton's interpreter, which `TRITON_INTERPRET=1` enables."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import scipy.special
import triton
import triton.language as tl
from jax import Array
from triton.runtime.interpreter import TensorHandle

from purejaxdqn.ops.fused.ir import get_triton_dtype
from purejaxdqn.ops.fused.kernel import Kernel, define_function

# libdevice's functions that NumPy lacks, or defines differently.
SPECIAL_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
    "erfinv": scipy.special.erfinv,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x, dtype=np.float64)),
}

_lock = threading.Lock()  # the interpreter keeps its state in globals


class NumpyLibdevice:
    """NumPy's substitute for libdevice, which the interpreter lacks."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = SPECIAL_FUNCTIONS.get(name) or getattr(np, name)

        def apply_function(*tensors: Any) -> Any:
            data = function(*(x.handle.data for x in tensors)).astype(np.float32)
            return tl.tensor(dataclasses.replace(tensors[0].handle, data=data), tensors[0].type)

        return apply_function


def interpret_kernel(kernel: Kernel, seed_count: int, *operands: Array) -> Sequence[Array]:
    """Run `kernel` on `operands` for `seed_count` seeds, with the results of `launch_kernel`."""
    source = kernel.print_source(seed_count, operands)
    output_types = [x.get_type(seed_count) for x in kernel.write_only]

    def run_kernel(*operands: Any) -> list[np.ndarray]:
        # Memory is uninitialised on a GPU, so zeros here would hide a missing store.
        outputs = [
            np.full(x.shape, np.nan if x.dtype.kind == "f" else 1, x.dtype) for x in output_types
        ]
        arrays = [*(np.array(x, order="C") for x in operands), *outputs]
        with _lock, np.errstate(all="ignore"):
            define_kernel(source)[(seed_count,)](*map(make_pointer, arrays))
        return arrays[len(kernel.read_only) :]

    result_types = [x.get_type(seed_count) for x in kernel.in_place + kernel.write_only]
    return jax.pure_callback(run_kernel, result_types, *operands)


@functools.lru_cache(maxsize=16)
def define_kernel(source: str) -> Any:
    """Return the interpreted Triton function that `source` defines."""
    return triton.jit(
        define_function(
            source, tl=tl, libdevice=NumpyLibdevice(), device_function=lambda function: function
        )
    )


def make_pointer(array: np.ndarray) -> Any:
    """Return a pointer to `array`. The interpreter itself converts only PyTorch's tensors."""
    dtype = tl.pointer_type(getattr(tl, get_triton_dtype(array.dtype).removeprefix("tl.")))
    return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), dtype), dtype)
