"""The memory and CPU limits of Linux control groups, such as those that Docker and SLURM set."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIP_FILE = Path("/proc/self/cgroup")
MOUNT_POINT = Path("/sys/fs/cgroup")
# The limit's file, the usage's file, and the prefix of the keys in memory.stat.
MEMORY_FILES = (
    ("memory.max", "memory.current", ""),  # cgroup v2
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # cgroup v1
)


def get_available_bytes() -> int:
    """Return the host memory that this process can still allocate."""
    return int(min(psutil.virtual_memory().available, _get_free_bytes()))


def _get_free_bytes() -> float:
    """Return the memory that the tightest limit leaves free, or infinity if there is no limit.

    The page cache counts as free, because the kernel evicts it on demand.
    """
    free_bytes = math.inf
    for group in _iterate_groups("memory"):
        for limit_file, usage_file, prefix in MEMORY_FILES:
            with contextlib.suppress(ValueError):  # the limit is absent, or is "max"
                limit = int(_read_text(group / limit_file))
                usage = int(_read_text(group / usage_file) or 0)
                used_bytes = usage - _read_page_cache_bytes(group, prefix)
                free_bytes = min(free_bytes, max(limit - used_bytes, 0))
    return free_bytes


def get_cpu_quota() -> float:
    """Return the tightest CPU limit as a number of cores, or infinity if there is no limit."""
    core_count = math.inf
    for group in _iterate_groups("cpu"):
        v1_values = [_read_text(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        v2_values = _read_text(group / "cpu.max").split()
        with contextlib.suppress(ValueError):  # the limit is absent, or is "max"
            quota, period = map(int, v2_values or v1_values)
            if quota > 0:  # in v1, -1 means no limit
                core_count = min(core_count, quota / period)
    return core_count


def _iterate_groups(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's group and its ancestors, whose limits all apply.

    In a container, the mount point is the container's group, and deeper paths may not exist.
    """
    for line in _read_text(MEMBERSHIP_FILE).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # v2 lists no controllers
            group = Path(path.lstrip("/"))
            for relative_path in (group, *group.parents):
                yield MOUNT_POINT / controllers / relative_path


def _read_page_cache_bytes(group: Path, prefix: str) -> int:
    stats = dict(line.split() for line in _read_text(group / "memory.stat").splitlines())
    return sum(int(stats.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))


def _read_text(path: Path) -> str:
    """Return the content of `path`, or "" if it cannot be read."""
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""
