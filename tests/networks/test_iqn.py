"""IQN's head and network, against hand-computed values."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from algorithm_helpers import init_params, jit_unoptimized, make_q_function

from purejaxdqn import Config, make_policy
from purejaxdqn.networks.iqn import ImplicitQuantileHead
from purejaxdqn.replay.uniform import Batch


def test_loss_weights_each_error_by_its_tau():
    batch = Batch(None, None, np.ones(1), np.full(1, 0.5), None, 1, 0)
    head = ImplicitQuantileHead((2,)).bind_taus(np.float32([[0.1], [0.7]]))

    @jit_unoptimized
    @jax.value_and_grad
    def compute_loss(quantiles):
        return head.compute_loss(quantiles, jnp.array([[0.0], [6.0]]), batch).losses[0]

    loss, gradient = jax.device_get(compute_loss(np.float32([[1.5], [3.0]])))
    # The targets are 1 and 4. The Huber loss of 0.5, 2.5, 2 and 1 is 0.125, 2, 1.5 and 0.5.
    assert loss == pytest.approx((0.9 * 0.125 + 0.1 * 2 + 0.3 * 1.5 + 0.7 * 0.5) / 2)
    expected_gradient = [(0.9 * 0.5 - 0.1) / 2, (0.3 - 0.7) / 2]
    np.testing.assert_allclose(gradient.ravel(), expected_gradient, atol=1e-6)


def test_network_matches_the_paper():
    q_function = make_q_function(Config(head="iqn", atoms=3, hidden=(5, 4)))
    params, obs = init_params(q_function), np.float32([[1, 2, 3, 4], [0, -1, 0, 2]])

    def apply_layer(name, x):
        return x @ params[name]["kernel"] + params[name]["bias"]

    def compute_quantile(x, tau):
        embedding = apply_layer("embedding", np.cos(np.pi * np.arange(64) * tau)).clip(0)
        features = apply_layer("hidden_0", x).clip(0) * embedding
        return apply_layer("head", apply_layer("hidden_1", features).clip(0))

    taus = np.float32([[0.1, 0.2], [0.5, 0.6], [0.9, 0.3]])
    expected = [list(map(compute_quantile, obs, row, strict=True)) for row in taus]
    actual = jit_unoptimized(q_function.predict)(params, obs, taus=taus)
    np.testing.assert_allclose(actual, np.moveaxis(expected, -1, 0), atol=1e-5)

    midpoints = np.arange(1, 64, 2) / 64
    expected_q = np.mean([compute_quantile(obs[0], tau) for tau in midpoints], axis=0)
    actual_q = jax.device_get(jit_unoptimized(q_function.compute_q)(params, obs))
    np.testing.assert_allclose(actual_q[0], expected_q, atol=1e-5)


def test_embedding_multiplies_convolution_features_before_single_hidden_layer():
    config = Config(
        env="Snake-misc", env_params={"height": 3, "width": 3}, head="iqn", hidden=(5,), channels=6
    )
    params = init_params(make_q_function(config))
    obs = np.float32(np.arange(27).reshape(1, 3, 3, 3) % 2)

    def apply_layer(name, x):
        return x @ params[name]["kernel"] + params[name]["bias"]

    taus = np.arange(1, 64, 2)[:, None] / 64
    embedding = apply_layer("embedding", np.cos(np.pi * np.arange(64) * taus)).clip(0)
    features = apply_layer("conv_0", obs.ravel()).clip(0) * embedding  # the kernel covers the image
    assert features.any()
    expected = apply_layer("head", apply_layer("hidden_0", features).clip(0)).mean(axis=0)
    policy = make_policy(config, params)
    (exported,) = onnxruntime.InferenceSession(policy.to_onnx()).run(None, {"obs": obs})
    for q_values in (policy.q_values(obs), exported):
        np.testing.assert_allclose(q_values[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "merged_size"),
    [
        ({}, 8 * 8 * 2),
        ({"iqn_late_merge": True}, 5),
        ({"hidden": (7, 5)}, 7),
        ({"env": "CartPole-v1"}, 5),
        ({"recurrent": True, "recurrent_size": 3}, 3),
    ],
)
def test_only_single_layer_after_convolutions_merges_early(settings, merged_size):
    config = Config(env="Breakout-MinAtar", head="iqn", hidden=(5,), channels=2)
    shapes = make_q_function(config.replace(**settings)).param_shapes
    assert shapes["embedding"]["bias"].shape == (merged_size,)
    assert "gru_input" not in shapes or shapes["gru_input"]["kernel"].shape == (5, 3 * 3)
