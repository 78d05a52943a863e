"""Each form of the loops against a plain Python loop, or against `lax.scan`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference_checks import (
    FORMS,
    assert_values_and_gradients_match,
    jit_unoptimized,
    sample_floats,
    select_form,
)

from purejaxdqn.ops.scans import (
    UNROLLED_STEP_COUNT,
    run_if_active,
    scan_active,
    scan_steps,
    select_tree,
    sum_terms,
)


class Carry(NamedTuple):
    count: Any
    params: Any
    constant: Any  # `update_carry` returns it unchanged


class Inputs(NamedTuple):
    is_active: Any
    value: Any


INITIAL_CARRY = Carry(np.int32(0), {"weights": np.float32([1, 2, 3])}, np.float32(5))


def update_carry(carry, inputs):
    """Ignore `inputs.is_active`. The result depends on the order of the calls."""
    weights = 2 * carry.params["weights"] + inputs.value * carry.constant
    return Carry(carry.count + 1, {"weights": weights}, carry.constant)


def scan_in_python(inputs):
    carry = INITIAL_CARRY
    for is_active, value in zip(*inputs, strict=True):
        if is_active:
            carry = update_carry(carry, Inputs(is_active, value))
    return carry


def assert_trees_equal(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), actual, expected)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("length", [1, 4])
def test_scan_active_matches_python_loop_for_every_mask(length, form):
    scan = jit_unoptimized(lambda carry, inputs: scan_active(update_carry, carry, inputs))
    for bits in np.ndindex((2,) * length):
        is_active = np.bool_(bits)
        # An inactive iteration computes NaN, which must not reach the carry.
        values = np.where(is_active, np.arange(1, length + 1, dtype=np.float32), np.nan)
        with select_form(form):
            actual = scan(INITIAL_CARRY, Inputs(is_active, values))
        assert_trees_equal(actual, scan_in_python(Inputs(is_active, values)))


@pytest.mark.parametrize("form", FORMS)
def test_run_if_active_masks_each_seed_under_vmap(form):
    def update_if_active(carry, inputs):
        return run_if_active(inputs.is_active, lambda carry: update_carry(carry, inputs), carry)

    inputs = Inputs(np.array([True, False]), np.float32([7, np.nan]))
    with select_form(form):
        actual = jit_unoptimized(jax.vmap(update_if_active, (None, 0)))(INITIAL_CARRY, inputs)
    expected = update_carry(INITIAL_CARRY, Inputs(True, np.float32(7))), INITIAL_CARRY
    assert_trees_equal(actual, jax.tree.map(lambda *leaves: np.stack(leaves), *expected))


@pytest.mark.parametrize(("form", "expected_count"), [("cpu", 0), ("gpu", 1), ("kernel", 0)])
def test_only_gpu_form_runs_inactive_body_and_trusts_self_masked_fields(form, expected_count):
    @jit_unoptimized
    def update_if_active(carry, inputs):
        body = functools.partial(update_carry, inputs=inputs)
        return run_if_active(inputs.is_active, body, carry, self_masked={"count"})

    with select_form(form):
        actual = update_if_active(INITIAL_CARRY, Inputs(np.False_, np.float32(7)))
    assert_trees_equal(actual, INITIAL_CARRY._replace(count=np.int32(expected_count)))


@pytest.mark.parametrize("form", FORMS)
def test_select_tree_matches_python_conditional(form):
    on_true, on_false = update_carry(INITIAL_CARRY, Inputs(True, np.float32(7))), INITIAL_CARRY
    select = jit_unoptimized(lambda predicate: select_tree(predicate, on_true, on_false))
    with select_form(form):
        assert_trees_equal((select(True), select(False)), (on_true, on_false))


@pytest.mark.parametrize("form", ["cpu", "gpu"])
def test_sum_terms_matches_python_sum(form):
    def compute_term(x, y):
        return {"product": x * y, "sine": jnp.sin(x).sum()}

    def sum_in_python(xs, ys):
        return jax.tree.map(lambda *terms: sum(terms), *map(compute_term, xs, ys, strict=True))

    arguments = sample_floats(5, 3), sample_floats(5, 2, 3)
    with select_form(form):
        sum_fast = functools.partial(sum_terms, compute_term)
        assert_values_and_gradients_match(sum_fast, sum_in_python, *arguments)


@pytest.mark.parametrize(
    ("form", "is_short", "length"),
    [
        ("cpu", True, 5),
        ("gpu", False, 5),
        ("gpu", True, 1),
        ("gpu", True, 5),
        ("gpu", True, 2 * UNROLLED_STEP_COUNT + 3),
        ("kernel", True, 5),
    ],
)
def test_scan_steps_matches_scan(form, is_short, length):
    def step(state, x):
        return (3 * state + x) % 101, {"obs": state.astype(jnp.float32), "done": state > 50}

    @jit_unoptimized
    def scan_both(state, inputs):
        return scan_steps(step, state, inputs, is_short), jax.lax.scan(step, state, inputs)

    with select_form(form):
        actual, expected = scan_both(np.int32([1, 20, 70]), np.arange(length, dtype=np.int32))
    assert_trees_equal(actual, expected)
