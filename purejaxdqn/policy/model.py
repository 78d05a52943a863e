"""The environment and Q-function of a stored run, without its optimiser, loss or replay buffer."""

from typing import NamedTuple

import jax

from purejaxdqn.algorithms.custom.components import CustomComponents
from purejaxdqn.algorithms.factory import make_configured_env, make_q_function
from purejaxdqn.algorithms.fingerprints import check_same_components, compute_network_fingerprint
from purejaxdqn.config.settings import Config
from purejaxdqn.envs.base import Env
from purejaxdqn.errors import InputError
from purejaxdqn.networks.param_checks import has_param_shapes
from purejaxdqn.networks.q_function import QFunction
from purejaxdqn.networks.q_network import Params
from purejaxdqn.storage.loading import load_run, read_policies
from purejaxdqn.storage.migrations import upgrade_params
from purejaxdqn.storage.result import Policies, Result
from purejaxdqn.storage.run_directory import PathLike, RunDirectory
from purejaxdqn.storage.unfinished import load_unfinished_run


class Model(NamedTuple):
    """What acting needs besides the parameters."""

    config: Config
    custom: CustomComponents  # only `env`, `network` and `eval_env` are used
    env: Env
    q_function: QFunction


def load_model(
    run: PathLike | Policies, custom: CustomComponents, use_best: bool
) -> tuple[Policies, Model]:
    """Load the parameters of a run, and build the model that they belong to.

    Args:
        run: a run directory, or a result in memory.
        custom: the run's custom environment and network. A result in memory has its own.
        use_best: whether to load each seed's best parameters, and not its last.

    Raises:
        InputError: if the run cannot be read, or `custom` is not what it was trained with.
    """
    policies = _load_policies(run, use_best)
    custom = custom.match_stored(policies.config, compare_params=False)
    overrides = {name: value for name, value in custom._asdict().items() if value is not None}
    model = _make_matching_model(policies, policies.custom._replace(**overrides))
    if custom.network is None:
        return policies, model
    if policies.custom.network is not None:
        original = _make_matching_model(policies, policies.custom)
        stored = compute_network_fingerprint(original.q_function)
    elif directory := get_run_directory(run):
        stored = RunDirectory(directory).read_record().fingerprints
    else:
        stored = {}
    check_same_components(compute_network_fingerprint(model.q_function), stored)
    return policies, model


def get_run_directory(run: PathLike | Policies) -> PathLike | None:
    """Return the directory of `run`, or None for a result that was not saved."""
    if isinstance(run, Policies):
        return run.folder if isinstance(run, Result) else None
    return run


def get_seed_params(model: Model, policies: Policies, seed: int) -> Params:
    """Return the parameters of one `seed` of `policies`, on the device."""
    params = _select_upgraded_seed(model, policies, seed)
    return jax.device_put(jax.tree.map(lambda x: x[0], params))


def make_model(stored: Config, custom: CustomComponents, merges_frames: bool = True) -> Model:
    """Build the model of a run. The arguments and errors are those of `make_algorithm`."""
    # `from_stored` applies no preset, so no setting changes if the environment's name does.
    config = record_acting_names(Config.from_stored(stored.as_dict()), custom)
    env = make_configured_env(disable_training_signals(config), custom, merges_frames)
    return Model(config, custom, env, make_q_function(config, env.spec, custom.network))


def disable_training_signals(config: Config) -> Config:
    """Return `config` without the settings that add fields to an environment's transitions."""
    return config.replace(log_info=(), terminal_on_life_loss=False)


def record_acting_names(
    config: Config, custom: CustomComponents, with_eval_env: bool = False
) -> Config:
    """Return `custom.record_names(config)`, but require only the components that acting needs.

    Those are `env` and `network`, and `eval_env` if `with_eval_env` is set. A `loss` is optional.
    """
    unused = ["optimizer"] if with_eval_env else ["optimizer", "eval_env"]
    if custom.loss is None:
        unused.append("loss")
    custom = custom._replace(**dict.fromkeys(unused))
    # Overriding a setting, even with its current value, can change what a preset derives.
    unused = [name for name in unused if getattr(config, name) != getattr(Config, name)]
    built_in = config.replace(**{name: getattr(Config, name) for name in unused})
    recorded = custom.record_names(built_in)
    return recorded.replace(**{name: getattr(config, name) for name in unused})


def _load_policies(run: PathLike | Policies, use_best: bool) -> Policies:
    if use_best:
        result = run if isinstance(run, Policies) else load_run(run)
        assert isinstance(result, Result)
        return result.select_best_policies()
    if isinstance(run, Policies):
        return run
    directory = RunDirectory(run)
    return load_unfinished_run(directory) or read_policies(directory)


def _make_matching_model(policies: Policies, custom: CustomComponents) -> Model:
    """Build the model whose parameters have the shapes of `policies.params`."""
    model = make_model(policies.config, custom)
    has_frame_stacks = model.env.spec.observations.has_frame_stacks
    if has_frame_stacks and not has_param_shapes(policies.params, model.q_function.param_shapes):
        model = make_model(policies.config, custom, merges_frames=False)  # as in release 0.3.0
    params = _select_upgraded_seed(model, policies, 0)
    if not has_param_shapes(params, model.q_function.param_shapes):
        raise InputError("the shapes of the run's weights do not fit this environment and network")
    return model


def _select_upgraded_seed(model: Model, policies: Policies, seed: int) -> Params:
    """Return one seed's parameters in the current format, with a leading axis of size 1."""
    params = jax.tree.map(lambda x: x[seed : seed + 1], policies.params)
    return upgrade_params(model.config, model.env.spec, params)
