"""The parent's side of a worker process, which holds a `Trainer` or instances of an environment.

It is a plain subprocess, because `multiprocessing` would run the user's script again.
"""

import contextlib
import functools
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

import cloudpickle
import jax

from purejaxdqn.envs.base import Lifecycle
from purejaxdqn.errors import EnvError
from purejaxdqn.runtime.module_state import StateExporter
from purejaxdqn.runtime.signals import raise_if_interrupted
from purejaxdqn.runtime.worker_protocol import (
    Call,
    ModuleStateReply,
    ModuleStateRequest,
    Reply,
    Start,
    Stop,
    read_messages,
    write_message,
)
from purejaxdqn.storage.files import summarize_error

# The options that affect results, which a worker must copy from its parent.
JAX_OPTIONS = (
    "jax_enable_x64",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_default_matmul_precision",
)
EXIT_TIMEOUT_SECONDS = 2
POLL_SECONDS = 0.02

# A worker ignores signals: they reach every process of a job, and the parent decides when to stop.
# Messages use duplicates of stdin and stdout, and stdout is redirected to stderr, so that an
# environment's `print` cannot corrupt them.
WORKER_SCRIPT = """\
import os, pickle, signal, sys
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
sys.path[:], sys.argv[:] = pickle.load(requests)
from purejaxdqn.runtime.worker_server import WorkerServer
WorkerServer(requests, replies).serve()
"""
# A worker that hangs while it holds the GIL cannot detect that its parent has died. A watchdog
# process detects it from the end of its stdin, and kills the worker.
WATCHDOG_SCRIPT = f"""\
import os, signal, sys, time
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
sys.stdin.read()
time.sleep({EXIT_TIMEOUT_SECONDS})
try:
    os.kill(int(sys.argv[1]), getattr(signal, "SIGKILL", signal.SIGTERM))
except OSError:
    pass
"""


@contextlib.contextmanager
def launch_workers(lifecycle: Lifecycle, spec: Any, count: int) -> Iterator[list[WorkerProcess]]:
    """Start `count` workers during the block, and wait at its end until they are ready.

    Args:
        lifecycle: of the environment that the workers step.
        spec: describes each worker's object; see `Start`.
        count: the number of processes.

    Yields:
        The workers. If one cannot start, all are closed, a warning is logged, and the list is
        empty after the block.
    """
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(contextlib.closing(WorkerProcess(lifecycle))) for _ in range(count)
        ]
        error = _send_spec(workers, spec)
        yield workers
        for worker in workers:
            if error is None:
                error = worker.wait_for_start()
        if error is None:
            stack.pop_all()
            return
    workers.clear()
    lifecycle.warn(
        f"The environment could not be made in another process ({error}), so its steps share "
        "one core. To use every core, pass a class or function that builds it from scratch."
    )


class WorkerProcess:
    """A proxy for an object in a new worker process. It forwards any method not defined here.

    A forwarded call raises `EnvError` if the worker has died.
    """

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._send_lock = threading.Lock()
        self._is_stopping = False
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", WORKER_SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
            start_new_session=True,
        )
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", WATCHDOG_SCRIPT, str(self._process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._exporter = StateExporter(lifecycle.modules)
        self._start_future = Future[Any]()
        self._futures = deque([self._start_future])  # one for each request without a reply
        self._futures_lock = threading.Lock()
        self._exit_status: int | None = None
        threading.Thread(target=self._dispatch_messages, daemon=True).start()
        self._send((sys.path, sys.argv))  # `WORKER_SCRIPT` needs these before it imports anything

    def __getattr__(self, method_name: str) -> Callable[..., Any]:
        return functools.partial(self._call, method_name)

    def start(self, pickled_spec: bytes) -> None:
        """Ask the worker to build its object from `pickled_spec`, without waiting."""
        jax_options = {name: jax.config.values[name] for name in JAX_OPTIONS}
        # The worker is still importing, so a message larger than the pipe's buffer would block.
        self._send_in_background(Start(self._exporter.make_manifest(), jax_options, pickled_spec))

    def wait_for_start(self) -> str | None:
        """Wait for the reply to `start`. Return the error's last line, or None after a success."""
        while wait([self._start_future], POLL_SECONDS).not_done:
            raise_if_interrupted()
        error = self._start_future.exception()
        return None if error is None else str(error).splitlines()[-1]

    def submit(self, method_name: str, *arguments: Any) -> Future[Any]:
        """Call a method of the worker's object, and return the future of its result."""
        future = Future[Any]()
        # If the pipe is closed, the worker has exited, and the future reports that.
        with self._send_lock, contextlib.suppress(OSError, ValueError):
            self._futures.append(future)
            write_message(self._process.stdin, Call(method_name, arguments))
        self._fail_futures_if_exited()
        return future

    def stop(self) -> None:
        """Make the worker call its object's `stop`, without waiting."""
        if not self._is_stopping:
            self._is_stopping = True
            self._send_in_background(Stop())  # a hung worker does not read, so its pipe may be full

    def is_alive(self) -> bool:
        """Return whether the worker process is running."""
        return self._process.poll() is None

    def kill(self) -> None:
        """Kill the worker process, which loses its object."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        """Ask the worker to exit, and kill it if it has not after a timeout."""
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            if self._send_lock.acquire(blocking=False):  # otherwise a send is blocked on the pipe
                self._process.stdin.close()
                self._send_lock.release()
                self._process.wait(EXIT_TIMEOUT_SECONDS)
        self.kill()
        with self._watchdog:
            self._watchdog.kill()

    def _call(self, method_name: str, *arguments: Any) -> Any:
        return self.submit(method_name, *arguments).result()

    def _send(self, message: Any) -> None:
        with self._send_lock, contextlib.suppress(OSError, ValueError):
            write_message(self._process.stdin, message)

    def _send_in_background(self, message: Any) -> None:
        threading.Thread(target=self._send, args=[message], daemon=True).start()

    def _resolve_future(self, reply: Reply) -> None:
        for warning in reply.env_warnings:
            self._lifecycle.warn(warning)
        if isinstance(reply.result, BaseException):
            self._futures.popleft().set_exception(reply.result)
        else:
            self._futures.popleft().set_result(reply.result)

    def _fail_futures_if_exited(self) -> None:
        with self._futures_lock:
            while self._exit_status is not None and self._futures:
                message = f"a process that steps environments died: status {self._exit_status}"
                self._futures.popleft().set_exception(EnvError(message))

    def _dispatch_messages(self) -> None:
        with self._process.stdout:
            for message in read_messages(self._process.stdout):
                if isinstance(message, ModuleStateRequest):
                    self._send(self._export_module_state(message))
                else:
                    self._resolve_future(message)
        self._exit_status = self._process.wait()
        self._fail_futures_if_exited()

    def _export_module_state(self, request: ModuleStateRequest) -> ModuleStateReply:
        try:
            return ModuleStateReply(self._exporter.pickle_differences(request.digests))
        except Exception as error:  # pickling a user's object may raise any exception
            return ModuleStateReply(error=summarize_error(error))


def _send_spec(workers: list[WorkerProcess], spec: Any) -> str | None:
    """Start `workers`. Return an error message if `spec` cannot be pickled, and otherwise None."""
    if not workers:
        return None
    try:
        pickled_spec = cloudpickle.dumps(spec)
    except Exception as error:  # pickling a user's object may raise any exception
        return summarize_error(error)
    for worker in workers:
        worker.start(pickled_spec)
    return None
