"""Checksum a Python value at a bounded cost, to detect a change within this process."""

import contextlib
import math
import pickle
import types
import zlib
from collections.abc import Callable, Sized
from typing import Any, NamedTuple, override

import numpy as np

from purejaxdqn.envs.generators import GENERATOR_TYPES

MAX_BYTES = 2**20  # of a value's pickle, and of an array's evenly spaced sample
MAX_REFERENCES = 256  # that one value returns
MAX_OBJECTS = 8_192  # in one value, apart from scalars and built-in containers


class Digest(NamedTuple):
    """Equal for an unchanged value, as long as the objects that it refers to are alive."""

    checksum: int
    identity: tuple[int, int] | None  # `id` and length, if `checksum` covers only a prefix


def compute_digest(value: Any, is_reference: Callable[[Any], bool]) -> tuple[Digest, list[Any]]:
    """Checksum the pickle of `value`, without the state of its random generators.

    Args:
        value: any object. One that is too large or cannot be pickled is also compared by identity.
        is_reference: selects the objects in `value` that count only by their identity.

    Returns:
        The digest, and the objects that `is_reference` selected.
    """
    stream = _ChecksumStream()
    pickler = _ReferencePickler(stream, is_reference)
    with contextlib.suppress(Exception):  # pickling a user's object may raise any exception
        pickler.dump(value)
        return Digest(stream.checksum, None), pickler.references
    length = len(value) if isinstance(value, Sized) and type(value).__module__ == "builtins" else 0
    return Digest(stream.checksum, (id(value), length)), pickler.references


class _ChecksumStream:
    def __init__(self) -> None:
        self.checksum = self._byte_count = 0

    def write(self, data: bytes) -> None:
        self.checksum = zlib.crc32(memoryview(data)[:MAX_BYTES], self.checksum)
        self._byte_count += len(data)
        if self._byte_count > MAX_BYTES:
            raise OverflowError(f"the pickle exceeds {MAX_BYTES} bytes")


class _ReferencePickler(pickle.Pickler):
    """Writes a summary of each reference, generator and array. Its output cannot be loaded."""

    def __init__(self, stream: _ChecksumStream, is_reference: Callable[[Any], bool]) -> None:
        super().__init__(stream)
        self._is_reference = is_reference
        self._object_count = 0
        self.references: list[Any] = []

    @override
    def reducer_override(self, obj: Any) -> Any:
        if obj is int:  # the callable of the reductions below
            return NotImplemented
        self._object_count += 1
        if self._object_count > MAX_OBJECTS:
            raise OverflowError(f"the value holds over {MAX_OBJECTS} objects")
        if isinstance(obj, GENERATOR_TYPES):  # each process reseeds its own
            return int, (id(obj),)
        if isinstance(obj, types.MethodType):  # by default, only its name would be pickled
            return int, (obj.__func__, obj.__self__)
        if isinstance(obj, np.ndarray) and not obj.dtype.hasobject:
            sample = np.asarray(obj).flat[:: math.ceil(obj.nbytes / MAX_BYTES) or 1]
            return int, (zlib.crc32(sample.tobytes()), obj.shape)
        if not self._is_reference(obj):
            return NotImplemented
        if len(self.references) < MAX_REFERENCES:
            self.references.append(obj)
        return int, (id(obj),)
