"""`run` and `resume`, which validate all their input before training starts."""

import contextlib
import dataclasses
import json
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

from purejaxdqn.algorithms.custom.components import CustomComponents, get_dataset_name
from purejaxdqn.algorithms.fingerprints import check_same_components
from purejaxdqn.algorithms.program import Program, make_program
from purejaxdqn.config.aliases import suggest_setting
from purejaxdqn.config.declarations import ENV_SETTINGS
from purejaxdqn.config.fields import validate_setting
from purejaxdqn.config.formatting import format_count
from purejaxdqn.config.parsing import read_settings
from purejaxdqn.config.settings import SAVE_OPTIONS, SETTINGS, Config, SaveOptions
from purejaxdqn.config.unused import get_unused_reason
from purejaxdqn.envs.registry import is_custom
from purejaxdqn.errors import InputError, require_package
from purejaxdqn.runtime import cluster
from purejaxdqn.runtime.layout import Layout, plan_layout
from purejaxdqn.runtime.machine import add_this_machine
from purejaxdqn.runtime.progress import ProgressDisplay, describe_hardware
from purejaxdqn.runtime.signals import defer_interrupts
from purejaxdqn.runtime.stopping import (
    SolvedFraction,
    StopCondition,
    StopWhen,
    get_solved_fraction,
    make_stop_condition,
)
from purejaxdqn.runtime.training import Training, delete_unneeded_checkpoints
from purejaxdqn.storage.checkpoint import find_latest_checkpoint, read_merges_frames
from purejaxdqn.storage.initial_params import load_initial_params
from purejaxdqn.storage.loading import load_finished_run
from purejaxdqn.storage.metric_logs import Logger
from purejaxdqn.storage.result import Result
from purejaxdqn.storage.run_directory import PathLike, RunDirectory, RunRecord


def run(
    config: Config,
    seeds: int | None = None,
    *,
    out: PathLike | None = None,
    callback: Logger | None = None,
    stop_when: StopWhen = None,
    progress: bool = True,
    **overrides: Any,
) -> Result:
    """Train independent agents on every core, or on every accelerator.

    After `jax.distributed.initialize`, make the same call in each process to divide the seeds.

    Args:
        config: the settings.
        seeds: the number of agents. By default, `config.seeds`.
        out: a directory for checkpoints and results. Without one, nothing is written.
        callback: called in this thread with the `Metrics` of each logging interval, in order.
        stop_when: called after `callback`, with the same `Metrics`. If it returns True, the run
            finishes at that interval, and its score is measured on fresh episodes.
        progress: whether to show the plan and the progress on stderr.
        overrides: `checkpoint_seconds`, `keep_state`, `tensorboard`, or settings of `Config`.
            `env`, `eval_env`, `network`, `optimizer` and `loss` may be objects, as in `make_train`.
            `dataset` may be a dict of arrays, or a Minari dataset.

    Returns:
        Every seed's parameters, scores and metrics.

    Raises:
        InputError: if a setting is invalid or has no effect, if `out` is in use, if the run
            does not fit in memory, if `dataset` is invalid, if `stop_when` returns neither a
            boolean nor None, or if `callback` or `stop_when` changes a variable that an
            environment in worker processes reads.
        EnvError: if the environment raises.
        OSError: if a file cannot be written.
        KeyboardInterrupt: after SIGINT or SIGTERM. With `out`, a checkpoint is saved first.
    """
    if seeds is not None:
        overrides["seeds"] = seeds
    custom = pop_custom_components(overrides)
    config, save_options = apply_overrides(config, SaveOptions(), overrides)
    custom = custom.allow_import(config)
    if out is None and save_options != SaveOptions():
        raise InputError(
            "`checkpoint_seconds`, `keep_state` and `tensorboard` need a directory; set `out`"
        )
    directory = None if out is None else RunDirectory(out)
    with contextlib.ExitStack() as stack:
        with cluster.synchronize_errors(), defer_interrupts():
            program, layout = prepare_program(
                config, custom, save_options, saves_checkpoints=directory is not None
            )
            load_initial_params(program)  # to reject `init_from` before the directory is created
            check_settings_are_used(overrides, [(program, program.config)])
            stop_condition = make_stop_condition(stop_when, program.config)
            if directory and cluster.is_leader():
                machines, fingerprints = add_this_machine([]), program.compute_fingerprints()
                record = RunRecord(
                    program.config,
                    save_options,
                    machines,
                    fingerprints,
                    get_solved_fraction(stop_when),
                )
                stack.enter_context(directory.claim(record))
            training = _make_training(
                program, layout, directory, save_options, stop_condition, progress
            )
            stack.callback(training.close)
        return training.finish(callback)[0]


def resume(
    run: PathLike,
    *,
    callback: Logger | None = None,
    stop_when: StopWhen = None,
    progress: bool = True,
    **overrides: Any,
) -> Result:
    """Finish an interrupted run from its checkpoint, or extend a run to a larger `total_steps`.

    Args:
        run: the run directory. Only a run with `keep_state` can be extended after it finishes.
        callback: called with the `Metrics` of each logging interval after the checkpoint.
        stop_when: as for `run`, from the first interval that no seed has passed. A run stores no
            function, so pass it again. It does store the command's --stop-when-solved.
        progress: whether to show the plan and the progress on stderr.
        overrides: a larger `total_steps`, `backend`, `checkpoint_seconds`, `keep_state` or
            `tensorboard`, and the run's custom objects again. Other settings must be unchanged.
            `dataset` is needed if the run's was an object or has moved, and must have its rows.
            A run that stopped early continues only with a `total_steps`, which may be its own.

    Returns:
        The result of the whole run. If there is nothing left to train, it is the stored result.

    Raises:
        InputError: if an override contradicts the run, if a file is missing or damaged, or if
            another process is writing to the directory.
        EnvError: if the environment raises.
        OSError: if a file cannot be written.
        KeyboardInterrupt: after SIGINT or SIGTERM. A checkpoint is saved first.
    """
    directory = RunDirectory(run)
    with contextlib.ExitStack() as stack:
        with cluster.synchronize_errors(), defer_interrupts():
            directory.read_record()  # raises before a lock file is created outside a run
            if cluster.is_leader():
                stack.enter_context(directory.lock())
            training_or_result = _prepare_resume(directory, overrides, stop_when, progress)
            if isinstance(training_or_result, Training):
                stack.callback(training_or_result.close)
        cluster.check_same_value("remaining work", type(training_or_result).__name__)
        if isinstance(training_or_result, Result):
            return training_or_result
        return training_or_result.finish(callback)[0]


@defer_interrupts()
def prepare_program(
    config: Config,
    custom: CustomComponents,
    save_options: SaveOptions,
    saves_checkpoints: bool,
    run_count: int = 1,
    resumed_from: Path | None = None,
) -> tuple[Program, Layout]:
    """Build and validate a program, and plan its layout.

    Args:
        config: the settings.
        custom: the objects that replace built-in components.
        save_options: checked for the optional packages that they need.
        saves_checkpoints: whether the runs save checkpoints.
        run_count: the number of runs that share the program.
        resumed_from: a checkpoint of one of those runs, if there is one.

    Raises:
        InputError, EnvError: as for `make_program` and `plan_layout`.
    """
    if save_options.tensorboard:
        require_package("tensorboard", "`tensorboard`")
    program = make_program(
        config,
        custom,
        merges_frames=resumed_from is None or read_merges_frames(resumed_from),
        checks_env=resumed_from is None,  # a check must not prevent a started run from finishing
    )
    return program, plan_layout(program, saves_checkpoints, run_count)


def pop_custom_components(overrides: dict[str, Any]) -> CustomComponents:
    """Remove from `overrides`, and return, the components that are objects and not names.

    A dataset leaves its name in `overrides`.
    """
    dataset = overrides.pop("dataset", None)
    components = {
        name: overrides.pop(name)
        for name in CustomComponents._fields
        if name in overrides and not isinstance(overrides[name], str)
    }
    if dataset is not None:
        overrides["dataset"] = get_dataset_name(dataset)
    return CustomComponents(
        **components, dataset=dataset if is_custom(overrides.get("dataset")) else None
    )


def apply_overrides(
    config: Config, save_options: SaveOptions, overrides: dict[str, Any]
) -> tuple[Config, SaveOptions]:
    """Return copies of `config` and `save_options`, each with its share of `overrides`.

    Raises:
        InputError: if a name is unknown, or a value is invalid.
    """
    known_fields = SETTINGS | SAVE_OPTIONS
    for name in overrides:
        if name not in known_fields:
            raise InputError(f"unknown setting {name!r}{suggest_setting(name, known_fields)}")
    settings = {name: value for name, value in overrides.items() if name in SETTINGS}
    options = {name: value for name, value in overrides.items() if name in SAVE_OPTIONS}
    return config.replace(**settings), dataclasses.replace(save_options, **options)


def check_settings_are_used(settings: Iterable[str], runs: list[tuple[Program, Config]]) -> None:
    """Raise `InputError` if one of the named `settings` has no effect on any of `runs`."""
    for name in settings:
        reasons = [
            get_unused_reason(
                name,
                config,
                program.env.spec.has_images,
                program.custom.has_fixed_learning_rate,
                program.env.spec.observations.has_continuous_leaves,
            )
            for program, config in runs
        ]
        # Disabling a feature that does not apply is harmless.
        is_disabled = all(getattr(config, name, None) is False for _, config in runs)
        if all(reasons) and not is_disabled:
            raise InputError(f"`{name}` would change nothing {reasons[0]}")


def _prepare_resume(
    directory: RunDirectory, overrides: dict[str, Any], stop_when: StopWhen, progress: bool
) -> Training | Result:
    """Validate `overrides`. Return the remaining training, or the result if there is none."""
    record, finished_steps = directory.read_record(), directory.read_finished_steps()
    # Even names: passing an import path again permits it.
    envs = {name: overrides.pop(name, None) for name in ENV_SETTINGS}
    dataset = overrides.pop("dataset", None)  # its fingerprint identifies it, and not its name
    if dataset is not None and record.config.dataset is None:
        raise InputError("`dataset` contradicts the run, which was started without one")
    custom = pop_custom_components(overrides)._replace(**envs, dataset=dataset)
    custom = custom.match_stored(record.config, compare_params=True)
    # The user may have edited config.toml, so its settings count as overrides too.
    requested = read_settings(directory.config, as_written=True) | overrides
    _check_resume_settings(record.config, requested, finished_steps, argument_names=overrides)
    config, save_options = apply_overrides(record.config, record.save_options, requested)

    has_stopped_early = directory.has_stopped_early()
    has_new_total = "total_steps" in overrides or config.total_steps != record.config.total_steps
    if config.total_steps == finished_steps or (has_stopped_early and not has_new_total):
        if save_options.tensorboard and not record.save_options.tensorboard:
            raise InputError(
                f"cannot enable `tensorboard`: the run in {directory.path} has already finished"
            )
        result = load_finished_run(directory.path)
        if cluster.is_leader():
            delete_unneeded_checkpoints(directory, save_options)
        return result
    checkpoint_path = find_latest_checkpoint(directory.checkpoints)
    if finished_steps and checkpoint_path is None:
        raise InputError(
            f"`total_steps` cannot extend {directory.path}: it finished without `keep_state`, "
            "so its replay buffer and optimiser state were not saved"
        )

    # The stored condition of a run that stopped early would stop it again at once.
    if stop_when is None and record.stop_when_solved and not has_stopped_early:
        stop_when = SolvedFraction(record.stop_when_solved)
    stop_condition = make_stop_condition(stop_when, config)
    program, layout = prepare_program(
        config, custom, save_options, saves_checkpoints=True, resumed_from=checkpoint_path
    )
    fingerprints = program.compute_fingerprints()
    check_same_components(fingerprints, record.fingerprints)
    training = _make_training(program, layout, directory, save_options, stop_condition, progress)
    if cluster.is_leader():
        machines = add_this_machine(record.machines)
        fraction = get_solved_fraction(stop_when)
        directory.write_record(
            RunRecord(config, save_options, machines, fingerprints, fraction, finished_steps)
        )
    return training


def _check_resume_settings(
    stored: Config,
    requested: dict[str, Any],
    finished_steps: int | None,
    argument_names: Container[str],
) -> None:
    """Reject changes to a stored run. A setting not in `argument_names` is from config.toml."""
    # An unfinished extension may be shortened, provided that it still extends the finished run.
    previous_total_steps = finished_steps or stored.total_steps
    for name, field in SETTINGS.items():
        stored_value = getattr(stored, name)
        value = validate_setting(field, requested.get(name, stored_value))
        is_extension = name == "total_steps" and value > previous_total_steps
        if value == stored_value or name == "backend" or is_extension:
            continue
        source = f"`{name}`" if name in argument_names else f"in its config.toml, {name}"
        raise InputError(
            f"{source} {json.dumps(value)} contradicts the run, which has "
            f"{json.dumps(stored_value)}; a resume can only increase `total_steps` or change "
            "`backend`"
        )


def _make_training(
    program: Program,
    layout: Layout,
    directory: RunDirectory | None,
    save_options: SaveOptions,
    stop_condition: StopCondition | None,
    progress: bool,
) -> Training:
    """Print the plan of a single run, and compile it."""
    config = program.config
    display = ProgressDisplay(progress and cluster.is_leader())
    display.print_line(
        f"Training {config.algorithm} on {config.env if config.has_env else 'a dataset'}: "
        f"{format_count(config.seeds, 'seed')} of {config.total_steps:,} "
        f"{'updates' if config.offline else 'steps'}, on {describe_hardware(layout)}"
    )
    if program.dataset is not None:
        display.print_line(f"The dataset has {program.dataset.describe()}")
    if directory:
        display.print_line(f"Writing to {directory.path}")
    return Training(program, layout, [(config, directory)], save_options, display, stop_condition)
