"""How the preset "bootstrapped" changes a tuned preset. docs/exploration.md has the scores."""

from purejaxdqn.config.tuned_presets import Preset, get_env_presets

DEEP_SEA_EPISODES = 10_000  # as in bsuite
DEFAULT_DEEP_SEA_SIZE = 8

# The members' disagreement explores, so ε is 0 from the start.
_ENSEMBLE: Preset = {"ensemble_size": 10, "eps_end": 0.0, "eps_decay_steps": 0}
_SMALLER: Preset = {"hidden": (64, 64), "batch_size": 64}  # than the general settings
_DEEP_SEA: Preset = {
    "hidden": (32,),
    "layer_norm": True,
    "double": False,
    "lr": 1e-2,
    "lr_end": 1e-2,
    "lr_decay_steps": 0,
    "batch_size": 64,
    "learning_starts": 200,
    "train_every": 20,
    "target_every": 20,
}


def add_ensemble_settings(preset: Preset, env: str, overrides: Preset) -> Preset:
    """Return the tuned `preset` of `env` with an ensemble, given the user's `overrides`."""
    ensemble = _ENSEMBLE
    if overrides.get("ensemble_size") == 1:  # one member has no disagreement, so ε must explore
        ensemble = {name: preset[name] for name in ("eps_end", "eps_decay_steps")}
    if preset.get("pqn") or overrides.get("recurrent") or not get_env_presets(env).is_generic:
        return preset | ensemble
    if env != "DeepSea-bsuite":
        return preset | _SMALLER | ensemble
    size = overrides.get("env_params", {}).get("size")
    # An invalid size is reported when the environment is built.
    steps = DEEP_SEA_EPISODES * (size if type(size) is int and size > 0 else DEFAULT_DEEP_SEA_SIZE)
    schedules = {"total_steps": steps, "log_every": steps // 100, "eval_every": steps // 10}
    return schedules | _DEEP_SEA | ensemble
