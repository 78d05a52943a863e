"""The name under which a run stores a custom environment.

Resuming compares this name with the stored one, so the digests must never change.
"""

import functools
import hashlib
import inspect
import re
from typing import Any

import jax
import numpy as np
from gymnasium.envs.registration import EnvSpec as GymnasiumSpec

from purejaxdqn.envs.gymnasium.loader import InstanceFactory, is_gymnasium_source, list_layers
from purejaxdqn.envs.prng_keys import unwrap_keys
from purejaxdqn.envs.suite_registry import find_suite, list_suite_layers, split_source
from purejaxdqn.errors import EnvError
from purejaxdqn.signatures import get_parameters

MAX_WRAPPERS = 100
MAX_ATTRIBUTE_DEPTH = 8  # of the objects inside a suite's environment, which may form a cycle
# Attributes of a suite's environment that change when it renders, or that are computed lazily.
IGNORED_ATTRIBUTE = re.compile(r".*(viewer|renderer|_spec)")


def derive_env_name(source: Any, stored_name: str | None = None) -> str:
    """Return a name such as "LogWrapper.CartPole#5d41402a": classes, then a digest of parameters.

    Args:
        source: a custom environment, as for `factory.make_env`.
        stored_name: the name in the run that is being resumed, if any. The result lists no more
            wrappers than it does, because release 0.2.0 detected fewer.

    Raises:
        InputError: if `source` is a Gymnasium instance.
        EnvError: if `source` is a function without parameters, and raises.
    """
    if find_suite(source):
        return _derive_suite_name(source)
    if is_gymnasium_source(source):
        return _derive_gymnasium_name(source)
    max_wrappers = MAX_WRAPPERS if stored_name is None else stored_name.count(".")
    return _derive_gymnax_name(source, max_wrappers)


def _derive_gymnax_name(source: Any, max_wrappers: int) -> str:
    env, params = split_source(source)
    if params is None:
        params = getattr(env, "default_params", None)
    layers = [env]
    while len(layers) <= max_wrappers and (inner := _find_inner_env(layers[-1])) is not None:
        layers.append(inner)
    class_names = ".".join(type(layer).__name__ for layer in layers)
    attributes = [dict(getattr(layer, "__dict__", {})) for layer in layers]
    return f"{class_names}#{_compute_digest([params, attributes])}"


def _find_inner_env(wrapper: Any) -> Any:
    """Return the first attribute of `wrapper` that is a gymnax environment, or None."""
    attributes = getattr(wrapper, "__dict__", {}).values()
    return next((value for value in attributes if hasattr(value, "default_params")), None)


def _derive_suite_name(source: Any) -> str:
    env, params = split_source(source)
    class_names = ".".join(type(layer).__name__ for layer in list_suite_layers(env))
    return f"{class_names}#{_compute_digest(_expand_objects([env, params], MAX_ATTRIBUTE_DEPTH))}"


def _expand_objects(value: Any, depth: int) -> Any:
    """Return `value` as a pytree, to `depth` levels, with the name and contents of each object.

    A suite keeps parameters in static fields, in generator objects and in closures.
    """
    if depth == 0 or inspect.ismodule(value) or isinstance(value, np.ndarray | jax.Array):
        return value if depth else None
    if isinstance(value, list | tuple):
        return [_expand_objects(item, depth - 1) for item in value]
    if isinstance(value, dict):
        names = sorted(
            (name for name in value if not IGNORED_ATTRIBUTE.fullmatch(str(name))), key=str
        )
        return [_expand_objects(value[name], depth - 1) for name in names]
    if isinstance(value, functools.partial):
        return _expand_objects([value.func, value.args, value.keywords], depth)
    if inspect.isfunction(value):
        return value.__name__, _expand_objects(inspect.getclosurevars(value).nonlocals, depth)
    if hasattr(value, "__name__"):  # a class, a method or a compiled function
        return value.__name__
    if hasattr(value, "__dict__"):
        return type(value).__name__, _expand_objects(vars(value), depth)
    return value


def _derive_gymnasium_name(source: Any) -> str:
    if isinstance(source, GymnasiumSpec):
        return source.id
    if isinstance(source, type):
        return source.__name__
    # Every lambda has the same name, so a function is named after the environment that it returns.
    try:
        env = InstanceFactory(source, {}).make_instance()
    except EnvError:
        if not get_parameters(source):
            raise
        return getattr(source, "__name__", type(source).__name__)  # it needs `env_params`
    layers = list_layers(env)
    class_names = [type(layer).__name__ for layer in layers]
    arguments = [_get_constructor_arguments(layer) for layer in layers]
    spec_arguments = getattr(getattr(env, "spec", None), "kwargs", None)
    if hasattr(env, "close"):
        env.close()
    return f"{class_names[-1]}#{_compute_digest([class_names, arguments, spec_arguments])}"


def _get_constructor_arguments(layer: Any) -> dict[str, Any]:
    """Return the attributes of `layer` that are named after its constructor's parameters.

    A function is represented by its constants, its defaults and the variables that it captures.
    """
    arguments = {}
    for name in get_parameters(type(layer)).keys() - {"seed"}:
        value = vars(layer).get(name, vars(layer).get(f"_{name}"))
        if inspect.isfunction(value):
            closure = inspect.getclosurevars(value)
            value = value.__code__.co_consts, value.__defaults__, closure.nonlocals, closure.globals
        arguments[name] = value
    return arguments


def _compute_digest(tree: Any) -> str:
    """Hash the numbers, strings and concrete arrays among the leaves of `tree`."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(unwrap_keys(tree)):
        is_data = isinstance(leaf, int | float | str | np.generic | np.ndarray | jax.Array)
        if is_data and not isinstance(leaf, jax.core.Tracer):
            value = leaf.tolist() if hasattr(leaf, "tolist") else leaf
            digest.update(repr(value).encode())
    return digest.hexdigest()[:8]
