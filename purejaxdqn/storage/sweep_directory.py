"""A sweep directory: `sweep.json`, a run directory for each point, and one for the winner."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from purejaxdqn.config.formatting import ENV_PARAM_PREFIX, format_value, get_point
from purejaxdqn.config.settings import SETTINGS, Config, SaveOptions
from purejaxdqn.errors import InputError
from purejaxdqn.storage.files import wrap_read_errors, write_json
from purejaxdqn.storage.run_directory import (
    FORMAT_VERSION,
    SWEEP_RECORD,
    PathLike,
    RunDirectory,
    lock_directory,
    read_versioned_json,
    serialize_save_options,
)

WINNER_NAME = "winner"
MAX_POINT_NAME_LENGTH = 80


@dataclasses.dataclass(frozen=True)
class SweepPlan:
    """The settings of a sweep. A point is one combination of values of the axes."""

    axes: list[str]  # the swept settings; an environment's parameter is "env_params.NAME"
    random: bool  # whether the points were sampled, and are not a full grid
    configs: list[Config]  # one for each point
    save_options: SaveOptions

    def to_json(self) -> dict[str, Any]:
        """Return the content of `sweep.json`, whose keys never change."""
        return {
            "format_version": FORMAT_VERSION,
            "points": [_make_point_name(self, index) for index in range(len(self.configs))],
            "axes": self.axes,
            "random": self.random,
            "configs": [config.as_dict() for config in self.configs],
            "saving": serialize_save_options(self.save_options),
        }


@dataclasses.dataclass(frozen=True)
class SweepDirectory:
    """The layout of a stored sweep. `axes` and `random` are as in `SweepPlan`."""

    path: Path
    axes: list[str]
    random: bool
    points: list[Path]  # run directories; a point that has not started has none yet

    @property
    def winner(self) -> Path:
        """The run directory in which the best point is retrained on new seeds."""
        return self.path / WINNER_NAME


def is_sweep(path: PathLike) -> bool:
    """Return whether `path` is a sweep directory."""
    return os.path.exists(Path(path).expanduser() / SWEEP_RECORD)


def is_untrained_sweep(path: PathLike) -> bool:
    """Return whether `path` is a sweep with no trained point, which another sweep may replace."""
    return is_sweep(path) and all(
        not point.exists() or RunDirectory(point).is_untrained()
        for point in read_sweep(path).points
    )


def read_sweep(path: PathLike) -> SweepDirectory:
    """Return the layout of the sweep at `path`.

    Raises:
        InputError: if `path` is not a sweep directory, or `sweep.json` is damaged.
    """
    directory = Path(path).expanduser()
    if not is_sweep(directory):
        raise InputError(f"{directory} is not a sweep: it has no {SWEEP_RECORD}")
    with wrap_read_errors(directory / SWEEP_RECORD):
        stored = read_versioned_json(directory / SWEEP_RECORD)
        axes, point_names = _get_unique_names(stored, "axes"), _get_unique_names(stored, "points")
        for axis in axes:
            if axis.partition(".")[0] not in SETTINGS:
                raise ValueError(f"the axis {axis!r} is not a setting")
        for name in point_names:
            # `PureWindowsPath` recognises both path separators, and drive letters.
            if name in ("", "..", WINNER_NAME) or PureWindowsPath(name).name != name:
                raise ValueError(f"{name!r} is not a valid name for a point's directory")
        points = [directory / name for name in point_names]
        return SweepDirectory(directory, axes, bool(stored["random"]), points)


def read_plan(path: PathLike) -> SweepPlan:
    """Return the plan of the sweep at `path`. Raise `InputError` as `read_sweep` does."""
    sweep = read_sweep(path)
    with wrap_read_errors(sweep.path / SWEEP_RECORD):
        stored = read_versioned_json(sweep.path / SWEEP_RECORD)
        configs = [Config.from_stored(settings) for settings in stored["configs"]]
        if len(configs) != len(sweep.points):
            raise ValueError(f"it has {len(configs)} configs for {len(sweep.points)} points")
        return SweepPlan(sweep.axes, sweep.random, configs, SaveOptions(**stored["saving"]))


@contextlib.contextmanager
def claim_sweep_directory(path: PathLike, plan: SweepPlan) -> Iterator[SweepDirectory]:
    """Create or reopen the sweep of `plan` at `path`, and yield it with its lock held.

    Raises:
        InputError: if `path` holds other files or another sweep, or another process has the lock.
    """
    directory = Path(path).expanduser()
    _check_available(directory, plan)
    with lock_directory(directory):
        _check_available(directory, plan)  # another process may have written since the first check
        if is_untrained_sweep(directory):
            for point in read_sweep(directory).points:
                RunDirectory(point).remove_untrained()
            (directory / SWEEP_RECORD).unlink()
        if not is_sweep(directory):
            write_json(directory / SWEEP_RECORD, plan.to_json())
        yield read_sweep(directory)


def _check_available(directory: Path, plan: SweepPlan) -> None:
    if is_sweep(directory):
        if not is_untrained_sweep(directory) and not _can_resume(plan, read_plan(directory)):
            raise InputError(
                f"{directory} holds a sweep with other settings; choose another `out`, "
                "or continue that sweep with `resume` and no settings"
            )
    elif directory.is_dir() and any(directory.glob("[!.]*")):
        raise InputError(f"`out` {directory} is not empty; a sweep needs a new or empty directory")


def _can_resume(plan: SweepPlan, stored: SweepPlan) -> bool:
    """Return whether the points are equal. `backend` may differ, unless it is an axis."""
    if "backend" in stored.axes or len(plan.configs) != len(stored.configs):
        new, old = ([config.effective_values for config in x.configs] for x in (plan, stored))
        return new == old
    return all(new.can_resume(old) for new, old in zip(plan.configs, stored.configs, strict=True))


def _make_point_name(plan: SweepPlan, index: int) -> str:
    """Return a directory name such as "03_lr=0.001_hidden=64x64"."""
    digit_count = len(str(len(plan.configs)))
    segments = [str(index + 1).zfill(digit_count)]
    for axis, value in get_point(plan.configs[index], plan.axes).items():
        text = format_value(value).replace(",", "").replace(" ", "x")
        segments.append(f"{axis.removeprefix(ENV_PARAM_PREFIX)}={text}")
    name = re.sub(r"[^\w=.+-]", "-", "_".join(segments), flags=re.ASCII)
    return name[:MAX_POINT_NAME_LENGTH].rstrip(".")


def _get_unique_names(stored: dict[str, Any], key: str) -> list[str]:
    names = stored[key]
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError(f"{key!r} is not a list of strings")
    if len(set(names)) < len(names):
        raise ValueError(f"{key!r} has a duplicate entry")
    return names
