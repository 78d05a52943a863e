"""For one environment of each JAX suite: no host callback, and a bitwise resume after SIGKILL."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax

from benchmarks.harness import make_train_command, run_child
from benchmarks.validation.kills import compare_runs
from purejaxdqn import Config, make_train
from purejaxdqn.config.parsing import format_toml

ENV_IDS = {
    "pgx": "pgx/2048",
    "jumanji": "jumanji/Snake-v1",
    "craftax": "craftax/Craftax-Classic-Symbolic-v1",
    "navix": "navix/Navix-Empty-Random-6x6-v0",
    "xminigrid": "xminigrid/MiniGrid-EmptyRandom-6x6",
}
SETTINGS = {"seeds": 1, "total_steps": 10_000, "hidden": (32,), "eval_episodes": 4}


def kill_after_checkpoint(command: list[str], run_directory: Path) -> None:
    """Start `command`, and kill it once `run_directory` has a checkpoint after its first."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        while child.poll() is None and not any(run_directory.glob("checkpoints/[2-9]")):
            time.sleep(0.001)
        child.kill()
    if (run_directory / "summary.json").exists() or child.returncode >= 0:
        sys.exit(f"the run ended with status {child.returncode} before the kill")


def check_env(env_id: str, directory: Path) -> bool:
    """Train on `env_id` in `directory`, print the result of each check, and return if all pass."""
    config = Config.from_preset("tuned", env=env_id, **SETTINGS)
    has_callback = "callback" in str(jax.make_jaxpr(make_train(config))(jax.random.key(0)))
    print(f"{env_id}\nhost callbacks: {'PRESENT' if has_callback else 'none'}", flush=True)
    config_path, expected, actual = (
        directory / name for name in ("config.toml", "whole", "killed")
    )
    config_path.write_text(format_toml(config))
    run_child(make_train_command("--config", config_path, "--out", expected))
    flags = "--config", config_path, "--out", actual, "--checkpoint-seconds", 0.1
    kill_after_checkpoint(make_train_command(*flags), actual)
    run_child(make_train_command("--resume", actual, "--checkpoint-seconds", 60))
    return compare_runs(actual, expected) and not has_callback


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ENV_IDS, default=list(ENV_IDS))
    results = []
    for suite in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as directory:
            results.append(check_env(ENV_IDS[suite], Path(directory)))
    sys.exit(0 if all(results) else 1)
