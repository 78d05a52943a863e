"""`Config`: the resolved settings of a run. `declarations.py` lists the settings themselves.

This module does not import JAX, so `--help` and input errors need no slow import.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from frozendict import frozendict

from purejaxdqn.config.declarations import (
    DEFAULTS,
    ENV_SETTINGS,
    SETTINGS,
    Settings,
    UnsetEnvId,
    get_offline_defaults,
)
from purejaxdqn.config.env_params import to_json
from purejaxdqn.config.fields import Field, validate_setting
from purejaxdqn.config.resolution import resolve_config
from purejaxdqn.config.save_options import SAVE_OPTIONS, SaveOptions
from purejaxdqn.config.update_schedule import (
    REPLAY_SCHEDULE_SETTINGS,
    UpdateSchedule,
    make_update_schedule,
)
from purejaxdqn.envs.registry import (
    CUSTOM_PREFIX,
    DEFAULT_ENV,
    StoredEnvId,
    get_default_frame_count,
    get_registered_threshold,
    get_value_range,
    is_custom,
)

__all__ = ["SAVE_OPTIONS", "SETTINGS", "Config", "SaveOptions", "drop_derived_settings"]


class Provenance(NamedTuple):
    """The preset of a `Config`, and the values of the settings that the user did not set."""

    preset: str | None = "lesson"
    derived: Mapping[str, Any] = frozendict()

    def is_override(self, name: str, value: Any) -> bool:
        """Return whether `value` sets `name`, rather than being None or the derived value."""
        if isinstance(value, UnsetEnvId):
            return False
        if name not in self.derived:
            return value is not None or DEFAULTS[name] is not None
        if value is self.derived[name]:
            return False
        return validate_setting(SETTINGS[name], value) not in (None, self.derived[name])

    def mark_overridden(self, overrides: Mapping[str, Any]) -> Provenance:
        """Return a copy in which the keys of `overrides` are no longer derived."""
        derived = {name: value for name, value in self.derived.items() if name not in overrides}
        return Provenance(self.preset, derived)


NOTHING_DERIVED = Provenance()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """The settings of a run. `Config()` is textbook double DQN on CartPole.

    Every `*_steps`, `*_every` and `*_starts` counts one agent's environment steps, summed
    over its `num_envs` environments. `make_train` takes a key in place of `seeds` and `seed`.

    Settings that you do not set are derived from those that you do, in copies too: a preset's
    schedules from `total_steps` and `lr`, its values from `env`, and C51's support from `gamma`.
    A `Config` is immutable, and its equality and hash depend only on the settings' values.

    Raises:
        InputError: if a value is invalid, or two settings do not combine.
    """

    # Not a setting. As an `InitVar` it is left out of `==`, `hash`, `repr` and `asdict`, while
    # `dataclasses.replace` still passes the instance's attribute of this name to the copy.
    provenance: dataclasses.InitVar[Provenance] = NOTHING_DERIVED

    def __post_init__(self, provenance: Provenance) -> None:
        overrides = {
            name: value for name, value in vars(self).items() if provenance.is_override(name, value)
        }
        values = vars(resolve_config(provenance.preset, overrides))
        derived = frozendict({name: values[name] for name in SETTINGS if name not in overrides})
        # The dataclass is frozen, so attributes cannot be assigned.
        vars(self).update(values, provenance=Provenance(provenance.preset, derived))

    @staticmethod
    def from_preset(preset: str | None = None, **overrides: Any) -> Config:
        """Create a `Config` from a preset, as the command does.

        Args:
            preset: "lesson", "tuned", "rainbow", "pqn", "bootstrapped", "offline" or "nature".
                The default is "lesson" for DQN on CartPole, and otherwise "tuned".
            **overrides: settings that take precedence over the preset's.

        Returns:
            The preset's settings for `env`, with its schedules scaled to `total_steps` and `lr`.

        Raises:
            InputError: if `preset` or a value is invalid, or two settings do not combine.
        """
        provenance = Provenance(preset, DEFAULTS).mark_overridden(overrides)
        return Config(**overrides, provenance=provenance)

    @staticmethod
    def from_stored(stored: Mapping[str, Any]) -> Config:
        """Create a `Config` from a run's stored settings, without looking up its environment.

        Args:
            stored: values by setting name. The environment need not be installed.

        Returns:
            A `Config` in which every stored value is an override.

        Raises:
            InputError: if a value is invalid, or two settings do not combine.
        """
        config = Config(**mark_env_ids_as_stored({"env": DEFAULT_ENV, **stored}))
        # Release 0.3.0 lacks the setting, and always merged late. The weights' shapes may not tell.
        is_late = config.has_iqn_merge_choice and "iqn_late_merge" not in stored
        return config.replace(iqn_late_merge=True) if is_late else config

    def replace(self, **overrides: Any) -> Config:
        """Return a copy with some settings overridden, and the derived settings derived again.

        Args:
            **overrides: the new values. Unlike with `dataclasses.replace`, a value that equals
                the current one also becomes an override, and so is no longer derived.

        Returns:
            The new `Config`.

        Raises:
            InputError: if a value is invalid, or two settings do not combine.
        """
        provenance = vars(self)["provenance"].mark_overridden(overrides)
        return dataclasses.replace(self, **overrides, provenance=provenance)

    def is_derived(self, setting: str) -> bool:
        """Return whether `setting` comes from the preset or a default, and not from the user."""
        return setting in vars(self)["provenance"].derived

    def can_resume(self, stored: Config) -> bool:
        """Return whether `effective_values` equals that of `stored`, in all but `backend`."""
        return self.effective_values | {"backend": stored.backend} == stored.effective_values

    def as_dict(self) -> dict[str, Any]:
        """Return the value of every setting.

        Returns:
            A new dictionary, keyed by setting name, that JSON preserves and `Config` accepts.
        """
        params = {name: to_json(getattr(self, name)) for name in ("env_params", "eval_env_params")}
        return {name: getattr(self, name) for name in SETTINGS} | params

    @property
    def effective_values(self) -> dict[str, Any]:
        """The value of each setting, with `update_schedule`'s counts for the replay settings.

        PQN ignores those settings, so PQN runs that differ only in them have equal values here.
        That includes runs of release 0.3.0, which stored the rollout's counts under their names.
        """
        schedule = self.update_schedule
        counts = {name: getattr(schedule, name) for name in REPLAY_SCHEDULE_SETTINGS}
        return {name: getattr(self, name) for name in SETTINGS} | counts

    @property
    def algorithm(self) -> str:
        """The algorithm's name, such as "double DQN (3-step, dueling)"."""
        features = [f"{self.n_step}-step"] if self.n_step > 1 else []
        switches = "dueling", "prioritized", "noisy", "recurrent"
        features += [name for name in switches if getattr(self, name)]
        if self.frame_stack != get_default_frame_count(self.env, self.env_params):
            features.append(f"{self.frame_stack}-frame stack")
        if self.ensemble_size > 1:
            features.append(f"ensemble of {self.ensemble_size}")
        if self.head != "scalar":
            features.append(self.head)
        if self.cql_alpha:
            features.append("conservative")
        if self.dataset and not self.offline:
            features.append("prefilled")
        if is_custom(self.loss):
            features.append(self.loss.removeprefix(CUSTOM_PREFIX))

        if self.pqn:
            name = "PQN"
        elif self.loss_switches and not is_custom(self.loss):
            name = f"{self.loss_switches[-1].name} DQN"
        else:
            name = "DQN"
        name = f"offline {name}" if self.offline else name
        return f"{name} ({', '.join(features)})" if features else name

    @property
    def loss_switches(self) -> list[Field]:
        """The fields of the enabled loss switches. The last one selects the loss."""
        return [
            field
            for name, field in SETTINGS.items()
            if "loss" in field.metadata and getattr(self, name)
        ]

    @property
    def update_schedule(self) -> UpdateSchedule:
        """The rounds of updates: those of the replay settings or, with `pqn`, one per rollout."""
        return make_update_schedule(self)


def mark_env_ids_as_stored(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with ids that are not looked up, and import paths that are not imported."""
    names = [name for name in ENV_SETTINGS if isinstance(settings.get(name), str)]
    return settings | {name: StoredEnvId(settings[name]) for name in names}


def drop_derived_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a run's `stored` settings without those that equal their derived defaults.

    A `Config` made from the result derives them again, for example after `gamma` is overridden.

    Raises:
        InputError: if the settings are invalid.
    """
    config = Config.from_stored(stored)
    # Each group is dropped only if all of its settings have their defaults.
    groups: tuple[Mapping[str, Any], ...] = (
        {"lr_end": 0, "lr_decay_steps": 0},
        {"frame_stack": get_default_frame_count(config.env, config.env_params)},
        *({name: value} for name, value in get_offline_defaults(config).items()),
        get_value_range(config.env, config.env_params, config.gamma),
        get_registered_threshold(config.scored_env, config.scored_env_params),
    )
    for defaults in groups:
        if all(getattr(config, name) == default for name, default in defaults.items()):
            stored = {name: value for name, value in stored.items() if name not in defaults}
    return stored
