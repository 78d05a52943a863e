"""The cores and memory that this process may use, and a description of its machine."""

import ctypes
import math
import os
import platform
from importlib import metadata
from typing import Any

import jax

import purejaxdqn
from purejaxdqn import cgroups

RECORDED_PACKAGES = ("jax", "jaxlib", "flax", "optax", "gymnax", "numpy", "orbax-checkpoint")
CUDA_SUCCESS = 0


def get_default_device() -> Any:
    """Return JAX's first local device."""
    return jax.local_devices()[0]


def get_cpu_count() -> int:
    """Return the number of cores that the CPU affinity and the cgroup quota allow."""
    has_affinity = hasattr(os, "sched_getaffinity")
    core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count()
    return math.ceil(min(core_count or 1, cgroups.get_cpu_quota()))


def get_free_host_bytes() -> int:
    """Return the available host memory, within the cgroup limit."""
    return cgroups.get_available_bytes()


def get_free_device_bytes() -> int | None:
    """Return the minimum free memory over the local accelerators, or None if there are none."""
    if get_default_device().platform == "cpu":
        return None
    return min(map(_get_allocatable_bytes, jax.local_devices()))


def describe_machine() -> dict[str, Any]:
    """Return the package versions and the hardware, as an entry of `machines` in `run.json`."""
    return {
        "versions": {
            "purejaxdqn": purejaxdqn.__version__,
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in RECORDED_PACKAGES},
        },
        "device": get_default_device().device_kind,
        "devices": jax.device_count(),
        "cores": get_cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def add_this_machine(machines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return `machines` followed by this machine's description, unless it is already listed."""
    description = describe_machine()
    return machines if description in machines else [*machines, description]


def _get_allocatable_bytes(device: Any) -> int:
    """Return how much more memory JAX can allocate on `device`."""
    if not (stats := device.memory_stats()):
        return get_free_host_bytes()
    # `bytes_limit` is a fraction of the GPU's total memory, and ignores other processes' usage.
    reserved_bytes = stats.get("pool_bytes", stats["bytes_in_use"])
    limit = min(stats["bytes_limit"], reserved_bytes + _get_driver_free_bytes(device))
    return int(limit - stats["bytes_in_use"])


def _get_driver_free_bytes(device: Any) -> float:
    """Return the memory that the CUDA driver reports free, or infinity if it cannot be queried."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return math.inf
    gpu, context = ctypes.c_int(), ctypes.c_void_p()
    if cuda.cuDeviceGet(ctypes.pointer(gpu), device.local_hardware_id) != CUDA_SUCCESS:
        return math.inf
    # JAX has already created the primary context, so this only increments its reference count.
    if cuda.cuDevicePrimaryCtxRetain(ctypes.pointer(context), gpu) != CUDA_SUCCESS:
        return math.inf
    free_bytes, total_bytes = ctypes.c_size_t(), ctypes.c_size_t()
    cuda.cuCtxPushCurrent_v2(context)
    status = cuda.cuMemGetInfo_v2(ctypes.pointer(free_bytes), ctypes.pointer(total_bytes))
    cuda.cuCtxPopCurrent_v2(ctypes.pointer(context))
    cuda.cuDevicePrimaryCtxRelease_v2(gpu)
    return free_bytes.value if status == CUDA_SUCCESS else math.inf
