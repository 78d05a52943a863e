"""The messages between a parent and a worker process, which are pickled over two pipes.

The parent sends `Start`, and then any `Call`s. The worker answers each with a `Reply`, in order.
During any of them, the parent may send `Stop`, and the worker may send a `ModuleStateRequest`.
"""

import contextlib
import pickle
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from purejaxdqn.algorithms.custom.components import CustomComponents
from purejaxdqn.algorithms.metrics import LogSchedule
from purejaxdqn.runtime.layout import Layout
from purejaxdqn.runtime.module_state import Digests, Manifest


class TrainerSpec(NamedTuple):
    """The data from which a worker builds the same `Trainer` as its parent."""

    settings: dict[str, Any]  # from `Config.as_dict`
    custom: CustomComponents
    merges_frames: bool
    layout: Layout
    schedule: LogSchedule
    trial_sums: tuple[float, ...]  # from the parent's trial episodes, for the worker to reproduce


class Start(NamedTuple):
    """Asks the worker to build its object.

    The spec is a `TrainerSpec`, or else a function that returns an object with the methods `stop`
    and `close`, and a set of messages `warnings`.
    """

    manifest: Manifest
    jax_options: dict[str, Any]
    pickled_spec: bytes  # unpickling imports the user's modules, so `manifest` must apply first


class Call(NamedTuple):
    """Asks the worker to call a method of its object."""

    method_name: str
    arguments: tuple[Any, ...]


class Stop(NamedTuple):
    """Asks the worker to call its object's `stop`, even during a `Call`. It has no reply."""


class Reply(NamedTuple):
    """The outcome of a `Start` or a `Call`."""

    result: Any  # the return value, or an exception to raise
    env_warnings: list[str]  # all those so far


class ModuleStateRequest(NamedTuple):
    """Asks the parent for the variables that differ in modules that the worker has imported."""

    digests: Digests


class ModuleStateReply(NamedTuple):
    """The result of `StateExporter.pickle_differences`, or the message of its exception."""

    pickled_differences: bytes = b""
    error: str | None = None


def write_message(stream: IO[bytes], message: Any) -> None:
    """Pickle `message` to `stream`, and flush it."""
    pickle.dump(message, stream, pickle.HIGHEST_PROTOCOL)
    stream.flush()


def read_messages(stream: IO[bytes]) -> Iterator[Any]:
    """Yield the messages from `stream`, until the other process closes it or dies."""
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(stream)
