"""A pool whose instances are divided among this process and worker processes.

Each process holds one shard, which is a `ThreadedPool`. Shard 0 is the local one, and the shard of
an instance is its handle modulo the number of shards.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, override

from purejaxdqn.envs.gymnasium.callback import Rows
from purejaxdqn.envs.gymnasium.instance import Instance, InstanceConfig
from purejaxdqn.envs.gymnasium.loader import InstanceFactory
from purejaxdqn.envs.gymnasium.pool import TRAINING, RecordedEpisode
from purejaxdqn.envs.gymnasium.threaded_pool import RowOutputs, RowShapes, ThreadedPool
from purejaxdqn.envs.gymnasium.trials import sum_trial
from purejaxdqn.envs.lifecycle import Worker
from purejaxdqn.errors import InputError


class ShardedPool(ThreadedPool):
    """Sends each worker its rows of a call in one message, and handles the rest meanwhile."""

    def __init__(self, factory: InstanceFactory, config: InstanceConfig) -> None:
        super().__init__(factory, config)
        self._workers: list[Worker] = []
        # The result of `get_history` for each remote training instance. It is kept here, so that a
        # checkpoint needs no reply from a worker that has hung or died.
        self._histories: dict[int, tuple[int, list[int]]] = {}

    @property
    def shard_count(self) -> int:
        """The number of processes that hold instances, including this one."""
        return 1 + len(self._workers)

    def make_shard_builder(self, trial_sums: tuple[float, ...]) -> Callable[[], ThreadedPool]:
        """Return a function that builds a worker's shard, which must reproduce any `trial_sums`."""
        return functools.partial(_build_shard, self.factory, self.config, trial_sums)

    def attach_workers(self, workers: list[Worker]) -> None:
        """Use `workers`, which hold results of `make_shard_builder`, until `close`."""
        self._workers = workers
        self.set_shard(0, self.shard_count)
        for shard_index, worker in enumerate(workers, start=1):
            worker.submit("set_shard", shard_index, self.shard_count)

    @override
    def compute_resets(self, rows: Rows, shapes: RowShapes) -> list[RowOutputs]:
        results = self._scatter(super().compute_resets, rows, range(len(rows)), shapes)
        for (seed, owner), (handle, *_) in zip(rows, results, strict=True):
            if owner == TRAINING:
                self._start_history(int(handle), seed, [])
        return results

    @override
    def compute_steps(self, rows: Rows, shapes: RowShapes) -> list[RowOutputs]:
        results = self._scatter(super().compute_steps, rows, [row[0] for row in rows], shapes)
        for (handle, action, next_seed), (status, *_) in zip(rows, results, strict=True):
            if handle in self._histories:
                self._histories[handle][1].append(action)
                if status[1:].any():
                    self._start_history(handle, next_seed, [])
        return results

    @override
    def get_history(self, handle: int) -> tuple[int, list[int]]:
        return self._histories.get(handle) or super().get_history(handle)

    @override
    def restore(self, episodes: list[RecordedEpisode]) -> list[int | None]:
        handles = self._scatter(super().restore, episodes, range(len(episodes)))
        for handle, episode in zip(handles, episodes, strict=True):
            if handle is not None:
                self._start_history(handle, episode.seed, episode.actions)
        return handles

    @override
    def stop(self) -> None:
        super().stop()
        for worker in self._workers:
            worker.stop()

    @override
    def close(self) -> None:
        workers, self._workers, self._histories = self._workers, [], {}
        for worker in workers:
            worker.close()
        super().close()

    def _start_history(self, handle: int, seed: int, actions: list[int]) -> None:
        if handle % self.shard_count:
            self._histories[handle] = seed, list(actions)

    def _scatter[T](
        self,
        method: Callable[..., list[T]],
        items: list[Any],
        keys: Sequence[int],
        *arguments: Any,
    ) -> list[T]:
        """Return the result for each of `items`, from the shard that its entry in `keys` selects.

        `method(items, *arguments)` is the local shard's. A worker calls its own of the same name.
        """
        shard_indices = [key % self.shard_count for key in keys]
        items_by_shard: list[list[Any]] = [[] for _ in range(self.shard_count)]
        for item, shard_index in zip(items, shard_indices, strict=True):
            items_by_shard[shard_index].append(item)
        futures = {
            shard_index: worker.submit(method.__name__, items_by_shard[shard_index], *arguments)
            for shard_index, worker in enumerate(self._workers, start=1)
            if items_by_shard[shard_index]
        }
        results = {0: iter(method(items_by_shard[0], *arguments))}
        results |= {shard_index: iter(future.result()) for shard_index, future in futures.items()}
        return [next(results[shard_index]) for shard_index in shard_indices]


def _build_shard(
    factory: InstanceFactory, config: InstanceConfig, trial_sums: tuple[float, ...]
) -> ThreadedPool:
    with contextlib.closing(Instance(factory.make_instance(), config)) as instance:
        if trial_sums and sum_trial(instance, 0) != trial_sums:
            raise InputError("its trial episodes gave different results there")
    return ThreadedPool(factory, config)
