"""Training on several devices, and in several processes that communicate over loopback."""

import contextlib
import dataclasses
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL, TRAIN

from purejaxdqn import run
from purejaxdqn.config.parsing import format_toml

LONG = dataclasses.replace(SMALL, seeds=21, total_steps=60_000, log_every=3_000, eval_every=30_000)
TIMEOUT_SECONDS = 300


def make_open_mpi_5_variables(rank, size, local_size):
    return {
        "OMPI_VERSION": "5.0.11",
        "PMIX_NAMESPACE": f"prterun-{os.getpid()}@1",
        "OMPI_COMM_WORLD_RANK": str(rank),
        "OMPI_COMM_WORLD_LOCAL_RANK": str(rank),
        "OMPI_COMM_WORLD_SIZE": str(size),
        "OMPI_COMM_WORLD_LOCAL_SIZE": str(local_size),
    }


def make_coordinator_flags():
    """Return the flags that join two processes on a free loopback port, for each process."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return [["--coordinator", address, "--processes", 2, "--process-id", rank] for rank in (0, 1)]


@contextlib.contextmanager
def start_train_command(*flags, device_count=1, variables=None):
    cpu_variables = {"JAX_NUM_CPU_DEVICES": str(device_count), "JAX_PLATFORMS": "cpu"}
    with subprocess.Popen(
        [*TRAIN, *map(str, flags)],
        env=os.environ | cpu_variables | (variables or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_killed_cluster_resumes_to_single_process_result(tmp_path):
    """Open MPI 5 launches the first two processes, and `--coordinator` joins the next two."""
    directory, config_file = tmp_path / "cluster", tmp_path / "long.toml"
    config_file.write_text(format_toml(LONG))
    flags = "--distributed", "--config", config_file, "--out", directory
    flags += "--checkpoint-seconds", 0.1
    with (
        start_train_command(*flags, variables=make_open_mpi_5_variables(0, 2, 2)) as leader,
        start_train_command(*flags, variables=make_open_mpi_5_variables(1, 2, 2)) as follower,
    ):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not any(directory.glob("checkpoints/*[0-9]")):
            assert leader.poll() is None, leader.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.005)
        follower.kill()
        assert any("lost contact" in line for line in leader.stderr)
    assert not (directory / "summary.json").exists()

    flags = "--resume", directory, "--checkpoint-seconds", 60
    leader_flags, follower_flags = make_coordinator_flags()
    with (
        start_train_command(*flags, *leader_flags, device_count=2) as leader,
        start_train_command(*flags, *follower_flags, device_count=2) as follower,
    ):
        stdout, stderr = leader.communicate(timeout=TIMEOUT_SECONDS)
        follower_stdout, _ = follower.communicate(timeout=TIMEOUT_SECONDS)
    assert (leader.returncode, follower.returncode) == (0, 0), stderr
    assert "Resuming from a checkpoint" in stderr
    assert "Greedy return" in stdout
    assert "Greedy return" not in follower_stdout
    machines = json.loads((directory / "run.json").read_text())["machines"]
    assert [machine["devices"] for machine in machines] == [2, 4]

    expected_directory = run(LONG, out=tmp_path / "single", progress=False).folder
    for name in ("metrics.csv", "policies.safetensors"):
        assert (directory / name).read_bytes() == (expected_directory / name).read_bytes()


def test_input_error_in_one_process_stops_both(run_copy):
    leader_flags, follower_flags = make_coordinator_flags()
    with (
        start_train_command("--resume", run_copy, *leader_flags) as leader,
        start_train_command("--resume", run_copy, *follower_flags, "--lr", 0.5) as follower,
    ):
        for process in (leader, follower):
            _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
            assert process.returncode == 2
            assert "--lr 0.5 contradicts the run" in stderr


# The number of devices is fixed when JAX starts, so this needs a new process.
SHARDING_SCRIPT = """
import sys
import jax, numpy as np
from helpers import SMALL
from purejaxdqn import make_train, run
from purejaxdqn.runtime import machine

expected = np.load(sys.argv[1])

keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), np.arange(4))
mesh = jax.sharding.Mesh(jax.devices(), "seeds")
keys = jax.device_put(keys, jax.sharding.NamedSharding(mesh, jax.P("seeds")))
kernels = jax.jit(jax.vmap(make_train(SMALL)))(keys).params["head"]["kernel"]
assert [shard.data.shape[0] for shard in kernels.addressable_shards] == [2, 2]
np.testing.assert_allclose(kernels, expected, atol=1e-3)

machine.get_free_device_bytes = lambda: 10**9  # selects the layout of an accelerator
kernels = run(SMALL, seeds=3).params["head"]["kernel"]
np.testing.assert_allclose(kernels, expected[:3], atol=1e-3)
"""


def test_sharded_seeds_match_single_device(tmp_path):
    expected_file = tmp_path / "expected.npy"
    np.save(expected_file, run(SMALL, seeds=4, progress=False).params["head"]["kernel"])
    subprocess.run(
        [sys.executable, "-c", SHARDING_SCRIPT, expected_file],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"},
        check=True,
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--processes 2", "together"),
        ("--coordinator localhost --processes 2 --process-id 0", "HOST:PORT"),
        ("--coordinator localhost:99999 --processes 2 --process-id 0", "HOST:PORT"),
        ("--coordinator localhost:9 --processes 2 --process-id 2", "below --processes 2"),
    ],
)
def test_invalid_cluster_flags_are_rejected_before_connecting(command, flags, message):
    status, _, stderr = command("train", *flags.split())
    assert status == 2
    assert message in stderr


def test_open_mpi_5_on_several_machines_requires_mpi4py(command, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | make_open_mpi_5_variables(0, 2, 1))
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    status, _, stderr = command("train", "--distributed")
    assert status == 2
    assert re.search("Open MPI 5.*pip install mpi4py", stderr)
