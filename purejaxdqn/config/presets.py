"""The selection of a preset's values for the user's settings, and the scaling of its schedules."""

from collections.abc import Container
from typing import Any

from purejaxdqn.config.atari_presets import adapt_to_ram, get_nature_preset
from purejaxdqn.config.ensemble_presets import add_ensemble_settings
from purejaxdqn.config.fields import validate_choice
from purejaxdqn.config.memory_presets import add_memory_settings
from purejaxdqn.config.offline_presets import get_offline_preset
from purejaxdqn.config.tuned_presets import (
    IQN,
    RAINBOW,
    RAINBOW_CARTPOLE,
    TUNED_IQN,
    Preset,
    get_env_presets,
)
from purejaxdqn.envs.registry import DEFAULT_ENV, is_atari_ram

PRESETS = ("lesson", "tuned", "rainbow", "pqn", "bootstrapped", "offline", "nature")
TUNED_SWITCHES = ("pqn", "recurrent")  # with one of these, even CartPole defaults to "tuned"
MAX_SCALED_BUFFER_SIZE = 1_000_000  # a preset's replay buffer grows with `total_steps` up to this
# The settings that a preset scales with `total_steps`, `lr` or `eps_start`.
SCALED_SETTINGS = {
    "lr_decay_steps",
    "priority_beta_steps",
    "log_every",
    "eval_every",
    "eps_decay_steps",
    "eps_end",
    "lr_end",
    "buffer_size",
}
# The user's entries of these are added to a preset's, and do not replace them all.
MERGED_SETTINGS = ("env_params", "eval_env_params")
HEAD_SETTINGS = {"head", "atoms"}
# Overriding one of these replaces a preset's head with the scalar head. Any value does so, even
# False, so that every point of a sweep over that setting has the same head.
SCALAR_HEAD_SETTINGS = {"huber", "normalize_reward", "munchausen", "loss", "network"}


def get_preset_settings(preset: str | None, overrides: Preset) -> Preset:
    """Return a preset's settings, selected and scaled for the user's `overrides`.

    Args:
        preset: one of `PRESETS`. None selects "offline" with that setting, "lesson" for DQN on
            CartPole, and otherwise "tuned".
        overrides: the validated settings that the user set. `env`, `env_params`, `pqn`, `head`,
            `recurrent` and `frame_stack` select a variant of the preset. `total_steps`, `lr` and
            `eps_start` scale its schedules.

    Returns:
        The preset's values by setting name. `overrides` is not merged into them.

    Raises:
        InputError: if `preset` is unknown, or is "nature" and `env` cannot be an Atari game.
    """
    settings = _select_preset(preset, overrides)
    if overrides.get("dataset"):  # it does not record lives
        settings = _drop_settings(settings, {"terminal_on_life_loss"})
    uses_ram = is_atari_ram(overrides.get("env", DEFAULT_ENV), overrides.get("env_params", {}))
    return adapt_to_ram(settings) if uses_ram and settings else settings  # "lesson" has none


def merge_preset_params(preset: Preset, overrides: Preset) -> Preset:
    """Return `overrides`, with the entries of `preset` added to each of its `MERGED_SETTINGS`."""
    names = [name for name in MERGED_SETTINGS if name in preset and name in overrides]
    return overrides | {name: {**preset[name], **overrides[name]} for name in names}


def _drop_settings(preset: Preset, names: Container[str]) -> Preset:
    return {name: value for name, value in preset.items() if name not in names}


def _select_preset(preset: str | None, overrides: Preset) -> Preset:
    env = overrides.get("env", DEFAULT_ENV)
    is_cartpole = env == "CartPole-v1"
    if preset is None and overrides.get("offline"):
        preset = "offline"
    elif preset is None:
        preset = (
            "lesson" if is_cartpole and not any(map(overrides.get, TUNED_SWITCHES)) else "tuned"
        )
    preset = validate_choice("preset", PRESETS, preset)
    if preset == "lesson":
        return {}
    if preset == "nature":
        return get_nature_preset(env, overrides)
    if preset == "offline":
        settings = _drop_overridden_head(get_offline_preset(env, overrides), overrides)
        settings = _add_iqn_settings(settings, overrides)
        return settings | _scale_schedules(settings, settings | overrides)

    if overrides.get("pqn", preset == "pqn"):
        settings = get_env_presets(env).pqn
    else:
        settings = _drop_overridden_head(get_env_presets(env).dqn, overrides)
    settings = add_memory_settings(settings, env, overrides)
    if preset == "bootstrapped":
        settings = add_ensemble_settings(settings, env, overrides)
    settings = _add_iqn_settings(settings, overrides, **TUNED_IQN.get(env, {}))
    if preset == "rainbow":
        settings = {"n_step": 3} | settings | RAINBOW
        if is_cartpole and not overrides.get("recurrent"):
            settings |= RAINBOW_CARTPOLE
    return settings | _scale_schedules(settings, settings | overrides)


def scale_final_learning_rate(lr_end: float, old_lr: float, new_lr: float) -> float:
    """Return `lr_end` scaled by `new_lr / old_lr`, rounded to three significant digits."""
    return float(f"{lr_end * new_lr / old_lr:.3g}")


def _add_iqn_settings(preset: Preset, overrides: Preset, **tuned: Any) -> Preset:
    """Return `preset` with IQN's settings and the `tuned` ones, if `overrides` selects IQN."""
    if overrides.get("head") != "iqn":
        return preset
    if overrides.get("recurrent"):  # the batch size and the layers must suit sequences
        return preset | {"atoms": IQN["atoms"]}
    return preset | IQN | tuned


def _drop_overridden_head(preset: Preset, overrides: Preset) -> Preset:
    """Return `preset`, without its `HEAD_SETTINGS` if `overrides` selects another head."""
    if "head" in overrides:
        is_overridden = overrides["head"] != preset.get("head")
    else:
        is_overridden = not SCALAR_HEAD_SETTINGS.isdisjoint(overrides)
    return _drop_settings(preset, HEAD_SETTINGS) if is_overridden else preset


def _scale_schedules(preset: Preset, merged: Preset) -> Preset:
    """Return the `SCALED_SETTINGS` of `preset`, for `merged`: the preset with its overrides."""
    steps, preset_steps = merged["total_steps"], preset["total_steps"]
    scaled: Preset = {
        name: max(1, preset[name] * steps // preset_steps)
        for name in ("lr_decay_steps", "priority_beta_steps", "log_every", "eval_every")
        if preset.get(name)
    }
    # ε decays faster in a shorter run, so that it still exploits, but no slower in a longer one.
    scaled["eps_decay_steps"] = preset["eps_decay_steps"] * min(steps, preset_steps) // preset_steps
    scaled["lr_end"] = scale_final_learning_rate(preset["lr_end"], preset["lr"], merged["lr"])
    scaled["eps_end"] = min(preset["eps_end"], merged.get("eps_start", 1))
    if preset.get("buffer_size") == preset_steps:
        scaled["buffer_size"] = min(steps, MAX_SCALED_BUFFER_SIZE)
    return scaled
