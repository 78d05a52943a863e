"""Validate `env_params` as the arguments of a suite's constructor."""

import re
from typing import Any

from purejaxdqn.envs.gymnax.params import CONSTRAINTS, check_names, convert_value
from purejaxdqn.envs.registry import TIME_LIMIT, EnvParams
from purejaxdqn.errors import InputError
from purejaxdqn.signatures import get_parameters

SCALAR_TYPES = (bool, int, float, str)


def convert_arguments(env_type: type, overrides: EnvParams) -> dict[str, Any]:
    """Return `overrides` as keyword arguments of `env_type`, with the types that it declares.

    Raises:
        InputError: if a name or a value is invalid, or an argument is not a scalar or a string.
    """
    types: dict[str, type] = {}
    for name, parameter in get_parameters(env_type).items():
        annotation = str(parameter.annotation)
        matches = (x for x in SCALAR_TYPES if x.__name__ in re.findall(r"\w+", annotation))
        default_type = type(parameter.default)
        types[name] = next(matches, default_type if default_type in SCALAR_TYPES else object)
    check_names(overrides, types, locked_params={})
    # An integer argument is a size or a duration, so it has the range of a time limit.
    constraints = {name: CONSTRAINTS[TIME_LIMIT] for name in types if types[name] is int}
    constraints |= {"sticky_action_prob": CONSTRAINTS["sticky_action_prob"]}
    return {
        name: convert_value(name, value, types[name], constraints)
        for name, value in overrides.items()
    }


def reject_arguments(env: Any, overrides: EnvParams) -> None:
    """Raise `InputError` if there are `overrides` for `env`, which is already constructed."""
    if overrides:
        raise InputError(
            f"`env_params` cannot set {', '.join(overrides)} of an existing {type(env).__name__}; "
            "pass the value to its constructor, or pass the environment's id as `env`"
        )
