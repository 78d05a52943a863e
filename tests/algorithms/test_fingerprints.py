"""Fingerprints are stored with runs, so the probes that compute them must never change."""

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import make_test_program

from purejaxdqn import Config
from purejaxdqn.algorithms.custom.components import CustomComponents

# Computed by the last version that had the probes in `storage/`.
STORED_ENV = [8, 3.32624, 0]  # under JAX 0.11.2
STORED_NETWORK = [0.379076, 0.163824, 0.615405, 0.151036, 0.955679, 0.332588, 0.87746, 0.303981]
STORED_LOSS = [10.0296, 12.1545, 26.9038, 1438.66, 29.8871, 36.0814, 49.8181, 352.315, 1]
STORED_OPTIMIZER_START = [6.81794e-8, -1.27141e-3, -1.70516e-3, -1.55139e-3, -1.31147e-3]
STORED_OPTIMIZER_END = [-6.61535e-6, -2.00208e-5, -2.38683e-5, -2.39399e-5]


class TanhNetwork(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(2)(nn.tanh(nn.Dense(16)(obs)))


def compute_double_q_loss(online, target, batch):
    q, rows = online(batch.obs), jnp.arange(len(batch.action))
    next_q = target(batch.next_obs)[rows, online(batch.next_obs).argmax(axis=1)]
    return (q[rows, batch.action] - batch.reward - batch.discount * next_q) ** 2, {"q": q.mean()}


def test_fingerprints_equal_those_of_stored_runs():
    env = gymnax.make("CartPole-v1")
    custom = CustomComponents(env, TanhNetwork(), optax.adamw, compute_double_q_loss)
    fingerprints = make_test_program(Config(), custom).compute_fingerprints()

    assert fingerprints[f"env under JAX {jax.__version__}"] == pytest.approx(STORED_ENV, rel=1e-3)
    assert fingerprints["network"] == pytest.approx(STORED_NETWORK, rel=1e-3)
    assert fingerprints["loss"] == pytest.approx(STORED_LOSS, rel=1e-3)
    assert len(fingerprints["optimizer"]) == 72
    assert fingerprints["optimizer"][:5] == pytest.approx(STORED_OPTIMIZER_START, rel=1e-3)
    assert fingerprints["optimizer"][-4:] == pytest.approx(STORED_OPTIMIZER_END, rel=1e-3)
