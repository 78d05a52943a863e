"""Compile the Triton kernels for three GPU generations: time, shared memory and spills.

No GPU is needed. Exits with 1 if a kernel needs more shared memory than a generation has.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.harness import format_markdown_row, format_markdown_table
from purejaxdqn import Config, Hyper
from purejaxdqn.algorithms.backends import fuse_algorithm
from purejaxdqn.algorithms.custom.components import NO_CUSTOM_COMPONENTS
from purejaxdqn.algorithms.factory import make_algorithm
from purejaxdqn.algorithms.program import Program
from purejaxdqn.ops.fused.builder import WARP_SIZE
from purejaxdqn.ops.fused.call import fused_call
from purejaxdqn.ops.fused.kernel import Kernel
from purejaxdqn.ops.fused.launch import COMPILER_OPTIONS, define_kernel
from purejaxdqn.ops.fused.translate import list_equations

# Per thread block, by compute capability, from the CUDA programming guide.
MAX_SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
CONFIGS = {
    "default": Config(),
    "tf32": Config(precision="tf32"),
    "tuned": Config.from_preset("tuned"),
    "acrobot": Config.from_preset("tuned", env="Acrobot-v1"),
    "mountain-car": Config.from_preset("tuned", env="MountainCar-v0"),
    "wide": Config(hidden=(512, 512), batch_size=256, num_envs=64),
    "deep": Config(hidden=(64,) * 6, batch_size=64, num_envs=16),
}


class Resources(NamedTuple):
    """What one compiled kernel uses."""

    compile_seconds: float
    shared_bytes: int
    register_count: int
    stack_bytes: int  # per thread: spills, and 32 bytes for libdevice's sine


def list_kernels(function: Callable[..., Any], *arguments: Any) -> list[Kernel]:
    """Return the kernels that `function(*arguments)` launches."""
    equations = list_equations(jax.make_jaxpr(function)(*arguments))
    return [x.params["kernel"] for x in equations if x.primitive is fused_call]


def generate_kernels(config: Config, compute_capability: int) -> list[Kernel]:
    """Return the training and evaluation kernels of `config` for `compute_capability`."""
    hyper = Hyper.of(config)
    algorithm = fuse_algorithm(make_algorithm(config), hyper, compute_capability)
    program = Program(algorithm, config, NO_CUSTOM_COMPONENTS)
    round_count = program.make_blocks().round_count

    def train_and_evaluate(hyper: Hyper, state: Any, stop_step: Any, should_evaluate: Any) -> Any:
        state = program.advance(round_count, hyper, state, stop_step)
        return program.measure(hyper, state, should_evaluate)

    state = jax.eval_shape(program.init, jax.random.key(0))
    return list_kernels(train_and_evaluate, hyper, state, np.int32(0), np.True_)


def format_pointer_type(dtype: np.dtype) -> str:
    """Return the name of a pointer to `dtype` in a Triton signature, such as "*fp32"."""
    if dtype.kind == "b":
        return "*i1"
    prefix = "fp" if dtype.kind == "f" else dtype.kind
    return f"*{prefix}{8 * dtype.itemsize}"


def compile_kernel(kernel: Kernel, compute_capability: int) -> Resources:
    """Compile `kernel` for `compute_capability`, with 16-byte alignment as in jax-triton."""
    signature = {name: format_pointer_type(dtype) for name, _, dtype in kernel.parameters}
    attributes = {(index,): [["tt.divisibility", 16]] for index in range(len(signature))}
    function = define_kernel(kernel.print_source(1))
    source = triton.compiler.ASTSource(function, signature, attrs=attributes)
    options = {"num_warps": kernel.warp_count, **COMPILER_OPTIONS}
    with tempfile.TemporaryDirectory() as directory, triton.knobs.cache.scope():
        triton.knobs.cache.dir = directory
        start_time = time.perf_counter()
        compiled = triton.compile(source, GPUTarget("cuda", compute_capability, WARP_SIZE), options)
        seconds = time.perf_counter() - start_time
        files = compiled.metadata_group
        (cubin,) = (path for name, path in files.items() if name.endswith(".cubin"))
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
        usage = subprocess.check_output(command, text=True)
    return Resources(
        compile_seconds=seconds,
        shared_bytes=compiled.metadata.shared,
        register_count=int(re.findall(r"REG:(\d+)", usage)[0]),
        stack_bytes=int(re.findall(r"STACK:(\d+)", usage)[0]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument(
        "--sm", nargs="+", type=int, choices=MAX_SHARED_BYTES, default=list(MAX_SHARED_BYTES)
    )
    arguments = parser.parse_args()

    print("Each cell has the training kernel, then the evaluation kernel.\n")
    header = ["Run", "GPU", "Compile s", "Shared kB", "Registers", "Stack bytes"]
    print(format_markdown_table(header, []))
    all_fit = True
    for name in arguments.only:
        for capability in arguments.sm:
            kernels = generate_kernels(CONFIGS[name], capability)
            resources = [compile_kernel(kernel, capability) for kernel in kernels]
            all_fit &= all(x.shared_bytes <= MAX_SHARED_BYTES[capability] for x in resources)
            cells = [
                ", ".join(f"{x.compile_seconds:.1f}" for x in resources),
                ", ".join(str(x.shared_bytes // 1024) for x in resources),
                ", ".join(str(x.register_count) for x in resources),
                ", ".join(str(x.stack_bytes) for x in resources),
            ]
            print(format_markdown_row([name, f"sm_{capability}", *cells]), flush=True)
    sys.exit(0 if all_fit else 1)
