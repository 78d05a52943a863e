"""The spaces of a dataset, and their description as plain values.

A run without an environment stores that description as its `env_params`, so its policies load
without the data.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from flax.traverse_util import unflatten_dict

from purejaxdqn.config.formatting import escape_unprintable
from purejaxdqn.datasets.columns import Columns, Header
from purejaxdqn.envs.actions import MASK_KEY, ActionSpace
from purejaxdqn.envs.base import EnvSpec
from purejaxdqn.envs.observations import LeafSpec, ObservationSpace, format_path
from purejaxdqn.envs.spaces import convert_observation_space
from purejaxdqn.envs.validation import ensure, report_invalid_component
from purejaxdqn.errors import InputError

DESCRIPTION_KEYS = ("observations", "action_counts", "action_start", "tuple_actions", "has_masks")
MAX_INFERRED_COUNT = 10_000  # of actions or categories; a higher value is more likely no index


class Spaces(NamedTuple):
    """What a dataset's rows must match."""

    observations: ObservationSpace
    actions: ActionSpace
    has_masks: bool

    @staticmethod
    def from_spec(spec: EnvSpec) -> Spaces:
        """Return the spaces of an environment's `spec`."""
        return Spaces(spec.observations, spec.actions, spec.has_masks)


def describe_spaces(spaces: Spaces) -> dict[str, Any]:
    """Return `spaces` as JSON values, with the keys `DESCRIPTION_KEYS`."""
    leaves = spaces.observations.by_path.items()
    return {
        "observations": {format_path(path): _describe_leaf(leaf) for path, leaf in leaves},
        "action_counts": spaces.actions.counts.tolist(),
        "action_start": spaces.actions.start.tolist(),
        "tuple_actions": spaces.actions.is_tuple,
        "has_masks": spaces.has_masks,
    }


def parse_spaces(description: Mapping[str, Any]) -> Spaces:
    """Invert `describe_spaces`.

    Raises:
        InputError: if `description` is incomplete or invalid.
    """
    with report_invalid_component("`env_params`"):
        ensure(
            description.keys() == set(DESCRIPTION_KEYS),
            f"without `env`, they describe the spaces of `dataset` by {', '.join(DESCRIPTION_KEYS)}"
            f", but they have {', '.join(description) or 'no keys'}",
        )
        leaves = {name: _parse_leaf(**leaf) for name, leaf in description["observations"].items()}
        counts, start = np.asarray(description["action_counts"]), description["action_start"]
        space: Any = (
            gymnasium.spaces.MultiDiscrete(counts, start=np.broadcast_to(start, counts.shape))
            if counts.ndim
            else gymnasium.spaces.Discrete(description["action_counts"], start=start)
        )
        if description["tuple_actions"]:
            space = gymnasium.spaces.Tuple([space[index] for index in range(len(counts))])
        return Spaces(
            ObservationSpace(_restore_tuples(unflatten_dict(leaves, sep=".")["obs"])),
            ActionSpace.from_space(space),
            bool(description["has_masks"]),
        )


def infer_description(
    columns: Columns, overrides: Mapping[str, Any], dropped_keys: tuple[str, ...]
) -> dict[str, Any]:
    """Return the description of the spaces of `columns`, for a run without an environment.

    Args:
        columns: the data. Its own description is used, as far as that matches its arrays.
        overrides: entries of the description that the user set, and optionally
            `observation_count`, the number of categories of an `obs` that is one integer.
        dropped_keys: the top-level keys of a dict observation to omit.

    Raises:
        InputError: if an observation has no supported space, a dropped key does not exist, or
            the actions do not determine their space.
    """
    description = {**columns.space_description, **overrides}
    shapes = {name: columns.headers[name].shape[1:] for name in columns.list_leaf_names("obs")}
    leaves = description.get("observations", {})
    if "observations" not in overrides:
        if {name: tuple(leaf["shape"]) for name, leaf in leaves.items()} != shapes:
            leaves = dict.fromkeys(shapes)
        if _is_category(columns.headers.get("obs")) and "observation_count" in description:
            leaves = {"obs": _infer_leaf(columns, "obs", description.pop("observation_count"))}
    for key in dropped_keys:
        kept = {name: leaves[name] for name in leaves if name.split(".")[1:2] != [key]}
        if len(kept) in (0, len(leaves)):
            raise InputError(f"`drop_obs` {key} must be one of several keys of obs: {list(shapes)}")
        leaves = kept
    description["observations"] = {
        name: leaf or _infer_leaf(columns, name) for name, leaf in leaves.items()
    }
    start = description.setdefault("action_start", 0)
    if "action_counts" not in description:
        description["action_counts"] = _count_actions(columns, start)
    description.setdefault("tuple_actions", False)
    if "has_masks" not in overrides:
        description["has_masks"] = bool(find_mask_name(columns) or description.get("has_masks"))
    return description


def find_mask_name(columns: Columns) -> str | None:
    """Return the name of the array of `columns` that holds the legal actions at `obs`, if any."""
    return next((name for name in (MASK_KEY, f"obs.{MASK_KEY}") if name in columns.headers), None)


def _describe_leaf(leaf: LeafSpec) -> dict[str, Any]:
    description: dict[str, Any] = {
        "shape": list(leaf.shape),
        "dtype": np.dtype(leaf.env_dtype).name,
        "storage_dtype": np.dtype(leaf.storage_dtype).name,
    }
    if leaf.counts is not None:
        description |= {"counts": leaf.counts.tolist(), "start": np.asarray(leaf.start).tolist()}
    flags = {"channels_first": leaf.channels_first, "frames_first": leaf.frames_first}
    return description | {name: True for name, is_set in flags.items() if is_set}


def _parse_leaf(
    shape: list[int],
    dtype: str,
    storage_dtype: str,
    counts: Any = None,
    start: Any = 0,
    **flags: bool,
) -> LeafSpec:
    counts = None if counts is None else np.asarray(counts, np.int64)
    storage_type = np.dtype(storage_dtype).type
    return LeafSpec(tuple(shape), np.dtype(dtype), storage_type, counts, np.asarray(start), **flags)


def _restore_tuples(tree: Any) -> Any:
    """Convert each dict in `tree` whose keys are "0", "1" and so on to a tuple."""
    if not isinstance(tree, dict):
        return tree
    indices = list(map(str, range(len(tree))))
    if tree.keys() == set(indices):
        return tuple(_restore_tuples(tree[index]) for index in indices)
    return {key: _restore_tuples(value) for key, value in tree.items()}


def _is_category(header: Header | None) -> bool:
    return header is not None and len(header.shape) == 1 and header.dtype.kind in "iu"


def _infer_leaf(columns: Columns, name: str, category_count: Any = None) -> dict[str, Any]:
    """A single integer is a category, as in `Discrete`. Every other leaf is a `Box`."""
    header = columns.headers[name]
    if not _is_category(header):
        dtype = np.float32 if header.dtype.kind == "f" else header.dtype.type
        with report_invalid_component(escape_unprintable(name)):
            box = gymnasium.spaces.Box(0, 1, header.shape[1:], dtype)
            return _describe_leaf(convert_observation_space(box).leaf_specs)
    values = columns.read(name)
    start, last = min(int(values.min()), 0), max(int(values.max()), 0)
    if f"next_{name}" in columns.headers:
        last = max(last, int(np.nan_to_num(columns.read(f"next_{name}")).max()))
    if category_count is None and last - start >= MAX_INFERRED_COUNT:
        raise InputError(
            f"{escape_unprintable(name)} has integers from {start:,} to {last:,}, which are too "
            "many to be categories; store a quantity as float, or omit it with `drop_obs`"
        )
    with report_invalid_component("`env_params` observation_count"):
        count = last - start + 1 if category_count is None else category_count
        space: Any = gymnasium.spaces.Discrete(count, start=start)
        return _describe_leaf(convert_observation_space(space).leaf_specs)


def _count_actions(columns: Columns, start: Any) -> Any:
    """Return the number of values from `start` to the maximum, in each dimension of `action`."""
    actions = columns.read("action")
    if actions.shape[1:] == (1,):
        actions = actions[:, 0]
    mask_name = find_mask_name(columns)
    if mask_name and actions.ndim == 1:
        return columns.headers[mask_name].shape[-1]
    if actions.ndim == 2 and np.isin(actions, (0, 1)).all() and (actions.sum(axis=1) == 1).all():
        raise InputError(
            "every row of action is one-hot; store action.argmax(axis=1), or set `env_params` "
            "action_counts if its columns are separate actions"
        )
    # Validation reports the row of a value that is not finite or not an integer.
    offsets = np.nan_to_num(actions.astype(np.float64) - start, posinf=0, neginf=0)
    for column in offsets.reshape(len(offsets), -1).T:
        _check_action_range(actions, column)
    return (offsets.max(axis=0) + 1).astype(int).tolist()


def _check_action_range(actions: np.ndarray, offsets: np.ndarray) -> None:
    """Reject one dimension's `offsets` from the start, if most of their range is never logged.

    The agent has no data on such actions, and could select them.
    """
    if offsets.min() < 0:
        row = int(offsets.argmin())
        raise InputError(
            f"in row {row}, action is {actions[row]}, which is below the first action; if it is "
            "valid, set `env_params` action_start"
        )
    row, logged_count = int(offsets.argmax()), len(np.unique(offsets))
    if offsets[row] >= min(2 * logged_count, MAX_INFERRED_COUNT):
        raise InputError(
            f"in row {row}, action is {actions[row]}, but only {logged_count:,} distinct actions "
            "are logged; if it is valid, set `env_params` action_counts or action_start"
        )
