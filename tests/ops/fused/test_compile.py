"""Triton's real compiler, which is stricter than its interpreter, and the cache of its output."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from helpers import flip_bit
from kernel_checks import needs_triton

pytestmark = needs_triton

PRELUDE = """
from benchmarks.speed.kernels import (
    MAX_SHARED_BYTES, compile_kernel, generate_kernels, list_kernels
)
from purejaxdqn import Config
from purejaxdqn.ops.fused.call import fuse
from test_rules import CASES
"""


def run_with_compiler(program):
    """The interpreter patches Triton for the rest of a process, so compile in a new one."""
    paths = [Path(__file__).parents[depth] for depth in (0, 2, 3)]
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
    }
    subprocess.run([sys.executable, "-c", PRELUDE + program], env=environment, check=True)


def test_default_run_fits_the_smallest_supported_gpu():
    run_with_compiler("""
for kernel in generate_kernels(Config(), 89):
    resources = compile_kernel(kernel, 89)
    assert resources.shared_bytes <= MAX_SHARED_BYTES[89], resources
    assert resources.stack_bytes <= 512, resources
""")


def test_rules_compile():
    run_with_compiler("""
names = "integers-int8 booleans float-conversions math powers rounding nan-reductions".split()
names += "arg-reductions keys-in-memory scalar-comparison-with-tensor".split()
for name in [*names, "while-5x21", "cond-5x21-1", "scatter-3x2", "matmul-9x9x9"]:
    (kernel,) = list_kernels(fuse(CASES[name][0], 90), *CASES[name][1:])
    assert compile_kernel(kernel, 90).register_count > 0
""")


@pytest.fixture
def cache_directory(tmp_path):
    previous = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path / "triton_kernels"
    jax.config.update("jax_compilation_cache_dir", previous)


def test_cache_reuses_intact_entries_and_evicts_old_ones(cache_directory, monkeypatch):
    from purejaxdqn.ops.fused import launch

    exported_factors = []

    def scale_by(factor):
        def export_call():
            exported_factors.append(factor)
            return jax.export.export(jax.jit(lambda x: x * factor))(jnp.float32(0))

        return launch.load_or_export(str(factor), export_call).call(jnp.float32(1))

    assert [scale_by(2), scale_by(2)] == [2, 2]
    flip_bit(*cache_directory.iterdir())
    assert [scale_by(2), scale_by(3), scale_by(2)] == [2, 3, 2]
    assert exported_factors == [2, 2, 3]
    monkeypatch.setattr(launch, "MAX_CACHED_KERNELS", 2)
    scale_by(4)
    assert len(list(cache_directory.iterdir())) == 2
