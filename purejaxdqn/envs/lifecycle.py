"""`Lifecycle`: the operations on an environment's state outside the compiled program."""

import contextlib
import logging
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

import numpy as np
from jax import Array

from purejaxdqn.envs.episodes import Episode
from purejaxdqn.envs.observations import Observation

# From a batch of observations, and of masks or None, to a batch of action indices.
ActionSelector = Callable[[Observation, Any], Any]


class Worker(Protocol):
    """A proxy for an object in another process."""

    def submit(self, method_name: str, *arguments: Any) -> Future[Any]:
        """Call a method of the object, and return the future of its result."""

    def stop(self) -> None:
        """Call the object's `stop`, even during another call, and without waiting."""

    def close(self) -> None:
        """Call the object's `close`, and end the process."""


# Takes a picklable function that builds a worker's object, and a number of workers. After the
# block, the list holds that many ready workers, or none if they could not start.
WorkerLauncher = Callable[[Any, int], contextlib.AbstractContextManager[list[Any]]]


class Lifecycle:
    """The hooks for validation, checkpoints, errors and cleanup.

    This base class is for compiled environments. All of their state is in `Episode`, so its hooks
    do nothing. `gymnasium.lifecycle.HostLifecycle` is for environments that step on the host.

    Attributes:
        warnings: the messages that `warn` has logged.
        source: the spec, class or function from which another process can build the environment.
        eval_source: like `source`, for the evaluations' environment if that is a different one.
        classes: those of the Python environment and its wrappers.
        modules: the names of the modules that define those classes and their `Env` bases.
        trial_sums: sums over a few steps from a fixed seed, which identify the environment's
            behaviour. Empty if those steps are not reproducible.
    """

    def __init__(self) -> None:
        self.warnings: set[str] = set()
        self.source: Any = None
        self.eval_source: Any = None
        self.classes: tuple[type, ...] = ()
        self.modules: tuple[str, ...] = ()
        self.trial_sums: tuple[float, ...] = ()

    @property
    def concurrent_episode_count(self) -> int:
        """How many evaluation episodes may step together, although `max_parallel_episodes` is 1.

        It depends on timing, so the scores must be bitwise independent of it.
        """
        return 1

    @property
    def worker_count(self) -> int:
        """The number of processes from `start_workers` that step instances."""
        return 0

    def check_for_training(self) -> None:
        """Run the checks that training and scoring need, but loading a policy does not.

        Raises:
            InputError: if training or scoring would give a wrong result.
            EnvError: if the environment raises, or returns an invalid value.
        """

    def enable_concurrency(self, num_envs: int) -> None:
        """Step a seed's `num_envs` instances in threads, if they are slow. No result changes.

        Call it before any function that steps the environment is traced for compilation.
        """

    def start_workers(
        self, launch_workers: WorkerLauncher, max_count: int
    ) -> contextlib.AbstractContextManager[None]:
        """Return a context during which up to `max_count` processes start, if they would help.

        They step some of the instances from then on, until `close`. Call it after
        `enable_concurrency`, while there are no episodes.
        """
        return contextlib.nullcontext()

    def begin_step(self, episode: Episode, action: Array, is_active: Array) -> Episode:
        """Start the next step asynchronously if `is_active`, from compiled code.

        The next `Env.step` must be called with the returned episode and the same `action`.
        """
        return episode

    def to_checkpoint(self, episodes: Episode, max_steps: int) -> Episode:
        """Return a batch of `episodes` without references to this process.

        `max_steps` is an upper bound on the steps that each environment takes in the run.
        """
        return episodes

    def from_checkpoint(self, episodes: Episode) -> tuple[Episode, np.ndarray]:
        """Invert `to_checkpoint`.

        Returns:
            The episodes, and a boolean for each: whether it could not be reproduced, and was reset.
        """
        return episodes, np.zeros(episodes.length.shape, bool)

    def get_checkpoint_shapes(self, episodes: Episode, max_steps: int) -> Episode:
        """Return the shapes of `to_checkpoint(episodes, max_steps)`, from those of `episodes`."""
        return episodes

    def reraise_env_errors(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that replaces XLA's callback error by the environment's exception."""
        return contextlib.nullcontext()

    def play_episodes(self, select_actions: ActionSelector, reset_keys: Array) -> np.ndarray:
        """Play evaluation episodes in sequence, with no call to compiled code at each step.

        Args:
            select_actions: the policy, which receives batches of size 1.
            reset_keys: a key for each episode, as for `Env.reset_for_evaluation`.

        Returns:
            The return of each episode.

        Raises:
            NotImplementedError: if the environment is compiled.
        """
        raise NotImplementedError("play_episodes needs an environment with spec.is_on_host")

    def cancel_evaluations(self) -> None:
        """End each evaluation episode at its next step. The caller must discard the scores."""

    def release(self, episodes: Episode) -> None:
        """Free the resources of `episodes`, which take no more steps, from compiled code."""

    def close_if_idle(self) -> None:
        """Call `close`, unless an episode is in progress."""

    def close(self) -> None:
        """Free the resources of all episodes. New episodes can be started afterwards."""

    def warn(self, message: str) -> None:
        """Log `message` as a warning, unless it has been logged for this environment."""
        warn_once(message, self.warnings)


def warn_once(message: str, logged_messages: set[str]) -> None:
    """Log `message` as a warning and add it to `logged_messages`, unless it is already there."""
    if message not in logged_messages:
        logged_messages.add(message)
        logging.getLogger("purejaxdqn").warning(message)
