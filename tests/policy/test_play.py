"""`play`, with untrained weights: rendering does not depend on them."""

import io

import jax
import numpy as np
import pytest
from gym_envs import Panel, Walk
from helpers import needs_box2d
from PIL import Image, ImageSequence

from purejaxdqn import Config, InputError, load_policy
from purejaxdqn.algorithms.custom.components import CustomComponents
from purejaxdqn.policy import animation
from purejaxdqn.policy.model import make_model
from purejaxdqn.storage.result import Policies


def make_untrained_policy(env):
    is_id = isinstance(env, str)
    custom = CustomComponents(None if is_id else env)
    config = Config(seeds=1, hidden=(), channels=1, env=env if is_id else Config.env)
    model = make_model(config, custom)
    rng, shapes = np.random.default_rng(0), model.q_function.param_shapes
    params = jax.tree.map(lambda x: rng.random((1, *x.shape), np.float32), shapes)
    return load_policy(Policies(model.config, np.zeros(1), params, 0, custom=custom))


@pytest.mark.parametrize(
    "env",
    [
        *("Acrobot-v1", "MountainCar-v0", "FrozenLake-misc", "FourRooms-misc", "MetaMaze-misc"),
        *("Catch-bsuite", "DeepSea-bsuite", "Snake-misc", "Breakout-MinAtar"),
        *(pytest.param("LunarLander-v3", marks=needs_box2d), "Taxi-v4", Panel),
    ],
)
def test_render_episode_has_one_frame_per_step(env, monkeypatch):
    monkeypatch.setattr(animation, "MAX_FRAMES", 6)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    result = animation.render_episode(make_untrained_policy(env))
    with Image.open(io.BytesIO(result.gif)) as gif:
        frames = [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
    assert len(frames) == result.step_count
    assert result.is_complete or result.step_count == 6
    scenes = np.array(frames)[:, :, : -animation.PANEL_WIDTH]
    assert len(np.unique(scenes.reshape(-1, 3)[::7], axis=0)) > 1


@pytest.mark.parametrize("env", ["SimpleBandit-bsuite", Walk])
def test_render_episode_rejects_env_without_images(env):
    with pytest.raises(InputError, match=r"cannot be rendered"):
        animation.render_episode(make_untrained_policy(env))
