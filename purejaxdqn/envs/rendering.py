"""Frames from the environments that can render: Gymnasium's, Atari's and some JAX suites'."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from purejaxdqn.envs.atari.adapter import AtariEnv
from purejaxdqn.envs.base import Env, Episode
from purejaxdqn.envs.gymnasium.adapter import GymnasiumEnv
from purejaxdqn.envs.gymnasium.errors import wrap_env_errors
from purejaxdqn.envs.gymnasium.loader import RENDER_MODE
from purejaxdqn.envs.suites.base import SuiteEnv
from purejaxdqn.errors import InputError

DEFAULT_FRAMES_PER_SECOND = 10


class Renderer(NamedTuple):
    """An environment that renders, and the metadata for an animation of it."""

    env: Env  # a copy of the environment, with rendering enabled
    render: Callable[[Episode], np.ndarray]  # returns (height, width, 1 to 3 channels)
    frames_per_second: float
    action_names: tuple[str, ...]  # empty if the environment does not name its actions


def make_renderer(env_id: str, env: Env) -> Renderer | None:
    """Return the renderer of `env`, which is named `env_id`, or None if its library has none.

    Raises:
        InputError: if the environment does not support the render mode "rgb_array".
    """
    if isinstance(env, SuiteEnv) and env.can_render:
        return Renderer(env, env.render_episode, DEFAULT_FRAMES_PER_SECOND, action_names=())
    if not isinstance(env, GymnasiumEnv):
        return None
    rendering_env = dataclasses.replace(env, factory=dataclasses.replace(env.factory, renders=True))
    pool = rendering_env.pool

    example = pool.factory.make_instance()
    metadata, render_mode = getattr(example, "metadata", {}), getattr(example, "render_mode", None)
    example.close()
    if render_mode != RENDER_MODE:
        raise InputError(f'{env_id} cannot be rendered: it must accept render_mode="{RENDER_MODE}"')

    def render_frame(episode: Episode) -> np.ndarray:
        with wrap_env_errors("in render()"):
            frame = np.asarray(pool.live[int(episode.env_state.handle)].env.render())
        if frame.ndim < 2:
            raise InputError(
                f"{env_id} cannot be rendered: its render() must return an image array"
            )
        return np.atleast_3d(frame)[..., :3]  # without an alpha channel

    return Renderer(
        env=rendering_env,
        render=render_frame,
        frames_per_second=metadata.get("render_fps") or DEFAULT_FRAMES_PER_SECOND,
        action_names=env.action_names if isinstance(env, AtariEnv) else (),
    )
