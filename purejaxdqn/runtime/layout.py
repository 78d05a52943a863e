"""Choose how to distribute seeds over the hardware, and check that they fit in its memory."""

import dataclasses
import math

import jax

from purejaxdqn.algorithms.metrics import METRIC_NAMES, make_log_schedule
from purejaxdqn.algorithms.program import MemoryEstimate, Program
from purejaxdqn.errors import InputError
from purejaxdqn.runtime import cluster, machine

CPU_VMAP_WIDTH = 8  # for a small network
MAX_SMALL_UPDATE_SIZE = 200_000  # the parameter count times the columns of an update's matmuls
WORKER_PROCESS_BYTES = 10**9  # for importing JAX and compiling
MIN_SEEDS_PER_PROCESS = 32  # in a sweep, to amortise a worker's start-up and compilation
MAX_CONCURRENT_RUNS = 128  # limited, because each run keeps files open
MEMORY_SETTINGS = (
    "seeds",
    "buffer_size",
    "hidden",
    "batch_size",
    "num_envs",
    "eval_episodes",
    "recurrent_size",
    "frame_stack",
    "ensemble_size",
)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The distribution of seeds over the hardware. A group is the seeds of one compiled call.

    Attributes:
        width: the number of a group's seeds on each device, which train under `vmap`.
        worker_count: the number of groups that train concurrently, each in a separate thread.
        offloads_groups: whether the device holds one group at a time, and the host the others.
        run_count: the number of a sweep's runs that train concurrently.
        device_count: the number of devices that each group is sharded over.
        uses_processes: whether each worker is a separate process, as Python environments need.
        spare_process_count: how many more processes each worker may start for a slow environment's
            instances, on the cores and in the memory that the workers leave free.
    """

    width: int
    worker_count: int
    offloads_groups: bool = False
    run_count: int = 1
    device_count: int = 1
    uses_processes: bool = False
    spare_process_count: int = 0

    @property
    def group_size(self) -> int:
        """The number of seeds in a group."""
        return self.width * self.device_count


def plan_layout(program: Program, saves_checkpoints: bool, run_count: int = 1) -> Layout:
    """Choose a layout, without allocating or compiling anything.

    Args:
        program: the program that all the runs share.
        saves_checkpoints: whether the runs save checkpoints, which copy the state in memory.
        run_count: the number of runs to train. The layout may train fewer at a time.

    Raises:
        InputError: if one run does not fit in host memory, or one seed in device memory.
    """
    spec, memory = program.env.spec, program.estimate_memory()
    run_bytes = _estimate_run_bytes(program, memory, saves_checkpoints)
    local_seed_count = cluster.get_max_local_seed_count(program.config.seeds)
    cpu_count = machine.get_cpu_count()
    free_host_bytes = machine.get_free_host_bytes()
    free_device_bytes = machine.get_free_device_bytes()
    if free_device_bytes is None:
        _check_memory(memory.shared, free_host_bytes, "memory for `dataset`")
        free_host_bytes -= memory.shared
    else:
        _check_memory(memory.shared, free_device_bytes, "memory on the accelerator for `dataset`")
        free_device_bytes -= memory.shared

    def limit_run_count(useful_count: int) -> int:
        max_in_memory = free_host_bytes // (run_bytes + program.config.seeds * memory.scratch)
        return max(1, min(useful_count, run_count, MAX_CONCURRENT_RUNS, max_in_memory))

    # An accelerator waits for a Python environment at each step. Only a network for images is
    # large enough to gain from it nonetheless.
    if spec.steps_in_python and (free_device_bytes is None or not spec.has_images):
        concurrent_runs = limit_run_count(
            math.ceil(MIN_SEEDS_PER_PROCESS * cpu_count / local_seed_count)
        )
        spare_bytes = free_host_bytes - concurrent_runs * run_bytes
        # A process has a dataset as it was pickled, as arrays, and in its buffers.
        max_processes = max(
            1, spare_bytes // (WORKER_PROCESS_BYTES + memory.scratch + 3 * memory.shared)
        )
        worker_count = min(cpu_count, concurrent_runs * local_seed_count, max_processes)
        layout = Layout(
            width=1, worker_count=worker_count, run_count=concurrent_runs, uses_processes=True
        )
        working_bytes = worker_count * memory.scratch
    elif free_device_bytes is None:
        width = _choose_cpu_width(program)
        concurrent_runs = limit_run_count(math.ceil(cpu_count * width / local_seed_count))
        group_count = math.ceil(concurrent_runs * local_seed_count / width)
        # One device: threads already use every core, and sharding would change the rounding.
        layout = Layout(width, worker_count=min(cpu_count, group_count), run_count=concurrent_runs)
        padding_seed_count = group_count * width - concurrent_runs * local_seed_count
        working_bytes = (
            layout.worker_count * width * memory.scratch + padding_seed_count * memory.state
        )
    else:
        seed_bytes = 2 * (memory.state + memory.scratch)  # doubled, to allow for XLA's copies
        _check_memory(seed_bytes, free_device_bytes, "memory on the accelerator for a single seed")
        max_width = free_device_bytes // seed_bytes
        concurrent_runs = limit_run_count(jax.local_device_count() * max_width // local_seed_count)
        layout = _plan_accelerator_layout(
            concurrent_runs, concurrent_runs * local_seed_count, max_width
        )
        working_bytes = 0
    _check_memory(run_bytes + working_bytes, free_host_bytes, "memory")
    if not spec.steps_in_python:
        return layout
    free_process_count = (free_host_bytes - layout.run_count * run_bytes) // WORKER_PROCESS_BYTES
    processes_per_worker = max(min(cpu_count, free_process_count) // layout.worker_count, 1)
    return dataclasses.replace(layout, spare_process_count=processes_per_worker - 1)


def _estimate_run_bytes(program: Program, memory: MemoryEstimate, saves_checkpoints: bool) -> int:
    """Return the host memory for the states and metrics of all the seeds of one run."""
    metric_count = len(METRIC_NAMES) + len(program.extra_metric_names)
    seed_bytes = memory.state + 4 * metric_count * len(make_log_schedule(program.config).steps)
    if saves_checkpoints:
        # A checkpoint gathers one copy, and Orbax makes another of everything but the frames.
        seed_bytes = 3 * seed_bytes - memory.frames
        if program.env.spec.steps_in_python:
            seed_bytes += memory.state  # for a `Snapshot`
    return program.config.seeds * seed_bytes


def _choose_cpu_width(program: Program) -> int:
    """Use `vmap` for a small network, whose time is dominated by the overhead of each operation.

    The width affects rounding, so it depends only on the settings, and never on the machine.
    """
    config = program.config
    column_count = max(config.update_schedule.batch_size, 32) * program.columns_per_example
    is_small = program.param_count * column_count <= MAX_SMALL_UPDATE_SIZE
    can_vectorize = config.backend != "triton" and not program.env.spec.is_on_host
    return CPU_VMAP_WIDTH if is_small and can_vectorize else 1


def _plan_accelerator_layout(run_count: int, seed_count: int, max_width: int) -> Layout:
    """Divide `seed_count` seeds evenly into the minimum number of groups that fit."""
    device_count = min(jax.local_device_count(), seed_count)
    group_count = math.ceil(seed_count / (device_count * max_width))
    return Layout(
        width=math.ceil(seed_count / (device_count * group_count)),
        worker_count=1,
        offloads_groups=group_count > 1,
        run_count=run_count,
        device_count=device_count,
    )


def _check_memory(required_bytes: int, free_bytes: int, description: str) -> None:
    if required_bytes > free_bytes:
        settings = ", ".join(f"`{name}`" for name in MEMORY_SETTINGS)
        raise InputError(
            f"this run needs about {required_bytes / 1e9:,.1f} GB of {description}, and "
            f"{free_bytes / 1e9:,.1f} GB is free; lower one of {settings}, or raise `log_every`"
        )
