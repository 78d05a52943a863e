"""Resolution: from a preset and the user's overrides to the value of every setting."""

from collections.abc import Mapping
from typing import Any

from purejaxdqn.config.declarations import (
    DEFAULTS,
    NO_ENV,
    SETTINGS,
    Settings,
    get_offline_defaults,
)
from purejaxdqn.config.fields import validate_setting
from purejaxdqn.config.presets import MERGED_SETTINGS, get_preset_settings, merge_preset_params
from purejaxdqn.config.validation import check_consistency
from purejaxdqn.envs.registry import (
    get_default_frame_count,
    get_registered_threshold,
    get_value_range,
)


def resolve_config(preset: str | None, overrides: Mapping[str, Any]) -> Settings:
    """Return the validated value of every setting.

    A setting takes its value from `overrides`, or else from the preset, or else from its
    declaration. A declared default of None is then derived from the other settings. The
    parameters of an environment are selected in the same way, one by one.

    Args:
        preset: the name of a preset, or None to select one by the environment.
        overrides: the values that the user set, by setting name. Where the declared default is
            None, a value of None is the same as no entry.

    Raises:
        InputError: if `preset` or a value is invalid, or the settings are inconsistent.
    """
    overrides = _validate_values(overrides)
    overrides = {name: value for name, value in overrides.items() if value is not None}
    preset_settings = get_preset_settings(preset, overrides)
    overrides = merge_preset_params(preset_settings, overrides)
    values = {**DEFAULTS, **preset_settings, **overrides}
    if values["offline"] and "env" not in overrides:
        values["env"] = NO_ENV  # a score on the default environment would mean nothing
    values |= _derive_defaults(values)
    # Every value but the user's own is new, and so are the merged parameters.
    new_names = [name for name in values if name not in overrides or name in MERGED_SETTINGS]
    settings = Settings(**values | _validate_values({name: values[name] for name in new_names}))
    check_consistency(settings)
    return settings


def _validate_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: validate_setting(SETTINGS[name], value) for name, value in values.items()}


def _derive_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the value of each unset setting whose default depends on the others."""
    settings = Settings(**values)
    defaults: dict[str, Any] = {
        "frame_stack": get_default_frame_count(settings.env, settings.env_params),
        **get_offline_defaults(settings),
        "lr_end": 0.0,
        "lr_decay_steps": 0 if values["lr_end"] is None else values["total_steps"],
        **get_registered_threshold(settings.scored_env, settings.scored_env_params),
    }
    if values["head"] == "c51":
        defaults |= get_value_range(settings.env, settings.env_params, settings.gamma)
    return {name: default for name, default in defaults.items() if values[name] is None}
