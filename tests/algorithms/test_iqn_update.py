"""The quantile fractions that an update of IQN samples, and their effect on its target."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from algorithm_helpers import jit_unoptimized
from helpers import make_test_algorithm

from purejaxdqn import Config, Hyper
from purejaxdqn.algorithms.inputs import precompute_inputs
from purejaxdqn.algorithms.learning import update_learner
from purejaxdqn.algorithms.state import Learner
from purejaxdqn.networks.q_function import QFunction
from purejaxdqn.replay.uniform import Batch


def sample_update_noise(algorithm, config, update_count):
    """Return the `UpdateNoise` of consecutive updates, on a leading axis."""
    state = algorithm.init(jax.random.key(0))._replace(step=jnp.int32(20_000))
    inputs, _ = precompute_inputs(algorithm.agent, Hyper.of(config), state, 30_000, update_count)
    return jax.tree.map(lambda x: x[:, 0], inputs.updates.noise)  # a round has one update


def test_each_update_and_network_has_separate_taus():
    config, update_count = Config(head="iqn", atoms=3, hidden=(5, 4), batch_size=2), 4
    algorithm = make_test_algorithm(config)
    noise = jit_unoptimized(lambda: sample_update_noise(algorithm, config, update_count))()
    taus = np.array([noise.taus, noise.next_taus, noise.target_taus])
    assert len(np.unique(taus)) == 3 * update_count * config.atoms * config.batch_size
    assert len(np.unique(noise.selection_taus)) == update_count * 32


class GambleQFunction(QFunction):
    """Replaces the network with exact quantile functions.

    At observation 1, action 0 returns 0, and action 1 returns 9 or -11 with equal probability.
    At observation 0, both return `params[0]` below the median and `params[1]` above it.
    """

    def predict(self, params, obs, noise=None, taus=None):
        is_upper = jnp.broadcast_to(taus, (len(taus), len(obs))) > 0.5
        gamble = jnp.stack([jnp.zeros(is_upper.shape), jnp.where(is_upper, 9.0, -11.0)])
        return jnp.where(obs == 1, gamble, jnp.where(is_upper, params[1], params[0]))


@pytest.mark.parametrize(
    "settings",
    [{"double": False}, {"double": True}, {"munchausen": True, "munchausen_alpha": 0}],
    ids=["plain", "double", "munchausen"],
)
def test_target_does_not_select_a_gamble_with_lower_mean(settings):
    batch_size, update_count = 64, 16
    config = Config(head="iqn", atoms=4, hidden=(4,), batch_size=batch_size, **settings)
    algorithm = make_test_algorithm(config)
    fields = dataclasses.fields(QFunction)
    q_function = GambleQFunction(*(getattr(algorithm.agent.q_function, f.name) for f in fields))
    agent = dataclasses.replace(algorithm.agent, q_function=q_function, make_optimizer=optax.sgd)
    params = np.zeros(2, np.float32)
    learner = Learner(params, params, optax.sgd(1.0).init(params), sums=np.zeros(3, np.float32))
    zeros, ones = np.zeros(batch_size, np.int32), np.ones(batch_size, np.float32)
    batch = Batch(
        zeros, zeros, reward=0 * ones, discount=ones, next_obs=ones, weight=ones, row_index=zeros
    )

    @jit_unoptimized
    def compute_errors():
        noises = sample_update_noise(algorithm, config, update_count)
        return jax.vmap(lambda noise: update_learner(agent, learner, batch, 1.0, noise)[1])(noises)

    # Action 0 is optimal, so every target quantile is 0, and equals the prediction.
    np.testing.assert_allclose(compute_errors(), np.zeros((update_count, batch_size)), atol=1e-6)
