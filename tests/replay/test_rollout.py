"""The shuffle of PQN's minibatches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from purejaxdqn.replay.rollout import SHUFFLE_ROUNDS, shuffle_indices
from purejaxdqn.replay.uniform import SampleInputs


@pytest.mark.parametrize(("row_count", "batch_size"), [(6, 3), (7, 1), (1024, 128)])
def test_shuffle_gives_each_epoch_a_uniform_permutation(row_count, batch_size):
    epoch_count = 4_000

    @jax.jit
    def shuffle(key):
        shape = (epoch_count * row_count // batch_size, SHUFFLE_ROUNDS)
        inputs = SampleInputs(jax.random.bits(key, shape, jnp.uint32), write_count=0)
        return shuffle_indices(inputs, row_count, batch_size)

    epochs = np.asarray(shuffle(jax.random.key(0))).reshape(epoch_count, row_count)
    assert (np.sort(epochs) == np.arange(row_count)).all()
    first_counts = np.bincount(epochs[:, 0], minlength=row_count)
    distance_counts = np.bincount((epochs[:, 1] - epochs[:, 0]) % row_count, minlength=row_count)
    assert stats.chisquare(first_counts).pvalue > 1e-4
    assert stats.chisquare(distance_counts[1:]).pvalue > 1e-4
