"""Atomic, durable writes, and uniform errors for files that cannot be read or written."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from purejaxdqn.errors import InputError

MAX_ERROR_LENGTH = 300  # characters


class NewerFormatError(InputError):
    """The file is intact, but a later release wrote it."""


def write_atomically(path: Path, content: bytes | str) -> None:
    """Write `content` to `path`. After a failure or a kill, `path` has its previous content."""
    temporary_path = path.with_name(f".{path.name}.draft")
    try:
        with temporary_path.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
        flush_to_disk(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` atomically, as strict JSON. NaN raises `ValueError`."""
    write_atomically(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def flush_to_disk(path: Path) -> None:
    """Call `fsync` on the file or directory at `path`.

    This does nothing on Windows, which cannot open a directory and does not need to sync one.
    """
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def wrap_read_errors(path: Path, remedy: str = "") -> Iterator[None]:
    """Convert an exception in the block to an `InputError` that names `path`.

    Args:
        path: the file or directory that the block reads.
        remedy: advice to append to the message.

    Raises:
        InputError: saying that `path` is damaged or missing. `NewerFormatError` and
            `MemoryError` indicate neither, so they propagate unchanged.
    """
    try:
        yield
    except NewerFormatError, MemoryError:
        raise
    except Exception as error:  # each file format's library has different exception types
        if path.exists():
            # Without backticks, the command does not print a stored setting as a flag.
            message = f"{path} is damaged: {summarize_error(error).replace('`', '')}"
        else:
            message = f"{path} is missing"
        raise InputError(f"{message}; {remedy}" if remedy else message) from error


def summarize_error(error: Exception) -> str:
    """Return the message of `error`, shortened to fit in one line of another message."""
    if isinstance(error, KeyError):
        return f"the key {error} is missing"
    first_line = str(error).partition("\n")[0]
    # TensorStore appends its whole configuration in brackets.
    return first_line.partition(" [")[0][:MAX_ERROR_LENGTH]


def check_output_file(out: str | os.PathLike[str], *suffixes: str) -> Path:
    """Return `out` as a path, with "~" expanded.

    Raises:
        InputError: if `out` is a directory, has none of `suffixes`, or cannot be written.
    """
    path = Path(out).expanduser()
    # Requiring the suffix also prevents a typo from overwriting one of a run's files.
    if path.suffix.lower() not in suffixes or os.path.isdir(path):
        raise InputError(f"`out` must name a {suffixes[0]} file, not {path}")
    check_writable(path.parent, f"`out` {path}")
    return path


def check_new_file(out: str | os.PathLike[str], *suffixes: str) -> Path:
    """Return `check_output_file(out, *suffixes)`, or raise `InputError` if that file exists."""
    path = check_output_file(out, *suffixes)
    if os.path.lexists(path):
        raise InputError(f"`out` would overwrite {path}; delete it, or choose another name")
    return path


def check_writable(directory: Path, description: str) -> None:
    """Raise `InputError` unless `directory` is writable. `description` names the output."""
    if not (os.path.isdir(directory) and os.access(directory, os.W_OK)):
        raise InputError(f"cannot write {description}: {directory} is not a writable directory")
