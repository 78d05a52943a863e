"""Loops of fixed length, in the form that suits each kind of hardware.

A GPU synchronises with the host at every branch, so it runs all iterations and masks the inactive
ones. On a CPU a branch is cheap. `is_cpu()` is a compile-time constant, so XLA keeps only one form.
In a Triton kernel a branch is cheap too, so it gets the plain `lax.cond` and `lax.scan`.
"""

from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from purejaxdqn.ops.packed_scan import scan_packed
from purejaxdqn.ops.tracing import tracing_kernel

UNROLLED_STEP_COUNT = 16  # environment steps in one iteration of a GPU's loop


def is_cpu() -> Array:
    """Return whether the program is being compiled for a CPU, as a compile-time constant."""
    return jnp.asarray(lax.platform_dependent(cpu=lambda: True, default=lambda: False))


def scan_active[Carry](
    body: Callable[[Carry, Any], Carry], carry: Carry, inputs: Any, self_masked: Container[str] = ()
) -> Carry:
    """Scan `body` over `inputs`, leaving the carry unchanged wherever `inputs.is_active` is false.

    Args:
        body: maps the carry and one slice of `inputs` to the next carry.
        carry: a `NamedTuple` of pytrees.
        inputs: a pytree with a common leading axis, and a boolean field `is_active`.
        self_masked: as for `run_if_active`.

    Returns:
        The last carry.
    """

    def step(carry: Carry, x: Any) -> tuple[Carry, None]:
        return run_if_active(x.is_active, lambda carry: body(carry, x), carry, self_masked), None

    if len(inputs.is_active) == 1:
        return step(carry, jax.tree.map(lambda x: x[0], inputs))[0]
    return lax.scan(step, carry, inputs)[0]


def run_if_active[Carry](
    is_active: Array, body: Callable[[Carry], Carry], carry: Carry, self_masked: Container[str] = ()
) -> Carry:
    """Return `body(carry)` if `is_active`, and otherwise `carry`.

    A CPU skips an inactive `body`. A GPU runs it, and discards its result.

    Args:
        is_active: a boolean scalar.
        body: maps the carry to one of the same shapes.
        carry: a `NamedTuple` of pytrees.
        self_masked: the fields of `carry` that an inactive `body` already leaves unchanged. They
            are not masked again, which for a replay buffer would copy the whole array.
    """
    if tracing_kernel.value:
        return lax.cond(is_active, body, lambda carry: carry, carry)

    def run_masked(_: Array, old: Any) -> Any:
        new: Any = body(old)
        keeps_result = is_active | is_cpu()

        def mask_leaf(new_leaf: Array, old_leaf: Array) -> Array:
            is_unchanged = new_leaf is old_leaf
            return old_leaf if is_unchanged else jnp.where(keeps_result, new_leaf, old_leaf)

        return new._make(
            field if name in self_masked else jax.tree.map(mask_leaf, field, getattr(old, name))
            for name, field in new._asdict().items()
        )

    # A loop of 0 or 1 iterations. Around a `lax.cond`, XLA would copy the replay's priorities.
    iteration_count = (is_active | ~is_cpu()).astype(jnp.int32)
    return lax.fori_loop(0, iteration_count, run_masked, carry)


def select_tree[Tree](predicate: Array, on_true: Tree, on_false: Tree) -> Tree:
    """Return `on_true` if `predicate`, else `on_false`. A CPU branches, and a GPU fuses a mask."""
    if tracing_kernel.value:
        return optax.tree.where(predicate, on_true, on_false)
    return lax.cond(
        predicate | ~is_cpu(),
        lambda: optax.tree.where(predicate | is_cpu(), on_true, on_false),
        lambda: on_false,
    )


def sum_terms(compute_term: Callable[..., Any], *arrays: Array) -> Any:
    """Return the sum of `compute_term(*slices)` over the leading axis of `arrays`.

    This equals `vmap(compute_term)(*arrays)` summed over that axis, leaf by leaf. On a CPU, a loop
    is many times faster.
    """

    def sum_sequentially() -> Any:
        def add_term(total: Any, slices: tuple[Array, ...]) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, compute_term(*slices)), None

        zeros = jax.tree.map(jnp.zeros_like, compute_term(*(array[0] for array in arrays)))
        return lax.scan(add_term, zeros, arrays)[0]

    def sum_vectorized() -> Any:
        return jax.tree.map(lambda terms: terms.sum(axis=0), jax.vmap(compute_term)(*arrays))

    return lax.platform_dependent(cpu=sum_sequentially, default=sum_vectorized)


def scan_steps[Carry](
    step: Callable[[Carry, Any], tuple[Carry, Any]], carry: Carry, inputs: Any, is_short: bool
) -> tuple[Carry, Any]:
    """Return `lax.scan(step, carry, inputs)` for environment steps, compiled to few kernels.

    Args:
        step: as for `scan_packed`. The results are not differentiable.
        carry: a pytree with a leading axis of environments.
        inputs: a pytree with a leading axis of steps.
        is_short: whether `step` has few enough operations to unroll on a GPU. Unrolling a long
            one would take minutes to compile.
    """
    if tracing_kernel.value:
        return lax.scan(step, carry, inputs)
    if not is_short:
        return scan_packed(step, carry, inputs)
    midpoint = len(jax.tree.leaves(inputs)[0]) // 2

    def scan_unrolled(carry: Carry, steps: slice) -> tuple[Carry, Any]:
        return lax.scan(
            step, carry, jax.tree.map(lambda x: x[steps], inputs), unroll=UNROLLED_STEP_COUNT
        )

    def scan_on_gpu() -> tuple[Carry, Any]:
        if midpoint == 0:
            return lax.scan(step, carry, inputs)
        # Without the barrier, the last step's kernel could read the initial carry, so XLA would
        # copy each of its arrays.
        middle_carry, first_outputs = scan_unrolled(carry, slice(midpoint))
        middle_carry = lax.optimization_barrier(middle_carry)
        final_carry, last_outputs = scan_unrolled(middle_carry, slice(midpoint, None))
        outputs = jax.tree.map(lambda *halves: jnp.concatenate(halves), first_outputs, last_outputs)
        return final_carry, outputs

    return lax.platform_dependent(cpu=lambda: scan_packed(step, carry, inputs), default=scan_on_gpu)
