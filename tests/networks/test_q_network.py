"""The built-in network: its initialisation, dueling head, LayerNorm and convolutions."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from algorithm_helpers import init_params, jit_unoptimized, make_q_function
from tiny_envs import Screen, make_ring

from purejaxdqn import Config
from purejaxdqn.ops.layer_norm import NORM_EPSILON, standardize


def test_weights_and_biases_are_uniform_within_inverse_root_of_fan_in():
    init = jax.vmap(make_q_function(Config()).init, (0, None))
    keys, obs = jax.random.split(jax.random.key(0), 200), np.zeros((1, 4), np.float32)
    params = jax.device_get(jit_unoptimized(init)(keys, obs))
    for layer, fan_in in {"hidden_0": 4, "hidden_1": 128, "head": 128}.items():
        for values in params[layer].values():
            scaled = values * np.sqrt(fan_in)
            assert -1.0001 < scaled.min() < -0.95
            assert 0.95 < scaled.max() < 1.0001
            assert scaled.std() == pytest.approx(3**-0.5, abs=0.05)


def test_dueling_head_adds_the_value_to_centered_advantages():
    q_function = make_q_function(Config(hidden=(), dueling=True), env=make_ring(2, limit=9))
    params = {"head": {"kernel": np.float32([[1, 3, 10], [5, 5, -1]]), "bias": np.zeros(3)}}
    q = jit_unoptimized(q_function.compute_q)(params, np.eye(2))
    assert q.tolist() == [[9, 11], [-1, -1]]


def test_dueling_head_combines_each_atom_separately():
    config = Config(hidden=(), dueling=True, head="quantile", atoms=2)
    q_function = make_q_function(config, env=make_ring(1, limit=9))
    params = {"head": {"kernel": np.float32([[1, 2, 3, 8, 10, 20]]), "bias": np.zeros(6)}}
    quantiles = jit_unoptimized(q_function.predict)(params, np.ones((1, 1)))
    assert quantiles.tolist() == [[[9], [17]], [[11], [23]]]


def test_layer_norm_precedes_the_relu():
    q_function = make_q_function(Config(hidden=(2,), layer_norm=True), env=make_ring(1, limit=9))
    params = {
        "hidden_0": {"kernel": np.float32([[-7, -1]]), "bias": np.zeros(2)},  # standardised: -1, 1
        "norm_0": {"scale": np.float32([1, 3]), "bias": np.float32([0.5, 1])},
        "head": {"kernel": np.eye(2), "bias": np.zeros(2)},
    }
    q = jit_unoptimized(q_function.compute_q)(params, np.ones((1, 1)))
    np.testing.assert_allclose(q, [[0, 4]], atol=1e-4)


def test_layer_norm_gradient_matches_flax():
    x, cotangent = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)

    def standardize_with_flax(x):
        return nn.LayerNorm(NORM_EPSILON, use_bias=False, use_scale=False).apply({}, x.T).T

    @jit_unoptimized
    def compute_gradients(x):
        return [jax.vjp(norm, x)[1](cotangent) for norm in (standardize, standardize_with_flax)]

    actual, expected = compute_gradients(x)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def convolve_with_loops(image, layer, height, width, stride):
    """Return the ReLU of the convolution of `image`, of shape (height, width, channels)."""
    outputs = [
        [
            image[top : top + height, left : left + width].ravel() @ layer["kernel"] + layer["bias"]
            for left in range(0, image.shape[1] - width + 1, stride)
        ]
        for top in range(0, image.shape[0] - height + 1, stride)
    ]
    return np.maximum(outputs, 0)


def test_convolutions_match_python_loops():
    _, env_params = make_ring(2, limit=9)
    q_function = make_q_function(Config(hidden=(), channels=2), env=(Screen(2, -1), env_params))
    params = init_params(q_function)
    image = np.random.default_rng(0).integers(256, size=(21, 30, 3))

    x = convolve_with_loops(image / 255, params["conv_0"], height=3, width=4, stride=2)
    x = convolve_with_loops(x, params["conv_1"], height=4, width=4, stride=2)
    x = convolve_with_loops(x, params["conv_2"], height=3, width=3, stride=1)
    expected = x.ravel() @ params["head"]["kernel"] + params["head"]["bias"]

    actual = jit_unoptimized(q_function.compute_q)(params, image[None].astype(np.uint8))
    np.testing.assert_allclose(actual, [expected], atol=1e-5)


def test_minatar_network_has_the_shapes_of_its_paper():
    param_shapes = make_q_function(Config(env="Breakout-MinAtar", hidden=(128,))).param_shapes
    shapes = {name: layer["kernel"].shape for name, layer in param_shapes.items()}
    assert shapes == {"conv_0": (3 * 3 * 4, 16), "hidden_0": (8 * 8 * 16, 128), "head": (128, 6)}
