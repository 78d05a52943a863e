"""Each algorithm trains the same agent in both forms of its loop.

The CPU form skips an inactive step or update. The GPU form computes it, and masks its result.
"""

import functools

import jax
import pytest
from algorithm_helpers import assert_trees_close, jit_unoptimized, select_cpu_form, select_gpu_form
from helpers import make_test_algorithm, train_until

from purejaxdqn import Config, Hyper

BASE = Config(hidden=(12, 12), lr=0.01, lr_end=0.001, lr_decay_steps=256)
DQN = BASE.replace(buffer_size=500, batch_size=2, target_every=30)
PRIORITIZED = DQN.replace(prioritized=True, head="quantile", atoms=3)
SOFT_TARGET = {"train_every": 10, "learning_starts": 7, "updates_per_round": 3, "tau": 0.25}
CONFIGS = {
    "uniform": DQN.replace(num_envs=3, n_step=2, normalize_obs=True, **SOFT_TARGET),
    "prioritized": PRIORITIZED.replace(train_every=10, learning_starts=20),
    "prioritized, soft target": PRIORITIZED.replace(num_envs=3, **SOFT_TARGET),
    "prioritized, many envs": PRIORITIZED.replace(num_envs=16, train_every=3, learning_starts=0),
    "prioritized, long rounds": PRIORITIZED.replace(
        train_every=131, learning_starts=50, updates_per_round=2
    ),
    "pqn": BASE.replace(
        pqn=True, num_envs=3, rollout_steps=6, epochs=2, minibatches=2, normalize_obs=True
    ),
}
# Both are inside a round, except with 16 environments, whose round is one step of each.
STOP_STEPS = (95, 275)


def train_to_each_stop(algorithm, hyper, state):
    """Return the state at each of `STOP_STEPS`, and the jaxpr of the loop."""
    train = jit_unoptimized(functools.partial(train_until, algorithm, hyper))
    jaxpr = str(train.trace(state, 0).jaxpr)
    states = []
    for stop_step in STOP_STEPS:
        state = train(state, stop_step)
        states.append(jax.device_get(state))
    return states, jaxpr


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_gpu_form_matches_cpu_form(config, monkeypatch):
    algorithm, hyper = make_test_algorithm(config), Hyper.of(config)
    initial_state = jit_unoptimized(algorithm.init)(jax.random.key(0))

    select_cpu_form(monkeypatch)
    cpu_states, cpu_jaxpr = train_to_each_stop(algorithm, hyper, initial_state)
    select_gpu_form(monkeypatch)
    gpu_states, gpu_jaxpr = train_to_each_stop(algorithm, hyper, initial_state)

    assert gpu_jaxpr != cpu_jaxpr  # a cached trace would compare one form with itself
    paused, final = cpu_states
    assert paused.update_count < final.update_count
    schedule = config.update_schedule
    if schedule.max_steps_per_env > 1:
        assert paused.step % schedule.round_length >= schedule.num_envs  # inside a round
    assert_trees_close(gpu_states, cpu_states, rtol=1e-3, atol=1e-4)
