"""`Dataset`: validated transitions in memory, and their division into episodes."""

import dataclasses
import hashlib
from typing import Any

import jax
import numpy as np

from purejaxdqn.config.formatting import format_count
from purejaxdqn.datasets.sources import open_columns
from purejaxdqn.datasets.spaces import Spaces
from purejaxdqn.datasets.validation import find_unflagged_ends, read_transitions
from purejaxdqn.envs.base import Transition
from purejaxdqn.errors import InputError


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Transitions in order of time.

    Attributes:
        transitions: NumPy arrays with a leading axis of rows. Each row is continued by the next
            one, unless it is `done`. The last row is `done`.
        unflagged_end_count: the number of rows that were marked as truncated to make that true.
        digest: the SHA-256 digest of `transitions`, which does not depend on the source's format.
    """

    transitions: Transition
    unflagged_end_count: int
    digest: bytes

    def __len__(self) -> int:
        return len(self.transitions.reward)

    def describe(self) -> str:
        """Return a summary, such as "1,000 transitions in 5 episodes, whose mean return is 200"."""
        episode_count = int(self.transitions.done.sum())
        mean_return = self.transitions.reward.sum(dtype=np.float64) / episode_count
        text = (
            f"{format_count(len(self), 'transition')} in {format_count(episode_count, 'episode')}, "
            f"whose mean return is {mean_return:,.5g}"
        )
        if self.unflagged_end_count:
            rows = format_count(self.unflagged_end_count, "row")
            text += f"; marked {rows} as truncated, where next_obs is not the next row's obs"
        return text

    def check_is_sequential(self) -> None:
        """Raise `InputError` if most rows are not continued by the next, as in shuffled data."""
        if self.unflagged_end_count > max(len(self) / 2, 1):
            raise InputError(
                "`recurrent` and `frame_stack` need each episode's rows in order, but in "
                f"{self.unflagged_end_count:,} of the {len(self):,} rows of `dataset`, next_obs is "
                "not the next row's obs; sort the rows by episode, and then by step"
            )

    def split_rows(self, held_out_fraction: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the training rows and of the held-out rows.

        The held-out rows are a random `held_out_fraction` of the episodes, and at least one
        episode unless that is 0. They depend only on the data, so all seeds and runs share them.

        Raises:
            InputError: if no episode would be left for training.
        """
        done = self.transitions.done
        episode_count = int(done.sum())
        held_out_count = max(round(held_out_fraction * episode_count), held_out_fraction > 0)
        if held_out_count >= episode_count:
            raise InputError(
                f"`held_out` {held_out_fraction:g} leaves none of the {episode_count:,} episodes "
                "of `dataset` for training; lower it, set it to 0, or mark more rows as truncated"
            )
        # NumPy keeps the stream of `RandomState` fixed across releases, as a resume requires.
        is_held_out = np.random.RandomState(0).permutation(episode_count) < held_out_count
        is_held_out = is_held_out[np.cumsum(done) - done]
        return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)


def load_dataset(source: Any, spaces: Spaces) -> Dataset:
    """Read and validate a dataset.

    Args:
        source: as for `open_columns`, or a `Dataset`, which is returned unchanged.
        spaces: the observations and actions that it must have.

    Raises:
        InputError: if it cannot be read, does not fit in memory, or has an invalid row.
    """
    if isinstance(source, Dataset):
        return source
    with open_columns(source) as columns:
        transitions = read_transitions(columns, spaces)
    is_unflagged_end = find_unflagged_ends(transitions)
    transitions = transitions._replace(truncated=transitions.truncated | is_unflagged_end)
    hasher = hashlib.sha256()
    for array in jax.tree.leaves(transitions):
        hasher.update(f"{array.dtype}{array.shape}".encode())
        hasher.update(np.ascontiguousarray(array).data)
    return Dataset(transitions, int(is_unflagged_end.sum()), hasher.digest())
