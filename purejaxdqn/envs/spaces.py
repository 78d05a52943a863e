"""Build an `ObservationSpace` from a library's space, or from an example observation."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from purejaxdqn.envs.observations import MAX_CHANNELS, LeafSpec, ObservationSpace
from purejaxdqn.envs.validation import ensure

MAX_ONE_HOT_SIZE = 1_000_000
MAX_CATEGORY_START = 2**23  # the replay buffer stores categories as float32, exact up to 2**24


# Many packages define their own copies of Gym's spaces, so a space is recognised by its attributes.
def is_discrete(space: Any) -> bool:
    """Return whether `space` describes one integer with `space.n` values."""
    return hasattr(space, "n") and not getattr(space, "shape", ())


def is_multi_discrete(space: Any) -> bool:
    """Return whether `space` describes an array of integers with `space.nvec` values each."""
    return hasattr(space, "nvec")


def is_box(space: Any) -> bool:
    """Return whether `space` describes numbers from `space.low` to `space.high`."""
    return hasattr(space, "low") and hasattr(space, "high")


def convert_observation_space(space: Any) -> ObservationSpace:
    """Convert a Gymnasium `space`, with the shapes and dtypes that it declares.

    Raises:
        AssertionError: if the space is not supported.
    """
    return ObservationSpace(_convert_space(space))


def infer_observation_space(example: Any, space: Any, is_binary: bool = False) -> ObservationSpace:
    """Describe a JAX environment's observations from an example, since its space can be wrong.

    Args:
        example: an observation, or its shapes and dtypes.
        space: the declared space, or None. It only identifies the categorical leaves.
        is_binary: whether an observation that is a single array holds only 0 and 1.

    Raises:
        AssertionError: if a leaf is not supported.
    """
    return ObservationSpace(_infer_leaf_specs(example, space, is_binary))


def _convert_space(space: Any) -> Any:
    if isinstance(space, gymnasium.spaces.Dict):
        return {key: _convert_space(subspace) for key, subspace in space.spaces.items()}
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(map(_convert_space, space.spaces))
    if categorical_spec := _make_categorical_spec(space):
        return categorical_spec
    if not isinstance(space, gymnasium.spaces.Box):
        raise AssertionError(
            "observation_space must be Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or "
            f"Tuple of those, not {space}"
        )
    shape, dtype = space.shape, np.dtype(space.dtype)
    leaf_spec = _make_numeric_spec(shape, dtype)
    ends_in_image_axes = len(shape) in (2, 3) and min(shape[-2:]) > MAX_CHANNELS
    if ends_in_image_axes and len(shape) == 3 and shape[0] <= MAX_CHANNELS:  # as stacked frames are
        return dataclasses.replace(leaf_spec, channels_first=True)
    if ends_in_image_axes and len(shape) == 2 and dtype == np.uint8:  # a greyscale image
        return dataclasses.replace(leaf_spec, channels_first=True, storage_dtype=np.uint8)
    return leaf_spec


def _infer_leaf_specs(example: Any, space: Any, is_binary: bool = False) -> Any:
    if dataclasses.is_dataclass(example):
        example = vars(example)
    subspaces: Any = getattr(space, "spaces", None)
    if isinstance(example, Mapping):
        by_key = subspaces if isinstance(subspaces, Mapping) else {}
        return {key: _infer_leaf_specs(value, by_key.get(key)) for key, value in example.items()}
    if isinstance(example, tuple | list):
        by_index = dict(enumerate(subspaces)) if isinstance(subspaces, tuple | list) else {}
        return tuple(
            _infer_leaf_specs(value, by_index.get(index)) for index, value in enumerate(example)
        )
    if np.issubdtype(example.dtype, np.integer):
        categorical_spec = _make_categorical_spec(space)
        if categorical_spec and categorical_spec.shape == example.shape:
            return categorical_spec
    leaf_spec = _make_numeric_spec(example.shape, example.dtype)
    return dataclasses.replace(leaf_spec, storage_dtype=np.bool_) if is_binary else leaf_spec


def _make_categorical_spec(space: Any) -> LeafSpec | None:
    """Return the spec of a Discrete, MultiDiscrete or MultiBinary `space`, and otherwise None."""
    if isinstance(space, gymnasium.spaces.MultiBinary):
        return LeafSpec(space.shape, np.dtype(np.int8), np.bool_)
    if is_discrete(space):
        counts = np.asarray(space.n, np.int64)
    elif is_multi_discrete(space):
        counts = np.asarray(space.nvec, np.int64)
    else:
        return None
    start = np.asarray(getattr(space, "start", 0), np.int64)
    has_valid_size = counts.min() >= 1 and counts.sum() <= MAX_ONE_HOT_SIZE
    ensure(
        bool(has_valid_size and np.abs(start).max() < MAX_CATEGORY_START),
        f"a categorical observation is one-hot encoded, so it must have 1 to {MAX_ONE_HOT_SIZE:,} "
        f"categories that start within ±{MAX_CATEGORY_START:,}, not {counts.sum():,} from "
        f"{start.min():,}; for a numeric observation, use Box",
    )
    return LeafSpec(counts.shape, np.dtype(np.int64), np.int32, counts, start)


def _make_numeric_spec(shape: tuple[int, ...], dtype: np.dtype) -> LeafSpec:
    ensure(
        math.prod(shape) > 0 and not np.issubdtype(dtype, np.complexfloating),
        f"an observation must hold real numbers, but a leaf is {dtype}{list(shape)}",
    )
    keeps_dtype = dtype == np.bool_ or (dtype == np.uint8 and len(shape) == 3)
    return LeafSpec(shape, dtype, dtype.type if keeps_dtype else np.float32)
