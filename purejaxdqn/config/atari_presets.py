"""The preset "nature", and how Atari's RAM observations change any preset."""

from purejaxdqn.config.tuned_presets import NATURE, Preset
from purejaxdqn.envs.registry import TIME_LIMIT, is_atari
from purejaxdqn.errors import InputError

# The rules of Mnih et al. (2015), which only an Atari game takes.
_NATURE_PROTOCOL: Preset = {
    "env_params": {"repeat_action_probability": 0, "noop_max": 30},
    "terminal_on_life_loss": True,
}
NATURE_EVAL_STEPS = 4_500  # five minutes of play
_IMAGE_SETTINGS = {"encoder", "channels", "subtract_background", "frame_stack"}
_RAM: Preset = {"hidden": (256, 256), "normalize_obs": True}


def get_nature_preset(env: str, overrides: Preset) -> Preset:
    """Return the paper's settings, for as many of its steps as the user's `overrides` select.

    Raises:
        InputError: if `env` cannot be an Atari game.
    """
    is_user_defined = ":" in env  # such an environment may return Atari's frames
    if not (is_atari(env) or is_user_defined):
        raise InputError(f"`preset` nature is for Atari, such as `env` ALE/Pong-v5, not {env}")
    total_steps = (NATURE | overrides)["total_steps"]
    preset = NATURE | {
        "log_every": max(1, NATURE["log_every"] * total_steps // NATURE["total_steps"]),
        "buffer_size": min(total_steps, NATURE["buffer_size"]),
    }
    if is_user_defined:
        return preset
    params = overrides.get("env_params", {})
    if "eval_env" not in overrides and TIME_LIMIT not in params:
        preset["eval_env_params"] = {TIME_LIMIT: NATURE_EVAL_STEPS}
    return preset | _NATURE_PROTOCOL


def adapt_to_ram(preset: Preset) -> Preset:
    """Return an Atari `preset` with a second dense layer in place of its convolutions."""
    return {name: value for name, value in preset.items() if name not in _IMAGE_SETTINGS} | _RAM
