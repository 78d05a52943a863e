"""Images of an episode's state: drawn here for gymnax environments, which have no renderer."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image, ImageColor, ImageDraw

from purejaxdqn.envs.base import Env, EnvSpec, Episode
from purejaxdqn.envs.rendering import make_renderer
from purejaxdqn.errors import InputError

WIDTH, HEIGHT, GROUND_Y = 440, 240, 190  # in pixels
PIXELS_PER_METER = 80
BLACK, ORANGE, BLUE, GREEN, GRAY = "#222222", "#D55E00", "#0072B2", "#009E73", "#BBBBBB"
# Okabe and Ito's colours, and two more for Seaquest's ten channels.
CHANNEL_COLORS = (
    *(BLUE, ORANGE, "#E69F00", GREEN, "#CC79A7", "#56B4E9", BLACK, "#F0E442"),
    *(GRAY, "#882255"),
)
GRID_FRAME_MS, GAME_FRAME_MS, PHYSICS_FRAME_MS = 250, 100, 20

ACTION_NAMES = {
    "CartPole-v1": ("push left", "push right"),
    "CartPoleNoVel-v1": ("push left", "push right"),
    "Acrobot-v1": ("torque -1", "none", "torque +1"),
    "MountainCar-v0": ("left", "none", "right"),
    "FrozenLake-misc": ("left", "down", "right", "up"),
    "Catch-bsuite": ("left", "stay", "right"),
    "LunarLander-v3": ("nothing", "left engine", "main engine", "right engine"),
    "Taxi-v4": ("south", "north", "east", "west", "pick up", "drop off"),
}
MINATAR_ACTION_NAMES = ("nothing", "left", "up", "right", "down", "fire")

CellsByColor = dict[str, Any]  # boolean arrays of a grid's shape; a later colour covers an earlier


class SceneRenderer(NamedTuple):
    env: Env  # whose episodes `render` takes
    render: Callable[[Episode], Image.Image]
    frame_ms: float
    action_names: tuple[str, ...]


def make_scene_renderer(env_id: str, env: Env) -> SceneRenderer:
    """Return the renderer of `env`: its own, a drawing, or its first image observation.

    Raises:
        InputError: if there is none of those.
    """
    action_names = _get_action_names(env_id, env.spec)
    if native := make_renderer(env_id, env):
        return SceneRenderer(
            env=native.env,
            render=lambda episode: _render_pixels(native.render(episode)),
            frame_ms=1000 / native.frames_per_second,
            action_names=native.action_names or action_names,
        )

    def render_physics(episode: Episode) -> Image.Image:
        image = Image.new("RGB", (WIDTH, HEIGHT), "white")
        _PHYSICS_DRAWERS[env_id](ImageDraw.Draw(image), episode.obs.tolist())
        return image

    def render_grid(episode: Episode) -> Image.Image:
        return _render_cells(_GRID_READERS[env_id](env.unwrapped, episode))

    def render_observation(episode: Episode) -> Image.Image:
        return _render_pixels(next(x for x in jax.tree.leaves(episode.obs) if x.ndim == 3))

    if env_id in _PHYSICS_DRAWERS:
        return SceneRenderer(env, render_physics, PHYSICS_FRAME_MS, action_names)
    if env_id in _GRID_READERS:
        return SceneRenderer(env, render_grid, GRID_FRAME_MS, action_names)
    if any(len(leaf.shape) == 3 for leaf in env.spec.observations.by_path.values()):
        return SceneRenderer(env, render_observation, GAME_FRAME_MS, action_names)
    raise InputError(f"{env_id} cannot be rendered: it has no renderer and no image observation")


def _get_action_names(env_id: str, spec: EnvSpec) -> tuple[str, ...]:
    names = MINATAR_ACTION_NAMES if env_id.endswith("-MinAtar") else ACTION_NAMES.get(env_id, ())
    if len(names) == spec.num_actions:
        return names
    return tuple(" ".join(map(str, np.ravel(action))) for action in spec.actions.table)


def _render_pixels(pixels: np.ndarray) -> Image.Image:
    """Render 1 or 3 numeric channels as grey or RGB, and any others as one object type each."""
    if pixels.dtype != np.bool_ and pixels.shape[-1] in (1, 3):
        colors = pixels if pixels.dtype.kind in "iu" else 255 * np.clip(pixels, 0, 1)
        return Image.fromarray(np.broadcast_to(colors, (*pixels.shape[:2], 3)).astype(np.uint8))
    return _render_cells(dict(zip(CHANNEL_COLORS, np.moveaxis(pixels, -1, 0), strict=False)))


def _render_cells(cells_by_color: CellsByColor) -> Image.Image:
    grid_shape = np.shape(next(iter(cells_by_color.values())))
    pixels = np.full((*grid_shape, 3), 220, np.uint8)
    for color, cells in cells_by_color.items():
        pixels[np.asarray(cells, bool)] = ImageColor.getrgb(color)
    return Image.fromarray(pixels)


def _draw_cartpole(draw: ImageDraw.ImageDraw, obs: list[float]) -> None:
    position, angle = obs[0], obs[len(obs) // 2]  # with velocities or without
    x, hinge_y = WIDTH / 2 + position * PIXELS_PER_METER, GROUND_Y - 24
    length = 1.4 * PIXELS_PER_METER  # longer than the real pole, so that a small angle is visible
    tip = x + length * math.sin(angle), hinge_y - length * math.cos(angle)
    draw.line((16, GROUND_Y, WIDTH - 16, GROUND_Y), BLACK)
    draw.rectangle((x - 22, hinge_y, x + 22, GROUND_Y - 1), BLACK)
    draw.line((x, hinge_y, *tip), ORANGE, 7)


def _draw_acrobot(draw: ImageDraw.ImageDraw, obs: list[float]) -> None:
    length, x, y = 56, WIDTH / 2, HEIGHT / 2
    draw.line((x - 120, y - length, x + 120, y - length), GREEN)  # the goal height
    first_angle, second_angle = math.atan2(obs[1], obs[0]), math.atan2(obs[3], obs[2])
    for angle, color in ((first_angle, BLACK), (first_angle + second_angle, ORANGE)):
        joint = x, y
        x, y = x + length * math.sin(angle), y + length * math.cos(angle)
        draw.line((*joint, x, y), color, 7)


def _draw_mountain_car(draw: ImageDraw.ImageDraw, obs: list[float]) -> None:
    def to_pixels(position: float) -> tuple[float, float]:
        return 16 + (position + 1.2) / 1.8 * (WIDTH - 32), 135 - 85 * math.sin(3 * position)

    draw.line([to_pixels(position) for position in np.linspace(-1.2, 0.6, 100)], BLACK, 2)
    x, y = to_pixels(0.5)  # the flag
    draw.polygon((x, y, x, y - 36, x + 18, y - 29, x + 1, y - 22), GREEN, GREEN)
    x, y = to_pixels(obs[0])
    draw.ellipse((x - 9, y - 18, x + 9, y), ORANGE)


def _mark_cell(grid_shape: tuple[int, ...], cell: Any) -> np.ndarray:
    cells = np.zeros(grid_shape, bool)
    cells[tuple(cell)] = True
    return cells


def _read_maze(gymnax_env: Any, episode: Episode) -> CellsByColor:
    walls, state = np.asarray(gymnax_env.env_map) == 0, episode.env_state
    goal, agent = _mark_cell(walls.shape, state.goal), _mark_cell(walls.shape, state.pos)
    return {BLACK: walls, GREEN: goal, ORANGE: agent}


def _read_frozen_lake(gymnax_env: Any, episode: Episode) -> CellsByColor:
    tiles, hole_code, goal_code = np.asarray(gymnax_env.desc), 2, 3
    agent = _mark_cell(tiles.shape, divmod(int(episode.obs), tiles.shape[1]))
    return {BLUE: tiles == hole_code, GREEN: tiles == goal_code, ORANGE: agent}


def _read_board(gymnax_env: Any, episode: Episode) -> CellsByColor:
    return {ORANGE: episode.obs}


_PHYSICS_DRAWERS = {
    "CartPole-v1": _draw_cartpole,
    "CartPoleNoVel-v1": _draw_cartpole,
    "Acrobot-v1": _draw_acrobot,
    "MountainCar-v0": _draw_mountain_car,
}
_GRID_READERS = {
    "FrozenLake-misc": _read_frozen_lake,
    "FourRooms-misc": _read_maze,
    "MetaMaze-misc": _read_maze,
    "Catch-bsuite": _read_board,
    "DeepSea-bsuite": _read_board,
}
