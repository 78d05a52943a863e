"""Convert a dataset's columns to transitions. An error names the first invalid row, from 0."""

from typing import Any

import jax
import numpy as np

from purejaxdqn.config.formatting import escape_unprintable
from purejaxdqn.datasets.columns import MASK_NAMES, Columns
from purejaxdqn.datasets.spaces import Spaces, find_mask_name
from purejaxdqn.envs.actions import ACTION_LIST_KEY, MASK_LIKE_KEY, ActionSpace
from purejaxdqn.envs.base import Transition
from purejaxdqn.envs.observations import LeafSpec, Observation, ObservationSpace, format_path
from purejaxdqn.errors import InputError


def read_transitions(columns: Columns, spaces: Spaces) -> Transition:
    """Read and validate `columns`.

    Args:
        columns: the data, after `check_headers`.
        spaces: the observations and actions that it must have.

    Returns:
        NumPy arrays with a leading axis of rows, in the dtypes of `Env.step`'s transitions.

    Raises:
        InputError: if an array has another shape, or a value is not finite or out of range.
    """
    obs = _read_observations(columns, "", spaces.observations, np.zeros(columns.row_count, bool))
    action = _read_actions(columns, spaces.actions)
    reward = _to_float32("reward", _read_rows(columns, "reward", ()))
    terminated, truncated = (
        _to_boolean(name, _read_rows(columns, name, ())) for name in ("terminated", "truncated")
    )
    mask, next_mask = _read_masks(columns, spaces)
    if mask is not None and next_mask is not None:
        is_legal = mask[np.arange(len(action)), action]
        _check_values("action", spaces.actions.table[action], is_legal, "legal in its action mask")
        terminated = terminated | ~next_mask.any(axis=1)  # a state with no legal action is terminal
    next_obs = _read_observations(columns, "next_", spaces.observations, terminated)
    arrays: Any = (
        obs,
        action,
        reward,
        next_obs,
        terminated,
        truncated & ~terminated,
        mask,
        next_mask,
    )
    return Transition(*arrays)


def find_unflagged_ends(transitions: Transition) -> np.ndarray:
    """Return, for each row, whether it has no flag although the next row does not continue it."""
    is_continued = np.ones(len(transitions.reward), bool)
    is_continued[-1] = False
    leaves = map(jax.tree.leaves, (transitions.obs, transitions.next_obs))
    for obs, next_obs in zip(*leaves, strict=True):
        is_continued[:-1] &= (obs[1:] == next_obs[:-1]).all(axis=tuple(range(1, obs.ndim)))
    return np.asarray(~is_continued & ~transitions.done)


def _read_rows(columns: Columns, name: str, row_shape: tuple[int, ...]) -> np.ndarray:
    """Return the array `name` with rows of `row_shape`. Axes of length 1 may differ."""
    label = escape_unprintable(name)
    if name not in columns.headers:
        raise InputError(f"the array {label} is missing; this dataset has {columns.format_names()}")
    row_count, *actual = columns.headers[name].shape
    if [size for size in actual if size != 1] != [size for size in row_shape if size != 1]:
        raise InputError(
            f"{label} has shape {(row_count, *actual)}, so row 0 has shape {tuple(actual)}; each "
            f"row must be one transition's {label}, of shape {row_shape}"
        )
    return columns.read(name).reshape(row_count, *row_shape)


def _read_actions(columns: Columns, space: ActionSpace) -> np.ndarray:
    """Return the index of each row's action, which is stored as the environment takes it."""
    actions = _read_rows(columns, "action", space.counts.shape)
    offsets = actions.astype(np.float64) - space.start
    is_valid = (offsets >= 0) & (offsets < space.counts) & (offsets == np.floor(offsets))
    first, last = space.to_env_action(0), space.to_env_action(space.size - 1)
    _check_values("action", actions, is_valid, f"an integer from {first} to {last}")
    multi_index = tuple(offsets.reshape(len(actions), -1).T.astype(np.int64))
    return np.asarray(np.ravel_multi_index(multi_index, space.flat_counts), np.int32)


def _read_masks(columns: Columns, spaces: Spaces) -> list[np.ndarray] | list[None]:
    """Return the legal actions at `obs` and at `next_obs`, or twice None if all always are."""
    name = find_mask_name(columns)
    if name is None:
        if spaces.has_masks or _has_misnamed_mask(columns, spaces.actions):
            raise InputError(
                f"some actions can be illegal, so it needs the arrays {' and '.join(MASK_NAMES)}, "
                f"with 1 for each legal action; it has {columns.format_names()}"
            )
        return [None, None]
    masks = []
    for mask_name in (name, f"next_{name}"):
        values = _read_rows(columns, mask_name, columns.headers[name].shape[1:])
        mask = _to_boolean(mask_name, values)
        if not spaces.has_masks:
            _check_values(mask_name, values, mask, "1, because `env` has no illegal actions")
        masks.append(spaces.actions.to_boolean_mask(mask, batch_axes=1))
    return masks if spaces.has_masks else [None, None]


def _has_misnamed_mask(columns: Columns, space: ActionSpace) -> bool:
    return any(
        (MASK_LIKE_KEY.fullmatch(name.lower()) or ACTION_LIST_KEY.fullmatch(name.lower()))
        and header.shape[1:] == (space.size,)
        for name, header in columns.headers.items()
    )


def _read_observations(
    columns: Columns, prefix: str, space: ObservationSpace, is_terminal: np.ndarray
) -> Observation:
    """Return `obs` or `next_obs`. Where `is_terminal`, a category may be outside its range."""
    leaves, field = [], f"{prefix}obs"
    # `numpy.array` stores a tuple of integers, such as Blackjack's observation, as one row.
    is_flat_tuple = field in columns.headers and all(
        path == (index,) and not leaf.shape
        for index, (path, leaf) in enumerate(space.by_path.items())
    )
    for path, leaf in space.by_path.items():
        name = prefix + format_path(path)
        if is_flat_tuple:
            values = _read_rows(columns, field, (len(space.by_path),))[:, path[0]]
        else:
            values = _read_rows(columns, name, leaf.shape)
        leaves.append(_convert_leaf(name, values, leaf, is_terminal))
    return space.from_arrays(leaves)


def _convert_leaf(
    name: str, values: np.ndarray, leaf: LeafSpec, is_terminal: np.ndarray
) -> np.ndarray:
    if leaf.storage_dtype == np.float32:
        return _to_float32(name, values)
    if leaf.storage_dtype == np.bool_:
        return _to_boolean(name, values)
    with np.errstate(invalid="ignore"):
        converted: np.ndarray = values.astype(leaf.storage_dtype, copy=False)
    if leaf.counts is not None:
        is_in_range = leaf.contains(converted) | is_terminal.reshape(-1, *[1] * len(leaf.shape))
        expected = f"an integer from {leaf.format_range()}"
        _check_values(name, values, (converted == values) & is_in_range, expected)
    elif converted is not values:
        _check_values(name, values, converted == values, "an integer from 0 to 255")
    return converted


def _to_float32(name: str, values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        converted = values.astype(np.float32, copy=False)
    _check_values(name, values, np.isfinite(converted), "finite in float32")
    return converted


def _to_boolean(name: str, values: np.ndarray) -> np.ndarray:
    converted = values.astype(np.bool_, copy=False)
    _check_values(name, values, converted == values, "0 or 1")
    return converted


def _check_values(name: str, values: np.ndarray, is_valid: np.ndarray, expected: str) -> None:
    """Raise `InputError` for the first of `values` where `is_valid` is false."""
    if is_valid.all():
        return
    row, *index = map(int, np.unravel_index(is_valid.argmin(), is_valid.shape))
    invalid_row_count = np.sum(~is_valid.reshape(len(is_valid), -1).all(axis=1))
    others = f" ({invalid_row_count:,} rows are invalid)" if invalid_row_count > 1 else ""
    raise InputError(
        f"in row {row}, {escape_unprintable(name)}{index or ''} is {values[row, *index]}, but it "
        f"must be {expected}{others}"
    )
