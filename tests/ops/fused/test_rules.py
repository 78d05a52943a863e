"""Each translation rule against JAX's own primitive."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.random import threefry_prng_impl
from kernel_checks import assert_matches_xla, fuse_for_this_machine, needs_triton, run_checked

from purejaxdqn.ops.fused.jaxprs import RULES
from purejaxdqn.ops.fused.translate import list_equations

pytestmark = needs_triton

HIGHEST = lax.Precision.HIGHEST
# Unrolled; one padded tile; a matrix in registers; a lazy matrix; several tiles.
SHAPES = [(3, 2), (5, 21), (13, 20), (40, 70), (150, 131)]
SPECIAL_FLOATS = np.float32([0, -0.0, 1, -1, 0.5, -1.5, 2.5, 3e9, -3e9, np.inf, -np.inf, np.nan])


def make_floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def make_integers(*shape, low=-9, high=9, dtype=np.int32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def make_pairs(values):
    return tuple(x.ravel() for x in np.meshgrid(values, values))


def make_special_integers(dtype):
    limits = np.iinfo(dtype)
    return np.array([0, 1, 2, 7, -1, -7, 31, 32, 100, limits.min + 1, limits.max]).astype(dtype)


def apply_all(*functions):
    return lambda *arguments: [function(*arguments) for function in functions]


COMPARISONS = (lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge)
BITWISE = (lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lambda x, _: ~x)
SHIFTS = (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)
ARITHMETIC = (lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min)
INTEGER_DTYPES = (np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32)
MATH_FUNCTIONS = (
    *(lax.sin, lax.cos, lax.tan, lax.asin, lax.acos, lax.atan, lax.sinh, lax.cosh, lax.tanh),
    *(lax.exp, lax.exp2, lax.expm1, lax.log, lax.log1p, lax.cbrt, lax.erf, lax.erfc, lax.erf_inv),
    *(lax.sqrt, lax.rsqrt, lax.logistic, lax.log2, lax.one_minus_square),
    *(lax.asinh, lambda x: lax.acosh(x + 2), lax.atanh),
)


def convert_to_all_dtypes(x):
    return [x.astype(dtype) for dtype in (bool, np.float32, *INTEGER_DTYPES)]


def rearrange(x):
    rows, columns = x.shape
    return [
        *(x.T, x.reshape(columns, rows), x.ravel(), x[None, :, None].squeeze(0), x[::-1, ::-1]),
        *(x[1:, ::2], x[2], x[:, 1], lax.reshape(x, (x.size,), (1, 0)), jnp.tile(x, (1, 2))),
        *(jnp.concatenate([x, 2 * x[:1], x], 0), jnp.concatenate([x[:, :1], -x], 1)),
        *(jnp.stack([x, x + 1], 1), *jnp.split(x, [1], 1), *jnp.unstack(x[:3])),
        lax.pad(x, np.float32(7), [(2, -1, 1), (-1, 3, 0)]),
        jnp.broadcast_to(x[:, :1], (2, rows, 11)),
        x + lax.broadcasted_iota(np.float32, x.shape, 1) * x[:1],
    ]


def reduce_all_ways(x):
    x = x + 0.5  # so that a padded element is not an identity by chance
    reductions = (jnp.sum, jnp.max, jnp.min, lambda x, axis: jnp.any(x > 2, axis))
    reductions += (
        lambda x, axis: jnp.all(x > -2, axis),
        lambda x, axis: jnp.max(-jnp.abs(x), axis),
    )
    return [
        *(reduce(x, axis) for reduce in reductions for axis in (0, 1, None)),
        *(reduce(jnp.round(x), axis) for reduce in (jnp.argmax, jnp.argmin) for axis in (0, 1)),
        (x * 40).astype(np.int32).min(1),
        lax.reduce_sum((x > 0).astype(np.uint8), (0,)),
        x[:3].prod(0),
        lax.cumsum(x[:2], 1),
        lax.cumsum(x[:, :2], 0, reverse=True),
    ]


def index_dynamically(x, start, indices):
    rows = jnp.arange(len(x))
    return [
        lax.dynamic_slice(x, (start, start), (2, 1)),
        lax.dynamic_slice(x * 2, (start * 1000, -start * 1000), (2, 2)),
        lax.dynamic_update_slice(x, x[:2, :1] + 1, (start, start * 1000)),
        *(x.at[indices].get(mode=mode) for mode in ("fill", "clip")),
        (x + 1).at[:, indices].get(mode="fill", fill_value=3),
        x.at[indices.astype(np.uint32), 1].get(mode="clip"),
        x[rows, rows % x.shape[1]],
        jnp.take_along_axis(x, (rows % 2)[:, None], 1),
        jax.vmap(lambda row, index: lax.dynamic_slice(row, (index,), (2,)))(x, rows),
    ]


def scatter_all_ways(x, start, indices):
    rows, updates = jnp.arange(len(x)), x[: len(indices)] * 3
    return [
        x.at[jnp.array([2, len(x), 0])].set(updates),
        (x * 2).at[start, 1].set(5.0),
        x.at[start * 1000].set(x[0], mode="clip"),
        x.at[:, start].set(x[:, 0]),
        jax.vmap(lambda row, index: row.at[index].set(9.0))(x, rows),
        jax.vmap(lambda row, index: row.at[index].add(9.0))(x, rows),
        *(getattr(x.at[indices], name)(updates) for name in ("add", "max", "min")),
        x[:20, :9].at[rows[:20] // 2, rows[:20] % 2].add(x[:20, 0]),
    ]


def sample_randomly(keys, seed):
    def sample(key):
        key, other = jax.random.split(jax.random.fold_in(key, seed))
        return [
            other,
            jax.random.bits(key, (2, 3), np.uint8),
            jax.random.normal(key, (11,)),
            jax.random.randint(other, (), 0, 7),
            jax.random.categorical(key, jnp.arange(3.0)),
            jax.random.choice(key, 4, (9,), p=jnp.array([0.1, 0.2, 0.3, 0.4])),
            jax.random.truncated_normal(jax.random.clone(key), -1, 2),
        ]

    words = jax.random.key_data(keys)
    return [
        sample(keys[1]),
        jax.vmap(lambda key: jax.random.uniform(jax.random.split(key)[1], (2,)))(keys),
        jax.random.wrap_key_data(words[::-1]),
        jax.random.key(seed),
        threefry_prng_impl.random_bits(words[0], 32, (2, 9)),
    ]


def call_functions(x):
    @jax.custom_vjp
    def double(x):
        return 2 * x

    double.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))
    return [
        *(jax.jit(jnp.sin)(x), jax.nn.relu(x), double(x), jax.checkpoint(jnp.cos)(x)),
        *(lax.stop_gradient(x), lax.optimization_barrier(x), jnp.copy(x), checkpoint_name(x, "x")),
        jax.reshard(x, jax.NamedSharding(jax.make_mesh((1,), ("seeds",)), jax.P())),
        lax.platform_dependent(x, tpu=jnp.sin, default=jnp.cos),
        jax.grad(lambda x: (x * jnp.sin(x)).sum())(x),
    ]


def scan_all_ways(x):
    def step(carry, row):
        matrix, count = carry
        return (0.5 * matrix + row, count + 1), (matrix[0] * row, count)

    return [
        lax.scan(step, (x, 0), x[:length], reverse=reverse)
        for length, reverse in ((3, False), (3, True), (1, False))
    ]


def loop_while(x, count):
    def halve_until_small(value):
        return lax.while_loop(lambda value: jnp.abs(value) > 0.3, lambda value: value / 2, value)

    return [
        *(lax.fori_loop(0, n, lambda i, y: y * 0.5 + i + x, x) for n in (count, count - 3)),
        jax.vmap(halve_until_small)(x[0]),
    ]


def branch_all_ways(x, index):
    return [
        lax.cond(index > 0, lambda x: x * 2, lambda x: x, x),
        lax.cond(index > 0, lambda x, y: x, lambda x, y: y, x, -x),
        lax.switch(index, [jnp.sin, jnp.cos, lambda x: x - x.mean()], x),
        lax.switch(index, [lambda x: x, lambda x: x[::-1], lambda x: x + 1], x),
    ]


def make_dot(dimension_numbers):
    return functools.partial(
        lax.dot_general, dimension_numbers=dimension_numbers, precision=HIGHEST
    )


CASES = {
    "float-comparisons": (apply_all(*COMPARISONS), *make_pairs(SPECIAL_FLOATS)),
    "special-floats": (
        apply_all(*ARITHMETIC, lambda x, y: lax.clamp(x, y, np.float32(1))),
        *make_pairs(np.delete(SPECIAL_FLOATS, [7, 8])),
    ),
    "rounding": (
        apply_all(
            *(lax.abs, lax.neg, lax.sign, lax.floor, lax.ceil, lax.round, jnp.round, lax.is_finite)
        ),
        np.delete(SPECIAL_FLOATS, [7, 8]),
    ),
    "math": (apply_all(*MATH_FUNCTIONS), np.linspace(-0.95, 0.95, 20, dtype=np.float32)),
    "powers": (
        lambda x, y, n: [
            *(lax.integer_pow(x, exponent) for exponent in (-3, 0, 1, 2, 5)),
            *(
                lax.square(x),
                x**y,
                jnp.abs(x) ** x,
                lax.pow(x, n),
                lax.atan2(x, y),
                x / 3,
                x / y[0],
            ),
        ],
        np.linspace(-2, 2, 12, dtype=np.float32),
        np.arange(-5, 7, dtype=np.float32),
        np.arange(-5, 7, dtype=np.int32),
    ),
    "matrix-division": (lambda x, y: x / y, make_floats(20, 30), np.float32(0.3)),
    "booleans": (
        apply_all(*BITWISE, *COMPARISONS, lax.max, lax.min, lambda x, _: convert_to_all_dtypes(x)),
        *make_pairs([False, True]),
    ),
    "scalar-comparison-with-tensor": (
        lambda x: [(x > 0) & (x[0] > 0), (x > 0) ^ x[1].astype(bool)],
        make_floats(20),
    ),
    "loaded-scalar-as-mask": (
        lambda x, flag: lax.fori_loop(0, 2, lambda _, x: jnp.where(flag, 2 * x, x), x),
        make_floats(64, 64),
        np.True_,
    ),
    "total-order": (
        lambda x, y: [
            *(primitive.bind(x, y) for primitive in (lax.le_to_p, lax.lt_to_p)),
            jnp.searchsorted(jnp.arange(-1, 3), x.astype(int)),
        ],
        *make_pairs(SPECIAL_FLOATS),
    ),
    "empty-arrays": (
        lambda x, empty: [
            *(jnp.roll(x, 0), jnp.roll(x, len(x)), x.at[:].set(-x), x.at[:].add(x[::-1])),
            *(lax.concatenate([empty, x[:2], 2 * empty, x, x[:0]], 0), jnp.sin(empty)),
        ],
        make_floats(20),
        make_floats(0),
    ),
    "float-conversions": (convert_to_all_dtypes, SPECIAL_FLOATS),
    "bitcast": (lambda x: [x.view(np.uint32), x.view(np.int32).view(np.float32)], SPECIAL_FLOATS),
    "select": (
        lambda x, n: [jnp.where(x > 0, x, 2), lax.select_n(n, x, -x, 2 * x)],
        make_floats(5, 21),
        make_integers(5, 21, low=0, high=3),
    ),
    "constants": (
        lambda x: [x + make_floats(3, 2), x[0, 0] * make_floats(30), 1 / (x * np.float32(-0.0))],
        make_floats(3, 2),
    ),
    "nan-reductions": (
        apply_all(*(functools.partial(f, axis=1) for f in (jnp.max, jnp.min, jnp.argmax))),
        np.stack([SPECIAL_FLOATS, np.roll(SPECIAL_FLOATS, 4), np.full(12, -np.inf, np.float32)]),
    ),
    "arg-reductions": (
        lambda x, n: [
            reduce(y, axis)
            for y in (x, n, n.astype(np.int8), n.astype(np.uint32), n > 0)
            for reduce in (jnp.argmax, jnp.argmin)
            for axis in (0, 1)
        ],
        np.stack([np.roll(SPECIAL_FLOATS, shift) for shift in (0, -1, 2)]),
        make_integers(3, 12),
    ),
    "three-tiled-dimensions": (
        lambda x: [x.sum(1), x.transpose(2, 0, 1).reshape(33, 30), x.max((0, 2))],
        make_floats(9, 10, 11),
    ),
    "many-short-dimensions": (lambda x: [x.sum((1, 3)), jnp.tanh(x).T], make_floats(3, 4, 5, 6)),
    "long-vector": (lambda x: [x.sum(), x[::-1] * x, x.argmax()], make_floats(20_000)),
    "random": (sample_randomly, jax.random.split(jax.random.key(1), 12), np.int32(5)),
    "keys-in-memory": (
        lambda keys: lax.scan(lambda keys, _: (keys[::-1], keys[:3]), keys, length=3),
        jax.random.split(jax.random.key(1), 1100),
    ),
    "calls": (call_functions, make_floats(5, 21)),
    "batched-matmul": (
        make_dot((((1,), (2,)), ((0,), (1,)))),
        make_floats(3, 20, 12),
        make_floats(10, 3, 20),
    ),
    "two-contracted-dimensions": (
        make_dot((((2, 0), (0, 1)), ((), ()))),
        make_floats(3, 20, 7),
        make_floats(7, 3, 17),
    ),
    "boolean-matmul": (jnp.matmul, make_floats(12, 6) > 0, make_floats(6, 9) > 0),
    "integer-matmul": (jnp.matmul, make_integers(12, 20), make_integers(20, 9)),
}
for dtype in INTEGER_DTYPES:
    CASES[f"integers-{dtype.__name__}"] = (
        apply_all(
            *(*ARITHMETIC, *COMPARISONS, *BITWISE, *SHIFTS),
            lambda x, _: [lax.neg(x), lax.sign(x), jnp.abs(x), x // 3, x % 3, x >> 2, x << 3],
            lambda x, _: convert_to_all_dtypes(x),
        ),
        *make_pairs(make_special_integers(dtype)),
    )
for m, k, n in [(1, 50, 30), (40, 3, 70), (2, 2, 2), (9, 9, 9), (20, 100, 33), (300, 70, 130)]:
    matmul = functools.partial(jnp.matmul, precision=HIGHEST)
    CASES[f"matmul-{m}x{k}x{n}"] = (matmul, make_floats(m, k) + 1, make_floats(k, n, seed=1))
for shape in SHAPES:
    x, size = make_floats(*shape), "x".join(map(str, shape))
    start, indices = np.int32(1), np.int32([1, 1000, 1])
    CASES[f"rearrange-{size}"] = (rearrange, x)
    CASES[f"reduce-{size}"] = (reduce_all_ways, x)
    CASES[f"gather-{size}"] = (index_dynamically, x, start, np.int32([2, -1, 1000, 0, -1000] * 2))
    CASES[f"scatter-{size}"] = (scatter_all_ways, x, start, indices)
    CASES[f"scan-{size}"] = (scan_all_ways, x)
    CASES[f"while-{size}"] = (loop_while, x, np.int32(3))
    for index in (0, 1, 5):
        CASES[f"cond-{size}-{index}"] = (branch_all_ways, x, np.int32(index))


@pytest.mark.parametrize("name", CASES)
def test_rule_matches_xla(name):
    assert_matches_xla(*CASES[name])


def test_every_rule_has_a_case():
    traced = (jax.make_jaxpr(function)(*arguments) for function, *arguments in CASES.values())
    covered = {equation.primitive.name for x in traced for equation in list_equations(x)}
    assert RULES.keys() - covered == set()


def test_float32_matmul_keeps_21_bits():
    a, b = make_floats(32, 64), make_floats(64, 32)
    multiply_fused = fuse_for_this_machine(functools.partial(jnp.matmul, precision=HIGHEST))
    error = run_checked(multiply_fused, a, b) - np.float64(a) @ np.float64(b)
    assert (np.abs(error) <= 2**-21 * (np.abs(a) @ np.abs(b))).all()
