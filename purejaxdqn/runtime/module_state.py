"""Give a worker's modules the state that they have in the parent process.

A worker imports every module again, so it would miss the changes that the user's script has made.
After each import, it sends the parent a digest of each variable, and receives those that differ.
"""

import contextlib
import hashlib
import importlib.machinery
import io
import pickle
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import gymnasium
import numpy as np

from purejaxdqn.envs.generators import GENERATOR_TYPES, reseed_generator
from purejaxdqn.runtime.module_variables import (
    Locator,
    get_variable,
    iterate_variables,
    set_variable,
)

# For each module name, the digest of each variable, or None if the variable cannot be pickled.
Digests = dict[str, dict[Locator, bytes | None]]

INSTALLED_DIRECTORIES = tuple(sysconfig.get_path(key) for key in ("stdlib", "purelib", "platlib"))
EXCLUDED_PACKAGES = {"__main__", "purejaxdqn", *sys.stdlib_module_names}
SCALAR_TYPES = (types.NoneType, int, float, complex, str, bytes, np.generic)


class Manifest(NamedTuple):
    """The data that a worker needs before its first import."""

    selected_modules: set[str]  # the modules to synchronise
    env_modules: set[str]  # those that define the environment and its wrappers
    env_specs: dict[str, bytes]  # Gymnasium's registry: each id's pickled `EnvSpec`


class StateExporter:
    """The parent's side of the exchange with one worker."""

    def __init__(self, env_modules: Iterable[str]) -> None:
        self._env_modules = set(env_modules)
        self._env_packages = set(map(get_package, self._env_modules))
        # The objects that the worker already has, by `id`. A pickle refers to them by locator, and
        # does not copy them, so that `is` comparisons give the same result in the worker.
        self._shared_objects: dict[int, tuple[Locator, Any]] = {}
        # If this process is a worker too, its parent selected these, and it may import them later.
        self._inherited_modules = {
            name
            for finder in sys.meta_path
            if isinstance(finder, StateImporter)
            for name in finder.manifest.selected_modules
        }

    def make_manifest(self) -> Manifest:
        """Select the user's modules, the modules they refer to, and the environment's packages."""
        packages = self._env_packages - {"gymnasium"}
        selected = {name for name in list(sys.modules) if get_package(name) in packages}
        selected |= self._env_modules
        for name in filter(is_user_module, list(sys.modules)):
            selected.add(name)
            for value in list(vars(sys.modules[name]).values()):
                if isinstance(value, types.ModuleType):
                    selected.add(value.__name__)
                elif isinstance(value, type | types.FunctionType):
                    selected.add(str(value.__module__))
        selected = {name for name in selected if get_package(name) not in EXCLUDED_PACKAGES}
        specs = {key: _try_pickle(spec) for key, spec in list(gymnasium.registry.items())}
        pickled_specs = {key: spec for key, spec in specs.items() if spec is not None}
        selected &= sys.modules.keys()
        selected |= self._inherited_modules
        return Manifest(selected, self._env_modules, pickled_specs)

    def pickle_differences(self, worker_digests: Digests) -> bytes:
        """Return a pickled dictionary of the variables whose `worker_digests` differ.

        Raises:
            pickle.PicklingError: if a variable in one of the user's modules cannot be copied.
        """
        differences: dict[Locator, Any] = {}
        for name, digests in worker_digests.items():
            if name in self._inherited_modules:
                importlib.import_module(name)  # it returns once the module is synchronised here
            is_user_defined = is_user_module(name)
            for locator, value in iterate_variables(name):
                if any(locator[:end] in differences for end in range(2, len(locator))):
                    continue  # the class or function that contains it is replaced whole
                if not (is_user_defined or self._may_be_set_by_user(locator, value)):
                    continue
                if (digest := _compute_digest(value)) is None:
                    if is_user_defined and (_is_global(locator) or _is_public(locator)):
                        raise pickle.PicklingError(f"{'.'.join(locator)} cannot be pickled")
                elif digest != digests.get(locator):
                    differences[locator] = value
                else:
                    self._share_object(locator, value)
        stream = io.BytesIO()
        pickler = cloudpickle.Pickler(stream)
        pickler.persistent_id = self._find_shared_locator
        pickler.dump(differences)
        for locator, value in differences.items():
            self._share_object(locator, value)
        return stream.getvalue()

    def _find_shared_locator(self, value: Any) -> Locator | None:
        entry = self._shared_objects.get(id(value))
        return None if entry is None else entry[0]

    def _share_object(self, locator: Locator, value: Any) -> None:
        has_identity = not isinstance(value, (*SCALAR_TYPES, tuple))
        if has_identity and (_is_global(locator) or _is_public(locator)):
            self._shared_objects.setdefault(id(value), (locator, value))

    def _may_be_set_by_user(self, locator: Locator, value: Any) -> bool:
        """Filter an installed module's variables, which also include caches and handles."""
        if isinstance(value, type | types.FunctionType) and is_user_module(value.__module__):
            return True
        is_env_package = get_package(locator[0]) in self._env_packages
        return _is_public(locator) and (is_env_package or is_plain_data(value))


class _ThreadImports(threading.local):
    """The imports in progress in one thread. Instances of a slow environment each have a thread."""

    def __init__(self) -> None:
        self.depth = 0  # while it is positive, a module may be partially initialised
        self.unsynchronized: list[str] = []


class StateImporter:
    """The worker's side: an import hook that synchronises each selected module.

    `fetch_differences` must call `StateExporter.pickle_differences` in the parent.
    """

    def __init__(self, manifest: Manifest, fetch_differences: Callable[[Digests], bytes]) -> None:
        self.manifest, self._fetch_differences = manifest, fetch_differences
        self._unimported = manifest.selected_modules - sys.modules.keys()
        # Modules that are already imported are dependencies of purejaxdqn. Of those, synchronise
        # only the ones that define the environment.
        selected_env_modules = manifest.selected_modules & manifest.env_modules
        self._imports = _ThreadImports()
        self._imports.unsynchronized = sorted(selected_env_modules & sys.modules.keys())
        self._env_specs: dict[str, Any] = {}
        self._error: Exception | None = None

    def check_synchronized(self) -> None:
        """Raise the first synchronisation error again, in case the importing code caught it."""
        if self._error is not None:
            raise self._error

    def install(self) -> None:
        """Intercept all later imports in this process, and copy Gymnasium's registry."""
        sys.meta_path.insert(0, self)
        self._synchronize()
        for env_id, pickled in self.manifest.env_specs.items():
            with contextlib.suppress(Exception):  # `gymnasium.make` reports it, if the id is used
                self._env_specs[env_id] = pickle.loads(pickled)
        gymnasium.registry.update(self._env_specs)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        """Return the other finders' spec for `name`, with a loader that synchronises the module.

        This implements `importlib.abc.MetaPathFinder`. It returns None for an unselected module.
        """
        if name not in self._unimported:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self)
        candidates = (finder.find_spec(name, path, target) for finder in finders)
        spec: Any = next(filter(None, candidates), None)
        if spec is not None and (loader := spec.loader) is not None:
            spec.loader = types.SimpleNamespace(
                create_module=loader.create_module,
                exec_module=lambda module: self._execute_module(name, loader, module),
            )
        return spec

    def _execute_module(self, name: str, loader: Any, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = loader
        self._imports.depth += 1
        try:
            loader.exec_module(module)
        finally:
            self._imports.depth -= 1
        self._unimported.discard(name)
        self._imports.unsynchronized.append(name)
        if self._imports.depth == 0:
            self._synchronize()

    def _synchronize(self) -> None:
        self._imports.depth += 1  # unpickling may import more modules, for the next iteration
        try:
            while self._imports.unsynchronized:
                names, self._imports.unsynchronized = self._imports.unsynchronized, []
                self._copy_variables(names)
        except Exception as error:
            self._error = self._error or error
            raise
        finally:
            self._imports.depth -= 1
        gymnasium.registry.update(self._env_specs)  # an import may have registered an id again

    def _copy_variables(self, names: list[str]) -> None:
        digests = {
            name: {locator: _compute_digest(value) for locator, value in iterate_variables(name)}
            for name in names
        }
        unpickler = pickle.Unpickler(io.BytesIO(self._fetch_differences(digests)))
        unpickler.persistent_load = get_variable  # type: ignore[method-assign]
        for locator, value in unpickler.load().items():
            set_variable(locator, value)
        for name in names:
            for _, value in iterate_variables(name):
                # Otherwise every process would sample the same sequence.
                if isinstance(value, GENERATOR_TYPES):
                    reseed_generator(value, np.random.SeedSequence())


def get_package(module_name: str) -> str:
    """Return the top-level package of `module_name`."""
    return module_name.partition(".")[0]


def is_user_module(name: str) -> bool:
    """Return whether the module `name` is the script, or was imported from outside the install."""
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    is_outside_install = isinstance(file, str) and not file.startswith(INSTALLED_DIRECTORIES)
    is_excluded = get_package(name) in EXCLUDED_PACKAGES
    return name == "__main__" or (is_outside_install and not is_excluded)


def _is_global(locator: Locator) -> bool:
    return len(locator) == 2


def _is_public(locator: Locator) -> bool:
    return all(isinstance(key, str) and not key.startswith("_") for key in locator[1:])


def is_plain_data(value: Any, max_depth: int = 4) -> bool:
    """Return whether `value` consists of scalars and arrays, in built-in containers."""
    if type(value) in (dict, list, tuple, set, frozenset):
        items = value.values() if isinstance(value, dict) else value
        return max_depth > 0 and all(is_plain_data(item, max_depth - 1) for item in items)
    return isinstance(value, (*SCALAR_TYPES, np.ndarray))


def _try_pickle(value: Any) -> bytes | None:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception:  # pickling a user's object may raise any exception
        return None


def _compute_digest(value: Any) -> bytes | None:
    pickled = _try_pickle(value)
    return None if pickled is None else hashlib.sha256(pickled).digest()
