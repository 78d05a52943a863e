"""The command's `Config`, based on a preset or on the run that `--init-from` names."""

from typing import Any

from purejaxdqn.cli.training_flags import check_imports_are_repeated
from purejaxdqn.config.presets import scale_final_learning_rate
from purejaxdqn.config.settings import SETTINGS, Config, drop_derived_settings
from purejaxdqn.envs.registry import is_atari
from purejaxdqn.storage.run_directory import RunDirectory

# The settings that determine the shapes and the meaning of a run's weights.
WEIGHT_SETTINGS = {
    *("env", "env_params", "drop_obs", "seeds", "network", "noisy", "normalize_reward"),
    *("frame_stack", "recurrent", "recurrent_size", "ensemble_size", "prior_scale"),
    *(name for name, field in SETTINGS.items() if field.metadata["group"] == "network"),
}


def make_config(**overrides: Any) -> Config:
    """Create the `Config` of a new run.

    Args:
        **overrides: validated settings, and optionally "preset". With "init_from", the other
            settings default to those of that run. With both, only `WEIGHT_SETTINGS` do.

    Raises:
        InputError: if the settings are invalid, "init_from" is not a run, or its `env` would
            import a module that `overrides` does not name.
    """
    if "init_from" not in overrides:
        return Config.from_preset(**overrides)
    source = RunDirectory(overrides["init_from"]).read_record().config
    check_imports_are_repeated(source.as_dict(), overrides, "`init_from`")
    inherited = drop_derived_settings(source.as_dict())
    del inherited["backend"]  # it was chosen for the source run's machine

    is_same_env = overrides.get("env", source.env) == source.env
    if is_same_env:
        overrides["env_params"] = {**source.env_params, **overrides.get("env_params", {})}
    else:
        for name in ("env_params", "drop_obs", "eval_env", "eval_env_params", "log_info"):
            del inherited[name]
        if not is_atari(overrides["env"]):
            del inherited["terminal_on_life_loss"]
        if source.has_env:  # the data is from that environment
            del inherited["dataset"]
    if "eval_env" in overrides and overrides["eval_env"] != source.eval_env:
        inherited.pop("eval_env_params", None)
    elif is_same_env and "eval_env_params" in overrides:
        overrides["eval_env_params"] = {**source.eval_env_params, **overrides["eval_env_params"]}
    if not is_same_env or any(
        overrides.get(name, getattr(source, name)) != getattr(source, name)
        for name in ("env_params", "eval_env", "eval_env_params")
    ):
        inherited.pop("solved_at", None)

    if "preset" in overrides:
        inherited = {name: inherited[name] for name in inherited.keys() & WEIGHT_SETTINGS}
        return Config.from_preset(**inherited | overrides)
    return Config(**inherited | _adapt_schedules(source, overrides) | overrides)


def _adapt_schedules(source: Config, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the schedules of `source`, scaled to the `total_steps` and `lr` in `overrides`."""
    # The agents have explored already, so ε starts at its final value.
    schedules = {"eps_start": overrides.get("eps_end", source.eps_end)}
    for name in ("lr_decay_steps", "priority_beta_steps"):
        if getattr(source, name) == source.total_steps:
            schedules[name] = overrides.get("total_steps", source.total_steps)
    if source.lr_end and "lr" in overrides:
        schedules["lr_end"] = scale_final_learning_rate(source.lr_end, source.lr, overrides["lr"])
    return schedules
