"""Send SIGINT or SIGTERM in each phase of the train command, and time how soon it exits."""

import argparse
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import make_train_command

MAX_EXIT_SECONDS = 3.0
INTERRUPTED_STATUS = 130
LONG_TRAINING = "--seeds 64"
LONG_EVALUATION = "--seeds 2 --total-steps 10100 --hidden 512 512 --eval-episodes 200000"


class Phase(NamedTuple):
    """A part of the command's life, and when to signal it."""

    flags: str
    marker_file: str | None  # appears in the run directory when the delay starts
    min_delay_seconds: float
    max_delay_seconds: float


PHASES = {
    "start-up": Phase(LONG_TRAINING, None, 0.1, 2.2),
    "compiling": Phase(LONG_TRAINING, "run.json", 0, 3.5),
    "training": Phase(LONG_TRAINING, "metrics.csv", 0.1, 5),
    "evaluating": Phase(LONG_EVALUATION, "metrics.csv", 1, 4),
}


def interrupt_command(phase: Phase, delay_seconds: float, signal_number: int) -> tuple[float, bool]:
    """Start the command, and send it `signal_number` at `delay_seconds` into `phase`.

    Returns:
        The seconds until it exited, and whether it did so cleanly: with `INTERRUPTED_STATUS`, with
        no traceback and, if training had started, with a checkpoint.
    """
    with tempfile.TemporaryDirectory() as directory:
        run_directory = Path(directory, "run")
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(Path(directory, "cache"))}
        command = make_train_command(*phase.flags.split(), "--out", run_directory)
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as child:
            if phase.marker_file:
                while child.poll() is None and not (run_directory / phase.marker_file).exists():
                    time.sleep(0.01)
            time.sleep(delay_seconds)
            child.send_signal(signal_number)
            signal_time = time.perf_counter()
            _, stderr = child.communicate()
        seconds = time.perf_counter() - signal_time
        is_clean = child.returncode == INTERRUPTED_STATUS and "Traceback" not in stderr
        if phase.marker_file == "metrics.csv":
            is_clean &= (run_directory / "checkpoints/1").exists()
        return seconds, is_clean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", type=int, default=8, help="the number of signals in each phase")
    signal_count = parser.parse_args().each

    signals, passed = itertools.cycle((signal.SIGINT, signal.SIGTERM)), True
    for name, phase in PHASES.items():
        delays = np.linspace(phase.min_delay_seconds, phase.max_delay_seconds, signal_count)
        outcomes = [interrupt_command(phase, delay, next(signals)) for delay in delays]
        max_seconds = max(seconds for seconds, _ in outcomes)
        clean_count = sum(is_clean for _, is_clean in outcomes)
        summary = f"{clean_count} of {signal_count} clean, within {max_seconds:.2f} s"
        print(f"{name:12}{summary}", flush=True)
        passed &= clean_count == signal_count and max_seconds < MAX_EXIT_SECONDS
    sys.exit(0 if passed else 1)
