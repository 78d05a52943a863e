"""`make_trainer` and `make_train`: training as pure functions, for `jit` and `vmap`."""

import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from purejaxdqn.algorithms.custom.components import CustomComponents
from purejaxdqn.algorithms.metrics import Metrics, compute_next_log_step, make_log_schedule
from purejaxdqn.algorithms.program import Program, Trained, make_program
from purejaxdqn.algorithms.state import State
from purejaxdqn.config.hyper import Hyper
from purejaxdqn.config.settings import Config
from purejaxdqn.errors import InputError
from purejaxdqn.networks.param_checks import check_seed_params
from purejaxdqn.networks.q_network import Params
from purejaxdqn.ops.batching import take_first_in_batch


class Trainer:
    """The training loop of one agent, as pure functions that work under `jit` and `vmap`.

    A state is a named tuple. Its `step` is the number of environment steps so far, its `params`
    the online network's parameters, and its `learner` both networks and the optimiser's state.

    Attributes:
        interval_count: the number of calls of `step` that reach `total_steps`.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        program.env.lifecycle.enable_concurrency(program.config.num_envs)
        log_steps = make_log_schedule(program.config).steps
        self._blocks = program.make_blocks(log_steps)
        self.interval_count = len(log_steps)
        # A caller's `jit` would copy a captured array into its executable, but passes a reference
        # as an argument. JAX cannot shard a program that captures one.
        self._data = program.load_data()
        if jax.device_count() == 1:
            with jax.ensure_compile_time_eval():
                self._data = jax.tree.map(jax.new_ref, self._data)

    def init(self, key: Array, params: Params | None = None) -> State:
        """Create the state at step 0.

        Args:
            key: determines all of the agent's randomness.
            params: one seed's initial parameters. By default they are sampled with `key`.

        Returns:
            The state.

        Raises:
            InputError: if `params` does not have the network's structure and shapes.
        """
        if params is not None:
            params = check_seed_params(params, self._program.param_shapes)
        return self._init(key, params, self._data)

    def step(self, state: State, hyper: Hyper | None = None) -> tuple[State, Metrics]:
        """Train for one logging interval, and evaluate if it ends at a multiple of `eval_every`.

        Args:
            state: from `init` or `step`. Under `vmap`, all states must be at the same step; one
                that is not at the first one's step is reported as diverged.
            hyper: replaces the traced settings of the trainer's `Config` in this interval.

        Returns:
            The next state, and the interval's metrics.

        Raises:
            InputError: if `state` does not have the shapes that `init` returns.
        """
        return self._step(state, self._resolve_hyper(hyper), self._data)

    def finish(self, state: State, metrics: Metrics, hyper: Hyper | None = None) -> Trained:
        """End training, and close the instances of a Gymnasium environment.

        Args:
            state: the final state, which can take no more steps.
            metrics: those of every interval, stacked on a last axis.
            hyper: as for `step`.

        Returns:
            The result, as `make_train`'s function returns it.
        """
        self._program.release(state)
        return self._program.get_result(self._resolve_hyper(hyper), state, metrics)

    def _resolve_hyper(self, hyper: Hyper | None) -> Hyper:
        return Hyper.of(self._program.config) if hyper is None else hyper.as_arrays()

    def _bind_data(self, data: Any) -> Program:
        return self._program.bind_data(jax.tree.map(lambda x: x[...], data))

    # These are jitted once for each trainer, so that a plain Python loop does not recompile them.

    @functools.cached_property
    def _init(self) -> Any:
        def init(key: Array, params: Params | None, data: Any) -> State:
            return self._bind_data(data).init(key, params)

        return jax.jit(init, inline=True)

    @functools.cached_property
    def _step(self) -> Any:
        def run_interval(state: State, hyper: Hyper, data: Any) -> tuple[State, Metrics]:
            self._program.check_state(state)
            program, blocks = self._bind_data(data), self._blocks
            # With batched counters, every loop would run under a per-seed mask.
            step, update_count = take_first_in_batch((state.step, state.update_count))
            diverged = state.diverged | jnp.not_equal(state.step, step)
            state = state._replace(step=step, update_count=update_count, diverged=diverged)
            stop_step, should_evaluate = compute_next_log_step(program.config, step)

            def run_block(state: State, _: None) -> tuple[State, None]:
                return program.advance(blocks.round_count, hyper, state, stop_step), None

            state, _ = jax.lax.scan(run_block, state, length=blocks.blocks_per_interval)
            return program.measure(hyper, state, should_evaluate)

        return jax.jit(run_interval, inline=True)


class TrainFunction(Protocol):
    """The result of `make_train`."""

    def __call__(
        self, key: Array, hyper: Hyper | None = None, params: Params | None = None
    ) -> Trained: ...


def make_trainer(config: Config, **components: Any) -> Trainer:
    """Build pure `init` and `step` functions, for a training loop of your own.

    Args:
        config: the settings. `seeds` and `seed` are unused, because `init` takes a key.
        **components: `env`, `eval_env`, `network`, `optimizer`, `loss` or `dataset`, as for
            `make_train`.

    Returns:
        The trainer.

    Raises:
        InputError: if `config` has `init_from`, or a custom component is invalid.
        EnvError: if the environment raises during its checks.
    """
    if config.init_from:
        raise InputError(
            "`init_from` reads a directory, and make_train does no I/O; use run, or pass params="
        )
    if unknown := components.keys() - CustomComponents._fields:
        raise InputError(f"{unknown.pop()} is not a custom component; put a setting in the Config")
    return Trainer(make_program(config, CustomComponents(**components).allow_import(config)))


def make_train(
    config: Config,
    *,
    env: Any = None,
    eval_env: Any = None,
    network: Any = None,
    optimizer: Any = None,
    loss: Any = None,
    dataset: Any = None,
) -> TrainFunction:
    """Build a function that trains one agent, does no I/O, and works under `jit` and `vmap`.

    Args:
        config: the settings. `seeds` and `seed` are unused, because the function takes a key.
        env: a Gymnasium class or a function that makes an environment; a gymnax environment, or
            an (environment, params) pair; or an environment of another JAX suite.
        eval_env: the same, for the evaluations only.
        network: a Linen module, or a function from `nnx.Rngs` to an NNX module. It maps a batch of
            observations to Q-values of shape (batch, actions).
        optimizer: an Optax optimiser, or a function that makes one from a learning rate.
        loss: a function `loss(online, target, batch) -> (losses, metrics)`.
        dataset: a `.npz` file, a dict of arrays, or a Minari dataset or its id. It is read now.

    Returns:
        `train(key, hyper=None, params=None) -> Trained`. A `Hyper` replaces the traced settings of
        `config`, and `params` are one seed's initial parameters.

    Raises:
        InputError: if `config` has `init_from`, or a custom component is invalid.
        EnvError: if the environment raises during its checks.
    """
    trainer = make_trainer(
        config,
        env=env,
        eval_env=eval_env,
        network=network,
        optimizer=optimizer,
        loss=loss,
        dataset=dataset,
    )

    def train(key: Array, hyper: Hyper | None = None, params: Params | None = None) -> Trained:
        state, metrics = jax.lax.scan(
            lambda state, _: trainer.step(state, hyper),
            trainer.init(key, params),
            length=trainer.interval_count,
        )
        return trainer.finish(state, metrics, hyper)

    return train
