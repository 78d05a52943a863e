"""The default backend: an ALE vector environment of size 1.

It preprocesses in C++, on a separate thread. Each game has its own, so it can be seeded, paused or
replayed independently of the others.
"""

from typing import Any, override

import numpy as np

from purejaxdqn.envs.atari.backend import FRAME_SIZE, Backend, GameOptions

# In effect no limit. When ALE truncates an episode, it repeats the previous frame.
MAX_FRAMES_PER_EPISODE = 2**31 - 2
COLOR_OPTIONS: dict[str, Any] = {
    "grayscale": False,
    "img_height": 210,
    "img_width": 160,
    "stack_num": 1,
}


class VectorBackend(Backend):
    """Supports all `options` except `mode`, `difficulty` and `uses_ram`."""

    is_asynchronous = True

    def __init__(self, options: GameOptions) -> None:
        from ale_py.vector_env import AtariVectorEnv  # an optional dependency

        # The vector environment defaults to an older protocol, so every option is passed.
        arguments: dict[str, Any] = {
            "repeat_action_probability": options.repeat_action_probability,
            "full_action_space": options.full_action_space,
            "noop_max": options.noop_max + 1 if options.noop_max else 0,  # ALE's is exclusive
            "use_fire_reset": options.use_fire_reset,
            "frameskip": options.frameskip,
            "stack_num": options.frame_count,
            "episodic_life": False,
            "reward_clipping": False,
            "max_num_frames_per_episode": MAX_FRAMES_PER_EPISODE,
        }
        self._vector_envs = [AtariVectorEnv(options.game, 1, **arguments)]
        if options.renders:
            # ALE exposes only the preprocessed frame, so a second copy plays the game in colour.
            self._vector_envs.append(AtariVectorEnv(options.game, 1, **(arguments | COLOR_OPTIONS)))
        self._last_copy_stacks = np.zeros(0)
        self.actions = self._vector_envs[0].ale.get_action_set()
        self.observation_shape = options.frame_count, FRAME_SIZE, FRAME_SIZE

    @override
    def reset(self, seed: int | None) -> tuple[np.ndarray, dict[str, Any]]:
        results: list[Any] = [vector_env.reset(seed=seed) for vector_env in self._vector_envs]
        self._last_copy_stacks = results[-1][0]
        observations, info = results[0]
        return observations[0], info

    @override
    def begin_step(self, action: int) -> None:
        for vector_env in self._vector_envs:
            vector_env.send(np.array([action], np.int32))

    @override
    def finish_step(self) -> tuple[np.ndarray, float, bool, dict[str, Any]]:
        results = [vector_env.recv() for vector_env in self._vector_envs]
        self._last_copy_stacks = results[-1][0]
        observations, rewards, terminations, _, info = results[0]
        return observations[0], float(rewards[0]), bool(terminations[0]), info

    @override
    def render(self) -> np.ndarray:
        frame: np.ndarray = self._last_copy_stacks[0, -1]
        return frame

    @override
    def close(self) -> None:
        self._vector_envs.clear()  # a thread ends with the last reference to its environment
