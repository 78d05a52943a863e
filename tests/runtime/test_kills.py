"""A run survives SIGKILL, SIGTERM and a full disk, each in a real process."""

import dataclasses
import signal
import subprocess
import sys

import pytest
from helpers import SMALL, TRAIN, kill_when, read_directory

from purejaxdqn import resume
from purejaxdqn.config.parsing import format_toml

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")

LONG = dataclasses.replace(SMALL, seeds=9, total_steps=200_000, log_every=5_000, eval_every=50_000)

# Only a checkpoint's arrays exceed 20 kB.
FILE_SIZE_LIMIT_SCRIPT = """
import resource, sys
from purejaxdqn.cli.main import main

resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
sys.exit(main())
"""


def run_train_command(*flags):
    subprocess.run([*TRAIN, *map(str, flags)], check=True, capture_output=True)


def test_repeatedly_killed_run_matches_uninterrupted_run(tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # so that the child processes compile as a user's do
    directory, config_file = tmp_path / "killed", tmp_path / "long.toml"
    config_file.write_text(format_toml(LONG))
    expected_directory = tmp_path / "uninterrupted"
    run_train_command("--config", config_file, "--out", expected_directory)

    def kill_at_file(pattern, signal_number, *flags):
        return kill_when(lambda: any(directory.glob(pattern)), signal_number, *flags)

    flags = "--config", config_file, "--out", directory, "--checkpoint-seconds", 0.1
    kill_at_file("run.json", signal.SIGKILL, *flags)  # before the first checkpoint
    kill_at_file("checkpoints/2*", signal.SIGKILL, "--resume", directory)  # during a save
    status, stderr = kill_at_file("checkpoints/3", signal.SIGTERM, "--resume", directory)
    assert status == 130
    assert f"--resume {directory}" in stderr

    run_train_command("--resume", directory, "--checkpoint-seconds", 60)
    for name in ("metrics.csv", "policies.safetensors"):
        assert (directory / name).read_bytes() == (expected_directory / name).read_bytes()


def test_full_disk_preserves_previous_checkpoint(run_copy):
    checkpoint_files = read_directory(run_copy / "checkpoints")
    arguments = "train", "--resume", run_copy, "--total-steps", "3000"
    process = subprocess.run(
        [sys.executable, "-B", "-c", FILE_SIZE_LIMIT_SCRIPT, *arguments],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 1
    assert "error: cannot write" in process.stderr
    assert f"--resume {run_copy}" in process.stderr
    assert "Traceback" not in process.stderr
    assert read_directory(run_copy / "checkpoints") == checkpoint_files
    assert resume(run_copy, progress=False).env_steps == 3_000
