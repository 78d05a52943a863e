"""Enumerate, read and assign a module's variables: globals, class attributes and closures."""

import contextlib
import dataclasses
import inspect
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

Locator = tuple[Any, ...]  # a module's name, then attribute names and closure indices

FUNCTION_ATTRIBUTES = ("__code__", "__defaults__", "__kwdefaults__", "__dict__")
# Locks are specific to one process, and hold no user data.
PROCESS_LOCAL_TYPES = (type(threading.Lock()), type(threading.RLock()))
MAX_DEPTH = 5  # of nested classes and decorators


@dataclasses.dataclass(frozen=True)
class CachedResult:
    """Replaces a cached function without parameters, whose result the user may have mutated."""

    value: Any

    def __call__(self) -> Any:
        return self.value


def iterate_variables(module_name: str) -> Iterator[tuple[Locator, Any]]:
    """Yield the locator and value of each variable of `module_name`, in depth-first order.

    The traversal enters only the classes and functions that this module defines.
    """

    def visit_members(locator: Locator, owner: Any) -> Iterator[tuple[Locator, Any]]:
        for key, value in _get_members(owner).items():
            is_submodule = value is sys.modules.get(f"{module_name}.{key}", NotImplemented)
            if is_submodule or isinstance(value, PROCESS_LOCAL_TYPES):
                continue
            is_global = len(locator) == 1
            yield (*locator, key), capture_cached_result(value) if is_global else value
            unwrapped = unwrap_method(value)
            is_class = isinstance(unwrapped, type) and isinstance(key, str)  # not a closure cell
            is_definition = is_class or isinstance(unwrapped, types.FunctionType)
            is_defined_here = is_definition and unwrapped.__module__ == module_name
            if is_defined_here and len(locator) < MAX_DEPTH:
                yield from visit_members((*locator, key), unwrapped)

    return visit_members((module_name,), sys.modules[module_name])


def get_variable(locator: Locator) -> Any:
    """Return the value at `locator`."""
    value = sys.modules[locator[0]]
    for key in locator[1:]:
        value = _get_members(unwrap_method(value))[key]
    return value


def set_variable(locator: Locator, value: Any) -> None:
    """Assign `value` at `locator`."""
    owner, key = unwrap_method(get_variable(locator[:-1])), locator[-1]
    if isinstance(key, int):
        owner.__closure__[key].cell_contents = value
    elif isinstance(owner, type):
        type.__setattr__(owner, key, value)  # a metaclass, such as Enum's, may forbid assignment
    else:
        setattr(owner, key, value)


def _get_members(owner: Any) -> dict[Any, Any]:
    """Return the attributes of `owner` by name and, for a function, its closure by index."""
    if not isinstance(owner, types.FunctionType):
        attributes = list(vars(owner).items())
        return {name: value for name, value in attributes if not _is_internal(name, value)}
    members: dict[Any, Any] = {name: getattr(owner, name) for name in FUNCTION_ATTRIBUTES}
    for index, cell in enumerate(owner.__closure__ or ()):
        with contextlib.suppress(ValueError):  # the cell is empty
            members[index] = cell.cell_contents
    return members


def _is_internal(name: str, value: Any) -> bool:
    """Return whether the interpreter manages this attribute, such as `__doc__`."""
    is_special_method = isinstance(value, types.FunctionType) and "annotate" not in name
    return name.startswith("__") and not is_special_method


def unwrap_method(value: Any) -> Any:
    """Return the function of a static method, class method or property, and otherwise `value`."""
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    return value.fget if isinstance(value, property) else value


def capture_cached_result(value: Any) -> Any:
    """Return a `CachedResult` for a filled cache without parameters, and otherwise `value`."""
    has_cached_result = hasattr(type(value), "cache_info") and value.cache_info().currsize > 0
    is_function = has_cached_result and inspect.isfunction(inspect.unwrap(value))
    if is_function and not inspect.signature(value).parameters:
        return CachedResult(value())
    return value
