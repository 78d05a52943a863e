"""Conversion of settings from and to text: command-line flags and flat TOML files."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from purejaxdqn.config import env_params
from purejaxdqn.config.aliases import suggest_setting
from purejaxdqn.config.fields import Field, Names, is_float, validate_choice, validate_setting
from purejaxdqn.config.presets import PRESETS, TUNED_SWITCHES
from purejaxdqn.config.settings import (
    SAVE_OPTIONS,
    SETTINGS,
    Config,
    drop_derived_settings,
    mark_env_ids_as_stored,
)
from purejaxdqn.config.unused import get_unused_reason
from purejaxdqn.envs.registry import COUNT_PARAMS, EnvParams, StoredEnvId, get_default_frame_count
from purejaxdqn.errors import InputError

MAX_FILE_BYTES = 100_000
BOOLEANS = {"true": True, "false": False}

_SWEEP_HINT = "a sweep's `grid` tries several"
_SEEDS_HINT = "`seeds` is the number of agents, and `seed` their base seed"


class _FloatText(str):
    """The text of a TOML float, so that a count written 10.000 is not silently read as 10."""


# Single values.


def parse_setting(field: Field, value: Any) -> Any:
    """Return the validated value of a setting.

    Args:
        field: the setting's declaration.
        value: a string or list of strings from a flag, or any value from a TOML file.

    Raises:
        InputError: if `value` is malformed, ambiguous or out of range.
    """
    if field.type is EnvParams:
        return validate_setting(field, _parse_env_params(field.name, value))
    if field.type is Names:
        return validate_setting(field, _parse_names(value))
    if isinstance(value, list):
        if not isinstance(field.default, tuple):
            hint = _SEEDS_HINT if field.name in ("seed", "seeds") else _SWEEP_HINT
            raise InputError(f"`{field.name}` takes one value, not a list; {hint}")
        value = " ".join(map(str, value)) if value else "[]"
    if isinstance(value, str) and not isinstance(value, StoredEnvId):
        value = _parse_text(field, value.strip())
    return validate_setting(field, value)


def parse_env_value(name: str, value: Any, setting: str = "env_params") -> Any:
    """Convert the `value` of the environment's parameter `name`, from a flag or a TOML file.

    A string is parsed by `env_params.parse_value`. The environment checks the type later.

    Raises:
        InputError: if `value` is malformed, or an ambiguous count. The message names `setting`.
    """
    if not isinstance(value, str):
        return _convert_toml_value(value, parses_none=True)
    text = value.strip()
    if name in COUNT_PARAMS and re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", text):
        return int(parse_count(setting, text))
    return env_params.parse_value(f"`{setting}` {name}", text)


def parse_count(name: str, text: str) -> float:
    """Parse a count written as 200000, 200_000, 200,000 or 2e5. The caller checks its range.

    Raises:
        InputError: if `text` is no number, or is ambiguous like 200.000. It names the flag `name`.
    """
    if re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", text):
        raise InputError(
            f"`{name}` {text} is ambiguous: the dot may separate decimals or thousands; "
            f"write {text.replace('.', '')} or {text.partition('.')[0]}"
        )
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text):
        text = text.replace(",", "")
    return _parse_float(name, text, examples="200000 or 2e5")


def _parse_text(field: Field, text: str) -> Any:
    if field.type is bool:
        return BOOLEANS.get(text.lower(), text)
    if field.type is str:
        return text
    if is_float(field):
        return _parse_float(field.name, text, examples="0.001 or 1e-3")
    if field.type is int:
        return parse_count(field.name, text)
    return _parse_layer_sizes(field.name, text)


def _parse_float(name: str, text: str, examples: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(
            f"`{name}` must be a number written like {examples}, not {text!r}"
        ) from None


def _parse_layer_sizes(name: str, text: str) -> list[float]:
    """Parse "64 64", "64,64" or "64x64", with or without enclosing brackets."""
    if re.search(r",0\d", text):  # as in 1,024
        raise InputError(f"`{name}` {text} is ambiguous: here a comma separates two layers")
    has_brackets = re.fullmatch(r"\[(.*)\]|\((.*)\)", text) is not None
    contents = text[1:-1] if has_brackets else text
    if re.search(r"[][()]", contents):
        raise InputError(f"`{name}` takes one list of sizes, such as [64, 64]; {_SWEEP_HINT}")
    sizes = re.findall(r"[^\s,x×]+", contents)
    if not (sizes or has_brackets):
        raise InputError(f"`{name}` is empty; write sizes such as [64, 64], or [] for no layers")
    return [parse_count(name, size) for size in sizes]


def _parse_names(value: Any) -> Any:
    """Split the strings of a flag or a TOML file at commas, and remove enclosing brackets."""
    texts = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        return value
    names = (name.strip("[]'\" ") for text in texts for name in text.split(","))
    return [name for name in names if name]


def _convert_toml_value(value: Any, parses_none: bool) -> Any:
    """Convert the floats in `value` and, with `parses_none`, each "None", which TOML lacks."""
    if isinstance(value, dict):
        return {key: _convert_toml_value(item, parses_none) for key, item in value.items()}
    if isinstance(value, list):
        return [_convert_toml_value(item, parses_none) for item in value]
    if isinstance(value, _FloatText):
        return float(value)
    return None if parses_none and value == "None" else value


def _parse_env_params(setting: str, source: Any) -> dict[str, Any]:
    """Parse a TOML table, a "NAME=VALUE" string, or a list of such strings."""
    if isinstance(source, Mapping):
        pairs = [list(pair) for pair in source.items()]
    else:
        fragments = map(str, source if isinstance(source, list) else [source])
        # A shell splits size=[5, 5] at the space.
        assignments = env_params.join_inside_brackets(fragments, " ")
        pairs = [assignment.split("=", 1) for assignment in assignments]
    params = {}
    for pair in pairs:
        if len(pair) != 2:
            raise InputError(f"`{setting}` takes NAME=VALUE, not {pair[0]!r}")
        name = pair[0].strip().replace("-", "_")
        if name in params:
            raise InputError(f"`{setting}` {name} is set twice")
        params[name] = parse_env_value(name, pair[1], setting)
    return params


# Flags.


def format_flag(name: str) -> str:
    """Return the flag of the setting `name`, such as "--total-steps"."""
    return "--" + name.replace("env_params", "env_param").replace("_", "-")


def format_flags(config: Config) -> list[str]:
    """Return the arguments of `purejaxdqn train` that reproduce `config`."""
    defaults = Config()
    # The flags are differences from `lesson`, which is the default preset only for DQN on CartPole.
    has_other_preset = config.offline or any(getattr(config, name) for name in TUNED_SWITCHES)
    arguments = ["--preset", "lesson"] if config.env != defaults.env or has_other_preset else []
    # The defaults of these depend on `offline` or on `env`.
    required_names = ["env", "cql_alpha", "held_out"] if config.offline else []
    if config.frame_stack != get_default_frame_count(config.env, config.env_params):
        required_names.append("frame_stack")
    for name in SETTINGS:
        value = getattr(config, name)
        is_default = value == getattr(defaults, name) and name not in required_names
        if is_default or get_unused_reason(name, config):
            continue
        if isinstance(value, bool):
            arguments.append(format_flag(name if value else f"no_{name}"))
        elif isinstance(value, Mapping):
            for key, item in value.items():
                arguments += [format_flag(name), f"{key}={env_params.format_value(item)}"]
        elif isinstance(value, tuple):
            arguments += [format_flag(name), *map(str, value)]
        else:
            arguments += [format_flag(name), str(value)]
    return arguments


# TOML files.


def read_settings(path: Path, as_written: bool = False) -> dict[str, Any]:
    """Read and validate the settings in a TOML file.

    Args:
        path: the file.
        as_written: whether to return the values unchanged. If not, `env` is looked up, and a
            run's `config.toml` loses the settings that equal their derived defaults.

    Returns:
        The values by setting name, and "preset" if the file sets it.

    Raises:
        InputError: if the file is unreadable, or has an unknown or invalid setting.
    """
    try:
        table = _read_toml(path)
        if as_written:  # an environment's module may not be imported yet
            table = mark_env_ids_as_stored(table)
        settings = _parse_table(table)
        if is_stored_config(settings) and not as_written:
            return drop_derived_settings(settings)
        return settings
    except InputError as error:
        # Without backticks, the command prints the settings as the file's keys, and not as flags.
        raise InputError(f"{path}: {error}".replace("`", "")) from None


def is_stored_config(settings: dict[str, Any]) -> bool:
    """Return whether `settings` is a run's `config.toml`, which even names the components."""
    return {"network", "optimizer"} <= settings.keys() and "preset" not in settings


def format_toml(config: Config) -> str:
    """Return the text of a run's `config.toml`: each setting of `config`, with its help."""
    # TOML has no null. An omitted setting is read back as None.
    return "".join(
        f"{name} = {_format_toml_value(value)}  # {SETTINGS[name].metadata['help']}\n"
        for name, value in config.as_dict().items()
        if value is not None
    )


def _format_toml_value(value: Any) -> str:
    if value is None:
        return _format_toml_value({env_params.LITERAL_KEY: "None"})
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_format_toml_value, value)) + "]"
    if isinstance(value, Mapping):
        entries = (
            f"{_format_toml_value(key)} = {_format_toml_value(item)}" for key, item in value.items()
        )
        return "{" + ", ".join(entries) + "}"
    return json.dumps(value, ensure_ascii=False)  # other values have the same syntax in both


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"too large for a settings file (over {MAX_FILE_BYTES:,} bytes)")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"), parse_float=_FloatText)
    except OSError as error:
        raise InputError(error.strerror) from None
    except UnicodeDecodeError:
        raise InputError("not UTF-8 text; save it again as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"not valid TOML: {error}; lines look like lr = 1e-3, double = true, "
            'hidden = [64, 64], env = "CartPole-v1" or env_params = {size = [5, 5], goal = "None"}'
        ) from None


def _parse_table(table: dict[str, Any]) -> dict[str, Any]:
    valid_names = [*SETTINGS, "preset"]
    settings: dict[str, Any] = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        is_table = name in SETTINGS and SETTINGS[name].type is EnvParams
        if isinstance(value, dict) and not is_table:
            raise InputError(f"settings belong at the top level, not under [{key}]")
        if name in SAVE_OPTIONS or name == "out":
            raise InputError(f"{key} is not a setting; use the flag {format_flag(name)}")
        if name not in valid_names:
            raise InputError(f"unknown setting {key!r}{suggest_setting(name, valid_names)}")
        if name in settings:
            raise InputError(f"{name} is set twice")
        if name == "preset":
            settings[name] = validate_choice(name, PRESETS, value)
        elif is_table and isinstance(value, dict) and is_stored_config(table):
            # A run wrote these values with their types, so a string stays a string.
            params = _convert_toml_value(value, parses_none=False)
            settings[name] = validate_setting(SETTINGS[name], params)
        else:
            settings[name] = parse_setting(SETTINGS[name], value)
    return settings
