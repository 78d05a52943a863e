"""One Atari game with Gymnasium's `reset` and `step`. This module does not import JAX."""

import weakref
from typing import Any

import gymnasium
import numpy as np

from purejaxdqn.envs.atari.backend import Backend, GameOptions
from purejaxdqn.envs.atari.vector_backend import VectorBackend
from purejaxdqn.envs.gymnasium.loader import RENDER_MODE
from purejaxdqn.envs.registry import ATARI_FRAME_COUNT, ATARI_RAM
from purejaxdqn.errors import InputError

FRAMES_PER_SECOND = 60
MAX_NOOPS = 1_000
FRAME_SKIPS = range(2, FRAMES_PER_SECOND + 1)  # an observation is the maximum of two frames
OBS_TYPES = ("grayscale", ATARI_RAM)


class Emulator:
    """An Atari game whose observation is its latest frames, as uint8[frames, 84, 84], or its RAM.

    The defaults are the protocol that `ALE/...-v5` registers.

    Args:
        env_id: a registered id, such as "ALE/Pong-v5".
        frame_count: the number of frames in an observation. The RAM is not stacked.
        frameskip: the number of the console's frames in a step.
        repeat_action_probability: the probability of a sticky action, at each frame.
        full_action_space: whether to offer all 18 actions, and not the game's minimal set.
        noop_max: the maximum number of no-op frames at a reset, inclusive.
        use_fire_reset: whether a reset presses the fire button.
        mode: the game's variant, by ALE's number. None selects the game's default.
        difficulty: the same, for the console's difficulty switches.
        obs_type: "grayscale" for the frames, or "ram" for the console's 128 bytes.
        render_mode: "rgb_array" enables `render`.

    Attributes:
        is_asynchronous: whether `begin_step` starts the step in another thread.
        has_lost_life: whether the latest step lost a life. A reset leaves it unchanged.

    Raises:
        InputError: if an option is invalid.
    """

    def __init__(
        self,
        env_id: str,
        frame_count: int = ATARI_FRAME_COUNT,
        /,
        *,
        frameskip: int = 4,
        repeat_action_probability: float = 0.25,
        full_action_space: bool = False,
        noop_max: int = 0,
        use_fire_reset: bool = False,
        mode: int | None = None,
        difficulty: int | None = None,
        obs_type: str = "grayscale",
        render_mode: str | None = None,
    ) -> None:
        if obs_type not in OBS_TYPES:
            expected = " or ".join(OBS_TYPES)
            raise InputError(f"`env_params` obs_type must be {expected}, not {obs_type!r}")
        options = GameOptions(
            game=gymnasium.spec(env_id).kwargs["game"],
            frame_count=frame_count,
            frameskip=_check_integer("frameskip", frameskip, FRAME_SKIPS),
            repeat_action_probability=_check_repeat_probability(repeat_action_probability),
            full_action_space=_check_boolean("full_action_space", full_action_space),
            noop_max=_check_integer("noop_max", noop_max, range(MAX_NOOPS + 1)),
            use_fire_reset=_check_boolean("use_fire_reset", use_fire_reset),
            mode=mode,
            difficulty=difficulty,
            uses_ram=obs_type == ATARI_RAM,
            renders=render_mode == RENDER_MODE,
        )
        self._backend = backend = _make_backend(options)
        # An ALE thread that is left at exit prints warnings.
        self.close = weakref.finalize(self, backend.close)
        self._is_stepping, self._lives = False, 0

        self.is_asynchronous, self.has_lost_life = backend.is_asynchronous, False
        self.frameskip, self.render_mode = options.frameskip, render_mode
        self.metadata = {"render_fps": FRAMES_PER_SECOND / options.frameskip}
        self.observation_space = gymnasium.spaces.Box(0, 255, backend.observation_shape, np.uint8)
        self.action_space: Any = gymnasium.spaces.Discrete(len(backend.actions))
        self.action_names = [action.name.lower() for action in backend.actions]

    def reset(self, seed: int | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        """Start an episode, and return (observation, info). A `seed` reloads the game."""
        obs, info = self._backend.reset(seed)
        self._lives = info["lives"].item()
        return obs, {}

    def begin_step(self, action: int) -> None:
        """Start a step without waiting for it. The next `step` must have the same `action`."""
        if not self._is_stepping:
            self._is_stepping = True
            self._backend.begin_step(action)

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Take `action`, and return (observation, reward, terminated, truncated, info).

        `info` is ALE's, whose values are arrays of size 1.
        """
        self.begin_step(action)
        obs, reward, terminated, info = self._backend.finish_step()
        self._is_stepping, lives = False, info["lives"].item()
        self.has_lost_life, self._lives = lives < self._lives, lives
        return obs, reward, terminated, False, info

    def render(self) -> np.ndarray:
        """Return the latest frame in colour. This requires `render_mode`."""
        return self._backend.render()


def _make_backend(options: GameOptions) -> Backend:
    if options.mode is None and options.difficulty is None and not options.uses_ram:
        return VectorBackend(options)
    # Deferred, because it imports SciPy's sparse arrays.
    from purejaxdqn.envs.atari.interface_backend import InterfaceBackend

    return InterfaceBackend(options)


def _check_repeat_probability(value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value <= 1:
        raise InputError(
            f"`env_params` repeat_action_probability must be from 0 to 1, not {value!r}"
        )
    return float(value)


def _check_boolean(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise InputError(f"`env_params` {name} must be true or false, not {value!r}")
    return bool(value)


def _check_integer(name: str, value: Any, valid_values: range) -> int:
    if isinstance(value, bool) or value not in valid_values:
        raise InputError(
            f"`env_params` {name} must be an integer from {valid_values[0]} to "
            f"{valid_values[-1]:,}, not {value!r}"
        )
    return int(value)
