"""SIGKILL and resume a run at random times, then compare it with an uninterrupted run."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import make_train_command, read_summary, run_child

CHECKPOINT_SECONDS = 3


def list_partial_checkpoints(run_directory: Path) -> set[Path]:
    """Return the checkpoints in `run_directory` that have been started and not committed."""
    return set(run_directory.glob("checkpoints/*.tmp"))


def start_and_kill(
    command: list[str], run_directory: Path, waits_for_save: bool, max_delay_seconds: float
) -> bool:
    """Start `command`, and kill it at a random time.

    Args:
        command: trains in `run_directory`.
        run_directory: polled for the start of training and of a checkpoint.
        waits_for_save: whether to wait, after the delay, until a checkpoint is being written.
        max_delay_seconds: of the kill, from the start of training.

    Returns:
        Whether the kill left a partial checkpoint.
    """
    stale_checkpoints, start_time = list_partial_checkpoints(run_directory), time.time()

    def is_training() -> bool:
        metrics_path = run_directory / "metrics.csv"
        return metrics_path.exists() and metrics_path.stat().st_mtime > start_time

    def is_saving() -> bool:
        return any(
            path not in stale_checkpoints or path.stat().st_mtime > start_time
            for path in list_partial_checkpoints(run_directory)
        )

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        # Delay from the start of training, so that the kills do not all fall in compilation.
        while child.poll() is None and not is_training():
            time.sleep(0.01)
        time.sleep(random.uniform(0, max_delay_seconds))
        while waits_for_save and child.poll() is None and not is_saving():
            time.sleep(0.005)
        time.sleep(random.uniform(0, 0.2))
        if child.poll() is not None:
            sys.exit(f"the run exited with status {child.returncode} before a kill; lower --kills")
        child.kill()
    return is_saving()


def compare_runs(actual: Path, expected: Path) -> bool:
    """Print which outputs of the directories `actual` and `expected` differ; return if none do."""
    is_equal_by_name = {
        name: (actual / name).read_bytes() == (expected / name).read_bytes()
        for name in ("policies.safetensors", "metrics.csv")
    }
    summaries = [read_summary(directory) | {"timing": None} for directory in (actual, expected)]
    is_equal_by_name["summary.json, except for timing"] = summaries[0] == summaries[1]
    for name, is_equal in is_equal_by_name.items():
        print(f"{name}: {'identical' if is_equal else 'DIFFERENT'}")
    return all(is_equal_by_name.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the directory of a run finished on this machine")
    parser.add_argument("--kills", type=int, default=20)
    arguments = parser.parse_args()
    max_delay_seconds = 1.8 * read_summary(arguments.run)["timing"]["train_s"] / arguments.kills

    with tempfile.TemporaryDirectory() as directory:
        run_directory = Path(directory, "run")
        command = make_train_command(
            f"--config={arguments.run / 'config.toml'}",
            f"--checkpoint-seconds={CHECKPOINT_SECONDS}",
            f"--out={run_directory}",
        )
        for number in range(1, arguments.kills + 1):
            waits_for_save = number % 3 == 0
            was_saving = start_and_kill(command, run_directory, waits_for_save, max_delay_seconds)
            label = f"kill {number}, during a save" if was_saving else f"kill {number}"
            checkpoints = sorted(path.name for path in run_directory.glob("checkpoints/*"))
            print(f"{label}: {checkpoints}", flush=True)
            command = make_train_command("--resume", run_directory)
        run_child(command)
        sys.exit(0 if compare_runs(run_directory, arguments.run) else 1)
