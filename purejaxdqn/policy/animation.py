"""One episode as a GIF, with a panel of the policy's Q-values."""

import contextlib
import io
from typing import NamedTuple

import jax
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from purejaxdqn.algorithms.evaluation import make_episode_streams
from purejaxdqn.errors import InputError
from purejaxdqn.policy.loader import Policy, apply_action_mask, copy_without_state
from purejaxdqn.policy.player import Player, make_held_out_key
from purejaxdqn.policy.scenes import BLACK, BLUE, GRAY, make_scene_renderer

SCENE_SIZE, PANEL_WIDTH, MARGIN, ROW_HEIGHT = (440, 300), 260, 14, 28  # in pixels
MAX_BARS = 8
MAX_FRAMES = 1_000  # the GIF is built in memory
MIN_FRAME_MS = 20  # browsers replace a shorter duration by a much longer one
FONT = ImageFont.load_default(14)


class Animation(NamedTuple):
    gif: bytes
    step_count: int
    total_reward: float
    is_complete: bool  # false if the episode was cut off at `MAX_FRAMES`


class _Step(NamedTuple):
    scene: Image.Image
    q_values: np.ndarray  # -inf for an illegal action
    total_reward: float  # before this step


def render_episode(policy: Policy) -> Animation:
    """Play one held-out episode with `policy`, and render a frame for each step.

    Raises:
        InputError: if the environment cannot be rendered.
        EnvError: if the environment raises.
    """
    if not policy.config.has_env:
        raise InputError("this run was trained without `env`, so it has no environment to render")
    policy = copy_without_state(policy)
    renderer = make_scene_renderer(policy.config.env, policy.model.env)
    env, key = renderer.env, make_held_out_key(policy.config.seed, policy.seed or 0)
    (streams,) = make_episode_streams(env.spec, key, 1)
    steps: list[_Step] = []
    states = Player(env).iterate_steps(lambda *_: steps[-1].q_values.argmax(), streams)
    with env.lifecycle.reraise_env_errors(), contextlib.closing(env.lifecycle):
        for episodes, is_done in states:
            episode = jax.tree.map(lambda x: np.asarray(x)[0], episodes)
            if is_done or len(steps) == MAX_FRAMES:
                break
            q_values = apply_action_mask(policy.q_values(episode.obs), episode.mask)
            scene = _resize_scene(renderer.render(episode))
            steps.append(_Step(scene, q_values, float(episode.total_reward)))
    gif = _encode_gif(steps, renderer.action_names, max(renderer.frame_ms, MIN_FRAME_MS))
    return Animation(gif, len(steps), float(episode.total_reward), is_done)


def _resize_scene(scene: Image.Image) -> Image.Image:
    # Nearest-neighbour upscaling keeps the cells of a grid sharp.
    is_upscaled = scene.width <= SCENE_SIZE[0] and scene.height <= SCENE_SIZE[1]
    method = Image.Resampling.NEAREST if is_upscaled else Image.Resampling.LANCZOS
    return ImageOps.contain(scene, SCENE_SIZE, method)


def _encode_gif(steps: list[_Step], action_names: tuple[str, ...], frame_ms: float) -> bytes:
    # Q-values are close together, so the bars span the episode's range and do not start at 0.
    legal_q_values = np.ma.masked_invalid([step.q_values for step in steps])
    q_range = float(legal_q_values.min()), float(legal_q_values.max())
    frames = (
        _draw_frame(step, number, action_names, q_range) for number, step in enumerate(steps, 1)
    )
    gif = io.BytesIO()
    next(frames).save(gif, "GIF", save_all=True, append_images=frames, duration=frame_ms, loop=0)
    return gif.getvalue()


def _draw_frame(
    step: _Step, step_number: int, action_names: tuple[str, ...], q_range: tuple[float, float]
) -> Image.Image:
    """Return the scene beside a bar for each of the `MAX_BARS` highest Q-values."""
    scene, q_values = step.scene, step.q_values
    q_min, q_max = q_range
    actions = np.sort(np.argsort(-q_values, kind="stable")[:MAX_BARS])
    bars_top = MARGIN + 2 * ROW_HEIGHT
    height = max(scene.height, bars_top + len(actions) * ROW_HEIGHT)
    image = Image.new("RGB", (scene.width + PANEL_WIDTH, height), "white")
    image.paste(scene, (0, (height - scene.height) // 2))

    draw, left, right = ImageDraw.Draw(image), scene.width + MARGIN, image.width - MARGIN
    draw.text((left, MARGIN), f"step {step_number:,}, return {step.total_reward:,.5g}", BLACK, FONT)
    title = "Q-values" if len(actions) == len(q_values) else f"Top {len(actions)} Q-values"
    draw.text((left, MARGIN + 20), f"{title}, {q_min:,.4g} to {q_max:,.4g}", BLACK, FONT)
    for row, action in enumerate(actions):
        y, is_legal = bars_top + row * ROW_HEIGHT, np.isfinite(q_values[action])
        text_color = BLACK if is_legal else GRAY
        value_text = f"{q_values[action]:,.5g}" if is_legal else "illegal"
        draw.text((left, y + 13), action_names[action], text_color, FONT, anchor="ls")
        draw.text((right, y + 13), value_text, text_color, FONT, anchor="rs")
        if is_legal:
            fraction = float(q_values[action] - q_min) / (q_max - q_min or 1)
            bar_right = left + 2 + (right - left - 2) * fraction
            bar_color = BLUE if action == q_values.argmax() else GRAY
            draw.rectangle((left, y + 17, bar_right, y + 23), bar_color)
    return image.quantize(method=Image.Quantize.FASTOCTREE)
