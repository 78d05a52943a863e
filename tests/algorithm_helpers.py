"""Helpers for the tests of `algorithms`, `networks` and `replay`."""

import functools

import jax
import numpy as np
import pytest
from helpers import make_test_algorithm, train_until

from purejaxdqn import Hyper
from purejaxdqn.algorithms.custom.components import CustomComponents

# These programs are small, so their compile time far exceeds their run time.
UNOPTIMIZED = {"xla_backend_optimization_level": 0}
jit_unoptimized = functools.partial(jax.jit, compiler_options=UNOPTIMIZED)


def make_agent(config, **components):
    """Return the `Agent` of `config`. `components` are fields of `CustomComponents`."""
    return make_test_algorithm(config, CustomComponents(**components)).agent


def make_q_function(config, **components):
    """Return the `QFunction` of `make_agent(config, **components)`."""
    return make_agent(config, **components).q_function


def init_params(q_function, seed=0):
    """Return initial parameters of `q_function`, as NumPy arrays."""
    obs_shapes = q_function.spec.transition_shapes.obs
    obs = jax.tree.map(lambda x: np.zeros((1, *x.shape), x.dtype), obs_shapes)
    return jax.device_get(jit_unoptimized(q_function.init)(jax.random.key(seed), obs))


def train_from_key(algorithm, config, key, stop_step):
    """Return the state of a new agent after `stop_step` steps, without an evaluation."""
    return train_until(algorithm, Hyper.of(config), algorithm.init(key), stop_step)


def train_seed(algorithm, config, stop_step):
    """Compile and run `train_from_key` for seed 0."""
    train = jit_unoptimized(functools.partial(train_from_key, algorithm, config))
    return train(jax.random.key(0), stop_step)


def assert_trees_close(actual, expected, **tolerances):
    """Apply `assert_allclose` with `tolerances` to each pair of leaves."""
    jax.tree.map(functools.partial(np.testing.assert_allclose, **tolerances), actual, expected)


def select_gpu_form(monkeypatch: pytest.MonkeyPatch):
    """Make programs that are traced from now on use the GPU form of each loop, on any device."""
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *, cpu, default: default())
    monkeypatch.setattr(
        "purejaxdqn.ops.scans.UNROLLED_STEP_COUNT", 1
    )  # unrolled, a CPU compiles for minutes


def select_cpu_form(monkeypatch: pytest.MonkeyPatch):
    """Make programs that are traced from now on use the CPU form of each loop, on any device."""
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *, cpu, default: cpu())
