"""Calls, loops and branches."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr

from purejaxdqn.ops.fused.builder import Index
from purejaxdqn.ops.fused.carries import Carries
from purejaxdqn.ops.fused.ir import BOOL, INT32, Buffer, Node
from purejaxdqn.ops.fused.jaxprs import Context, evaluate_function, evaluate_jaxpr, register_rule
from purejaxdqn.ops.fused.rules.shapes import index_value
from purejaxdqn.ops.fused.values import (
    MemoryValue,
    Value,
    choose_store_axes,
    define_constant,
    is_small,
    load_into_registers,
    open_tile_loops,
)

JIT_OPTIONS = (
    *("name", "inline", "keep_unused", "donated_invars", "compiler_options_kvs", "ctx_mesh"),
    *("in_shardings", "out_shardings", "in_layouts", "out_layouts"),
)
# The kernel is generated after differentiation and batching, so their rules are not needed.
TRANSFORMATION_RULES = (
    *("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "symbolic_zeros", "num_consts"),
    *("rule", "in_tree", "out_tree", "prevent_cse", "differentiated", "policy"),
)


@register_rule("jit", "remat2", ignored=(*JIT_OPTIONS, *TRANSFORMATION_RULES), allows_empty=True)
def translate_jit(context: Context, *operands: Value, jaxpr: Jaxpr) -> list[Value]:
    """Inline a call of `jaxpr` on `operands`."""
    return evaluate_jaxpr(context.builder, jaxpr, operands)


@register_rule("custom_jvp_call", "custom_vjp_call", ignored=TRANSFORMATION_RULES)
def translate_call(context: Context, *operands: Value, call_jaxpr: Jaxpr) -> list[Value]:
    """Inline the primal `call_jaxpr` of a function with a custom derivative, on `operands`."""
    return evaluate_jaxpr(context.builder, call_jaxpr, operands)


@register_rule("platform_index")
def translate_platform_index(context: Context, *, platforms: Sequence[Any]) -> Value:
    """Return the index of the entry of `platforms` that applies to CUDA."""
    matches = [index for index, names in enumerate(platforms) if names is None or "cuda" in names]
    context.require(bool(matches), f"platforms={platforms}")
    return define_constant(context.builder, np.asarray(matches[0], INT32))


@register_rule("scan", ignored=("unroll", "ft_in", "ft_out"))
def translate_scan(
    context: Context, *operands: Value, jaxpr: Jaxpr, length: int, reverse: bool
) -> list[Value]:
    """Translate a scan of `jaxpr` into a `for` loop of `length`, backward if `reverse`.

    `operands` are its constants, then its initial carry, then its scanned inputs.
    """
    builder, equation = context.builder, context.equation
    # Scanned inputs and stacked outputs are those with one more dimension than in the body.
    is_scanned = [x.shape != aval.shape for x, aval in zip(operands, jaxpr.in_avals, strict=True)]
    is_stacked = [
        result.shape != aval.shape
        for result, aval in zip(context.result_types, jaxpr.out_avals, strict=True)
    ]
    context.require(is_scanned == sorted(is_scanned), "scanned operands before others")
    context.require(is_stacked == sorted(is_stacked), "stacked results before others")
    carry_count, scanned_start = is_stacked.count(False), is_scanned.count(False)
    constants = operands[: scanned_start - carry_count]
    stacked_types = context.result_types[carry_count:]
    buffers = [builder.allocate(math.prod(x.shape), x.dtype) for x in stacked_types]

    def run_step(carry: Sequence[Value], index: Index, prefetch: bool) -> list[Value]:
        inputs = [index_value(x, 0, index) for x in operands[scanned_start:]]
        if prefetch:  # the compiler does not move a load above a barrier
            inputs = [load_into_registers(x) if is_small(x.shape) else x for x in inputs]
        results = evaluate_jaxpr(builder, jaxpr, [*constants, *carry, *inputs])
        for buffer, row in zip(buffers, results[carry_count:], strict=True):
            store_row(buffer, length, index, row)
        return results[:carry_count]

    initial = operands[len(constants) : scanned_start]
    if length == 1:
        final = run_step(initial, 0, prefetch=False)
    else:
        carries = Carries(builder, initial, site=id(equation))
        with builder.open_range_loop(length, carries.are_in_registers) as index:
            if reverse:
                index = builder.add_indices(builder.scale_index(index, -1), length - 1)
            carries.write(run_step(carries.read(), index, prefetch=carries.are_in_registers))
        final = carries.read()
    stacked = zip(stacked_types, buffers, strict=True)
    return [*final, *(MemoryValue(builder, x.shape, buffer) for x, buffer in stacked)]


def store_row(buffer: Buffer, row_count: int, index: Index, row: Value) -> None:
    """Store `row` at `index` of `buffer`, whose leading axis has the size `row_count`."""
    builder = row.builder
    with open_tile_loops(builder, row.shape, choose_store_axes(builder, row.shape)) as all_indices:
        for indices in all_indices:
            builder.store(buffer, (index, *indices), (row_count, *row.shape), row.read(indices))


@register_rule("while")
def translate_while(
    context: Context,
    *operands: Value,
    cond_jaxpr: Jaxpr,
    cond_nconsts: int,
    body_jaxpr: Jaxpr,
    body_nconsts: int,
) -> list[Value]:
    """Translate `lax.while_loop` into a `while` loop.

    `operands` are the `cond_nconsts` constants of `cond_jaxpr`, then the `body_nconsts` constants
    of `body_jaxpr`, then the initial carry.
    """
    builder, carry_start = context.builder, cond_nconsts + body_nconsts
    (predicate_type,) = cond_jaxpr.out_avals
    # Under vmap the predicate is an array, and each element's carry stops changing by itself.
    is_batched = bool(predicate_type.shape)

    def evaluate_predicate(carry: Sequence[Value]) -> Value:
        return evaluate_jaxpr(builder, cond_jaxpr, [*operands[:cond_nconsts], *carry])[0]

    def evaluate_condition(carry: Sequence[Value]) -> Node:
        node = evaluate_function(context, jnp.any, evaluate_predicate(carry))[0].read(())
        for value in carry:  # the body reads these next, so `cond_jaxpr` must not write in place
            if isinstance(value, MemoryValue):
                value.buffer.check_version(value.version)
        return node

    def select_running(predicate: Any, new: Any, old: Any) -> Any:
        is_running = lax.broadcast_in_dim(predicate, new.shape, range(predicate.ndim))
        return lax.select(is_running, new, old)

    # This may start a device function, and the variables must be in the same one as the loop.
    initial_condition = evaluate_condition(operands[carry_start:])
    carries = Carries(builder, operands[carry_start:], site=id(context.equation))
    condition = builder.declare_variable(initial_condition)
    with builder.open_block(
        "loop", "while {}:", condition, allows_hoisting=carries.are_in_registers
    ):
        old = carries.read()
        new = evaluate_jaxpr(builder, body_jaxpr, [*operands[cond_nconsts:carry_start], *old])
        if is_batched:
            predicate = evaluate_predicate(old)
            pairs = zip(new, old, strict=True)
            new = [
                evaluate_function(context, select_running, predicate, *pair)[0] for pair in pairs
            ]
        carries.write(new)
        builder.assign(condition, evaluate_condition(carries.read()))
    return carries.read()


@register_rule("cond", ignored=("branches_platforms",))
def translate_cond(
    context: Context, which: Value, *operands: Value, branches: Sequence[Jaxpr]
) -> list[Value]:
    """Translate `lax.switch(which, branches, *operands)` into `if` statements."""
    builder = context.builder
    index = builder.clamp_index(which.read(()), len(branches) - 1)
    if isinstance(index, int):
        return evaluate_jaxpr(builder, branches[index], operands)
    if not any(branch.eqns for branch in branches):
        cases = zip(*(evaluate_jaxpr(builder, x, operands) for x in branches), strict=True)
        return [evaluate_function(context, lax.select_n, which, *case)[0] for case in cases]

    # If the first branch only forwards its operands, the others update those in place.
    is_update = not branches[0].eqns
    if is_update:
        initial = evaluate_jaxpr(builder, branches[0], operands)
    else:
        zeros = [np.broadcast_to(np.zeros((), x.dtype), x.shape) for x in context.result_types]
        initial = [define_constant(builder, array) for array in zeros]
    carries = Carries(builder, initial, site=id(context.equation), is_loop=False)
    for position, branch in enumerate(branches):
        if is_update and position == 0:
            continue
        is_taken = builder.apply(f"{{}} == {position}", index, dtype=BOOL)
        with builder.open_block("branch", "if {}:", is_taken, allows_hoisting=False):
            current = dict(zip(initial, carries.read(), strict=True))
            carries.write(evaluate_jaxpr(builder, branch, [current.get(x, x) for x in operands]))
    return carries.read()
