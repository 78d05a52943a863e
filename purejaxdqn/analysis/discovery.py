"""Resolving the arguments of `compare` to individual runs, without loading run directories.

JAX is imported only for external scores and result objects, so a wrong path is reported quickly.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from purejaxdqn.config.formatting import describe_settings, flatten_settings
from purejaxdqn.envs.registry import get_display_name
from purejaxdqn.errors import InputError
from purejaxdqn.storage.run_directory import RunDirectory
from purejaxdqn.storage.sweep_directory import SweepDirectory, is_sweep, read_sweep

COLUMNS_HINT = "with the columns method, env and score"
CSV_SUFFIXES = (".csv", ".tsv", ".txt")
WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")


class RunEntry(NamedTuple):
    """One run that a source resolves to."""

    label: str | None  # its name; None to derive one from `path`
    path: Path | None
    run: Any  # a `RunDirectory` or a `Scored`
    sweep: SweepDirectory | None = None  # the sweep that it is a point of
    method: str | None = None  # None to infer it from the settings
    is_external: bool = False


def discover_runs(sources: Iterable[Any]) -> list[RunEntry]:
    """Resolve `sources`, the positional arguments of `compare`, to runs in the same order.

    Raises:
        InputError: if a source is missing, invalid or of an unsupported type.
    """
    entries = []
    for source in sources:
        if isinstance(source, Mapping):
            for label, item in source.items():
                entries += _resolve_source(str(label), item)
        else:
            for item in source if _is_collection(source) else [source]:
                entries += _resolve_source(None, item)
    return entries


def is_finished(run_path: Path) -> bool:
    """Return whether `run_path` is the directory of a finished run."""
    return os.path.exists(RunDirectory(run_path).summary)


def _is_data_frame(source: Any) -> bool:
    return hasattr(source, "columns")  # `isinstance` would need to import pandas


def _is_sweep_result(source: Any) -> bool:
    return hasattr(source, "ranking")  # `SweepResult` is in a package that imports this one


def _is_collection(source: Any) -> bool:
    is_single = isinstance(source, str) or _is_data_frame(source) or _is_sweep_result(source)
    return isinstance(source, Iterable) and not is_single


def _resolve_source(label: str | None, source: Any) -> list[RunEntry]:
    if _is_sweep_result(source):
        source = source.folder
    if isinstance(source, str | os.PathLike):
        return _resolve_path(label, source)
    return _resolve_object(label, source)


def _resolve_object(label: str | None, source: Any) -> list[RunEntry]:
    from purejaxdqn.analysis import external_scores
    from purejaxdqn.storage.result import Evaluation, Result

    if _is_data_frame(source):
        return _make_external_entries(label, external_scores.from_frame(source))
    if label and isinstance(source, Mapping):
        return _make_external_entries(None, external_scores.from_arrays(label, source))
    if label and _is_collection(source):
        return _resolve_method(label, source)
    if isinstance(source, Evaluation):
        name = label or source.name
        return [RunEntry(name, None, source, method=None if source.was_trained else name)]
    if isinstance(source, Result):
        return [RunEntry(label, source.folder, source)]
    if callable(source):
        hint = "score it with evaluate first"
    else:
        hint = "give scores as {method: {environment: one for each seed}}"
    raise InputError(f"a run must be a directory or a Result, not {type(source).__name__}; {hint}")


def _resolve_method(method: str, sources: Iterable[Any]) -> list[RunEntry]:
    """Resolve the runs of one method. A file or sweep with several runs keeps their methods."""
    entries = []
    for source in sources:
        resolved = _resolve_source(method, source)
        if len(resolved) == 1:
            (entry,) = resolved
            resolved = [entry._replace(label=None if entry.path else method, method=method)]
        entries += resolved
    return entries


def _resolve_path(label: str | None, source: str | os.PathLike[str]) -> list[RunEntry]:
    path = Path(source).expanduser()
    if path.suffix.lower() in WORKBOOK_SUFFIXES and not path.is_dir():
        raise InputError(f'{path} is a workbook; save it as "CSV UTF-8", {COLUMNS_HINT}')
    if os.path.isfile(path) and os.path.exists(RunDirectory(path.parent).record):
        _reject_run_file(path)
    if os.path.isfile(path) or (path.suffix.lower() in CSV_SUFFIXES and not path.is_dir()):
        from purejaxdqn.analysis.external_scores import from_csv

        return _make_external_entries(label, from_csv(path))
    if source == "":
        raise InputError("the path of a run is empty")
    if is_sweep(source):
        return _resolve_sweep(label, read_sweep(source))
    directory = RunDirectory(source)
    if os.path.isdir(path) and not os.path.exists(directory.record):
        raise InputError(
            f"{directory.path} is not a purejaxdqn run: it has no {directory.record.name}; "
            f"give another library's scores as a CSV file {COLUMNS_HINT}"
        )
    directory.read_record()  # raises InputError if the directory is missing or damaged
    return [RunEntry(label, directory.path, directory)]


def _reject_run_file(path: Path) -> None:
    """Raise InputError if `path` is one of the files that its run directory consists of."""
    directory = RunDirectory(path.parent)
    if path.name in (directory.record.name, directory.summary.name, directory.metrics.name):
        raise InputError(
            f"{path} is part of a run; give the directory {path.parent}, "
            f"or a CSV file {COLUMNS_HINT}"
        )


def _resolve_sweep(label: str | None, sweep: SweepDirectory) -> list[RunEntry]:
    points = [point for point in sweep.points if is_finished(point)]
    if not points:
        raise InputError(f"no point of the sweep {sweep.path} has finished yet")
    # If only `env` and `env_params` are swept, all points are one method.
    method = label if all(axis.startswith("env") for axis in sweep.axes) else None
    return [
        RunEntry(_make_point_label(label, sweep, point), point, RunDirectory(point), sweep, method)
        for point in points
    ]


def _make_point_label(sweep_label: str | None, sweep: SweepDirectory, point: Path) -> str | None:
    prefix = f"{sweep_label}/" if sweep_label else ""
    if "env" not in sweep.axes:
        return prefix + point.name if sweep_label else None
    # Directory names that include an environment are too long to read, so describe the settings.
    config = RunDirectory(point).read_record().config
    other_axes = [axis for axis in sweep.axes if axis != "env"]
    description = describe_settings(flatten_settings(config), other_axes)
    env = get_display_name(config.env)
    return f"{prefix}{description} on {env}" if description else prefix + env


def _make_external_entries(label: str | None, scores: list[tuple[str, Any]]) -> list[RunEntry]:
    """Return an entry for each (method, `ExternalScores`) of `scores`."""
    has_multiple_envs = len({run.config.env for _, run in scores}) > 1
    entries = []
    for method, run in scores:
        method = f"{label}/{method}" if label else method
        name = f"{method} on {run.config.env}" if has_multiple_envs else method
        entries.append(RunEntry(name, None, run, method=method, is_external=True))
    return entries
