"""Time equal workloads in purejaxdqn and in its peer libraries: tables, JSON and a plot."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest import mock

from benchmarks.harness import (
    Measurements,
    measure_machine,
    record_random_dataset,
    require_equal_work,
    time_command,
    time_script,
)
from benchmarks.speed.peers import DIFFERENCES, time_peers
from benchmarks.speed.suite_results import format_replay_sizes, format_tables, plot_throughput
from purejaxdqn import Config

# The command with a cold or a warm compilation cache, `run`, or `jit(vmap(make_train(config)))`.
type Interface = Literal["command", "warm", "run", "vmap"]


class Row(NamedTuple):
    """The default run with `overrides`, shortened to `steps`, with proportional schedules."""

    overrides: dict[str, Any]
    steps: int = 8_000  # on a CPU; an accelerator takes five times as many
    interface: Interface = "command"


ROWS = {
    "default": Row({"seeds": 64}),
    "through run": Row({"seeds": 64}, interface="run"),
    "through jit(vmap)": Row({"seeds": 64}, interface="vmap"),
    "warm start": Row({"seeds": 64}, interface="warm"),
    "bfloat16": Row({"seeds": 64, "precision": "bfloat16"}),
    "1 seed": Row({"seeds": 1}, steps=40_000),
    "7 seeds": Row({"seeds": 7}, steps=20_000),
    "640 seeds": Row({"seeds": 640}, steps=2_000),
    "1,024 seeds": Row({"seeds": 1_024}, steps=2_000),
    "hidden 32 32": Row({"seeds": 64, "hidden": (32, 32)}, steps=40_000),
    "hidden 512 512": Row({"seeds": 8, "hidden": (512, 512)}, steps=2_000),
    "buffer of a million": Row({"buffer_size": 10**6}),
    "16 environments": Row({"num_envs": 16, "train_every": 16}, steps=16_000),
    "3-step": Row({"n_step": 3}),
    "dueling": Row({"dueling": True}),
    "prioritised": Row({"prioritized": True}),
    "noisy": Row({"noisy": True}),
    "C51": Row({"head": "c51"}),
    "quantile": Row({"head": "quantile"}),
    "Rainbow's five": Row(
        {"n_step": 3, "dueling": True, "prioritized": True, "noisy": True, "head": "c51"}
    ),
    "IQN": Row({"head": "iqn", "atoms": 32, "hidden": (64, 64, 64), "batch_size": 32}),
    "PQN": Row(
        {"pqn": True, "hidden": (64, 64), "layer_norm": True, "num_envs": 32, "rollout_steps": 32}
        | {"epochs": 4, "minibatches": 8, "log_every": 51_200, "eval_every": 204_800},
        steps=204_800,
    ),
    # The peers do not evaluate, and here 20 episodes would double the number of steps.
    "LunarLander": Row({"env": "LunarLander-v3", "eval_episodes": 1}, steps=20_000),
    "MinAtar": Row(
        {"env": "Breakout-MinAtar", "seeds": 8, "hidden": (128,), "batch_size": 32}
        | {"train_every": 4},
        steps=2_000,
    ),
    "Atari": Row(
        {"env": "ALE/Pong-v5", "seeds": 2, "encoder": "nature", "hidden": (512,), "huber": True}
        | {"double": False, "num_envs": 4, "train_every": 4, "batch_size": 32}
        | {"buffer_size": 100_000, "eval_episodes": 1, "eval_every": 0},
        steps=4_000,
    ),
    # memorax's DQN has no double Q-learning. `learning_starts` is a multiple of `train_every`.
    "recurrent DQN": Row(
        {"recurrent": True, "seeds": 8, "hidden": (32, 32), "double": False, "train_every": 32}
        | {"batch_size": 512, "sequence_length": 64, "burn_in": 8}
        | {"log_every": 6_400, "eval_every": 32_000},
        steps=32_000,
    ),
    "recurrent PQN": Row(
        {"recurrent": True, "pqn": True, "seeds": 8, "hidden": (32, 32), "layer_norm": True}
        | {"num_envs": 32, "rollout_steps": 64, "epochs": 4, "minibatches": 4}
        | {"log_every": 20_480, "eval_every": 102_400},
        steps=102_400,
    ),
    # d3rlpy's loss is that of `double` with `huber`. An offline step is one update.
    "offline": Row(
        {"env": "CartPole-v1", "offline": True, "cql_alpha": 1.0, "huber": True, "eval_every": 0},
        steps=4_000,
    ),
}
ACCELERATOR_ROW = "1,024 seeds"
CPU_ROWS = [name for name in ROWS if name != ACCELERATOR_ROW]
QUICK_ROWS = ["default", "through run", "through jit(vmap)", "1 seed"]


def make_config(row: Row, backend: str) -> Config:
    """Return the settings of `row` on JAX's `backend`."""
    steps = row.steps if backend == "cpu" else 5 * row.steps
    if row.overrides.get("offline"):
        dataset = str(record_random_dataset(row.overrides["env"]))
        return Config(total_steps=steps, dataset=dataset, **row.overrides)
    return Config(
        total_steps=steps, learning_starts=steps // 20, eps_decay_steps=steps // 2, **row.overrides
    )


def time_purejaxdqn(config: Config, interface: Interface) -> Measurements:
    """Time `config` through `interface`, in a new process."""
    if interface in ("run", "vmap"):
        return time_script(sys.executable, "python_api.py", config, interface)
    with tempfile.TemporaryDirectory() as directory:
        if interface == "warm":
            time_command(config, "--seeds", "1", cache_directory=Path(directory))
        return time_command(config, cache_directory=Path(directory))


def measure_row(name: str, machine: Measurements) -> Measurements:
    """Time purejaxdqn and its peers on the row `name`, and return its entry of suite.json."""
    # JAX reads the variable on import. This process must not allocate the GPU that it measures.
    with mock.patch.dict(os.environ, JAX_PLATFORMS="cpu"):
        from benchmarks.speed.costs import count_flops, count_replay_bytes

    config = make_config(ROWS[name], machine["backend"])
    timing = time_purejaxdqn(config, ROWS[name].interface)
    peer_timings = time_peers(config, machine["backend"])
    require_equal_work(name, [timing, *peer_timings.values()])
    flop_count = count_flops(config, timing["env_steps"], timing["updates"])
    return {
        "config": config.as_dict(),
        "ours": timing | {"replay_bytes": count_replay_bytes(config)},
        "share_of_peak": flop_count / timing["train_s"] / machine["peak_flops"],
        "peers": peer_timings,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few rows, in under five minutes")
    parser.add_argument("--only", nargs="+", choices=ROWS, metavar="ROW", help="; ".join(ROWS))
    parser.add_argument("--out", type=Path, default=Path("runs", "suite"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    machine = measure_machine()
    default_names = QUICK_ROWS if arguments.quick else CPU_ROWS
    if machine["backend"] != "cpu":
        default_names = [*default_names, ACCELERATOR_ROW]
    rows: dict[str, Measurements] = {}
    for name in arguments.only or default_names:
        print(f"\n== {name}", file=sys.stderr, flush=True)
        rows[name] = measure_row(name, machine)
        results = {"machine": machine, "differences": DIFFERENCES, "rows": rows}
        (arguments.out / "suite.json").write_text(json.dumps(results, indent=1) + "\n")

    print(f"\n{format_tables(rows)}\n\n{DIFFERENCES}")
    if "Atari" in rows:
        print(format_replay_sizes(rows["Atari"]))
    print(f"The peak of this {machine['device']} is {machine['peak_flops'] / 1e9:,.0f} GFLOP/s.")
    if "default" in rows:
        plot_throughput(rows, machine).savefig(arguments.out / "speed.png")
    print(f"Wrote {arguments.out}")
