"""Validate `env_params`, and apply them to a gymnax environment's dataclass of parameters."""

import dataclasses
import typing
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxdqn.envs.registry import ENVIRONMENTS, TIME_LIMIT, EnvParams, RegistryEntry
from purejaxdqn.errors import MAX_COUNT, MAX_FLOAT32, InputError, suggest_name

Scalar = bool | int | float | str

MAX_GRID_SIDE = 100  # every transition stores every cell


class Constraint(NamedTuple):
    """The valid values of a parameter."""

    is_valid: Callable[[Any], bool]
    description: str  # completes the message "NAME must be ..."


def _require_range(low: float, high: float) -> Constraint:
    return Constraint(lambda value: low <= value <= high, f"from {low:,} to {high:,}")


def _require_choice(*choices: Scalar) -> Constraint:
    return Constraint(lambda value: value in choices, f"one of {', '.join(map(str, choices))}")


# Each key lists parameter names. A name has the same constraint in every built-in environment.
_CONSTRAINT_GROUPS = {
    TIME_LIMIT: _require_range(1, MAX_COUNT),
    (
        "masscart masspole length tau force_mag theta_threshold_radians x_threshold dt "
        "link_length_1 link_mass_1 link_mass_2 link_moi max_vel_1 max_vel_2 max_speed force"
    ): Constraint(lambda value: value > 1 / MAX_FLOAT32, "above 0"),
    (
        "gravity link_com_pos_1 link_com_pos_2 torque_noise_max unscaled_move_cost sigma_p sigma_l"
    ): Constraint(lambda value: value >= 0, "at least 0"),
    "min_position": Constraint(lambda value: value <= -0.6, "at most -0.6, the leftmost start"),
    "max_position": Constraint(lambda value: value >= -0.4, "at least -0.4, the rightmost start"),
    "sticky_action_prob success_rate reward_prob": _require_range(0, 1),
    "fail_prob": _require_range(0, 0.75),  # at 0.75, every move is already uniformly random
    "height width rows columns size": _require_range(2, MAX_GRID_SIDE),
    "maze_size": _require_choice(5, 9, 13, 17, 21, 25),  # other sizes start inside a wall
    "map_name": _require_choice("4x4", "8x8"),
    "mapping_seed": _require_range(0, 4),
    "num_actions": _require_range(2, 1_000),
    "num_bits": _require_range(1, 1_000),
    "n_distractor": _require_range(0, 1_000),
    (
        "memory_length chain_length t_max time_limit max_oxygen ramp_interval init_spawn_speed "
        "init_move_interval enemy_move_interval enemy_shot_interval diver_spawn_speed "
        "diver_move_interval"
    ): _require_range(1, 1_000_000),
    "player_speed shot_cool_down": _require_range(0, 1_000_000),
}
CONSTRAINTS = {
    name: constraint for names, constraint in _CONSTRAINT_GROUPS.items() for name in names.split()
}


def apply_overrides(params: Any, overrides: EnvParams, entry: RegistryEntry | None = None) -> Any:
    """Return a copy of the dataclass `params` with `overrides`, and dependent fields updated.

    Args:
        params: the parameters of a built-in or custom environment.
        overrides: new values, by field name.
        entry: the environment's registry entry. By default it is found from the class of `params`.
            If there is none, only the types and the time limit are checked.

    Raises:
        InputError: if a name or a value in `overrides` is invalid.
    """
    if not overrides:
        return params
    field_types = get_field_types(params)
    constructor_types = entry.constructor_types if entry else {}
    entry = entry or _find_entry(params)
    locked_params = entry.locked_params if entry else {}
    arrays = {
        name: _convert_array(name, value, getattr(params, name))
        for name, value in overrides.items()
        if field_types.get(name) is object and isinstance(value, list | tuple)
    }
    overrides = {name: value for name, value in overrides.items() if name not in arrays}
    check_names(overrides, {**constructor_types, **field_types}, locked_params)
    params = dataclasses.replace(params, **arrays)

    def replace_fields(
        params: Any, values: EnvParams, constraints: Mapping[str, Constraint]
    ) -> Any:
        converted = {
            name: convert_value(name, value, field_types[name], constraints)
            for name, value in values.items()
        }
        return dataclasses.replace(params, **converted)

    if entry is None:
        return replace_fields(params, overrides, {TIME_LIMIT: CONSTRAINTS[TIME_LIMIT]})
    params = replace_fields(params, overrides, CONSTRAINTS)
    return replace_fields(params, entry.derive_params(params, overrides), constraints={})


def get_field_types(params: Any) -> dict[str, type]:
    """Return the type of each field of `params`: one of `Scalar`, or `object` for a non-scalar.

    Raises:
        InputError: if `params` is not a dataclass.
    """
    if not dataclasses.is_dataclass(params):
        raise InputError(f"`env_params` can only change a dataclass, not {type(params).__name__}")
    scalar_types = {scalar_type.__name__: scalar_type for scalar_type in typing.get_args(Scalar)}
    field_types: dict[str, type] = {}
    for field in dataclasses.fields(params):
        value = getattr(params, field.name)
        if isinstance(value, Array | np.ndarray | np.generic) and value.ndim == 0:
            value = value.item()
        value_type = scalar_types.get(type(value).__name__, object)
        # The annotation takes precedence, as in `speed: float = 1`. It may be a string.
        annotation = getattr(field.type, "__name__", str(field.type))
        field_types[field.name] = scalar_types.get(annotation, value_type)
    if TIME_LIMIT in field_types:
        field_types[TIME_LIMIT] = int
    return field_types


def convert_value(
    name: str, value: Any, value_type: type, constraints: Mapping[str, Constraint]
) -> Scalar:
    """Return the `value` of the parameter `name` as a `value_type`.

    Raises:
        InputError: if the conversion would lose information, or `constraints[name]` is violated.
    """

    def require(condition: bool, description: str) -> None:
        if not condition:
            raise InputError(f"`env_params` {name} must be {description}, not {value!r}")

    if value_type is str and name == "desc" and isinstance(value, list | tuple):  # a map's rows
        require(all(isinstance(row, str) for row in value), "a string or a list of strings")
        value = "/".join(value)
    if value_type is bool:
        require(value in (True, False), "true or false")
    elif value_type is str:
        require(isinstance(value, str), "a string")
    else:
        require(isinstance(value, int | float) and not isinstance(value, bool), "a number")
        number = typing.cast(float, value)
        require(abs(number) < MAX_FLOAT32, "a finite float32 number")  # also false for NaN
        require(value_type is float or number == int(number), "an integer")
    if name in constraints:
        require(constraints[name].is_valid(value), constraints[name].description)
    if value_type is int:
        require(abs(int(value)) < 2**31, "in the range of int32")
    return value_type(value)


def _convert_array(name: str, value: list | tuple, default: Any) -> Any:
    """Return the nested sequence `value` with the type, shape and dtype of `default`."""
    expected = np.asarray(default if isinstance(default, Array | np.ndarray | tuple) else None)
    if expected.dtype.kind not in "biuf":
        raise InputError(f"`env_params` cannot set {name}: it is not a scalar or a numeric array")
    elements = np.array(value, dtype=object)
    if elements.shape != expected.shape:
        raise InputError(f"`env_params` {name} must have shape {expected.shape}, not {value!r}")
    element_type = {"b": bool, "f": float}.get(expected.dtype.kind, int)
    numbers = [convert_value(name, element, element_type, {}) for element in elements.flat]
    try:
        array = np.array(numbers, expected.dtype).reshape(expected.shape)
    except OverflowError:
        raise InputError(f"`env_params` {name} must fit in {expected.dtype}: {value!r}") from None
    if isinstance(default, tuple):  # it may be a static field, which must be hashable
        return _to_tuples(array.tolist())
    return jnp.asarray(array) if isinstance(default, Array) else array


def _to_tuples(value: Any) -> Any:
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value


def _find_entry(params: Any) -> RegistryEntry | None:
    """Return the entry whose module defines the class of `params` or one of its bases."""
    module_prefixes = tuple(f"{base.__module__}:" for base in type(params).__mro__)
    for entry in ENVIRONMENTS.values():
        if entry.entry_point.startswith(module_prefixes):
            return entry
    return None


def check_names(
    overrides: EnvParams, types: Mapping[str, type], locked_params: Mapping[str, str]
) -> None:
    """Raise `InputError` unless each name in `overrides` has a scalar type and is not locked."""
    reason = "it is not a scalar or a string (an array field takes a list)"
    reasons = {name: reason for name in types if types[name] is object}
    reasons.update(locked_params)
    valid_names = sorted(types.keys() - reasons)
    for name in overrides:
        if name in reasons:
            raise InputError(f"`env_params` cannot set {name}: {reasons[name]}")
        if name not in valid_names:
            raise InputError(
                f"`env_params` has no {name}{suggest_name(name, valid_names) or '.'} "
                f"This environment takes {', '.join(valid_names) or 'none'}"
            )
