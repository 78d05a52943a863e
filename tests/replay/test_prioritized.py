"""Prioritised replay and its sum tree."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from algorithm_helpers import jit_unoptimized
from helpers import make_test_program
from scipy import stats
from test_uniform import make_transitions

from purejaxdqn import Config, Hyper
from purejaxdqn.replay.prioritized import PrioritizedReplay
from purejaxdqn.replay.sum_tree import find_leaves, make_tree, sample_uniforms, set_leaves
from purejaxdqn.replay.uniform import DROPPED_INDEX, Batch
from purejaxdqn.runtime.compilation import compile_for_group


def test_probabilities_and_weights_match_hand_computed_values():
    batch_size = 40_000
    replay = PrioritizedReplay(make_transitions(0), capacity=9, batch_size=batch_size)
    hyper = Hyper.of(Config(priority_alpha=0.5, priority_beta=0, priority_beta_steps=10))

    @jit_unoptimized
    def sample_at(step):
        state = replay.add(replay.init(), make_transitions([0, 1, 2]), jnp.arange(3))
        batch = Batch(*[None] * 6, row_index=jnp.array([0, 2, 0]))
        errors = jnp.array([16.0, 4.0, 16.0])
        state = replay.update_priorities(state, batch, errors, hyper, is_active=True)
        state = replay.update_priorities(state, batch, jnp.full(3, 99.0), hyper, is_active=False)
        state = replay.add(state, make_transitions([3, 99]), jnp.array([3, DROPPED_INDEX]))
        inputs = replay.precompute_sample(jax.random.key(0), 4, hyper, step)
        return replay.sample(state, inputs, hyper)

    # The square roots of the errors. Row 1 keeps the initial priority, and row 3 gets the maximum.
    probabilities = np.array([4, 1, 2, 4]) / 11
    counts = np.bincount(sample_at(0).action)
    assert stats.chisquare(counts, probabilities * batch_size).pvalue > 1e-4
    for step, beta in ((0, 0), (5, 0.5), (99, 1)):
        batch, weights = sample_at(step), (4 * probabilities) ** -beta
        expected = (weights / weights.max())[batch.row_index]
        np.testing.assert_allclose(batch.weight, expected, rtol=1e-5)


def test_sum_tree_does_not_drift_over_100_000_updates():
    leaf_count, used_count = 1_500, 1_100  # three levels, partly filled
    update_count, sample_count = 100_000, 200_000
    rng = np.random.default_rng(0)
    indices = rng.integers(used_count, size=update_count)
    values = (10.0 ** rng.uniform(-6, 9, size=update_count)).astype(np.float32)
    values[-20_000:] = rng.uniform(1e-6, 3e-6, size=20_000)  # far below the earlier rounding errors

    @jax.jit
    def update_and_sample(indices, values):
        def set_leaf(tree, update):
            return set_leaves(tree, *update), None

        tree, _ = jax.lax.scan(set_leaf, make_tree(leaf_count), (indices[:, None], values[:, None]))
        return find_leaves(tree, sample_uniforms(jax.random.key(0), leaf_count, sample_count))

    sampled_indices, sampled_values = jax.device_get(update_and_sample(indices, values))

    expected = np.zeros(used_count)
    expected[indices] = values  # of a repeated index, NumPy keeps the last value
    assert sampled_indices.max() < used_count
    np.testing.assert_array_equal(sampled_values, expected[sampled_indices])
    counts = np.bincount(sampled_indices, minlength=used_count)
    assert stats.chisquare(counts, expected / expected.sum() * sample_count).pvalue > 1e-4


def test_training_loop_copies_neither_tree_nor_pixels():
    """A copy would make the cost of each step proportional to the capacity."""
    config = Config(env="Catch-bsuite", hidden=(), prioritized=True, n_step=3, buffer_size=320_000)
    hlo = compile_for_group(make_test_program(config), 1).advance.as_text()
    for array_type in ("f32[10000,32]", "f32[320000,3]", "u8[320000,2,7]"):
        operations = set(re.findall(rf"= {re.escape(array_type)}\S* ([\w-]+)\(", hlo))
        assert "scatter" in operations
        assert "copy" not in operations
