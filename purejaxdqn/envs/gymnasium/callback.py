"""A host callback with a low enough overhead to call at every environment step."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.experimental.buffer_callback import buffer_callback

Rows = list[list[int]]  # a row of arguments for each environment in a batch

_thread_local = threading.local()


def call_host(
    function: Callable[[list[np.ndarray], Rows], None],
    output_shapes: list[ShapeDtypeStruct],
    *arguments: Any,
) -> list[Array]:
    """Call a Python function from compiled code. Under `vmap`, one call handles the whole batch.

    Args:
        function: receives output buffers with a leading axis of rows, and the rows of arguments.
            It writes the result for each row of arguments to the same row of the buffers.
        output_shapes: the shapes and dtypes of one row's outputs.
        arguments: the int32 scalars of one row.

    Returns:
        One row's outputs. An element that `function` does not write is undefined.
    """
    view_shapes = [(index, (-1, *output.shape)) for index, output in enumerate(output_shapes)]

    def write_outputs(_: Any, outputs: list[Any], rows: Any) -> None:
        if not hasattr(_thread_local, "is_retained"):
            _retain_thread_state()
        # `np.asarray` tries other protocols before `__array__`, and takes three times as long.
        views = [outputs[index].__array__().reshape(shape) for index, shape in view_shapes]
        function(views, rows.__array__().reshape(-1, len(arguments)).tolist())

    def compute_outputs(rows: np.ndarray) -> list[np.ndarray]:
        batch_shape = rows.shape[:-1]
        outputs = [np.zeros(batch_shape + output.shape, output.dtype) for output in output_shapes]
        write_outputs(None, outputs, rows)
        return outputs

    # On a CPU, writing to XLA's buffers takes 5 µs per call, and `pure_callback` takes 38 µs.
    outputs: list[Array] = jax.lax.platform_dependent(
        jnp.array(arguments, jnp.int32),
        cpu=buffer_callback(write_outputs, output_shapes, vmap_method="broadcast_all"),
        default=lambda rows: jax.pure_callback(
            compute_outputs, output_shapes, rows, vmap_method="broadcast_all"
        ),
    )
    return outputs


def _retain_thread_state() -> None:
    """Keep Python's state for the calling XLA thread alive between callbacks.

    Otherwise Python creates and destroys it at every callback, which doubles the overhead. A
    `PyGILState_Ensure` without a matching release keeps its reference count positive.
    """
    ctypes.pythonapi.PyGILState_Ensure()
    _thread_local.is_retained = True
