"""The backend for modes, difficulties and RAM, which ALE's vector environment does not offer.

It repeats that environment's preprocessing in NumPy, on an `ALEInterface`, and gives equal frames.
"""

import functools
from typing import Any, override

import numpy as np
from scipy import sparse

from purejaxdqn.envs.atari.backend import FRAME_SIZE, Backend, GameOptions
from purejaxdqn.errors import InputError

POOLED_FRAME_COUNT = 2  # games draw some objects only in every other frame


class InterfaceBackend(Backend):
    """Supports all `options`. A step runs in the calling thread, and holds the GIL.

    Raises:
        InputError: if the game does not have the mode or the difficulty.
    """

    is_asynchronous = False

    def __init__(self, options: GameOptions) -> None:
        import ale_py  # an optional dependency
        import ale_py.roms

        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # as ALE's environments do
        self._ale = ale = ale_py.ALEInterface()
        ale.setFloat("repeat_action_probability", options.repeat_action_probability)
        self._options, self._rom_path = options, str(ale_py.roms.get_rom_path(options.game))
        self._load_rom()
        self.actions = (
            ale.getLegalActionSet() if options.full_action_space else ale.getMinimalActionSet()
        )
        self._noop, self._fire = ale_py.Action.NOOP, ale_py.Action.FIRE
        self._action = self._noop
        self._rng = np.random.default_rng(0)
        self._stack = np.zeros((options.frame_count, FRAME_SIZE, FRAME_SIZE), np.uint8)
        self.observation_shape = (ale.getRAMSize(),) if options.uses_ram else self._stack.shape
        # The last two screens of a step, the newest first.
        self._screens = np.zeros((POOLED_FRAME_COUNT, *ale.getScreenDims()), np.uint8)
        self._color_screens = np.zeros((*self._screens.shape, 3), np.uint8)

    @override
    def reset(self, seed: int | None) -> tuple[np.ndarray, dict[str, Any]]:
        ale, options = self._ale, self._options
        if seed is not None:
            ale.setInt("random_seed", seed)
            self._rng = np.random.default_rng(seed)
            self._load_rom()
        ale.reset_game()
        presses_fire = options.use_fire_reset and self._fire in self.actions
        if presses_fire:
            ale.act(self._fire)
        for _ in range(self._rng.integers(options.noop_max + 1) - presses_fire):
            ale.act(self._noop)
            if ale.game_over():
                ale.reset_game()
        self._stack = np.zeros_like(self._stack)
        self._screens[:] = self._color_screens[:] = 0
        self._capture_screen(0)
        return self._observe(), self._get_info()

    @override
    def begin_step(self, action: int) -> None:
        self._action = self.actions[action]

    @override
    def finish_step(self) -> tuple[np.ndarray, float, bool, dict[str, Any]]:
        reward, terminated = 0, False
        for remaining_count in reversed(range(self._options.frameskip)):
            reward += self._ale.act(self._action)
            if terminated := self._ale.game_over():
                break
            if remaining_count < POOLED_FRAME_COUNT:
                self._capture_screen(remaining_count)
        return self._observe(), float(reward), terminated, self._get_info()

    @override
    def render(self) -> np.ndarray:
        frame: np.ndarray = self._color_screens.max(axis=0)
        return frame

    @override
    def close(self) -> None:
        pass  # it has no thread

    def _load_rom(self) -> None:
        """Load the game, which resets its mode and difficulty, and then set those."""
        ale, options = self._ale, self._options
        ale.loadROM(self._rom_path)
        for name, value, valid_values, set_value in (
            ("mode", options.mode, ale.getAvailableModes(), ale.setMode),
            ("difficulty", options.difficulty, ale.getAvailableDifficulties(), ale.setDifficulty),
        ):
            if value is None:
                continue
            if type(value) is not int or value not in valid_values:
                raise InputError(
                    f"`env_params` {name} must be one of {valid_values} in this game, not {value!r}"
                )
            set_value(value)

    def _capture_screen(self, index: int) -> None:
        if not self._options.uses_ram:
            self._ale.getScreenGrayscale(self._screens[index])
        if self._options.renders:
            self._ale.getScreenRGB(self._color_screens[index])

    def _observe(self) -> np.ndarray:
        """Return a new array with the RAM, or with the stack after the captured screens join it."""
        if self._options.uses_ram:
            return self._ale.getRAM()
        newest, previous = self._screens
        # In place, as in the vector environment: a game's last step may capture no screen.
        frame = resize_screen(np.maximum(newest, previous, out=newest))
        self._stack = np.concatenate([self._stack[1:], frame[None]])
        return self._stack

    def _get_info(self) -> dict[str, Any]:
        return {
            "lives": np.array([self._ale.lives()]),
            "frame_number": np.array([self._ale.getFrameNumber()]),
            "episode_frame_number": np.array([self._ale.getEpisodeFrameNumber()]),
        }


def resize_screen(screen: np.ndarray) -> np.ndarray:
    """Shrink a uint8 `screen` to `FRAME_SIZE` squared, by area averaging.

    Like OpenCV's INTER_AREA, this sums along the rows first, in float32, so that ties round alike.
    """
    height, width = screen.shape
    narrow = _make_area_weights(width) @ screen.T.astype(np.float32, order="C")
    frame: np.ndarray = np.rint(_make_area_weights(height) @ narrow.T).astype(np.uint8)
    return frame


@functools.cache
def _make_area_weights(size: int) -> Any:
    """Return the fraction of each of `FRAME_SIZE` outputs that each of `size` inputs covers."""
    # In units that make both pixel grids integral.
    output_starts, input_starts = (
        size * np.arange(FRAME_SIZE)[:, None],
        FRAME_SIZE * np.arange(size),
    )
    ends = np.minimum(output_starts + size, input_starts + FRAME_SIZE)
    overlaps = (ends - np.maximum(output_starts, input_starts)).clip(0)
    return sparse.csr_array((overlaps / size).astype(np.float32))
