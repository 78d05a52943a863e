"""Copy an environment's values to the callback's buffers, and reject any that a cast would change.

These functions run at every step, so their common cases avoid NumPy calls.
"""

import math
from typing import Any

import numpy as np

from purejaxdqn.envs.gymnasium.errors import InvalidValueError
from purejaxdqn.envs.observations import LeafSpec, Path, format_element, format_path
from purejaxdqn.errors import MAX_FLOAT32

MAX_PYTHON_SUM_SIZE = 64  # up to this size, summing a list is faster than a NumPy call
FLOAT32 = np.dtype(np.float32)
FINITE_REQUIREMENT = "it must be finite in float32"


def check_reward(reward: Any) -> float:
    """Return `reward` as a float, or raise `InvalidValueError` unless it is finite in float32."""
    value = float(reward)
    if not -MAX_FLOAT32 < value < MAX_FLOAT32:
        raise InvalidValueError(f"reward = {value}", FINITE_REQUIREMENT)
    return value


def write_leaf(buffer: np.ndarray, index: Any, value: Any, path: Path, leaf_spec: LeafSpec) -> None:
    """Set `buffer[index]` to `value`, the leaf of an observation at `path`.

    Raises:
        InvalidValueError: if `value` does not have the shape of `leaf_spec`, is not finite, is
            outside its categories, or is changed by the cast to an integer or boolean `buffer`.
    """
    if type(value) is int and value in leaf_spec.scalar_categories:
        buffer[index] = value
        return
    array = np.asarray(value)
    # A single element is accepted in any shape.
    if array.shape != leaf_spec.shape and (array.size != 1 or math.prod(leaf_spec.shape) != 1):
        raise InvalidValueError(
            f"{format_path(path)} of shape {array.shape}",
            f"its observation_space declares {leaf_spec.shape}",
        )
    if array.dtype is buffer.dtype:
        buffer[index] = stored = array
    else:
        with np.errstate(all="ignore"):
            stored = array.astype(buffer.dtype)
        buffer[index] = stored.reshape(leaf_spec.shape)

    if buffer.dtype == FLOAT32:
        if stored.size <= MAX_PYTHON_SUM_SIZE and math.isfinite(sum(stored.ravel().tolist())):
            return
        if not (is_valid := np.isfinite(stored)).all():
            raise InvalidValueError(_describe_element(array, is_valid, path), FINITE_REQUIREMENT)
    elif stored is not array and not (is_valid := stored == array).all():
        raise InvalidValueError(
            _describe_element(array, is_valid, path),
            f"its observation_space declares {_describe_domain(buffer.dtype)}; return such "
            "values, or declare a Box of float32",
        )
    elif leaf_spec.counts is not None and not (is_valid := leaf_spec.contains(stored)).all():
        raise InvalidValueError(
            _describe_element(array, is_valid, path),
            f"that is outside {leaf_spec.format_range()}, which its observation_space declares; "
            "widen the space, or declare a Box of float32",
        )


def _describe_element(array: np.ndarray, is_valid: Any, path: Path) -> str:
    """Name the first invalid element, as in "obs.prices[3] = nan"."""
    index = np.unravel_index(np.argmin(is_valid), array.shape)
    return f"{format_element(path, index)} = {array[index]!s}"


def _describe_domain(dtype: np.dtype) -> str:
    if dtype == np.uint8:
        return "uint8, integers from 0 to 255"
    return "0 or 1" if dtype == np.bool_ else "integer categories"
