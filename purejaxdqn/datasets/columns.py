"""`Columns`: a dataset's named arrays, whose shapes are known before their values are read."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from purejaxdqn import cgroups
from purejaxdqn.config.formatting import escape_unprintable
from purejaxdqn.errors import MAX_COUNT, InputError

REQUIRED_NAMES = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
MASK_NAMES = ("action_mask", "next_action_mask")
SPACES_NAME = "spaces"  # an optional JSON string in a file: the result of `describe_spaces`


class Header(NamedTuple):
    """The shape and dtype of one array, with the rows on its first axis."""

    shape: tuple[int, ...]
    dtype: np.dtype


class Columns(NamedTuple):
    """The arrays of a dataset. A leaf of a dict or tuple has a name such as "obs.prices"."""

    headers: dict[str, Header]
    read: Callable[[str], np.ndarray]  # from a key of `headers` to its values
    space_description: Mapping[str, Any] = {}  # as from `describe_spaces`, if the source has one

    @property
    def row_count(self) -> int:
        """The number of transitions."""
        return self.headers["reward"].shape[0]

    def format_names(self) -> str:
        """Return the names of all arrays, for a message."""
        return escape_unprintable(", ".join(self.headers)) or "none"

    def list_leaf_names(self, field: str) -> list[str]:
        """Return the names of the arrays of `field`, such as "obs"."""
        return [name for name in self.headers if name.partition(".")[0] == field]


def flatten_arrays(name: str, value: Any) -> dict[str, Any]:
    """Return the leaves of `value`, in nested mappings and tuples, with names that start `name`."""
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, tuple) and name.partition(".")[0] in ("obs", "next_obs"):
        items = list(enumerate(value))
    else:
        return {name: value}
    return {
        leaf_name: leaf
        for key, item in items
        for leaf_name, leaf in flatten_arrays(f"{name}.{key}", item).items()
    }


def check_headers(columns: Columns) -> None:
    """Check the names, dtypes, lengths and total size of `columns`, without reading any values.

    Raises:
        InputError: if an array is missing, is not numeric or has another length than `reward`, or
            if the arrays do not fit in memory.
    """
    headers = columns.headers
    for field in REQUIRED_NAMES:
        if not (field in headers or (field.endswith("obs") and columns.list_leaf_names(field))):
            raise InputError(
                f"the array {field} is missing; a dataset has {', '.join(REQUIRED_NAMES)}, but "
                f"this one has {columns.format_names()}"
            )
    fields = *REQUIRED_NAMES, *MASK_NAMES
    used = {name: headers[name] for field in fields for name in columns.list_leaf_names(field)}
    for name, header in used.items():
        if header.dtype.kind not in "biuf" or not header.shape:
            raise InputError(
                f"{escape_unprintable(name)} must be an array of real numbers with one row for "
                f"each transition, not {header.dtype}{list(header.shape)}; combine a list of "
                "arrays with numpy.stack, and store each key of a dict observation as obs.KEY"
            )
    for name, header in used.items():
        if header.shape[0] != columns.row_count:
            raise InputError(
                f"{escape_unprintable(name)} has {header.shape[0]:,} rows and reward has "
                f"{columns.row_count:,}, so row {min(header.shape[0], columns.row_count):,} is "
                "incomplete; every array must have one row for each transition"
            )
    check_memory(list(used.values()))
    if not 1 <= columns.row_count <= MAX_COUNT:
        raise InputError(f"it must have 1 to {MAX_COUNT:,} rows, not {columns.row_count:,}")


def check_memory(headers: list[Header]) -> None:
    """Raise `InputError` unless a dataset of arrays with these `headers` can be trained on."""
    # Converted, only images and booleans take under 4 bytes. The replay buffer is a second copy.
    stored_bytes = sum(
        math.prod(shape) * (1 if dtype == np.bool_ or (dtype == np.uint8 and len(shape) > 2) else 4)
        for shape, dtype in headers
    )
    largest_bytes = max(math.prod(shape) * dtype.itemsize for shape, dtype in headers)
    required_bytes, free_bytes = 2 * stored_bytes + largest_bytes, cgroups.get_available_bytes()
    if required_bytes > free_bytes:
        row_count = headers[0].shape[0]
        raise InputError(
            f"{row_count:,} rows need about {required_bytes / 1e9:,.1f} GB of memory, and "
            f"{free_bytes / 1e9:,.1f} GB is free; use at most "
            f"{row_count * free_bytes // required_bytes:,} rows"
        )
