"""The `offline` preset, whose steps are updates. docs/offline.md has its score."""

from purejaxdqn.config.tuned_presets import ATARI, Preset, derive_schedules
from purejaxdqn.envs.registry import is_atari

_OFFLINE = derive_schedules(10_000) | {
    "offline": True,
    "hidden": (64, 64),
    "layer_norm": True,
    "normalize_obs": True,
    "normalize_reward": True,  # so that `cql_alpha` does not depend on the rewards' units
    "dueling": True,
    "head": "quantile",
    "atoms": 8,
    "n_step": 3,
    "lr": 3e-3,
    "batch_size": 64,
    "target_every": 125,
    "log_every": 500,
    # Unused offline, but every preset's ε schedule is scaled.
    "eps_end": 0.05,
    "eps_decay_steps": 0,
}
_ATARI_NAMES = ("seeds", "encoder", "hidden", "lr", "batch_size", "eval_every")


def get_offline_preset(env: str, overrides: Preset) -> Preset:
    """Return the preset for `env`, before its schedules are scaled to `overrides`."""
    preset = _OFFLINE
    if is_atari(env):
        preset = preset | {name: ATARI[name] for name in _ATARI_NAMES}
    if overrides.get("recurrent"):
        preset = preset | {"hidden": (32, 32), "batch_size": 256}
    return preset
