"""Normalisation: learning is independent of the environment's units, and metrics keep them."""

import functools

import jax
import numpy as np
import optax
from algorithm_helpers import init_params, jit_unoptimized, make_agent, make_q_function
from gym_envs import QUICK
from helpers import assert_same, make_batch
from tiny_envs import Ring, make_ring

from purejaxdqn import Config, make_train
from purejaxdqn.algorithms.custom.components import CustomComponents
from purejaxdqn.algorithms.learning import update_normalizer
from purejaxdqn.algorithms.state import Learner

NORMALIZED = QUICK.replace(normalize_obs=True, normalize_reward=True)


def test_statistics_pool_all_batches():
    agent, rng = make_agent(NORMALIZED), np.random.default_rng(0)
    # The four features: one whose mean drifts, a large one, a constant, and a small one.
    obs = np.float32(rng.normal(size=(5, 8, 4)) * [1, 1e3, 0, 1e-4] + [0, 5e3, 0.1, 0])
    obs += np.float32(np.arange(5)[:, None, None] * [1, 0, 0, 0])
    rewards = np.float32(rng.choice([0, 0, 300, -400], (5, 8)))
    params = init_params(agent.q_function)
    learner = Learner(online=params, target=params, opt_state=None, sums=None)
    update = jit_unoptimized(functools.partial(update_normalizer, agent))
    for batch_obs, reward in zip(obs, rewards, strict=True):
        batch = make_batch(batch_obs, np.zeros(8), reward, batch_obs, False, 0.9)
        learner, batch = update(learner, batch)

    reward_scale = np.sqrt(np.mean(rewards[rewards != 0] ** 2))
    np.testing.assert_allclose(batch.reward, rewards[-1] / reward_scale, rtol=1e-5)
    normalize_obs = jit_unoptimized(agent.q_function.normalizer.normalize_obs)
    all_obs = obs.reshape(-1, 4)
    inputs = np.asarray(normalize_obs(learner.target, all_obs))
    np.testing.assert_allclose(inputs.mean(axis=0), 0, atol=0.02)
    np.testing.assert_allclose(inputs.std(axis=0), [1, 1, 0, 1], atol=1e-3)
    shifted_inputs = np.asarray(normalize_obs(learner.online, all_obs + 1))
    assert shifted_inputs[0, 2] == 10  # a change in the constant feature is clipped


class ScaledRing(Ring):
    """Multiplies observations and rewards by `scale`."""

    def __init__(self, scale):
        super().__init__(3, -1)
        self.scale = scale

    def reset_env(self, key, params):
        obs, state = super().reset_env(key, params)
        return obs * self.scale, state

    def step_env(self, key, state, action, params):
        obs, state, reward, terminated, info = super().step_env(key, state, action, params)
        return obs * self.scale, state, reward * self.scale, terminated, info


def test_scaling_the_environment_only_scales_the_metrics():
    config = NORMALIZED.replace(eps_end=1.0)
    _, env_params = make_ring(3, limit=6)

    def train(scale):
        return make_train(config, env=(ScaledRing(scale), env_params))(jax.random.key(0)).metrics

    scales = np.float32([1, 1024])  # a power of two adds no rounding error
    metrics = jax.device_get(jit_unoptimized(jax.vmap(train))(scales))
    assert_same(metrics.loss[0], metrics.loss[1])
    for values in (metrics.eval_return, metrics.mean_q, metrics.predicted_value):
        assert_same(1024 * values[0], values[1])
    assert metrics.eval_return[0, -1] == 12
    np.testing.assert_allclose(metrics.predicted_value[0, -1], 2 / (1 - 0.5), rtol=0.05)


def test_weight_decay_does_not_change_the_statistics():
    agent = make_agent(NORMALIZED, optimizer=optax.adamw(0.1, weight_decay=1.0))
    params, optimizer = init_params(agent.q_function), agent.make_optimizer(0.1)
    zeros = jax.tree.map(np.zeros_like, params)

    @jit_unoptimized
    def compute_updates(params):
        return optimizer.update(zeros, optimizer.init(params), params)[0]

    updates = jax.device_get(compute_updates(params))
    assert updates["head"]["kernel"].any()
    assert_same(updates["normalizer"], zeros["normalizer"])


def test_tuned_preset_normalizes_a_custom_env_and_the_default_does_not():
    config = CustomComponents(make_ring(3, limit=6)).record_names(Config.from_preset("tuned"))
    assert config.normalize_obs
    assert config.normalize_reward
    assert "normalizer" not in make_q_function(Config()).param_shapes
