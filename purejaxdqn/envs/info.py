"""The values of an environment's `info` that `log_info` turns into metrics."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from purejaxdqn.errors import InputError, suggest_name


def stack_info_values(info: Mapping[str, Any], names: tuple[str, ...], xp: Any = jnp) -> Any:
    """Return the values of `names` in `info`, as a float32 vector of the array module `xp`.

    Raises:
        InputError: if a name is missing, or its value is not a single number or boolean.
    """
    return xp.stack([_get_scalar(info, name, xp) for name in names])


def _get_scalar(info: Mapping[str, Any], name: str, xp: Any) -> Any:
    if name not in info:
        keys = sorted(map(str, info))
        hint = suggest_name(name, keys) or f"; its keys are {keys}"
        raise InputError(f"`log_info` {name} is not in the last info of an episode{hint}")
    value = info[name]
    is_numeric = isinstance(value, int | float) or (
        hasattr(value, "dtype") and jnp.isdtype(value.dtype, ("bool", "integral", "real floating"))
    )
    if not is_numeric or xp.size(value) != 1:
        raise InputError(f"`log_info` {name} must be a single number or boolean, not {value!r}")
    return xp.asarray(value, xp.float32).reshape(())
