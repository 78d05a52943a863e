"""`make_train`: its randomness, its metrics, and the program that it compiles to."""

import functools
import re

import jax
import numpy as np
import pytest
from algorithm_helpers import UNOPTIMIZED, jit_unoptimized, select_gpu_form, train_from_key
from helpers import (
    SMALL,
    assert_same,
    make_test_algorithm,
    read_transitions,
    train_three_agents,
    train_until,
)
from tiny_envs import make_ring

from purejaxdqn import Config, Hyper, make_train, run
from purejaxdqn.algorithms.inputs import precompute_inputs
from purejaxdqn.algorithms.program import Program

KEYS = jax.random.split(jax.random.key(0), 3)
LARGE_CAPACITY = 123_457  # easy to find in HLO text
ROW_WIDTH = 11  # floats in one of CartPole's transitions


def select_seed(trained, index):
    return jax.tree.map(lambda x: x[index], trained)


def test_results_are_equal_only_for_equal_keys():
    trained = train_three_agents([0, 1, 0])
    assert trained.eval_return.shape == (3,)
    assert_same(select_seed(trained, 0), select_seed(trained, 2))
    assert not np.array_equal(trained.metrics.loss[0], trained.metrics.loss[1])


def test_every_source_of_randomness_differs_between_seeds():
    config = SMALL.replace(eps_end=1)
    algorithm = make_test_algorithm(config)

    @jit_unoptimized
    def train(key):
        state = train_from_key(algorithm, config, key, 200)
        next_inputs, _ = precompute_inputs(algorithm.agent, Hyper.of(config), state, 204, 1)
        return state, next_inputs.updates.sample.random

    def collect_random_values(key):
        state, replay_indices = train(key)
        assert len(np.unique(np.array(state.streams), axis=0)) == len(state.streams)
        stored = read_transitions(algorithm.agent, state)
        return {
            "weights": state.learner.online["head"]["kernel"],
            "first reset": stored.obs[0],
            "second reset": stored.obs[stored.terminated.argmax() + 1],
            "actions": stored.action,
            "replay indices": replay_indices,
        }

    first, second = collect_random_values(KEYS[0]), collect_random_values(KEYS[1])
    assert [name for name in first if np.array_equal(first[name], second[name])] == []


def test_unmeasured_metrics_are_nan():
    config = SMALL.replace(
        total_steps=20, log_every=4, eval_every=12, learning_starts=8, eps_start=0, eps_end=0
    )
    train = jit_unoptimized(make_train(config, env=make_ring(1, limit=10)))
    metrics = train(jax.random.PRNGKey(0)).metrics  # a raw uint32 key must work too
    assert metrics.step.tolist() == [4, 8, 12, 16, 20]
    assert metrics.episodes.tolist() == [0, 0, 1, 0, 1]
    assert_same(metrics.episode_length, np.array([np.nan, np.nan, 10, np.nan, 10]))
    assert np.isfinite(metrics.loss).tolist() == [False, False, True, True, True]
    assert np.isfinite(metrics.eval_return).tolist() == [False, False, True, False, True]


def test_diverged_seed_is_reported_and_does_not_affect_the_others():
    stable, mixed = train_three_agents(), train_three_agents(lr=[1e30, SMALL.lr, 1e7])
    assert mixed.diverged.tolist() == [True, False, True]
    assert np.isnan(mixed.eval_return).tolist() == [True, False, True]
    assert_same(select_seed(mixed, 1), select_seed(stable, 1))


def test_traced_settings_do_not_change_the_program():
    def lower_to_text(config):
        algorithm = make_test_algorithm(config)
        state = jax.eval_shape(algorithm.init, KEYS[0])
        train = jax.jit(functools.partial(train_until, algorithm))
        return train.lower(Hyper.of(config), state, 9).as_text()

    changed = SMALL.replace(
        lr=0.1,
        lr_end=0.2,
        lr_decay_steps=5,
        gamma=0.5,
        target_every=7,
        eps_start=0.9,
        eps_end=0.3,
        eps_decay_steps=3,
    )
    assert lower_to_text(changed) == lower_to_text(SMALL)


@pytest.fixture(scope="module")
def traced_train():
    """`make_train` for three seeds with a large replay buffer, traced but not compiled."""
    return jax.jit(jax.vmap(make_train(SMALL.replace(buffer_size=LARGE_CAPACITY)))).trace(KEYS)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_program_has_no_host_callback(traced_train, platform):
    hlo = traced_train.lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.while" in hlo
    assert "callback" not in hlo


def test_replay_buffer_is_updated_in_place(traced_train):
    """A copy, or a select on a batched counter, would make a step's cost grow with the capacity."""
    compiled = traced_train.lower().compile(UNOPTIMIZED)
    pattern = rf"= f32\[{len(KEYS)},{LARGE_CAPACITY},{ROW_WIDTH}\]\S* ([\w-]+)\("
    operations = set(re.findall(pattern, compiled.as_text()))
    assert operations & {"scatter", "dynamic-update-slice"}
    assert not operations & {"copy", "select"}
    buffer_bytes = len(KEYS) * LARGE_CAPACITY * ROW_WIDTH * 4
    assert compiled.memory_analysis().temp_size_in_bytes < 1.2 * buffer_bytes


@pytest.mark.parametrize(
    "settings",
    [{}, {"num_envs": 3, "train_every": 7, "log_every": 333}, {"num_envs": 16, "noisy": True}],
)
def test_gpu_form_synchronizes_with_the_host_only_to_evaluate(settings, monkeypatch):
    """A GPU synchronises at each conditional, and in each loop with an unknown trip count."""
    monkeypatch.setattr(Program, "measure", lambda self, hyper, state, _: (state, ()))
    monkeypatch.setattr(Program, "get_result", lambda self, hyper, state, _: state)
    select_gpu_form(monkeypatch)
    train = jax.jit(jax.vmap(make_train(SMALL.replace(**settings))))
    hypers = jax.tree.map(lambda x: np.full(len(KEYS), x), Hyper.of(SMALL))  # batched, as in `run`
    hlo = train.lower(KEYS, hypers).compile(UNOPTIMIZED).as_text()
    loops = [line for line in hlo.splitlines() if " while(" in line]
    assert loops
    assert all("known_trip_count" in loop for loop in loops)
    assert " conditional(" not in hlo


def test_memory_does_not_grow_with_total_steps():
    def measure_scratch_bytes(total_steps):
        config = SMALL.replace(total_steps=total_steps, log_every=total_steps // 10, eval_every=0)
        compiled = jax.jit(make_train(config)).lower(KEYS[0]).compile(UNOPTIMIZED)
        return compiled.memory_analysis().temp_size_in_bytes

    assert measure_scratch_bytes(10**9) < 1.2 * measure_scratch_bytes(10**5)


def test_training_stays_in_float32_with_x64_enabled():
    with jax.enable_x64():
        trained = jax.device_get(jit_unoptimized(make_train(SMALL))(jax.random.key(0)))
    assert trained.params["head"]["kernel"].dtype == np.float32
    assert trained.updates == 450
    assert trained.eval_return > 0


def test_tuned_preset_solves_cartpole():
    # It solves over 99% of seeds, so this fails for only one base seed in a million.
    assert run(Config.from_preset("tuned"), seeds=16, progress=False).scores.solved >= 13
