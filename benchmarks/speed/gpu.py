"""Time both backends and rejax on a GPU, with compile times and returns.

Each case is sized for under three minutes on an H100. Results accumulate in gpu.json, so the table
has every case that has run.
"""

import argparse
import json
import math
import os
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from benchmarks.harness import (
    Measurements,
    format_markdown_table,
    measure_machine,
    require_equal_work,
    time_command,
    time_script,
)
from benchmarks.speed.peers import install_peer
from benchmarks.speed.suite import ROWS, make_config
from purejaxdqn import Config

COMMAND_BUFFER_FLAG = "--xla_gpu_enable_command_buffer="
GRAPHED_OPERATIONS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"
ANY_GRAPH_SIZE = "--xla_gpu_graph_min_graph_size=1"
XLA_FLAGS_BY_TRAINER = {
    "xla, no CUDA graphs": COMMAND_BUFFER_FLAG,
    "xla, loops in CUDA graphs": f"{COMMAND_BUFFER_FLAG}{GRAPHED_OPERATIONS} {ANY_GRAPH_SIZE}",
}


class Case(NamedTuple):
    """One workload. A trainer is "rejax", a backend, or a key of `XLA_FLAGS_BY_TRAINER`."""

    config: Config
    trainers: tuple[str, ...] = ("rejax", "xla", "triton")


CASES = {
    "64": Case(Config(seeds=64)),
    "64-tf32": Case(Config(seeds=64, precision="tf32")),
    "1024": Case(Config(seeds=1_024)),
    "1024-tf32": Case(Config(seeds=1_024, precision="tf32")),
    "4096": Case(
        Config(seeds=4_096, total_steps=40_000, learning_starts=2_000, eps_decay_steps=20_000)
    ),
    "tuned": Case(Config.from_preset("tuned", seeds=64), ("xla", "triton")),
    "graphs": Case(Config(seeds=64), ("xla", *XLA_FLAGS_BY_TRAINER)),
    "minatar": Case(make_config(ROWS["MinAtar"], "gpu").replace(seeds=64), ("rejax", "xla")),
    "atari": Case(make_config(ROWS["Atari"], "gpu"), ("xla",)),
}


def time_trainer(trainer: str, config: Config, rejax_python: Path | None) -> Measurements:
    """Time `trainer` on `config`. rejax is installed unless `rejax_python` already has it."""
    if trainer == "rejax":
        python = rejax_python or install_peer("rejax", "gpu")
        return time_script(python, "rejax_dqn.py", config, "--score")
    xla_flags = f"{os.environ.get('XLA_FLAGS', '')} {XLA_FLAGS_BY_TRAINER.get(trainer, '')}"
    with mock.patch.dict(os.environ, XLA_FLAGS=xla_flags.strip()):
        return time_command(config.replace(backend=trainer.partition(",")[0]))


def time_case(name: str, rejax_python: Path | None) -> dict[str, Measurements]:
    """Time each trainer of the case `name`, as `time_trainer` does."""
    config, trainers = CASES[name]
    timings = {trainer: time_trainer(trainer, config, rejax_python) for trainer in trainers}
    require_equal_work(name, timings.values())
    return timings


def format_table(results: dict[str, dict[str, Measurements]]) -> str:
    """Return a Markdown table of `results`, which are by case and then by trainer."""
    header = ["Case", "Seeds × steps", "Trainer", "Compile s", "Train s", "Total s"]
    header += ["Speedup over rejax", "Mean return ± standard error"]
    rows = []
    for name, case in CASES.items():
        timings, seed_count = results.get(name, {}), case.config.seeds
        rejax = timings.get("rejax")
        for trainer, timing in timings.items():
            standard_error = timing["return_std"] / math.sqrt(seed_count)
            cells = [
                name,
                f"{seed_count:,} × {timing['env_steps']:,}",
                trainer,
                *(f"{timing[key]:.2f}" for key in ("compile_s", "train_s", "whole_s")),
                f"{rejax['train_s'] / timing['train_s']:.1f}×" if rejax else "–",
                f"{timing['mean_return']:.1f} ± {standard_error:.1f}",
            ]
            rows.append(cells)
    return format_markdown_table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), help="the cases")
    parser.add_argument("--out", type=Path, default=Path("runs", "gpu"))
    parser.add_argument("--rejax-python", type=Path, help="an interpreter that has rejax already")
    arguments = parser.parse_args()

    machine = measure_machine()
    if machine["backend"] != "gpu":
        sys.exit(f"this benchmark needs a GPU, but JAX's device is {machine['device']}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    path = arguments.out / "gpu.json"
    results_by_device = json.loads(path.read_text()) if path.exists() else {}
    results = results_by_device.setdefault(machine["device"], {})
    for name in arguments.only:
        print(f"== {name}", file=sys.stderr, flush=True)
        results[name] = time_case(name, arguments.rejax_python)
        path.write_text(json.dumps(results_by_device, indent=1) + "\n")
    print(f"{machine['device']}\n\n{format_table(results)}")
