"""A slow environment's instances step concurrently, with the results of a sequential run."""

import contextlib
import os
import random
import signal
import sqlite3
import sys
import tempfile
import threading
import time
from concurrent.futures import Future

import jax
import numpy as np
import psutil
import pytest
from gym_envs import QUICK, Walk
from helpers import assert_same, make_test_program

from purejaxdqn import EnvError, make_train, resume, run
from purejaxdqn.algorithms.custom.components import CustomComponents
from purejaxdqn.envs.factory import make_env
from purejaxdqn.envs.gymnasium.concurrency import MIN_CPU_SECONDS, MIN_WAIT_SECONDS
from purejaxdqn.runtime import groups, machine, scheduler
from purejaxdqn.runtime.layout import plan_layout

CONFIG = QUICK.replace(
    num_envs=3, total_steps=240, log_every=60, eval_every=120, eval_episodes=6, buffer_size=240
)
MAX_TRIAL_SEED = 100  # the seeds of training and evaluation are 31-bit hashes
TIMEOUT_SECONDS = 60


class Noisy(Walk):
    """A `Walk` with random rewards, so that a sum over episodes depends on its order."""

    is_in_trial = True

    def reset(self, seed=None, options=None):
        self.is_in_trial = seed <= MAX_TRIAL_SEED
        return super().reset(seed=seed)

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + self.np_random.normal(), *rest


class Waiting(Noisy):
    def step(self, action):
        time.sleep(2 * MIN_WAIT_SECONDS)
        return super().step(action)


class Computing(Noisy):
    def step(self, action):
        end_time = time.thread_time() + MIN_CPU_SECONDS
        while time.thread_time() < end_time:
            pass
        return super().step(action)


@pytest.fixture(autouse=True)
def two_cores_and_frequent_snapshots(monkeypatch):
    monkeypatch.setattr(machine, "get_cpu_count", lambda: 2)
    monkeypatch.setattr(groups, "INITIAL_BUDGET_SECONDS", 1e6)


@pytest.fixture(scope="module")
def sequential():
    result = run(CONFIG, env=Noisy, progress=False)
    return result.params, result.metrics


def enable_concurrency(source, num_envs=3):
    lifecycle = make_env(source, {}).lifecycle
    lifecycle.enable_concurrency(num_envs)
    return lifecycle


def count_workers(lifecycle, max_count):
    counts = [0]

    def launch_workers(spec, count):
        counts.append(count)
        return contextlib.nullcontext([])

    with lifecycle.start_workers(launch_workers, max_count):
        return counts[-1]


def test_waiting_instances_overlap_in_their_own_threads(sequential, caplog):
    barrier, threads, closed_threads = threading.Barrier(3, timeout=TIMEOUT_SECONDS), [], []

    class Rendezvous(Waiting):
        """Fails unless three instances reset and step together, each in its original thread."""

        def __init__(self):
            super().__init__()
            self.database = sqlite3.connect(":memory:")
            threads.append(threading.current_thread())

        def reset(self, **options):
            result = super().reset(**options)
            self.synchronize()
            return result

        def step(self, action):
            self.synchronize()
            return super().step(action)

        def synchronize(self):
            self.database.execute("select 1")
            if not self.is_in_trial:
                barrier.wait()

        def close(self):
            self.database.close()
            closed_threads.append(threading.current_thread())

    result = run(CONFIG, env=Rendezvous, progress=False)
    assert_same((result.params, result.metrics), sequential)
    assert not caplog.text
    assert sorted(map(id, closed_threads)) == sorted(map(id, threads))
    for thread in set(threads) - {threading.current_thread()}:
        thread.join(TIMEOUT_SECONDS)
        assert not thread.is_alive()


def test_make_train_steps_waiting_instances_concurrently():
    barrier = threading.Barrier(3, timeout=TIMEOUT_SECONDS)

    class Rendezvous(Waiting):
        def step(self, action):
            if not self.is_in_trial:
                barrier.wait()
            return super().step(action)

    train = make_train(CONFIG.replace(hidden=()), env=Rendezvous, eval_env=Rendezvous)
    assert jax.jit(train)(jax.random.key(0)).env_steps == CONFIG.total_steps


def test_computing_instances_use_spare_core_and_resume_after_error(sequential, tmp_path, caplog):
    parent_pid, marker_file = os.getpid(), tmp_path / "broken"
    step_counts = {}

    class FailsInWorker(Computing):
        def step(self, action):
            if not self.is_in_trial and os.getpid() != parent_pid:
                step_counts[id(self)] = step_counts.get(id(self), 0) + 1
                (tmp_path / f"{os.getpid()}.pid").touch()
                if step_counts[id(self)] == 50 and marker_file.exists():
                    raise KeyError("out of stock")
            return super().step(action)

    marker_file.touch()
    initial_children = psutil.Process().children()
    with pytest.raises(EnvError, match=r"(?s)at step 1:.*out of stock"):
        run(CONFIG, env=FailsInWorker, out=tmp_path / "run", progress=False)
    marker_file.unlink()
    steps = []
    result = resume(
        tmp_path / "run", env=FailsInWorker, callback=lambda x: steps.append(x.step), progress=False
    )
    assert steps == [180, 240]
    assert_same((result.params, result.metrics), sequential)
    assert len(list(tmp_path.glob("*.pid"))) == 2
    assert psutil.Process().children() == initial_children
    assert not caplog.text


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_signal_stops_hung_unpicklable_instance(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(scheduler, "STOP_TIMEOUT_SECONDS", 0.1)
    hung_instance, is_closed, lock = Future(), threading.Event(), threading.Lock()

    class Hanging(Computing):
        def step(self, action):
            if not self.is_in_trial and lock.acquire(blocking=False):
                hung_instance.set_result(self)
                os.kill(os.getpid(), signal.SIGINT)
                is_closed.wait(TIMEOUT_SECONDS)
            return super().step(action)

        def close(self):
            if hung_instance.done() and hung_instance.result() is self:
                is_closed.set()

    with pytest.raises(KeyboardInterrupt):
        run(CONFIG, env=Hanging, out=tmp_path, progress=False)
    assert is_closed.wait(TIMEOUT_SECONDS / 2)
    assert any(tmp_path.glob("checkpoints/*"))
    assert "could not be made in another process" in caplog.text


def test_fast_or_single_instance_keeps_its_pool():
    for source, num_envs in ((Noisy, 3), (Waiting, 1)):
        env = make_env(source, {})
        pool = env.pool
        env.lifecycle.enable_concurrency(num_envs)
        assert env.pool is pool
        assert env.lifecycle.concurrent_episode_count == 1


def test_slow_reset_enables_concurrency():
    class SlowReset(Noisy):
        def reset(self, **options):
            time.sleep(20 * MIN_WAIT_SECONDS)
            return super().reset(**options)

    assert enable_concurrency(SlowReset).concurrent_episode_count == 9


def test_only_computing_instances_start_workers():
    assert count_workers(enable_concurrency(Waiting), 8) == 0
    lifecycle = enable_concurrency(Computing)
    assert [count_workers(lifecycle, max_count) for max_count in (0, 1, 8)] == [0, 1, 2]


@pytest.mark.parametrize(("seed_count", "expected"), [(1, 7), (3, 1), (5, 0), (16, 0)])
def test_spare_cores_are_divided_among_seeds(monkeypatch, seed_count, expected):
    monkeypatch.setattr(machine, "get_cpu_count", lambda: 8)
    monkeypatch.setattr(machine, "get_free_host_bytes", lambda: 10**11)
    program = make_test_program(CONFIG.replace(seeds=seed_count), CustomComponents(Walk))
    assert plan_layout(program, True).spare_process_count == expected
    monkeypatch.setattr(machine, "get_free_host_bytes", lambda: 15 * 10**8)
    assert plan_layout(program, True).spare_process_count == 0


@pytest.mark.parametrize(
    "sample", [np.random.random, random.random, np.random.default_rng(0).random]
)
def test_shared_generator_keeps_steps_sequential(sample, caplog):
    class SharesGenerator(Waiting):
        def sample_number(self):
            return sample()

    env = make_env(SharesGenerator, {})
    pool, global_state = env.pool, random.getstate()
    env.lifecycle.enable_concurrency(3)
    assert env.pool is pool
    assert random.getstate() == global_state
    assert "step one at a time: they share a random generator" in caplog.text


def test_temporary_files_do_not_count_as_shared_generator(caplog):
    class WritesFiles(Waiting):
        def step(self, action):
            with tempfile.NamedTemporaryFile():
                return super().step(action)

    assert enable_concurrency(WritesFiles).concurrent_episode_count == 9
    assert not caplog.text


def test_shared_connection_keeps_steps_sequential(caplog):
    connection = {}

    class SharesConnection(Waiting):
        def step(self, action):
            connection["request"] = action
            obs, reward, *rest = super().step(action)
            return obs, reward + connection["request"], *rest

    assert enable_concurrency(SharesConnection).concurrent_episode_count == 1
    assert "step one at a time: concurrent steps gave different results" in caplog.text


def test_state_between_episodes_keeps_evaluation_on_one_instance(caplog):
    class Curriculum(Waiting):
        def __init__(self):
            super().__init__()
            self.level = 0

        def reset(self, **options):
            self.level += 1
            return super().reset(**options)

    assert enable_concurrency(Curriculum).concurrent_episode_count == 1
    assert "one episode at a time: reset does not restore Curriculum.level" in caplog.text


def test_changing_class_attribute_keeps_instances_in_one_process(caplog):
    class CountsSteps(Computing):
        step_count = 0

        def step(self, action):
            CountsSteps.step_count += 1
            return super().step(action)

    assert count_workers(enable_concurrency(CountsSteps), 8) == 0
    assert "stay in one process" in caplog.text
