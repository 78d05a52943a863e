"""The available cores and memory account for cgroup limits and for other users of a GPU."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from purejaxdqn.runtime import machine

GB = 10**9
CGROUP_FILES = {
    "v2, nested": {
        "/proc/self/cgroup": "0::/slurm/job_7/step_0",
        "/sys/fs/cgroup/slurm/job_7/memory.max": GB,
        "/sys/fs/cgroup/slurm/job_7/memory.current": GB // 2,
        "/sys/fs/cgroup/slurm/job_7/memory.stat": f"anon 9\ninactive_file {GB // 4}",
        "/sys/fs/cgroup/slurm/job_7/cpu.max": "250000 100000",
        "/sys/fs/cgroup/slurm/job_7/step_0/memory.max": "max",
        "/sys/fs/cgroup/slurm/job_7/step_0/cpu.max": "max 100000",
    },
    "v1, in a container": {
        "/proc/self/cgroup": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/",
        "/sys/fs/cgroup/memory/memory.limit_in_bytes": GB,
        "/sys/fs/cgroup/memory/memory.usage_in_bytes": GB // 2,
        "/sys/fs/cgroup/memory/memory.stat": f"total_active_file {GB // 4}",
        "/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 300_000,
        "/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100_000,
    },
}


@pytest.mark.parametrize("files", CGROUP_FILES.values(), ids=CGROUP_FILES)
def test_cgroups_limit_memory_and_cores(monkeypatch, files):
    def read_text(path):
        if path.as_posix() not in files:
            raise FileNotFoundError(path)
        return f"{files[path.as_posix()]}\n"

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_text", read_text)
        patch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
        patch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=99 * GB))
        assert (machine.get_free_host_bytes(), machine.get_cpu_count()) == (0.75 * GB, 3)


def test_gpu_memory_of_other_processes_is_not_free(monkeypatch):
    class FakeDriver:
        def __getattr__(self, name):
            return lambda *_: machine.CUDA_SUCCESS

        def cuMemGetInfo_v2(self, free_bytes, total_bytes):
            free_bytes.contents.value = 5 * GB
            return machine.CUDA_SUCCESS

    stats = {"bytes_limit": 60 * GB, "bytes_in_use": GB, "pool_bytes": 2 * GB}
    gpu = SimpleNamespace(platform="gpu", local_hardware_id=0, memory_stats=lambda: stats)
    monkeypatch.setattr("jax.local_devices", lambda: [gpu])
    monkeypatch.setattr("ctypes.CDLL", lambda _: FakeDriver())
    assert machine.get_free_device_bytes() == 6 * GB
