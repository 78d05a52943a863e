"""Export a run's best seed to ONNX, and score it in a virtual environment without JAX."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import CHILD_SCRIPTS, make_virtualenv, run_child
from purejaxdqn import load_policy

EPISODE_COUNT = 100
SOLVED_RETURN = 475
MAX_RELATIVE_ERROR = 1e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "run", type=Path, help="a finished run on CartPole, with velocities or without"
    )
    run_directory = parser.parse_args().run

    python = make_virtualenv("no-jax", "onnxruntime", "gymnasium")
    with tempfile.TemporaryDirectory() as directory:
        model_path, script = Path(directory, "policy.onnx"), CHILD_SCRIPTS / "exported_policy.py"
        run_child(
            [sys.executable, "-m", "purejaxdqn", "export", run_directory, "--out", model_path]
        )
        stdout, _ = run_child([python, script, model_path, str(EPISODE_COUNT)])
    rollouts, policy = json.loads(stdout), load_policy(run_directory)

    expected_q = []
    for observations in rollouts["observations"]:
        policy.reset()
        expected_q.extend(map(policy.q_values, observations))
    error = np.max(np.abs(np.subtract(rollouts["q_values"], expected_q)) / np.abs(expected_q))
    mean_return = np.mean(rollouts["returns"])
    print(f"seed {policy.seed}: mean return {mean_return:.1f} over {EPISODE_COUNT} episodes")
    print(f"maximum relative error of a Q-value, over {len(expected_q):,} states: {error:.1e}")
    sys.exit(0 if mean_return >= SOLVED_RETURN and error <= MAX_RELATIVE_ERROR else 1)
