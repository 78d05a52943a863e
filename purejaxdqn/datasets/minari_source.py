"""The columns of a Minari dataset. Only a local dataset is read, and no environment is made."""

import collections
import functools
from typing import Any

import numpy as np

from purejaxdqn.datasets.columns import Columns, Header, flatten_arrays
from purejaxdqn.datasets.spaces import Spaces, describe_spaces
from purejaxdqn.envs.actions import MASK_KEY, ActionSpace
from purejaxdqn.envs.spaces import convert_observation_space
from purejaxdqn.errors import InputError, require_package


def is_minari_dataset(source: Any) -> bool:
    """Return whether `source` is a `MinariDataset`, without importing Minari."""
    return hasattr(source, "iterate_episodes")


def open_minari_dataset(source: Any) -> Columns:
    """Return the columns of `source`, a `MinariDataset` or its id. Only one episode is read yet.

    Raises:
        InputError: if the dataset is not on this machine, is empty, or has unsupported spaces.
    """
    dataset = _load_local_dataset(source) if isinstance(source, str) else source
    try:
        observations = convert_observation_space(dataset.observation_space)
        actions = ActionSpace.from_space(dataset.action_space)
    except AssertionError as error:
        raise InputError(str(error)) from None
    if not dataset.total_episodes:
        raise InputError("it has no episodes")
    first_rows = _to_rows(dataset[0])
    headers = {
        name: Header((dataset.total_steps, *array.shape[1:]), array.dtype)
        for name, array in first_rows.items()
    }

    @functools.cache
    def read_episodes() -> dict[str, list[np.ndarray]]:
        arrays = collections.defaultdict(list)
        for episode in dataset.iterate_episodes():
            for name, array in _to_rows(episode).items():
                arrays[name].append(array)
        return arrays

    has_masks = MASK_KEY in headers or f"obs.{MASK_KEY}" in headers
    description = describe_spaces(Spaces(observations, actions, has_masks))
    return Columns(headers, lambda name: np.concatenate(read_episodes()[name]), description)


def _load_local_dataset(dataset_id: str) -> Any:
    require_package("minari", "a Minari dataset")
    import minari
    from minari.dataset.minari_storage import MinariStorage
    from minari.storage import get_dataset_path

    data_path = get_dataset_path(dataset_id) / "data"
    if not data_path.is_dir():
        raise InputError(
            f"there is no such file, and no such Minari dataset in {get_dataset_path()}; "
            f"download it with: minari download {dataset_id}"
        )
    # For missing spaces, Minari would import and call the entry point that the dataset names.
    if (
        not {"observation_space", "action_space"}
        <= MinariStorage.read_raw_metadata(data_path).keys()
    ):
        raise InputError(
            "its metadata has no spaces, so loading it would run the environment that it names; "
            "if you trust it, pass minari.load_dataset(ID) as dataset= in Python"
        )
    return minari.load_dataset(dataset_id)


def _to_rows(episode: Any) -> dict[str, np.ndarray]:
    """Return the arrays of one episode, whose observations and infos include the first ones."""
    actions = episode.actions
    truncated = np.array(episode.truncations)
    truncated[-1:] = True  # a termination takes precedence later
    rows = {
        "action": np.stack(actions, axis=1) if isinstance(actions, tuple) else np.asarray(actions),
        "reward": np.asarray(episode.rewards),
        "terminated": np.asarray(episode.terminations),
        "truncated": truncated,
    }
    sequences = flatten_arrays("obs", episode.observations)
    if MASK_KEY in (episode.infos or {}):
        sequences[MASK_KEY] = episode.infos[MASK_KEY]
    for name, sequence in sequences.items():
        array = np.asarray(sequence)
        rows[name], rows[f"next_{name}"] = array[:-1], array[1:]
    return rows
