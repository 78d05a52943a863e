"""A run directory: the paths of its files, its lock, and its record, `run.json`."""

import contextlib
import dataclasses
import json
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from purejaxdqn.config.parsing import format_toml
from purejaxdqn.config.settings import SAVE_OPTIONS, SETTINGS, Config, SaveOptions
from purejaxdqn.errors import InputError
from purejaxdqn.storage.files import (
    NewerFormatError,
    wrap_read_errors,
    write_atomically,
    write_json,
)
from purejaxdqn.storage.transaction import recover_outputs

FORMAT_VERSION = 3
SWEEP_RECORD = "sweep.json"
LOCK_FILE = ".lock"
PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """The content of `run.json`."""

    config: Config
    save_options: SaveOptions
    machines: list[dict[str, Any]]  # a description of each machine that has trained the run
    # For each custom component, its outputs on fixed inputs.
    fingerprints: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    stop_when_solved: float | None = None  # the fraction of solved seeds that finishes the run
    extended_from: int | None = None  # the `read_finished_steps` from which it was last resumed

    @staticmethod
    def from_json(stored: dict[str, Any]) -> RunRecord:
        """Invert `to_json`."""
        return RunRecord(
            config=Config.from_stored(stored["config"]),
            save_options=SaveOptions(**stored["saving"]),
            machines=stored["machines"],
            fingerprints=stored.get("fingerprints", {}),
            stop_when_solved=stored.get("stop_when_solved"),
            extended_from=stored.get("extended_from"),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the stored form, whose keys never change."""
        return {
            "format_version": FORMAT_VERSION,
            "config": self.config.as_dict(),
            "saving": serialize_save_options(self.save_options),
            "machines": self.machines,
            "fingerprints": self.fingerprints,
            "stop_when_solved": self.stop_when_solved,
            "extended_from": self.extended_from,
        }


class RunDirectory:
    """The directory of one run. It need not exist. Every attribute is a path."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser()
        self.record = self.path / "run.json"
        self.config = self.path / "config.toml"
        self.metrics = self.path / "metrics.csv"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.policies = self.path / "policies.safetensors"
        self.best_policies = self.path / "best_policies.safetensors"
        self.learning_curve = self.path / "learning_curve.png"
        self.summary = self.path / "summary.json"  # written last, so it marks a finished run

    @contextlib.contextmanager
    def claim(self, record: RunRecord) -> Iterator[None]:
        """Write the `record` of a new run, and hold the lock during the block.

        Raises:
            InputError: as for `require_unused` and `lock_directory`.
        """
        self.require_unused()
        with self.lock():
            self.require_unused()  # another process may have written a run since the first check
            self.write_record(record)
            yield

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the lock, and recover from a writer that was killed while replacing the outputs.

        Raises:
            InputError: as for `lock_directory`.
        """
        with lock_directory(self.path):
            recover_outputs(self.path)
            yield

    def require_unused(self) -> None:
        """Raise `InputError` if a new run here would overwrite a file, or be inside a sweep."""
        resolved = self.path.resolve()
        if any(os.path.exists(path / SWEEP_RECORD) for path in (resolved, resolved.parent)):
            raise InputError(f"`out` {self.path} belongs to a sweep; choose another directory")
        if self.is_untrained():
            return
        if os.path.exists(self.record):
            raise InputError(
                f"`out` {self.path} already holds a run; choose another directory, "
                "or continue that run with `resume`"
            )
        training_paths = self.config, self.metrics, self.tensorboard, self.checkpoints
        output_paths = self.policies, self.best_policies, self.learning_curve, self.summary
        for path in (*training_paths, *output_paths):
            if os.path.lexists(path):
                raise InputError(f"`out` would overwrite {path}; choose another directory")

    def is_untrained(self) -> bool:
        """Return whether this holds a valid record, but no metrics, checkpoint or output."""
        try:
            self.read_record()
        except InputError:
            return False
        paths = [*self.checkpoints.glob("*"), self.policies, self.learning_curve, self.summary]
        return not (self._has_metric_rows() or any(map(os.path.lexists, paths)))

    def remove_untrained(self) -> None:
        """Delete the files of an untrained run, and the directory if it then is empty."""
        files = self.metrics, self.config, self.record, self.path / LOCK_FILE
        for file in [*self.tensorboard.glob("events.out.*"), *files]:
            file.unlink(missing_ok=True)
        for directory in (self.tensorboard, self.checkpoints, self.path):
            with contextlib.suppress(OSError):
                directory.rmdir()

    def write_record(self, record: RunRecord) -> None:
        """Write `record` to `run.json`, and its settings to `config.toml`."""
        write_atomically(self.config, format_toml(record.config))
        write_json(self.record, record.to_json())

    def read_record(self) -> RunRecord:
        """Return the content of `run.json`.

        Raises:
            InputError: if this is not a run directory, or the file is damaged.
            NewerFormatError: if a later release wrote it.
        """
        if not os.path.isdir(self.path):
            cause = "it is a file" if os.path.exists(self.path) else "there is no such directory"
            raise InputError(f"{self.path} is not a run: {cause}")
        if not os.path.exists(self.record):
            raise InputError(f"{self.path} is not a purejaxdqn run: it has no {self.record.name}")
        with wrap_read_errors(self.record):
            stored = read_versioned_json(self.record)
            if unknown_settings := stored["config"].keys() - SETTINGS:
                raise NewerFormatError(
                    f"{self.record} has the unknown setting {min(unknown_settings)}; "
                    "upgrade purejaxdqn"
                )
            return RunRecord.from_json(stored)

    def read_finished_steps(self) -> int | None:
        """Return `get_finished_steps` of the run's summary, or None if it has never finished.

        After an early stop or during an extension, that is less than the record's `total_steps`.

        Raises:
            InputError: if `summary.json` is damaged, or in a newer format.
        """
        if not self.summary.exists():
            return None
        with wrap_read_errors(self.summary):
            return get_finished_steps(read_versioned_json(self.summary))

    def has_stopped_early(self) -> bool:
        """Return whether the run finished before its `total_steps`, and was not continued since.

        Raises:
            InputError: as for `read_finished_steps` and `read_record`.
        """
        if self.read_finished_steps() in (None, self.read_record().extended_from):
            return False
        with wrap_read_errors(self.summary):
            summary = read_versioned_json(self.summary)
            return bool(summary["env_steps"] < summary["config"]["total_steps"])

    def _has_metric_rows(self) -> bool:
        if not os.path.isfile(self.metrics):
            return False
        with self.metrics.open("rb") as file:
            file.readline()  # the header
            return bool(file.readline())


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` if necessary, and hold its exclusive lock during the block.

    The operating system releases the lock if this process dies.

    Raises:
        InputError: if another process holds the lock, or `directory` cannot be written.
    """
    lock = filelock.FileLock(directory / LOCK_FILE, blocking=False)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"another process is writing to {directory}") from None
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot write to the directory `out` {directory}: {cause}") from None
    try:
        yield
    finally:
        lock.release()


def get_finished_steps(summary: dict[str, Any]) -> int:
    """Return the `total_steps` in a `summary`, or the step at which the run stopped before it."""
    return int(min(summary["config"]["total_steps"], summary["env_steps"]))


def serialize_save_options(options: SaveOptions) -> dict[str, Any]:
    """Return `options` by their public names, which are also the stored keys."""
    return {name: getattr(options, name) for name in SAVE_OPTIONS}


def read_versioned_json(path: Path) -> dict[str, Any]:
    """Parse the JSON at `path`. Raise `NewerFormatError` if its `format_version` is too high."""
    stored: dict[str, Any] = json.loads(path.read_bytes())
    if stored["format_version"] > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has the newer format {stored['format_version']}, and this release reads "
            f"formats up to {FORMAT_VERSION}; upgrade purejaxdqn"
        )
    return stored


def make_run_path() -> Path:
    """Return a new default path for a run, such as runs/2026-01-31_120000_3fa9."""
    return Path("runs", f"{time.strftime('%Y-%m-%d_%H%M%S')}_{secrets.token_hex(2)}")
