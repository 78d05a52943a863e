"""The factory that reads a `Config` and selects the components. No component reads one."""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from purejaxdqn.algorithms.agent import Agent, OptimizerFactory
from purejaxdqn.algorithms.base import Algorithm
from purejaxdqn.algorithms.conservative import PENALTY_METRIC, add_conservative_penalty
from purejaxdqn.algorithms.custom.checks import (
    check_custom_network,
    wrap_custom_network,
    wrap_custom_optimizer,
)
from purejaxdqn.algorithms.custom.components import (
    BUILT_IN_LAYER_SETTINGS,
    NO_CUSTOM_COMPONENTS,
    CustomComponents,
)
from purejaxdqn.algorithms.custom.loss import wrap_custom_loss
from purejaxdqn.algorithms.dataset_replay import DatasetReplay, Partition, deal_rows
from purejaxdqn.algorithms.dqn import DQN, hard_update_target, soft_update_target
from purejaxdqn.algorithms.exploration import (
    EpsilonGreedy,
    Exploration,
    MaskedEpsilonGreedy,
    NoisyWeights,
)
from purejaxdqn.algorithms.losses import LossFunction, q_learning, regress_on_returns
from purejaxdqn.algorithms.metrics import check_metric_names, list_info_metric_names
from purejaxdqn.algorithms.offline import OfflineDQN, PrefilledDQN
from purejaxdqn.algorithms.pqn import PQN
from purejaxdqn.config.encoders import Encoder
from purejaxdqn.config.env_params import to_plain
from purejaxdqn.config.settings import Config
from purejaxdqn.datasets.dataset import Dataset, load_dataset
from purejaxdqn.datasets.no_env import NoEnv
from purejaxdqn.datasets.spaces import Spaces, parse_spaces
from purejaxdqn.envs.base import Env, EnvSpec, Transition
from purejaxdqn.envs.evaluation_env import check_same_spaces, has_compatible_episodes
from purejaxdqn.envs.factory import make_env
from purejaxdqn.envs.frame_stack import stack_spec
from purejaxdqn.envs.registry import EnvParams
from purejaxdqn.errors import InputError
from purejaxdqn.networks.ensemble import Ensemble
from purejaxdqn.networks.heads import CategoricalHead, Head, QuantileHead, ScalarHead
from purejaxdqn.networks.iqn import (
    ImplicitQuantileHead,
    ImplicitQuantileNetwork,
    split_layer_indices,
)
from purejaxdqn.networks.normalization import Normalizer
from purejaxdqn.networks.q_function import QFunction
from purejaxdqn.networks.q_network import QNetwork
from purejaxdqn.networks.recurrent import RecurrentEncoder
from purejaxdqn.ops.matmul import REDUCED_PRECISION_MATMULS
from purejaxdqn.replay.frames import FrameReplay, PrioritizedFrameReplay
from purejaxdqn.replay.prioritized import PrioritizedReplay
from purejaxdqn.replay.rollout import RolloutBuffer
from purejaxdqn.replay.sequences import SequenceSampler
from purejaxdqn.replay.stacks import PrioritizedStackReplay, StackReplay
from purejaxdqn.replay.uniform import Sampler, UniformReplay


def make_algorithm(
    config: Config, custom: CustomComponents = NO_CUSTOM_COMPONENTS, merges_frames: bool = True
) -> Algorithm:
    """Return DQN or PQN, on the XLA backend.

    Args:
        config: the settings, after `custom.record_names`.
        custom: the objects that replace built-in components.
        merges_frames: as for `make_configured_env`.

    Raises:
        InputError: if a custom component or the dataset is invalid, or does not combine with a
            setting.
        EnvError: if the environment raises while it is built.
    """
    env = make_configured_env(config, custom, merges_frames)
    eval_env = make_evaluation_env(config, custom, env)
    q_function = make_q_function(config, env.spec, custom.network)
    make_optimizer = _make_optimizer_factory(config, q_function, custom.optimizer)
    loss, loss_metric_names = _make_loss(config, q_function, custom.loss)
    if config.cql_alpha:
        loss = add_conservative_penalty(loss, config.cql_alpha)
        loss_metric_names = tuple(sorted({*loss_metric_names, PENALTY_METRIC}))
    check_metric_names(list_info_metric_names(config.log_info), loss_metric_names)
    schedule, dataset_replay = config.update_schedule, None
    if config.offline or config.dataset:
        dataset = load_dataset(custom.get_dataset_source(config), Spaces.from_spec(env.spec))
        dataset_replay = _make_dataset_replay(config, q_function, dataset)
        row_indices, replay, sampler = dataset_replay.training
        schedule = schedule._replace(buffer_size=replay.capacity, prefill_count=row_indices.size)
    else:
        replay = make_replay_buffer(config, q_function)
        sampler = _make_sampler(config, replay, env.spec.time_limit)
    agent = Agent(
        env=env,
        eval_env=eval_env,
        shares_episodes=has_compatible_episodes(env, eval_env),
        q_function=q_function,
        exploration=_make_exploration(config, env.spec),
        replay=replay,
        sampler=sampler,
        schedule=schedule,
        loss=loss,
        loss_metric_names=loss_metric_names,
        make_optimizer=lambda lr: q_function.mask_optimizer(make_optimizer(lr)),
        initial_learning_rate=config.lr,
        eval_episode_count=config.eval_episodes,
        eval_epsilon=config.eval_epsilon,
    )
    if config.pqn:
        return PQN(agent)
    update_target = (
        hard_update_target if config.tau == 1 else functools.partial(soft_update_target, config.tau)
    )
    if dataset_replay is None:
        return DQN(agent, update_target)
    if config.offline:
        return OfflineDQN(agent, update_target, dataset_replay, has_score=config.has_score)
    return PrefilledDQN(agent, update_target, dataset_replay)


def make_configured_env(
    config: Config, custom: CustomComponents, merges_frames: bool = True
) -> Env:
    """Return the adapter for `custom.env` if there is one, and otherwise for `config.env`.

    Args:
        config: the source of `env` and `env_params`.
        custom: the objects that replace built-in components.
        merges_frames: whether the built-in network reads a 4-D stack of frames as one image.
            Runs stored by release 0.3.0 flatten it. A custom network receives it unchanged.

    Raises:
        InputError: if the environment or one of its parameters is invalid.
        EnvError: if the environment raises while it is built.
    """
    if not config.has_env:
        spaces = parse_spaces(to_plain(config.env_params))
        return NoEnv(spaces, merges_frames=merges_frames and custom.network is None)
    source = config.env if custom.env is None else custom.env
    return _make_env(config, source, config.env_params, merges_frames and custom.network is None)


def make_evaluation_env(config: Config, custom: CustomComponents, env: Env) -> Env:
    """Return the environment of the evaluations.

    Args:
        config: the source of `eval_env` and `eval_env_params`.
        custom: the objects that replace built-in components.
        env: the training environment, which is the result if `config` has neither.

    Raises:
        InputError: if the environment is invalid, or its spaces are not those of `env`.
        EnvError: if the environment raises while it is built.
    """
    if not config.has_eval_env:
        return env
    source = custom.env if config.eval_env is None else custom.eval_env
    source = config.scored_env if source is None else source
    try:
        eval_env = _make_env(config, source, config.scored_env_params, env.spec.merges_frames)
    except InputError as error:
        message = str(error).replace("`env", "`eval_env")
        raise InputError(f"in the evaluation environment: {message}") from error
    check_same_spaces(env.spec, eval_env.spec)
    return eval_env


def make_q_function(config: Config, spec: EnvSpec, custom_network: Any = None) -> QFunction:
    """Return the Q-function that `config` describes, for an environment with `spec`.

    `custom_network`, unless it is None, replaces the built-in network.

    Raises:
        InputError: if `custom_network` is invalid or does not combine with a setting, or if C51
            lacks `v_min` or `v_max`.
    """
    head = _make_head(config)
    if not spec.stacks_frames:
        spec = stack_spec(spec, config.frame_stack)
    # C51's atoms are in the units of the environment, and its loss does not depend on their scale.
    normalizes_reward = config.normalize_reward and config.head != "c51"
    normalizer = Normalizer(
        spec, config.normalize_obs, normalizes_reward, config.subtract_background
    )
    make: Callable[..., QFunction] = QFunction
    if config.ensemble_size > 1:
        make = functools.partial(
            Ensemble, member_count=config.ensemble_size, prior_scale=config.prior_scale
        )
    if custom_network is not None:
        _check_settings_for_custom_network(config)
        custom_network = wrap_custom_network(custom_network)
        q_function = make(spec, custom_network, custom_network, head, normalizer)
        check_custom_network(custom_network, spec, head.shape, q_function.frozen_names)
        return q_function

    layers: dict[str, Any] = {
        "hidden": config.hidden,
        "num_actions": spec.num_actions,
        "head_shape": head.shape,
        "encoder": Encoder(config.encoder, config.channels),
        "layer_norm": config.layer_norm,
        "dueling": config.dueling,
        "noisy": config.noisy,
    }

    def add_training_copy(network: QNetwork) -> tuple[QNetwork, QNetwork]:
        wide_matmul = REDUCED_PRECISION_MATMULS.get(config.precision, network.wide_matmul)
        return network, network.clone(wide_matmul=wide_matmul)

    encoders: tuple[QNetwork, ...] = ()
    if config.recurrent:
        split = len(split_layer_indices(config.hidden)[0])
        # Noise before the GRU would make the stored carries depend on one sample of it.
        encoder_layers: dict[str, Any] = layers | {"hidden": config.hidden[:split], "noisy": False}
        encoders = add_training_copy(
            RecurrentEncoder(**encoder_layers, unit_count=config.recurrent_size)
        )
        layers |= {"hidden": config.hidden[split:], "first_layer_index": split}
    if config.has_iqn_merge_choice and not config.iqn_late_merge:
        layers["merges_early"] = spec.has_images
    network = (ImplicitQuantileNetwork if config.head == "iqn" else QNetwork)(**layers)
    return make(spec, *add_training_copy(network), head, normalizer, *encoders)


def make_replay_buffer(
    config: Config,
    q_function: QFunction,
    capacity: int | None = None,
    time_limit: int | None = None,
) -> UniformReplay:
    """Return the replay or rollout buffer that `config` describes, for a `q_function`'s inputs.

    `capacity` and `time_limit` replace those of `config` and of the environment.
    """
    schedule, spec = config.update_schedule, q_function.spec
    shapes, time_limit = _get_stored_shapes(q_function), time_limit or spec.time_limit
    sizes = {
        "capacity": capacity or schedule.buffer_size,
        "batch_size": schedule.batch_size,
        "num_envs": schedule.num_envs,
        "n_step": config.n_step,
    }
    if config.pqn:
        return RolloutBuffer(shapes, **sizes)
    if config.recurrent:
        sizes["batch_size"] //= config.sequence_length
    # A dataset's stacks can be cut anywhere, which `FrameReplay` cannot store.
    if spec.stacks_frames and not config.dataset:
        frame_type = PrioritizedFrameReplay if config.prioritized else FrameReplay
        return frame_type(shapes, time_limit=time_limit, **sizes)
    if q_function.stacks_frames:
        stack_type = PrioritizedStackReplay if config.prioritized else StackReplay
        return stack_type(shapes, time_limit=time_limit, **sizes)
    return (PrioritizedReplay if config.prioritized else UniformReplay)(shapes, **sizes)


def _get_stored_shapes(q_function: QFunction) -> Transition:
    carry_shape = q_function.carry_shape
    carry: Any = carry_shape and jax.ShapeDtypeStruct(carry_shape, jnp.float32)
    return q_function.spec.transition_shapes._replace(info=None, carry=carry)


def _make_dataset_replay(config: Config, q_function: QFunction, dataset: Dataset) -> DatasetReplay:
    """Return buffers for `dataset`. Online, it takes rows in addition to `buffer_size`."""
    if config.recurrent or q_function.stacks_frames:
        dataset.check_is_sequential()

    def make_partition(rows: np.ndarray, config: Config) -> Partition:
        row_indices = deal_rows(rows, config.num_envs)
        capacity = row_indices.size + (0 if config.offline else config.buffer_size)
        # The buffers reserve space for one truncation in each `time_limit` steps.
        truncation_count = int(dataset.transitions.truncated[row_indices].sum())
        time_limit = min(q_function.spec.time_limit, row_indices.size // max(truncation_count, 1))
        replay = make_replay_buffer(config, q_function, capacity, time_limit)
        return Partition(row_indices, replay, _make_sampler(config, replay, time_limit))

    training_rows, held_out_rows = dataset.split_rows(config.held_out if config.offline else 0)
    held_out = None
    if held_out_rows.size:
        held_out = make_partition(held_out_rows, config.replace(prioritized=False))
    training = make_partition(training_rows, config)
    frame_count = config.frame_stack if q_function.stacks_frames else 1
    return DatasetReplay(dataset, _get_stored_shapes(q_function), frame_count, training, held_out)


def _make_sampler(config: Config, replay: UniformReplay, time_limit: int) -> Sampler:
    if config.pqn or not config.recurrent:
        return replay
    return SequenceSampler(replay, config.sequence_length, config.burn_in, time_limit)


def _make_env(config: Config, source: Any, params: EnvParams, merges_frames: bool) -> Env:
    return make_env(
        source,
        to_plain(params),
        merges_frames,
        config.log_info,
        config.drop_obs,
        config.frame_stack,
        config.terminal_on_life_loss,
    )


def _make_head(config: Config) -> Head:
    if config.head == "scalar":
        return ScalarHead(optax.huber_loss if config.huber else jnp.square)
    if config.head == "quantile":
        return QuantileHead((config.atoms,))
    if config.head == "iqn":
        return ImplicitQuantileHead((config.atoms,))
    if config.v_min is None or config.v_max is None:
        raise InputError(
            "`head` c51 needs `v_min` and `v_max`, the minimum and maximum discounted return, "
            "because this environment's rewards are not known"
        )
    return CategoricalHead((config.atoms,), config.v_min, config.v_max)


def _check_settings_for_custom_network(config: Config) -> None:
    for name in BUILT_IN_LAYER_SETTINGS:
        if getattr(config, name):
            raise InputError(f"`{name}` needs the built-in network; disable it for a custom one")
    if config.recurrent:
        raise InputError(
            "`recurrent` needs the built-in network, because the GRU goes between its "
            "layers; use `frame_stack`"
        )
    if config.head == "iqn":
        raise InputError("`head` iqn needs the built-in network; use `head` quantile")
    if config.precision != "float32":
        raise InputError(
            f"`precision` {config.precision} needs the built-in network; "
            "set a custom network's precision in its layers"
        )


def _make_exploration(config: Config, spec: EnvSpec) -> Exploration:
    if config.noisy:
        return NoisyWeights()
    return (MaskedEpsilonGreedy if spec.has_masks else EpsilonGreedy)(spec.num_actions)


def _make_loss(
    config: Config, q_function: QFunction, custom_loss: Any
) -> tuple[LossFunction, tuple[str, ...]]:
    """Return the loss, and the names of the extra metrics that it logs."""
    if custom_loss is not None:
        return wrap_custom_loss(
            custom_loss, q_function, config.update_schedule.batch_size, config.noisy
        )
    if config.pqn:
        return regress_on_returns, ()
    switches = config.loss_switches
    loss = pkgutil.resolve_name(switches[-1].metadata["loss"]) if switches else q_learning
    # A built-in loss receives the settings that it names as keyword-only parameters.
    settings = {name: getattr(config, name) for name in inspect.getfullargspec(loss).kwonlyargs}
    return functools.partial(loss, **settings), ()


def _make_optimizer_factory(
    config: Config, q_function: QFunction, custom_optimizer: Any
) -> OptimizerFactory:
    make_adam = functools.partial(optax.adam, eps=config.adam_eps)
    make_base: OptimizerFactory = _make_rmsprop if config.optimizer == "rmsprop" else make_adam
    if custom_optimizer is not None:
        shapes = q_function.param_shapes
        params = {name: shapes[name] for name in shapes.keys() - q_function.frozen_names}
        has_decay = config.lr_decay_steps > 0
        make_base = wrap_custom_optimizer(custom_optimizer, params, config.lr, has_decay)
    if not config.max_grad_norm:
        return make_base
    return lambda lr: optax.chain(optax.clip_by_global_norm(config.max_grad_norm), make_base(lr))


def _make_rmsprop(learning_rate: Any) -> optax.GradientTransformation:
    """Return the RMSProp of Mnih et al. (2015).

    The paper's ε of 0.01 is for a loss summed over 32 transitions. It is rescaled for a mean.
    """
    return optax.rmsprop(learning_rate, decay=0.95, eps=0.01 / 32**2, centered=True)
