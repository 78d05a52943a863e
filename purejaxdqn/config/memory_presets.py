"""How `recurrent` and `frame_stack` change a tuned preset. docs/memory.md has the scores."""

from purejaxdqn.config.tuned_presets import GENERIC, PQN_GENERIC, Preset, get_env_presets

# A batch of sequences is this many times as large as one of independent frames, and as infrequent.
IMAGE_BATCH_FACTOR = 4

# Stacked frames differ little, so the effect of one action shows only in a long return.
_FRAME_STACK: Preset = {"hidden": (64, 64), "batch_size": 64, "lr": 1e-3, "n_step": 8}
_RECURRENT = GENERIC | {
    "hidden": (32, 32),
    "sequence_length": 40,
    "batch_size": 320,
    "train_every": 32,
    "lr": 1.5e-3,
    "n_step": 10,
}
_RECURRENT_PQN = PQN_GENERIC | {
    "hidden": (32, 32),
    "rollout_steps": 64,
    "lr": 1e-3,
    "eps_end": 0.15,
}


def add_memory_settings(preset: Preset, env: str, overrides: Preset) -> Preset:
    """Return the tuned `preset` of `env`, adapted to the memory that `overrides` selects."""
    is_pqn, env_presets = preset.get("pqn", False), get_env_presets(env)
    is_generic = env_presets.is_generic and not is_pqn
    if not overrides.get("recurrent"):
        # Even a value of 1, so that every point of a sweep over it has the same other settings.
        return preset | _FRAME_STACK if "frame_stack" in overrides and is_generic else preset
    if not env_presets.has_images:
        return _RECURRENT_PQN if is_pqn else _RECURRENT
    preset = preset | {"recurrent_size": preset["hidden"][-1]}
    if is_pqn:
        return preset
    scaled = {name: IMAGE_BATCH_FACTOR * preset[name] for name in ("batch_size", "train_every")}
    return preset | scaled | {"sequence_length": 16}
