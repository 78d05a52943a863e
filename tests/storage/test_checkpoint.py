"""Checkpoints are durable, hold any state, restore under any path, and do not block training."""

import dataclasses
import os
import shutil
import threading
import time
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import optax
import pytest
from flax import struct
from helpers import SMALL, assert_same, make_test_program
from tiny_envs import Ring, RingState, make_ring

from purejaxdqn import Config, InputError, load_policy, resume, run
from purejaxdqn.runtime import scheduler, training
from purejaxdqn.storage.checkpoint import compute_checkpoint_period, save_checkpoint

pytestmark = pytest.mark.usefixtures("blank_learning_curve")

SHORT = dataclasses.replace(SMALL, total_steps=1_000)


@pytest.mark.parametrize("out", ["lr[1]", "a\\b", "link/../sibling"])
def test_checkpoint_restores_under_unusual_path(finished, tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    Path("parent/target").mkdir(parents=True)
    Path("link").symlink_to("parent/target")
    run(SHORT, out=out, keep_state=True, progress=False)
    assert_same(resume(out, total_steps=2_000, progress=False).params, finished.params)
    assert {path.name for path in tmp_path.iterdir()} <= {"parent", "link", out}


def test_checkpoint_restores_bfloat16_and_empty_arrays(tmp_path):
    @struct.dataclass
    class StateWithQueue(RingState):
        queue: Any

    class EmptyQueueRing(Ring):
        def reset_env(self, key, params):
            return super().reset_env(key, params)[0], StateWithQueue(0, 0, jnp.zeros(0))

        def step_env(self, key, state, action, params):
            obs, next_state, *outcome = super().step_env(key, state, action, params)
            return obs, StateWithQueue(next_state.time, next_state.cell, state.queue), *outcome

    options = {
        "env": (EmptyQueueRing(3, -1), make_ring(3, 9)[1]),
        "optimizer": optax.adam(1e-3, mu_dtype=jnp.bfloat16),
        "progress": False,
    }
    config = SHORT.replace(seeds=1, hidden=())
    run(config, out=tmp_path, keep_state=True, **options)
    resumed = resume(tmp_path, total_steps=2_000, **options)
    assert_same(resumed.params, run(config, total_steps=2_000, **options).params)


def test_checkpoint_is_synced_before_previous_one_is_deleted(run_copy, monkeypatch):
    fsync, rmtree = os.fsync, shutil.rmtree
    synced_inodes, unsynced_at_deletion = set(), []

    def record_fsync(descriptor):
        fsync(descriptor)
        synced_inodes.add(os.fstat(descriptor).st_ino)

    def record_rmtree(path, **options):
        if Path(path) == run_copy / "checkpoints/1":
            new_checkpoint = run_copy / "checkpoints/2"
            entries = new_checkpoint.parent, new_checkpoint, *new_checkpoint.rglob("*")
            unsynced_at_deletion.append({entry.stat().st_ino for entry in entries} - synced_inodes)
        rmtree(path, **options)

    monkeypatch.setattr(os, "fsync", record_fsync)
    monkeypatch.setattr(shutil, "rmtree", record_rmtree)
    resume(run_copy, total_steps=2_500, progress=False)
    assert unsynced_at_deletion == [set()]


def test_checkpoint_period_is_proportional_to_a_large_state():
    periods = {
        seed_count: compute_checkpoint_period(make_test_program(Config(seeds=seed_count)), 1)
        for seed_count in (64, 4_000, 8_000)
    }
    assert periods[64] == 45
    assert periods[8_000] == 2 * periods[4_000]


def test_training_continues_while_checkpoint_is_written(finished, tmp_path, monkeypatch):
    """The first save blocks until the last row is logged, and its history must not change."""
    last_row_logged, saved_steps = threading.Event(), []

    def save_after_last_row(directory, program, config, checkpoint):
        saved_steps.append(checkpoint.history.seed_steps.copy())
        assert last_row_logged.wait(60)
        assert_same(checkpoint.history.seed_steps, saved_steps[-1])
        save_checkpoint(directory, program, config, checkpoint)

    def handle_row(row):
        if row.step == 500:
            time.sleep(2)  # so that the checkpoint period elapses
        if row.step == SMALL.total_steps:
            last_row_logged.set()

    monkeypatch.setattr(training, "save_checkpoint", save_after_last_row)
    monkeypatch.setattr(scheduler, "SLICE_SECONDS", 0)
    result = run(SMALL, out=tmp_path, checkpoint_seconds=2, callback=handle_row, progress=False)
    assert saved_steps[0].max() < SMALL.total_steps
    assert_same(result.params, finished.params)


class Network(nn.Module):
    activation: Any

    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(self.activation(nn.Dense(8)(x)))


def make_constant_reward_env(reward):
    class ConstantReward(Ring):
        def step_env(self, *arguments):
            obs, state, _, *outcome = super().step_env(*arguments)
            return obs, state, reward, *outcome

    return ConstantReward(3, -1), make_ring(3, limit=9)[1]


def test_resume_distinguishes_custom_components_with_equal_names(tmp_path):
    def make_components():
        env = make_constant_reward_env(1.0)
        return {"env": env, "network": Network(nn.tanh), "optimizer": optax.sgd(0.1)}

    result = run(SHORT, 1, out=tmp_path, keep_state=True, progress=False, **make_components())
    for name, component in [
        ("optimizer", optax.sgd(0.001)),
        ("optimizer", optax.sgd(0.1, momentum=0.9)),
        ("optimizer", optax.sgd(optax.piecewise_constant_schedule(0.1, {5_000: 0.1}))),
        ("optimizer", optax.sgd(-0.1)),
        ("network", Network(nn.relu)),
        ("env", make_constant_reward_env(2.0)),
    ]:
        with pytest.raises(InputError, match=f"{name}= contradicts the run"):
            resume(tmp_path, total_steps=2_000, **make_components() | {name: component})
    for source in (tmp_path, result):
        with pytest.raises(InputError, match="network= contradicts the run"):
            load_policy(source, env=make_constant_reward_env(1.0), network=Network(nn.relu))
        load_policy(source, env=make_constant_reward_env(1.0), network=Network(nn.tanh))
    resumed = resume(tmp_path, total_steps=1_100, progress=False, **make_components())
    assert resumed.env_steps == 1_100
