"""The checks that need an NVIDIA GPU. The interpreter's tests use one too, if there is one."""

import functools
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import assert_same, kill_when
from kernel_checks import assert_backends_agree
from scipy import stats

from purejaxdqn import Config, load_run, make_train, resume, run
from purejaxdqn.config.parsing import format_toml

pytestmark = pytest.mark.gpu

BACKENDS = ["xla", "triton"]
SHORT_RUN = Config(seeds=140, total_steps=30_000, learning_starts=1_000, eps_decay_steps=10_000)


@functools.cache
def run_short(backend):
    return run(SHORT_RUN.replace(backend=backend), progress=False)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"preset": "tuned"},
        {"preset": "tuned", "env": "Acrobot-v1"},
        {"hidden": (150, 70), "batch_size": 100, "num_envs": 12, "munchausen": True},
    ],
    ids=["default", "tuned-cartpole", "tuned-acrobot", "padded-tiles"],
)
def test_kernel_agrees_with_xla(settings):
    assert_backends_agree(**settings, learning_starts=30, evaluates=False)


def test_backends_reach_the_same_scores():
    scores = [run_short(backend).eval_return for backend in BACKENDS]
    assert min(map(np.mean, scores)) > 100  # a random policy scores 22
    assert stats.mannwhitneyu(*scores).pvalue > 1e-3


@pytest.mark.parametrize("backend", BACKENDS)
def test_run_is_deterministic(backend):
    actual, expected = run(SHORT_RUN.replace(backend=backend), progress=False), run_short(backend)
    assert_same((actual.params, actual.metrics), (expected.params, expected.metrics))


def test_kernel_result_is_independent_of_seed_order():
    """This detects a race between threads, because the thread blocks are scheduled differently."""
    train = jax.jit(jax.vmap(make_train(SHORT_RUN.replace(backend="triton", total_steps=4_000))))
    keys = jax.random.split(jax.random.key(0), 300)
    assert_same(train(keys[::-1]).params, jax.tree.map(lambda x: x[::-1], train(keys).params))


def test_killed_run_resumes_to_the_same_weights(tmp_path):
    config = SHORT_RUN.replace(backend="triton", seeds=8, total_steps=1_000_000)
    config_path, run_directory = tmp_path / "config.toml", tmp_path / "run"
    config_path.write_text(format_toml(config))
    flags = "--config", config_path, "--out", run_directory, "--checkpoint-seconds", 0.2
    kill_when((run_directory / "checkpoints/1").exists, signal.SIGKILL, *flags)
    assert not (run_directory / "summary.json").exists()
    assert_same(resume(run_directory, progress=False).params, run(config, progress=False).params)


@pytest.mark.parametrize(
    "flags",
    [
        "--env Taxi-v4 --total-steps 3000",
        "--env ALE/Pong-v5 --total-steps 800 --learning-starts 400 --eval-episodes 1",
    ],
    ids=["gymnasium", "atari"],
)
def test_host_environment_trains(flags, command, tmp_path):
    status, _, stderr = command("train", *flags.split(), "--seeds", 2, "--out", "run")
    assert status == 0, stderr
    result = load_run(tmp_path / "run")
    assert np.isfinite(result.eval_return).all()
    assert np.isfinite(result.metrics.loss[:, -1]).all()


MEMORY_PROGRAM = """
import sys, jax
from purejaxdqn import Config, run
from purejaxdqn.algorithms.program import make_program

config = Config(seeds=1024, total_steps=12_000, backend=sys.argv[1])
run(config, progress=False)
memory = make_program(config).estimate_memory()
estimate = 2 * config.seeds * (memory.state + memory.scratch)
print(jax.local_devices()[0].memory_stats()["peak_bytes_in_use"] / estimate)
"""


@pytest.mark.parametrize("backend", BACKENDS)
def test_memory_estimate_bounds_the_peak(backend):
    """The peak cannot be reset, so use a new process. The runtime doubles the estimate."""
    ratio = subprocess.check_output([sys.executable, "-c", MEMORY_PROGRAM, backend], text=True)
    assert 0.1 < float(ratio) <= 1
