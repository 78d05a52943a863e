"""The mapping between the agent's action indices and an environment's actions and masks."""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxdqn.envs.spaces import is_discrete, is_multi_discrete
from purejaxdqn.envs.validation import ensure
from purejaxdqn.errors import InputError

MASK_KEY = "action_mask"  # in `info`, or in a dict observation
MAX_DISCRETE_ACTIONS = 1_000_000
MAX_JOINT_ACTIONS = 10_000  # of a space with several dimensions
# Keys under which other libraries pass legal actions. Either may also mean something else.
MASK_LIKE_KEY = re.compile(r"(.*_)?masks?")
ACTION_LIST_KEY = re.compile(r"(in|il)?(legal|valid|avail|available|allowed)_?(actions|moves)")


@dataclasses.dataclass(frozen=True, eq=False)
class ActionSpace:
    """Enumerates an environment's actions from 0, in row-major order of their dimensions.

    Attributes:
        counts: the number of values in each dimension; a scalar for `Discrete`.
        start: the first value in each dimension.
        is_tuple: whether the environment takes a tuple, and not an array.
        dtype: of an array action.
    """

    counts: np.ndarray
    start: np.ndarray
    is_tuple: bool
    dtype: Any

    @staticmethod
    def from_space(space: Any) -> ActionSpace:
        """Convert a `space` of Gymnasium, of gymnax, or of a package that imitates them.

        Raises:
            AssertionError: if the space is not discrete, or has no actions or too many.
        """
        subspaces: Any = getattr(space, "spaces", None)
        is_tuple = isinstance(subspaces, tuple | list)
        counts: Any
        if is_discrete(space):
            counts, start = space.n, getattr(space, "start", 0)
        elif is_multi_discrete(space):
            counts, start = space.nvec, getattr(space, "start", 0)
        elif isinstance(space, gymnasium.spaces.MultiBinary):
            counts, start = np.full(space.shape, 2), 0
        elif is_tuple and subspaces and all(map(is_discrete, subspaces)):
            counts = [subspace.n for subspace in subspaces]
            start = [getattr(subspace, "start", 0) for subspace in subspaces]
        else:
            shape = getattr(space, "shape", None)
            raise AssertionError(
                "its action_space must be Discrete, MultiDiscrete, MultiBinary or a Tuple of "
                f"Discrete, because DQN maximises over all actions, not "
                f"{type(space).__module__}.{type(space).__name__}"
                + (f" with shape {shape}" if shape else "")
            )
        actions = ActionSpace(
            counts=np.asarray(counts, np.int64),
            start=np.asarray(start, np.int64),
            is_tuple=is_tuple,
            dtype=getattr(space, "dtype", None) or np.int64,
        )
        max_size = MAX_JOINT_ACTIONS if actions.counts.ndim else MAX_DISCRETE_ACTIONS
        ensure(
            bool(actions.counts.min() >= 1 and actions.size <= max_size),
            f"its action_space must have 1 to {max_size:,} actions, because DQN maximises over "
            f"all of them, but it has {actions.size:,}",
        )
        return actions

    @functools.cached_property
    def flat_counts(self) -> tuple[int, ...]:
        """`counts` as a flat tuple."""
        return tuple(self.counts.ravel().tolist())

    @functools.cached_property
    def size(self) -> int:
        """The number of action indices."""
        return math.prod(self.flat_counts)

    @functools.cached_property
    def is_index_space(self) -> bool:
        """Whether the environment's actions equal their indices."""
        return self.counts.ndim == 0 and bool(self.start == 0)

    @functools.cached_property
    def table(self) -> np.ndarray:
        """The environment's action for each index, with shape (size, *counts.shape)."""
        return (self._offsets.reshape(-1, *self.counts.shape) + self.start).astype(self.dtype)

    def to_env_action(self, index: int) -> Any:
        """Return the environment's action for `index`: an int, a tuple or a new array."""
        if self.is_index_space:
            return index
        action = self.table[index]
        if self.is_tuple:
            return tuple(action.tolist())
        return action.copy() if action.ndim else int(action)

    def to_index(self, action: Any) -> int:
        """Return the index of the environment's `action`, or raise `InputError` if it has none."""
        array = np.asarray(action)
        if array.shape == self.counts.shape and array.dtype.kind in "biuf":
            offsets = array - self.start
            if ((offsets >= 0) & (offsets < self.counts) & (offsets % 1 == 0)).all():
                multi_index = offsets.astype(int).ravel().tolist()
                return int(np.ravel_multi_index(multi_index, self.flat_counts))
        first, last = self.to_env_action(0), self.to_env_action(self.size - 1)
        raise InputError(f"{action!r} is not an action: the actions range from {first} to {last}")

    def sample_index(self, key: Array, mask: Array | None = None) -> Array:
        """Return a uniformly random index, among those where `mask` is true if there is one."""
        if mask is not None:
            return jax.random.categorical(key, jnp.log(mask)).astype(jnp.int32)
        return jax.random.randint(key, (), 0, self.size, jnp.int32)

    def to_boolean_mask(self, mask: Any, batch_axes: int = 0, xp: Any = np) -> Any:
        """Convert an environment's `mask` to booleans of shape (*batch, size).

        Args:
            mask: a value for each index, either flat or with the shape `flat_counts`. Or a mask for
                each dimension, either in a sequence or concatenated.
            batch_axes: the number of leading batch axes.
            xp: the array module, `numpy` or `jax.numpy`.

        Raises:
            InputError: if `mask` has none of those forms, or its form is ambiguous.
        """
        counts = self.flat_counts
        if self.counts.ndim and _is_mask_per_dimension(mask, counts, batch_axes):
            if counts != (2, 2) or isinstance(mask, tuple):
                return self._combine_masks(xp.concatenate(list(map(xp.asarray, mask)), axis=-1))
        elif len(counts) > 1 and isinstance(mask, tuple):
            raise InputError(f"a tuple of action masks must have the lengths {counts}")
        mask = xp.asarray(mask)
        batch_shape, shape = mask.shape[:batch_axes], mask.shape[batch_axes:]
        if counts == (2, 2):
            raise InputError(
                "an action mask of 4 values is ambiguous for 2 dimensions of 2 values: pass a "
                "tuple with a mask for each dimension, or use the action_space Discrete(4)"
            )
        if shape in ((self.size,), counts):
            return mask.reshape(*batch_shape, self.size) != 0
        if shape == (sum(counts),):
            return self._combine_masks(mask)
        expected = f"{counts} or ({sum(counts)},)" if len(counts) > 1 else f"({self.size},)"
        raise InputError(f"an action mask must have shape {expected}, not {shape}")

    def _combine_masks(self, concatenated_masks: Any) -> Any:
        """Return, for each index, whether its value in every dimension is legal."""
        mask_starts = np.cumsum(self.counts) - self.counts.ravel()
        return (concatenated_masks != 0)[..., mask_starts + self._offsets].all(axis=-1)

    @functools.cached_property
    def _offsets(self) -> np.ndarray:
        """Each action minus `start`, with shape (size, dimensions)."""
        return np.stack(np.unravel_index(np.arange(self.size), self.flat_counts), axis=1)


def check_no_ignored_mask(tree: Mapping[str, Any], actions: ActionSpace, prefix: str = "") -> None:
    """Raise `AssertionError` if a key other than `MASK_KEY` seems to hold the legal actions.

    Args:
        tree: nested mappings of arrays, or of their shapes.
        actions: determines the shapes that a mask can have.
        prefix: the expression for `tree`, in the message.
    """
    mask_shapes = ((actions.size,), (sum(actions.flat_counts),), actions.flat_counts)
    for key, value in tree.items():
        expression = f'{prefix}["{key}"]' if prefix else key
        if isinstance(value, Mapping):
            check_no_ignored_mask(value, actions, expression)
            continue
        shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
        if not shape:
            continue
        name = str(key).lower()
        is_mask = MASK_LIKE_KEY.fullmatch(name) and (shape in mask_shapes or "action" in name)
        if is_mask or ACTION_LIST_KEY.fullmatch(name):
            raise AssertionError(
                f"{expression} looks like an action mask, which would be ignored under that key, "
                f'so illegal actions would be taken; return the mask as obs["{MASK_KEY}"] or from '
                "a method action_masks, with 1 for each legal action, or rename the key if it is "
                "something else"
            )


def check_boolean_mask(mask: Any) -> None:
    """Raise `InputError` unless `mask` holds only 0 and 1.

    An additive mask, with 0 for legal and -inf for illegal, would otherwise be inverted.
    """
    for values in mask if isinstance(mask, tuple | list) else [mask]:
        if not np.isin(values, (0, 1)).all():
            raise InputError("an action mask must hold 1 or True if legal, and 0 or False if not")


def _is_mask_per_dimension(masks: Any, counts: tuple[int, ...], batch_axes: int) -> bool:
    is_sequence = isinstance(masks, tuple | list) or (np.ndim(masks) == 2 and not batch_axes)
    if not is_sequence:
        return False
    return [np.shape(mask)[batch_axes:] for mask in masks] == [(count,) for count in counts]
