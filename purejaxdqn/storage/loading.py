"""Load a run from its directory."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax.traverse_util import unflatten_dict

from purejaxdqn.config.settings import Config, drop_derived_settings
from purejaxdqn.errors import InputError
from purejaxdqn.networks.q_network import Params
from purejaxdqn.storage.files import compute_file_digest, wrap_read_errors
from purejaxdqn.storage.metric_logs import read_csv_log
from purejaxdqn.storage.migrations import upgrade_summary
from purejaxdqn.storage.result import Policies, Result
from purejaxdqn.storage.run_directory import (
    PathLike,
    RunDirectory,
    get_finished_steps,
    read_versioned_json,
)
from purejaxdqn.storage.sweep_directory import is_sweep
from purejaxdqn.storage.timing import Timing
from purejaxdqn.storage.transaction import get_backup_directory
from purejaxdqn.storage.unfinished import load_unfinished_run


def load_run(folder: PathLike) -> Result:
    """Load the result of a run. Nothing that the run names is imported or executed.

    Args:
        folder: the run directory, written by this release or an earlier one.

    Returns:
        The stored result. During an extension, that is the result from before it. For an
        interrupted or running run, it is that of the latest checkpoint: `is_finished` is False,
        and `eval_return` is NaN for a seed that was not evaluated at its entry of `seed_steps`.

    Raises:
        InputError: if `folder` is not a run, has neither a result nor a checkpoint, or has a
            damaged file.
    """
    unfinished = None if is_sweep(folder) else load_unfinished_run(RunDirectory(folder))
    return unfinished or load_finished_run(folder)


def load_finished_run(folder: PathLike) -> Result:
    """Return `load_run(folder)`, but raise `InputError` if the run has not finished."""
    if is_sweep(folder):
        raise InputError(f"{folder} is a sweep; load one of the runs inside it, or compare it")
    directory = RunDirectory(folder)
    record = directory.read_record()
    summary = _read_summary(directory)
    policies = _load_policies(directory, summary)
    seed_count = policies.config.seeds
    with wrap_read_errors(directory.summary):
        env_steps, extra_metric_names = summary["env_steps"], tuple(summary["loss_metrics"])
        updates, target_syncs = summary["updates"], summary["target_syncs"]
        timing = Timing.from_json(summary["timing"])
        best_step = np.array(summary["best_step"], np.int32).reshape(seed_count)
        initial_return = np.array(summary["initial_return"], np.float32).reshape(seed_count)
    best_params: Params = {}
    if best_digest := summary["best_policies_sha256"]:
        best_params = _read_params(
            directory.best_policies, best_digest, get_finished_steps(summary)
        )
    with wrap_read_errors(directory.metrics):
        metrics = read_csv_log(directory.metrics, seed_count, env_steps, extra_metric_names)
        if not (metrics.step[:, -1] == env_steps).all():
            raise ValueError(f"it has no row for the run's last step, {env_steps:,}")
    return Result(
        config=policies.config,
        eval_return=policies.eval_return,
        params=policies.params,
        best_seed=policies.best_seed,
        metrics=metrics,
        env_steps=env_steps,
        updates=updates,
        target_syncs=target_syncs,
        timing=timing,
        folder=directory.path,
        best_params=best_params,
        best_step=best_step,
        initial_return=initial_return,
        machines=record.machines,
        has_diverged=policies.has_diverged,
    )


def read_policies(directory: RunDirectory) -> Policies:
    """Load only the final parameters and scores of the run in `directory`.

    Raises:
        InputError: as for `load_finished_run`.
    """
    directory.read_record()  # raises if this is not a run directory
    return _load_policies(directory, _read_summary(directory))


def _read_summary(directory: RunDirectory) -> dict[str, Any]:
    if not directory.summary.exists():
        raise InputError(
            f"{directory.path} has not finished: it has no {directory.summary.name} yet"
        )
    with wrap_read_errors(directory.summary):
        return upgrade_summary(read_versioned_json(directory.summary))


def _load_policies(directory: RunDirectory, summary: dict[str, Any]) -> Policies:
    with wrap_read_errors(directory.summary):
        config = Config.from_stored(drop_derived_settings(summary["config"]))
        eval_return = np.array(summary["eval_return"], np.float32).reshape(config.seeds)
        best_seed, digest = summary["best_seed"], summary["policies_sha256"]
        finished_steps = get_finished_steps(summary)
        seed_steps = np.full(config.seeds, summary["env_steps"], np.int32)
        diverged = None if config.has_score else np.isin(range(config.seeds), summary["diverged"])
    params = _read_params(directory.policies, digest, finished_steps)
    return Policies(
        config, eval_return, params, best_seed, seed_steps=seed_steps, has_diverged=diverged
    )


def _read_params(path: Path, expected_digest: str, finished_steps: int) -> Params:
    """Load the file with `expected_digest`: `path`, or its backup during a transaction."""
    backup_path = get_backup_directory(path.parent, finished_steps) / path.name
    with wrap_read_errors(path):
        if backup_path.exists() and compute_file_digest(backup_path) == expected_digest:
            path = backup_path
        elif compute_file_digest(path) != expected_digest:
            raise ValueError("it does not match the checksum in summary.json")
        return unflatten_dict(safetensors.numpy.load_file(path), sep=".")
