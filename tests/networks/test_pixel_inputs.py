"""The fast path for uint8 images against the plain one, and background subtraction."""

import gymnasium
import jax
import numpy as np
import pytest

from purejaxdqn import Config
from purejaxdqn.algorithms.factory import make_q_function
from purejaxdqn.datasets.no_env import NoEnv
from purejaxdqn.datasets.spaces import Spaces
from purejaxdqn.envs.actions import ActionSpace
from purejaxdqn.envs.spaces import convert_observation_space
from purejaxdqn.networks.inputs import make_network_inputs
from purejaxdqn.networks.normalization import MIN_FOREGROUND_STD, NORMALIZER
from purejaxdqn.ops.pixel_blocks import PixelBlocks, split_blocks, split_blocks_reference
from purejaxdqn.replay.uniform import Batch

SHAPE = (3, 40, 44)


def sample_images(count, shape=SHAPE):
    return np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)


def make_image_q_function(**settings):
    observations = convert_observation_space(gymnasium.spaces.Box(0, 255, SHAPE, np.uint8))
    spaces = Spaces(observations, ActionSpace.from_space(gymnasium.spaces.Discrete(3)), False)
    config = Config(hidden=(8,), **settings)
    return make_q_function(config, NoEnv(spaces).spec)


def update_statistics(q_function, params, images):
    batch = Batch(**dict.fromkeys(Batch._fields))._replace(obs=images)
    return params | jax.jit(q_function.normalizer.update)(params, batch)


def test_split_blocks_matches_reference():
    images = sample_images(2, (3, 8, 12))
    expected = split_blocks_reference(images)
    np.testing.assert_array_equal(split_blocks(images), expected)
    # Block 4 is the second of the second row.
    np.testing.assert_array_equal(expected[:, :, 2, 4, 1], images[1, 2, 4:8, 4:8])


@pytest.mark.parametrize(
    "settings",
    [
        {"encoder": "nature"},
        {"encoder": "light", "normalize_obs": True},
        {"encoder": "light", "normalize_obs": True, "subtract_background": True},
    ],
)
def test_pixel_blocks_give_the_predictions_of_plain_images(settings):
    q_function, images = make_image_q_function(**settings), sample_images(5)
    network, normalizer = q_function.network, q_function.normalizer
    params = jax.jit(q_function.init)(jax.random.key(0), images)
    if normalizer.is_enabled:
        params = update_statistics(q_function, params, images)

    @jax.jit
    def predict_both(params, images):
        blocks = make_network_inputs(network, normalizer, params, images)
        assert isinstance(blocks, PixelBlocks)
        inputs = blocks, normalizer.normalize_obs(params, images)
        return [network.apply({"params": params}, x) for x in inputs]

    actual, expected = predict_both(params, images)
    assert np.ptp(expected, axis=0).min() > 1e-4
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_background_is_each_pixels_mean_and_foreground_is_not_clipped():
    q_function = make_image_q_function(normalize_obs=True, subtract_background=True)
    images = np.repeat(sample_images(1) // 2, 8, axis=0)
    images[5, 1, 2, 3] += 120  # the only moving object
    params = jax.jit(q_function.init)(jax.random.key(0), images)
    for batch in np.split(images, 2):
        params = update_statistics(q_function, params, batch)

    pixels = images.transpose(0, 2, 3, 1) / 255
    foreground = pixels - pixels.mean(axis=0)
    np.testing.assert_allclose(params[NORMALIZER]["variance_0"], foreground.var(), rtol=1e-4)
    expected = foreground / (foreground.std() + MIN_FOREGROUND_STD)
    assert expected.max() > 100
    actual = q_function.normalizer.normalize_obs(params, images)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
