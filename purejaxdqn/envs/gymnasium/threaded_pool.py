"""A pool whose instances step concurrently, each in the thread that constructed it."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any, override

import numpy as np

from purejaxdqn.envs.daemon_pool import DaemonPool
from purejaxdqn.envs.gymnasium.callback import Rows
from purejaxdqn.envs.gymnasium.instance import Instance, InstanceConfig
from purejaxdqn.envs.gymnasium.loader import InstanceFactory
from purejaxdqn.envs.gymnasium.pool import NO_ACTION, InstancePool

BUSY_TIMEOUT_SECONDS = 1  # after which `close` treats a running call as hung

RowShapes = list[tuple[tuple[int, ...], np.dtype]]  # the shape and dtype of each output of a row
RowOutputs = tuple[Any, ...]


class ThreadedInstance(Instance):
    """An instance with a thread for all its calls, as an SQLite connection or OpenGL requires.

    The constructor waits for `factory`, so that environments are constructed one at a time.
    """

    def __init__(
        self, factory: InstanceFactory, config: InstanceConfig, is_training: bool = False
    ) -> None:
        self._thread = DaemonPool(1)
        self._stop_thread = weakref.finalize(self, self._thread.close)
        self.last_call: Future[Any] = self._thread.submit(factory.make_instance)
        super().__init__(self.last_call.result(), config, is_training)

    def submit[T](self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Call `function(*arguments)` in this instance's thread, and return the result's future."""
        self.last_call = self._thread.submit(functools.partial(function, *arguments))
        return self.last_call

    @override
    def close(self) -> None:
        """Close the environment, from the calling thread if its own is hung, and end the thread."""
        if self.last_call.done() and self._stop_thread.alive:
            self.submit(super().close).result()
        else:
            super().close()
        self._stop_thread()


class ThreadedPool(InstancePool):
    """Handles the rows of each call concurrently.

    The threads write to temporary arrays. After an exception, some may still be running when XLA
    frees the callback's buffers.
    """

    @override
    def reset(self, outputs: list[np.ndarray], rows: Rows) -> None:
        self._fill_rows(self.compute_resets, outputs, dict(enumerate(rows)))

    @override
    def step(self, outputs: list[np.ndarray], rows: Rows) -> None:
        active_rows = {index: row for index, row in enumerate(rows) if row[1] != NO_ACTION}
        self._fill_rows(self.compute_steps, outputs, active_rows)

    def compute_resets(self, rows: Rows, shapes: RowShapes) -> list[RowOutputs]:
        """Return the outputs of `reset` for each of `rows`, in the given `shapes`."""
        outputs = _allocate_outputs(len(rows), shapes)
        super().reset(outputs, rows)
        return list(zip(*outputs, strict=True))

    def compute_steps(self, rows: Rows, shapes: RowShapes) -> list[RowOutputs]:
        """Return the outputs of `step` for each of `rows`, which are active, in `shapes`."""
        outputs = _allocate_outputs(len(rows), shapes)
        self._clone_shared_instances(rows)
        instances = [self.live[row[0]] for row in rows]
        self._map(lambda index, _: self._step_row(outputs, index, *rows[index]), instances)
        return list(zip(*outputs, strict=True))

    def set_shard(self, shard_index: int, shard_count: int) -> None:
        """Make every later handle congruent to `shard_index`, modulo `shard_count`."""
        self._handles = itertools.count(shard_index, shard_count)

    @override
    def close(self) -> None:
        instances: list[Any] = list(self.live.values())
        wait([instance.last_call for instance in instances], BUSY_TIMEOUT_SECONDS)
        super().close()

    @override
    def _make_instance(self, is_training: bool) -> Instance:
        return ThreadedInstance(self.factory, self.config, is_training)

    @override
    def _map[T](self, function: Callable[[int, Any], T], instances: Iterable[Any]) -> list[T]:
        instances = list(instances)  # construct all of them before any other call runs
        futures = [x.submit(function, index, x) for index, x in enumerate(instances)]
        return [future.result() for future in futures]

    def _fill_rows(
        self,
        compute_outputs: Callable[[Rows, RowShapes], list[RowOutputs]],
        outputs: list[np.ndarray],
        rows_by_index: dict[int, list[int]],
    ) -> None:
        shapes = [(output.shape[1:], output.dtype) for output in outputs]
        with self._record_errors("in a concurrent call"):
            results = compute_outputs(list(rows_by_index.values()), shapes)
        for index, values in zip(rows_by_index, results, strict=True):
            for output, value in zip(outputs, values, strict=True):
                output[index] = value


def _allocate_outputs(row_count: int, shapes: RowShapes) -> list[np.ndarray]:
    return [np.zeros((row_count, *shape), dtype) for shape, dtype in shapes]
