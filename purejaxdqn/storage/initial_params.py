"""Load the parameters that a run with `init_from` starts from."""

import jax

from purejaxdqn.algorithms.program import Program
from purejaxdqn.config.settings import Config
from purejaxdqn.errors import InputError
from purejaxdqn.networks.param_checks import has_param_shapes
from purejaxdqn.networks.q_network import Params
from purejaxdqn.storage.loading import read_policies
from purejaxdqn.storage.migrations import upgrade_params
from purejaxdqn.storage.run_directory import RunDirectory

# These can change what the parameters compute without changing their shapes.
SEMANTIC_SETTINGS = (
    "network",
    "head",
    "dueling",
    "normalize_obs",
    "normalize_reward",
    "recurrent",
    "frame_stack",
    "ensemble_size",
)
C51_SUPPORT_SETTINGS = ("v_min", "v_max")
SHAPE_SETTINGS = ("hidden", "channels", "layer_norm", "noisy", "atoms", "recurrent_size")


def load_initial_params(program: Program) -> Params | None:
    """Return the final parameters of the run in `program.config.init_from`, or None without one.

    They have a leading axis of seeds: seed i starts from seed i of that run.

    Raises:
        InputError: if that run cannot be loaded, has too few seeds, or has another network.
    """
    config = program.config
    if not config.init_from:
        return None
    try:
        source = read_policies(RunDirectory(config.init_from))
    except InputError as error:
        raise InputError(f"`init_from`: {error}") from None
    if config.seeds > source.config.seeds:
        raise InputError(
            f"`init_from` has {source.config.seeds:,} seeds, so `seeds` cannot be "
            f"{config.seeds:,}: agents with the same initial weights would not be independent"
        )
    params = jax.tree.map(lambda x: x[: config.seeds], source.params)
    params = upgrade_params(config, program.env.spec, params)

    _check_settings_match(SEMANTIC_SETTINGS, source.config, config)
    if config.head == "c51":
        _check_settings_match(C51_SUPPORT_SETTINGS, source.config, config)
    if config.has_iqn_merge_choice and program.env.spec.has_images:
        _check_settings_match(("iqn_late_merge",), source.config, config)
    if config.ensemble_size > 1:
        _check_settings_match(("prior_scale",), source.config, config)
    if not has_param_shapes(params, program.param_shapes):
        _check_settings_match(SHAPE_SETTINGS, source.config, config)
        raise InputError(
            f"`init_from` was trained on {source.config.env}, with other observations or actions"
        )
    return jax.tree.map(lambda x, expected: x.astype(expected.dtype), params, program.param_shapes)


def _check_settings_match(names: tuple[str, ...], source_config: Config, config: Config) -> None:
    for name in names:
        source_value, value = getattr(source_config, name), getattr(config, name)
        if source_value != value:
            raise InputError(
                f"`init_from` has `{name}` {source_value}, and this run has {value}; "
                "they must be equal"
            )
