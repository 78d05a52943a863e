"""`python -m benchmarks.learning NAME` runs one benchmark of this package."""

from benchmarks.harness import run_benchmark

NAMES = "presets pixels unseen algorithms claims reference suites hard_tasks offline"

run_benchmark(__package__, NAMES.split())
