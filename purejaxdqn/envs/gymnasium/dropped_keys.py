"""Remove keys from a dict observation space. Observations keep them, but only leaves are read."""

from typing import Any

import gymnasium

from purejaxdqn.envs.spaces import convert_observation_space
from purejaxdqn.errors import InputError, suggest_name


def find_mission_keys(space: Any) -> tuple[str, ...]:
    """Return the top-level keys of `space` that hold MiniGrid's mission, which is a sentence."""
    subspaces = space.spaces if isinstance(space, gymnasium.spaces.Dict) else {}
    return tuple(
        key
        for key, subspace in subspaces.items()
        if any(base.__module__ == "minigrid.core.mission" for base in type(subspace).__mro__)
    )


def drop_keys(space: Any, dropped_keys: tuple[str, ...]) -> Any:
    """Return the observation `space` without its top-level `dropped_keys`.

    Raises:
        InputError: if `space` lacks one of `dropped_keys` or has no other key, or if the subspace
            of another key is not supported.
    """
    if not isinstance(space, gymnasium.spaces.Dict):
        if dropped_keys:
            raise InputError(
                f"`drop_obs` {dropped_keys[0]} needs a Dict observation_space, but this "
                f"environment's is a {type(space).__name__}"
            )
        return space
    for key in dropped_keys:
        if key not in space.spaces:
            keys = sorted(map(str, space.spaces))
            hint = suggest_name(key, keys) or f"; its keys are {', '.join(keys)}"
            raise InputError(f"`drop_obs` {key} is not in the observation_space{hint}")
    subspaces = {key: value for key, value in space.spaces.items() if key not in dropped_keys}
    if dropped_keys and not subspaces:
        raise InputError(f"`drop_obs` {', '.join(dropped_keys)} leaves no key in the observation")
    for key, subspace in subspaces.items():
        try:
            convert_observation_space(subspace)
        except AssertionError as error:
            raise InputError(
                f"invalid env: obs.{key} is not supported: {error}; encode it as numbers in a "
                f"wrapper, or omit it with `drop_obs` {key}"
            ) from None
    return gymnasium.spaces.Dict(list(subspaces.items()))
