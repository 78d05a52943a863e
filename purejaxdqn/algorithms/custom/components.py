"""The components that a user passes as objects, and the names under which a run stores them."""

import functools
import os
from typing import Any, NamedTuple

from purejaxdqn.algorithms.custom.checks import derive_network_name
from purejaxdqn.config.declarations import ENV_SETTINGS
from purejaxdqn.config.env_params import to_plain
from purejaxdqn.config.formatting import escape_unprintable
from purejaxdqn.config.settings import Config
from purejaxdqn.datasets.minari_source import is_minari_dataset
from purejaxdqn.datasets.sources import open_columns
from purejaxdqn.datasets.spaces import DESCRIPTION_KEYS, infer_description
from purejaxdqn.envs.factory import import_env
from purejaxdqn.envs.naming import derive_env_name
from purejaxdqn.envs.registry import (
    CUSTOM_PREFIX,
    StoredEnvId,
    is_custom,
    is_import_path,
    resolve_env_id,
)
from purejaxdqn.errors import InputError

BUILT_IN_LAYER_SETTINGS = ("dueling", "noisy", "layer_norm")
DECAY_SETTINGS = ("lr_end", "lr_decay_steps")


class CustomComponents(NamedTuple):
    """Python objects that replace the settings of the same names. None selects the setting.

    `env` and `eval_env` may also be import paths, "module:Name". A path is imported only from these
    fields, so a `Config` that was read from a run directory never imports anything.
    """

    env: Any = None
    network: Any = None
    optimizer: Any = None
    loss: Any = None
    eval_env: Any = None
    dataset: Any = None  # as for `load_dataset`; its fingerprint identifies it, and not its name

    @property
    def has_fixed_learning_rate(self) -> bool:
        """Whether `optimizer` is a `GradientTransformation`, and not a function that makes one."""
        return hasattr(self.optimizer, "update")

    def allow_import(self, config: Config) -> CustomComponents:
        """Return a copy with the environments of `config` that are import paths from the user."""
        paths = {}
        for setting in ENV_SETTINGS:
            name = getattr(config, setting)
            is_allowed = is_import_path(name) and not isinstance(name, StoredEnvId)
            if is_allowed and getattr(self, setting) is None:
                paths[setting] = name
        return self._replace(**paths)

    def match_stored(self, stored: Config, *, compare_params: bool) -> CustomComponents:
        """Check that these components are those of a stored run, by their names.

        Args:
            stored: the run's settings.
            compare_params: whether an environment must also have the run's parameters.

        Returns:
            The components to build the run with. An `env` that is a registered id becomes None.

        Raises:
            InputError: if a name differs from the stored one.
        """
        if not stored.has_env and self.env is not None and self.env != stored.env:
            raise InputError(
                "`env` contradicts the run, which was trained without one; to score it on an "
                "environment, call evaluate with `eval_env`"
            )
        components = self._replace(
            env=_resolve_stored_env("env", self.env, stored.env) if stored.has_env else None,
            eval_env=_resolve_stored_env("eval_env", self.eval_env, stored.eval_env),
        )
        for setting, component in components._asdict().items():
            if component is None or setting == "dataset":
                continue
            expected = _strip_prefix(getattr(stored, setting))
            actual = _derive_name(setting, component, expected)
            if not compare_params:
                expected, actual = expected.partition("#")[0], actual.partition("#")[0]
            if actual != expected:
                raise InputError(
                    f"{setting}={actual} contradicts the run, whose {setting} is {expected}"
                )
        return components

    def record_names(self, config: Config) -> Config:
        """Return `config` with the names of these components, as a run stores it.

        Raises:
            InputError: if `config` names a custom component that is None here.
        """
        overrides: dict[str, Any] = {}
        for setting, component in self._asdict().items():
            current = getattr(config, setting)
            if setting == "dataset":
                overrides |= (
                    {} if current or component is None else {setting: get_dataset_name(component)}
                )
            elif component is None:
                _check_is_built_in(setting, current)
            elif isinstance(component, str):
                is_same = _derive_name(setting, component) == _strip_prefix(current)
                overrides[setting] = current if is_same else component
            elif _is_name_of(current, setting, component):
                overrides[setting] = current
            else:
                overrides[setting] = CUSTOM_PREFIX + _derive_name(setting, component)
        # A custom component overrides those of a preset's settings that it cannot follow.
        if self.has_fixed_learning_rate and all(map(config.is_derived, DECAY_SETTINGS)):
            overrides |= dict.fromkeys(DECAY_SETTINGS, 0)
        if self.network is not None:
            names = (*BUILT_IN_LAYER_SETTINGS, "normalize_obs")
            overrides |= {name: False for name in names if config.is_derived(name)}
        return self.record_spaces(config.replace(**overrides))

    def record_spaces(self, config: Config) -> Config:
        """Return `config` with its dataset's spaces as `env_params`, if it has no environment.

        Raises:
            InputError: if the dataset is needed, and is missing or invalid.
        """
        if config.has_env or config.env_params.keys() >= set(DESCRIPTION_KEYS):
            return config
        with open_columns(self.get_dataset_source(config)) as columns:
            description = infer_description(columns, to_plain(config.env_params), config.drop_obs)
        return config.replace(env_params=description)

    def get_dataset_source(self, config: Config) -> Any:
        """Return `dataset`, or else the path or id in `config`.

        Raises:
            InputError: if there is neither.
        """
        if self.dataset is not None:
            return self.dataset
        if config.dataset is None:
            raise InputError(
                "`offline` needs `dataset`: a .npz file, a Minari id or, in Python, arrays"
            )
        if is_custom(config.dataset):
            raise InputError(
                "this run's dataset was an object, and a run stores no data; pass it again as "
                "dataset= in Python, or its file as `dataset`"
            )
        return config.dataset


NO_CUSTOM_COMPONENTS = CustomComponents()


def get_dataset_name(source: Any) -> Any:
    """Return the value of the setting `dataset` for a path, a Minari id or an object."""
    if isinstance(source, str | os.PathLike):
        return source
    return CUSTOM_PREFIX + (source.id if is_minari_dataset(source) else "arrays")


def _resolve_stored_env(setting: str, env: Any, stored_name: str | None) -> Any:
    """Return the object or import path for `env`, or None if it is the registered `stored_name`."""
    if is_import_path(env):
        return import_env(env) if is_custom(stored_name) else env
    if not isinstance(env, str):
        return env
    if (env_id := resolve_env_id(env)) != stored_name:
        raise InputError(f"`{setting}` {env_id} contradicts the run, which is on {stored_name}")
    return None


def _strip_prefix(name: str | None) -> str:
    """Remove the module of an import path, or `CUSTOM_PREFIX`."""
    return str(name).rpartition(":")[2]


def _is_name_of(name: str | None, setting: str, component: Any) -> bool:
    """Return whether `name` is an import path or a custom name that matches `component`."""
    return ":" in (name or "") and _strip_prefix(name) == _derive_name(setting, component, name)


def _check_is_built_in(setting: str, name: str) -> None:
    if is_import_path(name):
        raise InputError(
            "this run's environment comes from a module, and opening a run imports nothing; "
            f"if you trust it, pass it again: `{setting}` {escape_unprintable(name)}"
        )
    if is_custom(name):
        command_hint = (
            f", or to the command as `{setting}` module:Name" if setting in ENV_SETTINGS else ""
        )
        raise InputError(
            f"this run has a custom {setting}, {_strip_prefix(name)}, and a run stores no code; "
            f"pass it again as {setting}= in Python{command_hint}"
        )


def _derive_name(setting: str, component: Any, stored_name: str | None = None) -> str:
    """Return a name such as "rmsprop". `stored_name` is as for `derive_env_name`."""
    if setting in ENV_SETTINGS:
        is_path = isinstance(component, str)
        return _strip_prefix(component) if is_path else derive_env_name(component, stored_name)
    if setting == "network":
        return derive_network_name(component)
    if setting == "loss" and isinstance(component, functools.partial):
        component = component.func
    return str(getattr(component, "__name__", type(component).__name__))
