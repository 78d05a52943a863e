"""Translate a whole jaxpr into a kernel. This needs neither Triton nor a GPU."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, subjaxprs

from purejaxdqn.ops.fused.builder import WARP_SIZE, Builder
from purejaxdqn.ops.fused.ir import Buffer, OverwrittenError
from purejaxdqn.ops.fused.jaxprs import (
    convert_constant,
    evaluate_equations,
    get_storage_dtype,
    is_key_dtype,
)
from purejaxdqn.ops.fused.kernel import Kernel, Parameter
from purejaxdqn.ops.fused.rules.random import pack_keys, unpack_keys
from purejaxdqn.ops.fused.source import Printer
from purejaxdqn.ops.fused.values import MemoryValue, Value, copy_to_memory

MIN_SIZE_FOR_8_WARPS = 8192  # elements in a matmul's largest array


class Translation(NamedTuple):
    kernel: Kernel
    inputs: dict[str, Any]  # each input parameter's array, with keys as their data
    results: list[str | int]  # a parameter's name, or the index of an unchanged argument


def translate_jaxpr(jaxpr: Jaxpr, arguments: Sequence[Any], compute_capability: int) -> Translation:
    """Translate `jaxpr` on `arguments`, for a GPU of `compute_capability`.

    The jaxpr's constants may be tracers.

    Raises:
        UnsupportedError: naming the primitive, parameter, dtype or size.
    """
    warp_count, copied_sites = choose_warp_count(jaxpr), set[Any]()
    # Every write is first tried in place. One that destroys a live value is retried on a copy.
    while True:
        builder = Builder(warp_count, compute_capability, copied_sites)
        try:
            return build_kernel(builder, jaxpr, arguments)
        except OverwrittenError as error:
            assert error.site not in copied_sites, "a copy must end the conflict"
            copied_sites.add(error.site)


def build_kernel(builder: Builder, jaxpr: Jaxpr, arguments: Sequence[Any]) -> Translation:
    """Make one attempt at `translate_jaxpr(jaxpr, arguments)`, in the empty `builder`.

    Raises `OverwrittenError` if an in-place write destroys a live value.
    """
    arrays, shapes = {}, {}

    def define_input(array: Any) -> Value:
        get_storage_dtype(array.dtype)  # raises for an unsupported dtype
        if is_key_dtype(array.dtype):
            return pack_keys(define_input(jax.random.key_data(array)))
        buffer = builder.allocate(array.size, np.dtype(array.dtype), "input")
        arrays[buffer], shapes[buffer] = array, array.shape
        return MemoryValue(builder, array.shape, buffer)

    def define_output(value: Value, aval: Any) -> Any:
        if is_key_dtype(aval.dtype):
            value = unpack_keys(value)
        if isinstance(value, MemoryValue) and value.buffer in arrays and value.buffer.writers:
            value.buffer.check_version(value.version)
            return value.buffer
        buffer = builder.allocate(math.prod(value.shape), value.dtype, "output")
        shapes[buffer] = value.shape
        return copy_to_memory(value, buffer).buffer

    constants = [
        define_input(x) if isinstance(x, jax.core.Tracer) else convert_constant(builder, x)
        for x in jaxpr.consts
    ]
    values = list(map(define_input, arguments))
    results = evaluate_equations(builder, jaxpr, [*constants, *values])
    outputs = [
        values.index(result) if result in values else define_output(result, aval)
        for result, aval in zip(results, jaxpr.out_avals, strict=True)
    ]

    builder.end_function()
    arrays |= builder.constant_inputs
    shapes |= {buffer: array.shape for buffer, array in builder.constant_inputs.items()}
    printer = Printer(builder.root, [x for x in outputs if isinstance(x, Buffer)])
    parameters = {
        buffer: Parameter(f"{buffer.kind}_{index}", shapes[buffer], buffer.dtype)
        for index, buffer in enumerate(x for x in shapes if x in printer.live_buffers)
    }
    inputs = [buffer for buffer in parameters if buffer.kind == "input"]
    scratch = printer.list_scratch_parameters()
    read_only = tuple(parameters[buffer] for buffer in inputs if not buffer.writers)
    in_place = tuple(parameters[buffer] for buffer in inputs if buffer.writers)
    write_only = (*(x for buffer, x in parameters.items() if buffer.kind == "output"), *scratch)
    kernel = Kernel(
        functions=printer.print_functions(
            {buffer: x.name for buffer, x in parameters.items()},
            [x.name for x in (*read_only, *in_place, *write_only)],
        ),
        warp_count=builder.thread_count // WARP_SIZE,
        read_only=read_only,
        in_place=in_place,
        write_only=write_only,
    )
    return Translation(
        kernel,
        inputs={parameters[buffer].name: arrays[buffer] for buffer in inputs},
        results=[parameters[x].name if isinstance(x, Buffer) else x for x in outputs],
    )


def choose_warp_count(jaxpr: Jaxpr) -> int:
    """Return the warps in a thread block: 8 if `jaxpr` has a large matmul, and otherwise 4."""
    matmuls = [x for x in list_equations(jaxpr) if x.primitive.name == "dot_general"]
    avals: list[Any] = [atom.aval for x in matmuls for atom in (*x.invars, *x.outvars)]
    return 8 if any(aval.size >= MIN_SIZE_FOR_8_WARPS for aval in avals) else 4


def list_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield the equations of `jaxpr`, and those of its nested jaxprs."""
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from list_equations(inner)
