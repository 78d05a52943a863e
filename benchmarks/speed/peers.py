"""The peer libraries, each in its own virtual environment, on the workload of a `Config`."""

import dataclasses
import functools
import math
import os
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness import Measurements, make_virtualenv, time_script
from purejaxdqn import Config
from purejaxdqn.envs.registry import ENVIRONMENTS

TORCH = "torch==2.16.0"
OLD_GYMNAX = "gymnax==0.0.9"  # the last whose `step` returns five values
BOX2D = ["box2d-py", "pygame-ce"]
ATARI = ["ale-py", "opencv-python-headless"]
SINGLE_CORE_VARIABLES = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
DIFFERENCES = """\
The peers step `train_every` environments at once, which is their fastest way to the same updates,
and do not evaluate, log or save. SBX and Stable-Baselines3 have no double Q-learning, which saves
them one pass in five; on Atari, purejaxdqn has none either. A peer that runs one process per core
is timed on one seed per core, and its time is multiplied by ceil(seeds / cores). Each peer has its
own implementation of Breakout. The recurrent peers start a sequence from zeros, and not from a
stored state. Tianshou computes a loss only at a sequence's last step. d3rlpy's `update` is called
directly, without the logging of `fit`."""


def time_peers(config: Config, backend: str) -> dict[str, Measurements]:
    """Time each peer that supports `config`, on JAX's `backend`, and return the results by name."""
    if config.prioritized or config.noisy or config.head in ("c51", "quantile"):
        return {}
    config = dataclasses.replace(config, precision="float32")  # no peer has another precision
    if config.offline:
        return {"d3rlpy": _time_process_per_core(config, backend, "d3rlpy")}
    timings = {}
    if config.recurrent:
        timings["memorax, vmap"] = _time_vmapped(config, backend, "memorax")
        timings["memorax, a seed to a core"] = _time_process_per_core(config, backend, "memorax")
        if not config.pqn:
            timings["Tianshou"] = _time_process_per_core(config, backend, "tianshou")
        return timings
    if config.n_step == 1 and config.env in ENVIRONMENTS:
        timings["rejax, vmap"] = _time_vmapped(config, backend, "rejax")
        timings["rejax, a seed to a core"] = _time_process_per_core(config, backend, "rejax")
    if not (config.dueling or config.pqn or config.head == "iqn"):
        if "MinAtar" not in config.env:  # SBX has no network for small images
            timings["SBX"] = _time_process_per_core(config, backend, "sbx")
        timings["Stable-Baselines3"] = _time_process_per_core(config, backend, "stable_baselines3")
    return timings


@functools.cache
def install_peer(peer: str, backend: str) -> Path:
    """Install `peer` for JAX's `backend`, and return the Python of its virtual environment.

    A JAX peer gets this process's version of JAX, and therefore the same compiler.
    """
    cpu_jax = f"jax=={version('jax')}"
    backend_jax = f"jax[cuda13]=={version('jax')}" if backend == "gpu" else cpu_jax
    requirements = {
        "rejax": ["rejax==0.1.3", OLD_GYMNAX, backend_jax],
        "memorax": ["memorax==1.0.1", OLD_GYMNAX, backend_jax],
        "tianshou": ["tianshou==2.1.0", TORCH],
        "d3rlpy": ["d3rlpy==2.8.1", TORCH],
        "sbx": ["sbx-rl", TORCH, *BOX2D, *ATARI, cpu_jax],
        "stable_baselines3": ["stable-baselines3", TORCH, *BOX2D, *ATARI, "minatar"],
    }
    return make_virtualenv(peer, *requirements[peer])


@functools.cache
def _time_vmapped(config: Config, backend: str, peer: str) -> Measurements:
    return time_script(install_peer(peer, backend), _get_script(config, peer), config)


def _get_script(config: Config, peer: str) -> str:
    """Return the name of the script in children/ that times `peer` on `config`."""
    return {
        "rejax": "rejax_pqn_iqn.py" if config.pqn or config.head == "iqn" else "rejax_dqn.py",
        "sbx": "baselines_dqn.py",
        "stable_baselines3": "baselines_dqn.py",
        "memorax": "memorax_recurrent.py",
        "tianshou": "tianshou_recurrent.py",
        "d3rlpy": "d3rlpy_cql.py",
    }[peer]


def _time_process_per_core(config: Config, backend: str, peer: str) -> Measurements:
    """Time one seed on each core, and extrapolate the training time to all of `config.seeds`."""
    core_count = len(os.sched_getaffinity(0))
    single_seed = dataclasses.replace(config, seeds=1)
    timing = _time_concurrent_processes(single_seed, backend, peer, min(core_count, config.seeds))
    train_seconds = timing["train_s"] * math.ceil(config.seeds / core_count)
    other_seconds = timing["whole_s"] - timing["train_s"]
    return timing | {"train_s": train_seconds, "whole_s": other_seconds + train_seconds}


@functools.cache
def _time_concurrent_processes(
    config: Config, backend: str, peer: str, process_count: int
) -> Measurements:
    """Return the timing of the fastest process, with the sum of all processes' peak memory."""
    python, script = install_peer(peer, backend), _get_script(config, peer)

    def time_on_core(core: int) -> Measurements:
        os.sched_setaffinity(0, {core})  # of this thread, whose child process inherits it
        return time_script(python, script, config, peer, **SINGLE_CORE_VARIABLES)

    with ThreadPoolExecutor(process_count) as pool:
        timings = list(pool.map(time_on_core, sorted(os.sched_getaffinity(0))[:process_count]))
    fastest = min(timings, key=lambda timing: timing["train_s"])
    return fastest | {"peak_gb": sum(timing["peak_gb"] for timing in timings)}
