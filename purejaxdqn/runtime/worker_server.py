"""The main loop of a worker process, which holds an object for its parent's `WorkerProcess`."""

import contextlib
import logging
import os
import pickle
import queue
import threading
import traceback
import warnings
from typing import IO, Any, NoReturn

import jax

from purejaxdqn.algorithms.program import make_program
from purejaxdqn.config.settings import Config
from purejaxdqn.errors import EnvError, InputError
from purejaxdqn.runtime.module_state import Digests, StateImporter
from purejaxdqn.runtime.worker_client import make_local_trainer
from purejaxdqn.runtime.worker_protocol import (
    Call,
    ModuleStateReply,
    ModuleStateRequest,
    Reply,
    Start,
    Stop,
    TrainerSpec,
    read_messages,
    write_message,
)


class WorkerServer:
    """Reads the messages of `worker_protocol` from `requests`, and answers on `replies`."""

    _importer: StateImporter  # set by the `Start` message, as is `_target`
    _target: Any

    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self._requests, self._replies = requests, replies
        self._send_lock = threading.Lock()
        self._pending_requests = queue.SimpleQueue[Start | Call]()
        self._module_state_replies = queue.SimpleQueue[ModuleStateReply]()
        self._env_warnings: set[str] = set()

    def serve(self) -> NoReturn:
        """Handle requests in order. The process exits when its parent closes the pipe or dies."""
        logging.getLogger("purejaxdqn").disabled = True  # the parent logs each warning once
        # Gymnasium warns when an import registers an id that was copied from the parent.
        warnings.filterwarnings("ignore", ".*Overriding environment")
        threading.Thread(target=self._dispatch_messages, daemon=True).start()
        while True:
            request = self._pending_requests.get()
            try:
                result = self._handle_request(request)
            except (InputError, EnvError) as error:
                result = error
            except BaseException:  # other exceptions may not be picklable, so send the traceback
                result = RuntimeError(f"in a worker process:\n{traceback.format_exc().rstrip()}")
            with self._send_lock, contextlib.suppress(BrokenPipeError):
                write_message(self._replies, Reply(result, list(self._env_warnings)))
            del result  # it may be a view of a state, which JAX could then not donate

    def _dispatch_messages(self) -> NoReturn:
        """Read messages in a separate thread, so that they arrive even during a call."""
        for message in read_messages(self._requests):
            if isinstance(message, Stop):
                self._target.stop()
            elif isinstance(message, ModuleStateReply):
                self._module_state_replies.put(message)
            else:
                self._pending_requests.put(message)
        try:
            self._target.close()
        finally:
            os._exit(0)

    def _handle_request(self, request: Start | Call) -> Any:
        result = None
        if isinstance(request, Start):
            self._importer = StateImporter(request.manifest, self._fetch_differences)
            self._importer.install()
            self._importer.check_synchronized()
            for name, value in request.jax_options.items():
                jax.config.update(name, value)
            self._build_target(pickle.loads(request.pickled_spec))
        else:
            result = getattr(self._target, request.method_name)(*request.arguments)
        self._importer.check_synchronized()
        return result

    def _build_target(self, spec: Any) -> None:
        if not isinstance(spec, TrainerSpec):
            self._target = spec()
            self._env_warnings = self._target.warnings
            return
        program = make_program(
            Config.from_stored(spec.settings),
            spec.custom,
            merges_frames=spec.merges_frames,
            checks_env=False,
            selects_backend=False,
        )
        if spec.trial_sums and program.env.lifecycle.trial_sums != spec.trial_sums:
            raise InputError("its trial episodes gave different results there")
        self._target = make_local_trainer(program, spec.layout, spec.schedule)
        self._env_warnings = program.env.lifecycle.warnings

    def _fetch_differences(self, digests: Digests) -> bytes:
        with self._send_lock:  # held until the reply, so that concurrent imports cannot swap theirs
            write_message(self._replies, ModuleStateRequest(digests))
            reply = self._module_state_replies.get()
        if reply.error is not None:
            raise InputError(reply.error)
        return reply.pickled_differences
