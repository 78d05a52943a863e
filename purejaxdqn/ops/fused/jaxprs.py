"""Evaluate a jaxpr on kernel values, by the rule that is registered for each primitive."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from purejaxdqn.ops.fused.builder import Builder
from purejaxdqn.ops.fused.ir import BOOL, FLOAT32, UINT64, UnsupportedError
from purejaxdqn.ops.fused.values import Shape, Value, define_constant

SUPPORTED_DTYPES = (BOOL, FLOAT32, *(np.dtype(kind + size) for kind in "iu" for size in "124"))
KEY_IMPL = "threefry2x32"
# These affect tracing or placement on devices, and never a value.
IGNORED_PARAMS = ("sharding", "out_sharding", "weak_type")


class ArrayType(NamedTuple):
    shape: Shape
    dtype: np.dtype


class Context(NamedTuple):
    """What a rule needs besides its operands and parameters."""

    builder: Builder
    equation: JaxprEqn

    @property
    def result_types(self) -> list[ArrayType]:
        avals: list[Any] = [result.aval for result in self.equation.outvars]
        return [ArrayType(aval.shape, get_storage_dtype(aval.dtype)) for aval in avals]

    @property
    def shape(self) -> Shape:
        return self.result_types[0].shape

    @property
    def dtype(self) -> np.dtype:
        return self.result_types[0].dtype

    def require(self, condition: bool, detail: str) -> None:
        """Raise `UnsupportedError` for this primitive with `detail`, unless `condition` holds."""
        if not condition:
            raise UnsupportedError(f"the primitive {self.equation.primitive.name} with {detail}")


class Rule(NamedTuple):
    """A primitive's translation; see `register_rule`."""

    function: Callable[..., Any]
    used_params: list[str]
    required_params: dict[str, Any]
    ignored_params: tuple[str, ...]
    allows_empty: bool


RULES: dict[str, Rule] = {}


def register_rule[F: Callable[..., Any]](
    *primitives: str, ignored: tuple[str, ...] = (), allows_empty: bool = False, **required: Any
) -> Callable[[F], F]:
    """Register `function(context, *operands, **params)` as the translation of `primitives`.

    An equation is rejected unless each of its parameters is a keyword-only argument of the
    function, has the value that is `required`, or is `ignored`. One that mixes empty and non-empty
    arrays is rejected unless the rule `allows_empty`.
    """

    def register(function: F) -> F:
        used = inspect.getfullargspec(function).kwonlyargs
        rule = Rule(function, used, required, (*ignored, *IGNORED_PARAMS), allows_empty)
        RULES.update(dict.fromkeys(primitives, rule))
        return function

    return register


def evaluate_jaxpr(builder: Builder, jaxpr: Jaxpr, arguments: Sequence[Value]) -> list[Value]:
    """Translate `jaxpr` on `arguments` into `builder`, and return its results."""
    constants = [convert_constant(builder, constant) for constant in jaxpr.consts]
    return evaluate_equations(builder, jaxpr, [*constants, *arguments])


def evaluate_equations(builder: Builder, jaxpr: Jaxpr, inputs: Sequence[Value]) -> list[Value]:
    """Do as `evaluate_jaxpr` does, with `inputs` that start with the jaxpr's constants."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def get_value(atom: Any) -> Value:
        if isinstance(atom, Literal):
            aval: Any = atom.aval
            return convert_constant(builder, np.asarray(atom.val, aval.dtype))
        return values[atom]

    for equation in jaxpr.eqns:
        results = apply_rule(Context(builder, equation), list(map(get_value, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(get_value, jaxpr.outvars))


def apply_rule(context: Context, operands: list[Value]) -> list[Value]:
    """Translate `context.equation` on `operands`, or raise `UnsupportedError`."""
    equation = context.equation
    if (rule := RULES.get(equation.primitive.name)) is None:
        raise UnsupportedError(f"the primitive {equation.primitive.name}")
    for name, value in equation.params.items():
        is_required_value = name in rule.required_params and value == rule.required_params[name]
        if not (is_required_value or name in rule.used_params or name in rule.ignored_params):
            context.require(False, f"{name}={value}")
    types = context.result_types
    if all(0 in shape for shape, _ in types) and not equation.effects:
        return [define_constant(context.builder, np.zeros(x.shape, x.dtype)) for x in types]
    if not rule.allows_empty:
        context.require(all(0 not in x.shape for x in operands), "an empty operand")
        context.require(all(0 not in x.shape for x in types), "an empty result")

    params = {name: equation.params[name] for name in rule.used_params if name in equation.params}
    results = rule.function(context, *operands, **params)
    results = [results] if isinstance(results, Value) else list(results)
    actual_types = [(result.shape, result.dtype) for result in results]
    context.require(actual_types == types, "these operand types")
    return results


def evaluate_function(
    context: Context, function: Callable[..., Any], *operands: Value
) -> list[Value]:
    """Translate the JAX `function` of `operands`, to decompose a primitive into others."""
    types = [jax.ShapeDtypeStruct(x.shape, get_jax_dtype(x.dtype)) for x in operands]
    return evaluate_jaxpr(context.builder, jax.make_jaxpr(function)(*types), operands)


def convert_constant(builder: Builder, constant: Any) -> Value:
    """Return the concrete array `constant` as a value in `builder`."""
    if is_key_dtype(constant.dtype):
        get_storage_dtype(constant.dtype)  # raises for an unsupported implementation
        with jax.core.eval_context():
            words = np.asarray(jax.random.key_data(constant), UINT64)
        return define_constant(builder, np.asarray(words[..., 0] << 32 | words[..., 1]))
    return define_constant(builder, np.asarray(constant, get_storage_dtype(constant.dtype)))


def is_key_dtype(dtype: Any) -> bool:
    """Return whether `dtype` is that of a PRNG key."""
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


@functools.cache
def get_key_dtype() -> Any:
    """Return the dtype of a key of `KEY_IMPL`, the only supported implementation."""
    return jax.eval_shape(lambda: jax.random.key(0, impl=KEY_IMPL)).dtype


def get_storage_dtype(dtype: Any) -> np.dtype:
    """Return the kernel's dtype for JAX's `dtype`, or raise `UnsupportedError`.

    A key's two words are packed into a uint64.
    """
    if is_key_dtype(dtype) and dtype == get_key_dtype():
        return UINT64
    if is_key_dtype(dtype) or dtype not in SUPPORTED_DTYPES:
        raise UnsupportedError(f"the dtype {dtype}")
    return np.dtype(dtype)


def get_jax_dtype(storage_dtype: np.dtype) -> Any:
    """Return JAX's dtype for the kernel's `storage_dtype`."""
    return get_key_dtype() if storage_dtype == UINT64 else storage_dtype
