"""Open a dataset's source: a `.npz` file, a mapping of arrays, or a Minari dataset."""

import contextlib
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from purejaxdqn.config.fields import is_minari_id
from purejaxdqn.config.formatting import escape_unprintable
from purejaxdqn.datasets.columns import SPACES_NAME, Columns, Header, check_headers, flatten_arrays
from purejaxdqn.datasets.minari_source import is_minari_dataset, open_minari_dataset
from purejaxdqn.errors import InputError

MAX_DESCRIPTION_BYTES = 10**7


@contextlib.contextmanager
def open_columns(source: Any) -> Iterator[Columns]:
    """Yield the columns of `source`, after `check_headers`. Nothing in `source` is executed.

    Args:
        source: a path, a Minari id, a mapping of arrays, or a `MinariDataset`.

    Raises:
        InputError: if `source` is invalid or unreadable, or if the block raises one. The message
            starts with `dataset` and its name.
    """
    is_name = isinstance(source, str | os.PathLike)
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(source, Mapping):
                columns = _open_mapping(source)
            elif is_minari_id(source) or is_minari_dataset(source):
                with _wrap_read_errors("it cannot be read"):
                    columns = open_minari_dataset(source)
            elif is_name:
                with _wrap_read_errors("it must be a .npz file, as numpy.savez writes"):
                    columns = _open_archive(stack.enter_context(zipfile.ZipFile(source)))
            else:
                raise InputError(
                    "it must be a .npz file's path, a dict of arrays, or a Minari dataset or its "
                    f"id, not {type(source).__name__}"
                )
            check_headers(columns)

            def read_array(name: str) -> np.ndarray:
                with _wrap_read_errors(f"{escape_unprintable(name)} is damaged"):
                    return columns.read(name)

            yield columns._replace(read=read_array)
    except InputError as error:
        name = f" {escape_unprintable(os.fspath(source))}" if is_name else ""
        raise InputError(f"`dataset`{name}: {error}") from error.__cause__


def _open_mapping(source: Mapping[Any, Any]) -> Columns:
    arrays, description = {}, {}
    for key in source:
        with _wrap_read_errors(f"{key} must be an array whose rows have one shape"):
            if key == SPACES_NAME:
                description = _parse_description(np.asarray(source[key]))
                continue
            for name, value in flatten_arrays(_normalize_name(str(key)), source[key]).items():
                array = np.asarray(value)
                # pandas' nullable dtypes become objects.
                arrays[name] = np.array(array.tolist()) if array.dtype == object else array
    headers = {name: Header(array.shape, array.dtype) for name, array in arrays.items()}
    return Columns(headers, arrays.__getitem__, description)


def _open_archive(archive: zipfile.ZipFile) -> Columns:
    members = {
        _normalize_name(member.filename.removesuffix(".npy")): member
        for member in archive.infolist()
        if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/")
    }

    def read_array(name: str) -> np.ndarray:
        with archive.open(members[name]) as file:
            return np.asarray(npy_format.read_array(file, allow_pickle=False))

    headers, description = {}, {}
    for name, member in members.items():
        with archive.open(member) as file:
            headers[name] = _read_header(file)
    if headers.pop(SPACES_NAME, None) and members[SPACES_NAME].file_size < MAX_DESCRIPTION_BYTES:
        description = _parse_description(read_array(SPACES_NAME))
    return Columns(headers, read_array, description)


def _read_header(file: IO[bytes]) -> Header:
    is_first_version = npy_format.read_magic(file) == (1, 0)
    read = (
        npy_format.read_array_header_1_0 if is_first_version else npy_format.read_array_header_2_0
    )
    shape, _, dtype = read(file)
    return Header(shape, dtype)


def _parse_description(array: np.ndarray) -> dict[str, Any]:
    """Return the spaces that `record` stored. Another array of that name is ignored."""
    return dict(json.loads(array.item())) if array.dtype.kind == "U" and not array.shape else {}


def _normalize_name(name: str) -> str:
    """Accept "obs/prices", as HDF5 names a nested array, for "obs.prices"."""
    field, separator, leaf = name.partition("/")
    return f"{field}.{leaf}" if separator and "." not in field else name


@contextlib.contextmanager
def _wrap_read_errors(message: str) -> Iterator[None]:
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:  # each file format's library has different exception types
        if isinstance(error, OSError) and error.strerror:
            raise InputError(error.strerror) from error
        cause = escape_unprintable(str(error).partition("\n")[0])
        raise InputError(f"{message} ({cause})") from error
