"""In-place writes, batching and rejections."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from kernel_checks import (
    assert_matches_xla,
    assert_trees_close,
    fuse_for_this_machine,
    jit_unoptimized,
    needs_triton,
    run_checked,
)

from purejaxdqn import InputError
from purejaxdqn.algorithms.backends import find_triton_target
from purejaxdqn.ops.fused import source
from purejaxdqn.ops.fused.call import fuse
from purejaxdqn.ops.fused.translate import translate_jaxpr

pytestmark = needs_triton


def iterate(body, carry):
    return lax.fori_loop(0, 3, lambda _, carry: body(carry), carry)


def iterate_while(predicate, body, carry):
    return lax.while_loop(
        lambda state: (state[0] < 3) & predicate(state[1]),
        lambda state: (state[0] + 1, body(state[1])),
        (0, carry),
    )


# Each reads an array that an in-place update would have overwritten.
ALIASING = {
    "initial-value-read-after-loop": lambda x, y: iterate(jnp.sin, x) + x,
    "initial-value-returned": lambda x, y: (iterate(jnp.sin, x), x),
    "initial-value-read-in-loop": lambda x, y: iterate(lambda z: z * 0.5 + x, x),
    "one-initial-value-for-two-carries": lambda x, y: iterate(
        lambda z: (z[0] + 1, z[1] * 2), (x, x)
    ),
    "view-of-another-carry": lambda x, y: iterate(lambda z: (z[0] + 1, z[1] * 2), (x, x.T)),
    "swapped-carries": lambda x, y: iterate(lambda z: z[::-1], (x, y)),
    "transposed-carry": lambda x, y: iterate(lambda z: z.T * 0.5 + y, x),
    "carry-broadcast-from-its-row": lambda x, y: iterate(lambda z: z + z[0], x),
    "carries-of-two-shapes": lambda x, y: iterate(lambda z: (z[0] + z[1], z[0][1]), (x, y[0])),
    "inner-loop-on-outer-constant": lambda x, y: iterate(lambda z: z + iterate(jnp.cos, x), y),
    "scatter-of-operand-rows": lambda x, y: x.at[jnp.array([0, 1])].set(x[jnp.array([1, 0])]),
    "operand-read-after-scatter": lambda x, y: (x.at[jnp.array([0, 2])].set(y[:2]), x * 2),
    "scatter-into-loop-constant": lambda x, y: iterate(
        lambda z: z + x.at[z[0].argmax()].set(z[1]), y
    ),
    "scatter-in-loop-condition": lambda x, y: iterate_while(
        lambda z: z.at[jnp.array([0, 2])].set(y[:2]).sum() < 1e9, jnp.sin, x
    ),
    "operand-read-after-branch": lambda x, y: lax.cond(x.sum() < 1e9, jnp.sin, lambda x: x, x) - x,
    "matmul-of-carry": lambda x, y: iterate(
        lambda z: jnp.tanh(jnp.dot(z, z, precision="highest")), x / 9
    ),
}


@pytest.mark.parametrize("size", [4, 12, 70])
@pytest.mark.parametrize("name", ALIASING)
def test_in_place_update_preserves_live_values(name, size):
    x, y = np.random.default_rng(size).normal(size=(2, size, size)).astype(np.float32)
    assert_matches_xla(ALIASING[name], x, y)


def test_loop_condition_spans_several_device_functions():
    def is_bounded(matrix, vector):
        for _ in range(12):
            matrix = jnp.tanh(jnp.dot(matrix, matrix.T * vector))
        return matrix.sum() < 1e9

    def halve_vector(matrix, vector):
        return iterate_while(lambda x: is_bounded(matrix, x), lambda x: x / 2, vector)

    assert_matches_xla(halve_vector, np.ones((40, 40), np.float32), np.ones(40, np.float32))


def test_loop_updates_its_input_without_a_copy():
    x = jnp.ones((300, 300))
    kernel = translate_jaxpr(jax.make_jaxpr(lambda x: iterate(jnp.sin, x))(x), [x], 90).kernel
    assert [parameter.shape for parameter in kernel.in_place] == [x.shape]
    assert kernel.write_only == ()


def test_long_elementwise_chain_stays_within_recursion_limit():
    def add_many_times(x):
        for _ in range(600):
            x = x + 1
        return x

    assert_matches_xla(add_many_times, np.ones((40, 40), np.float32))


def test_argmax_tolerates_rounding_differences_between_evaluations(monkeypatch):
    if find_triton_target() is not None:
        pytest.skip("the differences are injected in the interpreter")
    from purejaxdqn.ops.fused import interpreter

    call_counts = itertools.count()
    monkeypatch.setitem(
        interpreter.SPECIAL_FUNCTIONS, "sinh", lambda x: np.sinh(x) + 1e-6 * next(call_counts)
    )
    assert_matches_xla(lambda x: jnp.sinh(x).argmax(0), np.eye(150, 131, dtype=np.float32))


def test_memory_checker_detects_missing_barrier(monkeypatch):
    if find_triton_target() is not None:
        pytest.skip("the checker runs in the interpreter")
    monkeypatch.setattr(source.Access, "conflicts_with", lambda *_: False)
    with pytest.raises(Exception, match="race: "):
        assert_matches_xla(lambda x: iterate(jnp.sin, x), np.ones((20, 20), np.float32))


@pytest.mark.parametrize("outer_axes", [(0, 0), (None, 1), (2, None)])
@pytest.mark.parametrize("inner_axes", [(0, 0), (None, 0), (1, None)])
def test_nested_vmap_matches_xla(inner_axes, outer_axes):
    def vmap_twice(function):
        return jax.vmap(jax.vmap(function, inner_axes), outer_axes)

    def make_argument(inner_axis, outer_axis, seed):
        shape = [10, 11]
        for axis, size in ((inner_axis, 2), (outer_axis, 3)):
            if axis is not None:
                shape.insert(axis, size)
        return np.random.default_rng(seed).normal(size=shape).astype(np.float32)

    def accumulate(x, y):
        return iterate(lambda z: z * 0.5 + y, x), y.sum()

    arguments = [make_argument(inner_axes[i], outer_axes[i], i) for i in (0, 1)]
    actual = run_checked(vmap_twice(fuse_for_this_machine(accumulate)), *arguments)
    assert_trees_close(actual, jit_unoptimized(vmap_twice(accumulate))(*arguments), 1e-5)


def test_closure_over_batched_value_without_jit():
    def scale(factor):
        return fuse_for_this_machine(lambda x: x * factor)(jnp.arange(3.0))

    np.testing.assert_array_equal(jax.vmap(scale)(jnp.array([1.0, 2.0])), [[0, 1, 2], [0, 2, 4]])


UNSUPPORTED = {
    "the primitive sort": jnp.sort,
    "the primitive debug_print": lambda x: (jax.debug.print("{}", x), x)[1],
    "the primitive conv_general_dilated": lambda x: jnp.convolve(x, x),
    "the primitive scatter-mul": lambda x: x.at[x.argmax()].multiply(2.0),
    "scatter with update_jaxpr": lambda x: x.at[x.argmax()].apply(jnp.sin),
    "exp with accuracy": lambda x: lax.exp(x, accuracy=lax.AccuracyMode.HIGHEST),
    "dot_general with precision": lambda x: lax.dot(x, x, precision="BF16_BF16_F32"),
    "reduce_prod with an axis of size 20": jnp.prod,
    "reduce_or with the dtype int32": lambda x: lax.reduce_or(x.astype(int), (0,)),
    "bitcast_convert_type with dtypes of two sizes": lambda x: x.view(np.uint8),
    "the dtype bfloat16": lambda x: x.astype(jnp.bfloat16),
    "the dtype key<rbg>|impl=": lambda x: jax.random.key(x.argmax(), impl="rbg"),
    "reduce_sum with an empty operand": lambda x: x[:0].sum(),
    "split with an empty result": lambda x: jnp.split(x, [0]),
    "scatter with empty updates": lambda x: lax.scatter(
        x, jnp.zeros((0, 1), int), x[:0], lax.ScatterDimensionNumbers((), (0,), (0,))
    ),
    "2,500,000,000 elements per seed": lambda x: jnp.full((50_000, 50_000), x[0]),
}


@pytest.mark.parametrize("cause", UNSUPPORTED)
def test_unsupported_function_is_rejected_while_tracing(cause):
    with pytest.raises(InputError, match=cause):
        jax.eval_shape(fuse(UNSUPPORTED[cause], 90), jnp.ones(20))
