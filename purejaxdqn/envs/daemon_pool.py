"""A pool of daemon threads, for jobs that may never return.

The interpreter joins the threads of a `ThreadPoolExecutor` at exit, so a hung job would block it.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self


class DaemonPool:
    """Runs jobs in `thread_count` threads, in the order of submission. A context manager."""

    def __init__(self, thread_count: int) -> None:
        self._jobs: queue.Queue[tuple[Future[Any], Callable[[], Any]]] = queue.Queue()
        for _ in range(thread_count):
            threading.Thread(target=self._run_jobs, daemon=True).start()

    def submit[T](self, function: Callable[[], T]) -> Future[T]:
        """Queue a call of `function`, and return the future of its result."""
        future = Future[T]()
        self._jobs.put((future, function))
        return future

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop the queued jobs. Each thread exits when its current job returns."""
        self._jobs.shutdown(immediate=True)

    def _run_jobs(self) -> None:
        while True:
            try:
                future, function = self._jobs.get()
            except queue.ShutDown:
                return
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)
            del future, function  # otherwise an idle thread would keep a run's arrays alive
