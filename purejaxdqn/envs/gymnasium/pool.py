"""The instances of an environment, to which compiled code refers by integer handles."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from purejaxdqn.envs.gymnasium.callback import Rows
from purejaxdqn.envs.gymnasium.errors import InvalidValueError, make_env_error, wrap_env_errors
from purejaxdqn.envs.gymnasium.instance import Instance, InstanceConfig
from purejaxdqn.envs.gymnasium.loader import InstanceFactory
from purejaxdqn.envs.lifecycle import warn_once
from purejaxdqn.envs.registry import TIME_LIMIT
from purejaxdqn.errors import EnvError, InputError

NO_ACTION = -1  # the action of an inactive step
# The owner of an evaluation instance is the handle of its agent's training instance, or NO_OWNER.
NO_OWNER = -1
TRAINING = -2  # as an owner, marks a training instance


class RecordedEpisode(NamedTuple):
    """A training episode from a checkpoint."""

    seed: int  # of the reset from which to replay
    actions: list[int]  # the action indices since that reset
    arrays: list[Any]  # the result of `Instance.get_arrays` after those
    total_reward: float  # of the current episode


class InstancePool:
    """Creates, steps and closes instances. `reset` and `step` are functions for `call_host`.

    An agent reuses its evaluation instances, so they advance through episodes as in training. No
    instance is closed while another is in use, because `close` may shut down a shared library.

    Attributes:
        factory: constructs the environments.
        config: the settings of every instance.
        live: the instances that are in an episode, by handle.
        warnings: the messages that have been logged.
    """

    def __init__(self, factory: InstanceFactory, config: InstanceConfig) -> None:
        self.factory, self.config = factory, config
        self.live: dict[int, Instance] = {}
        self.warnings: set[str] = set()
        self._is_stopped = False
        self._idle: dict[int, list[Instance]] = {}  # evaluation instances for reuse, by owner
        self._owners: dict[int, int] = {}  # of the live evaluation instances, by handle
        self._released: list[Instance] = []  # waiting to be closed
        self._handles = itertools.count()
        self._error: BaseException | None = None  # the last that a callback raised

    def reset(self, outputs: list[np.ndarray], rows: Rows) -> None:
        """Start an episode on a new or idle instance, for each row.

        Args:
            outputs: buffers for the handle, and then for the arrays of `OutputLayout`.
            rows: of (seed, owner).
        """
        handles, *buffers = outputs

        def acquire_instance(row: int) -> Instance:
            owner = rows[row][1]
            instance = self._acquire(owner)
            handles[row] = self._register(instance, owner)
            return instance

        def reset_instance(row: int, instance: Instance) -> None:
            seed = rows[row][0]
            with self._record_errors(f"in reset(seed={seed})"):
                instance.reset(seed)
                instance.write_observation(buffers, row)

        self._map(reset_instance, map(acquire_instance, range(len(rows))))

    def step(self, outputs: list[np.ndarray], rows: Rows) -> None:
        """Step the instance of each row. This is the hot path, where every call is measurable.

        Args:
            outputs: buffers for (handle, terminated, truncated); for the reward, which the values
                of any `info_names` follow at the end of an episode; and then a pair for each array
                of `OutputLayout`: its value after the step, and its value after the reset if the
                step ends a training episode.
            rows: of (handle, action index or `NO_ACTION`, seed for the next episode).
        """
        if len(rows) > 1:
            self._clone_shared_instances(rows)
        for row, (handle, action, seed) in enumerate(rows):
            if action != NO_ACTION:
                self._step_row(outputs, row, handle, action, seed)

    def get_history(self, handle: int) -> tuple[int, list[int]]:
        """Return the last seed of the training instance `handle`, and its actions since then."""
        instance = self.live[handle]
        return instance.seed, instance.action_history

    def restore(self, episodes: list[RecordedEpisode]) -> list[int | None]:
        """Replay each of `episodes` on a new training instance.

        Returns:
            Each instance's handle, or None if its replay does not give the recorded values.

        Raises:
            EnvError: if the environment raises.
        """

        def replay_episode(index: int, instance: Instance) -> int | None:
            seed, actions, arrays, expected_return = episodes[index]
            with wrap_env_errors(f"while the episode from reset(seed={seed}) was replayed"):
                total_reward = instance.replay(seed, actions)
                is_reproduced = (
                    total_reward is not None
                    and np.isclose(total_reward, expected_return, equal_nan=True)
                    and all(
                        np.array_equal(np.asarray(actual, expected.dtype), expected, equal_nan=True)
                        for actual, expected in zip(instance.get_arrays(), arrays, strict=True)
                    )
                )
            if is_reproduced:
                return self._register(instance, TRAINING)
            self._released.append(instance)
            return None

        return self._map(replay_episode, (self._acquire(TRAINING) for _ in episodes))

    def stop(self) -> None:
        """Terminate each evaluation episode at its next step, until `close`."""
        self._is_stopped = True

    def release(self, handle: int) -> None:
        """Release the training instance `handle`. If none is live then, close all instances."""
        if (instance := self.live.pop(handle, None)) is not None:
            self._released.append(instance)
            if not self.live:
                self.close()

    def close(self) -> None:
        """Close every instance. The pool can create new ones afterwards."""
        instances = [*self.live.values(), *itertools.chain(*self._idle.values()), *self._released]
        self.live, self._idle, self._owners, self._released = {}, {}, {}, []
        self._is_stopped = False
        for instance in instances:
            instance.close()

    @contextlib.contextmanager
    def reraise_env_errors(self) -> Iterator[None]:
        """Replace the error that XLA raises for a failed callback by the callback's exception."""
        self._error = None
        try:
            yield
        except jax.errors.JaxRuntimeError, ValueError:
            if self._error is None:
                raise
            raise self._error from None

    def _make_instance(self, is_training: bool) -> Instance:
        return Instance(self.factory.make_instance(), self.config, is_training)

    def _map[T](self, function: Callable[[int, Any], T], instances: Iterable[Instance]) -> list[T]:
        """Return `function(index, instance)` for each of `instances`."""
        return [function(index, instance) for index, instance in enumerate(instances)]

    def _step_row(
        self, outputs: list[np.ndarray], row: int, handle: int, action: int, seed: int
    ) -> None:
        status, rewards, *pairs = outputs
        instance = self.live[handle]
        try:
            rewards[row], terminated, truncated = instance.step(action)
            try:
                instance.write_observation(pairs, (row, 0))
            except InvalidValueError, TypeError, LookupError:
                if not terminated:
                    raise
                for buffer in pairs:  # a terminal observation is unused, and may be invalid
                    buffer[row, 0] = 0
            if (terminated or truncated) and self.config.info_names:
                rewards[row, 1:] = instance.get_info_values()
            if self._is_stopped and not instance.is_training:
                terminated = True
            status[row] = handle, terminated, truncated
            if terminated or truncated:
                self._end_episode(handle, seed, pairs, row)
        except BaseException as error:
            raise self._record_error(error, _describe_step(instance)) from None

    def _end_episode(self, handle: int, seed: int, pairs: list[np.ndarray], row: int) -> None:
        """Reset a training instance, or make an evaluation instance idle."""
        instance, time_limit = self.live[handle], self.config.time_limit
        if self.config.warns_at_limit and instance.episode_length >= time_limit:
            message = (
                "This environment declares no time limit, so episodes are truncated at "
                f"{time_limit:,} steps. Set its parameter {TIME_LIMIT} to change that."
            )
            warn_once(message, self.warnings)
        if instance.is_training:
            instance.reset(seed if instance.needs_seed else None)
            instance.write_observation(pairs, (row, 1))
        else:
            self._idle.setdefault(self._owners.pop(handle), []).append(self.live.pop(handle))

    def _clone_shared_instances(self, rows: Rows) -> None:
        """Replace each repeated handle in the active `rows` by the handle of a clone.

        Under `vmap`, agents with the same key share one unbatched reset, and so one instance.
        """
        used_handles = set()
        for row in rows:
            handle, action = row[0], row[1]
            if action == NO_ACTION:
                continue
            if handle in used_handles:
                original, owner = self.live[handle], self._owners.get(handle, TRAINING)
                row[0] = self._register(self._clone(original, owner), owner)
            else:
                used_handles.add(handle)

    def _clone(self, original: Instance, owner: int) -> Instance:
        clone = self._acquire(owner)
        with self._record_errors(f"after reset(seed={original.seed})"):
            self._map(lambda _, x: x.replay(original.seed, original.action_history), [clone])
        return clone

    def _acquire(self, owner: int) -> Instance:
        """Return an idle instance of `owner`, or else a new one."""
        if idle_instances := self._idle.get(owner):
            return idle_instances.pop()
        with self._record_errors("during its construction"):
            return self._make_instance(owner == TRAINING)

    def _register(self, instance: Instance, owner: int) -> int:
        handle = next(self._handles)
        if owner != TRAINING:
            self._owners[handle] = owner
        self.live[handle] = instance
        return handle

    @contextlib.contextmanager
    def _record_errors(self, when: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            raise self._record_error(error, when) from None

    def _record_error(self, error: BaseException, when: str) -> BaseException:
        """Return `error` as the user should see it, and keep it for `reraise_env_errors`."""
        if not isinstance(error, InputError | EnvError | KeyboardInterrupt):
            error = make_env_error(error, when)
        self._error = error
        return error


def _describe_step(instance: Instance) -> str:
    """Return the time of a failure, such as "after reset(seed=3), at step 70"."""
    reset_call, step = f"reset(seed={instance.seed})", len(instance.action_history)
    when = f"after {reset_call}, at step {step:,}" if step else f"in {reset_call}"
    return when if instance.is_training else f"{when} of an evaluation"
