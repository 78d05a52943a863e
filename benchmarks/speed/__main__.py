"""`python -m benchmarks.speed NAME` runs one benchmark of this package."""

from benchmarks.harness import run_benchmark

NAMES = """
suite gpu kernels against launches solving floor parts gradients overhead scaling sweep report
simulators trainer
"""

run_benchmark(__package__, NAMES.split())
