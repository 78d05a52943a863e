"""Running a sweep: validate every point, train and rank them, and retrain the winner."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from purejaxdqn.algorithms.custom.components import NO_CUSTOM_COMPONENTS, CustomComponents
from purejaxdqn.algorithms.fingerprints import check_same_components
from purejaxdqn.algorithms.metrics import make_log_schedule
from purejaxdqn.algorithms.program import Program
from purejaxdqn.analysis.ranking import RankedRun, rank_runs
from purejaxdqn.analysis.sources import load_runs
from purejaxdqn.config.declarations import MAX_SEED
from purejaxdqn.config.formatting import format_count, format_point, get_point
from purejaxdqn.config.hyper import TRACED_SETTINGS
from purejaxdqn.config.settings import Config, SaveOptions
from purejaxdqn.errors import InputError
from purejaxdqn.runtime.compilation import PER_RUN_SETTINGS, get_settings_except
from purejaxdqn.runtime.layout import Layout
from purejaxdqn.runtime.machine import add_this_machine
from purejaxdqn.runtime.progress import ProgressDisplay, count_total_steps, describe_hardware
from purejaxdqn.runtime.run import (
    apply_overrides,
    check_settings_are_used,
    pop_custom_components,
    prepare_program,
)
from purejaxdqn.runtime.signals import defer_interrupts
from purejaxdqn.runtime.training import Training
from purejaxdqn.storage.checkpoint import find_latest_checkpoint
from purejaxdqn.storage.files import compute_file_digest
from purejaxdqn.storage.initial_params import load_initial_params
from purejaxdqn.storage.loading import load_run
from purejaxdqn.storage.result import Result
from purejaxdqn.storage.run_directory import PathLike, RunDirectory, RunRecord, make_run_path
from purejaxdqn.storage.sweep_directory import (
    SweepPlan,
    claim_sweep_directory,
    is_sweep,
    is_untrained_sweep,
)
from purejaxdqn.sweeps.result import SweepResult
from purejaxdqn.sweeps.search_space import Range, SearchSpace

# A point's settings and its directory, as `Training` takes them.
Run = tuple[Config, RunDirectory]


class _PointGroup(NamedTuple):
    """Points that share a compiled program and logging steps, and so can train together."""

    program: Program
    layout: Layout
    point_indices: list[int]  # into `SweepPlan.configs`


def sweep(
    config: Config,
    grid: Mapping[str, Iterable[Any]] | None = None,
    *,
    ranges: Mapping[str, Range] | None = None,
    random: int | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    progress: bool = True,
    **overrides: Any,
) -> SweepResult:
    """Train every combination of `grid`, or `random` samples from `grid` and `ranges`.

    Every point is validated before any trains. The best one then trains again on new seeds.

    Args:
        config: the settings that the points share.
        grid: the values to try, by axis. An axis is a setting, or "env_params.NAME".
        ranges: the intervals to sample from, by axis. They need `random`.
        random: the number of points to sample, using `config.seed`. Duplicates are dropped.
        out: the output directory. The default is a new one under runs/.
        resume: whether `out` may hold this sweep already. After an interruption, repeat the call
            with the same `out` and `resume=True`.
        progress: whether to show the plan and the progress on stderr.
        **overrides: settings, save options and custom components, as for `run`.

    Returns:
        The ranking of the points, and the winner.

    Raises:
        InputError: if an axis or a point is invalid, an axis or override has no effect on any
            point, or `out` holds other files or a sweep that cannot be resumed.
        EnvError: if an environment on the host raises an exception.
    """
    if out and is_sweep(out) and not (resume or is_untrained_sweep(out)):
        raise InputError(f"`out` {out} already holds a sweep; choose another, or pass resume=True")
    custom = pop_custom_components(overrides)
    base, save_options = apply_overrides(config, SaveOptions(), overrides)
    base = custom.allow_import(base).record_names(base)
    space = SearchSpace(grid or {}, ranges or {}, random)
    configs = space.make_configs(base.replace, {"seed": base.seed, "env_params": base.env_params})
    if custom.dataset is not None and "dataset" in space.axes:
        raise InputError("dataset is an axis of the sweep, so it cannot also be an object")
    plan = SweepPlan(space.axes, random is not None, configs, save_options)
    return run_plan(plan, out or make_run_path(), [*space.axes, *overrides], custom, progress)


def run_plan(
    plan: SweepPlan,
    output_directory: PathLike,
    explicit_settings: list[str],
    custom: CustomComponents = NO_CUSTOM_COMPONENTS,
    progress: bool = True,
) -> SweepResult:
    """Train the unfinished points of a sweep, and then its winner.

    Args:
        plan: the axes, the points and the save options.
        output_directory: a new directory, or one that holds this sweep.
        explicit_settings: the settings that the user set. Each must affect at least one point.
        custom: the objects that replace built-in components.
        progress: whether to show the plan and the progress on stderr.

    Returns:
        The ranking of the points, and the winner.

    Raises:
        InputError: as for `sweep`, or if JAX runs in several processes.
    """
    if jax.process_count() > 1:
        raise InputError("a sweep runs in one process; divide its points among the machines")
    plan = dataclasses.replace(plan, configs=_record_spaces(plan.configs, custom))
    groups = _make_point_groups(plan, custom, _find_checkpoint(output_directory))
    check_settings_are_used(
        explicit_settings,
        [(group.program, plan.configs[index]) for group in groups for index in group.point_indices],
    )
    with claim_sweep_directory(output_directory, plan) as directory:
        runs = list(zip(plan.configs, map(RunDirectory, directory.points), strict=True))
        _check_stored_components(groups, runs)
        pending = {index for index, run in enumerate(runs) if not _is_finished(*run)}
        pending_steps = sum(_count_steps(plan.configs[index]) for index in pending)
        display = ProgressDisplay(progress, pending_steps)
        display.print_line(_describe_sweep(plan, groups[0].layout))
        display.print_line(f"Writing to {directory.path}")
        if finished_count := len(runs) - len(pending):
            display.print_line(f"Resuming: {format_count(finished_count, 'point')} finished before")

        for program, layout, point_indices in groups:
            pending_indices = [index for index in point_indices if index in pending]
            for batch in itertools.batched(pending_indices, layout.run_count, strict=False):
                for index in batch:
                    label = _format_label(plan.configs[index], plan)
                    display.print_line(f"Point {index + 1} of {len(runs)}: {label}")
                _train_runs(
                    program, layout, [runs[index] for index in batch], plan.save_options, display
                )

        ranking = rank_runs(load_runs([directory.path]))
        best = _select_best_config(ranking, runs)
        winner = None
        if best is not None:
            winner = _retrain_winner(best, plan, custom, RunDirectory(directory.winner), progress)
    return SweepResult(directory.path, plan.axes, ranking, winner)


def _record_spaces(configs: list[Config], custom: CustomComponents) -> list[Config]:
    """Return `configs` as their runs store them: without `env`, with their dataset's spaces."""
    first_configs = {_get_dataset_key(config): config for config in configs}
    params = {key: custom.record_spaces(config).env_params for key, config in first_configs.items()}
    return [
        config if config.has_env else config.replace(env_params=params[_get_dataset_key(config)])
        for config in configs
    ]


def _get_dataset_key(config: Config) -> tuple[Any, ...]:
    """Return the settings that determine the loaded dataset."""
    return config.dataset, config.env, config.env_params, config.drop_obs, config.frame_stack


def _find_checkpoint(output_directory: PathLike) -> Path | None:
    """Return a checkpoint of any point of the sweep, if there is one."""
    directories = Path(output_directory).expanduser().glob("*/checkpoints")
    return next(filter(None, map(find_latest_checkpoint, sorted(directories))), None)


def _make_point_groups(
    plan: SweepPlan, custom: CustomComponents, resumed_from: Path | None = None
) -> list[_PointGroup]:
    """Group the points by program. Building each program and layout also validates its points."""
    indices_by_key: dict[tuple[Any, ...], list[int]] = {}
    for index, config in enumerate(plan.configs):
        key = get_settings_except(config, (*TRACED_SETTINGS, *PER_RUN_SETTINGS))
        indices_by_key.setdefault(key, []).append(index)

    groups = []
    datasets: dict[tuple[Any, ...], Any] = {}  # so that the programs share one copy of each
    for point_indices in indices_by_key.values():
        config = plan.configs[point_indices[0]]
        dataset = datasets.get(_get_dataset_key(config), custom.dataset)
        try:
            program, layout = prepare_program(
                config,
                custom.allow_import(config)._replace(dataset=dataset),
                plan.save_options,
                saves_checkpoints=True,
                run_count=len(point_indices),
                resumed_from=resumed_from,
            )
            load_initial_params(program)  # raises if the weights of `init_from` do not fit
        except InputError as error:
            raise InputError(f"at {_format_label(config, plan)}: {error}") from error
        datasets[_get_dataset_key(config)] = program.dataset
        groups.append(_PointGroup(program, layout, point_indices))
    return groups


def _check_stored_components(groups: list[_PointGroup], runs: list[Run]) -> None:
    """Raise an `InputError` if the sweep was started with other custom components.

    A group's points share them, so only the first that has a record is checked.
    """
    for group in groups:
        for index in group.point_indices:
            config, directory = runs[index]
            if directory.record.exists():
                fingerprints = group.program.compute_fingerprints(config.lr)
                check_same_components(fingerprints, directory.read_record().fingerprints)
                break


@defer_interrupts()
def _train_runs(
    program: Program,
    layout: Layout,
    runs: list[Run],
    save_options: SaveOptions,
    display: ProgressDisplay,
) -> None:
    """Lock the directories of `runs`, write their records, and train them together."""
    with contextlib.ExitStack() as locks:
        for config, directory in runs:
            locks.enter_context(directory.lock())
            machines = directory.read_record().machines if directory.record.exists() else []
            fingerprints = program.compute_fingerprints(config.lr)
            directory.write_record(
                RunRecord(config, save_options, add_this_machine(machines), fingerprints)
            )
        Training(program, layout, runs, save_options, display).finish()


def _select_best_config(ranking: list[RankedRun], runs: list[Run]) -> Config | None:
    """Return the settings of the best point that has a score, or None if none can be the winner."""
    if len({point.environment for point in ranking}) > 1:
        return None
    weight_digests = {compute_file_digest(directory.policies) for _, directory in runs}
    if len(runs) > 1 and len(weight_digests) == 1:  # the axes had no effect
        return None
    return next((point.result.config for point in ranking if not point.result.diverged.all()), None)


def _retrain_winner(
    best: Config, plan: SweepPlan, custom: CustomComponents, directory: RunDirectory, progress: bool
) -> Result:
    """Train `best` on a base seed that no point used, because selection inflates its score."""
    used_seeds = {config.seed for config in plan.configs}
    seed = best.seed
    while seed in used_seeds:
        seed = (seed + 1) % (MAX_SEED + 1)
    # `best` was loaded from disk, so it may import no environment. The plan comes from the user.
    planned = next(config for config in plan.configs if config.can_resume(best))
    config = best.replace(seed=seed, env=planned.env, eval_env=planned.eval_env)
    custom = custom.allow_import(config)
    if not _is_finished(config, directory):
        display = ProgressDisplay(progress)
        display.print_line(f"Retraining the winner on new seeds: {_format_label(config, plan)}")
        program, layout = prepare_program(
            config,
            custom,
            plan.save_options,
            saves_checkpoints=True,
            resumed_from=find_latest_checkpoint(directory.checkpoints),
        )
        _train_runs(program, layout, [(config, directory)], plan.save_options, display)
    return dataclasses.replace(load_run(directory.path), custom=custom)


def _is_finished(config: Config, directory: RunDirectory) -> bool:
    """Return whether the run in `directory` has finished, and raise if it is not of `config`."""
    if directory.record.exists() and not config.can_resume(directory.read_record().config):
        raise InputError(f"{directory.path} holds a run with other settings than the sweep's")
    return directory.read_finished_steps() is not None


def _count_steps(config: Config) -> int:
    return count_total_steps(config, make_log_schedule(config))


def _format_label(config: Config, plan: SweepPlan) -> str:
    return format_point(get_point(config, plan.axes))


def _describe_sweep(plan: SweepPlan, layout: Layout) -> str:
    points = format_count(len(plan.configs), "point")
    agents = format_count(sum(config.seeds for config in plan.configs), "agent")
    step_count = sum(map(_count_steps, plan.configs))
    hardware = describe_hardware(layout)
    return f"Sweeping {points}: {agents} and {step_count:,} steps in total, on {hardware}"
