"""Reject a callback that changes a variable which a Python environment reads.

Other processes hold copies of such a variable, so their seeds would train on another task.

The search starts at the environment's classes and factory, and reads their bytecode. A global
counts if a reachable function loads it. An attribute counts if any reachable function loads an
attribute of that name, from any object.
"""

import argparse
import contextlib
import dis
import functools
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium

from purejaxdqn.algorithms.metrics import Metrics
from purejaxdqn.envs.lifecycle import Lifecycle
from purejaxdqn.errors import InputError
from purejaxdqn.runtime.module_state import get_package, is_plain_data, is_user_module
from purejaxdqn.runtime.module_variables import capture_cached_result, unwrap_method
from purejaxdqn.runtime.value_digests import Digest, compute_digest

# The methods that purejaxdqn or the interpreter calls, although no reachable function names them.
ENTRY_POINTS = frozenset(
    {"reset", "step", "action_masks", "__init__", "__post_init__", "__call__", "__getattr__"}
    | {"__getitem__", "__contains__", "__len__", "__iter__", "__next__", "__bool__", "__float__"}
)
# User-defined code that loads one of these may read any attribute.
REFLECTIVE_NAMES = frozenset({"getattr", "vars", "__dict__", "asdict", "astuple"})
ATTRIBUTE_OPERATIONS = ("LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM")
DEFINITION_TYPES = (type, types.FunctionType, types.ModuleType, functools.partial)
NAMESPACE_TYPES = (gymnasium.Env, types.SimpleNamespace, argparse.Namespace)
CONTAINER_TYPES = (dict, list, tuple, set)
MAX_INSTANCES = 2_000  # whose attributes are searched
MAX_DEPTH = 64  # of a chain of references


def guard_env_variables[T](
    function: Callable[[Metrics], T], parameter_name: str, lifecycle: Lifecycle
) -> Callable[[Metrics], T]:
    """Wrap `function` so that it raises `InputError` if it changes a variable of the environment.

    No instance may step in this process during a call: its changes would count as `function`'s.

    Args:
        function: the user's function.
        parameter_name: the parameter of `run` that received `function`.
        lifecycle: of the environment.
    """

    def call_and_compare(metrics: Metrics) -> T:
        snapshot = VariableSnapshot(lifecycle)
        result = function(metrics)
        if (variable := snapshot.find_changed_variable()) is not None:
            raise InputError(
                f"`{parameter_name}` changed {variable} at step {metrics.step:,}. The environment "
                "reads it, but its instances in other processes would keep the old value; to "
                "change an environment during training, call the `step` of `make_trainer` in a loop"
            )
        return result

    return call_and_compare


class _Scope(NamedTuple):
    """The variables of one owner, such as an object, a class or a function."""

    template: str  # describes a variable, given its name
    read: Callable[[], Mapping[Any, Any]]
    uses_attribute_names: bool = False  # whether only the attributes that code loads count
    allows_reflection: bool = False  # whether all of them count, after one of `REFLECTIVE_NAMES`
    may_grow: bool = False  # an import adds attributes to a module


class _CodeNames(NamedTuple):
    """The names that a code object, and the code nested in it, loads."""

    globals: frozenset[str]
    attributes: frozenset[str]  # with the string constants, which may be arguments of `getattr`
    imports: frozenset[str]


class VariableSnapshot:
    """The digests of the variables that the environment of `lifecycle` can read."""

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._env_modules = set(lifecycle.modules)
        self._env_packages = set(map(get_package, self._env_modules)) - {"gymnasium"}
        self._attribute_names, self._uses_reflection = set(ENTRY_POINTS), False
        self._visited: dict[int, Any] = {}  # it keeps the objects alive, so no `id` is reused
        self._instance_count = 0
        self._scopes: list[tuple[_Scope, dict[Any, Digest]]] = []

        sources = {"env": lifecycle.source, "eval_env": lifecycle.eval_source}
        self._add_scope(_Scope("the object passed as `{}`", lambda: sources))
        self._add_scope(_Scope("os.environ['{}']", lambda: os.environ, uses_attribute_names=True))
        self._visit_all(lifecycle.classes)
        for _ in range(MAX_DEPTH):
            if not self._digest_new_variables():
                break
        else:  # the deepest scopes are incomplete
            self._scopes = [(x._replace(may_grow=True), digests) for x, digests in self._scopes]

    def find_changed_variable(self) -> str | None:
        """Return a description of a variable that has changed since the constructor, or None."""
        for scope, digests in self._scopes:
            values = self._read_variables(scope)
            for name in [*digests] if scope.may_grow else [*(digests | values)]:
                if name not in values or digests.get(name) != self._digest(values[name])[0]:
                    return scope.template.format(name)
        return None

    def _digest_new_variables(self) -> bool:
        """Digest the variables that have become reachable, and return whether there were any."""
        new_variables = [
            (digests, name, value)
            for scope, digests in self._scopes
            for name, value in self._read_variables(scope).items()
            if name not in digests
        ]
        for digests, name, value in new_variables:
            digests[name], references = self._digest(value)
            self._visit_all(references)
        return bool(new_variables)

    def _read_variables(self, scope: _Scope) -> dict[Any, Any]:
        values = dict(scope.read())
        if not scope.uses_attribute_names:
            return values
        reads_all = scope.allows_reflection and self._uses_reflection
        return {
            name: value
            for name, value in values.items()
            if name in self._attribute_names or (reads_all and not name.startswith("__"))
        }

    def _digest(self, value: Any) -> tuple[Digest, list[Any]]:
        value = capture_cached_result(unwrap_method(value))
        if isinstance(value, functools.cached_property):
            value = value.func
        return compute_digest(value, self._is_reference)

    def _is_reference(self, value: Any) -> bool:
        """Return whether `_visit` handles the contents of `value`, which is then not pickled."""
        if isinstance(value, DEFINITION_TYPES):
            return True
        if isinstance(value, CONTAINER_TYPES) or not hasattr(value, "__dict__"):
            return False
        is_namespace = isinstance(value, NAMESPACE_TYPES) or "__wrapped__" in vars(value)
        return is_namespace or self._is_env_code(type(value).__module__)

    def _is_env_code(self, module_name: str) -> bool:
        is_in_env = (
            module_name in self._env_modules or get_package(module_name) in self._env_packages
        )
        return is_in_env or module_name not in sys.modules or is_user_module(module_name)

    def _add_scope(self, scope: _Scope) -> None:
        self._scopes.append((scope, {}))

    def _add_attributes(self, owner: Any, owner_name: str, may_grow: bool = False) -> None:
        self._add_scope(_Scope(f"{owner_name}.{{}}", lambda: vars(owner), True, True, may_grow))

    def _visit_all(self, values: Iterable[Any]) -> None:
        for value in values:
            if id(value) not in self._visited and self._is_reference(value):
                self._visited[id(value)] = value
                self._visit(value)

    def _visit(self, value: Any) -> None:
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.ModuleType):
            self._visit_module(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, functools.partial):
            template = "the argument {} of a functools.partial"
            self._add_scope(_Scope(template, lambda: dict(enumerate(value.args)) | value.keywords))
            self._add_scope(_Scope("a functools.partial's {}", lambda: {"func": value.func}))
        elif "__wrapped__" in vars(value) and not self._is_env_code(type(value).__module__):
            self._visit_all([value.__wrapped__])  # of a decorator, such as `functools.cache`
        elif self._instance_count < MAX_INSTANCES:
            self._instance_count += 1
            self._add_attributes(value, type(value).__name__)
            self._visit_all([type(value)])

    def _visit_class(self, cls: type) -> None:
        if not self._is_env_code(str(cls.__module__)):
            return
        for base in cls.__mro__:  # a library's base class may call the user's methods
            if base is cls or self._is_env_code(base.__module__):
                continue
            for member in map(unwrap_method, list(vars(base).values())):
                if isinstance(member, types.FunctionType):
                    self._attribute_names |= _list_names(member.__code__).attributes
        self._add_attributes(cls, cls.__name__)
        self._visit_all(cls.__mro__)

    def _visit_module(self, module: types.ModuleType) -> None:
        def read_settings() -> dict[str, Any]:
            """Return what a user may assign in a library, which also holds caches and handles."""
            variables = vars(module)
            return {
                name: value
                for name in variables.keys() & self._attribute_names
                if isinstance(value := variables[name], types.ModuleType)
                or (not name.startswith("_") and is_plain_data(value))
            }

        if self._is_env_code(module.__name__):
            self._add_attributes(module, module.__name__, may_grow=True)
        elif get_package(module.__name__) not in sys.stdlib_module_names:
            self._add_scope(_Scope(f"{module.__name__}.{{}}", read_settings, may_grow=True))

    def _visit_function(self, function: types.FunctionType) -> None:
        if "__wrapped__" in vars(function):
            self._visit_all([vars(function)["__wrapped__"]])
        variables, name = function.__globals__, function.__qualname__
        module_name = variables.get("__name__", "")
        if not self._is_env_code(module_name):
            return
        names = _list_names(function.__code__)
        self._attribute_names |= names.attributes
        if is_user_module(module_name):
            self._uses_reflection |= bool(REFLECTIVE_NAMES & (names.globals | names.attributes))

        def read_globals() -> dict[str, Any]:
            values = {key: variables[key] for key in names.globals & variables.keys()}
            return {key: value for key, value in values.items() if value is not os.environ}

        def read_defaults() -> dict[str, Any]:
            return {"default arguments": (function.__defaults__, function.__kwdefaults__)}

        self._add_scope(_Scope(f"{module_name}.{{}}", read_globals))
        self._add_scope(_Scope(f"the {{}} of {name}", read_defaults))
        read_closure = functools.partial(_read_closure, function)
        self._add_scope(_Scope(f"{{}} in the closure of {name}", read_closure))
        self._add_attributes(function, name)
        for prefix in ("", f"{variables.get('__package__')}."):  # absolute, then relative
            imports = [f"{prefix}{imported}".rstrip(".") for imported in names.imports]
            self._visit_all(
                filter(None, map(sys.modules.get, [*imports, *map(get_package, imports)]))
            )


def _read_closure(function: types.FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the cell is empty
            values[name] = cell.cell_contents
    return values


@functools.lru_cache(maxsize=4096)
def _list_names(code: types.CodeType) -> _CodeNames:
    instructions = list(_iterate_instructions(code))

    def select_arguments(*operations: str) -> frozenset[str]:
        arguments = (x.argval for x in instructions if x.opname in operations)
        return frozenset(argument for argument in arguments if isinstance(argument, str))

    return _CodeNames(
        globals=select_arguments("LOAD_GLOBAL", "LOAD_NAME"),
        attributes=select_arguments(*ATTRIBUTE_OPERATIONS, "LOAD_CONST"),
        imports=select_arguments("IMPORT_NAME"),
    )


def _iterate_instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_instructions(constant)
