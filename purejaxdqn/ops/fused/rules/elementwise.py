"""Elementwise primitives, with XLA's results for NaN, overflow and division by zero."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from purejaxdqn.ops.fused.builder import Builder, merge_axes
from purejaxdqn.ops.fused.ir import BOOL, FLOAT32, INT32, Node
from purejaxdqn.ops.fused.jaxprs import Context, evaluate_function, register_rule
from purejaxdqn.ops.fused.values import (
    Indices,
    Value,
    define_value,
    fits_in_registers,
    isolate_layout,
)

OPERATORS = {"add": "+", "add_any": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
# XLA's sum of booleans saturates, and Triton's wraps around.
BOOLEAN_OPERATIONS = {"add": "or", "max": "or", "min": "and"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# Each primitive's function in NVIDIA's libdevice. Most have the same name.
LIBDEVICE_FUNCTIONS = {"erf_inv": "erfinv"} | {
    name: name
    for name in (
        *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
        *("exp", "exp2", "expm1", "log", "log1p", "log2", "pow", "cbrt", "erf", "erfc"),
        *("asinh", "acosh", "atanh", "nextafter"),
    )
}


def map_elements(context: Context, function: Callable[..., Node], *operands: Value) -> Value:
    """Apply `function` to the nodes of `operands`, which broadcast to `context.shape`."""
    if not fits_in_registers(context.builder, context.shape):
        operands = tuple(map(isolate_layout, operands))

    def read_broadcast(x: Value, indices: Indices) -> Node:
        pairs = zip(x.shape, indices, strict=False)  # a scalar has no dimensions
        return x.read(tuple(0 if size == 1 else index for size, index in pairs))

    def read(indices: Indices) -> Node:
        return function(*(read_broadcast(x, indices) for x in operands))

    return define_value(operands, context.shape, context.dtype, read)


def apply_binary(builder: Builder, name: str, x: Node, y: Node) -> Node:
    """Apply the operation `name` to `x` and `y`: max, min or a key of `OPERATORS`."""
    if x.dtype == BOOL:
        name = BOOLEAN_OPERATIONS.get(name, name)
    if name in OPERATORS:
        return builder.apply(f"{{}} {OPERATORS[name]} {{}}", x, y)
    nan_handling = ", tl.PropagateNan.ALL" if x.dtype == FLOAT32 else ""
    return builder.apply(f"tl.{name}imum({{}}, {{}}{nan_handling})", x, y)


def apply_libdevice(builder: Builder, name: str, *nodes: Node) -> Node:
    """Apply libdevice's function `name` to `nodes`, in float32."""
    nodes = tuple(builder.broadcast(builder.cast(x, FLOAT32), merge_axes(nodes)) for x in nodes)
    return builder.apply(f"libdevice.{name}({', '.join(['{}'] * len(nodes))})", *nodes)


@register_rule(*OPERATORS, "max", "min", out_dtype=None)
def translate_binary(context: Context, x: Value, y: Value) -> Value:
    """Translate an arithmetic or bitwise operator, `max` or `min` of `x` and `y`."""
    name = context.equation.primitive.name
    context.require(x.dtype == y.dtype, "operands of two dtypes")
    return map_elements(context, functools.partial(apply_binary, context.builder, name), x, y)


@register_rule(*COMPARISONS)
def translate_comparison(context: Context, x: Value, y: Value) -> Value:
    """Translate a comparison of `x` with `y`."""
    builder, operator = context.builder, COMPARISONS[context.equation.primitive.name]

    def compare(*nodes: Node) -> Node:
        operands = (builder.cast(node, INT32) if node.dtype == BOOL else node for node in nodes)
        return builder.apply(f"{{}} {operator} {{}}", *operands, dtype=BOOL)

    return map_elements(context, compare, x, y)


@register_rule(*LIBDEVICE_FUNCTIONS, accuracy=None)
def translate_math_function(context: Context, *operands: Value) -> Value:
    """Translate a transcendental function of `operands` into a call of libdevice."""
    name = LIBDEVICE_FUNCTIONS[context.equation.primitive.name]
    context.require(context.dtype == FLOAT32, f"the dtype {context.dtype}")
    function = functools.partial(apply_libdevice, context.builder, name)
    return map_elements(context, function, *operands)


@register_rule("abs", "floor", "ceil", "sqrt", "rsqrt", accuracy=None)
def translate_builtin_function(context: Context, x: Value) -> Value:
    """Translate a function of `x` that `triton.language` has under the same name."""
    template = f"tl.{context.equation.primitive.name}({{}})"
    return map_elements(context, functools.partial(context.builder.apply, template), x)


@register_rule("div", "rem")
def translate_division(context: Context, x: Value, y: Value) -> Value:
    """Translate the quotient or the remainder of `x` divided by `y`."""
    builder, is_quotient = context.builder, context.equation.primitive.name == "div"

    def divide_floats(a: Node, b: Node) -> Node:
        if not is_quotient:
            return apply_libdevice(builder, "fmod", a, b)
        if b.constant == 1:
            return a
        if b.constant is not None and 1e-30 < abs(b.constant) < 1e30:  # as XLA does
            return builder.apply("{} * {}", a, builder.make_constant(1 / b.constant, FLOAT32))
        if len(a.axes) > 1 and not b.axes:  # one division for a whole matrix
            return builder.apply("{} * {}", a, builder.apply("1.0 / {}", b))
        return builder.apply("{} / {}", a, b)

    def divide_integers(a: Node, b: Node) -> Node:
        template = "{} // {}" if is_quotient else "{} % {}"
        if b.constant is not None and b.constant > 0:
            return builder.apply(template, a, b)
        zero, one = builder.make_constant(0, a.dtype), builder.make_constant(1, a.dtype)
        all_bits = builder.apply("{} - {}", zero, one)
        is_zero = builder.apply("{} == {}", b, zero, dtype=BOOL)
        result = builder.apply(template, a, builder.select(is_zero, one, b))
        return builder.select(is_zero, all_bits if is_quotient else a, result)

    return map_elements(context, divide_floats if x.dtype == FLOAT32 else divide_integers, x, y)


@register_rule("shift_left", "shift_right_logical", "shift_right_arithmetic")
def translate_shift(context: Context, x: Value, y: Value) -> Value:
    """Translate a shift of `x` by `y` bits. As in XLA, an excessive shift removes all bits."""
    builder, name = context.builder, context.equation.primitive.name
    bit_count = 8 * x.dtype.itemsize
    unsigned, signed = (np.dtype(f"{kind}{x.dtype.itemsize}") for kind in "ui")
    # Triton's right shift is arithmetic for a signed dtype, and logical for an unsigned one.
    dtype = signed if name == "shift_right_arithmetic" else unsigned
    template = "{} << {}" if name == "shift_left" else "{} >> {}"

    def shift_bits(a: Node, b: Node) -> Node:
        a = builder.cast(a, dtype, bitcast=True)
        if b.constant is not None and 0 <= b.constant < bit_count:
            result = builder.apply(template, a, builder.make_constant(b.constant, dtype))
        else:
            max_shift = builder.make_constant(bit_count - 1, unsigned)
            b = builder.cast(b, unsigned, bitcast=True)
            clamped = builder.cast(apply_binary(builder, "min", b, max_shift), dtype, bitcast=True)
            result = builder.apply(template, a, clamped)
            if dtype == unsigned:
                is_valid = builder.apply("{} <= {}", b, max_shift, dtype=BOOL)
                result = builder.select(is_valid, result, builder.make_constant(0, dtype))
        return builder.cast(result, x.dtype, bitcast=True)

    return map_elements(context, shift_bits, x, y)


@register_rule("select_n")
def translate_select(context: Context, which: Value, *cases: Value) -> Value:
    """Translate `lax.select_n(which, *cases)`."""
    builder = context.builder

    def select(index: Node, result: Node, *others: Node) -> Node:
        for position, node in enumerate(others, start=1):
            is_selected = index
            if index.dtype != BOOL:
                is_selected = builder.apply(f"{{}} >= {position}", index, dtype=BOOL)
            result = builder.select(is_selected, node, result)
        return result

    return map_elements(context, select, which, *cases)


@register_rule("convert_element_type")
def translate_conversion(context: Context, x: Value, *, new_dtype: Any) -> Value:
    """Translate the conversion of `x` to `new_dtype`."""
    builder, dtype = context.builder, np.dtype(new_dtype)

    def convert(node: Node) -> Node:
        if dtype == BOOL:
            zero = builder.make_constant(0, node.dtype)
            return builder.apply("{} != {}", node, zero, dtype=BOOL)
        if node.dtype != FLOAT32:
            if node.constant is not None:
                constant = np.asarray(node.constant, node.dtype).astype(dtype)
                return builder.make_constant(constant, dtype)
            return builder.cast(node, dtype)
        # XLA saturates, and converts NaN to 0. Triton leaves both undefined.
        limits = np.iinfo(dtype)
        low, high = (builder.make_constant(x, FLOAT32) for x in (limits.min, limits.max + 1))
        is_number = builder.apply("{0} == {0}", node, dtype=BOOL)
        is_high = builder.apply("{} >= {}", node, high, dtype=BOOL)
        number = builder.select(is_number, node, builder.make_constant(0, FLOAT32))
        in_range = builder.select(is_high, low, apply_binary(builder, "max", number, low))
        maximum = builder.make_constant(limits.max, dtype)
        return builder.select(is_high, maximum, builder.cast(in_range, dtype))

    return x if x.dtype == dtype else map_elements(context, convert, x)


@register_rule("bitcast_convert_type")
def translate_bitcast(context: Context, x: Value, *, new_dtype: Any) -> Value:
    """Translate the reinterpretation of `x` as `new_dtype`, which must have the same size."""
    context.require(np.dtype(new_dtype).itemsize == x.dtype.itemsize, "dtypes of two sizes")
    return map_elements(context, lambda node: context.builder.cast(node, new_dtype, True), x)


@register_rule("round")
def translate_round(context: Context, x: Value, *, rounding_method: lax.RoundingMethod) -> Value:
    """Translate `lax.round(x, rounding_method)`."""
    name = "rint" if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN else "round"
    return map_elements(context, functools.partial(apply_libdevice, context.builder, name), x)


@register_rule("integer_pow")
def translate_integer_power(context: Context, x: Value, *, y: int) -> list[Value]:
    """Translate `x ** y` for a static integer `y`, by repeated squaring."""

    def raise_to_power(base: Array, exponent: int) -> Array:
        if exponent < 0:
            return 1 / raise_to_power(base, -exponent)
        if exponent < 2:
            return base if exponent else jnp.ones_like(base)
        half = raise_to_power(base * base, exponent // 2)
        return half * base if exponent % 2 else half

    return evaluate_function(context, lambda base: raise_to_power(base, y), x)


def compute_sign(x: Array) -> Array:
    """Return `lax.sign(x)`, in primitives that have a rule."""
    one = jnp.ones_like(x)
    return jnp.where(x > 0, one, jnp.where(x < 0, jnp.zeros_like(x) - one, x))


def compute_sort_key(x: Array) -> Array:
    """Map a float `x` to an int32 in IEEE 754's total order. Other dtypes are unchanged."""
    if x.dtype != FLOAT32:
        return x
    bits = lax.bitcast_convert_type(x, INT32)
    return jnp.where(bits < 0, bits ^ np.iinfo(INT32).max, bits)


DECOMPOSITIONS: dict[str, Callable[..., Array]] = {
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
    "le_to": lambda x, y: compute_sort_key(x) <= compute_sort_key(y),
    "lt_to": lambda x, y: compute_sort_key(x) < compute_sort_key(y),
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),
    "neg": lambda x: x * np.array(-1).astype(x.dtype),
    "not": lambda x: x ^ np.array(-1).astype(x.dtype),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "sign": compute_sign,
    "square": lambda x: x * x,
}


@register_rule(*DECOMPOSITIONS, accuracy=None)
def translate_decomposed(context: Context, *operands: Value) -> list[Value]:
    """Translate a primitive of `operands` through its entry in `DECOMPOSITIONS`."""
    return evaluate_function(context, DECOMPOSITIONS[context.equation.primitive.name], *operands)


# A kernel runs on one device, so resharding changes nothing.
@register_rule("reshard", ignored=("dst_sharding", "concrete_mesh"))
@register_rule("name", ignored=("name",))
@register_rule("copy", "stop_gradient", "optimization_barrier", "random_clone")
def translate_identity(context: Context, *operands: Value) -> tuple[Value, ...]:
    """Return `operands`, for a primitive that changes no value."""
    return operands
