"""The command line that resumes the current run or sweep, printed after a failure or interrupt."""

import os
import shlex
import sys

from purejaxdqn.envs.registry import is_import_path

# The record's path and the resuming command line. This is process-wide state because the signal
# handler, which may run in another thread, has no reference to the running command.
_current: tuple[os.PathLike[str], str] | None = None


def set_resume_hint(
    command: str, record_path: os.PathLike[str], env: str | None, eval_env: str | None = None
) -> None:
    """Register the run or sweep that is about to train.

    Args:
        command: "train" or "sweep".
        record_path: its `run.json` or `sweep.json`, which need not exist yet.
        env: its environment, which the hint repeats if it is an import path.
        eval_env: its evaluation environment, likewise.
    """
    global _current
    directory = os.path.dirname(record_path) or "."
    arguments = [sys.executable, "-m", "purejaxdqn", command, "--resume", directory]
    for flag, name in (("--env", env), ("--eval-env", eval_env)):
        if name and is_import_path(name):
            arguments += [flag, name]
    _current = record_path, shlex.join(arguments)


def clear_resume_hint() -> None:
    """Unregister the current run or sweep."""
    global _current
    _current = None


def get_resume_hint() -> str | None:
    """Return the hint, or None unless a run or sweep is registered and its record exists."""
    if (current := _current) is None:
        return None
    record_path, command_line = current
    return f"To resume: {command_line}" if os.path.exists(record_path) else None
