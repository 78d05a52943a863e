"""Replace a run's output files as one transaction, which the rename of `summary.json` commits.

The new files are first written to a staging directory. The files that they replace then move to a
backup directory, where readers find them until the commit. A staged `summary.json` therefore marks
a transaction that must be rolled back.
"""

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from purejaxdqn.storage.files import flush_to_disk

SUMMARY_NAME = "summary.json"
OUTPUT_NAMES = ("policies.safetensors", "best_policies.safetensors", "learning_curve.png")
EXPORT_NAMES = ("policy.onnx", "episode.gif", "cartpole.gif")  # the defaults of export and play
STAGING_NAME = ".staged_outputs"
BACKUP_PREFIX = ".outputs_step_"
ARCHIVE_PREFIX = "exports_step_"


@contextlib.contextmanager
def replace_outputs(directory: Path, previous_steps: int | None) -> Iterator[Path]:
    """Yield a staging directory, and commit the files written there if the block succeeds.

    Args:
        directory: the run directory. The caller holds its lock.
        previous_steps: the finished steps of the outputs to replace, or None if there are none.
    """
    recover_outputs(directory)
    staging = directory / STAGING_NAME
    try:
        staging.mkdir()
        yield staging
        if previous_steps is not None:
            backup = get_backup_directory(directory, previous_steps)
            backup.mkdir()
            _move_files((*OUTPUT_NAMES, *EXPORT_NAMES), directory, backup)
        _move_files(OUTPUT_NAMES, staging, directory)
        _move_files((SUMMARY_NAME,), staging, directory)
    except BaseException:
        with contextlib.suppress(OSError):  # report the first error; the next writer recovers
            recover_outputs(directory)
        raise
    recover_outputs(directory)


def get_backup_directory(directory: Path, finished_steps: int) -> Path:
    """Return the subdirectory of `directory` that backs up the outputs from `finished_steps`."""
    return directory / f"{BACKUP_PREFIX}{finished_steps}"


def recover_outputs(directory: Path) -> None:
    """Roll back an uncommitted transaction in `directory`, or clean up after a committed one.

    This is idempotent, so it may itself be interrupted.
    """
    staging = directory / STAGING_NAME
    for backup in directory.glob(f"{BACKUP_PREFIX}*"):
        if (staging / SUMMARY_NAME).exists():
            # An export that was written since the interruption is newer than its backup.
            exports = tuple(name for name in EXPORT_NAMES if not os.path.lexists(directory / name))
            _move_files((*OUTPUT_NAMES, *exports), backup, directory)
        for name in OUTPUT_NAMES:
            (backup / name).unlink(missing_ok=True)
        _archive_exports(backup)
    if staging.exists():
        shutil.rmtree(staging)


def _archive_exports(backup: Path) -> None:
    """Delete `backup` if it is empty, and otherwise rename it to an unused archive name.

    Its remaining files are exports, which cannot be regenerated and may be a user's files.
    """
    if not any(backup.iterdir()):
        backup.rmdir()
        return
    base_name = backup.name.replace(BACKUP_PREFIX, ARCHIVE_PREFIX)
    archive, suffixes = backup.with_name(base_name), itertools.count(2)
    while os.path.lexists(archive):
        archive = backup.with_name(f"{base_name}_{next(suffixes)}")
    backup.rename(archive)


def _move_files(names: tuple[str, ...], source: Path, destination: Path) -> None:
    """Rename those of `names` that exist, and make the renames durable."""
    for name in names:
        if os.path.lexists(source / name):
            (source / name).replace(destination / name)
    flush_to_disk(destination)
    flush_to_disk(source)
