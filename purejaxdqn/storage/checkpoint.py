"""Checkpoints: the complete training state and the metrics of every seed of a run.

Each is a numbered directory under the run's `checkpoints/`, and only the latest is kept.
"""

import contextlib
import json
import shutil
import types
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from purejaxdqn.algorithms.metrics import METRIC_NAMES, LogSchedule
from purejaxdqn.algorithms.program import Program
from purejaxdqn.config.settings import Config
from purejaxdqn.errors import InputError
from purejaxdqn.storage import migrations
from purejaxdqn.storage.array_store import read_selected_arrays, restore_arrays, save_arrays
from purejaxdqn.storage.files import (
    compute_file_digest,
    flush_to_disk,
    summarize_error,
    wrap_read_errors,
    write_json,
)
from purejaxdqn.storage.history import History
from purejaxdqn.storage.timing import Timing

MIN_PERIOD_SECONDS = 45
PERIOD_SECONDS_PER_GB = 60
METADATA_FILE = "about.json"
ARRAYS_DIRECTORY = "arrays"
# Atari's frames take gigabytes, and Orbax would copy them as it writes, so NumPy writes them.
FRAMES_KEY, FRAMES_FILE = "state.memory.frames", "frames.npy"


class Checkpoint(NamedTuple):
    state: Any  # from `Program.to_checkpoint`, with a leading axis of seeds
    history: History
    timing: Timing


def compute_checkpoint_period(program: Program, run_count: int) -> float:
    """Return the default seconds between checkpoints, for `run_count` runs of `program`.

    The period grows with the state. Otherwise, the time spent saving would be quadratic in the
    number of seeds.
    """
    gigabytes = run_count * program.config.seeds * program.estimate_memory().state / 1e9
    return max(MIN_PERIOD_SECONDS, PERIOD_SECONDS_PER_GB * gigabytes)


def find_latest_checkpoint(directory: Path) -> Path | None:
    """Return the complete checkpoint with the highest number in `directory`, if there is one."""
    complete_paths = (path for path in directory.glob("*") if path.name.isdecimal())
    return max(complete_paths, key=lambda path: int(path.name), default=None)


def save_checkpoint(
    directory: Path, program: Program, config: Config, checkpoint: Checkpoint
) -> None:
    """Write `checkpoint` atomically, and delete the previous one once the new one is durable.

    Args:
        directory: the run's `checkpoints/`.
        program: names the arrays of the state.
        config: the run's settings. In a sweep, they may differ from `program.config`.
        checkpoint: the data to write.

    Raises:
        OSError: if writing fails. The previous checkpoint is then intact.
    """
    arrays = _to_arrays(checkpoint, program)
    previous_path = find_latest_checkpoint(directory)
    path = directory / str(int(previous_path.name) + 1 if previous_path else 1)
    temporary_path = path.with_suffix(".tmp")
    directory.mkdir(exist_ok=True)
    _delete_all_but_latest(directory)
    try:
        temporary_path.mkdir()
        _write_arrays(temporary_path, arrays)
        metadata = {
            "config": config.as_dict(),
            "timing": checkpoint.timing.to_json(),
            "merges_frames": program.env.spec.merges_frames,
            "sha256": _compute_digests(temporary_path),
        }
        write_json(temporary_path / METADATA_FILE, metadata)
        for entry in temporary_path.rglob("*"):
            flush_to_disk(entry)
        temporary_path.rename(path)
        flush_to_disk(directory)
        flush_to_disk(directory.parent)
    except (OSError, ValueError) as error:
        shutil.rmtree(temporary_path, ignore_errors=True)
        raise OSError(f"cannot write {path}: {summarize_error(error)}") from error
    _delete_all_but_latest(directory)


def load_checkpoint(
    directory: Path, program: Program, config: Config, finished_steps: int | None = None
) -> Checkpoint | None:
    """Return the latest checkpoint in the current format, or None if there is none.

    Args:
        directory: the run's `checkpoints/`.
        program: defines the structure of the state.
        config: the settings to resume with. The history is rescheduled to its `total_steps`.
        finished_steps: from `RunDirectory.read_finished_steps`. If the run stopped early at
            another step, it was interrupted before writing its outputs, and is not rescheduled.

    Raises:
        InputError: if the checkpoint is damaged, belongs to a run with other settings, or has
            passed `config.total_steps`.
    """
    path = find_latest_checkpoint(directory)
    if path is None:
        return None
    with wrap_read_errors(path, "restore it from a backup, or delete it to restart from step 0"):
        metadata = _read_metadata(path)
        _check_digests(path, metadata["sha256"])
        stored_config = Config.from_stored(metadata["config"] | {"total_steps": config.total_steps})
        if not config.can_resume(stored_config):
            raise ValueError("it comes from a run with other settings")
        timing = Timing.from_json(metadata["timing"])
        stored_total_steps = metadata["config"]["total_steps"]
    try:
        arrays = migrations.upgrade_checkpoint(_read_arrays(path), program, config)
        state, history = _from_arrays(arrays, program, config.seeds)
    except (KeyError, OSError, ValueError) as error:
        raise InputError(
            f"{path} passed its checksums, but cannot be restored: {summarize_error(error)}"
        ) from error
    last_step = history.schedule.steps[-1]
    has_stopped_early = history.seed_steps.min() == last_step < stored_total_steps
    if has_stopped_early and last_step != finished_steps:
        return Checkpoint(state, history, timing)
    return Checkpoint(state, history.reschedule(config), timing)


def read_partial_checkpoint(
    path: Path, prefixes: tuple[str, ...]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the metadata of the checkpoint at `path`, and the arrays with one of `prefixes`.

    It needs no program. Call it inside `wrap_read_errors`.
    """
    metadata = _read_metadata(path)
    try:
        with migrations.upgrade_orbax_directory(path / ARRAYS_DIRECTORY) as arrays_directory:
            return metadata, read_selected_arrays(arrays_directory, prefixes)
    finally:
        # After the read, so that this also detects a writer that deleted a file during it.
        digests = metadata["sha256"]
        _check_digests(path, {name: digests[name] for name in digests.keys() - {FRAMES_FILE}})


def read_merges_frames(path: Path) -> bool:
    """Return the `merges_frames` of the program that wrote the checkpoint at `path`.

    If the metadata is damaged, return True: `load_checkpoint` reports the damage later.
    """
    with contextlib.suppress(OSError, ValueError, TypeError):
        return _read_metadata(path)["merges_frames"] is True
    return True


def _to_arrays(checkpoint: Checkpoint, program: Program) -> dict[str, np.ndarray]:
    """Return the state and the history as one dictionary, whose keys are the stored format."""
    history = checkpoint.history
    arrays = {
        "schedule.steps": history.schedule.steps,
        "schedule.evaluate": history.schedule.evaluate,
    }
    for name, column in history.columns.items():
        arrays[f"metrics.{name}"] = column
    for name, array in program.flatten_checkpoint(checkpoint.state).items():
        if array.size:  # Orbax rejects an empty array; `_from_arrays` rebuilds it from its shape
            arrays[f"state.{name}"] = array
    return arrays


def _from_arrays(
    arrays: dict[str, np.ndarray], program: Program, seed_count: int
) -> tuple[Any, History]:
    """Invert `_to_arrays`, and return the state and the history."""

    def get_state_array(name: str, expected: Any) -> np.ndarray:
        if expected.size == 0:
            return np.zeros((seed_count, *expected.shape), expected.dtype)
        return np.asarray(arrays[f"state.{name}"])

    state = program.unflatten_checkpoint(get_state_array)
    schedule = LogSchedule(arrays["schedule.steps"], arrays["schedule.evaluate"])
    metric_names = *METRIC_NAMES, *program.extra_metric_names
    columns = {name: arrays[f"metrics.{name}"] for name in metric_names}
    return state, History.from_checkpoint(schedule, columns, program.get_step(state))


def _write_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    if FRAMES_KEY in arrays:
        with (path / FRAMES_FILE).open("wb") as file:
            # With a real file object, NumPy's error would omit the cause, such as a full disk.
            np.save(types.SimpleNamespace(write=file.write), arrays[FRAMES_KEY])
    other_arrays = {name: array for name, array in arrays.items() if name != FRAMES_KEY}
    save_arrays(path / ARRAYS_DIRECTORY, other_arrays)


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    with migrations.upgrade_orbax_directory(path / ARRAYS_DIRECTORY) as arrays_directory:
        arrays = restore_arrays(arrays_directory)
    if (path / FRAMES_FILE).exists():
        arrays[FRAMES_KEY] = np.load(path / FRAMES_FILE, allow_pickle=False)
    return arrays


def _read_metadata(path: Path) -> dict[str, Any]:
    return migrations.upgrade_checkpoint_metadata(json.loads((path / METADATA_FILE).read_bytes()))


def _compute_digests(path: Path) -> dict[str, str]:
    """Return the digest of each file under `path`, except Orbax's .txt marker of success."""
    files = [file for file in path.rglob("*") if file.is_file() and file.suffix != ".txt"]
    return {file.relative_to(path).as_posix(): compute_file_digest(file) for file in files}


def _check_digests(path: Path, digests: dict[str, str]) -> None:
    for name, digest in digests.items():
        if compute_file_digest(path / name) != digest:
            raise ValueError(f"{name} does not match its checksum")


def _delete_all_but_latest(directory: Path) -> None:
    """Delete the older checkpoints, and any incomplete one that a killed process left."""
    for path in set(directory.glob("[0-9]*")) - {find_latest_checkpoint(directory)}:
        shutil.rmtree(path, ignore_errors=True)
