"""The argument parser, and flags generated from the settings' declarations."""

import argparse
import re
from typing import Any, NoReturn, override

from purejaxdqn.config.aliases import get_alias_hint
from purejaxdqn.config.fields import Field, Names
from purejaxdqn.config.parsing import format_flag
from purejaxdqn.config.settings import SAVE_OPTIONS, SETTINGS
from purejaxdqn.envs.registry import EnvParams
from purejaxdqn.errors import InputError, suggest_name

# The parameters that error messages name in backticks, and that have a flag but are no setting.
OTHER_PARAMETERS = (
    *("preset", "out", "resume"),  # train and sweep
    *("grid", "range", "random"),  # sweep
    *("episodes", "best", "gymnasium"),  # evaluate
    *("steps", "epsilon"),  # record
    *("normalize", "normalized", "figures", "tables"),  # compare and report
)


class Parser(argparse.ArgumentParser):
    """A parser that raises a one-line `InputError`, with a suggestion for an unknown flag."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    @override
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")

    @override
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if args is not None:
            args = [_normalize_argument(argument) for argument in args]
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:
            argument = unknown[0].partition("=")[0]
            self.error(f"unexpected {argument}{self._get_hint(argument)}")
        return parsed, unknown

    def _get_hint(self, argument: str) -> str:
        if argument.lower() in ("true", "false"):
            return "; a boolean flag takes no value: write --NAME or --no-NAME"
        if not argument.startswith("-"):
            return ""
        flags = [flag for flag in self._option_string_actions if flag.startswith("--")]
        has_setting_flags = "--lr" in flags
        if has_setting_flags and (hint := get_alias_hint(argument)):
            return hint
        return suggest_name(argument, flags)


def add_setting_flag(group: Any, field: Field) -> None:
    """Add the flag of `field` to an argument `group`. If it is not passed, it sets no attribute."""
    group.add_argument(
        format_flag(field.name),
        dest=field.name,
        default=argparse.SUPPRESS,
        help=f"{field.metadata['help']} (default: {_format_default(field)})",
        **_get_argument_options(field),
    )


def replace_names_with_flags(message: str) -> str:
    """Return `message` with names in backticks as flags: `total_steps` becomes --total-steps."""
    names = "|".join([*SETTINGS, *SAVE_OPTIONS, *OTHER_PARAMETERS])
    return re.sub(f"`({names})`", lambda match: format_flag(match[1]), message)


def _format_default(field: Field) -> str:
    if field.default is None:
        return field.metadata["shown"]
    if field.type is bool:
        return "on" if field.default else "off"
    if field.type in (EnvParams, Names):
        return "none"
    if isinstance(field.default, tuple):
        return " ".join(map(str, field.default))
    return str(field.default)


def _get_argument_options(field: Field) -> dict[str, Any]:
    """Return the keywords of `add_argument` that depend on the type of `field`."""
    if field.type is bool:
        return {"action": argparse.BooleanOptionalAction}
    if field.type is EnvParams:
        return {"metavar": "NAME=VALUE", "action": "extend", "nargs": "+"}
    if field.type is Names:
        return {"metavar": "KEY", "action": "extend", "nargs": "+"}
    if isinstance(field.default, tuple):
        return {"metavar": "N", "nargs": "*"}
    if field.name == "init_from":
        return {"metavar": "RUN"}
    if field.name == "dataset":
        return {"metavar": "FILE|ID"}
    if field.type is str:
        return {"metavar": "|".join(field.metadata["names"]) or "NAME"}
    return {"metavar": "N" if field.type is int else "X"}


def _normalize_argument(argument: str) -> str:
    """Rewrite --total_steps as --total-steps, and protect negative numbers such as -1e-3."""
    if re.fullmatch(r"-[\d.]+[e_,][-+\d_,]+|-inf\w*", argument, re.IGNORECASE):
        return f" {argument}"  # without the leading space, argparse would take it for a flag
    if not argument.startswith("--"):
        return argument
    name, separator, value = argument.partition("=")
    return name.replace("_", "-") + separator + value
