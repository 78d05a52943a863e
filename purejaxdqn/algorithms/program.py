"""`Program`: the interface through which other packages train an algorithm."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from purejaxdqn.algorithms.backends import apply_backend
from purejaxdqn.algorithms.base import Algorithm
from purejaxdqn.algorithms.blocks import Blocks, estimate_round_input_bytes, make_blocks
from purejaxdqn.algorithms.custom.components import NO_CUSTOM_COMPONENTS, CustomComponents
from purejaxdqn.algorithms.dataset_replay import ReplayData
from purejaxdqn.algorithms.diagnostics import check_env_values
from purejaxdqn.algorithms.factory import make_algorithm
from purejaxdqn.algorithms.fingerprints import Fingerprints, compute_fingerprints
from purejaxdqn.algorithms.metrics import Metrics
from purejaxdqn.algorithms.state import State, count_bytes, count_elements, get_stored_name
from purejaxdqn.config.hyper import Hyper
from purejaxdqn.config.settings import Config
from purejaxdqn.envs.evaluation_env import combine_resources
from purejaxdqn.errors import InputError
from purejaxdqn.networks.param_checks import find_shape_mismatch
from purejaxdqn.networks.q_network import Params

ARRAY_OVERHEAD_BYTES = 1_000  # that JAX and Python spend on each array


class Trained(NamedTuple):
    """The result of training one agent. Under `vmap`, every field has a leading axis of seeds."""

    eval_return: Any  # the mean evaluation return at the end; NaN if the agent diverged
    diverged: Any
    params: Params
    metrics: Metrics  # with a last axis of logging intervals
    env_steps: Any
    updates: Any
    target_syncs: Any
    best_params: Params  # those with the highest evaluation
    best_step: Any  # 0 if no evaluation gave a score
    initial_return: Any  # the evaluation return at step 0; NaN from `make_train`, which skips it


class MemoryEstimate(NamedTuple):
    """The bytes that one seed needs."""

    state: int
    frames: int  # the part of `state` that is Atari's frames
    scratch: int  # temporary arrays of steps, updates and evaluations
    shared: int = 0  # a dataset's buffers, of which all seeds have one copy


class Program:
    """An `Algorithm`, with every operation that a caller needs on its opaque state.

    Attributes:
        config: the settings, with the names of the custom components.
        custom: the objects that replace built-in components.
        env: the spec and the lifecycle of the environment, or of both if evaluation has its own.
        extra_metric_names: the keys of `Metrics.extras`.
        dataset: the logged transitions, or None. With them, `init`, `advance` and `measure` need
            `bind_data`.
    """

    def __init__(self, algorithm: Algorithm, config: Config, custom: CustomComponents) -> None:
        self._algorithm, self._agent = algorithm, algorithm.agent
        self.config, self.custom = config, custom
        self.env = combine_resources(self._agent.env, self._agent.eval_env)
        self.extra_metric_names = algorithm.list_extra_metric_names()
        self._dataset_replay = algorithm.get_dataset_replay()
        self.dataset = self._dataset_replay.dataset if self._dataset_replay else None

    def load_data(self) -> ReplayData | None:
        """Return new device arrays with `dataset`, for `bind_data`, or None without a dataset."""
        return self._dataset_replay.fill_buffers() if self._dataset_replay else None

    def bind_data(self, data: ReplayData | None) -> Program:
        """Return this program with `data`, a result of `load_data` that may be traced."""
        if data is None:
            return self
        return Program(self._algorithm.bind_data(data), self.config, self.custom)

    # Pure functions of one seed's state.

    def init(self, key: Array, params: Params | None = None) -> State:
        """Return the state at step 0. See `Algorithm.init`."""
        return self._algorithm.init(key, params)

    def advance(self, round_count: int, hyper: Hyper, state: State, stop_step: Array) -> State:
        """Return `state` after `round_count` rounds with `hyper`, but not past `stop_step`.

        See `Algorithm.advance`. `make_blocks` chooses `round_count`.
        """
        return self._algorithm.advance(round_count, hyper, state, stop_step)

    def measure(self, hyper: Hyper, state: State, should_evaluate: Array) -> tuple[State, Metrics]:
        """End a logging interval, and return the next state and the interval's metrics.

        The arguments are as for `measure_interval`. `state` needs no replay buffer.
        """
        return self._algorithm.measure(hyper, state, should_evaluate)

    def release(self, state: State) -> None:
        """Free the host's resources for a final `state`, from compiled code."""
        self.env.lifecycle.release(state.actors.episode)

    def vmap_seeds(self, function: Callable[..., Any], seed_count: int) -> Callable[..., Any]:
        """Return `function(hyper, state, argument)` vectorised over seeds that are at one step.

        `hyper`, `state` and the result gain a leading axis of `seed_count`. `argument` is shared.
        """

        def call_single(hyper: Hyper, state: State, argument: Array) -> Any:
            # A vmap of size 1 would compile to batched matmuls, which are slower.
            result = function(*jax.tree.map(lambda x: x[0], (hyper, state)), argument)
            return jax.tree.map(lambda x: x[None], result)

        def call_batched(hyper: Hyper, state: State, argument: Array) -> Any:
            # With batched counters, every loop would run under a per-seed mask.
            step, update_count = state.step[0], state.update_count[0]

            def call_seed(hyper: Hyper, state: State) -> Any:
                state = state._replace(step=step, update_count=update_count)
                return function(hyper, state, argument)

            return jax.vmap(call_seed)(hyper, state)

        return call_single if seed_count == 1 else call_batched

    # Accessors, for a state with or without a leading axis of seeds.

    def get_step(self, state: State) -> Any:
        """Return the number of environment steps that `state` has taken."""
        return state.step

    def get_result(self, hyper: Hyper, state: State, metrics: Metrics) -> Trained:
        """Return the result of training.

        Args:
            hyper: the traced settings that it was trained with.
            state: the final state.
            metrics: the results of `measure`, with a last axis of intervals.
        """
        return Trained(
            eval_return=metrics.eval_return[..., -1],
            diverged=state.diverged,
            params=state.learner.online,
            metrics=metrics,
            env_steps=state.step,
            updates=state.update_count,
            target_syncs=self._algorithm.count_target_syncs(hyper, state.step),
            best_params=state.best.params,
            best_step=state.best.step,
            initial_return=state.initial_return,
        )

    def replace_replay(self, state: State, source: State | None) -> State:
        """Return `state` with the replay buffer of `source`, or with none if that is None."""
        return state._replace(replay=None if source is None else source.replay)

    def replace_params(self, state: State, params: Params) -> State:
        """Return an initial `state` on the host, with `params` in both of its networks."""
        # The target is a copy, because `advance` donates each array.
        target = None if state.learner.target is None else jax.tree.map(np.array, params)
        return state._replace(learner=state.learner._replace(online=params, target=target))

    def toggle_evaluation_stream(self, state: State) -> State:
        """Return `state` with independent evaluation episodes. A second call restores them."""
        return state._replace(streams=state.streams._replace(evaluation=~state.streams.evaluation))

    def check_state(self, state: State) -> None:
        """Raise `InputError` unless one seed's `state` has the shapes that `init` returns."""
        if mismatch := find_shape_mismatch(state, self._state_shapes):
            raise InputError(
                f"state.{mismatch.name} must have shape {mismatch.expected} for these settings, "
                f"not {mismatch.actual}; pass one seed's state from a trainer with the same "
                "sizes, or use vmap"
            )

    def check_interval(
        self, state: State, measured_state: State, metrics: Metrics, is_evaluated: bool
    ) -> None:
        """Raise the `InputError` or `EnvError` that compiled code cannot raise.

        The arguments are as for `diagnostics.check_env_values`.
        """
        check_env_values(self._agent, state, measured_state, metrics, is_evaluated)

    # Checkpoints. These run on the host, on states with a leading axis of seeds.

    def to_checkpoint(self, state: State) -> State:
        """Return `state` without references to this process, such as live environments."""
        episodes = self.env.lifecycle.to_checkpoint(state.actors.episode, self._max_steps_per_env)
        return _replace_episodes(state, episodes)

    def from_checkpoint(self, state: State) -> State:
        """Return the live state of `state`, a result of `to_checkpoint`.

        An episode that cannot be reproduced is truncated and reset.
        """
        episodes, was_reset = self.env.lifecycle.from_checkpoint(state.actors.episode)
        if was_reset.any():
            state = self._algorithm.truncate_episodes(state, was_reset)
        return _replace_episodes(state, episodes)

    @property
    def checkpoint_shapes(self) -> State:
        """The shapes and dtypes of a result of `to_checkpoint`, for one seed."""
        state = self._state_shapes
        get_shapes = self.env.lifecycle.get_checkpoint_shapes
        return _replace_episodes(state, get_shapes(state.actors.episode, self._max_steps_per_env))

    def flatten_checkpoint(self, state: State) -> dict[str, Any]:
        """Return the leaves of `state`, a result of `to_checkpoint`, by their stored names."""
        return {get_stored_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}

    def unflatten_checkpoint(self, get_array: Callable[[str, Any], Any]) -> State:
        """Return a state for `from_checkpoint`, with each leaf from `get_array(name, shape)`.

        `name` is the leaf's stored name, and `shape` its `ShapeDtypeStruct` for one seed.
        """
        return jax.tree.map_with_path(
            lambda path, shape: get_array(get_stored_name(path), shape), self.checkpoint_shapes
        )

    def compute_fingerprints(self, learning_rate: float | None = None) -> Fingerprints:
        """Return the custom components' fingerprints. `learning_rate` defaults to `config.lr`."""
        lr = learning_rate or self.config.lr
        return compute_fingerprints(self._agent, self.custom, lr, self.dataset)

    # Sizes, which need no allocation or compilation.

    @property
    def param_shapes(self) -> Params:
        """The shapes and dtypes of one seed's parameters."""
        return self._state_shapes.params

    @property
    def param_count(self) -> int:
        """The number of elements in one seed's parameters."""
        return count_elements(self.param_shapes)

    @property
    def columns_per_example(self) -> int:
        """How many columns of an update's matmuls each transition takes."""
        return self._agent.q_function.head.columns_per_example

    def make_blocks(self, log_steps: np.ndarray | None = None) -> Blocks:
        """Return the `round_count` for `advance`, with `log_steps` as for `blocks.make_blocks`."""
        return make_blocks(self._agent, self._state_shapes, log_steps)

    def estimate_memory(self) -> MemoryEstimate:
        """Return the memory that one seed needs."""
        agent, shapes, schedule = self._agent, self._state_shapes, self._agent.schedule
        acting_batch = 2 * (schedule.num_envs + agent.eval_episode_count)
        forward_batch = self._algorithm.max_forward_batch + acting_batch
        input_size = count_elements(agent.q_function.spec.get_input_shapes(1))
        # Each environment acts with a copy of one member's parameters.
        member_count = agent.q_function.member_count
        acting_param_count = (
            (member_count > 1) * schedule.num_envs * self.param_count // member_count
        )
        float_count = (
            forward_batch * agent.q_function.count_activations(self.param_shapes)
            + schedule.batch_size * agent.q_function.count_loss_floats()
            + agent.sampler.count_sample_floats(jax.eval_shape(agent.replay.init))
            + acting_param_count
            + 4 * input_size * schedule.max_steps_per_env * schedule.num_envs  # new transitions
        )
        # Sampling the precomputed inputs takes about three times their size.
        input_bytes = 3 * estimate_round_input_bytes(agent, shapes) * self.make_blocks().round_count
        return MemoryEstimate(
            state=_count_allocated_bytes(self.checkpoint_shapes),
            frames=count_bytes(shapes.replay.frames),
            scratch=4 * float_count + input_bytes + _count_allocated_bytes(shapes.learner),
            shared=count_bytes(self._dataset_replay and self._dataset_replay.shapes),
        )

    @functools.cached_property
    def _state_shapes(self) -> State:
        return jax.eval_shape(self.init, jax.random.key(0))

    @property
    def _max_steps_per_env(self) -> int:
        return math.ceil(self.config.total_steps / self.config.num_envs)


def make_program(
    config: Config,
    custom: CustomComponents = NO_CUSTOM_COMPONENTS,
    *,
    merges_frames: bool = True,
    checks_env: bool = True,
    selects_backend: bool = True,
) -> Program:
    """Build the program that `config` and `custom` describe.

    Args:
        config: the settings.
        custom: the objects that replace built-in components.
        merges_frames: as for `factory.make_configured_env`.
        checks_env: whether to run the environment's checks for a new run.
        selects_backend: whether to apply `config.backend`. If not, the backend is XLA.

    Raises:
        InputError: if a component is invalid, or does not combine with a setting.
        EnvError: if the environment raises during its checks.
    """
    config = custom.record_names(config)
    algorithm = make_algorithm(config, custom, merges_frames)
    if checks_env:
        combine_resources(
            algorithm.agent.env, algorithm.agent.eval_env
        ).lifecycle.check_for_training()
    if selects_backend:
        algorithm = apply_backend(algorithm, config)
    return Program(algorithm, config, custom)


def _replace_episodes(state: State, episodes: Any) -> State:
    return state._replace(actors=state.actors._replace(episode=episodes))


def _count_allocated_bytes(shapes: Any) -> int:
    return count_bytes(shapes) + ARRAY_OVERHEAD_BYTES * len(jax.tree.leaves(shapes))
