"""Loading the arguments of `compare` as finished runs with unique names."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from purejaxdqn.analysis.canonical_names import require_consistent_spelling
from purejaxdqn.analysis.discovery import RunEntry, discover_runs, is_finished
from purejaxdqn.config.formatting import escape_unprintable
from purejaxdqn.errors import InputError
from purejaxdqn.storage.run_directory import RunDirectory
from purejaxdqn.storage.sweep_directory import SweepDirectory

if TYPE_CHECKING:
    from purejaxdqn.storage.result import Result, Scored

type Source = Any  # a directory, a CSV file, a data frame, a `Result` or an `Evaluation`
type Sources = Source | Iterable[Source] | Mapping[str, Any]


class LoadedSweep(NamedTuple):
    name: str
    directory: SweepDirectory
    run_names: list[str]  # of its finished points
    winner: Result | None  # the best point, retrained on new seeds


class LoadedRuns(NamedTuple):
    results: dict[str, Scored]  # by run name, in the order of the sources
    sweeps: list[LoadedSweep]
    explicit_methods: dict[str, str]  # by run name, for the runs whose method the user specified
    external_names: set[str]  # of the runs that are external scores

    def select_scored(self) -> LoadedRuns:
        """Return a copy without the offline runs that have no environment."""
        scored = {name: result for name, result in self.results.items() if result.config.has_score}
        return self._replace(results=scored)


def load_runs(sources: Iterable[Sources]) -> LoadedRuns:
    """Load `sources`, the positional arguments of `compare`.

    Every path is checked before any run directory is loaded, because loading imports JAX.

    Raises:
        InputError: if there is no run, or a source is missing or invalid.
    """
    entries = discover_runs(sources)
    if not entries:
        raise InputError("give at least one run")
    external = [entry for entry in entries if entry.is_external]
    require_consistent_spelling((entry.method or "" for entry in external), "method")
    require_consistent_spelling((entry.run.config.env for entry in external), "env")

    entries_by_name = _assign_unique_names(entries)
    sweeps = _load_sweeps(entries_by_name)
    results, explicit_methods = {}, {}
    for name, entry in entries_by_name.items():
        is_stored = isinstance(entry.run, RunDirectory)
        results[name] = _load_without_params(entry.run.path) if is_stored else entry.run
        results[name].require_finished("compare it")
        if entry.method:
            explicit_methods[name] = escape_unprintable(entry.method)
    external_names = {name for name, entry in entries_by_name.items() if entry.is_external}
    return LoadedRuns(results, sweeps, explicit_methods, external_names)


def _assign_unique_names(entries: list[RunEntry]) -> dict[str, RunEntry]:
    """Name each entry by its label or its directory's name.

    Directories with the same name use their paths. Any remaining duplicate gets a numeric suffix.
    """
    short_names = [_get_short_name(entry, index) for index, entry in enumerate(entries)]
    name_counts = collections.Counter(short_names)
    entries_by_name: dict[str, RunEntry] = {}
    for short_name, entry in zip(short_names, entries, strict=True):
        uses_path = name_counts[short_name] > 1 and entry.path and not entry.label
        stem = escape_unprintable(str(entry.path) if uses_path else short_name)
        name, suffix = stem, 1
        while name in entries_by_name:
            suffix += 1
            name = f"{stem} ({suffix})"
        entries_by_name[name] = entry
    return entries_by_name


def _get_short_name(entry: RunEntry, index: int) -> str:
    if entry.label:
        return entry.label
    directory_name = entry.path.resolve().name if entry.path else ""
    return directory_name or f"run {index + 1}"


def _load_sweeps(entries_by_name: dict[str, RunEntry]) -> list[LoadedSweep]:
    sweeps: dict[Path, LoadedSweep] = {}
    for run_name, entry in entries_by_name.items():
        if (directory := entry.sweep) is None:
            continue
        if directory.path not in sweeps:
            has_winner = is_finished(directory.winner)
            winner = _load_without_params(directory.winner) if has_winner else None
            sweep_name = escape_unprintable(str(directory.path))
            sweeps[directory.path] = LoadedSweep(sweep_name, directory, [], winner)
        sweeps[directory.path].run_names.append(run_name)
    return list(sweeps.values())


def _load_without_params(path: Path) -> Result:
    """Load a run and discard its weights: those of a whole sweep may not fit in memory."""
    from purejaxdqn.storage.loading import load_finished_run

    return dataclasses.replace(load_finished_run(path), params={}, best_params={})
