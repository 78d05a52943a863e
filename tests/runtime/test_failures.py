"""An environment that raises, dies or hangs loses no finished work, and leaves no process."""

import os
import signal
import subprocess
import sys
import threading
import time

import jax
import psutil
import pytest
from gym_envs import QUICK, Fragile, Walk
from helpers import assert_same

from purejaxdqn import EnvError, resume, run
from purejaxdqn.runtime import groups, machine, scheduler

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

CONFIG = QUICK.replace(seeds=2, log_every=100, eval_every=0)
FAILURE_STEP = 800  # of `Fragile`


@pytest.fixture(autouse=True)
def snapshot_after_every_block(monkeypatch):
    monkeypatch.setattr(groups, "INITIAL_BUDGET_SECONDS", 1e6)


@pytest.fixture(scope="module")
def uninterrupted():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "get_cpu_count", lambda: 1)
        return run(CONFIG, env=Walk, progress=False)


def resume_and_compare(directory, env, expected, monkeypatch):
    """Assert that resuming gives the `expected` seeds. Return the first step that it logged."""
    monkeypatch.setattr(machine, "get_cpu_count", lambda: 1)
    assert any(directory.glob("checkpoints/*"))
    logged_steps = []
    resumed = resume(
        directory, env=env, callback=lambda row: logged_steps.append(row.step), progress=False
    )
    assert_same(
        (resumed.params, resumed.metrics),
        jax.tree.map(lambda x: x[: resumed.config.seeds], (expected.params, expected.metrics)),
    )
    return logged_steps[0]


def test_env_exception_leaves_checkpoint(uninterrupted, tmp_path, monkeypatch):
    marker_file, directory = tmp_path / "broken", tmp_path / "run"
    marker_file.touch()
    env_params = {"file": str(marker_file)}
    with pytest.raises(EnvError, match="out of stock"):
        run(CONFIG, 1, env=Fragile, env_params=env_params, out=directory, progress=False)
    marker_file.unlink()
    assert resume_and_compare(directory, Fragile, uninterrupted, monkeypatch) == FAILURE_STEP


def test_worker_death_leaves_checkpoint(uninterrupted, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "get_cpu_count", lambda: 2)
    marker_file, directory = tmp_path / "broken", tmp_path / "run"
    marker_file.touch()
    env_params = {"file": str(marker_file), "how": os.getpid()}  # exit in any other process
    with pytest.raises(EnvError, match="died: status 7"):
        run(CONFIG, 2, env=Fragile, env_params=env_params, out=directory, progress=False)
    marker_file.unlink()
    resume_and_compare(directory, Fragile, uninterrupted, monkeypatch)


@needs_posix
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_stops_hung_run_with_checkpoint(signal_number, uninterrupted, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "STOP_TIMEOUT_SECONDS", 0.1)
    released, timed_out = threading.Event(), threading.Event()

    class Hanging(Walk):
        step_count = 0

        def step(self, action):
            self.step_count += 1
            if self.step_count == FAILURE_STEP and not released.is_set():
                os.kill(os.getpid(), signal_number)
                if not released.wait(60):
                    timed_out.set()
            return super().step(action)

    try:
        with pytest.raises(KeyboardInterrupt):
            run(CONFIG, 1, env=Hanging, out=tmp_path, progress=False)
    finally:
        released.set()
    assert not timed_out.is_set()
    assert resume_and_compare(tmp_path, Hanging, uninterrupted, monkeypatch) == FAILURE_STEP


@needs_posix
def test_second_interrupt_stops_env_that_hangs_in_first_step():
    class Hanging(Walk):
        def step(self, action):
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
            pytest.fail("the step was not interrupted")

    with pytest.raises(KeyboardInterrupt):
        run(CONFIG, env=Hanging, progress=False)


HANGING_SCRIPT = """
import ctypes, os, time
from gym_envs import QUICK, Walk
from purejaxdqn import run
from purejaxdqn.runtime import machine

class Hanging(Walk):
    step_count, parent_pid = 0, os.getpid()

    def step(self, action):
        self.step_count += 1
        if self.step_count == 800:
            open(f"{os.getpid()}.pid", "w").close()
            if os.getpid() == self.parent_pid:
                time.sleep(600)
            else:
                ctypes.PyDLL(None).sleep(600)  # holds the GIL, so no thread of the worker can run
        return super().step(action)

machine.get_cpu_count = lambda: 2
run(QUICK, 2, env=Hanging, out="run", progress=False)
"""


@needs_posix
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_hung_workers_exit_with_their_parent(signal_number, tmp_path):
    parent = psutil.Popen(
        [sys.executable, "-c", HANGING_SCRIPT],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stderr=subprocess.DEVNULL,
    )
    processes, deadline = [parent], time.monotonic() + 180
    try:
        while len(list(tmp_path.glob("*.pid"))) < 2:
            assert parent.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        processes += parent.children()
        parent.send_signal(signal_number)
        parent.wait(60)
        deadline = time.monotonic() + 30
        while any(map(is_running, processes)):
            assert time.monotonic() < deadline
            time.sleep(0.05)
    finally:
        for process in filter(is_running, processes):
            process.kill()
    assert any(tmp_path.glob("run/checkpoints/*")) == (signal_number == signal.SIGTERM)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
