"""NoisyNet's factorised weight noise."""

import jax
import numpy as np
import pytest
from algorithm_helpers import init_params, jit_unoptimized, make_agent, make_q_function

from purejaxdqn import Config
from purejaxdqn.networks.noise import count_noise, perturb_params, sample_noise


def test_noise_is_factorized_as_in_the_paper():
    layer = {
        "kernel": np.ones((2, 1)),
        "kernel_sigma": np.array([[2], [3]]),
        "bias": np.array([5]),
        "bias_sigma": np.array([7]),
    }
    perturbed = jit_unoptimized(perturb_params)({"head": layer}, np.float32([1, -2, 0.5]))["head"]
    assert perturbed["kernel"].tolist() == [[1 + 2 * 1 * 0.5], [1 + 3 * -2 * 0.5]]
    assert perturbed["bias"].tolist() == [5 + 7 * 0.5]


def test_sigma_and_noise_distribution_match_the_paper():
    params = init_params(make_q_function(Config(hidden=(10_000,), noisy=True)))
    assert np.unique(params["hidden_0"]["kernel_sigma"]).tolist() == [0.5 / 4**0.5]
    assert count_noise(params) == 4 + 10_000 + 10_000 + 2

    sample = jit_unoptimized(sample_noise, static_argnums=1)
    noise = np.asarray(sample(jax.random.key(0), (count_noise(params),)))
    normal = np.sign(noise) * noise**2
    assert [normal.mean(), normal.std()] == pytest.approx([0, 1], abs=0.03)


def test_noisy_actions_equal_those_of_perturbed_weights():
    agent = make_agent(Config(hidden=(9,), noisy=True))
    compute_q, params = agent.q_function.compute_q, init_params(agent.q_function)

    def compute_perturbed_q(obs, noise):
        return compute_q(perturb_params(params, noise), obs[None])[0]

    @jit_unoptimized
    def select_actions(key):
        obs = jax.random.normal(key, (50, 4))
        noise = 9 * sample_noise(key, (50, agent.exploration.get_sample_size(params)))
        return (
            agent.exploration.select_actions(compute_q, params, obs, noise, mask=None),
            jax.vmap(compute_perturbed_q)(obs, noise).argmax(axis=1),
            compute_q(params, obs).argmax(axis=1),
        )

    actual, expected, noiseless = select_actions(jax.random.key(0))
    assert actual.tolist() == expected.tolist()
    assert actual.tolist() != noiseless.tolist()
