"""`python -m benchmarks.validation NAME` runs one benchmark of this package."""

from benchmarks.harness import run_benchmark

NAMES = "aggregates calibration environments export kills signals suites"

run_benchmark(__package__, NAMES.split())
