"""The flags that `train` and `sweep` share, and their conversion to overrides of settings."""

import argparse
from collections.abc import Collection
from pathlib import Path
from typing import Any

from purejaxdqn.cli.flags import add_setting_flag
from purejaxdqn.config.declarations import ENV_SETTINGS
from purejaxdqn.config.formatting import escape_unprintable
from purejaxdqn.config.parsing import is_stored_config, parse_setting, read_settings
from purejaxdqn.config.presets import PRESETS
from purejaxdqn.config.settings import SAVE_OPTIONS, SETTINGS, Config
from purejaxdqn.config.unused import is_disabled_by
from purejaxdqn.envs.registry import is_import_path
from purejaxdqn.errors import InputError
from purejaxdqn.storage.run_directory import RunDirectory

FIELDS = SETTINGS | SAVE_OPTIONS
# `--help` lists these first, and not in their declared groups.
COMMON_SETTINGS = ("env", "seeds", "total_steps", "lr", "hidden")


def add_training_flags(parser: argparse.ArgumentParser) -> Any:
    """Add a flag for each setting to `parser`, and return its group of common flags."""
    common = parser.add_argument_group("common flags")
    for name in COMMON_SETTINGS:
        add_setting_flag(common, FIELDS[name])
    common.add_argument(
        "--preset",
        metavar="|".join(PRESETS),
        default=argparse.SUPPRESS,
        help="named settings that other flags override; the defaults shown here are lesson's "
        "(default: lesson on CartPole, tuned elsewhere)",
    )
    common.add_argument(
        "--config",
        dest="config_path",
        metavar="FILE",
        help="read settings from a TOML file; flags override it",
    )
    groups = {}
    for name, field in FIELDS.items():
        title = field.metadata["group"]
        if title is None or name in COMMON_SETTINGS:
            continue
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        add_setting_flag(groups[title], field)
    return common


def check_paths_not_empty(**paths: str | None) -> None:
    """Raise an `InputError` if any of `paths`, keyed by the name of its flag, is ""."""
    for name, path in paths.items():
        if path == "":
            raise InputError(f"--{name} is empty")


def check_out_matches_resume(out: str | None, resume: str | None, noun: str) -> None:
    """Raise an `InputError` about a `noun` ("run" or "sweep") if the two directories differ."""
    if out and resume and RunDirectory(out).path.resolve() != RunDirectory(resume).path.resolve():
        raise InputError(f"`out` contradicts `resume`: a {noun} resumes in its existing directory")


def read_overrides(config_path: str | None, flags: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a file, overridden by those of the flags.

    Args:
        config_path: the TOML file, if there is one.
        flags: the unparsed values of the flags that were passed, by setting name.

    Returns:
        Validated values by name. They may include "preset" and `SAVE_OPTIONS`.

    Raises:
        InputError: if a value is invalid, or if the file is a run's `config.toml` whose `env`
            would import a module that `flags` does not name.
    """
    file_settings = _read_file_settings(config_path)
    if is_stored_config(file_settings):
        check_imports_are_repeated(file_settings, flags, f"the run's record {config_path}")
        # It omits the settings that equal their derived defaults, so no other preset may set them.
        file_settings["preset"] = "lesson"
    flag_settings = {
        name: parse_setting(FIELDS[name], value) if name in FIELDS else value
        for name, value in flags.items()
    }
    for name in flag_settings.keys() & {"env_params", "eval_env_params"}:
        flag_settings[name] = {**file_settings.get(name, {}), **flag_settings[name]}
    return file_settings | flag_settings


def check_imports_are_repeated(stored: dict[str, Any], names: Collection[str], source: str) -> None:
    """Raise an `InputError` if `stored`, from `source`, has an import path that `names` lacks."""
    for name in ENV_SETTINGS:
        if is_import_path(stored.get(name)) and name not in names:
            raise InputError(
                f"opening a run imports nothing, so if you trust the environment of {source}, give "
                f"it again: `{name}` {escape_unprintable(stored[name])}"
            )


def list_explicit_settings(
    config_path: str | None, flag_names: Collection[str], config: Config
) -> list[str]:
    """Return the settings that the user set explicitly, and that must therefore have an effect.

    These are `flag_names`, and the settings in `config_path` that no flag disables in `config`.
    A run's `config.toml` adds none, because it holds every setting, used or not.
    """
    names = list(flag_names)
    file_settings = _read_file_settings(config_path)
    if not is_stored_config(file_settings):
        names += [name for name in file_settings if not is_disabled_by(name, flag_names, config)]
    return [name for name in names if name in SETTINGS]


def pop_save_options(overrides: dict[str, Any]) -> dict[str, Any]:
    """Remove the `SAVE_OPTIONS` from `overrides`, and return them."""
    return {name: overrides.pop(name) for name in SAVE_OPTIONS if name in overrides}


def _read_file_settings(config_path: str | None) -> dict[str, Any]:
    return read_settings(Path(config_path).expanduser()) if config_path else {}
