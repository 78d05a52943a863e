"""Count the kernel launches and host synchronisations of training on an H100.

XLA compiles for a description of the GPU, so none is needed, but `pip install ".[cuda]"` is.
The results are counts, and do not measure a GPU's speed.
"""

import functools
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
from jax.experimental.topologies import get_topology_desc

from purejaxdqn import Config, Hyper, make_train
from purejaxdqn.algorithms import backends
from purejaxdqn.algorithms.evaluation import NEGLIGIBLE_DISCOUNT, STEPS_BETWEEN_CHECKS
from purejaxdqn.algorithms.inputs import count_updates
from purejaxdqn.algorithms.metrics import make_log_schedule
from purejaxdqn.algorithms.program import Program, make_program
from purejaxdqn.runtime.compilation import stack_trees

SEED_COUNT = 64
COMPUTE_CAPABILITY = 90
H100_SXM = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 80 * 2**30,
    "memory_bandwidth": 3352 * 10**9,
    "cuda_compute_capability": "{ major: 9 }",
}
# The HLO opcodes that launch no kernel.
FREE_OPCODES = re.compile(r"parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|.*-done")


class Executable(NamedTuple):
    """A compiled program, and how a run calls it."""

    hlo: str
    call_count: int
    waits_per_call: int  # of the Python code around the call


def compile_to_hlo(function: Callable[..., Any], *arguments: Any, **jit_options: Any) -> str:
    """Return the optimised HLO of `jit(function, **jit_options)(*arguments)` for an H100."""
    fields = " ".join(f"{name}: {value}" for name, value in H100_SXM.items())
    description = f'platform_name: "CUDA" gpu_device_info {{ {fields} }}'
    (gpu,) = get_topology_desc("h100", "cuda", topology="1x1x1", target_config=description).devices
    sharding = jax.sharding.SingleDeviceSharding(gpu)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )
    lowered = jax.jit(function, **jit_options).lower(*shapes)
    hlo = lowered.compile({"xla_gpu_autotune_level": 0}).as_text()  # autotuning needs a real GPU
    assert hlo is not None
    return hlo


def count_launches(hlo: str, branch_probability: float, trip_count: float) -> np.ndarray:
    """Return the expected [kernel launches, host waits] of one call of a compiled program.

    The host waits at each conditional, and at each iteration of a loop with no static trip count.

    Args:
        hlo: the program's text.
        branch_probability: of a conditional's branch with more launches.
        trip_count: of each loop that has no static one.
    """
    no_cost, one_launch, one_wait = np.zeros(2), np.array([1, 0]), np.array([0, 1])
    computations = {}
    for paragraph in hlo.split("\n\n"):
        header, *instructions = paragraph.strip().splitlines() or [""]
        computations[header.split(" ")[0]] = instructions

    def count_instruction(instruction: str) -> np.ndarray:
        match = re.search(r" ([a-z-]+)\(", instruction)
        if not match or FREE_OPCODES.fullmatch(opcode := match[1]):
            return no_cost
        if opcode not in ("while", "conditional", "call"):
            return one_launch
        if static_count := re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction):
            body = re.findall(r"body=(%[\w.-]+)", instruction)[0]
            return int(static_count[1]) * count_computation(body)
        names = re.findall(r"%[\w.-]+", instruction)
        callees = [count_computation(name) for name in names if name in computations]
        if opcode == "conditional":
            cheap, expensive = sorted(callees, key=lambda counts: counts[0])
            return one_wait + branch_probability * expensive + (1 - branch_probability) * cheap
        if opcode == "while":
            return trip_count * sum(callees, one_wait)
        return callees[0]

    def count_computation(name: str) -> np.ndarray:
        return sum(map(count_instruction, computations[name]), no_cost)

    return count_computation("ENTRY")


def compile_make_train(program: Program) -> list[Executable]:
    """Return the executable of `jit(vmap(make_train(program.config)))`."""
    keys = jax.random.split(jax.random.key(0), SEED_COUNT)
    hlo = compile_to_hlo(jax.vmap(make_train(program.config)), keys)
    return [Executable(hlo, call_count=1, waits_per_call=0)]


def compile_run(program: Program) -> list[Executable]:
    """Return the executables that `run` calls for `program`: `advance` and `measure`."""
    hyper = stack_trees([Hyper.of(program.config)] * SEED_COUNT)
    state = jax.eval_shape(jax.vmap(program.init), jax.random.split(jax.random.key(0), SEED_COUNT))
    log_steps = make_log_schedule(program.config).steps
    blocks = program.make_blocks(log_steps)
    advance = program.vmap_seeds(functools.partial(program.advance, blocks.round_count), SEED_COUNT)
    measure = program.vmap_seeds(program.measure, SEED_COUNT)
    advance_hlo = compile_to_hlo(advance, hyper, state, np.int32(0), donate_argnums=1)
    measure_hlo = compile_to_hlo(measure, hyper, program.replace_replay(state, None), np.True_)
    return [
        Executable(advance_hlo, len(log_steps) * blocks.blocks_per_interval, waits_per_call=1),
        Executable(measure_hlo, len(log_steps), waits_per_call=1),
    ]


def format_counts_per_update(
    program: Program, executables: list[Executable], includes_evaluations: bool
) -> str:
    """Format the launches and waits of a whole run of `executables`, for each update of `program`.

    If `includes_evaluations`, every evaluation is counted at its maximum length.
    """
    config, branch_probability, trip_count = program.config, 0.0, 0.0
    if includes_evaluations:
        horizon = np.log(NEGLIGIBLE_DISCOUNT) / np.log(config.gamma)
        branch_probability = make_log_schedule(config).evaluate.mean()
        trip_count = np.ceil((program.env.spec.time_limit + horizon) / STEPS_BETWEEN_CHECKS)
    totals = np.zeros(2)
    for hlo, call_count, waits_per_call in executables:
        counts = count_launches(hlo, branch_probability, trip_count)
        totals += call_count * (counts + np.array([0, waits_per_call]))
    update_count = count_updates(config.update_schedule, jax.numpy.int32(config.total_steps))
    launches, waits = totals / int(update_count)
    return f"{launches:.2f} launches, {waits:.3f} waits"


@mock.patch.object(backends, "get_compute_capability", lambda: COMPUTE_CAPABILITY)
def main() -> None:
    print(f"JAX {jax.__version__}, {SEED_COUNT} seeds. For each update of a whole run:\n")
    print(f"{'':38}{'training':>20}{'with the longest evaluations':>32}")
    for backend, num_envs in (("triton", 1), ("xla", 1), ("xla", 10)):
        program = make_program(Config(backend=backend, num_envs=num_envs))
        for name, compile_interface in (("make_train", compile_make_train), ("run", compile_run)):
            executables = compile_interface(program)
            label = f"{backend}, {name}, num_envs={num_envs}"
            training = format_counts_per_update(program, executables, includes_evaluations=False)
            total = format_counts_per_update(program, executables, includes_evaluations=True)
            print(f"{label:32}{training:>28}{total:>30}")
