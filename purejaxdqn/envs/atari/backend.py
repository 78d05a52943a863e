"""The interface through which `Emulator` uses either of ALE's two APIs."""

from typing import Any, NamedTuple, Protocol

import numpy as np

FRAME_SIZE = 84  # the height and width of a preprocessed frame


class GameOptions(NamedTuple):
    """The validated arguments of `Emulator`, which documents them."""

    game: str  # the name of the ROM, such as "space_invaders"
    frame_count: int
    frameskip: int
    repeat_action_probability: float
    full_action_space: bool
    noop_max: int
    use_fire_reset: bool
    mode: int | None
    difficulty: int | None
    uses_ram: bool
    renders: bool


class Backend(Protocol):
    """One game. Each `info` has "lives", as an array of size 1.

    Attributes:
        actions: the `ale_py.Action` of each action index.
        observation_shape: the shape of an observation, whose dtype is uint8.
        is_asynchronous: whether a step runs in another thread, without the GIL.
    """

    actions: list[Any]
    observation_shape: tuple[int, ...]
    is_asynchronous: bool

    def reset(self, seed: int | None) -> tuple[np.ndarray, dict[str, Any]]:
        """Start a game, and return (observation, info). A `seed` reloads the ROM."""

    def begin_step(self, action: int) -> None:
        """Start a step with the index `action`, without waiting for it."""

    def finish_step(self) -> tuple[np.ndarray, float, bool, dict[str, Any]]:
        """Return (observation, reward, terminated, info) of the step that has begun."""

    def render(self) -> np.ndarray:
        """Return the latest frame in colour. This requires `GameOptions.renders`."""

    def close(self) -> None:
        """Free the game's threads, if it has any."""
