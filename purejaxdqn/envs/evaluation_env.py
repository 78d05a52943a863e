"""An environment for evaluation that differs from the one for training."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, override

import jax
import numpy as np
from jax.experimental import io_callback

from purejaxdqn.envs.base import Env, EnvSpec, Episode, Lifecycle
from purejaxdqn.envs.lifecycle import WorkerLauncher
from purejaxdqn.envs.observations import LeafSpec, format_path
from purejaxdqn.envs.validation import has_same_shapes
from purejaxdqn.errors import InputError


class EnvResources(NamedTuple):
    """What the runtime needs of a program's one or two environments."""

    spec: EnvSpec  # the training environment's, with the host flags of both
    lifecycle: Lifecycle


def combine_resources(env: Env, eval_env: Env) -> EnvResources:
    """Return the resources of training on `env` and evaluating on `eval_env`, which may be it."""
    if eval_env is env:
        return EnvResources(env.spec, env.lifecycle)
    spec = dataclasses.replace(
        env.spec,
        is_on_host=env.spec.is_on_host or eval_env.spec.is_on_host,
        steps_in_python=env.spec.steps_in_python or eval_env.spec.steps_in_python,
    )
    return EnvResources(spec, _PairedLifecycle(env.lifecycle, eval_env.lifecycle))


def check_same_spaces(spec: EnvSpec, eval_spec: EnvSpec) -> None:
    """Raise `InputError` unless a network for `spec` can act in an environment with `eval_spec`."""
    for name, describe in (
        ("observations", _describe_observations),
        ("actions", _describe_actions),
    ):
        if describe(spec) != describe(eval_spec):
            raise InputError(
                f"the evaluation environment must have the {name} of the training environment, "
                f"{describe(spec)}, but it has {describe(eval_spec)}"
            )


def has_compatible_episodes(env: Env, eval_env: Env) -> bool:
    """Return whether `eval_env.reset_for_evaluation` accepts a training episode of `env`."""
    if eval_env is env:
        return True
    if env.spec.is_on_host or eval_env.spec.is_on_host:
        return env.spec.is_on_host and eval_env.spec.is_on_host
    key = jax.random.key(0)
    return has_same_shapes(jax.eval_shape(env.reset, key), jax.eval_shape(eval_env.reset, key))


def _describe_observations(spec: EnvSpec) -> str:
    return ", ".join(
        f"{format_path(path)}: {_describe_leaf(leaf)}" if path else _describe_leaf(leaf)
        for path, leaf in spec.observations.by_path.items()
    )


def _describe_leaf(leaf: LeafSpec) -> str:
    """Describe everything that determines how a network reads `leaf`."""
    if leaf.counts is not None:
        starts = np.broadcast_to(leaf.start, leaf.shape)
        return f"{leaf.counts.tolist()} categories from {starts.tolist()}"
    kind = "uint8 values" if leaf.storage_dtype == np.uint8 else "numbers"
    return f"{kind} of shape {leaf.shape}{', channels first' if leaf.channels_first else ''}"


def _describe_actions(spec: EnvSpec) -> str:
    starts = np.broadcast_to(spec.actions.start, spec.actions.counts.shape)
    return f"{spec.actions.counts.tolist()} actions from {starts.tolist()}"


class _PairedLifecycle(Lifecycle):
    """Checks, cancels and closes both environments. Only training has episodes in a checkpoint."""

    def __init__(self, training: Lifecycle, evaluation: Lifecycle) -> None:
        super().__init__()
        self._training, self._evaluation = training, evaluation
        self.source, self.eval_source = training.source, evaluation.source
        self.classes = training.classes + evaluation.classes
        self.modules = training.modules + evaluation.modules
        self.trial_sums = training.trial_sums + evaluation.trial_sums
        self.warnings = training.warnings

    @property
    @override
    def worker_count(self) -> int:
        return max(self._training.worker_count, self._evaluation.worker_count)

    @override
    def check_for_training(self) -> None:
        self._training.check_for_training()
        self._evaluation.check_for_training()

    @override
    def enable_concurrency(self, num_envs: int) -> None:
        self._training.enable_concurrency(num_envs)
        self._evaluation.enable_concurrency(num_envs)

    @override
    @contextlib.contextmanager
    def start_workers(self, launch_workers: WorkerLauncher, max_count: int) -> Iterator[None]:
        with (
            self._training.start_workers(launch_workers, max_count),
            self._evaluation.start_workers(launch_workers, max_count),
        ):
            yield

    @override
    def to_checkpoint(self, episodes: Episode, max_steps: int) -> Episode:
        return self._training.to_checkpoint(episodes, max_steps)

    @override
    def from_checkpoint(self, episodes: Episode) -> tuple[Episode, np.ndarray]:
        return self._training.from_checkpoint(episodes)

    @override
    def get_checkpoint_shapes(self, episodes: Episode, max_steps: int) -> Episode:
        return self._training.get_checkpoint_shapes(episodes, max_steps)

    @override
    @contextlib.contextmanager
    def reraise_env_errors(self) -> Iterator[None]:
        with self._training.reraise_env_errors(), self._evaluation.reraise_env_errors():
            yield

    @override
    def cancel_evaluations(self) -> None:
        self._evaluation.cancel_evaluations()

    @override
    def release(self, episodes: Episode) -> None:
        self._training.release(episodes)
        if self._evaluation.source is not None:  # it has instances on the host
            # The argument orders the call after training, and so after the last evaluation.
            io_callback(lambda _: self._evaluation.close_if_idle(), None, episodes.length)

    @override
    def close(self) -> None:
        with contextlib.closing(self._evaluation):
            self._training.close()
