"""The `Lifecycle` of an environment whose instances are Python objects.

An instance is never serialised. A checkpoint stores its last seed and its actions since then, and
resuming replays them.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple, override

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.experimental import io_callback

from purejaxdqn.envs.episodes import Episode
from purejaxdqn.envs.gymnasium.concurrency import MIN_WAIT_SECONDS, Concurrency, plan_concurrency
from purejaxdqn.envs.gymnasium.pool import (
    NO_ACTION,
    NO_OWNER,
    TRAINING,
    InstancePool,
    RecordedEpisode,
)
from purejaxdqn.envs.gymnasium.sharded_pool import ShardedPool
from purejaxdqn.envs.gymnasium.state import HostState, OutputLayout, derive_seed
from purejaxdqn.envs.gymnasium.training_checks import check_for_training
from purejaxdqn.envs.lifecycle import ActionSelector, Lifecycle, WorkerLauncher

MAX_PARALLEL_EPISODES = 32  # of an evaluation; each needs an instance
# For a slow environment. Episodes differ in length, so `num_envs` of them would often be idle.
EVALUATION_INSTANCES_PER_ENV = 3
REPLAY_FAILED_WARNING = (
    "The environment did not repeat its episode from the same seed and actions, so training "
    "resumes with a new episode. The result will differ from an uninterrupted run's."
)


class Recording(NamedTuple):
    """The `env_state` in a checkpoint, which stores these field names."""

    seed: Any  # of the last seeded reset
    actions: Any  # the indices of the actions since that reset, padded with `NO_ACTION`


class EnvTraits(NamedTuple):
    """What the first instances and steps of an environment have shown.

    Attributes:
        step_seconds: as in `EnvSpec`.
        max_parallel_episodes: as in `EnvSpec`. With 1, an evaluation's episodes run in sequence on
            one instance, as training's do. More is valid only if the seed determines an episode.
        trial_sums: as in `Lifecycle`.
        classes: as in `Lifecycle`.
        modules: as in `Lifecycle`.
        notices: to log before training or scoring.
    """

    step_seconds: float
    max_parallel_episodes: int
    trial_sums: tuple[float, ...] = ()
    classes: tuple[type, ...] = ()
    modules: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()


class HostLifecycle(Lifecycle):
    """Manages the instances of `pool`, whose callbacks return arrays in `layout`.

    Attributes:
        pool: the instances. `enable_concurrency` may replace it.
    """

    def __init__(self, pool: InstancePool, layout: OutputLayout, traits: EnvTraits) -> None:
        super().__init__()
        self.pool, self._layout, self._traits = pool, layout, traits
        self.warnings = pool.warnings
        self.source = pool.factory.source
        self.trial_sums = traits.trial_sums
        self.classes, self.modules = traits.classes, traits.modules
        self._num_envs = 1
        self._concurrency = Concurrency()

    @property
    @override
    def concurrent_episode_count(self) -> int:
        if self._traits.max_parallel_episodes > 1 or not self._concurrency.overlaps_episodes:
            return 1
        return min(EVALUATION_INSTANCES_PER_ENV * self._num_envs, MAX_PARALLEL_EPISODES)

    @property
    @override
    def worker_count(self) -> int:
        return self.pool.shard_count - 1 if isinstance(self.pool, ShardedPool) else 0

    @override
    def check_for_training(self) -> None:
        check_for_training(self.pool.factory, self.pool.config)
        for notice in self._traits.notices:
            self.warn(notice)

    @override
    def enable_concurrency(self, num_envs: int) -> None:
        if num_envs == self._num_envs or self._traits.step_seconds < MIN_WAIT_SECONDS:
            return
        factory, config, self._num_envs = self.pool.factory, self.pool.config, num_envs
        self._concurrency = plan_concurrency(factory, config, self.modules, self.warn)
        if self._concurrency.uses_threads:
            self.pool = ShardedPool(factory, config)
            self.pool.warnings = self.warnings

    @override
    @contextlib.contextmanager
    def start_workers(self, launch_workers: WorkerLauncher, max_count: int) -> Iterator[None]:
        pool, count = self.pool, min(max_count, self._num_envs - 1)
        if not (count and self._concurrency.uses_processes and isinstance(pool, ShardedPool)):
            yield
            return
        with launch_workers(pool.make_shard_builder(self.trial_sums), count) as workers:
            yield
        pool.attach_workers(workers)

    @override
    def get_checkpoint_shapes(self, episodes: Episode, max_steps: int) -> Episode:
        config, batch_shape = self.pool.config, episodes.length.shape
        max_actions = min(max_steps, config.min_steps_per_seed + config.time_limit)
        recording = Recording(
            seed=ShapeDtypeStruct(batch_shape, np.int32),
            actions=ShapeDtypeStruct((*batch_shape, max_actions), np.int32),
        )
        return episodes._replace(env_state=recording)

    @override
    def to_checkpoint(self, episodes: Episode, max_steps: int) -> Episode:
        shapes = self.get_checkpoint_shapes(episodes, max_steps).env_state
        seeds = np.zeros(shapes.seed.shape, np.int32)
        actions = np.full(shapes.actions.shape, NO_ACTION, np.int32)
        for index, handle in np.ndenumerate(np.asarray(episodes.env_state.handle)):
            seeds[index], history = self.pool.get_history(int(handle))
            actions[index][: len(history)] = history
        return episodes._replace(env_state=Recording(seeds, actions))

    @override
    def from_checkpoint(self, episodes: Episode) -> tuple[Episode, np.ndarray]:
        episodes = jax.tree.map(np.array, episodes)  # writable copies
        seeds, actions = episodes.env_state
        arrays = jax.tree.leaves((episodes.obs, episodes.mask))
        handles, was_reset = np.zeros(seeds.shape, np.int32), np.zeros(seeds.shape, bool)
        recorded_episodes = [
            RecordedEpisode(
                seed=int(seed),
                actions=actions[index][actions[index] != NO_ACTION].tolist(),
                arrays=[array[index] for array in arrays],
                total_reward=episodes.total_reward[index],
            )
            for index, seed in np.ndenumerate(seeds)
        ]
        restored_handles = self.pool.restore(recorded_episodes)
        for (index, seed), handle in zip(np.ndenumerate(seeds), restored_handles, strict=True):
            if handle is not None:
                handles[index] = handle
                continue
            self.warn(REPLAY_FAILED_WARNING)
            was_reset[index] = True
            episodes.length[index] = episodes.total_reward[index] = 0
            new_seed = (int(seed) + 2**30) % 2**31
            row_views = [array[(*index, None)] for array in (handles, *arrays)]
            self.pool.reset(row_views, [[new_seed, TRAINING]])
        mask = None if episodes.mask is None else episodes.mask.copy()
        return episodes._replace(env_state=HostState(handles, mask)), was_reset

    @override
    def reraise_env_errors(self) -> contextlib.AbstractContextManager[None]:
        return self.pool.reraise_env_errors()

    @override
    def play_episodes(self, select_actions: ActionSelector, reset_keys: Array) -> np.ndarray:
        seeds = jax.vmap(derive_seed)(reset_keys).tolist()
        return np.array([self._play_episode(select_actions, seed) for seed in seeds])

    @override
    def cancel_evaluations(self) -> None:
        self.pool.stop()

    @override
    def release(self, episodes: Episode) -> None:
        def release_instances(handles: np.ndarray) -> None:
            for handle in np.ravel(handles).tolist():
                self.pool.release(handle)

        io_callback(release_instances, None, episodes.env_state.handle)

    @override
    def close_if_idle(self) -> None:
        if not self.pool.live:
            self.close()

    @override
    def close(self) -> None:
        self.pool.close()

    def _play_episode(self, select_actions: ActionSelector, seed: int) -> np.float32:
        # The output buffers of `InstancePool.step`, for one row.
        shapes = self._layout.step_shapes
        status, reward, *pairs = (np.zeros((1, *shape.shape), shape.dtype) for shape in shapes)
        # Views of those buffers, which each step updates.
        handle, done_flags = status[:, 0], status[0, 1:]
        arrays = [pair[:, 0] for pair in pairs]

        self.pool.reset([handle, *arrays], [[seed, NO_OWNER]])
        total_reward = np.float32(0)
        while not done_flags.any():
            action = int(select_actions(*self._layout.unflatten(arrays))[0])
            self.pool.step([status, reward, *pairs], [[int(handle[0]), action, 0]])
            total_reward += reward.flat[0]
        return total_reward
