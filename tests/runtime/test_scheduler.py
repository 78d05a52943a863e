"""How seeds are grouped and scheduled, and that neither affects their results."""

import itertools
import threading

import jax
import numpy as np
import pytest
from helpers import SMALL, assert_same, make_test_program

from purejaxdqn import Hyper, resume, run
from purejaxdqn.algorithms.metrics import make_log_schedule
from purejaxdqn.runtime import machine, scheduler
from purejaxdqn.runtime.compilation import compile_for_group, stack_trees
from purejaxdqn.runtime.layout import Layout, plan_layout
from purejaxdqn.runtime.scheduler import Scheduler
from purejaxdqn.runtime.trainer import Trainer

train_slice = Scheduler._train_slice  # unpatched


@pytest.fixture(scope="module")
def program():
    return make_test_program(SMALL)


def get_first_seeds(result, seed_count):
    return jax.tree.map(lambda x: x[:seed_count], (result.params, result.metrics))


def assert_close(actual, expected):
    """Compare results from groups of different widths, which round differently."""
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-3, atol=1e-4), actual, expected
    )


def patch_layout(monkeypatch, layout):
    monkeypatch.setattr("purejaxdqn.runtime.run.plan_layout", lambda *_: layout)


def test_result_is_independent_of_core_and_seed_counts(finished, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "get_cpu_count", lambda: 1)
    for seed_count in (1, 11):
        result = run(SMALL, seeds=seed_count, progress=False)
        common_count = min(seed_count, SMALL.seeds)
        assert_same(get_first_seeds(result, common_count), get_first_seeds(finished, common_count))
    assert list(tmp_path.iterdir()) == []


def test_result_is_independent_of_index_in_group(program):
    width = plan_layout(program, False).width
    assert width > 1
    compiled = compile_for_group(program, width)
    hyper = compiled.to_device(stack_trees([Hyper.of(SMALL)] * width))
    identical_seeds = compiled.to_device(np.zeros(width, np.uint32))
    state = compiled.init(identical_seeds, identical_seeds)
    for _ in range(4):
        state = compiled.advance(hyper, state, np.int32(SMALL.total_steps))
    measured = compiled.measure(hyper, program.replace_replay(state, None), np.True_)
    outputs = jax.device_get((state, measured))
    assert_same(outputs, jax.tree.map(lambda x: np.repeat(x[:1], width, axis=0), outputs))


def test_groups_train_concurrently_on_all_cores(monkeypatch):
    barrier, arrival_indices = threading.Barrier(3, timeout=60), []

    def train_after_barrier(self, group, end_step):
        if group.step == 0:
            arrival_indices.append(barrier.wait())
        return train_slice(self, group, end_step)

    monkeypatch.setattr(machine, "get_cpu_count", lambda: 3)
    monkeypatch.setattr(Scheduler, "_train_slice", train_after_barrier)
    run(SMALL, seeds=17, progress=False)  # three groups
    assert sorted(arrival_indices) == [0, 1, 2]


def test_offloaded_group_stays_on_device_until_it_finishes(finished, program, monkeypatch):
    locations = []

    def train_and_record_location(self, group, end_step):
        result = train_slice(self, group, end_step)
        step = program.get_step(group.trainer._states[group.id])
        locations.append((int(group.seeds[0]), "device" if isinstance(step, jax.Array) else "host"))
        return result

    patch_layout(monkeypatch, Layout(width=2, worker_count=1, offloads_groups=True))
    monkeypatch.setattr(scheduler, "SLICE_SECONDS", 0)
    monkeypatch.setattr(Scheduler, "_train_slice", train_and_record_location)
    assert_close(run(SMALL, progress=False).params, finished.params)
    transitions = [location for location, _ in itertools.groupby(locations)]
    assert transitions == [(0, "device"), (0, "host"), (2, "device"), (2, "host")]


def test_resume_merges_seeds_saved_at_different_steps(finished, monkeypatch, tmp_path):
    group_sizes = []

    def train_unevenly(self, group, end_step):
        return train_slice(self, group, min(end_step, group.step + 500 + 130 * int(group.seeds[0])))

    def train_and_record_size(self, group, end_step):
        group_sizes.append(len(group.seeds))
        return train_slice(self, group, end_step)

    def interrupt(row):
        raise KeyboardInterrupt

    patch_layout(monkeypatch, Layout(width=1, worker_count=1))
    monkeypatch.setattr(Scheduler, "_train_slice", train_unevenly)
    with pytest.raises(KeyboardInterrupt):
        run(SMALL, seeds=2, out=tmp_path, callback=interrupt, progress=False)

    patch_layout(monkeypatch, Layout(width=2, worker_count=1))
    monkeypatch.setattr(Scheduler, "_train_slice", train_and_record_size)
    assert_close(get_first_seeds(resume(tmp_path, progress=False), 2), get_first_seeds(finished, 2))
    assert (group_sizes[0], group_sizes[-1]) == (1, 2)


def test_replay_buffer_is_updated_in_place_after_get_state(program):
    """A copy would need more memory than `plan_layout` allows for."""
    layout = plan_layout(program, True)
    trainer = Trainer(program, layout, make_log_schedule(SMALL))
    hyper = stack_trees([Hyper.of(SMALL)] * layout.group_size)
    seeds = np.zeros(layout.group_size, np.uint32)
    trainer.init_group(0, hyper, seeds, seeds, None)
    addresses = set()
    for step in range(0, 2_000, 500):
        trainer.train_slice(0, step, step + 500, np.inf)
        addresses.add(program.flatten_checkpoint(trainer.get_state(0))["memory.rows"].ctypes.data)
    assert len(addresses) == 1
