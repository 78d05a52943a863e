"""Collective operations over the processes that `jax.distributed` has connected.

The processes divide the seeds, train them independently, and periodically exchange their data.
Every process must call the collective functions, in the same order. Without `jax.distributed`,
the cluster is a single process.
"""

import contextlib
import functools
import hashlib
import math
from collections import Counter
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from purejaxdqn.errors import InputError
from purejaxdqn.storage.files import summarize_error

SYNC_PERIOD_SECONDS = 2.0
CHUNK_BYTES = 2**22  # limited, because a collective passes through device memory
MAX_MESSAGE_BYTES = 2**11  # of an error message that is sent to the other processes


def is_leader() -> bool:
    """Return whether this is the process that writes files and reports progress."""
    return jax.process_index() == 0


def get_local_seeds() -> slice:
    """Return the slice of a run's seeds that this process trains."""
    return slice(jax.process_index(), None, jax.process_count())


def get_max_local_seed_count(seed_count: int) -> int:
    """Return the maximum number of seeds in one process, for a run of `seed_count` seeds."""
    return math.ceil(seed_count / jax.process_count())


def get_sync_period() -> float:
    """Return the seconds between exchanges of metrics, which is infinite for a single process."""
    return SYNC_PERIOD_SECONDS if jax.process_count() > 1 else math.inf


# Collective functions. Each raises `ConnectionError` if another process has died.


@functools.cache
def connect() -> None:
    """Run a first collective, which times out if one process is late. Call it before slow work.

    Raises:
        InputError: if the processes have different numbers of devices.
    """
    device_counts = Counter(device.process_index for device in jax.devices())
    if len(set(device_counts.values())) > 1:
        raise InputError("the processes of one run must each have the same number of devices")
    reduce_any(False)


def gather_seeds(array: np.ndarray, should_receive: bool = True) -> None:
    """Fill in, in place, the rows of `array` whose seeds the other processes train.

    Args:
        array: has a leading axis of all the seeds of a run.
        should_receive: if False, this process only sends its rows, which saves memory.
    """
    process_count = jax.process_count()
    if process_count == 1:
        return
    padded_shape = get_max_local_seed_count(len(array)), *array.shape[1:]
    gathered = _all_gather(np.resize(array[get_local_seeds()], padded_shape), should_receive)
    if should_receive:
        for process_index, padded_rows in enumerate(gathered):
            rows = array[process_index::process_count]
            rows[:] = padded_rows[: len(rows)]


def reduce_any(*conditions: bool) -> list[bool]:
    """Return, for each of `conditions`, whether it is true in any process."""
    return [any(values) for values in _all_gather(np.array(conditions)).T]


def check_same_value(description: str, value: str) -> None:
    """Raise `InputError`, which names `description`, unless all processes have this `value`."""
    digests = _all_gather(np.frombuffer(hashlib.sha256(value.encode()).digest(), np.uint8))
    if (digests != digests[0]).any():
        raise InputError(f"the processes of one run must have the same {description}")


@contextlib.contextmanager
def synchronize_errors() -> Iterator[None]:
    """If the block raises in any process, raise in all, so that none waits in a later collective.

    Raises:
        InputError: if the block raised that in another process.
        OSError: if it raised any other exception there.
    """
    connect()
    try:
        yield
    except BaseException as error:
        _exchange_errors(error)
        raise
    for process_index, (is_input_error, message) in enumerate(_exchange_errors(None)):
        if message:
            error_type = InputError if is_input_error else OSError
            raise error_type(f"in process {process_index}: {message}")


def _exchange_errors(error: BaseException | None) -> list[tuple[bool, str]]:
    """Return, for each process, whether it has an `InputError`, and its message or ""."""
    message = "" if error is None else str(error) or type(error).__name__
    messages = _all_gather(np.array(message.encode(errors="replace"), f"S{MAX_MESSAGE_BYTES}"))
    is_input_error = _all_gather(np.array(isinstance(error, InputError)))
    return list(zip(is_input_error, np.char.decode(messages, errors="replace"), strict=True))


def _all_gather(array: np.ndarray, should_receive: bool = True) -> np.ndarray:
    """Return every process's `array`, stacked. Unless `should_receive`, it is uninitialised.

    The data is sent as bytes, so JAX converts no dtype and the result is bitwise identical.
    """
    if jax.process_count() == 1:
        return array[None]
    data = array.reshape(-1).view(np.uint8)
    gathered = np.empty((jax.process_count(), len(data)), np.uint8)
    for start in range(0, len(data), CHUNK_BYTES):
        chunk = data[start : start + CHUNK_BYTES]
        # Pad to a power of two, because each new length compiles a new collective.
        padded_chunk = np.resize(chunk, 2 ** (len(chunk) - 1).bit_length())
        try:
            chunks = process_allgather(padded_chunk)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise ConnectionError(
                f"lost contact with another process: {summarize_error(error)}"
            ) from error
        if should_receive:
            gathered[:, start : start + len(chunk)] = chunks[:, : len(chunk)]
    return gathered.view(array.dtype).reshape(len(gathered), *array.shape)
