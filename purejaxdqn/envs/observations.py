"""How an observation is stored, and how it is encoded as the network's input.

An observation is a pytree of dicts and tuples, whose leaves are arrays.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Observation = Any  # an array, or plain dicts and tuples of arrays
Path = tuple[Any, ...]  # the keys and indices that lead to one leaf

MAX_CHANNELS = 16  # a longer axis is an image's height or width


@dataclasses.dataclass(frozen=True, eq=False)
class LeafSpec:
    """The description of one leaf of an observation.

    Attributes:
        shape: without a batch axis.
        env_dtype: the dtype that the environment returns.
        storage_dtype: the dtype in an `Episode` and in the replay buffer: bool for binary values,
            uint8 for images, int32 for categories, and float32 for all others.
        counts: the number of categories of each element, or None if the leaf is not categorical.
        start: the first category of each element.
        channels_first: whether the leaf is an image whose last axes are height and width.
        frames_first: whether the shape is (frames, height, width, channels).
    """

    shape: tuple[int, ...]
    env_dtype: np.dtype
    storage_dtype: type
    counts: np.ndarray | None = None
    start: Any = 0
    channels_first: bool = False
    frames_first: bool = False

    @property
    def is_continuous(self) -> bool:
        """Whether the leaf is neither categorical nor binary."""
        return self.counts is None and self.storage_dtype != np.bool_

    @property
    def one_hot_columns(self) -> tuple[np.ndarray, np.ndarray]:
        """For each column of the one-hot encoding, an element's flat index and its category."""
        assert self.counts is not None
        offsets = np.concatenate([np.arange(count) for count in self.counts.flat])
        element_indices = np.repeat(np.arange(self.counts.size), self.counts.ravel())
        starts = np.broadcast_to(self.start, self.shape).ravel()
        return element_indices, offsets + starts[element_indices]

    @functools.cached_property
    def scalar_categories(self) -> range:
        """The values of a `Discrete` space. Empty for any other space."""
        if self.counts is None or self.shape:
            return range(0)
        return range(int(self.start), int(self.start + self.counts))

    def to_input(self, batch: Array) -> Array:
        """Encode a `batch` of stored values as float32.

        Categories become one-hot, uint8 is scaled to [0, 1], and an image's channels move last.
        """
        batch_size = len(batch)
        if self.counts is not None and not self.shape:
            offsets = batch.astype(jnp.int32) - int(self.start)
            return jax.nn.one_hot(offsets, int(self.counts), dtype=jnp.float32)
        if self.counts is not None:
            element_indices, categories = self.one_hot_columns
            elements = batch.reshape(batch_size, -1)[:, element_indices]
            return (elements == categories).astype(jnp.float32)
        if self.channels_first:
            batch = jnp.moveaxis(batch.reshape(batch_size, -1, *self.shape[-2:]), 1, -1)
        if self.frames_first:
            batch = jnp.moveaxis(batch, 1, -2).reshape(batch_size, *self.shape[1:3], -1)
        return batch / np.float32(255 if self.storage_dtype == np.uint8 else 1)

    def contains(self, value: Any) -> Any:
        """Return whether each element of a categorical `value` is in its range."""
        assert self.counts is not None
        return (value >= self.start) & (value < self.start + self.counts)

    def is_outside(self, value: Any) -> Any:
        """Return whether any element of a categorical `value` is outside its range."""
        return (~self.contains(value)).any()

    def format_range(self) -> str:
        """Return the range of a categorical leaf, such as "0 to 4"."""
        assert self.counts is not None
        return f"{self.start} to {self.start + self.counts - 1}"


@dataclasses.dataclass(frozen=True, eq=False)
class ObservationSpace:
    """The description of a whole observation. The order of a dict's keys has no effect."""

    leaf_specs: Any  # a pytree with the structure of an observation, and a `LeafSpec` at each leaf

    @functools.cached_property
    def by_path(self) -> dict[Path, LeafSpec]:
        """The spec of each leaf, in the order of `jax.tree.leaves`."""
        return {
            tuple(key.key if hasattr(key, "key") else key.idx for key in key_path): leaf_spec
            for key_path, leaf_spec in jax.tree.leaves_with_path(self.leaf_specs)
        }

    @property
    def has_categories(self) -> bool:
        """Whether any leaf is categorical."""
        return any(leaf_spec.counts is not None for leaf_spec in self.by_path.values())

    @property
    def has_frame_stacks(self) -> bool:
        """Whether any leaf is 4-D."""
        return any(len(leaf_spec.shape) == 4 for leaf_spec in self.by_path.values())

    @property
    def has_continuous_leaves(self) -> bool:
        """Whether any leaf is neither categorical nor binary."""
        return any(leaf_spec.is_continuous for leaf_spec in self.by_path.values())

    def merge_frame_stacks(self) -> ObservationSpace:
        """Return a copy that encodes each 4-D stack of frames as one image with all channels."""
        return ObservationSpace(jax.tree.map(_merge_frames, self.leaf_specs))

    def map(self, function: Callable[[LeafSpec, Any], Any], obs: Any) -> Observation:
        """Apply `function(leaf spec, value)` to each leaf of `obs`, and return a plain pytree.

        `obs` may have the environment's containers, such as lists and dataclasses.
        """
        leaves = [function(spec, get_leaf(obs, path)) for path, spec in self.by_path.items()]
        return self.from_arrays(leaves)

    def from_arrays(self, arrays: Any) -> Observation:
        """Return the observation whose leaves are `arrays`, in the order of `by_path`."""
        return jax.tree.unflatten(self._tree_structure, arrays)

    def to_stored(self, obs: Any) -> Observation:
        """Convert the environment's `obs` to a plain pytree of the stored dtypes."""
        return self.map(
            lambda leaf_spec, value: jnp.asarray(value).astype(leaf_spec.storage_dtype), obs
        )

    def to_inputs(self, batch: Observation) -> Observation:
        """Encode a `batch` of stored observations for the network; see `LeafSpec.to_input`."""
        return self.map(LeafSpec.to_input, batch)

    def is_outside(self, obs: Observation) -> Array:
        """Return whether any category of `obs` is outside its range. Requires `has_categories`."""
        flags = [
            leaf_spec.is_outside(get_leaf(obs, path))
            for path, leaf_spec in self.by_path.items()
            if leaf_spec.counts is not None
        ]
        return functools.reduce(jnp.logical_or, flags)

    @functools.cached_property
    def _tree_structure(self) -> Any:
        return jax.tree.structure(self.leaf_specs)


def get_leaf(obs: Any, path: Path) -> Any:
    """Return the value at `path` in `obs`. The fields of a dataclass or named tuple are keys."""
    for key in path:
        is_field = dataclasses.is_dataclass(obs) or key in getattr(obs, "_fields", ())
        obs = getattr(obs, key) if is_field else obs[key]
    return obs


def format_path(path: Path) -> str:
    """Return the name of the leaf at `path`, such as "obs" or "obs.prices"."""
    return ".".join(["obs", *map(str, path)])


def format_element(path: Path, index: tuple[Any, ...]) -> str:
    """Return the name of the element at `index` of the leaf at `path`, such as "obs.prices[3]"."""
    subscript = str([int(axis_index) for axis_index in index]) if index else ""
    return format_path(path) + subscript


def _merge_frames(leaf_spec: LeafSpec) -> LeafSpec:
    if len(leaf_spec.shape) != 4 or leaf_spec.counts is not None:
        return leaf_spec
    if leaf_spec.env_dtype == np.uint8 and leaf_spec.is_continuous:
        leaf_spec = dataclasses.replace(leaf_spec, storage_dtype=np.uint8)
    if (
        leaf_spec.shape[1] <= MAX_CHANNELS < leaf_spec.shape[-1]
    ):  # (frames, channels, height, width)
        return dataclasses.replace(leaf_spec, channels_first=True)
    return dataclasses.replace(leaf_spec, frames_first=True)
