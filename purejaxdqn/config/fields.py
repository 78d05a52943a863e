"""Dataclass fields that declare a setting, and validation of a value against its field."""

import dataclasses
import numbers
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, cast

from purejaxdqn.envs.registry import is_custom
from purejaxdqn.errors import MAX_COUNT, MAX_FLOAT32, InputError, suggest_name

Field = dataclasses.Field[Any]
Names = tuple[str, ...]

MAX_EPISODES = 10_000  # per seed, when a finished run is evaluated
MIN_TRANSITION_BYTES = 20
CUSTOMIZABLE_SETTINGS = ("network", "optimizer", "loss")  # each may name a custom component


def declare_setting(
    default: Any,
    group: str | None,
    help: str,
    *,
    low: float = 1,
    high: float = MAX_COUNT,
    names: tuple[str, ...] = (),
    validate: Callable[[Any], Any] | None = None,
    traced: bool = False,
    shown: str = "derived from the other settings",
) -> Any:
    """Return a dataclass field that declares a setting. The arguments become its metadata.

    Args:
        default: the default value. None means that it is derived later, or that there is none.
        group: the heading of the flag in `--help`. With None, the setting has no flag.
        help: the description in `--help`, `config.toml` and the reference.
        low: the minimum of a number, or of each element of a tuple.
        high: the corresponding maximum.
        names: the valid values of a string.
        validate: replaces the checks above. It returns the normalised value or raises.
        traced: whether the value is an input of the compiled program, so that changing it needs
            no recompilation.
        shown: how `--help` describes a `default` of None.
    """
    metadata: dict[str, Any] = {"group": group, "help": help, "traced": traced, "shown": shown}
    metadata |= {"low": low, "high": high, "names": names, "validate": validate}
    return dataclasses.field(default=default, metadata=metadata)


def declare_fraction(default: float, group: str, help: str, *, traced: bool = True) -> Any:
    """Return a field for a number from 0 to 1. The arguments are those of `setting`."""
    return declare_setting(default, group, help, low=0, high=1, traced=traced)


def declare_optional_number(group: str, help: str, shown: str) -> Any:
    """Return a field for a finite number or None. The arguments are those of `setting`."""
    return declare_setting(None, group, help, low=-MAX_FLOAT32, high=MAX_FLOAT32, shown=shown)


def declare_loss_switch(
    function: str, help: str, *, default: bool = False, group: str = "learning"
) -> Any:
    """Return a boolean field that selects the loss `function`, written as "module:name".

    Of the enabled switches, the last one declared is used. Other arguments are those of `setting`.
    """
    metadata = declare_setting(default, group, help).metadata | {"loss": function}
    return dataclasses.field(default=default, metadata=metadata)


def is_float(field: Field) -> bool:
    """Return whether `field` holds a float, optional or not."""
    return field.type in (float, float | None)


def validate_setting(field: Field, value: Any) -> Any:
    """Return `value` converted to the type of `field`.

    Raises:
        InputError: if `value` has another type, or is out of range.
    """
    value = _to_python(value)
    if value is None and field.default is None:
        return None
    if field.metadata["validate"]:
        return field.metadata["validate"](value)
    if field.type is Names:
        return validate_names(field.name, value)
    if field.type is bool:
        if value not in (True, False):
            raise InputError(f"`{field.name}` must be true or false, not {value!r}")
        return bool(value)
    if field.type is str:
        if field.name in CUSTOMIZABLE_SETTINGS and is_custom(value):
            return value
        return validate_choice(field.name, field.metadata["names"], value)
    if field.type is int or is_float(field):
        return _validate_number(field, value)
    return _validate_layer_sizes(field, value)


def validate_choice(name: str, choices: Iterable[str], value: Any) -> str:
    """Return the element of `choices` that equals `value`, ignoring case.

    Raises:
        InputError: if there is none. The message calls the parameter `name`.
    """
    by_lowercase = {choice.lower(): choice for choice in choices}
    if str(value).lower() not in by_lowercase:
        expected = " or ".join(by_lowercase.values())
        hint = suggest_name(str(value), by_lowercase.values())
        raise InputError(f"`{name}` must be {expected}, not {value!r}{hint}")
    return by_lowercase[str(value).lower()]


def validate_names(setting: str, names: Any) -> Names:
    """Return `names`, a string or an iterable of strings, as a tuple without duplicates.

    Raises:
        InputError: if it is neither. The message names `setting`.
    """
    is_iterable = isinstance(names, Iterable) and not isinstance(names, str | Mapping)
    items = list(names) if is_iterable else [names]
    if not all(isinstance(name, str) and name for name in items):
        raise InputError(f'`{setting}` must be a list of keys, such as ["a", "b"], not {names!r}')
    # A set has no order, and the order is part of the stored run.
    return tuple(sorted(items) if isinstance(names, Set) else dict.fromkeys(items))


def validate_episode_count(count: Any) -> int:
    """Return `count` as an int.

    Raises:
        InputError: unless it is an integer from 1 to `MAX_EPISODES`.
    """
    if isinstance(count, bool) or count not in range(1, MAX_EPISODES + 1):
        raise InputError(f"`episodes` must be from 1 to {MAX_EPISODES:,}, not {count!r}")
    return int(count)


def validate_run_path(run: Any) -> str:
    """Return the directory of `run`, a path or a `Result`, as the value of `init_from`.

    The path is absolute, so that resuming from another working directory still finds it.

    Raises:
        InputError: if `run` is neither a path nor a saved `Result`.
    """
    path = getattr(run, "folder", run)
    if path is None:
        raise InputError("`init_from` needs a saved result; call result.save(directory) first")
    if not isinstance(path, str | os.PathLike) or path == "":
        raise InputError(f"`init_from` must be a run's directory, not {run!r}")
    return os.path.abspath(os.path.expanduser(path))


def is_minari_id(source: Any) -> bool:
    """Return whether `source` is a string such as "minigrid/fourrooms-v0", and names no file."""
    has_id_form = isinstance(source, str) and re.fullmatch(r"\w[-\w/]*-v\d+", source)
    return bool(has_id_form) and not os.path.isfile(source)


def validate_dataset(source: Any) -> str | None:
    """Return a file's absolute path, a Minari id, or an object's name, as the value of `dataset`.

    The string "none" gives None, so that a flag can remove an inherited dataset.

    Raises:
        InputError: if `source` is none of those.
    """
    if isinstance(source, str) and source.lower() == "none":
        return None
    if is_custom(source) or is_minari_id(source):
        return str(source)
    if not isinstance(source, str | os.PathLike) or source == "":
        raise InputError(
            f"`dataset` must be a path or a Minari id here, not {reprlib.repr(source)}; pass "
            "arrays to run or make_train, as dataset="
        )
    return os.path.abspath(os.path.expanduser(source))


def _to_python(value: Any) -> Any:
    """Convert a NumPy or JAX value to a Python scalar or list, and return others unchanged."""
    return value.tolist() if hasattr(value, "tolist") else value


def _validate_layer_sizes(field: Field, value: Any) -> tuple[float, ...]:
    if isinstance(value, numbers.Real):
        return (_validate_number(field, value),)
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise InputError(f"`{field.name}` must be a list such as [128, 128], not {value!r}")
    return tuple(_validate_number(field, size) for size in value)


def _validate_number(field: Field, value: Any) -> float:
    name, low, high = field.name, field.metadata["low"], field.metadata["high"]
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputError(f"`{name}` must be a number, not {value!r}")
    if not -MAX_FLOAT32 < cast(float, value) < MAX_FLOAT32:  # NaN fails this comparison too
        raise InputError(f"`{name}` must be a finite float32 number, not {value}")
    number = float(value)
    if not is_float(field):
        if not number.is_integer():
            raise InputError(f"`{name}` must be an integer, not {value}")
        number = int(number)
    if number < low:
        raise InputError(f"`{name}` must be at least {low}, not {number:,}")
    if number > high:
        message = f"`{name}` must be at most {high:,}, not {number:,}"
        if name == "buffer_size":
            gigabytes = number * MIN_TRANSITION_BYTES / 1e9
            message += f": each agent would need over {gigabytes:,.0f} GB of memory"
        raise InputError(message)
    return number
