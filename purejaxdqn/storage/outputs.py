"""Write the outputs of a finished run: its weights, its learning curve and its summary.

Each `result` here is a `Result`. That class imports this module, so it cannot be the annotation.
"""

from typing import Any

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict

from purejaxdqn.algorithms.custom.components import NO_CUSTOM_COMPONENTS
from purejaxdqn.algorithms.fingerprints import Fingerprints
from purejaxdqn.algorithms.metrics import LogSchedule
from purejaxdqn.algorithms.program import make_program
from purejaxdqn.config.env_params import to_json
from purejaxdqn.config.settings import Config, SaveOptions
from purejaxdqn.networks.q_network import Params
from purejaxdqn.statistics.intervals import Estimate
from purejaxdqn.statistics.scores import Scores
from purejaxdqn.storage.files import compute_file_digest, write_atomically, write_json
from purejaxdqn.storage.history import History
from purejaxdqn.storage.metric_logs import write_csv_log
from purejaxdqn.storage.run_directory import FORMAT_VERSION, RunDirectory, RunRecord
from purejaxdqn.storage.transaction import OUTPUT_NAMES, replace_outputs


def write_outputs(directory: RunDirectory, result: Any, curve_png: bytes | None = None) -> None:
    """Write the outputs in one transaction: after a failure or a kill, the previous ones load.

    Args:
        directory: the run directory. The caller holds its lock.
        result: the finished run.
        curve_png: the content of `learning_curve.png`. By default, it is rendered from `result`.
    """
    if curve_png is None:
        # Matplotlib is slow to import, and a run without a directory never needs it.
        from purejaxdqn.plotting.learning_curve import render_learning_curve

        curve_png = render_learning_curve(result)
    summary = _serialize_summary(result)
    with replace_outputs(directory.path, directory.read_finished_steps()) as staging_path:
        staging = RunDirectory(staging_path)
        write_atomically(staging.learning_curve, curve_png)
        for path, digest_key, params in (
            (staging.policies, "policies_sha256", result.params),
            (staging.best_policies, "best_policies_sha256", result.best_params),
        ):
            if params:  # a result from format 1 or 2 has no best parameters
                write_atomically(path, _serialize_params(params))
                summary[digest_key] = compute_file_digest(path)
        write_json(staging.summary, summary)


def write_finished_run(directory: RunDirectory, result: Any) -> None:
    """Write `result` to a new run `directory`: the record, the metrics and the outputs.

    Raises:
        InputError: if `directory` is in use, or cannot be created.
        OSError: if writing fails. The same `directory` can then be used for another attempt.
    """
    directory.require_unused()
    record = RunRecord(result.config, SaveOptions(), result.machines, _find_fingerprints(result))
    steps = result.metrics.step
    schedule = LogSchedule(steps[0], np.zeros(steps[0].shape, bool))  # the CSV needs only steps
    history = History(schedule, result.metrics.as_dict(), seed_steps=steps[:, -1])
    with directory.claim(record):
        try:
            write_csv_log(directory.metrics, history)
            write_outputs(directory, result)
        except BaseException:
            if not directory.summary.exists():
                for name in (directory.metrics.name, *OUTPUT_NAMES):
                    (directory.path / name).unlink(missing_ok=True)
            raise


def serialize_scores(returns: np.ndarray, scores: Scores) -> dict[str, Any]:
    """Return `returns`, of shape (seeds,), and their `scores`, as `summary.json` stores them."""
    mean, iqm = scores.mean, scores.iqm
    if np.isnan(mean.value):
        mean = iqm = Estimate(None)
    solved_share = scores.solved_share
    return {
        "eval_return": _serialize_returns(returns),
        "mean": _serialize_estimate(mean),
        "iqm": _serialize_estimate(iqm),
        "solved": scores.solved,
        "solved_share": None if solved_share is None else _serialize_estimate(solved_share),
        "worst_seed": scores.worst_seed,
        "diverged": scores.diverged,
    }


def serialize_scored_env(config: Config) -> dict[str, Any]:
    """Return the environment and the ε of the scores of `config`, as `summary.json` stores them."""
    return {
        "scored_env": config.scored_env,
        "scored_env_params": to_json(config.scored_env_params),
        "eval_epsilon": config.eval_epsilon,
    }


def _serialize_summary(result: Any) -> dict[str, Any]:
    """Return the content of `summary.json`, except the digests of the weights."""
    return {
        "format_version": FORMAT_VERSION,
        "config": result.config.as_dict(),
        **_serialize_final_scores(result),
        **serialize_scored_env(result.config),
        "final_info": {name: _serialize_returns(x) for name, x in result.final_info.items()},
        "best_seed": result.best_seed,
        "env_steps": result.env_steps,
        "stopped_early": result.stopped_early,
        "updates": result.updates,
        "target_syncs": result.target_syncs,
        "timing": result.timing.to_json(),
        "initial_return": _serialize_returns(result.initial_return),
        "best_step": result.best_step.tolist(),
        "loss_metrics": list(result.metrics.extras),
    }


def _serialize_final_scores(result: Any) -> dict[str, Any]:
    held_out = {name: _serialize_returns(values) for name, values in result.held_out.items()}
    if result.config.has_score:
        scores = serialize_scores(result.eval_return, result.scores)
    else:
        diverged = np.flatnonzero(result.diverged).tolist()
        no_scores = Scores(Estimate(np.nan), Estimate(np.nan), None, None, 0, diverged)
        scores = serialize_scores(result.eval_return, no_scores) | {"worst_seed": None}
    return scores | ({"held_out": held_out} if held_out else {})


def _serialize_estimate(estimate: Estimate) -> dict[str, Any]:
    return {"value": estimate.value, "low": estimate.low, "high": estimate.high}


def _serialize_returns(returns: np.ndarray) -> list[float | None]:
    # Convert through `str`, so that a float32 497.8 does not become 497.79998779296875.
    return [float(str(value)) if np.isfinite(value) else None for value in returns]


def _serialize_params(params: Params) -> bytes:
    # safetensors copies an array's buffer and ignores its strides, so it must be C-contiguous.
    arrays = {name: np.asarray(x, order="C") for name, x in flatten_dict(params, sep=".").items()}
    return safetensors.numpy.save(arrays)


def _find_fingerprints(result: Any) -> Fingerprints:
    """Compute them from the custom components of `result`, or read them from its directory."""
    if result.custom != NO_CUSTOM_COMPONENTS:
        program = make_program(
            result.config, result.custom, checks_env=False, selects_backend=False
        )
        return program.compute_fingerprints()
    if result.folder and RunDirectory(result.folder).record.exists():
        return RunDirectory(result.folder).read_record().fingerprints
    return {}
